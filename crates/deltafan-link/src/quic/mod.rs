//! The QUIC transport of the link.
//!
//! The center derives an [`Identity`] from its root secret and binds a [`Listener`]. A relay makes a
//! [`Dialer`] from the CA in its join token. Either side ends up with a [`Sender`] and a [`Receiver`] of
//! typed messages.
//!
//! Messages share one ordered stream. Only a large one that may overtake gets a stream of its own, at lower
//! priority, so that a snapshot delays nothing else. Blobs travel beside the messages, over a [`BlockLink`].

mod blocks;
mod dialer;
mod error;
mod frame;
mod identity;
mod listener;
mod receiver;
mod sender;
mod traffic;
mod tuning;

pub use blocks::BlockLink;
pub use dialer::{DEFAULT_LINK_TIMEOUT, Dialer};
pub use error::{LinkError, SendError};
pub use frame::Message;
pub use identity::Identity;
pub use listener::{Listener, PendingPeer};
pub use receiver::Receiver;
pub use sender::Sender;
pub use traffic::Traffic;
pub use tuning::spawn_on_link_thread;
