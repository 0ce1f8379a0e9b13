//! What callers ask of the center, and what they get back.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use deltafan_api as api;
use deltafan_core::{ChannelName, ChannelPattern, EdgeId, Key, Labels, TokenId, Value, ValueHash, Version};
use serde::Serialize;

use crate::new_event::Actor;

/// Pairs a reply with its request. The caller picks it, and never uses one twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// A call that its token is known to allow.
#[derive(Debug, Clone)]
pub enum Request {
    /// Changes one channel.
    Write(ChannelName, Writer, Write),
    /// Asks about one channel.
    Read(ChannelName, Read),
    /// Gives [`Reply::Channels`].
    Channels(Scope, api::ChannelsQuery),
    /// Gives [`Reply::PrefixStatus`].
    PrefixStatus(Scope, api::PrefixQuery),
    /// Gives [`Reply::Edge`].
    Edge(Scope, EdgeId),
    /// Gives [`Reply::EdgeSearch`].
    SearchEdges(Scope, api::EdgeSearchQuery),
    /// Gives [`Reply::Forgotten`].
    Forget(api::ForgetRequest),
    /// Forgets an edge on channels that its token no longer covers. Gives [`Reply::Forgotten`].
    Dismiss { edge: EdgeId, channels: Vec<ChannelName> },
    /// Asks whether an edge with this id is counted on any channel. Gives [`Reply::IsCounted`].
    IsCounted(EdgeId),
    /// Gives [`Reply::Recovered`].
    Recover { author: String, request: api::RecoverRequest },
}

/// A change to a channel. It gets its reply once durable.
#[derive(Debug, Clone)]
pub enum Write {
    /// Gives [`Reply::Published`].
    Publish(api::PublishRequest),
    /// Gives [`Reply::Published`].
    Rollback(api::RollbackRequest),
    /// Gives [`Reply::Published`].
    Message { body: Bytes, ttl: Option<Duration> },
    /// Sends many messages as one version. Gives [`Reply::Published`].
    Messages {
        bodies: Vec<Bytes>,
        ttl: Option<Duration>,
        written_at: Option<api::Timestamp>,
        bookmarks: Vec<api::BookmarkMove>,
    },
    /// Cancels the message with this number. Gives [`Reply::Published`].
    Cancel(u64),
    /// Deletes the channel. Gives [`Reply::Published`].
    Delete,
    /// Erases the versions before this one. Gives [`Reply::Published`].
    Erase(Version),
    /// Gives [`Reply::Settings`].
    Settings(api::SettingsChange),
    /// Gives [`Reply::Rollout`].
    Promote(api::RolloutCommand),
    /// Gives [`Reply::Rollout`].
    Abort(api::RolloutCommand),
}

/// A question about a channel, which makes no version.
#[derive(Debug, Clone)]
pub enum Read {
    /// Gives [`Reply::Channel`].
    Info,
    /// Gives [`Reply::Settings`].
    Settings,
    /// Gives [`Reply::IsSecret`], whether or not the channel exists.
    IsSecret,
    /// Gives [`Reply::Value`].
    Value { key: Key, version: Option<Version> },
    /// Gives [`Reply::Blobs`]: those that the content or its history needs.
    Blobs,
    /// Gives [`Reply::Bookmarks`].
    Bookmarks,
    /// Gives [`Reply::Keys`].
    Keys(api::KeysQuery),
    /// Gives [`Reply::History`].
    History(api::HistoryQuery),
    /// Gives [`Reply::Diff`], with text only if the caller may see values.
    Diff { query: api::DiffQuery, with_text: bool },
    /// Gives [`Reply::DryRun`].
    DryRun { request: api::PublishRequest, is_admin: bool },
    /// Gives [`Reply::Status`], perhaps after a wait.
    Status(api::StatusQuery),
    /// Gives [`Reply::Why`].
    Why(api::WhyQuery),
    /// Gives [`Reply::Results`], of the message with this number.
    Results(u64, api::ResultsQuery),
    /// Has edges try the newest version again. Gives [`Reply::Retried`].
    Retry(api::RetryQuery),
    /// Gives [`Reply::Convergence`].
    Convergence(Option<Version>),
    /// Gives [`Reply::Edges`].
    Edges(api::EdgesQuery),
    /// Gives [`Reply::Rollout`].
    Rollout,
    /// Runs an audit. Gives [`Reply::Audit`].
    Audit(api::AuditRequest),
    /// Gives [`Reply::Audit`]: the newest that has ended since the center was loaded.
    LastAudit,
}

/// Who makes a [`Write`].
#[derive(Debug, Clone, Default)]
pub struct Writer {
    /// What history shows.
    pub author: String,
    /// Only an admin may go round an enforced policy, or end a channel's secrecy.
    pub is_admin: bool,
    /// The channels that a write creates count against this token's limit.
    pub token: Option<TokenId>,
    /// Every write but a change of settings is remembered under it.
    pub idempotency: Option<Idempotency>,
    /// For each of a publish's blobs, the bytes that the store lacked when it came. History is charged by those.
    pub fresh_bytes: BTreeMap<ValueHash, u64>,
    /// Why the write cannot be made. A repeated one still gets its first reply.
    pub obstacle: Option<Box<api::Refusal>>,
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
    /// A hash of the whole call, which tells a repeat from a reuse of the key.
    pub fingerprint: [u8; 32],
}

/// The channels that a caller may see.
#[derive(Debug, Clone)]
pub enum Scope {
    /// Every channel.
    All,
    /// Those that match one of these.
    Only(Vec<ChannelPattern>),
}

impl Scope {
    pub(crate) fn is_whole(&self) -> bool {
        !matches!(self, Self::Only(patterns) if patterns.iter().all(|pattern| pattern.as_str() != "*"))
    }

    pub(crate) fn covers(&self, channel: &ChannelName) -> bool {
        match self {
            Self::All => true,
            Self::Only(patterns) => {
                patterns.iter().any(|pattern| pattern.grants(channel, None, &Labels::default()))
            }
        }
    }
}

/// What a [`Request`] gets unless it is refused. It serializes as what it wraps.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Reply {
    Published(api::Published),
    Settings(api::Settings),
    IsSecret(bool),
    Rollout(Box<api::Rollout>),
    Channel(api::ChannelInfo),
    Value(Value),
    Blobs(HashSet<ValueHash>),
    Bookmarks(api::Bookmarks),
    Keys(api::KeyList),
    History(api::History),
    Diff(api::Diff),
    DryRun(api::DryRun),
    Status(api::Status),
    Why(api::Why),
    Results(api::MessageResults),
    Retried(api::Retried),
    Convergence(api::Convergence),
    Edges(api::EdgeList),
    Audit(api::Audit),
    Channels(api::ChannelList),
    PrefixStatus(api::PrefixStatus),
    Edge(api::EdgeDetail),
    EdgeSearch(api::EdgeSearch),
    Forgotten(api::Forgotten),
    IsCounted(bool),
    Recovered(api::Recovered),
}

/// Whose edges a reply counts or lists.
pub(crate) enum Shown<'a> {
    Channel(&'a ChannelName),
    AnyChannel,
}

impl Reply {
    pub(crate) fn shown_edges(&self) -> Option<Shown<'_>> {
        match self {
            Self::Channel(api::ChannelInfo { channel, .. })
            | Self::History(api::History { channel, .. })
            | Self::Status(api::Status { channel, .. })
            | Self::Why(api::Why { channel, .. })
            | Self::Results(api::MessageResults { channel, .. })
            | Self::Convergence(api::Convergence { channel, .. }) => Some(Shown::Channel(channel)),
            Self::Edges(_)
            | Self::Channels(_)
            | Self::PrefixStatus(_)
            | Self::Edge(_)
            | Self::EdgeSearch(_) => Some(Shown::AnyChannel),
            Self::Rollout(rollout) => Some(Shown::Channel(&rollout.channel)),
            Self::Published(published) if published.rolling_out => Some(Shown::Channel(&published.channel)),
            Self::DryRun(_) | Self::Audit(_) | Self::Retried(_) => None,
            Self::Published(_)
            | Self::Settings(_)
            | Self::IsSecret(_)
            | Self::Value(_)
            | Self::Blobs(_)
            | Self::Bookmarks(_)
            | Self::Keys(_)
            | Self::Diff(_)
            | Self::Forgotten(_)
            | Self::IsCounted(_)
            | Self::Recovered(_) => None,
        }
    }
}

/// A reply, or why there is none.
pub type Response = Result<Reply, api::Refusal>;
