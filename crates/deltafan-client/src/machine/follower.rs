//! The side of a channel that faces the relay.

use deltafan_blobs::{FetchError, FetchedBlobs};
use deltafan_core::cursor::{holds_messages, is_of_messages};
use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::pack::Want;
use deltafan_core::protocol::{Answer, FromEdge, Subscribe, Update};
use deltafan_core::replica::{Received, Step};
use deltafan_core::results::Results;
use deltafan_core::{ChannelName, Manifest, Replica, RolledBack, UpdateKey, Version};

use super::applied::Checkpoint;
use crate::error::Fault;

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

/// What has become of a channel's messages so far.
#[derive(Clone, Debug)]
pub struct ResultsSoFar {
    /// The version in which the cursor last moved, under which the results are reported.
    pub version: Version,
    pub results: Box<Results>,
}

/// What follows from an update.
#[derive(Debug, Default)]
pub struct Effects {
    /// Give this to the application, in place of any version that still waits for it.
    pub received: Option<(Received<Manifest>, Transfer)>,
    /// Send these to the relay, in order.
    pub messages: Vec<FromEdge>,
    /// Stop any download that is running, since [`Follower::wants`] has changed.
    pub starts_over: bool,
}

impl From<Vec<FromEdge>> for Effects {
    fn from(messages: Vec<FromEdge>) -> Self {
        Self { messages, ..Self::default() }
    }
}

/// One followed channel, across connections.
#[derive(Clone, Debug)]
pub struct Follower {
    replica: Replica,
    /// How many updates in a row did not start from the edge's version, or could not be applied to it.
    unfit_updates: u32,
    /// What has come so far for the update that is being taken. Only listed keys are counted before it is whole.
    transfer: Transfer,
    usage: Usage,
}

/// What the application does with the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Usage {
    /// It runs the messages of a message channel.
    RunsMessages,
    /// It applies the keys of an ordinary channel.
    KeepsKeys,
    /// It takes the keys of a message channel like any others. The center would read its ack as "ran", so each ack
    /// becomes a nack.
    KeepsMessages,
}

impl Follower {
    /// Starts from what was stored, which it will ack again. `results` are those of a message channel.
    pub fn resume(channel: ChannelName, stored: &Checkpoint, results: Option<ResultsSoFar>) -> Self {
        let usage = if results.is_some() { Usage::RunsMessages } else { Usage::KeepsKeys };
        let mut replica = Replica::new(channel, stored.received.clone());
        if let Some(ResultsSoFar { version, results }) = results
            && !version.is_zero()
        {
            replica.answer(Answer::Results { version, results });
        }
        if stored.overturns_nack {
            // This nack is never sent. It makes each subscription withdraw the one from before the restart.
            replica.answer(Answer::Nack { version: stored.version(), reason: String::new() });
        }
        let mut follower = Self { replica, unfit_updates: 0, transfer: Transfer::default(), usage };
        if let Some(received) = &stored.received {
            follower.note_kind(&received.content);
            follower.answer(stored.ack(None));
        }
        follower
    }

    /// Works out whether this is a message channel. If the content has only the key `last`, the earlier finding stands,
    /// because that may be an ordinary key, or all that is left once the messages have expired.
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
    pub fn subscribe(&self) -> Vec<FromEdge> {
        [FromEdge::Subscribe(self.replica.subscription())]
            .into_iter()
            .chain(self.replica.last_answers())
            .collect()
    }

    /// What to pull or poll with; see [`Replica::position`].
    pub fn position(&self) -> Subscribe {
        self.replica.position()
    }

    /// Takes a whole update. `key` is that of the connection's token. Afterwards, see [`Self::wants`].
    pub fn receive(&mut self, update: Update, key: &UpdateKey) -> Result<Effects, Fault> {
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

    /// Takes a relay's word to an observer that it has nothing newer, and gives up waiting for a newer version. An edge
    /// gives that up when it is probed, but observers are never probed.
    pub fn take_current_as_observer(&mut self) -> Result<Effects, Fault> {
        let before = self.replica.last_given().cloned();
        match self.replica.stop_withholding() {
            Some(step) => self.follow(step, before),
            None => Ok(Effects::default()),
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

    /// See [`Replica::rolled_back`].
    pub(crate) fn rolled_back(&self) -> &RolledBack {
        self.replica.rolled_back()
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
    pub fn take_fetched(&mut self, result: Result<FetchedBlobs, FetchError>) -> Result<Effects, Fault> {
        let fetched_blobs = match result {
            Ok(fetched_blobs) => fetched_blobs,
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
        let Some(step) = self.replica.take_fetched(fetched_blobs.values) else {
            return Ok(Effects::default());
        };
        let travelled_bytes = usize::try_from(fetched_blobs.travelled_bytes).unwrap_or(usize::MAX);
        self.transfer.bytes = self.transfer.bytes.saturating_add(travelled_bytes);
        self.follow(step, before)
    }

    /// Does what the replica has decided. `before` is the content that the application was given last.
    fn follow(&mut self, step: Step, before: Option<Manifest>) -> Result<Effects, Fault> {
        match step {
            Step::Apply(received) => {
                self.unfit_updates = 0;
                self.note_kind(&received.content);
                let keys = match before {
                    _ if self.transfer.keys > 0 => self.transfer.keys,
                    Some(before) if !self.transfer.snapshot => before.diff(&received.content).len(),
                    _ => received.content.len(),
                };
                let transfer = Transfer { keys, ..std::mem::take(&mut self.transfer) };
                Ok(Effects { received: Some((received, transfer)), ..Effects::default() })
            }
            Step::Fetch => Ok(Effects { starts_over: true, ..Effects::default() }),
            Step::AskForNewest => Ok(self.subscribe().into()),
            Step::StillFetching { is_probe: false } => Ok(Effects::default()),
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
            Step::TooLarge => Err(Fault::Protocol(format!(
                "{} is larger than the limit of {MAX_UPDATE_BYTES} bytes",
                self.channel()
            ))),
            Step::Forged => Err(Fault::Forged(self.channel().clone())),
        }
    }

    /// What to send again in each safety round; see [`Replica::reminder`].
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
