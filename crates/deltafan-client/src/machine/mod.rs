//! The edge's decisions, with no socket, file or clock: time and randomness are arguments.
//!
//! The rest of this crate does the I/O for these types, and the simulation runs them in virtual time.
//! They are not part of the library's stable API.
//!
//! On the side of the relays, the [`Driver`] puts the others together:
//!
//! | type | decides |
//! | --- | --- |
//! | [`Driver`] | when to connect, with which token, when to renew or trade that, and what to ask beside the connection |
//! | [`Route`] | which relay and transport to try next, and after what pause |
//! | [`Reaction`] | what a relay's error means for the connection |
//! | `Safety` | when a pull beside a stream is worth its bytes |
//! | [`Follower`] | what a channel subscribes with, which updates it takes, and what it sends back |
//!
//! On the side of the application, each subscription has its own:
//!
//! | type | decides |
//! | --- | --- |
//! | [`Applied`] | what the application's ack or nack stores, and which answers follow |
//! | `FirstContent` | what an application is offered that has applied nothing, and when |
//! | [`MessageRunner`] | which message runs next, when it is tried again, and when a version is acked |
//! | `CenterClock` | whether a message's time is up, and when to ask a relay for the center's time |
//! | `Start` | which messages an edge without a cursor passes over |

mod applied;
mod backoff;
mod center_clock;
mod driver;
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
pub use driver::{
    AckRepeats, Action, Credentials, Delivery, Download, Driver, Finding, Incoming, Input, Outgoing,
    PackVersions, Settings, SideRequest, StoredTokens,
};
pub(crate) use first_content::FirstContent;
pub use first_content::Occasion;
pub use follower::{Effects, Follower, ResultsSoFar, Transfer};
pub use messages::{Batching, Durability, MessageOptions, MessageRunner, Next, StartAt, Task};
pub use progress::Progress;
pub use reaction::{ErrorScope, Reaction};
pub use route::Route;

pub use crate::token::Token;
