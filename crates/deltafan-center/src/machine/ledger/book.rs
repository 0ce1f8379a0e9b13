//! A book: one channel's part of the ledger. It follows edges as they come and go.
//!
//! What two relays say of one edge cannot be ordered, so the edge is online while any has a slot for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use deltafan_core::{ChannelName, Version};
use deltafan_link::{Announcement, Slots};
use deltafan_server::quota::Full;

use super::directory::Directory;
use super::duplicates::Duplicates;
use super::entries::Entries;
use super::entry::{Details, EntryId, Profile};
use super::pages::StoredEntry;
use super::past::SharedPast;
use super::slots::{Shard, SlotTables};
use super::standing::{Contact, Standing};
use crate::machine::link::LinkId;
use crate::machine::relays::RelayId;
use crate::machine::settings::Settings;
use crate::machine::time::Now;

const NEVER_SEEN: Contact = Contact::Offline { newest: Version::ZERO };

/// The indexes across channels that a change to one book must keep up to date.
pub(super) struct Indexes<'a> {
    pub(super) directory: &'a mut Directory,
    pub(super) duplicates: &'a mut Duplicates,
    pub(super) settings: &'a Settings,
    pub(super) now: Now,
}

#[derive(Debug)]
pub(crate) struct Book {
    channel: ChannelName,
    entries: Arc<Entries>,
    slots: SlotTables,
}

impl Book {
    pub(super) fn new(channel: ChannelName) -> Self {
        Self { channel, entries: Arc::default(), slots: SlotTables::default() }
    }

    pub(crate) fn entries(&self) -> &Arc<Entries> {
        &self.entries
    }

    pub(crate) fn entries_mut(&mut self) -> &mut Entries {
        Arc::make_mut(&mut self.entries)
    }

    /// The slots of those of `ids` that are online, by shard.
    pub(crate) fn slots_of(&self, ids: &[EntryId]) -> BTreeMap<Shard, Slots> {
        let mut found = BTreeMap::<_, Slots>::new();
        for (shard, number) in ids.iter().flat_map(|id| self.slots.slots_of(*id)) {
            found.entry(shard).or_default().insert(number);
        }
        found
    }

    /// The links behind which an edge of this channel is online.
    pub(crate) fn links(&self) -> BTreeSet<LinkId> {
        self.slots.shards().map(|shard| shard.link).collect()
    }

    pub(super) fn slots(&self) -> &SlotTables {
        &self.slots
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.entries.is_empty() && !self.entries.has_unsaved_pages()
    }

    /// The announced edge's entry. If it had none, that is new and `absent`, with `past`.
    pub(super) fn enter(
        &mut self,
        shard: Shard,
        announcement: Announcement,
        (absent, past): (Standing, &SharedPast),
        indexes: &mut Indexes,
    ) -> Result<EntryId, Full> {
        let Announcement { slot, edge, labels, token, presence, only_receives, release, .. } = announcement;
        let Indexes { directory, settings, now, .. } = indexes;
        let Some(entry) = directory.entry_of(&edge, &self.channel).and_then(|id| self.entries.get(id)) else {
            directory.check_room(&edge, token.as_ref(), settings.max_edges)?;
            let profile = directory.share(Profile { labels: labels.unwrap_or_default(), token, release });
            let neighbour = slot.checked_sub(1).and_then(|before| self.slots.entry_in(shard, before));
            let id = self.entries_mut().choose_id(neighbour);
            let edge = directory.add(edge, &self.channel, id, profile.token.as_ref());
            let details = Details { edge, profile, seen_at: now.wall_ms(), reason: None, past: past.clone() };
            self.entries_mut().insert(
                id,
                details,
                Standing { presence, only_receives, ..absent },
                now.instant,
            );
            return Ok(id);
        };
        let (id, old) = (entry.id, &entry.details.profile);
        let was = (entry.standing.presence, entry.standing.only_receives);
        // An entry counts against the token that last had it, unless that token is at its limit.
        let moves = old.token != token && directory.has_room_in(token.as_ref(), settings.max_edges);
        let release = if labels.is_some() { release } else { old.release.clone() };
        if moves || release != old.release || labels.as_ref().is_some_and(|labels| *labels != old.labels) {
            let token = if moves { token } else { old.token.clone() };
            directory.change_token(old.token.as_ref(), token.as_ref());
            let profile = directory.share(Profile {
                labels: labels.unwrap_or_else(|| old.labels.clone()),
                token,
                release,
            });
            self.entries_mut().set_profile(id, profile);
        }
        if (presence, only_receives) != was {
            self.entries_mut().change(&[id], |standing| {
                (standing.presence, standing.only_receives) = (presence, only_receives)
            });
        }
        Ok(id)
    }

    /// Gives a slot to an entry, whose edge is then online. Whoever had the slot becomes `absent`.
    pub(super) fn assign(
        &mut self,
        shard: Shard,
        number: u32,
        id: EntryId,
        absent: Contact,
        indexes: &mut Indexes,
    ) {
        // A shard has one slot for an edge, which bounds the slots of an entry.
        let former = self.slots.slots_of(id).find_map(|(own, former)| (own == shard).then_some(former));
        if former == Some(number) {
            return;
        }
        self.release(shard, number, absent, indexes);
        self.slots.assign(shard, number, id);
        if let Some(former) = former {
            self.slots.release(shard, former);
        }
        self.entries_mut().restart_redelivery(id, indexes.now.instant);
        self.note_overlap(id, false, indexes);
        self.set_contact(id, shard.relay, Contact::Online, indexes);
    }

    /// Frees a slot. If its edge has no other, it becomes `absent`.
    pub(super) fn release(&mut self, shard: Shard, number: u32, absent: Contact, indexes: &mut Indexes) {
        let Some(id) = self.slots.release(shard, number) else { return };
        match self.slots.slots_of(id).last() {
            Some((other, _)) => {
                self.note_overlap(id, true, indexes);
                self.set_contact(id, other.relay, Contact::Online, indexes);
            }
            None => self.set_contact(id, shard.relay, absent, indexes),
        }
    }

    /// Frees one slot of a link that has ended. Returns its relay, or `None` if no slot was left.
    pub(super) fn release_one(&mut self, link: LinkId, indexes: &mut Indexes) -> Option<RelayId> {
        let (shard, number) = self.slots.last_of(link)?;
        self.release(shard, number, Contact::Lost, indexes);
        Some(shard.relay)
    }

    /// An edge that leaves a channel on which nothing was ever published is forgotten there and then.
    pub(super) fn set_contact(
        &mut self,
        id: EntryId,
        relay: RelayId,
        contact: Contact,
        indexes: &mut Indexes,
    ) {
        if contact == NEVER_SEEN {
            self.forget(id, indexes);
        } else if let Some(entry) = self.entries.get(id) {
            indexes.directory.note_contact(
                entry.edge(),
                entry.standing.contact,
                &Standing::new(relay, contact),
            );
            self.entries_mut().set_contact(id, relay, contact, indexes.now);
        }
    }

    /// Removes an entry, unless it is online.
    pub(super) fn forget_if_away(&mut self, id: EntryId, indexes: &mut Indexes) -> bool {
        let is_away = self.entries.get(id).is_some_and(|entry| !entry.standing.is_online());
        if is_away {
            self.forget(id, indexes);
        }
        is_away
    }

    /// Removes an entry that has no slot. Returns whether it was its edge's last.
    pub(super) fn forget(&mut self, id: EntryId, indexes: &mut Indexes) -> bool {
        let Some((Details { edge, profile, .. }, standing)) = self.entries_mut().remove(id) else {
            return false;
        };
        indexes.directory.note_contact(&edge, standing.contact, &Standing::new(standing.relay, NEVER_SEEN));
        let was_last = indexes.directory.remove(&edge, &self.channel, profile.token.as_ref());
        indexes.duplicates.clear((edge, self.channel.clone()), indexes.now.instant);
        was_last
    }

    pub(super) fn note_takeover(&self, id: EntryId, duplicates: &mut Duplicates, now: Instant) {
        if let Some(entry) = self.entries.get(id) {
            duplicates.note_takeover((entry.edge().clone(), self.channel.clone()), now);
        }
    }

    pub(super) fn restore(&mut self, stored: StoredEntry, directory: &mut Directory) {
        let StoredEntry { id, mut details, progress, standing } = stored;
        details.edge = directory.add(details.edge, &self.channel, id, details.profile.token.as_ref());
        directory.note_contact(&details.edge, NEVER_SEEN, &standing);
        self.entries_mut().insert_at(id, details, progress, standing);
    }

    /// Tells the duplicates whether two relays have the edge. That they do not is told only if an overlap `may_end`.
    fn note_overlap(&self, id: EntryId, may_end: bool, indexes: &mut Indexes) {
        let mut relays = self.slots.slots_of(id).map(|(shard, _)| shard.relay);
        let first = relays.next();
        let overlaps = relays.any(|other| Some(other) != first);
        if let Some(entry) = self.entries.get(id).filter(|_| overlaps || may_end) {
            let limit = overlaps.then(|| indexes.now.after(indexes.settings.duplicate_after));
            indexes.duplicates.note_overlap(
                (entry.edge().clone(), self.channel.clone()),
                limit,
                indexes.now.instant,
            );
        }
    }
}
