//! Getting an earlier version's content, by undoing the versions since.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, ChannelName, Content, Position, Version};

use super::Channel;
use super::history::version_of;
use crate::machine::rows;
use crate::store::{Row, Scan, Table};

/// Undoing this much is always worth it, however small the channel.
const CHEAP_UNDO_BYTES: u64 = 4 << 20;

/// All that is needed to rebuild one version, but for the rows of [`Rewind::scan`].
#[derive(Debug, Clone)]
pub(crate) struct Rewind {
    channel: ChannelName,
    start: (Version, Content),
    pub(crate) target: Position,
}

fn gone(channel: &ChannelName, version: Version) -> Refusal {
    Refusal::new(
        ErrorCode::VersionGone,
        format!("the history of {channel} no longer holds version {version}"),
    )
}

impl Channel {
    pub(crate) fn rewind_to(&self, version: Version) -> Result<Rewind, Refusal> {
        self.known_version(Some(version))?;
        let target = self.history.entry(version).ok_or_else(|| gone(&self.name, version))?.position;
        let start = match &self.head.before_rollout {
            Some(stable) if self.head.record.stable() == target => (version, stable.content.clone()),
            // A deletion is empty, and the version after it keeps nothing to undo.
            _ if version == self.head.record.erased_below => (version, Content::default()),
            _ => (self.head.version(), self.head.newest.content.clone()),
        };
        Ok(Rewind { channel: self.name.clone(), start, target })
    }

    /// As [`Channel::rewind_to`], unless a snapshot would take less work than the rewind saves.
    pub(crate) fn worthwhile_rewind_to(&self, version: Version) -> Option<Rewind> {
        let undo_bytes: u64 = self.history.entries_above(version).map(|entry| entry.undo_bytes).sum();
        let budget = CHEAP_UNDO_BYTES.max(2 * self.head.newest.content.size_bytes() as u64);
        self.rewind_to(version).ok().filter(|_| undo_bytes <= budget)
    }

    /// The version asked for, by default the newest, if it was ever published.
    pub(crate) fn known_version(&self, version: Option<Version>) -> Result<Version, Refusal> {
        let (newest, version) = (self.head.version(), version.unwrap_or(self.head.version()));
        if self.head.record.has_published(version) {
            return Ok(version);
        }
        let message = format!("{} has no version {version}; its newest is {newest}", self.name);
        Err(Refusal::new(ErrorCode::NotFound, message))
    }
}

impl Rewind {
    /// `None` if the content is at hand.
    pub(crate) fn scan(&self) -> Option<Scan> {
        Self::scan_for_all([self])
    }

    /// One scan that serves several rewinds of a channel.
    pub(crate) fn scan_for_all<'a>(rewinds: impl IntoIterator<Item = &'a Self>) -> Option<Scan> {
        let needing = rewinds.into_iter().filter(|rewind| rewind.start.0 != rewind.target.version);
        let furthest = needing.min_by_key(|rewind| rewind.target.version)?;
        let [from, until] =
            [furthest.target.version, furthest.start.0].map(|it| rows::number_key(it.get() + 1));
        Some(Scan::range(Table::History, furthest.channel.as_str(), from, until))
    }

    /// The digest is checked, since history may have been trimmed before the rows were read.
    pub(crate) fn content(&self, found: &[Row]) -> Result<Content, Refusal> {
        let is_needed =
            |row: &&Row| version_of(row).is_ok_and(|it| self.target.version < it && it <= self.start.0);
        let mut undoing = BTreeMap::new();
        for row in found.iter().filter(is_needed) {
            let changes: Vec<Change> = rows::decode(&row.value).map_err(|fault| {
                Refusal::new(
                    ErrorCode::Internal,
                    format!("the history of {} cannot be read: {fault}", self.channel),
                )
            })?;
            for Change { key, value } in changes {
                undoing.entry(key).or_insert(value);
            }
        }
        let content = self.start.1.apply(undoing.into_iter().map(|(key, value)| Change { key, value }));
        if content.digest() == self.target.digest {
            Ok(content)
        } else {
            Err(gone(&self.channel, self.target.version))
        }
    }
}
