//! The counts that the center gives, and the waits that it says are reached.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, require};
use crate::facts::{Counts, Edge, Fact, Status};

/// Each status, with the number of edges that had by then acked its version or a later one, or run its message, and
/// whether the fleet was calm.
fn with_true_acks<'a>(run: &Run<'a>) -> Vec<(&'a Status, u64, bool)> {
    let (mut newest_ack, mut is_calm, mut statuses) = (BTreeMap::<Edge, u64>::new(), false, Vec::new());
    let mut ran = BTreeSet::new();
    for fact in run.facts() {
        match fact {
            Fact::Calm => is_calm = true,
            Fact::Ran { edge, number, .. } => _ = ran.insert((*edge, *number)),
            Fact::Acked { edge, version } => {
                let newest = newest_ack.entry(*edge).or_default();
                *newest = (*newest).max(*version);
            }
            Fact::Status(status) => {
                let has_acked = |edge: &Edge| match status.number {
                    Some(number) if ran.contains(&(*edge, number)) => true,
                    Some(_) if !run.may_mistake_acks_of(*edge) => false,
                    _ => newest_ack.get(edge) >= Some(&status.version),
                };
                statuses.push((
                    status,
                    run.tracked(status.channel).filter(has_acked).count() as u64,
                    is_calm,
                ));
            }
            _ => {}
        }
    }
    statuses
}

pub(super) fn no_status_counts_too_many(run: &Run) -> Result<(), String> {
    for (status, truly_acked, _) in with_true_acks(run) {
        require!(
            status.counts.acked <= truly_acked,
            "{truly_acked} edges have acked, and the center says {status:?}"
        );
        let edges = run.tracked(status.channel).count() as u64;
        require!(status.counts.total <= edges, "there are {edges} edges, and the center says {status:?}");
    }
    Ok(())
}

pub(super) fn sums_add_up(run: &Run) -> Result<(), String> {
    let figures = |it: &Counts| [it.total, it.acked, it.failed, it.pending, it.offline, it.held, it.expected];
    for (status, ..) in with_true_acks(run) {
        for counts in status.regions.iter().chain([&status.counts]) {
            let Counts { total, acked, failed, pending, offline, held, expected, ack_rate } = *counts;
            require!(total == acked + failed + pending + offline + held, "the total is wrong in {status:?}");
            require!((acked..=total - held).contains(&expected), "`expected` is wrong in {status:?}");
            let is_right = |rate: f64| (rate * expected as f64 - 100.0 * acked as f64).abs() < 1e-6;
            require!(ack_rate.map_or(expected == 0, is_right), "the rate is wrong in {status:?}");
        }
        let by_region: [u64; 7] =
            std::array::from_fn(|place| status.regions.iter().map(|it| figures(it)[place]).sum());
        require!(figures(&status.counts) == by_region, "the regions do not add up in {status:?}");
    }
    Ok(())
}

pub(super) fn waits_follow_the_truth(run: &Run) -> Result<(), String> {
    let mut calm_waits = 0;
    for (status, truly_acked, is_calm) in with_true_acks(run) {
        let Some(percent) = status.wait else { continue };
        // During the storm only the center knows whom it expects. Afterwards it must expect everyone.
        let expected =
            if is_calm { run.tracked(status.channel).count() as u64 } else { status.counts.expected };
        let is_allowed = expected > 0 && 100 * truly_acked.min(status.counts.acked) >= percent * expected;
        let is_reached = status.reached == Some(true);
        require!(is_allowed || !is_reached, "{truly_acked} of {expected} edges have acked: {status:?}");
        require!(is_reached || !is_calm, "a wait in a calm fleet was not reached: {status:?}");
        calm_waits += usize::from(is_calm);
    }
    require!(calm_waits > 0, "the wait in the calm fleet never ended");
    Ok(())
}

pub(super) fn steady_edges_are_waited_for(run: &Run) -> Result<(), String> {
    let (mut newest_ack, mut known_since) = (BTreeMap::<Edge, u64>::new(), BTreeMap::new());
    for (place, fact) in run.facts().enumerate() {
        match fact {
            Fact::CenterCrashed => known_since.clear(),
            Fact::Counted { edge, .. } => _ = known_since.entry(*edge).or_insert(place),
            Fact::Acked { edge, version } => {
                newest_ack
                    .entry(*edge)
                    .and_modify(|newest| *newest = (*newest).max(*version))
                    .or_insert(*version);
            }
            Fact::Status(status @ Status { wait: Some(100), reached: Some(true), number: None, .. }) => {
                let lacking = run.tracked(status.channel).find(|edge| {
                    run.edges[edge].habits.presence == "steady"
                        && known_since.get(edge).is_some_and(|since| *since < status.asked_at)
                        && newest_ack.get(edge) < Some(&status.version)
                });
                require!(lacking.is_none(), "edge {lacking:?} lacks the version of {status:?}");
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn calm_counts_are_exact(run: &Run) -> Result<(), String> {
    let (mut acked, mut nacked, mut ever_nacked) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let (mut newest, mut is_calm) = (BTreeMap::new(), false);
    for fact in run.facts() {
        match fact {
            Fact::Acked { edge, version } => {
                nacked.remove(&(*edge, *version));
                acked.insert((*edge, *version));
            }
            Fact::Nacked { edge, version } => {
                acked.remove(&(*edge, *version));
                nacked.insert((*edge, *version));
                ever_nacked.insert((*edge, *version));
            }
            Fact::Calm => is_calm = true,
            Fact::Status(status) => _ = newest.insert(status.channel, status),
            Fact::Settled { channel, version, .. } => {
                let status = newest.remove(channel).filter(|status| status.version == *version);
                let Status { counts, number, .. } =
                    *status.ok_or(format!("version {version} of {channel} has no status"))?;
                // Some may have passed over a message of the storm. Every edge runs that of the calm.
                if number.is_some() && !is_calm {
                    require!(counts.pending + counts.offline == 0, "the center counts {counts:?}");
                    continue;
                }
                let among = |set: &BTreeSet<_>| {
                    run.tracked(channel).filter(|edge| set.contains(&(*edge, *version))).count() as u64
                };
                let edges = run.tracked(channel).count() as u64;
                // A nack that one relay delivers late outweighs the ack that took it back through another.
                let failed = among(&nacked)..=among(&ever_nacked);
                require!(
                    [counts.total, counts.expected, counts.acked + counts.failed] == [edges; 3]
                        && counts.acked <= among(&acked)
                        && failed.contains(&counts.failed),
                    "of {edges} edges {failed:?} rejected version {version}, and the center counts {counts:?}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}
