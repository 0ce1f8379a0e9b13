//! The start of a term: reading the store into memory.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use deltafan_api::{TokenRequest, Ttl};
use deltafan_core::Role;
use deltafan_server::files;
use tokio::sync::mpsc;

use super::failure::LoadFailure;
use super::run_loop::{LedgerLoading, RunLoop};
use super::{Active, Process, now};
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::keys::{ADMIN_TOKEN_FILE, RootSecret};
use crate::machine::{Center, LedgerLoader, LoadError, Loader};
use crate::store::{Row, Scan, Store, Term};
use crate::tokens::Tokens;

/// Past these, callers and links wait their turn.
const API_QUEUE_LENGTH: usize = 4096;
const RELAY_QUEUE_LENGTH: usize = 256;

/// Loads the center. It does nothing until the loop is run.
pub(crate) async fn load(
    term: Term,
    secret: &RootSecret,
    process: &Process,
) -> Result<(Arc<Active>, RunLoop, LedgerLoading), LoadFailure> {
    let Process { config, metrics, draining, .. } = process;
    let store = term.store();
    let ring = KeyRing::load(secret, &*store).await?;
    let (center, ledger_loader) =
        read_rows(Loader::new(config.machine_settings(), ring.signing_keys(), now()), &*store).await?;
    let tokens = Arc::new(Tokens::load(secret, ring, store, config.token_settings()).await?);

    if process.owes_admin_token.load(Ordering::Relaxed) {
        write_admin_token(&tokens, &config.data.join(ADMIN_TOKEN_FILE)).await?;
        process.owes_admin_token.store(false, Ordering::Relaxed);
    }

    let (from_api, api_queue) = mpsc::channel(API_QUEUE_LENGTH);
    let (from_relays, relay_queue) = mpsc::channel(RELAY_QUEUE_LENGTH);
    let active = Arc::new(Active {
        term,
        tokens,
        since: SystemTime::now(),
        from_api,
        from_relays,
        next_request: AtomicU64::new(0),
        quotas: Arc::clone(&process.quotas),
        metrics: Arc::clone(metrics),
        draining: draining.clone(),
    });
    let run_loop = RunLoop::new(center, Arc::clone(&active), api_queue, relay_queue, config.server.drain / 4);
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

async fn read_rows(mut loader: Loader, store: &dyn Store) -> Result<(Center, LedgerLoader), LoadFailure> {
    loop {
        let scan;
        (loader, scan) = blocking::run(move || loader.next_scan().map(|scan| (loader, scan))).await?;
        let Some(scan) = scan else { return Ok(blocking::run(move || loader.finish(now())).await?) };
        loader = read_into(loader, Loader::add, scan, store).await?;
    }
}

fn read_ledger(loader: LedgerLoader, store: Arc<dyn Store>) -> LedgerLoading {
    Box::pin(async move {
        let (started, scan) = (Instant::now(), loader.scan());
        let loader = read_into(loader, LedgerLoader::add, scan, &*store).await?;
        let ledger = blocking::run(move || loader.finish()).await?;
        tracing::info!(took = ?started.elapsed(), "read the ledger");
        Ok(ledger)
    })
}

/// Gives `reader` every row of `scan`, off the async threads.
async fn read_into<Reader: Send + 'static>(
    mut reader: Reader,
    add: fn(&mut Reader, Row) -> Result<(), LoadError>,
    scan: Scan,
    store: &dyn Store,
) -> Result<Reader, LoadFailure> {
    let mut next = Some(scan);
    while let Some(scan) = next {
        let page = store.scan(scan).await?;
        next = page.next;
        let add_rows =
            move || page.rows.into_iter().try_for_each(|row| add(&mut reader, row)).map(|()| reader);
        reader = blocking::run(add_rows).await?;
    }
    Ok(reader)
}
