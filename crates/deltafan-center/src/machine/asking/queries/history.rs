//! A channel's versions, and how the edges stand with each.

use std::collections::BTreeMap;

use deltafan_api::{Cause, ErrorCode, History, HistoryQuery, Refusal, VersionInfo};
use deltafan_core::{Position, Version};

use crate::machine::asking::paging::{Page, page};
use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::counting::ledger::{Snapshot, VersionCounts};
use crate::machine::counting::status::View;
use crate::machine::publishing::log::{Committed, VersionRow, version_of};
use crate::machine::running::work::Work;
use crate::rows::{self, BadRow};
use crate::store::{Scan, Table};

impl Read<History> {
    /// Lists versions, newest first.
    pub fn history(query: HistoryQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::Exists, shows_values: false };
        Self::new(needs, move |channel, context| {
            list_versions(channel.log().durable(), &query, context.snapshot(channel.name()))
        })
    }
}

impl ReplyBody for History {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

fn list_versions(log: &Committed, query: &HistoryQuery, edges: Snapshot) -> Prepared<History> {
    let newest_first = log.history.summaries().rev().map(|summary| summary.position.version);
    let older = newest_first.filter(|version| query.before.is_none_or(|before| *version < before));
    let Page { rows: listed, next } = page(older, query.limit, |version| *version);
    let scan = scan_of(log, &listed);
    let mut views = BTreeMap::new();
    for version in listed {
        views.insert(version, View::new(log, log.target(version), edges.clone()));
    }

    let channel = log.channel.clone();
    Ok(Work::cancellable(scan, move |found, cancel| {
        let found = found?;
        // A write may drop the oldest versions before their rows are read. An empty page would then wrongly
        // say that history ends here.
        if found.is_empty() && !views.is_empty() {
            let message = format!("the history of {channel} changed as it was read; try again");
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        let unreadable = |fault: BadRow| {
            Refusal::new(ErrorCode::Internal, format!("the history of {channel} cannot be read: {fault}"))
        };
        let mut versions = Vec::new();
        for row in found.iter().rev().take_while(|_| !cancel.is_cancelled()) {
            let version = version_of(row).map_err(unreadable)?;
            let stored: VersionRow = rows::decode(&row.value).map_err(unreadable)?;
            if let Some(view) = views.get(&version) {
                versions.push(describe(version, stored, view));
            }
        }
        Ok(History { channel, versions, next })
    }))
}

/// The scan that reads the rows of these versions, if there are any.
fn scan_of(log: &Committed, newest_first: &[Version]) -> Option<Scan> {
    let from = rows::number_key(newest_first.last()?.get());
    let until = rows::number_key(newest_first.first()?.get() + 1);
    Some(Scan::range(Table::Versions, log.channel.as_str(), from, until))
}

fn describe(version: Version, stored: VersionRow, view: &View) -> VersionInfo {
    let VersionCounts { counts, reasons, rolled_back, .. } = view.version_counts();
    VersionInfo {
        version,
        digest: Some(stored.digest),
        published_at: stored.published_at.into(),
        author: stored.author,
        message: stored.message,
        cause: stored.cause,
        changes: stored.changes,
        empty: stored.digest == Position::default().digest,
        number: stored.last_message.filter(|_| stored.cause == Cause::Message),
        restored: stored.restored,
        rolled_back,
        skipped_policy: stored.skipped_policy,
        retained: true,
        counts,
        reasons,
    }
}
