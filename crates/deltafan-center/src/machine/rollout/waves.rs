//! A live rollout at work: finding each edge's wave, running the gate, and probing after the bake.

use std::time::{Duration, Instant};

use deltafan_api::{EdgeState, RolloutState};
use deltafan_core::ChannelName;

use super::gate::{Decision, Gate, check_reach};
use super::record::{ReachedWave, Rollout};
use super::tally::Demands;
use crate::machine::ledger::{Contact, Entries, EntryId, Pass, Standing};
use crate::machine::relays::Relays;
use crate::machine::time::{Now, earliest};

/// Edges that have not answered since the bake are probed again after a pause, which doubles up to the longest.
/// The first is short because an answer over HTTP does not count if it reaches a relay before the mark does.
const FIRST_REPROBE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_REPROBE_PAUSE: Duration = Duration::from_secs(5);
/// How often to look whether the relays are back, after the center has started.
const RETURN_CHECK_EVERY: Duration = Duration::from_millis(100);

/// What a rollout's waves are judged in.
pub(crate) struct WaveTerms<'a> {
    pub(crate) channel: &'a ChannelName,
    pub(crate) rollout: &'a Rollout,
    pub(crate) relays: &'a Relays,
    pub(crate) now: Now,
}

/// Lasts until the rollout's next step is committed.
#[derive(Debug)]
pub(crate) struct Waves {
    /// `None` while the rollout is paused.
    gate: Option<Gate>,
    /// Stands until a commit has acted on it, or the edges say otherwise.
    decision: Option<Decision>,
    /// Edges that come after this began are newcomers to the wave.
    serial: u64,
    placing: Pass,
    probing: Pass,
    reprobe_pause: Duration,
    /// When to probe, or to look again for the relays.
    wake_at: Option<Instant>,
}

impl Waves {
    pub(crate) fn new(rollout: &Rollout, serial: u64, now: Now) -> Self {
        let gate = (rollout.state == RolloutState::Running).then(|| Gate::new(&rollout.plan, now));
        Self {
            gate,
            decision: None,
            serial,
            placing: Pass::start(),
            probing: Pass::default(),
            reprobe_pause: FIRST_REPROBE_PAUSE,
            wake_at: None,
        }
    }

    pub(crate) fn decision(&self) -> Option<&Decision> {
        self.decision.as_ref()
    }

    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    pub(super) fn gate(&self) -> Option<&Gate> {
        self.gate.as_ref()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.placing.is_running() || self.probing.is_running()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let gate = self.gate.as_ref().filter(|_| self.decision.is_none())?;
        earliest([Some(gate.deadline()), self.wake_at])
    }

    /// Finds the waves of one slice of the edges.
    pub(crate) fn place_some(&mut self, terms: &WaveTerms, entries: &mut Entries, slice: usize) {
        let unplaced =
            entries.step(&mut self.placing, slice, |it| it.wave_of(terms.rollout.version).is_none());
        place(terms, entries, &unplaced, false);
    }

    /// Runs the gate. While `relays_are_returning`, only a failure is decided.
    pub(crate) fn judge(
        &mut self,
        rollout: &Rollout,
        entries: &Entries,
        relays_are_returning: bool,
        send_mark: impl FnOnce() -> u64,
        now: Now,
    ) {
        let Some(gate) = &mut self.gate else { return };
        let demands = Demands { mark: gate.mark(), newcomers_from: Some(self.serial) };
        let (plan, tallies) = (&rollout.plan, rollout.tallies(entries, demands));
        // A nack that comes after its wave has passed counts as much as a prompt one.
        let mut gated =
            rollout.waves.iter().zip(&tallies).enumerate().filter(|(_, (wave, _))| !wave.promoted);
        self.decision = gated.find_map(|(index, (_, tally))| check_reach(plan, index, *tally));
        if self.decision.is_some() || self.placing.is_running() {
            return;
        }
        if relays_are_returning {
            (*gate, self.wake_at) = (Gate::new(plan, now), Some(now.after(RETURN_CHECK_EVERY)));
            return;
        }
        let was_verifying = gate.mark().is_some();
        let wave = rollout.wave();
        self.decision =
            gate.step(plan, wave, (tallies[wave], rollout.waves[wave].tally.edges), send_mark, now);
        if gate.mark().is_none() {
            (self.wake_at, self.reprobe_pause) = (None, FIRST_REPROBE_PAUSE);
        } else if self.decision.is_none() && (!was_verifying || now.has_reached(self.wake_at)) {
            self.wake_at = Some(now.after(self.reprobe_pause));
            self.reprobe_pause = LONGEST_REPROBE_PAUSE.min(self.reprobe_pause * 2);
            if !self.probing.is_running() {
                self.probing = Pass::start();
            }
        }
    }

    /// One slice of the present wave's edges that have not answered since the bake.
    pub(crate) fn next_to_probe(
        &mut self,
        rollout: &Rollout,
        entries: &Entries,
        slice: usize,
    ) -> Vec<EntryId> {
        let mark = self.gate.as_ref().and_then(Gate::mark).unwrap_or(0);
        entries.step(&mut self.probing, slice, |it| {
            it.wave_of(rollout.version) == Some(rollout.wave() as u8)
                && it.ack_mark < mark
                && it.state(rollout.target()) != EdgeState::Failed
        })
    }
}

/// Notes the wave of each of `ids` that the rule admits, and that has been there since it did.
/// `were_online` says that all of them have been.
pub(crate) fn place(terms: &WaveTerms, entries: &mut Entries, ids: &[EntryId], were_online: bool) {
    let WaveTerms { channel, rollout: Rollout { version, waves, started_at, .. }, relays, now } = terms;
    let has_answered = |it: &Standing| it.answers.applied().max(it.answers.rejected()) >= *version;
    let mut placed = vec![Vec::new(); waves.len()];
    for entry in
        ids.iter().filter_map(|id| entries.get(*id)).filter(|it| it.standing.wave_of(*version).is_none())
    {
        let region = &relays.sites()[entry.standing.relay].region;
        let admits = |wave: &ReachedWave| {
            wave.admission.admits(channel, *version, entry.edge(), entry.labels(), region)
        };
        // Each wave's rule includes those before it.
        let index = waves.partition_point(|wave| !admits(wave));
        let has_been_there = |wave: &ReachedWave| {
            were_online
                || entry.standing.is_online()
                || entry.seen_at() > wave.opened_at
                || has_answered(entry.standing)
                || (entry.standing.contact == Contact::Lost
                    && (entry.seen_at() >= *started_at
                        || relays.is_expected(entry.standing.relay, now.instant)))
        };
        if waves.get(index).is_some_and(has_been_there) {
            placed[index].push(entry.id);
        }
    }
    (0..).zip(placed).for_each(|(wave, ids)| entries.place(&ids, *version, wave));
}
