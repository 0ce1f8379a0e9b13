//! Events: the record of who did what, and of what the center decided.
//!
//! To record one, describe it as a [`NewEvent`], and hand that to one of these:
//!
//! | where | when it is durable |
//! | --- | --- |
//! | `Batch::record`, or `Edit::recording` for a write to a channel | In the same commit as the change. |
//! | [`Events::record`] | When the call succeeds. For what must not happen unrecorded. |
//! | [`Events::note`], or `Outbox::record` in the machine | With the next commit that succeeds, and before the ledger's next. |
//! | [`Events::record_around`] | Before the change begins. For a call whose change has commits of its own. |

mod folds;
mod head;
mod journal;
mod quotes;
mod reading;
mod retention;
#[cfg(test)]
mod tests;
mod types;

use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use self::folds::{Fold, OPEN};
use self::head::Head;
use self::journal::{HEAD, Journal};
pub(crate) use self::quotes::end_before_quote;
pub(crate) use self::retention::Retention;
pub(crate) use self::types::{TypeFilter, parse_type_pattern};
use crate::machine::Now;
use crate::new_event::NewEvent;
use crate::rows;
use crate::store::{Batch, CommitResult, Recorder, Scan, Store, Table, Term};

/// This is small, so that readers of events leave most of the store's connections free.
const CONCURRENT_READS: usize = 2;

/// The active center's events.
pub(crate) struct Events {
    store: Arc<dyn Store>,
    shared: Arc<SharedJournal>,
    reads: Semaphore,
}

/// The journal, which the store's writer uses too.
struct SharedJournal {
    journal: Mutex<Journal>,
    /// The newest durable cursor.
    newest: watch::Sender<u64>,
}

impl Events {
    /// Reads where the events stand. From then on, the term's commits store the events of their batches.
    pub(crate) async fn load(term: &Term) -> Result<Self, Refusal> {
        let store = term.store();
        let head = match store.get(Table::Events, HEAD, &[]).await? {
            Some(value) => decode(&value)?,
            None => Head::default(),
        };
        let left_open = store.scan_all(Scan::scope(Table::Events, OPEN)).await?;
        let journal = Journal::new(head, left_open);
        let shared =
            Arc::new(SharedJournal { newest: watch::Sender::new(journal.newest()), journal: journal.into() });
        term.record_with(shared.clone());
        Ok(Self { store, shared, reads: Semaphore::new(CONCURRENT_READS) })
    }

    /// The store that holds the events, where a reader may keep its cursor.
    pub(crate) fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// Stores the event soon, or as soon as the store works again.
    pub(crate) fn note(&self, event: NewEvent) {
        let waiting = self.shared.journal.lock().add(event, Now::read());
        // Any commit takes all the waiting events along, so only the first of them needs to start one.
        if waiting == Some(1) {
            drop(self.store.commit(Batch::new()));
        }
    }

    /// Notes the event, and waits until it is durable. After a refusal it may still be stored later.
    pub(crate) async fn record(&self, event: NewEvent) -> Result<(), Refusal> {
        let waiting = self.shared.journal.lock().add(event, Now::read());
        waiting.ok_or_else(|| Refusal::new(ErrorCode::Unavailable, "too many events wait for the store"))?;
        Ok(self.store.commit(Batch::new()).await?)
    }

    /// Runs `call`, and records the event that `describe` makes of its reply.
    ///
    /// `attempt` is stored first, and the call is refused if it cannot be. If the center stops during the call, the
    /// next one records the attempt as interrupted. So no crash leaves the call's change without an event.
    pub(crate) async fn record_around<Reply>(
        &self,
        attempt: NewEvent,
        call: impl Future<Output = Result<Reply, Refusal>>,
        describe: impl FnOnce(&Reply) -> Option<NewEvent>,
    ) -> Result<Reply, Refusal> {
        let key = deltafan_link::random_bytes::<16>().to_vec();
        let mut interrupted = attempt.with("interrupted", true).happened(Now::read().wall.into());
        interrupted.text += " (the center stopped during this call, so it may not have taken effect)";
        let mut batch = Batch::new();
        batch.put(Table::Events, OPEN, key.clone(), rows::encode(&Fold::of(interrupted)));
        self.store.commit(batch).await?;

        let result = call.await;
        // If the store fails here, it still has the attempt, which the next center will record.
        match result.as_ref().ok().and_then(describe) {
            Some(mut event) => {
                event.replaces = Some(key);
                _ = self.record(event).await;
            }
            None => {
                let mut batch = Batch::new();
                batch.delete(Table::Events, OPEN, key);
                _ = self.store.commit(batch).await;
            }
        }
        result
    }
}

impl Recorder for SharedJournal {
    fn stage(&self, events: Vec<NewEvent>) -> Batch {
        self.journal.lock().stage(events, Now::read())
    }

    fn settle(&self, result: CommitResult) {
        let mut journal = self.journal.lock();
        journal.settle(result);
        self.newest.send_if_modified(|newest| {
            let has_risen = *newest != journal.newest();
            *newest = journal.newest();
            has_risen
        });
    }

    fn has_waiting(&self) -> bool {
        self.journal.lock().has_waiting()
    }
}

/// Decodes the value of a row, and words a failure as a call's refusal.
pub(crate) fn decode<Value: DeserializeOwned>(bytes: &[u8]) -> Result<Value, Refusal> {
    rows::decode(bytes).map_err(|fault| {
        Refusal::new(ErrorCode::Internal, format!("a row of events cannot be used: {fault}"))
    })
}
