//! Ending a divergence, with a version that is far above all that the fleet may hold.

use std::sync::Arc;

use deltafan_api::{Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, Refusal};
use deltafan_core::cursor::{LAST_KEY, message_number};
use deltafan_core::{Change, Manifest, Position, Value, Version};

use super::expiries::{Expiry, ExpiryChange};
use super::messages::set_last;
use super::proposal::{Edit, Proposal, version_after};
use super::state::{Horizons, Record};
use super::tip::Tip;
use crate::machine::time::WallMs;

/// A relay's stable position, and its content.
pub(crate) type FleetContent = (Position, Vec<Change<Value>>);

pub(crate) fn propose(tip: &Tip, author: String, fleet: Option<&FleetContent>) -> Result<Proposal, Refusal> {
    let (foreign, newest) = (tip.check_diverged()?, tip.state.version());
    let note = format!("kept the {}'s content", if fleet.is_some() { "fleet" } else { "center" });
    let mut proposal = Proposal::new(tip, author, Cause::Recovery)?.with_note(Some(note))?;
    let fetched = fleet.map_or(Version::ZERO, |(position, _)| position.version);
    proposal.version = version_after(newest.max(foreign).max(fetched), Version::JUMP)?;
    proposal.record.diverged = None;
    doubt_messages(&mut proposal.record);
    proposal.record.jumps.push((newest, proposal.version));
    Ok(proposal)
}

/// Edges may know other messages under the numbers so far, or have passed some that now come back.
fn doubt_messages(record: &mut Record) {
    if record.last_message > 0 {
        record.horizons = Some(Arc::new(Horizons { doubted: record.last_message, ..record.horizons() }));
    }
}

/// `stable` is the content that everyone may have.
pub(crate) fn keep_center(mut proposal: Proposal, stable: &Manifest) -> Edit {
    let record = &mut proposal.record;
    if record.kind.is_none() {
        // To the center it does not exist, so the fleet is told that it is deleted.
        record.erased_below = proposal.version;
    }
    if record.kind != Some(ChannelKind::State) {
        // Edges' cursors may be past the center's numbers, and would skip new messages in silence.
        record.last_message += Version::JUMP;
    }
    let last = (record.kind == Some(ChannelKind::Messages)).then(|| set_last(record.last_message));
    proposal.with_content(stable.apply(last))
}

pub(crate) fn keep_fleet(
    mut proposal: Proposal,
    (position, changes): FleetContent,
    now: WallMs,
) -> Result<Edit, Refusal> {
    let record = &mut proposal.record;
    let fleet_last = last_message_in(&changes).filter(|_| record.kind != Some(ChannelKind::State));
    record.kind = Some(if fleet_last.is_some() { ChannelKind::Messages } else { ChannelKind::State });
    record.last_message = record.last_message.max(fleet_last.unwrap_or(0));
    doubt_messages(record);
    let last = fleet_last.map(|_| set_last(record.last_message));

    // Relays do not know when messages expire, so each gets a whole life again.
    let at = now.after(DEFAULT_MESSAGE_TTL);
    let numbers = changes.iter().filter(|_| last.is_some()).filter_map(|change| message_number(&change.key));
    proposal.expiries =
        Some(ExpiryChange::Replace(Box::new(numbers.map(|number| Expiry { at, number }).collect())));

    let content = Manifest::from_changes(changes);
    if content.digest() != position.digest {
        return Err(bad_fetch("does not match its digest"));
    }
    Ok(proposal.with_content(content.apply(last)))
}

/// The newest message's number, if `changes` are the content of a message channel.
fn last_message_in(changes: &[Change<Value>]) -> Option<u64> {
    let mut others = changes.iter().filter(|change| message_number(&change.key).is_none());
    let last = others.next().filter(|only| only.key.as_str() == LAST_KEY && others.next().is_none())?;
    str::from_utf8(last.value.as_ref()?.in_memory()?)
        .ok()?
        .parse()
        .ok()
        .filter(|number| *number <= Version::MAX.get())
}

pub(crate) fn bad_fetch(fault: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!("the relay's content {fault}; nothing was changed, so try again"),
    )
}
