//! The *watch*: the runs of `--health` that go on after an ack, and what their failures mean.

use std::time::Instant;

use deltafan_core::ValueHash;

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

/// How an ack changes what is watched.
pub(super) enum WatchChange {
    /// The acked version is watched, and this is what it has replaced.
    Begin(Replaced),
    /// Only this many of the oldest versions stay watched. The rest were rolled back, and must never return.
    KeepOldest(usize),
}

pub(super) struct Watch {
    /// `None` if nothing is ever watched, as without `--health` or with `--once`.
    streak: Option<Streak>,
    probation: Probation<Replaced>,
    next_run_at: Instant,
    /// Failures do not count before this time, unless the service has been well since the agent started.
    starting_until: Option<Instant>,
    /// The fingerprint of the content that the service had before the present one.
    previous_content: Option<ValueHash>,
    /// The present content has failed after its watch had ended.
    has_failed_late: bool,
}

impl Watch {
    pub(super) fn new(settings: Option<HealthSettings>, now: Instant) -> Self {
        Self {
            streak: settings.map(Streak::new),
            probation: Probation::new(settings.map(|settings| settings.watch_for).unwrap_or_default()),
            next_run_at: now,
            starting_until: None,
            previous_content: None,
            has_failed_late: false,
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

    pub(super) fn note_late_failure(&mut self) {
        self.has_failed_late = true;
    }

    /// Whether `stack` undoes a version that has yet to pass, or that has failed.
    pub(super) fn is_rollback(&self, applied: &Stack, stack: &Stack) -> bool {
        self.versions_kept_by_rollback(applied, stack).is_some()
    }

    /// Takes a rollback to `stack` that is not acked yet. The next step back then leads to the rollback's content, and
    /// to none of the versions that it undid.
    pub(super) fn note_rollback(&mut self, applied: &Stack, stack: &Stack) {
        if let Some(count) = self.versions_kept_by_rollback(applied, stack) {
            self.probation.keep_oldest(count + 1);
        }
    }

    /// If `stack` is a rollback, how many of the watched versions it leaves standing.
    fn versions_kept_by_rollback(&self, applied: &Stack, stack: &Stack) -> Option<usize> {
        let content = stack.fingerprint();
        if content == applied.fingerprint() {
            return None;
        }
        let has_content =
            |replaced: &Replaced| replaced.stack.has_base() && replaced.stack.fingerprint() == content;
        let undoes_late_failure = self.has_failed_late && self.previous_content == Some(content);
        self.probation.replaced().position(has_content).or(undoes_late_failure.then_some(0))
    }

    /// How the watch will change if `stack` is acked in place of `applied`.
    pub(super) fn plan(&self, applied: Replaced, stack: &Stack, effect: Effect) -> Option<WatchChange> {
        // A repair or a retry leaves the versions as they were.
        let is_new = !applied.stack.differing_from(stack).is_empty();
        if self.streak.is_none() || !is_new || (effect == Effect::Nothing && !self.is_running()) {
            return None;
        }
        Some(match self.versions_kept_by_rollback(&applied.stack, stack) {
            Some(count) => WatchChange::KeepOldest(count),
            None => WatchChange::Begin(applied),
        })
    }

    /// The way back as it will be after `change`.
    pub(super) fn way_back_after(&self, change: &WatchChange) -> Vec<Replaced> {
        let mut way_back = self.way_back();
        match change {
            WatchChange::Begin(replaced) => way_back.push(replaced.clone()),
            WatchChange::KeepOldest(count) => way_back.truncate(*count),
        }
        way_back
    }

    /// Takes an ack, which also means that `--health` has just passed.
    pub(super) fn note_ack(&mut self, change: Option<WatchChange>, now: Instant) {
        self.count(Ok(()), now);
        self.has_failed_late = false;
        match change {
            None => {}
            Some(WatchChange::Begin(replaced)) => {
                self.previous_content = Some(replaced.stack.fingerprint());
                self.probation.begin(replaced, now);
            }
            Some(WatchChange::KeepOldest(count)) => self.probation.keep_oldest(count),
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

    /// Stops watching the newest version, which has failed, and gives what to go back to.
    pub(super) fn fail_newest(&mut self, now: Instant) -> Option<Replaced> {
        self.probation.fail_newest(now)
    }
}
