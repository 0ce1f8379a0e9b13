//! The channels of one directory, each with what it has applied and what it offers.

use std::ops::{Index, IndexMut};

use deltafan_client::{ChannelName, Manifest, Occasion, Received, RolledBack, Version};
use tracing::{Span, info_span};

use super::stack::{LayerId, Stack};

/// A version that a layer's subscription has given the mirror to apply.
#[derive(Clone, Debug)]
pub struct Offer {
    pub received: Received<Manifest>,
    pub occasion: Occasion,
    /// It came whole and not as changes, which is also how a version comes after history was erased.
    pub is_snapshot: bool,
}

/// When the mirror tries a rejected offer again without being asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retry {
    /// The offer has disturbed a working service.
    Never,
    /// Another layer has changed.
    AfterAnyChange,
    /// The disk may have recovered, or another layer has changed.
    AfterDiskFailure,
    /// `--health` has passed. The offer was not to blame for its failure.
    WhenWell,
}

pub(super) struct Layer {
    /// Names an overlay in the log.
    pub(super) span: Span,
    /// The version that was last acked, and not taken back.
    pub(super) applied: Option<Received<Manifest>>,
    /// The version in the local copy, or 0. It is the applied one, unless taking an ack back could not be saved.
    pub(super) saved: Version,
    /// The newest offer, until it is answered.
    pub(super) pending: Option<Offer>,
    /// The offer that was last rejected, until another is answered.
    pub(super) rejected: Option<Offer>,
    pub(super) retry: Retry,
    /// All that the layer's subscription knows to be rolled back.
    pub(super) rolled_back: RolledBack,
    /// The ack of the applied version is to be repeated once the service is well, and has that version's files.
    pub(super) owes_ack: bool,
    /// The channel was deleted, and the agent keeps its files.
    pub(super) is_deleted: bool,
    /// A relay has said that nothing is published on the channel.
    pub(super) is_unpublished: bool,
    /// The overlay's only version was taken back, and the service went on without it. It may never be offered again.
    pub(super) is_left_out: bool,
    /// The newest version was last rejected only because the disk failed, though a fallback may have been tried since.
    pub(super) has_newest_failed_on_disk: bool,
}

impl Layer {
    pub(super) fn newest_offer(&self) -> Option<&Offer> {
        self.pending.as_ref().or(self.rejected.as_ref())
    }

    /// Whether the mirror has a version of this layer, or knows that there is none to wait for.
    pub(super) fn is_known(&self) -> bool {
        self.applied.is_some() || self.newest_offer().is_some() || self.is_unpublished || self.is_left_out
    }

    /// Whether an operator has asked for another try. That is the only time that a relay sends a rejected version again.
    pub(super) fn is_retried_by_operator(&self) -> bool {
        let (Some(pending), Some(rejected)) = (&self.pending, &self.rejected) else { return false };
        pending.occasion == Occasion::Received && pending.received.version == rejected.received.version
    }

    /// Makes the rejected offer pending again, unless a newer one has come.
    pub(super) fn reopen(&mut self) {
        if self.pending.is_none() {
            self.pending = self.rejected.take();
        }
    }

    pub(super) fn forget_offers(&mut self) {
        self.pending = None;
        self.rejected = None;
        self.retry = Retry::Never;
    }
}

pub(super) struct Layers(Vec<Layer>);

impl Layers {
    pub(super) fn new(channels: &[ChannelName], applied: &Stack) -> Self {
        let layer = |(id, channel): (LayerId, &ChannelName)| Layer {
            span: if id == LayerId::BASE { Span::none() } else { info_span!("overlay", name = %channel) },
            applied: applied.get(id).cloned(),
            saved: applied.version(id),
            pending: None,
            rejected: None,
            retry: Retry::Never,
            rolled_back: RolledBack::default(),
            owes_ack: false,
            is_deleted: false,
            is_unpublished: false,
            is_left_out: false,
            has_newest_failed_on_disk: false,
        };
        Self(applied.ids().zip(channels).map(layer).collect())
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = LayerId> + use<> {
        (0..self.0.len()).map(LayerId)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Layer> {
        self.0.iter()
    }

    pub(super) fn ids_where(&self, is_wanted: impl Fn(&Layer) -> bool) -> Vec<LayerId> {
        self.ids().filter(|id| is_wanted(&self[*id])).collect()
    }

    /// Makes pending again the rejected offers that a change elsewhere may have mended.
    pub(super) fn retry_rejected(&mut self) {
        for layer in &mut self.0 {
            if matches!(layer.retry, Retry::AfterAnyChange | Retry::AfterDiskFailure) {
                layer.reopen();
            }
        }
    }

    /// A rollback is on its way in place of each such offer.
    pub(super) fn forget_rolled_back_offers(&mut self) {
        for layer in &mut self.0 {
            if layer.newest_offer().is_some_and(|offer| layer.rolled_back.contains(offer.received.version)) {
                layer.forget_offers();
            }
        }
    }

    pub(super) fn applied(&self) -> Stack {
        self.0.iter().map(|layer| layer.applied.clone()).collect()
    }

    /// The layers on which going from `present` to `earlier` would bring back a version that was rolled back.
    pub(super) fn rolled_back_in(&self, earlier: &Stack, present: &Stack) -> Vec<LayerId> {
        let mut layers = earlier.differing_from(present);
        layers.retain(|id| self[*id].rolled_back.contains(earlier.version(*id)));
        layers
    }

    /// The applied stack, with the newest offer of each of the `chosen` layers in place of its applied version.
    pub(super) fn with_offers_of(&self, chosen: &[LayerId]) -> Stack {
        let mut stack = self.applied();
        for id in chosen {
            stack.set(*id, self[*id].newest_offer().map(|offer| offer.received.clone()));
        }
        stack
    }
}

impl Index<LayerId> for Layers {
    type Output = Layer;

    fn index(&self, id: LayerId) -> &Layer {
        &self.0[id.0]
    }
}

impl IndexMut<LayerId> for Layers {
    fn index_mut(&mut self, id: LayerId) -> &mut Layer {
        &mut self.0[id.0]
    }
}
