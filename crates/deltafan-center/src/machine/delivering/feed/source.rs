//! What a channel's followers share: the newest offer, and the transfers that jobs make of it.

use std::sync::Arc;

use super::offer::{BaseKey, MadeTransfer, Offer};
use super::supply::Supply;

/// A transfer of the newest offer that takes a job. Relays that hold the same share the job and its bytes.
#[derive(Debug)]
pub(super) struct SharedTransfer {
    base: BaseKey,
    pub(super) ticket: u32,
    /// `None` until the job has ended.
    pub(super) made: Option<Arc<MadeTransfer>>,
}

#[derive(Debug, Default)]
pub(super) struct Source {
    /// It is made when a follower first needs it.
    offer: Option<Arc<Offer>>,
    transfers: Vec<SharedTransfer>,
    /// Grows with each change to what relays are to hold. New signing keys are no such change.
    revision: u32,
    last_ticket: u32,
}

impl Source {
    pub(super) fn revision(&self) -> u32 {
        self.revision
    }

    pub(super) fn revise(&mut self) {
        (self.offer, self.revision) = (None, self.revision.wrapping_add(1));
        self.drop_transfers();
    }

    pub(super) fn offer(&mut self, supply: &Supply) -> Arc<Offer> {
        if self.offer.take_if(|offer| !offer.is_signed_by(supply.signer)).is_some() {
            self.drop_transfers();
        }
        Arc::clone(
            self.offer.get_or_insert_with(|| Arc::new(Offer::new(supply.log, supply.signer, self.revision))),
        )
    }

    /// A ticket for a job. If the job makes the transfer from `base`, other followers can wait for it too.
    pub(super) fn issue_ticket(&mut self, base: Option<BaseKey>) -> u32 {
        self.last_ticket = self.last_ticket.wrapping_add(1);
        self.transfers.extend(base.map(|base| SharedTransfer { base, ticket: self.last_ticket, made: None }));
        self.last_ticket
    }

    pub(super) fn transfer_from(&self, base: BaseKey) -> Option<&SharedTransfer> {
        self.transfers.iter().find(|shared| shared.base == base)
    }

    /// Keeps a job's transfer for the relays that ask while it is on its way to others.
    pub(super) fn keep(&mut self, ticket: u32, transfer: &Arc<MadeTransfer>) {
        if let Some(shared) = self.transfers.iter_mut().find(|shared| shared.ticket == ticket) {
            shared.made = Some(Arc::clone(transfer));
        }
    }

    pub(super) fn drop_transfers(&mut self) {
        self.transfers = Vec::new();
    }
}
