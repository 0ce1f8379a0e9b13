//! Whom a wave admits, and when it may pass.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Run, digest,
    lists::{List, Lists},
    require,
    rollouts::admits,
};
use crate::facts::{Edge, Fact, News, Place, Plan, Presence, Rollout, Rule, STATE, Stage, Write, region_of};

/// Where the center has heard of each edge, and when it may have missed one.
#[derive(Default)]
struct Whereabouts {
    /// It may have placed an edge in a wave by any of these.
    regions: BTreeMap<Edge, BTreeSet<String>>,
    /// The last place at which no relay had each ephemeral edge.
    vanished_at: BTreeMap<Edge, Place>,
    /// When the center last had news of each edge's connections, in milliseconds.
    last_change_ms: BTreeMap<Edge, u64>,
    /// For each version, the highest rate at which pods can have been vanishing before it, for each pod and second.
    vanishing_rates: BTreeMap<u64, f64>,
}

impl Whereabouts {
    fn follow(&mut self, run: &Run, lists: &Lists, place: Place, fact: &Fact) {
        let now_ms = run.journal[place].at_ms;
        match *fact {
            Fact::Heard { edge, news: News::Online { .. } | News::Passing | News::Left, .. } => {
                self.last_change_ms.insert(edge, now_ms);
            }
            Fact::RelayLost { .. } | Fact::CenterStarted | Fact::ClockJumped { .. } => {
                self.last_change_ms.clear()
            }
            _ => {}
        }
        match *fact {
            Fact::Heard { edge, relay, news: News::Online { .. } | News::Passing } => {
                self.look_for_vanished(run, lists, place);
                self.regions.entry(edge).or_default().insert(region_of(relay));
            }
            Fact::RolloutStored(_) => self.look_for_vanished(run, lists, place),
            Fact::Stored { channel: STATE, version, .. } => {
                self.look_for_vanished(run, lists, place);
                let submitted_at = run.publish_of(version).map_or(0, |write| run.submitted_at[&write]);
                self.vanishing_rates.insert(version, self.highest_vanishing_rate(run, lists, submitted_at));
            }
            _ => {}
        }
    }

    /// The pods that have vanished, over the time for which the center has certainly watched the others.
    fn highest_vanishing_rate(&self, run: &Run, lists: &Lists, submitted_at: Place) -> f64 {
        let vanished = self.vanished_at.values().filter(|at| **at > submitted_at).count() as f64;
        if vanished == 0.0 {
            return 0.0;
        }
        let submitted_ms = run.journal[submitted_at].at_ms;
        let mut running = 0.0;
        let mut watched_ms = 0;
        for (edge, changed_ms) in &self.last_change_ms {
            if is_a_pod(*edge, run) && lists.is_online(*edge) && *changed_ms < submitted_ms {
                running += 1.0;
                watched_ms = watched_ms.max((submitted_ms - changed_ms).min(run.forget_ephemeral_after_ms));
            }
        }
        vanished / (f64::max(running, vanished / 2.0) * watched_ms as f64 / 1000.0)
    }

    fn look_for_vanished(&mut self, run: &Run, lists: &Lists, place: Place) {
        for edge in self.regions.keys().copied() {
            if is_a_pod(edge, run) && !lists.is_online(edge) {
                self.vanished_at.insert(edge, place);
            }
        }
    }

    fn may_admit(&self, rule: &Rule, edge: Edge, run: &Run) -> bool {
        self.regions.get(&edge).into_iter().flatten().any(|region| admits(rule, &run.edges[&edge], region))
    }

    fn must_admit(&self, rule: &Rule, edge: Edge, run: &Run) -> bool {
        self.regions
            .get(&edge)
            .is_some_and(|regions| regions.iter().all(|it| admits(rule, &run.edges[&edge], it)))
    }
}

fn is_a_pod(edge: Edge, run: &Run) -> bool {
    run.presence(edge) == Presence::Ephemeral && run.edges[&edge].channel == STATE
}

/// A wave that the center has just passed.
struct PassedWave<'a> {
    version: u64,
    index: usize,
    plan: &'a Plan,
    rule: &'a Rule,
    /// That of the wave before.
    earlier_rule: Option<&'a Rule>,
    passed_at: Place,
}

pub(super) fn waves_pass_only_by_their_gates(run: &Run) -> Result<(), String> {
    let mut whereabouts = Whereabouts::default();
    let mut decided_at = 0;
    run.replay(|lists, place, fact| {
        whereabouts.follow(run, lists, place, fact);
        if *fact == (Fact::Committing { channel: STATE }) {
            decided_at = place;
        }
        let Fact::RolloutStored(rollout) = fact else { return Ok(()) };
        let Some(before) = lists.rollout().filter(|before| before.version == rollout.version) else {
            return Ok(());
        };
        let index = before.waves.len() - 1;
        if !rollout.waves[index].has_passed_gate || before.waves[index].has_passed_gate {
            return Ok(());
        }
        let wave = PassedWave {
            version: rollout.version,
            index,
            plan: run.plan_of(rollout.version).ok_or("a version without a plan has waves")?,
            rule: &rollout.waves[index].rule,
            earlier_rule: rollout.waves[..index].last().map(|wave| &wave.rule),
            passed_at: decided_at,
        };
        judge(&wave, run, lists, &whereabouts)
    })
}

/// Rule 4: in a wave, an edge confirms when it applies the version, and again after the bake.
fn judge(wave: &PassedWave, run: &Run, lists: &Lists, whereabouts: &Whereabouts) -> Result<(), String> {
    let PassedWave { version, index, plan, passed_at, .. } = *wave;
    let name = format!("wave {index} of version {version}");
    let list = List::Wave { version, index };
    let opened_at = lists.opened_at(list).ok_or(format!("{name} passed before it opened"))?;
    let may_be_in = |edge: Edge| {
        whereabouts.may_admit(wave.rule, edge, run)
            && !wave.earlier_rule.is_some_and(|earlier| whereabouts.must_admit(earlier, edge, run))
    };
    let must_be_in = |edge: Edge| {
        whereabouts.must_admit(wave.rule, edge, run)
            && !wave.earlier_rule.is_some_and(|earlier| whereabouts.may_admit(earlier, edge, run))
    };

    let mut acks = Vec::new();
    for entry in &run.journal[..passed_at] {
        if let Fact::Heard { edge, news: News::Acked(acked), .. } = entry.fact
            && acked == version
            && run.edges[&edge].channel == STATE
            && run.acks_before(edge, passed_at).any(|own| own == version)
            && may_be_in(edge)
        {
            acks.push((edge, entry.at_ms));
        }
    }
    // The bake cannot have begun before the first ack.
    let first_ack_ms = acks.first().map_or(0, |(_, at_ms)| *at_ms);
    let bake_end_ms = first_ack_ms.max(run.journal[opened_at].at_ms) + plan.bake_ms;
    let bake_end = run.journal.partition_point(|entry| entry.at_ms < bake_end_ms);
    let confirmed: BTreeSet<Edge> =
        acks.iter().filter(|(_, at_ms)| *at_ms >= bake_end_ms).map(|(edge, _)| *edge).collect();

    let mut owing = lists.members(list, bake_end.min(passed_at).max(opened_at + 1));
    owing.retain(|edge| must_be_in(*edge) && !confirmed.contains(edge));
    // Pods that vanish count against a wave only beyond what the earlier rate explains, with three standard deviations.
    let rate = whereabouts.vanishing_rates[&version];
    let pods = run.tracked_before(STATE, passed_at).filter(|edge| is_a_pod(*edge, run) && may_be_in(*edge));
    let jumped_ms: u64 = run.clock_jumps.iter().map(|(_, by_ms)| by_ms.unsigned_abs()).sum();
    let first_opened_at = lists.opened_at(List::Wave { version, index: 0 }).unwrap_or(opened_at);
    let open_ms = run.journal[passed_at].at_ms - run.journal[first_opened_at].at_ms + jumped_ms;
    let usual_losses = rate * pods.count() as f64 * open_ms as f64 / 1000.0;
    let explained = (usual_losses + 3.0 * usual_losses.sqrt() + 0.7) as usize;
    let has_vanished = |edge: &mut Edge| whereabouts.vanished_at.get(edge).is_some_and(|at| *at >= opened_at);
    owing.extract_if(.., has_vanished).take(explained).for_each(drop);
    require!(
        100 * confirmed.len() >= plan.gate_percent * (confirmed.len() + owing.len()),
        "{name} passed a gate of {}%, though {confirmed:?} had confirmed twice and {owing:?} had not",
        plan.gate_percent
    );

    let is_missing = |edge: &Edge| {
        run.presence(*edge) != Presence::Ephemeral
            && lists.has_known(*edge, opened_at)
            && must_be_in(*edge)
            && !confirmed.contains(edge)
    };
    let missing: Vec<_> = run.tracked(STATE).filter(is_missing).collect();
    require!(
        confirmed.len() >= missing.len(),
        "{name} passed with less than half of its edges: {confirmed:?} had confirmed twice and {missing:?} had not"
    );
    Ok(())
}

/// A share is of all steady and intermittent edges, awake or not. No wave is skipped because its devices sleep.
pub(super) fn waves_count_sleeping_edges(run: &Run) -> Result<(), String> {
    let mut whereabouts = Whereabouts::default();
    run.replay(|lists, place, fact| {
        whereabouts.follow(run, lists, place, fact);
        let Fact::RolloutStored(Rollout { version, waves, .. }) = fact else { return Ok(()) };
        let plan = run.plan_of(*version).ok_or("a version without a plan has waves")?;
        let before = lists.rollout().filter(|before| before.version == *version);
        let opened_before = before.map_or(0, |before| before.waves.len());
        // The center has sized the new waves at some moment since then.
        let sized_after = match opened_before.checked_sub(1) {
            Some(index) => lists.opened_at(List::Wave { version: *version, index }),
            None => run.publish_of(*version).map(|write| run.submitted_at[&write]),
        };
        let is_counted = |edge: &Edge| {
            run.presence(*edge) != Presence::Ephemeral && lists.has_known(*edge, sized_after.unwrap_or(0))
        };
        let known: Vec<_> = run.tracked(STATE).filter(is_counted).collect();
        for (wave, name) in waves.iter().zip(&plan.waves).skip(opened_before) {
            let is_admitted = |edge: &Edge| whereabouts.may_admit(&wave.rule, *edge, run);
            let admitted: Vec<_> = run.tracked(STATE).filter(is_admitted).collect();
            let is_wide_enough = match name.strip_suffix('%').and_then(|share| share.parse::<usize>().ok()) {
                Some(share) => 100 * admitted.len() >= share * known.len(),
                None => known.iter().all(|edge| run.edges[edge].label != name || admitted.contains(edge)),
            };
            require!(is_wide_enough, "the wave {name} of version {version} admits {admitted:?} of {known:?}");
        }
        Ok(())
    })
}

pub(super) fn good_rollouts_finish(run: &Run) -> Result<(), String> {
    for fact in run.facts() {
        let Fact::GoodRollout { write } = fact else { continue };
        let Write::Publish { content, .. } = run.writes[write].1 else { continue };
        let wanted = digest(content);
        let is_its_version = |version: u64| run.lineage.versions[&(STATE, version)].digest == wanted;
        let stages = run.facts().filter_map(|fact| match fact {
            Fact::RolloutStored(rollout) if is_its_version(rollout.version) => Some(rollout.stage),
            _ => None,
        });
        let ending = stages.last();
        // A plan is refused if it names a label that no edge has.
        let is_refused = run.facts().any(|fact| *fact == Fact::Refused { write: *write });
        require!(
            ending == Some(Stage::Done) || is_refused,
            "the rollout of write {write} ended as {ending:?}"
        );
    }
    Ok(())
}
