//! What a channel has made durable. Nothing newer is ever shown or sent.

use deltafan_api::{ChannelKind, ErrorCode, Refusal};
use deltafan_core::cursor::{is_cancelled, message_key, skipped_through};
use deltafan_core::results::Spans;
use deltafan_core::{ChannelName, Manifest, Position, Version};
use deltafan_link::ChannelReport;

use super::expiries::{Expiries, ExpiryChange};
use super::fingerprints;
use super::history::History;
use super::numbering::{Numbered, Numbering};
use super::rewind::{Rewind, gone};
use super::state::State;
use crate::machine::counting::ledger::{
    ChannelLog, Ending, Erased, Head, MessageLog, Messages, Target, UndoneVersions,
};
use crate::machine::running::work::Work;

/// Undoing up to this much is worthwhile even on a small channel, since a relay may then get a patch and not a snapshot.
const CHEAP_UNDO_BYTES: u64 = 64 << 20;

/// Whose history a position is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The center published it.
    Ours,
    /// It no longer matters who published it: a recovery has come after it, or it is too old to tell.
    LeftBehind,
    /// It is from another history.
    Foreign,
}

#[derive(Debug)]
pub(crate) struct Committed {
    pub(crate) channel: ChannelName,
    pub(crate) head: State,
    pub(crate) history: History,
    /// `None` until the channel has had a message.
    pub(super) numbering: Option<Box<Numbering>>,
}

pub(crate) fn no_such_channel(name: &ChannelName) -> Refusal {
    Refusal::new(ErrorCode::NotFound, format!("there is no channel {name}; its first publish creates it"))
}

impl Committed {
    /// The version asked for, by default the newest, if it was ever published.
    pub(crate) fn known_version(&self, version: Option<Version>) -> Result<Version, Refusal> {
        let newest = self.head.version();
        let version = version.unwrap_or(newest);
        if self.head.record.has_published(version) {
            return Ok(version);
        }
        let message = format!("{} has no version {version}; its newest is {newest}", self.channel);
        Err(Refusal::new(ErrorCode::NotFound, message))
    }

    /// What callers judge the edges by, for `version`.
    pub(crate) fn target(&self, version: Version) -> Target {
        let record = &self.head.record;
        let undone = self.history.undone_with(version);
        let numbered = self.numbered(version).filter(|it| it.last > record.horizons().untracked);
        let plain = record.target(version);
        Target {
            rolling_out: plain.rolling_out || undone.is_some_and(|it| it.was_rolling_out),
            is_superseded: version < self.head.version(),
            undone_by: undone.map(|it| it.by),
            messages: numbered.map(|it| {
                let first = it.first();
                let gone = self.numbering.as_ref().and_then(|numbering| numbering.first_gone(first, it.last));
                let ending = self.ending(gone.unwrap_or(it.last), Some(version));
                Messages { first, last: it.last, are_its_own: it.is_send, ending }
            }),
            ..plain
        }
    }

    pub(crate) fn newest_target(&self) -> Target {
        self.target(self.head.version())
    }

    /// The target of the version asked for, by default the newest.
    pub(crate) fn known_target(&self, version: Option<Version>) -> Result<Target, Refusal> {
        let version = self.known_version(version)?;
        let is_too_old = self.numbered(version).is_none() && self.history.summary(version).is_none();
        if is_too_old && self.head.record.is_of_messages() {
            let message = format!(
                "the center no longer knows which message version {version} of {} had; ask for `results` by number",
                self.channel
            );
            return Err(Refusal::new(ErrorCode::VersionGone, message));
        }
        // An ack of a later version counts for this one too, unless this one was undone or deleted by then.
        // Where the center cannot tell, it must refuse to count.
        let is_erased =
            version < self.head.record.oldest_kept() && self.numbered(version).is_none_or(|it| it.last == 0);
        let target = self.target(version);
        // A rollout that a recovery has ended may have reached everyone in the history that was lost.
        let ended_in_a_recovery = |by: Version| target.rolling_out && !self.head.record.has_published(by);
        let is_settled = target.undone_by.is_some_and(|by| !ended_in_a_recovery(by))
            || target.messages.is_some_and(|it| it.are_its_own);
        let fleet_may_have_undone_it = version < self.head.record.kept_fleet_at && !is_settled;
        if is_erased
            || fleet_may_have_undone_it
            || !self.history.knows_if_undone(version, self.head.record.rolled_back_at)
        {
            let message =
                format!("the center no longer knows what became of version {version} of {}", self.channel);
            return Err(Refusal::new(ErrorCode::VersionGone, message));
        }
        Ok(target)
    }

    /// As [`Committed::target_of_message`], unless it is too old for the center to tell who had to run it.
    pub(crate) fn target_of_recent_message(&self, number: u64) -> Result<Target, Refusal> {
        let target = self.target_of_message(number)?;
        if self.version_of(number).is_some() {
            return Ok(target);
        }
        let message = format!(
            "the center no longer knows who had to run message {number} of {}; `results` still lists what edges said",
            self.channel
        );
        Err(Refusal::new(ErrorCode::VersionGone, message))
    }

    pub(crate) fn target_of_message(&self, number: u64) -> Result<Target, Refusal> {
        self.check_sent(number)?;
        if number <= self.head.record.horizons().untracked {
            let message =
                format!("message {number} of {} is from before the center kept results", self.channel);
            return Err(Refusal::new(ErrorCode::VersionGone, message));
        }
        let version = self.version_of(number);
        let messages =
            Messages { first: number, last: number, are_its_own: true, ending: self.ending(number, version) };
        // A message that is older than the numbering is taken to be as old as the channel.
        Ok(Target { version: version.unwrap_or(1.into()), messages: Some(messages), ..Target::default() })
    }

    pub(super) fn check_sent(&self, number: u64) -> Result<(), Refusal> {
        let channel = &self.channel;
        let record = &self.head.record;
        if !record.is_of_messages() {
            Err(Refusal::new(ErrorCode::WrongKind, format!("{channel} is not a message channel")))
        } else if (1..=record.last_message).contains(&number)
            && skipped_through(&self.head.newest.content, number).is_none()
        {
            Ok(())
        } else {
            let message = format!("{channel} has no message {number}; its newest is {}", record.last_message);
            Err(Refusal::new(ErrorCode::NotFound, message))
        }
    }

    /// Takes a version that has become durable, or has been read.
    pub(super) fn number(&mut self, numbered: Numbered, change: Option<&ExpiryChange>) {
        let numbering = self.numbering.get_or_insert_default();
        numbering.push(numbered, change.iter().flat_map(|change| change.dropped()).copied());
        match change {
            Some(ExpiryChange::Add { numbers, .. }) => {
                for number in numbers.clone() {
                    numbering.add_live(number);
                }
            }
            Some(ExpiryChange::Replace(all)) => self.set_live(all),
            _ => {}
        }
    }

    /// Call this once all of the channel's rows are read.
    pub(super) fn finish_reading(&mut self, expiries: &Expiries) {
        self.history.find_undone();
        let version = self.head.version();
        let record = &self.head.record;
        if record.kind == Some(ChannelKind::Messages) && self.numbered(version).is_none() {
            // The versions of format 1 do not name their messages.
            self.number(Numbered { version, last: record.last_message, is_send: false, sent: 0 }, None);
        }
        self.set_live(expiries);
    }

    fn set_live(&mut self, expiries: &Expiries) {
        let is_live = |number: &u64| self.head.newest.content.get(message_key(*number).as_str()).is_some();
        if let Some(numbering) = &mut self.numbering {
            numbering.set_live(expiries.oldest_first().filter(is_live));
        }
    }

    /// The version that sent a message, if that is known.
    fn version_of(&self, number: u64) -> Option<Version> {
        self.numbering.as_ref()?.version_of(number)
    }

    fn numbered(&self, version: Version) -> Option<Numbered> {
        self.numbering.as_ref()?.of(version)
    }

    /// How a message has ended, or `None` while it is live. `version` is one that had the message, if that is
    /// known.
    fn ending(&self, number: u64, version: Option<Version>) -> Option<Ending> {
        let record = &self.head.record;
        let content = &self.head.newest.content;
        if record.kind != Some(ChannelKind::Messages) || version.is_some_and(|it| it < record.erased_below) {
            Some(Ending::Deleted)
        } else if content.get(message_key(number).as_str()).is_some() {
            None
        } else if is_cancelled(content, number) {
            Some(Ending::Cancelled)
        } else {
            Some(Ending::Expired)
        }
    }

    pub(crate) fn rewind_to(&self, version: Version) -> Result<Rewind, Refusal> {
        self.known_version(Some(version))?;
        let target = self.history.summary(version).ok_or_else(|| gone(&self.channel, version))?.position;
        let channel = self.channel.clone();
        Ok(match &self.head.before_rollout {
            Some(stable) if self.head.record.stable() == target => {
                Rewind::new(channel, version, stable.content.clone(), target)
            }
            // A deletion is empty, and the version after it keeps nothing to undo.
            _ if version == self.head.record.erased_below => {
                Rewind::new(channel, version, Manifest::default(), target)
            }
            _ => Rewind::new(channel, self.head.version(), self.head.newest.content.clone(), target),
        })
    }

    /// As [`Committed::rewind_to`], unless a snapshot would take less work than the rewind saves.
    pub(crate) fn worthwhile_rewind_to(&self, version: Version) -> Option<Rewind> {
        let undo_bytes: u64 = self.history.summaries_above(version).map(|summary| summary.undo_bytes).sum();
        let budget = CHEAP_UNDO_BYTES.max(2 * self.head.newest.content.memory_bytes() as u64);
        self.rewind_to(version).ok().filter(|_| undo_bytes <= budget)
    }

    /// Takes out of a report the acks whose digests show that they are about another history.
    pub(crate) fn drop_foreign_acks(&self, report: &mut ChannelReport) {
        for line in std::mem::take(&mut report.unchecked) {
            let version = line.position.version;
            if self.history.summary(version).is_none_or(|own| own.position == line.position) {
                continue;
            }
            for acked in report.acked.iter_mut().filter(|acked| acked.version == version) {
                acked.slots -= &line.slots;
            }
            for gave_results in
                report.gave_results.iter_mut().filter(|gave_results| gave_results.version == version)
            {
                gave_results.slots -= &line.slots;
            }
        }
    }

    /// Finds whose history a position is from. This reads the store only for a version that history has dropped.
    pub(crate) fn origin_of(&self, position: Position) -> Work<Result<Origin, Refusal>> {
        let record = &self.head.record;
        let version = position.version;
        let own_digest = self.history.summary(version).map(|summary| summary.position.digest);
        if own_digest == Some(position.digest) || position == Position::default() {
            return Work::ready(Ok(Origin::Ours));
        }
        let is_too_old =
            own_digest.is_none() && version < record.horizons().fingerprinted && !record.has_skipped(version);
        if version < record.recovered_at() || version.is_zero() || is_too_old {
            return Work::ready(Ok(Origin::LeftBehind));
        }
        if own_digest.is_some() || !record.has_published(version) {
            return Work::ready(Ok(Origin::Foreign));
        }
        let scan = fingerprints::scan_for(version, self.channel.as_str());
        Work::reading(Some(scan), move |rows| {
            Ok(if fingerprints::includes(&rows?, position) { Origin::Ours } else { Origin::Foreign })
        })
    }
}

impl ChannelLog for Committed {
    fn head(&self) -> Head {
        self.head.record.head()
    }

    fn erased(&self) -> Erased {
        self.head.record.erased()
    }

    fn undone(&self) -> &[UndoneVersions] {
        self.history.undone()
    }

    fn target(&self, version: Version) -> Target {
        Committed::target(self, version)
    }

    fn messages(&self) -> Option<&dyn MessageLog> {
        self.head.record.is_of_messages().then_some(self)
    }
}

impl MessageLog for Committed {
    fn newest(&self) -> u64 {
        self.head.record.last_message
    }

    fn last_in(&self, version: Version) -> Option<u64> {
        self.numbered(version).map(|it| it.last).filter(|last| *last > 0)
    }

    fn has_live(&self, after: u64, last: u64) -> bool {
        self.numbering.as_ref().is_some_and(|numbering| numbering.has_live(after, last))
    }

    fn doubted_in(&self, version: Version) -> u64 {
        // A recovery raises the floor, so the messages from before it have numbers up to its version.
        // A recovery that is stored in format 1 or 2 has no floor, and then nothing is doubted.
        let record = &self.head.record;
        let recovered_at = record.recovered_at();
        if version >= recovered_at && record.floor >= recovered_at { recovered_at.get() } else { 0 }
    }

    fn gone_from(&self, version: Version, number: u64) -> Spans {
        self.numbering.as_ref().map(|it| it.gone_from(version, number)).unwrap_or_default()
    }

    fn first_reaching(&self, number: u64) -> Option<Version> {
        self.numbering.as_ref()?.first_reaching(number)
    }
}
