//! The side of a channel that faces the relay.

use deltafan_blobs::{FetchError, Haul};
use deltafan_core::cursor::{holds_messages, is_of_messages};
use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::pack::Want;
use deltafan_core::protocol::{Answer, FromEdge, Subscribe, Update};
use deltafan_core::replica::{Received, Step};
use deltafan_core::results::Results;
use deltafan_core::{ChannelName, Manifest, Replica, UpdateKey, Version};

use super::applied::Checkpoint;
use crate::Fault;

/// After this many updates in a row that do not fit, the relay is left rather than asked again.
const MAX_UNFIT_UPDATES: u32 = 32;

const RUNS_NO_MESSAGES: &str =
    "this is a message channel, and the edge follows it without running the messages; an agent needs --exec";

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

impl Transfer {
    /// Adds what came for a version that was skipped.
    pub(crate) fn add(&mut self, skipped: Self) {
        self.snapshot |= skipped.snapshot;
        self.keys = self.keys.saturating_add(skipped.keys);
        self.bytes = self.bytes.saturating_add(skipped.bytes);
    }
}

/// What follows from an update.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Give this to the application, in place of any version that still waits for it.
    pub received: Option<(Received<Manifest>, Transfer)>,
    /// Send these to the relay, in order.
    pub messages: Vec<FromEdge>,
    /// Stop any download that is running, since [`Follower::wants`] has changed.
    pub starts_over: bool,
}

impl From<Vec<FromEdge>> for Outcome {
    fn from(messages: Vec<FromEdge>) -> Self {
        Self { messages, ..Self::default() }
    }
}

/// One followed channel, across connections.
#[derive(Clone, Debug)]
pub struct Follower {
    replica: Replica,
    unfit_updates: u32,
    /// The relay's last update could not be used, and a poll would only bring it again at once.
    is_stuck: bool,
    /// What has come so far for the update that is being taken. Only listed keys are counted before it is whole.
    transfer: Transfer,
    usage: Usage,
}

/// What the application does with the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Usage {
    RunsMessages,
    KeepsKeys,
    /// It takes the keys of a message channel like any others. The center would read its ack as "ran".
    KeepsMessages,
}

impl Follower {
    /// Starts from what was stored, which it will ack again. `results` are those of a message channel.
    pub fn resume(
        channel: ChannelName,
        stored: &Checkpoint,
        results: Option<(Version, Box<Results>)>,
    ) -> Self {
        let usage = if results.is_some() { Usage::RunsMessages } else { Usage::KeepsKeys };
        let mut replica = Replica::new(channel, stored.received.clone());
        if let Some((version, results)) = results.filter(|(version, _)| !version.is_zero()) {
            replica.answer(Answer::Results { version, results });
        }
        if stored.overturns_nack {
            // This nack is never sent. It makes each subscription withdraw the one from before the restart.
            replica.answer(Answer::Nack { version: stored.version(), reason: String::new() });
        }
        let mut follower =
            Self { replica, unfit_updates: 0, is_stuck: false, transfer: Transfer::default(), usage };
        if let Some(received) = &stored.received {
            follower.note_kind(&received.content);
            follower.answer(stored.ack(None));
        }
        follower
    }

    /// `last` alone does not tell the kind: it may be an ordinary key, or all that expiry has left.
    fn note_kind(&mut self, content: &Manifest) {
        self.usage = match self.usage {
            Usage::KeepsKeys if holds_messages(content) => Usage::KeepsMessages,
            Usage::KeepsMessages if !is_of_messages(content) => Usage::KeepsKeys,
            unchanged => unchanged,
        };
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

    /// Takes a whole update. `key` is that of the connection's token. Afterwards, see [`Self::wants`].
    pub fn receive(&mut self, update: Update, key: &UpdateKey) -> Result<Outcome, Fault> {
        let snapshot = update.from.is_zero();
        let bytes = update.changes.size_bytes();
        if self.replica.is_catching_up() {
            // Several updates may name one key, so the keys are counted at the end.
            self.transfer.keys = 0;
            self.transfer.add(Transfer { snapshot, keys: 0, bytes });
        } else {
            let keys = update.changes.listed().map_or(0, <[_]>::len);
            self.transfer = Transfer { snapshot, keys, bytes };
        }
        let before = self.replica.last_given().cloned();
        let step = self.replica.receive(update, key);
        self.follow(step, before)
    }

    /// Takes a relay's word to an observer that it has nothing newer. An edge waits for probes, which observers never get.
    pub fn take_current_as_observer(&mut self) -> Result<Outcome, Fault> {
        let before = self.replica.last_given().cloned();
        match self.replica.stop_withholding() {
            Some(step) => self.follow(step, before),
            None => Ok(Outcome::default()),
        }
    }

    /// The edge's own version, whether or not it was applied.
    pub(crate) fn version(&self) -> Version {
        self.replica.version()
    }

    /// See [`Replica::newest_content`].
    pub(crate) fn newest_content(&self) -> Option<(Version, &Manifest)> {
        self.replica.newest_content()
    }

    /// See [`Replica::is_catching_up`].
    pub(crate) fn is_catching_up(&self) -> bool {
        self.replica.is_catching_up()
    }

    /// The update that waits for blobs, and those blobs. Give them to [`Self::take_fetched`].
    pub fn wants(&self) -> Option<(&Update, &[Want])> {
        self.replica.wants()
    }

    /// Takes the end of a download. Afterwards, see [`Self::wants`].
    pub fn take_fetched(&mut self, outcome: Result<Haul, FetchError>) -> Result<Outcome, Fault> {
        let haul = match outcome {
            Ok(haul) => haul,
            // The download goes on with the next connection.
            Err(error @ FetchError::Unreachable(_)) => return Err(Fault::Network(error.to_string())),
            Err(error @ FetchError::Wrong(_)) => {
                self.replica.stop_fetching();
                return Err(Fault::Protocol(error.to_string()));
            }
            // The newest version may need other blobs, or less room.
            Err(FetchError::Gone | FetchError::Disk(_)) => {
                self.replica.stop_fetching();
                return self.follow(Step::Resubscribe, None);
            }
        };
        let before = self.replica.last_given().cloned();
        let Some(step) = self.replica.take_fetched(haul.values) else {
            return Ok(Outcome::default());
        };
        self.transfer.bytes =
            self.transfer.bytes.saturating_add(haul.travelled_bytes.try_into().unwrap_or(usize::MAX));
        self.follow(step, before)
    }

    fn follow(&mut self, step: Step, before: Option<Manifest>) -> Result<Outcome, Fault> {
        self.is_stuck = step == Step::UnsignedEmpty;
        match step {
            Step::Apply(received) => {
                self.unfit_updates = 0;
                self.note_kind(&received.content);
                let keys = match before.filter(|_| !self.transfer.snapshot) {
                    _ if self.transfer.keys > 0 => self.transfer.keys,
                    Some(before) => before.diff(&received.content).len(),
                    None => received.content.len(),
                };
                let transfer = Transfer { keys, ..std::mem::take(&mut self.transfer) };
                Ok(Outcome { received: Some((received, transfer)), ..Outcome::default() })
            }
            Step::Fetch => Ok(Outcome { starts_over: true, ..Outcome::default() }),
            Step::AskForNewest => Ok(self.subscribe().into()),
            Step::StillFetching { is_probe: false } => Ok(Outcome::default()),
            Step::StillFetching { is_probe: true } => {
                Ok(vec![FromEdge::Receiving { channel: self.channel().clone() }].into())
            }
            Step::Repeat => Ok(self.replica.last_answers().into()),
            Step::Resubscribe if self.unfit_updates < MAX_UNFIT_UPDATES => {
                self.unfit_updates += 1;
                Ok(self.subscribe().into())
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
        self.replica.answer(match answer {
            Answer::Ack { version, .. } if self.usage == Usage::KeepsMessages => {
                Answer::Nack { version, reason: RUNS_NO_MESSAGES.into() }
            }
            answer => answer,
        })
    }
}
