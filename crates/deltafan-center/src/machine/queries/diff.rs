//! The difference between two versions, or that a publish would make, for people.

use std::time::{Duration, Instant};

use deltafan_api::{Diff, DiffQuery, DryRun, KeyChange, KeyDiff, PublishRequest, Refusal};
use deltafan_core::{Change, ChannelName, Content, Key, Version};
use similar::TextDiff;
use tokio_util::sync::CancellationToken;

use crate::machine::ledger::Snapshot;
use crate::machine::log::{Committed, Rewind, Tip, publish, version_after};
use crate::machine::paging::page;
use crate::machine::request::{Reply, Response};
use crate::machine::rollout::forecast;
use crate::machine::work::Work;

/// Larger values get no text.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Comparing lines can take their number squared, so values with more get no text.
const MAX_TEXT_LINES: usize = 10_000;
/// A page gives text until it has compared this much.
const PAGE_TEXT_BYTES: usize = 8 << 20;
/// The search for the shortest diff gets this long for each value, and for each page. After that, lines
/// that have moved are shown as removed and added, which is still a true diff.
const VALUE_TIME: Duration = Duration::from_millis(250);
const PAGE_TIME: Duration = Duration::from_secs(1);

struct Comparison {
    channel: ChannelName,
    from: Version,
    to: Version,
    old: Content,
    /// From `old` to the newer side, sorted by key.
    changes: Vec<Change>,
}

pub(super) fn diff(log: &Committed, query: DiffQuery, with_text: bool) -> Result<Work<Response>, Refusal> {
    let (to, record) = (log.known_version(query.to)?, &log.head.record);
    let jump_to_it = record.jumps.iter().find(|(_, after)| *after == to);
    let from = query.from.unwrap_or(jump_to_it.map_or(to.previous(), |(before, _)| *before));
    let new = log.rewind_to(to)?;
    let is_empty = from.is_zero() || from == record.erased_below;
    let old = if is_empty { None } else { Some(log.rewind_to(from)?) };

    let channel = log.channel.clone();
    Ok(Work::cancellable(Rewind::scan_for_all(old.iter().chain([&new])), move |found, cancel| {
        let found = found?;
        let old = old.map_or(Ok(Content::default()), |old| old.content(&found))?;
        let changes = old.diff(&new.content(&found)?);
        let comparison = Comparison { channel, from, to, old, changes };
        Ok(Reply::Diff(comparison.page(query.after.as_ref(), query.limit, with_text, cancel)))
    }))
}

pub(super) fn dry_run(
    tip: &Tip,
    request: PublishRequest,
    edges: Snapshot,
) -> Result<Work<Response>, Refusal> {
    let (plan, from, exists) = (publish::admit(tip, &request)?, tip.state.version(), tip.state.exists());
    let next = version_after(from, 1)?;
    let (channel, old) = (tip.channel.clone(), tip.state.newest.content.clone());
    let (size_guard, settings) = (tip.state.record.size_guard, tip.settings.clone());
    Ok(Work::cancellable(None, move |_, cancel| {
        let (new, changes) = publish::apply(&old, request, size_guard, &settings)?;
        let to = if changes.is_empty() { from } else { next };
        let waves = match plan.filter(|_| to == next) {
            Some(plan) => forecast(&channel, &plan, exists, next, &edges)?,
            None => Vec::new(),
        };
        let diff = Comparison { channel, from, to, old, changes }.page(None, None, true, cancel);
        let (online, all) = (edges.entries().online(), edges.entries().len() as u64);
        Ok(Reply::DryRun(DryRun { digest: new.digest(), diff, online, offline: all - online, waves }))
    }))
}

impl Comparison {
    fn page(
        self,
        after: Option<&Key>,
        limit: Option<u32>,
        with_text: bool,
        cancel: &CancellationToken,
    ) -> Diff {
        let count = |kind| self.changes.iter().filter(|change| self.kind_of(change) == kind).count() as u64;
        let (added, deleted) = (count(KeyChange::Added), count(KeyChange::Deleted));
        let later = self.changes.iter().filter(|change| after < Some(&change.key));
        let (listed, next) = page(later, limit, |change| change.key.clone());

        let page_deadline = Instant::now() + PAGE_TIME;
        let mut budget_bytes = if with_text { PAGE_TEXT_BYTES } else { 0 };
        let describe = |change: &Change| {
            let (old, new) = (self.old.get(change.key.as_str()).map(|old| &old[..]), change.value.as_deref());
            let sides = (budget_bytes > 0 && !cancel.is_cancelled())
                .then(|| as_text(old).zip(as_text(new)))
                .flatten();
            KeyDiff {
                key: change.key.clone(),
                change: self.kind_of(change),
                old_bytes: old.map(|old| old.len() as u64),
                new_bytes: new.map(|new| new.len() as u64),
                text: sides.map(|(old, new)| {
                    budget_bytes = budget_bytes.saturating_sub(old.len() + new.len());
                    let deadline = page_deadline.min(Instant::now() + VALUE_TIME);
                    TextDiff::configure()
                        .deadline(deadline)
                        .diff_lines(old, new)
                        .unified_diff()
                        .missing_newline_hint(true)
                        .to_string()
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
