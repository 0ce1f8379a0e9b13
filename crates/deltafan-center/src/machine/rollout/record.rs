//! A rollout as it is stored, and its steps: starting, passing a wave, pausing, and being taken back.
//!
//! Each step reads a snapshot of every edge, so it runs in a job.

use deltafan_api::{ErrorCode, OnFailure, Plan, Reason, Refusal, RolloutCommand, RolloutState, WaveState};
use deltafan_core::{Admission, ChannelName, Position, Version};
use serde::{Deserialize, Serialize};

use super::audience::{Audience, check_plan, empty_first_wave};
use super::tally::{Demands, Tally, is_out_of_touch, tally};
use crate::machine::ledger::{Entries, Snapshot, Target};
use crate::machine::time::WallMs;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub(super) version: Version,
    /// What the edges outside the waves are served.
    stable: Position,
    pub(super) state: RolloutState,
    pub(super) plan: Plan,
    /// The waves reached so far, of which the last is the present one.
    pub(super) waves: Vec<ReachedWave>,
    pub(super) started_at: WallMs,
    pub(super) ended_at: Option<WallMs>,
    /// Why it was paused or rolled back.
    pub(super) reason: Option<String>,
    /// Why edges had failed, when it was paused or ended.
    reasons: Vec<Reason>,
    pub(super) rollback_version: Option<Version>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ReachedWave {
    /// Whom this wave and those before it admit.
    pub(super) admission: Admission,
    pub(super) opened_at: WallMs,
    /// `Running` stands also for baking and verifying.
    pub(super) state: WaveState,
    /// Whether a person passed it, in which case its failures no longer count.
    pub(super) promoted: bool,
    /// Whether a person ended it before it had failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) aborted: bool,
    /// As of the last pause, or the end. Before either, only the `edges` that the wave added as it opened.
    pub(super) tally: Tally,
}

impl Rollout {
    /// `stable` is the channel's position before `version`, if it has one.
    pub(crate) fn start(
        channel: &ChannelName,
        plan: Plan,
        stable: Option<Position>,
        version: Version,
        edges: &Snapshot,
        now: WallMs,
    ) -> Result<Self, Refusal> {
        check_plan(channel, &plan, stable.is_some(), edges)?;
        let mut rollout = Self {
            version,
            stable: stable.unwrap_or_default(),
            state: RolloutState::Running,
            plan,
            waves: Vec::new(),
            started_at: now,
            ended_at: None,
            reason: None,
            reasons: Vec::new(),
            rollback_version: None,
        };
        rollout.open_next_wave(channel, edges, now);
        if rollout.waves[0].state == WaveState::Skipped {
            return Err(empty_first_wave(channel, &rollout.plan));
        }
        Ok(rollout)
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    pub(crate) fn stable(&self) -> Position {
        self.stable
    }

    pub(crate) fn state(&self) -> RolloutState {
        self.state
    }

    pub(crate) fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Why edges had failed, when it was last paused or ended.
    pub(crate) fn frozen_reasons(&self) -> &[Reason] {
        &self.reasons
    }

    pub(crate) fn on_failure(&self) -> OnFailure {
        self.plan.on_failure
    }

    pub(crate) fn is_live(&self) -> bool {
        matches!(self.state, RolloutState::Running | RolloutState::Paused)
    }

    pub(crate) fn admission(&self) -> Admission {
        self.waves.last().map(|wave| wave.admission.clone()).unwrap_or_default()
    }

    pub(crate) fn opened_at(&self, wave: u8) -> Option<WallMs> {
        self.waves.get(usize::from(wave)).map(|wave| wave.opened_at)
    }

    /// The index of the present wave.
    pub(crate) fn wave(&self) -> usize {
        self.waves.len().saturating_sub(1)
    }

    pub(crate) fn target(&self) -> Target {
        Target { version: self.version, rolling_out: self.is_live(), ..Target::default() }
    }

    /// Refuses a command whose caller saw the rollout otherwise than it now is.
    pub(crate) fn check_command(
        &self,
        channel: &ChannelName,
        command: &RolloutCommand,
        entries: &Entries,
    ) -> Result<(), Refusal> {
        let failed: u64 = self.tallies(entries, Demands::default()).iter().map(Tally::failed).sum();
        let news = if command.version.is_some_and(|seen| seen != self.version) {
            format!("it is now that of version {}", self.version)
        } else if command.wave.is_some_and(|seen| seen != self.wave()) {
            format!("it is now at the wave {}", self.plan.waves[self.wave()])
        } else if command.state.is_some_and(|seen| seen != self.state) {
            let why = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
            format!("it is now {}{why}", self.state)
        } else if command.failed.is_some_and(|seen| seen < failed) {
            format!("more edges have failed, {failed} in all")
        } else {
            return Ok(());
        };
        let message =
            format!("the rollout of {channel} has changed since you looked, so nothing was done: {news}");
        Err(Refusal::new(ErrorCode::Conflict, message))
    }

    /// Passes the present wave, and opens the next that adds somebody, or else ends.
    pub(crate) fn passed(
        mut self,
        channel: &ChannelName,
        promoted: bool,
        edges: &Snapshot,
        now: WallMs,
    ) -> Self {
        // The person has seen the failures so far, so they must not stop the rollout again.
        if self.state == RolloutState::Paused {
            self.waves.iter_mut().for_each(|wave| wave.promoted = true);
        }
        self.end_wave(WaveState::Passed, promoted);
        (self.state, self.reason) = (RolloutState::Running, None);
        if self.open_next_wave(channel, edges, now) {
            return self;
        }
        Self { state: RolloutState::Done, ended_at: Some(now), ..self.with_figures(edges) }
    }

    pub(crate) fn paused(mut self, reason: String, edges: &Snapshot) -> Self {
        self.end_wave(WaveState::Failed, false);
        Self { state: RolloutState::Paused, reason: Some(reason), ..self.with_figures(edges) }
    }

    /// Notes that what is about to end the rollout is a person, and not its gate.
    pub(crate) fn aborted(mut self) -> Self {
        if let Some(wave) = self.waves.last_mut() {
            wave.aborted = self.state == RolloutState::Running;
        }
        self
    }

    /// Ends the rollout, because version `by` puts other content in its place.
    pub(crate) fn taken_back(self, by: Version, reason: String, edges: &Snapshot, now: WallMs) -> Self {
        let (state, ended_at, rollback_version) = (RolloutState::RolledBack, Some(now), Some(by));
        Self { state, ended_at, rollback_version, ..self.paused(reason, edges) }
    }

    /// Why edges have failed the version.
    pub(crate) fn reasons(&self, edges: &Snapshot) -> Vec<Reason> {
        if self.trusts_ledger(edges.entries()) { edges.reasons(self.target()) } else { self.reasons.clone() }
    }

    /// One tally for each wave reached.
    pub(super) fn tallies(&self, entries: &Entries, demands: Demands) -> Vec<Tally> {
        if !self.trusts_ledger(entries) {
            return self.waves.iter().map(|wave| wave.tally).collect();
        }
        let mut tallies = tally(entries, self.version, self.waves.len(), demands);
        // Edges that were admitted may have been forgotten since.
        for (tally, wave) in tallies.iter_mut().zip(&self.waves) {
            let forgotten = wave.tally.edges.saturating_sub(tally.edges);
            (tally.edges, tally.excused) = (tally.edges + forgotten, tally.excused + forgotten);
        }
        tallies
    }

    /// False once the rollout has ended. Also false after a crash, while the ledger lacks the nacks
    /// that paused the rollout because their relays are not back.
    fn trusts_ledger(&self, entries: &Entries) -> bool {
        let rejected = || self.waves.iter().map(|wave| wave.tally.rejected).sum::<u64>();
        match self.state {
            RolloutState::Running => true,
            RolloutState::Paused => {
                !is_out_of_touch(entries) || entries.counts(self.target()).failed >= rejected()
            }
            _ => false,
        }
    }

    /// Freezes the rollout's figures.
    fn with_figures(mut self, edges: &Snapshot) -> Self {
        let (tallies, reasons) = (self.tallies(edges.entries(), Demands::default()), self.reasons(edges));
        self.waves.iter_mut().zip(tallies).for_each(|(wave, tally)| wave.tally = tally);
        Self { reasons, ..self }
    }

    fn end_wave(&mut self, state: WaveState, promoted: bool) {
        if let Some(wave) = self.waves.last_mut() {
            (wave.state, wave.promoted) = (state, promoted);
        }
    }

    /// Returns false if no later wave adds anybody.
    fn open_next_wave(&mut self, channel: &ChannelName, edges: &Snapshot, now: WallMs) -> bool {
        let mut audience = Audience::new(channel, self.version, self.admission(), edges, self.started_at);
        (self.waves.len()..self.plan.waves.len()).any(|index| {
            let edges = audience.admit(&self.plan, index).len() as u64;
            self.waves.push(ReachedWave {
                admission: audience.admission().clone(),
                opened_at: now,
                state: if edges > 0 { WaveState::Running } else { WaveState::Skipped },
                promoted: false,
                aborted: false,
                tally: Tally { edges, ..Tally::default() },
            });
            edges > 0
        })
    }
}
