//! A term, which is one center's time as the active one.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::backend::Backend;
use super::group_commit::{Queue, RecorderCell, Writer};
use super::lane::ByLane;
use super::status::StatusReporter;
use super::{Batch, Lane, Page, Recorder, Scan, Store, StoreError, Table, backup};
use crate::keys::RootSecret;

/// Each backup holds connections and a page of rows for as long as its reader takes.
const MAX_BACKUPS: usize = 4;

/// The right to write to the store. It ends when the store cannot say whether a write happened. On PostgreSQL it also
/// ends when the lease is not renewed.
#[derive(Clone)]
pub struct Term(Arc<TermStore>);

/// The store, for as long as one term lasts.
struct TermStore {
    backend: Arc<dyn Backend>,
    secret: RootSecret,
    queues: ByLane<Queue>,
    writers: TaskTracker,
    recorder: RecorderCell,
    backups: Arc<Semaphore>,
    /// Once this is cancelled, no more batches are taken. Those that are queued are still written.
    closing: CancellationToken,
    ended: CancellationToken,
    _end_on_drop: DropGuard,
}

impl Term {
    /// Either side may cancel `ended`: the back end when it loses the lease, the term when it is over.
    pub(super) fn begin(
        backend: Arc<dyn Backend>,
        ended: CancellationToken,
        secret: RootSecret,
        status: &StatusReporter,
    ) -> Self {
        let closing = ended.child_token();
        let recorder = RecorderCell::default();
        let (main, main_batches) = Queue::new();
        let (ledger, ledger_batches) = Queue::new();
        let writer = |lane| Writer {
            lane,
            main_lane: main.clone(),
            recorder: recorder.clone(),
            backend: backend.clone(),
            ended: ended.clone(),
            status: status.clone(),
        };
        let writers = TaskTracker::new();
        writers.spawn(writer(Lane::Main).run(main_batches, closing.clone()));
        writers.spawn(writer(Lane::Ledger).run(ledger_batches, closing.clone()));
        writers.close();
        Self(Arc::new(TermStore {
            backend,
            secret,
            queues: ByLane { main, ledger },
            writers,
            recorder,
            backups: Arc::new(Semaphore::new(MAX_BACKUPS)),
            closing,
            _end_on_drop: ended.clone().drop_guard(),
            ended,
        }))
    }

    /// The rows. Once the term is over, every commit fails.
    pub fn store(&self) -> Arc<dyn Store> {
        self.0.clone()
    }

    /// Until this is called, the events of batches are dropped.
    pub(crate) fn record_with(&self, recorder: Arc<dyn Recorder>) {
        _ = self.0.recorder.set(recorder);
    }

    /// Waits until the term is over.
    pub async fn ended(&self) {
        self.0.ended.cancelled().await;
    }

    /// Whether what this center holds in memory is still the truth.
    ///
    /// It reads the clock. So unlike [`Self::ended`], it is right even at the moment when a paused process resumes.
    pub fn is_current(&self) -> bool {
        !self.0.ended.is_cancelled() && self.0.backend.holds_lease()
    }

    /// Writes what is queued, then ends the term so that a standby can take over at once.
    pub async fn release(&self) {
        self.0.closing.cancel();
        self.0.writers.wait().await;
        self.0.ended.cancel();
        self.0.backend.release().await;
    }

    /// The bytes of a backup file: the keys, and every row as it is now. Writes go on meanwhile.
    pub async fn backup(&self) -> Result<BoxStream<'static, Result<Bytes, StoreError>>, StoreError> {
        let turn = Arc::clone(&self.0.backups).try_acquire_owned();
        let turn =
            turn.map_err(|_| StoreError::Unavailable(format!("{MAX_BACKUPS} backups are being read")))?;
        let pieces = backup::encode(&self.0.secret, self.0.backend.snapshot().await?);
        // The stream owns this closure, and so keeps the turn until its reader drops it.
        let hold_turn = move |_: &_| {
            let _held = &turn;
        };
        Ok(pieces.inspect(hold_turn).boxed())
    }
}

impl Store for TermStore {
    fn commit(&self, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>> {
        match batch.lane() {
            Some(lane) => self.queues[lane].commit(batch),
            None => Box::pin(async { Err(StoreError::Unavailable("a batch mixes lanes".into())) }),
        }
    }

    fn get(
        &self,
        table: Table,
        scope: &str,
        key: &[u8],
    ) -> BoxFuture<'static, Result<Option<Bytes>, StoreError>> {
        let page = self.scan(Scan::row(table, scope, key));
        page.map_ok(|mut page| page.rows.pop().map(|row| row.value)).boxed()
    }

    fn scan(&self, scan: Scan) -> BoxFuture<'static, Result<Page, StoreError>> {
        let backend = self.backend.clone();
        let ended = self.ended.clone();
        Box::pin(async move {
            ended.run_until_cancelled(backend.scan(scan)).await.unwrap_or(Err(StoreError::LeaseLost))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::timeout;

    use super::*;
    use crate::new_event::NewEvent;
    use crate::store::CommitResult;
    use crate::store::backend::Rows;
    use crate::store::changes::Changes;
    use crate::store::group_commit::EVENTS_PATIENCE;

    /// A write to the main lane never ends. The ledger's lane works.
    struct StuckMainLane;

    impl Rows for StuckMainLane {
        fn scan(&self, _: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
            pending().boxed()
        }
    }

    impl Backend for StuckMainLane {
        fn write(&self, lane: Lane, _: Changes) -> BoxFuture<'_, Result<(), StoreError>> {
            if lane == Lane::Main { pending().boxed() } else { async { Ok(()) }.boxed() }
        }

        fn snapshot(&self) -> BoxFuture<'_, Result<Box<dyn Rows>, StoreError>> {
            pending().boxed()
        }

        fn holds_lease(&self) -> bool {
            true
        }

        fn release(&self) -> BoxFuture<'_, ()> {
            async {}.boxed()
        }
    }

    struct OneEventWaits;

    impl Recorder for OneEventWaits {
        fn stage(&self, _: Vec<NewEvent>) -> Batch {
            Batch::new()
        }

        fn settle(&self, _: CommitResult) {}

        fn has_waiting(&self) -> bool {
            true
        }
    }

    #[tokio::test]
    async fn a_commit_to_the_ledger_fails_rather_than_wait_for_events_that_are_stuck() {
        let status = StatusReporter::new();
        let secret = RootSecret::generate(&[]).unwrap();
        let term = Term::begin(Arc::new(StuckMainLane), CancellationToken::new(), secret, &status);
        let commit = || {
            let mut batch = Batch::new();
            batch.put(Table::Ledger, "waf", [0], "a page");
            timeout(10 * EVENTS_PATIENCE, term.store().commit(batch))
        };
        assert_eq!(commit().await, Ok(Ok(())));

        term.record_with(Arc::new(OneEventWaits));
        assert!(matches!(commit().await, Ok(Err(StoreError::Unavailable(_)))));
        assert!(term.is_current());
    }
}
