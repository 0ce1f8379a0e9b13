//! Cohorts: entries with equal standings, which are counted together.
//!
//! A status adds up cohorts and not edges. Edges that come and go leave many small cohorts behind, so cohorts
//! are sorted by their [horizon](Standing::horizon). A count visits only those whose horizon has reached its
//! version. It takes all the others from a total for each [`Class`].

use std::collections::VecDeque;

use deltafan_core::Version;
use smallvec::SmallVec;

use super::paged::Paged;
use crate::machine::counting::ledger::standing::{Class, Standing};

pub(crate) type CohortId = u32;

#[derive(Debug, Clone, Copy)]
struct ClassTotal {
    class: Class,
    entries: u32,
}

/// How many entries each class has, sorted by class.
#[derive(Debug, Clone, Default)]
struct Totals(SmallVec<[ClassTotal; 1]>);

impl Totals {
    /// Adds to the total of the standing's class, or subtracts if `entries` is negative. Returns that total's
    /// index.
    fn add(&mut self, standing: &Standing, entries: i64) -> usize {
        let class = standing.class();
        let index = self.0.binary_search_by_key(&class, |total| total.class).unwrap_or_else(|index| {
            self.0.insert(index, ClassTotal { class, entries: 0 });
            index
        });
        let total = &mut self.0[index];
        total.entries = (i64::from(total.entries) + entries) as u32;
        index
    }
}

#[derive(Debug, Clone, Copy)]
struct Cohort {
    standing: Standing,
    entries: u32,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Cohorts {
    /// By id.
    table: Paged<Cohort>,
    free: SmallVec<[CohortId; 2]>,
    /// The cohorts in use, sorted by horizon and then by standing. New ones are inserted near the back.
    order: VecDeque<CohortId>,
    totals: Totals,
}

impl Cohorts {
    pub(crate) fn standing(&self, id: CohortId) -> &Standing {
        &self.table[id].standing
    }

    /// The standings, each with its number of entries, so that every entry is counted once. They give the
    /// right state for `version` and later ones. Cohorts with a lower horizon are merged by class, and lose
    /// what they knew of older versions.
    pub(crate) fn groups(&self, version: Version) -> Vec<(Standing, u64)> {
        let first = self.order.partition_point(|id| self.standing(*id).horizon() < version);
        let mut groups = Vec::with_capacity(self.order.len() - first);
        let mut rest = self.totals.clone();
        for Cohort { standing, entries } in self.order.range(first..).map(|id| self.table[*id]) {
            rest.add(&standing, -i64::from(entries));
            groups.push((standing, entries.into()));
        }
        let rest = rest.0.into_iter().filter(|total| total.entries > 0);
        groups.extend(rest.map(|total| (Standing::of_class(total.class), total.entries.into())));
        groups
    }

    /// Whether `wanted` accepts some entry. It may look only at a standing's class.
    pub(crate) fn has_any(&self, wanted: impl Fn(&Standing) -> bool) -> bool {
        self.totals.0.iter().any(|total| wanted(&Standing::of_class(total.class)))
    }

    /// The cohort with `standing`. If it is new, the caller must [`add`](Self::add) to it.
    pub(crate) fn open(&mut self, standing: Standing) -> CohortId {
        let place = match self.place_of(&standing) {
            Ok(place) => return self.order[place],
            Err(place) => place,
        };
        let cohort = Cohort { standing, entries: 0 };
        let id = self.free.pop().unwrap_or_else(|| self.table.push(cohort));
        self.table[id] = cohort;
        self.order.insert(place, id);
        id
    }

    pub(crate) fn add(&mut self, id: CohortId, entries: u32) {
        let cohort = &mut self.table[id];
        cohort.entries += entries;
        self.totals.add(&cohort.standing, entries.into());
    }

    /// A cohort that becomes empty is closed, and its id may be given out again.
    pub(crate) fn remove(&mut self, id: CohortId, entries: u32) {
        let cohort = &mut self.table[id];
        cohort.entries -= entries;
        let standing = cohort.standing;
        let is_empty = cohort.entries == 0;
        let index = self.totals.add(&standing, -i64::from(entries));
        if self.totals.0[index].entries == 0 {
            self.totals.0.remove(index);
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
