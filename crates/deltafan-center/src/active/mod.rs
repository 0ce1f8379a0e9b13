//! The center while it holds the lease: one task runs the state machine, and the rest talk to it.

mod load;
mod relays;
mod run_loop;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use deltafan_api::{ErrorCode, Refusal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

pub(crate) use self::load::{LoadFailure, load};
pub(crate) use self::relays::accept_relays;
use self::run_loop::{Caller, FromApi, FromRelay};
use crate::Config;
use crate::machine::{Answer, Now, Read, Reply, Request, RequestId};
use crate::metrics::{Metrics, Observation};
use crate::store::Term;
use crate::tokens::Tokens;

/// The state of the center's process, which outlives each term.
pub(crate) struct Process {
    pub(crate) config: Config,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) draining: CancellationToken,
    /// Whether `--new-admin-token` has yet to be acted on.
    pub(crate) owes_admin_token: AtomicBool,
}

/// The way to the active center, for the API and for the relays' links.
pub(crate) struct Active {
    pub(crate) term: Term,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) since: SystemTime,
    from_api: mpsc::Sender<FromApi>,
    from_relays: mpsc::Sender<FromRelay>,
    next_request: AtomicU64,
    call_places: Arc<Semaphore>,
    /// Apart from the calls', so that many waits cannot keep a publish out.
    wait_places: Arc<Semaphore>,
    metrics: Arc<Metrics>,
    draining: CancellationToken,
}

impl Active {
    /// Has the state machine answer a request.
    pub(crate) async fn ask(&self, request: Request) -> Answer {
        self.ask_holding(request, None).await
    }

    /// As [`Self::ask`], keeping `share` of the upload memory until the answer, even if the caller goes.
    pub(crate) async fn ask_holding(&self, request: Request, share: Option<OwnedSemaphorePermit>) -> Answer {
        let is_held = match &request {
            Request::Read(_, Read::Status(query)) => query.wait.is_some(),
            other => matches!(other, Request::Read(_, Read::Audit(_))),
        };
        let is_write = matches!(request, Request::Write(..) | Request::Forget(_) | Request::Recover { .. });
        let (places, flag) =
            if is_held { (&self.wait_places, "--max-waits") } else { (&self.call_places, "--max-calls") };
        let place = Arc::clone(places).try_acquire_owned().map_err(|_| {
            Refusal::new(ErrorCode::Busy, format!("the center is at its {flag}; try again shortly"))
        })?;

        let started = Instant::now();
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let (reply, answer) = oneshot::channel();
        let caller = Caller { reply, _place: place, _share: share };
        self.from_api.send(FromApi::Ask(id, Box::new(request), caller)).await.map_err(|_| stepped_down())?;
        let mut hold = Hold { center: self, request: is_held.then_some(id) };
        let answer = tokio::select! {
            answer = answer => answer,
            () = self.draining.cancelled(), if is_held => return Err(draining_refusal()),
        };
        hold.request = None;
        if let Ok(Ok(Reply::Published(published))) = &answer
            && published.created
        {
            self.metrics.time_publish(started.elapsed());
        }
        answer.unwrap_or_else(|_| Err(if is_write { outcome_unknown() } else { stepped_down() }))
    }

    /// The figures as of now.
    pub(crate) async fn observe(&self) -> Result<Observation, Refusal> {
        let (reply, observation) = oneshot::channel();
        self.from_api.send(FromApi::Observe(reply)).await.map_err(|_| stepped_down())?;
        observation.await.map_err(|_| stepped_down())
    }
}

/// Frees a held request whose caller has hung up.
struct Hold<'a> {
    center: &'a Active,
    request: Option<RequestId>,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Some(request) = self.request {
            // If the queue is full, the request's own timeout frees it.
            let _ = self.center.from_api.try_send(FromApi::Cancel(request));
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
    Now { instant: Instant::now(), wall: SystemTime::now() }
}
