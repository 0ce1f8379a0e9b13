//! The ledger: where each edge of a channel stands.

mod cohorts;
mod directory;
mod duplicates;
mod pages;
mod presence;
mod redelivery;
mod report;
mod slots;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use deltafan_api::{Counts, EdgeState, Reason};
use deltafan_core::{EdgeId, Labels, Version};
use smallvec::SmallVec;

use self::cohorts::{CohortId, Cohorts};
pub(crate) use self::directory::{Directory, Edge};
pub(crate) use self::duplicates::Duplicates;
pub(crate) use self::pages::{PageReader, UnsavedPages};
pub(crate) use self::redelivery::Redelivery;
pub(crate) use self::slots::Address;
use self::slots::SlotTables;
pub(crate) use self::standing::{Presence, Standing, Target, add_counts};
use super::relays::RelayId;
use super::time::WallMs;

/// The most edges named as examples of a group.
pub(crate) const MAX_EXAMPLES: usize = 5;
const MAX_REASONS: usize = 20;
const GAVE_UP: &str = "redelivery gave up: the edge never answered";
/// How many recent moves between cohorts [`Ledger::shift`] remembers.
const REMEMBERED_MOVES: usize = 16;

/// An edge's place in one channel's ledger. It is reused once the edge is forgotten.
pub(crate) type MemberId = u32;

/// One edge in one channel: what sets it apart from its cohort.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) edge: EdgeId,
    /// Kept for each channel, since relays judge an edge by the labels of each connection.
    pub(crate) labels: Labels,
    cohort: CohortId,
    /// The relay of each slot that claims it, oldest first.
    claims: SmallVec<[RelayId; 2]>,
    reason: Option<Arc<str>>,
    pub(crate) result: Option<Arc<str>>,
    /// Zero if it has never acked.
    acked_at: WallMs,
    /// When its presence last changed.
    pub(crate) seen_at: WallMs,
    /// When it last came, made progress or was probed.
    quiet_since: Instant,
    /// The probes since it last came or made progress.
    tries: u8,
}

impl Member {
    pub(crate) fn acked_at(&self) -> Option<WallMs> {
        Some(self.acked_at).filter(|at| *at != WallMs::default())
    }

    /// When an edge that is not online was last known to be there.
    pub(crate) fn last_contact(&self) -> WallMs {
        self.seen_at.max(self.acked_at)
    }

    /// Why it is in the state `failed`, if it is.
    pub(crate) fn reason(&self, standing: &Standing, target: Target) -> Option<&str> {
        match standing.state(target) {
            EdgeState::Failed if standing.answers.rejected() >= target.version => self.reason.as_deref(),
            EdgeState::Failed => Some(GAVE_UP),
            _ => None,
        }
    }
}

/// The rejected version, the applied one and the reason.
type Rejection = (Version, Version, Arc<str>);

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    members: Vec<Option<Member>>,
    free: Vec<MemberId>,
    cohorts: Cohorts,
    slots: SlotTables,
    /// The members whose last word is a rejection, grouped as a status shows them.
    rejections: BTreeMap<Rejection, BTreeSet<MemberId>>,
    unsaved: UnsavedPages,
    /// No edge needs forgetting before this.
    pub(crate) forget_at: Option<Instant>,
}

impl Ledger {
    pub(crate) fn is_empty(&self) -> bool {
        self.members.len() == self.free.len()
    }

    pub(crate) fn member(&self, id: MemberId) -> Option<(&Member, &Standing)> {
        let member = self.members.get(id as usize)?.as_ref()?;
        Some((member, self.cohorts.standing(member.cohort)))
    }

    /// Every edge. Prefer [`Ledger::cohorts`], whose cost does not grow with the fleet.
    pub(crate) fn members(&self) -> impl Iterator<Item = (MemberId, &Member, &Standing)> {
        (0..).zip(&self.members).filter_map(|(id, member)| {
            member.as_ref().map(|member| (id, member, self.cohorts.standing(member.cohort)))
        })
    }

    /// The members with a standing that `wanted` accepts. It visits no edge if there are none.
    pub(crate) fn members_where(&self, wanted: impl Fn(&Standing) -> bool) -> Vec<MemberId> {
        if !self.cohorts().any(|(standing, _)| wanted(standing)) {
            return Vec::new();
        }
        self.members().filter(|(_, _, standing)| wanted(standing)).map(|(id, _, _)| id).collect()
    }

    /// Each distinct standing, with its number of edges.
    pub(crate) fn cohorts(&self) -> impl Iterator<Item = (&Standing, u64)> {
        self.cohorts.iter()
    }

    pub(crate) fn counts(&self, target: Target) -> Counts {
        let mut counts = Counts::default();
        self.cohorts().for_each(|(standing, edges)| standing.count(target, edges, &mut counts));
        counts.summed()
    }

    /// Why edges are in the state `failed`, commonest first.
    pub(crate) fn reasons(&self, target: Target) -> Vec<Reason> {
        let mut groups: BTreeMap<&str, (u64, Vec<MemberId>)> = BTreeMap::new();
        let since = self.rejections.range((target.version, Version::ZERO, Arc::default())..);
        for ((_, _, reason), members) in since.filter(|((_, applied, _), _)| *applied < target.version) {
            let (count, examples) = groups.entry(reason).or_default();
            *count += members.len() as u64;
            examples.extend(members.iter().take(MAX_EXAMPLES - examples.len()));
        }
        let is_given_up = |standing: &Standing| {
            standing.state(target) == EdgeState::Failed && standing.answers.rejected() < target.version
        };
        let given_up: u64 = self.cohorts().filter(|(it, _)| is_given_up(it)).map(|(_, edges)| edges).sum();
        if given_up > 0 {
            let examples =
                self.members().filter(|(_, _, standing)| is_given_up(standing)).map(|(id, _, _)| id);
            groups.insert(GAVE_UP, (given_up, examples.take(MAX_EXAMPLES).collect()));
        }

        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
        let describe = |(reason, (count, examples)): (&str, (u64, Vec<MemberId>))| Reason {
            reason: reason.to_owned(),
            count,
            examples: examples.into_iter().filter_map(|id| Some(self.member(id)?.0.edge.clone())).collect(),
        };
        groups.into_iter().take(MAX_REASONS).map(describe).collect()
    }

    /// Applies `change` to the standing of each of `ids`. Applying it twice must equal applying it once.
    pub(crate) fn restand(&mut self, ids: &[MemberId], change: impl Fn(&mut Standing)) {
        self.shift(ids, change, |_, _, _| false);
    }

    /// As [`Ledger::restand`], then shows each member to `touch` with its standing before and after.
    /// `touch` returns whether it changed something that is stored.
    ///
    /// This is the path of every ack, so `change` runs once for a cohort and not for each edge.
    fn shift(
        &mut self,
        ids: &[MemberId],
        change: impl Fn(&mut Standing),
        mut touch: impl FnMut(&mut Member, &Standing, &Standing) -> bool,
    ) {
        let mut moves: [Option<(CohortId, CohortId)>; REMEMBERED_MOVES] = [None; REMEMBERED_MOVES];
        for &id in ids {
            let Some(Some(member)) = self.members.get_mut(id as usize) else { continue };
            let from = member.cohort;
            let remembered = &mut moves[from.index() % REMEMBERED_MOVES];
            member.cohort = match *remembered {
                Some((old, new)) if old == from => {
                    self.cohorts.join(new);
                    new
                }
                _ => {
                    let mut standing = *self.cohorts.standing(from);
                    change(&mut standing);
                    self.cohorts.enter(standing)
                }
            };
            *remembered = Some((from, member.cohort));

            let (before, after) = (self.cohorts.standing(from), self.cohorts.standing(member.cohort));
            unfile_rejection(&mut self.rejections, id, member, before);
            if touch(member, before, after) || member.cohort != from {
                self.unsaved.mark_standing(id);
            }
            file_rejection(&mut self.rejections, id, member, after);
            if self.cohorts.leave(from) {
                *remembered = None;
            }
        }
    }
}

type Rejections = BTreeMap<Rejection, BTreeSet<MemberId>>;

fn rejection_of(member: &Member, standing: &Standing) -> Option<Rejection> {
    let (rejected, applied) = standing.rejection()?;
    Some((rejected, applied, member.reason.clone().unwrap_or_default()))
}

fn file_rejection(rejections: &mut Rejections, id: MemberId, member: &Member, standing: &Standing) {
    if let Some(rejection) = rejection_of(member, standing) {
        rejections.entry(rejection).or_default().insert(id);
    }
}

fn unfile_rejection(rejections: &mut Rejections, id: MemberId, member: &Member, standing: &Standing) {
    if let Some(rejection) = rejection_of(member, standing)
        && let Some(members) = rejections.get_mut(&rejection)
        && members.remove(&id)
        && members.is_empty()
    {
        rejections.remove(&rejection);
    }
}
