//! A compact form for one field of all the entries on a page.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// A list of values that often repeat. Each distinct value is stored once.
#[derive(Serialize, Deserialize)]
pub(super) struct Column<Value> {
    distinct: Vec<Value>,
    /// Each pair is an index into `distinct`, and how many times in a row that value comes.
    runs: Vec<(u16, u16)>,
}

impl<Value: Clone + Eq + Hash> Column<Value> {
    pub(super) fn of<'a>(values: impl Iterator<Item = &'a Value>) -> Self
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

    pub(super) fn values(&self) -> impl Iterator<Item = Value> {
        let runs = self.runs.iter().map_while(|(index, length)| {
            Some(std::iter::repeat_n(self.distinct.get(usize::from(*index))?, usize::from(*length)))
        });
        runs.flatten().cloned()
    }
}
