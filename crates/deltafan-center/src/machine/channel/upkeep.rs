//! Changing a channel's settings, and deleting it.

use std::sync::Arc;

use deltafan_api::{Cause, ChannelKind, ErrorCode, Refusal, SettingsChange};

use super::{Asker, Channel, Record, no_such_channel};
use crate::machine::Reply;
use crate::machine::context::Context;

impl Channel {
    pub(super) fn change_settings(&mut self, asker: Asker, change: SettingsChange) -> Result<(), Refusal> {
        if !self.head.exists() {
            return Err(no_such_channel(&self.name));
        }
        let mut record = self.head.record.clone();
        if let Some(Some(factor)) = change.size_guard
            && !(factor.is_finite() && factor >= 1.0)
        {
            let message = format!("a size guard is a factor of growth, 1 or more, not {factor}");
            return Err(Refusal::new(ErrorCode::BadRequest, message));
        }
        if let Some(Some(plan)) = &change.rollout_policy {
            plan.validate().map_err(|error| Refusal::new(ErrorCode::BadPlan, error.to_string()))?;
        }
        let needs_keys =
            matches!(change.rollout_policy, Some(Some(_))) || matches!(change.size_guard, Some(Some(_)));
        if needs_keys && record.kind == Some(ChannelKind::Messages) {
            return Err(self.takes_only_messages());
        }

        record.public = change.public.unwrap_or(record.public);
        record.size_guard = change.size_guard.unwrap_or(record.size_guard);
        if let Some(policy) = change.rollout_policy {
            record.policy = policy.map(Arc::new);
        }
        self.stage_reply(Some(asker), Ok(Reply::Settings(record.settings())).into());
        self.stage_record(record);
        Ok(())
    }

    /// Publishes a last, empty version. Only what keeps versions and numbers from being reused stays.
    pub(super) fn begin_deletion(
        &mut self,
        asker: Asker,
        author: String,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        self.check_writable(&self.head.record, None)?;
        if !self.head.exists() {
            return Err(no_such_channel(&self.name));
        }
        let mut proposal = self.propose(Some(asker), author, Cause::Deletion)?;
        proposal.record = Record {
            erased_below: proposal.version,
            last_message: proposal.record.last_message,
            jumps: proposal.record.jumps,
            ..Record::default()
        };
        proposal.messages_gone = self.expiries.iter().collect();
        let draft = self.basis(&proposal).draft_erasure();
        self.stage(proposal, draft, context)
    }
}
