//! Every edge by id, across channels. It is not stored, but rebuilt as the entries are loaded.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use deltafan_core::{ChannelName, EdgeId, TokenId};
use deltafan_server::quota::{Full, Limit, Quota};

use crate::machine::counting::counts::{add_one, remove_one};
use crate::machine::counting::ledger::entry::{EntryId, SharedDetails};
use crate::machine::counting::ledger::standing::{Contact, Standing};
use crate::machine::delivering::relays::RelayId;

/// The directory remembers this many recent [`SharedDetails`], for new entries to share.
const MAX_RECENT_DETAILS: usize = 4096;

/// An edge's entries, by channel. There may be ten million edges, and most have one entry, so that case is
/// kept to three words.
#[derive(Debug)]
pub(crate) enum Edge {
    One { channel: Arc<ChannelName>, entry: EntryId, is_online: bool, is_present: bool, relay: RelayId },
    Several(Box<Several>),
}

#[derive(Debug)]
pub(crate) struct Several {
    entries: BTreeMap<ChannelName, EntryId>,
    contacts: Contacts,
}

/// How an edge's entries are connected.
#[derive(Debug, Clone, Copy)]
struct Contacts {
    /// How many are online.
    online: u32,
    /// How many are online or lost.
    present: u32,
    /// The relay that the edge is counted behind, while `present` is above zero.
    relay: RelayId,
}

impl Edge {
    pub(crate) fn is_online(&self) -> bool {
        self.contacts().online > 0
    }

    /// The edge's entry on the first channel after `after`.
    pub(crate) fn next_entry(&self, after: Option<&ChannelName>) -> Option<(&ChannelName, EntryId)> {
        match self {
            Self::One { channel, entry, .. } => (after < Some(&**channel)).then_some((&**channel, *entry)),
            Self::Several(several) => {
                let mut later = several.entries.range::<ChannelName, _>(beyond(after));
                later.next().map(|(channel, entry)| (channel, *entry))
            }
        }
    }

    fn entry_on(&self, wanted: &ChannelName) -> Option<EntryId> {
        match self {
            Self::One { channel, entry, .. } => (**channel == *wanted).then_some(*entry),
            Self::Several(several) => several.entries.get(wanted).copied(),
        }
    }

    fn len(&self) -> usize {
        if let Self::Several(several) = self { several.entries.len() } else { 1 }
    }

    fn add_entry(&mut self, new_channel: &ChannelName, new_entry: EntryId) {
        let contacts = self.contacts();
        match self {
            Self::One { channel, entry, .. } => {
                let entries =
                    [(ChannelName::clone(channel), *entry), (new_channel.clone(), new_entry)].into();
                *self = Self::Several(Box::new(Several { entries, contacts }));
            }
            Self::Several(several) => {
                several.entries.insert(new_channel.clone(), new_entry);
            }
        }
    }

    fn contacts(&self) -> Contacts {
        match self {
            Self::One { is_online, is_present, relay, .. } => {
                Contacts { online: u32::from(*is_online), present: u32::from(*is_present), relay: *relay }
            }
            Self::Several(several) => several.contacts,
        }
    }

    fn set_contacts(&mut self, contacts: Contacts) {
        match self {
            Self::One { is_online, is_present, relay, .. } => {
                *is_online = contacts.online > 0;
                *is_present = contacts.present > 0;
                *relay = contacts.relay;
            }
            Self::Several(several) => several.contacts = contacts,
        }
    }
}

/// The range of the keys after `key`, or of all keys if it is `None`.
pub(crate) fn beyond<Key: ?Sized>(key: Option<&Key>) -> (Bound<&Key>, Bound<&Key>) {
    (key.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}

/// How many edges are connected, and where.
#[derive(Debug, Default)]
struct Tally {
    online: u64,
    behind: BTreeMap<RelayId, usize>,
}

impl Tally {
    fn note_contact(&mut self, edge: &mut Edge, before: Contact, after: Contact, relay: RelayId) {
        let online = |contact| u32::from(contact == Contact::Online);
        let present = |contact| u32::from(matches!(contact, Contact::Online | Contact::Lost));

        let old = edge.contacts();
        let moves_while_lost = before == Contact::Lost && after == Contact::Lost && old.online == 0;
        let has_moved = old.present == 0 || after == Contact::Online || moves_while_lost;
        let new = Contacts {
            online: old.online + online(after) - online(before),
            present: old.present + present(after) - present(before),
            relay: if has_moved { relay } else { old.relay },
        };
        edge.set_contacts(new);

        self.online = self.online + u64::from(new.online > 0) - u64::from(old.online > 0);
        if old.present > 0 {
            remove_one(&mut self.behind, &old.relay);
        }
        if new.present > 0 {
            add_one(&mut self.behind, &new.relay);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Directory {
    edges: BTreeMap<EdgeId, Edge>,
    tally: Tally,
    quota: Quota,
    /// The set is never iterated, so its random order cannot affect what the center does.
    recent_details: HashSet<Arc<SharedDetails>>,
}

impl Directory {
    pub(crate) fn online(&self) -> u64 {
        self.tally.online
    }

    /// The edges that no relay has now.
    pub(crate) fn away(&self) -> u64 {
        self.edges.len() as u64 - self.tally.online
    }

    /// The edges that are online behind `relay`, or were when it was lost.
    pub(crate) fn behind(&self, relay: RelayId) -> u64 {
        self.tally.behind.get(&relay).map_or(0, |edges| *edges as u64)
    }

    pub(crate) fn get(&self, id: &EdgeId) -> Option<&Edge> {
        self.edges.get(id)
    }

    pub(crate) fn ids_after(&self, id: Option<&EdgeId>) -> impl Iterator<Item = &EdgeId> + use<'_> {
        self.edges.range::<EdgeId, _>(beyond(id)).map(|(id, _)| id)
    }

    pub(crate) fn entry_of(&self, id: &EdgeId, channel: &ChannelName) -> Option<EntryId> {
        self.edges.get(id)?.entry_on(channel)
    }

    /// The number of channels on which the edge has an entry.
    pub(crate) fn entries_of(&self, id: &EdgeId) -> usize {
        self.edges.get(id).map_or(0, Edge::len)
    }

    /// Whether the edge may have one more entry. `token` is `None` if the token is bound to this edge, and
    /// the edge's own entries are then all that count against it.
    pub(crate) fn check_room(&self, id: &EdgeId, token: Option<&TokenId>, limit: Limit) -> Result<(), Full> {
        if token.is_none() && self.entries_of(id) >= limit.per_token {
            return Err(Full::Token(limit.per_token));
        }
        self.quota.check(token, 1, limit)
    }

    /// Whether an entry that exists already may come to count against `token`.
    pub(crate) fn has_room_in(&self, token: Option<&TokenId>, limit: Limit) -> bool {
        !matches!(self.quota.check(token, 1, limit), Err(Full::Token(_)))
    }

    /// Returns a pointer to these details. If equal ones were seen lately, it points to those.
    pub(crate) fn share(&mut self, details: SharedDetails) -> Arc<SharedDetails> {
        if let Some(shared) = self.recent_details.get(&details) {
            return Arc::clone(shared);
        }
        if self.recent_details.len() >= MAX_RECENT_DETAILS {
            self.recent_details.clear();
        }
        let shared = Arc::new(details);
        self.recent_details.insert(Arc::clone(&shared));
        shared
    }

    /// Adds an entry. Returns the directory's own copy of the edge id, so that all of an edge's entries share
    /// its memory.
    pub(crate) fn add(
        &mut self,
        id: EdgeId,
        channel: &Arc<ChannelName>,
        entry: EntryId,
        token: Option<&TokenId>,
        standing: &Standing,
    ) -> EdgeId {
        self.quota.take(token, 1);
        let place = self.edges.entry(id);
        let id = place.key().clone();
        let edge = place.and_modify(|edge| edge.add_entry(channel, entry)).or_insert_with(|| Edge::One {
            channel: Arc::clone(channel),
            entry,
            is_online: false,
            is_present: false,
            relay: RelayId::default(),
        });
        self.tally.note_contact(edge, Contact::Offline, standing.contact, standing.relay);
        id
    }

    /// Removes an entry, which must have gone offline. Returns whether it was the edge's last.
    pub(crate) fn remove(&mut self, id: &EdgeId, channel: &ChannelName, token: Option<&TokenId>) -> bool {
        self.quota.give_back(token, 1);
        match self.edges.get_mut(id) {
            Some(Edge::Several(several)) if several.entries.len() > 1 => {
                several.entries.remove(channel);
                false
            }
            _ => self.edges.remove(id).is_some(),
        }
    }

    /// Counts an entry against another token.
    pub(crate) fn change_token(&mut self, old: Option<&TokenId>, new: Option<&TokenId>) {
        self.quota.give_back(old, 1);
        self.quota.take(new, 1);
    }

    /// Notes that the contact of one of the edge's entries has changed. `relay` has it, or last had it.
    pub(crate) fn note_contact(&mut self, id: &EdgeId, before: Contact, after: Contact, relay: RelayId) {
        if let Some(edge) = self.edges.get_mut(id) {
            self.tally.note_contact(edge, before, after, relay);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_edge_with_one_entry_takes_three_words() {
        assert!(size_of::<super::Edge>() <= 24);
    }
}
