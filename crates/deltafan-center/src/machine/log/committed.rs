//! What a channel has made durable. Nothing newer is ever shown or sent.

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{ChannelName, Manifest, Position, Version};

use super::fingerprints;
use super::history::History;
use super::rewind::{Rewind, gone};
use super::state::State;
use crate::machine::work::Work;

/// Undoing this much is worth it however small the channel, since it may give a patch in place of a snapshot.
const CHEAP_UNDO_BYTES: u64 = 64 << 20;

/// Whose history a position is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The center published it.
    Ours,
    /// A recovery has dealt with it, whoever published it.
    LeftBehind,
    /// It is from another history.
    Foreign,
}

#[derive(Debug)]
pub(crate) struct Committed {
    pub(crate) channel: ChannelName,
    pub(crate) head: State,
    pub(crate) history: History,
}

pub(crate) fn no_such_channel(name: &ChannelName) -> Refusal {
    Refusal::new(ErrorCode::NotFound, format!("there is no channel {name}; its first publish creates it"))
}

impl Committed {
    /// The version asked for, by default the newest, if it was ever published.
    pub(crate) fn known_version(&self, version: Option<Version>) -> Result<Version, Refusal> {
        let (newest, version) = (self.head.version(), version.unwrap_or(self.head.version()));
        if self.head.record.has_published(version) {
            return Ok(version);
        }
        let message = format!("{} has no version {version}; its newest is {newest}", self.channel);
        Err(Refusal::new(ErrorCode::NotFound, message))
    }

    pub(crate) fn rewind_to(&self, version: Version) -> Result<Rewind, Refusal> {
        self.known_version(Some(version))?;
        let target = self.history.summary(version).ok_or_else(|| gone(&self.channel, version))?.position;
        let start = match &self.head.before_rollout {
            Some(stable) if self.head.record.stable() == target => (version, stable.content.clone()),
            // A deletion is empty, and the version after it keeps nothing to undo.
            _ if version == self.head.record.erased_below => (version, Manifest::default()),
            _ => (self.head.version(), self.head.newest.content.clone()),
        };
        Ok(Rewind::new(self.channel.clone(), start, target))
    }

    /// As [`Committed::rewind_to`], unless a snapshot would take less work than the rewind saves.
    pub(crate) fn worthwhile_rewind_to(&self, version: Version) -> Option<Rewind> {
        let undo_bytes: u64 = self.history.summaries_above(version).map(|summary| summary.undo_bytes).sum();
        let budget = CHEAP_UNDO_BYTES.max(2 * self.head.newest.content.memory_bytes() as u64);
        self.rewind_to(version).ok().filter(|_| undo_bytes <= budget)
    }

    /// The work is light unless history has dropped the version, and fails only if the store does.
    pub(crate) fn origin_of(&self, position: Position) -> Work<Result<Origin, Refusal>> {
        let (record, version) = (&self.head.record, position.version);
        let digest = self.history.summary(version).map(|summary| summary.position.digest);
        let origin = if digest == Some(position.digest)
            || (version.is_zero() && position == Position::default())
        {
            Origin::Ours
        } else if version < record.recovered_at() || version.is_zero() {
            Origin::LeftBehind
        } else if digest.is_some() || !record.has_published(version) {
            Origin::Foreign
        } else {
            return Work::reading(
                Some(fingerprints::scan_for(version, self.channel.as_str())),
                move |rows| {
                    Ok(if fingerprints::includes(&rows?, position) { Origin::Ours } else { Origin::Foreign })
                },
            );
        };
        Work::ready(Ok(origin))
    }
}
