//! An earlier version for an edge that has applied nothing, and has rejected the one that it was sent.

use std::collections::BTreeSet;

use deltafan_core::{SignedPosition, Version};
use deltafan_link::{Down, Fallback};

use super::supply::{Prepared, Supply};
use crate::machine::counting::ledger::Entries;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::{Committed, Rewind};
use crate::machine::running::work::{JobKind, Work};

/// The last version that the fleet accepted, unless that is `rejected` itself. So history stays closed to edges for as
/// long as the newest version is in good use.
pub(crate) fn choose(log: &Committed, entries: &Entries, rejected: Version) -> Option<Version> {
    let (record, history) = (&log.head.record, &log.history);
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
    // What other edges run is known to work. A version that they all skipped may be as bad as the newest.
    let groups = entries.groups(Version::ZERO).filter(|(_, edges)| *edges > 0);
    let in_use: BTreeSet<_> = groups.map(|(standing, _)| standing.answers.applied()).collect();
    let mut usable =
        in_use.into_iter().rev().filter(|it| *it > record.erased_below && history.summary(*it).is_some());
    usable.find(|it| !is_bad(*it)).or_else(|| history.rollback_target(record.erased_below, is_bad))
}

/// Replies with `version`, as changes from the relay's `base`.
pub(crate) fn send(link: LinkId, request: u64, (base, version): (Version, Version), supply: &mut Supply) {
    let rewinds = supply.log.rewind_to(base).and_then(|base| Ok((base, supply.log.rewind_to(version)?)));
    let Some((base, earlier)) = rewinds.ok().filter(|_| supply.has_room_for_job(link)) else {
        return supply.outbox.send(link, Down::FellBack { request, fallback: Fallback::Unavailable });
    };
    let position = SignedPosition::sign(supply.signer.keys(), &supply.log.channel, earlier.target(), false);
    let work = Work::reading(Rewind::scan_for_all([&earlier, &base]), move |rows| {
        let changes = rows.and_then(|rows| Ok(base.content(&rows)?.diff(&earlier.content(&rows)?)));
        let fallback = changes.map_or(Fallback::Unavailable, |changes| Fallback::Found { position, changes });
        Prepared::FellBack(request, fallback)
    });
    supply.start(link, JobKind::CatchUp, work);
}
