//! The paging that all lists share.

use deltafan_api::page_rows;

/// Takes one page of `rows`, and the cursor of its last row if more follow.
pub(crate) fn page<Row, Cursor>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    cursor: impl Fn(&Row) -> Cursor,
) -> (Vec<Row>, Option<Cursor>) {
    let mut rows = rows.peekable();
    let taken: Vec<Row> = rows.by_ref().take(page_rows(limit)).collect();
    let next = rows.peek().and(taken.last()).map(cursor);
    (taken, next)
}

/// As [`page`], for rows in no order. It holds two pages at most, however many rows there are.
pub(crate) fn page_of_unsorted<Row, Cursor: Ord + Clone>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    cursor: impl Fn(&Row) -> &Cursor,
) -> (Vec<Row>, Option<Cursor>) {
    let first = smallest(rows, page_rows(limit) + 1, |left, right| cursor(left).cmp(cursor(right)));
    page(first.into_iter(), limit, |row| cursor(row).clone())
}

/// The `count` rows that come first in `order`, sorted.
pub(crate) fn smallest<Row>(
    rows: impl Iterator<Item = Row>,
    count: usize,
    order: impl Fn(&Row, &Row) -> std::cmp::Ordering,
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
