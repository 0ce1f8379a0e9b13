//! Counting the edges of each wave.

use deltafan_api::EdgeState;
use deltafan_core::{Presence, Version};

use crate::machine::counting::ledger::{Contact, Entries, Standing, Target};

/// How an edge that a wave admits counts at the wave's gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum GateState {
    /// It has not been online since the wave opened, so it is not on the wave's list.
    Absent,
    Confirmed,
    Rejected,
    /// It is online, or behind a lost relay, and has not confirmed.
    Silent,
    /// It is intermittent, and has gone to sleep before it confirmed.
    Asleep,
    /// It is steady, and has gone offline. A goodbye is no excuse, since the version may have caused the
    /// reboot.
    Away,
    /// It is ephemeral, and has gone without a goodbye.
    Vanished,
}

/// Where an edge stands in a rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct WaveStanding {
    pub(super) wave: usize,
    pub(super) state: GateState,
}

/// Where the edge stands in the rollout of `version`. `None` if no wave counts it.
///
/// Before the bake, `mark` is `None` and an ack confirms. After it, the ack must have been repeated since
/// that mark.
pub(super) fn wave_standing(
    standing: &Standing,
    version: Version,
    mark: Option<u64>,
) -> Option<WaveStanding> {
    let place = standing.place_in(version)?;
    let state = standing.state(Target { version, rolling_out: true, ..Target::default() });
    let has_confirmed = state == EdgeState::Acked && mark.is_none_or(|mark| standing.repeat_mark >= mark);
    let gate_state = match standing.presence {
        _ if !place.is_listed && !standing.is_in_fleet() => return None,
        _ if !place.is_listed => GateState::Absent,
        _ if state == EdgeState::Failed => GateState::Rejected,
        Presence::Steady if standing.is_offline() => GateState::Away,
        Presence::Ephemeral if standing.is_offline() => GateState::Vanished,
        _ if has_confirmed => GateState::Confirmed,
        _ if standing.is_offline() => GateState::Asleep,
        _ => GateState::Silent,
    };
    Some(WaveStanding { wave: usize::from(place.wave), state: gate_state })
}

/// How many edges of one wave have each [`GateState`].
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Tally {
    pub(super) absent: u64,
    pub(super) confirmed: u64,
    pub(super) rejected: u64,
    pub(super) silent: u64,
    pub(super) asleep: u64,
    pub(super) away: u64,
    pub(super) vanished: u64,
    /// Those on the list that have acked at all.
    pub(super) acked: u64,
    /// Those on the list that are ephemeral and may be running.
    pub(super) ephemeral: u64,
    /// Those that have left the list. They are in none of the states above.
    pub(super) left: u64,
    /// Those that the wave opened with and that the ledger does not show in it. Either the ledger has yet to
    /// note their wave, or they went before it could, or a crash has lost them.
    pub(super) missing: u64,
    /// How many ephemeral edges the wave opened with.
    pub(super) ephemeral_at_first: u64,
}

impl Tally {
    /// The length of the wave's list.
    pub(super) fn listed(&self) -> u64 {
        self.confirmed + self.rejected + self.silent + self.asleep + self.away + self.vanished
    }

    /// How many edges the wave admits. The ephemeral ones count as no fewer than they were at first, so that
    /// a version which kills them cannot shrink its own wave.
    pub(super) fn admitted(&self) -> u64 {
        let lasting = self.listed() - self.ephemeral - self.vanished;
        self.absent + lasting + self.ephemeral.max(self.ephemeral_at_first).max(self.missing)
    }

    /// The edges that have left the list or have vanished.
    pub(super) fn gone(&self) -> u64 {
        self.left + self.vanished
    }

    fn add(&mut self, state: GateState, standing: &Standing, version: Version, edges: u64) {
        let count = match state {
            GateState::Absent => &mut self.absent,
            GateState::Confirmed => &mut self.confirmed,
            GateState::Rejected => &mut self.rejected,
            GateState::Silent => &mut self.silent,
            GateState::Asleep => &mut self.asleep,
            GateState::Away => &mut self.away,
            GateState::Vanished => &mut self.vanished,
        };
        *count += edges;
        if standing.answers.applied() >= version && !standing.is_duplicate {
            self.acked += edges;
        }
        if standing.is_ephemeral() && !matches!(state, GateState::Absent | GateState::Vanished) {
            self.ephemeral += edges;
        }
    }
}

/// A tally for each of the first `waves`.
pub(super) fn tally(entries: &Entries, version: Version, waves: usize, mark: Option<u64>) -> Vec<Tally> {
    let start = |wave| Tally { left: entries.left_wave(version, wave as u8), ..Tally::default() };
    let mut tallies: Vec<_> = (0..waves).map(start).collect();
    for (standing, edges) in entries.groups(version) {
        if let Some(WaveStanding { wave, state }) = wave_standing(&standing, version, mark)
            && let Some(tally) = tallies.get_mut(wave)
        {
            tally.add(state, &standing, version, edges);
        }
    }
    tallies
}

/// Whether `part` is at least `percent` of `whole`.
pub(crate) fn reaches(part: u64, whole: u64, percent: f64) -> bool {
    // Percentages such as 99.9 have no exact binary form, and must not cost an edge more.
    const SLACK: f64 = 1e-6;
    part as f64 * 100.0 + SLACK >= percent * whole as f64 && (part > 0 || whole == 0 || percent == 0.0)
}

/// Whether edges are behind lost relays, or a crash has taken them all from the ledger.
pub(super) fn is_out_of_touch(entries: &Entries) -> bool {
    entries.is_empty() || entries.has_any(|it| it.contact == Contact::Lost)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_comes_during_a_wave_cannot_stand_in_for_an_absent_server() {
        let tally = Tally { absent: 2, confirmed: 1, ephemeral: 1, ..Tally::default() };
        assert_eq!(tally.admitted(), 3);
    }
}
