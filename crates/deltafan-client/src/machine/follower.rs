//! The side of a channel that faces the relay.

use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::protocol::{Answer, FromEdge, Subscribe, Update};
use deltafan_core::replica::{Received, Step};
use deltafan_core::{ChannelName, Replica, UpdateKey};

use super::applied::Checkpoint;
use crate::Fault;

/// After this many updates in a row that do not fit, the relay is left rather than asked again.
const MAX_UNFIT_UPDATES: u32 = 32;

/// What came over the network for an update, the versions that it skips included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfer {
    /// Whether the whole content came, rather than a delta.
    pub snapshot: bool,
    /// The number of keys set or deleted.
    pub keys: usize,
    /// The bytes of those keys and their values as they travelled: patched and compressed, if they were large.
    pub bytes: usize,
}

/// What follows from an update.
#[derive(Debug)]
pub enum Outcome {
    /// Give this to the application, in place of any version that still waits for it.
    Apply(Received, Transfer),
    /// Send these to the relay, in order.
    Send(Vec<FromEdge>),
}

/// One followed channel, across connections.
#[derive(Clone, Debug)]
pub struct Follower {
    replica: Replica,
    unfit_updates: u32,
    /// The relay's last update could not be used, and a poll would only bring it again at once.
    is_stuck: bool,
}

impl Follower {
    /// Starts from what was stored, which it will ack again.
    pub fn resume(channel: ChannelName, stored: &Checkpoint) -> Self {
        let mut replica = Replica::new(channel, stored.received.clone());
        if stored.overturns_nack {
            // This nack is never sent. It makes each subscription withdraw the one from before the restart.
            replica.answer(Answer::Nack { version: stored.version(), reason: String::new() });
        }
        if stored.received.is_some() {
            replica.answer(stored.ack());
        }
        Self { replica, unfit_updates: 0, is_stuck: false }
    }

    pub(crate) fn channel(&self) -> &ChannelName {
        self.replica.channel()
    }

    /// What to send on a new connection: the subscription, then the answers that stand.
    pub fn subscribe(&mut self) -> Vec<FromEdge> {
        self.is_stuck = false;
        [FromEdge::Subscribe(self.replica.subscription())]
            .into_iter()
            .chain(self.replica.last_answers())
            .collect()
    }

    pub(crate) fn position(&self) -> Subscribe {
        self.replica.position()
    }

    /// What to poll with after a poll has ended. `None` means to wait for the next connection.
    pub fn next_poll(&self) -> Option<Subscribe> {
        (!self.is_stuck).then(|| self.position())
    }

    /// Takes a whole update. `key` is that of the connection's token.
    pub fn receive(&mut self, update: Update, key: &UpdateKey) -> Result<Outcome, Fault> {
        let (snapshot, bytes) = (update.from.is_zero(), update.changes.size_bytes());
        let listed_keys = update.changes.listed().map(<[_]>::len);
        let before = self.replica.received().filter(|_| !snapshot).map(|own| own.content.clone());
        let step = self.replica.receive(update, key);
        self.is_stuck = step == Step::UnsignedEmpty;
        match step {
            Step::Apply(received) => {
                self.unfit_updates = 0;
                let changed =
                    || before.map_or(received.content.len(), |old| old.diff(&received.content).len());
                let transfer = Transfer { snapshot, keys: listed_keys.unwrap_or_else(changed), bytes };
                Ok(Outcome::Apply(received, transfer))
            }
            Step::Repeat => Ok(Outcome::Send(self.replica.last_answers())),
            Step::Resubscribe if self.unfit_updates < MAX_UNFIT_UPDATES => {
                self.unfit_updates += 1;
                Ok(Outcome::Send(self.subscribe()))
            }
            Step::Resubscribe => {
                self.unfit_updates = 0;
                Err(Fault::Protocol(format!("the relay's updates of {} never fit", self.channel())))
            }
            Step::UnsignedEmpty => Err(Fault::UnsignedEmpty(self.channel().clone())),
            Step::TooLarge => Err(Fault::Protocol(format!(
                "{} is larger than the limit of {MAX_UPDATE_BYTES} bytes",
                self.channel()
            ))),
            Step::Forged => Err(Fault::Forged(self.channel().clone())),
        }
    }

    /// What to send again at each safety pull; see [`Replica::reminder`].
    pub fn reminder(&mut self) -> Option<FromEdge> {
        self.replica.reminder()
    }

    /// Records the application's answer, and gives the messages that carry it. Without a connection
    /// they may be dropped, since [`Self::subscribe`] repeats what stands.
    pub fn answer(&mut self, answer: Answer) -> Vec<FromEdge> {
        self.replica.answer(answer)
    }
}
