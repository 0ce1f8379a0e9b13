//! Starting a relay's parts, and stopping them in order.

use std::{io, net::SocketAddr, process::ExitCode, sync::Arc, time::Instant};

use deltafan_blobs::BlobStores;
use deltafan_core::{RelayName, Role};
use deltafan_gateway::Protocol;
use deltafan_link::{
    Features, Hello, Joining,
    quic::{Dialer, LinkError, Proxy},
};
use deltafan_server::{
    ListenError, Listener, TlsError,
    files::{self, DirLock, FileError},
    raise_open_file_limit, settings, termination,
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
    config::Config,
    config::limit,
    connections::Connections,
    downstream::{BindError, Downstream},
    gateways,
    http::{Entrance, Front, accept_connections},
    replication::{HistoryLimits, ParentSettings, Replication, ReplicationSettings},
    state::RelayState,
    upstream::{Connector, TokenFileError, Upstream, read_token},
    worker::{self, Command, Workers},
};

const NAME_FILE: &str = "name";
const QUEUED_INTERESTS: usize = 4096;
const QUEUED_QUESTIONS: usize = 1024;
/// Descriptors that connections must leave to the cache, the link and the runtime.
const RESERVED_FILES: u64 = 48;
const RESERVED_FILES_PER_SHARD: u64 = 2;
/// Connections past the limit that are being told so, or are probes. They take at most a sixteenth of the files.
const MAX_OVERFLOW: u64 = 128;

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
    _reviewing: Option<AbortOnDropHandle<()>>,
    _lock: DirLock,
}

/// The whole of the `deltafan-relay` program.
pub fn main() -> ExitCode {
    let config: Config = settings::load();
    config.server.init_logging();
    let serve = || -> Result<(), StartError> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(config.shards() as usize)
            .enable_all()
            .build()?;
        let served = runtime.block_on(async {
            let terminated = termination()?;
            let relay = start(config).await?;
            let quic = relay.quic_address().map(|address| format!(" quic={address}")).unwrap_or_default();
            let gateways =
                [("nacos", Protocol::NacosHttp), ("apollo", Protocol::Apollo)].map(|(name, protocol)| {
                    let bound = relay.gateway_addresses.iter().find(|(own, _)| *own == protocol);
                    bound.map(|(_, address)| format!(" {name}={address}")).unwrap_or_default()
                });
            println!("deltafan-relay listening http={}{quic}{}", relay.address(), gateways.concat());
            terminated.await;
            relay.shutdown().await;
            Ok(())
        });
        runtime.shutdown_background();
        served
    };
    serve().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Starts a relay on the current tokio runtime. It listens on return, and joins the center when it can.
pub async fn start(mut config: Config) -> Result<Relay, StartError> {
    let ca = pinned_ca(&config)?;
    let dialer = Dialer::new(&ca, config.link_timeout)?.over(config.link).through(Proxy::from_env());
    let tls = config.server.tls_config()?;
    let lock = DirLock::acquire(&config.data)?;
    let name = config.name.clone().map_or_else(|| own_name(&config), Ok)?;
    let (data, pinned) = (config.data.clone(), ca.clone());
    let open = move || -> Result<_, StartError> {
        let blobs = Blobs::open(&data).map_err(FileError::during("read the large values in", &data))?;
        Ok((Database::open(&data, &pinned, &blobs.stores)?, blobs))
    };
    let ((database, stored), blobs) = tokio::task::spawn_blocking(open).await.map_err(io::Error::other)??;
    tokio::spawn(BlobStores::keep_collecting(Arc::downgrade(&blobs.stores)));
    let reserved = RESERVED_FILES + RESERVED_FILES_PER_SHARD * u64::from(config.shards());
    let open_files = raise_open_file_limit();
    let max_overflow = MAX_OVERFLOW.min(open_files / 16);
    let room = open_files.saturating_sub(reserved + max_overflow).try_into().unwrap_or(usize::MAX);
    let limits = config.limits;
    let connection_limit = limit(limits.max_connections.unwrap_or(room), limits.max_connections_per_token);
    let connections = Arc::new(Connections::new(connection_limit, limits.max_connections_per_bound_token));
    let listener = Listener::bind(config.listen, &config.server)?;
    let gateway_listeners = gateways::bind(&config)?;
    // Apollo's clients must be let in while the center is away.
    config.warm.extend(config.apollo.and_then(|_| deltafan_core::ACCESS_KEYS_CHANNEL.parse().ok()));

    let state = Arc::new(RelayState::new(config, blobs));
    let downstream = Downstream::bind(Arc::clone(&state))?;
    let (interest_sender, interests) = mpsc::channel(QUEUED_INTERESTS);
    let spawn = |shard| worker::spawn(shard, Arc::clone(&state), interest_sender.clone());
    let workers = Workers((0..state.config.shards()).map(spawn).collect::<io::Result<_>>()?);

    let (question_sender, questions) = mpsc::channel(QUEUED_QUESTIONS);
    let front = Front::new(
        Arc::clone(&state),
        workers.clone(),
        question_sender,
        dialer.traffic(),
        deltafan_server::metrics::Access::of(&listener, &state.config.server),
    );
    let cache = Writer::spawn(database, state.metrics.cache_write_failures.clone())?;
    let (replication, quic_address) = (resume(&state, &name, stored), downstream.address());
    let hello = hello(&state.config, name, Joining { key: downstream.key(), ..Joining::default() });
    let token_file = state.config.token_file.clone();
    let connector = Connector { dialer, ca, token_file, hello, state: Arc::clone(&state) };
    let upstream =
        Upstream::new(replication, connector, downstream, cache, workers.clone(), Arc::clone(&state));
    let stop_upstream = CancellationToken::new();
    let address = listener.address();
    let gateway_addresses: Vec<_> =
        gateway_listeners.iter().map(|(protocol, it)| (*protocol, it.address())).collect();
    let gateways = Arc::new(gateways::start(Arc::clone(&state), workers.clone()));
    let mut entrances = vec![Entrance { listener, tls: tls.clone().map(Into::into), gateway: None }];
    for (protocol, listener) in gateway_listeners {
        let mut tls = tls.clone();
        if let (Some(tls), Protocol::NacosGrpc) = (&mut tls, protocol) {
            Arc::make_mut(tls).alpn_protocols = vec![b"h2".to_vec()];
        }
        let gateway = Some((Arc::clone(&gateways), protocol));
        entrances.push(Entrance { listener, tls: tls.map(Into::into), gateway });
    }
    let review = || AbortOnDropHandle::new(tokio::spawn(async move { gateways.review().await }));
    Ok(Relay {
        address,
        _reviewing: (!gateway_addresses.is_empty()).then(review),
        gateway_addresses,
        quic_address,
        upstream: tokio::spawn(upstream.run(interests, questions, stop_upstream.clone())),
        _listening: AbortOnDropHandle::new(tokio::spawn(accept_connections(
            entrances,
            Arc::new(front),
            connections,
            max_overflow as usize,
        ))),
        state,
        workers,
        stop_upstream,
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

    /// Waits until the relay has joined a center, and holds what that sends unasked.
    pub async fn joined(&self) {
        let _ = self.state.holds_all_public.subscribe().wait_for(|holds| *holds).await;
    }

    /// Closes the streams bit by bit, sends the last acks up and writes the cache, within `--drain`.
    pub async fn shutdown(self) {
        let time = self.state.config.server.drain;
        tracing::info!(within = ?time, "draining");
        self.state.draining.set(true);
        let drain = async {
            let mut drained = Vec::new();
            for worker in self.workers.0.iter() {
                let (done, waited) = oneshot::channel();
                // The rest of the time is for the link and the cache.
                let _ = worker.send(Command::Drain(time.mul_f32(0.75), done)).await;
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

fn pinned_ca(config: &Config) -> Result<Vec<u8>, TokenFileError> {
    let claims = Claims::unverified(&read_token(&config.token_file)?).ok();
    claims.filter(|claims| claims.role == Role::Relay).and_then(|claims| claims.ca_der()).ok_or_else(|| {
        TokenFileError {
            path: config.token_file.clone(),
            cause: "it is not a relay's token; make one with `deltafan token create --role relay`".into(),
        }
    })
}

/// The name kept in the data directory, so that the center knows the relay again after a restart.
fn own_name(config: &Config) -> Result<RelayName, FileError> {
    let path = config.data.join(NAME_FILE);
    if files::exists(&path)? {
        if let Ok(name) = String::from_utf8_lossy(&files::read(&path)?).trim().parse() {
            return Ok(name);
        }
        tracing::warn!(path = %path.display(), "the relay's name is damaged; taking a new one");
    }
    let prefix = config.name_prefix.as_ref().map_or(config.region.as_str(), RelayName::as_str);
    let name = format!("{prefix:.180}-{:08x}", fastrand::u32(..));
    files::write_atomically(&path, format!("{name}\n").as_bytes())?;
    Ok(name.parse().expect("a name and hex digits make a name"))
}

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

/// Serves what the disk held, until the center says more.
fn resume(state: &RelayState, name: &RelayName, Stored { trust, views }: Stored) -> Replication {
    for view in &views {
        state.views.insert(view.channel.clone(), Arc::clone(view));
    }
    trust.iter().for_each(|trust| state.trust(trust));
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
