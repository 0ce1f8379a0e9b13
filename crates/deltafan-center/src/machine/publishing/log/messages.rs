//! Message channels: numbering what is sent, and deleting what has expired, is cancelled or must make room.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{
    BookmarkMove, Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, MAX_BATCH_MESSAGES, Refusal, Timestamp,
};
use deltafan_core::cursor::{
    LAST_KEY, SKIPPED_KEY, cancelled_key, expiry_key, is_cancelled, message_key, set_expiries,
    sharing_expiry_key,
};
use deltafan_core::{Change, Key, Manifest, Value, Version};

use super::bookmarks;
use super::expiries::ExpiryChange;
use super::latest::Latest;
use super::proposal::{Drafting, Proposal, is_light};
use super::publish::{check_room, check_size};
use super::state::Horizons;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::WallMs;
use crate::machine::running::work::Work;

/// The author of versions that no token asked for.
pub(crate) const CENTER_AS_AUTHOR: &str = crate::new_event::CENTER;
const SHORTEST_TTL: Duration = Duration::from_millis(1);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 24 * 60 * 60);
/// The most messages that one version expires, which keeps its commit short.
pub(super) const EXPIRED_AT_ONCE: usize = 2048;
/// A full channel drops one in this many of its messages at once, which costs little more than dropping one.
const EVICTED_FRACTION: usize = 128;
/// A message has a key for its body, or for its cancellation. It may be the last to need the key with its expiry.
const MOST_KEYS_PER_MESSAGE: usize = 2;
/// A message channel's fingerprints reach back this many versions, so that its store does not grow for good.
const FINGERPRINTED_VERSIONS: u64 = 100_000;

/// The change that says which message is the newest.
pub(super) fn set_last(number: u64) -> Change<Value> {
    Change::put(LAST_KEY.parse().expect("a plain word is a key"), number.to_string()).into_general()
}

/// The change that lists `numbers` as skipped, so that edges do not think that they have missed those messages.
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
    latest: &Latest,
    author: String,
    bodies: Vec<Bytes>,
    ttl: Option<Duration>,
    written_at: Option<Timestamp>,
    moves: &[BookmarkMove],
) -> Result<Drafting, Refusal> {
    let ttl = ttl.unwrap_or(DEFAULT_MESSAGE_TTL);
    if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
        return Err(Refusal::new(ErrorCode::BadRequest, "a message's ttl must be from 1ms to 3650d"));
    }
    for body in &bodies {
        check_size("the message", body.len() as u64, latest.settings.max_value_bytes)?;
    }
    let count = bodies.len();
    let most = most_messages(latest.settings).clamp(1, MAX_BATCH_MESSAGES);
    if count > most {
        return Err(Refusal::new(
            ErrorCode::TooLarge,
            format!("a batch has at most {most} messages, not {count}"),
        ));
    }
    latest.check_writable(Some(ChannelKind::Messages))?;

    let moved = bookmarks::moved_with_messages(latest, moves)?;
    let mut proposal = Proposal::new(latest, author, Cause::Message)?;
    if bodies.is_empty() {
        return Ok(proposal.unchanged().with_bookmarks(moved).ready());
    }
    // After a restore, numbers go on from the floor.
    let first = proposal.record.last_message.max(proposal.record.floor.get()) + 1;
    let last = first + count as u64 - 1;
    let numbers = first..=last;
    let skipped = proposal.record.last_message + 1..=first - 1;
    let fingerprinted = Version::new(proposal.version.get().saturating_sub(FINGERPRINTED_VERSIONS));
    let horizons =
        Horizons { fingerprinted: fingerprinted.unwrap_or_default(), ..proposal.record.horizons() };
    proposal.record.last_message = last;
    proposal.record.kind = Some(ChannelKind::Messages);
    proposal.record.horizons = Some(Arc::new(horizons));

    let mut changes = vec![set_last(last)];
    if !skipped.is_empty() {
        changes.push(skip(proposal.base(), skipped));
    }
    // A source whose clock is ahead must not make the message live longer.
    let expires_at = written_at.map_or(latest.now, |at| WallMs::from(at).min(latest.now)).after(ttl);
    if expires_at <= latest.now {
        let content = proposal.base().apply(changes.iter().cloned());
        return Ok(proposal.with_changes(content, changes).with_bookmarks(moved).ready());
    }
    for (number, body) in numbers.clone().zip(bodies) {
        changes.push(Change::put(message_key(number), body).into_general());
    }
    // The expiry is part of the signed content, so that an edge which is cut off from the center still knows it.
    let expiries = set_expiries(proposal.base(), numbers.clone(), expires_at.0);
    changes.extend(expiries.into_iter().map(Change::into_general));
    let evicted = evict(latest, count, changes.iter().map(Change::memory_bytes).sum());
    // The evicted messages may share a key of expiries with the new ones. It has just been put, and must not be deleted.
    let still_needed = expiry_key(first);
    changes.extend(removals(proposal.base(), &evicted).into_iter().filter(|it| it.key != still_needed));
    proposal.expiries = Some(ExpiryChange::Add { numbers, expires_at, evicted });
    let is_light = is_light(proposal.base(), &changes);
    let settings = latest.settings.clone();
    let work = Work::new(move || {
        let content = proposal.base().apply(changes.iter().cloned());
        check_room(proposal.base(), &content, &settings)?;
        Ok(proposal.with_changes(content, changes).with_bookmarks(moved))
    });
    Ok(work.light_if(is_light))
}

fn most_messages(settings: &Settings) -> usize {
    settings.max_channel_messages.min(settings.max_channel_keys.saturating_sub(1) / MOST_KEYS_PER_MESSAGE)
}

/// The oldest messages that must go to make room for `count` new ones, which have `size_bytes` together.
fn evict(latest: &Latest, count: usize, size_bytes: usize) -> Vec<u64> {
    let content = &latest.state.newest.content;
    let most_messages = most_messages(latest.settings);
    let most_bytes = latest.settings.max_channel_bytes.min(latest.settings.max_channel_memory_bytes);
    let messages = latest.state.newest.messages + count;
    let bytes = content.memory_bytes() + size_bytes;
    if (messages <= most_messages && bytes <= most_bytes) || size_bytes > most_bytes {
        return Vec::new();
    }
    let spare = |limit: usize| limit - limit / EVICTED_FRACTION;
    let surplus_messages = messages.saturating_sub(spare(most_messages)).min(EXPIRED_AT_ONCE);
    let mut surplus_bytes = bytes.saturating_sub(spare(most_bytes));

    let durable = &latest.committed.head.record;
    let staged = durable.last_message.max(durable.floor.get()) + 1..=latest.state.record.last_message;
    let mut evicted = Vec::new();
    for number in latest.expiries.oldest_first().chain(staged) {
        if evicted.len() >= surplus_messages && surplus_bytes == 0 {
            break;
        }
        if let Some((key, value)) = stored_as(content, number) {
            surplus_bytes = surplus_bytes.saturating_sub(key.as_str().len() + value.len() as usize);
            evicted.push(number);
        }
    }
    evicted
}

/// The key and value of a message's body, or of its cancellation.
fn stored_as(content: &Manifest, number: u64) -> Option<(Key, &Value)> {
    let find = |key: Key| content.get(key.as_str()).map(|value| (key, value));
    find(message_key(number)).or_else(|| find(cancelled_key(number)))
}

/// The changes that delete these messages from `content`, and each key of expiries that no other message needs.
pub(super) fn removals(content: &Manifest, numbers: &[u64]) -> Vec<Change<Value>> {
    let gone: BTreeSet<u64> = numbers.iter().copied().collect();
    let mut keys: Vec<Key> =
        gone.iter().filter_map(|number| stored_as(content, *number)).map(|(key, _)| key).collect();
    let mut groups: Vec<_> = gone.iter().map(|number| sharing_expiry_key(*number)).collect();
    groups.dedup();
    for mut group in groups {
        let key = expiry_key(*group.start());
        let is_needed = group.any(|number| !gone.contains(&number) && stored_as(content, number).is_some());
        if !is_needed && content.get(key.as_str()).is_some() {
            keys.push(key);
        }
    }
    keys.into_iter().map(|key| Change { key, value: None }).collect()
}

pub(crate) fn cancel(latest: &Latest, author: String, number: u64) -> Result<Drafting, Refusal> {
    latest.check_exists()?;
    latest.committed.check_sent(number)?;
    latest.check_writable(Some(ChannelKind::Messages))?;
    let mut proposal =
        Proposal::new(latest, author, Cause::Cancellation)?.with_note(Some(format!("message {number}")))?;
    let key = message_key(number);
    let changes = if is_cancelled(proposal.base(), number) {
        Vec::new()
    } else if proposal.base().get(key.as_str()).is_some() {
        vec![Change { key, value: None }, Change::put(cancelled_key(number), "").into_general()]
    } else {
        let message = format!("message {number} of {} has expired, so no edge will begin it", latest.channel);
        return Err(Refusal::new(ErrorCode::Conflict, message));
    };
    proposal.expiries = Some(ExpiryChange::Cancel(number));
    Ok(draft(proposal, changes))
}

pub(super) fn expire(latest: &Latest) -> Result<Drafting, Refusal> {
    let mut proposal = Proposal::new(latest, CENTER_AS_AUTHOR.to_owned(), Cause::Expiry)?;
    let due = latest.expiries.soonest_first().take_while(|expiry| expiry.at <= latest.now);
    let gone: Vec<_> = due.take(EXPIRED_AT_ONCE).map(|expiry| expiry.number).collect();
    let changes = removals(proposal.base(), &gone);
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
