//! One subscriber's place in one channel, and what follows from it.

use std::{sync::Arc, time::Instant};

use deltafan_core::{
    ChannelName, Content, Version,
    protocol::{Answer, Subscribe, ToEdge, code},
};

use super::{
    Delivery, Difference, Identity, Link, Surroundings,
    audience::AudienceId,
    claim::{Claim, Judgement},
    pace::Pace,
    roster::SeatId,
};
use crate::replication::{ChannelView, Edition};

#[derive(Debug)]
pub(super) enum Holding {
    Claimed(Box<Claim>),
    /// What it was last sent, or was found to hold; `None` for nothing.
    Placed(Option<Arc<Edition>>),
}

/// A position, never a queue: whatever is published meanwhile, it is sent one net difference.
#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) audience: AudienceId,
    pub(super) place: usize,
    /// `None` for an observer.
    pub(super) seat: Option<SeatId>,
    pub(super) holding: Holding,
    pub(super) audit_due: Option<u64>,
    pub(super) told_stale: bool,
    /// It was sent an update, and its answer is expected.
    pub(super) awaited: bool,
    /// An update is being held back, by its pace or for the canaries.
    pub(super) held: bool,
    /// See [`Audience::wait_for_view`](super::audience::Audience::wait_for_view).
    pub(super) listed_for: u64,
    pace: Pace,
    greeted: bool,
    told_deleted: bool,
    /// Answers below this were about content that was not that version's.
    void_below: Version,
}

impl Subscription {
    pub(super) fn new(
        (audience, place): (AudienceId, usize),
        seat: Option<SeatId>,
        subscribe: Subscribe,
        now: Instant,
    ) -> Self {
        Self {
            audience,
            place,
            seat,
            holding: Holding::Claimed(Box::new(Claim::new(subscribe))),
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

    /// The next thing to send, which counts as sent.
    pub(super) fn next(
        &mut self,
        who: &Identity,
        around: &mut Surroundings,
        now: Instant,
    ) -> Option<Delivery> {
        if matches!(self.holding, Holding::Claimed(_))
            && let Some(error) = self.place_claim(who, around, now)
        {
            return Some(error);
        }
        self.next_update(who, around, now).map(Delivery::Update).or_else(|| self.next_notice(who, around))
    }

    pub(super) fn handle_answer(&mut self, answer: Answer, around: &mut Surroundings, now: Instant) {
        let Some(seat) = self.seat else { return };
        match &mut self.holding {
            Holding::Claimed(claim) => return claim.hold_back(answer),
            Holding::Placed(_) if answer.version() < self.void_below => return,
            Holding::Placed(held) => {
                let newest = held.as_ref().is_none_or(|held| answer.version() >= held.version());
                self.pace.answered(newest);
                if newest {
                    self.stop_awaiting(around);
                }
            }
        }
        around.record(seat, Some(self.audience), answer, now);
    }

    pub(super) fn stop_awaiting(&mut self, around: &mut Surroundings) {
        around.awaited -= usize::from(std::mem::take(&mut self.awaited));
    }

    /// Tries to place the claim in the channel's history, and gives the error that says why not.
    fn place_claim(&mut self, who: &Identity, around: &mut Surroundings, now: Instant) -> Option<Delivery> {
        let Holding::Claimed(claim) = &mut self.holding else { return None };
        let Some(view) = around.audiences[self.audience].view.clone() else {
            let message = "this relay has lost the center and does not hold the channel; try another relay";
            return (around.link == Link::Lost)
                .then(|| tell_once(claim, code::UNAVAILABLE, message.into()))?;
        };
        let served = served(&view, who, around).map_or(Version::ZERO, |edition| edition.version());
        let keys = Arc::clone(&around.keys);
        let judgement =
            claim.judge(&view, served, &keys, |question| around.recall(self.audience, &view, question, now));

        let version = claim.subscribe.version;
        if let Some(seat) = self.seat {
            let doubtful = matches!(judgement, Judgement::Diverged | Judgement::Ahead { genuine: false });
            around.roster[seat].foreign = doubtful;
            if matches!(judgement, Judgement::HoldsWrongContent) {
                claim.waiting_answers.clear();
                around.roster.withdraw_above(seat, Version::ZERO, now);
                self.void_below = served;
            } else if !doubtful && !matches!(judgement, Judgement::Undecided) {
                for answer in std::mem::take(&mut claim.waiting_answers) {
                    around.record(seat, Some(self.audience), answer, now);
                }
            }
        }
        self.holding = Holding::Placed(match judgement {
            Judgement::Holds(edition) => Some(edition),
            Judgement::HoldsNothingUsable | Judgement::HoldsWrongContent => None,
            Judgement::Undecided => return None,
            Judgement::Ahead { .. } => {
                let message =
                    format!("this relay is at version {served}, below your {version}; keep what you have");
                return tell_once(claim, code::AHEAD, message);
            }
            Judgement::Diverged => {
                let message = format!(
                    "your version {version} is not in the center's history; \
                     keep it until an operator has run `deltafan recover`"
                );
                return tell_once(claim, code::DIVERGED, message);
            }
        });
        None
    }

    fn next_update(&mut self, who: &Identity, around: &mut Surroundings, now: Instant) -> Option<Difference> {
        self.held = false;
        let Holding::Placed(held) = &self.holding else { return None };
        let view = around.audiences[self.audience].view.as_ref()?;
        let served = served(view, who, around)?;
        let (probe_due, repair_due) = self
            .seat
            .map_or((false, false), |seat| (around.roster[seat].probe_due, around.roster[seat].repair_due));
        let (from, to) = match held {
            None => (None, served),
            Some(held) if repair_due && held.version() <= served.version() => (None, served),
            Some(held) if held.version() < served.version() => {
                let yields = around.audiences[self.audience].yields_to_canaries(held.version(), now);
                self.held = !probe_due && (yields || self.pace.holds(now));
                if self.held {
                    return None;
                }
                (Some(held).filter(|held| held.version() >= view.erased_below), served)
            }
            // It may hold the candidate without being admitted here, having moved from another relay.
            Some(held) if probe_due => {
                let own = view.find(held.version())?;
                (Some(own), own)
            }
            Some(_) => return None,
        };
        let difference = Difference::signed_by(&who.key, from, to)?;
        self.told_deleted &= from.is_some_and(|from| Arc::ptr_eq(from, to));
        self.holding = Holding::Placed(Some(Arc::clone(&difference.to)));
        self.greeted = true;
        if let Some(seat) = self.seat {
            let seat = &mut around.roster[seat];
            seat.probe_due = false;
            seat.repair_due &= difference.from.is_some();
            self.pace.sent(difference.from_version() < difference.to.version().previous(), now);
            around.awaited += usize::from(!std::mem::replace(&mut self.awaited, true));
        }
        Some(difference)
    }

    fn next_notice(&mut self, who: &Identity, around: &mut Surroundings) -> Option<Delivery> {
        let audience = &around.audiences[self.audience];
        let channel = &audience.channel;
        if let Holding::Placed(held) = &self.holding {
            if !self.greeted {
                let served = served(audience.view.as_ref()?, who, around);
                if served.map(|served| served.version()) > held.as_ref().map(|held| held.version()) {
                    return None;
                }
                self.greeted = true;
                return Some(current(channel, held.as_deref()));
            }
            if held.as_ref().is_some_and(|held| held.deleted)
                && !std::mem::replace(&mut self.told_deleted, true)
            {
                return Some(Delivery::error(channel, code::DELETED, "the channel was deleted"));
            }
        }
        let pulling = self.seat.and_then(|seat| around.roster[seat].pulling.as_mut());
        let polled = || pulling.filter(|pulling| pulling.takes_audits)?.audit_due.take();
        if let Some(id) = self.audit_due.take().or_else(polled) {
            return Some(Delivery::Notice(Box::new(ToEdge::Audit { channel: channel.clone(), id })));
        }
        (around.link == Link::Lost && !std::mem::replace(&mut self.told_stale, true)).then(|| {
            Delivery::error(
                channel,
                code::STALE,
                "this relay has lost the center, and serves what it last heard",
            )
        })
    }
}

/// The newest edition that this subscriber may be sent.
fn served<'a>(view: &'a ChannelView, who: &Identity, around: &Surroundings) -> Option<&'a Arc<Edition>> {
    if let (Some(candidate), Some(admission), Some(edge)) = (&view.candidate, &view.admission, &who.edge)
        && admission.admits(&view.channel, candidate.version(), edge, &who.labels, &around.region)
    {
        return Some(candidate);
    }
    view.stable.as_ref()
}

fn current(channel: &ChannelName, held: Option<&Edition>) -> Delivery {
    Delivery::Notice(Box::new(ToEdge::Current {
        channel: channel.clone(),
        version: held.map_or(Version::ZERO, Edition::version),
        digest: held.map_or_else(|| Content::default().digest(), |held| held.position().digest),
    }))
}

fn tell_once(claim: &mut Claim, code: &'static str, message: String) -> Option<Delivery> {
    (std::mem::replace(&mut claim.told, code) != code)
        .then(|| Delivery::error(&claim.subscribe.channel, code, message))
}
