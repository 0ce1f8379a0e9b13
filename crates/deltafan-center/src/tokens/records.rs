//! The records of issued tokens: how many there may be, and storing many as if in one commit.
//!
//! The tokens of one call are a *bulk*, which may take many commits. Each record names its bulk, and a row marks the
//! bulk as unfinished until the last commit. The records of an unfinished bulk are hidden, and if it will never be
//! finished, a sweep removes them.

use std::collections::BTreeSet;
use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::EdgeId;
use deltafan_server::token::Claims;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::edge_index::EdgeIndex;
use super::record::{ISSUED, Issued, UNFINISHED, decode, encode};
use super::table::{Pages, RowChange, TokenTable};
use crate::blocking;
use crate::new_event::NewEvent;
use crate::store::Batch;

pub(super) struct Records {
    table: Arc<TokenTable>,
    max_records: usize,
    /// The number of records, or `None` if the rows must be counted again. Whoever adds or removes records holds this
    /// lock, and sets the count to `None` until the change is durable.
    count: tokio::sync::Mutex<Option<usize>>,
    /// This is `None` until it is first needed, since making it takes a scan of all records.
    by_edge: Mutex<Option<EdgeIndex>>,
    unfinished_bulks: Mutex<BTreeSet<String>>,
    bulk_abandoned: Notify,
}

impl Records {
    pub(super) async fn load(table: Arc<TokenTable>, max_records: usize) -> Result<Self, Refusal> {
        let marks = table.read_all(UNFINISHED).await?;
        let unfinished = marks.iter().map(|row| String::from_utf8_lossy(&row.key).into_owned()).collect();
        Ok(Self {
            table,
            max_records,
            count: None.into(),
            by_edge: Mutex::default(),
            unfinished_bulks: Mutex::new(unfinished),
            bulk_abandoned: Notify::new(),
        })
    }

    /// The rows of the records from the id `from` on, hidden ones included.
    pub(super) fn pages_from(&self, from: &str) -> Pages<'_> {
        self.table.pages_from(ISSUED, from)
    }

    pub(super) async fn find(&self, id: &str) -> Result<Option<Issued>, Refusal> {
        self.table.get(ISSUED, id).await?.map(|value| decode(&value)).transpose()
    }

    /// The records of the tokens that are bound to `edge`.
    pub(super) async fn bound_to(&self, edge: &EdgeId) -> Result<Vec<Issued>, Refusal> {
        self.index_edges().await?;
        let ids = self.by_edge.lock().as_ref().map(|index| index.ids_of(edge)).unwrap_or_default();
        let is_visible = self.visibility();
        let mut records = Vec::new();
        for id in ids {
            if let Some(record) = self.find(&id).await?
                && record.claims.edge.as_ref() == Some(edge)
                && is_visible(&record)
            {
                records.push(record);
            }
        }
        Ok(records)
    }

    /// Makes the index for [`Self::bound_to`], if there is none yet. That is slow, so call this before taking a turn
    /// that others wait for.
    pub(super) async fn index_edges(&self) -> Result<(), Refusal> {
        if self.by_edge.lock().is_some() {
            return Ok(());
        }
        let _no_additions = self.count.lock().await;
        // Another caller may have made the index while this one waited for the lock.
        if self.by_edge.lock().is_some() {
            return Ok(());
        }
        let mut index = EdgeIndex::default();
        let mut pages = self.pages_from("");
        while let Some(rows) = pages.next().await? {
            let add_page = move || {
                for row in rows {
                    index.add(&decode::<Issued>(&row.value)?.claims);
                }
                Ok::<_, Refusal>(index)
            };
            index = blocking::run_bulk(add_page).await?;
        }
        *self.by_edge.lock() = Some(index);
        Ok(())
    }

    fn add_to_index(&self, records: &[Issued]) {
        if let Some(index) = &mut *self.by_edge.lock() {
            for record in records {
                index.add(&record.claims);
            }
        }
    }

    /// A test that is false for the records of those bulks that are unfinished now.
    pub(super) fn visibility(&self) -> impl Fn(&Issued) -> bool + Send + use<> {
        let unfinished = self.unfinished_bulks.lock().clone();
        move |record| !record.is_of(&unfinished)
    }

    /// Overwrites a record that is there.
    pub(super) async fn replace(&self, record: &Issued) -> Result<(), Refusal> {
        self.table.set(ISSUED, row_of(record)).await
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
        self.add_to_index(std::slice::from_ref(record));
        self.table.change_recording(ISSUED, [row_of(record)], |_| event.take()).await.result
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
        self.table.set_recording(ISSUED, [added, replaced].map(row_of), event).await?;
        *count = Some(after);
        Ok(())
    }

    /// Overwrites records that are there.
    pub(super) async fn replace_all<'a>(
        &self,
        records: impl IntoIterator<Item = &'a Issued>,
    ) -> Result<(), Refusal> {
        let rows: Vec<_> = records.into_iter().map(row_of).collect();
        self.table.change(ISSUED, rows).await.result
    }

    /// Refuses `records` if they would pass the limit. Otherwise returns the new count, which the caller must set once
    /// they are durable.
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
        self.add_to_index(records);
        Ok(before + records.len())
    }

    /// Adds all the records or none, even if the caller is dropped or the center crashes.
    pub(super) async fn add(&self, records: Vec<Issued>, event: NewEvent) -> Result<(), Refusal> {
        let mut count = self.count.lock().await;
        let after = self.make_room(&mut count, &records).await?;
        match records.as_slice() {
            [] => {}
            [only] => self.table.set_recording(ISSUED, [row_of(only)], event).await?,
            [first, ..] => self.add_bulk(&first.claims.id.clone(), records, event).await?,
        }
        *count = Some(after);
        Ok(())
    }

    async fn add_bulk(&self, bulk: &str, mut records: Vec<Issued>, event: NewEvent) -> Result<(), Refusal> {
        let mut unfinished = UnfinishedBulk::begin(self, bulk);
        self.table.set(UNFINISHED, RowChange::put(bulk, Vec::new())).await?;
        let name = bulk.to_owned();
        let rows = blocking::run(move || {
            // With the rows in order, each commit touches only a few pages of the database's index.
            records.sort_unstable_by(|one, other| one.claims.id.cmp(&other.claims.id));
            records.into_iter().map(|record| row_of(&record.in_bulk(&name))).collect::<Vec<_>>()
        });
        self.table.change(ISSUED, rows.await).await.result?;
        self.table.set_recording(UNFINISHED, [RowChange::delete(bulk)], event).await?;
        unfinished.finish();
        Ok(())
    }

    pub(super) async fn remove(&self, tokens: Vec<Claims>) -> Result<(), Refusal> {
        if tokens.is_empty() {
            return Ok(());
        }
        let mut count = self.count.lock().await;
        let before = count.take();
        let deletions: Vec<_> = tokens.iter().map(|claims| RowChange::delete(&claims.id)).collect();
        let progress = self.table.change(ISSUED, deletions).await;
        if let Some(index) = &mut *self.by_edge.lock() {
            for claims in &tokens[..progress.durable] {
                index.remove(claims);
            }
        }
        progress.result?;
        *count = before.map(|before| before.saturating_sub(progress.durable));
        Ok(())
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
        self.table.set(UNFINISHED, RowChange::delete(bulk)).await?;
        self.unfinished_bulks.lock().remove(bulk);
        Ok(())
    }
}

fn row_of(record: &Issued) -> RowChange {
    RowChange::put(&record.claims.id, encode(record))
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
