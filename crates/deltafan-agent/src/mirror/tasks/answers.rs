//! Answering again for a version that is applied. Its ack is repeated only just after `--health` has passed.

use super::go_back::GoBack;
use super::health::AwaitHealth;
use super::restore::Repair;
use super::{Next, Task};
use crate::mirror::actions::Failure;
use crate::mirror::context::Context;
use crate::mirror::stack::LayerId;

/// Repeats a layer's ack now if the service is well, and otherwise once it is. Nobody is waiting for this ack, so an
/// unwell service is no reason for a nack.
pub(in crate::mirror) struct Recheck {
    layer: LayerId,
    has_run_health: bool,
}

impl Recheck {
    pub(in crate::mirror) fn new(layer: LayerId) -> Self {
        Self { layer, has_run_health: false }
    }
}

impl Task for Recheck {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        if !self.has_run_health {
            self.has_run_health = true;
            context.layers[self.layer].owes_ack = true;
            context.run_health(context.present());
            return Ok(Next::Continue);
        }
        if result.is_ok() {
            context.release_what_waited();
        }
        Ok(Next::Done)
    }
}

/// Acks a layer's version again or rejects it, for a rollout's gate or whoever else is waiting.
pub(in crate::mirror) struct Probe {
    phase: Phase,
    layer: LayerId,
}

enum Phase {
    Begin,
    Repaired,
    AskedHealth,
    Answered,
}

impl Probe {
    pub(in crate::mirror) fn new(layer: LayerId) -> Self {
        Self { phase: Phase::Begin, layer }
    }
}

impl Task for Probe {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match (&self.phase, result) {
            // A service that may still be coming up must not fail its version.
            (Phase::Begin, _) if context.watch.is_starting(context.now) => {
                self.phase = Phase::Answered;
                Ok(Next::call(Recheck::new(self.layer)))
            }
            (Phase::Begin, _) => {
                self.phase = Phase::Repaired;
                Ok(if context.flags.is_unsettled() { Next::call(Repair::default()) } else { Next::Continue })
            }
            (Phase::Repaired, _) => {
                self.phase = Phase::AskedHealth;
                Ok(Next::call(AwaitHealth::of_present_files(context.present())))
            }
            (Phase::AskedHealth, Ok(())) => {
                context.layers[self.layer].owes_ack = true;
                context.release_what_waited();
                Ok(Next::Done)
            }
            (Phase::AskedHealth, Err(failure)) if context.watch.is_running() => {
                self.phase = Phase::Answered;
                Ok(Next::call(GoBack::because(failure.reason)))
            }
            (Phase::AskedHealth, Err(failure)) => {
                context.reject_applied(self.layer, &failure.reason);
                Ok(Next::Done)
            }
            (Phase::Answered, _) => Ok(Next::Done),
        }
    }
}
