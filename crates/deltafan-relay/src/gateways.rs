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

/// The id that clients without a credential are counted against, all together.
const ANONYMOUS: &str = "anonymous";
/// How often to draw a port for `--nacos HOST:0`, since the one for gRPC may be taken.
const PORT_DRAWS: usize = 100;

struct Host {
    state: Arc<RelayState>,
    workers: Workers,
}

pub(crate) fn start(state: Arc<RelayState>, workers: Workers) -> Gateways {
    let (config, limits) = (&state.config, &state.config.limits);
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
        let redraws = if address.port() == 0 { PORT_DRAWS } else { 0 };
        listeners.extend(
            (0..redraws).fold(bind_nacos(address), |bound, _| bound.or_else(|_| bind_nacos(address)))?,
        );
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
        // A relay that was cut off cannot know that a rollout still stands.
        let edge = who.edge.as_ref().filter(|_| self.is_current(channel));
        Some(
            view.served_to(edge, &who.labels, &self.state.config.region)
                .map(|it| view_of(it))
                .unwrap_or_default(),
        )
    }

    fn attend(&self, edge: &Arc<Edge>) {
        // An observer's commands must all reach one worker too.
        let workers = &self.workers;
        let any = || &workers.0[edge.number() as usize % workers.0.len()];
        edge.id().map_or_else(any, |id| workers.of_edge(id)).send_soon(Command::Attend(Arc::clone(edge)));
    }

    fn count_refusal(&self, refusal: &HttpError) {
        self.state.count_refusal(refusal);
    }
}
