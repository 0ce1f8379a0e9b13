//! When `--health` runs after an ack, and what its failures mean.

use std::time::{Duration, Instant};

use deltafan_core::ValueHash;
use tracing::warn;

use super::health::Streak;
use super::layers::{Layers, Stack};
use super::probation::Probation;
use super::service::Service;
use super::stored_watch::{self, Replaced, StoredWatch};

/// The service may have been restarted along with the agent, and gets this many intervals to come up.
const INTERVALS_AFTER_RESTART: u32 = 10;
const INTERVALS_AFTER_REBOOT: u32 = 120;

/// What an update has done to the service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Reloaded,
    /// Its content was in use already.
    Nothing,
}

pub(super) struct Watch {
    /// `None` if nothing is ever watched, as without `--health`.
    streak: Option<Streak>,
    probation: Probation<Replaced>,
    next_run_at: Instant,
    /// Failures do not count until then, unless the service has been well since the agent started.
    starting_until: Option<Instant>,
    /// The fingerprint of the content that the service had before the present one.
    previous_content: Option<ValueHash>,
    /// The present content has failed after its watch had ended.
    has_failed_late: bool,
}

/// How an ack changes what is watched.
pub(super) enum Change {
    None,
    Begin(Replaced),
    /// The versions after the oldest so many were rolled back, and must never return.
    KeepOldest(usize),
}

impl Watch {
    /// What was being watched is watched for the whole `length` again, since nobody saw the time in between.
    pub(super) fn resume(streak: Option<Streak>, length: Duration, stored: StoredWatch) -> Self {
        let now = Instant::now();
        let mut probation = Probation::new(length);
        let mut starting_until = None;
        if let Some(streak) = streak {
            stored.replaced.into_iter().for_each(|replaced| probation.begin(replaced, now));
            let intervals =
                if stored.has_rebooted { INTERVALS_AFTER_REBOOT } else { INTERVALS_AFTER_RESTART };
            starting_until = now.checked_add(streak.interval().saturating_mul(intervals));
        }
        Self {
            streak,
            probation,
            next_run_at: now,
            starting_until,
            previous_content: None,
            has_failed_late: false,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.probation.is_running()
    }

    /// Whether the service may still be coming up.
    pub(super) fn is_starting(&self) -> bool {
        self.is_running() && self.starting_until.is_some_and(|until| Instant::now() < until)
    }

    /// When to run `--health`, if there is any reason to.
    pub(super) fn next_run_at(&self) -> Option<Instant> {
        self.streak.map(|_| self.next_run_at)
    }

    pub(super) fn note_late_failure(&mut self) {
        self.has_failed_late = true;
    }

    /// Whether `stack` undoes a version that has yet to pass, or that has failed.
    pub(super) fn is_rollback(&self, applied: &Stack, stack: &Stack) -> bool {
        self.versions_kept_by_rollback(applied, stack).is_some()
    }

    /// Follows a rollback to `stack` that is not acked yet. The next step back then leads to its content, and to none
    /// of the versions that it undid.
    pub(super) async fn note_rollback(&mut self, service: &Service, layers: &Layers, stack: &Stack) {
        if let Some(count) = self.versions_kept_by_rollback(&layers.applied(), stack) {
            self.probation.keep_oldest(count + 1);
            self.save(service, layers).await;
        }
    }

    /// If `stack` is a rollback, how many of the watched versions it leaves standing.
    fn versions_kept_by_rollback(&self, applied: &Stack, stack: &Stack) -> Option<usize> {
        let content = stack.fingerprint();
        if content == applied.fingerprint() {
            return None;
        }
        let undoes_late_failure = self.has_failed_late && self.previous_content == Some(content);
        let has_content =
            |replaced: &Replaced| replaced.can_return && replaced.stack.fingerprint() == content;
        self.probation.replaced().position(has_content).or(undoes_late_failure.then_some(0))
    }

    /// Stores the way back from `stack`, which is about to be acked. Give the result to [`Self::on_acked`].
    pub(super) async fn prepare(
        &self,
        service: &Service,
        layers: &Layers,
        stack: &Stack,
        effect: Effect,
    ) -> anyhow::Result<Change> {
        let before = layers.applied();
        // A repair, or a retry, leaves the versions as they were.
        let is_new = !before.differing_from(stack).is_empty();
        if self.streak.is_none() || !is_new || (effect == Effect::Nothing && !self.is_running()) {
            return Ok(Change::None);
        }
        let mut way_back: Vec<_> = self.probation.replaced().cloned().collect();
        let change = match self.versions_kept_by_rollback(&before, stack) {
            Some(count) => {
                way_back.truncate(count);
                Change::KeepOldest(count)
            }
            None => {
                let replaced = Replaced { can_return: service.holds(&before), stack: before };
                way_back.push(replaced.clone());
                Change::Begin(replaced)
            }
        };
        stored_watch::save(service, layers, &way_back, stack).await?;
        Ok(change)
    }

    /// Follows an ack, and so a run of `--health` that has passed.
    pub(super) fn on_acked(&mut self, change: Change) {
        self.count(Ok(()));
        self.has_failed_late = false;
        match change {
            Change::None => {}
            Change::Begin(replaced) => {
                self.previous_content = Some(replaced.stack.fingerprint());
                self.probation.begin(replaced, Instant::now());
            }
            Change::KeepOldest(count) => self.probation.keep_oldest(count),
        }
    }

    /// Takes the outcome of a run. Gives a pass at once, and a failure once a watched version is to blame.
    pub(super) fn count(&mut self, outcome: anyhow::Result<()>) -> Option<anyhow::Result<()>> {
        let counts = outcome.is_ok() || (self.is_running() && !self.is_starting());
        let streak = self.streak.as_mut()?;
        if !counts {
            self.next_run_at = Instant::now() + 2 * streak.interval();
            return None;
        }
        self.starting_until = None;
        let verdict = streak.note(outcome);
        self.next_run_at = Instant::now() + streak.pause();
        verdict
    }

    /// Ends the watch of the versions whose time is up.
    pub(super) async fn on_healthy(&mut self, service: &Service, layers: &Layers) {
        let watched_before = self.probation.replaced().count();
        self.probation.on_healthy(Instant::now());
        if self.probation.replaced().count() < watched_before {
            self.save(service, layers).await;
        }
    }

    /// Gives what to go back to. Call [`Self::save`] once that is done.
    pub(super) fn on_unhealthy(&mut self) -> Option<Replaced> {
        self.probation.on_unhealthy(Instant::now())
    }

    /// If this fails, the disk has more steps than are needed, which only makes a later run watch for longer.
    pub(super) async fn save(&self, service: &Service, layers: &Layers) {
        let way_back: Vec<_> = self.probation.replaced().cloned().collect();
        if let Err(error) = stored_watch::save(service, layers, &way_back, &layers.applied()).await {
            warn!("{error:#}");
        }
    }
}
