//! Running a channel's messages in order, without running one for ever that takes the machine down.
//!
//! A message is stored as begun before it runs. That costs a sync, so with a backlog one *reservation* marks many
//! messages as begun, and the steps within it are saved without a sync. A power cut may then repeat those messages, and
//! after that they run one at a time.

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
use super::follower::ResultsSoFar;
use super::progress::{Kind, Progress, Reach, Tried};
use super::start::Start;
use crate::error::Error;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// By default, a message that was begun this often without ending is passed over.
const MOST_UNENDED: u32 = 2;
/// With more messages than this waiting, a reservation covers more than the next batch.
const BACKLOG_MESSAGES: u64 = 8;
/// It then covers up to this many.
const MOST_RESERVED_MESSAGES: u64 = 64;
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
    /// The most messages in one batch.
    pub most: usize,
    /// Whether a message with this body may run together with others.
    pub may_share: fn(&[u8]) -> bool,
}

impl Batching {
    /// One at a time.
    pub const NONE: Self = Self { most: 1, may_share: |_| false };
}

/// What a saved progress must outlast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// It must outlast the process.
    Unsynced,
    /// It must outlast a power cut.
    Synced,
}

/// What must be done before anything more runs.
#[derive(Debug)]
pub enum Task {
    /// Store this, and then call [`MessageRunner::saved`].
    Save { progress: Progress, durability: Durability },
    /// Send these results.
    Report(ResultsSoFar),
    /// Ack this version with this result and these results, and then call [`MessageRunner::acked`].
    Ack { update: Received, result: Option<String>, results: Box<Results> },
    /// Nack this version for this reason.
    Nack { version: Version, reason: String },
}

/// What to do next on a message channel.
#[derive(Debug)]
pub enum Next {
    /// Carry this out first.
    Task(Task),
    /// Ask the center where this edge is to start, and give that to [`MessageRunner::start_from`].
    Locate,
    /// Ask the relay for the center's time, in place of any earlier question. Go on meanwhile, and give the reply
    /// to [`MessageRunner::take_time`].
    AskTime,
    /// Run these together, and then call [`MessageRunner::done`] or [`MessageRunner::failed`]. A gap is always alone.
    Run(Vec<Due>),
    /// Wait for an update or for the center's time, at most until this deadline.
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
    /// A later version. It waits, because otherwise a channel that never stops changing would never be acked.
    newer: Option<Received>,
    /// What this process has stored as begun.
    reservation: Option<Reach>,
    /// What was last given out to run.
    running: Option<Reach>,
    failure: Option<Failure>,
    last_failed: Option<FailedMessage>,
    /// How the progress must be stored, if it has changed since the last save.
    unsaved: Option<Durability>,
    /// Whether the last save was made without a sync.
    is_unsynced: bool,
    /// Whether the results have changed since they were last sent.
    is_unreported: bool,
    /// The [`Task::Nack`] that is due, if one is.
    nack: Option<Task>,
    random: Rng,
}

/// The last message that failed. If it then expires or is cancelled, the reason becomes its output.
#[derive(Debug)]
struct FailedMessage {
    number: u64,
    reason: String,
}

/// The failure of the message or gap that comes after the cursor.
#[derive(Debug)]
struct Failure {
    kind: Kind,
    reason: String,
    backoff: Backoff,
    /// `None` if the next try may begin at once.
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
            reservation: None,
            running: None,
            failure: None,
            last_failed: None,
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

    /// What has become of the messages so far. Every ack must carry this.
    pub fn results(&self) -> ResultsSoFar {
        ResultsSoFar { version: self.progress.version(), results: Box::new(self.progress.results()) }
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
            self.unsaved = Some(Durability::Synced);
        }
    }

    /// Takes the center's reply to [`Next::Locate`], or `None` for an observer, of which the center knows nothing.
    pub fn start_from(&mut self, point: Option<StartingPoint>) {
        let Some(current) = &self.current else { return };
        let Some(start) = self.start.take() else { return };
        let joined = last_number(&current.content).unwrap_or(0);
        let point = point.unwrap_or(StartingPoint { cursor: 0, joined });
        for span in start.spans_to_skip(point, self.progress.cursor(), self.options) {
            self.progress.skip(span, current.version);
            self.is_unreported = true;
        }
        self.unsaved = Some(Durability::Synced);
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
            if let Some(task) = self.task() {
                return Next::Task(task);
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

    /// The end of the run of expired messages that follows the cursor. They are reported as one gap.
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

    /// The first of the tasks that are due.
    pub fn task(&mut self) -> Option<Task> {
        let finished = self.current.as_ref().filter(|_| self.due().is_none());
        // A version is acked only once its progress outlasts a power cut.
        if finished.is_some() && self.is_unsynced {
            self.unsaved = Some(Durability::Synced);
        }
        if let Some(durability) = self.unsaved {
            return Some(Task::Save { progress: self.progress.next_save(), durability });
        }
        let is_unreported = std::mem::take(&mut self.is_unreported);
        if let Some(finished) = finished {
            let results = self.results().results;
            return Some(Task::Ack { update: finished.clone(), result: self.progress.result(), results });
        }
        if is_unreported {
            return Some(Task::Report(self.results()));
        }
        self.nack.take()
    }

    /// Notes that [`Task::Save`] is done.
    pub fn saved(&mut self) {
        self.is_unsynced = self.unsaved.take() != Some(Durability::Synced);
    }

    /// Notes that [`Task::Ack`] is done.
    pub fn acked(&mut self) {
        self.current = None;
    }

    /// Moves past what was given out to run.
    pub fn done(&mut self, output: Option<&str>) -> Result<(), Error> {
        check_result(output)?;
        if let Some(reach) = self.running.take() {
            self.progress.set_result(output);
            match reach.kind() {
                Kind::Gap => self.pass_gap(reach.last, MessageOutcome::Expired),
                Kind::Messages => {
                    self.pass(Span::new(self.numbers(reach), MessageOutcome::Ran).with_output(output));
                }
            }
        }
        Ok(())
    }

    /// What to store at a clean stop, after which only what was given out to run counts as begun.
    pub fn stop(&mut self) -> Option<Progress> {
        self.reservation?;
        self.end_reservation();
        if let Some(running) = self.running {
            self.progress.begin(running);
        }
        Some(self.progress.next_save())
    }

    /// Schedules another try of what was given out to run, or gives it up.
    pub fn failed(&mut self, reason: &str, now: Instant) {
        let Some(reach) = self.running.take() else { return };
        let Some(version) = self.current.as_ref().map(|current| current.version) else { return };
        self.end_reservation();
        self.progress.fail(reach);
        self.unsaved.get_or_insert(Durability::Unsynced);
        let kind = reach.kind();
        let numbers = self.numbers(reach);
        let reason = cut(reason, MAX_REASON_BYTES).to_owned();
        // A batch that fails is tried again at once in smaller batches, and only a lone message takes the blame.
        let is_alone = kind == Kind::Gap || numbers.start() == numbers.end();
        let failures = self.progress.tried(kind).failed;
        let is_spent = is_alone && self.options.max_attempts.is_some_and(|most| failures >= most.get());
        if self.options.at_most_once || is_spent {
            self.progress.set_result(None);
            self.pass(Span::new(numbers, MessageOutcome::Failed).with_output(Some(&reason)));
        } else if is_alone {
            let earlier = self.failure.take().filter(|failure| failure.kind == kind);
            let mut backoff = earlier.map_or(RETRY, |failure| failure.backoff);
            let retry_at = Some(now + backoff.next_pause(&mut self.random));
            if kind == Kind::Messages {
                self.last_failed = Some(FailedMessage { number: reach.last, reason: reason.clone() });
            }
            self.nack = Some(Task::Nack { version, reason: reason.clone() });
            self.failure = Some(Failure { kind, reason, backoff, retry_at });
        }
    }

    /// Gives `due` out to run, or says how long its next try must wait. It returns `None` if it has passed over `due`,
    /// or has something to store first.
    fn approach(&mut self, due: Due, batching: Batching, now: Instant) -> Option<Next> {
        let kind = Kind::of(&due);
        let first = *due.numbers().start();
        let content = self.current.as_ref()?.content.clone();
        if self.reservation.is_some_and(|reservation| reservation.kind() != kind) {
            self.end_reservation();
        }
        let mut tried = self.progress.tried(kind);
        // This process's own reservation is stored as a try that has not ended, but it is no earlier try.
        tried.unended -= u32::from(self.reservation.is_some());

        // The application is not told of messages that the center has skipped, or that were cancelled.
        if kind == Kind::Gap
            && let Some(last) = skipped_through(&content, first)
        {
            self.pass_gap(last, MessageOutcome::Expired);
            return None;
        }
        if kind == Kind::Gap && is_cancelled(&content, first) {
            self.pass_gap(first, MessageOutcome::Cancelled);
            return None;
        }
        let most_unended = if self.options.at_most_once { 1 } else { MOST_UNENDED };
        if tried.unended >= most_unended {
            self.pass_unended(&due);
            return None;
        }
        let failure = self.failure.as_ref().filter(|failure| failure.kind == kind);
        if let Some(retry_at) = failure.and_then(|failure| failure.retry_at).filter(|at| now < *at) {
            return Some(Next::Wait(Some(retry_at)));
        }

        let batch = self.batch(due, tried, batching, now);
        let reach = Reach::new(*batch.last()?.numbers().end(), kind);
        if self.reservation.is_some_and(|reservation| reservation.last >= reach.last) {
            self.running = Some(reach);
            return Some(Next::Run(batch));
        }
        self.end_reservation();
        let waiting = last_number(&content)? - self.cursor();
        self.reserve(reach, tried, waiting);
        None
    }

    /// Marks `reach` as begun, and with a backlog some of the `waiting` messages after it too.
    fn reserve(&mut self, mut reach: Reach, tried: Tried, waiting: u64) {
        let has_had_trouble = tried.unended > 0 || tried.failed > 0;
        let may_look_ahead = reach.kind() == Kind::Messages && !self.options.at_most_once && !has_had_trouble;
        if may_look_ahead && waiting > BACKLOG_MESSAGES {
            reach.last = reach.last.max(self.cursor() + waiting.min(MOST_RESERVED_MESSAGES));
        }
        self.reservation = Some(reach);
        self.progress.begin(reach);
        self.unsaved = Some(Durability::Synced);
    }

    /// Passes over what was begun too often without ending, since it may be what takes the machine down.
    fn pass_unended(&mut self, due: &Due) {
        let numbers = due.numbers();
        let first = *numbers.start();
        tracing::warn!(channel = %self.progress.channel(), message = first, "passing over what was begun and never ended");
        self.progress.set_result(None);
        match Kind::of(due) {
            Kind::Messages => self.pass(Span::new(numbers, MessageOutcome::Unknown)),
            Kind::Gap => {
                // The gap may have grown since it was begun, and the application has yet to be told of the rest.
                let last = self.progress.shortest_unended_gap().min(*numbers.end());
                self.pass_gap(last, MessageOutcome::Expired);
            }
        }
    }

    /// The messages that run together with `first`. After trouble a batch shrinks, so that one bad message takes no
    /// others with it.
    fn batch(&self, first: Due, tried: Tried, batching: Batching, now: Instant) -> Vec<Due> {
        let most = match tried.failed_up_to {
            _ if tried.unended > 0 => 1,
            Some(_) if self.options.max_attempts.is_some() => 1,
            Some(last) => batching.most.min((last - self.cursor()).div_ceil(2) as usize),
            None => batching.most,
        };
        // The size of a message that may share a batch, and `None` for anything that must be alone.
        let shared_bytes = |due: &Due| match due {
            Due::Message { number, body } if (batching.may_share)(body) && !self.is_withdrawn(*number) => {
                Some(body.len())
            }
            _ => None,
        };
        let Some(mut bytes) = shared_bytes(&first) else { return vec![first] };
        let mut batch = vec![first];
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

    /// Moves the cursor past messages that are gone, up to `last`. They get `outcome`, except for those that had failed
    /// or had been begun before they went.
    fn pass_gap(&mut self, last: u64, outcome: MessageOutcome) {
        let first = self.cursor() + 1;
        let last_unended = self.progress.unended_up_to().min(last);
        if let Some(failed) = self.last_failed.take().filter(|failed| failed.number == first) {
            let own = if outcome == MessageOutcome::Expired { MessageOutcome::Failed } else { outcome };
            self.pass(Span::new(first..=first, own).with_output(Some(&failed.reason)));
        }
        self.pass_through(last_unended, MessageOutcome::Unknown);
        self.pass_through(last, outcome);
    }

    /// Moves the cursor to `last`, unless it is there or beyond already.
    fn pass_through(&mut self, last: u64, outcome: MessageOutcome) {
        if last > self.cursor() {
            self.pass(Span::new(self.cursor() + 1..=last, outcome));
        }
    }

    /// Moves the cursor past `span`. A step within a reservation is saved without a sync.
    fn pass(&mut self, span: Span) {
        let Some(current) = &self.current else { return };
        self.reservation.take_if(|reservation| reservation.last <= span.last);
        let durability = if self.reservation.is_some() { Durability::Unsynced } else { Durability::Synced };
        self.unsaved = self.unsaved.max(Some(durability));
        self.progress.pass(span, current.version);
        self.failure = None;
        self.running = None;
        self.is_unreported = true;
    }

    fn end_reservation(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            self.progress.end(reservation);
        }
    }

    fn numbers(&self, reach: Reach) -> RangeInclusive<u64> {
        self.cursor() + 1..=reach.last
    }

    /// What comes after the cursor in the current version.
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
                self.nack = Some(Task::Nack { version, reason: "this is not a message channel".into() });
                return;
            }
            None => {}
            Some(last) => {
                let before = self.cursor();
                self.progress.follow_restore(last, version);
                if self.cursor() != before {
                    self.reservation = None;
                    self.failure = None;
                    self.unsaved = Some(Durability::Synced);
                    self.expired_through = 0;
                }
            }
        }
        // The center sends the same version again when an operator asks for a retry.
        let is_retry = self.current.replace(update).is_some_and(|before| before.version == version);
        let due_kind = self.due().as_ref().map(Kind::of);
        self.failure.take_if(|failure| Some(failure.kind) != due_kind);
        match &mut self.failure {
            Some(failure) if is_retry => failure.retry_at = None,
            Some(failure) => self.nack = Some(Task::Nack { version, reason: failure.reason.clone() }),
            None => {}
        }
    }
}
