//! Which path does what, and what each needs first: a method, readiness, a token, a scope.

use deltafan_core::{ChannelName, EdgeId, Role, ValueHash, protocol::code};
use deltafan_server::{HttpError, metrics, require_plain_body};
use http::{HeaderName, HeaderValue, Method, StatusCode, header, request::Parts};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::{
    Client, Front, Outcome, Request, Response, answers, blobs, pull, query::Query, questions, reply,
    snapshot, streams,
};
use crate::{connections::Usage, state::RelayState};

enum Route {
    Health,
    Readiness,
    Metrics,
    Keys,
    Time,
    Snapshot(ChannelName),
    Token,
    Edge(EdgeRoute),
}

/// The calls that need an edge token.
enum EdgeRoute {
    WebSocket,
    Events(ChannelName),
    Updates(ChannelName),
    Acks(ChannelName),
    Cursor(ChannelName),
    Newest(ChannelName),
    Fallback(ChannelName),
    Blob(ChannelName, ValueHash),
}

pub(super) async fn handle(request: Request, front: &Front, client: &Client) -> Outcome {
    let (request, body) = request.into_parts();
    let mut response = match dispatch(&request, body, front, client).await {
        Ok(Outcome::Response(response)) => response,
        Ok(stream) => return stream,
        Err(refusal) => {
            front.state.count_refusal(&refusal);
            reply::refuse(&refusal)
        }
    };
    let headers = response.headers_mut();
    // Any page may call the API, since tokens are never cookies. Metrics stay closed to pages.
    if request.uri.path().starts_with("/v1/") {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        headers
            .insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("etag, deltafan-stale"));
    }
    if front.state.stale.get() {
        headers.insert("deltafan-stale", HeaderValue::from_static("true"));
    }
    if front.state.draining.get() || client.permit.lock().is_overflow() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Outcome::Response(response)
}

async fn dispatch(
    request: &Parts,
    body: Incoming,
    front: &Front,
    client: &Client,
) -> Result<Outcome, HttpError> {
    let state = &*front.state;
    let route = Route::of(request.uri.path())?;
    if request.method == Method::OPTIONS {
        return Ok(Outcome::Response(preflight()));
    }
    let allowed = route.methods();
    if !allowed.split(", ").any(|method| method == request.method) {
        let message = format!("this path takes {allowed}");
        let refusal = HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message);
        return Ok(Outcome::Response(refuse_with(&refusal, &[(header::ALLOW, allowed)], state)));
    }
    if request.method == Method::POST {
        require_plain_body(&request.headers)?;
    }
    if client.permit.lock().is_overflow() && !matches!(route, Route::Health | Route::Metrics) {
        return refuse_overflow(&route, state).map(Outcome::Response);
    }
    Ok(Outcome::Response(match route {
        Route::Health => reply::json(json!({ "status": "ok" })),
        Route::Readiness => report_readiness(request, state)?,
        Route::Metrics => render_metrics(request, front)?,
        Route::Keys => {
            state.require_ready().map(|()| reply::json(json!({ "keys": state.verifier.keys() })))?
        }
        Route::Time => tell_time(state)?,
        Route::Snapshot(channel) => {
            state.require_ready()?;
            require_within_limit(&channel, state)?;
            snapshot::respond(request, &channel, front).await?
        }
        Route::Token => {
            state.require_ready()?;
            Box::pin(questions::renew(request, &Query::of(request)?, body, front)).await?
        }
        Route::Edge(route) => return dispatch_edge(route, request, body, front, client).await,
    }))
}

async fn dispatch_edge(
    route: EdgeRoute,
    request: &Parts,
    body: Incoming,
    front: &Front,
    client: &Client,
) -> Result<Outcome, HttpError> {
    let state = &*front.state;
    match (state.require_ready(), &route) {
        // Browsers never retry an event stream that was refused.
        (Err(refusal), EdgeRoute::Events(_)) => {
            return Ok(Outcome::Response(streams::come_back_later(&refusal)));
        }
        // A draining relay still wants the answers to what it has sent.
        (Err(_), EdgeRoute::Acks(_)) if state.trusting.get() => {}
        (readiness, _) => readiness?,
    }
    let query = Query::of(request)?;
    let claims = query.claims(request, state, &[Role::Edge])?;
    if let EdgeRoute::Events(channel)
    | EdgeRoute::Updates(channel)
    | EdgeRoute::Acks(channel)
    | EdgeRoute::Cursor(channel)
    | EdgeRoute::Newest(channel)
    | EdgeRoute::Fallback(channel)
    | EdgeRoute::Blob(channel, _) = &route
    {
        claims.require_channel(channel).inspect_err(|refusal| {
            let subscriber =
                query.edge().filter(|_| matches!(route, EdgeRoute::Events(_) | EdgeRoute::Updates(_)));
            state.refusals.report(&claims, subscriber.as_ref(), refusal.code, Some(channel));
        })?;
        // A stream is told in its own way, since browsers never retry one that was refused.
        if !matches!(route, EdgeRoute::Events(_)) {
            require_within_limit(channel, state)?;
        }
    }
    let mut identity = query.identity(&claims, state)?;
    let span = tracing::Span::current();
    span.record("edge", identity.edge.as_ref().map(EdgeId::as_str)).record("token", identity.token.as_str());
    let is_download = matches!(route, EdgeRoute::Blob(..));
    let counted = client
        .permit
        .lock()
        .count_against(&mut identity.token, Usage { token_is_bound: identity.token_is_bound, is_download });
    client.trusted.set(counted.is_ok());
    if let Err(full) = counted {
        return Ok(Outcome::Response(turn_away(&route, full.to_string(), state)));
    }
    let wishes = || streams::Wishes::of(&query, state);
    Ok(match route {
        EdgeRoute::WebSocket => match streams::websocket(request, wishes()?, identity, claims) {
            Ok(opening) => Outcome::Stream(opening),
            Err(refusal) => Outcome::Response(refuse_with(&refusal, &streams::UPGRADE_OFFER, state)),
        },
        EdgeRoute::Events(channel) => {
            Outcome::Stream(streams::events(request, wishes()?, query.subscribe(channel)?, identity, claims))
        }
        EdgeRoute::Updates(channel) => Outcome::Response(
            pull::respond(request, &query, channel, identity, &claims, front, client).await?,
        ),
        EdgeRoute::Acks(channel) => Outcome::Response(answers::take(body, channel, identity, front).await?),
        EdgeRoute::Cursor(channel) => Outcome::Response(questions::locate(channel, identity, front).await?),
        EdgeRoute::Newest(channel) => Outcome::Response(questions::newest(channel, identity, front).await?),
        EdgeRoute::Fallback(channel) => Outcome::Response(
            Box::pin(questions::fall_back(request, &query, (channel, identity), front)).await?,
        ),
        EdgeRoute::Blob(channel, blob) => {
            // Boxed, so that polls do not pay for its room.
            let mut response =
                Box::pin(blobs::respond(&query, (&channel, blob), &identity.key, state)).await?;
            // An idle connection would keep another edge out. After a refusal, the next may reach another relay.
            if client.permit.lock().is_crowded() || !response.status().is_success() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Outcome::Response(response)
        }
    })
}

/// Refuses a connection that its token has no room for, and closes it, since it is counted against nobody.
fn turn_away(route: &EdgeRoute, message: String, state: &RelayState) -> Response {
    let refusal = HttpError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_connections", message);
    state.count_refusal(&refusal);
    let mut response = match route {
        EdgeRoute::Events(_) => streams::come_back_later(&refusal),
        _ => reply::refuse(&refusal),
    };
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

fn refuse_overflow(route: &Route, state: &RelayState) -> Result<Response, HttpError> {
    let refusal = reply::full();
    if !matches!(route, Route::Edge(EdgeRoute::Events(_))) {
        return Err(refusal);
    }
    state.count_refusal(&refusal);
    Ok(streams::come_back_later(&refusal))
}

fn refuse_with(refusal: &HttpError, headers: &[(HeaderName, &'static str)], state: &RelayState) -> Response {
    state.count_refusal(refusal);
    let mut response = reply::refuse(refusal);
    response
        .headers_mut()
        .extend(headers.iter().map(|(name, value)| (name.clone(), HeaderValue::from_static(value))));
    response
}

impl Route {
    fn of(path: &str) -> Result<Self, HttpError> {
        let unknown = || {
            HttpError::not_found("not_found", "a relay has no such path; publishing is done at the center")
        };
        let Some((name, call)) = path.strip_prefix("/v1/channels/").and_then(|rest| rest.split_once('/'))
        else {
            return match path {
                "/healthz" => Ok(Self::Health),
                "/readyz" => Ok(Self::Readiness),
                "/metrics" => Ok(Self::Metrics),
                "/v1/keys" => Ok(Self::Keys),
                "/v1/time" => Ok(Self::Time),
                "/v1/ws" => Ok(Self::Edge(EdgeRoute::WebSocket)),
                "/v1/token" => Ok(Self::Token),
                _ => Err(unknown()),
            };
        };
        let channel = percent_decode_str(name).decode_utf8_lossy().parse::<ChannelName>();
        let channel = channel.map_err(|cause| HttpError::bad_request("bad_channel", cause.to_string()))?;
        match call {
            "events" => Ok(Self::Edge(EdgeRoute::Events(channel))),
            "updates" => Ok(Self::Edge(EdgeRoute::Updates(channel))),
            "acks" => Ok(Self::Edge(EdgeRoute::Acks(channel))),
            "cursor" => Ok(Self::Edge(EdgeRoute::Cursor(channel))),
            "newest" => Ok(Self::Edge(EdgeRoute::Newest(channel))),
            "fallback" => Ok(Self::Edge(EdgeRoute::Fallback(channel))),
            "snapshot" => Ok(Self::Snapshot(channel)),
            _ => {
                let blob =
                    call.strip_prefix("blobs/").and_then(|hash| hash.parse().ok()).ok_or_else(unknown)?;
                Ok(Self::Edge(EdgeRoute::Blob(channel, blob)))
            }
        }
    }

    /// As the `Allow` header lists them.
    fn methods(&self) -> &'static str {
        match self {
            Self::Edge(EdgeRoute::Acks(_)) | Self::Token => "POST, OPTIONS",
            Self::Edge(_) => "GET, OPTIONS",
            _ => "GET, HEAD, OPTIONS",
        }
    }
}

/// A relay without the center is ready, or an outage of the center would take every relay out of its balancer.
fn report_readiness(request: &Parts, state: &RelayState) -> Result<Response, HttpError> {
    state.require_ready()?;
    let is_current = state.linked.get() && !state.stale.get();
    if Query::of(request)?.wants_current()? && !is_current {
        return Err(HttpError::unavailable(
            code::STALE,
            "this relay has lost the center, and serves what it has",
        ));
    }
    Ok(reply::json(json!({ "status": "ready", "current": is_current })))
}

fn tell_time(state: &RelayState) -> Result<Response, HttpError> {
    let now_ms = state.clock.certain_ms().ok_or_else(|| {
        let message = "this relay has not reached the center since it started, so it does not know the time";
        HttpError::unavailable(code::UNAVAILABLE, message)
    })?;
    let mut response = reply::json(json!({ "now_ms": now_ms }));
    // An edge asks beside each new stream, and must not hold a second connection for that.
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    Ok(response)
}

fn require_within_limit(channel: &ChannelName, state: &RelayState) -> Result<(), HttpError> {
    let limit = state.limit.read();
    limit
        .covers(channel)
        .then_some(())
        .ok_or_else(|| HttpError::unavailable(code::UNAVAILABLE, limit.refusal(channel)))
}

fn preflight() -> Response {
    let mut response = reply::empty(StatusCode::NO_CONTENT);
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            "authorization, content-type, if-none-match, last-event-id, *",
        ),
        (header::ACCESS_CONTROL_MAX_AGE, "86400"),
    ];
    response.headers_mut().extend(allowed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn render_metrics(request: &Parts, front: &Front) -> Result<Response, HttpError> {
    let (state, own) = (&*front.state, &front.state.metrics);
    if front.metrics_access.needs_token(request) {
        // No token can be checked yet. This much an alert needs, and `/readyz` tells it to anyone.
        if !state.trusting.get() {
            return Ok(reply::with_body(metrics::CONTENT_TYPE, crate::metrics::NOT_READY));
        }
        Query::of(request)?.claims(request, state, &[Role::Viewer, Role::Admin])?;
    }
    own.ready.set(state.require_ready().is_ok().into());
    own.center_up.set(state.linked.get().into());
    own.channels.set(state.views.len() as i64);
    let traffic = &front.link_traffic;
    for (counter, bytes) in
        [(&own.link_sent_bytes, traffic.sent_bytes()), (&own.link_received_bytes, traffic.received_bytes())]
    {
        counter.inc_by(bytes.saturating_sub(counter.get()));
    }
    Ok(reply::with_body(metrics::CONTENT_TYPE, metrics::render(&own.registry)))
}
