//! Changing a channel's settings.

use std::sync::Arc;

use deltafan_api::{ChannelKind, ErrorCode, Refusal, SettingsChange};
use deltafan_core::ACCESS_KEYS_CHANNEL;

use super::latest::Latest;
use super::proposal::{Drafting, Edit};
use crate::machine::asking::Reply;

pub(crate) fn configure(latest: &Latest, change: SettingsChange) -> Result<Drafting, Refusal> {
    let mut record = latest.state.record.clone();
    // Only an admin can change a locked channel's settings, and doing so lifts the lock. The channel stays private and
    // secret, unless the change says otherwise.
    if change.public == Some(true) {
        record.unlock();
    }
    record.lock = None;
    // A name can be made secret before its first publish, so that no value is ever there unprotected.
    if !(record.secret || change.secret == Some(true)) {
        latest.check_exists()?;
    }
    if let Some(Some(factor)) = change.size_guard
        && !(factor.is_finite() && factor >= 1.0)
    {
        let message = format!("a size guard is a factor of growth, 1 or more, not {factor}");
        return Err(Refusal::new(ErrorCode::BadRequest, message));
    }
    if let Some(Some(plan)) = &change.rollout_policy {
        plan.validate().map_err(|error| Refusal::new(ErrorCode::BadPlan, error.to_string()))?;
    }
    let needs_keys = matches!(change.rollout_policy, Some(Some(_)))
        || matches!(change.size_guard, Some(Some(_)))
        || change.validate == Some(true);
    if needs_keys {
        latest.check_exists()?;
    }
    if needs_keys && record.kind == Some(ChannelKind::Messages) {
        return Err(latest.takes_only_messages());
    }

    record.public = change.public.unwrap_or(record.public);
    record.size_guard = change.size_guard.unwrap_or(record.size_guard);
    if let Some(policy) = change.rollout_policy {
        record.policy = policy.map(Arc::new);
    }
    record.enforces_policy =
        change.enforce_policy.unwrap_or(record.enforces_policy && record.policy.is_some());
    record.validates = change.validate.unwrap_or(record.validates);
    record.secret = change.secret.unwrap_or(record.secret);
    let conflict = |fault| Err(Refusal::new(ErrorCode::Conflict, format!("{} {fault}", latest.channel)));
    if record.enforces_policy && record.policy.is_none() {
        return conflict("has no rollout policy to enforce");
    }
    if !record.secret && latest.channel.as_str() == ACCESS_KEYS_CHANNEL {
        return conflict("holds tokens, so it is always secret");
    }
    if record.secret && record.public {
        return conflict("cannot be both public and secret");
    }
    if record.public {
        latest.check_exists()?;
    }
    record.note_new_settings(latest.now);
    Ok(Edit { reply: Some(Reply::new(record.settings())), ..Edit::of_record(record) }.ready())
}
