//! How the answers to the newest few versions came in over time.

use std::time::Instant;

use deltafan_api::ConvergencePoint;
use deltafan_core::Version;

use crate::machine::counting::ledger::Entries;
use crate::machine::publishing::log::Committed;
use crate::machine::running::time::Now;

const KEPT_CURVES: usize = 8;
/// Points lie at least this fraction of the elapsed time apart, so their number grows with its logarithm.
const SPACING: f64 = 1.0 / 32.0;
const CLOSEST_MS: f64 = 1.0;

#[derive(Debug)]
struct Curve {
    version: Version,
    /// `None` once every expected edge has answered.
    started: Option<Instant>,
    points: Vec<ConvergencePoint>,
}

#[derive(Debug, Default)]
pub(crate) struct Curves(Vec<Curve>);

impl Curves {
    pub(crate) fn begin(&mut self, version: Version, now: Now) {
        // A finished curve with one point shows nothing. Dropping those saves memory when each device has a
        // channel of its own.
        self.0.retain(|curve| curve.started.is_some() || curve.points.len() > 1);
        if self.0.len() == KEPT_CURVES {
            self.0.remove(0);
        }
        self.0.reserve_exact(1);
        self.0.push(Curve { version, started: Some(now.instant), points: Vec::new() });
    }

    /// Adds the present counts to each curve that is not finished.
    pub(crate) fn sample(&mut self, log: &Committed, entries: &Entries, now: Now) {
        for curve in &mut self.0 {
            let Some(started) = curve.started else { continue };
            let counts = entries.counts(log.target(curve.version));
            let is_rolled_back = log.history.is_rolled_back(curve.version);
            if !is_rolled_back {
                let elapsed_ms = now.instant.saturating_duration_since(started).as_secs_f64() * 1000.0;
                curve.add(ConvergencePoint { elapsed_ms, acked: counts.acked, failed: counts.failed });
            }
            let answered = counts.acked + counts.failed;
            if is_rolled_back || (answered > 0 && answered >= counts.expected + counts.held) {
                curve.started = None;
                curve.points.shrink_to_fit();
            }
        }
    }

    pub(crate) fn points(&self, version: Version) -> Vec<ConvergencePoint> {
        let curve = self.0.iter().find(|curve| curve.version == version);
        curve.map(|curve| curve.points.clone()).unwrap_or_default()
    }
}

impl Curve {
    fn add(&mut self, point: ConvergencePoint) {
        let is_news = match self.points.last() {
            Some(last) => last.acked != point.acked || last.failed != point.failed,
            None => point.acked > 0 || point.failed > 0,
        };
        if !is_news {
            return;
        }
        // The new point replaces the last one if that lies too close to the one before it.
        if let [.., before, last] = self.points[..]
            && last.elapsed_ms - before.elapsed_ms < CLOSEST_MS.max(last.elapsed_ms * SPACING)
        {
            self.points.pop();
        }
        self.points.push(point);
    }
}
