//! Entering one channel's part of a shard's report in its book.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltafan_core::{Position, Version};
use deltafan_link::{Announcement, ChannelReport, MAX_SLOTS_PER_SHARD, Slots};
use deltafan_server::quota::Full;

use super::book::{Book, Indexes};
use super::entry::EntryId;
use super::slots::Shard;
use super::standing::{Presence, Standing};

/// What the ledger must be told of a channel in order to take a report on it.
pub(crate) struct ReportTerms<'a> {
    pub(crate) newest: Version,
    /// Answers to other versions are dropped.
    pub(crate) is_published: &'a dyn Fn(Version) -> bool,
    /// The report's mark, while the newest version is rolling out, and else 0.
    pub(crate) mark: u64,
}

/// What a report held that is of use to the center's other parts.
#[derive(Debug, Default)]
pub(crate) struct Heard {
    /// The entries that came online, whether or not they have left again.
    pub(crate) came: Vec<EntryId>,
    /// The entries that rejected a version, or answered without being online behind this relay.
    pub(crate) others: Vec<EntryId>,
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
    let (now, absent) = (indexes.now, Presence::Offline { newest: terms.newest });
    report.acked.retain(|acked| (terms.is_published)(acked.version));
    report.rejected.retain(|rejected| (terms.is_published)(rejected.version));
    let may_be_pending = !(report.announced.is_empty() && report.withdrawn.is_empty());
    let mut heard = Heard { may_be_pending, ..Heard::default() };
    let mut slots = ReportSlots { shard, passing: BTreeMap::new() };

    for announcement in announcements_to_keep(&mut report, terms) {
        let Announcement { slot, online, .. } = announcement;
        if !online {
            book.release(shard, slot, absent, indexes);
        }
        match book.enter(shard, announcement, Standing::new(shard.relay, absent), indexes) {
            Ok(id) if online => {
                book.assign(shard, slot, id, absent, indexes);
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
        book.entries_mut().withdraw(&ids, withdrawn.keep, now);
    }
    for acked in report.acked {
        let ids = slots.entries(book, &acked.slots);
        let mark = if acked.version == terms.newest { terms.mark } else { 0 };
        book.entries_mut().ack(&ids, acked.version, &acked.result.map(Arc::new), mark, now);
        heard.acks += ids.len() as u64;
    }
    for rejected in report.rejected {
        let ids = slots.entries(book, &rejected.slots);
        book.entries_mut().nack(&ids, rejected.version, rejected.reason, now);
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
    let table_size = book.slots().size_of(shard.link) as u32;
    report.left.range(..table_size).for_each(|slot| book.release(shard, slot, absent, indexes));
    heard
}

/// Any id can send an answer over HTTP, and one that is dropped must not add an edge. Nor does an edge
/// that has come to nothing, and left again.
fn announcements_to_keep(report: &mut ChannelReport, terms: &ReportTerms) -> Vec<Announcement> {
    let mut announced = std::mem::take(&mut report.announced);
    let mut answering = Slots::new();
    if announced.iter().any(|it| !it.online) {
        report.acked.iter().for_each(|line| answering |= &line.slots);
        report.rejected.iter().for_each(|line| answering |= &line.slots);
        report.audited.iter().for_each(|line| answering |= &line.slots);
    }
    let has_been_here = |it: &Announcement| it.labels.is_some() || answering.contains(it.slot);
    announced.retain(|it| {
        it.slot < MAX_SLOTS_PER_SHARD && (it.online || (has_been_here(it) && !terms.newest.is_zero()))
    });
    announced
}
