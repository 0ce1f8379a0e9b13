//! Entering one channel's part of a shard's report in the channel's ledger.
//!
//! This file turns slots into entries, and goes through the report in order. `answers` has what each answer
//! does to an entry.

pub(super) mod answers;
pub(super) mod erasure;
pub(super) mod wave_places;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use deltafan_core::results::{MessageOutcome, Span, Spans};
use deltafan_core::{Answers, Position, Version};
use deltafan_link::{Acked, Announcement, ChannelReport, GaveResults, MAX_SLOTS_PER_SHARD, Slots};

use self::answers::AckContext;
use super::channel_ledger::{ChannelLedger, NoRoom};
use super::channel_log::{ChannelContext, MessageLog};
use super::entries::exceptions::{Exceptions, Numbers};
use super::entry::{Entry, EntryId};
use super::indexes::Indexes;
use super::slots::Shard;
use super::standing::{Contact, Cursor, Standing};

/// How the releases of deltafan's own clients begin. These clients give results whenever they run messages.
const OWN_CLIENTS: [&str; 2] = ["rust/", "typescript/"];

/// Where a report comes from.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Source {
    pub(crate) shard: Shard,
    /// The newest mark that the relay had been sent when it heard all this.
    pub(crate) mark: u64,
    /// Whether the relay is sending its edges away. They are then lost, as if it had crashed.
    pub(crate) is_draining: bool,
    /// Whether the relay is repeating what it heard before this link began, which may be long ago.
    pub(crate) is_catching_up: bool,
    /// Whether the relay heard all this after the center last lost a link.
    pub(crate) is_after_last_loss: bool,
}

/// Which of a report's answers are about the center's own history.
pub(crate) struct Trust<'a> {
    /// Answers to other versions are dropped.
    pub(crate) is_published: &'a dyn Fn(Version) -> bool,
    /// Whether some edges may know the channel's versions as those of another history.
    pub(crate) is_diverged: bool,
}

/// What some edges have reported for an audit.
#[derive(Debug)]
pub(crate) struct AuditReport {
    pub(crate) id: u64,
    /// The position that they hold. `None` if they cannot be asked.
    pub(crate) position: Option<Position>,
    pub(crate) reporters: Vec<EntryId>,
}

/// What a report held that is of use to the center's other parts.
#[derive(Debug, Default)]
pub(crate) struct Heard {
    /// The entries that are gone, since their edges have left.
    pub(crate) removed: Vec<EntryId>,
    /// The entries that must answer again.
    pub(crate) to_probe: Vec<EntryId>,
    /// The entries with both an ack and a nack of the newest version, in an order that is not known.
    pub(crate) crossed: Vec<EntryId>,
    /// Whether an edge may have become pending for an old version.
    pub(crate) may_be_pending: bool,
    pub(crate) audited: Vec<AuditReport>,
    /// The slots for which there is no room.
    pub(crate) refused: BTreeMap<NoRoom, Slots>,
    pub(crate) acks: u64,
    pub(crate) nacks: u64,
}

/// One report, while it is being entered.
struct Reading<'a> {
    ledger: &'a mut ChannelLedger,
    indexes: &'a mut Indexes,
    context: &'a ChannelContext<'a>,
    source: Source,
    /// The slots of edges that are not online, and only carry answers. Such a slot lasts for this one report,
    /// so it is not put in a slot table.
    passing: BTreeMap<u32, EntryId>,
    /// The entries that may be away by the end of the report.
    leaving: Vec<EntryId>,
    heard: Heard,
}

pub(super) fn enter_report(
    ledger: &mut ChannelLedger,
    mut report: ChannelReport,
    source: Source,
    trust: &Trust,
    indexes: &mut Indexes,
    context: &ChannelContext,
) -> Heard {
    report.acked.retain(|acked| (trust.is_published)(acked.version));
    report.rejected.retain(|rejected| (trust.is_published)(rejected.version));
    context.log.erased().apply_to_report(&mut report);

    let may_be_pending = !(report.announced.is_empty() && report.withdrawn.is_empty());
    let heard = Heard { may_be_pending, ..Heard::default() };
    let mut reading =
        Reading { ledger, indexes, context, source, passing: BTreeMap::new(), leaving: Vec::new(), heard };
    reading.take_announcements(&mut report, trust);
    reading.take_live_connections(&report);
    reading.take_answers(&mut report, trust);
    reading.take_notes(&report);
    reading.take_departures(&report);
    reading.heard
}

impl Reading<'_> {
    fn take_announcements(&mut self, report: &mut ChannelReport, trust: &Trust) {
        if report.announced.is_empty() {
            return;
        }
        let shard = self.source.shard;
        let now = self.context.now.instant;
        let answering = answering_slots(report, trust);
        let exceptions = self.context.log.messages().and_then(|log| Exceptions::joining_at(log.newest()));
        let mut subscribed = Vec::new();
        for announcement in std::mem::take(&mut report.announced) {
            let Announcement { slot, online, has_subscribed, .. } = announcement;
            let known = self.indexes.directory.entry_of(&announcement.edge, &report.channel);
            if !online || known != self.ledger.slots().entry_in(shard, slot) {
                self.release(slot, Contact::Offline);
            }
            // Anyone can send an answer over HTTP under any id. If that answer is dropped, it must not add an
            // edge.
            let is_news = has_subscribed || answering.contains(slot) || known.is_some();
            // An edge that was forgotten and is online again may send its answers through any relay.
            let is_online = || {
                known.and_then(|id| self.ledger.entries().get(id)).is_some_and(|it| it.standing.is_online())
            };
            let is_late = !online
                && self.indexes.forgotten.has(&announcement.edge, &report.channel, now)
                && !is_online();
            if slot >= MAX_SLOTS_PER_SHARD || is_late || !(online || is_news) {
                continue;
            }
            let mark = self.source.mark;
            if online && self.indexes.forgotten.note_online(&announcement.edge, &report.channel, mark, now) {
                // The return must be saved as promptly as a new entry. Otherwise, after a crash, the stored
                // note that the edge was forgotten would take it off its lists.
                self.indexes.with_new_entries.insert(report.channel.clone());
            }
            match self.ledger.enter(shard, announcement, known, &exceptions, self.indexes, self.context) {
                Ok(id) if online => {
                    self.ledger.assign(shard, slot, id, self.indexes, self.context);
                    subscribed.push(id);
                }
                Ok(id) => {
                    if has_subscribed {
                        self.ledger.note_visit(id, shard.relay, self.indexes, self.context);
                    }
                    self.passing.insert(slot, id);
                    self.leaving.push(id);
                }
                Err(no_room) => {
                    self.heard.refused.entry(no_room).or_default().insert(slot);
                }
            }
        }
        let is_after_last_loss = self.source.is_after_last_loss;
        self.ledger.entries_mut().change(&subscribed, |standing| {
            standing.said_goodbye = false;
            if is_after_last_loss {
                standing.note_live_connection();
            }
        });
        if !self.indexes.lost.is_empty() {
            self.heard.to_probe.extend(self.ledger.online_with_a_lost_relay(&subscribed));
        }
    }

    /// Notes the edges that have just spoken on this shard's connections, where that shows that they have left
    /// a lost relay.
    fn take_live_connections(&mut self, report: &ChannelReport) {
        if !self.source.is_after_last_loss
            || self.indexes.lost.is_empty()
            || !self.ledger.entries().has_any(Standing::is_online_with_a_lost_relay)
        {
            return;
        }
        let acks = report.acked.iter().map(|line| &line.slots);
        let nacks = report.rejected.iter().map(|line| &line.slots);
        for slots in acks.chain(nacks).chain([&report.goodbye]) {
            let ids = self.ledger.slots().entries_in(self.source.shard, slots);
            self.ledger.entries_mut().change(&ids, Standing::note_live_connection);
        }
    }

    fn take_answers(&mut self, report: &mut ChannelReport, trust: &Trust) {
        let ChannelContext { log, head, now, .. } = self.context;
        // The order of answers does not matter on a message channel. There the cursor decides, and it is
        // never taken back.
        if log.messages().is_none() {
            self.note_crossed_nacks(report);
        }
        for withdrawn in &report.withdrawn {
            let ids = self.entries_in(&withdrawn.slots);
            answers::withdraw(self.ledger.entries_mut(), &ids, withdrawn.keep, *now);
        }
        if let Some(messages) = log.messages() {
            let mut giving_results = Slots::new();
            for line in std::mem::take(&mut report.gave_results) {
                // Even if the line is dropped, these edges' acks must not be read as "all ran".
                giving_results |= &line.slots;
                if (trust.is_published)(line.version) {
                    self.take_results(line, &report.left, messages);
                }
            }
            // A cursor is never taken back. So while the channel has diverged, an ack must not move it,
            // because the acked version may be that of the other history.
            for acked in report.acked.iter().filter(|_| !trust.is_diverged) {
                self.infer_results(acked, &(&acked.slots - &giving_results), messages);
            }
        }

        let numbers = if log.messages().is_some() { Numbers::Messages } else { Numbers::Versions };
        for Acked { version, result, slots } in std::mem::take(&mut report.acked) {
            let ids = self.entries_in(&slots);
            let is_rolling_out = head.waves.is_some() && version == head.version;
            let mark = if is_rolling_out { self.source.mark } else { 0 };
            let context = AckContext { mark, numbers, undone: log.undone() };
            let result = result.map(Arc::new);
            let outweighed = answers::ack(self.ledger.entries_mut(), &ids, version, &result, &context, *now);
            if numbers == Numbers::Versions && version == head.version {
                self.heard.crossed.extend(outweighed);
            }
            self.heard.acks += ids.len() as u64;
        }
        for rejected in std::mem::take(&mut report.rejected) {
            let ids = self.entries_in(&rejected.slots);
            answers::nack(self.ledger.entries_mut(), &ids, rejected.version, rejected.reason, numbers, *now);
            self.heard.nacks += ids.len() as u64;
            // Note these edges' waves now, so that the gate sees their nacks before the pass over all entries
            // reaches them.
            self.ledger.place(&ids, self.context);
        }
        let passing: Vec<_> = self.passing.values().copied().collect();
        self.ledger.place(&passing, self.context);
    }

    /// Finds the nacks that may have crossed an ack of the same version, which came through another relay.
    fn note_crossed_nacks(&mut self, report: &ChannelReport) {
        let newest = self.context.head.version;
        for line in report.rejected.iter().filter(|line| line.version == newest) {
            let mut ids = self.entries_in(&line.slots);
            ids.retain(|id| self.may_have_acked_since(*id, newest));
            self.heard.crossed.extend(ids);
        }
    }

    /// Whether the edge's ack of `version` may be newer than its nack in this report.
    fn may_have_acked_since(&self, id: EntryId, version: Version) -> bool {
        let has_acked = self.answers_of(id).applied() == version;
        let is_elsewhere = self.ledger.slots().slots_of(id).any(|(shard, _)| shard != self.source.shard);
        if self.source.is_catching_up {
            // A relay that was away brings old news. Its old withdrawal may even have erased the newer ack
            // from the entry.
            has_acked || is_elsewhere
        } else {
            has_acked && is_elsewhere
        }
    }

    fn take_results(&mut self, line: GaveResults, leaving: &Slots, log: &dyn MessageLog) {
        // The cursor may be beyond the last message of the version that the line names, because an edge can
        // be ahead of that version, or of its relay.
        let results = line.results.up_to(log.newest());
        let has_cursor = log.last_in(line.version).is_some_and(|last| last >= results.cursor);
        let version = if has_cursor { line.version } else { self.context.head.version };
        let cursor = Cursor { number: results.cursor, version };
        let mut ids = self.entries_in(&(&line.slots - leaving));
        // The center may lack the spans that the relay has left out, because it takes no results while a
        // relay holds another history. Edges with such a gap are probed, and then report everything.
        let left_out = line.left_out.min(cursor.number);
        let entries = self.ledger.entries();
        let lacks_some =
            |id: &mut EntryId| entries.get(*id).is_some_and(|it| it.standing.cursor.number < left_out);
        self.heard.to_probe.extend(ids.extract_if(.., lacks_some));
        // Edges that are leaving cannot be probed, so their results are taken with the gap.
        ids.extend(self.entries_in(&(&line.slots & leaving)));
        answers::move_cursors(
            self.ledger.entries_mut(),
            &ids,
            cursor,
            |_| results.spans.clone(),
            self.context.now,
        );
    }

    /// An ack without results says that the edge has run the messages of that version.
    fn infer_results(&mut self, acked: &Acked, slots: &Slots, log: &dyn MessageLog) {
        let Some(number) = log.last_in(acked.version) else { return };
        let mut ids = self.entries_in(slots);
        ids.retain(|id| self.ledger.entries().get(*id).is_some_and(runs_what_it_acks));
        let cursor = Cursor { number, version: acked.version };
        let spans_after = |known| infer_spans(log, acked.version, known..number, acked.result.as_deref());
        answers::move_cursors(self.ledger.entries_mut(), &ids, cursor, spans_after, self.context.now);
    }

    fn take_notes(&mut self, report: &ChannelReport) {
        for line in &report.audited {
            let position = Position { version: line.version, digest: line.digest };
            let reporters = self.entries_in(&line.slots);
            self.heard.audited.push(AuditReport { id: line.id, position: Some(position), reporters });
        }
        for line in &report.unaudited {
            let reporters = self.entries_in(&line.slots);
            self.heard.audited.push(AuditReport { id: line.id, position: None, reporters });
        }
        let receiving = self.entries_in(&report.receiving);
        self.ledger.entries_mut().excuse_probe(&receiving);
        for id in self.entries_in(&report.superseded) {
            self.ledger.note_takeover(id, &mut self.indexes.duplicates, self.context.now.instant);
        }
    }

    fn take_departures(&mut self, report: &ChannelReport) {
        let said_goodbye = self.entries_in(&report.goodbye);
        self.ledger.entries_mut().change(&said_goodbye, |standing| standing.said_goodbye = true);
        let table_size = self.ledger.slots().size_of(self.source.shard.link) as u32;
        for slot in report.left.range(..table_size) {
            let has_moved = || {
                let id = self.ledger.slots().entry_in(self.source.shard, slot);
                id.is_some_and(|id| self.ledger.is_on_two_relays(id))
            };
            let is_sent_away = self.source.is_draining && !report.goodbye.contains(slot) && !has_moved();
            self.release(slot, if is_sent_away { Contact::Lost } else { Contact::Offline });
        }
        let is_online =
            |id: &EntryId| self.ledger.entries().get(*id).is_some_and(|it| it.standing.is_online());
        // An edge that is still online after its goodbye is probed. If it answers, the goodbye came from an
        // earlier process.
        self.heard.to_probe.extend(said_goodbye.into_iter().filter(is_online));
        self.heard.removed = self.ledger.remove_leavers(&self.leaving, self.indexes, self.context);
    }

    fn release(&mut self, slot: u32, away: Contact) {
        self.leaving.extend(self.ledger.release(self.source.shard, slot, away, self.indexes, self.context));
    }

    fn answers_of(&self, id: EntryId) -> Answers {
        self.ledger.entries().get(id).map(|entry| entry.standing.answers).unwrap_or_default()
    }

    fn entries_in(&self, slots: &Slots) -> Vec<EntryId> {
        let mut entries = self.ledger.slots().entries_in(self.source.shard, slots);
        if let Some((min, max)) = slots.min().zip(slots.max()) {
            let passing = self.passing.range(min..=max).filter(|(slot, _)| slots.contains(**slot));
            entries.extend(passing.map(|(_, id)| id));
        }
        entries
    }
}

/// Whether an ack without results means that the edge ran the messages. It does not for a gateway's client,
/// which runs nothing. Nor does it for one of deltafan's own clients, which would have given results.
fn runs_what_it_acks(entry: Entry) -> bool {
    let release = entry.profile().release.as_ref().map_or("", |release| release.as_str());
    !entry.standing.only_receives && !OWN_CLIENTS.iter().any(|client| release.starts_with(client))
}

/// What an ack of `version` says of the messages above `cursors.start`, up to `cursors.end`: the edge ran
/// those that the version had, and `result` is the output of the last.
fn infer_spans(log: &dyn MessageLog, version: Version, cursors: Range<u64>, result: Option<&str>) -> Spans {
    if cursors.is_empty() {
        return Spans::default();
    }
    let mut spans = Spans::default();
    let doubted = cursors.start + 1..=log.doubted_in(version).min(cursors.end);
    if !doubted.is_empty() {
        spans.set(Span::new(doubted, MessageOutcome::Unknown));
    }
    for gone in log.gone_from(version, cursors.start).iter() {
        spans.set(gone.clone());
    }
    let last = Span::new(cursors.end..=cursors.end, MessageOutcome::Ran).with_output(result);
    if last.output.is_some() && spans.get(cursors.end).is_none() {
        spans.set(last);
    }
    spans
}

/// The slots that have said something that counts. An edge that is not online needs that to get an entry, so
/// the set is left empty if the report announces no such edge.
fn answering_slots(report: &ChannelReport, trust: &Trust) -> Slots {
    let mut answering = Slots::new();
    if report.announced.iter().any(|announcement| !announcement.online) {
        let results = report.gave_results.iter().filter(|line| (trust.is_published)(line.version));
        let sets = results
            .map(|line| &line.slots)
            .chain(report.acked.iter().map(|line| &line.slots))
            .chain(report.rejected.iter().map(|line| &line.slots))
            .chain(report.audited.iter().map(|line| &line.slots));
        for slots in sets {
            answering |= slots;
        }
    }
    answering
}
