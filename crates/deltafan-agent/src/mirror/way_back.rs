//! The *way back*: the stacks that the watched versions have replaced, and how they are stored to outlast a restart.
//!
//! The stored steps list the layers' versions at each point since the last stack that passed its watch. Each layer keeps
//! the content of its earlier versions beside its local copy. Both are written before a version is acked, and the steps
//! include that version. So wherever the agent dies, the applied stack is one of the steps, and the steps before it are
//! the way back.

use deltafan_client::Version;
use serde::{Deserialize, Serialize};

use super::Stored;
use super::actions::{Action, ChannelAction, DiskAction};
use super::stack::Stack;

/// What the layers held before a version that is being watched.
#[derive(Clone)]
pub(super) struct Replaced {
    pub(super) stack: Stack,
    /// Whether the directory held exactly that stack, so that it can return without a check.
    pub(super) can_return: bool,
    /// One of its versions was rolled back, and has left the directory.
    pub(super) is_rolled_back: bool,
}

/// One stack of the way back, as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchStep {
    /// One for each layer, or 0 where a layer had none.
    versions: Vec<Version>,
    can_return: bool,
    is_rolled_back: bool,
}

/// The way back that an earlier run of the agent has stored, oldest first.
pub(super) fn load(stored: &Stored) -> Vec<Replaced> {
    let applied_versions = stored.applied.versions();
    let Some(present) = stored.watch.iter().position(|step| step.versions == applied_versions) else {
        return Vec::new();
    };
    stored.watch[..present].iter().map(|step| rebuild(step, stored)).collect()
}

/// A step cannot return if the content of one of its versions has been lost.
fn rebuild(step: &WatchStep, stored: &Stored) -> Replaced {
    let mut stack = stored.applied.clone();
    for layer in stored.applied.ids() {
        let mut kept = stored.earlier[layer.0].iter().chain(stored.applied.get(layer));
        let found = kept.find(|received| Some(&received.version) == step.versions.get(layer.0));
        stack.set(layer, found.cloned());
    }
    let can_return = step.can_return && stack.versions() == step.versions;
    Replaced { stack, can_return, is_rolled_back: step.is_rolled_back }
}

/// The actions that store the way back from `newest`, which is applied or about to be. If `way_back` is empty, they
/// remove all that was stored.
pub(super) fn save(way_back: &[Replaced], newest: &Stack) -> Vec<Action> {
    let mut actions = Vec::new();
    for layer in newest.ids() {
        let mut earlier: Vec<_> =
            way_back.iter().filter_map(|replaced| replaced.stack.get(layer).cloned()).collect();
        earlier.dedup_by_key(|received| received.version);
        // A layer that has not changed since the watch began has all that it needs in its local copy.
        earlier.retain(|received| received.version != newest.version(layer));
        actions.push(Action::Channel(layer, ChannelAction::KeepEarlier(earlier)));
    }
    let step_of = |replaced: &Replaced| WatchStep {
        versions: replaced.stack.versions(),
        can_return: replaced.can_return,
        is_rolled_back: replaced.is_rolled_back,
    };
    let mut steps: Vec<_> = way_back.iter().map(step_of).collect();
    if !steps.is_empty() {
        steps.push(WatchStep { versions: newest.versions(), can_return: true, is_rolled_back: false });
    }
    actions.push(DiskAction::SaveWatch(steps).into());
    actions
}
