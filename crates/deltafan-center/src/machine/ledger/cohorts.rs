//! Entries with equal standings, counted together.
//!
//! A status adds up cohorts and not edges. Churn leaves many small cohorts behind, so they are kept in
//! the order of their horizons: a count visits those that have got as far as its version, and takes
//! the rest from a total for each relay.

use std::collections::VecDeque;

use deltafan_core::Version;
use smallvec::SmallVec;

use super::paged::Paged;
use super::standing::{Presence, Standing};
use crate::machine::relays::RelayId;

pub(super) type CohortId = u32;

const PRESENCES: [Presence; 3] =
    [Presence::Online, Presence::Lost, Presence::Offline { newest: Version::ZERO }];

/// The entries of each relay, in the order of [`PRESENCES`]. Sorted by relay.
#[derive(Debug, Clone, Default)]
struct RelayTotals(SmallVec<[(RelayId, [u32; 3]); 1]>);

impl RelayTotals {
    /// Returns the relay's place.
    fn add(&mut self, standing: &Standing, entries: i64) -> usize {
        let place =
            self.0.binary_search_by_key(&standing.relay, |(relay, _)| *relay).unwrap_or_else(|place| {
                self.0.insert(place, (standing.relay, [0; 3]));
                place
            });
        let [online, lost, offline] = &mut self.0[place].1;
        let total = match standing.presence {
            Presence::Online => online,
            Presence::Lost => lost,
            Presence::Offline { .. } => offline,
        };
        *total = (i64::from(*total) + entries) as u32;
        place
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Cohorts {
    /// Each cohort's standing and size, by id.
    table: Paged<(Standing, u32)>,
    free: SmallVec<[CohortId; 2]>,
    /// The cohorts in use, by horizon and then by standing. New ones come near the back.
    order: VecDeque<CohortId>,
    totals: RelayTotals,
}

impl Cohorts {
    pub(super) fn standing(&self, id: CohortId) -> &Standing {
        &self.table[id].0
    }

    /// Standings with their numbers of entries, covering every entry once. They give the right state
    /// for `version` and for later ones, but may leave out what is older.
    pub(super) fn groups(&self, version: Version) -> Vec<(Standing, u64)> {
        let first = self.order.partition_point(|id| self.standing(*id).horizon() < version);
        let (mut groups, mut rest) = (Vec::with_capacity(self.order.len() - first), self.totals.clone());
        for (standing, entries) in self.order.range(first..).map(|id| self.table[*id]) {
            rest.add(&standing, -i64::from(entries));
            groups.push((standing, entries.into()));
        }
        for (relay, totals) in rest.0 {
            let present = PRESENCES.into_iter().zip(totals).filter(|(_, entries)| *entries > 0);
            groups
                .extend(present.map(|(presence, entries)| (Standing::new(relay, presence), entries.into())));
        }
        groups
    }

    /// The cohort with `standing`. If it is new, the caller must [`add`](Self::add) to it.
    pub(super) fn open(&mut self, standing: Standing) -> CohortId {
        let place = match self.place_of(&standing) {
            Ok(place) => return self.order[place],
            Err(place) => place,
        };
        let id = self.free.pop().unwrap_or_else(|| self.table.push((standing, 0)));
        self.table[id] = (standing, 0);
        self.order.insert(place, id);
        id
    }

    pub(super) fn add(&mut self, id: CohortId, entries: u32) {
        let (standing, size) = &mut self.table[id];
        *size += entries;
        self.totals.add(standing, entries.into());
    }

    /// A cohort that becomes empty is closed, and its id may be given out again.
    pub(super) fn remove(&mut self, id: CohortId, entries: u32) {
        let (standing, size) = &mut self.table[id];
        *size -= entries;
        let (standing, is_empty) = (*standing, *size == 0);
        let relay = self.totals.add(&standing, -i64::from(entries));
        if self.totals.0[relay].1 == [0; 3] {
            self.totals.0.remove(relay);
        }
        if is_empty && let Ok(place) = self.place_of(&standing) {
            self.order.remove(place);
            self.free.push(id);
        }
    }

    fn place_of(&self, standing: &Standing) -> Result<usize, usize> {
        let horizon = standing.horizon();
        self.order.binary_search_by(|id| {
            let own = self.standing(*id);
            own.horizon().cmp(&horizon).then_with(|| own.cmp(standing))
        })
    }
}
