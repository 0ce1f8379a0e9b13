//! Status calls that are held until enough edges have acked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{Counts, DEFAULT_WAIT_SECONDS, ErrorCode, Of, Refusal, Status, StatusQuery};
use deltafan_core::Version;

use super::View;
use crate::machine::ledger::{Fate, Selection, Snapshot, Target};
use crate::machine::log::Committed;
use crate::machine::request::RequestId;
use crate::machine::rollout::reaches;
use crate::machine::time::{Now, earliest};
use crate::machine::work::Work;

const LONGEST_WAIT_SECONDS: f64 = 3600.0;
/// Waits that must visit the edges rest for this long between two counts, and longer with each edge.
const REST: Duration = Duration::from_millis(10);
const REST_PER_EDGE: Duration = Duration::from_nanos(200);

#[derive(Debug)]
struct Wait {
    id: RequestId,
    version: Version,
    percent: f64,
    of: Of,
    selection: Selection,
    /// Edges that come after this began are newcomers to it.
    serial: u64,
    deadline: Instant,
}

/// The revisions of the ledger and of the log, and the newest wait.
type Stamp = (u32, Target, u64);

/// The center's `--max-waits` bounds them.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    /// Oldest first.
    waits: Vec<Wait>,
    /// How things stood at the last visit to the edges. One job runs at a time.
    visited: Option<Stamp>,
    is_visiting: bool,
    rests_until: Option<Instant>,
}

/// What has become of the waits in one turn.
#[derive(Default)]
pub(crate) struct Ended {
    pub(crate) responses: Vec<(RequestId, Work<Status>)>,
    /// Finds which of the others have ended. Give its result to [`Waits::take_visit`].
    pub(crate) visit: Option<Work<Vec<(RequestId, Status)>>>,
}

/// How long the query may be held.
pub(crate) fn check_query(query: &StatusQuery) -> Result<Duration, Refusal> {
    let seconds = query.timeout.unwrap_or(DEFAULT_WAIT_SECONDS);
    if seconds.is_nan() || seconds < 0.0 {
        return Err(Refusal::new(
            ErrorCode::BadRequest,
            format!("timeout is in seconds, from 0, not {seconds}"),
        ));
    }
    if let Some(percent) = query.wait.filter(|percent| !(0.0..=100.0).contains(percent)) {
        return Err(Refusal::new(
            ErrorCode::BadRequest,
            format!("wait is a percentage, 0 to 100, not {percent}"),
        ));
    }
    Ok(Duration::from_secs_f64(seconds.min(LONGEST_WAIT_SECONDS)))
}

impl Waits {
    pub(crate) fn add(
        &mut self,
        id: RequestId,
        query: &StatusQuery,
        version: Version,
        serial: u64,
        deadline: Instant,
    ) {
        let (percent, of) = (query.wait.unwrap_or_default(), query.of.unwrap_or_default());
        let selection = Selection::new(&query.label, &query.edge);
        self.waits.push(Wait { id, version, percent, of, selection, serial, deadline });
    }

    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.waits.retain(|wait| wait.id != id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waits.is_empty() && !self.is_visiting
    }

    /// That of the newest wait, or 0.
    pub(crate) fn serial(&self) -> u64 {
        self.waits.last().map_or(0, |wait| wait.serial)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest(self.waits.iter().map(|wait| Some(wait.deadline)).chain([self.rests_until]))
    }

    /// Removes the waits that are over.
    pub(crate) fn take_ended(&mut self, log: &Committed, edges: &Snapshot, now: Now) -> Ended {
        let (mut targets, mut counted) = (BTreeMap::new(), BTreeMap::new());
        let (mut ended, mut to_visit) = (Ended::default(), Vec::new());
        self.waits.retain(|wait| {
            let target = *targets.entry(wait.version).or_insert_with(|| log.target(wait.version));
            let newcomers_from = edges.entries().has_newcomers().then_some(wait.serial);
            let edges = edges.clone().narrowed(wait.selection.clone());
            let target = edges.aim(Target { of: wait.of, newcomers_from, ..target });
            let is_over = if wait.deadline <= now.instant || target.is_rolled_back {
                true
            } else if edges.counts_by_cohort(target) {
                result(target, counted.entry(target).or_insert_with(|| edges.counts(target)), wait.percent)
                    .is_some()
            } else {
                to_visit.push((wait.id, target, edges, wait.percent));
                return true;
            };
            ended
                .responses
                .extend(is_over.then(|| (wait.id, conclude(View::new(log, target, edges), wait.percent))));
            !is_over
        });

        let stamp = Some((edges.entries().revision(), log.newest_target(), self.serial()));
        self.rests_until.take_if(|until| *until <= now.instant);
        if !to_visit.is_empty() && !self.is_visiting && self.rests_until.is_none() && self.visited != stamp {
            (self.visited, self.is_visiting) = (stamp, true);
            let view = |(id, target, edges, percent)| (id, View::new(log, target, edges), percent);
            let views: Vec<_> = to_visit.into_iter().map(view).collect();
            ended.visit = Some(Work::new(|| {
                let is_over = |(_, view, percent): &(_, View, _)| {
                    result(view.target, &view.edges.counts(view.target), *percent).is_some()
                };
                views
                    .into_iter()
                    .filter(is_over)
                    .map(|(id, view, percent)| (id, conclude(view, percent).run_here()))
                    .collect()
            }));
        }
        ended
    }

    /// Gives those of the waits that are still held. `edges` is the size of the book.
    pub(crate) fn take_visit(
        &mut self,
        mut ended: Vec<(RequestId, Status)>,
        edges: usize,
        now: Now,
    ) -> Vec<(RequestId, Status)> {
        (self.is_visiting, self.rests_until) = (false, Some(now.after(REST + REST_PER_EDGE * edges as u32)));
        let ids: BTreeSet<_> = ended.iter().map(|(id, _)| *id).collect();
        let held: BTreeSet<_> =
            self.waits.extract_if(.., |wait| ids.contains(&wait.id)).map(|wait| wait.id).collect();
        ended.retain(|(id, _)| held.contains(id));
        ended
    }
}

/// Whether a wait is reached, once that is certain.
fn result(target: Target, counts: &Counts, percent: f64) -> Option<bool> {
    let in_the_end = counts.expected + if target.rolling_out { counts.held } else { 0 };
    let is_too_late = target.message.is_some_and(|message| message.is_own && message.fate != Fate::Live);
    let may_ack = if is_too_late { counts.acked + counts.pending } else { in_the_end - counts.failed };
    if target.is_rolled_back || !reaches(may_ack, in_the_end, percent) {
        return Some(false);
    }
    (!target.rolling_out && counts.expected > 0 && reaches(counts.acked, counts.expected, percent))
        .then_some(true)
}

/// The response to a wait that is over.
fn conclude(view: View, percent: f64) -> Work<Status> {
    let has_absent = |counts: &Counts| counts.offline > 0 && counts.acked < counts.expected;
    let is_light = view.is_light() && (view.edges.is_small() || !has_absent(&view.edges.counts(view.target)));
    let work = Work::new(move || {
        let counts = view.edges.counts(view.target);
        if result(view.target, &counts, percent) == Some(true) {
            return Status { reached: Some(true), ..view.describe(view.edges.outcome(view.target)) };
        }
        let absent = if has_absent(&counts) { view.edges.absent(view.target) } else { Vec::new() };
        Status { reached: Some(false), absent, ..view.describe(view.outcome()) }
    });
    work.light_if(is_light)
}
