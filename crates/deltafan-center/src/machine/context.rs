//! The parts that all channels share. Only a channel and the center see them together: each of the
//! other parts is handed just what it needs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use deltafan_blobs::BlobStores;
use deltafan_core::{ChannelName, Version};
use tokio_util::sync::CancellationToken;

use crate::machine::asking::{RequestId, Response};
use crate::machine::counting::gauges::Totals;
use crate::machine::counting::ledger::{Ledger, Snapshot};
use crate::machine::counting::lockouts::Lockouts;
use crate::machine::delivering::feed::Packer;
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::recoveries::Recoveries;
use crate::machine::publishing::restore::{Listening, RestoreMark};
use crate::machine::publishing::signer::Signer;
use crate::machine::running::job::{ChannelWork, Job, Made};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::output::{CommitId, Output};
use crate::machine::running::serials::Serials;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;
use crate::machine::running::work::{JobKind, Work};
use crate::store::Batch;

/// What holds a request that can be cancelled.
pub(super) enum Held {
    /// This channel has it among its waits, or among the callers of its audit.
    By(ChannelName),
    /// A job is making its response, and this token stops that job.
    InJob(CancellationToken),
}

/// The part that has asked for a commit.
pub(super) enum Committer {
    Channel(ChannelName),
    Ledger,
}

pub(super) struct Context {
    pub(super) settings: Settings,
    /// The time of the event that is being handled.
    pub(super) now: Now,
    pub(super) signer: Signer,
    pub(super) blobs: Arc<dyn BlobAccess>,
    pub(super) packer: Packer,
    pub(super) relays: Relays,
    pub(super) ledger: Ledger,
    pub(super) lockouts: Lockouts,
    pub(super) recoveries: Recoveries,
    pub(super) restore: RestoreMark,
    /// Present while a restored center waits to hear from its relays, before it writes or sends anything.
    pub(super) listening: Option<Listening>,
    pub(super) serials: Serials,
    pub(super) totals: Totals,
    pub(super) outbox: Outbox,
    pub(super) held: BTreeMap<RequestId, Held>,
    /// The versions that were replaced before the ledger had been read. Their counts have yet to be stored.
    pub(super) written_early: BTreeMap<ChannelName, BTreeSet<Version>>,
    outputs: VecDeque<Output>,
    /// The commits in flight.
    commits: BTreeMap<CommitId, Committer>,
}

impl Context {
    pub(super) fn new(settings: Settings, signer: Signer, relays: Relays, now: Now) -> Self {
        let blobs: Arc<dyn BlobAccess> = Arc::new(BlobStores::default());
        Self {
            settings,
            now,
            signer,
            relays,
            packer: Packer::new(Arc::clone(&blobs)),
            blobs,
            ledger: Ledger::default(),
            lockouts: Lockouts::default(),
            recoveries: Recoveries::default(),
            restore: RestoreMark::default(),
            listening: None,
            serials: Serials::default(),
            totals: Totals::default(),
            outbox: Outbox::default(),
            held: BTreeMap::new(),
            written_early: BTreeMap::new(),
            outputs: VecDeque::new(),
            commits: BTreeMap::new(),
        }
    }

    pub(super) fn snapshot(&self, channel: &ChannelName) -> Snapshot {
        self.ledger.snapshot(channel, &self.relays)
    }

    pub(super) fn push(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    /// Messages to relays come first, so that an update never waits for the responses and jobs around it.
    pub(super) fn next_output(&mut self) -> Option<Output> {
        while let Some((link, message)) = self.outbox.next_message() {
            if self.relays.link(link).is_some() {
                return Some(Output::Send(link, message));
            }
        }
        if let Some(event) = self.relays.next_event().or_else(|| self.outbox.next_event()) {
            return Some(Output::Record(Box::new(event)));
        }
        if let Some(output) = self.outputs.pop_front() {
            return Some(output);
        }
        while let Some((id, response)) = self.outbox.next_response() {
            self.held.remove(&id);
            if let Some(response) = self.ledger.pass_once_durable(id, response, self.now) {
                return Some(Output::Reply(id, response));
            }
        }
        self.ledger.next_released().map(|(id, response)| Output::Reply(id, response))
    }

    pub(super) fn commit(&mut self, committer: Committer, batch: Batch) {
        let id = CommitId(self.serials.next(self.now));
        self.commits.insert(id, committer);
        self.push(Output::Commit(id, batch));
    }

    pub(super) fn end_commit(&mut self, id: CommitId) -> Option<Committer> {
        self.commits.remove(&id)
    }

    pub(super) fn has_commits(&self) -> bool {
        !self.commits.is_empty()
    }

    /// Hands out a job, whose result goes to [`Channel::take_work`](super::channel::Channel::take_work).
    pub(super) fn start(&mut self, kind: JobKind, channel: &ChannelName, work: Work<ChannelWork>) {
        let channel = channel.clone();
        self.push(Output::Job(Job::new(kind, work.map(|made| Made::For(channel, made)))));
    }

    /// Responds at once if the work is light. Otherwise it hands out a job, which is cancelled if the caller leaves.
    pub(super) fn respond_with(&mut self, id: RequestId, kind: JobKind, work: Work<Response>) {
        match work.run_if_light() {
            Ok(response) => self.outbox.respond(id, response),
            Err(work) => {
                let job = Job::responding(id, kind, work);
                self.held.insert(id, Held::InJob(job.cancellation()));
                self.push(Output::Job(job));
            }
        }
    }

    /// Responds to a write to `channel`. If the request recovers many channels, it keeps the response as one part.
    pub(super) fn respond_for(&mut self, channel: &ChannelName, id: RequestId, response: Response) {
        if let Some(response) = self.recoveries.take_part(channel, id, response) {
            self.outbox.respond(id, response);
        }
    }
}
