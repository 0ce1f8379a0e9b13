//! One follower's state: whether a transfer is being made for it, is in flight, or has been confirmed.

use std::sync::Arc;

use super::{Heads, Offer, SharedTransfers, Start, Ticket, Tickets};
use crate::messages::Follow;

/// Where one follower stands with one channel.
///
/// ```text
/// Waiting --serve--> Preparing --take_made--> Sent --hear--> Holds --serve--> Preparing ...
/// ```
///
/// A transfer that needs no job goes straight to `Sent`. `O` is the sender's [`Offer`], and `Reason` is the sender's
/// own record of why a follower waits.
#[derive(Debug)]
pub enum FollowerState<O, Reason> {
    /// The sender has not found the follower's position in its history, or has a reason to send nothing.
    Waiting(Reason),
    /// The job with this ticket is making the follower's transfer of this offer.
    Preparing { ticket: Ticket, offer: Arc<O> },
    /// A transfer of this offer is in flight. Nothing more is sent until the follower has replied.
    Sent(Arc<O>),
    /// The follower has confirmed this offer.
    Holds(Arc<O>),
}

/// What a follower's message meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    /// It confirmed the transfer in flight, and now holds that offer.
    Confirmed,
    /// It confirmed the same offer once more.
    Repeated,
    /// It has started following, has refused a transfer, or holds something else. The state has not changed. The sender
    /// must find the follower's position in its history.
    Unplaced,
}

/// What the sender must do for a follower that it has begun to serve.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<Made> {
    /// Send this transfer, which was made for another follower.
    Send(Arc<Made>),
    /// Do nothing. Another follower's job is making the same transfer.
    Wait,
    /// Start a job that makes the transfer. Give its result to [`SharedTransfers::keep`], and send it to each follower
    /// for which [`FollowerState::take_made`] returns true.
    Make(Ticket),
}

impl<O: Offer, Reason> FollowerState<O, Reason> {
    /// Takes the follower's word for what it holds.
    pub fn hear(&mut self, follow: &Follow) -> Heard {
        let confirms = |offer: &O| follow.confirms && !follow.snapshot && Heads::of(follow) == offer.heads();
        match self {
            Self::Sent(offer) if confirms(offer) => {
                *self = Self::Holds(Arc::clone(offer));
                Heard::Confirmed
            }
            Self::Holds(offer) if confirms(offer) => Heard::Repeated,
            _ => Heard::Unplaced,
        }
    }

    /// The offer that the follower has confirmed, unless it has been sent another since.
    pub fn held(&self) -> Option<&Arc<O>> {
        match self {
            Self::Holds(offer) => Some(offer),
            _ => None,
        }
    }

    /// Where a transfer of `newest` starts for this follower. `None` if the follower is not ready for one.
    pub fn next_start(&self, newest: &O) -> Option<Start> {
        let held = self.held()?;
        Some(Start::between(held.heads(), newest.heads()).unless_erased(newest.erased_below()))
    }

    /// Begins to bring the follower from `start` to `offer`. `transfers` must be those of that offer.
    pub fn serve<Made>(
        &mut self,
        offer: Arc<O>,
        start: Start,
        transfers: &mut SharedTransfers<Made>,
        tickets: &mut Tickets,
    ) -> Step<Made> {
        let Some(existing) = transfers.find(start) else {
            let ticket = tickets.issue();
            transfers.begin(start, ticket);
            *self = Self::Preparing { ticket, offer };
            return Step::Make(ticket);
        };
        match &existing.made {
            Some(made) => {
                *self = Self::Sent(offer);
                Step::Send(Arc::clone(made))
            }
            None => {
                *self = Self::Preparing { ticket: existing.ticket, offer };
                Step::Wait
            }
        }
    }

    /// Takes the end of the job with this ticket. Returns true if the follower waited for it. The transfer then counts
    /// as sent, and the caller must send it.
    pub fn take_made(&mut self, made: Ticket) -> bool {
        match self {
            Self::Preparing { ticket, offer } if *ticket == made => {
                *self = Self::Sent(Arc::clone(offer));
                true
            }
            _ => false,
        }
    }

    /// Whether a transfer is being made for the follower, or is in flight.
    pub fn is_being_served(&self) -> bool {
        matches!(self, Self::Preparing { .. } | Self::Sent(_))
    }
}
