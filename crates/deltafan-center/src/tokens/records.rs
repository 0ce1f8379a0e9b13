//! The records of issued tokens: how many there may be, and storing many as if in one commit.
//!
//! Many records take many commits. Each of them names its bulk, and a row marks that bulk as unfinished until
//! the last commit. Records of an unfinished bulk are hidden, and those of an abandoned one are swept away.

use std::collections::BTreeSet;
use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::EdgeId;
use deltafan_server::token::Claims;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::bound::Bound;
use super::record::{ISSUED, Issued, UNFINISHED, decode, encode};
use super::table::{RowChange, TokenTable};
use crate::blocking;
use crate::new_event::NewEvent;
use crate::store::{Batch, Scan, Table};

pub(super) struct Records {
    table: Arc<TokenTable>,
    max_records: usize,
    /// Held while records are added or removed. `None` means that the rows must be counted again.
    count: tokio::sync::Mutex<Option<usize>>,
    /// `None` until it is first needed, since making it takes a scan.
    bound: Mutex<Option<Bound>>,
    unfinished_bulks: Mutex<BTreeSet<String>>,
    bulk_abandoned: Notify,
}

impl Records {
    pub(super) async fn load(table: Arc<TokenTable>, max_records: usize) -> Result<Self, Refusal> {
        let (mut unfinished, mut next) = (BTreeSet::new(), Some(Scan::scope(Table::Tokens, UNFINISHED)));
        while let Some(scan) = next {
            let page = table.read(scan).await?;
            unfinished.extend(page.rows.iter().map(|row| String::from_utf8_lossy(&row.key).into_owned()));
            next = page.next;
        }
        Ok(Self {
            table,
            max_records,
            count: None.into(),
            bound: Mutex::default(),
            unfinished_bulks: Mutex::new(unfinished),
            bulk_abandoned: Notify::new(),
        })
    }

    pub(super) async fn find(&self, id: &str) -> Result<Option<Issued>, Refusal> {
        self.table.get(ISSUED, id).await?.map(|value| decode(&value)).transpose()
    }

    /// The records of the tokens that are bound to `edge`.
    pub(super) async fn bound_to(&self, edge: &EdgeId) -> Result<Vec<Issued>, Refusal> {
        self.index().await?;
        let ids = self.bound.lock().as_ref().map(|bound| bound.ids_of(edge)).unwrap_or_default();
        let (is_visible, mut records) = (self.visibility(), Vec::new());
        for id in ids {
            records.extend(
                self.find(&id).await?.filter(|it| it.claims.edge.as_ref() == Some(edge) && is_visible(it)),
            );
        }
        Ok(records)
    }

    /// Makes the index if there is none yet. That takes a scan, so do it before taking any turn that others wait for.
    pub(super) async fn index(&self) -> Result<(), Refusal> {
        if self.bound.lock().is_some() {
            return Ok(());
        }
        let _no_additions = self.count.lock().await;
        let mut next = self.bound.lock().is_none().then(|| TokenTable::scan_from(ISSUED, ""));
        let mut bound = Bound::default();
        while let Some(scan) = next {
            let page = self.table.read(scan).await?;
            let add = move || {
                page.rows
                    .iter()
                    .try_for_each(|row| decode(&row.value).map(|it: Issued| bound.add(&it.claims)))
                    .map(|()| bound)
            };
            (next, bound) = (page.next, blocking::run_bulk(add).await?);
        }
        self.bound.lock().get_or_insert(bound);
        Ok(())
    }

    fn note_added(&self, records: &[Issued]) {
        self.bound.lock().iter_mut().for_each(|bound| records.iter().for_each(|it| bound.add(&it.claims)));
    }

    /// Leaves out the records of unfinished bulks, as of now.
    pub(super) fn visibility(&self) -> impl Fn(&Issued) -> bool + Send + use<> {
        let unfinished = self.unfinished_bulks.lock().clone();
        move |record| !record.is_of(&unfinished)
    }

    /// Overwrites a record that is there.
    pub(super) async fn replace(&self, record: &Issued) -> Result<(), Refusal> {
        self.table.set(ISSUED, &record.claims.id, Some(encode(record))).await
    }

    /// Records a token that works already, so the limit does not apply.
    pub(super) async fn add_past_limit(&self, record: &Issued) -> Result<(), Refusal> {
        self.add_past_limit_recording(record, None).await
    }

    pub(super) async fn add_past_limit_recording(
        &self,
        record: &Issued,
        mut event: Option<NewEvent>,
    ) -> Result<(), Refusal> {
        let mut count = self.count.lock().await;
        *count = None;
        self.note_added(std::slice::from_ref(record));
        self.table.change_recording(ISSUED, [row_of(record)], |_| event.take()).await.1
    }

    /// Adds one record and overwrites another, in one commit.
    pub(super) async fn add_and_replace(
        &self,
        added: &Issued,
        replaced: &Issued,
        event: NewEvent,
    ) -> Result<(), Refusal> {
        let mut count = self.count.lock().await;
        let after = self.make_room(&mut count, std::slice::from_ref(added)).await?;
        self.table
            .set_recording(ISSUED, [added, replaced].map(row_of), event)
            .await
            .map(|()| *count = Some(after))
    }

    /// Overwrites records that are there.
    pub(super) async fn replace_all<'a>(
        &self,
        records: impl IntoIterator<Item = &'a Issued>,
    ) -> Result<(), Refusal> {
        let rows: Vec<_> = records.into_iter().map(row_of).collect();
        self.table.change(ISSUED, rows).await.1
    }

    /// Gives the count with `records`, which the caller stores once they are durable.
    async fn make_room(&self, count: &mut Option<usize>, records: &[Issued]) -> Result<usize, Refusal> {
        let before = match *count {
            Some(known) => known,
            None => *count.insert(self.table.count(ISSUED).await?),
        };
        if before + records.len() > self.max_records {
            let message = format!(
                "the center has records of {before} tokens, and its --max-tokens is {}; raise that, or wait \
                 for tokens to expire",
                self.max_records
            );
            return Err(Refusal::new(ErrorCode::LimitReached, message));
        }
        *count = None;
        self.note_added(records);
        Ok(before + records.len())
    }

    /// Adds all the records or none, also if the caller is dropped or the center crashes.
    pub(super) async fn add(&self, mut records: Vec<Issued>, event: NewEvent) -> Result<(), Refusal> {
        let mut count = self.count.lock().await;
        let after = self.make_room(&mut count, &records).await?;
        match records.as_slice() {
            [] => {}
            [only] => self.table.set_recording(ISSUED, [row_of(only)], event).await?,
            [first, ..] => {
                let bulk = first.claims.id.clone();
                let mut unfinished = UnfinishedBulk::begin(self, &bulk);
                self.table.set(UNFINISHED, &bulk, Some(Vec::new())).await?;
                let name = bulk.clone();
                let rows = blocking::run(move || {
                    // In the order of the index, each commit touches few of its pages.
                    records.sort_unstable_by(|one, other| one.claims.id.cmp(&other.claims.id));
                    let row =
                        |record: Issued| (record.claims.id.clone(), Some(encode(&record.in_bulk(&name))));
                    records.into_iter().map(row).collect::<Vec<_>>()
                });
                self.table.change(ISSUED, rows.await).await.1?;
                self.table.set_recording(UNFINISHED, [(bulk.clone(), None)], event).await?;
                unfinished.finish();
            }
        }
        *count = Some(after);
        Ok(())
    }

    pub(super) async fn remove(&self, tokens: Vec<Claims>) -> Result<(), Refusal> {
        if tokens.is_empty() {
            return Ok(());
        }
        let mut count = self.count.lock().await;
        let before = count.take();
        let (removed, outcome) = self
            .table
            .change(ISSUED, tokens.iter().map(|it| (it.id.clone(), None)).collect::<Vec<_>>())
            .await;
        self.bound
            .lock()
            .iter_mut()
            .for_each(|bound| tokens[..removed].iter().for_each(|it| bound.remove(it)));
        outcome.map(|()| *count = before.map(|before| before.saturating_sub(removed)))
    }

    /// Waits until a bulk has been abandoned.
    pub(super) async fn bulk_abandoned(&self) {
        self.bulk_abandoned.notified().await;
    }

    /// The bulks that will never be finished. Whatever records they have are in the store by now.
    pub(super) async fn abandoned_bulks(&self) -> Result<BTreeSet<String>, Refusal> {
        let _no_bulk_in_progress = self.count.lock().await;
        let abandoned = self.unfinished_bulks.lock().clone();
        if !abandoned.is_empty() {
            // Commits are applied in order, so this one waits for any that a dropped caller left queued.
            self.table.commit(Batch::new()).await?;
        }
        Ok(abandoned)
    }

    /// Forgets an abandoned bulk whose records have been removed.
    pub(super) async fn forget_bulk(&self, bulk: &str) -> Result<(), Refusal> {
        self.table.set(UNFINISHED, bulk, None).await?;
        self.unfinished_bulks.lock().remove(bulk);
        Ok(())
    }
}

fn row_of(record: &Issued) -> RowChange {
    (record.claims.id.clone(), Some(encode(record)))
}

/// Hides a bulk's records. If it is dropped unfinished, they stay hidden and a sweep is due.
struct UnfinishedBulk<'a> {
    records: &'a Records,
    bulk: Option<&'a str>,
}

impl<'a> UnfinishedBulk<'a> {
    fn begin(records: &'a Records, bulk: &'a str) -> Self {
        records.unfinished_bulks.lock().insert(bulk.to_owned());
        Self { records, bulk: Some(bulk) }
    }

    fn finish(&mut self) {
        if let Some(bulk) = self.bulk.take() {
            self.records.unfinished_bulks.lock().remove(bulk);
        }
    }
}

impl Drop for UnfinishedBulk<'_> {
    fn drop(&mut self) {
        if self.bulk.is_some() {
            self.records.bulk_abandoned.notify_one();
        }
    }
}
