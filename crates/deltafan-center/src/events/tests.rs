//! Events on a real store, across the end of a center.

use std::future::pending;

use deltafan_api::{Event, EventsQuery};
use tempfile::TempDir;
use tokio::sync::oneshot;

use super::*;
use crate::machine::Scope;
use crate::store::{DEFAULT_LEASE, Storage, StorageSettings};

struct Center {
    events: Events,
    term: Term,
    storage: Storage,
    _dir: TempDir,
}

impl Center {
    async fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let data = dir.path().join("center");
        let settings = StorageSettings { data, keys: None, postgres_url: None, lease: DEFAULT_LEASE };
        let storage = Storage::open(&settings).await.unwrap();
        let term = storage.campaign("http://center").await.unwrap();
        Self { events: Events::load(&term).await.unwrap(), term, storage, _dir: dir }
    }

    /// Forgets all that the store lacks, and gives what the next center has once it has made a commit.
    async fn events_after_a_restart(&mut self) -> Vec<Event> {
        self.term.release().await;
        self.term = self.storage.campaign("http://center").await.unwrap();
        self.events = Events::load(&self.term).await.unwrap();
        self.term.store().commit(Batch::new()).await.unwrap();
        self.events.page(&Scope::All, &EventsQuery::default()).await.unwrap().events
    }
}

fn forgetting(edge: &str) -> NewEvent {
    NewEvent::new("edges.forgotten", format!("forgot {edge}")).with("edges", [edge])
}

#[tokio::test]
async fn a_call_that_a_crash_interrupts_is_recorded_once_and_one_that_is_refused_is_not() {
    let mut center = Center::start().await;
    let events = &center.events;
    let done = events.record_around(forgetting("attempt"), async { Ok(()) }, |()| Some(forgetting("done")));
    done.await.unwrap();
    let refusal = async { Err(Refusal::new(ErrorCode::NotFound, "no such edge")) };
    events.record_around(forgetting("refused"), refusal, |()| None).await.unwrap_err();

    let (begin, begun) = oneshot::channel();
    let endless = async {
        begin.send(()).unwrap();
        pending().await
    };
    tokio::select! {
        _ = events.record_around(forgetting("interrupted"), endless, |()| None) => panic!("the call ended"),
        _ = begun => {}
    }

    let recorded = center.events_after_a_restart().await;
    let edges: Vec<_> = recorded.iter().map(|event| &event.details["edges"][0]).collect();
    assert_eq!(edges, ["done", "interrupted"]);
    assert_eq!(recorded[1].details["interrupted"], true);
    assert_eq!(center.events_after_a_restart().await, recorded);
}

#[tokio::test]
async fn the_ledger_is_not_written_before_the_events_that_were_noted() {
    let mut center = Center::start().await;
    // The event waits without a commit on its way, as it does after its own commit has failed.
    center.events.shared.journal.lock().add(forgetting("till"), Now::read());
    let mut batch = Batch::new();
    batch.put(Table::Ledger, "waf", [0], "a page without the edge");
    center.term.store().commit(batch).await.unwrap();
    assert_eq!(center.events_after_a_restart().await.len(), 1);
}

#[tokio::test]
async fn a_fold_that_an_earlier_release_kept_in_its_head_becomes_an_event() {
    let mut center = Center::start().await;
    let fold = Fold::of(forgetting("till").times(7).happened(Now::read().wall.into()));
    let head = serde_json::json!({"newest": 0, "dropped": 0, "size_bytes": 0, "folds": [fold]});
    let mut batch = Batch::new();
    batch.put(Table::Events, HEAD, [], rows::encode(&head));
    center.term.store().commit(batch).await.unwrap();
    let counts: Vec<_> = center.events_after_a_restart().await.iter().map(|event| event.count).collect();
    assert_eq!(counts, [7]);
}
