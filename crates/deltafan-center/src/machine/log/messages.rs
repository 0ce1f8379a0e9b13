//! Message channels: numbering what is sent, and deleting what has expired.

use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, Refusal};
use deltafan_core::cursor::{LAST_KEY, message_key};
use deltafan_core::{Change, Value};

use super::expiries::{Expiry, ExpiryChange};
use super::proposal::{Drafting, Proposal, is_light};
use super::publish::{check_room, check_size};
use super::tip::Tip;
use crate::machine::work::Work;

/// The author of versions that no token asked for.
pub(crate) const CENTER_AS_AUTHOR: &str = "center";
const SHORTEST_TTL: Duration = Duration::from_millis(1);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 24 * 60 * 60);
/// The most messages that one version expires, which keeps its commit short.
pub(super) const EXPIRED_AT_ONCE: usize = 2048;

/// The change that says which message is the newest.
pub(super) fn set_last(number: u64) -> Change<Value> {
    Change::put(LAST_KEY.parse().expect("a plain word is a key"), number.to_string()).into_general()
}

pub(crate) fn send(
    tip: &Tip,
    author: String,
    body: Bytes,
    ttl: Option<Duration>,
) -> Result<Drafting, Refusal> {
    let ttl = ttl.unwrap_or(DEFAULT_MESSAGE_TTL);
    if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
        return Err(Refusal::new(ErrorCode::BadRequest, "a message's ttl must be from 1ms to 3650d"));
    }
    check_size("the message", body.len() as u64, tip.settings.max_value_bytes)?;
    tip.check_writable(Some(ChannelKind::Messages))?;

    let mut proposal = Proposal::new(tip, author, Cause::Message)?;
    let number = proposal.record.last_message + 1;
    (proposal.record.last_message, proposal.record.kind) = (number, Some(ChannelKind::Messages));
    proposal.expiries = Some(ExpiryChange::Add(Expiry { at: tip.now.after(ttl), number }));

    let changes = vec![Change::put(message_key(number), body).into_general(), set_last(number)];
    let (is_light, settings) = (is_light(proposal.base(), &changes), tip.settings.clone());
    let work = Work::new(move || {
        let content = proposal.base().apply(changes.iter().cloned());
        check_room(proposal.base(), &content, &settings)?;
        Ok(proposal.with_changes(content, changes))
    });
    Ok(work.light_if(is_light))
}

pub(super) fn expire(tip: &Tip) -> Result<Drafting, Refusal> {
    let mut proposal = Proposal::new(tip, CENTER_AS_AUTHOR.to_owned(), Cause::Expiry)?;
    let gone: Vec<_> =
        tip.expiries.iter().take_while(|expiry| expiry.at <= tip.now).take(EXPIRED_AT_ONCE).collect();
    let changes: Vec<_> =
        gone.iter().map(|expiry| Change { key: message_key(expiry.number), value: None }).collect();
    proposal.expiries = Some(ExpiryChange::Remove(gone));
    let is_light = is_light(proposal.base(), &changes);
    let work = Work::new(move || {
        let content = proposal.base().apply(changes);
        Ok(proposal.with_content(content))
    });
    Ok(work.light_if(is_light))
}
