//! One subscriber's place in one channel, and what follows from it.

use std::{sync::Arc, time::Instant};

use deltafan_core::{
    ChannelName, Position, Version,
    protocol::{Answer, Subscribe},
};

use super::{
    Context, Delivery, Difference, EdgeError, Identity, Link, Notice,
    audience::{AudienceId, Membership},
    expiries,
    pace::{Covers, Pace},
    resume::{Placement, ResumePoint},
    slot_table::SlotId,
};
use crate::replication::{ChannelView, Edition};

/// What a subscriber holds of the channel.
#[derive(Debug)]
pub(super) enum Holding {
    /// What it says that it holds, which the relay has not yet found in the channel's history.
    Unplaced(Box<ResumePoint>),
    /// What it was last sent, or was found to hold; `None` for nothing.
    Placed(Option<Arc<Edition>>),
}

/// A subscription keeps a position and no queue, so it is sent one net difference however much was published.
#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) audience: AudienceId,
    /// Its key among the audience's members.
    pub(super) place: usize,
    /// `None` for an observer.
    pub(super) slot: Option<SlotId>,
    pub(super) holding: Holding,
    /// The id of an audit that the subscriber has yet to be told of.
    pub(super) audit_due: Option<u64>,
    /// It has been told that the relay has lost the center.
    pub(super) told_stale: bool,
    /// It was sent an update, and its answer is expected.
    pub(super) awaited: bool,
    /// An update is being held back. The edge is slow to answer, or the canaries go first, or the update may
    /// bring an expired message.
    pub(super) held: bool,
    /// See [`Audience::wait_for_view`](super::audience::Audience::wait_for_view).
    pub(super) listed_for: u64,
    pace: Pace,
    /// It has been sent its first update or `current`.
    greeted: bool,
    told_deleted: bool,
    /// Answers below this version are dropped, because the edge held wrong content when it gave them.
    void_below: Version,
}

impl Subscription {
    pub(super) fn new(
        membership: Membership,
        slot: Option<SlotId>,
        subscribe: Subscribe,
        now: Instant,
    ) -> Self {
        Self {
            audience: membership.audience,
            place: membership.place,
            slot,
            holding: Holding::Unplaced(Box::new(ResumePoint::new(subscribe))),
            audit_due: None,
            told_stale: false,
            awaited: false,
            held: false,
            listed_for: 0,
            pace: Pace::new(now),
            greeted: false,
            told_deleted: false,
            void_below: Version::ZERO,
        }
    }

    /// Starts again from another position. A pending audit stays due, and the subscriber is not told twice
    /// that the relay is stale.
    pub(super) fn restart(
        &mut self,
        slot: Option<SlotId>,
        subscribe: Subscribe,
        context: &mut Context,
        now: Instant,
    ) {
        self.stop_awaiting(context);
        let membership = Membership { audience: self.audience, place: self.place };
        *self = Self {
            audit_due: self.audit_due,
            told_stale: self.told_stale,
            ..Self::new(membership, slot, subscribe, now)
        };
    }

    /// The version that the subscriber came with, or was last sent.
    pub(super) fn version(&self) -> Version {
        match &self.holding {
            Holding::Unplaced(resume) => resume.subscribe.version,
            Holding::Placed(held) => held.as_ref().map_or(Version::ZERO, |held| held.version()),
        }
    }

    /// The next thing to send, which counts as sent.
    pub(super) fn next(&mut self, who: &Identity, context: &mut Context, now: Instant) -> Option<Delivery> {
        if matches!(self.holding, Holding::Unplaced(_)) {
            if context.audiences[self.audience].awaits_replication() {
                return None;
            }
            if let Some(error) = self.place(who, context, now) {
                return Some(error);
            }
        }
        self.next_update(who, context, now).map(Delivery::Update).or_else(|| self.next_notice(who, context))
    }

    pub(super) fn handle_answer(&mut self, answer: Answer, context: &mut Context, now: Instant) {
        let Some(slot) = self.slot else { return };
        match &mut self.holding {
            Holding::Unplaced(resume) => return resume.hold_answer(answer),
            Holding::Placed(_) if answer.version() < self.void_below => return,
            Holding::Placed(_) if matches!(answer, Answer::Results { .. }) => {}
            Holding::Placed(held) => {
                let is_to_newest = held.as_ref().is_none_or(|held| answer.version() >= held.version());
                if is_to_newest {
                    self.pace.answered_newest();
                    self.stop_awaiting(context);
                } else {
                    self.pace.answered_older();
                }
            }
        }
        context.record(slot, Some(self.audience), answer, now);
    }

    pub(super) fn stop_awaiting(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.awaited) {
            context.awaited -= 1;
        }
    }

    /// Tries to place the resume point in the channel's history. If it cannot, it may return an error for the
    /// subscriber.
    fn place(&mut self, who: &Identity, context: &mut Context, now: Instant) -> Option<Delivery> {
        let Holding::Unplaced(resume) = &mut self.holding else { return None };
        let Some(view) = context.audiences[self.audience].view.clone() else {
            let is_hopeless = context.link == Link::Lost && !context.is_supplied;
            return if is_hopeless { tell_once(resume, EdgeError::ChannelNotHeld) } else { None };
        };
        let served = served(&view, who, context).map_or(Version::ZERO, |edition| edition.version());
        let keys = Arc::clone(&context.keys);
        let placement =
            resume.place(&view, served, &keys, |lookup| context.lookup(self.audience, lookup, now));

        let version = resume.subscribe.version;
        if let Some(slot) = self.slot {
            let doubtful = matches!(placement, Placement::Diverged | Placement::Ahead { genuine: false });
            context.slot_table[slot].foreign = doubtful;
            if matches!(placement, Placement::HoldsWrongContent) {
                resume.waiting_answers.clear();
                context.slot_table.withdraw_above(slot, Version::ZERO, now);
                self.void_below = served;
            } else if !doubtful && !matches!(placement, Placement::Undecided) {
                for answer in std::mem::take(&mut resume.waiting_answers) {
                    context.record(slot, Some(self.audience), answer, now);
                }
            }
        }
        self.holding = Holding::Placed(match placement {
            Placement::Holds(edition) => Some(edition),
            Placement::HoldsNothingUsable | Placement::HoldsWrongContent => None,
            Placement::Undecided => return None,
            Placement::Ahead { .. } => return tell_once(resume, EdgeError::Ahead { served, own: version }),
            Placement::Diverged => return tell_once(resume, EdgeError::Diverged(version)),
        });
        None
    }

    fn next_update(&mut self, who: &Identity, context: &mut Context, now: Instant) -> Option<Difference> {
        self.held = false;
        let Holding::Placed(held) = &self.holding else { return None };
        let view = context.audiences[self.audience].view.as_ref()?;
        let served = served(view, who, context)?;
        let slot = self.slot.map(|slot| &context.slot_table[slot]);
        let probe_due = slot.is_some_and(|slot| slot.probe_due);
        let repair_due = slot.is_some_and(|slot| slot.repair_due);
        let (from, to) = match held {
            None => (None, served),
            Some(held) if repair_due && held.version() <= served.version() => (None, served),
            Some(held) if held.version() < served.version() => {
                let yields = context.audiences[self.audience].yields_to_canaries(held.version(), now);
                self.held = !probe_due && (yields || self.pace.holds(now));
                if self.held {
                    return None;
                }
                // A subscriber whose version has been erased gets a snapshot.
                (Some(held).filter(|held| held.version() >= view.erased_below), served)
            }
            // A probe repeats the subscriber's own version, and not the served one. An edge that has moved
            // from another relay may hold the candidate without being admitted here.
            Some(held) if probe_due => {
                let own = view.find(held.version())?;
                (Some(own), own)
            }
            Some(_) => return None,
        };
        if !who.checks_expiry && expiries::may_bring_expired(held.as_deref(), to, self.audience, context, now)
        {
            self.held = true;
            return None;
        }
        let difference = Difference::signed_by(&who.key, from, to)?;
        self.told_deleted &= from.is_some_and(|from| Arc::ptr_eq(from, to));
        self.holding = Holding::Placed(Some(Arc::clone(&difference.to)));
        self.greeted = true;
        if let Some(slot) = self.slot {
            let slot = &mut context.slot_table[slot];
            slot.probe_due = false;
            slot.repair_due &= difference.from.is_some();
            let skips_versions = difference.from_version() < difference.to.version().previous();
            self.pace.sent(if skips_versions { Covers::SeveralVersions } else { Covers::OneVersion }, now);
            if !std::mem::replace(&mut self.awaited, true) {
                context.awaited += 1;
            }
        }
        Some(difference)
    }

    fn next_notice(&mut self, who: &Identity, context: &mut Context) -> Option<Delivery> {
        let audience = &context.audiences[self.audience];
        let channel = &audience.channel;
        if let Holding::Placed(held) = &self.holding {
            if !self.greeted {
                let served = served(audience.view.as_ref()?, who, context);
                if served.map(|served| served.version()) <= held.as_ref().map(|held| held.version()) {
                    self.greeted = true;
                    return Some(current(channel, held.as_deref()));
                }
                // Other notices wait for the first update. If that is held back they go now, because the edge
                // may want to try another relay.
                if !self.held {
                    return None;
                }
            }
            if held.as_ref().is_some_and(|held| held.deleted)
                && !std::mem::replace(&mut self.told_deleted, true)
            {
                return Some(Notice::error(channel, EdgeError::Deleted).into());
            }
        }
        let pulling = self.slot.and_then(|slot| context.slot_table[slot].pulling.as_mut());
        let polled = || pulling.filter(|pulling| pulling.takes_audits)?.audit_due.take();
        if let Some(id) = self.audit_due.take().or_else(polled) {
            return Some(Notice::Audit(channel.clone(), id).into());
        }
        if context.link == Link::Lost && !std::mem::replace(&mut self.told_stale, true) {
            return Some(Notice::error(channel, EdgeError::Stale).into());
        }
        None
    }
}

/// The newest edition that this subscriber may be sent.
fn served<'a>(view: &'a ChannelView, who: &Identity, context: &Context) -> Option<&'a Arc<Edition>> {
    view.served_to(who.edge.as_ref(), &who.profile.labels, &context.region)
}

fn current(channel: &ChannelName, held: Option<&Edition>) -> Delivery {
    Notice::Current(channel.clone(), held.map_or_else(Position::default, Edition::position)).into()
}

/// The error as a delivery, unless the subscriber's last error had the same code.
fn tell_once(resume: &mut ResumePoint, error: EdgeError) -> Option<Delivery> {
    if resume.told == error.code() {
        return None;
    }
    resume.told = error.code();
    Some(Notice::error(&resume.subscribe.channel, error).into())
}
