//! Entering one channel's part of a shard's report in its book.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use deltafan_core::results::{MessageOutcome, Span, Spans};
use deltafan_core::{Position, Version};
use deltafan_link::{Announcement, ChannelReport, MAX_SLOTS_PER_SHARD, Slots};
use deltafan_server::quota::Full;

use super::answers::{self, Account, AnswerTerms};
use super::book::{Book, Indexes};
use super::entry::EntryId;
use super::erasure::Erased;
use super::past::Past;
use super::slots::Shard;
use super::standing::{Contact, Cursor, Standing};
use super::target::Target;

/// What the ledger must be told of a channel in order to take a report on it.
pub(crate) struct ReportTerms<'a> {
    pub(crate) newest: Target,
    /// Answers to other versions are dropped.
    pub(crate) is_published: &'a dyn Fn(Version) -> bool,
    pub(crate) erased: Erased,
    /// The report's mark, while the newest version is rolling out, and else 0.
    pub(crate) mark: u64,
    /// Whether some edges may know the channel's versions as those of another history.
    pub(crate) is_diverged: bool,
    /// Whether the relay is sending its edges away. They are then lost, as if it had crashed.
    pub(crate) is_draining: bool,
    /// The newest wait or wave that is under way, or 0.
    pub(crate) arrival: u64,
    /// The newest few versions that were rolled back.
    pub(crate) rolled_back: &'a [Target],
    /// `None` unless the channel has, or last had, messages.
    pub(crate) messages: Option<&'a dyn MessageLog>,
}

/// What the ledger asks about a channel's messages.
pub(crate) trait MessageLog {
    /// The newest message's number.
    fn newest(&self) -> u64;
    /// The newest message's number in `version`, if that is known.
    fn last_in(&self, version: Version) -> Option<u64>;
    /// The messages above `number` that were sent by `version`, and that it did not have.
    fn gone_from(&self, version: Version, number: u64) -> Spans;
    /// Numbers up to this may have stood for other messages, before a restore.
    fn doubted(&self) -> u64;
}

/// What a report held that is of use to the center's other parts.
#[derive(Debug, Default)]
pub(crate) struct Heard {
    /// The entries that came online, whether or not they have left again.
    pub(crate) came: Vec<EntryId>,
    /// The entries that rejected a version, or answered without being online behind this relay.
    pub(crate) others: Vec<EntryId>,
    /// The entries that were ephemeral, and are forgotten.
    pub(crate) forgotten: Vec<EntryId>,
    /// The entries that said goodbye, and are online elsewhere. An answer from there shows a later process.
    pub(crate) lingering: Vec<EntryId>,
    /// Whether an edge may have become pending for an old version.
    pub(crate) may_be_pending: bool,
    /// Each audit's id, a position, and the entries that reported holding it.
    pub(crate) audited: Vec<(u64, Position, Vec<EntryId>)>,
    /// The slots for which there is no room.
    pub(crate) refused: BTreeMap<Full, Slots>,
    pub(crate) acks: u64,
    pub(crate) nacks: u64,
}

/// The slots of one report: the shard's table, and those that only carry answers.
struct ReportSlots {
    shard: Shard,
    /// A slot that is not online lasts for one report, so it never enters a table.
    passing: BTreeMap<u32, EntryId>,
}

impl ReportSlots {
    fn entries(&self, book: &Book, slots: &Slots) -> Vec<EntryId> {
        let mut entries = book.slots().entries_in(self.shard, slots);
        let span =
            slots.min().zip(slots.max()).into_iter().flat_map(|(min, max)| self.passing.range(min..=max));
        entries.extend(span.filter(|(slot, _)| slots.contains(**slot)).map(|(_, id)| id));
        entries
    }
}

pub(super) fn enter_report(
    book: &mut Book,
    shard: Shard,
    mut report: ChannelReport,
    terms: &ReportTerms,
    indexes: &mut Indexes,
) -> Heard {
    let (now, absent) = (indexes.now, Contact::Offline { newest: terms.newest.version });
    report.accounted.retain(|accounted| (terms.is_published)(accounted.version));
    report.acked.retain(|acked| (terms.is_published)(acked.version));
    report.rejected.retain(|rejected| (terms.is_published)(rejected.version));
    terms.erased.apply_to_report(&mut report);
    let may_be_pending = !(report.announced.is_empty() && report.withdrawn.is_empty());
    let mut heard = Heard { may_be_pending, ..Heard::default() };
    let mut slots = ReportSlots { shard, passing: BTreeMap::new() };

    let is_known = |it: &Announcement| indexes.directory.entry_of(&it.edge, &report.channel).is_some();
    let leaving = report.announced.iter().filter(|it| report.goodbye.contains(it.slot) && is_known(it));
    let leaving = leaving.map(|it| it.slot).collect();
    let past = terms
        .messages
        .filter(|_| !report.announced.is_empty())
        .and_then(|log| Past::joining_at(log.newest()));
    for announcement in announcements_to_keep(&mut report, leaving, terms) {
        let Announcement { slot, online, .. } = announcement;
        if !online {
            book.release(shard, slot, absent, indexes);
        }
        let known =
            (terms.arrival > 0).then(|| indexes.directory.entry_of(&announcement.edge, &report.channel));
        let is_newcomer = known.is_some_and(|id| {
            id.and_then(|id| book.entries().get(id)).is_none_or(|it| it.standing.is_free_to_stay_away())
        });
        match book.enter(shard, announcement, (Standing::new(shard.relay, absent), &past), indexes) {
            Ok(id) if online => {
                book.assign(shard, slot, id, absent, indexes);
                book.entries_mut().change(&[id], |standing| {
                    standing.said_goodbye = false;
                    let lacks_newest = standing.answers.applied() < terms.newest.version;
                    if is_newcomer && lacks_newest {
                        standing.arrival = terms.arrival;
                    }
                });
                heard.came.push(id);
            }
            Ok(id) => drop(slots.passing.insert(slot, id)),
            Err(full) => {
                book.release(shard, slot, absent, indexes);
                heard.refused.entry(full).or_default().insert(slot);
            }
        }
    }
    heard.others.extend(slots.passing.values());

    for withdrawn in report.withdrawn {
        let ids = slots.entries(book, &withdrawn.slots);
        answers::withdraw(book.entries_mut(), &ids, withdrawn.keep, now);
    }
    let mut giving_results = Slots::new();
    for line in report.accounted {
        let Some(log) = terms.messages else { break };
        // An edge may have got further than the version that it names, or than its relay has come.
        let results = line.results.up_to(log.newest());
        let has_cursor = log.last_in(line.version).is_some_and(|last| last >= results.cursor);
        let version = if has_cursor { line.version } else { terms.newest.version };
        let cursor = Cursor { number: results.cursor, version };
        giving_results |= &line.slots;
        let account = Account { cursor, spans_after: &|_| results.spans.clone(), doubted: log.doubted() };
        let ids = slots.entries(book, &line.slots);
        answers::account(book.entries_mut(), &ids, &account, now);
    }
    let answer_terms = |version| AnswerTerms {
        mark: if version == terms.newest.version { terms.mark } else { 0 },
        of_messages: terms.messages.is_some(),
        rolled_back: terms.rolled_back,
    };
    for acked in report.acked {
        let (ids, version) = (slots.entries(book, &acked.slots), acked.version);
        // A cursor is never taken back, so a version that may be another history's must not move it.
        if let Some((log, number)) =
            terms.messages.filter(|_| !terms.is_diverged).and_then(|log| Some((log, log.last_in(version)?)))
        {
            let ids = slots.entries(book, &(&acked.slots - &giving_results));
            let infer = |known| infer_spans(log, version, known..number, acked.result.as_deref());
            let account =
                Account { cursor: Cursor { number, version }, spans_after: &infer, doubted: log.doubted() };
            answers::account(book.entries_mut(), &ids, &account, now);
        }
        answers::ack(
            book.entries_mut(),
            &ids,
            version,
            &acked.result.map(Arc::new),
            &answer_terms(version),
            now,
        );
        heard.acks += ids.len() as u64;
    }
    for rejected in report.rejected {
        let (ids, version) = (slots.entries(book, &rejected.slots), rejected.version);
        answers::nack(book.entries_mut(), &ids, version, rejected.reason, &answer_terms(version), now);
        heard.nacks += ids.len() as u64;
        heard.others.extend(ids);
    }
    for line in report.audited {
        let position = Position { version: line.version, digest: line.digest };
        heard.audited.push((line.id, position, slots.entries(book, &line.slots)));
    }

    let receiving = slots.entries(book, &report.receiving);
    book.entries_mut().excuse_probe(&receiving);
    for id in slots.entries(book, &report.superseded) {
        book.note_takeover(id, indexes.duplicates, now.instant);
    }
    let mut leaving = slots.entries(book, &report.goodbye);
    book.entries_mut().change(&leaving, |standing| standing.said_goodbye = true);
    let table_size = book.slots().size_of(shard.link) as u32;
    for slot in report.left.range(..table_size) {
        let is_sent_away = terms.is_draining && !report.goodbye.contains(slot);
        book.release(shard, slot, if is_sent_away { Contact::Lost } else { absent }, indexes);
    }
    let is_online = |id: &EntryId| book.entries().get(*id).is_some_and(|it| it.standing.is_online());
    heard.lingering = leaving.iter().copied().filter(is_online).collect();
    // A rollout's gate must still see the nack of a canary that has stopped because of it.
    let is_done_with = |it: &Standing| it.is_gone() && !(terms.newest.rolling_out && it.ends_in_rejection());
    leaving.retain(|id| {
        book.entries().get(*id).is_some_and(|it| is_done_with(it.standing))
            && book.forget_if_away(*id, indexes)
    });
    Heard { forgotten: leaving, ..heard }
}

/// What an ack of `version` says of the messages above `cursors.start`, up to `cursors.end`: the edge ran those
/// that the version had, and `result` is the output of the last.
fn infer_spans(log: &dyn MessageLog, version: Version, cursors: Range<u64>, result: Option<&str>) -> Spans {
    if cursors.is_empty() {
        return Spans::default();
    }
    let mut spans = log.gone_from(version, cursors.start);
    let last = Span::new(cursors.end..=cursors.end, MessageOutcome::Ran).with_output(result);
    if last.output.is_some() && spans.get(cursors.end).is_none() {
        spans.set(last);
    }
    spans
}

/// Any id can send an answer over HTTP, and one that is dropped must not add an edge. Nor does an edge
/// that has come to nothing, and left again. `answering` starts as the slots whose goodbyes matter.
fn announcements_to_keep(
    report: &mut ChannelReport,
    mut answering: Slots,
    terms: &ReportTerms,
) -> Vec<Announcement> {
    let mut announced = std::mem::take(&mut report.announced);
    if announced.iter().any(|it| !it.online) {
        report.accounted.iter().for_each(|line| answering |= &line.slots);
        report.acked.iter().for_each(|line| answering |= &line.slots);
        report.rejected.iter().for_each(|line| answering |= &line.slots);
        report.audited.iter().for_each(|line| answering |= &line.slots);
    }
    let has_been_here = |it: &Announcement| it.labels.is_some() || answering.contains(it.slot);
    announced.retain(|it| {
        it.slot < MAX_SLOTS_PER_SHARD && (it.online || (has_been_here(it) && !terms.newest.version.is_zero()))
    });
    announced
}
