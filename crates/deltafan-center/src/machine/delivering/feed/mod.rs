//! The feed: keeping the relays' copies of one channel equal to what its log has committed.
//!
//! The center holds a position for each relay, never a queue. One transfer is in flight, and once it
//! is confirmed the next is the net difference to the newest state, however many versions that spans.
//! A relay below a parent gets its transfers there, and the feed only watches what it holds.

pub(crate) mod fallback;
mod follower;
mod lookup;
mod offer;
mod packer;
mod source;
mod supply;

use std::sync::Arc;
use std::time::Instant;

use deltafan_core::{TokenId, Version};
use deltafan_link::{Down, Follow, Lookup};
use smallvec::SmallVec;

use self::follower::Follower;
pub(crate) use self::packer::Packer;
use self::source::Source;
pub(crate) use self::supply::{Prepared, Supply};
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::log::Committed;

#[derive(Debug, Default)]
pub(crate) struct Feed {
    /// Sorted by link.
    followers: SmallVec<[Follower; 1]>,
    source: Source,
    /// The token of the first edge that asked, if that was before anything was published.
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
        self.place_of(link).is_ok()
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

    /// The link whose relay has the highest stable version of another history, and is not below a parent if that can be.
    pub(crate) fn furthest_diverged(&self) -> Option<LinkId> {
        self.followers
            .iter()
            .filter_map(|it| Some((it.diverged_at()?, !it.is_below(), it.link())))
            .max()
            .map(|(.., link)| link)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.followers.iter().filter_map(|follower| follower.deadline(&self.source)).min()
    }

    /// Marks what the relays hold as out of date.
    pub(crate) fn revise(&mut self) {
        self.source.revise();
    }

    /// Drops the followers whose links have ended, and sends the newest state to those that are ready for it.
    pub(crate) fn advance(&mut self, supply: &mut Supply) {
        self.followers.retain(|follower| supply.relays.link(follower.link()).is_some());
        self.followers.iter_mut().for_each(|follower| follower.advance(&mut self.source, supply));
        if !self.followers.iter().any(Follower::is_being_served) {
            self.source.drop_transfers();
        }
    }

    pub(crate) fn follow(&mut self, link: LinkId, follow: Follow, supply: &mut Supply) {
        if self.is_empty() && supply.log.head.version().is_zero() {
            self.asked_by.clone_from(&follow.token);
        }
        let place = self.place_of(link).unwrap_or_else(|place| self.add(place, link, supply));
        self.followers[place].take_follow(follow, &mut self.source, supply);
    }

    pub(crate) fn unfollow(&mut self, id: LinkId, supply: &mut Supply) {
        let Ok(place) = self.place_of(id) else { return };
        self.followers.remove(place).set_behind_since(None, supply);
        if let Some(link) = supply.relays.link_mut(id) {
            link.unfollow(&supply.log.channel);
        }
    }

    /// Whether the link follows the channel, or its relay wants that without an edge's asking.
    pub(crate) fn concerns(&self, id: LinkId, log: &Committed, relays: &Relays) -> bool {
        // Once it has announced its edges the relay has asked for all that it holds, so a push overwrites nothing.
        let link = relays.link(id).filter(|link| link.has_announced_all() && log.head.exists());
        let link = link.filter(|link| link.limit().covers(&log.channel));
        self.is_followed_by(id)
            || link.is_some_and(|link| log.head.record.public || link.keeps_warm(&log.channel))
    }

    /// Sends the channel if it concerns the link, whose relay lacks it or has it under former signing keys.
    /// Returns whether a transfer is about to leave for that.
    pub(crate) fn bring_up_to_date(&mut self, link: LinkId, supply: &mut Supply) -> bool {
        match self.place_of(link) {
            Ok(place) => self.followers[place].refresh(supply),
            Err(place) if self.concerns(link, supply.log, supply.relays) => {
                self.add(place, link, supply);
                self.followers[place].push(&mut self.source, supply);
                !supply.is_withheld
            }
            Err(_) => false,
        }
    }

    /// Follows a recovery.
    pub(crate) fn restart_diverged(&mut self, supply: &mut Supply) {
        for follower in self.followers.iter_mut().filter(|follower| follower.diverged_at().is_some()) {
            follower.send_snapshot(&mut self.source, supply);
        }
    }

    pub(crate) fn look_up(&self, link: LinkId, lookup: Lookup, supply: &mut Supply) {
        lookup::look_up(link, lookup, self.has_diverged(link), supply);
    }

    pub(crate) fn take_prepared(&mut self, id: LinkId, prepared: Prepared, supply: &mut Supply) {
        if let Some(link) = supply.relays.link_mut(id) {
            link.end_job();
        }
        match prepared {
            Prepared::LookedUp(lookup, outcome) => lookup::reply(id, *lookup, outcome, supply),
            Prepared::FellBack(request, fallback) => {
                supply.outbox.send(id, Down::FellBack { request, fallback })
            }
            Prepared::Origin { ticket, follow, origin } => {
                if let Some(follower) = self.followers.iter_mut().find(|it| it.awaits(ticket)) {
                    follower.take_origin(*follow, origin, &mut self.source, supply);
                }
            }
            Prepared::Transfer { ticket, transfer, offer } => {
                self.source.keep(ticket, &transfer);
                for follower in self.followers.iter_mut().filter(|it| it.awaits(ticket)) {
                    follower.send(transfer.copy(), Arc::clone(&offer), supply);
                }
            }
        }
    }

    fn add(&mut self, place: usize, id: LinkId, supply: &mut Supply) -> usize {
        if let Some(link) = supply.relays.link_mut(id) {
            link.follow(&supply.log.channel);
        }
        let is_below = supply.relays.link(id).is_some_and(|link| link.parent().is_some());
        self.followers.insert(place, Follower::new(id, is_below, supply.now.instant));
        place
    }

    fn place_of(&self, link: LinkId) -> Result<usize, usize> {
        self.followers.binary_search_by_key(&link, Follower::link)
    }

    fn follower(&self, link: LinkId) -> Option<&Follower> {
        self.place_of(link).ok().map(|place| &self.followers[place])
    }
}
