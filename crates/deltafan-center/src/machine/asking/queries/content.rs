//! A channel's keys and values.

use deltafan_api::{ErrorCode, KeyInfo, KeyList, KeysQuery, Refusal};
use deltafan_core::{Key, Position, Version};

use super::search::Search;
use crate::machine::asking::paging::page_of_unsorted;
use crate::machine::asking::request::{Reply, Response};
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

pub(super) fn value(log: &Committed, key: Key, version: Option<Version>) -> Result<Work<Response>, Refusal> {
    let (channel, rewind) = (log.channel.clone(), log.rewind_to(log.known_version(version)?)?);
    let work = Work::reading(rewind.scan(), move |found| {
        let missing = || Refusal::new(ErrorCode::NotFound, format!("{channel} has no key {key:?}"));
        rewind.content(&found?)?.get(key.as_str()).cloned().map(Reply::Value).ok_or_else(missing)
    });
    Ok(work.light_if(true))
}

/// The content of any earlier version is made of the newest, and of what the versions since have retired.
pub(super) fn blobs(log: &Committed) -> Work<Response> {
    let retired: Vec<_> = log
        .history
        .summaries_above(log.head.record.oldest_kept())
        .filter_map(|summary| summary.retired.clone())
        .collect();
    let newest = log.head.newest.content.clone();
    Work::new(move || {
        let retired = retired.iter().flat_map(|retired| retired.blobs.iter().copied());
        Ok(Reply::Blobs(newest.blobs().map(|blob| blob.sha256).chain(retired).collect()))
    })
}

pub(super) fn keys(log: &Committed, query: KeysQuery) -> Result<Work<Response>, Refusal> {
    let (channel, rewind) = (log.channel.clone(), log.rewind_to(log.known_version(query.version)?)?);
    Ok(Work::reading(rewind.scan(), move |found| {
        let (content, prefix) = (rewind.content(&found?)?, query.prefix.as_deref().unwrap_or_default());
        let search = Search::new(query.search.as_deref());
        let wanted = content
            .iter_hashed()
            .filter(|(key, _, _)| query.after.as_ref() < Some(*key) && key.as_str().starts_with(prefix))
            .filter(|(key, _, _)| search.finds(key.as_str()));
        let (listed, next) = page_of_unsorted(wanted, query.limit, |(key, _, _)| *key);
        let keys = listed
            .into_iter()
            .map(|(key, value, hash)| KeyInfo {
                key: key.clone(),
                bytes: value.len(),
                sha256: hex::encode(hash),
            })
            .collect();
        let Position { version, digest } = rewind.target();
        Ok(Reply::Keys(KeyList { channel, version, digest, keys, next }))
    }))
}
