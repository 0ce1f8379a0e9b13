//! The feed: where a relay stands with one channel, and what it is sent next.
//!
//! The center feeds its relays, and a parent feeds its children, by the same rules. The sender keeps a position for
//! each follower and never a queue. One transfer is in flight at a time. Once the follower has confirmed it, the next
//! transfer is the net difference to the newest [`Offer`], however many versions that spans.
//!
//! - [`FollowerState`] is the state machine for one follower.
//! - [`Start`] says which of the follower's versions a transfer builds on.
//! - [`SharedTransfers`] lets followers with the same start share the job that makes their transfer.
//!
//! Nothing here does I/O, reads a clock or looks at content. Each sender finds a follower's position in its own
//! history, computes the difference, and decides when to send: the center has a log and a store for that, and a parent
//! has a few recent versions in memory.

mod follower;
mod shared_transfers;
mod start;
#[cfg(test)]
mod tests;

use deltafan_core::Version;
pub use follower::{FollowerState, Heard, Step};
pub use shared_transfers::{SharedTransfers, Ticket, Tickets};
pub use start::{Heads, Start};

/// A channel's record at one moment, as a sender wants its followers to hold it.
pub trait Offer {
    /// The positions that a follower holds once it has taken this offer.
    fn heads(&self) -> Heads;

    /// Versions below this one were erased, or belong to a channel that was deleted.
    fn erased_below(&self) -> Version;
}
