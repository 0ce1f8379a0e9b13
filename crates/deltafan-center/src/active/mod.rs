//! The center while it holds the lease: one task runs the state machine, and the rest talk to it.

mod failure;
mod identity;
mod jobs;
mod load;
mod recovery;
mod relays;
mod run_loop;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use deltafan_api::{ErrorCode, Refusal};
use deltafan_blobs::BlobStores;
use deltafan_core::{ChannelName, ValueHash};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::failure::LoadFailure;
pub(crate) use self::load::load;
pub(crate) use self::relays::accept_relays;
use self::run_loop::{Caller, FromApi, FromRelay};
use crate::Config;
use crate::blobs::{Blobs, Hold};
use crate::events::{Events, Retention};
use crate::machine::{Now, Read, Reply, Request, RequestId};
use crate::metrics::{Metrics, Observation};
use crate::permits::{Permit, Quotas};
use crate::store::Term;
use crate::tokens::Tokens;
use crate::webhooks::Webhooks;

/// Longer than a restored center waits for a relay that stays away.
const OPENING_WAIT: std::time::Duration = std::time::Duration::from_secs(20);

/// The state of the center's process, which outlives each term.
pub(crate) struct Process {
    pub(crate) config: Config,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) packs: Arc<BlobStores>,
    pub(crate) webhooks: Option<Arc<Webhooks>>,
    pub(crate) draining: CancellationToken,
    /// Whether `--new-admin-token` has yet to be acted on.
    pub(crate) owes_admin_token: AtomicBool,
}

/// The way to the active center, for the API and for the relays' links.
pub(crate) struct Active {
    pub(crate) term: Term,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) events: Events,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) since: SystemTime,
    from_api: mpsc::Sender<FromApi>,
    from_relays: mpsc::Sender<FromRelay>,
    next_request: AtomicU64,
    /// False while a restored center learns from its relays what it has lost.
    is_open: watch::Sender<bool>,
    retention: Retention,
    /// With the cursor that each had at the start of the term.
    webhooks: Option<(Arc<Webhooks>, Vec<u64>)>,
    metrics: Arc<Metrics>,
    draining: CancellationToken,
}

/// What a request keeps for as long as the machine has it, even if its caller goes.
#[derive(Default)]
pub(crate) struct Kept {
    /// The upload memory that its body takes.
    pub(crate) memory: Option<Permit>,
    /// The blobs that it names.
    pub(crate) holds: Vec<Hold>,
}

impl Active {
    /// Waits until tokens can be judged. A restored center may not know yet that one was revoked.
    pub(crate) async fn await_opening(&self) -> Result<(), Refusal> {
        if *self.is_open.borrow() {
            return Ok(());
        }
        let mut is_open = self.is_open.subscribe();
        let message = "the center was restored, and is still hearing from its relays; try again shortly";
        tokio::select! {
            _ = is_open.wait_for(|is_open| *is_open) => Ok(()),
            () = self.draining.cancelled() => Err(draining_refusal()),
            () = self.term.ended() => Err(stepped_down()),
            () = tokio::time::sleep(OPENING_WAIT) => Err(Refusal::new(ErrorCode::Unavailable, message)),
        }
    }

    /// Has the state machine reply to a token's request.
    pub(crate) async fn ask(&self, token_id: &str, request: Request, kept: Kept) -> Result<Reply, Refusal> {
        let kind = Kind::of(&request);
        let written = if let Request::Write(channel, ..) = &request { Some(channel.clone()) } else { None };
        let quota = match kind {
            Kind::Write => &self.quotas.writes,
            Kind::Read => &self.quotas.reads,
            Kind::Wait => &self.quotas.waits,
        };
        let (reply, response) = oneshot::channel();
        let caller = Caller { reply, token: token_id.to_owned(), permit: quota.take(token_id, 1)?, kept };

        let started = Instant::now();
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        self.from_api
            .send(FromApi::Ask(id, Box::new((request, caller))))
            .await
            .map_err(|_| stepped_down())?;
        let mut cancel = CancelOnDrop { queue: &self.from_api, request: (kind != Kind::Write).then_some(id) };
        let response = tokio::select! {
            response = response => response,
            () = self.draining.cancelled(), if kind == Kind::Wait => return Err(draining_refusal()),
        };
        cancel.request = None;
        written.inspect(|channel| self.blobs.note_write(channel));
        if let Ok(Ok(Reply::Published(published))) = &response
            && published.created
        {
            self.metrics.time_publish(started.elapsed());
        }
        response.unwrap_or_else(|_| Err(if kind == Kind::Write { outcome_unknown() } else { stepped_down() }))
    }

    /// Does what is done beside the machine, for good.
    pub(crate) async fn keep_tidy(self: Arc<Self>) {
        let posting = async {
            if let Some((webhooks, cursors)) = &self.webhooks {
                webhooks.keep_posting(&self.events, (&self.term, &self.metrics), cursors.clone()).await;
            }
        };
        tokio::join!(
            posting,
            self.events.keep_tidy(self.retention),
            Arc::clone(&self.tokens).keep_sweeping(),
            self.tokens.authority().keep_telling_time(),
            self.blobs.keep_collecting(|it| self.blobs_in_use(it))
        );
    }

    /// The blobs that a channel's content and history need.
    pub(crate) async fn blobs_in_use(&self, channel: ChannelName) -> Result<HashSet<ValueHash>, Refusal> {
        match self.ask("", Request::Read(channel, Read::Blobs), Kept::default()).await? {
            Reply::Blobs(blobs) => Ok(blobs),
            _ => Err(Refusal::new(ErrorCode::Internal, "the center did not name its blobs")),
        }
    }

    pub(crate) async fn is_secret(&self, token_id: &str, channel: &ChannelName) -> Result<bool, Refusal> {
        let question = Request::Read(channel.clone(), Read::IsSecret);
        Ok(self.ask(token_id, question, Kept::default()).await? != Reply::IsSecret(false))
    }

    /// The figures as of now.
    pub(crate) async fn observe(&self) -> Result<Observation, Refusal> {
        let (reply, observation) = oneshot::channel();
        self.from_api.send(FromApi::Observe(reply)).await.map_err(|_| stepped_down())?;
        observation.await.map_err(|_| stepped_down())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It runs to its end, even if its caller hangs up.
    Write,
    Read,
    /// A read that is held until edges have answered.
    Wait,
}

impl Kind {
    fn of(request: &Request) -> Self {
        match request {
            Request::Write(..) | Request::Forget(_) | Request::Dismiss { .. } | Request::Recover { .. } => {
                Self::Write
            }
            Request::Read(_, Read::Status(query)) if query.wait.is_some() => Self::Wait,
            Request::Read(_, Read::Audit(_)) => Self::Wait,
            _ => Self::Read,
        }
    }
}

/// Tells the run loop that the caller of a read has hung up.
struct CancelOnDrop<'a> {
    queue: &'a mpsc::Sender<FromApi>,
    request: Option<RequestId>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        // The quotas bound these tasks, because the run loop keeps a request's permit until it is cancelled.
        if let Some(request) = self.request
            && let Err(TrySendError::Full(cancel)) = self.queue.try_send(FromApi::Cancel(request))
            && let Ok(runtime) = Handle::try_current()
        {
            let queue = self.queue.clone();
            runtime.spawn(async move { queue.send(cancel).await.is_ok() });
        }
    }
}

/// What a call gets when the center stops before it can be served.
pub(crate) fn draining_refusal() -> Refusal {
    Refusal::new(ErrorCode::Unavailable, "the center is shutting down; try again shortly")
}

fn stepped_down() -> Refusal {
    Refusal::new(ErrorCode::Unavailable, "this center is no longer the active one; try again shortly")
}

fn outcome_unknown() -> Refusal {
    let message = "the center lost its store during the write, which may have happened; \
                   repeat the call with the same Idempotency-Key to find out";
    Refusal::new(ErrorCode::OutcomeUnknown, message)
}

fn now() -> Now {
    Now::read()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_cancellation_that_finds_the_queue_full_still_arrives() {
        let (sender, mut queue) = mpsc::channel(1);
        for id in [1, 2] {
            drop(CancelOnDrop { queue: &sender, request: Some(RequestId(id)) });
        }
        drop(sender);
        for id in [1, 2] {
            assert!(matches!(queue.recv().await, Some(FromApi::Cancel(request)) if request == RequestId(id)));
        }
    }
}
