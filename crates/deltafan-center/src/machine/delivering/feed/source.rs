//! What a channel's followers share: the newest offer, and the transfers that jobs make of it.

use std::sync::Arc;

use deltafan_link::feed::{SharedTransfers, Tickets};

use super::context::FeedContext;
use super::offer::{MadeTransfer, Offer};

#[derive(Debug, Default)]
pub(super) struct Source {
    /// The newest offer. It is made when a follower first needs it.
    offer: Option<Arc<Offer>>,
    /// The transfers of `offer`.
    pub(super) transfers: SharedTransfers<MadeTransfer>,
    pub(super) tickets: Tickets,
    /// Grows with each change to what relays are to hold. New signing keys do not count as such a change.
    revision: u32,
}

impl Source {
    pub(super) fn revision(&self) -> u32 {
        self.revision
    }

    /// Makes the present offer, and every follower that holds it, out of date.
    pub(super) fn revise(&mut self) {
        self.revision = self.revision.wrapping_add(1);
        self.forget_offer();
    }

    /// Lets go of the offer. It is made and signed again if a follower needs it.
    pub(super) fn forget_offer(&mut self) {
        self.offer = None;
        self.transfers.clear();
    }

    /// The newest offer, signed by the present keys.
    pub(super) fn offer(&mut self, context: &FeedContext) -> Arc<Offer> {
        if self.offer.as_ref().is_some_and(|offer| !offer.is_signed_by(context.signer)) {
            self.forget_offer();
        }
        let make = || Arc::new(Offer::new(context.log, context.signer, self.revision));
        Arc::clone(self.offer.get_or_insert_with(make))
    }
}
