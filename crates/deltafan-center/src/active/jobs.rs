//! Running the state machine's jobs. Each kind has threads of its own, so that none waits for another.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;

use crate::blocking;
use crate::machine::{Finished, Job, JobKind};
use crate::store::Store;

const WRITE_THREADS: usize = 16;
/// Fewer, because each of these may hold a channel's whole history in memory.
const CATCH_UP_THREADS: usize = 4;
const OUTCOME_THREADS: usize = 2;
const READ_THREADS: usize = 4;
/// One token's slow reads leave threads for the others'.
const READ_THREADS_PER_TOKEN: usize = 2;

pub(super) struct Jobs {
    store: Arc<dyn Store>,
    running: FuturesUnordered<BoxFuture<'static, Option<Finished>>>,
    writes: Arc<Semaphore>,
    catch_ups: Arc<Semaphore>,
    ledger: Arc<Semaphore>,
    outcomes: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    reads_by_token: HashMap<String, Arc<Semaphore>>,
}

impl Jobs {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        let [writes, catch_ups, ledger, outcomes, reads] =
            [WRITE_THREADS, CATCH_UP_THREADS, 1, OUTCOME_THREADS, READ_THREADS]
                .map(|threads| Arc::new(Semaphore::new(threads)));
        Self {
            store,
            running: FuturesUnordered::new(),
            writes,
            catch_ups,
            ledger,
            outcomes,
            reads,
            reads_by_token: HashMap::new(),
        }
    }

    /// `token` is the id of the token whose call the job is for, if any.
    pub(super) fn start(&mut self, job: Job, token: Option<&str>) {
        let (store, cancellation, kind) = (Arc::clone(&self.store), job.cancellation(), job.kind());
        let share = (kind == JobKind::Read).then(|| self.share_of(token.unwrap_or_default()));
        let threads = Arc::clone(match kind {
            JobKind::Write => &self.writes,
            JobKind::CatchUp => &self.catch_ups,
            JobKind::Ledger => &self.ledger,
            JobKind::Outcome => &self.outcomes,
            JobKind::Read => &self.reads,
        });
        let run = async move {
            let share = OptionFuture::from(share.map(Semaphore::acquire_owned)).await;
            let thread = threads.acquire_owned().await;
            let rows = match job.scan() {
                Some(scan) => store.scan_all(scan).await,
                None => Ok(Vec::new()),
            };
            // The thread holds the permits, because it goes on for a moment after a cancellation.
            let work = move || {
                let _permits = (share, thread);
                job.run(rows)
            };
            if kind == JobKind::Read { blocking::run_behind(work).await } else { blocking::run(work).await }
        };
        self.running.push(Box::pin(cancellation.run_until_cancelled_owned(run)));
    }

    /// `None` if no job is under way. Cancel-safe.
    pub(super) async fn next_finished(&mut self) -> Option<Finished> {
        loop {
            if let Some(finished) = self.running.next().await? {
                return Some(finished);
            }
        }
    }

    fn share_of(&mut self, token: &str) -> Arc<Semaphore> {
        self.reads_by_token.retain(|_, share| Arc::strong_count(share) > 1);
        let share = self.reads_by_token.entry(token.to_owned());
        Arc::clone(share.or_insert_with(|| Arc::new(Semaphore::new(READ_THREADS_PER_TOKEN))))
    }
}
