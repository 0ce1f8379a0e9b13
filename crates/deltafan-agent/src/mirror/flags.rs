//! What the agent notes on disk so that it can recover from a crash.
//!
//! A *flag* is an empty file in the state directory. Its name says everything, so a power cut cannot damage it. The names
//! are a stored format. [`Flags`] knows which are raised, and makes the actions that raise and lower them.

use std::collections::BTreeSet;

use deltafan_core::ValueHash;

use super::actions::DiskAction;
use super::settings::Settings;
use super::stack::{LayerId, Stack};

/// The service may have loaded something other than the applied versions. It is raised before every switch.
const UNSETTLED: &str = "unsettled";
/// The same as [`UNSETTLED`], for a directory in which the service has never accepted any files.
const UNSETTLED_FIRST: &str = "unsettled-first";
/// Followed by the fingerprint of the stack that the directory holds. The layers' local copies are saved one by one, and
/// their channels may change, so the copies alone could make up a stack that was never checked.
const MERGED_PREFIX: &str = "merged.";
/// Followed by an applied version that was rolled back. The directory has the rollback's files, which are not acked yet.
const UNDONE_PREFIX: &str = "undone.";

pub(super) struct Flags {
    raised: BTreeSet<String>,
    /// Stands for each layer's channel in the name of a flag.
    channel_hashes: Vec<ValueHash>,
    has_overlays: bool,
}

impl Flags {
    pub(super) fn new(settings: &Settings, raised: Vec<String>) -> Self {
        Self {
            raised: raised.into_iter().collect(),
            channel_hashes: settings.channels.iter().map(|channel| ValueHash::of(channel.as_str())).collect(),
            has_overlays: settings.has_overlays,
        }
    }

    pub(super) fn note_raised(&mut self, flag: String) {
        self.raised.insert(flag);
    }

    pub(super) fn note_lowered(&mut self, flag: &str) {
        self.raised.remove(flag);
    }

    pub(super) fn is_raised(&self, flag: &str) -> bool {
        self.raised.contains(flag)
    }

    fn starting_with(&self, prefix: &'static str) -> impl Iterator<Item = &String> {
        self.raised.iter().filter(move |flag| flag.starts_with(prefix))
    }

    /// Whether the service may have loaded something other than the applied versions.
    pub(super) fn is_unsettled(&self) -> bool {
        self.raised.contains(UNSETTLED) || self.is_unsettled_by_first_files()
    }

    pub(super) fn is_unsettled_by_first_files(&self) -> bool {
        self.raised.contains(UNSETTLED_FIRST)
    }

    pub(super) fn unsettle(&self) -> DiskAction {
        DiskAction::RaiseFlag(UNSETTLED.into())
    }

    pub(super) fn unsettle_by_first_files(&self) -> DiskAction {
        DiskAction::RaiseFlag(UNSETTLED_FIRST.into())
    }

    /// Notes that the service has loaded the directory's files. That holds even if the flags cannot be lowered, which only
    /// makes the next start reload once more.
    pub(super) fn settle(&mut self) -> Vec<DiskAction> {
        let raised = [UNSETTLED_FIRST, UNSETTLED].into_iter().filter_map(|flag| self.raised.take(flag));
        raised.map(DiskAction::LowerFlag).collect()
    }

    /// Whether `stack` is what was last committed to the directory, so that it may be restored without a check.
    pub(super) fn is_held(&self, stack: &Stack) -> bool {
        stack.has_base()
            && self.undone_layers(stack).is_empty()
            && self.starting_with(MERGED_PREFIX).eq(&self.merged_flag(stack))
    }

    /// Notes that the directory holds `stack`. This must come before the layers' local copies are saved.
    pub(super) fn hold(&self, stack: &Stack) -> Vec<DiskAction> {
        let own = self.merged_flag(stack);
        let others = lower(self.starting_with(MERGED_PREFIX).filter(|flag| Some(*flag) != own.as_ref()));
        own.map(DiskAction::RaiseFlag).into_iter().chain(others).collect()
    }

    fn merged_flag(&self, stack: &Stack) -> Option<String> {
        self.has_overlays.then(|| format!("{MERGED_PREFIX}{}", stack.fingerprint()))
    }

    /// The layers whose versions in `stack` were rolled back.
    pub(super) fn undone_layers(&self, stack: &Stack) -> Vec<LayerId> {
        if self.starting_with(UNDONE_PREFIX).next().is_none() {
            return Vec::new();
        }
        let is_undone =
            |layer: &LayerId| self.undone_flag(stack, *layer).is_some_and(|flag| self.raised.contains(&flag));
        stack.ids().filter(is_undone).collect()
    }

    /// Notes that the files of `rollback` stay without an ack, so that nothing restores what it undid of `applied`.
    pub(super) fn mark_undone(&mut self, applied: &Stack, rollback: &Stack) -> Vec<DiskAction> {
        let layers = applied.differing_from(rollback);
        let flags: Vec<_> = layers.into_iter().filter_map(|layer| self.undone_flag(applied, layer)).collect();
        // This process must know even if the disk is too full to take the flags.
        self.raised.extend(flags.iter().cloned());
        flags.into_iter().map(DiskAction::RaiseFlag).collect()
    }

    /// This must come after the `acked` layers' local copies are saved. Any other layer keeps its flags, because its copy
    /// may still have an undone version if taking that back could not be saved.
    pub(super) fn forget_undone(&self, acked: &[LayerId]) -> Vec<DiskAction> {
        let is_kept = |flag: &str| {
            let mut others =
                self.channel_hashes.iter().enumerate().filter(|(place, _)| !acked.contains(&LayerId(*place)));
            others.any(|(_, channel)| flag.starts_with(&format!("{UNDONE_PREFIX}{channel}.")))
        };
        lower(self.starting_with(UNDONE_PREFIX).filter(|flag| !is_kept(flag)))
    }

    fn undone_flag(&self, stack: &Stack, layer: LayerId) -> Option<String> {
        let channel = self.channel_hashes.get(layer.0)?;
        let received = stack.get(layer)?;
        Some(format!("{UNDONE_PREFIX}{channel}.{}.{}", received.version, received.content.digest()))
    }

    /// The flags that begin with `prefix`, without it.
    pub(super) fn suffixes_of(&self, prefix: &'static str) -> impl Iterator<Item = &str> {
        self.raised.iter().filter_map(move |flag| flag.strip_prefix(prefix))
    }
}

fn lower<'a>(flags: impl Iterator<Item = &'a String>) -> Vec<DiskAction> {
    flags.cloned().map(DiskAction::LowerFlag).collect()
}
