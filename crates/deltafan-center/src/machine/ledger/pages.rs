//! The ledger in the store, many entries to a row.
//!
//! A page has up to three rows, in this order. Its *roster* names the edges, and seldom changes. Its
//! *standings* hold all the rest. Its *answers*, if present, replace the answers in the standings: they
//! are all that a version changes, and are a small fraction of the size.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Instant;

use deltafan_core::{Answers, EdgeId, Labels, TokenId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::cohorts::CohortTable;
use super::entry::{Details, EntryId, Profile, Progress};
use super::failures::Text;
use super::paged::PAGE_ROWS;
use super::standing::Standing;
use crate::machine::rows::{self, BadRow};
use crate::machine::settings::Settings;
use crate::machine::time::WallMs;
use crate::store::{Batch, Row, Table};

const ROSTER: u8 = 0;
const STANDINGS: u8 = 1;
const ANSWERS: u8 = 2;
const MAX_PAGES: u64 = Settings::MOST_EDGES / PAGE_ROWS as u64;

/// How much of a page must be written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unsaved {
    #[default]
    Nothing,
    Answers,
    Standings,
    Everything,
}

impl Unsaved {
    pub(super) fn between(before: &Standing, after: &Standing) -> Self {
        if (before.presence, before.relay, before.gave_up) != (after.presence, after.relay, after.gave_up) {
            Self::Standings
        } else if before.answers != after.answers {
            Self::Answers
        } else {
            Self::Nothing
        }
    }
}

#[derive(Serialize, Deserialize)]
struct RosterRow {
    /// `None` is a free place. Every column has a value for each place that is taken.
    edges: Vec<Option<EdgeId>>,
    labels: Column<Labels>,
    /// Absent in format 1.
    #[serde(default)]
    tokens: Option<Column<Option<TokenId>>>,
}

#[derive(Serialize, Deserialize)]
struct StandingsRow {
    standings: Column<Standing>,
    acked_at: Column<WallMs>,
    seen_at: Column<WallMs>,
    reasons: Column<Text>,
    results: Column<Text>,
}

#[derive(Serialize, Deserialize)]
struct AnswersRow {
    answers: Column<Answers>,
    /// Each time as its difference from the one before, which is small.
    acked_at_steps: Vec<i64>,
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

/// One page as it was at some moment, to be encoded on another thread.
pub(super) struct Page {
    pub(super) number: usize,
    pub(super) unsaved: Unsaved,
    pub(super) details: Arc<Vec<Option<Details>>>,
    pub(super) progress: Arc<Vec<Progress>>,
    pub(super) cohorts: CohortTable,
}

impl Page {
    pub(super) fn write(&self, scope: &str, batch: &mut Batch) {
        let key = |part| row_key(self.number, part);
        let details = || self.details.iter().flatten();
        // A free place has no cohort.
        let taken = || self.progress.iter().filter_map(|it| Some((it, &self.cohorts.get(it.cohort)?.0)));
        if taken().next().is_none() {
            return batch.delete_range(Table::Ledger, scope, key(ROSTER), row_key(self.number + 1, ROSTER));
        }
        if self.unsaved == Unsaved::Answers {
            let mut previous = 0;
            let step = |(progress, _): (&Progress, _)| {
                let at = progress.acked_at.0;
                at.wrapping_sub(std::mem::replace(&mut previous, at)) as i64
            };
            let answers = Column::of(taken().map(|(_, standing)| &standing.answers));
            let row = AnswersRow { answers, acked_at_steps: taken().map(step).collect() };
            return batch.put(Table::Ledger, scope, key(ANSWERS), rows::encode(&row));
        }
        if self.unsaved == Unsaved::Everything {
            let row = RosterRow {
                edges: self.details.iter().map(|place| place.as_ref().map(|it| it.edge.clone())).collect(),
                labels: Column::of(details().map(|it| &it.profile.labels)),
                tokens: Some(Column::of(details().map(|it| &it.profile.token))),
            };
            batch.put(Table::Ledger, scope, key(ROSTER), rows::encode(&row));
        }
        let row = StandingsRow {
            standings: Column::of(taken().map(|(_, standing)| standing)),
            acked_at: Column::of(taken().map(|(progress, _)| &progress.acked_at)),
            seen_at: Column::of(details().map(|it| &it.seen_at)),
            reasons: Column::of(details().map(|it| &it.reason)),
            results: Column::of(taken().map(|(progress, _)| &progress.result)),
        };
        batch.put(Table::Ledger, scope, key(STANDINGS), rows::encode(&row));
        batch.delete(Table::Ledger, scope, key(ANSWERS));
    }
}

/// An entry as the store had it.
pub(super) struct StoredEntry {
    pub(super) id: EntryId,
    pub(super) details: Details,
    pub(super) progress: Progress,
    pub(super) standing: Standing,
}

/// Whether two rows are parts of one page.
pub(super) fn share_a_page(left: &Row, right: &Row) -> bool {
    left.scope == right.scope && left.key.first_chunk::<8>() == right.key.first_chunk()
}

/// The entries in all the rows of one page. `share` gives the profile that an entry is to point to.
pub(super) fn read_page(
    page: &[Row],
    mut share: impl FnMut(Profile) -> Arc<Profile>,
    now: Instant,
) -> Result<Vec<StoredEntry>, BadRow> {
    let part = |part| page.iter().find(|row| row.key.get(8..) == Some(&[part]));
    let (roster, standings) =
        part(ROSTER).zip(part(STANDINGS)).ok_or_else(|| BadRow::damaged("a page lacks one of its rows"))?;
    let number = rows::key_number(&roster.key)?;
    let (roster, columns): (RosterRow, StandingsRow) =
        (rows::decode(&roster.value)?, rows::decode(&standings.value)?);
    if number >= MAX_PAGES || roster.edges.len() > PAGE_ROWS {
        return Err(BadRow::damaged("a page is out of range"));
    }

    let tokens = roster.tokens.iter().flat_map(Column::values).chain(std::iter::repeat(None));
    let profiles = roster.labels.values().zip(tokens);
    let times = columns.acked_at.values().zip(columns.seen_at.values());
    let texts = columns.reasons.values().zip(columns.results.values());
    let mut values = columns.standings.values().zip(profiles).zip(times.zip(texts));
    let mut entries = Vec::with_capacity(roster.edges.len());
    for (id, edge) in (number as EntryId * PAGE_ROWS as EntryId..).zip(&roster.edges) {
        let Some(edge) = edge.clone() else { continue };
        let ((standing, (labels, token)), ((acked_at, seen_at), (reason, result))) =
            values.next().ok_or_else(|| BadRow::damaged("fewer standings than edges"))?;
        let details = Details { edge, profile: share(Profile { labels, token }), seen_at, reason };
        let progress = Progress { cohort: 0, tries: 0, quiet_since: now, acked_at, result };
        entries.push(StoredEntry { id, details, progress, standing });
    }

    if let Some(row) = part(ANSWERS) {
        let AnswersRow { answers, acked_at_steps } = rows::decode(&row.value)?;
        let (mut values, mut at) = (answers.values().zip(acked_at_steps), 0_u64);
        for entry in &mut entries {
            let (answers, step) = values.next().ok_or_else(|| BadRow::damaged("fewer answers than edges"))?;
            at = at.wrapping_add_signed(step);
            (entry.standing.answers, entry.progress.acked_at) = (answers, WallMs(at));
        }
    }
    Ok(entries)
}
