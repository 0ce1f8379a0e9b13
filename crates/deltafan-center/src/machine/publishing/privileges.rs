//! The writes that a channel's settings keep for admins.
//!
//! They are checked as a write is drafted, so none can slip past a setting that is being changed.

use deltafan_api::{ErrorCode, PublishRequest, Refusal};
use deltafan_core::Version;

use crate::machine::asking::Operation;
use crate::machine::publishing::log::Latest;

/// Refuses what a publisher may not do. `rollback_target` tells where a rollback without a version goes.
pub(crate) fn check(
    latest: &Latest,
    write: &Operation,
    rollback_target: impl FnOnce() -> Option<Version>,
) -> Result<(), Refusal> {
    let record = &latest.state.record;
    // No setting limits these, so they are safe whatever the settings were.
    let is_always_allowed =
        matches!(write, Operation::Abort(_) | Operation::Messages { .. } | Operation::Cancel(_));
    if !is_always_allowed {
        check_unlocked(latest)?;
    }
    if matches!(write, Operation::Settings(change) if record.secret && change.secret == Some(false)) {
        let message = format!("{} is secret, and only an admin may change that", latest.channel);
        return Err(Refusal::new(ErrorCode::Forbidden, message));
    }
    let Some(policy) = record.policy.as_deref().filter(|_| record.enforces_policy) else { return Ok(()) };
    let deed = match write {
        Operation::Publish(request) => return check_publish(latest, request),
        Operation::Promote(_) => "promote a wave",
        // A publisher who could choose the version could bring back one that a gate has stopped.
        Operation::Rollback(request) if request.to.is_some() && request.to != rollback_target() => {
            "choose the version to roll back to; a plain rollback is allowed"
        }
        Operation::Delete => "delete the channel",
        Operation::Erase(_) => "erase versions, to which a rollback could go",
        Operation::Settings(change) if change.enforce_policy == Some(false) => "stop enforcing it",
        Operation::Settings(change) => match &change.rollout_policy {
            Some(None) => "clear it",
            Some(Some(plan)) if !plan.honours(policy) => "weaken it or change its waves",
            _ => return Ok(()),
        },
        Operation::Rollback(_) | Operation::Abort(_) | Operation::Messages { .. } | Operation::Cancel(_) => {
            return Ok(());
        }
    };
    Err(kept_for_admins(latest, deed))
}

pub(crate) fn check_publish(latest: &Latest, request: &PublishRequest) -> Result<(), Refusal> {
    check_unlocked(latest)?;
    let record = &latest.state.record;
    if !(record.enforces_policy && record.is_policy_skipped_by(request)) {
        return Ok(());
    }
    Err(kept_for_admins(
        latest,
        if request.now { "skip it" } else { "publish by other waves or a weaker plan" },
    ))
}

fn check_unlocked(latest: &Latest) -> Result<(), Refusal> {
    if latest.state.record.lock.is_none() {
        return Ok(());
    }
    let name = latest.channel;
    let message = format!(
        "{name} is locked, because a restore may have lost changes to its settings; an admin can check them, \
         and run `deltafan recover {name} --keep settings`"
    );
    Err(Refusal::new(ErrorCode::Forbidden, message))
}

fn kept_for_admins(latest: &Latest, deed: &str) -> Refusal {
    let message = format!("{} enforces its rollout policy, so only an admin may {deed}", latest.channel);
    Refusal::new(ErrorCode::Forbidden, message)
}
