//! Entries with equal standings, counted together.
//!
//! A status adds up cohorts and not edges. Churn leaves many small cohorts behind, so they are kept in
//! the order of their horizons: a count visits those that have got as far as its version, and takes
//! the rest from a total for each relay and kind of edge.

use std::collections::VecDeque;

use deltafan_core::Version;
use smallvec::SmallVec;

use super::paged::Paged;
use crate::machine::counting::ledger::standing::{Class, Standing};

pub(crate) type CohortId = u32;

/// The entries of each class, sorted by class.
#[derive(Debug, Clone, Default)]
struct Totals(SmallVec<[(Class, u32); 1]>);

impl Totals {
    /// Returns the class's place.
    fn add(&mut self, standing: &Standing, entries: i64) -> usize {
        let class = standing.class();
        let place = self.0.binary_search_by_key(&class, |(class, _)| *class).unwrap_or_else(|place| {
            self.0.insert(place, (class, 0));
            place
        });
        self.0[place].1 = (i64::from(self.0[place].1) + entries) as u32;
        place
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Cohorts {
    /// Each cohort's standing and size, by id.
    table: Paged<(Standing, u32)>,
    free: SmallVec<[CohortId; 2]>,
    /// The cohorts in use, by horizon and then by standing. New ones come near the back.
    order: VecDeque<CohortId>,
    totals: Totals,
}

impl Cohorts {
    pub(crate) fn standing(&self, id: CohortId) -> &Standing {
        &self.table[id].0
    }

    /// Standings with their numbers of entries, covering every entry once. They give the right state
    /// for `version` and for later ones, but may leave out what is older.
    pub(crate) fn groups(&self, version: Version) -> Vec<(Standing, u64)> {
        let first = self.order.partition_point(|id| self.standing(*id).horizon() < version);
        let (mut groups, mut rest) = (Vec::with_capacity(self.order.len() - first), self.totals.clone());
        for (standing, entries) in self.order.range(first..).map(|id| self.table[*id]) {
            rest.add(&standing, -i64::from(entries));
            groups.push((standing, entries.into()));
        }
        let rest = rest.0.into_iter().filter(|(_, entries)| *entries > 0);
        groups.extend(rest.map(|(class, entries)| (Standing::of_class(class), entries.into())));
        groups
    }

    /// Whether `wanted`, which may look only at a standing's class, accepts some entry.
    pub(crate) fn has_any(&self, wanted: impl Fn(&Standing) -> bool) -> bool {
        self.totals.0.iter().any(|(class, _)| wanted(&Standing::of_class(*class)))
    }

    /// The cohort with `standing`. If it is new, the caller must [`add`](Self::add) to it.
    pub(crate) fn open(&mut self, standing: Standing) -> CohortId {
        let place = match self.place_of(&standing) {
            Ok(place) => return self.order[place],
            Err(place) => place,
        };
        let id = self.free.pop().unwrap_or_else(|| self.table.push((standing, 0)));
        self.table[id] = (standing, 0);
        self.order.insert(place, id);
        id
    }

    pub(crate) fn add(&mut self, id: CohortId, entries: u32) {
        let (standing, size) = &mut self.table[id];
        *size += entries;
        self.totals.add(standing, entries.into());
    }

    /// A cohort that becomes empty is closed, and its id may be given out again.
    pub(crate) fn remove(&mut self, id: CohortId, entries: u32) {
        let (standing, size) = &mut self.table[id];
        *size -= entries;
        let (standing, is_empty) = (*standing, *size == 0);
        let class = self.totals.add(&standing, -i64::from(entries));
        if self.totals.0[class].1 == 0 {
            self.totals.0.remove(class);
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
