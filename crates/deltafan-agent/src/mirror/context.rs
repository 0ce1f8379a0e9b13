//! The state that every task works on, and the changes to it that several tasks make.

use std::time::Instant;

use deltafan_client::{Manifest, Occasion, Received, Version};
use tracing::{info, warn};

use super::Stored;
use super::actions::{Action, ChannelAction, Command, Comparison, DiskAction, Reply};
use super::disk_retry::DiskRetry;
use super::flags::Flags;
use super::in_place::InPlace;
use super::interrupted_reloads::StackName;
use super::layers::{Layers, Retry};
use super::queue::ActionQueue;
use super::settings::Settings;
use super::stack::{LayerId, Stack};
use super::watch::Watch;
use super::way_back;

pub(super) struct Context {
    pub(super) settings: Settings,
    /// The time that the mirror was last given.
    pub(super) now: Instant,
    pub(super) actions: ActionQueue,
    pub(super) layers: Layers,
    pub(super) flags: Flags,
    pub(super) watch: Watch,
    /// When to try the offers again that the disk has kept from working.
    pub(super) disk_retry: DiskRetry,
    /// When to try again to put the directory right, after the disk has refused that.
    pub(super) repair_retry: DiskRetry,
    /// A commit or an undo that has failed. Until it is made, the directory may be a mixture, or may yet change.
    unfinished_switch: Option<DiskAction>,
    /// The stack that was last tried. An interrupted reload counts against it, even one that goes back from it.
    pub(super) last_tried: Option<StackName>,
    /// What the last [`DiskAction::Compare`] found.
    pub(super) comparison: Comparison,
    pub(super) in_place: InPlace,
    /// The versions for which `--reload` has last passed, since the agent started.
    pub(super) reloaded: Option<Vec<Version>>,
    /// Something has happened since the mirror last looked for updates to try.
    pub(super) should_choose: bool,
    /// The directory holds something other than the applied versions.
    pub(super) is_outdated: bool,
    /// The directory has been given a version that `--check` has passed.
    pub(super) has_content: bool,
    /// How many times in a row every choice has failed while the base has had nothing applied.
    pub(super) first_failures: u32,
    /// One of the present choices has left its files in a new directory, though the service has not accepted them.
    pub(super) has_left_first_files: bool,
}

impl Context {
    pub(super) fn new(settings: Settings, stored: Stored, now: Instant) -> Self {
        let flags = Flags::new(&settings, stored.flags);
        Self {
            now,
            actions: ActionQueue::default(),
            layers: Layers::new(&settings.channels, &stored.applied),
            last_tried: StackName::most_interrupted(&flags),
            flags,
            watch: Watch::new(settings.health.filter(|_| !settings.is_once), now),
            disk_retry: DiskRetry::default(),
            repair_retry: DiskRetry::default(),
            unfinished_switch: None,
            comparison: Comparison::default(),
            in_place: InPlace::default(),
            reloaded: None,
            should_choose: false,
            is_outdated: true,
            has_content: false,
            first_failures: 0,
            has_left_first_files: false,
            settings,
        }
    }

    /// Brings the state up to date with an action that has ended.
    pub(super) fn record(&mut self, action: Action, reply: &Reply) {
        if let Action::Disk(action) = &action {
            self.in_place.record(action, reply);
        }
        match (action, reply) {
            (_, Reply::Compared(comparison)) => self.comparison = *comparison,
            (Action::Disk(DiskAction::Commit | DiskAction::Undo), Reply::Done) => {
                self.unfinished_switch = None
            }
            (Action::Disk(end @ (DiskAction::Commit | DiskAction::Undo)), Reply::Failed(_)) => {
                self.unfinished_switch = Some(end);
                self.repair_retry.note_failure(self.now);
            }
            (Action::Run(Command::Reload, stack), _) => {
                self.reloaded = matches!(reply, Reply::Done).then(|| stack.versions());
            }
            (Action::Disk(DiskAction::RaiseFlag(flag)), Reply::Done) => self.flags.note_raised(flag),
            (Action::Disk(DiskAction::LowerFlag(flag)), Reply::Done) => self.flags.note_lowered(&flag),
            (Action::Channel(id, ChannelAction::Ack(received)), Reply::Done) => self.record_ack(id, received),
            (Action::Channel(id, ChannelAction::TakeBack { restored, .. }), Reply::Done) => {
                self.layers[id].saved = restored.map_or(Version::ZERO, |received| received.version);
            }
            (Action::Channel(id, ChannelAction::SkipIfWithdrawn), Reply::Failed(_)) => self.record_skip(id),
            _ => {}
        }
    }

    fn record_ack(&mut self, id: LayerId, received: Received<Manifest>) {
        let layer = &mut self.layers[id];
        layer.span.in_scope(|| info!(version = %received.version, "applied"));
        layer.saved = received.version;
        layer.applied = Some(received);
        layer.owes_ack = false;
        layer.forget_offers();
    }

    fn record_skip(&mut self, id: LayerId) {
        let layer = &mut self.layers[id];
        let version = layer.newest_offer().map(|offer| offer.received.version).unwrap_or_default();
        layer.span.in_scope(|| info!(%version, "skipped, since a newer version has replaced it"));
        layer.forget_offers();
    }

    /// Repeats a commit or an undo that has failed. This must come before the directory is compared or reloaded.
    pub(super) fn finish_switch(&mut self) {
        self.actions.require(self.unfinished_switch.clone());
    }

    /// Whether the applied versions are what was last committed to the directory, so that they may be restored without a check.
    pub(super) fn holds_applied(&self) -> bool {
        self.flags.is_held(&self.layers.applied()) && self.undone_layers().is_empty()
    }

    /// The versions that the commands are told of when no update is being tried.
    pub(super) fn present(&self) -> Stack {
        self.in_place
            .stack()
            .filter(|_| !self.holds_applied())
            .cloned()
            .unwrap_or_else(|| self.layers.applied())
    }

    /// Whether the layer owes an ack, and the service is known to run its applied version. It may not after a failed
    /// reload, after a crash between the acks of two layers, or while the files of a rollback wait for their ack.
    pub(super) fn is_ack_due(&self, id: LayerId) -> bool {
        let is_in_place =
            || self.holds_applied() || self.in_place.version(id) == Some(self.layers.applied().version(id));
        self.layers[id].owes_ack && !self.is_outdated && !self.flags.is_unsettled() && is_in_place()
    }

    /// Whether the directory holds only files that the service has never accepted. Reloading those would mend nothing.
    pub(super) fn has_only_first_files(&self) -> bool {
        self.flags.is_unsettled_by_first_files() && self.layers[LayerId::BASE].applied.is_none()
    }

    /// Runs `--health` once. Without that flag the service always counts as well.
    pub(super) fn run_health(&mut self, stack: Stack) {
        if self.settings.health.is_some() {
            self.actions.require([Action::Run(Command::Health, stack)]);
        }
    }

    /// Stores what is being watched now. After a failure the disk has more steps than are needed, which only makes a
    /// later run of the agent watch for longer.
    pub(super) fn save_watch(&mut self) {
        self.actions.attempt(way_back::save(&self.watch.way_back(), &self.layers.applied()));
    }

    /// Nacks a layer's pending offer, if it has one.
    pub(super) fn reject(&mut self, id: LayerId, reason: &str, retry: Retry) {
        let layer = &mut self.layers[id];
        let Some(offer) = layer.pending.take() else { return };
        layer.span.in_scope(|| warn!(version = %offer.received.version, ?reason, "rejected"));
        let nack = ChannelAction::Nack { received: offer.received.clone(), reason: reason.into() };
        if offer.occasion != Occasion::Fallback {
            layer.has_newest_failed_on_disk = retry == Retry::AfterDiskFailure;
        }
        layer.rejected = Some(offer);
        layer.retry = retry;
        self.actions.attempt([Action::Channel(id, nack)]);
    }

    /// Nacks a layer's applied version, and makes `restored` the applied one.
    pub(super) fn take_back(&mut self, id: LayerId, reason: &str, restored: Option<Received<Manifest>>) {
        let layer = &mut self.layers[id];
        // An offer that waits for the service is worth another try only if it has the content that has just returned.
        let waiting_content = layer.rejected.as_ref().map(|offer| &offer.received.content);
        let restored_content = restored.as_ref().map(|received| &received.content);
        if layer.retry == Retry::WhenWell && waiting_content != restored_content {
            layer.retry = Retry::Never;
        }
        let Some(rejected) = layer.applied.take() else { return };
        layer.span.in_scope(|| warn!(version = %rejected.version, ?reason, "rejected after all"));
        layer.applied.clone_from(&restored);
        layer.is_left_out = restored.is_none() && !self.is_outdated;
        self.actions
            .attempt([Action::Channel(id, ChannelAction::TakeBack { reason: reason.into(), restored })]);
    }

    /// Nacks a layer's applied version. Its files stay, because the agent has none to go back to. The directory
    /// is left unsettled, so that the next version or a retry is reloaded.
    pub(super) fn reject_applied(&mut self, id: LayerId, reason: &str) {
        let layer = &self.layers[id];
        let Some(applied) = &layer.applied else { return };
        layer.span.in_scope(|| warn!(version = %applied.version, ?reason, "rejected after all"));
        self.actions.attempt([Action::Channel(id, ChannelAction::RejectApplied { reason: reason.into() })]);
        self.actions.attempt([self.flags.unsettle()]);
    }

    /// Sends the acks and reopens the offers that have waited for the service. Call it just after `--health` has passed.
    pub(super) fn release_what_waited(&mut self) {
        for id in self.layers.ids() {
            let is_ack_due = self.is_ack_due(id);
            let layer = &mut self.layers[id];
            if is_ack_due {
                layer.owes_ack = false;
                self.actions.attempt([Action::Channel(id, ChannelAction::RepeatAck)]);
            }
            if layer.retry == Retry::WhenWell {
                layer.retry = Retry::Never;
                layer.reopen();
            }
        }
    }
}
