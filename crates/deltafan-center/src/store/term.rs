//! One center's time as the active one, and the group commit of its batches.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::backend::Backend;
use super::changes::Changes;
use super::{Batch, Lane, Page, Scan, Store, StoreError, StoreStatus, Table, backup};
use crate::blocking;
use crate::keys::RootSecret;
use crate::new_event::NewEvent;

const QUEUED_BATCHES: usize = 65_536;
/// A group takes no further batch past either of these, so that its first waits for little else.
const GROUP_WRITES: usize = 4096;
const GROUP_BYTES: usize = 4 << 20;
/// Each backup holds connections and a page of rows for as long as its reader takes.
const MAX_BACKUPS: usize = 4;
/// A commit to the ledger fails if the events before it take longer than this. Status calls may be waiting for that
/// commit, and they are answered from memory once it has failed.
const EVENTS_PATIENCE: Duration = Duration::from_secs(2);

/// Makes rows of the batches' events. It sees the main lane's commits one at a time, which puts events in order.
pub(crate) trait Recorder: Send + Sync {
    /// The writes to add to the commit that has these events.
    fn stage(&self, events: Vec<NewEvent>) -> Batch;

    /// Takes that commit's outcome.
    fn settle(&self, is_durable: bool);

    /// Whether any event that came without a batch has yet to be stored.
    fn has_waiting(&self) -> bool;
}

type RecorderCell = Arc<OnceLock<Arc<dyn Recorder>>>;

/// The right to write to the store. On SQLite it lasts until a write's outcome is unknown; on
/// PostgreSQL, only while the lease is renewed.
#[derive(Clone)]
pub struct Term(Arc<Shared>);

struct Shared {
    backend: Arc<dyn Backend>,
    secret: RootSecret,
    /// By lane.
    queues: [mpsc::Sender<Queued>; 2],
    writers: TaskTracker,
    recorder: RecorderCell,
    backups: Arc<Semaphore>,
    /// No more batches are taken, but those that are queued are written.
    closing: CancellationToken,
    ended: CancellationToken,
    _end_on_drop: DropGuard,
}

struct Queued {
    batch: Batch,
    outcome: oneshot::Sender<Result<(), StoreError>>,
}

impl Term {
    /// Either side may cancel `ended`: the back end when it loses the lease, the term when it is over.
    pub(super) fn begin(
        backend: Arc<dyn Backend>,
        ended: CancellationToken,
        secret: RootSecret,
        status: &watch::Sender<StoreStatus>,
    ) -> Self {
        let (writers, closing) = (TaskTracker::new(), ended.child_token());
        let recorder = RecorderCell::default();
        let (main, main_queue) = mpsc::channel(QUEUED_BATCHES);
        let (ledger, ledger_queue) = mpsc::channel(QUEUED_BATCHES);
        for (lane, queue) in [(Lane::Main, main_queue), (Lane::Ledger, ledger_queue)] {
            let writer = Writer {
                lane,
                main_lane: main.clone(),
                recorder: recorder.clone(),
                backend: backend.clone(),
                ended: ended.clone(),
                status: status.clone(),
            };
            writers.spawn(writer.run(queue, closing.clone()));
        }
        let queues = [main, ledger];
        writers.close();
        let _end_on_drop = ended.clone().drop_guard();
        let backups = Arc::new(Semaphore::new(MAX_BACKUPS));
        Self(Arc::new(Shared {
            backend,
            secret,
            queues,
            writers,
            recorder,
            backups,
            closing,
            ended,
            _end_on_drop,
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
    /// Unlike [`Self::ended`], it is right at the very moment at which a paused process resumes.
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
        let hold_turn = move |_: &_| {
            let _held = &turn;
        };
        Ok(pieces.inspect(hold_turn).boxed())
    }
}

impl Store for Shared {
    fn commit(&self, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>> {
        match batch.lane() {
            Some(lane) => enqueue(&self.queues[lane as usize], batch),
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
        let (backend, ended) = (self.backend.clone(), self.ended.clone());
        Box::pin(async move {
            ended.run_until_cancelled(backend.scan(scan)).await.unwrap_or(Err(StoreError::LeaseLost))
        })
    }
}

/// Queues the batch at once, whether or not the caller waits for its outcome.
fn enqueue(queue: &mpsc::Sender<Queued>, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>> {
    let (outcome, committed) = oneshot::channel();
    let queued = queue.try_send(Queued { batch, outcome }).map_err(|error| match error {
        TrySendError::Full(_) => StoreError::Unavailable("too many writes are waiting".into()),
        TrySendError::Closed(_) => StoreError::LeaseLost,
    });
    Box::pin(async move {
        queued?;
        committed.await.unwrap_or_else(|_| Err(StoreError::UnknownOutcome("the center is stopping".into())))
    })
}

/// Commits whatever has queued up on one lane while the commit before was on its way to the disk.
struct Writer {
    lane: Lane,
    main_lane: mpsc::Sender<Queued>,
    recorder: RecorderCell,
    backend: Arc<dyn Backend>,
    ended: CancellationToken,
    status: watch::Sender<StoreStatus>,
}

impl Writer {
    async fn run(self, mut queue: mpsc::Receiver<Queued>, closing: CancellationToken) {
        while let Some(Some(first)) = closing.run_until_cancelled(queue.recv()).await {
            self.commit_group(first, &mut queue).await;
        }
        queue.close();
        while let Some(first) = queue.recv().await {
            self.commit_group(first, &mut queue).await;
        }
    }

    async fn commit_group(&self, first: Queued, queue: &mut mpsc::Receiver<Queued>) {
        let (mut batches, mut waiting) = (Vec::new(), Vec::new());
        let (mut writes, mut size_bytes) = (0, 0);
        let mut next = Some(first);
        while let Some(Queued { batch, outcome }) = next {
            writes += batch.writes().len();
            size_bytes += batch.size_bytes();
            batches.push(batch);
            waiting.push(outcome);
            next =
                if writes < GROUP_WRITES && size_bytes < GROUP_BYTES { queue.try_recv().ok() } else { None };
        }
        let recorder = self.recorder.get().filter(|_| self.lane == Lane::Main);
        if let Some(recorder) = recorder {
            let events = batches.iter_mut().flat_map(Batch::take_events).collect();
            batches.push(recorder.stage(events));
        }
        let changes = if writes > GROUP_WRITES {
            blocking::run(|| Changes::of_batches(batches)).await
        } else {
            Changes::of_batches(batches)
        };
        let outcome = match self.wait_for_events().await {
            Ok(()) => self.write(changes).await,
            failure => failure,
        };
        recorder.inspect(|recorder| recorder.settle(outcome.is_ok()));
        for caller in waiting {
            let _ = caller.send(outcome.clone());
        }
    }

    /// The ledger's commits cannot carry events. They follow those that wait, so that no crash keeps a change to the
    /// ledger and loses its event.
    async fn wait_for_events(&self) -> Result<(), StoreError> {
        if self.lane == Lane::Main || !self.recorder.get().is_some_and(|recorder| recorder.has_waiting()) {
            return Ok(());
        }
        let committed = enqueue(&self.main_lane, Batch::new());
        let too_slow = |_| Err(StoreError::Unavailable("it is slow to store events".into()));
        timeout(EVENTS_PATIENCE, committed).await.unwrap_or_else(too_slow)
    }

    async fn write(&self, changes: Changes) -> Result<(), StoreError> {
        if self.ended.is_cancelled() {
            return Err(StoreError::LeaseLost);
        }
        let outcome = self.backend.write(self.lane, changes).await;
        match &outcome {
            Ok(()) => StoreStatus::report_store(&self.status, Ok(())),
            Err(StoreError::LeaseLost) => self.ended.cancel(),
            Err(error @ StoreError::Unavailable(_)) => StoreStatus::report_store(&self.status, Err(error)),
            Err(error @ StoreError::UnknownOutcome(_)) => {
                StoreStatus::report_store(&self.status, Err(error));
                self.ended.cancel();
            }
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;
    use crate::store::backend::Rows;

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

        fn settle(&self, _: bool) {}

        fn has_waiting(&self) -> bool {
            true
        }
    }

    #[tokio::test]
    async fn a_commit_to_the_ledger_fails_rather_than_wait_for_events_that_are_stuck() {
        let (status, _) = watch::channel(StoreStatus { store_up: true, active_url: None });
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
