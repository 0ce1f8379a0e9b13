//! One channel's part of the ledger. It follows edges as they come and go.
//!
//! The center cannot tell in which order two relays heard from one edge. So an edge is online while any relay
//! has a slot for it, and is lost while any relay that had one is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use deltafan_core::{ChannelName, EdgeId, Presence, Profile, Version};
use deltafan_link::{Announcement, Down, Slots};
use deltafan_server::quota::Full;
use smallvec::SmallVec;

use super::channel_log::ChannelContext;
use super::entries::Entries;
use super::entries::departed::{Cause, records_of};
use super::entries::exceptions::SharedExceptions;
use super::entry::{Details, Entry, EntryId, SharedDetails};
use super::indexes::Indexes;
use super::indexes::awaited_names::MAX_AWAITED_NAMES;
use super::indexes::duplicates::{Duplicates, EntryName};
use super::reports::wave_places::place;
use super::slots::{Shard, SlotTables};
use super::standing::{Contact, OtherRelay, OtherRelays, Standing};
use super::storing::pages::StoredEntry;
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::RelayId;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::settings::at_limit;

/// Why an edge gets no entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoRoom {
    Edges(Full),
    AwaitedNames,
}

impl NoRoom {
    /// What the edge is told.
    pub(crate) fn reason(self) -> String {
        match self {
            Self::Edges(full) => at_limit(full, "edges"),
            Self::AwaitedNames => format!(
                "this edge has followed about {MAX_AWAITED_NAMES} names that are no channel, which is the limit; \
                 `deltafan forget` clears those that it has left"
            ),
        }
    }
}

#[derive(Debug)]
pub(crate) struct ChannelLedger {
    /// The directory keeps a copy of this pointer for each edge. It is half the size of a `ChannelName`.
    channel: Arc<ChannelName>,
    entries: Arc<Entries>,
    slots: SlotTables,
}

impl ChannelLedger {
    pub(super) fn new(channel: ChannelName) -> Self {
        Self { channel: Arc::new(channel), entries: Arc::default(), slots: SlotTables::default() }
    }

    pub(super) fn channel(&self) -> &ChannelName {
        &self.channel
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

    /// Makes those of `ids` that are online answer again. Returns how many slots were asked.
    pub(crate) fn probe(&self, ids: &[EntryId], outbox: &mut Outbox) -> u64 {
        let mut probed = 0;
        for (shard, slots) in self.slots_of(ids) {
            probed += slots.len();
            outbox.send(
                shard.link,
                Down::Probe { channel: self.channel().clone(), shard: shard.number, slots },
            );
        }
        probed
    }

    /// Those of `ids` that may be behind a lost relay although they are online. Their answers to a probe tell.
    pub(super) fn online_with_a_lost_relay(&self, ids: &[EntryId]) -> Vec<EntryId> {
        let is_wanted =
            |id: &EntryId| self.entries.get(*id).is_some_and(|it| it.standing.is_online_with_a_lost_relay());
        ids.iter().copied().filter(is_wanted).collect()
    }

    /// The links behind which an edge of this channel is online.
    pub(crate) fn links(&self) -> BTreeSet<LinkId> {
        self.slots.shards().map(|shard| shard.link).collect()
    }

    /// Notes the wave of each of `ids` that the live rollout admits.
    pub(crate) fn place(&mut self, ids: &[EntryId], context: &ChannelContext) {
        if context.head.waves.is_some() {
            place(&self.channel, Arc::make_mut(&mut self.entries), ids, context);
        }
    }

    pub(super) fn slots(&self) -> &SlotTables {
        &self.slots
    }

    /// Whether it has nothing to count and nothing to save, and so can be dropped.
    pub(super) fn is_vacant(&self) -> bool {
        self.entries.is_empty() && self.entries.departed().is_none() && !self.entries.has_unsaved_pages()
    }

    /// Updates the announced edge's entry if it is `known`, and otherwise adds one that starts with
    /// `exceptions`.
    ///
    /// If the edge is online, call [`Self::assign`] next.
    pub(super) fn enter(
        &mut self,
        shard: Shard,
        announcement: Announcement,
        known: Option<EntryId>,
        exceptions: &SharedExceptions,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Result<EntryId, NoRoom> {
        match known {
            Some(id) => {
                self.update(id, announcement, indexes, context);
                Ok(id)
            }
            None => self.add(shard, announcement, exceptions, indexes, context),
        }
    }

    /// Gives a slot to an entry, whose edge is then online. The slot must be free, or be its own.
    pub(super) fn assign(
        &mut self,
        shard: Shard,
        number: u32,
        id: EntryId,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) {
        // An entry keeps only one slot in each shard, which bounds how many it can have.
        let former = self.slots.slots_of(id).find_map(|(own, former)| (own == shard).then_some(former));
        if former != Some(number) {
            self.slots.assign(shard, number, id);
            if let Some(former) = former {
                self.slots.release(shard, former);
            }
            self.entries_mut().restart_redelivery(id, context.now.instant);
            if self.is_on_two_relays(id) {
                self.note_overlap(id, indexes, context);
            }
        }
        self.note_contact(id, shard.relay, Contact::Online, indexes, context);
    }

    /// Frees a slot, and returns the entry that had it. `away` is the edge's contact on that relay.
    pub(super) fn release(
        &mut self,
        shard: Shard,
        number: u32,
        away: Contact,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Option<EntryId> {
        let id = self.slots.release(shard, number)?;
        if self.slots.slots_of(id).next().is_some() {
            self.note_overlap(id, indexes, context);
        }
        self.note_contact(id, shard.relay, away, indexes, context);
        Some(id)
    }

    /// Takes the edge's contact on one relay, and works out its contact on the whole. No relay speaks for another.
    pub(super) fn note_contact(
        &mut self,
        id: EntryId,
        relay: RelayId,
        contact_there: Contact,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) {
        let Some(entry) = self.entries.get(id) else { return };
        let linked: SmallVec<[RelayId; 4]> = self.slots.slots_of(id).map(|(shard, _)| shard.relay).collect();
        let mut lost = SmallVec::<[RelayId; 4]>::new();
        lost.extend((contact_there == Contact::Lost).then_some(relay));
        lost.extend(entry.standing.lost_relays().filter(|other| *other != relay));
        lost.retain(|other| !linked.contains(other));

        let (first, contact) = match (linked.last(), lost.first()) {
            (Some(newest), _) => (*newest, Contact::Online),
            (None, Some(first)) => (*first, Contact::Lost),
            (None, None) => (relay, Contact::Offline),
        };
        let all = lost.into_iter().map(OtherRelay::Lost).chain(linked.into_iter().map(OtherRelay::Linked));
        let others = all.filter(|other| other.id() != first).collect();
        self.set_contact(id, first, others, contact, indexes, context);
    }

    /// Frees one slot of a link that has ended, and returns its entry. `None` if no slot was left.
    pub(super) fn release_one(
        &mut self,
        link: LinkId,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Option<EntryId> {
        let (shard, number) = self.slots.last_of(link)?;
        self.release(shard, number, Contact::Lost, indexes, context)
    }

    /// Notes that an edge has come and gone between two reports.
    pub(super) fn note_visit(
        &mut self,
        id: EntryId,
        relay: RelayId,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) {
        if self.entries.get(id).is_some_and(|entry| entry.standing.is_offline()) {
            self.set_contact(id, relay, OtherRelays::default(), Contact::Online, indexes, context);
            self.set_contact(id, relay, OtherRelays::default(), Contact::Offline, indexes, context);
        }
    }

    /// Changes how the center is in touch with an edge, and with that which versions list it. `relay` is the
    /// one that has the edge, or last had it.
    pub(super) fn set_contact(
        &mut self,
        id: EntryId,
        relay: RelayId,
        other_relays: OtherRelays,
        contact: Contact,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) {
        // The newest version that a leaving edge could have had depends on its wave. The pass that notes each
        // edge's wave may not have reached this one yet.
        if contact != Contact::Online {
            self.place(&[id], context);
        }
        let Some(entry) = self.entries.get(id) else { return };
        let is_held = context.head.waves.is_some() && entry.standing.place_in(context.head.version).is_none();
        let has_slept = entry.standing.is_offline() && entry.standing.presence != Presence::Steady;
        let listed_until = match contact {
            Contact::Online | Contact::Lost => Version::ZERO,
            _ if has_slept => entry.standing.listed_until,
            _ if is_held => context.head.stable,
            _ => context.head.version,
        };
        // An edge that was away joins lists when it returns, as a new edge does, so the store must learn of
        // it as promptly. A steady edge was on those lists anyway, except for a wave's.
        let was_on_all_lists = entry.standing.presence == Presence::Steady
            && entry.standing.contact == Contact::Offline
            && context.head.waves.is_none();
        if contact == Contact::Online && entry.standing.is_offline() && !was_on_all_lists {
            self.list_in(&mut indexes.with_new_entries);
        }
        // The directory is told only of a real change, because finding an edge among millions is the
        // costliest step of its arrival.
        if contact != entry.standing.contact || relay != entry.standing.relay {
            indexes.directory.note_contact(entry.edge(), entry.standing.contact, contact, relay);
        }
        self.entries_mut().set_contact(id, relay, other_relays, contact, listed_until, context.now);
        if contact == Contact::Online {
            self.place(&[id], context);
        }
        self.index_absence(id, indexes);
    }

    /// Removes those of `ids` whose edges are away and need no entry any more. Returns the removed ones.
    pub(super) fn remove_leavers(
        &mut self,
        ids: &[EntryId],
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Vec<EntryId> {
        let mut removed = Vec::new();
        for &id in ids {
            if self.entries.get(id).is_some_and(|entry| self.has_left(entry, indexes, context)) {
                self.remove(id, Cause::Left, indexes, context);
                removed.push(id);
            }
        }
        removed
    }

    /// Removes an entry that has no slot. Returns whether it was its edge's last.
    pub(super) fn remove(
        &mut self,
        id: EntryId,
        cause: Cause,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> bool {
        let Some(entry) = self.entries.get(id) else { return false };
        let records = records_of(entry, cause, context);
        let Some((details, standing)) = self.entries_mut().remove(id) else { return false };
        if !records.is_empty() {
            self.entries_mut().departed_mut().add(records, standing.place_in(context.head.version));
        }
        let Details { edge, shared, .. } = details;
        indexes.directory.note_contact(&edge, standing.contact, Contact::Offline, standing.relay);
        let was_last = indexes.directory.remove(&edge, &self.channel, shared.token.as_ref());
        indexes.awaited_names.remove(&edge, &self.channel);
        indexes.duplicates.clear(self.entry_name(edge), context.now.instant);
        was_last
    }

    pub(super) fn note_takeover(&self, id: EntryId, duplicates: &mut Duplicates, now: Instant) {
        if let Some(entry) = self.entries.get(id) {
            duplicates.note_takeover(self.entry_name(entry.edge().clone()), now);
        }
    }

    /// Takes an entry from the store. `newest` is the channel's version.
    pub(super) fn restore(&mut self, stored: StoredEntry, newest: Version, indexes: &mut Indexes) {
        let StoredEntry { id, mut details, progress, standing } = stored;
        details.edge =
            indexes.directory.add(details.edge, &self.channel, id, details.shared.token.as_ref(), &standing);
        if newest.is_zero() {
            let entries = indexes.directory.entries_of(&details.edge);
            indexes.awaited_names.add(&details.edge, &self.channel, entries);
        }
        self.entries_mut().insert_at(id, details, progress, standing);
        self.index_absence(id, indexes);
    }

    fn add(
        &mut self,
        shard: Shard,
        announcement: Announcement,
        exceptions: &SharedExceptions,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Result<EntryId, NoRoom> {
        let Announcement { slot, edge, profile, token, online, .. } = announcement;
        let directory = &mut indexes.directory;
        directory.check_room(&edge, token.as_ref(), context.settings.max_edges).map_err(NoRoom::Edges)?;
        let is_awaited = context.head.version.is_zero();
        if is_awaited && !indexes.awaited_names.has_room(&edge) {
            return Err(NoRoom::AwaitedNames);
        }

        let shared = directory.share(SharedDetails { profile, token });
        let neighbour = slot.checked_sub(1).and_then(|before| self.slots.entry_in(shard, before));
        let id = self.entries_mut().choose_id(neighbour);
        let since = context.head.stable;
        let standing = Standing {
            contact: if online { Contact::Online } else { Contact::Offline },
            relay: shard.relay,
            presence: shared.profile.presence,
            only_receives: shared.profile.only_receives,
            listed_from: since,
            ..Standing::default()
        };
        let edge = directory.add(edge, &self.channel, id, shared.token.as_ref(), &standing);
        if is_awaited {
            indexes.awaited_names.add(&edge, &self.channel, directory.entries_of(&edge));
        }
        let details = Details {
            edge,
            shared,
            seen_at: context.now.wall_ms(),
            since,
            reason: None,
            exceptions: exceptions.clone(),
        };
        self.entries_mut().insert(id, details, standing, context.now.instant);
        self.index_absence(id, indexes);
        self.list_in(&mut indexes.with_new_entries);
        Ok(id)
    }

    fn update(
        &mut self,
        id: EntryId,
        announcement: Announcement,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) {
        let Announcement { profile, has_subscribed, token, .. } = announcement;
        let Profile { presence, only_receives, .. } = profile;
        let Some(entry) = self.entries.get(id) else { return };
        let old = &entry.details.shared;
        let changes_standing =
            presence != entry.standing.presence || only_receives != entry.standing.only_receives;
        let changes_profile = if has_subscribed { profile != old.profile } else { changes_standing };
        // An ack over HTTP may come before the subscription, which brings the labels. The wave that was chosen without
        // them may be the wrong one, and must not count that ack.
        let gets_first_labels = has_subscribed && old.profile.labels.is_empty() && !profile.labels.is_empty();
        let is_misplaced = gets_first_labels && entry.standing.answers.applied() == context.head.version;
        // An entry counts against the token that was last used for it, unless that token is at its limit.
        let changes_token =
            old.token != token && indexes.directory.has_room_in(token.as_ref(), context.settings.max_edges);

        if changes_profile || changes_token {
            let profile = if has_subscribed {
                profile
            } else {
                Profile { presence, only_receives, ..old.profile.clone() }
            };
            let token = if changes_token { token } else { old.token.clone() };
            indexes.directory.change_token(old.token.as_ref(), token.as_ref());
            let shared = indexes.directory.share(SharedDetails { profile, token });
            self.entries_mut().set_shared_details(id, shared);
        }
        if is_misplaced && context.head.waves.is_some() {
            self.entries_mut().change(&[id], |standing| standing.place = None);
        }
        if changes_standing {
            self.entries_mut().change(&[id], |standing| {
                standing.presence = presence;
                standing.only_receives = only_receives;
            });
            self.index_absence(id, indexes);
        }
    }

    /// Whether the edge is away for good. It was forgotten, or it is ephemeral and has said goodbye or was
    /// never on a list.
    fn has_left(&self, entry: Entry, indexes: &Indexes, context: &ChannelContext) -> bool {
        let standing = entry.standing;
        if standing.is_online() {
            return false;
        }
        // A rollout's gate must still see the nack of a canary that has stopped because of it.
        let holds_up_a_rollout =
            context.head.waves.is_some() && standing.answers.rejected() == context.head.version;
        let has_said_goodbye = standing.said_goodbye && !holds_up_a_rollout;
        let was_on_no_list = standing.is_offline() && context.head.version.is_zero();
        (standing.is_ephemeral() && (has_said_goodbye || was_on_no_list))
            || indexes.forgotten.has(entry.edge(), &self.channel, context.now.instant)
    }

    /// Lists the channel in the indexes by which sweeps find lost edges, and ephemeral edges that are away.
    fn index_absence(&self, id: EntryId, indexes: &mut Indexes) {
        let Some(Entry { standing, .. }) = self.entries.get(id) else { return };
        for relay in standing.lost_relays() {
            self.list_in(indexes.lost.entry(relay).or_default());
        }
        if standing.is_ephemeral() && !standing.is_online() {
            self.list_in(&mut indexes.with_ephemeral_away);
        }
    }

    /// Adds this channel to a set. It is nearly always there already, and its name is then not cloned.
    fn list_in(&self, channels: &mut BTreeSet<ChannelName>) {
        if !channels.contains(self.channel()) {
            channels.insert(self.channel().clone());
        }
    }

    pub(crate) fn is_on_two_relays(&self, id: EntryId) -> bool {
        let mut relays = self.slots.slots_of(id).map(|(shard, _)| shard.relay);
        let first = relays.next();
        relays.any(|other| Some(other) != first)
    }

    fn entry_name(&self, edge: EdgeId) -> EntryName {
        EntryName { edge, channel: self.channel().clone() }
    }

    /// Notes whether two relays have the edge. If that lasts, two machines share its id.
    fn note_overlap(&self, id: EntryId, indexes: &mut Indexes, context: &ChannelContext) {
        if let Some(entry) = self.entries.get(id) {
            let limit =
                self.is_on_two_relays(id).then(|| context.now.after(context.settings.duplicate_after));
            indexes.duplicates.note_overlap(
                self.entry_name(entry.edge().clone()),
                limit,
                context.now.instant,
            );
        }
    }
}
