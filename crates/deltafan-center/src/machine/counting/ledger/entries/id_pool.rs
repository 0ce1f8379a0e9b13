//! Choosing the id of a new entry.
//!
//! A report names the edges of one shard. If their entries lie side by side, it touches a few pages of memory,
//! and otherwise one for each edge. So a large channel ledger grows by blocks, each of which a shard then fills.

use deltafan_link::Slots as EntryIds;

use super::paged::PAGE_ROWS;
use crate::machine::counting::ledger::entry::EntryId;

/// A new block is this fraction of the channel ledger, and at most a page.
const BLOCK_FRACTION: u32 = 8192;
/// Once this fraction of the places is free, any of them is used before the channel ledger grows.
const FREE_FRACTION: u32 = 8;

/// The ids of one channel ledger.
#[derive(Debug, Clone, Default)]
pub(crate) struct IdPool {
    len: u32,
    taken: u32,
    free: EntryIds,
}

impl IdPool {
    /// The number of ids, free or not.
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken as usize
    }

    /// A free id: if it can be had, the one after `neighbour`.
    pub(crate) fn choose(&mut self, neighbour: Option<EntryId>) -> EntryId {
        if let Some(next) = neighbour.map(|id| id + 1).filter(|next| self.free.contains(*next)) {
            return next;
        }
        let block = (self.len / BLOCK_FRACTION).clamp(1, PAGE_ROWS as u32);
        let reuses = block == 1 || self.len - self.taken >= self.len / FREE_FRACTION;
        self.free.min().filter(|_| reuses).unwrap_or_else(|| {
            let first = self.len;
            self.grow_to(self.len + block);
            first
        })
    }

    /// Ids that this skips become free.
    pub(crate) fn take(&mut self, id: EntryId) {
        self.grow_to(id + 1);
        self.taken += u32::from(self.free.remove(id));
        if self.free.is_empty() {
            // Most channels of a device fleet never have a free place, and should keep no memory for one.
            self.free = EntryIds::new();
        }
    }

    pub(crate) fn release(&mut self, id: EntryId) {
        self.taken -= u32::from(self.free.insert(id));
    }

    fn grow_to(&mut self, len: u32) {
        self.free.insert_range(self.len..len);
        self.len = self.len.max(len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_whose_edges_arrive_in_turn_get_runs_of_ids_and_few_stay_free() {
        for (shards, least_run) in [(50, 10), (20_000, 1)] {
            let (mut places, mut newest, mut jumps) = (IdPool::default(), vec![None; shards], 0);
            for number in 0..500_000 {
                let neighbour = &mut newest[number % shards];
                let id = places.choose(*neighbour);
                places.take(id);
                jumps += usize::from(neighbour.replace(id).map(|before| before + 1) != Some(id));
            }
            assert_eq!(places.taken(), 500_000);
            assert!(places.len() < 580_000 && 500_000 / jumps >= least_run, "{} {jumps}", places.len());
        }
    }
}
