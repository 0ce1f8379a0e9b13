//! Reading a channel's keys, values and history.

use std::collections::BTreeMap;

use deltafan_api::{ErrorCode, History, HistoryQuery, KeyInfo, KeyList, KeysQuery, Refusal, VersionInfo};
use deltafan_core::{ChannelName, Content, Key, Version};

use super::Channel;
use super::history::{VersionRow, version_of};
use crate::machine::listing::{page, page_of_unsorted};
use crate::machine::rows::{self, BadRow};
use crate::machine::{Answer, Job, Reply, RequestId};
use crate::store::{Scan, Table};

fn value_of(channel: &ChannelName, content: &Content, key: &Key) -> Answer {
    let missing = || Refusal::new(ErrorCode::NotFound, format!("{channel} has no key {key:?}"));
    content.get(key.as_str()).cloned().map(Reply::Value).ok_or_else(missing)
}

impl Channel {
    pub(crate) fn newest_value(&self, key: &Key) -> Answer {
        value_of(&self.name, &self.head.newest.content, key)
    }

    pub(crate) fn value_job(&self, id: RequestId, key: Key, version: Version) -> Result<Job, Refusal> {
        let (channel, rewind) = (self.name.clone(), self.rewind_to(version)?);
        Ok(Job::answering(id, rewind.scan(), move |found| {
            value_of(&channel, &rewind.content(&found?)?, &key)
        }))
    }

    pub(crate) fn keys_job(&self, id: RequestId, query: KeysQuery) -> Result<Job, Refusal> {
        let (channel, rewind) = (self.name.clone(), self.rewind_to(self.known_version(query.version)?)?);
        Ok(Job::answering(id, rewind.scan(), move |found| {
            let content = rewind.content(&found?)?;
            let prefix = query.prefix.as_deref().unwrap_or_default();
            let wanted = content
                .iter_hashed()
                .filter(|(key, _, _)| query.after.as_ref() < Some(*key) && key.as_str().starts_with(prefix));
            let (listed, next) = page_of_unsorted(wanted, query.limit, |(key, _, _)| *key);
            let keys = listed
                .into_iter()
                .map(|(key, value, hash)| KeyInfo {
                    key: key.clone(),
                    bytes: value.len() as u64,
                    sha256: hex::encode(hash),
                })
                .collect();
            Ok(Reply::Keys(KeyList {
                channel,
                version: rewind.target.version,
                digest: rewind.target.digest,
                keys,
                next,
            }))
        }))
    }

    pub(crate) fn history_job(&self, id: RequestId, query: &HistoryQuery) -> Job {
        let versions = self.history.entries().rev().map(|entry| entry.position.version);
        let older = versions.filter(|version| query.before.is_none_or(|before| *version < before));
        let (versions, next) = page(older, query.limit, |version| *version);
        let scan = versions.last().zip(versions.first()).map(|(oldest, newest)| {
            let (from, until) = (rows::number_key(oldest.get()), rows::number_key(newest.get() + 1));
            Scan::range(Table::Versions, self.name.as_str(), from, until)
        });
        let standings: BTreeMap<_, _> = versions
            .into_iter()
            .map(|version| match self.history.outcome(version) {
                Some(outcome) => (version, (outcome.counts, outcome.reasons.clone(), outcome.rolled_back)),
                None => {
                    let target = self.target(version);
                    (version, (self.ledger.counts(target), self.ledger.reasons(target), false))
                }
            })
            .collect();

        let channel = self.name.clone();
        Job::answering(id, scan, move |found| {
            let unreadable = |fault: BadRow| {
                Refusal::new(ErrorCode::Internal, format!("the history of {channel} cannot be read: {fault}"))
            };
            let (mut standings, mut versions) = (standings, Vec::new());
            for row in found?.iter().rev() {
                let version = version_of(row).map_err(unreadable)?;
                let stored: VersionRow = rows::decode(&row.value).map_err(unreadable)?;
                let (counts, reasons, rolled_back) = standings.remove(&version).unwrap_or_default();
                versions.push(VersionInfo {
                    version,
                    digest: stored.digest,
                    published_at: stored.published_at.into(),
                    author: stored.author,
                    message: stored.message,
                    cause: stored.cause,
                    changes: stored.changes,
                    restored: stored.restored,
                    rolled_back,
                    retained: true,
                    counts,
                    reasons,
                });
            }
            Ok(Reply::History(History { channel, versions, next }))
        })
    }
}
