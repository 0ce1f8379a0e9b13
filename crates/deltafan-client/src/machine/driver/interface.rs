//! What goes into the [`Driver`](super::Driver), and what comes out of it.

use std::io;
use std::time::{Duration, SystemTime};

use deltafan_blobs::{FetchError, FetchedBlobs};
use deltafan_core::pack::Want;
use deltafan_core::protocol::{Answer, FromEdge, Subscribe, ToEdge, Update};
use deltafan_core::replica::Received;
use deltafan_core::{ChannelName, EdgeId, Labels, Manifest, RolledBack, Version};

use super::tokens::StoredTokens;
use crate::config::Transport;
use crate::error::{Error, Fault};
use crate::machine::follower::{Follower, Transfer};
use crate::status::Status;
use crate::token::Token;

/// The part of a client's configuration that its decisions depend on.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The relays' addresses, for logs and the status. Everything else names a relay by its index in this list.
    pub relays: Vec<String>,
    /// The transports to try, best first. A transport's index in this list is its *rank*.
    pub transports: Vec<Transport>,
    /// `None` makes the client an observer.
    pub edge: Option<EdgeId>,
    /// See [`Config::heartbeat`](crate::Config::heartbeat).
    pub heartbeat: Option<Duration>,
    /// See [`Config::safety_pull_interval`](crate::Config::safety_pull_interval).
    pub safety_pull_interval: Duration,
    /// Whether what [`Action::StoreTokens`] stores outlasts a restart.
    pub has_token_file: bool,
    /// What logs call the source of the token.
    pub token_source_name: String,
}

/// Something that has happened.
#[derive(Debug)]
pub enum Input {
    /// The application wants a connection even while it follows no channel.
    StayConnected,
    /// The application follows a channel.
    Subscribe { follower: Box<Follower>, ack_repeats: AckRepeats },
    /// The application no longer follows a channel.
    Unsubscribe(ChannelName),
    /// The application has answered an update.
    Answer { channel: ChannelName, answer: Answer },
    /// The application has replied to an audit with this message.
    AuditReport(FromEdge),
    /// The time that [`Driver::deadline`](super::Driver::deadline) gave has come.
    Deadline,
    /// The connection has brought something.
    Incoming(Incoming),
    /// The connection could not be made, or has ended.
    ConnectionFailed(Fault),
    /// A [`SideRequest`] has ended.
    Finding(Finding),
    /// The reply to [`Action::ReadTokenSource`]. `token` is `None` if the source could not be read.
    TokenSourceRead { token: Option<Token>, wall_time: SystemTime },
    /// The reply to [`Action::MakeSecret`]: the secret, or why it could not be stored.
    SecretMade(Result<String, Error>),
    /// The reply to [`Action::Trade`].
    Traded(Result<Token, Fault>),
    /// The reply to [`Action::StartDownload`].
    Downloaded { channel: ChannelName, result: Result<FetchedBlobs, FetchError> },
    /// A reply to [`Action::FindDamagedBlobs`].
    BlobsDamaged { channel: ChannelName, blobs: Vec<Want> },
}

/// Something that the shell must do. Actions must be carried out in the order in which they are given.
#[derive(Debug)]
pub enum Action {
    /// Do as for [`Self::Disconnect`], and then open a connection. Downloads move to its relay.
    Connect { relay: usize, transport: Transport, token: Token },
    /// Drop the connection and its side requests, and give no further input about them.
    Disconnect,
    /// Send this on the connection.
    Send(Outgoing),
    /// Make this request with the connection's token, and reply with [`Input::Finding`] when it ends.
    Request(SideRequest),
    /// Drop every [`SideRequest::SafetyPull`], and give no further input about them.
    CancelSafetyPulls,
    /// Read the token's source and the wall clock, and reply at once with [`Input::TokenSourceRead`].
    ReadTokenSource,
    /// Make a random secret, store these tokens with it, and reply at once with [`Input::SecretMade`].
    MakeSecret(StoredTokens),
    /// Store these tokens. If that fails the client goes on, so there is no reply.
    StoreTokens(StoredTokens),
    /// Ask the center, through this relay, for a token in place of `token`. Reply with [`Input::Traded`], whatever
    /// becomes of the connection meanwhile.
    Trade { relay: usize, token: Token, secret: String },
    /// Drop the trade that is under way, and give no further input about it.
    CancelTrade,
    /// Fetch these blobs, and reply with [`Input::Downloaded`].
    StartDownload { channel: ChannelName, download: Download },
    /// End the channel's download, and give no further input about it.
    StopDownload(ChannelName),
    /// Reply at once with [`Input::BlobsDamaged`] for each channel in which a read has found a damaged blob.
    FindDamagedBlobs,
    /// Pass this to the channel's subscription.
    Deliver { channel: ChannelName, delivery: Delivery },
    /// Show the application this state of the connection.
    ShowStatus(Status),
    /// Show the application the labels of a new token.
    ShowLabels(Option<Labels>),
}

/// Who decides that the ack of the applied version is sent again, as on a new connection or after a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckRepeats {
    /// The client repeats the ack by itself.
    Automatic,
    /// The application first checks that the version still works.
    AfterRecheck,
}

/// What a connection brings, whatever its transport.
#[derive(Debug)]
pub enum Incoming {
    /// A sign of life, and nothing more.
    Heartbeat,
    /// An update has begun to arrive, and more of it follows.
    Part,
    /// A whole update.
    Update(Update),
    /// The relay has nothing newer of this channel than the edge has.
    Current(ChannelName),
    /// Any other message.
    Message(ToEdge),
    /// The channel's long poll has ended, and the next one needs the edge's position.
    PollEnded(ChannelName),
}

/// What a connection is given to send.
#[derive(Debug)]
pub enum Outgoing {
    /// A message of the edge protocol.
    Message(FromEdge),
    /// The next long poll of a channel.
    Poll(Subscribe),
}

/// A request that is made beside the connection, and never holds it up.
#[derive(Debug)]
pub enum SideRequest {
    /// Pull a channel from the connection's relay, in case the stream has lost an update.
    SafetyPull(Subscribe),
    /// Try these transports in turn on the connection's relay, until one of them works.
    TryTransports { transports: Vec<Transport>, from: Subscribe },
    /// Ask these relays in turn, until one is *fresh*: it has the center, and has reached the edge's version.
    FindFreshRelay { relays: Vec<usize>, from: Subscribe },
    /// Ask the center, through the connection's relay, for a token that lasts longer.
    RenewToken,
}

/// How a [`SideRequest`] has ended.
#[derive(Debug)]
pub enum Finding {
    /// The update that a safety pull brought, if any.
    Pulled(Option<Update>),
    /// The rank of the first transport that worked, if any.
    WorkingTransport(Option<usize>),
    /// The first relay that was fresh, if any.
    FreshRelay(Option<usize>),
    /// No relay was fresh, but this one has the center, and says that the token was revoked.
    TokenRevoked { relay: usize },
    /// The renewed token, or why there is none.
    Renewal(Result<Token, Fault>),
}

/// The blobs that one download fetches.
#[derive(Debug)]
pub struct Download {
    pub wants: Vec<Want>,
    /// Set if one of the blobs is a pack, which a relay finds only by the update that it belongs to.
    pub pack: Option<PackVersions>,
}

/// The versions between which a pack leads.
#[derive(Clone, Copy, Debug)]
pub struct PackVersions {
    pub from: Version,
    pub to: Version,
}

impl Download {
    /// The download that `follower` waits for, if it waits for one.
    pub(crate) fn wanted_by(follower: &Follower) -> Option<Self> {
        let (update, wants) = follower.wants()?;
        let has_pack = wants.iter().any(|want| want.is_pack);
        let pack = has_pack.then_some(PackVersions { from: update.from, to: update.version });
        Some(Self { wants: wants.to_vec(), pack })
    }
}

/// What the driver has for one channel's subscription.
#[derive(Debug)]
pub enum Delivery {
    /// A version for the application, in place of any that it has not taken yet.
    Update { received: Received<Manifest>, transfer: Transfer },
    /// The newest content that the edge knows of, even if its blobs have yet to come.
    Newest { version: Version, content: Manifest, rolled_back: RolledBack },
    /// The relay has nothing newer than this version, which the application has been given.
    Current(Version),
    /// The blobs of this version could not be stored.
    Unstored { version: Version, cause: io::Error },
    /// The center asks, under this id, what the edge really holds.
    Audit(u64),
    /// See [`News::Recheck`](crate::News::Recheck).
    Recheck { is_probe: bool },
    /// The relay has refused the channel.
    Refusal(Error),
}
