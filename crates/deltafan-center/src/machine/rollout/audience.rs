//! Turning a plan's waves into a rule for the relays. This visits every online edge, so it runs in a job.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, Plan, Refusal, Share, Wave, WaveForecast};
use deltafan_core::{Admission, ChannelName, Labels, Version};

use super::spread::most_even_origin;
use crate::machine::ledger::{Entry, EntryId, MAX_EXAMPLES, Snapshot, Standing};
use crate::machine::paging::smallest;
use crate::machine::time::WallMs;

/// The online edges, as waves admit them one after another. Those whose relay is lost during the rollout stay
/// among them, or the waves meant for them would be skipped.
pub(super) struct Audience<'a> {
    edges: &'a Snapshot,
    online: u64,
    /// Those that no wave has admitted, with their ranks.
    outsiders: Vec<(u64, EntryId)>,
    admission: Admission,
}

impl<'a> Audience<'a> {
    /// `admission` is the rule so far, of a rollout that began at `since`.
    pub(super) fn new(
        channel: &ChannelName,
        version: Version,
        admission: Admission,
        edges: &'a Snapshot,
        since: WallMs,
    ) -> Self {
        let (mut online, mut outsiders) = (0, Vec::new());
        let is_in = |entry: &Entry| entry.standing.is_online() || entry.seen_at() >= since;
        for entry in edges.entries().matching(|it| !it.is_offline() && !it.is_gone()).filter(is_in) {
            online += 1;
            if entry.standing.wave_of(version).is_none() {
                outsiders.push((Admission::rank(channel, version, entry.edge()), entry.id));
            }
        }
        let mut audience = Self { edges, online, outsiders, admission: admission.clone() };
        // The ledger may not yet show all whom the rule admits.
        audience.take(&admission);
        audience
    }

    pub(super) fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Widens the rule by the wave at `index`, and returns the edges that it adds.
    /// A wave that adds nobody leaves the rule alone, or it would admit latecomers past no gate.
    pub(super) fn admit(&mut self, plan: &Plan, index: usize) -> Vec<EntryId> {
        let mut wider = self.admission.clone();
        match &plan.waves[index] {
            _ if index + 1 == plan.waves.len() => wider.max_rank = Some(u64::MAX),
            Wave::Label { key, value } => {
                wider.labels.extend(Labels::from_pairs([(&key[..], &value[..])]).ok())
            }
            Wave::Region(region) => wider.regions.push(region.clone()),
            Wave::Share(share) => self.widen(&mut wider, *share),
        }
        let added = self.take(&wider);
        if !added.is_empty() {
            self.admission = wider;
        }
        added
    }

    /// Makes `rule` admit exactly `share` of the edges, unless it admits more already.
    ///
    /// A range that is narrower than its share of all ranks grows up to the edges beside it. Otherwise a wave of one
    /// pod could never admit that pod's replacement.
    fn widen(&mut self, rule: &mut Admission, share: Share) {
        let admitted = self.online - self.outsiders.len() as u64;
        let Some(last) = share.of(self.online).checked_sub(admitted + 1) else { return };
        let is_first = rule.max_rank.is_none();
        let origin = if is_first { self.origin_for(last as usize + 1) } else { rule.origin };
        let place = |(rank, _): &(u64, EntryId)| rank.wrapping_sub(origin);
        let (_, last, later) = self.outsiders.select_nth_unstable_by_key(last as usize, place);
        let (needed, fair) = (place(last), share.of(u64::MAX));
        let before_next = later.iter().map(place).min().map_or(u64::MAX, |next| next.saturating_sub(1));
        let end = needed.max(before_next.min(fair));
        let room_before = later.iter().map(place).max().filter(|_| is_first).map_or(0, |it| u64::MAX - it);
        let shift = room_before.min(fair.saturating_sub(end));
        (rule.origin, rule.max_rank) = (origin.wrapping_sub(shift), rule.max_rank.max(Some(end + shift)));
    }

    /// Removes the outsiders that `rule` admits.
    fn take(&mut self, rule: &Admission) -> Vec<EntryId> {
        let edges = self.edges;
        let is_named = |entry: Entry| {
            rule.regions.contains(&edges.site_of(entry.standing).region)
                || rule.labels.iter().any(|wanted| entry.labels().includes(wanted))
        };
        let names_some = !(rule.regions.is_empty() && rule.labels.is_empty());
        let is_admitted = |(rank, id): &mut (u64, EntryId)| {
            rule.max_rank >= Some(rank.wrapping_sub(rule.origin))
                || (names_some && edges.entries().get(*id).is_some_and(is_named))
        };
        self.outsiders.extract_if(.., is_admitted).map(|(_, id)| id).collect()
    }

    fn origin_for(&self, wanted: usize) -> u64 {
        let mut numbers = BTreeMap::new();
        let mut number_of = |standing: &Standing| {
            let next = numbers.len();
            *numbers.entry(&self.edges.site_of(standing).region).or_insert(next)
        };
        let entries = self.edges.entries();
        let ring = self
            .outsiders
            .iter()
            .filter_map(|(rank, id)| Some((*rank, number_of(entries.get(*id)?.standing))));
        let ring = ring.collect();
        most_even_origin(ring, numbers.len(), wanted)
    }
}

fn impossible(message: String) -> Refusal {
    Refusal::new(
        ErrorCode::RolloutImpossible,
        format!("{message}; change the plan, or publish without one (--now)"),
    )
}

pub(super) fn empty_first_wave(channel: &ChannelName, plan: &Plan) -> Refusal {
    impossible(format!("the first wave, {}, matches no online edge of {channel}", plan.waves[0]))
}

/// `exists` is whether the channel has an earlier version.
pub(super) fn check_plan(
    channel: &ChannelName,
    plan: &Plan,
    exists: bool,
    edges: &Snapshot,
) -> Result<(), Refusal> {
    if !exists {
        return Err(impossible(format!("{channel} has no earlier version for the other edges to stay on")));
    }
    if let [only @ (Wave::Label { .. } | Wave::Region(_))] = &plan.waves[..] {
        return Err(impossible(format!(
            "the last wave admits everyone, so {only} alone would reach the whole fleet at once: \
             follow it with 100%"
        )));
    }
    // Skipping a misspelt wave would send the version to all whom it should have kept waiting.
    let has_label =
        |key, value| edges.entries().matching(|_| true).any(|it| it.labels().get(key) == Some(value));
    plan.waves.iter().try_for_each(|wave| match wave {
        Wave::Region(region) if !edges.sites().has_region(region) => {
            Err(impossible(format!("the wave {wave} names a region where the center knows no relay")))
        }
        Wave::Label { key, value } if !has_label(key, value.as_str()) => {
            Err(impossible(format!("the wave {wave} names a label that no edge of {channel} has")))
        }
        _ => Ok(()),
    })
}

/// Whom each wave would add, were the fleet to stay as it is.
pub(crate) fn forecast(
    channel: &ChannelName,
    plan: &Plan,
    exists: bool,
    version: Version,
    edges: &Snapshot,
) -> Result<Vec<WaveForecast>, Refusal> {
    check_plan(channel, plan, exists, edges)?;
    let mut audience = Audience::new(channel, version, Admission::default(), edges, WallMs(u64::MAX));
    let foresee = |(index, wave): (usize, &Wave)| {
        let added = audience.admit(plan, index);
        let ids = added.iter().filter_map(|id| Some(edges.entries().get(*id)?.edge()));
        let examples = smallest(ids, MAX_EXAMPLES, Ord::cmp).into_iter().cloned().collect();
        WaveForecast { wave: wave.clone(), edges: added.len() as u64, examples }
    };
    let waves: Vec<_> = plan.waves.iter().enumerate().map(foresee).collect();
    if waves[0].edges == 0 { Err(empty_first_wave(channel, plan)) } else { Ok(waves) }
}
