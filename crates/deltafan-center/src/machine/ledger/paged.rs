//! A list whose copies share their pages, so that a snapshot of ten million rows costs little.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use smallvec::SmallVec;

/// The rows in a page. It is also the number of entries in a stored page, and so cannot change.
pub(super) const PAGE_ROWS: usize = 1024;

/// Changing a row first copies its page, if a copy of the list still has that page.
#[derive(Debug, Clone)]
pub(super) struct Paged<Row>(SmallVec<[Arc<Vec<Row>>; 1]>);

impl<Row> Default for Paged<Row> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<Row: Clone> Paged<Row> {
    pub(super) fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * PAGE_ROWS + last.len())
    }

    pub(super) fn get(&self, index: u32) -> Option<&Row> {
        self.0.get(index as usize / PAGE_ROWS)?.get(index as usize % PAGE_ROWS)
    }

    /// An empty page past the end.
    pub(super) fn page(&self, number: usize) -> &[Row] {
        self.0.get(number).map_or(&[], |page| page)
    }

    pub(super) fn page_mut(&mut self, number: usize) -> &mut [Row] {
        Arc::<Vec<Row>>::make_mut(&mut self.0[number])
    }

    /// Returns the row's index.
    pub(super) fn push(&mut self, row: Row) -> u32 {
        let index = self.len();
        match self.0.last_mut().filter(|last| last.len() < PAGE_ROWS).map(Arc::make_mut) {
            Some(last) => {
                // Most channels of a device fleet have one edge, so a page grows from one row, by doubling.
                last.reserve_exact(if last.len() < last.capacity() {
                    0
                } else {
                    last.len().min(PAGE_ROWS - last.len())
                });
                last.push(row);
            }
            None => self.0.push(Arc::new(vec![row])),
        }
        index as u32
    }
}

impl<Row> Index<u32> for Paged<Row> {
    type Output = Row;

    fn index(&self, index: u32) -> &Row {
        &self.0[index as usize / PAGE_ROWS][index as usize % PAGE_ROWS]
    }
}

impl<Row: Clone> IndexMut<u32> for Paged<Row> {
    fn index_mut(&mut self, index: u32) -> &mut Row {
        &mut self.page_mut(index as usize / PAGE_ROWS)[index as usize % PAGE_ROWS]
    }
}
