//! The ledgers of all channels, and the indexes across them.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;

use super::channel_ledger::ChannelLedger;
use super::indexes::Indexes;
use super::indexes::directory::beyond;

/// A channel has a ledger while that has something to count, or a page that the store must be told of.
#[derive(Debug, Default)]
pub(crate) struct ChannelLedgers {
    by_channel: BTreeMap<ChannelName, Box<ChannelLedger>>,
    pub(super) indexes: Indexes,
    /// The channels with unsaved pages.
    unsaved: BTreeSet<ChannelName>,
}

impl ChannelLedgers {
    pub(super) fn get(&self, channel: &ChannelName) -> Option<&ChannelLedger> {
        self.by_channel.get(channel).map(|ledger| &**ledger)
    }

    pub(super) fn channel_after(&self, channel: Option<&ChannelName>) -> Option<&ChannelName> {
        self.by_channel.range::<ChannelName, _>(beyond(channel)).next().map(|(name, _)| name)
    }

    /// Runs `change` on a channel's ledger. The ledger is created if need be, and dropped again if it ends up
    /// vacant.
    pub(super) fn edit<Made>(
        &mut self,
        channel: &ChannelName,
        change: impl FnOnce(&mut ChannelLedger, &mut Indexes) -> Made,
    ) -> Made {
        let ledger = self
            .by_channel
            .entry(channel.clone())
            .or_insert_with(|| Box::new(ChannelLedger::new(channel.clone())));
        let made = change(ledger, &mut self.indexes);
        if ledger.is_vacant() {
            self.by_channel.remove(channel);
        } else if ledger.entries().has_unsaved_pages() && !self.unsaved.contains(channel) {
            self.unsaved.insert(channel.clone());
        }
        made
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn take_unsaved(&mut self) -> BTreeSet<ChannelName> {
        std::mem::take(&mut self.unsaved)
    }
}
