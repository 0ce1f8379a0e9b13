//! The difference between two versions, or that a publish would make, for people.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use deltafan_api::{Diff, DiffQuery, DryRun, KeyChange, KeyDiff, PublishRequest, Refusal};
use deltafan_core::{Change, ChannelName, Key, Manifest, Value, Version};
use similar::TextDiff;
use tokio_util::sync::CancellationToken;

use super::private_keys::has_private_key;
use crate::machine::asking::paging::page;
use crate::machine::asking::request::{Reply, Response};
use crate::machine::counting::ledger::Snapshot;
use crate::machine::counting::rollout::forecast;
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::{Committed, Rewind, Tip, publish, version_after};
use crate::machine::publishing::validation::Validator;
use crate::machine::running::work::Work;

/// Larger values get no text.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Comparing lines can take their number squared, so values with more get no text.
const MAX_TEXT_LINES: usize = 10_000;
/// A page ends once it has compared this much. That of a dry run has no next, so it goes on without text.
const PAGE_TEXT_BYTES: usize = 8 << 20;
/// The search for the shortest diff gets this long for each value, and for each page. After that, lines
/// that have moved are shown as removed and added, which is still a true diff.
const VALUE_TIME: Duration = Duration::from_millis(250);
const PAGE_TIME: Duration = Duration::from_secs(1);

struct Comparison {
    channel: ChannelName,
    from: Version,
    to: Version,
    old: Manifest,
    /// From `old` to the newer side, sorted by key.
    changes: Vec<Change<Value>>,
    is_dry_run: bool,
    /// `None` if the caller gets no text.
    blobs: Option<Arc<dyn BlobAccess>>,
    is_secret: bool,
}

pub(super) fn diff(
    log: &Committed,
    query: DiffQuery,
    blobs: Option<Arc<dyn BlobAccess>>,
) -> Result<Work<Response>, Refusal> {
    let (to, record) = (log.known_version(query.to)?, &log.head.record);
    let from = query.from.unwrap_or(record.version_before(to));
    let new = log.rewind_to(to)?;
    let is_empty = from.is_zero() || from == record.erased_below;
    let old = if is_empty { None } else { Some(log.rewind_to(from)?) };

    let (channel, is_secret) = (log.channel.clone(), record.secret);
    Ok(Work::cancellable(Rewind::scan_for_all(old.iter().chain([&new])), move |found, cancel| {
        let found = found?;
        let old = old.map_or(Ok(Manifest::default()), |old| old.content(&found))?;
        let changes = old.diff(&new.content(&found)?);
        let comparison = Comparison { channel, from, to, old, changes, is_secret, is_dry_run: false, blobs };
        Ok(Reply::Diff(comparison.page(query.after.as_ref(), query.limit, cancel)))
    }))
}

pub(super) fn dry_run(
    tip: &Tip,
    request: PublishRequest,
    edges: Snapshot,
    blobs: Arc<dyn BlobAccess>,
) -> Result<Work<Response>, Refusal> {
    let (plan, from, exists) = (publish::admit(tip, &request)?, tip.state.version(), tip.state.exists());
    let next = version_after(from, 1)?;
    let (channel, old) = (tip.channel.clone(), tip.state.newest.content.clone());
    let (size_guard, settings) = (tip.state.record.size_guard, tip.settings.clone());
    let (validator, is_secret) = (Validator::of(tip, &blobs), tip.state.record.secret);
    Ok(Work::cancellable(None, move |_, cancel| {
        let (new, changes) = publish::apply(&old, request, size_guard, &settings)?;
        if let Some(validator) = validator {
            validator.check_uploaded(&changes)?;
        }
        let to = if changes.is_empty() { from } else { next };
        let waves = match plan.filter(|_| to == next) {
            Some(plan) => forecast(&channel, &plan, exists, next, &edges)?,
            None => Vec::new(),
        };
        let diff =
            Comparison { channel, from, to, old, changes, is_secret, is_dry_run: true, blobs: Some(blobs) }
                .page(None, None, cancel);
        let (online, all) = (edges.entries().online(), edges.entries().len() as u64);
        Ok(Reply::DryRun(DryRun { digest: new.digest(), diff, online, offline: all - online, waves }))
    }))
}

impl Comparison {
    fn page(self, after: Option<&Key>, limit: Option<u32>, cancel: &CancellationToken) -> Diff {
        let count = |kind| self.changes.iter().filter(|change| self.kind_of(change) == kind).count() as u64;
        let (added, deleted) = (count(KeyChange::Added), count(KeyChange::Deleted));
        let later = self.changes.iter().filter(|change| after < Some(&change.key));
        let (listed, mut next) = page(later, limit, |change| change.key.clone());

        let page_deadline = Instant::now() + PAGE_TIME;
        let mut budget_bytes = PAGE_TEXT_BYTES;
        let mut keys = Vec::<KeyDiff>::new();
        for change in listed {
            if budget_bytes == 0 && !self.is_dry_run {
                next = keys.last().map(|last| last.key.clone());
                break;
            }
            let (old, new) = (self.old.get(change.key.as_str()), change.value.as_ref());
            let has_time = !self.is_secret && budget_bytes > 0 && !cancel.is_cancelled();
            let bytes = has_time.then(|| self.read(old).zip(self.read(new))).flatten();
            // Blobs that prove to be no text have still been read.
            budget_bytes =
                budget_bytes.saturating_sub(bytes.iter().map(|(old, new)| old.len() + new.len()).sum());
            let sides = bytes.as_ref().and_then(|(old, new)| as_text(old).zip(as_text(new)));
            let hidden = self.is_secret
                || sides.is_some_and(|(old, new)| has_private_key(old) || has_private_key(new));
            keys.push(KeyDiff {
                hidden,
                key: change.key.clone(),
                change: self.kind_of(change),
                old_bytes: old.map(Value::len),
                new_bytes: new.map(Value::len),
                text: sides.filter(|_| !hidden).map(|(old, new)| {
                    let deadline = page_deadline.min(Instant::now() + VALUE_TIME);
                    TextDiff::configure()
                        .deadline(deadline)
                        .diff_lines(old, new)
                        .unified_diff()
                        .missing_newline_hint(true)
                        .to_string()
                }),
            });
        }
        let changed = self.changes.len() as u64 - added - deleted;
        Diff { channel: self.channel, from: self.from, to: self.to, added, changed, deleted, keys, next }
    }

    /// An absent value compares as empty text.
    fn read(&self, value: Option<&Value>) -> Option<Bytes> {
        let blobs = self.blobs.as_ref()?;
        match value {
            None => Some(Bytes::new()),
            Some(value) if value.len() > MAX_TEXT_BYTES as u64 => None,
            Some(value) => value.in_memory().cloned().or_else(|| blobs.read(&self.channel, value.blob()?)),
        }
    }

    fn kind_of(&self, change: &Change<Value>) -> KeyChange {
        match change.value {
            None => KeyChange::Deleted,
            Some(_) if self.old.get(change.key.as_str()).is_some() => KeyChange::Changed,
            Some(_) => KeyChange::Added,
        }
    }
}

fn as_text(value: &[u8]) -> Option<&str> {
    str::from_utf8(value).ok().filter(|text| !text.contains('\0') && text.lines().count() <= MAX_TEXT_LINES)
}
