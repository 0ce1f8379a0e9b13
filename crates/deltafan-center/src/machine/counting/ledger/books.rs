//! Every channel's book, and the indexes across them.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;

use super::awaited_names::AwaitedNames;
use super::book::Book;
use super::directory::{Directory, beyond};
use super::duplicates::Duplicates;
use super::forgotten::Forgotten;
use crate::machine::delivering::relays::RelayId;

/// What is known across channels. A change to one book must keep it up to date.
#[derive(Debug, Default)]
pub(super) struct Indexes {
    pub(super) directory: Directory,
    pub(super) duplicates: Duplicates,
    pub(super) forgotten: Forgotten,
    pub(super) awaited_names: AwaitedNames,
    /// The channels in which each relay has had lost entries since it last announced all its edges.
    pub(super) lost: BTreeMap<RelayId, BTreeSet<ChannelName>>,
    /// The channels that may have an ephemeral edge that is not online.
    pub(super) with_ephemeral_away: BTreeSet<ChannelName>,
    /// The channels that have gained an entry since the last round of saving began.
    pub(super) with_new_entries: BTreeSet<ChannelName>,
}

/// A book exists while it has something to count, or a page that the store must be told of.
#[derive(Debug, Default)]
pub(super) struct Books {
    by_channel: BTreeMap<ChannelName, Box<Book>>,
    pub(super) indexes: Indexes,
    /// The channels with unsaved pages.
    unsaved: BTreeSet<ChannelName>,
}

impl Books {
    pub(super) fn get(&self, channel: &ChannelName) -> Option<&Book> {
        self.by_channel.get(channel).map(|book| &**book)
    }

    pub(super) fn channel_after(&self, channel: Option<&ChannelName>) -> Option<&ChannelName> {
        self.by_channel.range::<ChannelName, _>(beyond(channel)).next().map(|(name, _)| name)
    }

    /// Runs `change` on a channel's book, which need not exist before or after.
    pub(super) fn edit<Made>(
        &mut self,
        channel: &ChannelName,
        change: impl FnOnce(&mut Book, &mut Indexes) -> Made,
    ) -> Made {
        let book =
            self.by_channel.entry(channel.clone()).or_insert_with(|| Box::new(Book::new(channel.clone())));
        let made = change(book, &mut self.indexes);
        if book.is_vacant() {
            self.by_channel.remove(channel);
        } else if book.entries().has_unsaved_pages() && !self.unsaved.contains(channel) {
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
