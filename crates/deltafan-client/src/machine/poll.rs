//! The pace of long polls.

use std::time::Duration;

/// The longest wait stays below the minute after which proxies cut an idle request.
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
    /// The pause before the next poll, if this one lasted for `took`. It keeps a relay that responds at once, with
    /// nothing, from being polled in a loop.
    pub fn pause(self, took: Duration) -> Duration {
        let interval = match self {
            Self::Delivered => Duration::ZERO,
            Self::Nothing => SHORTEST_WAIT,
            Self::Forbidden => LONGEST_WAIT,
        };
        interval.saturating_sub(took)
    }
}
