//! What a shard knows of one edge on one channel.

use std::{sync::Arc, time::Instant};

use deltafan_core::{Answers, ChannelName, EdgeId, Position, Profile, TokenId, Version, protocol::Answer};

use super::{SubscriberId, slot_results::SlotResults};

/// A slot keeps this many notes between two reports. A correct edge causes fewer, so the oldest can go.
const MAX_NOTES: usize = 8;

/// An edge's slot, with what the center has yet to hear about it.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) channel: ChannelName,
    pub(super) edge: EdgeId,
    /// The number by which the center knows the slot. It is unique within the channel and the shard.
    pub(super) number: u32,
    pub(super) profile: Profile,
    /// False while the edge has only sent answers over HTTP. Of its profile, only the presence is known then.
    pub(super) has_subscribed: bool,
    /// The token that made the slot, against which it is counted.
    pub(super) token: TokenId,
    pub(super) token_is_bound: bool,
    /// It counts among its edge's [unpublished names](super::unpublished).
    pub(super) is_unpublished: bool,

    pub(super) stream: Option<SubscriberId>,
    /// The edge's newest open poll.
    pub(super) poll: Option<SubscriberId>,
    /// How many of the edge's polls are open, older ones included. Each holds the slot's id, so the slot must
    /// outlast them.
    pub(super) open_polls: u32,
    pub(super) pulling: Option<Box<Pulling>>,

    /// The center wants the edge to answer again.
    pub(super) probe_due: bool,
    /// The center wants the edge to be sent a snapshot.
    pub(super) repair_due: bool,
    /// The edge may hold a position from another history, so its answers do not count.
    pub(super) foreign: bool,
    /// The edge has said goodbye. Each report on the slot repeats that, until the edge subscribes again.
    pub(super) said_goodbye: bool,

    /// The center has been told which edge the slot stands for, and that the edge is online with this
    /// profile.
    pub(super) is_announced: bool,
    pub(super) in_next_report: bool,
    /// The sequence number of the last report that had this slot.
    pub(super) last_report: u64,
    /// The answers for the next report.
    pub(super) unreported: Answered,
    /// The answers that the center may not have made durable yet. If the link ends, they are repeated on the
    /// next one. Settled answers are never repeated, because the edge may have taken them back through
    /// another relay.
    pub(super) unsettled: Answered,
    /// What the edge said with its newest ack.
    pub(super) result: Option<Arc<str>>,
    /// What the edge said with its newest nack.
    pub(super) reason: Option<Arc<str>>,
    /// What the edge has made of a channel's messages.
    pub(super) results: Option<Box<SlotResults>>,
    pub(super) notes: Box<[Note]>,
}

/// An edge that pulls is online between its requests.
#[derive(Debug)]
pub(super) struct Pulling {
    pub(super) online_until: Instant,
    /// The time of its item in the slot table's `pull_expiries`.
    pub(super) review_at: Instant,
    /// Its last request asked to be told of audits.
    pub(super) takes_audits: bool,
    /// The id of an audit that the edge has yet to be told of. It is kept here because an audit may start
    /// between two polls.
    pub(super) audit_due: Option<u64>,
}

/// A withdrawal, and the answers that came after it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Answered {
    /// The edge has taken back its answers to every version above this.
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
    /// The position that the edge reports for an audit.
    Audited { id: u64, position: Position },
    /// The edge cannot be asked for this audit.
    Unaudited(u64),
    /// The edge is still receiving an update, so it cannot answer a probe yet.
    Receiving,
    /// A stream from another process has pushed out the edge's stream.
    Superseded,
}

impl Slot {
    pub(super) fn new(channel: ChannelName, edge: EdgeId, number: u32, token: TokenId) -> Self {
        Self {
            channel,
            edge,
            number,
            profile: Profile::default(),
            has_subscribed: false,
            token,
            token_is_bound: false,
            is_unpublished: false,
            stream: None,
            poll: None,
            open_polls: 0,
            pulling: None,
            probe_due: false,
            repair_due: false,
            foreign: false,
            said_goodbye: false,
            is_announced: false,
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
