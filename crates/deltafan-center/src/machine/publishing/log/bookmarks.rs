//! Moving a channel's bookmarks. They are a part of its record, and so of the same commit as its version.

use std::sync::Arc;

use deltafan_api::{BookmarkMove, ChannelKind, ErrorCode, MAX_BOOKMARKS, RESTORED_BOOKMARK, Refusal};

use super::latest::Latest;
use super::proposal::Edit;
use super::state::Record;

const MAX_NAME_BYTES: usize = 300;

/// The latest record after `moves`, or `None` if there are none.
pub(super) fn moved(latest: &Latest, moves: &[BookmarkMove]) -> Result<Option<Record>, Refusal> {
    if moves.is_empty() {
        return Ok(None);
    }
    let too_many =
        || Refusal::new(ErrorCode::LimitReached, format!("a channel has at most {MAX_BOOKMARKS} bookmarks"));
    if moves.len() > MAX_BOOKMARKS {
        return Err(too_many());
    }
    let mut record = latest.state.record.clone();
    let bookmarks = Arc::make_mut(record.bookmarks.get_or_insert_default());
    for BookmarkMove { name, from, to } in moves {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let message = format!("a bookmark's name has from 1 to {MAX_NAME_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::BadRequest, message));
        }
        let found = match to {
            Some(to) => bookmarks.insert(name.clone(), *to),
            None => bookmarks.remove(name),
        };
        if found != *from {
            let [found, from] = [found, *from].map(describe);
            let message = format!("the bookmark {name:?} of {} is {found}, not {from}", latest.channel);
            return Err(Refusal::new(ErrorCode::BookmarkMoved, message));
        }
    }
    if bookmarks.len() > MAX_BOOKMARKS { Err(too_many()) } else { Ok(Some(record)) }
}

fn describe(bookmark: Option<u64>) -> String {
    bookmark.map_or("unset".to_owned(), |number| number.to_string())
}

/// As [`moved`], for a write of messages. After a restore it refuses the write, which might send messages again.
pub(super) fn moved_with_messages(
    latest: &Latest,
    moves: &[BookmarkMove],
) -> Result<Option<Record>, Refusal> {
    let moved = moved(latest, moves)?;
    let bookmarks = moved.as_ref().and_then(|record| record.bookmarks.as_ref());
    if bookmarks.is_some_and(|bookmarks| bookmarks.contains_key(RESTORED_BOOKMARK)) {
        let message = format!(
            "the center was restored, so edges may have run messages past the bookmarks of {}; choose where to go on, \
             and remove the bookmark {RESTORED_BOOKMARK:?} in that write (--after-restore)",
            latest.channel
        );
        return Err(Refusal::new(ErrorCode::BookmarkMoved, message));
    }
    Ok(moved)
}

impl Record {
    /// Notes that a restore may have moved the bookmarks back. A channel of keys needs no such note, since a writer
    /// that sets its keys again ends with the same content.
    pub(super) fn doubt_bookmarks(&mut self) {
        if self.kind != Some(ChannelKind::State) {
            Arc::make_mut(self.bookmarks.get_or_insert_default()).insert(RESTORED_BOOKMARK.to_owned(), 0);
        }
    }
}

impl Edit {
    /// Also moves the bookmarks to those of `moved`, even if the edit makes no version.
    pub(super) fn with_bookmarks(self, moved: Option<Record>) -> Self {
        let record = match (self.record, moved) {
            (Some(record), Some(moved)) => Some(Record { bookmarks: moved.bookmarks, ..record }),
            (record, moved) => record.or(moved),
        };
        Self { record, ..self }
    }
}
