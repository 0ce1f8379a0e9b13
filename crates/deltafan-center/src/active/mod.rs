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
use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{ErrorCode, Published, Refusal};
use deltafan_blobs::BlobStores;
use deltafan_core::{ChannelName, ValueHash};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::failure::LoadFailure;
pub(crate) use self::load::load;
pub(crate) use self::relays::accept_relays;
use self::run_loop::{Asked, Caller, FromApi, FromRelay};
use crate::Config;
use crate::blobs::{Blobs, Hold};
use crate::events::{Events, Retention};
use crate::machine::{AnyRequest, Quota, Read, Request, RequestId, Response};
use crate::metrics::{Metrics, Observation};
use crate::permits::{Permit, Quotas};
use crate::store::Term;
use crate::tokens::Tokens;
use crate::webhooks::Webhooks;

/// How long a call waits for a restored center to open. It is longer than the center waits for a relay that
/// stays away.
const OPENING_WAIT: Duration = Duration::from_secs(20);

/// The center's own requests count against the quotas under this id, which no token has.
const NO_TOKEN: &str = "";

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

/// The handle through which the API and the relays' links reach the active center. Each term has its own.
pub(crate) struct Active {
    pub(crate) term: Term,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) events: Events,
    pub(crate) quotas: Arc<Quotas>,
    /// When the term began.
    pub(crate) since: SystemTime,
    from_api: mpsc::Sender<FromApi>,
    from_relays: mpsc::Sender<FromRelay>,
    next_request: AtomicU64,
    /// False while a restored center learns from its relays what it has lost.
    is_open: watch::Sender<bool>,
    retention: Retention,
    webhooks: Option<TermWebhooks>,
    metrics: Arc<Metrics>,
    draining: CancellationToken,
}

struct TermWebhooks {
    webhooks: Arc<Webhooks>,
    /// The cursor that each webhook had at the start of the term.
    start_cursors: Vec<u64>,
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
    /// Waits until tokens can be checked. A restored center may not know yet that one was revoked.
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

    /// Has the state machine serve a request, which counts against the quota of the token with this id.
    pub(crate) async fn ask<Body: 'static>(
        &self,
        token_id: &str,
        request: Request<Body>,
        kept: Kept,
    ) -> Result<Body, Refusal> {
        self.ask_any(token_id, request.into(), kept).await?.into_body()
    }

    async fn ask_any(&self, token_id: &str, request: AnyRequest, kept: Kept) -> Response {
        let quota = request.quota();
        let written_channel = request.written_channel().cloned();
        let permits = match quota {
            Quota::Writes => &self.quotas.writes,
            Quota::Reads => &self.quotas.reads,
            Quota::Waits => &self.quotas.waits,
        };
        let (reply, response) = oneshot::channel();
        let caller = Caller { reply, permit: permits.take(token_id, 1)?, kept };

        let started = Instant::now();
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let asked = Box::new(Asked { id, request, caller });
        self.from_api.send(FromApi::Ask(asked)).await.map_err(|_| stepped_down())?;
        let is_write = quota == Quota::Writes;
        let mut cancel = CancelOnDrop { queue: &self.from_api, request: (!is_write).then_some(id) };
        let response = tokio::select! {
            response = response => response,
            () = self.draining.cancelled(), if quota == Quota::Waits => return Err(draining_refusal()),
        };
        cancel.request = None;

        if let Some(channel) = &written_channel {
            self.blobs.note_write(channel);
        }
        // The run loop drops its callers when the term ends.
        let reply = response.map_err(|_| if is_write { outcome_unknown() } else { stepped_down() })??;
        if reply.body::<Published>().is_some_and(|published| published.created) {
            self.metrics.time_publish(started.elapsed());
        }
        Ok(reply)
    }

    /// Runs the background work of a term until it is dropped: webhooks, the removal of old events, tokens and
    /// blobs, and telling relays the time.
    pub(crate) async fn keep_tidy(self: Arc<Self>) {
        let posting = async {
            if let Some(TermWebhooks { webhooks, start_cursors }) = &self.webhooks {
                webhooks.keep_posting(&self.events, &self.term, &self.metrics, start_cursors.clone()).await;
            }
        };
        tokio::join!(
            posting,
            self.events.keep_tidy(self.retention),
            Arc::clone(&self.tokens).keep_sweeping(),
            self.tokens.authority().keep_telling_time(),
            self.blobs.keep_collecting(|channel| self.blobs_in_use(channel))
        );
    }

    /// The blobs that a channel's content and history need.
    pub(crate) async fn blobs_in_use(&self, channel: ChannelName) -> Result<HashSet<ValueHash>, Refusal> {
        self.ask(NO_TOKEN, Request::read(channel, Read::blobs()), Kept::default()).await
    }

    pub(crate) async fn is_secret(&self, token_id: &str, channel: &ChannelName) -> Result<bool, Refusal> {
        self.ask(token_id, Request::read(channel.clone(), Read::is_secret()), Kept::default()).await
    }

    /// The figures as of now.
    pub(crate) async fn observe(&self) -> Result<Observation, Refusal> {
        let (reply, observation) = oneshot::channel();
        self.from_api.send(FromApi::Observe(reply)).await.map_err(|_| stepped_down())?;
        observation.await.map_err(|_| stepped_down())
    }
}

/// Tells the run loop that the caller of a read has hung up.
struct CancelOnDrop<'a> {
    queue: &'a mpsc::Sender<FromApi>,
    /// `None` once there is nothing to cancel.
    request: Option<RequestId>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Some(request) = self.request else { return };
        // If the queue is full, a task waits for room. The quotas bound these tasks, because the run loop keeps
        // a request's permit until it hears of the cancellation.
        if let Err(TrySendError::Full(cancel)) = self.queue.try_send(FromApi::Cancel(request))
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
