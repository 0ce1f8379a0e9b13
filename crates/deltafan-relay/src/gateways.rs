//! The relay as its gateways see it, and their listeners.

use std::{io, net::SocketAddr, sync::Arc};

use deltafan_core::{ChannelName, Role};
use deltafan_gateway::{Edge, GRPC_PORT_OFFSET, Gateways, Protocol, Settings, View, Who};
use deltafan_server::{
    HttpError, ListenError, Listener,
    token::{Claims, TokenError},
};

use crate::{
    config::{Config, limit},
    state::RelayState,
    worker::{Command, Workers, view_of},
};

/// The token id that all clients without a credential share, and are counted against.
const ANONYMOUS: &str = "anonymous";
/// How often to ask for another port for `--nacos HOST:0`, since the gRPC port that goes with it may be taken.
const PORT_DRAWS: usize = 100;

/// The relay's side of [`deltafan_gateway::Relay`].
struct Host {
    state: Arc<RelayState>,
    workers: Workers,
}

pub(crate) fn start(state: Arc<RelayState>, workers: Workers) -> Gateways {
    let config = &state.config;
    let limits = &config.limits;
    let for_all_shards = |each: usize| each.saturating_mul(config.shards() as usize);
    let settings = Settings {
        has_tls: config.server.tls_cert.is_some(),
        is_behind_proxy: config.server.behind_proxy,
        max_labels: limits.max_labels,
        max_subscriptions: limits.max_subscriptions,
        max_watches: limit(for_all_shards(limits.max_slots), limits.max_slots_per_token.map(for_all_shards)),
    };
    Gateways::new(Arc::new(Host { state, workers }), settings)
}

/// The listeners that the flags ask for.
pub(crate) fn bind(config: &Config) -> Result<Vec<(Protocol, Listener)>, ListenError> {
    let bind = |address| Listener::bind(address, &config.server);
    let bind_nacos = |address: SocketAddr| {
        let http = bind(address)?;
        let port = http.address().port().checked_add(GRPC_PORT_OFFSET).ok_or_else(|| ListenError::Bind {
            address,
            cause: io::Error::other("Nacos's gRPC needs the port 1000 above it"),
        })?;
        Ok([(Protocol::NacosGrpc, bind(SocketAddr::new(address.ip(), port))?), (Protocol::NacosHttp, http)])
    };
    let mut listeners = Vec::new();
    if let Some(address) = config.nacos {
        let mut redraws = if address.port() == 0 { PORT_DRAWS } else { 0 };
        let mut bound = bind_nacos(address);
        while bound.is_err() && redraws > 0 {
            redraws -= 1;
            bound = bind_nacos(address);
        }
        listeners.extend(bound?);
    }
    if let Some(address) = config.apollo {
        listeners.push((Protocol::Apollo, bind(address)?));
    }
    Ok(listeners)
}

impl deltafan_gateway::Relay for Host {
    fn verify(&self, token: Option<&str>) -> Result<Arc<Claims>, HttpError> {
        let state = &self.state;
        state.require_ready()?;
        let Some(token) = token else {
            let key = *state.verifier.keys().first().ok_or(TokenError::UnknownKey)?;
            return Ok(Arc::new(Claims::new(ANONYMOUS.into(), Role::Edge, key, state.clock.now())));
        };
        let claims = state.verifier.verify(Some(token), state.clock.now())?;
        claims.require_role(&[Role::Edge]).map(|()| claims)
    }

    fn recheck(&self, claims: &Claims) -> Result<(), HttpError> {
        self.state.require_ready()?;
        Ok(self.state.verifier.recheck(claims, self.state.clock.now())?)
    }

    fn is_current(&self, channel: &ChannelName) -> bool {
        self.state.current.contains(channel) && !self.state.stale.get()
    }

    fn is_public(&self, channel: &ChannelName) -> Option<bool> {
        let known = self.state.views.get(channel).map(|view| view.public);
        known.or_else(|| self.state.holds_all_public.borrow().then_some(false))
    }

    fn view(&self, who: &Who, channel: &ChannelName) -> Option<View> {
        let view = Arc::clone(&*self.state.views.get(channel)?);
        // A relay that was cut off cannot know that a rollout still stands. It then treats the edge as an observer,
        // which gets only the stable version.
        let edge = who.edge.as_ref().filter(|_| self.is_current(channel));
        let edition = view.served_to(edge, &who.labels, &self.state.config.region);
        Some(edition.map(|edition| view_of(edition)).unwrap_or_default())
    }

    fn attend(&self, edge: &Arc<Edge>) {
        let worker = match edge.id() {
            Some(id) => self.workers.of_edge(id),
            // An observer has no id, but its commands too must all reach the same worker.
            None => &self.workers.0[edge.number() as usize % self.workers.0.len()],
        };
        worker.send_soon(Command::Attend(Arc::clone(edge)));
    }

    fn count_refusal(&self, refusal: &HttpError) {
        self.state.count_refusal(refusal);
    }
}
