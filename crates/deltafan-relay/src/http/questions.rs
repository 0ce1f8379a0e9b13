//! What edges ask over HTTP that only the center can tell.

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
    Front, Response, answers,
    query::{Query, optional},
    reply, update,
};
use crate::{
    fanout::{Difference, Identity},
    replication::Edition,
    upstream::Question,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=128;

/// The center's reply, unless it is away.
async fn ask(front: &Front, message: impl FnOnce(u64) -> Up + Send + 'static) -> Option<Down> {
    let (reply, replied) = oneshot::channel();
    front.questions.try_send(Question { message: Box::new(message), reply }).ok()?;
    timeout(REPLY_TIMEOUT, replied).await.ok()?.ok()
}

fn center_is_away(what: &str) -> HttpError {
    HttpError::unavailable(
        code::UNAVAILABLE,
        format!("only the center {what}, and it is away or busy; try again later"),
    )
}

fn required(edge: Option<EdgeId>) -> Result<EdgeId, HttpError> {
    edge.ok_or_else(|| HttpError::bad_request("bad_query", "this call needs ?edge=ID"))
}

pub(super) async fn locate(
    channel: ChannelName,
    who: Identity,
    front: &Front,
) -> Result<Response, HttpError> {
    let edge = required(who.edge)?;
    match ask(front, |request| Up::Locate { request, channel, edge }).await {
        Some(Down::Located { point: Some(point), .. }) => Ok(reply::json(json!(point))),
        _ => Err(center_is_away("knows how far this edge has come")),
    }
}

pub(super) async fn newest(
    channel: ChannelName,
    who: Identity,
    front: &Front,
) -> Result<Response, HttpError> {
    let (edge, labels) = (required(who.edge)?, who.profile.labels);
    match ask(front, |request| Up::Newest { request, channel, edge, labels }).await {
        Some(Down::Newest { version, .. }) => Ok(reply::json(json!({ "version": version }))),
        _ => Err(center_is_away("knows the newest version")),
    }
}

pub(super) async fn fall_back(
    request: &Parts,
    query: &Query<'_>,
    (channel, who): (ChannelName, Identity),
    front: &Front,
) -> Result<Response, HttpError> {
    let state = &front.state;
    let rejected: Version = optional("version", &query.version)?.ok_or_else(|| {
        HttpError::bad_request("bad_query", "give the version that was rejected as ?version=N")
    })?;
    let away = || center_is_away("knows which version the fleet accepted");
    let held = state.views.get(&channel).and_then(|view| Some((view.stable.clone()?, view.newest_version())));
    let (stable, newest) = held.ok_or_else(away)?;
    let edition = if rejected == stable.version() || rejected == newest {
        let reply = state
            .fallbacks
            .get(&channel, rejected, ask_for_fallback(Arc::clone(&stable), rejected, front))
            .await;
        reply.or_else(|| (rejected > stable.version()).then_some(Some(stable))).ok_or_else(away)?
    } else {
        None
    };
    match edition.and_then(|edition| Difference::signed_by(&who.key, None, &edition)) {
        Some(snapshot) => update::respond(state, &snapshot, query.takes_packs()?, &request.headers).await,
        None => Ok(reply::refuse(&HttpError::not_found(
            code::NO_FALLBACK,
            "the fleet has accepted no version before that one in its place",
        ))),
    }
}

async fn ask_for_fallback(
    stable: Arc<Edition>,
    rejected: Version,
    front: &Front,
) -> Option<Option<Arc<Edition>>> {
    let (channel, base) = (stable.channel.clone(), stable.version());
    let (position, changes) =
        match ask(front, move |request| Up::FallBack { request, channel, rejected, base }).await? {
            Down::FellBack { fallback: Fallback::Found { position, changes }, .. } => (position, changes),
            Down::FellBack { fallback: Fallback::None, .. } => return Some(None),
            _ => return None,
        };
    let (store, keys) = (front.state.blobs.stores.get(&stable.channel), front.state.verifier.keys());
    let build = move || {
        // The blocks of a blob that is not here are asked of the center as edges need them.
        let resolve = |value: Value| store.as_ref().and_then(|it| it.resolve(value.clone())).unwrap_or(value);
        let content =
            stable.content.apply(changes.into_iter().map(|it| Change { value: it.value.map(resolve), ..it }));
        let edition = Edition::new(stable.channel.clone(), position, content, false);
        edition.check(&keys).ok().map(|()| Some(Arc::new(edition)))
    };
    spawn_blocking(build).await.ok()?
}

/// Renews a token. With a body it trades it, which may be allowed for one that no longer works.
pub(super) async fn renew(
    request: &Parts,
    query: &Query<'_>,
    body: Incoming,
    front: &Front,
) -> Result<Response, HttpError> {
    #[derive(Deserialize)]
    struct Body {
        secret: Option<String>,
    }

    let (state, token) = (&*front.state, query.token(request).to_owned());
    let claims = state.verifier.identify(Some(&token))?;
    claims.require_role(&[Role::Edge, Role::Enroll])?;
    let who = query.identity(&claims, state)?;
    let body = answers::read(body, state.config.limits.max_edge_message).await?;
    let secret = serde_json::from_slice::<Body>(&body).ok().and_then(|body| body.secret);
    let trade = match secret {
        None if claims.role == Role::Edge => None,
        Some(secret) if SECRET_BYTES.contains(&secret.len()) => {
            let labels = optional("labels", &query.labels)?.unwrap_or_default();
            Some(Trade { edge: required(who.edge.clone())?, labels, secret })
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
    match ask(front, |request| Up::Renew { request, token, trade }).await {
        Some(Down::Renewed { outcome: Renewal::Token(token), .. }) => {
            Ok(reply::json(json!({ "token": token })))
        }
        Some(Down::Renewed { outcome: Renewal::Refused { code, message }, .. }) => {
            let (code, status) = status_of(&code);
            if !matches!(code, code::NO_SUCCESSOR | code::UNAVAILABLE) {
                let is_spent = claims.role == Role::Enroll && code != code::ALREADY_ENROLLED;
                state.refusals.report(
                    &claims,
                    who.edge.as_ref(),
                    if is_spent { code::TOKEN_USED_UP } else { code },
                    None,
                );
            }
            Err(HttpError::new(status, code, message))
        }
        _ => Err(center_is_away("renews tokens")),
    }
}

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
