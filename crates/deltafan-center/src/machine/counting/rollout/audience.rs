//! Turning a plan's waves into a rule for the relays. This visits every edge, so it runs in a job.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, NextWave, Plan, Refusal, Share, Wave, WaveForecast};
use deltafan_core::{Admission, ChannelName, Labels, Presence, Version};

use super::record::Rollout;
use super::spread::{Candidate, most_even_origin};
use crate::machine::asking::paging::smallest;
use crate::machine::counting::ledger::{Entry, EntryId, MAX_EXAMPLES, Snapshot, Standing};

/// The fleet, as waves admit it a part at a time. Edges that sleep are in it, or their waves would be skipped.
pub(super) struct Audience<'a> {
    edges: &'a Snapshot,
    fleet: u64,
    /// Those that no wave has admitted, with their ranks.
    outsiders: Vec<(u64, EntryId)>,
    admission: Admission,
}

impl<'a> Audience<'a> {
    /// `admission` is the rule so far.
    pub(super) fn new(
        channel: &ChannelName,
        version: Version,
        admission: Admission,
        edges: &'a Snapshot,
    ) -> Self {
        let mut fleet = 0;
        let mut outsiders = Vec::new();
        for entry in edges.entries().matching(Standing::is_in_fleet) {
            fleet += 1;
            if entry.standing.place_in(version).is_none() {
                outsiders.push((Admission::rank(channel, version, entry.edge()), entry.id));
            }
        }
        let mut audience = Self { edges, fleet, outsiders, admission: admission.clone() };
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
        let admitted = self.fleet - self.outsiders.len() as u64;
        let Some(last) = share.of(self.fleet).checked_sub(admitted + 1) else { return };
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
        let ring = self.outsiders.iter().filter_map(|(rank, id)| {
            let standing = entries.get(*id)?.standing;
            Some(Candidate { rank: *rank, region: number_of(standing), is_online: standing.is_online() })
        });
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
    let all = || edges.entries().matching(|_| true);
    for wave in &plan.waves {
        match wave {
            Wave::Region(region) if !edges.sites().has_region(region) => {
                return Err(impossible(format!(
                    "the wave {wave} names a region where the center knows no relay"
                )));
            }
            Wave::Label { .. } if !all().any(|entry| is_named_by(wave, entry, edges)) => {
                return Err(impossible(format!(
                    "the wave {wave} names a label that no edge of {channel} has"
                )));
            }
            _ => {}
        }
    }
    // A device that sleeps will wake by itself. A server that is down may not.
    let may_confirm =
        |it: &Standing| it.is_online() || (it.presence == Presence::Intermittent && it.is_in_fleet());
    let first = &plan.waves[0];
    let could_be_in_first = |entry| matches!(first, Wave::Share(_)) || is_named_by(first, entry, edges);
    if edges.entries().matching(may_confirm).any(could_be_in_first) {
        Ok(())
    } else {
        Err(impossible(format!(
            "the first wave, {first}, matches no online edge of {channel}, and none that sleeps"
        )))
    }
}

/// Whether `wave` takes the edge by its label or its region.
fn is_named_by(wave: &Wave, entry: Entry, edges: &Snapshot) -> bool {
    match wave {
        Wave::Label { key, value } => entry.labels().get(key) == Some(value),
        Wave::Region(region) => edges.site_of(entry.standing).region == *region,
        Wave::Share(_) => false,
    }
}

/// What passing the present wave would do. Callers ask often, so this counts the edges and does not rank them.
pub(super) fn next_wave(rollout: &Rollout, edges: &Snapshot) -> NextWave {
    let is_outside =
        |standing: &Standing| standing.is_in_fleet() && standing.place_in(rollout.version).is_none();
    let count = |wanted: &dyn Fn(&Standing) -> bool| -> u64 {
        edges.entries().groups(rollout.version).filter(|(it, _)| wanted(it)).map(|(_, edges)| edges).sum()
    };
    let fleet = count(&Standing::is_in_fleet);
    let present = &rollout.waves[rollout.wave()];
    let placed =
        count(&|it| it.place_in(rollout.version).is_some_and(|it| usize::from(it.wave) == rollout.wave()));
    // The ledger takes a moment to place the edges of a wave that has just opened.
    let unplaced = present
        .admitted_at_first
        .saturating_sub(placed + edges.entries().left_wave(rollout.version, rollout.wave() as u8));
    let outsiders = count(&is_outside).saturating_sub(unplaced);

    let waves = &rollout.plan.waves;
    for (index, wave) in waves.iter().enumerate().skip(rollout.waves.len()) {
        let is_last = index + 1 == waves.len();
        let added = match wave {
            _ if is_last => outsiders,
            Wave::Share(share) => share.of(fleet).saturating_sub(fleet - outsiders),
            _ => {
                edges.entries().matching(is_outside).filter(|it| is_named_by(wave, *it, edges)).count() as u64
            }
        };
        if added > 0 {
            return NextWave { wave: Some(index), edges: added, admits_everyone: added >= outsiders };
        }
    }
    NextWave { wave: None, edges: 0, admits_everyone: true }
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
    let mut audience = Audience::new(channel, version, Admission::default(), edges);
    let foresee = |(index, wave): (usize, &Wave)| {
        let added = audience.admit(plan, index);
        let ids = added.iter().filter_map(|id| Some(edges.entries().get(*id)?.edge()));
        let examples = smallest(ids, MAX_EXAMPLES, Ord::cmp).into_iter().cloned().collect();
        WaveForecast { wave: wave.clone(), edges: added.len() as u64, examples }
    };
    Ok(plan.waves.iter().enumerate().map(foresee).collect())
}
