//! The paging that all lists share.

use std::cmp::Ordering;

use deltafan_api::page_rows;

/// One page of a list.
pub(crate) struct Page<Row, Key> {
    pub(crate) rows: Vec<Row>,
    /// The key of the last row, if more rows follow. The caller passes it back to get the next page.
    pub(crate) next: Option<Key>,
}

/// Takes the first page of `rows`, which are in order.
pub(crate) fn page<Row, Key>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    key_of: impl Fn(&Row) -> Key,
) -> Page<Row, Key> {
    let mut rest = rows.peekable();
    let rows: Vec<Row> = rest.by_ref().take(page_rows(limit)).collect();
    let next = if rest.peek().is_some() { rows.last().map(key_of) } else { None };
    Page { rows, next }
}

/// As [`page`], for rows in no order. It holds two pages in memory at most, however many rows there are.
pub(crate) fn page_of_unsorted<Row, Key: Ord + Clone>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    key_of: impl Fn(&Row) -> &Key,
) -> Page<Row, Key> {
    // The extra row shows whether another page follows.
    let first = smallest(rows, page_rows(limit) + 1, |left, right| key_of(left).cmp(key_of(right)));
    page(first.into_iter(), limit, |row| key_of(row).clone())
}

/// The `count` rows that come first in `order`, sorted.
pub(crate) fn smallest<Row>(
    rows: impl Iterator<Item = Row>,
    count: usize,
    order: impl Fn(&Row, &Row) -> Ordering,
) -> Vec<Row> {
    let mut kept = Vec::new();
    for row in rows {
        kept.push(row);
        if kept.len() > 2 * count {
            kept.select_nth_unstable_by(count, &order);
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}
