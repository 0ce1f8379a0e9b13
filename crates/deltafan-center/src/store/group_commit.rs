//! Writing batches. All that queue up on a lane while one commit goes to the disk share the next commit.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::backend::Backend;
use super::changes::Changes;
use super::status::StatusReporter;
use super::{Batch, CommitResult, Lane, Recorder, StoreError};
use crate::blocking;

const QUEUED_BATCHES: usize = 65_536;
/// A group takes no further batch once it reaches either of these, so that its first batch is not held up for long.
const GROUP_WRITES: usize = 4096;
const GROUP_BYTES: usize = 4 << 20;
/// A commit to the ledger fails if the events before it take longer than this. Status calls may be waiting for that
/// commit, and they get their replies from memory once it has failed.
pub(super) const EVENTS_PATIENCE: Duration = Duration::from_secs(2);

/// It is empty at the start of a term, because the recorder must first read its own state from the store.
pub(super) type RecorderCell = Arc<OnceLock<Arc<dyn Recorder>>>;

type Caller = oneshot::Sender<Result<(), StoreError>>;

pub(super) struct Queued {
    batch: Batch,
    caller: Caller,
}

/// The way to one lane's [`Writer`].
#[derive(Clone)]
pub(super) struct Queue(mpsc::Sender<Queued>);

impl Queue {
    /// Also returns the end that [`Writer::run`] takes.
    pub(super) fn new() -> (Self, mpsc::Receiver<Queued>) {
        let (sender, receiver) = mpsc::channel(QUEUED_BATCHES);
        (Self(sender), receiver)
    }

    /// Queues the batch at once, whether or not the caller waits for the result.
    pub(super) fn commit(&self, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>> {
        let (caller, committed) = oneshot::channel();
        let queued = self.0.try_send(Queued { batch, caller }).map_err(|error| match error {
            TrySendError::Full(_) => StoreError::Unavailable("too many writes are waiting".into()),
            TrySendError::Closed(_) => StoreError::LeaseLost,
        });
        Box::pin(async move {
            queued?;
            committed
                .await
                .unwrap_or_else(|_| Err(StoreError::UnknownOutcome("the center is stopping".into())))
        })
    }
}

/// The batches that share one commit.
#[derive(Default)]
struct Group {
    batches: Vec<Batch>,
    callers: Vec<Caller>,
    writes: usize,
    size_bytes: usize,
}

impl Group {
    /// Takes `first`, and as many of the batches that wait behind it as there is room for.
    fn gather(first: Queued, queue: &mut mpsc::Receiver<Queued>) -> Self {
        let mut group = Self::default();
        group.add(first);
        while group.has_room()
            && let Ok(next) = queue.try_recv()
        {
            group.add(next);
        }
        group
    }

    fn add(&mut self, queued: Queued) {
        self.writes += queued.batch.writes().len();
        self.size_bytes += queued.batch.size_bytes();
        self.batches.push(queued.batch);
        self.callers.push(queued.caller);
    }

    fn has_room(&self) -> bool {
        self.writes < GROUP_WRITES && self.size_bytes < GROUP_BYTES
    }
}

/// The task that commits one lane's batches.
pub(super) struct Writer {
    pub(super) lane: Lane,
    pub(super) main_lane: Queue,
    pub(super) recorder: RecorderCell,
    pub(super) backend: Arc<dyn Backend>,
    /// The writer cancels this when a failed write ends the term.
    pub(super) ended: CancellationToken,
    pub(super) status: StatusReporter,
}

impl Writer {
    /// Commits until `closing` is cancelled, and then commits what is still queued.
    pub(super) async fn run(self, mut queue: mpsc::Receiver<Queued>, closing: CancellationToken) {
        while let Some(Some(first)) = closing.run_until_cancelled(queue.recv()).await {
            self.commit(Group::gather(first, &mut queue)).await;
        }
        queue.close();
        while let Some(first) = queue.recv().await {
            self.commit(Group::gather(first, &mut queue)).await;
        }
    }

    async fn commit(&self, group: Group) {
        let Group { mut batches, callers, writes, .. } = group;
        let recorder = self.recorder.get().filter(|_| self.lane == Lane::Main);
        if let Some(recorder) = recorder {
            let events = batches.iter_mut().flat_map(Batch::take_events).collect();
            batches.push(recorder.stage(events));
        }
        let changes = if writes > GROUP_WRITES {
            // Merging so many writes would hold up the other tasks on this thread.
            blocking::run(|| Changes::of_batches(batches)).await
        } else {
            Changes::of_batches(batches)
        };
        let result = match self.wait_for_events().await {
            Ok(()) => self.write(changes).await,
            failure => failure,
        };
        if let Some(recorder) = recorder {
            recorder.settle(if result.is_ok() { CommitResult::Durable } else { CommitResult::Failed });
        }
        for caller in callers {
            _ = caller.send(result.clone());
        }
    }

    /// A commit to the ledger cannot carry events, so it waits until those that came before it are stored. Otherwise a
    /// crash could keep a change to the ledger and lose its event.
    async fn wait_for_events(&self) -> Result<(), StoreError> {
        if self.lane == Lane::Main || !self.recorder.get().is_some_and(|recorder| recorder.has_waiting()) {
            return Ok(());
        }
        // Any commit on the main lane takes the waiting events along, even an empty one.
        let committed = self.main_lane.commit(Batch::new());
        let too_slow = |_| Err(StoreError::Unavailable("it is slow to store events".into()));
        timeout(EVENTS_PATIENCE, committed).await.unwrap_or_else(too_slow)
    }

    async fn write(&self, changes: Changes) -> Result<(), StoreError> {
        if self.ended.is_cancelled() {
            return Err(StoreError::LeaseLost);
        }
        let result = self.backend.write(self.lane, changes).await;
        match &result {
            Ok(()) => self.status.report_up(),
            Err(StoreError::LeaseLost) => self.ended.cancel(),
            Err(error @ StoreError::Unavailable(_)) => self.status.report_down(error),
            Err(error @ StoreError::UnknownOutcome(_)) => {
                self.status.report_down(error);
                self.ended.cancel();
            }
        }
        result
    }
}
