//! The QUIC transport of the link, over UDP or through a tunnel on TCP.
//!
//! The center derives an [`Identity`] from its root secret and binds a [`Listener`]. A relay makes a
//! [`Dialer`] from the CA in its join token. Either side ends up with a [`Sender`] and a [`Receiver`] of
//! typed messages.
//!
//! Messages share one ordered stream. Only a large one that may overtake gets a stream of its own, at lower
//! priority, so that a snapshot delays nothing else. Blobs travel beside the messages, over a [`BlockLink`].
//!
//! Where UDP is blocked, the same packets travel inside TLS on a TCP connection. Streams, priorities, limits
//! and timeouts are therefore the same on both [kinds](LinkKind) of link.

mod blocks;
mod carrier;
mod choice;
mod connector;
mod dialer;
mod error;
mod frame;
mod greeting;
mod identity;
mod listener;
mod parent;
mod pinned;
mod proxy;
mod receiver;
mod sender;
mod standby;
mod traffic;
mod tuning;
mod tunnel;
mod window;

pub use blocks::BlockLink;
pub use choice::LinkChoice;
pub use dialer::{DEFAULT_LINK_TIMEOUT, Dialer};
pub use error::{LinkError, SendError};
pub use frame::Message;
pub use greeting::PendingPeer;
pub use identity::Identity;
pub use listener::Listener;
pub use parent::ParentIdentity;
pub use proxy::Proxy;
pub use receiver::Receiver;
pub use sender::Sender;
pub use traffic::Traffic;
pub use tuning::spawn_on_link_thread;

pub use crate::messages::LinkKind;
