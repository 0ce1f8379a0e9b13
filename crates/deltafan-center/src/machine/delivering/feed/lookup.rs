//! Telling a relay about a version which an edge holds and the relay does not.

use deltafan_link::{Down, Lookup, LookupOutcome};

use super::supply::{Prepared, Supply};
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::{Origin, Rewind};
use crate::machine::running::work::{JobKind, Work};

/// A relay that `has_diverged` uses the same numbers for other content, so it is given none.
pub(super) fn look_up(link: LinkId, lookup: Lookup, has_diverged: bool, supply: &mut Supply) {
    let (log, signer) = (supply.log, supply.signer);
    let signed = lookup.signed.as_ref().filter(|signed| signed.position.version == lookup.version);
    let origin = signed.map_or(Ok(Ok(Origin::Ours)), |signed| log.origin_of(signed.position).run_if_light());
    // The edge's word alone must never make the channel diverge.
    let is_genuine = || signed.is_some_and(|signed| signer.has_signed(&log.channel, signed));
    let judge =
        |origin| if origin == Ok(Origin::Foreign) { LookupOutcome::Foreign } else { LookupOutcome::Gone };
    let work = match origin {
        Ok(Ok(Origin::Ours)) if !has_diverged => rebuild(&lookup, supply),
        Ok(origin @ Ok(Origin::Foreign)) if is_genuine() => Some(Work::ready(judge(origin))),
        Err(reading) if is_genuine() => Some(reading.map(judge)),
        _ => None,
    };
    match work.map(Work::run_if_light) {
        Some(Ok(outcome)) => reply(link, lookup, outcome, supply),
        Some(Err(work)) if supply.has_room_for_job(link) => {
            supply.start(
                link,
                JobKind::CatchUp,
                work.map(|outcome| Prepared::LookedUp(Box::new(lookup), outcome)),
            );
        }
        _ => reply(link, lookup, LookupOutcome::Gone, supply),
    }
}

pub(super) fn reply(link: LinkId, lookup: Lookup, outcome: LookupOutcome, supply: &mut Supply) {
    let is_left_behind = outcome == LookupOutcome::Foreign && !supply.note_foreign(lookup.version);
    let outcome = if is_left_behind { LookupOutcome::Gone } else { outcome };
    supply.outbox.send(link, Down::LookedUp { lookup, outcome });
}

/// The changes from the relay's stable version back to the edge's, if they are worth finding.
fn rebuild(lookup: &Lookup, supply: &Supply) -> Option<Work<LookupOutcome>> {
    let old = supply.log.worthwhile_rewind_to(lookup.version).filter(|_| lookup.version < lookup.base)?;
    let base = supply.log.rewind_to(lookup.base).ok()?;
    let packer = supply.packer.clone();
    Some(Work::reading(Rewind::scan_for_all([&old, &base]), move |rows| {
        let changes = rows.and_then(|rows| Ok(packer.back_to(&base.content(&rows)?, &old.content(&rows)?)));
        changes
            .map_or(LookupOutcome::Gone, |changes| LookupOutcome::Found { position: old.target(), changes })
    }))
}
