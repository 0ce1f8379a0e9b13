//! A center's life: it starts, takes turns at being the active one, and drains.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use deltafan_blobs::BlobStores;
use deltafan_link::quic;
use deltafan_server::files::FileError;
use deltafan_server::{Listener, ServeLimits, raise_open_file_limit, serve_also};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::active::{self, Active, LoadFailure, Process, accept_relays};
use crate::api::{self, Api, Peers};
use crate::metrics::Metrics;
use crate::permits::Quotas;
use crate::store::Storage;
use crate::webhooks::Webhooks;
use crate::{CenterError, Config};

const PACKS_DIR: &str = "packs";
/// Keeps a store that fails at every load from being hammered, and gives a healthier center its chance.
const PAUSE_AFTER_FAILED_LOAD: Duration = Duration::from_secs(1);

/// A center that is listening. Dropping it starts the drain.
#[derive(Debug)]
pub struct Running {
    http_address: SocketAddr,
    quic_address: SocketAddr,
    drain_when_dropped: DropGuard,
    life: JoinHandle<Result<(), CenterError>>,
}

impl Running {
    /// Where the API listens.
    pub fn http_address(&self) -> SocketAddr {
        self.http_address
    }

    /// Where relays are accepted.
    pub fn quic_address(&self) -> SocketAddr {
        self.quic_address
    }

    /// Finishes the calls in progress, saves the ledger, gives up the lease, and stops.
    pub async fn shutdown(self) -> Result<(), CenterError> {
        self.run_until(async {}).await
    }

    /// Runs until `stop` ends and then shuts down, or until the center cannot go on.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) -> Result<(), CenterError> {
        tokio::select! {
            outcome = &mut self.life => return outcome?,
            () = stop => drop(self.drain_when_dropped),
        }
        self.life.await?
    }
}

/// Starts a center. On SQLite it is active on return; on PostgreSQL it may be standing by.
pub async fn start(config: Config) -> Result<Running, CenterError> {
    config.check()?;
    let tls = config.server.tls_config()?;
    let webhooks = Webhooks::new(&config)?.map(Arc::new);
    Listener::check(config.http, &config.server)?;
    let storage = Storage::open(&config.storage_settings()).await?;
    let packs = config.data.join(PACKS_DIR);
    // They are made again when they are needed.
    _ = std::fs::remove_dir_all(&packs);
    let packs = Arc::new(BlobStores::open(packs.clone()).map_err(FileError::during("read", &packs))?);
    tokio::spawn(BlobStores::keep_collecting(Arc::downgrade(&packs)));
    let http = Listener::bind(config.http, &config.server)?;
    let link = quic::Listener::bind(config.quic, storage.secret().link_identity())?;
    let (http_address, quic_address) = (http.address(), link.local_addr());

    let identity = storage.secret().link_identity();
    let standbys = link.accept_standbys(identity)?;
    let peers = config.store.is_some().then(|| Peers::new(identity)).transpose()?;

    let draining = CancellationToken::new();
    let (current, mut active) = watch::channel(None);
    let metrics = Arc::new(Metrics::new(link.traffic()));
    let api = Api::new(&config, &http, active.clone(), storage.status(), peers, &metrics, &draining);
    // Half the drain is for calls in progress, and half for the ledger.
    let limits = ServeLimits {
        head_timeout: config.request_timeout,
        ..ServeLimits::new(raise_open_file_limit(), config.server.drain / 2)
    };
    let quotas = Arc::new(Quotas::new(&config, limits.max_connections));
    let serving = serve_also(standbys, http, tls, api::router(api), limits, draining.clone());

    let is_alone = config.store.is_none();
    let terms = Terms {
        url: config.advertised_address(http_address, quic_address),
        process: Process {
            owes_admin_token: config.new_admin_token.into(),
            config,
            metrics,
            quotas,
            packs,
            webhooks,
            draining: draining.clone(),
        },
        storage,
        current,
    };
    let life = tokio::spawn(live(terms, serving, link));
    let running = Running { http_address, quic_address, drain_when_dropped: draining.drop_guard(), life };
    if is_alone && active.wait_for(Option::is_some).await.is_err() {
        // It ended before its first term, and says why.
        return running.life.await?.and(Err(active::draining_refusal().into()));
    }
    Ok(running)
}

async fn live(
    terms: Terms,
    serving: impl Future<Output = ()> + Send + 'static,
    link: quic::Listener,
) -> Result<(), CenterError> {
    let calls_ended = CancellationToken::new();
    let serving = tokio::spawn({
        let end_calls = calls_ended.clone().drop_guard();
        async move {
            serving.await;
            drop(end_calls);
        }
    });
    let outcome = tokio::select! {
        outcome = terms.serve(&calls_ended) => outcome,
        () = accept_relays(&link, terms.current.subscribe(), terms.process.config.max_relays) => Ok(()),
    };
    terms.process.draining.cancel();
    link.close("the center is stopping").await;
    serving.await?;
    outcome
}

/// The times at which this center holds the lease, one after another.
struct Terms {
    storage: Storage,
    url: String,
    process: Process,
    current: watch::Sender<Option<Arc<Active>>>,
}

impl Terms {
    async fn serve(&self, calls_ended: &CancellationToken) -> Result<(), CenterError> {
        let Process { config, draining, .. } = &self.process;
        let mut was_active = false;
        while let Some(term) = draining.run_until_cancelled(self.storage.campaign(&self.url)).await {
            let term = term?;
            let loading = active::load(term.clone(), self.storage.secret(), &self.process);
            let failure = match draining.run_until_cancelled(loading).await {
                Some(Ok((center, run_loop, ledger))) => {
                    tracing::info!("this center is active");
                    was_active = true;
                    let _tidying = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&center).keep_tidy()));
                    self.current.send_replace(Some(center));
                    let calls_ended = calls_ended.clone();
                    let outcome =
                        crate::blocking::run_task(async move { run_loop.run(ledger, &calls_ended).await })
                            .await;
                    self.current.send_replace(None);
                    tracing::info!("this center is no longer active");
                    outcome.err()
                }
                Some(Err(failure)) => Some(failure),
                None => None,
            };
            let gave_up = async {
                draining.cancelled().await;
                sleep(config.server.drain / 4).await;
            };
            tokio::select! {
                biased;
                () = term.release() => {}
                () = gave_up => tracing::warn!("the store did not take the lease back, so it has to run out"),
            }
            match failure {
                Some(LoadFailure::Lasting(error)) => return Err(error),
                // `start` is waiting for this term, and a local file will not get better by itself.
                Some(LoadFailure::Passing(error)) if config.store.is_none() && !was_active => {
                    return Err(error.into());
                }
                Some(LoadFailure::Passing(error)) => {
                    tracing::warn!(%error, "cannot load the store");
                    let _ = timeout(PAUSE_AFTER_FAILED_LOAD, draining.cancelled()).await;
                }
                None => {}
            }
        }
        Ok(())
    }
}
