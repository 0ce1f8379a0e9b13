//! Who must confirm each version, message and wave, by the rules of `docs/counting.md`.
//!
//! The lists are made from what has reached the center, since it cannot know more. An edge is listed once the center
//! is certain to expect it, so the center's own lists may be longer for a moment, and never shorter.

use std::collections::{BTreeMap, BTreeSet};

use super::Run;
use crate::facts::{
    Cause, Channel, Edge, Fact, Forgetting, News, Place, Presence, Relay, Rollout, STATE, Stage, Status,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum List {
    /// A message has the list of the version that sent it.
    Version(Channel, u64),
    Wave {
        version: u64,
        index: usize,
    },
}

/// An edge's place on a list.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listing {
    pub(super) since: Place,
    /// When the center first heard of the edge. An id that has left and come back is another edge.
    known_since: Place,
    /// The report that put it there. A crash may lose that.
    heard_at: Place,
    /// When the center heard it reject the version.
    pub(super) rejected_at: Option<Place>,
    /// It was forgotten, or is ephemeral and has said goodbye.
    has_left: bool,
}

/// An edge that the center has heard of, and has had no reason to forget.
#[derive(Clone, Debug)]
struct Known {
    since: Place,
    /// The oldest version that it must confirm.
    first_version: u64,
    /// Each report that it is online, with the time.
    comings: Vec<(Place, u64)>,
    /// The relays that have it, each with the report that said so.
    relays: BTreeMap<Relay, Place>,
    /// The same for relays that the center has lost, unless the edge has since spoken on another.
    lost_relays: BTreeMap<Relay, Place>,
    last_contact_ms: u64,
}

/// All that a backup holds.
#[derive(Clone, Default)]
struct Memory<'a> {
    edges: BTreeMap<Edge, Known>,
    lists: BTreeMap<List, BTreeMap<Edge, Listing>>,
    opened_at: BTreeMap<List, Place>,
    newest_stored: BTreeMap<Channel, u64>,
    /// The versions that the store has, and the center has yet to act on.
    unannounced: Vec<(Channel, u64)>,
    /// The versions that the center has acted on, oldest first.
    in_effect: Vec<(Channel, u64, Place)>,
    /// The newest rollout.
    rollout: Option<&'a Rollout>,
    /// The list of the wave that is under way.
    wave: Option<List>,
}

pub(super) struct Lists<'a> {
    run: &'a Run<'a>,
    memory: Memory<'a>,
    backup: Memory<'a>,
    place: Place,
    /// The time, plus every jump of the center's clock. No timer of the center's runs faster.
    clock_ms: u64,
    jumped_ms: u64,
    /// What the center heard before this place is in its store.
    durable: Place,
    durable_in_backup: Place,
    /// The center has shown the edges that it heard of before this place, so it must have stored them.
    shown: BTreeMap<Channel, Place>,
    is_store_failing: bool,
    /// The center takes no answers from relays that hold another history of these.
    diverged: BTreeSet<Channel>,
    /// The calls to forget each edge that are under way.
    forgetting: BTreeMap<Edge, usize>,
    /// A report from before their forget does not bring these back.
    forgotten: BTreeSet<Edge>,
    /// After a crash, the store may lack the return of these.
    ever_forgotten: BTreeSet<Edge>,
    said_goodbye: BTreeSet<Edge>,
    /// How often an edge of each channel may have left the lists.
    departures: BTreeMap<Channel, u64>,
}

impl<'a> Lists<'a> {
    pub(super) fn new(run: &'a Run<'a>) -> Self {
        Self {
            run,
            memory: Memory::default(),
            backup: Memory::default(),
            place: 0,
            clock_ms: 0,
            jumped_ms: 0,
            durable: 0,
            durable_in_backup: 0,
            shown: BTreeMap::new(),
            is_store_failing: false,
            diverged: BTreeSet::new(),
            forgetting: BTreeMap::new(),
            forgotten: BTreeSet::new(),
            ever_forgotten: BTreeSet::new(),
            said_goodbye: BTreeSet::new(),
            departures: BTreeMap::new(),
        }
    }

    /// The edges that were on the list before `place`, and still are.
    pub(super) fn members(&self, list: List, place: Place) -> Vec<Edge> {
        let listings = self.memory.lists.get(&list).into_iter().flatten();
        let staying = listings.filter(|(_, listing)| listing.since < place && !listing.has_left);
        staying.map(|(edge, _)| *edge).filter(|edge| !self.is_being_forgotten(*edge)).collect()
    }

    /// The edges that were put on both lists before `place`, those that have left included.
    pub(super) fn ever_on_both(&self, list: List, other: List, place: Place) -> Vec<Edge> {
        let is_on_both = |edge: &Edge, listing: &Listing| {
            let twin = self.memory.lists.get(&other).and_then(|listings| listings.get(edge));
            twin.is_some_and(|twin| {
                twin.known_since == listing.known_since && twin.since.max(listing.since) < place
            })
        };
        let listings = self.memory.lists.get(&list).into_iter().flatten();
        listings.filter(|(edge, listing)| is_on_both(edge, listing)).map(|(edge, _)| *edge).collect()
    }

    pub(super) fn listing(&self, list: List, edge: Edge) -> Option<Listing> {
        let listing = self.memory.lists.get(&list)?.get(&edge)?;
        (!listing.has_left && !self.is_being_forgotten(edge)).then_some(*listing)
    }

    pub(super) fn opened_at(&self, list: List) -> Option<Place> {
        self.memory.opened_at.get(&list).copied()
    }

    /// Whether the center had heard of the edge before `place`, and nothing has let it forget the edge since.
    pub(super) fn has_known(&self, edge: Edge, place: Place) -> bool {
        self.memory.edges.get(&edge).is_some_and(|known| known.since < place)
            && !self.may_have_timed_out(edge)
            && !self.is_being_forgotten(edge)
    }

    /// A pod's id is free once its timer has run, even if it may still be running behind a lost relay.
    pub(super) fn holds_its_id(&self, edge: Edge, place: Place) -> bool {
        let is_recent =
            |known: &Known| self.clock_ms - known.last_contact_ms < self.run.forget_ephemeral_after_ms;
        self.has_known(edge, place)
            && (self.run.presence(edge) != Presence::Ephemeral
                || self.is_online(edge)
                || self.memory.edges.get(&edge).is_some_and(is_recent))
    }

    /// Whether a relay that is linked has the edge.
    pub(super) fn is_online(&self, edge: Edge) -> bool {
        self.memory.edges.get(&edge).is_some_and(|known| !known.relays.is_empty())
    }

    /// How often an edge was forgotten, said goodbye, or came back after its timer.
    pub(super) fn departures(&self, channel: Channel) -> u64 {
        self.departures.get(channel).copied().unwrap_or(0)
    }

    /// The most that any version's `left` can be.
    pub(super) fn most_departures(&self, channel: Channel) -> u64 {
        let may_be_leaving = |edge: &Edge| !self.has_known(*edge, self.place);
        let leaving = self.run.tracked_before(channel, self.place).filter(may_be_leaving).count() as u64;
        self.departures(channel) + leaving
    }

    /// The newest version that the center had acted on before `place`.
    pub(super) fn newest_before(&self, channel: Channel, place: Place) -> Option<u64> {
        let mut newest_first = self.memory.in_effect.iter().rev();
        newest_first.find(|(own, _, since)| *own == channel && *since < place).map(|(_, version, _)| *version)
    }

    pub(super) fn newest_stored(&self, channel: Channel) -> u64 {
        self.memory.newest_stored.get(channel).copied().unwrap_or(0)
    }

    pub(super) fn rollout(&self) -> Option<&'a Rollout> {
        self.memory.rollout
    }

    /// What the center heard before this place outlasts a crash.
    pub(super) fn durable(&self) -> Place {
        self.durable
    }

    pub(super) fn durable_in_backup(&self) -> Place {
        self.durable_in_backup
    }

    pub(super) fn move_to(&mut self, place: Place) {
        self.place = place;
        self.clock_ms = self.run.journal[place].at_ms + self.jumped_ms;
    }

    pub(super) fn follow(&mut self, fact: &'a Fact) {
        match *fact {
            Fact::ClockJumped { by_ms } => self.jumped_ms += by_ms.unsigned_abs(),
            Fact::Diverged { channel } => _ = self.diverged.insert(channel),
            Fact::Stored { channel, version, cause, .. } => {
                // A relay keeps the other history until the recovery's version has reached it.
                if !matches!(cause, Cause::KeptCenter | Cause::KeptFleet { .. }) {
                    self.diverged.remove(channel);
                }
                self.memory.newest_stored.insert(channel, version);
                self.memory.unannounced.push((channel, version));
            }
            Fact::RolloutStored(ref rollout) => {
                self.memory.rollout = Some(rollout);
                self.memory.wave = None;
            }
            Fact::TookEffect { channel } => self.take_effect(channel),
            Fact::CenterStarted => {
                for channel in self.memory.newest_stored.clone().into_keys() {
                    self.take_effect(channel);
                }
            }

            Fact::SaidGoodbye { edge } => _ = self.said_goodbye.insert(edge),
            Fact::Heard { edge, relay, news } => self.hear(edge, relay, news),
            Fact::HeardAfterLosses { edge } => {
                if let Some(known) = self.memory.edges.get_mut(&edge) {
                    known.lost_relays.clear();
                }
            }
            Fact::RelayLost { relay } => self.lose_relay(relay),
            Fact::RelayReported { relay } => {
                for known in self.memory.edges.values_mut() {
                    known.lost_relays.remove(&relay);
                }
                self.drop_pods_that_were_on_no_list();
            }
            Fact::ForgetAsked { edge } => *self.forgetting.entry(edge).or_default() += 1,
            Fact::ForgetEnded { edge, outcome, .. } => {
                *self.forgetting.entry(edge).or_default() -= 1;
                if outcome != Forgetting::Refused {
                    self.take_off(edge);
                    self.forgotten.insert(edge);
                    self.ever_forgotten.insert(edge);
                }
            }

            Fact::LedgerWritten { has_failed } => self.is_store_failing = has_failed,
            Fact::Durable { before } => self.durable = self.durable.max(before),
            Fact::Status(Status { channel, asked_at, .. }) => self.note_shown(channel, asked_at),
            Fact::Counted { edge, asked_at, .. } => self.note_shown(self.run.edges[&edge].channel, asked_at),
            Fact::CenterCrashed => {
                let stored = self.after_a_crash();
                let before = std::mem::replace(&mut self.memory, stored);
                // The store may have had these after all, and their timers may then drop them.
                for edge in before.edges.keys().filter(|edge| !self.memory.edges.contains_key(edge)) {
                    *self.departures.entry(self.run.edges[edge].channel).or_default() += 1;
                }
                self.forgotten.clone_from(&self.ever_forgotten);
            }
            Fact::BackedUp => {
                self.backup = self.after_a_crash();
                self.durable_in_backup = self.durable;
            }
            Fact::Restored => self.memory = self.backup.clone(),
            _ => {}
        }
    }

    /// Rule 1: the list is fixed at the publish, or when a wave opens.
    fn take_effect(&mut self, channel: Channel) {
        let rollout = self.memory.rollout.filter(|_| channel == STATE);
        let versions: Vec<_> = self.memory.unannounced.extract_if(.., |(own, _)| *own == channel).collect();
        for (_, version) in versions {
            self.memory.in_effect.push((channel, version, self.place));
            if channel != STATE || self.run.plan_of(version).is_none() {
                self.open(List::Version(channel, version), channel);
            }
        }
        let Some(&Rollout { version, stage, ref waves }) = rollout else { return };
        if stage == Stage::Done {
            self.open(List::Version(channel, version), channel);
        } else if stage == Stage::Running {
            let wave = List::Wave { version, index: waves.len() - 1 };
            self.memory.wave = Some(wave);
            self.open(wave, channel);
        }
    }

    /// A wave's list has all who are online. Its check picks out those whom the wave admits.
    fn open(&mut self, list: List, channel: Channel) {
        if self.memory.opened_at.contains_key(&list) {
            return;
        }
        self.memory.opened_at.insert(list, self.place);
        for edge in
            self.run.tracked(channel).filter(|edge| !self.may_have_timed_out(*edge)).collect::<Vec<_>>()
        {
            let Some(known) = self.memory.edges.get(&edge) else { continue };
            let online_since = known.relays.values().chain(known.lost_relays.values()).min().copied();
            let heard_at = match list {
                List::Version(_, version) if version < known.first_version => None,
                List::Version(..) if self.run.presence(edge) == Presence::Steady => Some(known.since),
                List::Version(..) => online_since,
                // A lost relay admits nobody, so a new wave counts its edges as it does devices that sleep.
                List::Wave { .. } => known.relays.values().min().copied(),
            };
            if let Some(heard_at) = heard_at {
                self.add(list, edge, heard_at);
            }
        }
    }

    fn add(&mut self, list: List, edge: Edge, heard_at: Place) {
        // The center may have forgotten it already, and not yet have said so.
        if self.is_being_forgotten(edge) {
            return;
        }
        let known_since = self.memory.edges[&edge].since;
        let listings = self.memory.lists.entry(list).or_default();
        if listings.get(&edge).is_none_or(|listing| listing.has_left) {
            listings.insert(
                edge,
                Listing { since: self.place, known_since, heard_at, rejected_at: None, has_left: false },
            );
        }
    }

    fn hear(&mut self, edge: Edge, relay: Relay, news: News) {
        match news {
            News::Online { is_current } => {
                // The center may have taken it off already, and must now list it once more.
                if self.is_being_forgotten(edge) {
                    *self.departures.entry(self.run.edges[&edge].channel).or_default() += 1;
                }
                if is_current || !self.forgotten.contains(&edge) {
                    self.forgotten.remove(&edge);
                    self.come(edge, relay);
                } else {
                    // It may show for a while, and then leave again.
                    self.take_off(edge);
                }
            }
            News::Passing | News::Left => {
                // An answer may give an edge an entry, which its timer then drops as it does any other.
                if news == News::Passing && !self.has_known(edge, self.place) {
                    *self.departures.entry(self.run.edges[&edge].channel).or_default() += 1;
                }
                let Some(known) = self.memory.edges.get_mut(&edge) else { return };
                known.lost_relays.remove(&relay);
                if news == News::Left && known.relays.remove(&relay).is_some() {
                    known.last_contact_ms = self.clock_ms;
                }
                self.drop_pods_that_were_on_no_list();
            }
            News::Rejected(_) if self.diverged.contains(self.run.edges[&edge].channel) => {}
            News::Rejected(version) => {
                let listings =
                    self.memory.lists.get_mut(&List::Version(self.run.edges[&edge].channel, version));
                if let Some(listing) = listings.and_then(|listings| listings.get_mut(&edge)) {
                    listing.rejected_at.get_or_insert(self.place);
                }
            }
            News::Goodbye => {
                if self.run.presence(edge) == Presence::Ephemeral && self.said_goodbye.contains(&edge) {
                    self.take_off(edge);
                }
            }
            News::Acked(_) | News::PassedOver { .. } => {}
        }
    }

    /// Rule 1: an edge that comes later is added, to all that it has missed since the center first heard of it.
    fn come(&mut self, edge: Edge, relay: Relay) {
        let channel = self.run.edges[&edge].channel;
        if self.may_have_timed_out(edge) {
            self.memory.edges.remove(&edge);
            *self.departures.entry(channel).or_default() += 1;
        }
        // A message that was sent before an edge first came was not meant for it.
        let first_version = self.newest_stored(channel) + u64::from(channel != STATE);
        let known = self.memory.edges.entry(edge).or_insert(Known {
            since: self.place,
            first_version,
            comings: Vec::new(),
            relays: BTreeMap::new(),
            lost_relays: BTreeMap::new(),
            last_contact_ms: self.clock_ms,
        });
        known.comings.push((self.place, self.clock_ms));
        known.relays.entry(relay).or_insert(self.place);
        known.lost_relays.remove(&relay);

        let missed = List::Version(channel, known.first_version)..=List::Version(channel, u64::MAX);
        let mut lists: Vec<_> = self.memory.opened_at.range(missed).map(|(list, _)| *list).collect();
        lists.extend(self.memory.wave.filter(|_| channel == STATE));
        for list in lists {
            self.add(list, edge, self.place);
        }
    }

    /// Rule 2: only a forget, or the goodbye of an ephemeral edge, comes here.
    fn take_off(&mut self, edge: Edge) {
        self.memory.take_off(edge);
        *self.departures.entry(self.run.edges[&edge].channel).or_default() += 1;
    }

    /// An ephemeral edge that has gone before its channel's first version owes nothing.
    fn drop_pods_that_were_on_no_list(&mut self) {
        let Memory { edges, in_effect, .. } = &mut self.memory;
        edges.retain(|edge, known| {
            let own = &self.run.edges[edge];
            own.habits.presence != Presence::Ephemeral
                || !known.relays.is_empty()
                || !known.lost_relays.is_empty()
                || in_effect.iter().any(|(channel, ..)| *channel == own.channel)
        });
    }

    fn lose_relay(&mut self, relay: Relay) {
        for known in self.memory.edges.values_mut() {
            if let Some(heard_at) = known.relays.remove(&relay) {
                known.lost_relays.insert(relay, heard_at);
                known.last_contact_ms = self.clock_ms;
            }
        }
    }

    fn is_being_forgotten(&self, edge: Edge) -> bool {
        self.forgetting.get(&edge).is_some_and(|calls| *calls > 0)
    }

    /// A timer keeps an edge off new lists. It takes the edge off none that it is on.
    fn may_have_timed_out(&self, edge: Edge) -> bool {
        let Some(known) = self.memory.edges.get(&edge) else { return false };
        let mut timer_ms = self.run.forget_after_ms;
        if self.run.presence(edge) == Presence::Ephemeral && known.lost_relays.is_empty() {
            timer_ms = timer_ms.min(self.run.forget_ephemeral_after_ms);
        }
        known.relays.is_empty() && self.clock_ms - known.last_contact_ms >= timer_ms
    }

    fn note_shown(&mut self, channel: Channel, asked_at: Place) {
        // A center whose disk is full still answers, from memory.
        if self.is_store_failing {
            return;
        }
        let shown = self.shown.entry(channel).or_default();
        *shown = asked_at.max(*shown);
    }

    /// What a center that started from the store as it is now would have to know.
    fn after_a_crash(&self) -> Memory<'a> {
        let is_kept = |edge: &Edge, heard_at: Place| {
            let shown = self.shown.get(self.run.edges[edge].channel).copied().unwrap_or(0);
            heard_at < self.durable.max(shown)
        };
        let mut memory = self.memory.clone();
        for edge in self.forgetting.keys().filter(|edge| self.is_being_forgotten(**edge)) {
            memory.take_off(*edge);
        }
        for listings in memory.lists.values_mut() {
            listings.retain(|edge, listing| is_kept(edge, listing.heard_at));
            for listing in listings.values_mut() {
                listing.rejected_at.take_if(|heard_at| *heard_at >= self.durable);
            }
        }
        memory.edges.retain(|edge, known| is_kept(edge, known.since));
        for known in memory.edges.values_mut() {
            let mut comings = known.comings.iter().rev();
            let newest_durable = comings.find(|(heard_at, _)| *heard_at < self.durable);
            known.last_contact_ms = newest_durable.unwrap_or(&known.comings[0]).1;
            known.lost_relays.append(&mut known.relays);
            // The store may have either its old relay or its new one.
            if known.comings.last().is_some_and(|(heard_at, _)| *heard_at >= self.durable) {
                known.lost_relays.clear();
            }
        }
        memory
    }
}

impl Memory<'_> {
    fn take_off(&mut self, edge: Edge) {
        self.edges.remove(&edge);
        for listing in self.lists.values_mut().filter_map(|listings| listings.get_mut(&edge)) {
            listing.has_left = true;
        }
    }
}
