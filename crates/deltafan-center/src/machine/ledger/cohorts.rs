//! Edges with equal standings, counted together.
//!
//! A fleet has few distinct standings however large it is. So a status adds up cohorts and not
//! edges, and an ack only moves an edge from one count to another.

use std::collections::HashMap;

use super::Standing;

/// Up to this many cohorts are searched in turn, which spares a small channel the index.
const UNINDEXED_COHORTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct CohortId(u32);

impl CohortId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug, Default)]
pub(super) struct Cohorts {
    /// Each standing with its number of edges. A place with none is free.
    cohorts: Vec<(Standing, u32)>,
    free: Vec<CohortId>,
    /// Empty while there are few. Never iterated, so its order cannot show.
    index: HashMap<Standing, CohortId>,
}

impl Cohorts {
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Standing, u64)> {
        self.cohorts
            .iter()
            .filter(|(_, edges)| *edges > 0)
            .map(|(standing, edges)| (standing, u64::from(*edges)))
    }

    pub(super) fn standing(&self, id: CohortId) -> &Standing {
        &self.cohorts[id.index()].0
    }

    /// Counts one more edge with `standing`.
    pub(super) fn enter(&mut self, standing: Standing) -> CohortId {
        let id = self.find(&standing).unwrap_or_else(|| self.open(standing));
        self.join(id);
        id
    }

    /// Counts one more edge in a cohort that is in use.
    pub(super) fn join(&mut self, id: CohortId) {
        self.cohorts[id.index()].1 += 1;
    }

    /// Counts one edge fewer. Returns whether it was the last, which frees `id` for reuse.
    pub(super) fn leave(&mut self, id: CohortId) -> bool {
        let (standing, edges) = &mut self.cohorts[id.index()];
        *edges -= 1;
        if *edges == 0 {
            self.index.remove(standing);
            self.free.push(id);
        }
        *edges == 0
    }

    fn find(&self, standing: &Standing) -> Option<CohortId> {
        if self.cohorts.len() > UNINDEXED_COHORTS {
            return self.index.get(standing).copied();
        }
        let place = self.cohorts.iter().position(|(other, edges)| *edges > 0 && other == standing)?;
        Some(CohortId(place as u32))
    }

    fn open(&mut self, standing: Standing) -> CohortId {
        let id = self.free.pop().unwrap_or_else(|| {
            if self.cohorts.len() < UNINDEXED_COHORTS {
                self.cohorts.reserve_exact(1);
            } else if self.cohorts.len() == UNINDEXED_COHORTS {
                self.index =
                    (0..).zip(&self.cohorts).map(|(place, (own, _))| (*own, CohortId(place))).collect();
            }
            self.cohorts.push((standing, 0));
            CohortId(self.cohorts.len() as u32 - 1)
        });
        self.cohorts[id.index()].0 = standing;
        if self.cohorts.len() > UNINDEXED_COHORTS {
            self.index.insert(standing, id);
        }
        id
    }
}
