//! Every channel's book, and the indexes across them.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;

use super::book::{Book, Indexes};
use super::directory::{Directory, beyond};
use super::duplicates::Duplicates;
use crate::machine::settings::Settings;
use crate::machine::time::Now;

/// A book exists while it has an entry, or a page that the store must be told of.
#[derive(Debug, Default)]
pub(super) struct Books {
    by_channel: BTreeMap<ChannelName, Box<Book>>,
    directory: Directory,
    duplicates: Duplicates,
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

    pub(super) fn directory(&self) -> &Directory {
        &self.directory
    }

    pub(super) fn duplicates(&self) -> &Duplicates {
        &self.duplicates
    }

    pub(super) fn duplicates_mut(&mut self) -> &mut Duplicates {
        &mut self.duplicates
    }

    /// Runs `change` on a channel's book, which need not exist before or after.
    pub(super) fn edit<Made>(
        &mut self,
        channel: &ChannelName,
        settings: &Settings,
        now: Now,
        change: impl FnOnce(&mut Book, &mut Indexes) -> Made,
    ) -> Made {
        let book =
            self.by_channel.entry(channel.clone()).or_insert_with(|| Box::new(Book::new(channel.clone())));
        let (directory, duplicates) = (&mut self.directory, &mut self.duplicates);
        let made = change(book, &mut Indexes { directory, duplicates, settings, now });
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
