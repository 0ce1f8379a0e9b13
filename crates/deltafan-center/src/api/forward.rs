//! Sends each call to the active center: this one, or the one that holds the lease.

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
const PASSED_ON: [HeaderName; 3] =
    [AUTHORIZATION, CONTENT_LENGTH, HeaderName::from_static(IDEMPOTENCY_KEY_HEADER)];
/// How long a call waits for a center to become active, which spares most callers a retry.
const TAKEOVER_WAIT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// How a standby reaches the active center.
pub(crate) struct Peers {
    over_link: reqwest::Client,
    /// For a center that advertises its API's own URL.
    by_url: reqwest::Client,
}

impl Peers {
    /// `url_tls` takes the place of the system's authorities.
    pub(crate) fn new(
        identity: &Identity,
        url_tls: Option<rustls::ClientConfig>,
    ) -> Result<Self, CenterError> {
        Ok(Self { over_link: client(Some(identity.standby_tls()?))?, by_url: client(url_tls)? })
    }

    /// The client and the base URL for what a center has advertised.
    fn of(&self, advertised: &str) -> (&reqwest::Client, String) {
        if advertised.contains("://") {
            (&self.by_url, advertised.to_owned())
        } else {
            (&self.over_link, format!("https://{advertised}"))
        }
    }
}

fn client(tls: Option<rustls::ClientConfig>) -> reqwest::Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        // Shorter than any sensible --request-timeout, after which the peer closes an idle connection.
        .pool_idle_timeout(Duration::from_secs(2));
    match tls {
        Some(tls) => builder.tls_backend_preconfigured(tls).build(),
        None => builder.build(),
    }
}

pub(super) enum Destination {
    Here(Arc<Active>),
    Peer(String),
}

/// Runs the call here with the [`Active`] center among its extensions, or forwards it.
pub(super) async fn to_active(
    State(api): State<Arc<Api>>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    match destination(&api, !request.headers().contains_key(FORWARDED)).await? {
        Destination::Here(center) => {
            request.extensions_mut().insert(center);
            Ok(next.run(request).await)
        }
        Destination::Peer(url) => forward(&api, &url, request).await,
    }
}

pub(super) async fn destination(api: &Api, may_forward: bool) -> ApiResult<Destination> {
    let (mut active, mut store_status) = (api.active.clone(), api.store_status.clone());
    let deadline = Instant::now() + TAKEOVER_WAIT;
    loop {
        active.mark_unchanged();
        if let Some(center) = api.active_here() {
            return Ok(Destination::Here(center));
        }
        let now = store_status.borrow_and_update().clone();
        if !now.store_up {
            let message =
                "the center cannot reach its database; edges are still served, so try again shortly";
            return Err(ErrorResponse::new(ErrorCode::Unavailable, message));
        }
        if let Some(url) = now.active_url.filter(|_| may_forward) {
            return Ok(Destination::Peer(url));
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

pub(super) async fn forward(api: &Api, url: &str, request: Request) -> ApiResult<Response> {
    let peers = api
        .peers
        .as_ref()
        .ok_or_else(|| ErrorResponse::new(ErrorCode::Internal, "this center has no peers"))?;
    let (parts, body) = request.into_parts();
    let (client, base) = peers.of(url);
    let mut call = client.request(parts.method.clone(), peer_url(&base, &parts.uri)?).header(FORWARDED, "1");
    for name in PASSED_ON {
        if let Some(value) = parts.headers.get(&name) {
            call = call.header(name, value);
        }
    }
    if !body.is_end_stream() {
        call = call.body(reqwest::Body::wrap_stream(body.into_data_stream()));
    }
    let lost = if parts.method.is_safe() { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
    let mut store_status = api.store_status.clone();
    // A paused center keeps its sockets open, so only the lease tells that no response will come.
    let replaced = async {
        drop(store_status.wait_for(|store_status| store_status.active_url.as_deref() != Some(url)).await);
    };
    let response = tokio::select! {
        response = call.send() => response.map_err(|error| {
            let code = if error.is_connect() { ErrorCode::Unavailable } else { lost };
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let cause = cause.last().map(ToString::to_string).unwrap_or_default();
            ErrorResponse::new(code, format!("the active center did not respond ({cause}); try again shortly"))
        })?,
        () = replaced => return Err(ErrorResponse::new(lost, "another center took over; try again shortly")),
        () = api.draining.cancelled(), if parts.method.is_safe() => return Err(draining_refusal().into()),
    };
    let mut response = http::Response::from(response).map(Body::new);
    response.headers_mut().remove(CONNECTION);
    response.headers_mut().remove(TRANSFER_ENCODING);
    Ok(response)
}

/// The same call at another center. URL parsers resolve `..` and backslashes, so the key `a/../b` would become
/// `b` unless its separators were escaped.
fn peer_url(base: &str, target: &Uri) -> ApiResult<String> {
    let path = target.path().replace('\\', "%5C");
    let path = match path.split('/').collect::<Vec<_>>().as_slice() {
        ["", "v1", "channels", channel, "keys", key @ ..] if !key.is_empty() => {
            format!("/v1/channels/{channel}/keys/{}", key.join("%2F"))
        }
        _ => path,
    };
    if path.split('/').any(|segment| matches!(&*percent_decode_str(segment).decode_utf8_lossy(), "." | ".."))
    {
        return Err(ErrorResponse::bad_request(
            "a standby cannot forward . or .. in a path; call the active center",
        ));
    }
    Ok(match target.query() {
        Some(query) => format!("{base}{path}?{query}"),
        None => format!("{base}{path}"),
    })
}
