//! Publishing keys, and the guards that can refuse it.

use std::collections::HashSet;
use std::sync::Arc;

use bytesize::ByteSize;
use deltafan_api::{Cause, ChannelKind, ErrorCode, Plan, PublishRequest, Refusal};
use deltafan_core::{Change, Content, limits};

use super::proposal::{Drafting, Proposal, is_light};
use super::tip::Tip;
use crate::machine::ledger::Snapshot;
use crate::machine::rollout::Rollout;
use crate::machine::settings::Settings;
use crate::machine::work::Work;

/// How much of a key an error repeats.
const QUOTED_KEY_BYTES: usize = 80;

/// Checks what needs no look at the content. Returns the plan that applies, if any.
pub(crate) fn admit(tip: &Tip, request: &PublishRequest) -> Result<Option<Plan>, Refusal> {
    if let Some(plan) = &request.rollout {
        plan.validate().map_err(|error| Refusal::new(ErrorCode::BadPlan, error.to_string()))?;
        if request.now {
            return Err(Refusal::new(ErrorCode::BadRequest, "give \"rollout\" or \"now\", not both"));
        }
    }
    tip.check_writable(Some(ChannelKind::State))?;
    tip.check_version(request.if_version)?;
    Ok(tip.state.record.plan_for(request).cloned())
}

/// Drafts a publish that [`admit`] has passed. Its rollout, if any, starts among the edges of the snapshot.
pub(crate) fn publish(
    tip: &Tip,
    author: String,
    mut request: PublishRequest,
    rollout: Option<(Plan, Snapshot)>,
) -> Result<Drafting, Refusal> {
    let mut proposal = Proposal::new(tip, author, Cause::Publish)?.with_note(request.message.take())?;
    let stable = tip.state.exists().then_some(tip.state.record.position);
    proposal.record.kind = Some(ChannelKind::State);

    let is_light = !request.replace && rollout.is_none() && is_light(proposal.base(), &request.changes);
    let (channel, settings, now) = (tip.channel.clone(), tip.settings.clone(), tip.now);
    let work = Work::new(move || {
        let (content, changes) = apply(proposal.base(), request, proposal.record.size_guard, &settings)?;
        if let Some((plan, edges)) = rollout.filter(|_| !changes.is_empty()) {
            let rollout = Rollout::start(&channel, plan, stable, proposal.version, &edges, now)?;
            proposal.record.rollout = Some(Arc::new(rollout));
        }
        Ok(proposal.with_changes(content, changes))
    });
    Ok(work.light_if(is_light))
}

/// The content after `request`, and its net difference from `old`.
pub(crate) fn apply(
    old: &Content,
    request: PublishRequest,
    size_guard: Option<f64>,
    settings: &Settings,
) -> Result<(Content, Vec<Change>), Refusal> {
    check_changes(&request.changes, settings)?;
    let mut new =
        if request.replace { Content::from_changes(request.changes) } else { old.apply(request.changes) };
    let changes = old.diff(&new);
    if request.replace && changes.len() < new.len() {
        // Rebuilt on the old content, so that the two share what did not change.
        new = old.apply(changes.iter().cloned());
    }

    let removed = changes.iter().filter(|change| change.value.is_none()).count();
    if (request.replace || request.refuse_mass_delete)
        && !request.allow_mass_delete
        && removed * 2 > old.len()
    {
        let message = format!(
            "this would remove {removed} of the channel's {} keys; \
             if that is meant, set allow_mass_delete (--allow-mass-delete)",
            old.len()
        );
        return Err(Refusal::new(ErrorCode::MassDelete, message));
    }
    check_room(old, &new, settings)?;
    let (old_bytes, new_bytes) = (old.value_bytes(), new.value_bytes());
    if let Some(factor) = size_guard
        && !request.allow_growth
        && old_bytes > 0
        && new_bytes as f64 > old_bytes as f64 * factor
    {
        let message = format!(
            "this would grow the channel from {old_bytes} to {new_bytes} bytes, past its size guard of {factor} \
             times; if that is meant, set allow_growth (--allow-growth)"
        );
        return Err(Refusal::new(ErrorCode::SizeGuard, message));
    }
    Ok((new, changes))
}

fn check_changes(changes: &[Change], settings: &Settings) -> Result<(), Refusal> {
    let size_bytes = changes.iter().map(Change::size_bytes).sum();
    check_size("the publish", size_bytes, settings.max_publish_bytes)?;
    check_key_count(changes.iter().filter(|change| change.value.is_some()).count(), settings)?;
    let mut seen = HashSet::with_capacity(changes.len());
    for change in changes {
        let key = change.key.as_str();
        let quoted = limits::cut(key, QUOTED_KEY_BYTES);
        check_size(format_args!("the key {quoted:?}"), key.len(), settings.max_key_bytes)?;
        let value_bytes = change.size_bytes() - key.len();
        check_size(format_args!("the value of {quoted:?}"), value_bytes, settings.max_value_bytes)?;
        if !seen.insert(key) {
            return Err(Refusal::new(ErrorCode::BadRequest, format!("the key {quoted:?} is changed twice")));
        }
    }
    Ok(())
}

pub(super) fn check_size(what: impl std::fmt::Display, bytes: usize, limit: usize) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("{what} has {bytes} bytes, and the limit is {limit} ({})", ByteSize(limit as u64));
    Err(Refusal::new(ErrorCode::TooLarge, message))
}

fn check_key_count(keys: usize, settings: &Settings) -> Result<(), Refusal> {
    if keys <= settings.max_channel_keys {
        return Ok(());
    }
    let message =
        format!("the channel would hold {keys} keys, and the limit is {}", settings.max_channel_keys);
    Err(Refusal::new(ErrorCode::ChannelFull, message))
}

/// Refuses growth past a channel's limits. One that is past a lowered limit may still shrink.
pub(super) fn check_room(old: &Content, new: &Content, settings: &Settings) -> Result<(), Refusal> {
    if new.len() > old.len() {
        check_key_count(new.len(), settings)?;
    }
    let (bytes, limit) = (new.size_bytes(), settings.max_channel_bytes);
    if bytes > limit && bytes > old.size_bytes() {
        let message = format!(
            "the channel would hold {bytes} bytes, and the limit is {limit} ({})",
            ByteSize(limit as u64)
        );
        return Err(Refusal::new(ErrorCode::ChannelFull, message));
    }
    Ok(())
}
