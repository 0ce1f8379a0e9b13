//! Which entry each of a relay's slots stands for, and which slots each entry has.
//!
//! Each shard has a table of its own, which lasts as long as the relay's link.

use std::collections::BTreeMap;

use deltafan_link::Slots;
use slab::Slab;
use smallvec::SmallVec;

use super::entry::EntryId;
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::RelayId;

const VACANT: EntryId = EntryId::MAX;

/// One shard of the relay at the other end of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shard {
    pub(crate) link: LinkId,
    pub(crate) relay: RelayId,
    pub(crate) number: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Slot {
    table: u32,
    number: u32,
}

#[derive(Debug)]
struct Table {
    shard: Shard,
    /// The entry in each slot, by the slot's number.
    entries: SmallVec<[EntryId; 4]>,
    /// How many slots are not vacant.
    taken: u32,
}

/// The slots of one channel's online edges.
#[derive(Debug, Default)]
pub(super) struct SlotTables {
    /// No table is empty.
    tables: Slab<Table>,
    /// The keys of `tables`, in the order of their shards.
    order: SmallVec<[u32; 2]>,
    /// Each entry's newest slot.
    newest: SmallVec<[Option<Slot>; 1]>,
    /// The older slots of the few entries that have several, oldest first.
    older: BTreeMap<EntryId, Vec<Slot>>,
}

impl SlotTables {
    pub(super) fn entry_in(&self, shard: Shard, number: u32) -> Option<EntryId> {
        self.tables[self.table_of(shard)?].entries.get(number as usize).copied().filter(|id| *id != VACANT)
    }

    /// The entries that these slots stand for. Slots that were never announced are left out.
    pub(super) fn entries_in(&self, shard: Shard, numbers: &Slots) -> Vec<EntryId> {
        let Some(table) = self.table_of(shard).filter(|_| !numbers.is_empty()) else { return Vec::new() };
        let table = &self.tables[table].entries[..];
        let mut entries = vec![VACANT; table.len().min(numbers.len() as usize)];
        // Fill the list with the slots' numbers, and then replace each number by its entry.
        for number in numbers.iter().next_many(&mut entries) {
            *number = table.get(*number as usize).copied().unwrap_or(VACANT);
        }
        if entries.contains(&VACANT) {
            entries.retain(|id| *id != VACANT);
        }
        entries
    }

    /// Where an entry is online, oldest first.
    pub(super) fn slots_of(&self, id: EntryId) -> impl Iterator<Item = (Shard, u32)> {
        let older = self.older.get(&id).into_iter().flatten();
        let newest = self.newest.get(id as usize).into_iter().flatten();
        older.chain(newest).map(|slot| (self.tables[slot.table as usize].shard, slot.number))
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = Shard> {
        self.tables.iter().map(|(_, table)| table.shard)
    }

    /// The size of a link's tables, vacant slots included.
    pub(super) fn size_of(&self, link: LinkId) -> usize {
        self.tables_of(link).map(|key| self.tables[key].entries.len()).sum()
    }

    /// Gives a vacant slot to an entry.
    pub(super) fn assign(&mut self, shard: Shard, number: u32, id: EntryId) {
        let place = self.place_of(shard).unwrap_or_else(|place| {
            self.tables.reserve_exact(1);
            let key = self.tables.insert(Table { shard, entries: SmallVec::new(), taken: 0 });
            self.order.insert(place, key as u32);
            place
        });
        let key = self.order[place] as usize;
        let table = &mut self.tables[key];
        if table.entries.len() <= number as usize {
            table.entries.resize(number as usize + 1, VACANT);
        }
        table.entries[number as usize] = id;
        table.taken += 1;
        if self.newest.len() <= id as usize {
            self.newest.resize(id as usize + 1, None);
        }
        if let Some(older) = self.newest[id as usize].replace(Slot { table: key as u32, number }) {
            self.older.entry(id).or_default().push(older);
        }
    }

    /// Frees a slot, and returns the entry that had it.
    pub(super) fn release(&mut self, shard: Shard, number: u32) -> Option<EntryId> {
        let key = self.table_of(shard)?;
        let id = self.entry_in(shard, number)?;
        let table = &mut self.tables[key];
        table.entries[number as usize] = VACANT;
        table.taken -= 1;
        if table.taken == 0 {
            self.tables.remove(key);
            self.order.retain(|own| *own != key as u32);
        }
        let released = Slot { table: key as u32, number };
        let mut older = self.older.remove(&id).unwrap_or_default();
        older.retain(|slot| *slot != released);
        if self.newest[id as usize] == Some(released) {
            self.newest[id as usize] = older.pop();
        }
        if !older.is_empty() {
            self.older.insert(id, older);
        }
        Some(id)
    }

    /// The last slot in one of a link's tables. The vacant slots after it are cut off, so that freeing a
    /// whole table in this way looks at each slot only once.
    pub(super) fn last_of(&mut self, link: LinkId) -> Option<(Shard, u32)> {
        let key = self.tables_of(link).next()?;
        let table = &mut self.tables[key];
        let number = table.entries.iter().rposition(|id| *id != VACANT)?;
        table.entries.truncate(number + 1);
        Some((table.shard, number as u32))
    }

    fn table_of(&self, shard: Shard) -> Option<usize> {
        self.place_of(shard).ok().map(|place| self.order[place] as usize)
    }

    fn tables_of(&self, link: LinkId) -> impl Iterator<Item = usize> {
        let link_of = |key: &u32| self.tables[*key as usize].shard.link;
        let first = self.order.partition_point(|key| link_of(key) < link);
        self.order[first..].iter().take_while(move |key| link_of(key) == link).map(|key| *key as usize)
    }

    fn place_of(&self, shard: Shard) -> Result<usize, usize> {
        self.order.binary_search_by_key(&shard, |key| self.tables[*key as usize].shard)
    }
}
