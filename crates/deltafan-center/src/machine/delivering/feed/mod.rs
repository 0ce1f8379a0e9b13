//! The feed: keeping the relays' copies of one channel equal to what its log has committed.
//!
//! [`deltafan_link::feed`] has the rules for where a relay stands and what it is sent next, which a parent relay
//! follows too. This module supplies them with the center's log, signatures and jobs. A relay below a parent gets its
//! transfers from that parent, and the center only watches what it holds.

mod context;
pub(crate) mod fallback;
mod follower;
mod lookup;
mod offer;
mod packer;
mod source;

use std::time::Instant;

use deltafan_core::{TokenId, Version};
use deltafan_link::{Down, Follow, Lookup};
use smallvec::SmallVec;

pub(crate) use self::context::{FeedContext, Prepared};
use self::follower::{FedBy, Follower};
use self::lookup::RelayHistory;
pub(crate) use self::packer::Packer;
use self::source::Source;
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::log::Committed;

#[derive(Debug, Default)]
pub(crate) struct Feed {
    /// Sorted by link.
    followers: SmallVec<[Follower; 1]>,
    source: Source,
    /// The token of the first edge that asked for the channel, if it asked before anything was published.
    asked_by: Option<TokenId>,
}

impl Feed {
    pub(crate) fn is_empty(&self) -> bool {
        self.followers.is_empty()
    }

    /// The number of relays that follow the channel.
    pub(crate) fn len(&self) -> usize {
        self.followers.len()
    }

    pub(crate) fn is_followed_by(&self, link: LinkId) -> bool {
        self.index_of(link).is_ok()
    }

    pub(crate) fn asked_by(&self) -> Option<&TokenId> {
        self.asked_by.as_ref()
    }

    /// The newest version that the link's relay is known to hold.
    pub(crate) fn confirmed_by(&self, link: LinkId) -> Version {
        self.follower(link).map_or(Version::ZERO, Follower::confirmed)
    }

    pub(crate) fn has_diverged(&self, link: LinkId) -> bool {
        self.follower(link).is_some_and(|follower| follower.diverged_at().is_some())
    }

    /// The link whose relay has the highest stable version of another history. Among equals, a relay that is linked
    /// directly to the center wins.
    pub(crate) fn furthest_diverged(&self) -> Option<LinkId> {
        let diverged = self.followers.iter().filter(|follower| follower.diverged_at().is_some());
        let furthest = diverged
            .max_by_key(|follower| (follower.diverged_at(), !follower.is_below_a_parent(), follower.link()));
        furthest.map(Follower::link)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.followers.iter().filter_map(|follower| follower.deadline(&self.source)).min()
    }

    /// Marks what the relays hold as out of date.
    pub(crate) fn revise(&mut self) {
        self.source.revise();
    }

    /// Drops the followers whose links have ended, and sends the newest state to those that are ready for it.
    pub(crate) fn advance(&mut self, context: &mut FeedContext) {
        self.followers.retain(|follower| context.relays.link(follower.link()).is_some());
        for follower in &mut self.followers {
            follower.advance(&mut self.source, context);
        }
        if self.followers.iter().any(Follower::is_being_served) {
            return;
        }
        self.source.transfers.clear();
        // A fleet may have a channel for each device. Such a channel seldom gets a second relay to share signatures with.
        if let [only] = &mut self.followers[..] {
            self.source.forget_offer();
            only.drop_signatures();
        }
    }

    pub(crate) fn follow(&mut self, link: LinkId, follow: Follow, context: &mut FeedContext) {
        if self.is_empty() && context.log.head.version().is_zero() {
            self.asked_by.clone_from(&follow.token);
        }
        let index = self.index_of(link).unwrap_or_else(|index| self.add(index, link, context));
        self.followers[index].take_follow(follow, &mut self.source, context);
    }

    pub(crate) fn unfollow(&mut self, id: LinkId, context: &mut FeedContext) {
        let Ok(index) = self.index_of(id) else { return };
        self.followers.remove(index).set_behind_since(None, context);
        if let Some(link) = context.relays.link_mut(id) {
            link.unfollow(&context.log.channel);
        }
    }

    /// Whether the link follows the channel, or should be sent it although no edge has asked.
    pub(crate) fn concerns(&self, id: LinkId, log: &Committed, relays: &Relays) -> bool {
        if self.is_followed_by(id) {
            return true;
        }
        let Some(link) = relays.link(id) else { return false };
        // A relay asks for all that it holds before it announces its edges. After that, a push overwrites nothing.
        link.has_announced_all()
            && log.head.exists()
            && link.limit().covers(&log.channel)
            && (log.head.record.public || link.keeps_warm(&log.channel))
    }

    /// Sends the channel if it concerns the link, and the relay lacks it or holds it under former signing keys.
    /// Returns whether a transfer is about to leave for that.
    pub(crate) fn bring_up_to_date(&mut self, link: LinkId, context: &mut FeedContext) -> bool {
        match self.index_of(link) {
            Ok(index) => self.followers[index].renew_signatures(context),
            Err(index) if self.concerns(link, context.log, context.relays) => {
                self.add(index, link, context);
                self.followers[index].push(&mut self.source, context);
                !context.is_withheld
            }
            Err(_) => false,
        }
    }

    /// Sends a snapshot to each relay that had diverged. Call it after a recovery.
    pub(crate) fn restart_diverged(&mut self, context: &mut FeedContext) {
        for follower in self.followers.iter_mut().filter(|follower| follower.diverged_at().is_some()) {
            follower.send_snapshot(&mut self.source, context);
        }
    }

    pub(crate) fn look_up(&self, link: LinkId, lookup: Lookup, context: &mut FeedContext) {
        let history = if self.has_diverged(link) { RelayHistory::Diverged } else { RelayHistory::Same };
        lookup::look_up(link, lookup, history, context);
    }

    /// Takes the result of a job that was started for the link `id`.
    pub(crate) fn take_prepared(&mut self, id: LinkId, prepared: Prepared, context: &mut FeedContext) {
        if let Some(link) = context.relays.link_mut(id) {
            link.end_job();
        }
        match prepared {
            Prepared::LookedUp { lookup, result } => lookup::reply(id, *lookup, result, context),
            Prepared::FellBack { request, fallback } => {
                context.outbox.send(id, Down::FellBack { request, fallback })
            }
            Prepared::Origin { ticket, follow, origin } => {
                if let Some(follower) =
                    self.followers.iter_mut().find(|follower| follower.awaits_origin(ticket))
                {
                    follower.take_origin(*follow, origin, &mut self.source, context);
                }
            }
            Prepared::Transfer { ticket, transfer } => {
                self.source.transfers.keep(ticket, &transfer);
                for follower in &mut self.followers {
                    follower.take_made(ticket, &transfer, context);
                }
            }
        }
    }

    fn add(&mut self, index: usize, id: LinkId, context: &mut FeedContext) -> usize {
        if let Some(link) = context.relays.link_mut(id) {
            link.follow(&context.log.channel);
        }
        let has_parent = context.relays.link(id).is_some_and(|link| link.parent().is_some());
        let fed_by = if has_parent { FedBy::Parent } else { FedBy::Center };
        self.followers.insert(index, Follower::new(id, fed_by, context.now.instant));
        index
    }

    /// The index of the link's follower, or else the index at which to insert one.
    fn index_of(&self, link: LinkId) -> Result<usize, usize> {
        self.followers.binary_search_by_key(&link, Follower::link)
    }

    fn follower(&self, link: LinkId) -> Option<&Follower> {
        self.index_of(link).ok().map(|index| &self.followers[index])
    }
}
