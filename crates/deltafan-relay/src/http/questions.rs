//! The calls of edges that only the center can reply to. The relay passes each one up its link.

use std::{sync::Arc, time::Duration};

use deltafan_core::{Change, ChannelName, EdgeId, Role, Value, Version, protocol::code};
use deltafan_link::{Down, Fallback, Renewal, Trade, Up};
use deltafan_server::HttpError;
use http::{StatusCode, request::Parts};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::oneshot, task::spawn_blocking, time::timeout};

use super::{
    Frontend, Response, answers,
    query::{Query, optional},
    reply,
    update::{self, BodyForm},
};
use crate::{
    fanout::{Difference, Identity},
    replication::Edition,
    upstream::Question,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=128;

/// Returns the center's reply, or `None` if the center is away or busy. `message` is given the number of the
/// request.
async fn ask(frontend: &Frontend, message: impl FnOnce(u64) -> Up + Send + 'static) -> Option<Down> {
    let (reply, replied) = oneshot::channel();
    frontend.questions.try_send(Question { message: Box::new(message), reply }).ok()?;
    timeout(REPLY_TIMEOUT, replied).await.ok()?.ok()
}

fn center_is_away(what: &str) -> HttpError {
    HttpError::unavailable(
        code::UNAVAILABLE,
        format!("only the center {what}, and it is away or busy; try again later"),
    )
}

fn require_edge(edge: Option<EdgeId>) -> Result<EdgeId, HttpError> {
    edge.ok_or_else(|| HttpError::bad_request("bad_query", "this call needs ?edge=ID"))
}

/// Tells an edge that has no cursor where the center's ledger has it.
pub(super) async fn locate(
    channel: ChannelName,
    who: Identity,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    let edge = require_edge(who.edge)?;
    match ask(frontend, |request| Up::Locate { request, channel, edge }).await {
        Some(Down::Located { point: Some(point), .. }) => Ok(reply::json(json!(point))),
        _ => Err(center_is_away("knows how far this edge has come")),
    }
}

/// Tells an edge the newest version that the center has for it.
pub(super) async fn newest(
    channel: ChannelName,
    who: Identity,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    let edge = require_edge(who.edge)?;
    let labels = who.profile.labels;
    match ask(frontend, |request| Up::Newest { request, channel, edge, labels }).await {
        Some(Down::Newest { version, .. }) => Ok(reply::json(json!({ "version": version }))),
        _ => Err(center_is_away("knows the newest version")),
    }
}

/// Gives an edge that has rejected a version the last one that the fleet accepted, as a snapshot.
pub(super) async fn fall_back(
    request: &Parts,
    query: &Query<'_>,
    channel: ChannelName,
    who: Identity,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    let state = &frontend.state;
    let rejected: Version = optional("version", &query.version)?.ok_or_else(|| {
        HttpError::bad_request("bad_query", "give the version that was rejected as ?version=N")
    })?;
    let away = || center_is_away("knows which version the fleet accepted");
    let (stable, newest) = {
        let view = state.views.get(&channel).ok_or_else(away)?;
        (view.stable.clone().ok_or_else(away)?, view.newest_version())
    };
    let edition = if rejected == stable.version() || rejected == newest {
        let ask_center = ask_for_fallback(Arc::clone(&stable), rejected, frontend);
        match state.fallbacks.get(&channel, rejected, ask_center).await {
            Some(fallback) => fallback,
            // Without the center, an edge that rejected a candidate can still have the stable version.
            None if rejected > stable.version() => Some(stable),
            None => return Err(away()),
        }
    } else {
        None
    };
    match edition.and_then(|edition| Difference::signed_by(&who.key, None, &edition)) {
        Some(snapshot) => {
            update::respond(state, &snapshot, BodyForm::asked_by(query)?, &request.headers).await
        }
        None => Ok(reply::refuse(&HttpError::not_found(
            code::NO_FALLBACK,
            "the fleet has accepted no version before that one in its place",
        ))),
    }
}

/// Returns `None` if the center gave no usable reply, and `Some(None)` if it said that there is no fallback.
async fn ask_for_fallback(
    stable: Arc<Edition>,
    rejected: Version,
    frontend: &Frontend,
) -> Option<Option<Arc<Edition>>> {
    let channel = stable.channel.clone();
    let base = stable.version();
    let (position, changes) =
        match ask(frontend, move |request| Up::FallBack { request, channel, rejected, base }).await? {
            Down::FellBack { fallback: Fallback::Found { position, changes }, .. } => (position, changes),
            Down::FellBack { fallback: Fallback::None, .. } => return Some(None),
            _ => return None,
        };
    let store = frontend.state.blobs.stores.get(&stable.channel);
    let keys = frontend.state.verifier.keys();
    let build = move || {
        // A blob that this relay lacks stays a name. Its blocks are fetched from the center as edges ask for
        // them.
        let resolve = |value: Value| store.as_ref().and_then(|it| it.resolve(value.clone())).unwrap_or(value);
        let changes = changes.into_iter().map(|change| Change { value: change.value.map(resolve), ..change });
        let content = stable.content.apply(changes);
        let is_deleted = false;
        let edition = Edition::new(stable.channel.clone(), position, content, is_deleted);
        edition.check(&keys).ok()?;
        Some(Some(Arc::new(edition)))
    };
    spawn_blocking(build).await.ok()?
}

/// Renews a token. If the body holds a secret, the token is traded for another instead, which the center may
/// allow even for a token that no longer works.
pub(super) async fn renew(
    request: &Parts,
    query: &Query<'_>,
    body: Incoming,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    #[derive(Deserialize)]
    struct Body {
        secret: Option<String>,
    }

    let state = &*frontend.state;
    let token = query.token(request).to_owned();
    let claims = state.verifier.identify(Some(&token))?;
    claims.require_role(&[Role::Edge, Role::Enroll])?;
    let who = query.identity(&claims, state)?;
    let body = answers::read_body(body, state.config.limits.max_edge_message).await?;
    let secret = serde_json::from_slice::<Body>(&body).ok().and_then(|body| body.secret);
    let trade = match secret {
        None if claims.role == Role::Edge => None,
        Some(secret) if SECRET_BYTES.contains(&secret.len()) => {
            let labels = optional("labels", &query.labels)?.unwrap_or_default();
            Some(Trade { edge: require_edge(who.edge.clone())?, labels, secret })
        }
        _ => {
            return Err(HttpError::bad_request(
                code::BAD_MESSAGE,
                r#"the body must be {"secret":"…"}, with 16 to 128 bytes of it"#,
            ));
        }
    };
    if trade.is_none() {
        state.verifier.recheck(&claims, state.clock.now())?;
    } else if !state.refusals.has_room(&claims) {
        return Err(center_is_away("trades tokens"));
    }
    match ask(frontend, |request| Up::Renew { request, token, trade }).await {
        Some(Down::Renewed { outcome: Renewal::Token(token), .. }) => {
            Ok(reply::json(json!({ "token": token })))
        }
        Some(Down::Renewed { outcome: Renewal::Refused { code, message }, .. }) => {
            let (code, status) = status_of(&code);
            if !matches!(code, code::NO_SUCCESSOR | code::UNAVAILABLE) {
                let is_spent = claims.role == Role::Enroll && code != code::ALREADY_ENROLLED;
                let reported = if is_spent { code::TOKEN_USED_UP } else { code };
                state.refusals.report(&claims, who.edge.as_ref(), reported, None);
            }
            Err(HttpError::new(status, code, message))
        }
        _ => Err(center_is_away("renews tokens")),
    }
}

/// Finds the center's code among those that this relay knows, with its HTTP status. An unknown code becomes
/// `unauthorized`.
fn status_of(code: &str) -> (&'static str, StatusCode) {
    let known = [
        (code::TOKEN_REVOKED, StatusCode::UNAUTHORIZED),
        (code::TOKEN_EXPIRED, StatusCode::UNAUTHORIZED),
        (code::FORBIDDEN, StatusCode::FORBIDDEN),
        (code::TOKEN_USED_UP, StatusCode::FORBIDDEN),
        (code::ALREADY_ENROLLED, StatusCode::CONFLICT),
        (code::NO_SUCCESSOR, StatusCode::CONFLICT),
        (code::UNAVAILABLE, StatusCode::SERVICE_UNAVAILABLE),
    ];
    known.into_iter().find(|(own, _)| *own == code).unwrap_or((code::UNAUTHORIZED, StatusCode::UNAUTHORIZED))
}
