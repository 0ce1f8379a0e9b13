//! Reading rows in order, a bounded page at a time.

use bytes::Bytes;

use super::Table;

const DEFAULT_PAGE_ROWS: usize = 4096;
const DEFAULT_PAGE_BYTES: usize = 16 << 20;

/// A row of a table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// What the row belongs to, usually a channel.
    pub scope: String,
    /// Orders the rows of a scope, bytewise. Write numbers big-endian.
    pub key: Vec<u8>,
    /// The store never looks inside it.
    pub value: Bytes,
}

/// A place in a table's order, which is by scope and then by key.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) scope: Vec<u8>,
    pub(super) key: Vec<u8>,
}

impl Place {
    pub(super) fn new(scope: &str, key: impl Into<Vec<u8>>) -> Self {
        Self { scope: scope.into(), key: key.into() }
    }

    /// The first place past all the rows of a scope.
    fn after_scope(scope: &str) -> Self {
        Self { scope: successor(scope.as_bytes()), key: Vec::new() }
    }

    /// A place past every row. A scope is UTF-8 text, which never holds the byte 0xff.
    fn after_all() -> Self {
        Self { scope: vec![0xff], key: Vec::new() }
    }
}

/// A range of one table's rows, ordered bytewise by scope and then key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scan {
    pub(super) table_number: u8,
    /// The range includes this place.
    pub(super) from: Place,
    /// The range ends just before this place.
    pub(super) until: Place,
    pub(super) page_rows: usize,
    /// A page ends with the row that takes its values to this size or past it.
    pub(super) page_bytes: usize,
    pub(super) has_values: bool,
    pub(super) is_backward: bool,
    ends_after_one_page: bool,
}

/// Some rows of a [`Scan`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page {
    /// The rows, in the scan's order.
    pub rows: Vec<Row>,
    /// The rest of the scan, if the page was full. It may turn out to be empty.
    pub next: Option<Scan>,
}

impl Scan {
    /// Every row of a table.
    pub fn table(table: Table) -> Self {
        Self::table_number(table.number())
    }

    /// Every row of a table, whether or not this release gives the number a meaning.
    pub(super) fn table_number(number: u8) -> Self {
        Self::between(number, Place::default(), Place::after_all())
    }

    /// Every row of a scope.
    pub fn scope(table: Table, scope: &str) -> Self {
        Self::between(table.number(), Place::new(scope, []), Place::after_scope(scope))
    }

    /// Every row of the scopes that follow `scope`.
    pub fn after_scope(table: Table, scope: &str) -> Self {
        Self { from: Place::after_scope(scope), ..Self::table(table) }
    }

    /// The one row with this key, if there is one.
    pub fn row(table: Table, scope: &str, key: &[u8]) -> Self {
        Self::range(table, scope, key, successor(key))
    }

    /// Leaves the rows' values empty, and does not read them.
    pub fn without_values(self) -> Self {
        Self { has_values: false, ..self }
    }

    /// The rows of a scope with `from <= key < until`.
    pub fn range(table: Table, scope: &str, from: impl Into<Vec<u8>>, until: impl Into<Vec<u8>>) -> Self {
        Self::between(table.number(), Place::new(scope, from), Place::new(scope, until))
    }

    fn between(table_number: u8, from: Place, until: Place) -> Self {
        Self {
            table_number,
            from,
            until,
            page_rows: DEFAULT_PAGE_ROWS,
            page_bytes: DEFAULT_PAGE_BYTES,
            has_values: true,
            is_backward: false,
            ends_after_one_page: false,
        }
    }

    /// Ends the scan after one page, of at most `rows` rows and about `bytes` of values.
    ///
    /// The row that passes `bytes` is included, so the page is empty only if the range is.
    pub fn first_page(self, rows: usize, bytes: usize) -> Self {
        Self { page_bytes: bytes.max(1), ends_after_one_page: true, ..self.page_rows(rows) }
    }

    /// As [`Self::first_page`], from the end of the range backward.
    pub fn last_page(self, rows: usize, bytes: usize) -> Self {
        Self { is_backward: true, ..self.first_page(rows, bytes) }
    }

    /// The scan's direction, in SQL.
    pub(super) fn direction(&self) -> &'static str {
        if self.is_backward { "DESC" } else { "ASC" }
    }

    /// At most this many rows in a page. Large values can make a page shorter.
    pub fn page_rows(self, rows: usize) -> Self {
        Self { page_rows: rows.max(1), ..self }
    }

    /// Takes one page from the scan's rows, reading no further than it must.
    pub(super) fn fill_page<E>(
        mut self,
        source: impl IntoIterator<Item = Result<Row, E>>,
    ) -> Result<Page, E> {
        let mut rows = Vec::new();
        let mut size_bytes = 0;
        for row in source {
            let mut row = row?;
            if !self.has_values {
                row.value = Bytes::new();
            }
            size_bytes += row.value.len();
            if rows.len() + 1 < self.page_rows && size_bytes < self.page_bytes {
                rows.push(row);
                continue;
            }
            self.from = Place::new(&row.scope, successor(&row.key));
            rows.push(row);
            return Ok(Page { rows, next: (!self.ends_after_one_page).then_some(self) });
        }
        Ok(Page { rows, next: None })
    }
}

/// The least byte string that is greater than `bytes`.
pub(super) fn successor(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0]].concat()
}
