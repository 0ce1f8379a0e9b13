//! Telling a relay about a version which an edge holds and the relay does not.

use deltafan_api::Refusal;
use deltafan_link::{Down, Lookup, LookupOutcome};

use super::context::{FeedContext, Prepared};
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::{Origin, Rewind};
use crate::machine::running::work::{JobKind, Work};

/// Whether the relay that asks has the center's history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RelayHistory {
    Same,
    /// The relay uses the same version numbers for other content, so it must be given no content.
    Diverged,
}

/// Replies to a lookup, at once or through a job.
pub(super) fn look_up(link: LinkId, lookup: Lookup, history: RelayHistory, context: &mut FeedContext) {
    match plan(&lookup, history, context).map(Work::run_if_light) {
        Some(Ok(result)) => reply(link, lookup, result, context),
        Some(Err(work)) if context.has_room_for_job(link) => {
            let work = work.map(|result| Prepared::LookedUp { lookup: Box::new(lookup), result });
            context.start(link, JobKind::CatchUp, work);
        }
        _ => reply(link, lookup, LookupOutcome::Gone, context),
    }
}

pub(super) fn reply(link: LinkId, lookup: Lookup, mut result: LookupOutcome, context: &mut FeedContext) {
    // Once a recovery has passed a foreign version, the edge that holds it may be brought up to date.
    if result == LookupOutcome::Foreign && !context.note_foreign(lookup.version) {
        result = LookupOutcome::Gone;
    }
    context.outbox.send(link, Down::LookedUp { lookup, outcome: result });
}

/// The work that gives the lookup's result. `None` if there is nothing to tell.
fn plan(lookup: &Lookup, history: RelayHistory, context: &FeedContext) -> Option<Work<LookupOutcome>> {
    let log = context.log;
    let rebuild_if_allowed = || if history == RelayHistory::Same { rebuild(lookup, context) } else { None };
    let Some(signed) = lookup.signed.as_ref().filter(|signed| signed.position.version == lookup.version)
    else {
        return rebuild_if_allowed();
    };
    // An edge's word alone must never make the channel diverge, so the center checks its own signature.
    let is_genuine = || context.signer.has_signed(&log.channel, signed);
    match log.origin_of(signed.position).run_if_light() {
        Ok(Ok(Origin::Ours)) => rebuild_if_allowed(),
        Ok(Ok(Origin::Foreign)) if is_genuine() => Some(Work::ready(LookupOutcome::Foreign)),
        Err(store_read) if is_genuine() => Some(store_read.map(foreign_or_gone)),
        _ => None,
    }
}

/// The result for a version that is too old for its content to be rebuilt.
fn foreign_or_gone(origin: Result<Origin, Refusal>) -> LookupOutcome {
    if origin == Ok(Origin::Foreign) { LookupOutcome::Foreign } else { LookupOutcome::Gone }
}

/// The changes from the relay's stable version back to the edge's, if they are cheaper than a snapshot.
fn rebuild(lookup: &Lookup, context: &FeedContext) -> Option<Work<LookupOutcome>> {
    let old = context.log.worthwhile_rewind_to(lookup.version).filter(|_| lookup.version < lookup.base)?;
    let base = context.log.rewind_to(lookup.base).ok()?;
    let packer = context.packer.clone();
    Some(Work::reading(Rewind::scan_for_all([&old, &base]), move |rows| {
        let changes = rows.and_then(|rows| Ok(packer.back_to(&base.content(&rows)?, &old.content(&rows)?)));
        match changes {
            Ok(changes) => LookupOutcome::Found { position: old.target(), changes },
            Err(_) => LookupOutcome::Gone,
        }
    }))
}
