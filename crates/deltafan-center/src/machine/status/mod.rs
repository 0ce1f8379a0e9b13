//! How far a version has got: the log says what was published, and the ledger who has it.

mod curves;
mod waits;

use deltafan_api::Status;
use deltafan_core::Version;

pub(crate) use self::curves::Curves;
pub(crate) use self::waits::{Waits, check_query};
use super::ledger::{Outcome, Snapshot};
use super::log::{Committed, Record};
use super::work::Work;

/// How the edges stand with `version` now.
pub(crate) fn outcome(
    record: &Record,
    version: Version,
    rolled_back: bool,
    edges: Snapshot,
) -> Work<Outcome> {
    let target = record.target(version);
    let rollout = record.rollout.clone().filter(|_| target.rolling_out);
    let is_light = edges.has_few_reasons(target);
    let work = Work::new(move || {
        let reasons = rollout.map_or_else(|| edges.reasons(target), |rollout| rollout.reasons(&edges));
        edges.outcome(target, reasons, rolled_back)
    });
    work.light_if(is_light)
}

/// `reached` is how a wait has ended, if this is the response to one.
pub(crate) fn status(
    log: &Committed,
    version: Version,
    reached: Option<bool>,
    edges: Snapshot,
) -> Work<Status> {
    let frozen = log.history.outcome(version).filter(|outcome| outcome.rolled_back).cloned();
    let outcome = frozen.map_or_else(|| outcome(&log.head.record, version, false, edges), Work::ready);
    let channel = log.channel.clone();
    outcome.map(move |Outcome { counts, regions, reasons, rolled_back }| {
        let reached = if rolled_back { Some(false) } else { reached };
        Status { channel, version, counts, regions, reasons, rolled_back, reached }
    })
}
