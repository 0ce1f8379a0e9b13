//! The path that every write takes: it is proposed, then drafted into an edit, which the log commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltafan_api::{Cause, ChannelKind, ErrorCode, Published, Recovered, Refusal, Undone};
use deltafan_core::{Change, ChannelName, Manifest, Position, Value, ValueHash, Version};

use super::events;
use super::expiries::ExpiryChange;
use super::history::{Retired, Summary, VersionRow};
use super::latest::Latest;
use super::messages::EXPIRED_AT_ONCE;
use super::numbering::Numbered;
use super::state::{Edition, Gap, Record};
use super::values::{retired_by, write_undo, write_value};
use crate::machine::asking::Reply;
use crate::machine::counting::ledger::VersionCounts;
use crate::machine::running::time::WallMs;
use crate::machine::running::work::Work;
use crate::new_event::NewEvent;
use crate::rows;
use crate::store::{Batch, Table};

const MAX_NOTE_BYTES: usize = 4096;
/// Hashing or copying up to about this many bytes takes less time than handing the work to another thread.
const LIGHT_WORK_BYTES: usize = 1 << 20;
/// A write with more changes than this always goes to another thread.
pub(super) const LIGHT_CHANGES: usize = 64;

/// The work that turns a write into an edit.
pub(crate) type Drafting = Work<Result<Edit, Refusal>>;

/// The version that an edit makes.
pub(super) struct NewVersion {
    pub(super) summary: Summary,
    pub(super) edition: Edition,
}

/// What a version of a message channel does to its messages.
pub(super) struct MessageChange {
    pub(super) numbered: Numbered,
    pub(super) expiries: Option<ExpiryChange>,
}

/// The rows that take the store's values and expiries from one version to the next.
#[derive(Default)]
pub(super) struct ContentRows {
    pub(super) batch: Batch,
    /// How many keys they change.
    pub(super) changes: u64,
    /// The size of the rows that can undo the version.
    pub(super) undo_bytes: u64,
    pub(super) retired: Option<Arc<Retired>>,
}

/// What one write changes, ready to be committed. The default changes nothing.
#[derive(Default)]
pub(crate) struct Edit {
    pub(super) record: Option<Record>,
    pub(super) version: Option<NewVersion>,
    pub(super) final_counts: Option<(Version, VersionCounts)>,
    pub(super) messages: Option<MessageChange>,
    pub(super) batch: Batch,
    /// `None` if the caller is to get the rollout, as it stands once the edit is durable.
    pub(super) reply: Option<Reply>,
}

impl Edit {
    pub(crate) fn of_record(record: Record) -> Self {
        Self { record: Some(record), ..Self::default() }
    }

    pub(crate) fn makes_a_version(&self) -> bool {
        self.version.is_some()
    }

    pub(super) fn writes_something(&self) -> bool {
        self.record.is_some() || !self.batch.is_empty()
    }

    /// Whether it deletes expired messages, and leaves none over for the next version.
    pub(super) fn deletes_the_last_expired_messages(&self) -> bool {
        let change = self.messages.as_ref().and_then(|messages| messages.expiries.as_ref());
        matches!(change, Some(ExpiryChange::Remove(gone)) if gone.len() < EXPIRED_AT_ONCE)
    }

    /// The content of the version that it makes, if any.
    pub(crate) fn content(&self) -> Option<&Manifest> {
        self.version.as_ref().map(|new| &new.edition.content)
    }

    /// Also stores how the edges stood with `version`.
    pub(crate) fn with_final_counts(self, version: Version, counts: VersionCounts) -> Self {
        let restored = self.version.as_ref().and_then(|new| new.summary.restored);
        Self {
            final_counts: Some((version, VersionCounts { restored: restored.or(counts.restored), ..counts })),
            ..self
        }
    }

    /// Notes in the final counts that it stores that every version above `base` is undone.
    pub(crate) fn undoing_all_above(mut self, base: Option<Version>) -> Self {
        if let Some((_, counts)) = &mut self.final_counts {
            counts.restored = base.or(counts.restored);
        }
        self
    }

    /// Also stores an event, if the edit changes something. The log adds the channel and the actor.
    pub(crate) fn recording(mut self, event: NewEvent) -> Self {
        self.batch.record(event);
        self
    }

    pub(crate) fn replying_with_rollout(self) -> Self {
        Self { reply: None, ..self }
    }

    pub(crate) fn ready(self) -> Drafting {
        Work::ready(Ok(self))
    }
}

/// All that is known of a version before its content is.
pub(crate) struct Proposal {
    channel: ChannelName,
    base: Arc<Edition>,
    /// False if there is no earlier content to return to.
    keeps_undo: bool,
    cause: Cause,
    author: String,
    message: Option<String>,
    pub(super) published_at: WallMs,
    pub(crate) version: Version,
    pub(crate) restored: Option<Version>,
    pub(crate) undone: Option<Undone>,
    pub(super) skips_policy: bool,
    /// The channel's next record. Its position is filled in once the content is known.
    pub(crate) record: Record,
    pub(super) expiries: Option<ExpiryChange>,
    /// See [`Writer::fresh_bytes`](crate::machine::Writer::fresh_bytes).
    pub(super) fresh_bytes: BTreeMap<ValueHash, u64>,
}

pub(crate) fn version_after(version: Version, steps: u64) -> Result<Version, Refusal> {
    let exhausted =
        || Refusal::new(ErrorCode::Conflict, "the channel has used up its versions; use another name");
    version.checked_add(steps).ok_or_else(exhausted)
}

/// Whether applying `changes` to `content` is too little work to be worth a job.
pub(super) fn is_light(content: &Manifest, changes: &[Change<Value>]) -> bool {
    // A change rehashes one of 256 groups of 64-byte leaves, and copies the value that it replaces.
    let cost = |change: &Change<Value>| {
        let replaced = content.get(change.key.as_str()).and_then(Value::in_memory);
        content.len() / 4 + change.memory_bytes() + replaced.map_or(0, |replaced| replaced.len())
    };
    changes.len() <= LIGHT_CHANGES && changes.iter().map(cost).sum::<usize>() <= LIGHT_WORK_BYTES
}

impl Proposal {
    /// Proposes the version after the latest one.
    pub(crate) fn new(latest: &Latest, author: String, cause: Cause) -> Result<Self, Refusal> {
        let mut record = latest.state.record.clone();
        let newest = latest.state.version();
        let version = version_after(newest.max(record.floor), 1)?;
        if record.floor > newest {
            record.skips.push(Gap { before: newest, after: version });
        }
        Ok(Self {
            channel: latest.channel.clone(),
            base: Arc::clone(&latest.state.newest),
            keeps_undo: latest.state.exists(),
            cause,
            author,
            message: None,
            published_at: latest.now,
            version,
            skips_policy: false,
            restored: None,
            undone: None,
            record,
            expiries: None,
            fresh_bytes: BTreeMap::new(),
        })
    }

    pub(crate) fn with_note(self, message: Option<String>) -> Result<Self, Refusal> {
        if message.as_ref().is_some_and(|message| message.len() > MAX_NOTE_BYTES) {
            let text = format!("a version's message may have at most {MAX_NOTE_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::TooLarge, text));
        }
        Ok(Self { message, ..self })
    }

    /// The content before this version.
    pub(super) fn base(&self) -> &Manifest {
        &self.base.content
    }

    pub(crate) fn with_content(self, content: Manifest) -> Edit {
        let changes = self.base().diff(&content);
        // Build on the base, so that an unchanged value keeps the form of its stored row. Otherwise its blob would
        // seem unused, and be deleted.
        let content = self.base().apply(changes.iter().cloned());
        self.with_changes(content, changes)
    }

    /// Makes no version, and replies with the present one.
    pub(super) fn unchanged(self) -> Edit {
        let unchanged = describe_unchanged(self.channel, self.record.position);
        Edit { reply: Some(Reply::new(unchanged)), ..Edit::default() }
    }

    /// `changes` must be the net difference from the base to `content`.
    pub(super) fn with_changes(self, content: Manifest, changes: Vec<Change<Value>>) -> Edit {
        if changes.is_empty() && matches!(self.cause, Cause::Publish | Cause::Rollback | Cause::Cancellation)
        {
            return self.unchanged();
        }
        let scope = self.channel.as_str();
        let mut batch = Batch::new();
        let old_values: Vec<_> = changes.iter().map(|change| self.base().get(change.key.as_str())).collect();
        let undo_bytes = if self.keeps_undo {
            write_undo(scope, self.version, &old_values, &changes, &mut batch)
        } else {
            0
        };
        let retired = retired_by(&changes, self.base(), &self.fresh_bytes).map(Arc::new);
        for (change, old_value) in changes.iter().zip(old_values) {
            write_value(scope, old_value, change, &mut batch);
        }
        if let Some(expiries) = &self.expiries {
            expiries.write(scope, &mut batch);
        }
        self.with_rows(content, ContentRows { batch, changes: changes.len() as u64, undo_bytes, retired })
    }

    /// Makes the version. `content_rows` must lead from the base to `content`.
    pub(super) fn with_rows(mut self, content: Manifest, content_rows: ContentRows) -> Edit {
        let ContentRows { mut batch, changes, undo_bytes, retired } = content_rows;
        let Self { channel, base, cause, author, message, published_at, version, restored, .. } = self;
        let position = Position { version, digest: content.digest() };
        let sent = match &self.expiries {
            Some(ExpiryChange::Add { numbers, .. }) => numbers.clone().count() as u64,
            _ => 0,
        };
        if restored.is_some() {
            self.record.rolled_back_at = version;
        }
        let row = VersionRow {
            digest: position.digest,
            published_at,
            author,
            message,
            cause,
            changes,
            skipped_policy: self.skips_policy,
            restored,
            undo_bytes,
            retired,
            last_message: match self.record.kind {
                Some(ChannelKind::Messages) => Some(self.record.last_message),
                _ => (self.record.last_message > 0).then_some(0),
            },
            sent,
        };
        batch.put(Table::Versions, channel.as_str(), rows::number_key(version.get()), rows::encode(&row));

        let event = events::of_version(&channel, version, &row, self.undone.as_ref());
        let published = Published {
            rolling_out: self.record.live_rollout().is_some(),
            number: (cause == Cause::Message).then_some(self.record.last_message),
            restored,
            undone: self.undone.map(Box::new),
            created: true,
            ..describe_unchanged(channel, position)
        };
        let reply = match cause {
            Cause::Recovery => Reply::new(Recovered { channels: vec![published], refused: Vec::new() }),
            _ => Reply::new(published),
        };
        let messages =
            self.expiries.as_ref().map_or(base.messages, |change| change.count_after(base.messages));
        let edition = Edition { content, churn: base.churn + changes, messages };
        let edit = Edit {
            record: Some(Record { position, ..self.record }),
            version: Some(NewVersion { summary: Summary::of(version, &row), edition }),
            final_counts: None,
            messages: row
                .numbered(version)
                .map(|numbered| MessageChange { numbered, expiries: self.expiries }),
            batch,
            reply: Some(reply),
        };
        match event {
            Some(event) => edit.recording(event),
            None => edit,
        }
    }
}

/// The reply to a write that left the channel at `position`.
pub(super) fn describe_unchanged(channel: ChannelName, position: Position) -> Published {
    Published {
        channel,
        version: position.version,
        digest: position.digest,
        created: false,
        rolling_out: false,
        number: None,
        restored: None,
        undone: None,
    }
}
