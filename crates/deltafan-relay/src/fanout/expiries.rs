//! Keeping expired messages from edges that would run them.
//!
//! The center deletes a message when its time is up. But a relay that is cut off does not hear of that, and a
//! channel that has diverged deletes nothing. The relay cannot remove the message itself, because content is
//! signed. So it holds the whole version back from any edge that does not check expiries.

use std::time::{Duration, Instant};

use deltafan_core::Manifest;
use deltafan_core::cursor::{expiry_ms, is_cancelled, last_number, message_number};

use super::{Context, Link, audience::AudienceId};
use crate::replication::Edition;

/// A version that is younger than this is never held back. The center deletes once a second, so a busy
/// channel nearly always has a message that has just expired, and its edges would otherwise get nothing.
const FRESH_FOR: Duration = Duration::from_secs(3);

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

/// The messages of a version that expire before every later message does, sorted by number. No other message
/// can be the first to expire among those after some number.
#[derive(Debug)]
pub(super) struct Expiries(Vec<Expiry>);

impl Expiries {
    fn of(content: &Manifest) -> Self {
        if last_number(content).is_none() {
            return Self(Vec::new());
        }
        let numbers = content.iter().filter_map(|(key, _)| message_number(key));
        let mut all: Vec<_> = numbers
            .filter(|number| !is_cancelled(content, *number))
            .filter_map(|number| Some(Expiry { number, at_ms: expiry_ms(content, number)? }))
            .collect();
        all.sort_unstable();
        let mut soonest: Vec<Expiry> = Vec::new();
        for expiry in all {
            while soonest.pop_if(|earlier| earlier.at_ms >= expiry.at_ms).is_some() {}
            soonest.push(expiry);
        }
        Self(soonest)
    }

    /// When the first of the messages after `number` expires.
    fn soonest_ms_after(&self, number: u64) -> Option<u64> {
        let place = self.0.partition_point(|expiry| expiry.number <= number);
        self.0.get(place).map(|expiry| expiry.at_ms)
    }
}

/// Whether `next` has a message that is new to the holder of `held`, and that may have expired.
///
/// While new versions keep coming, the center is deleting expired messages, and this check costs nothing.
/// Once a version has been checked, it goes on being checked until the next one comes. That is because a link
/// comes back a moment before it brings the version without the expired messages.
pub(super) fn may_bring_expired(
    held: Option<&Edition>,
    next: &Edition,
    audience: AudienceId,
    context: &Context,
    now: Instant,
) -> bool {
    let known = &context.audiences[audience].expiries;
    let taken_at = context.audiences[audience].view.as_ref().and_then(|view| view.taken_at);
    let is_fresh =
        matches!(context.link, Link::Up | Link::Reporting) && taken_at.is_some_and(|at| now < at + FRESH_FOR);
    if !is_fresh {
        known.get_or_init(|| Box::new(Expiries::of(&next.content)));
    }
    let Some(expiries) = known.get().filter(|expiries| !expiries.0.is_empty()) else { return false };
    let newest_held = held.and_then(|held| last_number(&held.content)).unwrap_or(0);
    let Some(soonest_ms) = expiries.soonest_ms_after(newest_held) else { return false };
    context.center_time.is_none_or(|time| {
        let passed_ms = now.saturating_duration_since(time.at).as_millis() as u64;
        time.center_ms.saturating_add(passed_ms) >= soonest_ms
    })
}

#[cfg(test)]
mod tests {
    use deltafan_core::Change;
    use deltafan_core::cursor::{cancelled_key, message_key, set_expiries};

    use super::*;

    #[test]
    fn soonest_expiry_leaves_out_the_messages_that_are_held_or_cancelled() {
        let mut content = Manifest::from_changes([Change::put("last".parse().unwrap(), "6")]);
        for (number, at_ms) in (1..).zip([50, 10, 40, 5, 30, 60]) {
            let key = if number == 4 { cancelled_key(number) } else { message_key(number) };
            content = content.apply([Change::put(key, "")]);
            content = content.apply(set_expiries(&content, number..=number, at_ms));
        }
        let expiries = Expiries::of(&content);
        let soonest: Vec<_> = (0..=6).map(|held| expiries.soonest_ms_after(held)).collect();
        assert_eq!(soonest, [Some(10), Some(10), Some(30), Some(30), Some(30), Some(60), None]);
    }
}
