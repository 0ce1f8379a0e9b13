//! The difference between two versions, or the one that a publish would make, in a form that people can read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use deltafan_api::{Diff, DiffQuery, DryRun, KeyChange, KeyDiff, PublishRequest};
use deltafan_core::{Change, ChannelName, Key, Manifest, Role, Value, Version};
use similar::TextDiff;
use tokio_util::sync::CancellationToken;

use super::private_keys::has_private_key;
use crate::machine::asking::paging::{Page, page};
use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::counting::ledger::Snapshot;
use crate::machine::counting::rollout::forecast;
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::{Committed, Latest, Rewind, publish, version_after};
use crate::machine::publishing::privileges;
use crate::machine::publishing::validation::Validator;
use crate::machine::running::work::Work;

/// A larger value is listed without its text.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// The time to compare two values can grow with the square of their lines, so one with more gets no text.
const MAX_TEXT_LINES: usize = 10_000;
/// A page ends once it has compared this much. A dry run has only one page, so it goes on without text.
const PAGE_TEXT_BYTES: usize = 8 << 20;
/// The search for the shortest diff gets this long for each value. After that, lines that have moved are shown
/// as removed and added, which is still a true diff.
const VALUE_TIME: Duration = Duration::from_millis(250);
/// The same limit for all the values of a page together.
const PAGE_TIME: Duration = Duration::from_secs(1);

impl Read<Diff> {
    /// Compares two versions. Only a `role` that may read values gets the text of the changes.
    pub fn diff(query: DiffQuery, role: Role) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Exists, shows_values: true };
        let with_text = matches!(role, Role::Admin | Role::Publisher);
        Self::new(needs, move |channel, context| {
            let blobs = with_text.then(|| Arc::clone(&context.blobs));
            compare_versions(channel.log().durable(), query, blobs)
        })
    }
}

impl ReplyBody for Diff {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Read<DryRun> {
    /// Shows what a publish by someone with this `role` would change, and who would get it.
    pub fn dry_run(request: PublishRequest, role: Role) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::Nothing, shows_values: true };
        Self::new(needs, move |channel, context| {
            let latest = channel.log().latest_durable(&context.settings, context.now);
            if role != Role::Admin {
                privileges::check_publish(&latest, &request)?;
            }
            try_publish(&latest, request, context.snapshot(channel.name()), Arc::clone(&context.blobs))
        })
    }
}

impl ReplyBody for DryRun {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

fn compare_versions(log: &Committed, query: DiffQuery, blobs: Option<Arc<dyn BlobAccess>>) -> Prepared<Diff> {
    let record = &log.head.record;
    let to = log.known_version(query.to)?;
    let from = query.from.unwrap_or(record.version_before(to));
    let new = log.rewind_to(to)?;
    let starts_empty = from.is_zero() || from == record.erased_below;
    let old = if starts_empty { None } else { Some(log.rewind_to(from)?) };

    let channel = log.channel.clone();
    let is_secret = record.secret;
    let scan = Rewind::scan_for_all(old.iter().chain([&new]));
    Ok(Work::cancellable(scan, move |rows, cancel| {
        let rows = rows?;
        let old = match old {
            Some(old) => old.content(&rows)?,
            None => Manifest::default(),
        };
        let changes = old.diff(&new.content(&rows)?);
        let comparison = Comparison { channel, from, to, old, changes, is_secret, is_dry_run: false, blobs };
        Ok(comparison.page(query.after.as_ref(), query.limit, cancel))
    }))
}

fn try_publish(
    latest: &Latest,
    request: PublishRequest,
    edges: Snapshot,
    blobs: Arc<dyn BlobAccess>,
) -> Prepared<DryRun> {
    let plan = publish::admit(latest, &request)?;
    let from = latest.state.version();
    let next = version_after(from, 1)?;
    let exists = latest.state.exists();
    let channel = latest.channel.clone();
    let old = latest.state.newest.content.clone();
    let size_guard = latest.state.record.size_guard;
    let is_secret = latest.state.record.secret;
    let settings = latest.settings.clone();
    let validator = Validator::of(latest, &blobs);
    Ok(Work::cancellable(None, move |_, cancel| {
        let (new, changes) = publish::apply(&old, request, size_guard, &settings)?;
        if let Some(validator) = validator {
            validator.check_uploaded(&changes)?;
        }
        let to = if changes.is_empty() { from } else { next };
        let waves = match plan {
            Some(plan) if to == next => forecast(&channel, &plan, exists, next, &edges)?,
            _ => Vec::new(),
        };
        let comparison =
            Comparison { channel, from, to, old, changes, is_secret, is_dry_run: true, blobs: Some(blobs) };
        let diff = comparison.page(None, None, cancel);
        let online = edges.entries().online();
        let offline = edges.entries().len() as u64 - online;
        Ok(DryRun { digest: new.digest(), diff, online, offline, waves })
    }))
}

/// Two contents of a channel, of which the newer is given as changes to the older.
struct Comparison {
    channel: ChannelName,
    from: Version,
    to: Version,
    old: Manifest,
    /// They are sorted by key.
    changes: Vec<Change<Value>>,
    is_dry_run: bool,
    /// `None` if the caller gets no text.
    blobs: Option<Arc<dyn BlobAccess>>,
    is_secret: bool,
}

/// The value of one key before and after a change. An absent value compares as empty text.
struct Sides {
    old: Bytes,
    new: Bytes,
}

impl Comparison {
    fn page(self, after: Option<&Key>, limit: Option<u32>, cancel: &CancellationToken) -> Diff {
        let later = self.changes.iter().filter(|change| after < Some(&change.key));
        let Page { rows, mut next } = page(later, limit, |change| change.key.clone());

        let deadline = Instant::now() + PAGE_TIME;
        let mut budget_bytes = PAGE_TEXT_BYTES;
        let mut keys = Vec::<KeyDiff>::new();
        for change in rows {
            if budget_bytes == 0 && !self.is_dry_run {
                next = keys.last().map(|last| last.key.clone());
                break;
            }
            let may_read = !self.is_secret && budget_bytes > 0 && !cancel.is_cancelled();
            let sides = if may_read { self.read_sides(change) } else { None };
            if let Some(Sides { old, new }) = &sides {
                // Values that turn out not to be text are charged too, since they have been read.
                budget_bytes = budget_bytes.saturating_sub(old.len() + new.len());
            }
            keys.push(self.describe(change, sides, deadline));
        }

        let added = self.count(KeyChange::Added);
        let deleted = self.count(KeyChange::Deleted);
        let changed = self.changes.len() as u64 - added - deleted;
        Diff { channel: self.channel, from: self.from, to: self.to, added, changed, deleted, keys, next }
    }

    fn describe(&self, change: &Change<Value>, sides: Option<Sides>, page_deadline: Instant) -> KeyDiff {
        let mut described = KeyDiff {
            hidden: self.is_secret,
            key: change.key.clone(),
            change: self.kind_of(change),
            old_bytes: self.old.get(change.key.as_str()).map(Value::len),
            new_bytes: change.value.as_ref().map(Value::len),
            text: None,
        };
        if let Some(sides) = &sides
            && let Some(old) = as_text(&sides.old)
            && let Some(new) = as_text(&sides.new)
        {
            if has_private_key(old) || has_private_key(new) {
                described.hidden = true;
            } else {
                let deadline = page_deadline.min(Instant::now() + VALUE_TIME);
                let lines = TextDiff::configure().deadline(deadline).diff_lines(old, new);
                described.text = Some(lines.unified_diff().missing_newline_hint(true).to_string());
            }
        }
        described
    }

    fn read_sides(&self, change: &Change<Value>) -> Option<Sides> {
        let old = self.read(self.old.get(change.key.as_str()))?;
        let new = self.read(change.value.as_ref())?;
        Some(Sides { old, new })
    }

    fn read(&self, value: Option<&Value>) -> Option<Bytes> {
        let blobs = self.blobs.as_ref()?;
        match value {
            None => Some(Bytes::new()),
            Some(value) if value.len() > MAX_TEXT_BYTES as u64 => None,
            Some(value) => value.in_memory().cloned().or_else(|| blobs.read(&self.channel, value.blob()?)),
        }
    }

    fn count(&self, kind: KeyChange) -> u64 {
        self.changes.iter().filter(|change| self.kind_of(change) == kind).count() as u64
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
