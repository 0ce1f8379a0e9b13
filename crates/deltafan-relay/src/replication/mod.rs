//! Keeping the relay's channels equal to the center's: a state machine without I/O.
//!
//! It takes every message from the center, and passes on to the shards and the children what concerns them.

mod children;
mod downloads;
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

use children::Children;
pub use children::ParentSettings;
use deltafan_core::{ChannelName, ChannelPattern, RelayName, TokenId, UpdateKey, pack::Want};
use deltafan_link::{ChannelLimit, ChildId, Down, Follow, Place, Transfer, Trust, Up};
use deltafan_server::token::split_revocation;
use downloads::Download;
use job::{Arrival, Outcome, Work};
pub use job::{Done, Job, LookupResult};
pub use shards::{Interest, ShardEvent};
pub(crate) use view::Size;
use view::Untaken;
pub use view::{BadTransfer, ChannelView, Edition, HistoryLimits};

/// A center that restarts is back within this, and edges need not hear of it.
/// Reports go between messages of this many revocations.
const RETURNED_AT_ONCE: usize = 4096;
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
    /// Present if the relay takes relays below it.
    pub parent: Option<ParentSettings>,
}

/// Work for the shell, to be done in order.
#[derive(Debug)]
pub enum Output {
    /// For the center.
    Send(Up),
    /// For a relay below. The first is its welcome.
    Pass(ChildId, Box<Down>),
    /// End the link of a relay below, with this reason.
    Dismiss(ChildId, String),
    /// For one shard, or for all.
    Tell(Option<u32>, ShardEvent),
    /// To run here or on another thread.
    Run(Job),
    /// To fetch over the present link. Give the end of the channel's newest download to
    /// [`Replication::handle_downloaded`].
    Download(ChannelName, Vec<Want>),
    /// The channel's download is no longer wanted.
    StopDownload(ChannelName),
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
    /// Look at the channel's download again.
    Review,
}

/// How far up the relay's link leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Uplink {
    None,
    /// To a parent that has lost the center, and gives only what it holds.
    CutOff,
    Center,
}

#[derive(Debug, Default)]
struct Followed {
    /// `None` until the center has replied.
    view: Option<Arc<ChannelView>>,
    /// The token of the edge for which it is followed, until something is published.
    asked_by: Option<TokenId>,
    declined: bool,
    /// The center has asked for it to be followed, and nothing published has come yet.
    is_suggested: bool,
    has_diverged: bool,
    interested_shards: u32,
    unused_until: Option<Instant>,
}

/// The channels that a relay follows.
#[derive(Debug)]
pub struct Replication {
    settings: ReplicationSettings,
    keys: Arc<[UpdateKey]>,
    revoked: Arc<BTreeSet<String>>,
    /// Kept apart until a child needs them all, since adding one would copy the set that the shell shares.
    revoked_later: BTreeSet<String>,
    /// What an earlier center revoked, and the present one has yet to take back or to drop. They stay in force.
    returned: BTreeSet<String>,
    limit: ChannelLimit,
    channels: BTreeMap<ChannelName, Followed>,
    uplink: Uplink,
    /// The relays above this one, the highest first.
    above: Vec<RelayName>,
    children: Children,
    /// The public channels that have yet to come on this link, once the center has named them.
    awaited_public: Option<BTreeSet<ChannelName>>,
    stale_at: Option<Instant>,
    unused: BTreeSet<(Instant, ChannelName)>,
    downloads: BTreeMap<ChannelName, Download>,
    retries: VecDeque<(Instant, ChannelName, Retry)>,
    outputs: VecDeque<Output>,
}

impl Replication {
    /// Starts, not yet linked, from what the disk held.
    pub fn new(
        settings: ReplicationSettings,
        Trust { keys, revoked }: Trust,
        views: impl IntoIterator<Item = Arc<ChannelView>>,
        now: Instant,
    ) -> Self {
        let mut replication = Self {
            settings,
            keys: keys.as_slice().into(),
            revoked,
            revoked_later: BTreeSet::new(),
            returned: BTreeSet::new(),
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
        let unused = self.unused.first().filter(|_| self.uplink == Uplink::Center);
        [unused.map(|it| it.0), self.retries.front().map(|it| it.0), self.stale_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// Takes a message from the center. A `Welcome` starts a link. The caller has checked any seal.
    pub fn handle_message(&mut self, message: Down, now: Instant) {
        let is_a_parents_own =
            matches!(message, Down::Welcome { .. } | Down::Transfer(_) | Down::Decline { .. });
        match message {
            _ if self.uplink == Uplink::CutOff && !is_a_parents_own => {}
            Down::Welcome { trust, place, .. } => self.handle_welcome(trust, place, now),
            Down::Via(via) => self.pass_down(via, now),
            Down::Dismiss(_) => {}
            Down::Suggest(channel) => {
                self.want(&channel, None);
                self.channels.entry(channel).and_modify(|it| it.is_suggested = true);
            }
            Down::Announce => self.tell(None, ShardEvent::Announce),
            Down::Revoked(ids) => self.revoke(ids),
            Down::NotRevoked(dropped) => {
                let (mut returned, trust) = (std::mem::take(&mut self.returned), self.whole_trust());
                dropped.iter().for_each(|revocation| _ = returned.remove(revocation));
                self.trust_with(trust, returned);
            }
            Down::Trust(trust) | Down::SealedTrust { trust, .. } => self.trust(trust),
            Down::Transfer(transfer) => self.handle_transfer(transfer),
            Down::Diverged(channel) => {
                self.stop_awaiting_public(Some(&channel));
                self.channels.entry(channel.clone()).and_modify(|it| it.has_diverged = true);
                self.outputs.push_back(Output::Diverged(channel));
            }
            Down::Decline { channel, reason } => {
                if self.view(&channel).is_none_or(|view| view.stable.is_none()) {
                    self.decline(&channel, reason);
                } else if !self.above.is_empty() {
                    // A parent that is full may have room later.
                    self.retries.push_back((now + RETRY_AFTER, channel, Retry::Follow));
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
        match std::mem::replace(&mut self.uplink, Uplink::None) {
            Uplink::None => return,
            Uplink::CutOff => self.tell(None, ShardEvent::Supplied(false)),
            Uplink::Center => {
                self.stale_at = Some(now + STALE_AFTER);
                self.tell(None, ShardEvent::Unlinked);
            }
        }
        self.above.clear();
        self.dismiss_all("the parent has lost its own link", now);
        self.retries.clear();
        self.downloads.values_mut().for_each(|download| download.arrival.is_outdated = true);
        self.awaited_public = None;
        for view in self.channels.values_mut().filter_map(|followed| followed.view.as_mut()) {
            if view.admission.is_some() {
                Arc::make_mut(view).admission = None;
                self.outputs.push_back(Output::Tell(None, ShardEvent::View(Arc::clone(view))));
            }
        }
    }

    /// A shard has gained its first subscriber to a channel, or lost its last.
    pub fn handle_interest(&mut self, shard: u32, interest: Interest, now: Instant) {
        let (channel, wanted) = (&interest.channel, interest.wanted_by.is_some());
        if wanted {
            self.want(channel, interest.wanted_by);
        }
        let followed = self.channels.entry(channel.clone()).or_default();
        followed.interested_shards =
            followed.interested_shards.saturating_add_signed(if wanted { 1 } else { -1 });
        if wanted {
            let reply = match self.view(channel) {
                Some(view) => ShardEvent::View(Arc::clone(view)),
                None => ShardEvent::NotHeld(channel.clone()),
            };
            self.tell(Some(shard), reply);
        }
        self.review_use(channel, now);
    }

    /// Takes the result of a job.
    pub fn handle_done(&mut self, done: Done, now: Instant) {
        match done.0 {
            Outcome::Taken(arrival, Ok(view)) => {
                self.take(view, arrival.is_outdated, now);
                self.drop_overtaken_download(&arrival.transfer);
            }
            Outcome::Taken(arrival, Err(Untaken::Lacks(wants))) => self.wait_for_blobs(arrival, wants, now),
            Outcome::Taken(arrival, Err(Untaken::Bad(cause))) => {
                let Transfer { channel, from, .. } = arrival.transfer;
                if from.is_zero() || matches!(cause, BadTransfer::GoesBack(_)) {
                    self.retries.push_back((now + RETRY_AFTER, channel.clone(), Retry::Snapshot));
                } else {
                    self.ask_for_snapshot(&channel);
                }
                self.outputs.push_back(Output::Refused(channel, cause));
            }
            Outcome::TransferMade(ticket, transfer) => self.take_made_transfer(ticket, *transfer),
            Outcome::Rewound(child, reply) => self.pass(child, *reply),
            Outcome::Rebuilt(lookup, result) => {
                self.place_children(&lookup, &result);
                self.tell(None, ShardEvent::LookedUp(Arc::new(lookup), result))
            }
            Outcome::Exported(fetched) => self.send(fetched),
        }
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
                Retry::Review => self.review_download(&channel, now),
            }
        }
        // While the center is away, what is dropped could not be fetched again.
        while self.uplink == Uplink::Center && self.unused.first().is_some_and(|(at, _)| *at <= now) {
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

    fn handle_welcome(&mut self, trust: Trust, place: Place, now: Instant) {
        self.handle_link_lost(now);
        self.dismiss_all("the parent has a new link", now);
        self.above = place.above;
        if !place.is_cut_off {
            (self.uplink, self.stale_at, self.limit) = (Uplink::Center, None, place.limit);
            let mut missing = std::mem::take(&mut self.returned);
            missing.extend(self.whole_trust().revoked.difference(&trust.revoked).cloned());
            missing.retain(|it| split_revocation(it).1.is_some() && !trust.revoked.contains(it));
            for some in Vec::from_iter(missing.iter().cloned()).chunks(RETURNED_AT_ONCE) {
                self.send(Up::Revoked(some.to_vec()));
            }
            self.trust_with(trust, missing);
        } else if self.keys.is_empty() {
            self.uplink = Uplink::CutOff;
            self.trust(trust);
        } else {
            // The parent may know less than this relay, and nobody vouches for it.
            self.uplink = Uplink::CutOff;
            let is_new = |id: &&String| !self.revoked.contains(*id) && !self.revoked_later.contains(*id);
            self.revoke(trust.revoked.iter().filter(is_new).cloned().collect());
        }
        // These go before any report, so that the center knows of a divergence before it hears acks.
        self.channels.keys().cloned().collect::<Vec<_>>().iter().for_each(|channel| self.follow(channel));
        self.tell(None, if place.is_cut_off { ShardEvent::Supplied(true) } else { ShardEvent::Linked });
        self.resume_downloads(now);
    }

    /// Follows the channel, unless the relay does so already.
    fn want(&mut self, channel: &ChannelName, asked_by: Option<TokenId>) {
        let is_new = !self.channels.contains_key(channel);
        let followed = self.channels.entry(channel.clone()).or_default();
        if is_new || std::mem::take(&mut followed.declined) {
            followed.asked_by = asked_by;
            self.follow(channel);
        }
    }

    /// Ends the subscriptions to a channel that the relay may not follow.
    fn decline(&mut self, channel: &ChannelName, reason: String) {
        let Some(followed) = self.channels.get_mut(channel) else { return };
        (followed.declined, followed.is_suggested, followed.view) = (true, false, None);
        self.tell(None, ShardEvent::Decline(channel.clone(), reason.as_str().into()));
        self.pass_to_followers(channel, &Down::Decline { channel: channel.clone(), reason });
    }

    fn follow(&mut self, channel: &ChannelName) {
        if !self.limit.covers(channel) {
            self.downloads.remove(channel);
            self.outputs.push_back(Output::Discard(channel.clone()));
            return self.decline(channel, self.limit.refusal(channel));
        }
        let token = self.channels.get(channel).and_then(|followed| followed.asked_by.clone());
        self.send(Up::Follow(Follow { token, ..self.view_or_empty(channel).follow(false) }));
    }

    fn trust(&mut self, trust: Trust) {
        self.trust_with(trust, BTreeSet::new());
    }

    fn trust_with(&mut self, mut trust: Trust, returned: BTreeSet<String>) {
        self.keys = trust.keys.as_slice().into();
        (self.revoked, self.revoked_later) = (Arc::clone(&trust.revoked), BTreeSet::new());
        if !returned.is_empty() {
            Arc::make_mut(&mut trust.revoked).extend(returned.iter().cloned());
        }
        self.returned = returned;
        self.outputs.push_back(Output::Trust(trust));
        self.tell(None, ShardEvent::Keys(Arc::clone(&self.keys)));
    }

    fn revoke(&mut self, ids: Vec<String>) {
        self.revoked_later.extend(ids.iter().cloned());
        self.pass_to_all(&Down::Revoked(ids.clone()));
        self.outputs.push_back(Output::Revoked(ids));
    }

    fn whole_trust(&mut self) -> Trust {
        if !self.revoked_later.is_empty() {
            Arc::make_mut(&mut self.revoked).extend(std::mem::take(&mut self.revoked_later));
        }
        Trust { keys: self.keys.to_vec(), revoked: Arc::clone(&self.revoked) }
    }

    fn handle_transfer(&mut self, transfer: Transfer) {
        // A promotion has no content, so a parent that is cut off would need no right to the channel to make one up.
        let candidate = self.view(&transfer.channel).and_then(|view| view.candidate.as_ref());
        let promotes = candidate
            .zip(transfer.stable.as_ref())
            .is_some_and(|(held, new)| held.position() == new.position);
        if (promotes && self.uplink == Uplink::CutOff) || !self.limit.covers(&transfer.channel) {
            return;
        }
        self.try_transfer(transfer);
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
        view.taken_at = Some(now);
        view.admission.take_if(|_| is_outdated || self.uplink != Uplink::Center);
        // Nothing shows that a parent which is cut off may read this channel, so it must not open it to all.
        let is_private =
            self.view(channel).is_some_and(|held| !held.newest_version().is_zero() && !held.public);
        view.public &= !(is_private && self.uplink == Uplink::CutOff);
        if let Some(held) = self.view(channel) {
            view.keep_later_closing_of(held);
        }
        // A transfer that crossed an `Unfollow` may finish after a later one.
        if self.view(channel).is_none_or(|held| held.check_leads_to(&view).is_ok()) {
            let view = Arc::new(view);
            let followed = self.channels.entry(channel.clone()).or_default();
            followed.asked_by.take_if(|_| view.stable.is_some());
            followed.is_suggested &= view.stable.is_none();
            // A transfer that an earlier link began says nothing of the present center's history.
            followed.has_diverged &= is_outdated;
            (followed.view, followed.declined) = (Some(Arc::clone(&view)), false);
            self.outputs.push_back(Output::Keep(Arc::clone(&view)));
            // Children come first, since all their edges are still to be served.
            self.feed_children(channel);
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
            || followed.is_suggested
            || self.children.follow(channel)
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
        if let Some(at) = self.channels.remove(&channel).and_then(|followed| followed.unused_until) {
            self.unused.remove(&(at, channel.clone()));
        }
        self.downloads.remove(&channel);
        self.send(Up::Unfollow(channel.clone()));
        self.outputs.push_back(Output::Discard(channel));
    }

    fn send(&mut self, message: Up) {
        if self.uplink != Uplink::None {
            self.outputs.push_back(Output::Send(message));
        }
    }

    fn tell(&mut self, shard: Option<u32>, event: ShardEvent) {
        self.outputs.push_back(Output::Tell(shard, event));
    }
}
