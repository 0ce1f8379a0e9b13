//! The *watch*: the runs of `--health` that go on after an ack, and what their failures mean.

use std::time::Instant;

use super::actions::Failure;
use super::probation::Probation;
use super::settings::HealthSettings;
use super::stack::Stack;
use super::streak::{Streak, Verdict};
use super::way_back::Replaced;

/// The service may have been restarted along with the agent, and gets this many intervals to come up.
const INTERVALS_AFTER_RESTART: u32 = 10;
const INTERVALS_AFTER_REBOOT: u32 = 120;

/// What an earlier run of the agent was watching.
#[derive(Default)]
pub(super) struct InterruptedWatch {
    /// Oldest first.
    pub(super) way_back: Vec<Replaced>,
    pub(super) has_rebooted: bool,
}

/// What an update has done to the service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Reloaded,
    /// The service had the update's files already.
    Nothing,
}

pub(super) struct Watch {
    /// `None` if nothing is ever watched, as without `--health` or with `--once`.
    streak: Option<Streak>,
    probation: Probation<Replaced>,
    next_run_at: Instant,
    /// Failures do not count before this time, unless the service has been well since the agent started.
    starting_until: Option<Instant>,
}

impl Watch {
    pub(super) fn new(settings: Option<HealthSettings>, now: Instant) -> Self {
        Self {
            streak: settings.map(Streak::new),
            probation: Probation::new(settings.map(|settings| settings.watch_for).unwrap_or_default()),
            next_run_at: now,
            starting_until: None,
        }
    }

    /// Watches the same versions again for the whole of `--health-for`, because nobody saw the time in between.
    pub(super) fn resume(&mut self, interrupted: InterruptedWatch, now: Instant) {
        let Some(streak) = self.streak else { return };
        for replaced in interrupted.way_back {
            self.probation.begin(replaced, now);
        }
        let intervals =
            if interrupted.has_rebooted { INTERVALS_AFTER_REBOOT } else { INTERVALS_AFTER_RESTART };
        self.starting_until = now.checked_add(streak.interval().saturating_mul(intervals));
    }

    pub(super) fn is_running(&self) -> bool {
        self.probation.is_running()
    }

    /// Whether a watched service may still be coming up.
    pub(super) fn is_starting(&self, now: Instant) -> bool {
        self.is_running() && self.starting_until.is_some_and(|until| now < until)
    }

    /// When `--health` is next due. The mirror runs it only if something depends on the result.
    pub(super) fn next_run_at(&self) -> Option<Instant> {
        self.streak.map(|_| self.next_run_at)
    }

    /// What each watched version has replaced, oldest first.
    pub(super) fn way_back(&self) -> Vec<Replaced> {
        self.probation.replaced().cloned().collect()
    }

    /// Marks the steps of the way back that are rolled back, and gives whether any of them was not marked yet.
    pub(super) fn bar_steps(&mut self, is_rolled_back: impl Fn(&Stack) -> bool) -> bool {
        let mut has_changed = false;
        for replaced in self.probation.replaced_mut() {
            if !replaced.is_rolled_back && is_rolled_back(&replaced.stack) {
                replaced.is_rolled_back = true;
                has_changed = true;
            }
        }
        has_changed
    }

    /// Whether `stack` will be watched if it is acked in place of `applied`.
    pub(super) fn will_watch(&self, applied: &Stack, stack: &Stack, effect: Effect) -> bool {
        // A repair or a retry leaves the versions as they were.
        let is_new = !applied.differing_from(stack).is_empty();
        self.streak.is_some() && is_new && (effect == Effect::Reloaded || self.is_running())
    }

    /// Takes an ack, which also means that `--health` has just passed. If the acked stack is to be watched, `replaced` is
    /// what came before it.
    pub(super) fn note_ack(&mut self, replaced: Option<Replaced>, now: Instant) {
        self.count(Ok(()), now);
        if let Some(replaced) = replaced {
            self.probation.begin(replaced, now);
        }
    }

    /// Takes the result of a run of `--health`. Failures count only while a watched version could be to blame.
    pub(super) fn count(&mut self, result: Result<(), Failure>, now: Instant) -> Verdict {
        let counts = result.is_ok() || (self.is_running() && !self.is_starting(now));
        let Some(streak) = &mut self.streak else { return Verdict::Undecided };
        if !counts {
            self.next_run_at = now + 2 * streak.interval();
            return Verdict::Undecided;
        }
        let verdict = streak.count(result);
        self.next_run_at = now + streak.pause();
        self.starting_until = None;
        verdict
    }

    /// Stops watching the versions whose time is up, and gives whether there were any.
    pub(super) fn end_passed(&mut self, now: Instant) -> bool {
        let watched_before = self.probation.replaced().count();
        self.probation.end_passed(now);
        self.probation.replaced().count() < watched_before
    }

    /// Stops watching the newest version, which has failed, and gives what to go back to. Steps that were rolled back are
    /// passed over, if there is a step before them that can return.
    pub(super) fn fail_newest(&mut self, now: Instant) -> Option<Replaced> {
        let way_back = self.way_back();
        if let Some(place) = way_back.iter().rposition(|replaced| !replaced.is_rolled_back)
            && way_back[place].can_return
        {
            self.probation.keep_oldest(place + 1);
        }
        self.probation.fail_newest(now)
    }
}
