//! What a client tells of its connection and its channels.

use std::collections::BTreeMap;

use deltafan_core::protocol::Answer;
use deltafan_core::{ChannelName, Version};
use tokio::sync::watch;

use crate::config::Transport;
use crate::error::Fault;

/// The state of the connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// No attempt has ended yet. The first starts with the first subscription.
    Connecting,
    /// The relay has responded.
    Connected { relay: String, transport: Transport },
    /// The last attempt or connection failed, and another follows.
    Retrying { relay: String, fault: Fault },
}

/// How far one channel has come.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelStatus {
    /// The newest version that a relay has had for this edge, which is 0 if nothing is published. It is `None` until a
    /// relay has responded.
    pub offered: Option<Version>,
    /// The first value that `offered` had.
    pub(crate) first_offered: Option<Version>,
    /// The version whose ack stands, or 0.
    pub applied: Version,
    /// A later version that was rejected, and why.
    pub rejected: Option<(Version, String)>,
    /// Whether a fallback for the rejected version is being fetched or tried for the first time.
    pub is_falling_back: bool,
}

impl ChannelStatus {
    /// Takes an answer that the application has given.
    pub(crate) fn note(&mut self, answer: &Answer) {
        match answer {
            Answer::Ack { version, .. } => {
                self.applied = *version;
                self.rejected.take_if(|(rejected, _)| *rejected <= *version);
            }
            Answer::Nack { version, reason } => {
                if self.applied == *version {
                    self.applied = Version::ZERO;
                }
                let is_newest = self.rejected.as_ref().is_none_or(|(rejected, _)| rejected <= version);
                if is_newest {
                    self.rejected = Some((*version, reason.clone()));
                }
            }
            Answer::Results { .. } => {}
        }
    }
}

/// One channel's place among the statuses of a client.
#[derive(Clone, Debug)]
pub(crate) struct StatusSlot {
    all: watch::Sender<BTreeMap<ChannelName, ChannelStatus>>,
    channel: ChannelName,
}

impl StatusSlot {
    pub(crate) fn new(
        all: watch::Sender<BTreeMap<ChannelName, ChannelStatus>>,
        channel: ChannelName,
    ) -> Self {
        Self { all, channel }
    }

    /// Does nothing once the channel is no longer followed.
    pub(crate) fn change(&self, change: impl FnOnce(&mut ChannelStatus)) {
        self.all.send_if_modified(|all| all.get_mut(&self.channel).map(change).is_some());
    }
}
