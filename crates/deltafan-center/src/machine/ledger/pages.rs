//! The ledger in the store, many edges to a row.
//!
//! A page has two rows. Its roster, which names the edges, seldom changes. Its standings change with
//! every version, so they are written as each distinct value once and then a small index for each edge.

use std::hash::Hash;
use std::sync::Arc;

use deltafan_core::{ChannelName, EdgeId, Labels, Version};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Ledger, Member, MemberId, Presence, Standing};
use crate::machine::context::Context;
use crate::machine::rows::{self, BadRow};
use crate::machine::time::WallMs;
use crate::store::{Batch, Row, Table};

const PAGE_EDGES: usize = 1024;
const ROSTER: u8 = 0;
const STANDINGS: u8 = 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Unsaved {
    #[default]
    Nothing,
    Standings,
    Everything,
}

/// What must be written of each page. It is empty when all is saved.
#[derive(Debug, Default)]
pub(crate) struct UnsavedPages(SmallVec<[Unsaved; 16]>);

impl UnsavedPages {
    pub(super) fn mark_standing(&mut self, id: MemberId) {
        self.mark(id as usize / PAGE_EDGES, Unsaved::Standings);
    }

    pub(super) fn mark_roster(&mut self, id: MemberId) {
        self.mark(id as usize / PAGE_EDGES, Unsaved::Everything);
    }

    fn mark(&mut self, page: usize, unsaved: Unsaved) {
        if self.0.len() <= page {
            self.0.resize(page + 1, Unsaved::Nothing);
        }
        self.0[page] = self.0[page].max(unsaved);
    }
}

#[derive(Serialize, Deserialize)]
struct Roster {
    /// `None` is a free place. The columns have an entry for each place that is taken.
    edges: Vec<Option<EdgeId>>,
    labels: Column<Labels>,
}

#[derive(Serialize, Deserialize)]
struct Standings {
    standings: Column<Standing>,
    acked_at: Column<WallMs>,
    seen_at: Column<WallMs>,
    reasons: Column<Option<Arc<str>>>,
    results: Column<Option<Arc<str>>>,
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

fn row_key(page: usize, half: u8) -> Vec<u8> {
    [&rows::number_key(page as u64)[..], &[half]].concat()
}

impl Ledger {
    pub(crate) fn has_unsaved_pages(&self) -> bool {
        !self.unsaved.0.is_empty()
    }

    pub(crate) fn mark_unsaved(&mut self, pages: &UnsavedPages) {
        pages.0.iter().enumerate().for_each(|(page, unsaved)| self.unsaved.mark(page, *unsaved));
    }

    /// Adds the unsaved pages to `batch`, and returns which they were.
    pub(crate) fn write_pages(&mut self, channel: &ChannelName, batch: &mut Batch) -> UnsavedPages {
        let (written, scope) = (std::mem::take(&mut self.unsaved), channel.as_str());
        for (page, (places, unsaved)) in self.members.chunks(PAGE_EDGES).zip(&written.0).enumerate() {
            if *unsaved == Unsaved::Nothing {
                continue;
            }
            let members = || places.iter().flatten();
            if members().next().is_none() {
                batch.delete_range(Table::Ledger, scope, row_key(page, ROSTER), row_key(page + 1, ROSTER));
                continue;
            }
            if *unsaved == Unsaved::Everything {
                let roster = Roster {
                    edges: places
                        .iter()
                        .map(|place| place.as_ref().map(|member| member.edge.clone()))
                        .collect(),
                    labels: Column::of(members().map(|member| &member.labels)),
                };
                batch.put(Table::Ledger, scope, row_key(page, ROSTER), rows::encode(&roster));
            }
            let standings = Standings {
                standings: Column::of(members().map(|member| self.cohorts.standing(member.cohort))),
                acked_at: Column::of(members().map(|member| &member.acked_at)),
                seen_at: Column::of(members().map(|member| &member.seen_at)),
                reasons: Column::of(members().map(|member| &member.reason)),
                results: Column::of(members().map(|member| &member.result)),
            };
            batch.put(Table::Ledger, scope, row_key(page, STANDINGS), rows::encode(&standings));
        }
        written
    }

    /// Readies a ledger whose pages are all read.
    pub(crate) fn finish_loading(&mut self, context: &Context) {
        let places = (0..).zip(&self.members);
        self.free = places.filter(|(_, place)| place.is_none()).map(|(id, _)| id).collect();
        self.forget_at = (!self.is_empty()).then_some(context.now.instant);
    }
}

/// Reads ledger rows in their stored order, where a page's roster comes just before its standings.
#[derive(Default)]
pub(crate) struct PageReader {
    roster: Option<(u64, Roster)>,
}

impl PageReader {
    /// `newest` is the newest version that the channel's record knows.
    pub(crate) fn read(
        &mut self,
        row: &Row,
        channel: &ChannelName,
        newest: Version,
        ledger: &mut Ledger,
        context: &mut Context,
    ) -> Result<(), BadRow> {
        let page = rows::key_number(&row.key)?;
        if row.key.last() == Some(&ROSTER) {
            self.roster = Some((page, rows::decode(&row.value)?));
            return Ok(());
        }
        let Some((_, roster)) = self.roster.take().filter(|(own, _)| *own == page) else {
            return Err(BadRow::damaged("standings without a roster"));
        };
        let first = u16::try_from(page).map_err(BadRow::damaged)? as MemberId * PAGE_EDGES as MemberId;
        let columns: Standings = rows::decode(&row.value)?;
        let times = columns.acked_at.values().zip(columns.seen_at.values());
        let texts = columns.reasons.values().zip(columns.results.values());
        let mut details = columns.standings.values().zip(roster.labels.values()).zip(times.zip(texts));

        for (id, edge) in (first..).zip(&roster.edges).filter_map(|(id, edge)| Some((id, edge.clone()?))) {
            let ((mut standing, labels), ((acked_at, mut seen_at), (reason, result))) =
                details.next().ok_or_else(|| BadRow::damaged("fewer standings than edges"))?;
            if !context.relays.contains(standing.relay) {
                return Err(BadRow::damaged("an edge behind an unknown relay"));
            }
            // The two lanes are separate, so a backup's ledger may be ahead of its channels.
            standing.answers.withdraw_above(newest);
            standing.gave_up = standing.gave_up.min(newest);
            match &mut standing.presence {
                Presence::Offline { newest: own } => *own = newest.min(*own),
                presence => {
                    if std::mem::replace(presence, Presence::Lost) == Presence::Online {
                        seen_at = context.now.wall_ms();
                        // Else every restart would count as contact, and it would never be forgotten.
                        ledger.unsaved.mark_standing(id);
                    }
                    context.relays[standing.relay].channels.insert(channel.clone());
                }
            }
            let member: &mut Member = ledger.enrol(channel, id, edge, standing, context);
            (member.labels, member.reason, member.result) = (labels, reason, result);
            (member.acked_at, member.seen_at) = (acked_at, seen_at);
            ledger.file_loaded_rejection(id);
        }
        Ok(())
    }
}
