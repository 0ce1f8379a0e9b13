//! Keeping expired messages from edges that would run them.
//!
//! The center deletes a message when its time is up. But a relay may be cut off or behind, a channel that has diverged
//! deletes nothing, and signed content cannot be changed. So the relay holds the whole version back from an edge that does
//! not check expiries itself.

use std::time::Instant;

use deltafan_core::Manifest;
use deltafan_core::cursor::{expiry_ms, is_cancelled, last_number, message_key, message_number};

use super::{Context, audience::AudienceId};
use crate::replication::Edition;

/// The center's time at one moment, in Unix milliseconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct CenterTime {
    pub(super) center_ms: u64,
    pub(super) at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    number: u64,
    at_ms: u64,
}

/// What a shard has worked out of one version's expiries. Most edges lack only its newest messages.
#[derive(Debug, Default)]
pub(super) struct Expiries {
    /// The version's newest message, or 0 if it has none.
    last: u64,
    /// The messages up to this number have not been looked at.
    known_after: u64,
    /// Those of the others that expire before all later ones, in order.
    soonest: Vec<Expiry>,
}

impl Expiries {
    fn of(content: &Manifest) -> Self {
        let last = last_number(content).unwrap_or(0);
        Self { last, known_after: last, soonest: Vec::new() }
    }

    /// Looks at the messages after `number`, and at as many before it, so that few edges make it look again.
    fn look_back_to(&mut self, number: u64, content: &Manifest) {
        self.known_after = number.saturating_sub(self.last - number);
        let numbers: Vec<u64> = if self.last - self.known_after < content.len() as u64 {
            let is_held = |number: &u64| content.get(message_key(*number).as_str()).is_some();
            (self.known_after + 1..=self.last).filter(is_held).collect()
        } else {
            self.known_after = 0;
            content.iter().filter_map(|(key, _)| message_number(key)).collect()
        };
        let mut all: Vec<_> = numbers
            .into_iter()
            .filter(|number| !is_cancelled(content, *number))
            .filter_map(|number| Some(Expiry { number, at_ms: expiry_ms(content, number)? }))
            .collect();
        all.sort_unstable();
        self.soonest.clear();
        for expiry in all {
            while self.soonest.pop_if(|earlier| earlier.at_ms >= expiry.at_ms).is_some() {}
            self.soonest.push(expiry);
        }
    }

    /// When the first of the messages after `number` expires.
    fn soonest_ms_after(&mut self, number: u64, content: &Manifest) -> Option<u64> {
        if number < self.known_after {
            self.look_back_to(number, content);
        }
        let place = self.soonest.partition_point(|expiry| expiry.number <= number);
        self.soonest.get(place).map(|expiry| expiry.at_ms)
    }
}

/// Whether `next` has a message that is new to the holder of `held`, and whose time may be up.
pub(super) fn may_bring_expired(
    held: Option<&Edition>,
    next: &Edition,
    audience: AudienceId,
    context: &Context,
    now: Instant,
) -> bool {
    let mut known = context.audiences[audience].expiries.borrow_mut();
    let expiries = known.get_or_insert_with(|| Box::new(Expiries::of(&next.content)));
    if expiries.last == 0 {
        return false;
    }
    let newest_held = held.and_then(|held| last_number(&held.content)).unwrap_or(0);
    let Some(soonest_ms) = expiries.soonest_ms_after(newest_held, &next.content) else { return false };
    context.center_time.is_none_or(|time| {
        let passed_ms = now.saturating_duration_since(time.at).as_millis() as u64;
        time.center_ms.saturating_add(passed_ms) >= soonest_ms
    })
}

#[cfg(test)]
mod tests {
    use deltafan_core::Change;
    use deltafan_core::cursor::{cancelled_key, expiry_key};

    use super::*;

    #[test]
    fn soonest_expiry_leaves_out_the_messages_that_are_held_or_cancelled() {
        let mut changes = Vec::new();
        for (number, at_ms) in (1..).zip([50, 10, 40, 5, 30, 60]) {
            let key = if number == 4 { cancelled_key(number) } else { message_key(number) };
            changes.push(Change::put(key, "").into_general());
            changes.push(Change::put(expiry_key(number), u64::to_string(&at_ms)).into_general());
        }
        changes.push(Change::put("last".parse().unwrap(), "6").into_general());
        let content = Manifest::from_changes(changes);
        let mut expiries = Expiries::of(&content);
        let soonest: Vec<_> = (0..=6).rev().map(|held| expiries.soonest_ms_after(held, &content)).collect();
        assert_eq!(soonest, [None, Some(60), Some(30), Some(30), Some(30), Some(10), Some(10)]);
    }
}
