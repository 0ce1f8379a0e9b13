//! Making staged writes durable, and only then letting them show.

use std::mem;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::Version;

use super::history::{Entry, Trim};
use super::messages::Expiry;
use super::{Channel, Outcome, Pending, State};
use crate::machine::context::Context;
use crate::machine::{RequestId, rows};
use crate::store::{Batch, StoreError, Table};

/// Writes that are committed together, and what follows from them.
#[derive(Default)]
pub(super) struct Group {
    /// False if it holds only answers.
    pub(super) has_writes: bool,
    pub(super) batch: Batch,
    pub(super) versions: Vec<Entry>,
    pub(super) outcomes: Vec<(Version, Outcome)>,
    pub(super) messages_sent: Vec<Expiry>,
    pub(super) messages_gone: Vec<Expiry>,
    pub(super) replies: Vec<(RequestId, Pending)>,
}

impl Group {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_writes && self.replies.is_empty()
    }
}

pub(super) struct Committing {
    group: Group,
    state: State,
    trim: Trim,
    /// The receipts that the store holds once this is durable, by number.
    receipts: std::ops::Range<u64>,
}

impl Channel {
    pub(super) fn commit_staged(&mut self, context: &mut Context) {
        let mut group = mem::take(&mut self.pipeline().staged);
        if !group.has_writes {
            return self.send_replies(group.replies, context);
        }
        let (state, scope) = (self.tip().clone(), self.name.as_str());
        let mut batch = mem::take(&mut group.batch);
        batch.put(Table::Channels, scope, [], rows::encode(&state.record));
        let trim = self.history.plan_trim(&group.versions, state.record.erased_below, &context.settings);
        trim.write(scope, &mut batch);
        let receipts = self.receipts.plan_trim(scope, &mut batch, context);

        let commit = context.commit(batch);
        context.commits.insert(commit, self.name.clone());
        self.pipeline().committing = Some(Committing { group, state, trim, receipts });
    }

    pub(crate) fn committed(&mut self, outcome: Result<(), StoreError>, context: &mut Context) {
        let Some(committing) = self.pipeline().committing.take() else { return };
        match outcome {
            Ok(()) => self.adopt(committing, context),
            Err(error) => self.abandon(committing.group, &error, context),
        }
    }

    fn adopt(&mut self, Committing { group, state, trim, receipts }: Committing, context: &mut Context) {
        let before = mem::replace(&mut self.head, state).record;
        self.is_stored = true;
        self.receipts.adopt(receipts);
        self.expiries.adopt(group.messages_sent, &group.messages_gone);
        context.totals.publishes += group.versions.len() as u64;
        self.history.adopt(group.versions, group.outcomes, &trim);

        let version = self.head.version();
        if version != before.position.version {
            self.redelivery.note_version(version, context);
            self.aging.push(version, context.settings.ack_rate_age, context.now);
            self.curves.begin(version, context.now);
        }
        let record = &self.head.record;
        let rollout_moved = record.rollout != before.rollout;
        if rollout_moved || record.position != before.position || record.public != before.public {
            self.followers.withdraw_offer();
        }
        if self.head.record.recovered_at() != before.recovered_at() {
            self.leave_divergence(context);
        }
        if rollout_moved {
            self.take_up_rollout(before.live_rollout(), context);
        }
        self.send_replies(group.replies, context);
    }

    /// Drops the failed commit and all that was staged on top of it.
    fn abandon(&mut self, failed: Group, error: &StoreError, context: &mut Context) {
        let head = self.head.clone();
        let pipeline = self.pipeline();
        pipeline.tip = head;
        let staged = mem::take(&mut pipeline.staged);
        let drafting = pipeline.drafting.take().and_then(|(_, asker)| asker);
        self.receipts.drop_staged();
        self.rest_from_chores(context);

        let refusal = Refusal::new(ErrorCode::Unavailable, format!("nothing was changed, because {error}"));
        let waiting = failed.replies.into_iter().chain(staged.replies).map(|(id, _)| id);
        for id in waiting.chain(drafting.map(|asker| asker.id)) {
            context.reply_for(&self.name, id, Err(refusal.clone()));
        }
    }

    fn send_replies(&self, replies: Vec<(RequestId, Pending)>, context: &mut Context) {
        for (id, pending) in replies {
            let answer = match pending {
                Pending::Ready(answer) => *answer,
                Pending::Rollout => self.rollout_reply(context),
            };
            context.reply_for(&self.name, id, answer);
        }
    }
}
