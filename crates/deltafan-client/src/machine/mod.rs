//! The edge's decisions, with no socket, file or clock: time and randomness are arguments.
//!
//! The rest of this crate does the I/O for these types, and the simulation runs them in virtual time.
//! They are not part of the library's stable API.
//!
//! | type | decides |
//! | --- | --- |
//! | [`Follower`] | what a channel subscribes with, which updates it takes, and what it sends back |
//! | [`Applied`] | what the application's ack or nack stores, and which answers follow |
//! | `FirstContent` | what an application is offered that has applied nothing, and when |
//! | [`MessageRunner`] | which message runs next, when it is tried again, and when a version is acked |
//! | `CenterClock` | whether a message's time is up, and when to ask a relay for the center's time |
//! | `Start` | which messages an edge without a cursor passes over |
//! | [`Reaction`] | what a relay's error means for the connection |
//! | [`Route`] | which relay and transport to try next, and after what pause |
//! | `Safety` | when a pull on the side of a stream is worth its bytes |

mod applied;
mod backoff;
mod center_clock;
mod first_content;
mod follower;
#[cfg(test)]
mod message_tests;
mod messages;
pub mod poll;
mod progress;
mod reaction;
mod route;
mod safety;
mod start;

pub use applied::{Applied, Checkpoint};
pub use backoff::Backoff;
pub use center_clock::TimeReply;
pub(crate) use first_content::FirstContent;
pub use first_content::Occasion;
pub use follower::{Follower, Outcome, Transfer};
pub use messages::{Batching, Chore, MessageOptions, MessageRunner, Next, StartAt};
pub use progress::Progress;
pub use reaction::Reaction;
pub use route::Route;
pub(crate) use safety::Safety;
