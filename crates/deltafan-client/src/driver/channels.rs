//! The followed channels: the edge's rule, applied to what a relay sends.

use std::collections::BTreeMap;

use deltafan_core::protocol::{Answer, FromEdge, Subscribe, Update};
use deltafan_core::replica::Step;
use deltafan_core::{Change, ChannelName, Replica, UpdateKey, Version};

use crate::{Fault, Transfer, mailbox};

/// An update that takes more hashing than this leaves the runtime's threads.
const INLINE_KEYS: usize = 256;
const INLINE_BYTES: usize = 1 << 20;
/// A relay that never sends an update that fits is left, not asked again in a loop.
const MAX_MISFITS: u32 = 32;

#[derive(Default)]
pub(super) struct Channels(BTreeMap<ChannelName, Followed>);

struct Followed {
    replica: Replica,
    mailbox: mailbox::Sender,
    misfits: u32,
    /// The relay's last update was not usable, and a poll would only bring it again at once.
    is_stuck: bool,
}

impl Channels {
    /// Gives the messages that subscribe to it.
    pub(super) fn add(&mut self, replica: Replica, mailbox: mailbox::Sender) -> Vec<FromEdge> {
        let messages = greeting(&replica);
        self.0.insert(replica.channel().clone(), Followed { replica, mailbox, misfits: 0, is_stuck: false });
        messages
    }

    pub(super) fn remove(&mut self, channel: &ChannelName) {
        self.0.remove(channel);
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn mailbox(&self, channel: &ChannelName) -> Option<&mailbox::Sender> {
        self.0.get(channel).map(|followed| &followed.mailbox)
    }

    pub(super) fn version(&self, channel: &ChannelName) -> Version {
        self.0.get(channel).map_or(Version::ZERO, |followed| followed.replica.version())
    }

    pub(super) fn position(&self, channel: &ChannelName) -> Option<Subscribe> {
        self.0.get(channel).filter(|followed| !followed.is_stuck).map(|followed| followed.replica.position())
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = Subscribe> {
        self.0.values().map(|followed| followed.replica.position())
    }

    /// What to say on a new connection.
    pub(super) fn greetings(&mut self) -> Vec<FromEdge> {
        self.0.values_mut().for_each(|followed| followed.is_stuck = false);
        self.0.values().flat_map(|followed| greeting(&followed.replica)).collect()
    }

    pub(super) fn answer(&mut self, channel: &ChannelName, answer: Answer) -> Vec<FromEdge> {
        self.0.get_mut(channel).map(|followed| followed.replica.answer(answer)).unwrap_or_default()
    }

    /// Gives the messages to send back.
    pub(super) async fn receive(&mut self, update: Update, key: UpdateKey) -> Result<Vec<FromEdge>, Fault> {
        let Some(followed) = self.0.get_mut(&update.channel) else { return Ok(Vec::new()) };
        let (keys, bytes) = (update.changes.len(), update.changes.iter().map(Change::size_bytes).sum());
        let step = if keys <= INLINE_KEYS && bytes <= INLINE_BYTES {
            followed.replica.receive(update, &key)
        } else {
            let mut replica = followed.replica.clone();
            let work = tokio::task::spawn_blocking(move || (replica.receive(update, &key), replica));
            let Ok((step, replica)) = work.await else { return Ok(Vec::new()) };
            followed.replica = replica;
            step
        };
        followed.is_stuck = step == Step::UnsignedEmpty;
        let replica = &followed.replica;
        match step {
            Step::Apply { snapshot } => {
                followed.misfits = 0;
                if let Some(received) = replica.received() {
                    followed.mailbox.update(received.clone(), Transfer { snapshot, keys, bytes });
                }
                Ok(Vec::new())
            }
            Step::Repeat => Ok(replica.last_answers()),
            Step::Resubscribe if followed.misfits < MAX_MISFITS => {
                followed.misfits += 1;
                Ok(greeting(replica))
            }
            Step::Resubscribe => {
                followed.misfits = 0;
                Err(Fault::Protocol(format!("the relay's updates of {} never fit", replica.channel())))
            }
            Step::UnsignedEmpty => Err(Fault::UnsignedEmpty(replica.channel().clone())),
            Step::Forged => Err(Fault::Forged(replica.channel().clone())),
        }
    }
}

fn greeting(replica: &Replica) -> Vec<FromEdge> {
    [FromEdge::Subscribe(replica.subscription())].into_iter().chain(replica.last_answers()).collect()
}
