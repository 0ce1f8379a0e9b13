//! The one task that owns the state machine. It gives the machine its events, and carries out its outputs.
//!
//! Nothing here waits for a caller, a relay, the store or a job, so none of them can hold up another.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use deltafan_core::ChannelName;
use deltafan_link::quic::SendError;
use deltafan_link::{Down, Hello, Up};
use deltafan_server::token::Claims;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{MissedTickBehavior, interval, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::failure::LoadFailure;
use super::jobs::Jobs;
use super::{Active, Kept, Observation};
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::line::Line;
use crate::machine::{
    Admitted, AnyRequest, Center, CommitId, LinkId, LoadedLedger, Now, Output, RequestId, Response, Totals,
};
use crate::permits::Permit;
use crate::store::StoreError;

/// What a relay is told when this center's term, its time as the active center, ends.
pub(super) const STEPPED_DOWN: &str = "this center is no longer the active one";
/// Events that are waiting are handled together for this long, so that the machine works on each
/// deltafan channel once for a whole burst, and not once for each event.
const BURST: Duration = Duration::from_millis(1);
/// How often the relays' tokens are checked for expiry.
const TOKEN_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Loads the ledger in the background, while the center already takes publishes.
pub(crate) type LedgerLoading = BoxFuture<'static, Result<LoadedLedger, LoadFailure>>;

/// Breaks when the term is over. It then holds a failure if the cause is that the ledger cannot be read.
type Flow = ControlFlow<Option<LoadFailure>>;

pub(super) enum FromApi {
    Ask(Box<Asked>),
    Cancel(RequestId),
    Observe(oneshot::Sender<Observation>),
}

pub(super) struct Asked {
    pub(super) id: RequestId,
    pub(super) request: AnyRequest,
    pub(super) caller: Caller,
}

/// Whoever waits for a reply, with what the request takes of the center's limits.
pub(super) struct Caller {
    pub(super) reply: oneshot::Sender<Response>,
    pub(super) permit: Permit,
    /// The memory and the blobs that are reserved for the request until it has its reply.
    pub(super) kept: Kept,
}

#[expect(clippy::large_enum_variant, reason = "boxing a message would cost each report an allocation")]
pub(super) enum FromRelay {
    Joined(Box<Joined>),
    Sent(LinkId, Up),
    /// The blobs of a recovery did not come.
    Unfetched {
        link: LinkId,
        channel: ChannelName,
        cause: String,
    },
    Left(LinkId),
}

/// A relay that has been sent its welcome.
pub(super) struct Joined {
    pub(super) id: LinkId,
    pub(super) hello: Hello,
    pub(super) admitted: Admitted,
    pub(super) link: Link,
}

pub(super) struct Link {
    pub(super) line: Line,
    /// The link is closed when this token expires or is revoked.
    pub(super) claims: Arc<Claims>,
}

/// A term's state machine, with everything that it has under way.
pub(crate) struct RunLoop {
    center: Center,
    active: Arc<Active>,
    api_queue: mpsc::Receiver<FromApi>,
    relay_queue: mpsc::Receiver<FromRelay>,
    /// Changes when keys are rotated or retired, and when tokens are revoked.
    authority: watch::Receiver<Arc<KeyRing>>,
    /// The keys that the machine signs with.
    ring: Arc<KeyRing>,
    callers: HashMap<RequestId, Caller>,
    links: HashMap<LinkId, Link>,
    commits: FuturesUnordered<BoxFuture<'static, (CommitId, Result<(), StoreError>)>>,
    jobs: Jobs,
    /// Whether the machine has paused in a sweep.
    is_sweeping: bool,
    /// The machine's totals as they were when the metrics last took them.
    counted: Totals,
    save_timeout: Duration,
}

impl RunLoop {
    pub(super) fn new(
        center: Center,
        active: Arc<Active>,
        api_queue: mpsc::Receiver<FromApi>,
        relay_queue: mpsc::Receiver<FromRelay>,
        save_timeout: Duration,
    ) -> Self {
        let authority = active.tokens.authority().watch();
        let ring = Arc::clone(&authority.borrow());
        Self {
            jobs: Jobs::new(active.term.store()),
            center,
            active,
            api_queue,
            relay_queue,
            authority,
            ring,
            callers: HashMap::new(),
            links: HashMap::new(),
            commits: FuturesUnordered::new(),
            is_sweeping: false,
            counted: Totals::default(),
            save_timeout,
        }
    }

    /// Runs until the term ends, or until `stop` is cancelled and the ledger is saved. It fails if the
    /// ledger cannot be read.
    pub(crate) async fn run(
        mut self,
        ledger: LedgerLoading,
        stop: &CancellationToken,
    ) -> Result<(), LoadFailure> {
        let term = self.active.term.clone();
        let flow = tokio::select! {
            biased;
            () = term.ended() => ControlFlow::Break(None),
            flow = self.run_until(ledger, stop) => flow,
        };
        if flow.is_continue() && timeout(self.save_timeout, self.save()).await.is_err() {
            tracing::warn!("the ledger was not saved in time; the relays will repeat what it lacks");
        }
        // This adds the last totals of the term to the metrics.
        self.observe();
        for link in self.links.values() {
            link.line.close(STEPPED_DOWN);
        }
        // Freeing a large fleet takes a while, in which a standby could already be taking over.
        blocking::drop_elsewhere(self.center);
        match flow {
            ControlFlow::Break(Some(failure)) => Err(failure),
            ControlFlow::Break(None) | ControlFlow::Continue(()) => Ok(()),
        }
    }

    async fn run_until(&mut self, ledger: LedgerLoading, stop: &CancellationToken) -> Flow {
        let mut ledger = ledger.fuse();
        let mut stop = pin!(stop.cancelled());
        let mut alarm = pin!(sleep_until(self.center.next_deadline().into()));
        let mut token_check = interval(TOKEN_CHECK_PERIOD);
        token_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.carry_out()?;
            if !*self.active.is_open.borrow() && !self.center.is_catching_up() {
                tracing::info!("the relays have said what the restore lost, so calls are taken now");
                self.active.is_open.send_replace(true);
            }
            alarm.as_mut().reset(self.center.next_deadline().into());
            tokio::select! {
                Some(event) = self.api_queue.recv() => self.on_api(event),
                Some(event) = self.relay_queue.recv() => self.on_relay(event),
                Some((commit, result)) = self.commits.next() => self.on_committed(commit, result)?,
                Some(finished) = self.jobs.next_finished() => self.center.handle_finished(finished, Now::read()),
                Ok(()) = self.authority.changed() => self.on_new_authority(),
                _ = token_check.tick() => self.expel_untrusted(),
                loaded = &mut ledger => self.on_ledger_loaded(loaded)?,
                () = &mut alarm => {}
                () = yield_now(), if self.is_sweeping => {}
                () = &mut stop => return ControlFlow::Continue(()),
            }
            self.take_burst();
        }
    }

    fn take_burst(&mut self) {
        let end = Instant::now() + BURST;
        while Instant::now() < end {
            let from_api = self.api_queue.try_recv().ok();
            let from_relay = self.relay_queue.try_recv().ok();
            if from_api.is_none() && from_relay.is_none() {
                return;
            }
            if let Some(event) = from_relay {
                self.on_relay(event);
            }
            if let Some(event) = from_api {
                self.on_api(event);
            }
        }
    }

    /// Makes the acks heard so far durable, and tells the relays so.
    async fn save(&mut self) -> Flow {
        for _ in 0..self.relay_queue.len() {
            if let Ok(event) = self.relay_queue.try_recv() {
                self.on_relay(event);
            }
        }
        loop {
            // First let the machine finish with the last events, so that the flush includes what they changed.
            self.carry_out()?;
            self.center.flush(Now::read());
            self.carry_out()?;
            if self.center.is_saved() {
                break;
            }
            tokio::select! {
                Some((commit, result)) = self.commits.next() => self.on_committed(commit, result)?,
                Some(finished) = self.jobs.next_finished() => self.center.handle_finished(finished, Now::read()),
                () = sleep_until(self.center.next_deadline().into()) => {}
                () = yield_now(), if self.is_sweeping => {}
            }
        }
        // The ledger is durable now. A relay that does not hear so in time only repeats its reports, which is no
        // cause for a warning.
        let farewells = join_all(self.links.values().map(|link| link.line.finish("the center is stopping")));
        _ = timeout(self.save_timeout / 4, farewells).await;
        ControlFlow::Continue(())
    }

    /// Does what the machine asks for, up to the end of one slice of its sweeps.
    fn carry_out(&mut self) -> Flow {
        // If this process was paused past its lease, another center may have moved on. What this one has in
        // memory is then out of date.
        if !self.active.term.is_current() {
            return ControlFlow::Break(None);
        }
        let now = Now::read();
        self.is_sweeping = false;
        while let Some(output) = self.center.poll(now) {
            match output {
                Output::Reply(request, response) => self.respond(request, response),
                Output::Commit(commit, batch) => {
                    let committing = self.active.term.store().commit(batch);
                    self.commits.push(committing.map(move |result| (commit, result)).boxed());
                }
                Output::Job(job) => {
                    let caller = job.request().and_then(|request| self.callers.get(&request));
                    self.jobs.start(job, caller.map(|caller| caller.permit.token_id()));
                }
                Output::Send(link, message) => self.send(link, message),
                Output::Close(link, reason) => {
                    if let Some(link) = self.links.remove(&link) {
                        link.line.close(&reason);
                    }
                }
                Output::Record(event) => self.active.events.note(*event),
                Output::Yield => {
                    self.is_sweeping = true;
                    break;
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn respond(&mut self, request: RequestId, response: Response) {
        let Some(caller) = self.callers.remove(&request) else { return };
        if response.is_ok() {
            for hold in &caller.kept.holds {
                hold.note_published();
            }
        }
        // The caller may ask again at once, and must not find its own permit still taken.
        drop(caller.permit);
        _ = caller.reply.send(response);
    }

    fn on_api(&mut self, event: FromApi) {
        match event {
            FromApi::Ask(asked) => {
                let Asked { id, request, caller } = *asked;
                self.callers.insert(id, caller);
                self.center.handle_request(id, request, Now::read());
            }
            // Only reads and waits are cancelled. A write keeps its reservations even if its caller has gone.
            FromApi::Cancel(id) => {
                self.callers.remove(&id);
                self.center.cancel(id);
            }
            FromApi::Observe(reply) => drop(reply.send(self.observe())),
        }
    }

    fn on_relay(&mut self, event: FromRelay) {
        // After a restore, the relay may have just brought a signing key back. The machine needs that key before it
        // checks the signatures in the relay's next messages.
        if self.authority.has_changed().unwrap_or(false) {
            self.on_new_authority();
        }
        match event {
            FromRelay::Joined(joined) => {
                let Joined { id, hello, admitted, link } = *joined;
                self.center.handle_relay_up(id, &hello, admitted, Now::read());
                self.links.insert(id, link);
            }
            FromRelay::Sent(id, message) if self.links.contains_key(&id) => {
                self.center.handle_relay_message(id, message, Now::read());
            }
            FromRelay::Sent(..) => {}
            FromRelay::Unfetched { link, channel, cause } => {
                self.center.handle_unfetched(link, &channel, &cause, Now::read())
            }
            FromRelay::Left(id) => self.expel(id, "the link is over"),
        }
    }

    fn on_committed(&mut self, commit: CommitId, result: Result<(), StoreError>) -> Flow {
        if let Err(error) = &result {
            tracing::warn!(%error, "a write to the store failed");
            // Only this error proves that nothing was written. After any other, the center must be loaded anew.
            if !matches!(error, StoreError::Unavailable(_)) {
                return ControlFlow::Break(None);
            }
        }
        self.center.handle_committed(commit, result, Now::read());
        ControlFlow::Continue(())
    }

    fn on_new_authority(&mut self) {
        let ring = Arc::clone(&self.authority.borrow_and_update());
        self.expel_untrusted();
        if !Arc::ptr_eq(&ring, &self.ring) {
            self.center.set_signing_keys(ring.signing_keys());
            self.ring = ring;
        }
    }

    /// Closes the links of relays whose tokens are no longer valid.
    fn expel_untrusted(&mut self) {
        let verifier = self.active.tokens.verifier();
        let now = SystemTime::now();
        let mut untrusted = Vec::new();
        for (id, link) in &self.links {
            if let Err(fault) = verifier.recheck(&link.claims, now) {
                untrusted.push((*id, fault));
            }
        }
        for (id, fault) in untrusted {
            self.expel(id, &fault.to_string());
        }
    }

    fn expel(&mut self, id: LinkId, reason: &str) {
        if let Some(link) = self.links.remove(&id) {
            link.line.close(reason);
            self.center.handle_relay_down(id, Now::read());
        }
    }

    fn send(&mut self, id: LinkId, message: Down) {
        let Some(link) = self.links.get(&id) else { return };
        // A link that has closed is not expelled here, because the relay's last messages are still queued. Its
        // `Left` follows them.
        if let Err(SendError::Full) = link.line.send_or_close(message) {
            self.expel(id, "the relay does not keep up with the center");
        }
    }

    fn on_ledger_loaded(&mut self, loaded: Result<LoadedLedger, LoadFailure>) -> Flow {
        match loaded {
            Ok(ledger) => self.center.handle_ledger_loaded(ledger, Now::read()),
            Err(failure) => return ControlFlow::Break(Some(failure)),
        }
        ControlFlow::Continue(())
    }

    fn observe(&mut self) -> Observation {
        let gauges = self.center.gauges();
        self.active.metrics.count(&self.counted, &gauges.totals);
        self.counted = gauges.totals;
        Observation { gauges, relays: self.center.relays(Now::read()) }
    }
}
