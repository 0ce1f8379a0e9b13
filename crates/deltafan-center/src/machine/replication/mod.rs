//! Keeping the relays' copies of a channel equal to the center's.
//!
//! The center holds a position for each relay, never a queue. One transfer is in flight, and once it
//! is confirmed the next is the net difference to the newest state, however many versions that spans.

mod follow;
mod offer;
mod recall;

use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_core::Version;
use deltafan_link::{Down, Follow};
use smallvec::SmallVec;

use self::offer::{Base, Offer};
use super::Job;
use super::channel::Channel;
use super::context::Context;
use super::job::Rows;
use super::relays::RelayId;
use crate::store::Scan;

/// Each transfer costs every relay a signature check, and no fleet takes updates faster than this anyway.
const TRANSFER_SPACING: Duration = Duration::from_millis(50);
/// A channel that has been quiet may send this many without that spacing.
const TRANSFERS_AT_ONCE: u32 = 25;

#[derive(Debug)]
enum Phase {
    /// The job with this ticket decides what comes next.
    Preparing(u64),
    Sent(Arc<Offer>),
    Holds(Arc<Offer>),
    /// Something failed, and its last message is taken up again at this time.
    Resting(Instant, Box<Follow>),
    /// It holds another history, with this stable version.
    Diverged(Version),
}

#[derive(Debug)]
struct Follower {
    relay: RelayId,
    phase: Phase,
    /// The newest version that it is known to hold.
    confirmed: Version,
    /// Whether the center started this, and the relay has not spoken of the channel yet.
    is_unasked: bool,
    /// Whether the last transfer did not come out.
    has_stumbled: bool,
    behind_since: Option<Instant>,
    /// When the offer in flight was first outdated.
    outdated_at: Option<Instant>,
    /// News waits until this, which each transfer moves on by [`TRANSFER_SPACING`].
    news_due_at: Instant,
}

impl Follower {
    fn fully_rested(now: Instant) -> Instant {
        now.checked_sub(TRANSFER_SPACING * TRANSFERS_AT_ONCE).unwrap_or(now)
    }

    /// Whether news may go now.
    fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = self.news_due_at <= now;
        if is_due {
            self.news_due_at = self.news_due_at.max(Self::fully_rested(now)) + TRANSFER_SPACING;
        }
        is_due
    }
}

#[derive(Debug, Default)]
pub(crate) struct Followers {
    list: SmallVec<[Follower; 1]>,
    offer: Option<Arc<Offer>>,
}

impl Followers {
    /// Marks what the relays hold as out of date.
    pub(crate) fn withdraw_offer(&mut self) {
        self.offer = None;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn includes(&self, relay: RelayId) -> bool {
        self.place_of(relay).is_some()
    }

    /// Whether the relay has been given `version` or a later one.
    pub(crate) fn has_confirmed(&self, relay: RelayId, version: Version) -> bool {
        self.place_of(relay).is_some_and(|place| self.list[place].confirmed >= version)
    }

    pub(crate) fn has_diverged(&self, relay: RelayId) -> bool {
        self.place_of(relay).is_some_and(|place| matches!(self.list[place].phase, Phase::Diverged(_)))
    }

    /// The relay with the highest stable version of another history.
    pub(crate) fn furthest_diverged(&self) -> Option<RelayId> {
        let diverged = self.list.iter().filter_map(|follower| match follower.phase {
            Phase::Diverged(version) => Some((version, follower.relay)),
            _ => None,
        });
        diverged.max().map(|(_, relay)| relay)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let waiting = self.list.iter().filter_map(|follower| match &follower.phase {
            Phase::Resting(until, _) => Some(*until),
            Phase::Holds(held) if !self.is_current(held) => Some(follower.news_due_at),
            _ => None,
        });
        waiting.min()
    }

    fn place_of(&self, relay: RelayId) -> Option<usize> {
        self.list.iter().position(|follower| follower.relay == relay)
    }

    fn is_current(&self, offer: &Arc<Offer>) -> bool {
        self.offer.as_ref().is_some_and(|current| Arc::ptr_eq(current, offer))
    }
}

impl Channel {
    /// Sends news to every relay that is ready for it.
    pub(crate) fn replicate(&mut self, context: &mut Context) {
        for place in 0..self.followers.list.len() {
            match &self.followers.list[place].phase {
                Phase::Holds(held) if !self.followers.is_current(held) => {
                    let held = Arc::clone(held);
                    if self.followers.list[place].take_turn(context.now.instant) {
                        let base = self.offer(context).base_after(&held);
                        self.transfer(place, base, context);
                    }
                }
                Phase::Sent(sent) if !self.followers.is_current(sent) => {
                    self.followers.list[place].outdated_at.get_or_insert(context.now.instant);
                }
                Phase::Resting(until, follow) if *until <= context.now.instant => {
                    self.start_from(place, (**follow).clone(), context);
                }
                _ => {}
            }
        }
    }

    /// Makes followers of the relays that want this channel whether or not an edge has asked.
    pub(crate) fn push_to_interested_relays(&mut self, context: &mut Context) {
        let interested = context.relays.iter().filter(|(_, relay)| {
            relay.link.as_ref().filter(|link| link.has_whole_picture()).is_some_and(|link| {
                self.head.record.public || link.warm.iter().any(|pattern| pattern.matches(&self.name, None))
            })
        });
        for relay in interested.map(|(id, _)| id).collect::<Vec<_>>() {
            self.push_to(relay, context);
        }
    }

    pub(crate) fn push_to(&mut self, relay: RelayId, context: &mut Context) {
        if !self.followers.includes(relay) {
            let place = self.add_follower(relay, context);
            self.followers.list[place].is_unasked = true;
            self.transfer(place, Base::default(), context);
        }
    }

    pub(crate) fn unfollow(&mut self, relay: RelayId, context: &mut Context) {
        let Some(place) = self.followers.place_of(relay) else { return };
        self.set_behind_since(place, None, context);
        self.followers.list.remove(place);
        if let Some(link) = &mut context.relays[relay].link {
            link.channels_followed -= 1;
        }
    }

    pub(crate) fn restart_diverged_followers(&mut self, context: &mut Context) {
        for place in 0..self.followers.list.len() {
            if matches!(self.followers.list[place].phase, Phase::Diverged(_)) {
                self.transfer(place, Base::default(), context);
            }
        }
    }

    fn add_follower(&mut self, relay: RelayId, context: &mut Context) -> usize {
        let known = &mut context.relays[relay];
        known.channels.insert(self.name.clone());
        if let Some(link) = &mut known.link {
            link.channels_followed += 1;
        }
        self.followers.list.push(Follower {
            relay,
            phase: Phase::Preparing(0),
            confirmed: Version::ZERO,
            is_unasked: false,
            has_stumbled: false,
            behind_since: None,
            outdated_at: None,
            news_due_at: Follower::fully_rested(context.now.instant),
        });
        self.followers.list.len() - 1
    }

    fn transfer(&mut self, place: usize, base: Base, context: &mut Context) {
        let offer = self.offer(context);
        if !offer.is_light_from(&base) {
            return self.transfer_by_job(place, None, move |_| base, context);
        }
        self.note_behind(place, context);
        context.send(self.followers.list[place].relay, Down::Transfer(offer.transfer_from(&base)));
        self.followers.list[place].phase = Phase::Sent(offer);
    }

    fn transfer_by_job(
        &mut self,
        place: usize,
        scan: Option<Scan>,
        find_base: impl FnOnce(Rows) -> Base + Send + 'static,
        context: &mut Context,
    ) {
        let offer = self.offer(context);
        self.note_behind(place, context);
        let work = move |rows| (offer.transfer_from(&find_base(rows)), offer);
        self.prepare(place, scan, work, context, |channel, place, (transfer, offer), context| {
            let follower = &mut channel.followers.list[place];
            context.send(follower.relay, Down::Transfer(transfer));
            follower.phase = Phase::Sent(offer);
        });
    }

    /// Runs `work` in a job, then `sequel`, unless the follower has left or started afresh by then.
    fn prepare<Made: Send + 'static>(
        &mut self,
        place: usize,
        scan: Option<Scan>,
        work: impl FnOnce(Rows) -> Made + Send + 'static,
        context: &mut Context,
        sequel: impl FnOnce(&mut Channel, usize, Made, &mut Context) + Send + 'static,
    ) {
        let ticket = context.serial();
        self.followers.list[place].phase = Phase::Preparing(ticket);
        context.start(Job::resuming(&self.name, scan, work, move |channel, made, context| {
            let is_waiting =
                |follower: &Follower| matches!(follower.phase, Phase::Preparing(own) if own == ticket);
            if let Some(place) = channel.followers.list.iter().position(is_waiting) {
                sequel(channel, place, made, context);
            }
        }));
    }

    fn note_behind(&mut self, place: usize, context: &mut Context) {
        let follower = &mut self.followers.list[place];
        follower.outdated_at = None;
        let since = follower.behind_since.unwrap_or(context.now.instant);
        self.set_behind_since(place, Some(since), context);
    }

    fn set_behind_since(&mut self, place: usize, since: Option<Instant>, context: &mut Context) {
        let follower = &mut self.followers.list[place];
        let before = std::mem::replace(&mut follower.behind_since, since);
        if let Some(link) = context.relays[follower.relay].link.as_mut().filter(|_| before != since) {
            if let Some(before) = before {
                link.behind.remove(&(before, self.name.clone()));
            }
            link.behind.extend(since.map(|since| (since, self.name.clone())));
        }
    }
}
