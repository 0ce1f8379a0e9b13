//! Every edge runs every message, and the center says truly which did.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, require};
use crate::facts::{Edge, Fact, Write};

/// What one edge has done, through all its crashes.
#[derive(Default)]
struct Deeds {
    /// The number of the last message that it ran or missed.
    done: u64,
    /// The highest that this has been.
    furthest: u64,
    /// Whether it may go back, having crashed since its last step.
    has_crashed: bool,
    failed: BTreeSet<u64>,
    /// The highest message that it held as it crashed, and so may have stored as begun.
    may_have_begun: u64,
    holds: u64,
}

impl Deeds {
    /// Whether the edge has a reason to go on after `number` without running it now.
    fn may_pass(&self, run: &Run, edge: Edge, number: u64) -> bool {
        let habits = run.edges[&edge].habits;
        let gives_up = habits.at_most_once || habits.max_attempts.is_some();
        number <= self.furthest
            || run.may_be_cancelled(number)
            || (gives_up && self.failed.range(self.done + 1..=number).next().is_some())
            || (!habits.is_stock && number <= self.may_have_begun)
    }

    fn may_reach(&self, run: &Run, edge: Edge, number: u64) -> bool {
        run.restores > 0 || (self.done + 1..=number).all(|passed| self.may_pass(run, edge, passed))
    }

    /// Returns whether the edge may go on from `from`. After a restore one number may stand for two messages.
    fn step(&mut self, run: &Run, edge: Edge, from: u64, through: u64) -> bool {
        let is_in_turn =
            self.may_reach(run, edge, from) && (from >= self.done || self.has_crashed || run.restores > 0);
        (self.done, self.furthest, self.has_crashed) = (through, self.furthest.max(through), false);
        is_in_turn
    }
}

pub(super) fn none_is_skipped(run: &Run) -> Result<(), String> {
    let (one_history, sent) = (run.restores == 0, run.messages());
    let answered = run.facts().filter(|fact| matches!(fact, Fact::Answered { number: Some(_), .. })).count();
    require!(answered == sent.len() || !one_history, "two messages have one number");
    let (mut edges, mut newest) = (BTreeMap::<_, Deeds>::new(), BTreeMap::new());
    for fact in run.facts() {
        match fact {
            Fact::Crashed { edge } => {
                let deeds = edges.entry(edge).or_default();
                (deeds.has_crashed, deeds.may_have_begun) = (true, deeds.holds);
            }
            Fact::Holds { edge, version, content } => {
                let last = content.get("last").and_then(|last| last.parse::<u64>().ok()).unwrap_or(0);
                newest.insert((edge, version), last);
                let deeds = edges.entry(edge).or_default();
                deeds.holds = deeds.holds.max(last);
            }
            Fact::Failed { edge, number } => {
                let deeds = edges.entry(edge).or_default();
                deeds.failed.insert(*number);
                if deeds.has_crashed {
                    deeds.done = deeds.done.min(number - 1);
                }
            }
            Fact::Ran { edge, number, body } => {
                let is_in_turn = edges.entry(edge).or_default().step(run, *edge, number - 1, *number);
                require!(is_in_turn, "edge {edge} ran message {number} out of turn");
                let own = sent.get(number).is_some_and(|(sent, _)| *sent == body);
                require!(own || !one_history, "edge {edge} ran {body:?} as message {number}");
            }
            Fact::Missed { edge, count, through } => {
                let from = through.saturating_sub(*count);
                let is_in_turn = edges.entry(edge).or_default().step(run, *edge, from, *through);
                require!(is_in_turn, "edge {edge} missed {count} up to {through} out of turn");
                let alive = sent.range(from + 1..=*through).find(|(_, (_, expires_soon))| !expires_soon);
                require!(
                    alive.is_none() || !one_history,
                    "edge {edge} missed {alive:?}, which has not expired"
                );
            }
            Fact::Acked { edge, version } => {
                let (deeds, last) =
                    (edges.entry(edge).or_default(), *newest.get(&(edge, version)).unwrap_or(&0));
                require!(
                    deeds.may_reach(run, *edge, last),
                    "edge {edge} acked message {last}, having run only {}",
                    deeds.done
                );
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn none_runs_too_often(run: &Run) -> Result<(), String> {
    let (mut runs, mut known_to_center, mut wiped_with) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
    for fact in run.facts().filter(|_| run.restores == 0) {
        match fact {
            Fact::Reported { edge, number, outcome, .. } if outcome == "ran" => {
                _ = known_to_center.insert((edge, number))
            }
            Fact::CenterCrashed => (known_to_center, wiped_with) = Default::default(),
            Fact::LostDisk { edge } => {
                runs.retain(|(own, _), _| *own != edge);
                // An ephemeral edge may be forgotten before it returns.
                let is_remembered = run.edges[edge].habits.presence != "ephemeral";
                wiped_with
                    .extend(known_to_center.iter().filter(|(own, _)| *own == edge && is_remembered).copied());
            }
            Fact::Ran { edge, number, .. } => {
                let (habits, count) = (run.edges[edge].habits, runs.entry((edge, number)).or_insert(0));
                *count += 1;
                let most = if habits.at_most_once { 1 } else { 2 };
                require!(*count <= most || habits.is_stock, "edge {edge} ran message {number} {count} times");
                require!(
                    !wiped_with.contains(&(edge, number)),
                    "edge {edge} ran message {number} again after a wipe"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn results_are_true(run: &Run) -> Result<(), String> {
    let (mut ran, mut failed, mut crashed, mut bodies) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    let one_history = run.restores == 0;
    for fact in run.facts() {
        match fact {
            Fact::Restored => bodies.clear(),
            Fact::Answered { write, number: Some(number), .. } => {
                if let Write::Message { body, .. } = run.writes[write].1 {
                    bodies.insert(number, body);
                }
            }
            Fact::Ran { edge, number, .. } => _ = ran.insert((edge, number)),
            Fact::Failed { edge, .. } => _ = failed.insert(edge),
            Fact::Crashed { edge } => _ = crashed.insert(edge),
            Fact::Reported { edge, number, outcome, output } => {
                let is_own = |output: &String| {
                    bodies.get(number).is_none_or(|body| output.contains(&format!("[{body}]")))
                };
                let is_true = match outcome.as_str() {
                    "ran" if run.may_mistake_acks_of(*edge) => true,
                    "ran" => {
                        ran.contains(&(edge, number)) && (output.as_ref().is_none_or(is_own) || !one_history)
                    }
                    "failed" => failed.contains(edge) || !one_history,
                    "cancelled" => run.may_be_cancelled(*number),
                    "unknown" => crashed.contains(edge) || !one_history,
                    _ => true,
                };
                require!(
                    is_true,
                    "the center says that message {number} is {outcome} on edge {edge}, with {output:?}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}
