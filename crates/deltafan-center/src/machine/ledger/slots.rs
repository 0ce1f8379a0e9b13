//! Which edge each of a relay's slots stands for. The tables last as long as the link.

use std::collections::BTreeSet;

use deltafan_link::Slots;
use smallvec::SmallVec;

use super::{Ledger, MemberId};
use crate::machine::relays::RelayId;

/// Slots are dense, so one past this is a fault in the relay and must not size a table.
const MAX_SLOTS: u32 = 1 << 22;

/// One shard of one relay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) relay: RelayId,
    pub(crate) shard: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) member: MemberId,
    /// Whether it claims that the edge is online, or only carries its answers.
    pub(super) claims: bool,
}

#[derive(Debug)]
struct SlotTable {
    address: Address,
    slots: SmallVec<[Option<Slot>; 2]>,
    taken: u32,
}

/// Sorted by address. No table is empty.
#[derive(Debug, Default)]
pub(super) struct SlotTables(SmallVec<[SlotTable; 1]>);

impl SlotTables {
    fn place_of(&self, address: Address) -> Result<usize, usize> {
        self.0.binary_search_by_key(&address, |table| table.address)
    }

    pub(super) fn accepts(number: u32) -> bool {
        number < MAX_SLOTS
    }

    /// Gives a slot to a member, and returns what it held before.
    pub(super) fn assign(&mut self, address: Address, number: u32, slot: Slot) -> Option<Slot> {
        let place = self.place_of(address).unwrap_or_else(|place| {
            self.0.insert(place, SlotTable { address, slots: SmallVec::new(), taken: 0 });
            place
        });
        let table = &mut self.0[place];
        if table.slots.len() <= number as usize {
            table.slots.resize(number as usize + 1, None);
        }
        let before = table.slots[number as usize].replace(slot);
        table.taken += u32::from(before.is_none());
        before
    }

    /// Frees slots, and returns what they held.
    pub(super) fn release(&mut self, address: Address, numbers: &Slots) -> Vec<Slot> {
        let Ok(place) = self.place_of(address) else { return Vec::new() };
        let table = &mut self.0[place];
        let slots = numbers.iter().map_while(|number| table.slots.get_mut(number as usize).map(Option::take));
        let released: Vec<Slot> = slots.flatten().collect();
        table.taken -= released.len() as u32;
        if table.taken == 0 {
            self.0.remove(place);
        }
        released
    }

    /// Frees all of a relay's slots, and returns what they held.
    pub(super) fn release_relay(&mut self, relay: RelayId) -> Vec<Slot> {
        let tables = self.0.iter().filter(|table| table.address.relay == relay);
        let released = tables.flat_map(|table| table.slots.iter().flatten().copied()).collect();
        self.0.retain(|table| table.address.relay != relay);
        released
    }

    /// Frees the slots of members that are being forgotten.
    pub(super) fn release_members(&mut self, members: &BTreeSet<MemberId>) {
        for table in &mut self.0 {
            for slot in &mut table.slots {
                table.taken -= u32::from(slot.take_if(|slot| members.contains(&slot.member)).is_some());
            }
        }
        self.0.retain(|table| table.taken > 0);
    }

    pub(super) fn has_relay(&self, relay: RelayId) -> bool {
        self.0.iter().any(|table| table.address.relay == relay)
    }
}

impl Ledger {
    /// The members that these slots stand for. Slots that were never announced are left out.
    pub(crate) fn members_in(&self, address: Address, numbers: &Slots) -> Vec<MemberId> {
        let Ok(place) = self.slots.place_of(address) else { return Vec::new() };
        let table = &self.slots.0[place].slots;
        let mut members = Vec::with_capacity(table.len().min(numbers.len() as usize));
        let slots = numbers.iter().map_while(|number| table.get(number as usize));
        members.extend(slots.flatten().map(|slot| slot.member));
        members
    }

    /// Where the online members that `wanted` accepts can be reached.
    pub(crate) fn slots_of(&self, wanted: impl Fn(MemberId) -> bool) -> Vec<(Address, Slots)> {
        let mut found = Vec::new();
        for table in &self.slots.0 {
            let numbers = (0..).zip(&table.slots).filter_map(|(number, slot)| {
                slot.filter(|slot| slot.claims && wanted(slot.member)).map(|_| number)
            });
            let numbers: Slots = numbers.collect();
            if !numbers.is_empty() {
                found.push((table.address, numbers));
            }
        }
        found
    }
}
