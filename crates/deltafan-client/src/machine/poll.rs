//! The pace of long polls.

use std::time::Duration;

/// This stays below the minute after which proxies cut an idle request.
const LONGEST_WAIT: Duration = Duration::from_secs(50);
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

/// How long a poll asks the relay to wait for an update.
pub fn wait(silence_timeout: Duration) -> Duration {
    (silence_timeout * 3 / 4).clamp(SHORTEST_WAIT, LONGEST_WAIT)
}

/// What a poll brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An update or an audit.
    Delivered,
    /// Nothing new, or an error that will pass.
    Nothing,
    /// The token does not allow the channel.
    Forbidden,
}

impl Ending {
    /// The pause before the next poll, after one that took `took`.
    pub fn pause(self, took: Duration) -> Duration {
        let interval = match self {
            Self::Delivered => Duration::ZERO,
            Self::Nothing => SHORTEST_WAIT,
            Self::Forbidden => LONGEST_WAIT,
        };
        interval.saturating_sub(took)
    }
}
