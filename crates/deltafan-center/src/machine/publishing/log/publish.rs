//! Publishing keys, and the guards that can refuse it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytesize::ByteSize;
use deltafan_api::{Cause, ChannelKind, ErrorCode, Plan, PublishRequest, Refusal};
use deltafan_core::{Change, Manifest, Value, ValueHash, limits};

use super::bookmarks;
use super::latest::Latest;
use super::proposal::{Drafting, LIGHT_CHANGES, Proposal, is_light};
use crate::machine::counting::ledger::Snapshot;
use crate::machine::counting::rollout::Rollout;
use crate::machine::running::settings::Settings;
use crate::machine::running::work::Work;

/// How much of a key an error repeats.
const QUOTED_KEY_BYTES: usize = 80;

/// The rollout that a publish is to start.
pub(crate) struct Planned {
    pub(crate) plan: Plan,
    /// The edges from which its first wave is chosen.
    pub(crate) edges: Snapshot,
}

/// Makes the checks that do not read the content. Returns the plan that applies, if any.
pub(crate) fn admit(latest: &Latest, request: &PublishRequest) -> Result<Option<Plan>, Refusal> {
    if let Some(plan) = &request.rollout {
        plan.validate().map_err(|error| Refusal::new(ErrorCode::BadPlan, error.to_string()))?;
        if request.now {
            return Err(Refusal::new(ErrorCode::BadRequest, "give \"rollout\" or \"now\", not both"));
        }
    }
    latest.check_writable(Some(ChannelKind::State))?;
    latest.check_version(request.if_version)?;
    Ok(latest.state.record.plan_for(request).cloned())
}

/// Drafts a publish that [`admit`] has passed.
pub(crate) fn publish(
    latest: &Latest,
    author: String,
    mut request: PublishRequest,
    fresh_bytes: BTreeMap<ValueHash, u64>,
    rollout: Option<Planned>,
) -> Result<Drafting, Refusal> {
    let mut proposal = Proposal::new(latest, author, Cause::Publish)?.with_note(request.message.take())?;
    proposal.skips_policy = proposal.record.is_policy_skipped_by(&request);
    let moved = bookmarks::moved(latest, &std::mem::take(&mut request.bookmarks))?;
    let stable = latest.state.exists().then_some(latest.state.record.position);
    proposal.record.kind = Some(ChannelKind::State);
    proposal.fresh_bytes = fresh_bytes;

    let is_light = !request.replace
        && rollout.is_none()
        && request.changes.len() + request.blobs.len() <= LIGHT_CHANGES
        && is_light(proposal.base(), &take_changes(&mut request.clone()));
    let channel = latest.channel.clone();
    let settings = latest.settings.clone();
    let now = latest.now;
    let work = Work::new(move || {
        let (content, changes) = apply(proposal.base(), request, proposal.record.size_guard, &settings)?;
        if let Some(Planned { plan, edges }) = rollout.filter(|_| !changes.is_empty()) {
            let rollout = Rollout::start(
                &channel,
                plan,
                stable,
                proposal.version,
                &edges,
                settings.forget_ephemeral_after,
                now,
            )?;
            proposal.record.rollout = Some(Arc::new(rollout));
        }
        Ok(proposal.with_changes(content, changes).with_bookmarks(moved))
    });
    Ok(work.light_if(is_light))
}

/// The content after `request`, and its net difference from `old`.
pub(crate) fn apply(
    old: &Manifest,
    mut request: PublishRequest,
    size_guard: Option<f64>,
    settings: &Settings,
) -> Result<(Manifest, Vec<Change<Value>>), Refusal> {
    let asked = take_changes(&mut request);
    check_changes(&asked, settings)?;
    let asked_puts = asked.iter().filter(|change| change.value.is_some()).count();
    let mut new = if request.replace { Manifest::from_changes(asked) } else { old.apply(asked) };
    let changes = old.diff(&new);
    if changes.iter().filter(|change| change.value.is_some()).count() < asked_puts {
        // Some values did not change. Build on the old content, so that they are shared and keep their stored form.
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
    let old_bytes = old.value_bytes();
    let new_bytes = new.value_bytes();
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

fn take_changes(request: &mut PublishRequest) -> Vec<Change<Value>> {
    let listed = request.changes.drain(..).map(Change::into_general);
    listed.chain(request.blobs.drain(..).map(Change::from)).collect()
}

fn check_changes(changes: &[Change<Value>], settings: &Settings) -> Result<(), Refusal> {
    let size_bytes = changes.iter().map(|change| change.memory_bytes() as u64).sum();
    check_size("the publish", size_bytes, settings.max_publish_bytes)?;
    check_key_count(changes.iter().filter(|change| change.value.is_some()).count(), settings)?;
    let mut seen = HashSet::with_capacity(changes.len());
    for change in changes {
        let key = change.key.as_str();
        let quoted = limits::cut(key, QUOTED_KEY_BYTES);
        check_size(format_args!("the key {quoted:?}"), key.len() as u64, settings.max_key_bytes)?;
        let value_bytes = change.value.as_ref().map_or(0, Value::len);
        check_size(format_args!("the value of {quoted:?}"), value_bytes, settings.max_value_bytes)?;
        if !seen.insert(key) {
            return Err(Refusal::new(ErrorCode::BadRequest, format!("the key {quoted:?} is changed twice")));
        }
    }
    Ok(())
}

pub(super) fn check_size(what: impl std::fmt::Display, bytes: u64, limit: usize) -> Result<(), Refusal> {
    if bytes <= limit as u64 {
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

/// Refuses growth past a channel's limits. A channel that is over a limit, because that was lowered, may still shrink.
pub(super) fn check_room(old: &Manifest, new: &Manifest, settings: &Settings) -> Result<(), Refusal> {
    if new.len() > old.len() {
        check_key_count(new.len(), settings)?;
    }
    let check = |size: fn(&Manifest) -> u64, limit: usize, what: &str| {
        if size(new) <= size(old).max(limit as u64) {
            return Ok(());
        }
        let bytes = size(new);
        let readable = ByteSize(limit as u64);
        let message =
            format!("the channel would hold {bytes} bytes{what}, and the limit is {limit} ({readable})");
        Err(Refusal::new(ErrorCode::ChannelFull, message))
    };
    check(Manifest::total_bytes, settings.max_channel_bytes, "")?;
    let in_memory = " in keys, messages and values under 64 KiB (--max-channel-memory)";
    check(|content| content.memory_bytes() as u64, settings.max_channel_memory_bytes, in_memory)
}
