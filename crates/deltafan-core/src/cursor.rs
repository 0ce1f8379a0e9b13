//! Messages: how they lie in a channel, and how an edge runs each in order.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Content, Key, Manifest};

/// The key that holds the newest message's number, in decimal.
pub const LAST_KEY: &str = "last";
const NUMBER_DIGITS: usize = 16;

/// The key of message `number`.
pub fn message_key(number: u64) -> Key {
    format!("{number:0NUMBER_DIGITS$}").parse().expect("digits are a key")
}

/// The number of the message under `key`, if it is a message's key.
pub fn message_number(key: &Key) -> Option<u64> {
    let key = key.as_str();
    key.parse().ok().filter(|_| key.len() == NUMBER_DIGITS)
}

/// The newest message's number, or `None` if `content` is not that of a message channel.
pub fn last_number(content: &Manifest) -> Option<u64> {
    str::from_utf8(content.get(LAST_KEY)?.in_memory()?).ok()?.parse().ok()
}

/// What an edge must deal with next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Due {
    /// A message to run.
    Message { number: u64, body: Bytes },
    /// `count` messages in a row, up to number `through`, expired before the edge ran them.
    Missed { count: u64, through: u64 },
}

/// The number of the last message that an edge has dealt with. Store it after each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor(pub u64);

impl Cursor {
    /// What comes after this cursor, or `None` once the version may be acked.
    pub fn next_due(self, content: &Content) -> Option<Due> {
        let last = last_number(content).filter(|last| *last > self.0)?;
        let body_of = |number| content.get(message_key(number).as_str());
        let number = self.0 + 1;
        if let Some(body) = body_of(number) {
            return Some(Due::Message { number, body: body.clone() });
        }
        // A gap is searched by number or by key, whichever is the shorter list.
        let next_present = if last - number <= content.len() as u64 {
            (number..=last).find(|number| body_of(*number).is_some())
        } else {
            content.iter().filter_map(|(key, _)| message_number(key)).filter(|other| *other > number).min()
        };
        let through = next_present.map_or(last, |present| present - 1).min(last);
        Some(Due::Missed { count: through - self.0, through })
    }

    /// Moves past what has been dealt with.
    pub fn advance(&mut self, done: &Due) {
        let (Due::Message { number: through, .. } | Due::Missed { through, .. }) = done;
        self.0 = self.0.max(*through);
    }
}
