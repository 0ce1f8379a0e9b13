//! The difference between two versions, for people.

use deltafan_api::{Diff, DiffQuery, KeyChange, KeyDiff, Refusal};
use deltafan_core::{Change, ChannelName, Content, Key, Version};
use similar::TextDiff;

use super::{Channel, Rewind};
use crate::machine::listing::page;
use crate::machine::{Job, Reply, RequestId};

/// Larger values get no text.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Comparing lines can take their number squared, so values with more get no text.
const MAX_TEXT_LINES: usize = 10_000;
/// A page gives text until it has compared this much.
const PAGE_TEXT_BYTES: usize = 8 << 20;

pub(super) struct Comparison {
    pub(super) channel: ChannelName,
    pub(super) from: Version,
    pub(super) to: Version,
    pub(super) old: Content,
    /// From `old` to the newer side, sorted by key.
    pub(super) changes: Vec<Change>,
}

impl Channel {
    pub(crate) fn diff_job(&self, id: RequestId, query: DiffQuery, with_text: bool) -> Result<Job, Refusal> {
        let to = self.known_version(query.to)?;
        let jump_to_it = self.head.record.jumps.iter().find(|(_, after)| *after == to);
        let from = query.from.unwrap_or(jump_to_it.map_or(to.previous(), |(before, _)| *before));
        let new = self.rewind_to(to)?;
        let is_empty = from.is_zero() || from == self.head.record.erased_below;
        let old = if is_empty { None } else { Some(self.rewind_to(from)?) };

        let channel = self.name.clone();
        Ok(Job::answering(id, Rewind::scan_for_all(old.iter().chain([&new])), move |found| {
            let found = found?;
            let old = old.map_or(Ok(Content::default()), |old| old.content(&found))?;
            let changes = old.diff(&new.content(&found)?);
            let comparison = Comparison { channel, from, to, old, changes };
            Ok(Reply::Diff(comparison.page(query.after.as_ref(), query.limit, with_text)))
        }))
    }
}

impl Comparison {
    pub(super) fn page(self, after: Option<&Key>, limit: Option<u32>, with_text: bool) -> Diff {
        let count = |kind| self.changes.iter().filter(|change| self.kind_of(change) == kind).count() as u64;
        let (added, deleted) = (count(KeyChange::Added), count(KeyChange::Deleted));
        let later = self.changes.iter().filter(|change| after < Some(&change.key));
        let (listed, next) = page(later, limit, |change| change.key.clone());

        let mut budget_bytes = if with_text { PAGE_TEXT_BYTES } else { 0 };
        let describe = |change: &Change| {
            let (old, new) = (self.old.get(change.key.as_str()).map(|old| &old[..]), change.value.as_deref());
            let sides = (budget_bytes > 0).then(|| as_text(old).zip(as_text(new))).flatten();
            KeyDiff {
                key: change.key.clone(),
                change: self.kind_of(change),
                old_bytes: old.map(|old| old.len() as u64),
                new_bytes: new.map(|new| new.len() as u64),
                text: sides.map(|(old, new)| {
                    budget_bytes = budget_bytes.saturating_sub(old.len() + new.len());
                    TextDiff::from_lines(old, new).unified_diff().missing_newline_hint(true).to_string()
                }),
            }
        };
        let keys = listed.into_iter().map(describe).collect();
        let changed = self.changes.len() as u64 - added - deleted;
        Diff { channel: self.channel, from: self.from, to: self.to, added, changed, deleted, keys, next }
    }

    fn kind_of(&self, change: &Change) -> KeyChange {
        match change.value {
            None => KeyChange::Deleted,
            Some(_) if self.old.get(change.key.as_str()).is_some() => KeyChange::Changed,
            Some(_) => KeyChange::Added,
        }
    }
}

/// An absent value compares as empty text.
fn as_text(value: Option<&[u8]>) -> Option<&str> {
    let value = Some(value.unwrap_or_default()).filter(|value| value.len() <= MAX_TEXT_BYTES)?;
    str::from_utf8(value).ok().filter(|text| !text.contains('\0') && text.lines().count() <= MAX_TEXT_LINES)
}
