//! Ending a divergence, with a version that is far above all that the fleet may hold.

use deltafan_api::{Cause, ChannelKind, ErrorCode, Recovered, Refusal};
use deltafan_core::cursor::{expiry_ms, is_of_messages, last_number, message_number};
use deltafan_core::{Change, Manifest, Position, Value, Version};

use super::erasure::erase_before;
use super::expiries::{Expiry, ExpiryChange};
use super::messages::{removals, set_last};
use super::proposal::{Drafting, Edit, Proposal, describe};
use super::safeguards::Safeguards;
use super::tip::Tip;
use crate::machine::asking::Reply;
use crate::machine::publishing::restore::unused_number;
use crate::machine::running::time::WallMs;
use crate::store::Batch;

/// What a relay serves to everyone.
pub(crate) struct FleetContent {
    pub(crate) position: Position,
    pub(crate) changes: Vec<Change<Value>>,
    /// Whether this version deleted the channel.
    pub(crate) is_deleted: bool,
}

pub(crate) fn propose(tip: &Tip, author: String, fleet: Option<&FleetContent>) -> Result<Proposal, Refusal> {
    let foreign = tip.check_diverged()?;
    let note = format!("kept the {}'s content", if fleet.is_some() { "fleet" } else { "center" });
    let mut proposal = Proposal::new(tip, author, Cause::Recovery)?.with_note(Some(note))?;
    let fetched = fleet.map_or(Version::ZERO, |fleet| fleet.position.version);
    let highest = tip.state.record.highest_number().max(foreign.max(fetched).get());
    proposal.version = unused_number(highest, tip.now);

    let record = &mut proposal.record;
    // The lock that may follow would outrank these, and an unlock would then go back to the backup's settings.
    if let Some(returned) = tip.returned {
        returned.apply_to(record);
    }
    record.diverged = None;
    record.doubt_bookmarks();
    record.floor = proposal.version;
    record.skips.clone_from(&tip.state.record.skips);
    record.jumps.push((tip.state.version(), proposal.version));
    match lost_safeguards(tip) {
        Some(lost) if fleet.is_some() => lost.narrow_readers_of(record, tip.now),
        Some(_) => {}
        None => {
            if fleet.is_some() {
                record.lock_and_forget_readers()
            } else {
                record.lock()
            }
            // The older safeguards that some relay may hold must not unlock it.
            record.note_new_settings(tip.now);
        }
    }
    Ok(proposal)
}

/// The safeguards of the newest lost version, if a relay has given them back.
fn lost_safeguards<'a>(tip: &Tip<'a>) -> Option<&'a Safeguards> {
    tip.lost.filter(|lost| Some(lost.newest) >= tip.foreign)
}

/// Has the recovery erase what the lost versions erased, or may have. Give the batch to [`Edit::followed_by`].
pub(crate) fn repeat_erasure(tip: &Tip, proposal: &mut Proposal) -> Batch {
    let record = &tip.state.record;
    let kept_from = lost_safeguards(tip).map_or(proposal.version, |lost| lost.kept_from);
    if record.kind != Some(ChannelKind::State) || kept_from <= record.oldest_kept() {
        return Batch::new();
    }
    // If that version is itself a lost one, all of the center's come before it, whatever their numbers.
    let kept_from = if record.has_published(kept_from) { kept_from } else { proposal.version };
    erase_before(kept_from, tip.channel, proposal)
}

impl Edit {
    pub(crate) fn followed_by(mut self, batch: Batch) -> Self {
        self.batch.append(batch);
        self
    }
}

/// Gives a locked channel the settings that it had before, unless a relay has just given back newer ones.
pub(crate) fn unlock(tip: &Tip) -> Result<Drafting, Refusal> {
    let mut record = tip.state.record.clone();
    if record.lock.is_none() {
        return Err(Refusal::new(ErrorCode::Conflict, format!("{} is not locked", tip.channel)));
    }
    if let Some(returned) = tip.returned {
        returned.apply_to(&mut record);
    }
    record.unlock();
    if !record.public {
        // Some relay may hold public settings of the very same time.
        record.note_new_settings(record.settings_changed_at);
    }
    let unchanged = describe(tip.channel.clone(), record.position, false);
    let reply = Reply::new(Recovered { channels: vec![unchanged], refused: Vec::new() });
    Ok(Edit { reply: Some(reply), ..Edit::of_record(record) }.ready())
}

/// `stable` is the content that everyone may have.
pub(crate) fn keep_center(mut proposal: Proposal, stable: &Manifest) -> Edit {
    let record = &mut proposal.record;
    if record.kind == Some(ChannelKind::Messages) {
        // The lost messages are given up. The gap tells the edges that lack them to make up for that.
        record.last_message = record.floor.get();
    }
    let last = (record.kind == Some(ChannelKind::Messages)).then(|| set_last(record.last_message));
    // A diverged channel deletes nothing, so some messages may be past their time. They must not go out again.
    let now = proposal.published_at;
    let numbers = stable.iter().filter(|_| last.is_some()).filter_map(|(key, _)| message_number(key));
    let expired = numbers.filter(|number| expiry_ms(stable, *number).is_some_and(|at| WallMs(at) <= now));
    let gone: Vec<_> = expired.collect();
    let content = stable.apply(gone.iter().flat_map(|number| removals(stable, *number)).chain(last));
    proposal.expiries = (!gone.is_empty()).then_some(ExpiryChange::Remove(gone));
    proposal.with_content(content)
}

pub(crate) fn keep_fleet(
    mut proposal: Proposal,
    FleetContent { position, changes, .. }: FleetContent,
    now: WallMs,
) -> Result<Edit, Refusal> {
    let content = Manifest::from_changes(changes);
    if content.digest() != position.digest {
        return Err(bad_fetch("does not match its digest"));
    }
    proposal.record.kept_fleet_at = proposal.version;
    let record = &mut proposal.record;
    let may_be_messages = record.kind != Some(ChannelKind::State) && is_of_messages(&content);
    let fleet_last = last_number(&content).filter(|last| may_be_messages && *last <= Version::MAX.get());
    record.kind = Some(if fleet_last.is_some() { ChannelKind::Messages } else { ChannelKind::State });
    record.last_message = record.last_message.max(fleet_last.unwrap_or(0));

    let mut changes = Vec::new();
    let mut expiries = Vec::new();
    if fleet_last.is_some() {
        changes.push(set_last(record.last_message));
        for number in content.iter().filter_map(|(key, _)| message_number(key)) {
            // A message that does not say when it expires goes too, since any time given to it might be too long.
            match expiry_ms(&content, number).map(WallMs).filter(|at| *at > now) {
                Some(at) => expiries.push(Expiry { at, number }),
                None => changes.extend(removals(&content, number)),
            }
        }
    }
    proposal.expiries = Some(ExpiryChange::Replace(Box::new(expiries.into_iter().collect())));
    Ok(proposal.with_content(content.apply(changes)))
}

pub(crate) fn bad_fetch(fault: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!("the relay's content {fault}; nothing was changed, so try again"),
    )
}
