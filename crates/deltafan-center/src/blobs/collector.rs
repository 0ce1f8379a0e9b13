//! Removing the blobs that no version needs, and then the chunks that no blob lists.
//!
//! A new version gets each blob either from an earlier version or from a publish, which holds the blob meanwhile. So
//! the collector first starts to note all holds, and then asks the machine which blobs its versions name. A blob that
//! is neither held nor named will never be used again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::Refusal;
use deltafan_core::{ChannelName, ValueHash};
use tokio::time::sleep;

use super::Blobs;
use super::stored::BlobRow;
use super::uses::{Collection, Uses};
use crate::blocking;
use crate::store::{Batch, Scan, StoreError, Table};

const PERIOD: Duration = Duration::from_secs(1);
/// Every channel is collected this often, because the center's internal writes do not tell the collector.
const FULL_PERIOD: Duration = Duration::from_secs(10 * 60);
/// The collector rests for this many times as long as it has worked.
const REST_FACTOR: u32 = 4;
/// One commit removes this many rows, which is some megabytes to overwrite.
const ROWS_PER_COMMIT: usize = 32;

/// What became of the rows of one table.
struct Removal {
    removed: usize,
    kept: usize,
}

impl Blobs {
    /// Collects in the background, and never returns. `in_use` gives the blobs that a channel's versions need.
    pub(crate) async fn keep_collecting<Naming>(&self, in_use: impl Fn(ChannelName) -> Naming)
    where
        Naming: Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    {
        while let Err(error) = self.find_channels().await {
            tracing::warn!(%error, "cannot list the blobs yet");
            sleep(PERIOD).await;
        }
        let mut full_at = Instant::now() + FULL_PERIOD;
        loop {
            let started = Instant::now();
            if started >= full_at {
                full_at = started + FULL_PERIOD;
                for uses in self.channels.lock().values() {
                    uses.mark_changed();
                }
            }
            for channel in self.take_changed_channels() {
                let collected = self.collect(&channel, Collection::Routine, in_use(channel.clone())).await;
                if let Err(error) = collected {
                    tracing::warn!(%channel, %error, "cannot collect unused blobs yet");
                }
            }
            sleep(PERIOD.max(started.elapsed() * REST_FACTOR)).await;
        }
    }

    fn take_changed_channels(&self) -> Vec<ChannelName> {
        let mut changed = Vec::new();
        for (channel, uses) in self.channels.lock().iter() {
            if uses.take_changed() {
                changed.push(channel.clone());
            }
        }
        changed
    }

    /// Removes the blobs and packs of a channel that was deleted.
    pub(crate) async fn collect_deleted(
        &self,
        channel: &ChannelName,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        if let Some(packs) = self.packs.get(channel) {
            packs.erase_all_but([]);
        }
        self.blocks.erase(channel);
        self.collect(channel, Collection::Erasing, in_use).await
    }

    /// Removes what only erased history needed. A pack that is held stays, since it may be taking the erasure to a relay.
    pub(crate) async fn collect_erased(
        &self,
        channel: &ChannelName,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        if let Some(packs) = self.packs.get(channel) {
            packs.give_up_packs();
        }
        self.blocks.erase(channel);
        self.collect(channel, Collection::Erasing, in_use).await
    }

    /// `in_use` is a future, because the machine must not be asked until the holds are being noted.
    async fn collect(
        &self,
        channel: &ChannelName,
        collection: Collection,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        let uses = self.uses_of(channel);
        let turn = uses.collecting.lock().await;
        uses.begin_collection(collection);
        let has_strays = uses.take_strays() || collection == Collection::Erasing;
        let removing = async {
            let blobs = self.remove_all_but(&in_use.await?, Table::Blobs, channel, &uses).await?;
            if blobs.removed > 0 || has_strays {
                let listed = self.listed_chunks(channel).await?;
                self.remove_all_but(&listed, Table::Chunks, channel, &uses).await?;
            }
            Ok::<_, Refusal>(blobs)
        };
        let result = removing.await;
        if result.is_err() {
            // Some blobs may have gone without their chunks.
            uses.mark_strays();
        }
        uses.end_collection();
        drop(turn);

        let blobs = result?;
        let mut channels = self.channels.lock();
        // The map has one reference and this function has one. Any further one belongs to a hold or a collection.
        let has_no_other_user = Arc::strong_count(&uses) == 2;
        if blobs.kept == 0 && has_no_other_user && uses.is_settled() {
            channels.remove(channel);
        }
        Ok(())
    }

    /// Has each channel with chunks in the store collected once, since a crash may have left strays in any of them.
    async fn find_channels(&self) -> Result<(), StoreError> {
        let mut scan = Scan::table(Table::Chunks);
        loop {
            let mut page = self.store.scan(scan.without_values().page_rows(1)).await?;
            let Some(row) = page.rows.pop() else { return Ok(()) };
            if let Ok(channel) = row.scope.parse() {
                self.uses_of(&channel).mark_strays();
            }
            scan = Scan::after_scope(Table::Chunks, &row.scope);
        }
    }

    /// The chunks that some blob of the channel lists.
    async fn listed_chunks(&self, channel: &ChannelName) -> Result<HashSet<ValueHash>, StoreError> {
        let mut listed = HashSet::new();
        let mut next = Some(Scan::scope(Table::Blobs, channel.as_str()));
        while let Some(scan) = next {
            let page = self.store.scan(scan).await?;
            next = page.next;
            let add = move || {
                for row in page.rows {
                    listed.extend(BlobRow::decode(&row.value)?.chunks().map(|chunk| chunk.sha256));
                }
                Ok::<_, StoreError>(listed)
            };
            listed = blocking::run_bulk(add).await?;
        }
        Ok(listed)
    }

    /// Removes the channel's rows from `table`, except those that are `needed` or that `uses` spares.
    async fn remove_all_but(
        &self,
        needed: &HashSet<ValueHash>,
        table: Table,
        channel: &ChannelName,
        uses: &Uses,
    ) -> Result<Removal, StoreError> {
        let scope = channel.as_str();
        let mut removed = 0;
        let mut seen = 0;
        let mut next = Some(Scan::scope(table, scope).without_values());
        while let Some(scan) = next {
            let page = self.store.scan(scan).await?;
            next = page.next;
            seen += page.rows.len();
            let hashes =
                page.rows.into_iter().filter_map(|row| row.key.try_into().ok().map(ValueHash::from_bytes));
            let unneeded: Vec<ValueHash> = hashes.filter(|hash| !needed.contains(hash)).collect();
            for group in unneeded.chunks(ROWS_PER_COMMIT) {
                let _removing = uses.removing.lock().await;
                let mut batch = Batch::new();
                for hash in group.iter().filter(|hash| !uses.is_spared(hash)) {
                    batch.delete(table, scope, *hash.as_bytes());
                }
                removed += batch.writes().len();
                if !batch.is_empty() {
                    self.store.commit(batch).await?;
                }
            }
        }
        if removed > 0 && table == Table::Chunks {
            // No row has this scope. But any erasure makes SQLite empty its log, which still holds the removed chunks.
            let mut batch = Batch::new();
            batch.erase_scope(table, "");
            self.store.commit(batch).await?;
        }
        Ok(Removal { removed, kept: seen - removed })
    }
}
