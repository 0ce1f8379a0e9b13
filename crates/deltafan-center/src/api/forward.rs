//! Sends each call to the active center: this one, or the one that holds the lease.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use deltafan_api::{ErrorCode, IDEMPOTENCY_KEY_HEADER};
use deltafan_link::quic::Identity;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, Uri};
use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout_at};

use super::Api;
use super::refusal::{ApiResult, ErrorResponse};
use crate::CenterError;
use crate::active::{Active, draining_refusal};

/// Marks a call that a standby has passed on, so that two centers cannot pass it back and forth.
const FORWARDED: HeaderName = HeaderName::from_static("deltafan-forwarded");
/// The only headers that are forwarded.
const PASSED_ON: [HeaderName; 3] =
    [AUTHORIZATION, CONTENT_LENGTH, HeaderName::from_static(IDEMPOTENCY_KEY_HEADER)];
/// How long a call waits for a center to become active, which spares most callers a retry.
const TAKEOVER_WAIT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The other center closes a connection that is idle for its `--request-timeout`. This is shorter than any
/// sensible value of that.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// How a standby reaches the active center: on the TCP port of its link, where both prove that they have the root key.
pub(crate) struct Peers {
    client: reqwest::Client,
}

impl Peers {
    pub(crate) fn new(identity: &Identity) -> Result<Self, CenterError> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .tls_backend_preconfigured(identity.standby_tls()?)
            .build()?;
        Ok(Self { client })
    }
}

/// Where the active center is.
pub(super) enum Destination {
    Here(Arc<Active>),
    /// At this host and port.
    Peer(String),
}

/// Which centers may serve a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    AnyCenter,
    /// A standby has forwarded the call already.
    ThisCenter,
}

/// Runs the call here, with the [`Active`] center among its extensions, or forwards it.
pub(super) async fn to_active(
    State(api): State<Arc<Api>>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let reach = if request.headers().contains_key(FORWARDED) { Reach::ThisCenter } else { Reach::AnyCenter };
    match destination(&api, reach).await? {
        Destination::Here(center) => {
            request.extensions_mut().insert(center);
            Ok(next.run(request).await)
        }
        Destination::Peer(address) => forward(&api, &address, request).await,
    }
}

/// Finds the active center. If there is none, it waits a moment for one to take over.
pub(super) async fn destination(api: &Api, reach: Reach) -> ApiResult<Destination> {
    let mut active = api.active.clone();
    let mut store_status = api.store_status.clone();
    let deadline = Instant::now() + TAKEOVER_WAIT;
    loop {
        active.mark_unchanged();
        if let Some(center) = api.active_here() {
            return Ok(Destination::Here(center));
        }
        let status = store_status.borrow_and_update().clone();
        if !status.store_up {
            let message =
                "the center cannot reach its database; edges are still served, so try again shortly";
            return Err(ErrorResponse::new(ErrorCode::Unavailable, message));
        }
        if let Some(address) = status.active_url
            && reach == Reach::AnyCenter
        {
            return Ok(Destination::Peer(address));
        }
        let changed = async {
            tokio::select! {
                changed = active.changed() => changed,
                changed = store_status.changed() => changed,
            }
        };
        if !matches!(timeout_at(deadline, changed).await, Ok(Ok(()))) {
            return Err(ErrorResponse::new(
                ErrorCode::Unavailable,
                "no center is active yet; try again shortly",
            ));
        }
    }
}

/// Passes a call on to the center at `address`, and its response back.
pub(super) async fn forward(api: &Api, address: &str, request: Request) -> ApiResult<Response> {
    let Some(peers) = &api.peers else {
        return Err(ErrorResponse::new(ErrorCode::Internal, "this center has no peers"));
    };
    let (parts, body) = request.into_parts();
    let url = peer_url(address, &parts.uri)?;
    let mut call = peers.client.request(parts.method.clone(), url).header(FORWARDED, "1");
    for name in PASSED_ON {
        if let Some(value) = parts.headers.get(&name) {
            call = call.header(name, value);
        }
    }
    if !body.is_end_stream() {
        call = call.body(reqwest::Body::wrap_stream(body.into_data_stream()));
    }

    // A write whose response is lost may have happened.
    let code_if_lost =
        if parts.method.is_safe() { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
    let mut store_status = api.store_status.clone();
    // A paused center keeps its sockets open, so only the loss of its lease shows that no response will come.
    let replaced = async {
        drop(store_status.wait_for(|status| status.active_url.as_deref() != Some(address)).await);
    };
    let sent = tokio::select! {
        sent = call.send() => sent,
        () = replaced => {
            return Err(ErrorResponse::new(code_if_lost, "another center took over; try again shortly"));
        }
        () = api.draining.cancelled(), if parts.method.is_safe() => return Err(draining_refusal().into()),
    };
    let response = sent.map_err(|error| {
        let code = if error.is_connect() { ErrorCode::Unavailable } else { code_if_lost };
        let cause = root_cause(&error);
        ErrorResponse::new(code, format!("the active center did not respond ({cause}); try again shortly"))
    })?;

    let mut response = http::Response::from(response).map(Body::new);
    // These describe the connection between the centers, and not the one to the caller.
    response.headers_mut().remove(CONNECTION);
    response.headers_mut().remove(TRANSFER_ENCODING);
    Ok(response)
}

fn root_cause(mut error: &dyn Error) -> &dyn Error {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

/// The URL of the same call at another center. URL parsers resolve `..` and backslashes, so the key `a/../b` would become
/// `b` unless its separators were escaped.
fn peer_url(address: &str, target: &Uri) -> ApiResult<String> {
    let path = target.path().replace('\\', "%5C");
    let path = match path.split('/').collect::<Vec<_>>().as_slice() {
        ["", "v1", "channels", channel, "keys", key @ ..] if !key.is_empty() => {
            format!("/v1/channels/{channel}/keys/{}", key.join("%2F"))
        }
        _ => path,
    };
    let is_dots = |segment: &str| matches!(&*percent_decode_str(segment).decode_utf8_lossy(), "." | "..");
    if path.split('/').any(is_dots) {
        return Err(ErrorResponse::bad_request(
            "a standby cannot forward . or .. in a path; call the active center",
        ));
    }
    Ok(match target.query() {
        Some(query) => format!("https://{address}{path}?{query}"),
        None => format!("https://{address}{path}"),
    })
}
