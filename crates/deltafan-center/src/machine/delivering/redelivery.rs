//! Probing edges that stay pending, less and less often, and at last giving up on them.

use std::time::{Duration, Instant};

use deltafan_api::EdgeState;
use deltafan_core::Version;

use crate::machine::counting::ledger::{Entries, EntryId, Pass, Standing, give_up};
use crate::machine::delivering::relays::RelayId;
use crate::machine::delivering::version_ages::VersionAges;
use crate::machine::publishing::log::Record;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, earliest, later};

/// A channel's edges are looked over at most this many times in each `redeliver_after`.
const PASSES: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct Redelivery {
    /// Versions become overdue `redeliver_after` after their publish.
    overdue: VersionAges,
    pass: Pass,
    next_pass_at: Option<Instant>,
}

/// One slice of the edges that are overdue.
#[derive(Debug, Default)]
pub(crate) struct Silent {
    pub(crate) to_probe: Vec<EntryId>,
    pub(crate) given_up: Vec<EntryId>,
}

impl Redelivery {
    pub(crate) fn note_version(&mut self, version: Version, settings: &Settings, now: Now) {
        self.overdue.push(version, settings.redeliver_after, now);
    }

    /// Schedules another look at the edges, because one of them may have become pending for an old version.
    pub(crate) fn watch(&mut self, settings: &Settings, now: Now) {
        self.look_again(now.after(settings.redeliver_after));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.next_pass_at, self.overdue.deadline()])
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.pass.is_running()
    }

    pub(crate) fn is_due(&self, now: Now) -> bool {
        self.is_busy() || now.has_reached(self.deadline())
    }

    /// Looks over one slice of the edges. `confirmed_by` gives the newest version that a relay holds.
    pub(crate) fn advance(
        &mut self,
        record: &Record,
        entries: &mut Entries,
        confirmed_by: impl Fn(RelayId) -> Version,
        settings: &Settings,
        now: Now,
    ) -> Silent {
        if self.overdue.advance(now) {
            self.look_again(now.instant);
        }
        let overdue = self.overdue.aged();
        let first_wait = settings.redeliver_after;
        let oldest_owed = overdue.min(record.stable().version);
        // An edge that a rollout holds back owes an answer only to the version before.
        let owed =
            |standing: &Standing| if standing.place_in(overdue).is_some() { overdue } else { oldest_owed };
        let is_silent = |standing: &Standing| {
            // An id that two machines use counts as pending even once it has answered. No probe would change that, so
            // only its answers are judged here.
            let by_its_answers = Standing { is_duplicate: false, ..*standing };
            standing.is_online() && by_its_answers.state(record.target(owed(standing))) == EdgeState::Pending
        };
        if !self.is_busy()
            && self.next_pass_at.take_if(|at| *at <= now.instant).is_some()
            && entries.groups(oldest_owed).any(|(standing, _)| is_silent(&standing))
        {
            self.pass = Pass::start();
        }

        let mut silent = Silent::default();
        let soonest = now.after((first_wait / PASSES).max(Duration::from_millis(1)));
        let slice = entries.step(&mut self.pass, settings.slice_edges, is_silent);
        for entry in slice.into_iter().filter_map(|id| entries.get(id)) {
            let tries = entry.ignored_probes();
            let due = later(entry.quiet_since(), backoff(first_wait, tries));
            if due > now.instant {
                self.look_again(due.max(soonest));
            } else if confirmed_by(entry.standing.relay) < owed(entry.standing) {
                // The version is still on its way to the relay, so the edge is not to blame.
                self.watch(settings, now);
            } else if tries < settings.redeliver_tries {
                silent.to_probe.push(entry.id);
                self.look_again(now.after(backoff(first_wait, tries + 1)));
            } else {
                silent.given_up.push(entry.id);
            }
        }
        entries.count_probe(&silent.to_probe, now.instant);
        give_up(entries, &silent.given_up, owed, record.is_of_messages());
        silent
    }

    fn look_again(&mut self, at: Instant) {
        self.next_pass_at = earliest([self.next_pass_at, Some(at)]);
    }
}

/// The wait after `tries` probes. It doubles with each.
fn backoff(first_wait: Duration, tries: u8) -> Duration {
    first_wait.saturating_mul(2_u32.saturating_pow(tries.into()))
}
