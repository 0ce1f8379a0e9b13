//! Relays and edges, across channels.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    CenterInfo, EdgeDetail, EdgeSearch, EdgeSearchQuery, Fleet, ForgetRequest, Forgotten, RecoverRequest,
    Recovered, RelayList,
};
use deltafan_core::EdgeId;
use http::StatusCode;

use super::to_its_end;
use crate::api::Api;
use crate::api::caller::{Admin, Caller, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::response::{ApiResult, json, of_reply};
use crate::api::upload::{SizeLimit, Upload};
use crate::machine::{self, Reply};
use crate::new_event::NewEvent;

/// Gives the fleet at a glance.
#[utoipa::path(get, path = "/v1/fleet", tag = "fleet",
    responses((status = 200, description = "The center, the totals and the relays.", body = Fleet)))]
pub(in crate::api) async fn get_fleet(
    caller: Caller<Viewer>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
) -> ApiResult {
    let observation = caller.center.observe().await?;
    let center = CenterInfo {
        release: env!("CARGO_PKG_VERSION").to_owned(),
        store: if api.peers.is_some() { "postgres" } else { "sqlite" }.to_owned(),
        active_since: caller.center.since.into(),
        link_received_bytes: api.metrics.link_received_bytes(),
    };
    let machine::Gauges {
        channels,
        channels_diverged,
        rollouts_running,
        edges_online,
        edges_offline,
        duplicate_edges,
        ..
    } = observation.gauges;
    let relays = observation.relays;
    let fleet = Fleet {
        center,
        channels,
        channels_diverged,
        rollouts_running,
        edges_online,
        edges_offline,
        duplicate_edges,
        relays,
    };
    json(StatusCode::OK, fleet).await
}

/// Lists the relays.
#[utoipa::path(get, path = "/v1/relays", tag = "fleet",
    responses((status = 200, description = "Every relay.", body = RelayList)))]
pub(in crate::api) async fn list_relays(caller: Caller<Viewer>, _: NoQuery) -> ApiResult {
    json(StatusCode::OK, RelayList { relays: caller.center.observe().await?.relays }).await
}

/// Finds edges by a part of their id.
#[utoipa::path(get, path = "/v1/edges", tag = "fleet",
    params(EdgeSearchQuery),
    responses((status = 200, description = "One page.", body = EdgeSearch)))]
pub(in crate::api) async fn search_edges(
    caller: Caller<Viewer>,
    Query(query): Query<EdgeSearchQuery>,
) -> ApiResult {
    caller.ask(machine::Request::SearchEdges(caller.scope(), query)).await
}

/// Gives what one edge holds of each of its channels.
#[utoipa::path(get, path = "/v1/edges/{edge}", tag = "fleet",
    params(("edge" = String, Path, description = "The edge's id.")),
    responses((status = 200, description = "The edge.", body = EdgeDetail)))]
pub(in crate::api) async fn get_edge(
    caller: Caller<Viewer>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
) -> ApiResult {
    caller.ask(machine::Request::Edge(caller.scope(), edge)).await
}

/// Drops edges or a relay that are gone for good.
#[utoipa::path(post, path = "/v1/forget", tag = "fleet",
    request_body = ForgetRequest,
    responses((status = 200, description = "How many edges went.", body = Forgotten)))]
pub(in crate::api) async fn forget(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let Upload { body, kept, .. } = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    let forget = async move {
        let event = event_of_forgetting(&body).by(&caller.actor());
        let attempt = event.clone();
        let call = caller.center.forget(&caller.claims.id, body, kept);
        let describe = |reply: &Reply| match reply {
            Reply::Forgotten(Forgotten { edges }) => Some(event.with("forgotten", edges)),
            _ => None,
        };
        caller.center.events.record_around(attempt, call, describe).await
    };
    of_reply(to_its_end(forget).await?).await
}

fn event_of_forgetting(ForgetRequest { edges, channel, relay }: &ForgetRequest) -> NewEvent {
    let what = match (relay, &edges[..]) {
        (Some(relay), _) => format!("relay {relay} and its edges"),
        (None, [edge]) => format!("the edge {edge}"),
        (None, _) => format!("{} edges", edges.len()),
    };
    let place = channel.as_ref().map(|channel| format!(" on {channel}")).unwrap_or_default();
    let event = NewEvent::new("edges.forgotten", format!("forgot {what}{place}")).with("edges", edges);
    channel.iter().fold(event.with("relay", relay), NewEvent::on)
}

/// Ends a divergence, keeping the fleet's content or the center's.
#[utoipa::path(post, path = "/v1/recover", tag = "fleet",
    request_body = RecoverRequest,
    responses((status = 200, description = "The new versions.", body = Recovered)))]
pub(in crate::api) async fn recover(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    caller.ask(machine::Request::Recover { author: caller.author(), request }).await
}
