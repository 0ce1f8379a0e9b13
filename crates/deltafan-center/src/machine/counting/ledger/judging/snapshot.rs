//! One channel's ledger at one moment. A snapshot is cheap to take, and can be read on any thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use deltafan_api::{Counts, EdgeState, MessageCounts, Reason, RegionCounts};
use deltafan_core::{EdgeId, Region, Version};
use serde::{Deserialize, Serialize};

use super::groups::Groups;
use super::judgement::Judgement;
use super::reason_key::ReasonKey;
use super::selection::Selection;
use super::target::Target;
use crate::machine::asking::paging::smallest;
use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::departed::Record;
use crate::machine::counting::ledger::entries::exception_index::Affected;
use crate::machine::counting::ledger::entry::Entry;
use crate::machine::counting::ledger::indexes::duplicates::SharedIds;
use crate::machine::counting::ledger::standing::{Contact, Standing};
use crate::machine::delivering::relays::{Site, Sites};

const MAX_REASONS: usize = 20;
const MAX_ABSENT: usize = 20;
/// Visiting this many entries is quicker done than handed to a job.
const LIGHT_ENTRIES: usize = 256;

/// How the edges stand with a version. History stores this for a version that was rolled back or that some
/// edges failed, because the ledger may later lose those edges.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct VersionCounts {
    pub(crate) counts: Counts,
    pub(crate) regions: Vec<RegionCounts>,
    pub(crate) reasons: Vec<Reason>,
    pub(crate) rolled_back: bool,
    /// Whether it was still rolling out.
    #[serde(default)]
    pub(crate) in_waves: bool,
    /// The version that the rollback went back to. All in between were undone with this one.
    #[serde(default)]
    pub(crate) restored: Option<Version>,
    #[serde(skip)]
    pub(crate) messages: MessageCounts,
}

/// What a wait needs to know.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Prospect {
    pub(crate) counts: Counts,
    /// The expected edges that will not confirm, however long it waits.
    pub(crate) hopeless: u64,
}

/// Edges that count alike.
struct Alike<'a> {
    /// `None` for ids that the center does not know.
    region: Option<&'a Region>,
    /// `None` for edges that have left the list.
    judgement: Option<Judgement>,
    edges: u64,
}

impl<'a> Alike<'a> {
    fn departed(record: &'a Record, edges: u64, target: Target) -> Self {
        Self { region: Some(&record.region), judgement: record.remains.judgement(target), edges }
    }

    fn add_to(&self, counts: &mut Counts) {
        match self.judgement {
            Some(judgement) => judgement.count(self.edges, counts),
            None => counts.left += self.edges,
        }
    }
}

impl Entries {
    /// Counts without visiting the entries. Where exceptions matter it may count too few acks, and only a
    /// [`Snapshot`] is exact.
    pub(crate) fn counts(&self, target: Target) -> Counts {
        let mut counts = Counts::default();
        for (standing, edges) in self.groups(target.version) {
            standing.judge(target).count(edges, &mut counts);
        }
        let affected = self.affected_by(target).unwrap_or(Affected { others: counts.acked, excused: 0 });
        let failed = affected.others.min(counts.acked);
        let excused = affected.excused.min(counts.acked - failed);
        counts.acked -= failed + excused;
        counts.received = counts.received.min(counts.acked);
        counts.failed += failed;
        counts.held += excused;
        counts.expected -= excused;

        let everyone = Selection::default();
        for (record, edges) in self.departed().into_iter().flat_map(|it| it.of(target.version, &everyone)) {
            Alike::departed(record, edges, target).add_to(&mut counts);
        }
        counts.summed()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Snapshot {
    entries: Arc<Entries>,
    sites: Sites,
    shared_ids: SharedIds,
    selection: Selection,
}

impl Snapshot {
    pub(crate) fn new(entries: Arc<Entries>, sites: Sites, shared_ids: SharedIds) -> Self {
        Self { entries, sites, shared_ids, selection: Selection::default() }
    }

    /// Restricts all counts and lists to the selected edges. [`Snapshot::entries`] still has all of them.
    pub(crate) fn narrowed(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    pub(crate) fn is_of_everyone(&self) -> bool {
        self.selection.is_everyone()
    }

    /// The selected entries. This visits the whole fleet, so it belongs in a job.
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

    /// Whether [`Snapshot::version_counts`] is light work.
    pub(crate) fn is_light_to_count(&self, target: Target) -> bool {
        if self.has_reasons_by_group(target) {
            return self.entries.failures().of(target.version).nth(LIGHT_ENTRIES).is_none();
        }
        self.is_small() || (self.counts_by_cohort(target) && self.entries.counts(target).failed == 0)
    }

    /// Adapts `target` to the selection. Edges that a caller names by id are always expected.
    pub(crate) fn aim(&self, target: Target) -> Target {
        Target { names_edges: self.selection.names_edges(), ..target }
    }

    pub(crate) fn version_counts(&self, target: Target) -> VersionCounts {
        let mut regions: BTreeMap<&Region, Counts> = BTreeMap::new();
        let mut counts = Counts::default();
        let mut messages = MessageCounts::default();
        self.judge_all(target, |alike| {
            alike.add_to(&mut counts);
            if let Some(region) = alike.region {
                alike.add_to(regions.entry(region).or_default());
            }
            if let Some(outcome) = alike.judgement.and_then(|judgement| judgement.outcome) {
                *messages.of_mut(outcome) += alike.edges;
            }
        });
        let describe = |(region, counts): (&Region, Counts)| RegionCounts {
            region: region.clone(),
            counts: counts.summed(),
        };
        VersionCounts {
            counts: counts.summed(),
            regions: regions.into_iter().map(describe).collect(),
            reasons: if counts.failed > 0 { self.reasons(target) } else { Vec::new() },
            rolled_back: target.is_rolled_back(),
            in_waves: target.rolling_out,
            restored: None,
            messages,
        }
    }

    pub(crate) fn prospect(&self, target: Target) -> Prospect {
        let mut prospect = Prospect::default();
        self.judge_all(target, |alike| {
            alike.add_to(&mut prospect.counts);
            if alike.judgement.is_some_and(|judgement| judgement.is_hopeless) {
                prospect.hopeless += alike.edges;
            }
        });
        Prospect { counts: prospect.counts.summed(), ..prospect }
    }

    /// Adds the outcomes of the selected edges that no longer have entries, and returns how many have left
    /// the list.
    pub(crate) fn count_departed(&self, target: Target, counts: &mut MessageCounts) -> u64 {
        let mut left = 0;
        for alike in self.departed(target) {
            match alike.judgement.and_then(|judgement| judgement.outcome) {
                Some(outcome) => *counts.of_mut(outcome) += alike.edges,
                None => left += alike.edges,
            }
        }
        left
    }

    /// The counts of the edges that no longer have entries.
    pub(crate) fn departed_counts(&self, target: Target) -> Counts {
        let mut counts = Counts::default();
        for alike in self.departed(target) {
            alike.add_to(&mut counts);
        }
        counts
    }

    /// Whether some selected edges may have been on a list, and have lost their entries since.
    pub(crate) fn may_lack_departed(&self) -> bool {
        self.entries.departed().is_some() && !self.selection.names_edges()
    }

    /// Whether [`Snapshot::absent`] may find any.
    pub(crate) fn may_have_absent(&self, counts: &Counts) -> bool {
        let has_lost = counts.pending > 0 && self.entries.has_any(|it| it.contact == Contact::Lost);
        counts.acked < counts.expected && (counts.offline > 0 || has_lost)
    }

    /// The first few expected edges that have not answered and are not online, or that the center does not
    /// know.
    pub(crate) fn absent(&self, target: Target) -> Vec<EdgeId> {
        let is_absent = |entry: &Entry| {
            let judgement = entry.judge(target);
            judgement.owes() && judgement.state != EdgeState::Failed && !entry.standing.is_online()
        };
        let absent = self.selected().filter(is_absent).map(|entry| entry.edge()).chain(self.unknown());
        smallest(absent, MAX_ABSENT, Ord::cmp).into_iter().cloned().collect()
    }

    /// Shows `visit` every edge, those that are gone included.
    fn judge_all<'a>(&'a self, target: Target, mut visit: impl FnMut(Alike<'a>)) {
        let mut visit_present = |standing: &Standing, judgement, edges| {
            visit(Alike { region: Some(&self.site_of(standing).region), judgement: Some(judgement), edges });
        };
        if self.counts_by_cohort(target) {
            for (standing, edges) in self.entries.groups(target.version) {
                visit_present(&standing, standing.judge(target), edges);
            }
        } else {
            for entry in self.selected() {
                visit_present(entry.standing, entry.judge(target), 1);
            }
            // An id that the ledger lacks counts as away, so that a misspelt one cannot pass a wait.
            let judgement = Some(Judgement::expected(EdgeState::Offline));
            visit(Alike { region: None, judgement, edges: self.unknown().len() as u64 });
        }
        for alike in self.departed(target) {
            visit(alike);
        }
    }

    fn departed(&self, target: Target) -> impl Iterator<Item = Alike<'_>> {
        let records =
            self.entries.departed().into_iter().flat_map(move |it| it.of(target.version, &self.selection));
        records.map(move |(record, edges)| Alike::departed(record, edges, target))
    }

    /// The ids that the caller has named, and that have no entry.
    fn unknown(&self) -> BTreeSet<&EdgeId> {
        let mut unknown: BTreeSet<_> = self.selection.edges().collect();
        if !unknown.is_empty() {
            for entry in self.entries.matching(|_| true) {
                unknown.remove(entry.edge());
            }
        }
        unknown
    }

    /// Whether the reasons can be read from the groups of failed entries, without visiting every entry.
    fn has_reasons_by_group(&self, target: Target) -> bool {
        self.counts_by_cohort(target) && target.messages.is_none() && !target.is_rolled_back()
    }

    /// Why edges are in the state `failed`, commonest first. The last may stand for all the rarer ones.
    pub(crate) fn reasons(&self, target: Target) -> Vec<Reason> {
        let mut groups = Groups::default();
        if self.has_reasons_by_group(target) {
            for (reason, ids) in self.entries.failures().of(target.version) {
                let edges = ids.iter().filter_map(|id| Some(self.entries.get(id)?.edge()));
                if let Some(reason) = reason {
                    groups.add(ReasonKey::of(reason), ids.len(), edges);
                }
            }
        } else {
            for entry in self.selected() {
                if let Some(reason) = entry.reason(target) {
                    groups.add(ReasonKey::of(reason), 1, [entry.edge()]);
                }
            }
        }

        let kinds = groups.len();
        let failed = groups.edges();
        let mut reasons: Vec<_> = groups
            .largest(MAX_REASONS)
            .map(|group| Reason {
                reason: group.key.text.to_owned(),
                count: group.count,
                examples: group.examples,
            })
            .collect();
        if let Some(last) = reasons.pop_if(|_| kinds > MAX_REASONS) {
            let reason = format!("({} other reasons)", kinds - reasons.len());
            let count = failed - reasons.iter().map(|reason| reason.count).sum::<u64>();
            reasons.push(Reason { reason, count, ..last });
        }
        reasons
    }
}
