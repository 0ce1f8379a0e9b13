//! Events: the record of who did what, and of what the center decided.
//!
//! To record one, describe it as a [`NewEvent`], and hand that to one of these:
//!
//! | where | when it is durable |
//! | --- | --- |
//! | `Batch::record`, or `Edit::recording` for a write to a channel | In the same commit as the change. |
//! | [`Events::record`] | When the call succeeds. For what must not happen unrecorded. |
//! | [`Events::note`], or `Outbox::record` in the machine | With the next commit that succeeds. |

mod journal;
mod new_event;
mod reading;
mod retention;
mod types;
mod webhooks;

use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use self::journal::{HEAD, Journal};
pub use self::new_event::NewEvent;
pub(crate) use self::new_event::{Actor, CENTER, Pace, counted};
pub(crate) use self::retention::Retention;
pub(crate) use self::types::parse_type_pattern;
pub(crate) use self::webhooks::Webhooks;
use crate::machine::{Now, rows};
use crate::store::{Batch, Recorder, Store, Table, Term};

/// Few, so that readers of events leave the store's other connections free.
const CONCURRENT_READS: usize = 2;

/// The active center's events.
pub(crate) struct Events {
    store: Arc<dyn Store>,
    shared: Arc<Shared>,
    reads: Semaphore,
}

/// The part that the store's writer holds too.
struct Shared {
    journal: Mutex<Journal>,
    /// The newest durable cursor.
    newest: watch::Sender<u64>,
}

impl Events {
    /// From now on, the term's commits store the events of their batches.
    pub(crate) async fn load(term: &Term) -> Result<Self, Refusal> {
        let store = term.store();
        let head = store.get(Table::Events, HEAD, &[]).await?.map(|value| decode(&value)).transpose()?;
        let journal = Journal::new(head.unwrap_or_default());
        let shared =
            Arc::new(Shared { newest: watch::Sender::new(journal.newest()), journal: journal.into() });
        term.record_with(shared.clone());
        Ok(Self { store, shared, reads: Semaphore::new(CONCURRENT_READS) })
    }

    /// Stores the event soon, or as soon as the store works again.
    pub(crate) fn note(&self, event: NewEvent) {
        if self.shared.journal.lock().add(event, Now::read()) == Some(1) {
            drop(self.store.commit(Batch::new()));
        }
    }

    /// Notes the event, and waits until it is durable. After a refusal it may still be stored later.
    pub(crate) async fn record(&self, event: NewEvent) -> Result<(), Refusal> {
        let waiting = self.shared.journal.lock().add(event, Now::read());
        waiting.ok_or_else(|| Refusal::new(ErrorCode::Unavailable, "too many events wait for the store"))?;
        Ok(self.store.commit(Batch::new()).await?)
    }
}

impl Recorder for Shared {
    fn stage(&self, events: Vec<NewEvent>) -> Batch {
        self.journal.lock().stage(events, Now::read())
    }

    fn settle(&self, is_durable: bool) {
        let mut journal = self.journal.lock();
        journal.settle(is_durable);
        self.newest.send_if_modified(|newest| std::mem::replace(newest, journal.newest()) != *newest);
    }
}

fn decode<Value: DeserializeOwned>(bytes: &[u8]) -> Result<Value, Refusal> {
    rows::decode(bytes).map_err(|fault| {
        Refusal::new(ErrorCode::Internal, format!("a row of events cannot be used: {fault}"))
    })
}
