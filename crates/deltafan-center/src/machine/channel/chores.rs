//! The writes that a channel makes of its own accord.
//!
//! Each is derived from the channel's state, so one that fails to commit simply comes due again.

use std::time::{Duration, Instant};

use deltafan_api::Refusal;

use super::{Channel, Record, Task};
use crate::machine::context::Context;
use crate::machine::time::earliest;

/// The author of versions that no token asked for.
pub(crate) const CENTER_AS_AUTHOR: &str = "center";
const REST: Duration = Duration::from_secs(1);

impl Channel {
    pub(super) fn chore_deadline(&self, context: &Context) -> Option<Instant> {
        // A chore that is under way ends in a commit or a job, which gives the channel its next turn.
        let is_queued =
            self.pipeline.as_ref().is_some_and(|pipeline| pipeline.has_chore || pipeline.drafting.is_some());
        if is_queued {
            return None;
        }
        let now = context.now;
        let is_urgent = self.foreign > self.tip().record.diverged || self.has_wave_verdict();
        let due = earliest([
            is_urgent.then_some(now.instant),
            self.next_expiry().map(|at| now.instant_of(at)),
            self.receipts.sweep_at(&context.settings).map(|at| now.instant_of(at)),
        ])?;
        Some(self.chores_resume_at.map_or(due, |resume| due.max(resume)))
    }

    pub(super) fn queue_chore(&mut self, context: &Context) {
        if context.now.has_reached(self.chore_deadline(context)) {
            let pipeline = self.pipeline();
            pipeline.has_chore = true;
            pipeline.queue.push_back(Task::Chore);
        }
    }

    /// Starts the most pressing chore that is still due.
    pub(super) fn begin_chore(&mut self, context: &mut Context) -> Result<(), Refusal> {
        self.pipeline().has_chore = false;
        let now = context.now;
        if self.chores_resume_at.is_some_and(|resume| now.instant < resume) {
            return Ok(());
        }
        if self.has_wave_verdict() {
            return self.act_on_wave_verdict(context);
        }
        if self.next_expiry().is_some_and(|at| at <= now.wall_ms()) {
            return self.begin_expiry(context);
        }
        // Any commit drops the idempotency keys that have run out.
        let has_stale_receipts =
            self.receipts.sweep_at(&context.settings).is_some_and(|at| at <= now.wall_ms());
        if has_stale_receipts || self.foreign > self.head.record.diverged {
            self.stage_record(Record { diverged: self.foreign, ..self.head.record.clone() });
        }
        Ok(())
    }

    pub(super) fn rest_from_chores(&mut self, context: &Context) {
        self.chores_resume_at = Some(context.now.after(REST));
    }
}
