//! Relays and edges, across channels.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    CenterInfo, EdgeDetail, EdgeSearch, EdgeSearchQuery, Fleet, ForgetRequest, Forgotten, RecoverRequest,
    Recovered, RelayList,
};
use deltafan_core::EdgeId;

use super::{calls, run_to_end};
use crate::api::Api;
use crate::api::caller::{Admin, Caller, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::refusal::ApiResult;
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::{SizeLimit, Upload};
use crate::api::viewers::{ForViewers, Quote};
use crate::machine;
use crate::metrics::Observation;
use crate::new_event::NewEvent;

pub(super) fn routes() -> Routes {
    calls!(get_fleet, list_relays, search_edges, get_edge, forget, recover)
}

/// Gives the fleet at a glance.
#[utoipa::path(get, path = "/v1/fleet", tag = "fleet",
    responses((status = 200, description = "The center, the totals and the relays.", body = Fleet)))]
async fn get_fleet(
    caller: Caller<Viewer>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
) -> ApiResult<Reply<Fleet>> {
    let Observation { gauges, relays } = caller.center.observe().await?;
    // Only centers that share a PostgreSQL database have peers.
    let store = if api.peers.is_some() { "postgres" } else { "sqlite" };
    let center = CenterInfo {
        release: env!("CARGO_PKG_VERSION").to_owned(),
        store: store.to_owned(),
        active_since: caller.center.since.into(),
        link_received_bytes: api.metrics.link_received_bytes(),
    };
    let fleet = Fleet {
        center,
        channels: gauges.channels,
        channels_diverged: gauges.channels_diverged,
        rollouts_running: gauges.rollouts_running,
        edges_online: gauges.edges_online,
        edges_offline: gauges.edges_offline,
        duplicate_edges: gauges.duplicate_edges,
        relays,
    };
    caller.reply(fleet).await
}

/// A viewer sees all of it.
impl ForViewers for Fleet {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Lists the relays.
#[utoipa::path(get, path = "/v1/relays", tag = "fleet",
    responses((status = 200, description = "Every relay.", body = RelayList)))]
async fn list_relays(caller: Caller<Viewer>, _: NoQuery) -> ApiResult<Reply<RelayList>> {
    let relays = caller.center.observe().await?.relays;
    caller.reply(RelayList { relays }).await
}

/// A viewer sees all of it.
impl ForViewers for RelayList {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Finds edges by a part of their id.
#[utoipa::path(get, path = "/v1/edges", tag = "fleet",
    params(EdgeSearchQuery),
    responses((status = 200, description = "One page.", body = EdgeSearch)))]
async fn search_edges(
    caller: Caller<Viewer>,
    Query(query): Query<EdgeSearchQuery>,
) -> ApiResult<Reply<EdgeSearch>> {
    let found = caller.ask(machine::Request::search_edges(caller.scope(), query)).await?;
    caller.reply(found).await
}

impl ForViewers for EdgeSearch {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        self.edges.iter_mut().flat_map(EdgeDetail::conceal).collect()
    }
}

/// Gives what one edge holds of each of its channels.
#[utoipa::path(get, path = "/v1/edges/{edge}", tag = "fleet",
    params(("edge" = String, Path, description = "The edge's id.")),
    responses((status = 200, description = "The edge.", body = EdgeDetail)))]
async fn get_edge(
    caller: Caller<Viewer>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
) -> ApiResult<Reply<EdgeDetail>> {
    let detail = caller.ask(machine::Request::edge(caller.scope(), edge)).await?;
    caller.reply(detail).await
}

impl ForViewers for EdgeDetail {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        let mut quotes = Vec::new();
        for entry in &mut self.channels {
            entry.applied_digest = None;
            for text in entry.reason.iter_mut().chain(&mut entry.result) {
                quotes.push(Quote::about(&entry.channel, text));
            }
        }
        quotes
    }
}

/// Drops edges or a relay that are gone for good.
#[utoipa::path(post, path = "/v1/forget", tag = "fleet",
    request_body = ForgetRequest,
    responses((status = 200, description = "How many edges went.", body = Forgotten)))]
async fn forget(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Forgotten>> {
    let Upload { body, kept, .. } = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    run_to_end(async move {
        let event = event_of_forgetting(&body).by(&caller.actor());
        let attempt = event.clone();
        let forgetting = caller.center.forget(&caller.claims.id, body, kept);
        let describe = |forgotten: &Forgotten| Some(event.with("forgotten", forgotten.edges));
        let forgotten = caller.center.events.record_around(attempt, forgetting, describe).await?;
        caller.reply(forgotten).await
    })
    .await
}

fn event_of_forgetting(request: &ForgetRequest) -> NewEvent {
    let ForgetRequest { edges, channel, relay } = request;
    let what = match (relay, &edges[..]) {
        (Some(relay), _) => format!("relay {relay} and its edges"),
        (None, [edge]) => format!("the edge {edge}"),
        (None, _) => format!("{} edges", edges.len()),
    };
    let place = channel.as_ref().map(|channel| format!(" on {channel}")).unwrap_or_default();
    let text = format!("forgot {what}{place}");
    let event = NewEvent::new("edges.forgotten", text).with("edges", edges).with("relay", relay);
    match channel {
        Some(channel) => event.on(channel),
        None => event,
    }
}

/// Ends a divergence, keeping the fleet's content or the center's.
#[utoipa::path(post, path = "/v1/recover", tag = "fleet",
    request_body = RecoverRequest,
    responses((status = 200, description = "The new versions.", body = Recovered)))]
async fn recover(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Recovered>> {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    let recovered = caller.ask(machine::Request::recover(caller.author(), request)).await?;
    caller.reply(recovered).await
}
