//! Turning a plan's waves into a rule for the relays. This visits every edge, so it runs in a job.
//!
//! Each edge has a *rank*, which is a hash of its id and the version. A wave that is a share of the fleet
//! admits a range of ranks. That range begins at the rule's *origin*, and may wrap around from the highest
//! rank to the lowest.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, NextWave, Plan, Refusal, Share, Wave, WaveForecast};
use deltafan_core::{Admission, ChannelName, Labels, Presence, Version};

use super::record::Rollout;
use super::spread::{RankedEdge, most_even_origin};
use crate::machine::asking::paging::smallest;
use crate::machine::counting::ledger::{Entry, EntryId, MAX_EXAMPLES, Snapshot, Standing};

/// An edge that no wave has admitted yet.
struct Outsider {
    rank: u64,
    entry: EntryId,
}

/// Decides whom each wave admits. Sleeping edges count as part of the fleet, because a wave that had only
/// those would otherwise be skipped.
pub(super) struct WaveSizer<'a> {
    edges: &'a Snapshot,
    /// The number of edges in the fleet.
    fleet: u64,
    outsiders: Vec<Outsider>,
    admission: Admission,
}

impl<'a> WaveSizer<'a> {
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
                outsiders.push(Outsider {
                    rank: Admission::rank(channel, version, entry.edge()),
                    entry: entry.id,
                });
            }
        }
        let mut sizer = Self { edges, fleet, outsiders, admission: admission.clone() };
        // The ledger may not yet have noted the wave of every edge that the rule admits.
        sizer.take(&admission);
        sizer
    }

    pub(super) fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Widens the rule by the wave at `index`, and returns the edges that it adds.
    ///
    /// A wave that adds nobody is skipped, and leaves the rule as it was. Otherwise edges that came later
    /// would be admitted by a wave whose gate never ran.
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
    /// The edges that it needs may lie in a range that is narrower than `share` of all ranks. The range then
    /// grows into the unused ranks on either side, so that a pod which replaces one in a small wave can join
    /// that wave.
    fn widen(&mut self, rule: &mut Admission, share: Share) {
        let admitted = self.fleet - self.outsiders.len() as u64;
        let Some(last_index) = share.of(self.fleet).checked_sub(admitted + 1) else { return };
        let last_index = last_index as usize;
        let is_first_share = rule.max_rank.is_none();
        let origin = if is_first_share { self.origin_for(last_index + 1) } else { rule.origin };

        // From here on, ranks are counted from the origin.
        let distance = |outsider: &Outsider| outsider.rank.wrapping_sub(origin);
        let (_, last_admitted, left_out) = self.outsiders.select_nth_unstable_by_key(last_index, distance);
        let needed_end = distance(last_admitted);
        let fair_end = share.of(u64::MAX);
        let nearest_left_out = left_out.iter().map(distance).min();
        let furthest_end = nearest_left_out.map_or(u64::MAX, |nearest| nearest.saturating_sub(1));
        let end = needed_end.max(furthest_end.min(fair_end));

        // Only the first share may grow backwards, because later ones must keep its origin.
        let furthest_left_out = left_out.iter().map(distance).max().filter(|_| is_first_share);
        let room_before = furthest_left_out.map_or(0, |furthest| u64::MAX - furthest);
        let shift = room_before.min(fair_end.saturating_sub(end));
        rule.origin = origin.wrapping_sub(shift);
        rule.max_rank = rule.max_rank.max(Some(end + shift));
    }

    /// Removes the outsiders that `rule` admits, and returns them.
    fn take(&mut self, rule: &Admission) -> Vec<EntryId> {
        let edges = self.edges;
        let is_named = |entry: Entry| {
            rule.regions.contains(&edges.site_of(entry.standing).region)
                || rule.labels.iter().any(|wanted| entry.labels().includes(wanted))
        };
        let names_some = !(rule.regions.is_empty() && rule.labels.is_empty());
        let is_admitted = |outsider: &mut Outsider| {
            rule.max_rank >= Some(outsider.rank.wrapping_sub(rule.origin))
                || (names_some && edges.entries().get(outsider.entry).is_some_and(is_named))
        };
        self.outsiders.extract_if(.., is_admitted).map(|outsider| outsider.entry).collect()
    }

    /// The origin at which a first share of `wanted` edges is spread best over the regions.
    fn origin_for(&self, wanted: usize) -> u64 {
        let mut region_numbers = BTreeMap::new();
        let mut ring = Vec::new();
        for outsider in &self.outsiders {
            let Some(Entry { standing, .. }) = self.edges.entries().get(outsider.entry) else { continue };
            let next_number = region_numbers.len();
            let region = *region_numbers.entry(&self.edges.site_of(standing).region).or_insert(next_number);
            ring.push(RankedEdge { rank: outsider.rank, region, is_online: standing.is_online() });
        }
        most_even_origin(ring, region_numbers.len(), wanted)
    }
}

fn impossible(message: String) -> Refusal {
    Refusal::new(
        ErrorCode::RolloutImpossible,
        format!("{message}; change the plan, or publish without one (--now)"),
    )
}

/// Refuses a plan that cannot work on this fleet.
pub(super) fn check_plan(
    channel: &ChannelName,
    plan: &Plan,
    has_earlier_version: bool,
    edges: &Snapshot,
) -> Result<(), Refusal> {
    if !has_earlier_version {
        return Err(impossible(format!("{channel} has no earlier version for the other edges to stay on")));
    }
    if let [only @ (Wave::Label { .. } | Wave::Region(_))] = &plan.waves[..] {
        return Err(impossible(format!(
            "the last wave admits everyone, so {only} alone would reach the whole fleet at once: \
             follow it with 100%"
        )));
    }
    // A misspelt wave would match nobody and be skipped. The version would then go straight to the next,
    // larger wave.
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

/// What passing the present wave would do. Callers ask often, so this counts the edges and does not rank
/// them.
pub(super) fn next_wave(rollout: &Rollout, edges: &Snapshot) -> NextWave {
    let is_outside =
        |standing: &Standing| standing.is_in_fleet() && standing.place_in(rollout.version).is_none();
    let count = |wanted: &dyn Fn(&Standing) -> bool| -> u64 {
        let groups = edges.entries().groups(rollout.version);
        groups.filter(|(standing, _)| wanted(standing)).map(|(_, edges)| edges).sum()
    };
    let fleet = count(&Standing::is_in_fleet);
    let present = &rollout.waves[rollout.wave()];
    let placed = count(&|standing| {
        standing.place_in(rollout.version).is_some_and(|place| usize::from(place.wave) == rollout.wave())
    });
    let left = edges.entries().left_wave(rollout.version, rollout.wave() as u8);
    // The ledger takes a moment to place the edges of a wave that has just opened.
    let unplaced = present.admitted_at_first.saturating_sub(placed + left);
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

/// Whom each wave would add, if the fleet stayed as it is.
pub(crate) fn forecast(
    channel: &ChannelName,
    plan: &Plan,
    has_earlier_version: bool,
    version: Version,
    edges: &Snapshot,
) -> Result<Vec<WaveForecast>, Refusal> {
    check_plan(channel, plan, has_earlier_version, edges)?;
    let mut sizer = WaveSizer::new(channel, version, Admission::default(), edges);
    let mut forecasts = Vec::new();
    for (index, wave) in plan.waves.iter().enumerate() {
        let added = sizer.admit(plan, index);
        let ids = added.iter().filter_map(|id| Some(edges.entries().get(*id)?.edge()));
        let examples = smallest(ids, MAX_EXAMPLES, Ord::cmp).into_iter().cloned().collect();
        forecasts.push(WaveForecast { wave: wave.clone(), edges: added.len() as u64, examples });
    }
    Ok(forecasts)
}
