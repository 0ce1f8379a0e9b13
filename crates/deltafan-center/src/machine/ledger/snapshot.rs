//! One channel's ledger at one moment. It is taken in no time, and can be read on any thread.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use deltafan_api::{Counts, EdgeState, MessageCounts, Reason, RegionCounts};
use deltafan_core::{EdgeId, Region};
use serde::{Deserialize, Serialize};

use super::duplicates::SharedIds;
use super::entries::Entries;
use super::entry::Entry;
use super::gist::Gist;
use super::selection::Selection;
use super::standing::Standing;
use super::target::{Judgement, Target};
use crate::machine::paging::smallest;
use crate::machine::relays::{Site, Sites};

/// The most edges named as examples of a group.
pub(crate) const MAX_EXAMPLES: usize = 5;
const MAX_REASONS: usize = 20;
const MAX_ABSENT: usize = 20;
/// Visiting this many entries is quicker done than handed to a job.
const LIGHT_ENTRIES: usize = 256;

/// How the edges stand with a version. It is stored for one that was rolled back or that some failed, in case
/// the ledger loses those edges.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) counts: Counts,
    pub(crate) regions: Vec<RegionCounts>,
    pub(crate) reasons: Vec<Reason>,
    pub(crate) rolled_back: bool,
    /// Whether it was still rolling out.
    #[serde(default)]
    pub(crate) in_waves: bool,
    #[serde(skip)]
    pub(crate) messages: MessageCounts,
}

#[derive(Debug, Clone)]
pub(crate) struct Snapshot {
    entries: Arc<Entries>,
    sites: Sites,
    shared_ids: SharedIds,
    selection: Selection,
}

impl Snapshot {
    pub(super) fn new(entries: Arc<Entries>, sites: Sites, shared_ids: SharedIds) -> Self {
        Self { entries, sites, shared_ids, selection: Selection::default() }
    }

    /// Narrows all that this counts and lists, but not [`Snapshot::entries`].
    pub(crate) fn narrowed(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    pub(crate) fn is_of_everyone(&self) -> bool {
        self.selection.is_everyone()
    }

    /// This visits the whole fleet, so it belongs in a job.
    pub(crate) fn selected(&self) -> impl Iterator<Item = Entry<'_>> {
        self.entries.matching(|_| true).filter(|entry| self.selection.has(entry.edge(), entry.labels()))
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

    /// Whether the edges can be counted without visiting them.
    pub(crate) fn counts_by_cohort(&self, target: Target) -> bool {
        self.is_of_everyone() && !self.entries.has_exceptions(target)
    }

    /// Whether [`Snapshot::outcome`] is light work.
    pub(crate) fn has_light_outcome(&self, target: Target) -> bool {
        if self.has_reasons_by_group(target) {
            return self.entries.failures().of(target.version).nth(LIGHT_ENTRIES).is_none();
        }
        self.is_small() || (self.counts_by_cohort(target) && self.entries.counts(target).failed == 0)
    }

    /// `target`, for a caller who has chosen these edges.
    pub(crate) fn aim(&self, target: Target) -> Target {
        Target { names_edges: self.selection.edges().next().is_some(), ..target }
    }

    pub(crate) fn outcome(&self, target: Target) -> Outcome {
        let mut regions: BTreeMap<&Region, Counts> = BTreeMap::new();
        let (mut counts, mut messages) = (Counts::default(), MessageCounts::default());
        self.judge_all(target, |standing, judgement, edges| {
            judgement.count(edges, &mut counts);
            if let Some(standing) = standing {
                judgement.count(edges, regions.entry(&self.site_of(standing).region).or_default());
            }
            judgement.outcome.inspect(|outcome| *messages.of_mut(*outcome) += edges);
        });
        let describe = |(region, counts): (&Region, Counts)| RegionCounts {
            region: region.clone(),
            counts: counts.summed(),
        };
        Outcome {
            counts: counts.summed(),
            regions: regions.into_iter().map(describe).collect(),
            reasons: if counts.failed > 0 { self.reasons(target) } else { Vec::new() },
            rolled_back: target.is_rolled_back,
            in_waves: target.rolling_out,
            messages,
        }
    }

    pub(crate) fn counts(&self, target: Target) -> Counts {
        let mut counts = Counts::default();
        self.judge_all(target, |_, judgement, edges| judgement.count(edges, &mut counts));
        counts.summed()
    }

    /// The first few expected edges that are offline, or that the center does not know.
    pub(crate) fn absent(&self, target: Target) -> Vec<EdgeId> {
        let is_absent = |it: &Entry| {
            matches!(it.judge(target), Judgement { state: EdgeState::Offline, is_expected: true, .. })
        };
        let absent = self.selected().filter(is_absent).map(|entry| entry.edge()).chain(self.unknown());
        smallest(absent, MAX_ABSENT, Ord::cmp).into_iter().cloned().collect()
    }

    /// Shows `visit` every edge, in groups with their sizes. Those that the center does not know have no standing.
    fn judge_all(&self, target: Target, mut visit: impl FnMut(Option<&Standing>, Judgement, u64)) {
        if self.counts_by_cohort(target) {
            let groups = self.entries.groups(target.version);
            return groups
                .for_each(|(standing, edges)| visit(Some(&standing), standing.judge(target), edges));
        }
        self.selected().for_each(|entry| visit(Some(entry.standing), entry.judge(target), 1));
        // An id that the ledger lacks counts as away, so that a misspelt one cannot pass a wait.
        let missing =
            Judgement { state: EdgeState::Offline, is_expected: true, outcome: None, only_receives: false };
        visit(None, missing, self.unknown().len() as u64);
    }

    fn unknown(&self) -> BTreeSet<&EdgeId> {
        let mut unknown: BTreeSet<_> = self.selection.edges().collect();
        if !unknown.is_empty() {
            self.entries.matching(|_| true).for_each(|entry| _ = unknown.remove(entry.edge()));
        }
        unknown
    }

    fn has_reasons_by_group(&self, target: Target) -> bool {
        self.counts_by_cohort(target) && target.message.is_none() && !target.is_rolled_back
    }

    /// Why edges are in the state `failed`, commonest first. The last may stand for all the rarer ones.
    pub(crate) fn reasons(&self, target: Target) -> Vec<Reason> {
        let mut groups = Groups::default();
        if self.has_reasons_by_group(target) {
            for (reason, ids) in self.entries.failures().of(target.version) {
                let edges = ids.iter().filter_map(|id| Some(self.entries.get(id)?.edge()));
                reason.inspect(|reason| groups.add(Gist::of(reason), ids.len(), edges));
            }
        } else {
            for entry in self.selected() {
                entry.reason(target).inspect(|reason| groups.add(Gist::of(reason), 1, [entry.edge()]));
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
