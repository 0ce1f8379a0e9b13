//! Keeping the children's copies of one channel equal to the parent's.
//!
//! [`deltafan_link::feed`] has the rules for where a child stands and what it is sent next, which the center follows
//! too. This file supplies them with the parent's views, lookups and jobs.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use deltafan_blobs::BlobStores;
use deltafan_core::SignedPosition;
use deltafan_link::{
    ChildId, Down, Follow, Lookup, Transfer, Up,
    feed::{FollowerState, Heard, SharedTransfers, Start, Step, Ticket, Tickets},
};

use super::{
    TransferPlan,
    placing::{Inquiry, Placement, place},
};
use crate::replication::{ChannelView, Edition, Job, LookupResult, Output, Work};

/// What a feed borrows from the rest of replication for one step.
pub(super) struct FeedContext<'a> {
    /// The parent's newest record of the channel, which is what it offers its children.
    pub(super) view: &'a Arc<ChannelView>,
    /// Whether the center can be asked about a position.
    pub(super) can_ask: bool,
    /// Whether the parent itself holds another history than the center.
    pub(super) has_diverged: bool,
    pub(super) packs: &'a Arc<BlobStores>,
    pub(super) tickets: &'a mut Tickets,
    pub(super) outputs: &'a mut VecDeque<Output>,
}

/// A child whose position the parent has not found in its history. The parent tries again with each new view.
#[derive(Debug)]
struct Unplaced {
    follow: Box<Follow>,
    /// Whether the center has been asked about the position, and has not replied yet.
    awaits_lookup: bool,
}

#[derive(Debug)]
struct Follower {
    state: FollowerState<ChannelView, Unplaced>,
    /// The transfer in flight. Holding it keeps its blobs on the disk until the child has fetched them.
    in_flight: Option<Arc<Transfer>>,
}

#[derive(Debug, Default)]
pub(super) struct Feed {
    followers: BTreeMap<ChildId, Follower>,
    /// The transfers of the newest view.
    transfers: SharedTransfers<Transfer>,
}

impl Feed {
    pub(super) fn children(&self) -> impl Iterator<Item = ChildId> {
        self.followers.keys().copied()
    }

    /// Takes a child's word for what it holds. Call [`Self::advance`] next.
    pub(super) fn take_follow(&mut self, child: ChildId, follow: Follow) {
        let confirms = follow.confirms;
        if let Some(follower) = self.followers.get_mut(&child)
            && follower.state.hear(&follow) != Heard::Unplaced
        {
            follower.in_flight = None;
        } else {
            let state = FollowerState::Waiting(Unplaced { follow: Box::new(follow), awaits_lookup: false });
            self.followers.insert(child, Follower { state, in_flight: None });
        }
        // A child that is fetching blobs follows again every second without confirming. The transfers are kept then,
        // so that it is sent the one that was made before.
        if confirms {
            self.drop_idle_transfers();
        }
    }

    pub(super) fn remove(&mut self, child: ChildId) {
        self.followers.remove(&child);
        self.drop_idle_transfers();
    }

    /// Sends the parent's new view to every child that is ready for it.
    pub(super) fn take_view(&mut self, context: &mut FeedContext) {
        self.transfers.clear();
        for child in Vec::from_iter(self.children()) {
            self.advance(child, context);
        }
    }

    /// Sends the newest view if the child is ready for it.
    pub(super) fn advance(&mut self, child: ChildId, context: &mut FeedContext) {
        let Some(follower) = self.followers.get_mut(&child) else { return };
        match &follower.state {
            FollowerState::Waiting(Unplaced { awaits_lookup: false, .. }) => {
                self.try_to_place(child, None, context)
            }
            FollowerState::Holds(held) if !Arc::ptr_eq(held, context.view) => {
                let start = follower.state.next_start(context.view).unwrap_or(Start::SNAPSHOT);
                let base = start.base.and_then(|base| held.find(base.version)).cloned();
                follower.serve(child, start, base, &mut self.transfers, context);
            }
            _ => {}
        }
    }

    /// Takes the center's reply to a lookup, which may be about the position of some children.
    pub(super) fn take_lookup(&mut self, lookup: &Lookup, result: &LookupResult, context: &mut FeedContext) {
        let Some(position) = &lookup.signed else { return };
        let waiting = self.followers.iter().filter(|(_, follower)| follower.awaits_lookup_of(position));
        for child in Vec::from_iter(waiting.map(|(child, _)| *child)) {
            self.try_to_place(child, Some(result), context);
        }
    }

    /// Sends the transfer that a job has made to the children that wait for it.
    pub(super) fn take_made(&mut self, ticket: Ticket, transfer: Transfer, context: &mut FeedContext) {
        let transfer = Arc::new(transfer);
        self.transfers.keep(ticket, &transfer);
        for (child, follower) in &mut self.followers {
            if follower.state.take_made(ticket) {
                follower.send(*child, Arc::clone(&transfer), context);
            }
        }
    }

    /// `reply` is what the center has said about the child's newest position, if it has been asked.
    fn try_to_place(&mut self, child: ChildId, reply: Option<&LookupResult>, context: &mut FeedContext) {
        let Some(follower) = self.followers.get_mut(&child) else { return };
        let FollowerState::Waiting(unplaced) = &mut follower.state else { return };
        let inquiry = match reply {
            _ if context.has_diverged => Inquiry::ParentHasDiverged,
            Some(reply) => Inquiry::Replied(reply),
            None if context.can_ask => Inquiry::Possible,
            None => Inquiry::Impossible,
        };
        match place(&unplaced.follow, context.view, inquiry) {
            Placement::Send { start, base } => {
                follower.serve(child, start, base, &mut self.transfers, context)
            }
            Placement::Leave => unplaced.awaits_lookup = false,
            Placement::AskTheCenter => {
                unplaced.awaits_lookup = true;
                if let Some(position) = unplaced.newest().cloned() {
                    self.look_up(child, position, context);
                }
            }
        }
    }

    /// Asks the center about the child's position, unless the parent has asked the same for another child.
    fn look_up(&self, child: ChildId, position: SignedPosition, context: &mut FeedContext) {
        let mut others = self.followers.iter().filter(|(other, _)| **other != child);
        if others.any(|(_, other)| other.awaits_lookup_of(&position)) {
            return;
        }
        context.outputs.push_back(Output::Send(Up::Lookup(Lookup {
            channel: context.view.channel.clone(),
            version: position.position.version,
            signed: Some(position),
            base: context.view.stable_version(),
        })));
    }

    fn drop_idle_transfers(&mut self) {
        if !self.followers.values().any(|follower| follower.state.is_being_served()) {
            self.transfers.clear();
        }
    }
}

impl Unplaced {
    fn newest(&self) -> Option<&SignedPosition> {
        self.follow.candidate.as_ref().or(self.follow.stable.as_ref())
    }
}

impl Follower {
    fn awaits_lookup_of(&self, position: &SignedPosition) -> bool {
        match &self.state {
            FollowerState::Waiting(unplaced) => unplaced.awaits_lookup && unplaced.newest() == Some(position),
            _ => false,
        }
    }

    /// Sends the difference from `base`, which is the edition at `start`, or starts the job that makes it.
    fn serve(
        &mut self,
        child: ChildId,
        start: Start,
        base: Option<Arc<Edition>>,
        transfers: &mut SharedTransfers<Transfer>,
        context: &mut FeedContext,
    ) {
        match self.state.serve(Arc::clone(context.view), start, transfers, context.tickets) {
            Step::Send(transfer) => self.send(child, transfer, context),
            Step::Wait => {}
            Step::Make(ticket) => {
                let plan =
                    TransferPlan::new(Arc::clone(context.view), start, base, Arc::clone(context.packs));
                context.outputs.push_back(Output::Run(Job(Work::MakeTransfer { ticket, plan })));
            }
        }
    }

    fn send(&mut self, child: ChildId, transfer: Arc<Transfer>, context: &mut FeedContext) {
        let message = Down::Transfer(Transfer::clone(&transfer));
        context.outputs.push_back(Output::Pass(child, Box::new(message)));
        self.in_flight = Some(transfer);
    }
}
