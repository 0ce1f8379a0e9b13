//! Messages: how they are stored as a channel's keys, and how an edge runs each in order.

use std::ops::RangeInclusive;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Change, Content, Key, Manifest};

/// The key that holds the newest message's number, in decimal.
pub const LAST_KEY: &str = "last";
/// The key that lists the numbers which no message has, as in `6-1799000000000000,…`. A restore leaves such a stretch.
pub const SKIPPED_KEY: &str = "skipped";
const NUMBER_DIGITS: usize = 16;
const CANCELLED_PREFIX: &str = "cancelled/";
const EXPIRY_PREFIX: &str = "expires/";
/// A key for each message's expiry would double a channel's keys, and with them its memory and the cost of its digest.
const EXPIRIES_PER_KEY: u64 = 10;
const TENS_DIGITS: usize = NUMBER_DIGITS - 1;

/// The key of message `number`.
pub fn message_key(number: u64) -> Key {
    format!("{number:0NUMBER_DIGITS$}").parse().expect("digits are a key")
}

/// The key that stands in for message `number` once that is cancelled.
pub fn cancelled_key(number: u64) -> Key {
    format!("{CANCELLED_PREFIX}{}", message_key(number)).parse().expect("a plain path is a key")
}

/// The key that lists when message `number` expires, and the nine others that differ from it only in the last digit.
pub fn expiry_key(number: u64) -> Key {
    let tens = number / EXPIRIES_PER_KEY;
    format!("{EXPIRY_PREFIX}{tens:0TENS_DIGITS$}").parse().expect("a plain path is a key")
}

/// The numbers of the messages that have the same [`expiry_key`] as `number`.
pub fn sharing_expiry_key(number: u64) -> RangeInclusive<u64> {
    let first = number - number % EXPIRIES_PER_KEY;
    first..=first.saturating_add(EXPIRIES_PER_KEY - 1)
}

/// The changes which say that these messages expire at `at_ms`, in Unix milliseconds by the center's clock. They must be
/// later messages than any in `content`.
pub fn set_expiries(content: &Manifest, numbers: RangeInclusive<u64>, at_ms: u64) -> Vec<Change> {
    let time = at_ms.to_string();
    let mut changes = Vec::new();
    let mut first = *numbers.start();
    while first <= *numbers.end() {
        let key = expiry_key(first);
        let last = *sharing_expiry_key(first).end().min(numbers.end());
        let mut times: Vec<&str> = text_at(content, key.as_str()).unwrap_or_default().split(',').collect();
        times.resize(place_in_key(first), "");
        times.resize(place_in_key(last) + 1, &time);
        changes.push(Change::put(key, times.join(",")));
        first = last + 1;
    }
    changes
}

fn place_in_key(number: u64) -> usize {
    (number % EXPIRIES_PER_KEY) as usize
}

/// The number of the message that `key` holds or stands in for, if it is such a key.
pub fn message_number(key: &Key) -> Option<u64> {
    parse_number(key.as_str().strip_prefix(CANCELLED_PREFIX).unwrap_or(key.as_str()), NUMBER_DIGITS)
}

fn parse_number(digits: &str, length: usize) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.len() == length)
}

/// When message `number` expires. `None` for a message that was stored in format 1 or 2.
pub fn expiry_ms(content: &Manifest, number: u64) -> Option<u64> {
    text_at(content, expiry_key(number).as_str())?.split(',').nth(place_in_key(number))?.parse().ok()
}

/// Whether `content` says that message `number` was cancelled.
pub fn is_cancelled(content: &Manifest, number: u64) -> bool {
    content.get(cancelled_key(number).as_str()).is_some()
}

/// The end of the stretch of skipped numbers that has `number`. An edge passes over such a stretch, and has missed nothing.
pub fn skipped_through(content: &Manifest, number: u64) -> Option<u64> {
    text_at(content, SKIPPED_KEY)?.split(',').find_map(|stretch| {
        let (first, last) = stretch.split_once('-')?;
        let numbers: RangeInclusive<u64> = first.parse().ok()?..=last.parse().ok()?;
        numbers.contains(&number).then_some(*numbers.end())
    })
}

/// The newest message's number, or `None` if `content` is not that of a message channel.
pub fn last_number(content: &Manifest) -> Option<u64> {
    text_at(content, LAST_KEY)?.parse().ok()
}

fn text_at<'a>(content: &'a Manifest, key: &str) -> Option<&'a str> {
    str::from_utf8(content.get(key)?.in_memory()?).ok()
}

/// Whether `content` has `last`, and no key that a message channel could not have.
pub fn is_of_messages(content: &Manifest) -> bool {
    let belongs = |key: &Key| {
        [LAST_KEY, SKIPPED_KEY].contains(&key.as_str())
            || message_number(key).is_some()
            || key
                .as_str()
                .strip_prefix(EXPIRY_PREFIX)
                .and_then(|tens| parse_number(tens, TENS_DIGITS))
                .is_some()
    };
    last_number(content).is_some() && content.iter().all(|(key, _)| belongs(key))
}

/// Whether `content` is that of a message channel, and has a message.
pub fn holds_messages(content: &Manifest) -> bool {
    is_of_messages(content) && content.iter().any(|(key, _)| message_number(key).is_some())
}

/// What an edge must deal with next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Due {
    /// A message to run.
    Message { number: u64, body: Bytes },
    /// `count` messages in a row, up to number `through`, expired before the edge ran them.
    Missed { count: u64, through: u64 },
}

impl Due {
    /// The numbers of the messages that it stands for.
    pub fn numbers(&self) -> RangeInclusive<u64> {
        match *self {
            Self::Message { number, .. } => number..=number,
            Self::Missed { count, through } => through - count + 1..=through,
        }
    }
}

/// The number of the last message that an edge has dealt with. Store it after each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor(pub u64);

impl Cursor {
    /// What comes after this cursor, or `None` once the version may be acked. A cancelled message is a gap of its own.
    pub fn next_due(self, content: &Content) -> Option<Due> {
        let last = last_number(content).filter(|last| *last > self.0)?;
        let body_of = |number| content.get(message_key(number).as_str());
        let number = self.0 + 1;
        if let Some(body) = body_of(number) {
            return Some(Due::Message { number, body: body.clone() });
        }
        if is_cancelled(content, number) {
            return Some(Due::Missed { count: 1, through: number });
        }
        // A gap is searched by number or by key, whichever is the shorter list.
        let next_present = if last - number <= content.len() as u64 {
            (number + 1..=last).find(|number| body_of(*number).is_some() || is_cancelled(content, *number))
        } else {
            content.iter().filter_map(|(key, _)| message_number(key)).filter(|other| *other > number).min()
        };
        let through = next_present.map_or(last, |present| present - 1).min(last);
        Some(Due::Missed { count: through - self.0, through })
    }

    /// Moves past what has been dealt with.
    pub fn advance(&mut self, done: &Due) {
        self.0 = self.0.max(*done.numbers().end());
    }
}
