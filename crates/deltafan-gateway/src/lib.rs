//! Gateways: the configuration protocols of Nacos and Apollo, served from a relay's channels.
//!
//! `nacos` and `apollo` turn requests into *items* that a client listens to, and tell `edges` which of them the
//! client has. That keeps one [`Edge`] for each client instance, and works out its answers. All that this crate
//! knows of the relay is in `relay.rs`, and the relay knows nothing of the two protocols but their ports.

mod apollo;
mod body;
mod caller;
mod edges;
mod http1;
mod nacos;
mod relay;
mod texts;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

pub use caller::Who;
use deltafan_core::ChannelName;
use deltafan_server::{HttpError, quota::Limit};
pub use edges::{Edge, Step};
pub use nacos::GRPC_PORT_OFFSET;
pub use relay::{Connection, Relay, View};
use tokio::io::{AsyncRead, AsyncWrite};

/// For a connection's handshake, and again for its first request.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

/// What a listener speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    NacosHttp,
    NacosGrpc,
    Apollo,
}

/// What the gateways need to know of the relay's configuration.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The relay itself speaks TLS.
    pub has_tls: bool,
    /// A proxy's `X-Forwarded-…` headers are believed.
    pub is_behind_proxy: bool,
    pub max_labels: usize,
    /// Channels that one client may listen to.
    pub max_subscriptions: usize,
    /// Pairs of client and item.
    pub max_watches: Limit,
}

/// The state that all of a relay's gateway connections share.
pub struct Gateways {
    relay: Arc<dyn Relay>,
    settings: Settings,
    edges: Arc<edges::Edges>,
    texts: texts::Texts,
    bodies: body::Budget,
    access_keys: apollo::AccessKeys,
}

/// One connection, as its requests see it.
struct Peer<'a> {
    gateways: &'a Gateways,
    connection: &'a dyn Connection,
    address: IpAddr,
}

impl Gateways {
    /// Gateways with no client yet. [`Self::review`] must run beside them.
    pub fn new(relay: Arc<dyn Relay>, settings: Settings) -> Self {
        Self {
            edges: Arc::new(edges::Edges::new(Arc::clone(&relay), settings)),
            relay,
            settings,
            texts: texts::Texts::default(),
            bodies: body::Budget::default(),
            access_keys: apollo::AccessKeys::default(),
        }
    }

    /// Serves one connection to its end. Any TLS has been taken off `io`.
    pub async fn serve(
        &self,
        protocol: Protocol,
        io: impl AsyncRead + AsyncWrite + Unpin,
        address: IpAddr,
        connection: &dyn Connection,
    ) -> io::Result<()> {
        let peer = &Peer { gateways: self, connection, address: address.to_canonical() };
        // Boxed, so that no connection carries the room for another protocol.
        match protocol {
            Protocol::NacosHttp => Box::pin(http1::serve(io, peer, |it| nacos::respond(it, peer))).await,
            Protocol::NacosGrpc => Box::pin(nacos::serve_grpc(io, peer)).await,
            Protocol::Apollo => Box::pin(http1::serve(io, peer, |it| apollo::respond(it, peer))).await,
        }
    }

    /// Ends the edges that have stopped polling, or whose tokens no longer work. It never returns.
    pub async fn review(&self) {
        self.edges.keep_reviewing().await;
    }

    /// A client that is told "no such configuration" deletes its copy, so only a relay that is sure may say it.
    /// `has` tells whether a view has the configuration, and `view` is the one that lacks it.
    fn check_absence(
        &self,
        (who, channel): (&Who, &ChannelName),
        view: &View,
        has: impl Fn(&View) -> bool,
    ) -> Result<(), HttpError> {
        let newest = self.relay.is_current(channel).then(|| self.relay.view(who, channel)).flatten();
        let is_sure = newest.is_some_and(|it| it.position.version <= view.position.version || !has(&it));
        is_sure.then_some(()).ok_or_else(|| unsure(channel))
    }
}

fn unsure(channel: &ChannelName) -> HttpError {
    unavailable(format!(
        "this relay has no word from the center of {channel}; keep what you have, and try again"
    ))
}

fn unavailable(message: impl Into<std::borrow::Cow<'static, str>>) -> HttpError {
    HttpError::unavailable(deltafan_core::protocol::code::UNAVAILABLE, message)
}
