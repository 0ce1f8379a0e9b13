//! Getting an earlier version's content, by undoing the versions since.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, ChannelName, Manifest, Position, Value, Version};

use super::history::version_of;
use crate::rows;
use crate::store::{Row, Scan, Table};

/// Rebuilds one version, given the rows of [`Rewind::scan`].
#[derive(Debug, Clone)]
pub(crate) struct Rewind {
    channel: ChannelName,
    /// The version to undo from, and its content.
    start: Version,
    start_content: Manifest,
    target: Position,
}

pub(super) fn gone(channel: &ChannelName, version: Version) -> Refusal {
    Refusal::new(
        ErrorCode::VersionGone,
        format!("the history of {channel} no longer holds version {version}"),
    )
}

impl Rewind {
    pub(super) fn new(
        channel: ChannelName,
        start: Version,
        start_content: Manifest,
        target: Position,
    ) -> Self {
        Self { channel, start, start_content, target }
    }

    pub(crate) fn target(&self) -> Position {
        self.target
    }

    /// `None` if the content is at hand.
    pub(crate) fn scan(&self) -> Option<Scan> {
        Self::scan_for_all([self])
    }

    /// One scan that serves several rewinds of a channel.
    pub(crate) fn scan_for_all<'a>(rewinds: impl IntoIterator<Item = &'a Self>) -> Option<Scan> {
        let needing = rewinds.into_iter().filter(|rewind| rewind.start != rewind.target.version);
        let furthest = needing.min_by_key(|rewind| rewind.target.version)?;
        let from = rows::number_key(furthest.target.version.get() + 1);
        let until = rows::number_key(furthest.start.get() + 1);
        Some(Scan::range(Table::History, furthest.channel.as_str(), from, until))
    }

    /// The digest is checked, since history may have been trimmed before the rows were read.
    pub(crate) fn content(&self, found: &[Row]) -> Result<Manifest, Refusal> {
        let is_needed = |row: &&Row| {
            version_of(row).is_ok_and(|version| self.target.version < version && version <= self.start)
        };
        let mut undoing = BTreeMap::new();
        for row in found.iter().filter(is_needed) {
            let changes: Vec<Change<Value>> = rows::decode(&row.value).map_err(|fault| {
                Refusal::new(
                    ErrorCode::Internal,
                    format!("the history of {} cannot be read: {fault}", self.channel),
                )
            })?;
            for Change { key, value } in changes {
                undoing.entry(key).or_insert(value);
            }
        }
        let content = self.start_content.apply(undoing.into_iter().map(|(key, value)| Change { key, value }));
        if content.digest() == self.target.digest {
            Ok(content)
        } else {
            Err(gone(&self.channel, self.target.version))
        }
    }
}
