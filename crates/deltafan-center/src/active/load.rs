//! The start of a term: reading the store into memory.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use deltafan_api::{TokenRequest, Ttl};
use deltafan_core::Role;
use deltafan_server::files;
use tokio::sync::{mpsc, watch};

use super::failure::LoadFailure;
use super::run_loop::{LedgerLoading, RunLoop};
use super::{Active, Process, TermWebhooks};
use crate::blobs::Blobs;
use crate::blocking;
use crate::events::Events;
use crate::key_ring::KeyRing;
use crate::keys::{ADMIN_TOKEN_FILE, RootSecret};
use crate::machine::{Center, LargeValue, LedgerLoader, LoadError, Loader, Now};
use crate::new_event::NewEvent;
use crate::store::{Row, Scan, Store, StoreError, Table, Term};
use crate::tokens::Tokens;

/// While one of these queues is full, callers or links wait for room.
const API_QUEUE_LENGTH: usize = 4096;
const RELAY_QUEUE_LENGTH: usize = 256;

/// Loads all but the ledger. Nothing happens until the run loop is run, which also reads the ledger.
pub(crate) async fn load(
    term: Term,
    secret: &RootSecret,
    process: &Process,
) -> Result<(Arc<Active>, RunLoop, LedgerLoading), LoadFailure> {
    let Process { config, metrics, draining, .. } = process;
    let store = term.store();
    let events = Events::load(&term).await?;
    let webhooks = match &process.webhooks {
        Some(webhooks) => Some(TermWebhooks {
            webhooks: Arc::clone(webhooks),
            start_cursors: webhooks.load_cursors(&events).await?,
        }),
        None => None,
    };
    let ring = KeyRing::load(secret, &*store).await?;
    let blobs = Arc::new(Blobs::new(term.store(), Arc::clone(&process.packs)));
    let loader =
        Loader::new(config.machine_settings(), ring.signing_keys(), Now::read()).with_blobs(blobs.clone());
    let (center, ledger_loader) = read_rows(loader, &*store, &blobs).await?;
    let tokens = Arc::new(Tokens::load(secret, ring, store, config.token_settings()).await?);

    let release = env!("CARGO_PKG_VERSION");
    let activated = NewEvent::new("center.activated", format!("became active, with release {release}"));
    // A failure is ignored, because a center must be able to start on a full disk.
    _ = events.record(activated.with("release", release)).await;
    if process.owes_admin_token.load(Ordering::Relaxed) {
        write_admin_token(&tokens, &config.data.join(ADMIN_TOKEN_FILE)).await?;
        process.owes_admin_token.store(false, Ordering::Relaxed);
    }

    let (from_api, api_queue) = mpsc::channel(API_QUEUE_LENGTH);
    let (from_relays, relay_queue) = mpsc::channel(RELAY_QUEUE_LENGTH);
    let active = Arc::new(Active {
        term,
        tokens,
        blobs,
        events,
        webhooks,
        retention: config.events_retention(),
        since: SystemTime::now(),
        from_api,
        from_relays,
        next_request: AtomicU64::new(0),
        is_open: watch::Sender::new(!center.is_catching_up()),
        quotas: Arc::clone(&process.quotas),
        metrics: Arc::clone(metrics),
        draining: draining.clone(),
    });
    // Half of the time to drain is for calls in progress, and a quarter for giving up the lease.
    let save_timeout = config.server.drain / 4;
    let run_loop = RunLoop::new(center, Arc::clone(&active), api_queue, relay_queue, save_timeout);
    let ledger = read_ledger(ledger_loader, active.term.store());
    Ok((active, run_loop, ledger))
}

async fn write_admin_token(tokens: &Tokens, path: &Path) -> Result<(), LoadFailure> {
    // It stands in for the first admin token, which never expires either.
    let request = TokenRequest { ttl: Some(Ttl::Never), ..TokenRequest::new(Role::Admin) };
    let issued = tokens.issue_past_limit(request).await?;
    let written = files::write_atomically(path, format!("{}\n", issued.token).as_bytes());
    written.map_err(|error| LoadFailure::Lasting(error.into()))?;
    tracing::warn!(id = issued.id, path = %path.display(), "wrote a new admin token");
    Ok(())
}

async fn read_rows(
    mut loader: Loader,
    store: &dyn Store,
    blobs: &Blobs,
) -> Result<(Center, LedgerLoader), LoadFailure> {
    loop {
        let scan;
        (loader, scan) = blocking::run(move || loader.next_scan().map(|scan| (loader, scan))).await?;
        let Some(scan) = scan else { return Ok(blocking::run(move || loader.finish(Now::read())).await?) };
        let blobs = (scan == Scan::table(Table::Values)).then_some(blobs);
        loader = read_into(loader, Loader::add, scan, store, blobs).await?;
    }
}

fn read_ledger(loader: LedgerLoader, store: Arc<dyn Store>) -> LedgerLoading {
    Box::pin(async move {
        let started = Instant::now();
        let scan = loader.scan();
        let loader = read_into(loader, LedgerLoader::add, scan, &*store, None).await?;
        let ledger = blocking::run(move || loader.finish()).await?;
        tracing::info!(took = ?started.elapsed(), "read the ledger");
        Ok(ledger)
    })
}

/// Gives `reader` every row of `scan`, off the async threads. If `blobs` is given, each large value is first
/// moved there.
async fn read_into<Reader: Send + 'static>(
    mut reader: Reader,
    add: fn(&mut Reader, Row) -> Result<(), LoadError>,
    scan: Scan,
    store: &dyn Store,
    blobs: Option<&Blobs>,
) -> Result<Reader, LoadFailure> {
    let mut next = Some(scan);
    while let Some(scan) = next {
        let mut page = store.scan(scan).await?;
        next = page.next;
        if let Some(blobs) = blobs {
            for row in &mut page.rows {
                make_a_blob_if_large(row, store, blobs).await?;
            }
        }
        let add_rows = move || -> Result<Reader, LoadError> {
            for row in page.rows {
                add(&mut reader, row)?;
            }
            Ok(reader)
        };
        reader = blocking::run(add_rows).await?;
    }
    Ok(reader)
}

/// Migrates a large value that is stored in its row. If the store takes no writes, the value stays as it is,
/// because a center must be able to start on a full disk.
async fn make_a_blob_if_large(row: &mut Row, store: &dyn Store, blobs: &Blobs) -> Result<(), StoreError> {
    let Some(large) = LargeValue::of(row) else { return Ok(()) };
    let Ok(channel) = row.scope.parse() else { return Ok(()) };
    let replace = async {
        let (blob, _hold) = blobs.put(&channel, large.value()).await?;
        let Some((batch, replaced)) = large.replace_with(blob) else { return Ok(()) };
        store.commit(batch).await?;
        *row = replaced;
        Ok(())
    };
    match replace.await {
        Err(StoreError::Unavailable(cause)) => {
            tracing::warn!(%channel, cause, "a large value stays in memory")
        }
        result => result?,
    }
    Ok(())
}
