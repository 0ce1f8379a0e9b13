//! Keeping the relay's channels equal to the center's: a state machine without I/O.
//!
//! It takes every message from the center, and passes on to the shards and the children what concerns them. This file
//! sorts those messages, and handles the start and the end of a link. The rest is in:
//!
//! - `following`: which channels the relay follows, and when it drops one.
//! - `transfers`: taking a transfer, which gives a new [`ChannelView`].
//! - `downloads`: transfers that wait for blobs.
//! - `trust`: signing keys and revocations.
//! - `children`: serving the relays below this one.

mod bad_transfer;
mod children;
mod downloads;
mod edition;
mod following;
mod job;
mod output;
#[cfg(test)]
pub(crate) mod samples;
mod shards;
#[cfg(test)]
mod tests;
mod transfers;
mod trust;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub use bad_transfer::BadTransfer;
use children::Children;
pub use children::ParentSettings;
use deltafan_core::{ChannelName, ChannelPattern, RelayName};
use deltafan_link::{ChannelLimit, Down, Place, Trust, Up};
use downloads::Download;
pub use edition::Edition;
pub(crate) use edition::Size;
use following::Followed;
pub use job::{Done, Job, LookupResult};
use job::{JobResult, Work};
pub use output::Output;
pub use shards::{Interest, ShardEvent};
use trust::HeldTrust;
pub use view::{ChannelView, HistoryLimits};

/// Revocations are given back in messages of this many, so that reports can go between them.
const RETURNED_AT_ONCE: usize = 4096;
/// How long the center may be away before the edges are told. A center that only restarts is back within this time.
const STALE_AFTER: Duration = Duration::from_secs(2);
/// The pause before a failed step is repeated. It keeps a transfer that always fails from being sent in a tight loop.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What replication needs to know of the relay's configuration.
#[derive(Clone, Debug)]
pub struct ReplicationSettings {
    /// Channels that are followed though no edge asks.
    pub warm: Vec<ChannelPattern>,
    /// How long any other channel is kept after its last edge.
    pub keep_unused: Duration,
    pub history: HistoryLimits,
    /// Present if the relay takes relays below it.
    pub parent: Option<ParentSettings>,
}

/// What to do about a channel once [`RETRY_AFTER`] has passed.
#[derive(Debug)]
enum Retry {
    AskForSnapshot,
    Follow,
    Download,
    ReviewDownload,
}

#[derive(Debug)]
struct DueRetry {
    at: Instant,
    channel: ChannelName,
    retry: Retry,
}

/// How far up the relay's link leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Uplink {
    None,
    /// It leads to a parent that has lost the center, and gives only what it holds.
    CutOff,
    /// It leads to the center, directly or through parents.
    Center,
}

/// The channels that a relay follows.
#[derive(Debug)]
pub struct Replication {
    settings: ReplicationSettings,
    trust: HeldTrust,
    /// The channels that this relay may hold.
    limit: ChannelLimit,
    channels: BTreeMap<ChannelName, Followed>,
    uplink: Uplink,
    /// The relays above this one, the highest first.
    above: Vec<RelayName>,
    children: Children,
    /// The public channels that have yet to come on this link, once the center has named them.
    awaited_public: Option<BTreeSet<ChannelName>>,
    /// When to tell the edges that the center is away. `None` while it is not, and once they have been told.
    stale_at: Option<Instant>,
    /// The channels that nobody uses, by when each is to be dropped.
    unused: BTreeSet<(Instant, ChannelName)>,
    downloads: BTreeMap<ChannelName, Download>,
    /// Soonest first, since all wait equally long.
    retries: VecDeque<DueRetry>,
    outputs: VecDeque<Output>,
}

impl Replication {
    /// Starts, not yet linked, from what the disk held.
    pub fn new(
        settings: ReplicationSettings,
        trust: Trust,
        views: impl IntoIterator<Item = Arc<ChannelView>>,
        now: Instant,
    ) -> Self {
        let mut replication = Self {
            settings,
            trust: HeldTrust::new(trust),
            limit: ChannelLimit::default(),
            channels: BTreeMap::new(),
            uplink: Uplink::None,
            above: Vec::new(),
            children: Children::default(),
            awaited_public: None,
            stale_at: Some(now + STALE_AFTER),
            unused: BTreeSet::new(),
            downloads: BTreeMap::new(),
            retries: VecDeque::new(),
            outputs: VecDeque::new(),
        };
        replication.tell_all(ShardEvent::Keys(Arc::clone(replication.trust.keys())));
        for view in views {
            let channel = view.channel.clone();
            replication
                .channels
                .insert(channel.clone(), Followed { view: Some(view), ..Followed::default() });
            replication.review_use(&channel, now);
        }
        replication
    }

    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn next_deadline(&self) -> Option<Instant> {
        let next_retry = self.retries.front().map(|due| due.at);
        [self.next_drop_at(), next_retry, self.stale_at].into_iter().flatten().min()
    }

    /// Takes a message from the center. A `Welcome` starts a link. The caller has checked any seal.
    pub fn handle_message(&mut self, message: Down, now: Instant) {
        // A parent that is cut off does not speak for the center. Only the messages that it makes itself are taken.
        let is_a_parents_own =
            matches!(message, Down::Welcome { .. } | Down::Transfer(_) | Down::Decline { .. });
        if self.uplink == Uplink::CutOff && !is_a_parents_own {
            return;
        }
        match message {
            Down::Welcome { trust, place, .. } => self.handle_welcome(trust, place, now),
            Down::Via(via) => self.pass_down(via, now),
            // This has a meaning only inside a `Via`.
            Down::Dismiss(_) => {}
            Down::Suggest(channel) => self.take_suggestion(channel),
            Down::Announce => self.tell_all(ShardEvent::Announce),
            Down::Revoked(ids) => self.revoke(ids),
            Down::NotRevoked(dropped) => {
                let enforced = self.trust.drop_returned(&dropped);
                self.enforce(enforced);
            }
            Down::Trust(trust) | Down::SealedTrust { trust, .. } => self.replace_trust(trust),
            Down::Transfer(transfer) => self.handle_transfer(transfer),
            Down::Diverged(channel) => self.handle_diverged(channel),
            Down::Decline { channel, reason } => self.handle_decline(channel, reason, now),
            Down::Public(channels) => self.await_public(&channels),
            Down::LookedUp { lookup, outcome } => {
                let base = self.view(&lookup.channel).and_then(|view| view.find(lookup.base)).cloned();
                self.outputs.push_back(Output::Run(Job(Work::Rebuild { base, lookup, reply: outcome })));
            }
            Down::Fetch(channel) => {
                let stable = self.view(&channel).and_then(|view| view.stable.clone());
                if let Some(stable) = stable {
                    self.outputs.push_back(Output::Run(Job(Work::Export(stable))));
                }
            }
            Down::Probe { channel, shard, slots } => self.tell(shard, ShardEvent::Probe(channel, slots)),
            Down::Repair { channel, shard, slots } => self.tell(shard, ShardEvent::Repair(channel, slots)),
            Down::Retry { channel, shard, slots, keep } => {
                self.tell(shard, ShardEvent::Retry(channel, slots, keep))
            }
            Down::Refuse { channel, shard, slots, reason } => {
                self.tell(shard, ShardEvent::Refuse(channel, slots, reason.into()))
            }
            Down::Audit { channel, id } => self.tell_all(ShardEvent::Audit(channel, id)),
            Down::Mark(mark) => self.tell_all(ShardEvent::Mark(mark)),
            // The shell keeps the clock.
            Down::Time(_) => {}
            Down::Settled { shard, sequence } => self.tell(shard, ShardEvent::Settled(sequence)),
            Down::Renewed { request, .. }
            | Down::Located { request, .. }
            | Down::Newest { request, .. }
            | Down::FellBack { request, .. } => {
                self.outputs.push_back(Output::Reply(request, Box::new(message)))
            }
        }
    }

    /// The link has ended. Jobs that are still running must be dropped.
    pub fn handle_link_lost(&mut self, now: Instant) {
        match std::mem::replace(&mut self.uplink, Uplink::None) {
            Uplink::None => return,
            Uplink::CutOff => self.tell_all(ShardEvent::Supplied { is_supplied: false }),
            Uplink::Center => {
                self.stale_at = Some(now + STALE_AFTER);
                self.tell_all(ShardEvent::Unlinked);
            }
        }
        self.above.clear();
        self.dismiss_all("the parent has lost its own link", now);
        self.retries.clear();
        for download in self.downloads.values_mut() {
            download.arrival.is_outdated = true;
        }
        self.awaited_public = None;
        // Without the center, the relay cannot know that a rollout still stands. It gives candidates to nobody.
        for view in self.channels.values_mut().filter_map(|followed| followed.view.as_mut()) {
            if view.admission.is_some() {
                Arc::make_mut(view).admission = None;
                self.outputs.push_back(Output::Tell(None, ShardEvent::View(Arc::clone(view))));
            }
        }
    }

    /// Takes the result of a job.
    pub fn handle_done(&mut self, done: Done, now: Instant) {
        match done.0 {
            JobResult::Taken(arrival, result) => self.handle_taken(arrival, result, now),
            JobResult::TransferMade(ticket, transfer) => self.take_made_transfer(ticket, *transfer),
            JobResult::Rewound(child, reply) => self.pass(child, *reply),
            JobResult::Rebuilt(lookup, result) => {
                self.place_children(&lookup, &result);
                self.tell_all(ShardEvent::LookedUp(Arc::new(lookup), result))
            }
            JobResult::Exported(fetched) => self.send(fetched),
        }
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.stale_at.take_if(|at| *at <= now).is_some() {
            self.tell_all(ShardEvent::Stale);
        }
        while let Some(DueRetry { channel, retry, .. }) = self.retries.pop_front_if(|due| due.at <= now) {
            match retry {
                Retry::AskForSnapshot => self.ask_for_snapshot(&channel),
                Retry::Follow => self.follow(&channel),
                Retry::Download => self.download(&channel),
                Retry::ReviewDownload => self.review_download(&channel, now),
            }
        }
        self.drop_unused(now);
    }

    /// The channel's record, once the relay has one.
    pub fn view(&self, channel: &ChannelName) -> Option<&Arc<ChannelView>> {
        self.channels.get(channel)?.view.as_ref()
    }

    fn view_or_empty(&self, channel: &ChannelName) -> Arc<ChannelView> {
        self.view(channel).cloned().unwrap_or_else(|| Arc::new(ChannelView::empty(channel.clone())))
    }

    fn handle_welcome(&mut self, trust: Trust, place: Place, now: Instant) {
        self.handle_link_lost(now);
        self.dismiss_all("the parent has a new link", now);
        self.above = place.above;
        if place.is_cut_off {
            self.uplink = Uplink::CutOff;
            self.take_trust_of_cut_off_parent(trust);
        } else {
            self.uplink = Uplink::Center;
            self.stale_at = None;
            self.limit = place.limit;
            self.take_trust_of_center(trust);
        }
        // The follows go before any report, so that the center knows of a divergence before it hears acks.
        for channel in Vec::from_iter(self.channels.keys().cloned()) {
            self.follow(&channel);
        }
        self.tell_all(if place.is_cut_off {
            ShardEvent::Supplied { is_supplied: true }
        } else {
            ShardEvent::Linked
        });
        self.resume_downloads(now);
    }

    fn take_trust_of_center(&mut self, trust: Trust) {
        let enforced = self.trust.take_welcome(trust);
        let returned = Vec::from_iter(self.trust.returned().iter().cloned());
        for revocations in returned.chunks(RETURNED_AT_ONCE) {
            self.send(Up::Revoked(revocations.to_vec()));
        }
        self.enforce(enforced);
    }

    /// The parent may know less than this relay, and no seal vouches for it. So it may only add revocations, unless
    /// this relay has no keys at all.
    fn take_trust_of_cut_off_parent(&mut self, trust: Trust) {
        if self.trust.keys().is_empty() {
            self.replace_trust(trust);
        } else {
            self.revoke(self.trust.unknown_revocations(&trust));
        }
    }

    fn replace_trust(&mut self, trust: Trust) {
        let enforced = self.trust.replace(trust);
        self.enforce(enforced);
    }

    /// Has the shell and the shards check tokens with this trust from now on.
    fn enforce(&mut self, trust: Trust) {
        self.outputs.push_back(Output::Trust(trust));
        self.tell_all(ShardEvent::Keys(Arc::clone(self.trust.keys())));
    }

    fn revoke(&mut self, ids: Vec<String>) {
        self.trust.revoke(&ids);
        self.pass_to_all(&Down::Revoked(ids.clone()));
        self.outputs.push_back(Output::Revoked(ids));
    }

    fn retry_later(&mut self, channel: ChannelName, retry: Retry, now: Instant) {
        self.retries.push_back(DueRetry { at: now + RETRY_AFTER, channel, retry });
    }

    /// Sends a message up, if there is a link.
    fn send(&mut self, message: Up) {
        if self.uplink != Uplink::None {
            self.outputs.push_back(Output::Send(message));
        }
    }

    fn tell(&mut self, shard: u32, event: ShardEvent) {
        self.outputs.push_back(Output::Tell(Some(shard), event));
    }

    fn tell_all(&mut self, event: ShardEvent) {
        self.outputs.push_back(Output::Tell(None, event));
    }
}
