//! Removing the blobs that no version needs, and then the chunks that no blob lists.
//!
//! A version gets a blob only from an earlier version or from a publish, which holds it. So what the machine does not
//! name at one moment, and nobody has held since just before, is unused for good.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::Refusal;
use deltafan_core::{ChannelName, ValueHash};
use tokio::time::sleep;

use super::Blobs;
use super::stored::BlobRow;
use super::uses::Uses;
use crate::store::{Batch, Row, Scan, StoreError, Table};

const PERIOD: Duration = Duration::from_secs(1);
/// Channels are also collected this often unprompted, for writes that the center makes of its own accord.
const FULL_PERIOD: Duration = Duration::from_secs(10 * 60);
/// The collector rests for this many times as long as it has worked.
const REST_FACTOR: u32 = 4;
/// One commit removes this many rows, which is some megabytes to overwrite.
const ROWS_PER_COMMIT: usize = 32;

impl Blobs {
    /// Runs for good. `in_use` gives the blobs that a channel's versions need.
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
            let (started, is_full) = (Instant::now(), Instant::now() >= full_at);
            full_at = if is_full { started + FULL_PERIOD } else { full_at };
            let due: Vec<_> = {
                let channels = self.channels.lock();
                channels
                    .iter()
                    .filter(|(_, uses)| uses.take_changed() || is_full)
                    .map(|it| it.0.clone())
                    .collect()
            };
            for channel in due {
                if let Err(error) = self.collect(&channel, false, in_use(channel.clone())).await {
                    tracing::warn!(%channel, %error, "cannot collect unused blobs yet");
                }
            }
            sleep(PERIOD.max(started.elapsed() * REST_FACTOR)).await;
        }
    }

    /// `in_use` is not awaited until all that is held has been noted.
    pub(crate) async fn collect(
        &self,
        channel: &ChannelName,
        is_deleted: bool,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        if is_deleted {
            self.packs.get(channel).inspect(|packs| packs.erase_all_but([]));
            self.blocks.erase(channel);
        }
        self.remove_unused(channel, is_deleted, in_use).await
    }

    /// Follows an erasure. A pack that is held stays, since it may be taking the erasure to a relay.
    pub(crate) async fn collect_erased(
        &self,
        channel: &ChannelName,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        self.packs.get(channel).inspect(|packs| packs.give_up_packs());
        self.blocks.erase(channel);
        self.remove_unused(channel, true, in_use).await
    }

    /// If this `is_erasing`, it spares neither the uploads that wait for a publish, nor what is being read.
    async fn remove_unused(
        &self,
        channel: &ChannelName,
        is_erasing: bool,
        in_use: impl Future<Output = Result<HashSet<ValueHash>, Refusal>>,
    ) -> Result<(), Refusal> {
        let uses = self.uses_of(channel);
        let turn = uses.collecting.lock().await;
        uses.begin_collection(is_erasing);
        let has_strays = uses.take_strays() || is_erasing;
        let outcome = async {
            let (removed, kept) = self.remove_all_but(&in_use.await?, Table::Blobs, channel, &uses).await?;
            if removed > 0 || has_strays {
                self.remove_all_but(&self.listed_chunks(channel).await?, Table::Chunks, channel, &uses)
                    .await?;
            }
            Ok::<_, Refusal>(kept)
        };
        let outcome = outcome.await.inspect_err(|_| uses.mark_strays());
        uses.end_collection();
        drop(turn);
        let mut channels = self.channels.lock();
        if outcome? == 0 && Arc::strong_count(&uses) == 2 && uses.is_settled() {
            channels.remove(channel);
        }
        Ok(())
    }

    /// A crash may have left strays in any of them.
    async fn find_channels(&self) -> Result<(), StoreError> {
        let mut scan = Scan::table(Table::Chunks);
        while let Some(Row { scope, .. }) =
            self.store.scan(scan.without_values().page_rows(1)).await?.rows.pop()
        {
            scope.parse().iter().for_each(|channel| self.uses_of(channel).mark_strays());
            scan = Scan::after_scope(Table::Chunks, &scope);
        }
        Ok(())
    }

    async fn listed_chunks(&self, channel: &ChannelName) -> Result<HashSet<ValueHash>, StoreError> {
        let (mut listed, mut next) = (HashSet::new(), Some(Scan::scope(Table::Blobs, channel.as_str())));
        while let Some(scan) = next {
            let page = self.store.scan(scan).await?;
            next = page.next;
            let add = move || {
                for row in page.rows {
                    listed.extend(BlobRow::decode(&row.value)?.chunks().map(|chunk| chunk.sha256));
                }
                Ok::<_, StoreError>(listed)
            };
            listed = crate::blocking::run_bulk(add).await?;
        }
        Ok(listed)
    }

    /// Gives the numbers of rows that went, and that stay.
    async fn remove_all_but(
        &self,
        needed: &HashSet<ValueHash>,
        table: Table,
        channel: &ChannelName,
        uses: &Uses,
    ) -> Result<(usize, usize), StoreError> {
        let (scope, mut removed, mut seen) = (channel.as_str(), 0, 0);
        let mut next = Some(Scan::scope(table, scope).without_values());
        while let Some(scan) = next {
            let page = self.store.scan(scan).await?;
            (next, seen) = (page.next, seen + page.rows.len());
            let hashes =
                page.rows.into_iter().filter_map(|row| row.key.try_into().ok().map(ValueHash::from_bytes));
            for unneeded in
                hashes.filter(|hash| !needed.contains(hash)).collect::<Vec<_>>().chunks(ROWS_PER_COMMIT)
            {
                let (_removing, mut batch) = (uses.removing.lock().await, Batch::new());
                let unused = unneeded.iter().filter(|hash| !uses.is_spared(hash));
                unused.for_each(|hash| batch.delete(table, scope, *hash.as_bytes()));
                removed += batch.writes().len();
                if !batch.is_empty() {
                    self.store.commit(batch).await?;
                }
            }
        }
        if removed > 0 && table == Table::Chunks {
            // No channel has this name. Erasing its rows takes the removed ones out of the store's log.
            let mut batch = Batch::new();
            batch.erase_scope(table, "");
            self.store.commit(batch).await?;
        }
        Ok((removed, seen - removed))
    }
}
