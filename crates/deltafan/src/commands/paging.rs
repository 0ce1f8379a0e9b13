//! Gathers a listing from its pages.

use anyhow::Result;
use deltafan_api::MAX_PAGE_ROWS;
use deltafan_client::publisher::PublisherError;

use crate::terminal::progress::spinner;
use crate::terminal::remark;
use crate::terminal::text::count;

/// Some rows of a listing.
pub(super) struct Page<Row, Place> {
    pub(super) rows: Vec<Row>,
    /// Where the listing goes on, unless these rows are its last.
    pub(super) next: Option<Place>,
}

/// Joins pages until the listing ends or has `limit` rows, and tells the user if more are left.
///
/// `fetch` takes the place at which to go on, and the most rows to return.
pub(super) async fn gather<Row, Place>(
    limit: Option<u32>,
    mut fetch: impl AsyncFnMut(Option<Place>, Option<u32>) -> Result<Page<Row, Place>, PublisherError>,
) -> Result<Page<Row, Place>> {
    let progress = spinner("listing");
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    let mut rows = Vec::new();
    let mut next = None;
    loop {
        let wanted = (limit - rows.len()).min(MAX_PAGE_ROWS) as u32;
        let page = fetch(next, Some(wanted)).await?;
        rows.extend(page.rows);
        next = page.next;
        if next.is_none() || rows.len() >= limit {
            break;
        }
        progress.set_message(format!("listing: {}", count(rows.len(), "row")));
    }
    drop(progress);
    if next.is_some() {
        remark(format_args!("Showing the first {}; raise --limit for more.", count(rows.len(), "row")));
    }
    Ok(Page { rows, next })
}

/// The parser of `--limit`.
pub(super) fn limit() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}
