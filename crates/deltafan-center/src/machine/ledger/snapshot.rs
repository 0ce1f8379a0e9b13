//! One channel's ledger at one moment. It is taken in no time, and can be read on any thread.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use deltafan_api::{Counts, Reason, RegionCounts};
use deltafan_core::{EdgeId, Region};
use serde::{Deserialize, Serialize};

use super::duplicates::SharedIds;
use super::entries::Entries;
use super::gist::Gist;
use super::standing::{Standing, Target};
use crate::machine::paging::smallest;
use crate::machine::relays::{Site, Sites};

/// The most edges named as examples of a group.
pub(crate) const MAX_EXAMPLES: usize = 5;
const MAX_REASONS: usize = 20;
/// Visiting this many entries is quicker done than handed to a job.
const LIGHT_ENTRIES: usize = 256;

/// How the edges stand with a version. It is stored for one that was rolled back, or that some failed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) counts: Counts,
    pub(crate) regions: Vec<RegionCounts>,
    pub(crate) reasons: Vec<Reason>,
    pub(crate) rolled_back: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Snapshot {
    entries: Arc<Entries>,
    sites: Sites,
    shared_ids: SharedIds,
}

impl Snapshot {
    pub(super) fn new(entries: Arc<Entries>, sites: Sites, shared_ids: SharedIds) -> Self {
        Self { entries, sites, shared_ids }
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.entries
    }

    pub(crate) fn sites(&self) -> &Sites {
        &self.sites
    }

    pub(crate) fn site_of(&self, standing: &Standing) -> &Site {
        &self.sites[standing.relay]
    }

    pub(crate) fn is_duplicate(&self, edge: &EdgeId) -> bool {
        self.shared_ids.contains(edge)
    }

    /// Whether a visit to every entry is light work.
    pub(crate) fn is_small(&self) -> bool {
        self.entries.len() <= LIGHT_ENTRIES
    }

    /// Whether [`Snapshot::reasons`] is light work.
    pub(crate) fn has_few_reasons(&self, target: Target) -> bool {
        self.entries.failures().of(target.version).nth(LIGHT_ENTRIES).is_none()
    }

    /// Why edges are in the state `failed`, commonest first. The last may stand for all the rarer ones.
    pub(crate) fn reasons(&self, target: Target) -> Vec<Reason> {
        let mut groups = Groups::default();
        for (reason, ids) in self.entries.failures().of(target.version) {
            let edges = ids.iter().filter_map(|id| Some(self.entries.get(id)?.edge()));
            if let Some(reason) = reason {
                groups.add(Gist::of(reason), ids.len(), edges);
            }
        }
        let (kinds, failed) = (groups.0.len(), groups.0.values().map(|(count, _)| count).sum::<u64>());
        let describe =
            |(gist, count, examples): (Gist, _, _)| Reason { reason: gist.text.to_owned(), count, examples };
        let mut reasons: Vec<_> = groups.largest(MAX_REASONS).map(describe).collect();
        if let Some(last) = reasons.pop_if(|_| kinds > MAX_REASONS) {
            let count = failed - reasons.iter().map(|reason| reason.count).sum::<u64>();
            reasons.push(Reason {
                reason: format!("({} other reasons)", kinds - reasons.len()),
                count,
                ..last
            });
        }
        reasons
    }

    pub(crate) fn outcome(&self, target: Target, reasons: Vec<Reason>, rolled_back: bool) -> Outcome {
        let mut regions: BTreeMap<&Region, Counts> = BTreeMap::new();
        let mut counts = Counts::default();
        for (standing, edges) in self.entries.groups(target.version) {
            standing.count(target, edges, regions.entry(&self.site_of(&standing).region).or_default());
            standing.count(target, edges, &mut counts);
        }
        let describe = |(region, counts): (&Region, Counts)| RegionCounts {
            region: region.clone(),
            counts: counts.summed(),
        };
        Outcome {
            counts: counts.summed(),
            regions: regions.into_iter().map(describe).collect(),
            reasons,
            rolled_back,
        }
    }
}

/// Edges counted by something that they have in common.
pub(crate) struct Groups<'a, Key>(HashMap<Key, (u64, Vec<&'a EdgeId>)>);

impl<Key> Default for Groups<'_, Key> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<'a, Key: Ord + Hash> Groups<'a, Key> {
    /// Adds `count` edges, of which only the first few are read.
    pub(crate) fn add(&mut self, key: Key, count: u64, edges: impl IntoIterator<Item = &'a EdgeId>) {
        let (total, examples) = self.0.entry(key).or_default();
        *total += count;
        examples.extend(edges.into_iter().take(MAX_EXAMPLES - examples.len()));
    }

    /// The largest groups, each with its size and examples. Equal ones come in the order of their keys.
    pub(crate) fn largest(self, most: usize) -> impl Iterator<Item = (Key, u64, Vec<EdgeId>)> {
        let groups = self.0.into_iter().map(|(key, (count, examples))| ((Reverse(count), key), examples));
        let largest = smallest(groups, most, |left, right| left.0.cmp(&right.0)).into_iter();
        largest.map(|((Reverse(count), key), examples)| (key, count, examples.into_iter().cloned().collect()))
    }
}
