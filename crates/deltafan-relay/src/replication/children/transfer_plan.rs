//! Making the transfer that takes a child to the parent's view, as work for any thread.

use std::sync::Arc;

use deltafan_blobs::BlobStores;
use deltafan_core::{Changes, Version, pack::Packing};
use deltafan_link::{Candidate, Transfer, feed::Start};

use crate::replication::{ChannelView, Edition, Size};

/// All that it takes to make a transfer of `view` for a child that holds `base`.
#[derive(Debug)]
pub(in crate::replication) struct TransferPlan {
    view: Arc<ChannelView>,
    /// `None` for a snapshot.
    base: Option<Arc<Edition>>,
    /// The view's candidate, if the child lacks it.
    unsent: Option<Arc<Edition>>,
    packs: Arc<BlobStores>,
}

impl TransferPlan {
    pub(super) fn new(
        view: Arc<ChannelView>,
        start: Start,
        base: Option<Arc<Edition>>,
        packs: Arc<BlobStores>,
    ) -> Self {
        let unsent = view.candidate.clone().filter(|candidate| start.lacks_candidate(candidate.position()));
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
            // A parent that has lost the center knows no rule. The default one admits nobody.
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
            rolled_back: self.view.rolled_back(),
            settings_at: self.view.settings_at,
            safeguards: self.view.safeguards.clone().map(Into::into),
        }
    }

    /// The changes from one edition to another, packed if they are large and the pack can be stored.
    fn between(&self, from: &Option<Arc<Edition>>, to: &Option<Arc<Edition>>) -> Changes {
        let Some(to) = to else { return Changes::default() };
        let base = from.as_ref().map(|from| from.content.clone()).unwrap_or_default();
        let packing = Packing::new(&base, &to.content);
        let is_a_return = to.step.is_a_return && from.is_some();
        if Changes::are_worth_packing(packing.changes())
            && let Ok(packed) = self.packs.pack(&to.channel, &packing, &[], is_a_return)
        {
            return packed;
        }
        packing.into_changes().into()
    }
}
