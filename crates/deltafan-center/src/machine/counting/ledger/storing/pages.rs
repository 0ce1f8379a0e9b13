//! The ledger in the store, many entries to a row.
//!
//! A page has up to three rows, in this order. Its *roster* names the edges, and seldom changes. Its
//! *standings* hold all the rest. Its *answers*, if present, replace the answers in the standings: they
//! are all that a version changes, and are a small fraction of the size. One more row, after the pages, has
//! what is kept of the edges that are gone.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use deltafan_core::{Answers, EdgeId, Labels, Release, TokenId, Version, is_default};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::unsaved::Unsaved;
use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::departed::Departed;
use crate::machine::counting::ledger::entries::exceptions::SharedExceptions;
use crate::machine::counting::ledger::entries::failures::Text;
use crate::machine::counting::ledger::entries::paged::PAGE_ROWS;
use crate::machine::counting::ledger::entries::progress::{NO_PROGRESS, Progress};
use crate::machine::counting::ledger::entry::{Details, Entry, EntryId, Profile};
use crate::machine::counting::ledger::standing::{Cursor, Standing};
use crate::machine::running::settings::Settings;
use crate::machine::running::time::WallMs;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

const EDGES: u8 = 0;
const STANDINGS: u8 = 1;
const ANSWERS: u8 = 2;
/// It sorts after every page.
const DEPARTED_KEY: [u8; 8] = [u8::MAX; 8];
/// This leaves room for the places that a channel ledger keeps free.
const MAX_PAGES: u64 = 2 * Settings::MOST_EDGES / PAGE_ROWS as u64;

#[derive(Serialize, Deserialize)]
struct EdgesRow {
    /// `None` is a free place. Every column has a value for each place that is taken.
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
        // Two that take each other's place in `known` are only stored more than once.
        let (mut distinct, mut known) = (Vec::with_capacity(32), [(NO_PROGRESS, 0); 256]);
        let (mut cursors, mut indexes, mut len) = (Vec::with_capacity(32), [0; PAGE_ROWS], 0);
        for progress in entries.progress_ids(page) {
            let (own, index) = &mut known[usize::from(progress as u8)];
            if *own != progress {
                (*own, *index) = (progress, distinct.len() as u16);
                if let Some((standing, acked_at)) = entries.answers_in(progress) {
                    distinct.push((standing.answers, acked_at));
                    cursors.push(standing.cursor);
                }
            }
            (indexes[len], len) = (*index, len + 1);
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

    fn values(&self) -> impl Iterator<Item = ((Answers, WallMs), Cursor)> {
        let index = |bytes: &[u8]| bytes.iter().fold(0, |index, byte| index << 8 | usize::from(*byte));
        let indexes = self.indexes.chunks(Self::index_bytes(&self.distinct)).map(index);
        indexes.map_while(|index| {
            Some((*self.distinct.get(index)?, self.cursors.get(index).copied().unwrap_or_default()))
        })
    }

    fn index_bytes(distinct: &[(Answers, WallMs)]) -> usize {
        if distinct.len() <= 256 { 1 } else { 2 }
    }
}

/// A list of values that often repeat.
#[derive(Serialize, Deserialize)]
struct Column<Value> {
    distinct: Vec<Value>,
    /// An index into `distinct`, and how many times in a row it stands.
    runs: Vec<(u16, u16)>,
}

impl<Value: Clone + Eq + Hash> Column<Value> {
    fn of<'a>(values: impl Iterator<Item = &'a Value>) -> Self
    where
        Value: 'a,
    {
        let mut column = Self { distinct: Vec::new(), runs: Vec::new() };
        // A page is too small for chosen collisions to matter, so the quickest hash will do.
        let mut indexes: FxHashMap<&Value, u16> = FxHashMap::default();
        let mut previous: Option<&Value> = None;
        for value in values {
            let repeats = previous.is_some_and(|previous| std::ptr::eq(previous, value) || previous == value);
            previous = Some(value);
            match column.runs.last_mut() {
                Some((_, length)) if repeats => *length += 1,
                _ => {
                    let index = *indexes.entry(value).or_insert_with(|| {
                        column.distinct.push(value.clone());
                        column.distinct.len() as u16 - 1
                    });
                    column.runs.push((index, 1));
                }
            }
        }
        column
    }

    fn values(&self) -> impl Iterator<Item = Value> {
        let runs = self.runs.iter().map_while(|(index, length)| {
            Some(std::iter::repeat_n(self.distinct.get(usize::from(*index))?, usize::from(*length)))
        });
        runs.flatten().cloned()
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
        let row = EdgesRow {
            edges: places.iter().map(|place| place.map(|it| it.edge().clone())).collect(),
            labels: Column::of(taken().map(Entry::labels)),
            tokens: Some(Column::of(taken().map(|it| &it.details.profile.token))),
            releases: Some(Column::of(taken().map(|it| &it.details.profile.release))),
            since: Some(Column::of(taken().map(|it| &it.details.since))),
        };
        batch.put(Table::Ledger, scope, key(EDGES), rows::encode(&row));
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

/// `None` if the row is a part of a page.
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
    left.scope == right.scope && left.key.first_chunk::<8>() == right.key.first_chunk()
}

/// The entries in all the rows of one page. `share` gives the profile that an entry is to point to.
pub(crate) fn read_page(
    page: &[Row],
    mut share: impl FnMut(Profile) -> Arc<Profile>,
    now: Instant,
) -> Result<Vec<StoredEntry>, BadRow> {
    let part = |part| page.iter().find(|row| row.key.get(8..) == Some(&[part]));
    let (edges_row, standings) =
        part(EDGES).zip(part(STANDINGS)).ok_or_else(|| BadRow::damaged("a page lacks one of its rows"))?;
    let number = rows::key_number(&edges_row.key)?;
    let (edges_row, columns): (EdgesRow, StandingsRow) =
        (rows::decode(&edges_row.value)?, rows::decode(&standings.value)?);
    if number >= MAX_PAGES || edges_row.edges.len() > PAGE_ROWS {
        return Err(BadRow::damaged("a page is out of range"));
    }

    let tokens = edges_row.tokens.iter().flat_map(Column::values).chain(std::iter::repeat(None));
    let profiles = edges_row.labels.values().zip(tokens);
    let times = columns.acked_at.values().zip(columns.seen_at.values());
    let texts = columns.reasons.values().zip(columns.results.values());
    let mut values = columns.standings.values().zip(profiles).zip(times.zip(texts));
    let mut exceptions = columns.exceptions.iter().flat_map(Column::values);
    let mut releases = edges_row.releases.iter().flat_map(Column::values);
    let mut since = edges_row.since.iter().flat_map(Column::values);
    let mut entries = Vec::with_capacity(edges_row.edges.len());
    for (id, edge) in (number as EntryId * PAGE_ROWS as EntryId..).zip(&edges_row.edges) {
        let Some(edge) = edge.clone() else { continue };
        let ((standing, (labels, token)), ((acked_at, seen_at), (reason, result))) =
            values.next().ok_or_else(|| BadRow::damaged("fewer standings than edges"))?;
        let details = Details {
            edge,
            profile: share(Profile { labels, token, release: releases.next().flatten() }),
            seen_at,
            since: since.next().unwrap_or_default(),
            reason,
            exceptions: exceptions.next().flatten(),
        };
        let progress = Progress::new(acked_at, result, now);
        entries.push(StoredEntry { id, details, progress, standing });
    }

    if let Some(row) = part(ANSWERS) {
        let row: AnswersRow = rows::decode(&row.value)?;
        let mut values = row.values();
        for entry in &mut entries {
            ((entry.standing.answers, entry.progress.acked_at), entry.standing.cursor) =
                values.next().ok_or_else(|| BadRow::damaged("fewer answers than edges"))?;
            if !entry.standing.answers.applied().is_zero() {
                entry.standing.listed_from = Version::ZERO;
            }
        }
    }
    Ok(entries)
}
