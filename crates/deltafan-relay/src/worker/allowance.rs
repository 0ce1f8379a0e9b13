//! How much a stream may send before the relay stops reading from it for a while.

use std::time::Instant;

const MESSAGES_PER_SECOND: i32 = 1000;
/// Each update allows the edge an ack and a nack.
const MESSAGES_PER_UPDATE: i32 = 2;
const MAX_SAVED_MESSAGES: i32 = 100_000;
/// A long message costs one more for each time that it holds this many bytes.
const BYTES_PER_MESSAGE: usize = 256;

/// Answers to what the relay sent are always allowed; anything else comes out of a steady rate.
#[derive(Debug)]
pub(super) struct Allowance {
    /// How many more messages the stream may send. It is negative after a read that overdrew it.
    messages: i32,
    refilled_at: Instant,
}

impl Allowance {
    pub(super) fn new(now: Instant) -> Self {
        Self { messages: MESSAGES_PER_SECOND, refilled_at: now }
    }

    pub(super) fn expect_answer(&mut self) {
        self.messages = (self.messages + MESSAGES_PER_UPDATE).min(MAX_SAVED_MESSAGES);
    }

    pub(super) fn spend(&mut self, messages: usize, size_bytes: usize) {
        let cost = messages.max(1) + size_bytes / BYTES_PER_MESSAGE;
        self.messages = self.messages.saturating_sub(cost.try_into().unwrap_or(i32::MAX));
    }

    pub(super) fn allows_more(&mut self, now: Instant) -> bool {
        if self.messages <= 0 {
            let seconds = now.duration_since(self.refilled_at).as_secs_f32();
            self.refilled_at = now;
            self.messages += (seconds.min(1.0) * MESSAGES_PER_SECOND as f32) as i32;
        }
        self.messages > 0
    }
}
