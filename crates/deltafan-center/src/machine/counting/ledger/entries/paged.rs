//! A list whose copies share their pages, so that a snapshot of ten million rows costs little.

use std::hint::black_box;
use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

/// The rows in a page. It is also the number of entries in a stored page, and so cannot change.
pub(crate) const PAGE_ROWS: usize = 1024;
/// About this many indexes in a row share a cache line.
const WARMED_TOGETHER: usize = 6;

/// Full pages are shared between clones. To change a row of a shared page first copies that page.
#[derive(Debug, Clone)]
pub(crate) struct Paged<Row> {
    full: Box<[Arc<[Row; PAGE_ROWS]>]>,
    /// The rows after the last full page. They take only the memory that they need, because most channels of
    /// a device fleet have only a row or two.
    last: Vec<Row>,
}

impl<Row> Default for Paged<Row> {
    fn default() -> Self {
        Self { full: Box::default(), last: Vec::new() }
    }
}

impl<Row: Clone> Paged<Row> {
    pub(crate) fn len(&self) -> usize {
        self.full.len() * PAGE_ROWS + self.last.len()
    }

    pub(crate) fn get(&self, index: u32) -> Option<&Row> {
        self.page(index as usize / PAGE_ROWS).get(index as usize % PAGE_ROWS)
    }

    /// The rows of one page. A page beyond the end is empty.
    pub(crate) fn page(&self, number: usize) -> &[Row] {
        match self.full.get(number) {
            Some(page) => &**page,
            None if number == self.full.len() => &self.last,
            None => &[],
        }
    }

    pub(crate) fn page_mut(&mut self, number: usize) -> &mut [Row] {
        if number == self.full.len() {
            &mut self.last
        } else {
            Arc::make_mut(&mut self.full[number]).as_mut()
        }
    }

    /// Returns the row's index.
    pub(crate) fn push(&mut self, row: Row) -> u32 {
        let index = self.len() as u32;
        if self.last.len() == self.last.capacity() {
            self.last.reserve_exact(self.last.len().max(1));
        }
        self.last.push(row);
        if self.last.len() == PAGE_ROWS {
            let page = Arc::<[Row]>::from(mem::take(&mut self.last)).try_into().ok();
            self.full = mem::take(&mut self.full).into_iter().chain(page).collect();
        }
        index
    }
}

impl Paged<u32> {
    /// Brings the rows at `indexes`, and their pages' reference counts, into the processor's cache.
    ///
    /// The processor overlaps the waits of plain reads like these. It cannot overlap those of
    /// [`Self::page_mut`], which uses an atomic operation.
    pub(crate) fn warm(&self, indexes: &[u32]) {
        for index in indexes.iter().step_by(WARMED_TOGETHER).map(|index| *index as usize) {
            let page = self.full.get(index / PAGE_ROWS);
            black_box(page.map(|page| (Arc::strong_count(page), page[index % PAGE_ROWS])));
        }
    }
}

impl<Row: Clone> Index<u32> for Paged<Row> {
    type Output = Row;

    fn index(&self, index: u32) -> &Row {
        &self.page(index as usize / PAGE_ROWS)[index as usize % PAGE_ROWS]
    }
}

impl<Row: Clone> IndexMut<u32> for Paged<Row> {
    fn index_mut(&mut self, index: u32) -> &mut Row {
        &mut self.page_mut(index as usize / PAGE_ROWS)[index as usize % PAGE_ROWS]
    }
}
