//! The channels that a shard's subscribers follow.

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

/// A channel outlives its last subscriber by this, so that pulls need not fetch it each time.
const LINGER: Duration = Duration::from_secs(60);

/// Subscribers that come and go faster than replication can follow must wait once this many changes do.
const MAX_QUEUED_INTERESTS: usize = 1 << 20;

/// After a rollback, the canaries are restored first if the audience is at least this large. A smaller one
/// is swept so quickly that the order does not matter.
const CROWD: usize = 500;
const HEAD_START: Duration = Duration::from_millis(900);

pub(super) type AudienceId = usize;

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
    /// Replication has said that it has no view.
    pub(super) is_not_held: bool,
    pub(super) members: Slab<SubscriberId>,
    pub(super) lookups: Lookups,
    /// Of the view's version, if a member needed to know after that had stopped being fresh.
    pub(super) expiries: OnceCell<Box<Expiries>>,
    /// The members that wait for the next view. Those that are held or still receiving come back
    /// by themselves, so a channel that changes fast does not visit them for each version.
    /// `None` stands for all, once members that have left would make the list grow without end.
    waiting: Option<Vec<SubscriberId>>,
    /// Counts the views, from 1.
    views_taken: u64,
    /// The version that has just been rolled back, and until when its holders go first.
    head_start: Option<(Version, Instant)>,
    lingering: bool,
    /// The center has declined the name, so the next member must ask again.
    declined: bool,
    /// The token that first asked for the channel, against which it is counted.
    opened_by: TokenId,
    /// While the name is unpublished, the token of its first observer. Edges are counted by their slots instead.
    observed_by: Option<TokenId>,
}

impl Audience {
    pub(super) fn is_published(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.stable.is_some())
    }

    /// Whether replication has yet to say if the relay holds the channel. Nothing true can be told of it until then.
    pub(super) fn awaits_replication(&self) -> bool {
        self.view.is_none() && !self.is_not_held
    }

    /// Whether the next observer to join has the name counted against its token.
    fn counts_next_observer(&self) -> bool {
        !self.is_published() && self.observed_by.is_none()
    }

    /// Lists a member to be woken by the next view. `listed_for` is kept by the member, and prevents a second entry.
    pub(super) fn wait_for_view(&mut self, member: SubscriberId, listed_for: &mut u64) {
        if std::mem::replace(listed_for, self.views_taken) != self.views_taken {
            self.waiting.take_if(|waiting| waiting.len() > 2 * self.members.len());
            self.waiting.iter_mut().for_each(|waiting| waiting.push(member));
        }
    }

    /// Whether a member that holds `version` must wait while the canaries are restored. They need
    /// the rollback, and to everyone else it changes nothing.
    pub(super) fn yields_to_canaries(&self, version: Version, now: Instant) -> bool {
        self.head_start.is_some_and(|(taken_back, until)| version < taken_back && now < until)
    }

    /// Gives the members, whose subscriptions must end.
    pub(super) fn decline(&mut self) -> Vec<SubscriberId> {
        (self.declined, self.view) = (true, None);
        self.members.iter().map(|(_, member)| *member).collect()
    }

    /// Gives the members that may have something new to be sent.
    pub(super) fn take_view(&mut self, view: Arc<ChannelView>, now: Instant) -> Vec<SubscriberId> {
        let candidate = self.view.as_ref().and_then(|old| Some(old.candidate.as_ref()?.version()));
        let taken_back = candidate.filter(|candidate| view.stable_version() > *candidate);
        self.head_start =
            taken_back.filter(|_| self.members.len() >= CROWD).map(|version| (version, now + HEAD_START));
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

#[derive(Debug, Default)]
pub(super) struct Audiences {
    limit: Limit,
    quota: Quota,
    observed: UnpublishedNames<TokenId>,
    audiences: Slab<Audience>,
    by_name: HashMap<ChannelName, AudienceId>,
    lingering: VecDeque<(Instant, AudienceId)>,
    /// The audiences whose lookups need a timer.
    pub(super) with_lookups: BTreeSet<AudienceId>,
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

    /// Refuses an observer with a bound token one unpublished name too many. Any other token may be that of a
    /// whole fleet, each with a name of its own.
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

    /// Adds a member, and gives its place.
    pub(super) fn join(
        &mut self,
        channel: &ChannelName,
        member: SubscriberId,
        who: &Identity,
    ) -> (AudienceId, usize) {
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
            let asking_again = [None, Some(token.clone())];
            self.interests
                .extend(asking_again.map(|wanted_by| Interest { channel: channel.clone(), wanted_by }));
        }
        if who.edge.is_none() && self.audiences[id].counts_next_observer() {
            self.audiences[id].observed_by = Some(token.clone());
            self.observed.add(token);
        }
        (id, self.audiences[id].members.insert(member))
    }

    /// Removes a member. A channel lingers after its last one. An unpublished name stays only while it is counted
    /// against someone who is within the limit: an observer's token, or a pulling edge for as long as that has a slot.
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

    /// Call it when the channel's last slot has gone.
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
