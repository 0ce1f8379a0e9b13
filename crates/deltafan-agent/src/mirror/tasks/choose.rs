//! Choosing among the layers' offers: the best set that works is applied, and an offer that fails alone is rejected.

use std::collections::VecDeque;

use super::install::Install;
use super::{Next, Task};
use crate::mirror::actions::{DiskAction, Failure, FailureKind};
use crate::mirror::blame::Candidates;
use crate::mirror::context::Context;
use crate::mirror::layers::Retry;
use crate::mirror::stack::LayerId;

/// While a service refuses its first files, the agent leaves overlays out only once in this many tries. More often the
/// cause is that the service has yet to start, and then it should start with all of them.
const TRIES_PER_SEARCH: u32 = 4;

#[derive(Default)]
pub(in crate::mirror) struct Choose {
    candidates: Candidates,
    untried: VecDeque<Vec<LayerId>>,
    /// The choice that is being installed. `None` before the first.
    trying: Option<Vec<LayerId>>,
    failed: Vec<FailedChoice>,
}

struct FailedChoice {
    layers: Vec<LayerId>,
    failure: Failure,
}

impl Task for Choose {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        let Some(layers) = self.trying.take() else { return Ok(self.begin(context)) };
        match result {
            Ok(()) => {
                context.is_outdated = false;
                context.first_failures = 0;
                context.disk_retry.cancel();
                context.layers.retry_rejected();
                context.should_choose = true;
            }
            Err(failure) if failure.kind == FailureKind::Withdrawn => {
                context.layers.forget_rolled_back_offers();
                context.should_choose = true;
            }
            Err(failure) if failure.kind == FailureKind::Disk => {
                for id in &self.candidates.pending {
                    context.reject(*id, &failure.reason, Retry::AfterDiskFailure);
                }
                context.disk_retry.note_failure(context.now);
                context.actions.attempt([DiskAction::DropChecked]);
            }
            Err(failure) => {
                self.failed.push(FailedChoice { layers, failure });
                if context.has_left_first_files && !searches_for_a_bad_overlay(context) {
                    self.untried.clear();
                }
                return Ok(self.try_next(context));
            }
        }
        Ok(Next::Done)
    }
}

impl Choose {
    fn begin(&mut self, context: &mut Context) -> Next {
        // An ack may have waited for its files to be in service. With `--health`, the next run of that releases it.
        if context.settings.health.is_none() {
            context.release_what_waited();
        }
        if context.bar_rolled_back_steps(&context.layers.applied()) {
            context.save_watch();
        }
        if context.undone_layers().into_iter().any(|id| context.layers[id].is_deleted) {
            let reason = "another layer's channel was deleted, and its last acked version was rolled back; publish on it again";
            for id in context.layers.ids() {
                context.reject(id, reason, Retry::AfterAnyChange);
            }
            return Next::Done;
        }
        if !has_heard_enough(context) {
            return Next::Done;
        }
        let layers = &context.layers;
        let pending = layers.ids_where(|layer| layer.pending.is_some());
        self.candidates = Candidates {
            rollbacks: layers.rolled_back_in(&layers.applied(), &layers.with_offers_of(&pending)),
            pending,
            rejected: layers.ids_where(|layer| layer.pending.is_none() && layer.rejected.is_some()),
            needs_base: layers[LayerId::BASE].applied.is_none(),
            is_outdated: context.is_outdated,
        };
        self.untried = self.candidates.choices().into();
        context.has_left_first_files = false;
        self.try_next(context)
    }

    fn try_next(&mut self, context: &mut Context) -> Next {
        if let Some(choice) = self.untried.pop_front() {
            let install = Install::new(context, &choice);
            self.trying = Some(choice);
            return Next::call(install);
        }
        if let Some(first) = self.failed.first() {
            if self.candidates.needs_base {
                blame_first_files(context, first);
            } else {
                self.blame_each_alone(context);
            }
            if !context.layers.iter().any(|layer| layer.retry == Retry::AfterDiskFailure) {
                context.disk_retry.cancel();
            }
        }
        Next::Done
    }

    fn blame_each_alone(&self, context: &mut Context) {
        for FailedChoice { layers, failure } in &self.failed {
            match layers[..] {
                [id] => {
                    let retry = match failure.kind {
                        FailureKind::Check => Retry::AfterAnyChange,
                        FailureKind::Unwell => Retry::WhenWell,
                        _ => Retry::Never,
                    };
                    context.reject(id, &failure.reason, retry);
                }
                // The applied versions fail by themselves, as when the service needs an overlay that is no longer
                // followed. Only the base is left to tell the center so.
                [] if self.failed.len() == 1 => {
                    return context.take_back(LayerId::BASE, &failure.reason, None);
                }
                _ => {}
            }
        }
        context.is_outdated = false;
    }
}

/// Whether the mirror knows enough of every layer to choose.
fn has_heard_enough(context: &Context) -> bool {
    let layers = &context.layers;
    // After a restart, a version that was rolled back must not return only because its rollback has yet to come again.
    let awaits_rollback = context.undone_layers().into_iter().any(|id| layers[id].newest_offer().is_none());
    // A service must not be given the base alone only because an overlay is a moment late.
    let awaits_layer = context.is_outdated && !layers.iter().all(|layer| layer.is_known());
    !awaits_rollback && !awaits_layer
}

fn searches_for_a_bad_overlay(context: &Context) -> bool {
    context.settings.is_once || (context.first_failures + 1).is_multiple_of(TRIES_PER_SEARCH)
}

/// No overlay can be tried without the base, so at first only the base is rejected. From the second failure on the
/// overlays are rejected too, which makes the client offer their fallbacks.
fn blame_first_files(context: &mut Context, everything: &FailedChoice) {
    context.first_failures += 1;
    let blames_overlays = context.first_failures > 1 || context.settings.is_once;
    for id in &everything.layers {
        if *id == LayerId::BASE || blames_overlays {
            context.reject(*id, &everything.failure.reason, Retry::AfterAnyChange);
        }
    }
}
