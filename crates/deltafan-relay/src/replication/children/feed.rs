//! Keeping the children's copies of one channel equal to the parent's.
//!
//! As at the center, each child has a position and one transfer in flight. A position that the parent cannot find
//! in its history is looked up first, so that another history is never overwritten.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use deltafan_blobs::BlobStores;
use deltafan_core::{Position, SignedPosition};
use deltafan_link::{ChildId, Down, Follow, Lookup, Transfer, Up};

use super::Offer;
use crate::replication::{ChannelView, Edition, Job, LookupResult, Output, Work};

/// What a feed works with.
pub(super) struct Supply<'a> {
    pub(super) view: &'a Arc<ChannelView>,
    /// The center can be asked about a position.
    pub(super) can_ask: bool,
    /// The parent itself holds another history than the center.
    pub(super) has_diverged: bool,
    pub(super) packs: &'a Arc<BlobStores>,
    pub(super) last_ticket: &'a mut u64,
    pub(super) outputs: &'a mut VecDeque<Output>,
}

#[derive(Debug)]
enum Phase {
    /// The child has said this. It is ahead or has diverged, unless the parent has yet to look.
    Unplaced(Box<Follow>),
    LookingUp(Box<Follow>),
    /// The job with this ticket makes its transfer of this view.
    Preparing(u64, Arc<ChannelView>),
    /// The view and the transfer keep their blobs until the child has fetched them.
    Sent {
        view: Arc<ChannelView>,
        _transfer: Arc<Transfer>,
    },
    Holds(Arc<ChannelView>),
}

/// A transfer of the newest view, which children that hold the same share.
#[derive(Debug)]
struct SharedTransfer {
    /// The base, and the candidate that they hold.
    from: [Option<Position>; 2],
    ticket: u64,
    made: Option<Arc<Transfer>>,
}

#[derive(Debug, Default)]
pub(super) struct Feed {
    followers: BTreeMap<ChildId, Phase>,
    transfers: Vec<SharedTransfer>,
}

fn held_in(follow: &Follow) -> [Option<Position>; 2] {
    [&follow.stable, &follow.candidate].map(|held| held.as_ref().map(|held| held.position))
}

fn heads_of(view: &ChannelView) -> [Option<Position>; 2] {
    [&view.stable, &view.candidate].map(|held| held.as_ref().map(|held| held.position()))
}

fn newest_in(follow: &Follow) -> Option<&SignedPosition> {
    follow.candidate.as_ref().or(follow.stable.as_ref())
}

impl Feed {
    pub(super) fn children(&self) -> impl Iterator<Item = ChildId> {
        self.followers.keys().copied()
    }

    /// Takes a child's word for what it holds. Call [`Self::advance`] next.
    pub(super) fn set(&mut self, child: ChildId, follow: Follow) {
        let confirms = follow.confirms;
        let phase = match self.followers.remove(&child) {
            Some(Phase::Sent { view, .. } | Phase::Holds(view))
                if follow.confirms && !follow.snapshot && held_in(&follow) == heads_of(&view) =>
            {
                Phase::Holds(view)
            }
            _ => Phase::Unplaced(Box::new(follow)),
        };
        self.followers.insert(child, phase);
        // A child that is fetching blobs asks again every second, and is then sent the transfer that was made before.
        if confirms {
            self.drop_idle_transfers();
        }
    }

    pub(super) fn remove(&mut self, child: ChildId) {
        self.followers.remove(&child);
        self.drop_idle_transfers();
    }

    pub(super) fn take_view(&mut self, supply: &mut Supply) {
        self.transfers = Vec::new();
        Vec::from_iter(self.children()).into_iter().for_each(|child| self.advance(child, supply));
    }

    /// Sends the newest view if the child is ready for it.
    pub(super) fn advance(&mut self, child: ChildId, supply: &mut Supply) {
        self.change(child, |feed, phase| match phase {
            Phase::Unplaced(follow) => feed.place(child, follow, None, supply),
            Phase::Holds(held) if !Arc::ptr_eq(&held, supply.view) => {
                let promoted =
                    held.candidate.as_ref().filter(|_| heads_of(&held)[1] == heads_of(supply.view)[0]);
                feed.send(child, promoted.or(held.stable.as_ref()), heads_of(&held)[1], supply)
            }
            phase => phase,
        });
    }

    pub(super) fn take_lookup(&mut self, lookup: &Lookup, result: &LookupResult, supply: &mut Supply) {
        for child in Vec::from_iter(self.children()) {
            self.change(child, |feed, phase| match phase {
                Phase::LookingUp(follow) if newest_in(&follow) == lookup.signed.as_ref() => {
                    feed.place(child, follow, Some(result), supply)
                }
                phase => phase,
            });
        }
    }

    pub(super) fn take_made(&mut self, ticket: u64, transfer: Transfer, supply: &mut Supply) {
        let transfer = Arc::new(transfer);
        if let Some(shared) = self.transfers.iter_mut().find(|shared| shared.ticket == ticket) {
            shared.made = Some(Arc::clone(&transfer));
        }
        for (child, phase) in &mut self.followers {
            if let Phase::Preparing(awaited, view) = phase
                && *awaited == ticket
            {
                *phase = sent(*child, Arc::clone(view), &transfer, supply);
            }
        }
    }

    fn change(&mut self, child: ChildId, change: impl FnOnce(&mut Self, Phase) -> Phase) {
        if let Some(phase) = self.followers.remove(&child) {
            let phase = change(self, phase);
            self.followers.insert(child, phase);
        }
    }

    /// Finds where to start from. `reply` is the center's, about the child's newest position.
    fn place(
        &mut self,
        child: ChildId,
        follow: Box<Follow>,
        reply: Option<&LookupResult>,
        supply: &mut Supply,
    ) -> Phase {
        let (view, [stable, candidate]) = (supply.view, held_in(&follow));
        let Some(newest) = candidate.or(stable) else { return self.send(child, None, None, supply) };
        let known = |held: Position| view.find(held.version).filter(|it| it.position() == held);
        let is_ahead = newest.version > view.newest_version()
            || stable.is_some_and(|stable| stable.version > view.stable_version());
        let is_replaced = |held: &Position| {
            heads_of(view).iter().flatten().any(|head| head.version == held.version && head != held)
        };
        if is_ahead || stable.iter().chain(&candidate).any(is_replaced) {
            return Phase::Unplaced(follow);
        }
        let found = match reply {
            _ if known(newest).is_some() => known(newest),
            _ if supply.has_diverged => return Phase::Unplaced(follow),
            Some(LookupResult::Foreign) => return Phase::Unplaced(follow),
            Some(LookupResult::Found(edition)) => Some(edition).filter(|it| it.position() == newest),
            Some(LookupResult::Gone) => None,
            None if supply.can_ask => return self.look_up(follow, supply),
            // Two signed digests for one version prove a divergence without the center.
            None if view.find(newest.version).is_some() => return Phase::Unplaced(follow),
            None => None,
        };
        let promoted = found.filter(|_| Some(newest) == heads_of(view)[0]);
        let base = promoted.or(stable.and_then(known)).or(found).filter(|_| !follow.snapshot);
        self.send(child, base, candidate.filter(|_| !follow.snapshot), supply)
    }

    fn look_up(&self, follow: Box<Follow>, supply: &mut Supply) -> Phase {
        let signed = newest_in(&follow);
        let is_asked = |phase: &Phase| matches!(phase, Phase::LookingUp(other) if newest_in(other) == signed);
        if let Some(signed) = signed.filter(|_| !self.followers.values().any(is_asked)) {
            supply.outputs.push_back(Output::Send(Up::Lookup(Lookup {
                channel: follow.channel.clone(),
                version: signed.position.version,
                signed: Some(signed.clone()),
                base: supply.view.stable_version(),
            })));
        }
        Phase::LookingUp(follow)
    }

    /// Sends the difference from `base`, or starts the job that makes it.
    fn send(
        &mut self,
        child: ChildId,
        base: Option<&Arc<Edition>>,
        candidate: Option<Position>,
        supply: &mut Supply,
    ) -> Phase {
        let view = Arc::clone(supply.view);
        // Naming each deleted key would be longer than the empty snapshot, and would repeat them.
        let base = base.filter(|base| base.version() >= view.erased_below);
        let from = [base.map(|base| base.position()), candidate];
        match self.transfers.iter().find(|shared| shared.from == from) {
            Some(SharedTransfer { made: Some(made), .. }) => sent(child, view, made, supply),
            Some(shared) => Phase::Preparing(shared.ticket, view),
            None => {
                *supply.last_ticket += 1;
                let ticket = *supply.last_ticket;
                self.transfers.push(SharedTransfer { from, ticket, made: None });
                let offer = Offer::new(Arc::clone(&view), base.cloned(), candidate, Arc::clone(supply.packs));
                supply.outputs.push_back(Output::Run(Job(Work::Offer(ticket, offer))));
                Phase::Preparing(ticket, view)
            }
        }
    }

    fn drop_idle_transfers(&mut self) {
        if !self.followers.values().any(|it| matches!(it, Phase::Preparing(..) | Phase::Sent { .. })) {
            self.transfers = Vec::new();
        }
    }
}

fn sent(child: ChildId, view: Arc<ChannelView>, transfer: &Arc<Transfer>, supply: &mut Supply) -> Phase {
    supply.outputs.push_back(Output::Pass(child, Box::new(Down::Transfer(Transfer::clone(transfer)))));
    Phase::Sent { view, _transfer: Arc::clone(transfer) }
}
