//! The changes that go through a channel's log. Each gets its reply once it is durable.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{
    BookmarkMove, ErrorCode, PublishRequest, Published, Refusal, RollbackRequest, Rollout, RolloutCommand,
    Settings, SettingsChange, Timestamp,
};
use deltafan_core::{ChannelName, TokenId, ValueHash, Version};

use super::reply::{ReplyBody, ShownEdges};
use super::request::{Action, LedgerNeed, Needs, Quota, Request, RequestId};
use crate::machine::channels::Channels;
use crate::machine::context::Context;
use crate::machine::publishing::log::Task;
use crate::machine::running::settings::at_limit;
use crate::new_event::Actor;

/// A change to one channel, whose reply is a `Body`. [`Request::write`] says which channel, and who makes it.
#[derive(Clone)]
pub struct Write<Body> {
    needs: WriteNeeds,
    operation: Operation,
    reply: PhantomData<fn() -> Body>,
}

/// What every [`Write`] must state about itself.
#[derive(Clone, Copy)]
struct WriteNeeds {
    ledger: LedgerNeed,
    /// Whether it stores a channel that is not stored yet, and so needs room under `--max-channels`.
    may_create_channel: bool,
}

/// What a [`Write`] asks of the log. `publishing/privileges.rs` decides who may do each, and
/// `publishing/writes.rs` turns it into an edit.
#[derive(Debug, Clone)]
pub(crate) enum Operation {
    Publish(PublishRequest),
    Rollback(RollbackRequest),
    Messages {
        bodies: Vec<Bytes>,
        ttl: Option<Duration>,
        written_at: Option<Timestamp>,
        bookmarks: Vec<BookmarkMove>,
    },
    /// Cancels the message with this number.
    Cancel(u64),
    Delete,
    /// Erases the versions before this one.
    Erase(Version),
    Settings(SettingsChange),
    Promote(RolloutCommand),
    Abort(RolloutCommand),
}

impl<Body> Write<Body> {
    fn new(needs: WriteNeeds, operation: Operation) -> Self {
        Self { needs, operation, reply: PhantomData }
    }
}

impl Write<Published> {
    /// Publishes changes to keys as one version.
    pub fn publish(request: PublishRequest) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NeededForRollout, may_create_channel: true };
        Self::new(needs, Operation::Publish(request))
    }

    /// Publishes earlier content as the next version.
    pub fn roll_back(request: RollbackRequest) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel: false };
        Self::new(needs, Operation::Rollback(request))
    }

    /// Sends one message.
    pub fn message(body: Bytes, ttl: Option<Duration>) -> Self {
        Self::messages(vec![body], ttl, None, Vec::new())
    }

    /// Sends many messages as one version.
    pub fn messages(
        bodies: Vec<Bytes>,
        ttl: Option<Duration>,
        written_at: Option<Timestamp>,
        bookmarks: Vec<BookmarkMove>,
    ) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel: true };
        Self::new(needs, Operation::Messages { bodies, ttl, written_at, bookmarks })
    }

    /// Cancels the message with this number.
    pub fn cancel(number: u64) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel: false };
        Self::new(needs, Operation::Cancel(number))
    }

    /// Deletes the channel.
    pub fn delete() -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel: false };
        Self::new(needs, Operation::Delete)
    }

    /// Erases the versions before this one.
    pub fn erase(before: Version) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel: false };
        Self::new(needs, Operation::Erase(before))
    }
}

impl ReplyBody for Published {
    fn shown_edges(&self) -> ShownEdges<'_> {
        // The waves of a rollout were sized by the channel's edges.
        if self.rolling_out { ShownEdges::Of(&self.channel) } else { ShownEdges::None }
    }
}

impl Write<Settings> {
    /// Changes the settings that `change` names.
    pub fn settings(change: SettingsChange) -> Self {
        // A channel can be made secret before its first version.
        let may_create_channel = change.secret == Some(true);
        Self::new(
            WriteNeeds { ledger: LedgerNeed::NotNeeded, may_create_channel },
            Operation::Settings(change),
        )
    }
}

impl Write<Rollout> {
    /// Passes the rollout's present wave.
    pub fn promote(command: RolloutCommand) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::Needed, may_create_channel: false };
        Self::new(needs, Operation::Promote(command))
    }

    /// Ends the rollout, and publishes the earlier content as the next version.
    pub fn abort(command: RolloutCommand) -> Self {
        let needs = WriteNeeds { ledger: LedgerNeed::Needed, may_create_channel: false };
        Self::new(needs, Operation::Abort(command))
    }
}

impl<Body> Request<Body> {
    /// Has `writer` change a channel.
    pub fn write(channel: ChannelName, writer: Writer, write: Write<Body>) -> Self {
        let WriteNeeds { ledger, may_create_channel } = write.needs;
        let write = AddressedWrite { channel, writer, operation: write.operation, may_create_channel };
        Self::new(Needs { quota: Quota::Writes, ledger }, Action::Write(write))
    }
}

/// A write with its channel and its writer, on its way to the log.
pub(super) struct AddressedWrite {
    pub(super) channel: ChannelName,
    writer: Writer,
    operation: Operation,
    may_create_channel: bool,
}

impl AddressedWrite {
    pub(super) fn starts_rollout(&self, channels: &Channels) -> bool {
        let Operation::Publish(request) = &self.operation else { return false };
        channels.get(&self.channel).is_some_and(|channel| channel.log().record().plan_for(request).is_some())
    }

    pub(super) fn enqueue(
        self,
        id: RequestId,
        channels: &mut Channels,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let Self { channel: name, writer, operation, may_create_channel } = self;
        let is_new = channels.get(&name).is_none_or(|channel| !channel.log().is_stored());
        if is_new && may_create_channel {
            let stored = channels.overview().stored();
            if let Err(full) = stored.check(writer.token.as_ref(), 1, context.settings.max_channels) {
                let limit = at_limit(full, "channels");
                let message = format!("{name} would be a new channel, and {limit}; deleted ones count too");
                return Err(Refusal::new(ErrorCode::LimitReached, message));
            }
        }
        let task = Task::Write { id, writer, write: operation };
        channels.edit(&name, context, |channel, _| channel.enqueue(task))
    }
}

/// Who makes a [`Write`].
#[derive(Debug, Clone, Default)]
pub struct Writer {
    /// The name that history shows.
    pub author: String,
    /// Only an admin may go round an enforced policy, or end a channel's secrecy.
    pub is_admin: bool,
    /// The channels that a write creates count against this token's limit.
    pub token: Option<TokenId>,
    /// The reply to every write but a change of settings is remembered under this key.
    pub idempotency: Option<Idempotency>,
    /// For each blob of a publish, how many of its bytes were new to the store. History is charged for those.
    pub fresh_bytes: BTreeMap<ValueHash, u64>,
    /// A reason to refuse the write that the API has found. The log gives this refusal, and not the API,
    /// because a repeat of a write that succeeded must still get its first reply.
    pub obstacle: Option<Box<Refusal>>,
}

impl Writer {
    pub(crate) fn actor(&self) -> Actor {
        Actor { name: self.author.clone(), id: self.token.as_ref().map(ToString::to_string) }
    }
}

/// Makes a write safe to repeat.
#[derive(Debug, Clone)]
pub struct Idempotency {
    /// The caller's key. Each channel has its own keys.
    pub key: String,
    /// A hash of the whole call. It tells a repeat of the call from another call that reuses the key.
    pub fingerprint: [u8; 32],
}
