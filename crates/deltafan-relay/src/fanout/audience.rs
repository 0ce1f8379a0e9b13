//! The channels that a shard's subscribers follow. A channel's subscribers in one shard are its *audience*.

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap, VecDeque},
    ops::{Index, IndexMut},
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, TokenId, Version};
use deltafan_server::quota::{Full, Limit, Quota};
use slab::Slab;

use super::{
    EdgeError, Identity, SubscriberId, expiries::Expiries, lookups::Lookups, unpublished::UnpublishedNames,
};
use crate::{
    reclaim,
    replication::{ChannelView, Interest},
};

/// The shard keeps a channel for this long after its last subscriber has left, so that the next pull need not
/// fetch it again.
const LINGER: Duration = Duration::from_secs(60);

/// While this many changes of interest are waiting for replication, nobody may follow another channel.
const MAX_QUEUED_INTERESTS: usize = 1 << 20;

/// After a rollback, an audience of at least this size restores its canaries first. A smaller one is served
/// so quickly that the order does not matter.
const CROWD: usize = 500;
/// How long the other members wait for the canaries.
const HEAD_START: Duration = Duration::from_millis(900);

pub(super) type AudienceId = usize;

/// A subscriber's place in an audience.
#[derive(Clone, Copy, Debug)]
pub(super) struct Membership {
    pub(super) audience: AudienceId,
    /// Its key in [`Audience::members`].
    pub(super) place: usize,
}

/// After a rollback, the time in which only the holders of the bad version are served.
#[derive(Clone, Copy, Debug)]
struct HeadStart {
    rolled_back: Version,
    until: Instant,
}

/// Who leaves an audience.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaver {
    /// An edge whose pull has ended. It keeps its slot, and is about to pull again.
    PullingEdge,
    Other,
}

/// One channel's subscribers in one shard.
#[derive(Debug)]
pub(super) struct Audience {
    pub(super) channel: ChannelName,
    /// `None` until the relay has heard about the channel.
    pub(super) view: Option<Arc<ChannelView>>,
    /// Replication has said that the relay does not hold the channel.
    pub(super) is_not_held: bool,
    pub(super) members: Slab<SubscriberId>,
    pub(super) lookups: Lookups,
    /// When the messages of the view's version expire. It is filled in only once a member needs it.
    pub(super) expiries: OnceCell<Box<Expiries>>,
    /// The members to wake when the next view comes. Members that are held back or still receiving are not
    /// listed, because they come back by themselves. So a channel that changes fast does not visit them for
    /// each version.
    ///
    /// `None` stands for all members. The list is dropped for that when too many of its members have left, so
    /// that it cannot grow without end.
    waiting: Option<Vec<SubscriberId>>,
    /// Counts the views, from 1.
    views_taken: u64,
    head_start: Option<HeadStart>,
    /// The audience is listed in [`Audiences::lingering`].
    lingering: bool,
    /// The center has declined the name, so the next member must ask again.
    declined: bool,
    /// The token that first asked for the channel, against which it is counted.
    opened_by: TokenId,
    /// While nothing is published under the name, it counts against this token, which is that of its first
    /// observer. For edges, the slots keep that count.
    observed_by: Option<TokenId>,
}

impl Audience {
    pub(super) fn is_published(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.stable.is_some())
    }

    /// Whether replication has yet to say if the relay holds the channel. Until it does, members are told
    /// nothing.
    pub(super) fn awaits_replication(&self) -> bool {
        self.view.is_none() && !self.is_not_held
    }

    /// Whether the next observer to join has the name counted against its token.
    fn counts_next_observer(&self) -> bool {
        !self.is_published() && self.observed_by.is_none()
    }

    /// Lists a member to be woken by the next view. The member keeps `listed_for`, which is the number of the
    /// view during which it was last listed, so that it is not listed twice.
    pub(super) fn wait_for_view(&mut self, member: SubscriberId, listed_for: &mut u64) {
        if std::mem::replace(listed_for, self.views_taken) != self.views_taken {
            self.waiting.take_if(|waiting| waiting.len() > 2 * self.members.len());
            if let Some(waiting) = &mut self.waiting {
                waiting.push(member);
            }
        }
    }

    /// Whether a member that holds `version` must wait while the canaries are restored. Only the canaries
    /// need the rollback urgently, since it changes no content for anyone else.
    pub(super) fn yields_to_canaries(&self, version: Version, now: Instant) -> bool {
        self.head_start.is_some_and(|head_start| version < head_start.rolled_back && now < head_start.until)
    }

    /// Notes that the center has declined the name. Returns the members, whose subscriptions must end.
    pub(super) fn decline(&mut self) -> Vec<SubscriberId> {
        self.declined = true;
        self.view = None;
        self.members.iter().map(|(_, member)| *member).collect()
    }

    /// Takes a new view of the channel. Returns the members that may have something new to be sent.
    pub(super) fn take_view(&mut self, view: Arc<ChannelView>, now: Instant) -> Vec<SubscriberId> {
        let candidate = self.view.as_ref().and_then(|old| Some(old.candidate.as_ref()?.version()));
        let rolled_back = candidate.filter(|candidate| view.stable_version() > *candidate);
        self.head_start = rolled_back
            .filter(|_| self.members.len() >= CROWD)
            .map(|rolled_back| HeadStart { rolled_back, until: now + HEAD_START });
        if self.view.as_ref().is_none_or(|old| old.stable_version() != view.stable_version()) {
            self.expiries.take();
        }
        self.view = Some(view);
        self.is_not_held = false;
        self.views_taken += 1;
        self.lookups.forget_foreign();
        let waiting = self.waiting.replace(Vec::new());
        waiting.unwrap_or_else(|| self.members.iter().map(|(_, member)| *member).collect())
    }
}

/// All of a shard's audiences, and the limits on how many there may be.
#[derive(Debug, Default)]
pub(super) struct Audiences {
    limit: Limit,
    quota: Quota,
    /// The unpublished names that each token's observers follow.
    observed: UnpublishedNames<TokenId>,
    audiences: Slab<Audience>,
    by_name: HashMap<ChannelName, AudienceId>,
    /// The audiences that have lost their last member, each with the time at which to drop it.
    lingering: VecDeque<(Instant, AudienceId)>,
    /// The audiences whose lookups need a timer.
    pub(super) with_lookups: BTreeSet<AudienceId>,
    /// The channels that the shard has begun or ceased to need. Replication has yet to hear of these.
    pub(super) interests: VecDeque<Interest>,
}

impl Audiences {
    pub(super) fn new(limit: Limit, observed: UnpublishedNames<TokenId>) -> Self {
        Self { limit, observed, ..Self::default() }
    }

    pub(super) fn find(&self, channel: &ChannelName) -> Option<AudienceId> {
        self.by_name.get(channel).copied()
    }

    /// Whether `token` may start to follow one more channel.
    pub(super) fn check_room(&self, token: &TokenId) -> Result<(), Full> {
        if self.interests.len() >= MAX_QUEUED_INTERESTS {
            return Err(Full::Overall(self.audiences.len()));
        }
        self.quota.check(Some(token), 1, self.limit)
    }

    /// Refuses an observer that would follow too many unpublished names. Only a token that is bound to one
    /// edge id is limited. Any other token may serve a whole fleet, in which each device follows a name of
    /// its own.
    pub(super) fn check_room_for_observer(
        &self,
        id: Option<AudienceId>,
        who: &Identity,
    ) -> Result<(), EdgeError> {
        let is_limited = who.edge.is_none() && who.token_is_bound;
        if is_limited && id.is_none_or(|id| self.audiences[id].counts_next_observer()) {
            return self.observed.check_room(&who.token);
        }
        Ok(())
    }

    /// Adds a member to the channel's audience, which is created if need be.
    pub(super) fn join(&mut self, channel: &ChannelName, member: SubscriberId, who: &Identity) -> Membership {
        let token = &who.token;
        let id = self.find(channel).unwrap_or_else(|| {
            let id = self.audiences.insert(Audience {
                channel: channel.clone(),
                view: None,
                is_not_held: false,
                members: Slab::with_capacity(1),
                lookups: Lookups::default(),
                expiries: OnceCell::new(),
                waiting: None,
                views_taken: 1,
                head_start: None,
                lingering: false,
                declined: false,
                opened_by: self.quota.take_sharing(token),
                observed_by: None,
            });
            self.by_name.insert(channel.clone(), id);
            self.interests.push_back(Interest { channel: channel.clone(), wanted_by: Some(token.clone()) });
            id
        });
        if std::mem::take(&mut self.audiences[id].declined) {
            // Dropping the interest and taking it up again makes replication ask the center anew.
            self.interests.push_back(Interest { channel: channel.clone(), wanted_by: None });
            self.interests.push_back(Interest { channel: channel.clone(), wanted_by: Some(token.clone()) });
        }
        if who.edge.is_none() && self.audiences[id].counts_next_observer() {
            self.audiences[id].observed_by = Some(token.clone());
            self.observed.add(token);
        }
        Membership { audience: id, place: self.audiences[id].members.insert(member) }
    }

    /// Removes a member. After its last member, a published channel stays for [`LINGER`].
    ///
    /// An unpublished name stays only while it counts against someone who is within the limit. That is an
    /// observer's token, or an edge that pulls, for as long as the edge has a slot.
    pub(super) fn leave(&mut self, id: AudienceId, place: usize, leaver: Leaver, now: Instant) {
        let audience = &mut self.audiences[id];
        audience.members.remove(place);
        if !audience.members.is_empty() || audience.lingering {
            return;
        }
        let is_counted = audience.observed_by.as_ref().is_some_and(|it| self.observed.is_within_limit(it));
        if audience.is_published() || is_counted {
            audience.lingering = true;
            self.lingering.push_back((now + LINGER, id));
        } else if leaver != Leaver::PullingEdge {
            self.remove(id);
        }
    }

    /// Drops an audience that was kept only for a pulling edge. Call it when the channel's last slot has
    /// gone.
    pub(super) fn drop_if_deserted(&mut self, channel: &ChannelName) {
        if let Some(id) = self.find(channel)
            && self.audiences[id].members.is_empty()
            && !self.audiences[id].lingering
        {
            self.remove(id);
        }
    }

    pub(super) fn stop_counting_as_unpublished(&mut self, id: AudienceId) {
        if let Some(token) = self.audiences[id].observed_by.take() {
            self.observed.remove(&token);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.lingering.front().map(|(at, _)| *at)
    }

    pub(super) fn drop_deserted(&mut self, now: Instant) {
        while let Some((_, id)) = self.lingering.pop_front_if(|(at, _)| *at <= now) {
            self.audiences[id].lingering = false;
            if self.audiences[id].members.is_empty() {
                self.remove(id);
            }
        }
    }

    fn remove(&mut self, id: AudienceId) {
        self.stop_counting_as_unpublished(id);
        let Audience { channel, opened_by, .. } = self.audiences.remove(id);
        self.quota.give_back(Some(&opened_by), 1);
        self.by_name.remove(&channel);
        self.with_lookups.remove(&id);
        self.interests.push_back(Interest { channel, wanted_by: None });
        if reclaim::shrink_if_sparse(&mut self.by_name) {
            self.audiences.shrink_to_fit();
            self.lingering.shrink_to_fit();
        }
    }
}

impl Index<AudienceId> for Audiences {
    type Output = Audience;

    fn index(&self, id: AudienceId) -> &Audience {
        &self.audiences[id]
    }
}

impl IndexMut<AudienceId> for Audiences {
    fn index_mut(&mut self, id: AudienceId) -> &mut Audience {
        &mut self.audiences[id]
    }
}
