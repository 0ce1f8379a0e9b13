//! One relay that follows a channel at the center.
//!
//! [`FollowerState`] has the rules that every sender shares. This file adds what only the center does: it finds the
//! relay's position in the log, spaces transfers out, measures lag, and watches the relays that a parent feeds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::Refusal;
use deltafan_core::{SignedPosition, Version};
use deltafan_link::feed::{FollowerState, Heads, Heard, Offer as _, Start, Step, Ticket};
use deltafan_link::{Down, Follow};

use super::context::{FeedContext, Prepared};
use super::offer::{Base, MadeTransfer, Offer};
use super::source::Source;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::Origin;
use crate::machine::running::work::{JobKind, Work};

/// The least time between two transfers of a busy channel. Each transfer costs every relay a signature check, and no
/// fleet takes updates faster than this anyway.
const TRANSFER_SPACING: Duration = Duration::from_millis(50);
/// A channel that has been quiet may send this many transfers without that spacing.
const TRANSFERS_AT_ONCE: u32 = 25;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Who sends a relay its transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FedBy {
    Center,
    Parent,
}

/// Why the center is sending a relay nothing.
#[derive(Debug)]
enum Wait {
    /// The follower has only just been added.
    New,
    /// The job with this ticket reads the store, to learn whether the relay's position is in the center's history.
    Checking(Ticket),
    /// The relay gets its transfers from its parent, and the center only watches what it holds.
    Watched,
    /// Something failed. The relay's last message is handled again after a pause.
    Paused { until: Instant, follow: Box<Follow> },
    /// The channel is withheld. The relay's last message is handled again once it no longer is.
    Withheld(Box<Follow>),
    /// The relay holds another history, with this stable version.
    Diverged(Version),
}

#[derive(Debug)]
pub(super) struct Follower {
    link: LinkId,
    fed_by: FedBy,
    state: FollowerState<Offer, Wait>,
    /// The newest version that the relay is known to hold.
    confirmed: Version,
    /// Whether the center pushed the channel, and the relay has not mentioned it yet.
    is_unasked: bool,
    last_transfer_failed: bool,
    /// Whether the next transfer is due even if only the signing keys have changed.
    needs_new_signatures: bool,
    /// Since when the relay has lacked a change. This gives its lag.
    behind_since: Option<Instant>,
    /// When the channel first changed after the transfer in flight was sent.
    outdated_at: Option<Instant>,
    /// The next change waits until this time. Each transfer moves it on by [`TRANSFER_SPACING`].
    next_transfer_at: Instant,
}

impl Follower {
    pub(super) fn new(link: LinkId, fed_by: FedBy, now: Instant) -> Self {
        Self {
            link,
            fed_by,
            state: FollowerState::Waiting(Wait::New),
            confirmed: Version::ZERO,
            is_unasked: false,
            last_transfer_failed: false,
            needs_new_signatures: false,
            behind_since: None,
            outdated_at: None,
            next_transfer_at: start_of_full_burst(now),
        }
    }

    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    pub(super) fn is_below_a_parent(&self) -> bool {
        self.fed_by == FedBy::Parent
    }

    pub(super) fn confirmed(&self) -> Version {
        self.confirmed
    }

    /// The relay's stable version, if that is from another history.
    pub(super) fn diverged_at(&self) -> Option<Version> {
        match self.state {
            FollowerState::Waiting(Wait::Diverged(version)) => Some(version),
            _ => None,
        }
    }

    /// Whether a job is running for the relay, or a transfer is on its way there.
    pub(super) fn is_being_served(&self) -> bool {
        self.state.is_being_served() || matches!(self.state, FollowerState::Waiting(Wait::Checking(_)))
    }

    /// Whether the relay waits for the origin check with this ticket.
    pub(super) fn awaits_origin(&self, ticket: Ticket) -> bool {
        matches!(self.state, FollowerState::Waiting(Wait::Checking(awaited)) if awaited == ticket)
    }

    pub(super) fn deadline(&self, source: &Source) -> Option<Instant> {
        match &self.state {
            FollowerState::Waiting(Wait::Paused { until, .. }) => Some(*until),
            FollowerState::Holds(held) if self.is_outdated(held, source) => Some(self.next_transfer_at),
            _ => None,
        }
    }

    /// Does what is due, such as sending the newest offer to a relay that is ready for it.
    pub(super) fn advance(&mut self, source: &mut Source, context: &mut FeedContext) {
        let now = context.now.instant;
        match &self.state {
            FollowerState::Holds(held) if self.is_outdated(held, source) && self.next_transfer_at <= now => {
                let offer = source.offer(context);
                let start = self.state.next_start(&offer).unwrap_or(Start::SNAPSHOT);
                let base = offer.stable_as_base(start).or_else(|| held.stable_as_base(start));
                self.next_transfer_at =
                    self.next_transfer_at.max(start_of_full_burst(now)) + TRANSFER_SPACING;
                self.send_from(base.unwrap_or_else(Base::nothing), JobKind::Write, source, context);
            }
            FollowerState::Sent(sent) if self.is_outdated(sent, source) => {
                self.outdated_at.get_or_insert(now);
            }
            FollowerState::Waiting(Wait::Watched) if self.behind_since.is_none() => {
                self.watch(self.confirmed, context);
            }
            FollowerState::Waiting(Wait::Paused { until, follow }) if *until <= now => {
                self.place(Follow::clone(follow), source, context);
            }
            FollowerState::Waiting(Wait::Withheld(follow)) if !context.is_withheld => {
                self.place(Follow::clone(follow), source, context);
            }
            _ => {}
        }
    }

    /// Frees the signatures of the offer that the relay has confirmed, if nobody else may need them.
    pub(super) fn drop_signatures(&mut self) {
        if let FollowerState::Holds(held) = &mut self.state
            && let Some(held) = Arc::get_mut(held)
        {
            held.drop_signatures();
        }
    }

    /// Sends the channel to a relay that has not asked for it. A relay below a parent is told to ask that parent.
    pub(super) fn push(&mut self, source: &mut Source, context: &mut FeedContext) {
        if context.is_withheld && !self.is_below_a_parent() {
            return self.withhold(follow_from_nothing(context));
        }
        self.is_unasked = true;
        if self.is_below_a_parent() {
            context.outbox.send(self.link, Down::Suggest(context.log.channel.clone()));
        }
        self.send_snapshot(source, context);
    }

    /// Makes a transfer due if the relay's signatures are by former keys. Returns whether the relay is ready for it.
    pub(super) fn renew_signatures(&mut self, context: &FeedContext) -> bool {
        if let FollowerState::Sent(offer) | FollowerState::Holds(offer) = &self.state
            && offer.is_signed_by(context.signer)
        {
            return false;
        }
        self.needs_new_signatures = true;
        self.state.held().is_some()
    }

    /// Takes the relay's word for what it holds.
    pub(super) fn take_follow(&mut self, follow: Follow, source: &mut Source, context: &mut FeedContext) {
        let was_unasked = std::mem::take(&mut self.is_unasked);
        if self.is_below_a_parent() {
            return self.place(follow, source, context);
        }
        match self.state.hear(&follow) {
            Heard::Confirmed => {
                self.confirmed = Heads::of(&follow).newest_version();
                self.last_transfer_failed = false;
                self.set_behind_since(self.outdated_at, context);
            }
            Heard::Repeated => {}
            // The relay asked for the channel while the center's own snapshot of it was on its way.
            Heard::Unplaced if was_unasked && !follow.confirms && follow.stable.is_none() => {}
            // The relay replied to a transfer and did not take it. If it refuses every transfer, it must not be sent
            // them in a tight loop.
            Heard::Unplaced if follow.confirms && self.last_transfer_failed => self.pause(follow, context),
            Heard::Unplaced => {
                self.last_transfer_failed |= follow.confirms;
                self.place(follow, source, context);
            }
        }
    }

    /// Sends the transfer that a job has made, if the relay waits for that job.
    pub(super) fn take_made(&mut self, ticket: Ticket, transfer: &MadeTransfer, context: &mut FeedContext) {
        if self.state.take_made(ticket) {
            context.outbox.send(self.link, Down::Transfer(transfer.copy()));
        }
    }

    /// Takes what the store said of the stable position in `follow`.
    pub(super) fn take_origin(
        &mut self,
        follow: Follow,
        origin: Result<Origin, Refusal>,
        source: &mut Source,
        context: &mut FeedContext,
    ) {
        match origin {
            Ok(Origin::Foreign) if follow.stable.iter().any(|stable| note_divergence(stable, context)) => {
                self.mark_diverged(&follow, context);
            }
            Ok(_) if context.is_withheld => self.withhold(follow),
            Ok(Origin::Ours) if self.is_below_a_parent() => {
                self.watch(Heads::of(&follow).newest_version(), context);
            }
            Ok(_) => self.send_snapshot(source, context),
            Err(_) => self.pause(follow, context),
        }
    }

    pub(super) fn send_snapshot(&mut self, source: &mut Source, context: &mut FeedContext) {
        match self.fed_by {
            FedBy::Parent => self.watch(Version::ZERO, context),
            FedBy::Center => self.send_from(Base::nothing(), JobKind::CatchUp, source, context),
        }
    }

    /// Sets since when the relay has lacked a change, here and in the link's index of its lagging channels.
    pub(super) fn set_behind_since(&mut self, since: Option<Instant>, context: &mut FeedContext) {
        let before = std::mem::replace(&mut self.behind_since, since);
        if before != since
            && let Some(link) = context.relays.link_mut(self.link)
        {
            link.move_behind(&context.log.channel, before, since);
        }
    }

    fn is_outdated(&self, offer: &Offer, source: &Source) -> bool {
        self.needs_new_signatures || offer.revision() != source.revision()
    }

    /// Finds the relay's position in the log, and serves the relay from there.
    fn place(&mut self, follow: Follow, source: &mut Source, context: &mut FeedContext) {
        self.confirmed = Version::ZERO;
        if !context.has_room_for_job(self.link) {
            return self.pause(follow, context);
        }
        let log = context.log;
        for signed in follow.candidate.iter().chain(&follow.stable) {
            let is_foreign = matches!(log.origin_of(signed.position).run_if_light(), Ok(Ok(Origin::Foreign)));
            if is_foreign && note_divergence(signed, context) {
                return self.mark_diverged(&follow, context);
            }
        }
        let held = Heads::of(&follow);
        let origin = match held.stable.map(|stable| log.origin_of(stable).run_if_light()) {
            Some(Err(store_read)) => return self.check_origin(follow, store_read, source, context),
            Some(Ok(origin)) => origin.ok(),
            None => None,
        };
        match origin {
            _ if context.is_withheld => self.withhold(follow),
            Some(Origin::Ours) if self.is_below_a_parent() => self.watch(held.newest_version(), context),
            Some(Origin::Ours) if !follow.snapshot => self.catch_up(held, source, context),
            _ => self.send_snapshot(source, context),
        }
    }

    /// Starts a job that asks the store about a position which is too old for the history in memory.
    fn check_origin(
        &mut self,
        follow: Follow,
        store_read: Work<Result<Origin, Refusal>>,
        source: &mut Source,
        context: &mut FeedContext,
    ) {
        let ticket = source.tickets.issue();
        self.state = FollowerState::Waiting(Wait::Checking(ticket));
        let follow = Box::new(follow);
        let work = store_read.map(move |origin| Prepared::Origin { ticket, follow, origin });
        context.start(self.link, JobKind::CatchUp, work);
    }

    /// Sends the difference from `held`, which is in the center's history, or a snapshot if that is cheaper.
    fn catch_up(&mut self, held: Heads, source: &mut Source, context: &mut FeedContext) {
        // A relay that is fetching blobs follows again every second, and serves its stable version meanwhile.
        self.confirmed = held.stable.unwrap_or_default().version;
        let offer = source.offer(context);
        let start = Start::between(held, offer.heads());
        if let Some(base) = offer.stable_as_base(start) {
            self.send_from(base, JobKind::CatchUp, source, context);
        } else if let Some(rewind) = context.log.worthwhile_rewind_to(start.base_version()) {
            let rebuild = Work::reading(rewind.scan(), move |rows| {
                let content = rows.and_then(|rows| rewind.content(&rows));
                content.map_or_else(|_| Base::nothing(), |content| Base::rebuilt(start, content))
            });
            self.begin_transfer(context);
            self.send_by_job(start, rebuild, JobKind::CatchUp, source, context);
        } else {
            self.send_snapshot(source, context);
        }
    }

    /// Sends the newest offer as a difference from `base`. A small transfer leaves at once, and a large one takes a
    /// job.
    fn send_from(&mut self, base: Base, kind: JobKind, source: &mut Source, context: &mut FeedContext) {
        let offer = source.offer(context);
        self.begin_transfer(context);
        match offer.light_transfer_from(&base) {
            Some(transfer) => {
                context.outbox.send(self.link, Down::Transfer(transfer));
                self.state = FollowerState::Sent(offer);
            }
            None => self.send_by_job(base.start(), Work::new(|| base), kind, source, context),
        }
    }

    fn begin_transfer(&mut self, context: &mut FeedContext) {
        self.outdated_at = None;
        self.needs_new_signatures = false;
        self.set_behind_since(self.behind_since.or(Some(context.now.instant)), context);
    }

    /// Starts a job for the transfer, unless another follower with the same start has done so.
    fn send_by_job(
        &mut self,
        start: Start,
        find_base: Work<Base>,
        kind: JobKind,
        source: &mut Source,
        context: &mut FeedContext,
    ) {
        let offer = source.offer(context);
        match self.state.serve(Arc::clone(&offer), start, &mut source.transfers, &mut source.tickets) {
            Step::Send(transfer) => context.outbox.send(self.link, Down::Transfer(transfer.copy())),
            Step::Wait => {}
            Step::Make(ticket) => {
                let packer = context.packer.clone();
                let work = find_base.map(move |base| {
                    let transfer = Arc::new(offer.transfer_from(&base, &packer));
                    Prepared::Transfer { ticket, transfer }
                });
                context.start(self.link, kind, work);
            }
        }
    }

    /// Notes the newest version that a relay below a parent holds. The relay has been behind since the version after
    /// that one was published.
    fn watch(&mut self, held: Version, context: &mut FeedContext) {
        self.state = FollowerState::Waiting(Wait::Watched);
        self.confirmed = held;
        let now = context.now;
        let next_published_at = held
            .checked_add(1)
            .and_then(|next| context.log.history.published_at(next))
            .and_then(|published_at| now.instant.checked_sub(now.wall_ms().since(published_at)));
        let since = self.behind_since.unwrap_or(now.instant).max(next_published_at.unwrap_or(now.instant));
        let is_behind = held < context.log.head.version();
        self.set_behind_since(is_behind.then_some(since), context);
    }

    fn withhold(&mut self, follow: Follow) {
        self.state = FollowerState::Waiting(Wait::Withheld(Box::new(follow)));
    }

    fn pause(&mut self, follow: Follow, context: &FeedContext) {
        let until = context.now.after(PAUSE_AFTER_FAILURE);
        self.state = FollowerState::Waiting(Wait::Paused { until, follow: Box::new(follow) });
    }

    fn mark_diverged(&mut self, follow: &Follow, context: &mut FeedContext) {
        self.set_behind_since(None, context);
        let stable = Heads::of(follow).stable.unwrap_or_default();
        self.state = FollowerState::Waiting(Wait::Diverged(stable.version));
        context.outbox.send(self.link, Down::Diverged(context.log.channel.clone()));
    }
}

/// The value of [`Follower::next_transfer_at`] that allows [`TRANSFERS_AT_ONCE`] transfers now.
fn start_of_full_burst(now: Instant) -> Instant {
    now.checked_sub(TRANSFER_SPACING * TRANSFERS_AT_ONCE).unwrap_or(now)
}

/// The message that a relay would send if it asked for the channel and held nothing of it.
fn follow_from_nothing(context: &FeedContext) -> Follow {
    Follow {
        channel: context.log.channel.clone(),
        confirms: false,
        stable: None,
        candidate: None,
        snapshot: false,
        token: None,
        safeguards: None,
    }
}

/// Takes a position that the center's history lacks. It shows a divergence if the center did sign it, and no recovery
/// has dealt with it. If so, this notes the divergence and returns true.
fn note_divergence(foreign: &SignedPosition, context: &mut FeedContext) -> bool {
    context.signer.has_signed(&context.log.channel, foreign) && context.note_foreign(foreign.position.version)
}
