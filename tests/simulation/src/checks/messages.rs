//! Every edge runs every message, and the center says truly which did.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, require};
use crate::facts::{Edge, Fact, Place};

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
    /// The newest message in each version that it has held.
    last_messages: BTreeMap<u64, u64>,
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

    /// Whether a version that it has held went past the number without that message, which a restore had lost.
    fn was_spared(&self, run: &Run, number: u64) -> bool {
        self.last_messages
            .iter()
            .any(|(version, last)| *last >= number && run.is_missing_from(*version, number))
    }

    fn may_reach(&self, run: &Run, edge: Edge, number: u64) -> bool {
        let ahead = run.lineage.messages.range(self.done + 1..).map(|(passed, _)| *passed);
        ahead
            .take_while(|passed| *passed <= number)
            .all(|passed| self.may_pass(run, edge, passed) || self.was_spared(run, passed))
    }

    /// Returns whether the edge may go on from `from`.
    fn step(&mut self, run: &Run, edge: Edge, from: u64, through: u64) -> bool {
        let is_in_turn = self.may_reach(run, edge, from) && (from >= self.done || self.has_crashed);
        self.done = through;
        self.furthest = self.furthest.max(through);
        self.has_crashed = false;
        is_in_turn
    }
}

pub(super) fn none_is_skipped(run: &Run) -> Result<(), String> {
    let sent = &run.lineage.messages;
    let mut edges = BTreeMap::<_, Deeds>::new();
    for (place, fact) in run.facts().enumerate() {
        match fact {
            Fact::Crashed { edge } => {
                let deeds = edges.entry(edge).or_default();
                deeds.has_crashed = true;
                deeds.may_have_begun = deeds.holds;
            }
            Fact::Holds { edge, version, content } => {
                let last = content.get("last").and_then(|last| last.parse::<u64>().ok()).unwrap_or(0);
                let deeds = edges.entry(edge).or_default();
                deeds.last_messages.insert(*version, last);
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
                let is_own = sent.get(number).is_some_and(|message| message.body == body);
                require!(is_own, "edge {edge} ran {body:?} as message {number}");
            }
            Fact::Missed { edge, count, through } => {
                let from = through.saturating_sub(*count);
                let deeds = edges.entry(edge).or_default();
                require!(
                    deeds.step(run, *edge, from, *through),
                    "edge {edge} missed {count} up to {through} out of turn"
                );
                for (number, _) in sent.range(from + 1..=*through) {
                    require!(
                        run.may_have_expired(*number, place) || deeds.was_spared(run, *number),
                        "edge {edge} missed message {number}, which has not expired"
                    );
                }
            }
            Fact::Acked { edge, version } => {
                let deeds = edges.entry(edge).or_default();
                let last = deeds.last_messages.get(version).copied().unwrap_or(0);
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
    let mut runs = BTreeMap::<(Edge, u64), usize>::new();
    let mut crashes = BTreeMap::<Edge, usize>::new();
    // When the center first said that an edge had run a message. It tells that to an edge which has lost its disk.
    let mut reported_at = BTreeMap::<(Edge, u64), Place>::new();
    let mut wiped_at = BTreeMap::<Edge, Place>::new();
    run.replay(|lists, place, fact| {
        match *fact {
            Fact::Reported { edge, number, ref outcome, .. } if outcome == "ran" => {
                reported_at.entry((edge, number)).or_insert(place);
            }
            Fact::CenterCrashed => reported_at.retain(|_, at| *at < lists.durable()),
            Fact::Restored => reported_at.retain(|_, at| *at < lists.durable_in_backup()),
            Fact::Crashed { edge } => *crashes.entry(edge).or_default() += 1,
            Fact::LostDisk { edge } => {
                runs.retain(|(own, _), _| *own != edge);
                wiped_at.insert(edge, place);
            }
            Fact::Ran { edge, number, .. } => {
                // An id that has left and come back is a new edge. A later restore does not make it the old one again.
                reported_at.retain(|(own, _), at| *own != edge || lists.has_known(edge, *at));
                let count = runs.entry((edge, number)).or_default();
                *count += 1;
                let habits = run.edges[&edge].habits;
                let crashes = crashes.get(&edge).copied().unwrap_or(0);
                // A stock client stores nothing as it begins a message, so it begins it again after each crash.
                let most_repeats =
                    if habits.is_stock { crashes } else { crashes.min(usize::from(!habits.at_most_once)) };
                require!(*count <= 1 + most_repeats, "edge {edge} ran message {number} {count} times");
                let is_remembered =
                    reported_at.get(&(edge, number)).is_some_and(|at| Some(at) < wiped_at.get(&edge));
                require!(!is_remembered, "edge {edge} ran message {number} again after a wipe");
            }
            _ => {}
        }
        Ok(())
    })
}

pub(super) fn results_are_true(run: &Run) -> Result<(), String> {
    let mut failed = BTreeSet::new();
    let mut crashed = BTreeSet::new();
    for (place, fact) in run.facts().enumerate() {
        match fact {
            Fact::Failed { edge, .. } => _ = failed.insert(edge),
            Fact::Crashed { edge } => _ = crashed.insert(edge),
            Fact::Reported { edge, number, outcome, output } => {
                let message =
                    run.lineage.messages.get(number).ok_or(format!("nobody sent message {number}"))?;
                let is_own = |output: &String| output.contains(&format!("[{}]", message.body));
                let is_lost = || {
                    let mut later = run.lineage.later(message.channel, message.version, place);
                    later.any(|(version, _)| run.is_missing_from(version, *number))
                };
                let is_true = match outcome.as_str() {
                    "ran" => run.has_run(*edge, *number, place) && output.as_ref().is_none_or(is_own),
                    "failed" => failed.contains(edge),
                    "cancelled" => run.may_be_cancelled(*number),
                    "expired" => {
                        run.may_have_expired(*number, place) || run.may_be_cancelled(*number) || is_lost()
                    }
                    "unknown" => {
                        crashed.contains(edge) || is_lost() || run.cannot_tell_of(*edge, *number, place)
                    }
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
