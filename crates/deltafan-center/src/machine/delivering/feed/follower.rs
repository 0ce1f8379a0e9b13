//! One relay's copy of a channel, and the transfer that is on its way there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::Refusal;
use deltafan_core::{SignedPosition, Version};
use deltafan_link::{Down, Follow, Transfer};

use super::offer::{Base, BaseKey, Offer, position_of};
use super::source::{SharedTransfer, Source};
use super::supply::{Prepared, Supply};
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::Origin;
use crate::machine::running::work::{JobKind, Work};

/// Each transfer costs every relay a signature check, and no fleet takes updates faster than this anyway.
const TRANSFER_SPACING: Duration = Duration::from_millis(50);
/// A channel that has been quiet may send this many without that spacing.
const TRANSFERS_AT_ONCE: u32 = 25;
const REST: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Phase {
    /// The job with this ticket decides what comes next.
    Preparing(u32),
    Sent(Arc<Offer>),
    Holds(Arc<Offer>),
    /// The relay gets its transfers from its parent.
    Watched,
    /// Something failed, and the relay's last message is taken up again at this time.
    Resting(Instant, Box<Follow>),
    /// The channel is withheld, and the relay's last message is taken up again once it is not.
    Waiting(Box<Follow>),
    /// The relay holds another history, with this stable version.
    Diverged(Version),
}

#[derive(Debug)]
pub(super) struct Follower {
    link: LinkId,
    /// Whether the relay hangs from a parent.
    is_below: bool,
    phase: Phase,
    /// The newest version that the relay is known to hold.
    confirmed: Version,
    /// Whether the center started this, and the relay has not spoken of the channel yet.
    is_unasked: bool,
    last_transfer_failed: bool,
    /// Whether the next transfer is due even if only the signing keys have changed.
    needs_new_signatures: bool,
    behind_since: Option<Instant>,
    /// When the offer in flight was first outdated.
    outdated_at: Option<Instant>,
    /// The next change waits until this, which each transfer moves on by [`TRANSFER_SPACING`].
    next_transfer_at: Instant,
}

fn fully_rested(now: Instant) -> Instant {
    now.checked_sub(TRANSFER_SPACING * TRANSFERS_AT_ONCE).unwrap_or(now)
}

impl Follower {
    pub(super) fn new(link: LinkId, is_below: bool, now: Instant) -> Self {
        Self {
            link,
            is_below,
            phase: Phase::Preparing(0),
            confirmed: Version::ZERO,
            is_unasked: false,
            last_transfer_failed: false,
            needs_new_signatures: false,
            behind_since: None,
            outdated_at: None,
            next_transfer_at: fully_rested(now),
        }
    }

    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    pub(super) fn is_below(&self) -> bool {
        self.is_below
    }

    pub(super) fn confirmed(&self) -> Version {
        self.confirmed
    }

    /// The relay's stable version, if that is from another history.
    pub(super) fn diverged_at(&self) -> Option<Version> {
        if let Phase::Diverged(version) = self.phase { Some(version) } else { None }
    }

    pub(super) fn deadline(&self, source: &Source) -> Option<Instant> {
        match &self.phase {
            Phase::Resting(until, _) => Some(*until),
            Phase::Holds(held) if self.is_outdated(held, source) => Some(self.next_transfer_at),
            _ => None,
        }
    }

    /// Sends the newest offer if the relay is ready for it.
    pub(super) fn advance(&mut self, source: &mut Source, supply: &mut Supply) {
        let now = supply.now.instant;
        match &self.phase {
            Phase::Holds(held) if self.is_outdated(held, source) && self.next_transfer_at <= now => {
                self.next_transfer_at = self.next_transfer_at.max(fully_rested(now)) + TRANSFER_SPACING;
                let base = source.offer(supply).base_after(held);
                self.transfer_from(base, JobKind::Write, source, supply);
            }
            Phase::Sent(sent) if self.is_outdated(sent, source) => drop(self.outdated_at.get_or_insert(now)),
            Phase::Watched if self.behind_since.is_none() => self.watch(self.confirmed, supply),
            Phase::Resting(until, follow) if *until <= now => {
                self.start_from((**follow).clone(), source, supply)
            }
            Phase::Waiting(follow) if !supply.is_withheld => {
                self.start_from((**follow).clone(), source, supply)
            }
            _ => {}
        }
    }

    pub(super) fn push(&mut self, source: &mut Source, supply: &mut Supply) {
        if supply.is_withheld && !self.is_below {
            return self.wait(holding_nothing(supply));
        }
        self.is_unasked = true;
        if self.is_below {
            supply.outbox.send(self.link, Down::Suggest(supply.log.channel.clone()));
        }
        self.send_snapshot(source, supply);
    }

    /// Has the relay sent signatures by the present keys. Returns whether that is its very next transfer.
    pub(super) fn refresh(&mut self, supply: &Supply) -> bool {
        match &self.phase {
            Phase::Sent(offer) | Phase::Holds(offer) if offer.is_signed_by(supply.signer) => return false,
            _ => self.needs_new_signatures = true,
        }
        matches!(self.phase, Phase::Holds(_))
    }

    pub(super) fn take_follow(&mut self, follow: Follow, source: &mut Source, supply: &mut Supply) {
        let was_unasked = std::mem::take(&mut self.is_unasked);
        match &self.phase {
            _ if self.is_below => self.start_from(follow, source, supply),
            Phase::Sent(offer) if follow.confirms && offer.is_confirmed_by(&follow) => {
                (self.confirmed, self.last_transfer_failed) = (offer.newest_version(), false);
                self.phase = Phase::Holds(Arc::clone(offer));
                self.set_behind_since(self.outdated_at, supply);
            }
            Phase::Holds(offer) if follow.confirms && offer.is_confirmed_by(&follow) => {}
            // The relay asked for the channel while the center's own snapshot of it was on its way.
            _ if was_unasked && !follow.confirms && follow.stable.is_none() => {}
            // A relay that refuses every transfer must not be sent them in a tight loop.
            _ if follow.confirms && std::mem::replace(&mut self.last_transfer_failed, true) => {
                self.rest(follow, supply)
            }
            _ => self.start_from(follow, source, supply),
        }
    }

    pub(super) fn awaits(&self, ticket: u32) -> bool {
        matches!(self.phase, Phase::Preparing(awaited) if awaited == ticket)
    }

    /// Whether a transfer is being made for the relay, or is on its way.
    pub(super) fn is_being_served(&self) -> bool {
        matches!(self.phase, Phase::Preparing(_) | Phase::Sent(_))
    }

    pub(super) fn send(&mut self, transfer: Transfer, offer: Arc<Offer>, supply: &mut Supply) {
        supply.outbox.send(self.link, Down::Transfer(transfer));
        self.phase = Phase::Sent(offer);
    }

    /// Takes the origin of the stable version that the relay follows from.
    pub(super) fn take_origin(
        &mut self,
        follow: Follow,
        origin: Result<Origin, Refusal>,
        source: &mut Source,
        supply: &mut Supply,
    ) {
        match origin {
            Ok(Origin::Foreign) if follow.stable.iter().any(|it| shows_divergence(it, supply)) => {
                self.park_diverged(&follow, supply);
            }
            Ok(_) if supply.is_withheld => self.wait(follow),
            Ok(Origin::Ours) if self.is_below => self.watch(newest_in(&follow), supply),
            Ok(_) => self.send_snapshot(source, supply),
            Err(_) => self.rest(follow, supply),
        }
    }

    pub(super) fn send_snapshot(&mut self, source: &mut Source, supply: &mut Supply) {
        if self.is_below {
            return self.watch(Version::ZERO, supply);
        }
        self.transfer_from(Base::default(), JobKind::CatchUp, source, supply);
    }

    pub(super) fn set_behind_since(&mut self, since: Option<Instant>, supply: &mut Supply) {
        let before = std::mem::replace(&mut self.behind_since, since);
        if let Some(link) = supply.relays.link_mut(self.link).filter(|_| before != since) {
            link.move_behind(&supply.log.channel, before, since);
        }
    }

    /// Notes the newest version that a relay below a parent holds. It is behind since the next was published.
    fn watch(&mut self, held: Version, supply: &mut Supply) {
        (self.phase, self.confirmed) = (Phase::Watched, held);
        let (log, now) = (supply.log, supply.now);
        let next_at = held.checked_add(1).and_then(|next| log.history.published_at(next));
        let next_at = next_at.and_then(|at| now.instant.checked_sub(now.wall_ms().since(at)));
        let since = self.behind_since.unwrap_or(now.instant).max(next_at.unwrap_or(now.instant));
        self.set_behind_since((held < log.head.version()).then_some(since), supply);
    }

    fn is_outdated(&self, offer: &Offer, source: &Source) -> bool {
        self.needs_new_signatures || offer.revision() != source.revision()
    }

    /// Finds where to start from, given what the relay says that it holds.
    fn start_from(&mut self, follow: Follow, source: &mut Source, supply: &mut Supply) {
        self.confirmed = Version::ZERO;
        if !supply.has_room_for_job(self.link) {
            return self.rest(follow, supply);
        }
        let log = supply.log;
        let is_foreign = |it: &&SignedPosition| {
            matches!(log.origin_of(it.position).run_if_light(), Ok(Ok(Origin::Foreign)))
        };
        if follow
            .candidate
            .iter()
            .chain(&follow.stable)
            .filter(is_foreign)
            .any(|it| shows_divergence(it, supply))
        {
            return self.park_diverged(&follow, supply);
        }
        let Some(stable) = position_of(follow.stable.as_ref()) else {
            return if supply.is_withheld { self.wait(follow) } else { self.send_snapshot(source, supply) };
        };
        match log.origin_of(stable).run_if_light() {
            Ok(_) if supply.is_withheld => self.wait(follow),
            Ok(Ok(Origin::Ours)) if self.is_below => self.watch(newest_in(&follow), supply),
            Ok(Ok(Origin::Ours)) if !follow.snapshot => {
                self.catch_up(stable.version, &follow, source, supply)
            }
            Ok(_) => self.send_snapshot(source, supply),
            Err(reading) => {
                let (ticket, follow) = (self.wait_for(source.issue_ticket(None)), Box::new(follow));
                let work = reading.map(move |origin| Prepared::Origin { ticket, follow, origin });
                supply.start(self.link, JobKind::CatchUp, work);
            }
        }
    }

    /// Sends the difference from `version`, which history holds, or a snapshot where that is cheaper.
    fn catch_up(&mut self, version: Version, follow: &Follow, source: &mut Source, supply: &mut Supply) {
        // A relay that is fetching blobs follows again every second, and serves this version meanwhile.
        self.confirmed = version;
        let (offer, candidate) = (source.offer(supply), position_of(follow.candidate.as_ref()));
        let wanted = offer.stable_position();
        if wanted == position_of(follow.stable.as_ref()) || wanted == candidate {
            self.transfer_from(offer.own_base(candidate), JobKind::CatchUp, source, supply);
        } else if let Some(rewind) = supply.log.worthwhile_rewind_to(version) {
            let base = Work::reading(rewind.scan(), move |rows| {
                let content = rows.and_then(|rows| rewind.content(&rows));
                content.map(|content| Base::rebuilt(version, content, candidate)).unwrap_or_default()
            });
            self.begin_transfer(supply);
            self.share_transfer((version, candidate), base, JobKind::CatchUp, source, supply);
        } else {
            self.send_snapshot(source, supply);
        }
    }

    fn transfer_from(&mut self, base: Base, kind: JobKind, source: &mut Source, supply: &mut Supply) {
        let offer = source.offer(supply);
        self.begin_transfer(supply);
        match offer.light_transfer_from(&base) {
            Some(transfer) => self.send(transfer, offer, supply),
            None => self.share_transfer(base.key(), Work::new(|| base), kind, source, supply),
        }
    }

    fn begin_transfer(&mut self, supply: &mut Supply) {
        (self.outdated_at, self.needs_new_signatures) = (None, false);
        self.set_behind_since(self.behind_since.or(Some(supply.now.instant)), supply);
    }

    /// Starts a job for the transfer, unless another follower with the same base has.
    fn share_transfer(
        &mut self,
        key: BaseKey,
        base: Work<Base>,
        kind: JobKind,
        source: &mut Source,
        supply: &mut Supply,
    ) {
        let offer = source.offer(supply);
        match source.transfer_from(key) {
            Some(SharedTransfer { made: Some(made), .. }) => self.send(made.copy(), offer, supply),
            Some(shared) => _ = self.wait_for(shared.ticket),
            None => {
                let (ticket, packer) = (self.wait_for(source.issue_ticket(Some(key))), supply.packer.clone());
                let prepare = move |base| {
                    let transfer = Arc::new(offer.transfer_from(&base, &packer));
                    Prepared::Transfer { ticket, transfer, offer }
                };
                supply.start(self.link, kind, base.map(prepare));
            }
        }
    }

    fn wait_for(&mut self, ticket: u32) -> u32 {
        self.phase = Phase::Preparing(ticket);
        ticket
    }

    fn wait(&mut self, follow: Follow) {
        self.phase = Phase::Waiting(Box::new(follow));
    }

    fn rest(&mut self, follow: Follow, supply: &Supply) {
        self.phase = Phase::Resting(supply.now.after(REST), Box::new(follow));
    }

    fn park_diverged(&mut self, follow: &Follow, supply: &mut Supply) {
        self.set_behind_since(None, supply);
        self.phase = Phase::Diverged(position_of(follow.stable.as_ref()).unwrap_or_default().version);
        supply.outbox.send(self.link, Down::Diverged(supply.log.channel.clone()));
    }
}

/// What a relay would say that lacks the channel.
fn holding_nothing(supply: &Supply) -> Follow {
    Follow {
        channel: supply.log.channel.clone(),
        confirms: false,
        stable: None,
        candidate: None,
        snapshot: false,
        token: None,
        safeguards: None,
    }
}

fn newest_in(follow: &Follow) -> Version {
    position_of(follow.candidate.as_ref().or(follow.stable.as_ref())).unwrap_or_default().version
}

/// Notes a position that the center's history lacks, if the center did sign it and no recovery has passed it.
fn shows_divergence(foreign: &SignedPosition, supply: &mut Supply) -> bool {
    supply.signer.has_signed(&supply.log.channel, foreign) && supply.note_foreign(foreign.position.version)
}
