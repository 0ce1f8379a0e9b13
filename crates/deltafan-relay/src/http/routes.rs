//! Which path does what, and what each needs first: a method, readiness, a token, a scope.

use deltafan_core::{ChannelName, EdgeId, Role, ValueHash, protocol::code};
use deltafan_server::{HttpError, metrics, require_plain_body};
use http::{HeaderName, HeaderValue, Method, StatusCode, header, request::Parts};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use prometheus::IntCounter;
use serde_json::json;

use super::{
    Client, Frontend, Handled, Request, Response, answers, blobs, pull, query::Query, questions, reply,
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

impl EdgeRoute {
    /// The channel that the path names.
    fn channel(&self) -> Option<&ChannelName> {
        match self {
            Self::WebSocket => None,
            Self::Events(channel)
            | Self::Updates(channel)
            | Self::Acks(channel)
            | Self::Cursor(channel)
            | Self::Newest(channel)
            | Self::Fallback(channel)
            | Self::Blob(channel, _) => Some(channel),
        }
    }
}

pub(super) async fn handle(request: Request, frontend: &Frontend, client: &Client) -> Handled {
    let (request, body) = request.into_parts();
    let mut response = match dispatch(&request, body, frontend, client).await {
        Ok(Handled::Response(response)) => response,
        Ok(stream) => return stream,
        Err(refusal) => {
            frontend.state.count_refusal(&refusal);
            reply::refuse(&refusal)
        }
    };
    let headers = response.headers_mut();
    // Any web page may call the API, since tokens are never cookies. The metrics stay closed to web pages.
    if request.uri.path().starts_with("/v1/") {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        headers
            .insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("etag, deltafan-stale"));
    }
    if frontend.state.stale.get() {
        headers.insert("deltafan-stale", HeaderValue::from_static("true"));
    }
    if frontend.state.draining.get() || client.permit.lock().is_overflow() {
        reply::close_after(&mut response);
    }
    Handled::Response(response)
}

async fn dispatch(
    request: &Parts,
    body: Incoming,
    frontend: &Frontend,
    client: &Client,
) -> Result<Handled, HttpError> {
    let state = &*frontend.state;
    let route = Route::of(request.uri.path())?;
    if request.method == Method::OPTIONS {
        return Ok(Handled::Response(preflight()));
    }
    let allowed = route.methods();
    if !allowed.split(", ").any(|method| method == request.method) {
        let message = format!("this path takes {allowed}");
        let refusal = HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message);
        return Ok(Handled::Response(refuse_with(&refusal, &[(header::ALLOW, allowed)], state)));
    }
    if request.method == Method::POST {
        require_plain_body(&request.headers)?;
    }
    if client.permit.lock().is_overflow() && !matches!(route, Route::Health | Route::Metrics) {
        return refuse_overflow(&route, state).map(Handled::Response);
    }
    Ok(Handled::Response(match route {
        Route::Health => reply::json(json!({ "status": "ok" })),
        Route::Readiness => report_readiness(request, state)?,
        Route::Metrics => render_metrics(request, frontend)?,
        Route::Keys => {
            state.require_ready()?;
            reply::json(json!({ "keys": state.verifier.keys() }))
        }
        Route::Time => tell_time(state)?,
        Route::Snapshot(channel) => {
            state.require_ready()?;
            require_within_limit(&channel, state)?;
            snapshot::respond(request, &channel, frontend).await?
        }
        Route::Token => {
            state.require_ready()?;
            Box::pin(questions::renew(request, &Query::of(request)?, body, frontend)).await?
        }
        Route::Edge(route) => return dispatch_edge(route, request, body, frontend, client).await,
    }))
}

async fn dispatch_edge(
    route: EdgeRoute,
    request: &Parts,
    body: Incoming,
    frontend: &Frontend,
    client: &Client,
) -> Result<Handled, HttpError> {
    let state = &*frontend.state;
    match (state.require_ready(), &route) {
        // Browsers never retry an event stream that was refused.
        (Err(refusal), EdgeRoute::Events(_)) => {
            return Ok(Handled::Response(streams::come_back_later(&refusal)));
        }
        // A draining relay still wants the answers to what it has sent.
        (Err(_), EdgeRoute::Acks(_)) if state.trusting.get() => {}
        (readiness, _) => readiness?,
    }
    let query = Query::of(request)?;
    let claims = query.claims(request, state, &[Role::Edge])?;
    if let Some(channel) = route.channel() {
        if let Err(refusal) = claims.require_channel(channel) {
            let subscribes = matches!(route, EdgeRoute::Events(_) | EdgeRoute::Updates(_));
            let subscriber = query.edge().filter(|_| subscribes);
            state.refusals.report(&claims, subscriber.as_ref(), refusal.code, Some(channel));
            return Err(refusal);
        }
        // An event stream learns of the limit from an error on the stream, since browsers never retry one
        // that was refused.
        if !matches!(route, EdgeRoute::Events(_)) {
            require_within_limit(channel, state)?;
        }
    }
    let mut identity = query.identity(&claims, state)?;
    let span = tracing::Span::current();
    span.record("edge", identity.edge.as_ref().map(EdgeId::as_str)).record("token", identity.token.as_str());
    let is_download = matches!(route, EdgeRoute::Blob(..));
    let usage = Usage { token_is_bound: identity.token_is_bound, is_download };
    let counted = client.permit.lock().count_against(&mut identity.token, usage);
    client.trusted.set(counted.is_ok());
    if let Err(full) = counted {
        return Ok(Handled::Response(turn_away(&route, full.to_string(), state)));
    }
    let options = || streams::StreamOptions::of(&query, state);
    Ok(match route {
        EdgeRoute::WebSocket => match streams::websocket(request, options()?, identity, claims) {
            Ok(opening) => Handled::Stream(opening),
            Err(refusal) => Handled::Response(refuse_with(&refusal, &streams::UPGRADE_HEADERS, state)),
        },
        EdgeRoute::Events(channel) => {
            Handled::Stream(streams::events(request, options()?, query.subscribe(channel)?, identity, claims))
        }
        EdgeRoute::Updates(channel) => Handled::Response(
            pull::respond(request, &query, channel, identity, &claims, frontend, client).await?,
        ),
        EdgeRoute::Acks(channel) => {
            Handled::Response(answers::take(body, channel, identity, frontend).await?)
        }
        EdgeRoute::Cursor(channel) => {
            Handled::Response(questions::locate(channel, identity, frontend).await?)
        }
        EdgeRoute::Newest(channel) => {
            Handled::Response(questions::newest(channel, identity, frontend).await?)
        }
        EdgeRoute::Fallback(channel) => Handled::Response(
            Box::pin(questions::fall_back(request, &query, channel, identity, frontend)).await?,
        ),
        EdgeRoute::Blob(channel, blob) => {
            // This is boxed, so that polls do not pay for the size of its future.
            let mut response = Box::pin(blobs::respond(&query, &channel, blob, &identity.key, state)).await?;
            // On a crowded relay, an idle connection would keep another edge out. After a refusal, a new
            // connection may reach another relay, which may have the blob.
            if client.permit.lock().is_crowded() || !response.status().is_success() {
                reply::close_after(&mut response);
            }
            Handled::Response(response)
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
    reply::close_after(&mut response);
    response
}

/// Refuses a request on a connection that found the relay full.
fn refuse_overflow(route: &Route, state: &RelayState) -> Result<Response, HttpError> {
    let refusal = reply::relay_is_full();
    if !matches!(route, Route::Edge(EdgeRoute::Events(_))) {
        return Err(refusal);
    }
    state.count_refusal(&refusal);
    Ok(streams::come_back_later(&refusal))
}

fn refuse_with(refusal: &HttpError, headers: &[(HeaderName, &'static str)], state: &RelayState) -> Response {
    state.count_refusal(refusal);
    let mut response = reply::refuse(refusal);
    for (name, value) in headers {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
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

    /// The methods that the path takes, as the `Allow` header lists them.
    fn methods(&self) -> &'static str {
        match self {
            Self::Edge(EdgeRoute::Acks(_)) | Self::Token => "POST, OPTIONS",
            Self::Edge(_) => "GET, OPTIONS",
            _ => "GET, HEAD, OPTIONS",
        }
    }
}

/// A relay that has lost the center is still ready. Otherwise an outage of the center would take every relay
/// out of its balancer.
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
    // An edge asks for the time whenever it opens a stream, and must not keep a second connection for that.
    reply::close_after(&mut response);
    Ok(response)
}

fn require_within_limit(channel: &ChannelName, state: &RelayState) -> Result<(), HttpError> {
    let limit = state.limit.read();
    if !limit.covers(channel) {
        return Err(HttpError::unavailable(code::UNAVAILABLE, limit.refusal(channel)));
    }
    Ok(())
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

fn render_metrics(request: &Parts, frontend: &Frontend) -> Result<Response, HttpError> {
    let state = &*frontend.state;
    let own = &state.metrics;
    if frontend.metrics_access.needs_token(request) {
        // Without the center's keys, no token can be checked. The relay still says that it is not ready,
        // because an alert needs that, and `/readyz` tells it to anyone.
        if !state.trusting.get() {
            return Ok(reply::with_body(metrics::CONTENT_TYPE, crate::metrics::NOT_READY));
        }
        Query::of(request)?.claims(request, state, &[Role::Viewer, Role::Admin])?;
    }
    own.ready.set(state.require_ready().is_ok().into());
    own.center_up.set(state.linked.get().into());
    own.channels.set(state.views.len() as i64);
    let traffic = &frontend.link_traffic;
    let raise_to = |counter: &IntCounter, total: u64| counter.inc_by(total.saturating_sub(counter.get()));
    raise_to(&own.link_sent_bytes, traffic.sent_bytes());
    raise_to(&own.link_received_bytes, traffic.received_bytes());
    Ok(reply::with_body(metrics::CONTENT_TYPE, metrics::render(&own.registry)))
}
