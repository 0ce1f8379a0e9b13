//! How the application's side of the library reaches the client's task.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use deltafan_core::limits::MAX_SUBSCRIPTIONS;
use deltafan_core::protocol::{Answer, FromEdge};
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, Labels, Version};
use tokio::sync::{mpsc, oneshot, watch};

use crate::disk::BlobStorage;
use crate::error::Error;
use crate::machine::{AckRepeats, Follower};
use crate::mailbox;
use crate::status::{ChannelStatus, Status, StatusSlot};
use crate::transport::Endpoint;

/// What the application asks of the task.
pub(crate) enum Command {
    /// See [`Input::StayConnected`](crate::machine::Input::StayConnected).
    StayConnected,
    Subscribe(NewChannel),
    Unsubscribe(ChannelName),
    Answer {
        channel: ChannelName,
        answer: Answer,
    },
    AuditReport(FromEdge),
    /// Asks the center where to start on a message channel. `reply` is dropped if the center cannot be asked now, and
    /// gets `None` for an observer, of which the center knows nothing.
    Locate {
        channel: ChannelName,
        reply: oneshot::Sender<Option<StartingPoint>>,
    },
    Close(Parting),
}

/// All that the task needs to follow one more channel.
pub(crate) struct NewChannel {
    pub(crate) follower: Box<Follower>,
    pub(crate) ack_repeats: AckRepeats,
    pub(crate) mailbox: mailbox::Sender,
    pub(crate) blobs: BlobStorage,
}

/// Whether a client that stops tells the center that it does so on purpose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parting {
    WithGoodbye,
    WithoutGoodbye,
}

/// A way to the task, which runs until it is closed or until every handle is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    /// This queue needs no bound: only the application fills it, and the task drains it without waiting for a relay.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(crate) status: watch::Receiver<Status>,
    pub(crate) labels: watch::Receiver<Option<Labels>>,
    /// The relay of the latest connection, or `None` before the first.
    pub(crate) latest_relay: watch::Receiver<Option<Endpoint>>,
    /// The status of each channel that is followed.
    pub(crate) channels: watch::Sender<BTreeMap<ChannelName, ChannelStatus>>,
}

impl Handle {
    pub(crate) fn send(&self, command: Command) {
        // This fails only after a close, which subscriptions learn of from their mailboxes.
        _ = self.commands.send(command);
    }

    /// Takes a channel's place among the followed ones, until [`Self::unsubscribe`].
    pub(crate) fn reserve(&self, channel: &ChannelName, applied: Version) -> Result<StatusSlot, Error> {
        let mut refusal = None;
        self.channels.send_modify(|channels| {
            if channels.len() >= MAX_SUBSCRIPTIONS {
                refusal = Some(Error::TooManySubscriptions);
            } else if let Entry::Vacant(place) = channels.entry(channel.clone()) {
                place.insert(ChannelStatus { applied, ..ChannelStatus::default() });
            } else {
                refusal = Some(Error::AlreadySubscribed(channel.clone()));
            }
        });
        match refusal {
            Some(refusal) => Err(refusal),
            None => Ok(StatusSlot::new(self.channels.clone(), channel.clone())),
        }
    }

    pub(crate) fn unsubscribe(&self, channel: &ChannelName) {
        self.send(Command::Unsubscribe(channel.clone()));
        self.channels.send_modify(|channels| _ = channels.remove(channel));
    }

    /// Returns once the task has ended.
    pub(crate) async fn close(&self, parting: Parting) {
        self.send(Command::Close(parting));
        self.commands.closed().await;
    }

    /// The relay of the latest connection, or `None` before the first.
    pub(crate) fn relay(&self) -> Option<Endpoint> {
        self.latest_relay.borrow().clone()
    }
}
