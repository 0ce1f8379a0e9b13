//! The part of a shard that its subscriptions read, and through which they reach the center.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use deltafan_core::{Region, UpdateKey, Version, protocol::Answer};
use deltafan_link::{Recall, Up};

use super::{
    ShardSettings,
    audience::{AudienceId, Audiences},
    recall::{PATIENCE, Question, Reply},
    roster::{Roster, SeatId},
    seat::Note,
};
use crate::replication::ChannelView;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    Up,
    /// Down, but not yet for long enough to tell the edges.
    Expected,
    Lost,
}

#[derive(Debug)]
pub(super) struct Surroundings {
    pub(super) region: Region,
    pub(super) keys: Arc<[UpdateKey]>,
    pub(super) link: Link,
    pub(super) audiences: Audiences,
    pub(super) roster: Roster,
    /// How many subscriptions owe an answer.
    pub(super) awaited: usize,
    pub(super) recalls_due: Option<Instant>,
    pub(super) outbox: VecDeque<Up>,
}

impl Surroundings {
    pub(super) fn new(settings: &ShardSettings) -> Self {
        Self {
            region: settings.region.clone(),
            keys: Arc::new([]),
            link: Link::Expected,
            audiences: Audiences::default(),
            roster: Roster::new(settings.shard, settings.max_slots),
            awaited: 0,
            recalls_due: None,
            outbox: VecDeque::new(),
        }
    }

    /// Passes an answer on to the center.
    pub(super) fn record(
        &mut self,
        seat: SeatId,
        audience: Option<AudienceId>,
        answer: Answer,
        now: Instant,
    ) {
        if self.can_keep(audience, answer.version()) {
            self.roster.record(seat, answer, now);
        } else {
            self.roster.report_on(seat, now).note(Note::Answer(answer));
        }
    }

    /// Whether an answer to `version` would outlast a break of the link.
    pub(super) fn can_keep(&self, audience: Option<AudienceId>, version: Version) -> bool {
        let view = audience.and_then(|id| self.audiences[id].view.as_ref());
        view.is_some_and(|view| version <= view.newest_version())
    }

    /// The center's reply to `question`, which is asked now if nobody has yet.
    pub(super) fn recall(
        &mut self,
        audience: AudienceId,
        view: &ChannelView,
        question: Question,
        now: Instant,
    ) -> Reply {
        let recalls = &mut self.audiences[audience].recalls;
        if let Some(reply) = recalls.reply_to(question) {
            return reply.clone();
        }
        if self.link == Link::Up && recalls.open(question, now) {
            self.audiences.recalling.insert(audience);
            self.recalls_due.get_or_insert(now + PATIENCE);
            self.outbox.push_back(Up::Recall(Recall {
                channel: view.channel.clone(),
                version: question.version,
                signed_digest: question.signed_digest,
                base: view.stable_version(),
            }));
        }
        if self.link == Link::Lost { Reply::Unreachable } else { Reply::Awaited }
    }
}
