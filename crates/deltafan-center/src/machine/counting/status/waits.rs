//! Status calls that are held until enough edges have confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{DEFAULT_WAIT_SECONDS, ErrorCode, Of, Refusal, Status, StatusQuery};

use super::{Subject, View};
use crate::machine::asking::request::RequestId;
use crate::machine::counting::ledger::{Prospect, Selection, Snapshot, Target};
use crate::machine::counting::rollout::reaches;
use crate::machine::delivering::relays::RETURN_CHECK_EVERY;
use crate::machine::publishing::log::Committed;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::Work;

const LONGEST_WAIT_SECONDS: f64 = 3600.0;
/// Waits that must visit the edges rest for this long between two counts, and longer with each edge.
const REST: Duration = Duration::from_millis(10);
const REST_PER_EDGE: Duration = Duration::from_nanos(200);

#[derive(Debug)]
struct Wait {
    id: RequestId,
    subject: Subject,
    /// As it last was, for the response if the center stops knowing the subject.
    target: Target,
    percent: f64,
    of: Of,
    selection: Selection,
    deadline: Instant,
}

/// What a wait asks for, at one moment.
#[derive(Debug, Clone, Copy)]
struct Demand {
    percent: f64,
    /// False while the list may lack edges.
    is_list_whole: bool,
}

/// All that can change the result of a visit to the edges.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Stamp {
    ledger_revision: u32,
    newest: Target,
    waits_added: u64,
    relays_are_returning: bool,
}

/// The center's `--max-waits` bounds them.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    /// Oldest first.
    waits: Vec<Wait>,
    added: u64,
    /// How things stood at the last visit to the edges. One job runs at a time.
    visited: Option<Stamp>,
    is_visiting: bool,
    rests_until: Option<Instant>,
    /// When to look again whether the relays are back.
    relay_check_at: Option<Instant>,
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
        subject: Subject,
        target: Target,
        deadline: Instant,
    ) {
        self.added += 1;
        self.waits.push(Wait {
            id,
            subject,
            target,
            percent: query.wait.unwrap_or_default(),
            of: query.of.unwrap_or_default(),
            selection: Selection::new(&query.label, &query.edge),
            deadline,
        });
    }

    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.waits.retain(|wait| wait.id != id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waits.is_empty() && !self.is_visiting
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest(
            self.waits.iter().map(|wait| Some(wait.deadline)).chain([self.rests_until, self.relay_check_at]),
        )
    }

    /// Removes the waits that are over. None passes while `relays_are_returning`, since those may bring edges
    /// that the center had not stored.
    pub(crate) fn take_ended(
        &mut self,
        log: &Committed,
        edges: &Snapshot,
        relays_are_returning: bool,
        now: Now,
    ) -> Ended {
        let mut ended = Ended::default();
        let mut to_visit = Vec::new();
        // Many callers may wait for the same thing.
        let mut targets = BTreeMap::new();
        let mut prospects = BTreeMap::new();
        self.waits.retain_mut(|wait| {
            let known = *targets
                .entry(wait.subject)
                .or_insert_with(|| wait.subject.target(log, edges.entries()).ok());
            wait.target = known.unwrap_or(wait.target);
            let demand =
                Demand { percent: wait.percent, is_list_whole: known.is_some() && !relays_are_returning };
            let target = Target { of: wait.of, ..wait.target };
            let edges = edges.clone().narrowed(wait.selection.clone());
            let view = || View::new(log, target, edges.clone());

            let is_over = if known.is_none() || wait.deadline <= now.instant || target.is_rolled_back() {
                true
            } else if edges.counts_by_cohort(target) {
                result(target, prospects.entry(target).or_insert_with(|| view().prospect()), demand).is_some()
            } else {
                to_visit.push((wait.id, view(), demand));
                false
            };
            if is_over {
                ended.responses.push((wait.id, conclude(view(), demand)));
            }
            !is_over
        });

        self.relay_check_at = relays_are_returning.then(|| now.after(RETURN_CHECK_EVERY));
        self.rests_until.take_if(|until| *until <= now.instant);
        let stamp = Some(Stamp {
            ledger_revision: edges.entries().revision(),
            newest: log.newest_target(),
            waits_added: self.added,
            relays_are_returning,
        });
        if !to_visit.is_empty() && !self.is_visiting && self.rests_until.is_none() && self.visited != stamp {
            self.visited = stamp;
            self.is_visiting = true;
            ended.visit = Some(Work::new(|| {
                to_visit.retain(|(_, view, demand)| result(view.target, &view.prospect(), *demand).is_some());
                to_visit
                    .into_iter()
                    .map(|(id, view, demand)| (id, conclude(view, demand).run_here()))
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
        self.is_visiting = false;
        self.rests_until = Some(now.after(REST + REST_PER_EDGE * edges as u32));
        let ids: BTreeSet<_> = ended.iter().map(|(id, _)| *id).collect();
        let held: BTreeSet<_> =
            self.waits.extract_if(.., |wait| ids.contains(&wait.id)).map(|wait| wait.id).collect();
        ended.retain(|(id, _)| held.contains(id));
        ended
    }
}

/// Whether a wait is reached, once that is certain.
fn result(target: Target, prospect: &Prospect, demand: Demand) -> Option<bool> {
    let counts = &prospect.counts;
    let in_the_end = counts.expected + if target.rolling_out { counts.held } else { 0 };
    if target.is_rolled_back()
        || !reaches(in_the_end.saturating_sub(prospect.hopeless), in_the_end, demand.percent)
    {
        return Some(false);
    }
    let may_pass = demand.is_list_whole && !target.rolling_out && counts.expected > 0;
    (may_pass && reaches(counts.acked, counts.expected, demand.percent)).then_some(true)
}

/// The response to a wait that is over.
fn conclude(view: View, demand: Demand) -> Work<Status> {
    let is_light =
        view.is_light() && (view.edges.is_small() || !view.edges.may_have_absent(&view.prospect().counts));
    let work = Work::new(move || {
        let prospect = view.prospect();
        let is_reached = result(view.target, &prospect, demand) == Some(true);
        let names_absent = !is_reached && view.edges.may_have_absent(&prospect.counts);
        let absent = if names_absent { view.edges.absent(view.target) } else { Vec::new() };
        Status { reached: Some(is_reached), absent, ..view.describe(view.outcome()) }
    });
    work.light_if(is_light)
}
