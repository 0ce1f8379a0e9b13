//! Ending a divergence, with a version that is far above all that the fleet may hold.

use deltafan_api::{Cause, ChannelKind, ErrorCode, Recovered, Refusal};
use deltafan_core::cursor::{expiry_ms, is_of_messages, last_number, message_number};
use deltafan_core::{Change, Manifest, Position, Value, Version};

use super::erasure::erase_before;
use super::expiries::{Expiry, ExpiryChange};
use super::latest::Latest;
use super::messages::{removals, set_last};
use super::proposal::{Drafting, Edit, Proposal, describe_unchanged};
use super::safeguards::Safeguards;
use super::state::Gap;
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

pub(crate) fn propose(
    latest: &Latest,
    author: String,
    fleet: Option<&FleetContent>,
) -> Result<Proposal, Refusal> {
    let foreign = latest.check_diverged()?;
    let note = format!("kept the {}'s content", if fleet.is_some() { "fleet" } else { "center" });
    let mut proposal = Proposal::new(latest, author, Cause::Recovery)?.with_note(Some(note))?;
    let fetched = fleet.map_or(Version::ZERO, |fleet| fleet.position.version);
    let highest = latest.state.record.highest_number().max(foreign.max(fetched).get());
    proposal.version = unused_number(highest, latest.now);

    let record = &mut proposal.record;
    // Take the relays' settings first. A lock that is set below would count as newer than them, and an unlock would then
    // go back to the settings of the backup.
    if let Some(returned) = latest.returned {
        returned.apply_to(record);
    }
    record.diverged = None;
    record.doubt_bookmarks();
    record.floor = proposal.version;
    record.skips.clone_from(&latest.state.record.skips);
    record.jumps.push(Gap { before: latest.state.version(), after: proposal.version });
    match lost_safeguards(latest) {
        Some(lost) if fleet.is_some() => lost.narrow_readers_of(record, latest.now),
        Some(_) => {}
        None => {
            if fleet.is_some() {
                record.lock_and_forget_readers()
            } else {
                record.lock()
            }
            // The older safeguards that some relay may hold must not unlock it.
            record.note_new_settings(latest.now);
        }
    }
    Ok(proposal)
}

/// The safeguards of the newest lost version, if a relay has given them back.
fn lost_safeguards<'a>(latest: &Latest<'a>) -> Option<&'a Safeguards> {
    latest.lost.filter(|lost| Some(lost.newest) >= latest.foreign)
}

/// Has the recovery erase what the lost versions erased, or may have. Give the batch to [`Edit::followed_by`].
pub(crate) fn repeat_erasure(latest: &Latest, proposal: &mut Proposal) -> Batch {
    let record = &latest.state.record;
    let kept_from = lost_safeguards(latest).map_or(proposal.version, |lost| lost.kept_from);
    if record.kind != Some(ChannelKind::State) || kept_from <= record.oldest_kept() {
        return Batch::new();
    }
    // If `kept_from` is a lost version, every version that the center has is older, whatever its number. Erase them all.
    let kept_from = if record.has_published(kept_from) { kept_from } else { proposal.version };
    erase_before(kept_from, latest.channel, proposal)
}

impl Edit {
    pub(crate) fn followed_by(mut self, batch: Batch) -> Self {
        self.batch.append(batch);
        self
    }
}

/// Gives a locked channel the settings that it had before, unless a relay has just given back newer ones.
pub(crate) fn unlock(latest: &Latest) -> Result<Drafting, Refusal> {
    let mut record = latest.state.record.clone();
    if record.lock.is_none() {
        return Err(Refusal::new(ErrorCode::Conflict, format!("{} is not locked", latest.channel)));
    }
    if let Some(returned) = latest.returned {
        returned.apply_to(&mut record);
    }
    record.unlock();
    if !record.public {
        // Make these settings the newer ones, since some relay may hold public settings with the very same time.
        record.note_new_settings(record.settings_changed_at);
    }
    let unchanged = describe_unchanged(latest.channel.clone(), record.position);
    let reply = Reply::new(Recovered { channels: vec![unchanged], refused: Vec::new() });
    Ok(Edit { reply: Some(reply), ..Edit::of_record(record) }.ready())
}

/// Recovers with the center's content. `stable` is the content that every edge may have.
pub(crate) fn keep_center(mut proposal: Proposal, stable: &Manifest) -> Edit {
    if proposal.record.kind != Some(ChannelKind::Messages) {
        return proposal.with_content(stable.clone());
    }
    // The lost messages are given up. From the gap in the numbers, an edge learns that it may have missed some.
    proposal.record.last_message = proposal.record.floor.get();
    // A diverged channel deletes nothing, so some messages may be past their time. They must not go out again.
    let now = proposal.published_at;
    let has_expired = |number: &u64| expiry_ms(stable, *number).is_some_and(|at| WallMs(at) <= now);
    let gone: Vec<_> = stable.iter().filter_map(|(key, _)| message_number(key)).filter(has_expired).collect();
    let removed = removals(stable, &gone).into_iter();
    let content = stable.apply(removed.chain([set_last(proposal.record.last_message)]));
    proposal.expiries = (!gone.is_empty()).then_some(ExpiryChange::Remove(gone));
    proposal.with_content(content)
}

/// Recovers with the content that a relay has sent.
pub(crate) fn keep_fleet(mut proposal: Proposal, fleet: FleetContent, now: WallMs) -> Result<Edit, Refusal> {
    let content = Manifest::from_changes(fleet.changes);
    if content.digest() != fleet.position.digest {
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
        let mut gone = Vec::new();
        for number in content.iter().filter_map(|(key, _)| message_number(key)) {
            // A message that does not say when it expires goes too, since any time given to it might be too long.
            match expiry_ms(&content, number).map(WallMs).filter(|at| *at > now) {
                Some(at) => expiries.push(Expiry { at, number }),
                None => gone.push(number),
            }
        }
        changes.extend(removals(&content, &gone));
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
