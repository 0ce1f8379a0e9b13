//! Changing a channel's settings.

use std::sync::Arc;

use deltafan_api::{ChannelKind, ErrorCode, Refusal, SettingsChange};

use super::proposal::{Drafting, Edit};
use super::tip::Tip;
use crate::machine::request::Reply;

pub(crate) fn configure(tip: &Tip, change: SettingsChange) -> Result<Drafting, Refusal> {
    tip.check_exists()?;
    let mut record = tip.state.record.clone();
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
        return Err(tip.takes_only_messages());
    }

    record.public = change.public.unwrap_or(record.public);
    record.size_guard = change.size_guard.unwrap_or(record.size_guard);
    if let Some(policy) = change.rollout_policy {
        record.policy = policy.map(Arc::new);
    }
    Ok(Edit { reply: Some(Reply::Settings(record.settings())), ..Edit::of_record(record) }.ready())
}
