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
/// There are fewer of these, because each may hold a channel's whole history in memory.
const CATCH_UP_THREADS: usize = 4;
const LEDGER_THREADS: usize = 1;
const STATUS_THREADS: usize = 2;
const READ_THREADS: usize = 4;
/// One token's slow reads must leave threads for other tokens.
const READ_THREADS_PER_TOKEN: usize = 2;

pub(super) struct Jobs {
    store: Arc<dyn Store>,
    /// A job that is cancelled gives `None`.
    running: FuturesUnordered<BoxFuture<'static, Option<Finished>>>,
    writes: Arc<Semaphore>,
    catch_ups: Arc<Semaphore>,
    ledger: Arc<Semaphore>,
    statuses: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    reads_by_token: HashMap<String, Arc<Semaphore>>,
}

impl Jobs {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        let threads = |count: usize| Arc::new(Semaphore::new(count));
        Self {
            store,
            running: FuturesUnordered::new(),
            writes: threads(WRITE_THREADS),
            catch_ups: threads(CATCH_UP_THREADS),
            ledger: threads(LEDGER_THREADS),
            statuses: threads(STATUS_THREADS),
            reads: threads(READ_THREADS),
            reads_by_token: HashMap::new(),
        }
    }

    /// `token` is the id of the token whose call the job is for, if any.
    pub(super) fn start(&mut self, job: Job, token: Option<&str>) {
        let store = Arc::clone(&self.store);
        let cancellation = job.cancellation();
        let kind = job.kind();
        let share = (kind == JobKind::Read).then(|| self.share_of(token.unwrap_or_default()));
        let threads = Arc::clone(match kind {
            JobKind::Write => &self.writes,
            JobKind::CatchUp => &self.catch_ups,
            JobKind::Ledger => &self.ledger,
            JobKind::Status => &self.statuses,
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

    /// Gives `None` if no job is under way. Dropping the future loses no result.
    pub(super) async fn next_finished(&mut self) -> Option<Finished> {
        loop {
            if let Some(finished) = self.running.next().await? {
                return Some(finished);
            }
        }
    }

    /// The read threads that one token may use. The entries of tokens that have no job are dropped on the way.
    fn share_of(&mut self, token: &str) -> Arc<Semaphore> {
        self.reads_by_token.retain(|_, share| Arc::strong_count(share) > 1);
        let share = self.reads_by_token.entry(token.to_owned());
        Arc::clone(share.or_insert_with(|| Arc::new(Semaphore::new(READ_THREADS_PER_TOKEN))))
    }
}
