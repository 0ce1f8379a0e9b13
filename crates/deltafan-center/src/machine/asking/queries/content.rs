//! A channel's keys and values.

use std::collections::HashSet;

use deltafan_api::{ErrorCode, KeyInfo, KeyList, KeysQuery, Refusal};
use deltafan_core::{Key, Position, Value, ValueHash, Version};

use super::search::Search;
use crate::machine::asking::paging::{Page, page_of_unsorted};
use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

impl Read<Value> {
    /// Gives the value of a key in a version, or in the newest.
    pub fn value(key: Key, version: Option<Version>) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Exists, shows_values: true };
        Self::new(needs, move |channel, _| find_value(channel.log().durable(), key, version))
    }
}

impl ReplyBody for Value {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

fn find_value(log: &Committed, key: Key, version: Option<Version>) -> Prepared<Value> {
    let channel = log.channel.clone();
    let rewind = log.rewind_to(log.known_version(version)?)?;
    let work = Work::reading(rewind.scan(), move |rows| {
        let content = rewind.content(&rows?)?;
        let missing = || Refusal::new(ErrorCode::NotFound, format!("{channel} has no key {key:?}"));
        content.get(key.as_str()).cloned().ok_or_else(missing)
    });
    // The work is light only for the newest version, which needs no stored rows.
    Ok(work.light())
}

impl Read<HashSet<ValueHash>> {
    /// Gives the blobs that the channel's content or its history needs.
    pub fn blobs() -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Nothing, shows_values: false };
        Self::new(needs, |channel, _| blobs_in_use(channel.log().durable()))
    }
}

impl ReplyBody for HashSet<ValueHash> {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

/// Each blob of an earlier version is either in the newest, or was retired by one of the versions since.
fn blobs_in_use(log: &Committed) -> Prepared<HashSet<ValueHash>> {
    let summaries = log.history.summaries_above(log.head.record.oldest_kept());
    let retired: Vec<_> = summaries.filter_map(|summary| summary.retired.clone()).collect();
    let newest = log.head.newest.content.clone();
    Ok(Work::new(move || {
        let retired = retired.iter().flat_map(|retired| retired.blobs.iter().copied());
        Ok(newest.blobs().map(|blob| blob.sha256).chain(retired).collect())
    }))
}

impl Read<KeyList> {
    /// Lists keys, with the size and the hash of each value.
    pub fn keys(query: KeysQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Exists, shows_values: true };
        Self::new(needs, move |channel, _| list_keys(channel.log().durable(), query))
    }
}

impl ReplyBody for KeyList {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

fn list_keys(log: &Committed, query: KeysQuery) -> Prepared<KeyList> {
    let channel = log.channel.clone();
    let rewind = log.rewind_to(log.known_version(query.version)?)?;
    Ok(Work::reading(rewind.scan(), move |rows| {
        let content = rewind.content(&rows?)?;
        let prefix = query.prefix.as_deref().unwrap_or_default();
        let search = Search::new(query.search.as_deref());
        let is_wanted = |key: &Key| {
            query.after.as_ref() < Some(key) && key.as_str().starts_with(prefix) && search.finds(key.as_str())
        };
        let wanted = content.iter_hashed().filter(|(key, _, _)| is_wanted(key));
        let Page { rows, next } = page_of_unsorted(wanted, query.limit, |(key, _, _)| *key);
        let mut keys = Vec::with_capacity(rows.len());
        for (key, value, hash) in rows {
            keys.push(KeyInfo { key: key.clone(), bytes: value.len(), sha256: hex::encode(hash) });
        }
        let Position { version, digest } = rewind.target();
        Ok(KeyList { channel, version, digest, keys, next })
    }))
}
