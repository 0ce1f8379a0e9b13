//! A channel's versions, and how the edges stand with each.

use std::collections::BTreeMap;

use deltafan_api::{Cause, ErrorCode, History, HistoryQuery, Refusal, VersionInfo};
use deltafan_core::Position;

use crate::machine::asking::paging::page;
use crate::machine::asking::request::{Reply, Response};
use crate::machine::counting::ledger::{Outcome, Snapshot};
use crate::machine::counting::status::View;
use crate::machine::publishing::log::{Committed, VersionRow, version_of};
use crate::machine::running::work::Work;
use crate::rows::{self, BadRow};
use crate::store::{Scan, Table};

pub(super) fn history(log: &Committed, query: &HistoryQuery, edges: Snapshot) -> Work<Response> {
    let versions = log.history.summaries().rev().map(|summary| summary.position.version);
    let older = versions.filter(|version| query.before.is_none_or(|before| *version < before));
    let (listed, next) = page(older, query.limit, |version| *version);
    let scan = listed.last().zip(listed.first()).map(|(oldest, newest)| {
        let (from, until) = (rows::number_key(oldest.get()), rows::number_key(newest.get() + 1));
        Scan::range(Table::Versions, log.channel.as_str(), from, until)
    });
    let view = |version| (version, View::new(log, log.target(version), edges.clone()));
    let views: BTreeMap<_, _> = listed.into_iter().map(view).collect();

    let (channel, expects_rows) = (log.channel.clone(), scan.is_some());
    Work::cancellable(scan, move |found, cancel| {
        let unreadable = |fault: BadRow| {
            Refusal::new(ErrorCode::Internal, format!("the history of {channel} cannot be read: {fault}"))
        };
        let found = found?;
        // A write may drop the oldest versions before they are read, but an empty page would be untrue.
        if found.is_empty() && expects_rows {
            let message = format!("the history of {channel} changed as it was read; try again");
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        let mut versions = Vec::new();
        for row in found.iter().rev().take_while(|_| !cancel.is_cancelled()) {
            let version = version_of(row).map_err(unreadable)?;
            let stored: VersionRow = rows::decode(&row.value).map_err(unreadable)?;
            let Some(Outcome { counts, reasons, rolled_back, .. }) = views.get(&version).map(View::outcome)
            else {
                continue;
            };
            versions.push(VersionInfo {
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
            });
        }
        Ok(Reply::History(History { channel, versions, next }))
    })
}
