//! What a shard knows of one edge on one channel.

use std::{sync::Arc, time::Instant};

use deltafan_core::{
    Answers, ChannelName, EdgeId, Labels, Position, Presence, Release, TokenId, Version, protocol::Answer,
};

use super::{SubscriberId, slot_results::SlotResults};

/// A slot keeps this many notes between two reports. A correct edge causes fewer, so the oldest can go.
const MAX_NOTES: usize = 8;

/// An edge's slot, with what the center has yet to hear about it.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) channel: ChannelName,
    pub(super) edge: EdgeId,
    pub(super) number: u32,
    pub(super) labels: Option<Labels>,
    pub(super) presence: Presence,
    pub(super) only_receives: bool,
    pub(super) release: Option<Release>,
    /// The token that made the slot, against which it is counted.
    pub(super) token: TokenId,
    pub(super) token_is_bound: bool,
    /// It counts among its edge's [unpublished names](super::unpublished).
    pub(super) is_unpublished: bool,

    pub(super) stream: Option<SubscriberId>,
    pub(super) poll: Option<SubscriberId>,
    /// Its open polls, superseded ones included. Each has the slot's id, so the slot must outlast them.
    pub(super) open_polls: u32,
    pub(super) pulling: Option<Box<Pulling>>,

    pub(super) probe_due: bool,
    pub(super) repair_due: bool,
    /// It holds a position from another history, so its answers are not about ours.
    pub(super) foreign: bool,
    /// Repeated in each report until the edge subscribes again.
    pub(super) said_goodbye: bool,

    /// Whether the center was last told that it is online; `None` if the slot is not announced.
    pub(super) announced: Option<bool>,
    pub(super) in_next_report: bool,
    pub(super) last_report: u64,
    /// For the next report.
    pub(super) unreported: Answered,
    /// Repeated on the next link, should this one end before the center has made it durable. Settled answers
    /// are never repeated, since the edge may have taken them back through another relay.
    pub(super) unsettled: Answered,
    pub(super) result: Option<Arc<str>>,
    pub(super) reason: Option<Arc<str>>,
    pub(super) results: Option<Box<SlotResults>>,
    pub(super) notes: Box<[Note]>,
}

/// An edge that pulls is online between its requests.
#[derive(Debug)]
pub(super) struct Pulling {
    pub(super) online_until: Instant,
    /// The time under which it stands among the slot_table's expiries.
    pub(super) review_at: Instant,
    /// Its last request asked to be told of audits.
    pub(super) takes_audits: bool,
    /// Kept here, since an audit may fall between two polls.
    pub(super) audit_due: Option<u64>,
}

/// A withdrawal, and the answers that came after it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Answered {
    pub(super) keep: Option<Version>,
    pub(super) answers: Answers,
}

/// Something to report once, and not again after a reconnect.
#[derive(Debug, PartialEq)]
pub(super) enum Note {
    /// An answer to a version that this relay has not reached. Only the center can tell whether
    /// there is such a version, so it must not mask the answers to real ones.
    Answer(Answer),
    /// The digest in an ack of a version that this relay does not hold, for the center to check.
    Unchecked(Position),
    Audited(u64, Position),
    /// The edge cannot be asked for this audit.
    Unaudited(u64),
    Receiving,
    Superseded,
}

impl Slot {
    pub(super) fn new(
        channel: ChannelName,
        edge: EdgeId,
        number: u32,
        token: TokenId,
        token_is_bound: bool,
    ) -> Self {
        Self {
            channel,
            edge,
            number,
            labels: None,
            presence: Presence::default(),
            only_receives: false,
            release: None,
            token,
            token_is_bound,
            is_unpublished: false,
            stream: None,
            poll: None,
            open_polls: 0,
            pulling: None,
            probe_due: false,
            repair_due: false,
            foreign: false,
            said_goodbye: false,
            announced: None,
            in_next_report: false,
            last_report: 0,
            unreported: Answered::default(),
            unsettled: Answered::default(),
            result: None,
            reason: None,
            results: None,
            notes: Box::default(),
        }
    }

    pub(super) fn is_online(&self) -> bool {
        self.stream.is_some() || self.open_polls > 0 || self.pulling.is_some()
    }

    pub(super) fn record(&mut self, mut answer: Answer) {
        let version = answer.version();
        if let Some(results) = answer.results_mut() {
            self.results.get_or_insert_default().add(version, results);
        }
        match answer {
            Answer::Results { .. } => {}
            Answer::Ack { version, result, .. } => {
                self.unreported.answers.ack(version);
                self.unsettled.answers.ack(version);
                if version == self.unsettled.answers.applied() {
                    self.result = result.map(Into::into);
                }
            }
            Answer::Nack { version, reason } => {
                if version == self.unsettled.answers.applied() {
                    self.result = None;
                }
                self.unreported.answers.nack(version);
                self.unsettled.answers.nack(version);
                if version == self.unsettled.answers.rejected() {
                    self.reason = Some(reason.into());
                }
            }
        }
    }

    pub(super) fn withdraw_above(&mut self, keep: Version) {
        self.result.take_if(|_| self.unsettled.answers.applied() > keep);
        self.reason.take_if(|_| self.unsettled.answers.rejected() > keep);
        for answered in [&mut self.unreported, &mut self.unsettled] {
            answered.keep = Some(answered.keep.map_or(keep, |earlier| earlier.min(keep)));
            answered.answers.withdraw_above(keep);
        }
        let is_kept = |note: &Note| !matches!(note, Note::Answer(answer) if answer.version() > keep);
        self.notes = std::mem::take(&mut self.notes).into_iter().filter(is_kept).collect();
    }

    pub(super) fn note(&mut self, note: Note) {
        let mut notes = std::mem::take(&mut self.notes).into_vec();
        notes.retain(|earlier| *earlier != note);
        if notes.len() == MAX_NOTES {
            notes.remove(0);
        }
        notes.push(note);
        self.notes = notes.into();
    }
}
