//! The state that all of a shard's subscriptions use: the audiences, the slots and the link to the center.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use deltafan_core::{ChannelName, Position, Region, UpdateKey, Version, protocol::Answer};
use deltafan_link::{Lookup, Up};

use super::{
    EdgeError, Identity, ShardSettings,
    audience::{AudienceId, Audiences},
    expiries::CenterTime,
    lookups::{LookupKey, LookupState, PATIENCE},
    slot::Note,
    slot_table::{SlotId, SlotTable},
    unpublished::UnpublishedNames,
};

/// The state of the relay's link to the center.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// Up, and the center takes reports.
    Reporting,
    /// Up, but the center has not yet asked for reports.
    Up,
    /// Down, but not yet for long enough to tell the edges.
    Expected,
    /// Down for so long that the edges are told.
    Lost,
}

#[derive(Debug)]
pub(super) struct Context {
    pub(super) region: Region,
    pub(super) keys: Arc<[UpdateKey]>,
    pub(super) link: Link,
    /// See [`ShardEvent::Supplied`](crate::replication::ShardEvent::Supplied).
    pub(super) is_supplied: bool,
    pub(super) center_time: Option<CenterTime>,
    pub(super) audiences: Audiences,
    pub(super) slot_table: SlotTable,
    /// How many subscriptions owe an answer.
    pub(super) awaited: usize,
    /// When to look for lookups that have had no reply.
    pub(super) lookups_due: Option<Instant>,
    /// The messages for the center.
    pub(super) outbox: VecDeque<Up>,
}

impl Context {
    pub(super) fn new(settings: &ShardSettings) -> Self {
        Self {
            region: settings.region.clone(),
            keys: Arc::new([]),
            link: Link::Expected,
            is_supplied: false,
            center_time: None,
            audiences: Audiences::new(
                settings.max_channels,
                UnpublishedNames::new(settings.max_subscriptions),
            ),
            slot_table: SlotTable::new(
                settings.shard,
                settings.max_slots,
                UnpublishedNames::new(settings.max_subscriptions),
            ),
            awaited: 0,
            lookups_due: None,
            outbox: VecDeque::new(),
        }
    }

    /// The edge's slot, which is created if need be. An observer has none.
    pub(super) fn slot(
        &mut self,
        channel: &ChannelName,
        who: &Identity,
        now: Instant,
    ) -> Result<Option<SlotId>, EdgeError> {
        let is_published =
            || self.audiences.find(channel).is_some_and(|id| self.audiences[id].is_published());
        self.slot_table.slot(channel, who, is_published, now)
    }

    /// Passes an answer on to the center, unless its digest shows that it is about another history.
    pub(super) fn record(
        &mut self,
        slot: SlotId,
        audience: Option<AudienceId>,
        answer: Answer,
        now: Instant,
    ) {
        if let Answer::Ack { version, digest: Some(digest), .. } = answer {
            let view = audience.and_then(|id| self.audiences[id].view.as_ref());
            match view.and_then(|view| view.find(version)) {
                Some(held) if held.position().digest != digest => return,
                Some(_) => {}
                None => {
                    self.slot_table.report_on(slot, now).note(Note::Unchecked(Position { version, digest }))
                }
            }
        }
        if self.can_keep(audience, answer.version()) {
            self.slot_table.record(slot, answer, now);
        } else {
            self.slot_table.report_on(slot, now).note(Note::Answer(answer));
        }
    }

    /// Whether the slot can keep an answer to `version` across a break of the link. It can if the relay has
    /// reached that version.
    pub(super) fn can_keep(&self, audience: Option<AudienceId>, version: Version) -> bool {
        let view = audience.and_then(|id| self.audiences[id].view.as_ref());
        view.is_some_and(|view| version <= view.newest_version())
    }

    /// The state of a lookup. It is sent to the center now, unless an equal one has been sent already.
    pub(super) fn lookup(&mut self, audience: AudienceId, lookup: Lookup, now: Instant) -> LookupState {
        let key = LookupKey::from(&lookup);
        let lookups = &mut self.audiences[audience].lookups;
        if let Some(reply) = lookups.state_of(key) {
            return reply.clone();
        }
        if matches!(self.link, Link::Up | Link::Reporting) && lookups.open(key, now) {
            self.audiences.with_lookups.insert(audience);
            self.lookups_due.get_or_insert(now + PATIENCE);
            self.outbox.push_back(Up::Lookup(lookup));
        }
        if self.link == Link::Lost { LookupState::Unreachable } else { LookupState::Pending }
    }
}
