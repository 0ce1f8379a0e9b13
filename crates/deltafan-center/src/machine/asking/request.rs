//! A request to the center: what it needs, and how it starts.

use std::marker::PhantomData;

use deltafan_api::Refusal;
use deltafan_core::ChannelName;

use super::queries::Listing;
use super::reply::{Reply, ReplyBody};
use super::write::AddressedWrite;
use crate::machine::channels::Channels;
use crate::machine::context::Context;

/// Pairs a reply with its request. The caller picks it, and never uses one twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// A request whose reply is a `Body`. Whoever makes one has checked that the caller's token allows it.
pub struct Request<Body> {
    untyped: AnyRequest,
    reply: PhantomData<fn() -> Body>,
}

/// A [`Request`] without the type of its reply, so that requests of all kinds can share a queue.
pub struct AnyRequest {
    pub(super) needs: Needs,
    pub(super) action: Action,
}

/// What every request must state about itself.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) quota: Quota,
    pub(super) ledger: LedgerNeed,
}

/// The limit that a request counts against while it is under way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quota {
    /// For a request that runs to its end, even if its caller hangs up.
    Writes,
    /// For a request that is cancelled if its caller hangs up.
    Reads,
    /// As `Reads`, for a request that is held until edges have answered.
    Waits,
}

/// Whether a request must wait while a restarted center reads its ledger. One that counts or lists edges must.
#[derive(Clone, Copy)]
pub(super) enum LedgerNeed {
    Needed,
    NotNeeded,
    /// A publish needs the ledger only if it starts a rollout, whose waves must be sized.
    NeededForRollout,
}

/// What the center does when it takes a request up.
#[expect(clippy::large_enum_variant, reason = "boxing a write would cost each publish an allocation")]
pub(super) enum Action {
    /// It queues a write in a channel's log.
    Write(AddressedWrite),
    /// It reads many channels or edges, a slice at a time.
    List(Listing<Reply>),
    /// It runs this once.
    Run(Start),
}

/// Refuses a request, or sees to it that the request gets a response, at once or later.
type Start = Box<dyn FnOnce(RequestId, &mut Channels, &mut Context) -> Result<(), Refusal> + Send>;

impl<Body> Request<Body> {
    pub(super) fn new(needs: Needs, action: Action) -> Self {
        Self { untyped: AnyRequest { needs, action }, reply: PhantomData }
    }

    /// A request that `start` refuses, or hands to the part of the center that will reply with a `Body`.
    pub(super) fn starting(
        needs: Needs,
        start: impl FnOnce(RequestId, &mut Channels, &mut Context) -> Result<(), Refusal> + Send + 'static,
    ) -> Self {
        Self::new(needs, Action::Run(Box::new(start)))
    }

    /// A request that is served by calling `listing` until it gives a result.
    pub(super) fn listing(needs: Needs, mut listing: Listing<Body>) -> Self
    where
        Body: ReplyBody,
    {
        let untyped: Listing<Reply> = Box::new(move |catalog| Some(listing(catalog)?.map(Reply::new)));
        Self::new(needs, Action::List(untyped))
    }
}

impl<Body> From<Request<Body>> for AnyRequest {
    fn from(request: Request<Body>) -> Self {
        request.untyped
    }
}

impl AnyRequest {
    pub(crate) fn quota(&self) -> Quota {
        self.needs.quota
    }

    /// The channel whose log the request writes to, if it is a [`Write`](super::Write).
    pub(crate) fn written_channel(&self) -> Option<&ChannelName> {
        match &self.action {
            Action::Write(write) => Some(&write.channel),
            Action::List(_) | Action::Run(_) => None,
        }
    }

    pub(super) fn needs_ledger(&self, channels: &Channels) -> bool {
        match self.needs.ledger {
            LedgerNeed::Needed => true,
            LedgerNeed::NotNeeded => false,
            LedgerNeed::NeededForRollout => {
                matches!(&self.action, Action::Write(write) if write.starts_rollout(channels))
            }
        }
    }
}
