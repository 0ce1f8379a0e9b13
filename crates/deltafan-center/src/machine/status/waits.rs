//! Status calls that are held until enough edges have acked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use deltafan_api::{Counts, DEFAULT_WAIT_SECONDS, ErrorCode, Refusal, StatusQuery};
use deltafan_core::Version;

use crate::machine::ledger::Entries;
use crate::machine::log::Committed;
use crate::machine::request::RequestId;
use crate::machine::rollout::reaches;
use crate::machine::time::Now;

const LONGEST_WAIT_SECONDS: f64 = 3600.0;

#[derive(Debug)]
struct Wait {
    id: RequestId,
    version: Version,
    percent: f64,
    deadline: Instant,
}

/// The center's `--max-waits` bounds them.
#[derive(Debug, Default)]
pub(crate) struct Waits(Vec<Wait>);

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
    pub(crate) fn add(&mut self, id: RequestId, version: Version, percent: f64, deadline: Instant) {
        self.0.push(Wait { id, version, percent, deadline });
    }

    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.0.retain(|wait| wait.id != id);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.0.iter().map(|wait| wait.deadline).min()
    }

    /// Removes the waits that are over. Each comes with its version, and whether it was reached.
    pub(crate) fn take_ended(
        &mut self,
        log: &Committed,
        entries: &Entries,
        now: Now,
    ) -> Vec<(RequestId, Version, bool)> {
        let (mut counted, mut ended) = (BTreeMap::new(), Vec::new());
        self.0.retain(|wait| {
            let counts = counted
                .entry(wait.version)
                .or_insert_with(|| entries.counts(log.head.record.target(wait.version)));
            let reached = wait.result(log, counts).or((wait.deadline <= now.instant).then_some(false));
            ended.extend(reached.map(|reached| (wait.id, wait.version, reached)));
            reached.is_none()
        });
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        ended
    }
}

impl Wait {
    /// Whether the wait is reached, once that is certain.
    fn result(&self, log: &Committed, counts: &Counts) -> Option<bool> {
        let in_the_end = counts.expected + counts.held;
        if log.history.is_rolled_back(self.version)
            || !reaches(in_the_end - counts.failed, in_the_end, self.percent)
        {
            return Some(false);
        }
        let is_out = !log.head.record.target(self.version).rolling_out;
        (is_out && counts.expected > 0 && reaches(counts.acked, counts.expected, self.percent))
            .then_some(true)
    }
}
