//! Choosing the id of a new entry.
//!
//! A report names the edges of one shard. If their entries lie side by side, the report touches a few pages
//! of memory, and otherwise one page for each edge. So a large channel takes new ids a block at a time, and
//! each block is then filled by one shard.

use deltafan_link::Slots as EntryIds;

use super::paged::PAGE_ROWS;
use crate::machine::counting::ledger::entry::EntryId;

/// A new block has one id for each this many that the channel has, and at most a page.
const BLOCK_FRACTION: u32 = 8192;
/// Once one id in this many is free, free ids are used before a new block is taken.
const FREE_FRACTION: u32 = 8;

/// The entry ids of one channel.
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

    /// A free id. It is the one after `neighbour`, if that is free.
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

    /// Marks `id` as taken. Any ids that this skips become free.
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
            let mut places = IdPool::default();
            let mut newest = vec![None; shards];
            let mut jumps = 0;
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
