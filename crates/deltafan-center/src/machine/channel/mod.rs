//! One channel: its content and history, and the writes that change them.

mod chores;
mod commit;
mod diff;
mod draft;
mod fingerprints;
mod history;
mod messages;
mod pipeline;
mod proposal;
mod publish;
mod reading;
mod receipts;
mod record;
mod recovery;
mod rewind;
mod rollback;
mod upkeep;

use std::time::Instant;

use deltafan_api::{ChannelInfo, ChannelKind, ErrorCode, Refusal};
use deltafan_core::{ChannelName, Version};

pub(crate) use self::chores::CENTER_AS_AUTHOR;
pub(crate) use self::draft::read_value_row;
pub(crate) use self::fingerprints::Verdict;
pub(crate) use self::history::{History, Outcome};
use self::messages::Expiries;
use self::pipeline::Pipeline;
pub(crate) use self::pipeline::{Asker, Pending, Task};
use self::proposal::Proposal;
use self::receipts::Receipts;
pub(crate) use self::record::{Edition, Record, State};
use self::recovery::Fetch;
pub(crate) use self::rewind::Rewind;
use super::audit::Audits;
use super::context::Context;
use super::gauges::Footprint;
use super::ledger::{Ledger, Redelivery};
use super::replication::Followers;
use super::rollout::Gate;
use super::status::{Curves, Ripening, Waits};
use super::time::earliest;

/// There may be one for each device of a fleet, so what only a busy channel needs is boxed.
pub(crate) struct Channel {
    pub(crate) name: ChannelName,
    /// What is durable. Nothing newer is ever shown, sent or answered.
    pub(crate) head: State,
    /// Whether the store has its record.
    pub(crate) is_stored: bool,
    pub(crate) history: History,
    pub(crate) receipts: Receipts,
    pub(crate) expiries: Expiries,
    pipeline: Option<Box<Pipeline>>,
    /// The channel starts no write of its own before this.
    chores_resume_at: Option<Instant>,
    /// The highest version seen from another history, until a recovery.
    pub(crate) foreign: Option<Version>,
    fetch: Option<Box<Fetch>>,
    pub(crate) followers: Followers,
    pub(crate) ledger: Ledger,
    pub(crate) redelivery: Redelivery,
    /// Judges the present wave of a running rollout.
    pub(crate) gate: Option<Box<Gate>>,
    pub(crate) waits: Waits,
    pub(crate) curves: Curves,
    /// Finds the newest version that is old enough for its ack rate to matter.
    pub(crate) aging: Ripening,
    pub(crate) audits: Audits,
    /// What the center's census holds for it.
    pub(crate) footprint: Footprint,
    /// What the center's alarms hold for it.
    pub(crate) alarm: Option<Instant>,
}

pub(crate) fn no_such_channel(name: &ChannelName) -> Refusal {
    Refusal::new(ErrorCode::NotFound, format!("there is no channel {name}; its first publish creates it"))
}

impl Channel {
    pub(crate) fn new(name: ChannelName) -> Self {
        Self {
            name,
            head: State::default(),
            is_stored: false,
            history: History::default(),
            receipts: Receipts::default(),
            expiries: Expiries::default(),
            pipeline: None,
            chores_resume_at: None,
            foreign: None,
            fetch: None,
            followers: Followers::default(),
            ledger: Ledger::default(),
            redelivery: Redelivery::default(),
            gate: None,
            waits: Waits::default(),
            curves: Curves::default(),
            aging: Ripening::default(),
            audits: Audits::default(),
            footprint: Footprint::default(),
            alarm: None,
        }
    }

    /// Does all that the channel's state and the time call for. Calling it again does no harm.
    pub(crate) fn advance(&mut self, context: &mut Context) {
        self.replicate(context);
        self.ledger.forget_the_long_gone(&self.name, context);
        self.redeliver(context);
        self.judge_wave(context);
        self.expire_fetch(context);
        self.queue_chore(context);
        self.run_pipeline(context);
        self.run_audits(context);
        self.aging.advance(context.now);
        self.sample_curves(context.now);
        self.answer_waits(context);
    }

    pub(crate) fn next_deadline(&self, context: &Context) -> Option<Instant> {
        earliest([
            self.followers.deadline(),
            self.ledger.forget_at,
            self.redelivery.deadline(),
            self.gate.as_ref().and_then(|gate| gate.deadline()),
            self.fetch.as_ref().map(|fetch| fetch.deadline),
            self.chore_deadline(context),
            self.audits.deadline(),
            self.aging.deadline(),
            self.waits.deadline(),
        ])
    }

    /// Whether dropping the channel would lose nothing.
    pub(crate) fn is_vacant(&self) -> bool {
        !self.is_stored
            && self.pipeline.is_none()
            && !self.is_diverged()
            && self.followers.is_empty()
            && self.ledger.is_empty()
            && !self.ledger.has_unsaved_pages()
    }

    pub(crate) fn is_diverged(&self) -> bool {
        self.foreign.is_some()
    }

    pub(crate) fn current_footprint(&self) -> Footprint {
        let aged = Some(self.aging.ripe()).filter(|aged| self.head.exists() && !aged.is_zero());
        let rate = aged.and_then(|aged| self.ledger.counts(self.target(aged)).ack_rate);
        Footprint {
            exists: self.head.exists(),
            diverged: self.is_diverged(),
            public: self.head.record.public,
            rolling_out: self.head.record.live_rollout().is_some(),
            ack_rate: rate.map(|percent| (percent * 100.0).round() as u16),
        }
    }

    pub(crate) fn info(&self) -> ChannelInfo {
        let (record, content) = (&self.head.record, &self.head.newest.content);
        ChannelInfo {
            channel: self.name.clone(),
            version: record.position.version,
            digest: record.position.digest,
            keys: content.len() as u64,
            bytes: content.value_bytes() as u64,
            kind: record.kind.unwrap_or(ChannelKind::State),
            published_at: self.history.published_at(record.position.version).unwrap_or_default().into(),
            public: record.public,
            diverged: self.is_diverged(),
            rollout: record.rollout.as_ref().map(|rollout| rollout.state),
            counts: self.newest_counts(),
        }
    }
}
