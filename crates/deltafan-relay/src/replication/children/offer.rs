//! The differences that a parent makes for its children, as work for any thread.

use std::sync::Arc;

use deltafan_blobs::BlobStores;
use deltafan_core::{Changes, Position, Version, pack::Packing};
use deltafan_link::{Candidate, Down, Lookup, LookupOutcome, Transfer};

use crate::replication::{ChannelView, Edition, Size};

/// A larger lookup is listed, which shares the values of the parent's history and so takes no memory.
const MAX_LOOKUP_PACK_BYTES: usize = 4 << 20;

/// A view, for a child that holds `base`.
#[derive(Debug)]
pub(in crate::replication) struct Offer {
    view: Arc<ChannelView>,
    base: Option<Arc<Edition>>,
    /// The view's candidate, if the child lacks it.
    unsent: Option<Arc<Edition>>,
    packs: Arc<BlobStores>,
}

impl Offer {
    pub(super) fn new(
        view: Arc<ChannelView>,
        base: Option<Arc<Edition>>,
        held_candidate: Option<Position>,
        packs: Arc<BlobStores>,
    ) -> Self {
        let unsent = view.candidate.clone().filter(|candidate| Some(candidate.position()) != held_candidate);
        Self { view, base, unsent, packs }
    }

    /// Roughly the bytes that making the transfer goes through.
    pub(in crate::replication) fn size_bytes(&self) -> usize {
        let size = |from: &Option<_>, to: &Option<Arc<Edition>>| {
            to.as_ref().map_or(0, |to| Size::between(from.as_deref(), to).memory_bytes)
        };
        size(&self.base, &self.view.stable) + size(&self.view.stable, &self.unsent)
    }

    pub(in crate::replication) fn into_transfer(self) -> Transfer {
        let ChannelView { channel, stable, candidate, admission, public, erased_below, .. } = &*self.view;
        let candidate = candidate.as_ref().map(|candidate| Candidate {
            position: candidate.signed.clone(),
            changes: self.between(stable, &self.unsent),
            // The default admits nobody.
            admission: admission.clone().unwrap_or_default(),
        });
        Transfer {
            channel: channel.clone(),
            from: self.base.as_ref().map_or(Version::ZERO, |base| base.version()),
            stable: stable.as_ref().map(|stable| stable.signed.clone()),
            changes: self.between(&self.base, stable),
            candidate,
            public: *public,
            deleted: stable.as_ref().is_some_and(|stable| stable.deleted),
            erased_below: *erased_below,
            settings_at: self.view.settings_at,
            safeguards: self.view.safeguards.clone(),
        }
    }

    fn between(&self, from: &Option<Arc<Edition>>, to: &Option<Arc<Edition>>) -> Changes {
        let Some(to) = to else { return Changes::default() };
        let base = from.as_ref().map(|from| from.content.clone()).unwrap_or_default();
        let (packing, is_a_return) =
            (Packing::new(&base, &to.content), to.step.is_a_return && from.is_some());
        let packed = Changes::are_worth_packing(packing.changes())
            .then(|| self.packs.pack(&to.channel, &packing, &[], is_a_return));
        packed.and_then(Result::ok).unwrap_or_else(|| packing.into_changes().into())
    }
}

/// A child's lookup that the parent's own history settles.
#[derive(Debug)]
pub(in crate::replication) struct Rewind {
    lookup: Lookup,
    base: Arc<Edition>,
    old: Arc<Edition>,
}

impl Rewind {
    pub(super) fn of(view: &ChannelView, lookup: &Lookup) -> Option<Self> {
        let (base, old) = (view.find(lookup.base)?, view.find(lookup.version)?);
        let is_the_same = lookup.signed.as_ref().is_none_or(|signed| signed.position == old.position());
        (is_the_same && lookup.version < lookup.base).then(|| Self {
            lookup: lookup.clone(),
            base: Arc::clone(base),
            old: Arc::clone(old),
        })
    }

    pub(in crate::replication) fn size_bytes(&self) -> usize {
        Size::between(Some(&self.old), &self.base).memory_bytes
    }

    pub(in crate::replication) fn into_reply(self) -> Down {
        let packing = Packing::for_a_base(&self.base.content, &self.old.content);
        let changes = packing.pack(&[], MAX_LOOKUP_PACK_BYTES).map(Changes::Packed);
        let changes = changes.unwrap_or_else(|| packing.into_changes().into());
        Down::LookedUp {
            lookup: self.lookup,
            outcome: LookupOutcome::Found { position: self.old.position(), changes },
        }
    }
}
