//! The figures of a status: their sums, and their exact values once faults have stopped.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, require};
use crate::facts::{Counts, Fact, MESSAGES, Status};

pub(super) fn sums_add_up(run: &Run) -> Result<(), String> {
    let figures = |it: &Counts| [it.total, it.acked, it.failed, it.pending, it.offline, it.held, it.expected];
    run.replay(|lists, place, fact| {
        let Fact::Status(status) = fact else { return Ok(()) };
        // An id that has left and come back is a new edge, and what the old one failed or owed still counts.
        let ids = run.tracked_before(status.channel, place).count() as u64;
        let edges = ids + lists.departures(status.channel);
        require!(status.counts.total <= edges, "there are {edges} edges, and the center says {status:?}");
        for counts in status.regions.iter().chain([&status.counts]) {
            let Counts { total, acked, failed, pending, offline, held, expected, ack_rate, .. } = *counts;
            require!(total == acked + failed + pending + offline + held, "the total is wrong in {status:?}");
            require!((acked..=total - held).contains(&expected), "`expected` is wrong in {status:?}");
            let is_right = |rate: f64| (rate * expected as f64 - 100.0 * acked as f64).abs() < 1e-6;
            require!(ack_rate.map_or(expected == 0, is_right), "the rate is wrong in {status:?}");
        }
        let by_region: [u64; 7] =
            std::array::from_fn(|place| status.regions.iter().map(|it| figures(it)[place]).sum());
        require!(figures(&status.counts) == by_region, "the regions do not add up in {status:?}");
        Ok(())
    })
}

pub(super) fn calm_counts_are_exact(run: &Run) -> Result<(), String> {
    let mut acked = BTreeSet::new();
    let mut nacked = BTreeSet::new();
    let mut newest = BTreeMap::new();
    let mut calm_fleet = None;
    let mut calm_waits = 0;
    for fact in run.facts() {
        match fact {
            Fact::Acked { edge, version } => {
                nacked.remove(&(*edge, *version));
                acked.insert((*edge, *version));
            }
            Fact::Nacked { edge, version } => {
                acked.remove(&(*edge, *version));
                nacked.insert((*edge, *version));
            }
            Fact::Calm { running } => calm_fleet = Some(running),
            Fact::Status(status) => {
                newest.insert(status.channel, status);
                if let Some(running) = calm_fleet.filter(|_| status.wait.is_some()) {
                    let edges =
                        run.tracked(status.channel).filter(|edge| running.contains(edge)).count() as u64;
                    require!(
                        status.reached == Some(true) && status.counts.acked == edges,
                        "a wait for {edges} edges in a calm fleet ended as {status:?}"
                    );
                    calm_waits += 1;
                }
            }
            Fact::Settled { channel, version, running, .. } => {
                let status = newest.remove(channel).filter(|status| status.version == *version);
                let Status { counts, .. } =
                    *status.ok_or(format!("version {version} of {channel} has no status"))?;
                // Some may have passed over a message of the storm. Every edge runs that of the calm.
                if *channel == MESSAGES && calm_fleet.is_none() {
                    require!(counts.pending + counts.offline == 0, "the center counts {counts:?}");
                    continue;
                }
                let edges: Vec<_> = run.tracked(channel).filter(|edge| running.contains(edge)).collect();
                let among =
                    |set: &BTreeSet<_>| edges.iter().filter(|it| set.contains(&(**it, *version))).count();
                let truth =
                    [edges.len(), edges.len(), among(&acked), among(&nacked)].map(|count| count as u64);
                require!(
                    [counts.total, counts.expected, counts.acked, counts.failed] == truth,
                    "of the edges {edges:?}, {} rejected version {version}, and the center counts {counts:?}",
                    among(&nacked)
                );
            }
            _ => {}
        }
    }
    require!(calm_waits > 0, "the wait in the calm fleet never ended");
    Ok(())
}
