//! The ledger's rows in the store. A page of entries has up to three rows, in this order:
//!
//! 1. The *edges* row has the ids and profiles, which seldom change.
//! 2. The *standings* row has all the rest.
//! 3. The *answers* row, if there is one, replaces the answers in the standings. A new version changes only
//!    the answers, and this row is a small fraction of the size.
//!
//! One more row, after a channel's pages, has what is kept of the edges that are gone.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use deltafan_core::{Answers, EdgeId, Labels, Profile, ProfileExtras, Release, TokenId, Version, is_default};

use serde::{Deserialize, Serialize};

use super::column::Column;
use super::unsaved::Unsaved;
use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::departed::Departed;
use crate::machine::counting::ledger::entries::exceptions::SharedExceptions;
use crate::machine::counting::ledger::entries::failures::Text;
use crate::machine::counting::ledger::entries::paged::PAGE_ROWS;
use crate::machine::counting::ledger::entries::progress::{NO_PROGRESS, Progress, ProgressId};
use crate::machine::counting::ledger::entry::{Details, Entry, EntryId, SharedDetails};
use crate::machine::counting::ledger::standing::{Cursor, Standing};
use crate::machine::running::settings::Settings;
use crate::machine::running::time::WallMs;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

const EDGES: u8 = 0;
const STANDINGS: u8 = 1;
const ANSWERS: u8 = 2;
/// A row's key is the page's number, followed by one of the three bytes above.
const PAGE_NUMBER_BYTES: usize = 8;
/// The key of the row for departed edges, which sorts after every page.
const DEPARTED_KEY: [u8; 8] = [u8::MAX; 8];
/// It is twice what the entries need, to leave room for free ids.
const MAX_PAGES: u64 = 2 * Settings::MOST_EDGES / PAGE_ROWS as u64;

#[derive(Serialize, Deserialize)]
struct EdgesRow {
    /// By entry id, with `None` for an id that is free. The other columns have values only for the ids that
    /// are taken.
    edges: Vec<Option<EdgeId>>,
    labels: Column<Labels>,
    /// Absent in format 1.
    #[serde(default)]
    tokens: Option<Column<Option<TokenId>>>,
    /// Absent in format 1.
    #[serde(default)]
    releases: Option<Column<Option<Release>>>,
    /// Absent in formats 1 and 2.
    #[serde(default)]
    since: Option<Column<Version>>,
    /// Absent while no edge on the page has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    extras: Option<Column<ProfileExtras>>,
}

impl EdgesRow {
    /// `places` has an item for each id on the page. A profile's `presence` and `only_receives` are not in
    /// this row, because they are stored with the standings.
    fn of(places: &[Option<Entry>]) -> Self {
        let entries = || places.iter().flatten();
        let extras = || entries().map(|entry| &entry.profile().extras);
        Self {
            edges: places.iter().map(|place| place.map(|entry| entry.edge().clone())).collect(),
            labels: Column::of(entries().map(Entry::labels)),
            tokens: Some(Column::of(entries().map(|entry| &entry.details.shared.token))),
            releases: Some(Column::of(entries().map(|entry| &entry.profile().release))),
            since: Some(Column::of(entries().map(|entry| &entry.details.since))),
            extras: (!extras().all(is_default)).then(|| Column::of(extras())),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct StandingsRow {
    standings: Column<Standing>,
    acked_at: Column<WallMs>,
    seen_at: Column<WallMs>,
    reasons: Column<Text>,
    results: Column<Text>,
    /// Absent in format 1.
    #[serde(default, rename = "pasts")]
    exceptions: Option<Column<SharedExceptions>>,
}

#[derive(Serialize, Deserialize)]
struct AnswersRow {
    /// Answers, with the time of the last ack.
    distinct: Vec<(Answers, WallMs)>,
    /// One for each of `distinct`, or none if all are zero.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cursors: Vec<Cursor>,
    /// An index into `distinct` for each entry: one byte, or two, big-endian, if there are more than 256.
    indexes: Bytes,
}

impl AnswersRow {
    fn of(entries: &Entries, page: usize) -> Self {
        /// The index in `distinct` that a progress was last given.
        #[derive(Clone, Copy)]
        struct Known {
            progress: ProgressId,
            index: u16,
        }
        // A small cache, by the low byte of the progress's id. A collision only stores the same answers
        // twice.
        let mut cache = [Known { progress: NO_PROGRESS, index: 0 }; 256];
        let mut distinct = Vec::with_capacity(32);
        let mut cursors = Vec::with_capacity(32);
        let mut indexes = [0; PAGE_ROWS];
        let mut len = 0;
        for progress in entries.progress_ids(page) {
            let known = &mut cache[usize::from(progress as u8)];
            if known.progress != progress {
                *known = Known { progress, index: distinct.len() as u16 };
                if let Some((standing, acked_at)) = entries.answers_in(progress) {
                    distinct.push((standing.answers, acked_at));
                    cursors.push(standing.cursor);
                }
            }
            indexes[len] = known.index;
            len += 1;
        }
        let indexes = indexes[..len].iter().copied();
        let indexes: Vec<u8> = match Self::index_bytes(&distinct) {
            1 => indexes.map(|index| index as u8).collect(),
            _ => indexes.flat_map(u16::to_be_bytes).collect(),
        };
        if cursors.iter().all(is_default) {
            cursors.clear();
        }
        Self { distinct, cursors, indexes: indexes.into() }
    }

    /// Replaces the answers that the page's standings had.
    fn apply_to(&self, entries: &mut [StoredEntry]) -> Result<(), BadRow> {
        let too_few = || BadRow::damaged("fewer answers than edges");
        let from_big_endian =
            |bytes: &[u8]| bytes.iter().fold(0, |index, byte| index << 8 | usize::from(*byte));
        let mut indexes = self.indexes.chunks(Self::index_bytes(&self.distinct)).map(from_big_endian);
        for entry in entries {
            let index = indexes.next().ok_or_else(too_few)?;
            let (answers, acked_at) = *self.distinct.get(index).ok_or_else(too_few)?;
            entry.standing.answers = answers;
            entry.standing.cursor = self.cursors.get(index).copied().unwrap_or_default();
            entry.progress.acked_at = acked_at;
            if !answers.applied().is_zero() {
                entry.standing.listed_from = Version::ZERO;
            }
        }
        Ok(())
    }

    fn index_bytes(distinct: &[(Answers, WallMs)]) -> usize {
        if distinct.len() <= 256 { 1 } else { 2 }
    }
}

fn row_key(page: usize, part: u8) -> Vec<u8> {
    [&rows::number_key(page as u64)[..], &[part]].concat()
}

/// Writes what is `unsaved` of one page.
pub(crate) fn write_page(entries: &Entries, number: usize, unsaved: Unsaved, scope: &str, batch: &mut Batch) {
    let key = |part| row_key(number, part);
    if entries.progress_ids(number).next().is_none() {
        return batch.delete_range(Table::Ledger, scope, key(EDGES), row_key(number + 1, EDGES));
    }
    if unsaved == Unsaved::Answers {
        return batch.put(Table::Ledger, scope, key(ANSWERS), rows::encode(&AnswersRow::of(entries, number)));
    }
    let places: Vec<_> = entries.places(number).map(|id| entries.get(id)).collect();
    let taken = || places.iter().flatten();
    if unsaved == Unsaved::Everything {
        batch.put(Table::Ledger, scope, key(EDGES), rows::encode(&EdgesRow::of(&places)));
    }
    let row = StandingsRow {
        standings: Column::of(taken().map(|it| it.standing)),
        acked_at: Column::of(taken().map(|it| &it.progress.acked_at)),
        seen_at: Column::of(taken().map(|it| &it.details.seen_at)),
        reasons: Column::of(taken().map(|it| &it.details.reason)),
        results: Column::of(taken().map(|it| &it.progress.result)),
        exceptions: Some(Column::of(taken().map(|it| &it.details.exceptions))),
    };
    batch.put(Table::Ledger, scope, key(STANDINGS), rows::encode(&row));
    batch.delete(Table::Ledger, scope, key(ANSWERS));
}

/// Writes what is kept of the edges that are gone. It must be in the batch that drops their entries.
pub(crate) fn write_departed(entries: &Entries, scope: &str, batch: &mut Batch) {
    if let Some(departed) = entries.departed() {
        batch.put(Table::Ledger, scope, DEPARTED_KEY, rows::encode(departed));
    }
}

/// Reads what is kept of the edges that are gone. `None` if the row belongs to a page instead.
pub(crate) fn read_departed(row: &Row) -> Result<Option<Departed>, BadRow> {
    (row.key[..] == DEPARTED_KEY).then(|| rows::decode(&row.value)).transpose()
}

/// An entry as the store had it.
pub(crate) struct StoredEntry {
    pub(crate) id: EntryId,
    pub(crate) details: Details,
    pub(crate) progress: Progress,
    pub(crate) standing: Standing,
}

/// Whether two rows are parts of one page.
pub(crate) fn share_a_page(left: &Row, right: &Row) -> bool {
    left.scope == right.scope && left.key.first_chunk::<PAGE_NUMBER_BYTES>() == right.key.first_chunk()
}

/// Reads the entries from all the rows of one page. `share` gives the pointer that an entry is to keep.
pub(crate) fn read_page(
    page: &[Row],
    share: impl FnMut(SharedDetails) -> Arc<SharedDetails>,
    now: Instant,
) -> Result<Vec<StoredEntry>, BadRow> {
    let part = |part| page.iter().find(|row| row.key.get(PAGE_NUMBER_BYTES..) == Some(&[part]));
    let required = |kind| part(kind).ok_or_else(|| BadRow::damaged("a page lacks one of its rows"));
    let edges_row = required(EDGES)?;
    let standings_row = required(STANDINGS)?;
    let number = rows::key_number(&edges_row.key)?;
    let edges_row: EdgesRow = rows::decode(&edges_row.value)?;
    let standings_row: StandingsRow = rows::decode(&standings_row.value)?;
    if number >= MAX_PAGES || edges_row.edges.len() > PAGE_ROWS {
        return Err(BadRow::damaged("a page is out of range"));
    }

    let first_id = number as EntryId * PAGE_ROWS as EntryId;
    let mut entries = read_entries(first_id, &edges_row, &standings_row, share, now)
        .ok_or_else(|| BadRow::damaged("fewer standings than edges"))?;
    if let Some(row) = part(ANSWERS) {
        rows::decode::<AnswersRow>(&row.value)?.apply_to(&mut entries)?;
    }
    Ok(entries)
}

/// Takes one value from each column for each edge. `None` if a column that every format has is too short.
fn read_entries(
    first_id: EntryId,
    edges_row: &EdgesRow,
    standings_row: &StandingsRow,
    mut share: impl FnMut(SharedDetails) -> Arc<SharedDetails>,
    now: Instant,
) -> Option<Vec<StoredEntry>> {
    let mut labels = edges_row.labels.values();
    let mut tokens = edges_row.tokens.iter().flat_map(Column::values);
    let mut releases = edges_row.releases.iter().flat_map(Column::values);
    let mut since = edges_row.since.iter().flat_map(Column::values);
    let mut extras = edges_row.extras.iter().flat_map(Column::values);
    let mut standings = standings_row.standings.values();
    let mut acked_at = standings_row.acked_at.values();
    let mut seen_at = standings_row.seen_at.values();
    let mut reasons = standings_row.reasons.values();
    let mut results = standings_row.results.values();
    let mut exceptions = standings_row.exceptions.iter().flat_map(Column::values);

    let mut entries = Vec::with_capacity(edges_row.edges.len());
    for (id, edge) in (first_id..).zip(&edges_row.edges) {
        let Some(edge) = edge.clone() else { continue };
        let standing = standings.next()?;
        let profile = Profile {
            labels: labels.next()?,
            presence: standing.presence,
            only_receives: standing.only_receives,
            release: releases.next().flatten(),
            extras: extras.next().unwrap_or_default(),
        };
        let details = Details {
            edge,
            shared: share(SharedDetails { profile, token: tokens.next().flatten() }),
            seen_at: seen_at.next()?,
            since: since.next().unwrap_or_default(),
            reason: reasons.next()?,
            exceptions: exceptions.next().flatten(),
        };
        let progress = Progress::new(acked_at.next()?, results.next()?, now);
        entries.push(StoredEntry { id, details, progress, standing });
    }
    Some(entries)
}
