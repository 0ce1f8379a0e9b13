//! What all channels share, lent to one at a time.

use std::collections::{BTreeMap, VecDeque};

use deltafan_api::{Recovered, Unrecovered};
use deltafan_core::{ChannelName, SigningKey};
use deltafan_link::Down;

use super::ledger::{Directory, Duplicates};
use super::relays::{RelayId, Relays};
use super::{Answer, CommitId, Job, Now, Output, Reply, RequestId, Settings, Totals};
use crate::store::Batch;

pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) signing_keys: Vec<SigningKey>,
    pub(crate) now: Now,
    pub(crate) outputs: VecDeque<Output>,
    pub(crate) relays: Relays,
    pub(crate) directory: Directory,
    pub(crate) duplicates: Duplicates,
    pub(crate) totals: Totals,
    /// The channel that each unfinished commit of the main lane belongs to.
    pub(crate) commits: BTreeMap<CommitId, ChannelName>,
    /// The channel that holds each wait.
    pub(crate) waiting: BTreeMap<RequestId, ChannelName>,
    /// Recoveries of every diverged channel, each with the number of channels yet to answer.
    pub(crate) recoveries: BTreeMap<RequestId, (usize, Recovered)>,
    pub(crate) recalls_running: usize,
    last_serial: u64,
}

impl Context {
    pub(crate) fn new(settings: Settings, signing_keys: Vec<SigningKey>, now: Now) -> Self {
        Self {
            duplicates: Duplicates::new(settings.duplicate_after),
            settings,
            signing_keys,
            now,
            outputs: VecDeque::new(),
            relays: Relays::default(),
            directory: Directory::default(),
            totals: Totals::default(),
            commits: BTreeMap::new(),
            waiting: BTreeMap::new(),
            recoveries: BTreeMap::new(),
            recalls_running: 0,
            last_serial: 0,
        }
    }

    /// A number that grows with each call. It starts from the wall clock, so that a relay or an edge
    /// does not take it for one from before a restart.
    pub(crate) fn serial(&mut self) -> u64 {
        self.last_serial = (self.last_serial + 1).max(self.now.wall_ms().0);
        self.last_serial
    }

    pub(crate) fn reply(&mut self, request: RequestId, answer: Answer) {
        self.outputs.push_back(Output::Reply(request, answer));
    }

    /// Answers a write to `channel`, which may be one part of a recovery of many.
    pub(crate) fn reply_for(&mut self, channel: &ChannelName, request: RequestId, answer: Answer) {
        let Some((left, mut recovered)) = self.recoveries.remove(&request) else {
            return self.reply(request, answer);
        };
        match answer {
            Ok(Reply::Recovered(part)) => recovered.channels.extend(part.channels),
            Ok(_) => {}
            Err(refusal) => {
                recovered.refused.push(Unrecovered { channel: channel.clone(), message: refusal.message });
            }
        }
        if left > 1 {
            self.recoveries.insert(request, (left - 1, recovered));
        } else {
            self.reply(request, Ok(Reply::Recovered(recovered)));
        }
    }

    pub(crate) fn commit(&mut self, batch: Batch) -> CommitId {
        let commit = CommitId(self.serial());
        self.outputs.push_back(Output::Commit(commit, batch));
        commit
    }

    pub(crate) fn start(&mut self, job: Job) {
        self.outputs.push_back(Output::Job(job));
    }

    /// Sends `message` if the relay is connected.
    pub(crate) fn send(&mut self, relay: RelayId, message: Down) {
        if let Some(link) = &self.relays[relay].link {
            self.outputs.push_back(Output::Send(link.id, message));
        }
    }

    /// Tells every relay a new mark, which reports of whatever is heard from now on will carry.
    pub(crate) fn send_mark(&mut self) -> u64 {
        let mark = self.serial();
        self.relays.mark = mark;
        let links = self.relays.iter().filter_map(|(_, relay)| relay.link.as_ref());
        self.outputs.extend(links.map(|link| Output::Send(link.id, Down::Mark(mark))));
        mark
    }
}
