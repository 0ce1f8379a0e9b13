//! Status calls that are held until enough edges have acked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use deltafan_api::{Counts, DEFAULT_WAIT_SECONDS, ErrorCode, Refusal, Status, StatusQuery};
use deltafan_core::Version;

use super::reaches;
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::{Reply, RequestId};

const LONGEST_WAIT_SECONDS: f64 = 3600.0;
/// The most waits on one channel; each costs a little at every report.
const MAX_WAITS: usize = 10_000;

#[derive(Debug)]
struct Wait {
    id: RequestId,
    version: Version,
    percent: f64,
    deadline: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Waits(Vec<Wait>);

impl Waits {
    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.0.retain(|wait| wait.id != id);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.0.iter().map(|wait| wait.deadline).min()
    }
}

impl Channel {
    /// `None` if the call is held, to be answered in one of the channel's turns.
    pub(crate) fn status_or_wait(
        &mut self,
        id: RequestId,
        query: &StatusQuery,
        context: &mut Context,
    ) -> Result<Option<Status>, Refusal> {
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
        let version = self.known_version(query.version)?;
        let Some(percent) = query.wait else { return Ok(Some(self.status(version, None, context))) };
        if self.waits.0.len() >= MAX_WAITS {
            let message =
                format!("{MAX_WAITS} calls are waiting on {} already; try again shortly", self.name);
            return Err(Refusal::new(ErrorCode::Busy, message));
        }
        let deadline = context.now.after(Duration::from_secs_f64(seconds.min(LONGEST_WAIT_SECONDS)));
        self.waits.0.push(Wait { id, version, percent, deadline });
        context.waiting.insert(id, self.name.clone());
        Ok(None)
    }

    pub(crate) fn answer_waits(&mut self, context: &mut Context) {
        let mut counted: BTreeMap<Version, Counts> = BTreeMap::new();
        for wait in std::mem::take(&mut self.waits.0) {
            let counts =
                counted.entry(wait.version).or_insert_with(|| self.ledger.counts(self.target(wait.version)));
            match self.settle(&wait, counts).or((wait.deadline <= context.now.instant).then_some(false)) {
                Some(reached) => {
                    let status = self.status(wait.version, Some(reached), context);
                    context.waiting.remove(&wait.id);
                    context.reply(wait.id, Ok(Reply::Status(status)));
                }
                None => self.waits.0.push(wait),
            }
        }
    }

    /// Whether the wait is reached, once that is certain.
    fn settle(&self, wait: &Wait, counts: &Counts) -> Option<bool> {
        let in_the_end = counts.expected + counts.held;
        if self.history.is_rolled_back(wait.version)
            || !reaches(in_the_end - counts.failed, in_the_end, wait.percent)
        {
            return Some(false);
        }
        let is_out = !self.target(wait.version).rolling_out;
        (is_out && counts.expected > 0 && reaches(counts.acked, counts.expected, wait.percent))
            .then_some(true)
    }
}
