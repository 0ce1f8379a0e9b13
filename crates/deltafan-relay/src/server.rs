//! Starting a relay's parts, and stopping them in order.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use deltafan_blobs::BlobStores;
use deltafan_core::{RelayName, Role};
use deltafan_gateway::Protocol;
use deltafan_link::{
    Features, Hello, Joining,
    quic::{Dialer, LinkError, Proxy},
};
use deltafan_server::{
    ListenError, Listener, TlsError,
    files::{DirLock, FileError},
    raise_open_file_limit,
    token::Claims,
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    blobs::Blobs,
    cache::{CacheError, Database, Stored, Writer},
    config::{Config, limit},
    connections::Connections,
    downstream::{BindError, Downstream},
    gateways,
    http::{Entrance, Frontend, GatewayPort, accept_connections},
    name::own_name,
    replication::{HistoryLimits, ParentSettings, Replication, ReplicationSettings},
    state::RelayState,
    upstream::{Connector, TokenFileError, Upstream, read_token},
    worker::{self, Command, Workers},
};

const QUEUED_INTERESTS: usize = 4096;
const QUEUED_QUESTIONS: usize = 1024;
/// The file descriptors that connections must leave to the cache, the link and the runtime.
const RESERVED_FILES: u64 = 48;
const RESERVED_FILES_PER_SHARD: u64 = 2;
/// How many connections may be open beyond the limit, to be told that the relay is full or to get a health check.
const MAX_OVERFLOW: u64 = 128;
/// Those connections take at most this fraction of the file descriptors.
const OVERFLOW_FRACTION: u64 = 16;
/// The share of `--drain` in which the workers close their streams. The rest is for the link and the cache.
const DRAIN_SHARE_OF_WORKERS: f32 = 0.75;

/// Why a relay did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Token(#[from] TokenFileError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Cache(#[from] CacheError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("the system refused a thread or a descriptor: {0}")]
    System(#[from] io::Error),
}

impl From<BindError> for StartError {
    fn from(error: BindError) -> Self {
        match error {
            BindError::File(cause) => Self::File(cause),
            BindError::Link(cause) => Self::Link(cause),
        }
    }
}

/// A running relay.
pub struct Relay {
    address: SocketAddr,
    gateway_addresses: Vec<(Protocol, SocketAddr)>,
    quic_address: Option<SocketAddr>,
    state: Arc<RelayState>,
    workers: Workers,
    upstream: JoinHandle<()>,
    stop_upstream: CancellationToken,
    _listening: AbortOnDropHandle<()>,
    /// The gateways' periodic work, if the relay has any gateway.
    _reviewing: Option<AbortOnDropHandle<()>>,
    _lock: DirLock,
}

/// Starts a relay on the current tokio runtime. It listens on return, and joins the center when it can.
pub async fn start(mut config: Config) -> Result<Relay, StartError> {
    let ca = pinned_ca(&config)?;
    let dialer = Dialer::new(&ca, config.link_timeout)?.over(config.link).through(Proxy::from_env());
    let tls = config.server.tls_config()?;
    let lock = DirLock::acquire(&config.data)?;
    let name = own_name(&config)?;
    let Disk { database, stored, blobs } = open_disk(&config, &ca).await?;
    tokio::spawn(BlobStores::keep_collecting(Arc::downgrade(&blobs.stores)));

    let open_files = raise_open_file_limit();
    let max_overflow = MAX_OVERFLOW.min(open_files / OVERFLOW_FRACTION);
    let connections = Arc::new(limit_connections(&config, open_files - max_overflow));
    let listener = Listener::bind(config.listen, &config.server)?;
    let gateway_listeners = gateways::bind(&config)?;
    if config.apollo.is_some() {
        // The relay keeps the access keys at hand, so that it can let Apollo's clients in while the center is away.
        config.warm.extend(deltafan_core::ACCESS_KEYS_CHANNEL.parse().ok());
    }

    let state = Arc::new(RelayState::new(config, blobs));
    let downstream = Downstream::bind(Arc::clone(&state))?;
    let (interest_sender, interests) = mpsc::channel(QUEUED_INTERESTS);
    let spawn = |shard| worker::spawn(shard, Arc::clone(&state), interest_sender.clone());
    let workers = Workers((0..state.config.shards()).map(spawn).collect::<io::Result<_>>()?);

    let (question_sender, questions) = mpsc::channel(QUEUED_QUESTIONS);
    let frontend = Frontend::new(
        Arc::clone(&state),
        workers.clone(),
        question_sender,
        dialer.traffic(),
        deltafan_server::metrics::Access::of(&listener, &state.config.server),
    );
    let cache = Writer::spawn(database, state.metrics.cache_write_failures.clone())?;
    let replication = resume(&state, &name, stored);
    let quic_address = downstream.address();
    let hello = hello(&state.config, name, Joining { key: downstream.key(), ..Joining::default() });
    let token_file = state.config.token_file.clone();
    let connector = Connector { dialer, ca, token_file, hello, state: Arc::clone(&state) };
    let upstream =
        Upstream::new(replication, connector, downstream, cache, workers.clone(), Arc::clone(&state));
    let stop_upstream = CancellationToken::new();

    let address = listener.address();
    let gateway_addresses: Vec<_> =
        gateway_listeners.iter().map(|(protocol, listener)| (*protocol, listener.address())).collect();
    let gateways = Arc::new(gateways::start(Arc::clone(&state), workers.clone()));
    let mut entrances = vec![Entrance { listener, tls: tls.clone().map(Into::into), gateway: None }];
    for (protocol, listener) in gateway_listeners {
        let mut tls = tls.clone();
        if let (Some(tls), Protocol::NacosGrpc) = (&mut tls, protocol) {
            Arc::make_mut(tls).alpn_protocols = vec![b"h2".to_vec()];
        }
        let gateway = Some(GatewayPort { gateways: Arc::clone(&gateways), protocol });
        entrances.push(Entrance { listener, tls: tls.map(Into::into), gateway });
    }

    let reviewing =
        (!gateway_addresses.is_empty()).then(|| tokio::spawn(async move { gateways.review().await }));
    let upstream = tokio::spawn(upstream.run(interests, questions, stop_upstream.clone()));
    let listening =
        tokio::spawn(accept_connections(entrances, Arc::new(frontend), connections, max_overflow as usize));
    Ok(Relay {
        address,
        gateway_addresses,
        quic_address,
        state,
        workers,
        upstream,
        stop_upstream,
        _listening: AbortOnDropHandle::new(listening),
        _reviewing: reviewing.map(AbortOnDropHandle::new),
        _lock: lock,
    })
}

impl Relay {
    /// Where edges connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where relays below connect, with `--quic`.
    pub fn quic_address(&self) -> Option<SocketAddr> {
        self.quic_address
    }

    pub(crate) fn gateway_address(&self, protocol: Protocol) -> Option<SocketAddr> {
        self.gateway_addresses.iter().find_map(|(own, address)| (*own == protocol).then_some(*address))
    }

    /// Waits until the relay has joined a center, and holds every public channel.
    pub async fn joined(&self) {
        let _ = self.state.holds_all_public.subscribe().wait_for(|holds| *holds).await;
    }

    /// Closes the streams a few at a time, sends the last acks up and writes the cache, within `--drain`.
    pub async fn shutdown(self) {
        let time = self.state.config.server.drain;
        tracing::info!(within = ?time, "draining");
        self.state.draining.set(true);
        let drain = async {
            let mut drained = Vec::new();
            for worker in self.workers.0.iter() {
                let (done, waited) = oneshot::channel();
                let _ = worker.send(Command::Drain(time.mul_f32(DRAIN_SHARE_OF_WORKERS), done)).await;
                drained.push(waited);
            }
            for worker in drained {
                let _ = worker.await;
            }
            self.stop_upstream.cancel();
            let _ = self.upstream.await;
        };
        if timeout(time, drain).await.is_err() {
            tracing::warn!("the drain ran out of time; the center will ask again for what it did not hear");
        }
    }
}

/// What the data directory holds.
struct Disk {
    database: Database,
    stored: Stored,
    blobs: Blobs,
}

/// Reads and checks the cache and the blobs, on a thread that may block.
async fn open_disk(config: &Config, ca: &[u8]) -> Result<Disk, StartError> {
    let data = config.data.clone();
    let ca = ca.to_vec();
    let open = move || {
        let blobs = Blobs::open(&data).map_err(FileError::during("read the large values in", &data))?;
        let (database, stored) = Database::open(&data, &ca, &blobs.stores)?;
        Ok(Disk { database, stored, blobs })
    };
    tokio::task::spawn_blocking(open).await.map_err(io::Error::other)?
}

/// The limits on connections. Unless a flag sets one, it is as many as the file descriptors leave room for.
fn limit_connections(config: &Config, spare_files: u64) -> Connections {
    let reserved = RESERVED_FILES + RESERVED_FILES_PER_SHARD * u64::from(config.shards());
    let room = spare_files.saturating_sub(reserved).try_into().unwrap_or(usize::MAX);
    let limits = &config.limits;
    let connection_limit = limit(limits.max_connections.unwrap_or(room), limits.max_connections_per_token);
    Connections::new(connection_limit, limits.max_connections_per_bound_token)
}

/// The CA that the join token names. The relay trusts no other.
fn pinned_ca(config: &Config) -> Result<Vec<u8>, TokenFileError> {
    let claims = Claims::unverified(&read_token(&config.token_file)?).ok();
    let ca = claims.filter(|claims| claims.role == Role::Relay).and_then(|claims| claims.ca_der());
    ca.ok_or_else(|| TokenFileError {
        path: config.token_file.clone(),
        cause: "it is not a relay's token; make one with `deltafan token create --role relay`".into(),
    })
}

/// The hello without its token, which is read anew for each try at joining.
fn hello(config: &Config, name: RelayName, joining: Joining) -> Hello {
    Hello {
        token: String::new(),
        name,
        region: config.region.clone(),
        release: env!("CARGO_PKG_VERSION").into(),
        shards: config.shards(),
        warm: config.warm.clone(),
        features: Features::default(),
        joining,
    }
}

/// Starts replication from what the disk held, so that the relay serves that until the center says more.
fn resume(state: &RelayState, name: &RelayName, stored: Stored) -> Replication {
    let Stored { trust, views } = stored;
    for view in &views {
        state.views.insert(view.channel.clone(), Arc::clone(view));
    }
    if let Some(trust) = &trust {
        state.trust(trust);
    }
    let config = &state.config;
    let settings = ReplicationSettings {
        warm: config.warm.clone(),
        keep_unused: config.keep_unused,
        history: HistoryLimits { versions: config.history, size_bytes: config.history_size },
        parent: config.quic.map(|_| ParentSettings {
            name: name.clone(),
            packs: Arc::clone(&state.blobs.stores),
            max_channels: config.limits.max_channels.saturating_mul(config.shards() as usize),
        }),
    };
    Replication::new(settings, trust.unwrap_or_default(), views, Instant::now())
}
