//! Message channels: numbering what is sent, and deleting what has expired, is cancelled or must make room.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{
    BookmarkMove, Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, MAX_BATCH_MESSAGES, Refusal,
};
use deltafan_core::cursor::{LAST_KEY, SKIPPED_KEY, cancelled_key, is_cancelled, message_key};
use deltafan_core::{Change, Manifest, Value, Version};

use super::bookmarks;
use super::expiries::ExpiryChange;
use super::proposal::{Drafting, Proposal, is_light};
use super::publish::{check_room, check_size};
use super::state::Horizons;
use super::tip::Tip;
use crate::machine::settings::Settings;
use crate::machine::work::Work;

/// The author of versions that no token asked for.
pub(crate) const CENTER_AS_AUTHOR: &str = crate::events::CENTER;
const SHORTEST_TTL: Duration = Duration::from_millis(1);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 24 * 60 * 60);
/// The most messages that one version expires, which keeps its commit short.
pub(super) const EXPIRED_AT_ONCE: usize = 2048;
/// A full channel drops this fraction of its messages at once, which costs little more than dropping one.
const EVICTED_FRACTION: usize = 128;
/// A message channel's fingerprints reach back this many versions, so that its store does not grow for good.
const FINGERPRINTED_VERSIONS: u64 = 100_000;

/// The change that says which message is the newest.
pub(super) fn set_last(number: u64) -> Change<Value> {
    Change::put(LAST_KEY.parse().expect("a plain word is a key"), number.to_string()).into_general()
}

/// The change that adds `numbers` to those which no message has, so that edges do not take them for missed ones.
fn skip(content: &Manifest, numbers: RangeInclusive<u64>) -> Change<Value> {
    let mut stretches = Vec::new();
    if let Some(earlier) = content.get(SKIPPED_KEY).and_then(Value::in_memory) {
        stretches.extend_from_slice(earlier);
        stretches.push(b',');
    }
    stretches.extend(format!("{}-{}", numbers.start(), numbers.end()).bytes());
    Change::put(SKIPPED_KEY.parse().expect("a plain word is a key"), stretches).into_general()
}

/// Sends the messages as one version.
pub(crate) fn send(
    tip: &Tip,
    author: String,
    bodies: Vec<Bytes>,
    ttl: Option<Duration>,
    moves: &[BookmarkMove],
) -> Result<Drafting, Refusal> {
    let ttl = ttl.unwrap_or(DEFAULT_MESSAGE_TTL);
    if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
        return Err(Refusal::new(ErrorCode::BadRequest, "a message's ttl must be from 1ms to 3650d"));
    }
    for body in &bodies {
        check_size("the message", body.len() as u64, tip.settings.max_value_bytes)?;
    }
    let (count, most) = (bodies.len(), most_messages(tip.settings).clamp(1, MAX_BATCH_MESSAGES));
    if count > most {
        return Err(Refusal::new(
            ErrorCode::TooLarge,
            format!("a batch has at most {most} messages, not {count}"),
        ));
    }
    tip.check_writable(Some(ChannelKind::Messages))?;

    let moved = bookmarks::moved(tip, moves)?;
    let mut proposal = Proposal::new(tip, author, Cause::Message)?;
    if bodies.is_empty() {
        return Ok(proposal.unchanged().with_bookmarks(moved).ready());
    }
    let last = proposal.record.last_message.max(proposal.record.floor.get());
    let skipped = proposal.record.last_message + 1..=last;
    let mut horizons = proposal.record.horizons();
    let (numbers, number) = (last + 1..=last + count as u64, last + count as u64);
    let oldest = Version::new(proposal.version.get().saturating_sub(FINGERPRINTED_VERSIONS));
    horizons = Horizons { fingerprinted: oldest.unwrap_or_default(), ..horizons };
    let record = &mut proposal.record;
    (record.last_message, record.kind, record.horizons) =
        (number, Some(ChannelKind::Messages), Some(Arc::new(horizons)));

    let puts = numbers
        .clone()
        .zip(bodies)
        .map(|(number, body)| Change::put(message_key(number), body).into_general());
    let mut changes: Vec<_> = puts.chain([set_last(number)]).collect();
    if !skipped.is_empty() {
        changes.push(skip(proposal.base(), skipped));
    }
    let (evicted, removals): (_, Vec<_>) =
        evict(tip, count, changes.iter().map(Change::memory_bytes).sum()).into_iter().unzip();
    changes.extend(removals);
    proposal.expiries = Some(ExpiryChange::Add(numbers, tip.now.after(ttl), evicted));
    let (is_light, settings) = (is_light(proposal.base(), &changes), tip.settings.clone());
    let work = Work::new(move || {
        let content = proposal.base().apply(changes.iter().cloned());
        check_room(proposal.base(), &content, &settings)?;
        Ok(proposal.with_changes(content, changes).with_bookmarks(moved))
    });
    Ok(work.light_if(is_light))
}

fn most_messages(settings: &Settings) -> usize {
    settings.max_channel_messages.min(settings.max_channel_keys.saturating_sub(1))
}

/// The oldest messages, which must go so that `count` more fit, of `size_bytes` together.
fn evict(tip: &Tip, count: usize, size_bytes: usize) -> Vec<(u64, Change<Value>)> {
    let (content, settings) = (&tip.state.newest.content, tip.settings);
    let most_messages = most_messages(settings);
    let most_bytes = settings.max_channel_bytes.min(settings.max_channel_memory_bytes);
    let (messages, bytes) = (content.len().saturating_sub(1) + count, content.memory_bytes() + size_bytes);
    if (messages <= most_messages && bytes <= most_bytes) || size_bytes > most_bytes {
        return Vec::new();
    }
    let spare = |limit: usize| limit - limit / EVICTED_FRACTION;
    let mut surplus_messages = messages.saturating_sub(spare(most_messages)).min(EXPIRED_AT_ONCE);
    let mut surplus_bytes = bytes.saturating_sub(spare(most_bytes));
    let durable = &tip.committed.head.record;
    let staged = durable.last_message.max(durable.floor.get()) + 1..=tip.state.record.last_message;
    let oldest = tip
        .expiries
        .oldest_first()
        .chain(staged)
        .filter_map(|number| Some((number, removal(content, number)?)));
    let is_needed = |(_, removal): &(u64, Change<Value>)| {
        let is_needed = surplus_messages > 0 || surplus_bytes > 0;
        let freed = removal.memory_bytes() + content.get(removal.key.as_str()).map_or(0, Value::len) as usize;
        (surplus_messages, surplus_bytes) =
            (surplus_messages.saturating_sub(1), surplus_bytes.saturating_sub(freed));
        is_needed
    };
    oldest.take_while(is_needed).collect()
}

/// The change that deletes a message, or the key that stands in for it.
fn removal(content: &Manifest, number: u64) -> Option<Change<Value>> {
    let key = [message_key, cancelled_key]
        .into_iter()
        .map(|key_of| key_of(number))
        .find(|key| content.get(key.as_str()).is_some());
    key.map(|key| Change { key, value: None })
}

pub(crate) fn cancel(tip: &Tip, author: String, number: u64) -> Result<Drafting, Refusal> {
    tip.check_exists()?;
    tip.committed.check_sent(number)?;
    tip.check_writable(Some(ChannelKind::Messages))?;
    let mut proposal =
        Proposal::new(tip, author, Cause::Cancellation)?.with_note(Some(format!("message {number}")))?;
    let changes = match removal(proposal.base(), number) {
        Some(_) if is_cancelled(proposal.base(), number) => Vec::new(),
        Some(removal) => vec![removal, Change::put(cancelled_key(number), "").into_general()],
        None => {
            let message =
                format!("message {number} of {} has expired, so no edge will begin it", tip.channel);
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
    };
    proposal.expiries = Some(ExpiryChange::Cancel(number));
    Ok(draft(proposal, changes))
}

pub(super) fn expire(tip: &Tip) -> Result<Drafting, Refusal> {
    let mut proposal = Proposal::new(tip, CENTER_AS_AUTHOR.to_owned(), Cause::Expiry)?;
    let due = tip.expiries.soonest_first().take_while(|expiry| expiry.at <= tip.now);
    let gone: Vec<_> = due.take(EXPIRED_AT_ONCE).map(|expiry| expiry.number).collect();
    let changes = gone.iter().filter_map(|number| removal(proposal.base(), *number)).collect();
    proposal.expiries = Some(ExpiryChange::Remove(gone));
    Ok(draft(proposal, changes))
}

fn draft(proposal: Proposal, changes: Vec<Change<Value>>) -> Drafting {
    let is_light = is_light(proposal.base(), &changes);
    let work = Work::new(move || {
        let content = proposal.base().apply(changes.iter().cloned());
        Ok(proposal.with_changes(content, changes))
    });
    work.light_if(is_light)
}
