//! Takes each request up, and holds those that wait for the ledger or take many slices.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Refusal};

use super::queries::{Catalog, Listing};
use super::reply::Reply;
use super::request::{Action, AnyRequest, RequestId};
use crate::machine::channels::Channels;
use crate::machine::context::{Context, Held};
use crate::machine::publishing::recoveries::ChannelToRecover;

/// How long a request waits for the ledger to be read, before it is refused.
const LEDGER_WAIT: Duration = Duration::from_secs(5);

/// The requests that no other part holds. The center's `--max-calls` and `--max-waits` bound both queues.
#[derive(Default)]
pub(in crate::machine) struct Inbox {
    parked: VecDeque<Parked>,
    listings: VecDeque<RunningListing>,
}

/// A request that waits for the ledger to be read.
struct Parked {
    id: RequestId,
    request: AnyRequest,
    deadline: Instant,
}

struct RunningListing {
    id: RequestId,
    read_slice: Listing<Reply>,
}

impl Inbox {
    pub(in crate::machine) fn deadline(&self) -> Option<Instant> {
        self.parked.front().map(|parked| parked.deadline)
    }

    pub(in crate::machine) fn take(
        &mut self,
        id: RequestId,
        request: AnyRequest,
        channels: &mut Channels,
        context: &mut Context,
    ) {
        if !context.ledger.is_loaded() && request.needs_ledger(channels) {
            self.parked.push_back(Parked { id, request, deadline: context.now.after(LEDGER_WAIT) });
            return;
        }
        let started = match request.action {
            Action::Write(write) => write.enqueue(id, channels, context),
            Action::Run(start) => start(id, channels, context),
            Action::List(read_slice) => {
                self.listings.push_back(RunningListing { id, read_slice });
                Ok(())
            }
        };
        if let Err(refusal) = started {
            context.outbox.respond(id, Err(refusal));
        }
    }

    /// Drops a request whose caller has gone, wherever it is.
    pub(in crate::machine) fn cancel(
        &mut self,
        id: RequestId,
        channels: &mut Channels,
        context: &mut Context,
    ) {
        match context.held.remove(&id) {
            Some(Held::By(name)) => channels.edit(&name, context, |channel, _| channel.cancel(id)),
            Some(Held::InJob(job)) => job.cancel(),
            None => {
                self.parked.retain(|parked| parked.id != id);
                self.listings.retain(|listing| listing.id != id);
                context.ledger.cancel(id);
            }
        }
    }

    /// Takes up one parked request, or does one slice of a recovery or a listing. Returns false if there is none.
    pub(in crate::machine) fn step(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        self.unpark_one(channels, context)
            || recover_next_channel(channels, context)
            || self.advance_one_listing(channels, context)
    }

    fn unpark_one(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let is_loaded = context.ledger.is_loaded();
        let is_due = |parked: &mut Parked| is_loaded || parked.deadline <= context.now.instant;
        let Some(Parked { id, request, .. }) = self.parked.pop_front_if(is_due) else { return false };
        if is_loaded {
            self.take(id, request, channels, context);
        } else {
            let message = "the center has just started, and is still reading its ledger; try again shortly";
            context.outbox.respond(id, Err(Refusal::new(ErrorCode::Unavailable, message)));
        }
        true
    }

    fn advance_one_listing(&mut self, channels: &Channels, context: &mut Context) -> bool {
        let Some(mut listing) = self.listings.pop_front() else { return false };
        match (listing.read_slice)(&Catalog { channels, context }) {
            Some(response) => context.outbox.respond(listing.id, response),
            None => self.listings.push_back(listing),
        }
        true
    }
}

/// Starts on the next channel of a request that recovers all of them.
fn recover_next_channel(channels: &mut Channels, context: &mut Context) -> bool {
    let next = context.recoveries.next_channel(channels.overview(), &mut context.outbox);
    let Some(ChannelToRecover { channel: name, id, author, keep }) = next else { return false };
    let started =
        channels.edit(&name, context, |channel, context| channel.recover(id, author, keep, context));
    if let Err(refusal) = started {
        context.respond_for(&name, id, Err(refusal));
    }
    true
}
