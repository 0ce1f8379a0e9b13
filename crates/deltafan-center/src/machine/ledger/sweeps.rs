//! Changes to many entries at once. Each is made a slice at a time, so that reports never wait long.
//!
//! They run in the order asked for, so that a link's slots are gone before its relay's entries are judged.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use deltafan_api::{ErrorCode, Forgotten, Refusal};
use deltafan_core::{ChannelName, EdgeId, Version};

use super::books::Books;
use super::entries::Pass;
use super::entry::EntryId;
use super::erasure::Erased;
use super::standing::{Contact, Standing};
use crate::events::{NewEvent, counted};
use crate::machine::link::LinkId;
use crate::machine::outbox::Outbox;
use crate::machine::relays::{RelayId, Relays};
use crate::machine::request::{Reply, RequestId};
use crate::machine::settings::Settings;
use crate::machine::time::Now;

/// What a sweep reads and changes, besides the books.
pub(crate) struct SweepTerms<'a> {
    pub(crate) relays: &'a mut Relays,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) settings: &'a Settings,
    pub(crate) now: Now,
    /// Each channel's newest version.
    pub(crate) newest: &'a dyn Fn(&ChannelName) -> Version,
    pub(crate) erased: &'a dyn Fn(&ChannelName) -> Erased,
    /// Gains the channels whose counts may have changed.
    pub(crate) changed: Vec<ChannelName>,
}

#[derive(Debug)]
enum Sweep {
    /// The link has ended, which says nothing of whether its edges are still there.
    Release { link: LinkId, channels: BTreeSet<ChannelName> },
    /// A relay is back and has announced all its edges, so those that are still lost have left.
    Depart { at: Option<(RelayId, ChannelName)>, pass: Pass },
    /// Forgets the entries that have been away too long, or were last seen behind one of `relays`.
    Forget { relays: Vec<RelayId>, caller: Option<RequestId>, channel: Option<ChannelName>, pass: Pass },
    /// Takes out the texts about what is erased: in one channel, or in all that come after it too.
    Erase { channel: Option<ChannelName>, goes_on: bool, pass: Pass },
    /// Forgets nothing until it has checked that none of the edges is online: on the channel `only`, or on any.
    ForgetEdges {
        caller: RequestId,
        edges: Vec<EdgeId>,
        only: Option<ChannelName>,
        checked: usize,
        knows_some: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Sweeps {
    queue: VecDeque<Sweep>,
    /// The edges whose last entry the first sweep has removed.
    forgotten: u64,
    /// Whether texts have been erased since this was last asked.
    has_erased: bool,
    /// The channels in which each relay has had lost entries since it last announced all.
    lost: BTreeMap<RelayId, BTreeSet<ChannelName>>,
}

impl Sweeps {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn note_lost(&mut self, relay: RelayId, channel: &ChannelName) {
        self.lost.entry(relay).or_default().insert(channel.clone());
    }

    pub(super) fn release(&mut self, link: LinkId, channels: BTreeSet<ChannelName>) {
        self.queue.push_back(Sweep::Release { link, channels });
    }

    /// Follows a relay's announcing all its edges.
    pub(super) fn depart(&mut self) {
        self.queue.push_back(Sweep::Depart { at: None, pass: Pass::default() });
    }

    pub(super) fn forget(&mut self, relays: Vec<RelayId>, caller: Option<RequestId>) {
        self.queue.push_back(Sweep::Forget { relays, caller, channel: None, pass: Pass::default() });
    }

    pub(super) fn forget_edges(&mut self, caller: RequestId, edges: Vec<EdgeId>, only: Option<ChannelName>) {
        self.queue.push_back(Sweep::ForgetEdges { caller, edges, only, checked: 0, knows_some: false });
    }

    /// `None` is every channel.
    pub(super) fn erase(&mut self, only: Option<ChannelName>) {
        let (goes_on, pass) = only.as_ref().map_or((true, Pass::default()), |_| (false, Pass::start()));
        self.queue.push_back(Sweep::Erase { channel: only, goes_on, pass });
    }

    pub(super) fn take_has_erased(&mut self) -> bool {
        std::mem::take(&mut self.has_erased)
    }

    /// Does one slice. Returns whether that ended a sweep that a caller waited for.
    pub(super) fn step(&mut self, books: &mut Books, terms: &mut SweepTerms) -> bool {
        let Some(mut sweep) = self.queue.pop_front() else { return false };
        let mut budget = Budget(terms.settings.slice_edges);
        while budget.0 > 0 {
            if !self.advance(&mut sweep, &mut budget, books, terms) {
                return self.end(sweep, terms);
            }
        }
        self.queue.push_front(sweep);
        false
    }

    /// Works on one channel or edge. Returns false if the sweep has nothing left to do.
    fn advance(
        &mut self,
        sweep: &mut Sweep,
        budget: &mut Budget,
        books: &mut Books,
        terms: &mut SweepTerms,
    ) -> bool {
        let (settings, now) = (terms.settings, terms.now);
        let slice = budget.0;
        budget.spend(settings.slice_edges / settings.slice_channels());
        match sweep {
            Sweep::Release { link, channels } => {
                let Some(channel) = channels.first().cloned() else { return false };
                let released: Vec<RelayId> = books.edit(&channel, settings, now, |book, indexes| {
                    std::iter::from_fn(|| book.release_one(*link, indexes)).take(slice).collect()
                });
                if released.len() < slice {
                    channels.pop_first();
                }
                if let Some(relay) = released.first() {
                    self.note_lost(*relay, &channel);
                    terms.changed.push(channel);
                }
                budget.spend(released.len());
            }
            Sweep::Depart { at, pass } => {
                // A relay may be lost again between two slices, and its channels must then stay noted.
                let is_back = |relay| terms.relays.has_announced_all(relay);
                let Some((&relay, channels)) = self.lost.iter_mut().find(|(relay, _)| is_back(**relay))
                else {
                    return false;
                };
                let Some(channel) = channels.first().cloned() else {
                    self.lost.remove(&relay);
                    return true;
                };
                if at.replace((relay, channel.clone())) != *at {
                    *pass = Pass::default();
                }
                let has_left = |it: &Standing| it.contact == Contact::Lost && is_back(it.relay);
                let absent = Contact::Offline { newest: (terms.newest)(&channel) };
                let found = visit(books, &channel, pass, slice, has_left, budget);
                books.edit(&channel, settings, now, |book, indexes| {
                    found.iter().for_each(|(id, relay)| book.set_contact(*id, *relay, absent, indexes));
                });
                if !pass.is_running() {
                    channels.pop_first();
                }
                terms.changed.extend((!found.is_empty()).then_some(channel));
            }
            Sweep::Forget { relays, channel, pass, .. } => {
                if !pass.is_running() {
                    *channel = books.channel_after(channel.as_ref()).cloned();
                }
                let Some(channel) = channel else { return false };
                let mut found = visit(books, channel, pass, slice, |it| !it.is_online(), budget);
                books.edit(channel, settings, now, |book, indexes| {
                    found.retain(|(id, relay)| {
                        let away = book.entries().get(*id).map(|it| now.wall_ms().since(it.last_contact()));
                        relays.contains(relay) || away >= Some(settings.forget_after)
                    });
                    found.iter().for_each(|(id, _)| self.forgotten += u64::from(book.forget(*id, indexes)));
                });
                terms.changed.extend((!found.is_empty()).then(|| channel.clone()));
            }
            Sweep::Erase { channel, goes_on, pass } => {
                if !pass.is_running() {
                    *channel = books.channel_after(channel.as_ref()).filter(|_| *goes_on).cloned();
                }
                let Some(channel) = channel else { return false };
                let erased = (terms.erased)(channel);
                if erased != Erased::default() {
                    let found = visit(books, channel, pass, slice, |_| true, budget);
                    let ids: Vec<_> = found.into_iter().map(|(id, _)| id).collect();
                    books.edit(channel, settings, now, |book, _| {
                        erased.apply_to_entries(book.entries_mut(), &ids)
                    });
                    self.has_erased = true;
                } else {
                    *pass = Pass::default();
                }
            }
            Sweep::ForgetEdges { edges, only, checked, knows_some, .. } if *checked < edges.len() => {
                let known = next_to_forget(books, &edges[*checked], only.as_ref());
                if known.as_ref().is_some_and(|(.., is_online)| *is_online) {
                    return false;
                }
                (*checked, *knows_some) = (*checked + 1, *knows_some || known.is_some());
            }
            Sweep::ForgetEdges { edges, only, .. } => {
                let Some(id) = edges.last() else { return false };
                // An edge that has come online since the check keeps the entries that it still has.
                let Some((channel, entry, false)) = next_to_forget(books, id, only.as_ref()) else {
                    edges.pop();
                    return true;
                };
                let was_last = books.edit(&channel, settings, now, |book, it| book.forget(entry, it));
                self.forgotten += u64::from(was_last || only.is_some());
                terms.changed.push(channel);
            }
        }
        true
    }

    fn end(&mut self, sweep: Sweep, terms: &mut SweepTerms) -> bool {
        let edges = std::mem::take(&mut self.forgotten);
        let forgotten = Ok(Reply::Forgotten(Forgotten { edges }));
        let (caller, response) = match sweep {
            Sweep::Release { .. } | Sweep::Depart { .. } | Sweep::Erase { .. } => return false,
            Sweep::Forget { relays, caller, .. } => {
                for relay in relays {
                    self.lost.remove(&relay);
                    terms.relays.forget(relay);
                }
                (caller, forgotten)
            }
            Sweep::ForgetEdges { caller, edges, checked, .. } if checked < edges.len() => {
                let message = format!(
                    "edge {} is online; stop it first, or name a channel that it has left (--channel)",
                    edges[checked]
                );
                (Some(caller), Err(Refusal::new(ErrorCode::Conflict, message)))
            }
            Sweep::ForgetEdges { caller, knows_some, .. } => {
                let unknown = || Refusal::new(ErrorCode::NotFound, "the center knows none of these edges");
                (Some(caller), if knows_some { forgotten } else { Err(unknown()) })
            }
        };
        if edges > 0 {
            tracing::info!(edges, on_request = caller.is_some(), "forgot edges");
        }
        if edges > 0 && caller.is_none() {
            let deed = format!("forgot {}, after --forget-after", counted(edges, "edge"));
            terms.outbox.record(NewEvent::new("edges.forgotten", deed).with("forgotten", edges));
        }
        caller.map(|caller| terms.outbox.respond(caller, response)).is_some()
    }
}

/// An entry of the edge, and whether the edge is online: on the channel `only`, or on any.
fn next_to_forget(
    books: &Books,
    id: &EdgeId,
    only: Option<&ChannelName>,
) -> Option<(ChannelName, EntryId, bool)> {
    let Some(channel) = only else {
        let edge = books.directory().get(id)?;
        return edge.next_entry(None).map(|(channel, entry)| (channel.clone(), entry, edge.is_online()));
    };
    let entry = books.get(channel)?.entries().get(books.directory().entry_of(id, channel)?)?;
    Some((channel.clone(), entry.id, entry.standing.is_online()))
}

/// What is left of a slice, in entries.
struct Budget(usize);

impl Budget {
    fn spend(&mut self, entries: usize) {
        self.0 = self.0.saturating_sub(entries);
    }
}

/// The next slice of a channel's entries that `wanted` accepts, with their relays. `wanted` may look only
/// at relay and contact. A pass that is not running starts, unless the counts show that it would find none.
fn visit(
    books: &Books,
    channel: &ChannelName,
    pass: &mut Pass,
    slice: usize,
    wanted: impl Fn(&Standing) -> bool,
    budget: &mut Budget,
) -> Vec<(EntryId, RelayId)> {
    let entries = books.get(channel).map(|book| book.entries());
    let Some(entries) = entries.filter(|it| it.has_any(&wanted)) else {
        *pass = Pass::default();
        return Vec::new();
    };
    if !pass.is_running() {
        *pass = Pass::start();
    }
    let found = entries.step(pass, slice, wanted);
    budget.spend(if pass.is_running() { slice } else { entries.len() });
    found.into_iter().filter_map(|id| Some((id, entries.get(id)?.standing.relay))).collect()
}
