//! An earlier version for an edge that has applied nothing, and has rejected the one that it was sent.

use std::collections::BTreeSet;

use deltafan_core::{SignedPosition, Version};
use deltafan_link::{Down, Fallback};

use super::context::{FeedContext, Prepared};
use crate::machine::counting::ledger::Entries;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::{Committed, Rewind};
use crate::machine::running::work::{JobKind, Work};

/// Chooses the last version that the fleet accepted, for an edge that has rejected `rejected`.
///
/// It gives `None` if the fleet has accepted `rejected` itself. So edges cannot read history for as long as the newest
/// version is in good use.
pub(crate) fn choose(log: &Committed, entries: &Entries, rejected: Version) -> Option<Version> {
    let record = &log.head.record;
    let history = &log.history;
    let stable = record.stable().version;
    let counts = entries.counts(record.target(stable));
    let is_in_doubt =
        if rejected == stable { counts.acked <= counts.failed } else { rejected == log.head.version() };
    if !is_in_doubt || record.is_of_messages() {
        return None;
    }
    let is_bad = |version| {
        version >= rejected
            || history.is_rolled_back(version)
            || history.was_rejected(version)
            || entries.have_mostly_rejected(version)
    };
    // Prefer a version that other edges run, since it is known to work. One that they all skipped may be as bad as
    // the newest.
    let cohorts = entries.groups(Version::ZERO).filter(|(_, edges)| *edges > 0);
    let in_use: BTreeSet<_> = cohorts.map(|(standing, _)| standing.answers.applied()).collect();
    let is_in_history = |version| version > record.erased_below && history.summary(version).is_some();
    let newest_good = in_use.into_iter().rev().find(|version| is_in_history(*version) && !is_bad(*version));
    newest_good.or_else(|| history.rollback_target(record.erased_below, is_bad))
}

/// Replies to the relay's request with `version`, as changes from `base`, which is the relay's stable version.
pub(crate) fn send(link: LinkId, request: u64, base: Version, version: Version, context: &mut FeedContext) {
    let log = context.log;
    if let Ok(base) = log.rewind_to(base)
        && let Ok(earlier) = log.rewind_to(version)
        && context.has_room_for_job(link)
    {
        let is_deletion = false;
        let position =
            SignedPosition::sign(context.signer.keys(), &log.channel, earlier.target(), is_deletion);
        let work = Work::reading(Rewind::scan_for_all([&earlier, &base]), move |rows| {
            let changes = rows.and_then(|rows| Ok(base.content(&rows)?.diff(&earlier.content(&rows)?)));
            let fallback =
                changes.map_or(Fallback::Unavailable, |changes| Fallback::Found { position, changes });
            Prepared::FellBack { request, fallback }
        });
        context.start(link, JobKind::CatchUp, work);
    } else {
        context.outbox.send(link, Down::FellBack { request, fallback: Fallback::Unavailable });
    }
}
