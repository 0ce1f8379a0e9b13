//! The followed channels, each with the mailbox of its subscription.

use std::collections::BTreeMap;

use deltafan_core::protocol::{FromEdge, Subscribe, Update};
use deltafan_core::{ChannelName, UpdateKey};

use crate::machine::{Follower, Outcome};
use crate::{Fault, mailbox};

/// A larger update, or a pack, is hashed on a blocking thread, so that it does not stall the runtime.
const INLINE_KEYS: usize = 256;
const INLINE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Channels(BTreeMap<ChannelName, (Follower, mailbox::Sender)>);

impl Channels {
    /// Gives the messages that subscribe to it.
    pub(super) fn add(&mut self, mut follower: Follower, mailbox: mailbox::Sender) -> Vec<FromEdge> {
        let messages = follower.subscribe();
        self.0.insert(follower.channel().clone(), (follower, mailbox));
        messages
    }

    pub(super) fn remove(&mut self, channel: &ChannelName) {
        self.0.remove(channel);
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn follower(&mut self, channel: &ChannelName) -> Option<&mut Follower> {
        self.0.get_mut(channel).map(|(follower, _)| follower)
    }

    pub(super) fn mailbox(&self, channel: &ChannelName) -> Option<&mailbox::Sender> {
        self.0.get(channel).map(|(_, mailbox)| mailbox)
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = Subscribe> {
        self.0.values().map(|(follower, _)| follower.position())
    }

    /// Gives the messages that start a new connection.
    pub(super) fn subscribe_all(&mut self) -> Vec<FromEdge> {
        self.0.values_mut().flat_map(|(follower, _)| follower.subscribe()).collect()
    }

    pub(super) fn reminders(&mut self) -> Vec<FromEdge> {
        self.0.values_mut().filter_map(|(follower, _)| follower.reminder()).collect()
    }

    /// Gives the messages to send back.
    pub(super) async fn receive(&mut self, update: Update, key: UpdateKey) -> Result<Vec<FromEdge>, Fault> {
        let Some((follower, mailbox)) = self.0.get_mut(&update.channel) else { return Ok(Vec::new()) };
        let has_few_keys = update.changes.listed().is_some_and(|changes| changes.len() <= INLINE_KEYS);
        let outcome = if has_few_keys && update.changes.size_bytes() <= INLINE_BYTES {
            follower.receive(update, &key)
        } else {
            let mut moved = follower.clone();
            let work = tokio::task::spawn_blocking(move || (moved.receive(update, &key), moved));
            let Ok((outcome, moved)) = work.await else { return Ok(Vec::new()) };
            *follower = moved;
            outcome
        };
        Ok(match outcome? {
            Outcome::Apply(received, transfer) => {
                mailbox.update(received, transfer);
                Vec::new()
            }
            Outcome::Send(messages) => messages,
        })
    }
}
