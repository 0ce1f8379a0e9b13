//! Starting: the directory and the service go back to the local copies before the agent says anything to a relay.

use tracing::info;

use super::health::AwaitHealth;
use super::reload::Settle;
use super::restore::Restore;
use super::{Next, Task};
use crate::mirror::Stored;
use crate::mirror::actions::{Action, ChannelAction, DiskAction, Failure};
use crate::mirror::context::Context;
use crate::mirror::stack::LayerId;
use crate::mirror::watch::InterruptedWatch;
use crate::mirror::way_back;

pub(in crate::mirror) struct Start {
    phase: Phase,
    has_ever_acked: bool,
    interrupted_watch: InterruptedWatch,
    /// Whether the local copies are what the directory last held, so that they may return without a check.
    is_held: bool,
    /// With `--once`, whether the service is well on the local copies.
    health: Option<Result<(), Failure>>,
}

enum Phase {
    Begin,
    CheckedOwnership,
    Restored,
    Settled,
    AskedHealth,
    Subscribed,
}

impl Start {
    pub(in crate::mirror) fn new(stored: &Stored) -> Self {
        Self {
            phase: Phase::Begin,
            has_ever_acked: stored.has_ever_acked,
            interrupted_watch: InterruptedWatch {
                way_back: way_back::load(stored),
                has_rebooted: stored.has_rebooted,
            },
            is_held: false,
            health: None,
        }
    }

    fn finish(&mut self, context: &mut Context) {
        let interrupted_watch = std::mem::take(&mut self.interrupted_watch);
        // `--once` watches nothing, and leaves a stored watch to the agent that began it.
        let keeps_stored_watch = context.settings.is_once && !interrupted_watch.way_back.is_empty();
        context.watch.resume(interrupted_watch, context.now);
        match self.health.take() {
            Some(Ok(())) => {
                let acks = context.layers.ids().map(|id| Action::Channel(id, ChannelAction::RepeatAck));
                context.actions.attempt(acks);
            }
            Some(Err(failure)) => context.reject_applied(LayerId::BASE, &failure.reason),
            None => {}
        }
        // Saving an empty watch removes the earlier versions, which may hold secrets.
        if !context.watch.is_running() && !keeps_stored_watch {
            context.save_watch();
        }
    }
}

impl Task for Start {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        let applied = context.layers.applied();
        match self.phase {
            Phase::Begin => {
                self.is_held = context.flags.is_held(&applied);
                // The agent can tell foreign files from its own only if it knows what the directory should hold. Where it
                // has never acked anything, that is nothing.
                if (self.is_held || !self.has_ever_acked) && !context.flags.is_unsettled() {
                    context.actions.require([DiskAction::RefuseIfReplaced(applied)]);
                }
                self.phase = Phase::CheckedOwnership;
                Ok(Next::Continue)
            }
            Phase::CheckedOwnership => {
                result?;
                self.phase = Phase::Restored;
                Ok(if self.is_held { Next::call(Restore::to(applied)) } else { Next::Continue })
            }
            Phase::Restored => {
                result?;
                context.is_outdated = !self.is_held && !context.flags.has_undone(&applied);
                context.has_content = self.has_ever_acked;
                self.phase = Phase::Settled;
                let has_good_files = self.has_ever_acked && !context.has_only_first_files();
                Ok(if has_good_files { Next::call(Settle::default()) } else { Next::Continue })
            }
            Phase::Settled => {
                if self.is_held {
                    let restored = !context.comparison.is_equal;
                    info!(version = %applied.version(LayerId::BASE), restored, "starting from the local copy");
                }
                // With `--once` the agent may exit as soon as a relay says that there is nothing new, so it asks now.
                if context.settings.is_once && self.is_held {
                    self.phase = Phase::AskedHealth;
                    return Ok(Next::call(AwaitHealth::of_present_files(applied)));
                }
                self.phase = Phase::Subscribed;
                context.actions.require([Action::Subscribe]);
                Ok(Next::Continue)
            }
            Phase::AskedHealth => {
                self.health = Some(result);
                self.phase = Phase::Subscribed;
                context.actions.require([Action::Subscribe]);
                Ok(Next::Continue)
            }
            Phase::Subscribed => {
                result?;
                self.finish(context);
                Ok(Next::Done)
            }
        }
    }
}
