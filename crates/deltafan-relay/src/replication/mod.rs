//! Keeping the relay's channels equal to the center's: a state machine without I/O.
//!
//! It takes every message from the center, and passes on to the shards what concerns them.

mod job;
#[cfg(test)]
pub(crate) mod samples;
mod shards;
#[cfg(test)]
mod tests;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_blobs::{FetchError, Haul};
use deltafan_core::{ChannelName, ChannelPattern, TokenId, UpdateKey, pack::Want};
use deltafan_link::{Down, Follow, Transfer, Trust, Up};
use job::{Arrival, Outcome, Work};
pub use job::{Done, Job, LookupResult};
pub use shards::{Interest, ShardEvent};
pub(crate) use view::Size;
use view::Untaken;
pub use view::{BadTransfer, ChannelView, Edition, HistoryLimits};

/// A center that restarts is back within this, and edges need not hear of it.
const STALE_AFTER: Duration = Duration::from_secs(2);
/// Keeps a transfer that always fails its checks from being sent in a tight loop.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// All channels share this many past versions, so that a channel per device stays cheap.
const SHARED_HISTORY_VERSIONS: usize = 4096;

/// What replication needs to know of the relay's configuration.
#[derive(Clone, Debug)]
pub struct ReplicationSettings {
    /// Channels that are followed though no edge asks.
    pub warm: Vec<ChannelPattern>,
    /// How long any other channel is kept after its last edge.
    pub keep_unused: Duration,
    pub history: HistoryLimits,
}

/// Work for the shell, to be done in order.
#[derive(Debug)]
pub enum Output {
    /// For the center.
    Send(Up),
    /// For one shard, or for all.
    Tell(Option<u32>, ShardEvent),
    /// To run here or on another thread.
    Run(Job),
    /// To fetch over the present link. Give the end of the channel's newest download to
    /// [`Replication::handle_downloaded`].
    Download(ChannelName, Vec<Want>),
    /// A channel's new record, to serve and to write to disk.
    Keep(Arc<ChannelView>),
    /// The channel is no longer followed; remove it from disk.
    Discard(ChannelName),
    /// The keys and revocations to check tokens with, and to write to disk.
    Trust(Trust),
    /// More ids of revoked tokens, to refuse and to write to disk.
    Revoked(Vec<String>),
    /// The center's reply to the question with this number.
    Reply(u64, Box<Down>),
    /// The relay holds a position of this channel that the center's history lacks.
    Diverged(ChannelName),
    /// The relay now holds every channel that was public when the link began.
    HoldsAllPublic,
    /// A transfer was not taken.
    Refused(ChannelName, BadTransfer),
}

/// What to do about a channel once [`RETRY_AFTER`] has passed.
#[derive(Debug)]
enum Retry {
    Snapshot,
    Follow,
    Download,
}

#[derive(Debug, Default)]
struct Followed {
    /// `None` until the center has replied.
    view: Option<Arc<ChannelView>>,
    /// The token of the edge for which it is followed, until something is published.
    asked_by: Option<TokenId>,
    declined: bool,
    interested_shards: u32,
    unused_until: Option<Instant>,
}

/// The channels that a relay follows.
#[derive(Debug)]
pub struct Replication {
    settings: ReplicationSettings,
    keys: Arc<[UpdateKey]>,
    channels: BTreeMap<ChannelName, Followed>,
    linked: bool,
    /// The public channels that have yet to come on this link, once the center has named them.
    awaited_public: Option<BTreeSet<ChannelName>>,
    stale_at: Option<Instant>,
    unused: BTreeSet<(Instant, ChannelName)>,
    /// The transfers that wait for blobs. Each is finished even on a later link, since starting over with the newest
    /// version might never end.
    downloads: BTreeMap<ChannelName, (Box<Arrival>, Vec<Want>)>,
    retries: VecDeque<(Instant, ChannelName, Retry)>,
    outputs: VecDeque<Output>,
}

impl Replication {
    /// Starts, not yet linked, from what the disk held.
    pub fn new(
        settings: ReplicationSettings,
        keys: &[UpdateKey],
        views: impl IntoIterator<Item = Arc<ChannelView>>,
        now: Instant,
    ) -> Self {
        let mut replication = Self {
            settings,
            keys: keys.into(),
            channels: BTreeMap::new(),
            linked: false,
            awaited_public: None,
            stale_at: Some(now + STALE_AFTER),
            unused: BTreeSet::new(),
            downloads: BTreeMap::new(),
            retries: VecDeque::new(),
            outputs: VecDeque::from([Output::Tell(None, ShardEvent::Keys(keys.into()))]),
        };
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
        let unused = self.unused.first().filter(|_| self.linked);
        [unused.map(|it| it.0), self.retries.front().map(|it| it.0), self.stale_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// Takes a message from the center. A `Welcome` starts a link.
    pub fn handle_message(&mut self, message: Down) {
        match message {
            Down::Welcome { trust, .. } => self.handle_welcome(trust),
            Down::Announce => self.tell(None, ShardEvent::Announce),
            Down::Revoked(ids) => self.outputs.push_back(Output::Revoked(ids)),
            Down::Trust(trust) => self.trust(trust),
            Down::Transfer(transfer) => self.handle_transfer(transfer),
            Down::Diverged(channel) => {
                self.stop_awaiting_public(Some(&channel));
                self.outputs.push_back(Output::Diverged(channel));
            }
            Down::Decline { channel, reason } => {
                let unpublished =
                    |it: &&mut Followed| it.view.as_ref().is_none_or(|view| view.stable.is_none());
                if let Some(followed) = self.channels.get_mut(&channel).filter(unpublished) {
                    (followed.declined, followed.view) = (true, None);
                    self.tell(None, ShardEvent::Decline(channel, reason.into()));
                }
            }
            Down::Public(channels) => {
                let awaited = channels.iter().filter(|it| self.view(it).is_none_or(|view| !view.public));
                self.awaited_public = Some(awaited.cloned().collect());
                self.stop_awaiting_public(None);
            }
            Down::LookedUp { lookup, outcome } => {
                let base = self.view(&lookup.channel).and_then(|view| view.find(lookup.base)).cloned();
                self.outputs.push_back(Output::Run(Job(Work::Rebuild { base, lookup, outcome })));
            }
            Down::Fetch(channel) => {
                let stable = self.view(&channel).and_then(|view| view.stable.clone());
                self.outputs.extend(stable.map(|stable| Output::Run(Job(Work::Export(stable)))));
            }
            Down::Probe { channel, shard, slots } => {
                self.tell(Some(shard), ShardEvent::Probe(channel, slots))
            }
            Down::Repair { channel, shard, slots } => {
                self.tell(Some(shard), ShardEvent::Repair(channel, slots))
            }
            Down::Retry { channel, shard, slots, keep } => {
                self.tell(Some(shard), ShardEvent::Retry(channel, slots, keep))
            }
            Down::Refuse { channel, shard, slots, reason } => {
                self.tell(Some(shard), ShardEvent::Refuse(channel, slots, reason.into()))
            }
            Down::Audit { channel, id } => self.tell(None, ShardEvent::Audit(channel, id)),
            Down::Mark(mark) => self.tell(None, ShardEvent::Mark(mark)),
            // The shell keeps the clock.
            Down::Time(_) => {}
            Down::Settled { shard, sequence } => self.tell(Some(shard), ShardEvent::Settled(sequence)),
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
        if !std::mem::take(&mut self.linked) {
            return;
        }
        self.stale_at = Some(now + STALE_AFTER);
        self.retries.clear();
        self.downloads.values_mut().for_each(|(arrival, _)| arrival.is_outdated = true);
        self.awaited_public = None;
        self.tell(None, ShardEvent::Unlinked);
        for view in self.channels.values_mut().filter_map(|followed| followed.view.as_mut()) {
            if view.admission.is_some() {
                Arc::make_mut(view).admission = None;
                self.outputs.push_back(Output::Tell(None, ShardEvent::View(Arc::clone(view))));
            }
        }
    }

    /// A shard has gained its first subscriber to a channel, or lost its last.
    pub fn handle_interest(&mut self, shard: u32, interest: Interest, now: Instant) {
        let (Interest { channel, wanted_by }, is_new) =
            (&interest, !self.channels.contains_key(&interest.channel));
        let (followed, wanted) = (self.channels.entry(channel.clone()).or_default(), wanted_by.is_some());
        followed.interested_shards =
            followed.interested_shards.saturating_add_signed(if wanted { 1 } else { -1 });
        if wanted && (is_new || std::mem::take(&mut followed.declined)) {
            followed.asked_by.clone_from(wanted_by);
            self.follow(channel);
        }
        if let Some(view) = self.view(channel).cloned().filter(|_| wanted) {
            self.tell(Some(shard), ShardEvent::View(view));
        }
        self.review_use(channel, now);
    }

    /// Takes the result of a job.
    pub fn handle_done(&mut self, done: Done, now: Instant) {
        match done.0 {
            Outcome::Taken(arrival, Ok(view)) => self.take(view, arrival.is_outdated, now),
            Outcome::Taken(arrival, Err(Untaken::Lacks(wants))) => {
                let channel = arrival.transfer.channel.clone();
                self.downloads.insert(channel.clone(), (arrival, wants));
                self.download(&channel);
            }
            Outcome::Taken(arrival, Err(Untaken::Bad(cause))) => {
                let Transfer { channel, from, .. } = arrival.transfer;
                if from.is_zero() || matches!(cause, BadTransfer::GoesBack(_)) {
                    self.retries.push_back((now + RETRY_AFTER, channel.clone(), Retry::Snapshot));
                } else {
                    self.ask_for_snapshot(&channel);
                }
                self.outputs.push_back(Output::Refused(channel, cause));
            }
            Outcome::Rebuilt(lookup, result) => {
                self.tell(None, ShardEvent::LookedUp(Arc::new(lookup), result))
            }
            Outcome::Exported(fetched) => self.send(fetched),
        }
    }

    /// Takes the end of an [`Output::Download`].
    pub fn handle_downloaded(
        &mut self,
        channel: &ChannelName,
        outcome: Result<Haul, FetchError>,
        now: Instant,
    ) {
        let Some((mut arrival, wants)) = self.downloads.remove(channel) else { return };
        let retry = match outcome {
            Ok(haul) => {
                arrival.haul.values.extend(haul.values);
                arrival.haul.patches.extend(haul.patches);
                return self.run_transfer(arrival);
            }
            // What has come stays on the disk, and the next transfer may want it again.
            Err(FetchError::Gone | FetchError::Disk(_)) => Retry::Follow,
            Err(FetchError::Wrong(_)) => Retry::Snapshot,
            Err(FetchError::Unreachable(_)) => {
                self.downloads.insert(channel.clone(), (arrival, wants));
                Retry::Download
            }
        };
        self.retries.extend(self.linked.then(|| (now + RETRY_AFTER, channel.clone(), retry)));
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.stale_at.take_if(|at| *at <= now).is_some() {
            self.tell(None, ShardEvent::Stale);
        }
        while let Some((_, channel, retry)) = self.retries.pop_front_if(|(at, ..)| *at <= now) {
            match retry {
                Retry::Snapshot => self.ask_for_snapshot(&channel),
                Retry::Follow => self.follow(&channel),
                Retry::Download => self.download(&channel),
            }
        }
        // While the center is away, what is dropped could not be fetched again.
        while self.linked && self.unused.first().is_some_and(|(at, _)| *at <= now) {
            if let Some((_, channel)) = self.unused.pop_first() {
                self.unfollow(channel);
            }
        }
    }

    /// The channel's record, once the relay has one.
    pub fn view(&self, channel: &ChannelName) -> Option<&Arc<ChannelView>> {
        self.channels.get(channel)?.view.as_ref()
    }

    fn view_or_empty(&self, channel: &ChannelName) -> Arc<ChannelView> {
        self.view(channel).cloned().unwrap_or_else(|| Arc::new(ChannelView::empty(channel.clone())))
    }

    fn handle_welcome(&mut self, trust: Trust) {
        (self.linked, self.stale_at) = (true, None);
        self.trust(trust);
        // These go before any report, so that the center knows of a divergence before it hears acks.
        self.channels.keys().cloned().collect::<Vec<_>>().iter().for_each(|channel| self.follow(channel));
        self.tell(None, ShardEvent::Linked);
        self.downloads.keys().cloned().collect::<Vec<_>>().iter().for_each(|channel| self.download(channel));
    }

    fn download(&mut self, channel: &ChannelName) {
        let wants = self.downloads.get(channel).map(|(_, wants)| wants.clone());
        self.outputs.extend(wants.map(|wants| Output::Download(channel.clone(), wants)));
    }

    fn follow(&mut self, channel: &ChannelName) {
        let token = self.channels.get(channel).and_then(|followed| followed.asked_by.clone());
        self.send(Up::Follow(Follow { token, ..self.view_or_empty(channel).follow(false) }));
    }

    fn trust(&mut self, trust: Trust) {
        self.keys = trust.keys.as_slice().into();
        self.outputs.push_back(Output::Trust(trust));
        self.tell(None, ShardEvent::Keys(Arc::clone(&self.keys)));
    }

    fn handle_transfer(&mut self, transfer: Transfer) {
        match self.downloads.get_mut(&transfer.channel) {
            Some((earlier, _)) => earlier.is_outdated = true,
            None => {
                self.run_transfer(Box::new(Arrival { transfer, haul: Haul::default(), is_outdated: false }))
            }
        }
    }

    fn run_transfer(&mut self, arrival: Box<Arrival>) {
        let share = (SHARED_HISTORY_VERSIONS / self.channels.len().max(1)).max(1);
        let history =
            HistoryLimits { versions: share.min(self.settings.history.versions), ..self.settings.history };
        let held = self.view_or_empty(&arrival.transfer.channel);
        self.outputs.push_back(Output::Run(Job(Work::Take {
            held,
            arrival,
            keys: Arc::clone(&self.keys),
            history,
        })));
    }

    fn take(&mut self, mut view: ChannelView, is_outdated: bool, now: Instant) {
        let channel = &view.channel.clone();
        view.admission.take_if(|_| is_outdated);
        // A transfer that crossed an `Unfollow` may finish after a later one.
        if self.view(channel).is_none_or(|held| held.check_leads_to(&view).is_ok()) {
            let view = Arc::new(view);
            let followed = self.channels.entry(channel.clone()).or_default();
            followed.asked_by.take_if(|_| view.stable.is_some());
            (followed.view, followed.declined) = (Some(Arc::clone(&view)), false);
            self.outputs.push_back(Output::Keep(Arc::clone(&view)));
            self.tell(None, ShardEvent::View(view));
        }
        self.review_use(channel, now);
        // The center would take the confirmation of a dropped channel as a new `Follow`, and send it again.
        if let Some(view) = self.view(channel) {
            self.send(Up::Follow(view.follow(!is_outdated)));
        }
        self.stop_awaiting_public(Some(channel));
    }

    fn stop_awaiting_public(&mut self, arrived: Option<&ChannelName>) {
        if let Some((awaited, arrived)) = self.awaited_public.as_mut().zip(arrived) {
            awaited.remove(arrived);
        }
        if self.awaited_public.take_if(|awaited| awaited.is_empty()).is_some() {
            self.outputs.push_back(Output::HoldsAllPublic);
        }
    }

    fn ask_for_snapshot(&mut self, channel: &ChannelName) {
        self.send(Up::Follow(Follow { snapshot: true, ..self.view_or_empty(channel).follow(true) }));
    }

    /// Starts or stops the wait after which a channel that nobody uses is dropped.
    fn review_use(&mut self, channel: &ChannelName, now: Instant) {
        let Some(followed) = self.channels.get_mut(channel) else { return };
        let published = followed.view.as_ref().filter(|view| view.stable.is_some());
        let used = followed.interested_shards > 0
            || published.is_some_and(|view| {
                view.public || self.settings.warm.iter().any(|pattern| pattern.matches(channel, None))
            });
        if used {
            if let Some(at) = followed.unused_until.take() {
                self.unused.remove(&(at, channel.clone()));
            }
        } else if followed.unused_until.is_none() {
            if published.is_none() {
                return self.unfollow(channel.clone());
            }
            let at = *followed.unused_until.insert(now + self.settings.keep_unused);
            self.unused.insert((at, channel.clone()));
        }
    }

    fn unfollow(&mut self, channel: ChannelName) {
        self.channels.remove(&channel);
        self.downloads.remove(&channel);
        self.send(Up::Unfollow(channel.clone()));
        self.outputs.push_back(Output::Discard(channel));
    }

    fn send(&mut self, message: Up) {
        if self.linked {
            self.outputs.push_back(Output::Send(message));
        }
    }

    fn tell(&mut self, shard: Option<u32>, event: ShardEvent) {
        self.outputs.push_back(Output::Tell(shard, event));
    }
}
