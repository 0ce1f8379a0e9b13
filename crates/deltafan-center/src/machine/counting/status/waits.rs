//! Status calls that are held until enough edges have confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{DEFAULT_WAIT_SECONDS, ErrorCode, Of, Refusal, Status, StatusQuery};

use super::{Subject, View};
use crate::machine::asking::RequestId;
use crate::machine::counting::ledger::{Prospect, Selection, Snapshot, Target};
use crate::machine::counting::rollout::reaches;
use crate::machine::delivering::relays::RETURN_CHECK_EVERY;
use crate::machine::publishing::log::Committed;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::Work;

const LONGEST_WAIT_SECONDS: f64 = 3600.0;
/// Some waits can only be counted by visiting every edge. Two such visits are this far apart, and
/// [`REST_PER_EDGE`] more for each edge.
const REST: Duration = Duration::from_millis(10);
const REST_PER_EDGE: Duration = Duration::from_nanos(200);

#[derive(Debug)]
struct Wait {
    id: RequestId,
    subject: Subject,
    /// The subject's target when it was last known. It is used for the response if the center forgets the
    /// subject.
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

/// Whether a wait's demand is met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Undecided,
    Reached,
    OutOfReach,
}

/// A wait that can only be decided by a visit to every edge.
struct ToVisit {
    id: RequestId,
    view: View,
    demand: Demand,
}

/// Everything that can change what a visit to the edges finds. While it stays the same, no new visit is
/// needed.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Stamp {
    ledger_revision: u32,
    newest: Target,
    waits_added: u64,
    relays_are_returning: bool,
}

/// One channel's waits. The center's `--max-waits` bounds their number.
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
    /// A job that visits the edges, to find which of the remaining waits have ended. Give its result to
    /// [`Waits::take_visit`].
    pub(crate) visit: Option<Work<Vec<(RequestId, Status)>>>,
}

/// Checks a query's `timeout` and `wait`, and returns how long it may be held.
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

    /// Removes the waits that are over. No wait passes while relays are returning after a restart, because
    /// they may bring edges that the center had not stored.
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
                let prospect = prospects.entry(target).or_insert_with(|| view().prospect());
                verdict(target, prospect, demand) != Verdict::Undecided
            } else {
                to_visit.push(ToVisit { id: wait.id, view: view(), demand });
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
            ended.visit = Some(Work::new(|| to_visit.into_iter().filter_map(ToVisit::run).collect()));
        }
        ended
    }

    /// Takes the result of a visit, and returns the responses whose callers are still waiting. `edges` is the
    /// number of the channel's entries.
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

impl ToVisit {
    /// The wait's response, if it is over.
    fn run(self) -> Option<(RequestId, Status)> {
        let prospect = self.view.prospect();
        let is_over = verdict(self.view.target, &prospect, self.demand) != Verdict::Undecided;
        is_over.then(|| (self.id, final_status(&self.view, &prospect, self.demand)))
    }
}

fn verdict(target: Target, prospect: &Prospect, demand: Demand) -> Verdict {
    let counts = &prospect.counts;
    // Later waves will add the edges that a rollout is holding back.
    let expected_in_the_end = counts.expected + if target.rolling_out { counts.held } else { 0 };
    let most_acks = expected_in_the_end.saturating_sub(prospect.hopeless);
    if target.is_rolled_back() || !reaches(most_acks, expected_in_the_end, demand.percent) {
        return Verdict::OutOfReach;
    }
    let may_pass = demand.is_list_whole && !target.rolling_out && counts.expected > 0;
    if may_pass && reaches(counts.acked, counts.expected, demand.percent) {
        Verdict::Reached
    } else {
        Verdict::Undecided
    }
}

/// The work of responding to a wait that is over. It needs a job only if it must visit many edges.
fn conclude(view: View, demand: Demand) -> Work<Status> {
    if !view.is_light() {
        return Work::new(move || final_status(&view, &view.prospect(), demand));
    }
    let prospect = view.prospect();
    let may_search_many = !view.edges.is_small() && view.edges.may_have_absent(&prospect.counts);
    Work::new(move || final_status(&view, &prospect, demand)).light_if(!may_search_many)
}

/// The response to a wait that is over. If it was not reached, it names some of the edges that are absent.
fn final_status(view: &View, prospect: &Prospect, demand: Demand) -> Status {
    let is_reached = verdict(view.target, prospect, demand) == Verdict::Reached;
    let names_absent = !is_reached && view.edges.may_have_absent(&prospect.counts);
    let absent = if names_absent { view.edges.absent(view.target) } else { Vec::new() };
    Status { reached: Some(is_reached), absent, ..view.describe() }
}
