//! Running a channel's messages in order, and never one for good that takes the machine down.
//!
//! A message is stored as begun before it runs. That costs a sync, so with a backlog one *lease* covers many, and
//! the steps within it are saved without one. A power cut may then repeat those, and they go singly after that.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use deltafan_core::cursor::{
    Cursor, Due, expiry_ms, is_cancelled, last_number, message_key, skipped_through,
};
use deltafan_core::limits::{MAX_REASON_BYTES, cut};
use deltafan_core::replica::Received;
use deltafan_core::results::{MessageOutcome, Results, Span, StartingPoint};
use deltafan_core::{ChannelName, Version};
use fastrand::Rng;

use super::applied::{Checkpoint, check_result};
use super::backoff::Backoff;
use super::center_clock::{CenterClock, TimeReply, Verdict};
use super::progress::{Progress, Reach, Tried};
use super::start::Start;
use crate::Error;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// By default, a message that was begun this often without ending is passed over.
const MOST_UNENDED: u32 = 2;
/// With more than the first of these waiting, a lease covers up to the second.
const BACKLOG: (u64, u64) = (8, 64);
/// A batch takes no further message once it is this large.
const BATCH_BYTES: usize = 1 << 20;

/// How an edge runs messages. The default runs each until it succeeds, from the oldest.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MessageOptions {
    /// Never runs a message twice: a failure is final, and one that was interrupted is `unknown`.
    pub at_most_once: bool,
    /// After this many failures a message is `failed` for good, and later ones go on.
    pub max_attempts: Option<NonZeroU32>,
    /// Where an id begins that the center has never seen.
    pub start_at: StartAt,
    /// The edge had stopped following this channel. With [`StartAt::Now`], it skips what was sent before the center
    /// counted it again.
    pub has_returned: bool,
}

/// Where a new edge begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StartAt {
    /// With every message that the channel still has.
    #[default]
    Oldest,
    /// With those that are sent after the center first sees it.
    Now,
}

/// How many messages may run together, and which.
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    pub most: usize,
    pub may_share: fn(&[u8]) -> bool,
}

impl Batching {
    /// One at a time.
    pub const NONE: Self = Self { most: 1, may_share: |_| false };
}

/// What must be done before anything more runs.
#[derive(Debug)]
pub enum Chore {
    /// Store this, durably if it says so, and then call [`MessageRunner::saved`].
    Save { progress: Progress, durably: bool },
    /// Send these results.
    Report(Version, Box<Results>),
    /// Ack this version with this result and these results, and then call [`MessageRunner::acked`].
    Ack(Received, Option<String>, Box<Results>),
    /// Nack this version for this reason.
    Nack(Version, String),
}

/// What to do next on a message channel.
#[derive(Debug)]
pub enum Next {
    Chore(Chore),
    /// Ask the center where this edge is to start, and give that to [`MessageRunner::start_from`].
    Locate,
    /// Ask the relay for the center's time, in place of any earlier question. Go on meanwhile, and give the reply
    /// to [`MessageRunner::take_time`].
    AskTime,
    /// Run these together, and then call [`MessageRunner::done`] or [`MessageRunner::failed`]. A gap is always alone.
    Run(Vec<Due>),
    /// Wait for an update or for the time, at most until this time.
    Wait(Option<Instant>),
}

/// Works through the versions of one message channel.
///
/// Every `now` must be from a clock that goes on while the machine is suspended.
#[derive(Debug)]
pub struct MessageRunner {
    options: MessageOptions,
    progress: Progress,
    /// `None` once the edge knows where it is to start.
    start: Option<Start>,
    clock: CenterClock,
    /// The messages after the cursor and up to this one have expired, though the version may still hold them.
    expired_through: u64,
    /// The version whose messages are being run.
    current: Option<Received>,
    /// A later version. It waits, because otherwise a channel that never rests would never be acked.
    newer: Option<Received>,
    /// What this process has stored as begun.
    lease: Option<Reach>,
    /// What was last given out to run.
    running: Option<Reach>,
    failure: Option<Failure>,
    /// The last message that failed, and why. That is its output if it expires or is cancelled.
    last_words: Option<(u64, String)>,
    /// Whether the progress must be stored, and if so whether durably.
    unsaved: Option<bool>,
    /// Whether a save since the last durable one was not.
    is_unsynced: bool,
    is_unreported: bool,
    nack: Option<(Version, String)>,
    random: Rng,
}

/// The failure of what comes next.
#[derive(Debug)]
struct Failure {
    is_gap: bool,
    reason: String,
    backoff: Backoff,
    retry_at: Option<Instant>,
}

impl MessageRunner {
    /// Starts from what was stored. If the progress is lost, the last ack and the center tell how far messages had run.
    pub fn resume(
        channel: ChannelName,
        options: MessageOptions,
        stored: Option<Progress>,
        acked: &Checkpoint,
        random: Rng,
    ) -> Self {
        let stored = stored.filter(|stored| *stored.channel() == channel);
        let cursor = last_number(&acked.content()).unwrap_or(0);
        Self {
            options,
            start: Start::after(stored.as_ref(), options),
            clock: CenterClock::default(),
            expired_through: 0,
            progress: stored
                .unwrap_or_else(|| Progress::at(channel, cursor, acked.version(), acked.result.clone())),
            current: None,
            newer: None,
            lease: None,
            running: None,
            failure: None,
            last_words: None,
            unsaved: None,
            is_unsynced: false,
            is_unreported: false,
            nack: None,
            random,
        }
    }

    pub(crate) fn cursor(&self) -> u64 {
        self.progress.cursor()
    }

    /// What became of the messages so far, and the version to say that under. No ack may go without it.
    pub fn results(&self) -> (Version, Box<Results>) {
        (self.progress.version(), Box::new(self.progress.results()))
    }

    /// The newest version that is not acked yet.
    pub(crate) fn open_version(&self) -> Option<Version> {
        self.newer.as_ref().or(self.current.as_ref()).map(|update| update.version)
    }

    /// Takes the newest version.
    pub fn receive(&mut self, update: Received) {
        if let Some(start) = &mut self.start {
            start.note_received(&update);
        }
        if update.content.is_empty() {
            self.note_empty(update.version);
        }
        self.newer = Some(update);
    }

    /// Takes the version that a relay had for this edge, or 0 if nothing was published. Only the first call counts.
    pub fn first_offered(&mut self, version: Version) {
        let is_first = self.start.as_mut().is_some_and(|start| start.note_offer(version));
        if is_first && version.is_zero() {
            self.note_empty(version);
        }
    }

    /// Stores that the edge was here before any message that follows, since it may sleep until one has been sent.
    fn note_empty(&mut self, version: Version) {
        if self.cursor() == 0 && self.start.as_mut().is_some_and(|start| start.note_empty(version)) {
            self.progress = Progress::at(self.progress.channel().clone(), 0, version, None);
            self.unsaved = Some(true);
        }
    }

    /// Takes the center's reply, or `None` for an observer, of which it knows nothing.
    pub fn start_from(&mut self, point: Option<StartingPoint>) {
        let Some(current) = &self.current else { return };
        let Some(start) = self.start.take() else { return };
        let joined = last_number(&current.content).unwrap_or(0);
        let point = point.unwrap_or(StartingPoint { cursor: 0, joined });
        for span in start.spans_to_skip(point, self.progress.cursor(), self.options) {
            self.progress.skip(span, current.version);
            self.is_unreported = true;
        }
        self.unsaved = Some(true);
    }

    /// Notes a new connection. The machine may have been paused before it, in a way that no clock of its own shows.
    pub fn connected(&mut self) {
        self.clock.doubt();
    }

    /// Takes the reply to the [`Next::AskTime`] that was given at `asked_at`.
    pub fn take_time(&mut self, asked_at: Instant, reply: TimeReply, now: Instant) {
        self.clock.take_reply(asked_at, reply, now, &mut self.random);
    }

    /// What to do now. Asking again gives the same, except after a report, a nack or a question for the time.
    pub fn next(&mut self, batching: Batching, now: Instant) -> Next {
        loop {
            if self.clock.take_question(now) {
                return Next::AskTime;
            }
            if let Some(chore) = self.chore() {
                return Next::Chore(chore);
            }
            if let Some(newer) = self.take_newer() {
                self.begin(newer);
                continue;
            }
            let Some(due) = self.due() else { return Next::Wait(None) };
            if self.start.is_some() {
                return Next::Locate;
            }
            let next = match self.verdict_on(&due, now) {
                Verdict::Live => self.approach(due, batching, now),
                Verdict::Expired => {
                    self.expired_through = self.end_of_expired(now);
                    None
                }
                Verdict::Unknown => Some(self.clock.seek_time(now)),
            };
            if let Some(next) = next {
                return next;
            }
        }
    }

    /// Whether `due` may still be begun. Only a message can be too late.
    fn verdict_on(&self, due: &Due, now: Instant) -> Verdict {
        let expiry = match (due, &self.current) {
            (Due::Message { number, .. }, Some(current)) => expiry_ms(&current.content, *number),
            _ => None,
        };
        expiry.map_or(Verdict::Live, |expiry| self.clock.verdict(expiry, now))
    }

    /// The last of the messages after the cursor that have all expired, so that they make one gap.
    fn end_of_expired(&self, now: Instant) -> u64 {
        let mut through = self.cursor();
        while let Some(due) = self.due_after(through) {
            let has_expired = match (&due, &self.current) {
                (Due::Missed { .. }, Some(current)) => {
                    let first = through + 1;
                    !is_cancelled(&current.content, first)
                        && skipped_through(&current.content, first).is_none()
                }
                _ => self.verdict_on(&due, now) == Verdict::Expired,
            };
            if !has_expired {
                break;
            }
            through = *due.numbers().end();
        }
        through
    }

    /// The first of the chores that are due.
    pub fn chore(&mut self) -> Option<Chore> {
        let finished = self.current.as_ref().filter(|_| self.due().is_none());
        if finished.is_some() && self.is_unsynced {
            self.unsaved = Some(true);
        }
        if let Some(durably) = self.unsaved {
            return Some(Chore::Save { progress: self.progress.next_save(), durably });
        }
        let is_unreported = std::mem::take(&mut self.is_unreported);
        if let Some(finished) = finished {
            return Some(Chore::Ack(finished.clone(), self.progress.result(), self.results().1));
        }
        if is_unreported {
            let (version, results) = self.results();
            return Some(Chore::Report(version, results));
        }
        self.nack.take().map(|(version, reason)| Chore::Nack(version, reason))
    }

    /// Notes that [`Chore::Save`] is done.
    pub fn saved(&mut self) {
        self.is_unsynced = self.unsaved.take() != Some(true);
    }

    /// Notes that [`Chore::Ack`] is done.
    pub fn acked(&mut self) {
        self.current = None;
    }

    /// Moves past what was given out to run.
    pub fn done(&mut self, output: Option<&str>) -> Result<(), Error> {
        check_result(output)?;
        if let Some(reach) = self.running.take() {
            self.progress.set_result(output);
            let ran = Span::new(self.numbers(reach), MessageOutcome::Ran).with_output(output);
            if reach.is_gap { self.pass_gap(reach.last, MessageOutcome::Expired) } else { self.pass(ran) }
        }
        Ok(())
    }

    /// What to store at a clean stop, after which only what was given out to run counts as begun.
    pub fn stop(&mut self) -> Option<Progress> {
        self.lease?;
        self.end_lease();
        self.running.into_iter().for_each(|reach| self.progress.begin(reach));
        Some(self.progress.next_save())
    }

    /// Schedules another try of what was given out to run, or gives it up.
    pub fn failed(&mut self, reason: &str, now: Instant) {
        let Some((reach, version)) = self.running.take().zip(self.current.as_ref().map(|it| it.version))
        else {
            return;
        };
        self.end_lease();
        self.progress.fail(reach);
        self.unsaved.get_or_insert(false);
        let (numbers, reason) = (self.numbers(reach), cut(reason, MAX_REASON_BYTES).to_owned());
        let is_alone = reach.is_gap || numbers.start() == numbers.end();
        let failures = self.progress.tried(reach.is_gap).failed;
        let is_spent = is_alone && self.options.max_attempts.is_some_and(|most| failures >= most.get());
        if self.options.at_most_once || is_spent {
            self.progress.set_result(None);
            self.pass(Span::new(numbers, MessageOutcome::Failed).with_output(Some(&reason)));
        } else if is_alone {
            let earlier = self.failure.take().filter(|failure| failure.is_gap == reach.is_gap);
            let mut backoff = earlier.map_or(RETRY, |failure| failure.backoff);
            let retry_at = Some(now + backoff.next_pause(&mut self.random));
            if !reach.is_gap {
                self.last_words = Some((reach.last, reason.clone()));
            }
            self.nack = Some((version, reason.clone()));
            self.failure = Some(Failure { is_gap: reach.is_gap, reason, backoff, retry_at });
        }
    }

    /// Gives `due` out to run. `None` if it has passed over that, or has something to store first.
    fn approach(&mut self, due: Due, batching: Batching, now: Instant) -> Option<Next> {
        let (numbers, is_gap) = (due.numbers(), matches!(due, Due::Missed { .. }));
        let (first, content) = (*numbers.start(), self.current.as_ref()?.content.clone());
        if self.lease.is_some_and(|lease| lease.is_gap != is_gap) {
            self.end_lease();
        }
        let mut tried = self.progress.tried(is_gap);
        tried.unended -= u32::from(self.lease.is_some());
        if is_gap && let Some(last) = skipped_through(&content, first) {
            self.pass_gap(last, MessageOutcome::Expired);
            return None;
        }
        if is_gap && is_cancelled(&content, first) {
            self.pass_gap(first, MessageOutcome::Cancelled);
            return None;
        }
        if tried.unended >= if self.options.at_most_once { 1 } else { MOST_UNENDED } {
            tracing::warn!(channel = %self.progress.channel(), message = first, "passing over what was begun and never ended");
            self.progress.set_result(None);
            if is_gap {
                // The gap may have grown since, and the rest has yet to be told.
                self.pass_gap(
                    self.progress.shortest_unended_gap().min(*numbers.end()),
                    MessageOutcome::Expired,
                )
            } else {
                self.pass(Span::new(numbers, MessageOutcome::Unknown))
            }
            return None;
        }
        let failure = self.failure.as_ref().filter(|failure| failure.is_gap == is_gap);
        if let Some(retry_at) = failure.and_then(|failure| failure.retry_at).filter(|at| now < *at) {
            return Some(Next::Wait(Some(retry_at)));
        }

        let batch = self.batch(due, tried, batching, now);
        let reach = Reach { last: *batch.last()?.numbers().end(), is_gap };
        if self.lease.is_some_and(|lease| lease.last >= reach.last) {
            self.running = Some(reach);
            return Some(Next::Run(batch));
        }
        self.end_lease();
        let (waiting, (backlog, longest)) = (last_number(&content)? - self.cursor(), BACKLOG);
        let is_routine = !(is_gap || self.options.at_most_once || tried.unended > 0 || tried.failed > 0);
        let spare = if is_routine && waiting > backlog { self.cursor() + waiting.min(longest) } else { 0 };
        let lease = *self.lease.insert(Reach { last: reach.last.max(spare), is_gap });
        self.progress.begin(lease);
        self.unsaved = Some(true);
        None
    }

    /// After trouble a batch shrinks, so that one bad message takes no others with it.
    fn batch(&self, first: Due, tried: Tried, batching: Batching, now: Instant) -> Vec<Due> {
        let most = match tried.failed_up_to {
            _ if tried.unended > 0 => 1,
            Some(_) if self.options.max_attempts.is_some() => 1,
            Some(last) => batching.most.min((last - self.cursor()).div_ceil(2) as usize),
            None => batching.most,
        };
        let shared_bytes = |due: &Due| match due {
            Due::Message { number, body } if (batching.may_share)(body) && !self.is_withdrawn(*number) => {
                Some(body.len())
            }
            _ => None,
        };
        let (mut bytes, mut batch) = (shared_bytes(&first).unwrap_or(BATCH_BYTES), vec![first]);
        while batch.len() < most
            && bytes < BATCH_BYTES
            && let Some(next) = self.due_after(self.cursor() + batch.len() as u64)
            && self.verdict_on(&next, now) == Verdict::Live
            && let Some(more) = shared_bytes(&next)
        {
            bytes += more;
            batch.push(next);
        }
        batch
    }

    /// Passes messages that are gone. Some may have failed or been begun before they went.
    fn pass_gap(&mut self, last: u64, outcome: MessageOutcome) {
        let (first, unended) = (self.cursor() + 1, self.progress.unended_up_to().min(last));
        if let Some((_, reason)) = self.last_words.take().filter(|(number, _)| *number == first) {
            let own = if outcome == MessageOutcome::Expired { MessageOutcome::Failed } else { outcome };
            self.pass(Span::new(first..=first, own).with_output(Some(&reason)));
        }
        for (last, outcome) in [(unended, MessageOutcome::Unknown), (last, outcome)] {
            if last > self.cursor() {
                self.pass(Span::new(self.cursor() + 1..=last, outcome));
            }
        }
    }

    fn pass(&mut self, span: Span) {
        let Some(current) = &self.current else { return };
        self.lease.take_if(|lease| lease.last <= span.last);
        self.unsaved = self.unsaved.max(Some(self.lease.is_none()));
        self.progress.pass(span, current.version);
        (self.failure, self.running, self.is_unreported) = (None, None, true);
    }

    fn end_lease(&mut self) {
        self.lease.take().into_iter().for_each(|lease| self.progress.end(lease));
    }

    fn numbers(&self, reach: Reach) -> RangeInclusive<u64> {
        self.cursor() + 1..=reach.last
    }

    fn due(&self) -> Option<Due> {
        self.due_after(self.cursor())
    }

    fn due_after(&self, cursor: u64) -> Option<Due> {
        let content = &self.current.as_ref()?.content;
        let through = self.expired_through.min(last_number(content)?);
        if cursor < through {
            return Some(Due::Missed { count: through - cursor, through });
        }
        Cursor(cursor).next_due(content)
    }

    /// Whether the later version no longer has a message.
    fn is_withdrawn(&self, number: u64) -> bool {
        self.newer.as_ref().is_some_and(|newer| newer.content.get(message_key(number).as_str()).is_none())
    }

    /// Gives the later version, unless the current one has a message to run that is still wanted.
    fn take_newer(&mut self) -> Option<Received> {
        self.newer.as_ref()?;
        match self.due() {
            Some(Due::Message { number, .. }) if self.failure.is_none() && !self.is_withdrawn(number) => None,
            _ => self.newer.take(),
        }
    }

    /// Makes `update` the current version.
    fn begin(&mut self, update: Received) {
        let version = update.version;
        match last_number(&update.content) {
            None if !update.content.is_empty() => {
                tracing::warn!(channel = %self.progress.channel(), "this is not a message channel");
                return self.nack = Some((version, "this is not a message channel".into()));
            }
            None => {}
            Some(last) => {
                let before = self.cursor();
                self.progress.follow_restore(last, version);
                if self.cursor() != before {
                    (self.lease, self.failure, self.unsaved) = (None, None, Some(true));
                    self.expired_through = 0;
                }
            }
        }
        let is_retry = self.current.replace(update).is_some_and(|before| before.version == version);
        let is_gap = self.due().map(|due| matches!(due, Due::Missed { .. }));
        self.failure.take_if(|failure| Some(failure.is_gap) != is_gap);
        match &mut self.failure {
            Some(failure) if is_retry => failure.retry_at = None,
            Some(failure) => self.nack = Some((version, failure.reason.clone())),
            None => {}
        }
    }
}
