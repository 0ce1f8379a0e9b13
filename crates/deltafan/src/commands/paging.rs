//! Gathers a listing from its pages.

use anyhow::Result;
use deltafan_api::MAX_PAGE_ROWS;
use deltafan_client::publisher::PublisherError;

use crate::terminal::progress::spinner;
use crate::terminal::remark;
use crate::terminal::text::count;

/// Rows, and the cursor of those that follow.
pub(super) type Page<Row, Cursor> = (Vec<Row>, Option<Cursor>);

/// Fetches pages, given a cursor and a size, until the end or `limit` rows. It remarks if more are left.
pub(super) async fn gather<Row, Cursor>(
    limit: Option<u32>,
    mut fetch: impl AsyncFnMut(Option<Cursor>, Option<u32>) -> Result<Page<Row, Cursor>, PublisherError>,
) -> Result<Page<Row, Cursor>> {
    let progress = spinner("listing");
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    let (mut rows, mut next) = (Vec::new(), None);
    loop {
        let (page, after) = fetch(next, Some((limit - rows.len()).min(MAX_PAGE_ROWS) as u32)).await?;
        rows.extend(page);
        next = after;
        if next.is_none() || rows.len() >= limit {
            break;
        }
        progress.set_message(format!("listing: {}", count(rows.len(), "row")));
    }
    drop(progress);
    if next.is_some() {
        remark(format_args!("Showing the first {}; raise --limit for more.", count(rows.len(), "row")));
    }
    Ok((rows, next))
}

/// The parser of `--limit`.
pub(super) fn limit() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}
