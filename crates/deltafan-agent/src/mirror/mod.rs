//! The decisions that keep a directory equal to a channel and its overlays. There is no file, command or clock here.
//!
//! A [`Mirror`] is given [`Input`]s, and says which [`Action`] to perform next. Its caller performs one action at a time
//! and gives back the [`Reply`]. The agent's `driver` does that with a real disk, and the simulation with a model of one.
//! None of this is a stable API.
//!
//! Two rules shape the decisions. The mirror never puts into service a version that it knows to be withdrawn, and it
//! never acks for a service that it knows to be unwell.
//!
//! | file | holds |
//! | --- | --- |
//! | `actions.rs` | All that the mirror can ask for. |
//! | `tasks/` | The procedures, such as installing a version or going back from one. Start with `install.rs`. |
//! | `context.rs` | The state that tasks work on, which is made of the parts below. |
//! | `layers.rs`, `stack.rs` | What each channel has applied, and what it offers. |
//! | `in_place.rs`, `rollbacks.rs` | What the directory holds, and how rolled-back versions are kept out of it. |
//! | `flags.rs`, `interrupted_reloads.rs` | What the agent notes on disk, so that it can recover from a crash. |
//! | `watch.rs`, `probation.rs`, `streak.rs`, `way_back.rs` | How `--health` watches a version after its ack. |
//! | `blame.rs` | The order in which to try the updates of several channels. |
//! | `disk_retry.rs` | When to try again after the disk has failed. |
//! | `queue.rs` | The actions that wait to be performed. |

mod actions;
mod blame;
mod context;
mod disk_retry;
mod flags;
mod in_place;
mod interrupted_reloads;
mod layers;
mod probation;
mod queue;
mod rollbacks;
mod settings;
mod stack;
mod streak;
mod tasks;
#[cfg(test)]
mod tests;
mod watch;
mod way_back;

use std::collections::VecDeque;
use std::time::Instant;

use deltafan_client::{Manifest, Occasion, Received, RolledBack};
use tracing::warn;

pub use self::actions::{
    Action, ChannelAction, Command, Comparison, DiskAction, Failure, FailureKind, Reply,
};
use self::context::Context;
pub use self::layers::Offer;
use self::layers::Retry;
use self::queue::OnFailure;
pub use self::settings::{HealthSettings, Settings};
pub use self::stack::{LayerId, Stack};
use self::tasks::{Audit, Choose, Next, Probe, Recheck, Repair, Start, Task, WatchHealth};
pub use self::way_back::WatchStep;

/// What an earlier run of the agent has left on disk.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The versions in the layers' local copies.
    pub applied: Stack,
    /// For each layer, the versions of its last [`ChannelAction::KeepEarlier`].
    pub earlier: Vec<Vec<Received<Manifest>>>,
    /// The steps of the last [`DiskAction::SaveWatch`].
    pub watch: Vec<WatchStep>,
    /// Whether the machine has rebooted since those steps were saved.
    pub has_rebooted: bool,
    /// The flags that are raised. Names that are not the mirror's are ignored.
    pub flags: Vec<String>,
    /// Whether the base has a local copy, even a damaged or empty one.
    pub has_ever_acked: bool,
}

/// Something that the mirror has to deal with.
#[derive(Clone, Debug)]
pub enum Input {
    /// A layer has a version to apply. Ask [`Mirror::wants`] first.
    Update(LayerId, Offer),
    /// A layer's ack should be repeated, because the connection is new or a later version was taken back.
    Recheck(LayerId),
    /// The center is waiting for a fresh answer to a layer's applied version.
    Probe(LayerId),
    /// The center asks what the directory really holds.
    Audit(LayerId),
    /// The client found no room on the disk for a large value.
    DiskFull,
    /// The layers on which a relay says that nothing is published.
    Unpublished(Vec<LayerId>),
    /// [`Mirror::deadline`] has passed.
    Deadline,
}

/// The state machine of one `--dir`.
pub struct Mirror {
    context: Context,
    /// The task that is under way is the last. Each of the others waits for the one after it.
    running: Vec<Box<dyn Task>>,
    /// The tasks that inputs have asked for, oldest first.
    waiting: VecDeque<Box<dyn Task>>,
    /// What the task that is under way will be told when it next advances.
    result: Result<(), Failure>,
    is_leaving: bool,
    has_warned_of_unpublished_base: bool,
}

impl Mirror {
    /// The first actions bring the directory back to what was stored, and then subscribe.
    pub fn new(settings: Settings, stored: Stored, now: Instant) -> Self {
        Self {
            running: vec![Box::new(Start::new(&stored))],
            context: Context::new(settings, stored, now),
            waiting: VecDeque::new(),
            result: Ok(()),
            is_leaving: false,
            has_warned_of_unpublished_base: false,
        }
    }

    /// The action to perform now, after which [`Self::take_reply`] must be called. `None` means that the mirror is idle
    /// until the next input.
    pub fn next_action(&mut self, now: Instant) -> Option<Action> {
        self.context.now = now;
        loop {
            if let Some(action) = self.context.actions.first() {
                return Some(action.clone());
            }
            let Some(mut task) = self.running.pop().or_else(|| self.next_task()) else {
                self.context.in_place.forget_comparison();
                return None;
            };
            let result = std::mem::replace(&mut self.result, Ok(()));
            match task.advance(&mut self.context, result) {
                Ok(Next::Continue) => self.running.push(task),
                Ok(Next::Call(inner)) => self.running.extend([task, inner]),
                Ok(Next::Done) => {}
                Err(failure) if self.running.is_empty() => return Some(Action::Exit(failure.reason)),
                Err(failure) => self.result = Err(failure),
            }
        }
    }

    fn next_task(&mut self) -> Option<Box<dyn Task>> {
        if let Some(task) = self.waiting.pop_front() {
            return Some(task);
        }
        let should_choose = std::mem::take(&mut self.context.should_choose) && !self.is_leaving;
        if should_choose { Some(Box::new(Choose::default())) } else { None }
    }

    /// Takes the reply to the action that [`Self::next_action`] last gave.
    pub fn take_reply(&mut self, reply: Reply) {
        let Some(action) = self.context.actions.pop() else { return };
        self.context.record(action, &reply);
        if let Reply::Failed(failure) = reply {
            match self.context.actions.abandon() {
                OnFailure::Log => warn!("{}", failure.reason),
                OnFailure::TellTask => self.result = Err(failure),
            }
        }
    }

    /// Takes all that a layer's subscription knows to be rolled back. Call it before each [`Self::next_action`], since a
    /// rollback matters from the moment it is heard of, even during another update.
    pub fn take_rolled_back(&mut self, layer: LayerId, rolled_back: RolledBack) {
        self.context.layers[layer].rolled_back = rolled_back;
    }

    /// Whether an update that comes on this occasion is worth trying.
    pub fn wants(&self, layer: LayerId, occasion: Occasion) -> bool {
        if occasion != Occasion::Repeated {
            return true;
        }
        // An overlay that has failed on a working service would only disturb that service again.
        let is_left_out = layer != LayerId::BASE
            && self.context.layers[layer].applied.is_none()
            && !self.context.layers[layer].has_newest_failed_on_disk
            && !self.context.is_outdated;
        !self.context.settings.is_once && !is_left_out
    }

    /// Takes an input while the mirror is idle. Updates that are given before the next action are tried together.
    pub fn take_input(&mut self, input: Input, now: Instant) {
        self.context.now = now;
        self.context.should_choose = true;
        match input {
            Input::Update(layer, offer) => self.take_update(layer, offer),
            Input::Recheck(layer) => self.waiting.push_back(Box::new(Recheck::new(layer))),
            Input::Probe(layer) => self.waiting.push_back(Box::new(Probe::new(layer))),
            Input::Audit(layer) => self.waiting.push_back(Box::new(Audit::new(layer))),
            Input::DiskFull => self.context.actions.attempt([DiskAction::DropChecked]),
            Input::Unpublished(layers) => self.take_unpublished(&layers),
            Input::Deadline => self.take_deadline(now),
        }
    }

    fn take_update(&mut self, id: LayerId, offer: Offer) {
        let context = &mut self.context;
        let is_deletion = offer.received.deleted;
        let may_have_erased_values = is_deletion || offer.is_snapshot;
        let layer = &mut context.layers[id];
        let has_files = layer.applied.as_ref().is_some_and(|applied| !applied.content.is_empty());
        layer.pending = Some(offer);
        layer.is_deleted = is_deletion
            && context.settings.keeps_files_of_deleted_channels
            && (id == LayerId::BASE || has_files);
        if layer.is_deleted {
            let reason = "the channel was deleted, and this agent keeps its files (see --on-delete)";
            context.reject(id, reason, Retry::Never);
            // No later choice may pick the deletion up again.
            context.layers[id].forget_offers();
        }
        if may_have_erased_values {
            context.actions.attempt([DiskAction::DropChecked]);
        }
        if context.layers[LayerId::BASE].applied.is_none() {
            context.layers.retry_rejected();
        }
    }

    fn take_unpublished(&mut self, unpublished: &[LayerId]) {
        for id in self.context.layers.ids() {
            self.context.layers[id].is_unpublished = unpublished.contains(&id);
        }
        if self.is_outdated() && unpublished.contains(&LayerId::BASE) && !self.has_warned_of_unpublished_base
        {
            self.has_warned_of_unpublished_base = true;
            warn!(
                "nothing is published on this channel, so the agent has nothing to apply; is the name right?"
            );
        }
    }

    fn take_deadline(&mut self, now: Instant) {
        if self.health_deadline().is_some_and(|at| at <= now) {
            self.waiting.push_back(Box::new(WatchHealth::default()));
        }
        if self.context.repair_retry.take_due(now) {
            self.waiting.push_back(Box::new(Repair::default()));
        }
        if self.context.disk_retry.take_due(now) {
            self.context.layers.retry_rejected();
        }
    }

    /// When an idle mirror needs an [`Input::Deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        let Context { disk_retry, repair_retry, .. } = &self.context;
        [self.health_deadline(), disk_retry.deadline(), repair_retry.deadline()].into_iter().flatten().min()
    }

    /// When to run `--health` next, if anything depends on its result.
    fn health_deadline(&self) -> Option<Instant> {
        let Context { watch, layers, .. } = &self.context;
        let is_needed = watch.is_running()
            || layers.iter().any(|layer| layer.retry == Retry::WhenWell)
            || layers.ids().any(|id| self.context.is_ack_due(id));
        watch.next_run_at().filter(|_| is_needed)
    }

    /// Lets the mirror finish what is under way, and begin no other update.
    pub fn leave(&mut self) {
        self.is_leaving = true;
    }

    /// Whether the directory holds something other than the applied versions, as it does after a change of its channels.
    pub fn is_outdated(&self) -> bool {
        self.context.is_outdated
    }

    /// Whether the directory has been given a version that `--check` has passed.
    pub fn has_content(&self) -> bool {
        self.context.has_content
    }
}
