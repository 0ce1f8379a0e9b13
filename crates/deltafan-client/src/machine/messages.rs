//! The cursor of a message channel: each message in order, at least once.

use std::time::{Duration, Instant};

use deltafan_core::cursor::{Cursor, Due, last_number, message_key};
use deltafan_core::replica::Received;
use deltafan_core::{ChannelName, Version};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::applied::{Checkpoint, check_result};
use super::backoff::Backoff;
use crate::Error;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// What an edge stores after each message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    channel: ChannelName,
    cursor: Cursor,
    /// The version in which the cursor last moved.
    version: Version,
    result: Option<String>,
}

/// What to do next on a message channel.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// Run this, then call [`MessageRunner::prepare_done`] or [`MessageRunner::failed`].
    Run(Due),
    /// Ack this version with this result, then call [`MessageRunner::acked`].
    Ack(Received, Option<String>),
    /// Nack this version for this reason.
    Nack(Version, String),
    /// Wait for an update, at most until this time.
    Wait(Option<Instant>),
}

/// Works through the versions of one message channel.
#[derive(Debug)]
pub struct MessageRunner {
    progress: Progress,
    /// The version whose messages are being run.
    current: Option<Received>,
    /// A later version. It waits, because otherwise a channel that never rests would never be acked.
    newer: Option<Received>,
    failure: Option<Failure>,
    random: Rng,
}

#[derive(Debug)]
struct Failure {
    due: Due,
    reason: String,
    backoff: Backoff,
    retry_at: Instant,
}

impl MessageRunner {
    /// Starts from what was stored. If the progress is lost, the last ack tells how far messages had run.
    pub fn resume(channel: ChannelName, progress: Option<Progress>, acked: &Checkpoint, random: Rng) -> Self {
        let progress = progress.filter(|stored| stored.channel == channel).unwrap_or_else(|| Progress {
            channel,
            cursor: Cursor(last_number(&acked.content()).unwrap_or(0)),
            version: acked.version(),
            result: acked.result.clone(),
        });
        Self { progress, current: None, newer: None, failure: None, random }
    }

    pub(crate) fn cursor(&self) -> u64 {
        self.progress.cursor.0
    }

    /// Takes the newest version.
    pub fn receive(&mut self, update: Received) {
        self.newer = Some(update);
    }

    /// What to do now. Until that is done, asking again gives the same, except for a nack.
    pub fn next(&mut self, now: Instant) -> Next {
        if self.finished().is_none()
            && let Some(newer) = self.take_newer()
            && let Some(nack) = self.begin(newer)
        {
            return nack;
        }
        if let Some((update, result)) = self.finished() {
            return Next::Ack(update, result);
        }
        match (self.due(), &self.failure) {
            (None, _) => Next::Wait(None),
            (Some(due), Some(failure)) if failure.due == due && now < failure.retry_at => {
                Next::Wait(Some(failure.retry_at))
            }
            (Some(due), _) => Next::Run(due),
        }
    }

    /// The version whose messages are all done, and the result to ack it with.
    pub(crate) fn finished(&self) -> Option<(Received, Option<String>)> {
        let current = self.current.as_ref().filter(|_| self.due().is_none())?;
        Some((current.clone(), self.progress.result.clone()))
    }

    /// Notes that the version of [`Next::Ack`] has been acked.
    pub fn acked(&mut self) {
        self.current = None;
    }

    /// The first half of finishing a message: store this, then give it to [`Self::done`].
    pub fn prepare_done(&self, result: Option<&str>) -> Result<Option<Progress>, Error> {
        let (Some(due), Some(current)) = (self.due(), &self.current) else { return Ok(None) };
        check_result(result)?;
        let mut progress =
            Progress { version: current.version, result: result.map(str::to_owned), ..self.progress.clone() };
        progress.cursor.advance(&due);
        Ok(Some(progress))
    }

    /// Moves the cursor to where it has been stored.
    pub fn done(&mut self, stored: Progress) {
        (self.progress, self.failure) = (stored, None);
    }

    /// Schedules another try of the message that is due, and gives the version to nack.
    pub fn failed(&mut self, reason: &str, now: Instant) -> Option<Version> {
        let (due, version) = (self.due()?, self.current.as_ref()?.version);
        let earlier = self.failure.take().filter(|failure| failure.due == due);
        let mut backoff = earlier.map_or(RETRY, |failure| failure.backoff);
        let retry_at = now + backoff.next_pause(&mut self.random);
        self.failure = Some(Failure { due, reason: reason.to_owned(), backoff, retry_at });
        Some(version)
    }

    fn due(&self) -> Option<Due> {
        self.progress.cursor.next_due(&self.current.as_ref()?.content)
    }

    /// Gives the later version, unless the current one has a message to run that has not expired since.
    fn take_newer(&mut self) -> Option<Received> {
        match self.due() {
            Some(Due::Message { number, .. }) if self.failure.is_none() => {
                self.newer.take_if(|newer| newer.content.get(message_key(number).as_str()).is_none())
            }
            _ => self.newer.take(),
        }
    }

    /// Makes `update` the current version, and gives the nack that it gets at once, if any.
    fn begin(&mut self, update: Received) -> Option<Next> {
        let version = update.version;
        match last_number(&update.content) {
            None if !update.content.is_empty() => {
                tracing::warn!(channel = %self.progress.channel, "this is not a message channel");
                return Some(Next::Nack(version, "this is not a message channel".into()));
            }
            // A center restored from a backup uses numbers again, and those must not be skipped.
            Some(last) if last < self.cursor() && version > self.progress.version => {
                self.progress.cursor = Cursor(last);
            }
            _ => {}
        }
        self.current = Some(update);
        let due = self.due()?;
        let failure = self.failure.as_ref().filter(|failure| failure.due == due)?;
        Some(Next::Nack(version, failure.reason.clone()))
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::{Change, Content, Signature, cursor::LAST_KEY};

    use super::*;

    /// The version in which the messages up to `last` exist.
    fn up_to(last: u32) -> Received {
        let messages = (1..=last).map(|number| Change::put(message_key(number.into()), "body"));
        let content =
            Content::from_changes(messages.chain([Change::put(LAST_KEY.parse().unwrap(), last.to_string())]));
        Received { version: last.into(), content, sig: Signature::from_bytes([0; 64]), deleted: false }
    }

    fn runner_at(update: Received) -> MessageRunner {
        let mut runner =
            MessageRunner::resume("c".parse().unwrap(), None, &Checkpoint::default(), Rng::with_seed(1));
        runner.receive(update);
        runner
    }

    fn run(number: u64) -> Next {
        Next::Run(Due::Message { number, body: "body".into() })
    }

    #[test]
    fn version_is_acked_before_a_newer_one_is_begun() {
        let (mut runner, now) = (runner_at(up_to(1)), Instant::now());
        assert_eq!(runner.next(now), run(1));
        runner.receive(up_to(2));
        runner.done(runner.prepare_done(Some("ok")).unwrap().unwrap());
        assert_eq!(runner.next(now), Next::Ack(up_to(1), Some("ok".into())));
        runner.acked();
        assert_eq!(runner.next(now), run(2));
    }

    #[test]
    fn newer_version_is_nacked_too_and_does_not_hasten_the_retry() {
        let (mut runner, now) = (runner_at(up_to(1)), Instant::now());
        assert_eq!(runner.next(now), run(1));
        assert_eq!(runner.failed("busy", now), Some(1.into()));
        runner.receive(up_to(2));
        assert_eq!(runner.next(now), Next::Nack(2.into(), "busy".into()));
        let Next::Wait(Some(retry_at)) = runner.next(now) else { panic!("the retry did not wait") };
        assert_eq!(runner.next(retry_at), run(1));
    }
}
