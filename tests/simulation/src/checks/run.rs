//! A journal, with the tables that several checks need.

use std::collections::BTreeMap;

use super::{digest, lineage::Lineage, lists::Lists};
use crate::facts::{Cause, Channel, Content, Edge, Entry, Fact, Habits, Place, Plan, Presence, STATE, Write};

pub(super) struct Subscriber<'a> {
    pub(super) id: Option<&'a str>,
    pub(super) label: &'a str,
    pub(super) channel: Channel,
    pub(super) habits: Habits,
    exists_since: Place,
    /// Each version that it has acked, with the place of its first ack.
    acks: BTreeMap<u64, Place>,
    /// The same for the messages that it has run.
    runs: BTreeMap<u64, Place>,
}

#[derive(Default)]
pub(super) struct Run<'a> {
    pub(super) journal: &'a [Entry],
    pub(super) edges: BTreeMap<Edge, Subscriber<'a>>,
    pub(super) writes: BTreeMap<usize, (Channel, &'a Write)>,
    pub(super) submitted_at: BTreeMap<usize, Place>,
    pub(super) lineage: Lineage<'a>,
    pub(super) clock_jumps: Vec<(Place, i64)>,
    pub(super) backed_up_at: Place,
    history_versions: usize,
    pub(super) forget_after_ms: u64,
    pub(super) forget_ephemeral_after_ms: u64,
    /// The publish that has each digest.
    publishes: BTreeMap<String, usize>,
}

impl<'a> Run<'a> {
    pub(super) fn of(journal: &'a [Entry]) -> Self {
        let mut run = Self { journal, ..Self::default() };
        for (place, entry) in journal.iter().enumerate() {
            run.enter(place, &entry.fact);
        }
        run.lineage = Lineage::of(journal, &run.writes);
        run
    }

    fn enter(&mut self, place: Place, fact: &'a Fact) {
        match *fact {
            Fact::Retention { history_versions, forget_after_ms, forget_ephemeral_after_ms } => {
                self.history_versions = history_versions;
                self.forget_after_ms = forget_after_ms;
                self.forget_ephemeral_after_ms = forget_ephemeral_after_ms;
            }
            Fact::Exists { edge, ref id, ref label, channel, habits } => {
                let subscriber = Subscriber {
                    id: id.as_deref(),
                    label,
                    channel,
                    habits,
                    exists_since: place,
                    acks: BTreeMap::new(),
                    runs: BTreeMap::new(),
                };
                self.edges.insert(edge, subscriber);
            }
            Fact::Submitted { write, channel, ref what } => {
                self.writes.insert(write, (channel, what));
                self.submitted_at.insert(write, place);
                if let Write::Publish { content, .. } = what {
                    self.publishes.insert(digest(content), write);
                }
            }
            Fact::Acked { edge, version } => {
                self.edges.entry(edge).and_modify(|own| _ = own.acks.entry(version).or_insert(place));
            }
            Fact::Ran { edge, number, .. } => {
                self.edges.entry(edge).and_modify(|own| _ = own.runs.entry(number).or_insert(place));
            }
            Fact::ClockJumped { by_ms } => self.clock_jumps.push((place, by_ms)),
            Fact::BackedUp => self.backed_up_at = place,
            _ => {}
        }
    }

    pub(super) fn facts(&self) -> impl Iterator<Item = &'a Fact> + use<'a> {
        self.journal.iter().map(|entry| &entry.fact)
    }

    /// Shows `judge` each fact, with the lists as they stood just before it.
    pub(super) fn replay(
        &self,
        mut judge: impl FnMut(&Lists, Place, &'a Fact) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut lists = Lists::new(self);
        for (place, entry) in self.journal.iter().enumerate() {
            lists.move_to(place);
            judge(&lists, place, &entry.fact)
                .map_err(|evidence| format!("at {} ms {evidence}", entry.at_ms))?;
            lists.follow(&entry.fact);
        }
        Ok(())
    }

    /// The subscribers of `channel` that are edges, not observers.
    pub(super) fn tracked(&self, channel: Channel) -> impl Iterator<Item = Edge> {
        self.tracked_before(channel, Place::MAX)
    }

    pub(super) fn tracked_before(&self, channel: Channel, place: Place) -> impl Iterator<Item = Edge> {
        let is_tracked =
            move |own: &Subscriber| own.channel == channel && own.id.is_some() && own.exists_since < place;
        self.edges.iter().filter(move |(_, own)| is_tracked(own)).map(|(edge, _)| *edge)
    }

    pub(super) fn presence(&self, edge: Edge) -> Presence {
        self.edges[&edge].habits.presence
    }

    /// The versions that the edge had acked before `place`.
    pub(super) fn acks_before(&self, edge: Edge, place: Place) -> impl Iterator<Item = u64> {
        self.edges[&edge].acks.iter().filter(move |(_, at)| **at < place).map(|(version, _)| *version)
    }

    pub(super) fn has_run(&self, edge: Edge, number: u64, before: Place) -> bool {
        self.edges[&edge].runs.get(&number).is_some_and(|at| *at < before)
    }

    /// Whether history had dropped the version when the center last started before `place`.
    pub(super) fn was_dropped_before_a_restart(&self, channel: Channel, version: u64, place: Place) -> bool {
        let started_at = self.journal[..place].iter().rposition(|entry| entry.fact == Fact::CenterStarted);
        self.lineage.later(channel, version, started_at.unwrap_or(0)).count() >= self.history_versions
    }

    /// Whether someone has tried to cancel the message.
    pub(super) fn may_be_cancelled(&self, number: u64) -> bool {
        self.writes.values().any(|(_, write)| **write == Write::Cancel { number })
    }

    /// Whether the message's time was up before `place`, by any clock that the center has had.
    pub(super) fn may_have_expired(&self, number: u64, place: Place) -> bool {
        let Some(message) = self.lineage.messages.get(&number) else { return false };
        let jumps = self.clock_jumps.iter().filter(|(at, _)| *at < place);
        let jumped_ms: u64 = jumps.map(|(_, by_ms)| by_ms.unsigned_abs()).sum();
        let submitted_ms = self.journal[self.submitted_at[&message.write]].at_ms;
        self.journal[place].at_ms + jumped_ms >= submitted_ms + message.ttl_ms
    }

    /// A stock client's ack does not say whether it passed over the message in a version that a restore has lost.
    pub(super) fn cannot_tell_of(&self, edge: Edge, number: u64, place: Place) -> bool {
        self.edges[&edge].habits.is_stock && self.lineage.is_from_before_a_recovery(number, place)
    }

    /// Whether `version` is of a history that never had the message, as after a restore.
    pub(super) fn is_missing_from(&self, version: u64, number: u64) -> bool {
        let message = self.lineage.messages.get(&number);
        message.is_none_or(|message| !self.lineage.includes(message.channel, version, message.version))
    }

    /// The content of each publish, with its write and its plan.
    pub(super) fn publishes(&self) -> impl Iterator<Item = (usize, &'a Content, Option<&'a Plan>)> {
        self.writes.iter().filter_map(|(write, (_, what))| match what {
            Write::Publish { content, plan } => Some((*write, content, plan.as_ref())),
            _ => None,
        })
    }

    /// The write that published this version of the channel of keys.
    pub(super) fn publish_of(&self, version: u64) -> Option<usize> {
        let made =
            self.lineage.versions.get(&(STATE, version)).filter(|made| made.cause == Cause::Publish)?;
        self.publishes.get(made.digest).copied()
    }

    pub(super) fn plan_of(&self, version: u64) -> Option<&'a Plan> {
        match self.writes[&self.publish_of(version)?].1 {
            Write::Publish { plan, .. } => plan.as_ref(),
            _ => None,
        }
    }
}
