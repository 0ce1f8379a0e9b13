//! Turning a plan's waves into a rule for the relays, and finding the wave of each edge.

use deltafan_api::{ErrorCode, Plan, Refusal, RolloutState, Wave, WaveForecast, WaveState};
use deltafan_core::{Admission, EdgeId, Labels, Region, Version};

use super::spread::most_even_origin;
use super::{ReachedWave, Rollout, Tally};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::ledger::{MAX_EXAMPLES, MemberId, Standing};

struct Outsider<'a> {
    edge: &'a EdgeId,
    labels: &'a Labels,
    region: &'a Region,
    rank: u64,
}

/// The online edges, as waves admit them one after another.
struct Audience<'a> {
    online: u64,
    outsiders: Vec<Outsider<'a>>,
    admission: Admission,
}

impl<'a> Audience<'a> {
    /// Widens the rule by the wave at `index`, and returns the edges that it adds.
    /// A wave that adds nobody leaves the rule alone, or it would admit latecomers past no gate.
    fn admit(&mut self, plan: &Plan, index: usize) -> Vec<Outsider<'a>> {
        let mut wider = self.admission.clone();
        match &plan.waves[index] {
            _ if index + 1 == plan.waves.len() => wider.max_rank = Some(u64::MAX),
            Wave::Label { key, value } => {
                wider.labels.extend(Labels::from_pairs([(&key[..], &value[..])]).ok())
            }
            Wave::Region(region) => wider.regions.push(region.clone()),
            Wave::Share(share) => {
                let admitted = self.online - self.outsiders.len() as u64;
                // The threshold is the rank of the last edge needed, which makes the share exact.
                if let Some(last) = share.of(self.online).checked_sub(admitted + 1) {
                    if wider.max_rank.is_none() {
                        let ranks = self.outsiders.iter().map(|edge| (edge.rank, edge.region));
                        wider.origin = most_even_origin(ranks, last as usize + 1);
                    }
                    let place = |edge: &Outsider| edge.rank.wrapping_sub(wider.origin);
                    let (_, last, _) = self.outsiders.select_nth_unstable_by_key(last as usize, place);
                    wider.max_rank = wider.max_rank.max(Some(place(last)));
                }
            }
        }
        let is_added = |edge: &mut Outsider| {
            wider.max_rank >= Some(edge.rank.wrapping_sub(wider.origin))
                || wider.regions.contains(edge.region)
                || wider.labels.iter().any(|wanted| edge.labels.includes(wanted))
        };
        let added: Vec<_> = self.outsiders.extract_if(.., is_added).collect();
        if !added.is_empty() {
            self.admission = wider;
        }
        added
    }
}

fn impossible(message: String) -> Refusal {
    Refusal::new(
        ErrorCode::RolloutImpossible,
        format!("{message}; change the plan, or publish without one (--now)"),
    )
}

impl Channel {
    /// `under_way` is the rollout whose waves the ledger already shows, if any.
    fn audience<'a>(
        &'a self,
        version: Version,
        under_way: Option<&Rollout>,
        context: &'a Context,
    ) -> Audience<'a> {
        let admission = under_way.map(Rollout::admission).unwrap_or_default();
        let mut audience = Audience { online: 0, outsiders: Vec::new(), admission };
        for (_, member, standing) in self.ledger.members().filter(|(_, _, standing)| standing.is_online()) {
            audience.online += 1;
            if under_way.is_none() || standing.wave.is_none() {
                audience.outsiders.push(Outsider {
                    edge: &member.edge,
                    labels: &member.labels,
                    region: &context.relays[standing.relay].region,
                    rank: Admission::rank(&self.name, version, &member.edge),
                });
            }
        }
        audience
    }

    fn check_plan(&self, plan: &Plan, context: &Context) -> Result<(), Refusal> {
        if !self.tip().exists() {
            return Err(impossible(format!(
                "{} has no earlier version for the other edges to stay on",
                self.name
            )));
        }
        if let [only @ (Wave::Label { .. } | Wave::Region(_))] = &plan.waves[..] {
            return Err(impossible(format!(
                "the last wave admits everyone, so {only} alone would reach the whole fleet at once: \
                 follow it with 100%"
            )));
        }
        let is_known = |region: &Region| context.relays.iter().any(|(_, relay)| relay.region == *region);
        match plan.waves.iter().find(|wave| matches!(wave, Wave::Region(region) if !is_known(region))) {
            Some(wave) => {
                Err(impossible(format!("the wave {wave} names a region where the center knows no relay")))
            }
            None => Ok(()),
        }
    }

    fn empty_first_wave(&self, plan: &Plan) -> Refusal {
        impossible(format!("the first wave, {}, matches no online edge of {}", plan.waves[0], self.name))
    }

    /// Whom each wave would add, were the fleet to stay as it is.
    pub(crate) fn forecast(
        &self,
        plan: &Plan,
        version: Version,
        context: &Context,
    ) -> Result<Vec<WaveForecast>, Refusal> {
        self.check_plan(plan, context)?;
        let mut audience = self.audience(version, None, context);
        let foresee = |(index, wave): (usize, &Wave)| {
            let mut added = audience.admit(plan, index);
            added.sort_unstable_by_key(|added| added.edge);
            let examples = added.iter().take(MAX_EXAMPLES).map(|added| added.edge.clone()).collect();
            WaveForecast { wave: wave.clone(), edges: added.len() as u64, examples }
        };
        let waves: Vec<_> = plan.waves.iter().enumerate().map(foresee).collect();
        if waves[0].edges == 0 { Err(self.empty_first_wave(plan)) } else { Ok(waves) }
    }

    pub(crate) fn start_rollout(
        &self,
        plan: Plan,
        version: Version,
        context: &Context,
    ) -> Result<Rollout, Refusal> {
        self.check_plan(&plan, context)?;
        let mut rollout = Rollout {
            version,
            stable: self.tip().record.position,
            state: RolloutState::Running,
            plan,
            waves: Vec::new(),
            started_at: context.now.wall_ms(),
            ended_at: None,
            reason: None,
            reasons: Vec::new(),
            rollback_version: None,
        };
        self.open_next_wave(&mut rollout, context);
        if rollout.waves[0].state == WaveState::Skipped {
            return Err(self.empty_first_wave(&rollout.plan));
        }
        Ok(rollout)
    }

    /// Opens the next wave that adds somebody. Returns false if there is none.
    pub(super) fn open_next_wave(&self, rollout: &mut Rollout, context: &Context) -> bool {
        let under_way = Some(&*rollout).filter(|rollout| !rollout.waves.is_empty());
        let mut audience = self.audience(rollout.version, under_way, context);
        for index in rollout.waves.len()..rollout.plan.waves.len() {
            let edges = audience.admit(&rollout.plan, index).len() as u64;
            rollout.waves.push(ReachedWave {
                admission: audience.admission.clone(),
                opened_at: context.now.wall_ms(),
                state: if edges > 0 { WaveState::Running } else { WaveState::Skipped },
                promoted: false,
                tally: Tally { edges, ..Tally::default() },
            });
            if edges > 0 {
                return true;
            }
        }
        false
    }

    /// Notes the wave of each of `members` that the rule admits, and that has been there since.
    pub(crate) fn place_in_waves(&mut self, members: &[MemberId], context: &Context) {
        let Some(rollout) = self.head.record.live_rollout() else { return };
        let mut placed = vec![Vec::new(); rollout.waves.len()];
        for &id in members {
            let Some((member, standing)) = self.ledger.member(id).filter(|(_, it)| it.wave.is_none()) else {
                continue;
            };
            let region = &context.relays[standing.relay].region;
            let admits = |wave: &ReachedWave| {
                wave.admission.admits(&self.name, rollout.version, &member.edge, &member.labels, region)
            };
            // Each wave's rule includes those before it.
            let wave = rollout.waves.partition_point(|wave| !admits(wave));
            let has_been_there = |wave: &ReachedWave| {
                standing.is_online()
                    || member.seen_at > wave.opened_at
                    || has_answered(standing, rollout.version)
            };
            if rollout.waves.get(wave).is_some_and(has_been_there) {
                placed[wave].push(id);
            }
        }
        for (wave, members) in (0..).zip(placed) {
            self.ledger.restand(&members, |standing| standing.wave = Some(wave));
        }
    }
}

fn has_answered(standing: &Standing, version: Version) -> bool {
    standing.answers.applied().max(standing.answers.rejected()) >= version
}
