//! What the agent notes on disk so that it can recover from a crash.
//!
//! A *flag* is an empty file in the state directory. Its name says everything, so a power cut cannot damage it. The names
//! are a stored format. [`Flags`] knows which are raised, and makes the actions that raise and lower them.

use std::collections::BTreeSet;

use deltafan_core::{ChannelName, ValueHash, Version};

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
/// A final switch has replaced files that were rolled back, and its own are not acked yet. The prefix is followed by a
/// serial number, and then by `.channel-version` for each local copy that must not be restored.
const UNDONE_PREFIX: &str = "undone.";
/// The hash of a channel's name is cut to this length, so that a name for eight layers fits in 255 bytes.
const SHORT_HASH_DIGITS: usize = 8;

pub(super) struct Flags {
    raised: BTreeSet<String>,
    /// Stands for each layer's channel in the name of a flag.
    channel_hashes: Vec<String>,
    has_overlays: bool,
}

impl Flags {
    pub(super) fn new(settings: &Settings, raised: Vec<String>) -> Self {
        Self {
            raised: raised.into_iter().collect(),
            channel_hashes: settings.channels.iter().map(short_hash).collect(),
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
            && !self.has_undone(stack)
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

    /// Whether some version in `stack` was rolled back, and has left the directory.
    pub(super) fn has_undone(&self, stack: &Stack) -> bool {
        stack.ids().any(|layer| self.is_undone(layer, stack.version(layer)))
    }

    pub(super) fn is_undone(&self, layer: LayerId, version: Version) -> bool {
        self.starting_with(UNDONE_PREFIX).any(|flag| self.undone_version(flag, layer) == Some(version))
    }

    /// A flag that is not raised yet, and says that these versions must not be restored.
    pub(super) fn new_undone_flag(&self, undone: impl Iterator<Item = (LayerId, Version)>) -> String {
        let serial_of = |suffix: &str| suffix.split('.').next()?.parse::<u64>().ok();
        let last_serial = self.suffixes_of(UNDONE_PREFIX).filter_map(serial_of).max().unwrap_or(0);
        let parts: String =
            undone.map(|(layer, version)| format!(".{}-{version}", self.channel_hashes[layer.0])).collect();
        format!("{UNDONE_PREFIX}{}{parts}", last_serial.saturating_add(1))
    }

    /// Lowers the earlier flags that bar the same applied versions as `newest`, so that they do not pile up.
    pub(super) fn forget_undone_before(&self, newest: &str) -> Vec<DiskAction> {
        let is_replaced = |flag: &&String| *flag != newest && undone_parts(flag).eq(undone_parts(newest));
        lower(self.starting_with(UNDONE_PREFIX).filter(is_replaced))
    }

    /// Lowers the flags whose layers have all got past their undone versions. This must come after the local copies of
    /// `acked` are saved. A layer that has gone back keeps its flag, because that step may not have been saved.
    pub(super) fn forget_undone(&self, acked: &Stack) -> Vec<DiskAction> {
        let is_past = |flag: &&String| {
            acked.ids().all(|layer| self.undone_version(flag, layer) < Some(acked.version(layer)))
        };
        lower(self.starting_with(UNDONE_PREFIX).filter(is_past))
    }

    fn undone_version(&self, flag: &str, layer: LayerId) -> Option<Version> {
        let mut parts = undone_parts(flag).filter_map(|part| part.split_once('-'));
        let (_, version) = parts.find(|(channel, _)| *channel == self.channel_hashes[layer.0])?;
        version.parse().ok()
    }

    /// The flags that begin with `prefix`, without it.
    pub(super) fn suffixes_of(&self, prefix: &'static str) -> impl Iterator<Item = &str> {
        self.raised.iter().filter_map(move |flag| flag.strip_prefix(prefix))
    }
}

/// The `channel-version` parts of a flag that begins with [`UNDONE_PREFIX`].
fn undone_parts(flag: &str) -> impl Iterator<Item = &str> {
    flag.split('.').filter(|part| part.contains('-'))
}

fn short_hash(channel: &ChannelName) -> String {
    ValueHash::of(channel.as_str()).to_string()[..SHORT_HASH_DIGITS].to_owned()
}

fn lower<'a>(flags: impl Iterator<Item = &'a String>) -> Vec<DiskAction> {
    flags.cloned().map(DiskAction::LowerFlag).collect()
}
