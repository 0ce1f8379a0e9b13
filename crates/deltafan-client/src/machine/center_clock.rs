//! What an edge knows of the center's time, by which messages expire. The device's own date plays no part.
//!
//! A relay read the time at some moment between the question and the reply, and the edge's steady clock may drift
//! afterwards. So the edge knows only an earliest and a latest time. It begins a message if the latest is before the
//! expiry, gives it up if the earliest is not, and otherwise asks again.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::backoff::Backoff;
use super::messages::Next;

/// A steady clock is taken to be off by at most one part in this many: 17 s a day.
const DRIFT_DIVISOR: u32 = 5000;
/// How long a relay's reply counts as recent. A message is given up only on a recent reply, because the center's clock
/// may have been set back since. A relay that tells no time is also relied on only this long, since it may lose the center.
const RECENT: Duration = Duration::from_secs(10);
/// The pauses between questions that leave the verdict unknown.
const PAUSES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

/// What came of asking a relay for the center's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeReply {
    /// The center's time, in Unix milliseconds.
    Told { center_ms: u64 },
    /// The relay is of release 0.2, which has no such call. But it has the center, which deletes what expires.
    NotOffered,
    /// The relay does not know, or cannot be reached.
    Failed,
}

/// Whether a message may still be begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Live,
    Expired,
    Unknown,
}

/// What the center's clock read at some moment between `asked_at` and `replied_at`.
#[derive(Clone, Copy, Debug)]
struct Reading {
    center_ms: u64,
    asked_at: Instant,
    replied_at: Instant,
}

impl Reading {
    fn earliest_ms(&self, now: Instant) -> u64 {
        let passed = now.saturating_duration_since(self.replied_at);
        self.after(passed - passed / DRIFT_DIVISOR)
    }

    fn latest_ms(&self, now: Instant) -> u64 {
        let passed = now.saturating_duration_since(self.asked_at);
        self.after(passed + passed / DRIFT_DIVISOR)
    }

    fn after(&self, passed: Duration) -> u64 {
        self.center_ms.saturating_add(passed.as_millis() as u64)
    }
}

/// The state of the edge's question for the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Question {
    /// The last question has its reply.
    None,
    /// A question must be asked before any verdict is given.
    Due,
    /// The edge waits for the reply to the question that it asked at this time.
    AskedAt(Instant),
}

#[derive(Clone, Copy, Debug)]
struct LastReply {
    reply: TimeReply,
    at: Instant,
    ask_again_at: Instant,
}

#[derive(Debug)]
pub(super) struct CenterClock {
    reading: Option<Reading>,
    question: Question,
    last_reply: Option<LastReply>,
    pauses: Backoff,
}

impl Default for CenterClock {
    fn default() -> Self {
        Self { reading: None, question: Question::None, last_reply: None, pauses: PAUSES }
    }
}

impl CenterClock {
    /// Gives no verdict until a relay has been asked again.
    pub(super) fn doubt(&mut self) {
        self.question = Question::Due;
        self.pauses = PAUSES;
    }

    /// Returns whether to ask now. The question then counts as asked.
    pub(super) fn take_question(&mut self, now: Instant) -> bool {
        let is_due = self.question == Question::Due;
        if is_due {
            self.question = Question::AskedAt(now);
        }
        is_due
    }

    /// What to do after [`Verdict::Unknown`].
    pub(super) fn seek_time(&mut self, now: Instant) -> Next {
        if matches!(self.question, Question::AskedAt(_)) {
            return Next::Wait(None);
        }
        if let Some(last) = self.last_reply
            && now < last.ask_again_at
        {
            return Next::Wait(Some(last.ask_again_at));
        }
        self.question = Question::AskedAt(now);
        Next::AskTime
    }

    /// Takes the reply to the question that was asked at `asked_at`.
    pub(super) fn take_reply(&mut self, asked_at: Instant, reply: TimeReply, now: Instant, random: &mut Rng) {
        if self.question != Question::AskedAt(asked_at) {
            // The reply to a replaced question still counts if it shows that the time is later than the edge believes.
            if let TimeReply::Told { center_ms } = reply
                && self.reading.is_none_or(|reading| reading.latest_ms(now) < center_ms)
            {
                self.reading = Some(Reading { center_ms, asked_at, replied_at: now });
                // The clock may have been set back since, so ask again before any message is given up.
                if self.question == Question::None {
                    self.doubt();
                }
            }
            return;
        }
        self.question = Question::None;
        if let TimeReply::Told { center_ms } = reply {
            self.reading = Some(Reading { center_ms, asked_at, replied_at: now });
            self.pauses = PAUSES;
        }
        let ask_again_at = now + self.pauses.next_pause(random);
        self.last_reply = Some(LastReply { reply, at: now, ask_again_at });
    }

    /// The verdict on a message that expires at `expiry_ms`.
    pub(super) fn verdict(&self, expiry_ms: u64, now: Instant) -> Verdict {
        let Some(last) = self.last_reply.filter(|_| self.question == Question::None) else {
            return Verdict::Unknown;
        };
        let is_recent = now.saturating_duration_since(last.at) <= RECENT;
        match self.reading {
            Some(reading) if reading.latest_ms(now) < expiry_ms => Verdict::Live,
            Some(reading) if reading.earliest_ms(now) >= expiry_ms && is_recent => Verdict::Expired,
            None if last.reply == TimeReply::NotOffered && is_recent => Verdict::Live,
            _ => Verdict::Unknown,
        }
    }
}
