//! The center's process. It starts, is the active center for any number of terms, and then drains: it finishes what
//! is in progress and stops.

use std::net::SocketAddr;
use std::path::Path;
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
use crate::store::{Storage, Term};
use crate::webhooks::Webhooks;
use crate::{CenterError, Config, blocking};

const PACKS_DIR: &str = "packs";
/// This pause spares a store that fails at every load, and gives a healthier center its chance at the lease.
const PAUSE_AFTER_FAILED_LOAD: Duration = Duration::from_secs(1);

/// A center that is listening. Dropping it starts the drain.
#[derive(Debug)]
pub struct Running {
    http_address: SocketAddr,
    quic_address: SocketAddr,
    drain_when_dropped: DropGuard,
    task: JoinHandle<Result<(), CenterError>>,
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
            result = &mut self.task => return result?,
            () = stop => drop(self.drain_when_dropped),
        }
        self.task.await?
    }
}

/// Starts a center. On SQLite it is active on return; on PostgreSQL it may be standing by.
pub async fn start(config: Config) -> Result<Running, CenterError> {
    config.check()?;
    let tls = config.server.tls_config()?;
    let webhooks = Webhooks::new(&config)?.map(Arc::new);
    Listener::check(config.http, &config.server)?;
    let storage = Storage::open(&config.storage_settings()).await?;
    let packs = open_packs(&config.data.join(PACKS_DIR))?;
    let http = Listener::bind(config.http, &config.server)?;
    let link = quic::Listener::bind(config.quic, storage.secret().link_identity())?;
    let http_address = http.address();
    let quic_address = link.local_addr();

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
    let task = tokio::spawn(run(terms, serving, link));
    let running = Running { http_address, quic_address, drain_when_dropped: draining.drop_guard(), task };
    if is_alone && active.wait_for(Option::is_some).await.is_err() {
        // The center stopped before its first term, and its task has the reason.
        return running.task.await?.and(Err(active::draining_refusal().into()));
    }
    Ok(running)
}

/// Starts with an empty directory, since packs are made again when they are needed.
fn open_packs(dir: &Path) -> Result<Arc<BlobStores>, FileError> {
    _ = std::fs::remove_dir_all(dir);
    let packs = Arc::new(BlobStores::open(dir.to_owned()).map_err(FileError::during("read", dir))?);
    tokio::spawn(BlobStores::keep_collecting(Arc::downgrade(&packs)));
    Ok(packs)
}

/// Serves the API and the relays until the center has drained, or cannot go on.
async fn run(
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
    let result = tokio::select! {
        result = terms.serve(&calls_ended) => result,
        () = accept_relays(&link, terms.current.subscribe(), terms.process.config.max_relays) => Ok(()),
    };
    terms.process.draining.cancel();
    link.close("the center is stopping").await;
    serving.await?;
    result
}

/// The times at which this center holds the lease, one after another.
struct Terms {
    storage: Storage,
    /// Where standbys reach this center.
    url: String,
    process: Process,
    /// The active center while a term lasts, which the API and the links follow.
    current: watch::Sender<Option<Arc<Active>>>,
}

impl Terms {
    /// Campaigns, loads and runs, again and again, until the center drains or meets a failure that will not pass.
    async fn serve(&self, calls_ended: &CancellationToken) -> Result<(), CenterError> {
        let Process { config, draining, .. } = &self.process;
        let mut was_active = false;
        while let Some(term) = draining.run_until_cancelled(self.storage.campaign(&self.url)).await {
            let term = term?;
            let loading = active::load(term.clone(), self.storage.secret(), &self.process);
            let failure = match draining.run_until_cancelled(loading).await {
                Some(Ok((center, run_loop, ledger))) => {
                    was_active = true;
                    let calls_ended = calls_ended.clone();
                    self.be_active(center, async move { run_loop.run(ledger, &calls_ended).await })
                        .await
                        .err()
                }
                Some(Err(failure)) => Some(failure),
                None => None,
            };
            self.release(&term).await;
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

    /// Offers `center` to the API and the links for as long as its loop runs.
    async fn be_active(
        &self,
        center: Arc<Active>,
        run_loop: impl Future<Output = Result<(), LoadFailure>> + Send + 'static,
    ) -> Result<(), LoadFailure> {
        tracing::info!("this center is active");
        let _tidying = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&center).keep_tidy()));
        self.current.send_replace(Some(center));
        let result = blocking::run_task(run_loop).await;
        self.current.send_replace(None);
        tracing::info!("this center is no longer active");
        result
    }

    /// Ends the term. A center that is draining waits for that no longer than a quarter of its time to drain.
    async fn release(&self, term: &Term) {
        let gave_up = async {
            self.process.draining.cancelled().await;
            sleep(self.process.config.server.drain / 4).await;
        };
        tokio::select! {
            biased;
            () = term.release() => {}
            () = gave_up => tracing::warn!("the store did not take the lease back, so it has to run out"),
        }
    }
}
