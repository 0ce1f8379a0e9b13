//! A rollout as it is stored, and its steps: starting, passing a wave, pausing, and being taken back.
//!
//! Each step reads a snapshot of every edge, so it runs in a job.

use std::time::Duration;

use deltafan_api::{ErrorCode, OnFailure, Plan, Reason, Refusal, RolloutCommand, RolloutState, WaveState};
use deltafan_core::{Admission, ChannelName, EdgeId, Labels, Position, Region, Version};
use serde::{Deserialize, Serialize};

use super::churn::Churn;
use super::sizing::{WaveSizer, check_plan};
use super::tally::{Tally, is_out_of_touch, tally};
use crate::machine::counting::ledger::{Entries, Snapshot, Target, WaveRules};
use crate::machine::running::time::WallMs;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub(super) version: Version,
    /// The position that the edges outside the waves are served.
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
    #[serde(default)]
    pub(super) churn: Churn,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ReachedWave {
    /// Whom this wave and those before it admit.
    pub(super) admission: Admission,
    pub(super) opened_at: WallMs,
    /// Baking and verifying are not stored, and are `Running` here.
    pub(super) state: WaveState,
    /// Whether a person passed it, in which case its failures no longer count.
    pub(super) promoted: bool,
    /// Whether a person ended it before it had failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) aborted: bool,
    /// The figures as they were when the rollout was last paused, or ended. Until then only `edges` is set,
    /// to the length of the wave's list as it opened.
    #[serde(rename = "tally")]
    figures: Figures,
    /// How many edges on its list were ephemeral as it opened.
    #[serde(default)]
    ephemeral_at_first: u64,
    /// The edges that it admitted as it opened, awake or not.
    #[serde(default)]
    pub(super) admitted_at_first: u64,
}

/// Who has let a wave pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PassedBy {
    Gate,
    Person,
}

/// What callers are shown of a wave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Figures {
    pub(super) edges: u64,
    pub(super) acked: u64,
    pub(super) rejected: u64,
    pub(super) away: u64,
    pub(super) left: u64,
    pub(super) asleep: u64,
}

impl Figures {
    fn of(tally: &Tally) -> Self {
        let failed = tally.rejected + tally.away + tally.vanished;
        Self {
            edges: tally.listed() + tally.missing,
            acked: tally.acked.min(tally.listed() - failed),
            rejected: tally.rejected,
            away: tally.away + tally.vanished,
            left: tally.left,
            asleep: tally.asleep + tally.absent,
        }
    }

    pub(super) fn failed(&self) -> u64 {
        self.rejected + self.away
    }
}

impl WaveRules for Rollout {
    fn wave_admitting(
        &self,
        channel: &ChannelName,
        edge: &EdgeId,
        labels: &Labels,
        region: &Region,
    ) -> Option<u8> {
        // Each wave's rule includes those before it.
        let wave = self
            .waves
            .partition_point(|it| !it.admission.admits(channel, self.version, edge, labels, region));
        (wave < self.waves.len()).then_some(wave as u8)
    }

    fn is_running(&self) -> bool {
        self.state == RolloutState::Running
    }
}

impl Rollout {
    /// `stable` is the channel's position before `version`, if it has one. The ledger keeps ephemeral edges
    /// for `ephemeral_memory` after they have vanished.
    pub(crate) fn start(
        channel: &ChannelName,
        plan: Plan,
        stable: Option<Position>,
        version: Version,
        edges: &Snapshot,
        ephemeral_memory: Duration,
        now: WallMs,
    ) -> Result<Self, Refusal> {
        check_plan(channel, &plan, stable.is_some(), edges)?;
        let stable = stable.unwrap_or_default();
        let churn = Churn::before(edges.entries(), stable.version, plan.bake, ephemeral_memory, now);
        let mut rollout = Self {
            version,
            stable,
            state: RolloutState::Running,
            plan,
            waves: Vec::new(),
            started_at: now,
            ended_at: None,
            reason: None,
            reasons: Vec::new(),
            rollback_version: None,
            churn,
        };
        rollout.open_next_wave(channel, edges, now);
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

    /// Refuses a command if the rollout has changed since its caller looked at it.
    pub(crate) fn check_command(
        &self,
        channel: &ChannelName,
        command: &RolloutCommand,
        entries: &Entries,
    ) -> Result<(), Refusal> {
        let failed: u64 = self.figures(entries, None).iter().map(Figures::failed).sum();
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

    /// Passes the present wave, and opens the next one that adds somebody. If there is none, the rollout is
    /// done.
    pub(crate) fn passed(
        mut self,
        channel: &ChannelName,
        by: PassedBy,
        edges: &Snapshot,
        now: WallMs,
    ) -> Self {
        // Whoever resumes a paused rollout has seen the failures so far, so those must not stop it again.
        if self.state == RolloutState::Paused {
            for wave in &mut self.waves {
                wave.promoted = true;
            }
        }
        if let Some(wave) = self.waves.last_mut() {
            wave.state = WaveState::Passed;
            wave.promoted = by == PassedBy::Person;
        }
        self.state = RolloutState::Running;
        self.reason = None;
        if self.open_next_wave(channel, edges, now) {
            return self;
        }
        Self { state: RolloutState::Done, ended_at: Some(now), ..self.with_figures(edges) }
    }

    pub(crate) fn paused(mut self, reason: String, edges: &Snapshot) -> Self {
        if let Some(wave) = self.waves.last_mut() {
            wave.state = WaveState::Failed;
            wave.promoted = false;
        }
        Self { state: RolloutState::Paused, reason: Some(reason), ..self.with_figures(edges) }
    }

    /// Notes that a person, and not the gate, is about to end the rollout.
    pub(crate) fn aborted(mut self) -> Self {
        if let Some(wave) = self.waves.last_mut() {
            wave.aborted = self.state == RolloutState::Running;
        }
        self
    }

    /// Ends the rollout, because version `by` puts other content in its place.
    pub(crate) fn taken_back(self, by: Version, reason: String, edges: &Snapshot, now: WallMs) -> Self {
        Self {
            state: RolloutState::RolledBack,
            ended_at: Some(now),
            rollback_version: Some(by),
            ..self.paused(reason, edges)
        }
    }

    /// Why edges have failed the version.
    pub(crate) fn reasons(&self, edges: &Snapshot) -> Vec<Reason> {
        if self.trusts_ledger(edges.entries()) { edges.reasons(self.target()) } else { self.reasons.clone() }
    }

    /// One tally for each wave reached, from the ledger.
    pub(super) fn tallies(&self, entries: &Entries, mark: Option<u64>) -> Vec<Tally> {
        let mut tallies = tally(entries, self.version, self.waves.len(), mark);
        for (tally, wave) in tallies.iter_mut().zip(&self.waves) {
            tally.ephemeral_at_first = wave.ephemeral_at_first;
            let ever_listed = wave.figures.edges + wave.figures.left;
            tally.missing = ever_listed.saturating_sub(tally.listed() + tally.left);
        }
        tallies
    }

    /// The figures of each wave reached.
    pub(super) fn figures(&self, entries: &Entries, mark: Option<u64>) -> Vec<Figures> {
        if self.trusts_ledger(entries) {
            self.tallies(entries, mark).iter().map(Figures::of).collect()
        } else {
            self.waves.iter().map(|wave| wave.figures).collect()
        }
    }

    /// The edges that had rejected the version when the rollout was last paused, or ended.
    pub(super) fn rejected(&self) -> u64 {
        self.waves.iter().map(|wave| wave.figures.rejected).sum()
    }

    /// Whether to take figures from the ledger, and not the frozen ones.
    ///
    /// An ended rollout uses the frozen ones. So does a paused one after a crash, while the ledger lacks the
    /// nacks that paused it because their relays are not back.
    fn trusts_ledger(&self, entries: &Entries) -> bool {
        match self.state {
            RolloutState::Running => true,
            RolloutState::Paused => {
                !is_out_of_touch(entries) || entries.counts(self.target()).failed >= self.rejected()
            }
            _ => false,
        }
    }

    /// Freezes the rollout's figures.
    fn with_figures(mut self, edges: &Snapshot) -> Self {
        let reasons = self.reasons(edges);
        let figures = self.figures(edges.entries(), None);
        for (wave, figures) in self.waves.iter_mut().zip(figures) {
            wave.figures = figures;
        }
        Self { reasons, ..self }
    }

    /// Opens the next wave that adds somebody, and skips those before it. Returns false if there is none.
    fn open_next_wave(&mut self, channel: &ChannelName, edges: &Snapshot, now: WallMs) -> bool {
        let mut sizer = WaveSizer::new(channel, self.version, self.admission(), edges);
        for index in self.waves.len()..self.plan.waves.len() {
            let added = sizer.admit(&self.plan, index);
            let entries = || added.iter().filter_map(|id| edges.entries().get(*id));
            let online = || entries().filter(|entry| entry.standing.is_online());
            self.waves.push(ReachedWave {
                admission: sizer.admission().clone(),
                opened_at: now,
                state: if added.is_empty() { WaveState::Skipped } else { WaveState::Running },
                promoted: false,
                aborted: false,
                figures: Figures { edges: online().count() as u64, ..Figures::default() },
                ephemeral_at_first: online().filter(|entry| entry.standing.is_ephemeral()).count() as u64,
                admitted_at_first: added.len() as u64,
            });
            if !added.is_empty() {
                return true;
            }
        }
        false
    }
}
