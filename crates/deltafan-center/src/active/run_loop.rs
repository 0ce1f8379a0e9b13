//! The one task that owns the state machine: it feeds it events, and does what it asks.
//!
//! Nothing here waits for a caller, a relay, the store or a job, so none of them can hold up another.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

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
use super::{Active, Kept, Observation, now};
use crate::blobs::Hold;
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::line::Line;
use crate::machine::{
    Admitted, AnyRequest, Center, CommitId, LinkId, LoadedLedger, Output, RequestId, Response, Totals,
};
use crate::permits::Permit;
use crate::store::StoreError;

/// What a relay is told when a term ends.
pub(super) const STEPPED_DOWN: &str = "this center is no longer the active one";
/// Events that are waiting are handled together for this long, so that a burst costs each channel one turn.
const BURST: Duration = Duration::from_millis(1);
const TOKEN_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The reading of the ledger, which goes on beside the first publishes of a term.
pub(crate) type LedgerLoading = BoxFuture<'static, Result<LoadedLedger, LoadFailure>>;

/// Breaks when the term is over, perhaps because the ledger cannot be read.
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
    pub(super) kept: Kept,
}

pub(super) enum FromRelay {
    Joined(LinkId, Box<(Hello, Admitted)>, Link),
    Sent(LinkId, Up),
    /// The blobs of a recovery did not come, for this reason.
    Unfetched(LinkId, deltafan_core::ChannelName, String),
    Left(LinkId),
}

pub(super) struct Link {
    pub(super) sender: Line,
    pub(super) claims: Arc<Claims>,
}

/// A term's state machine, with everything that it has under way.
pub(crate) struct RunLoop {
    center: Center,
    active: Arc<Active>,
    api_queue: mpsc::Receiver<FromApi>,
    relay_queue: mpsc::Receiver<FromRelay>,
    authority: watch::Receiver<Arc<KeyRing>>,
    /// The keys that the machine signs with.
    ring: Arc<KeyRing>,
    callers: HashMap<RequestId, Caller>,
    links: HashMap<LinkId, Link>,
    commits: FuturesUnordered<BoxFuture<'static, (CommitId, Result<(), StoreError>)>>,
    jobs: Jobs,
    /// Whether the machine has paused in a sweep.
    is_sweeping: bool,
    /// What the metrics already include.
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
        self.observe();
        self.links.values().for_each(|link| link.sender.close(STEPPED_DOWN));
        // Freeing a large fleet takes a while, in which a standby could already be taking over.
        blocking::drop_elsewhere(self.center);
        flow.break_value().flatten().map_or(Ok(()), Err)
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
                tracing::info!("the relays have had their turn since the restore, so calls are taken now");
                self.active.is_open.send_replace(true);
            }
            alarm.as_mut().reset(self.center.next_deadline().into());
            tokio::select! {
                Some(event) = self.api_queue.recv() => self.on_api(event),
                Some(event) = self.relay_queue.recv() => self.on_relay(event),
                Some((commit, outcome)) = self.commits.next() => self.on_committed(commit, outcome)?,
                Some(finished) = self.jobs.next_finished() => self.center.handle_finished(finished, now()),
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
            match (self.api_queue.try_recv().ok(), self.relay_queue.try_recv().ok()) {
                (None, None) => return,
                (from_api, from_relay) => {
                    from_relay.into_iter().for_each(|event| self.on_relay(event));
                    from_api.into_iter().for_each(|event| self.on_api(event));
                }
            }
        }
    }

    /// Makes the acks heard so far durable, and tells the relays so.
    async fn save(&mut self) -> Flow {
        for _ in 0..self.relay_queue.len() {
            self.relay_queue.try_recv().into_iter().for_each(|event| self.on_relay(event));
        }
        loop {
            self.carry_out()?;
            self.center.flush(now());
            self.carry_out()?;
            if self.center.is_saved() {
                break;
            }
            tokio::select! {
                Some((commit, outcome)) = self.commits.next() => self.on_committed(commit, outcome)?,
                Some(finished) = self.jobs.next_finished() => self.center.handle_finished(finished, now()),
                () = sleep_until(self.center.next_deadline().into()) => {}
                () = yield_now(), if self.is_sweeping => {}
            }
        }
        // The ledger is safe, so a relay that does not hear so in time is no cause for a warning.
        let farewells =
            join_all(self.links.values().map(|link| link.sender.finish("the center is stopping")));
        let _ = timeout(self.save_timeout / 4, farewells).await;
        ControlFlow::Continue(())
    }

    /// Does what the machine asks for, up to the end of one slice of its sweeps.
    fn carry_out(&mut self) -> Flow {
        // After a pause, another center may have moved on, and this one's memory is the past.
        if !self.active.term.is_current() {
            return ControlFlow::Break(None);
        }
        let now = now();
        self.is_sweeping = false;
        while let Some(output) = self.center.poll(now) {
            match output {
                Output::Reply(request, answer) => {
                    if let Some(caller) = self.callers.remove(&request) {
                        if answer.is_ok() {
                            caller.kept.holds.iter().for_each(Hold::note_published);
                        }
                        // The caller may ask again at once, and must not find its own permit still taken.
                        drop(caller.permit);
                        let _ = caller.reply.send(answer);
                    }
                }
                Output::Commit(commit, batch) => {
                    let outcome = self.active.term.store().commit(batch);
                    self.commits.push(outcome.map(move |outcome| (commit, outcome)).boxed());
                }
                Output::Job(job) => {
                    let caller = job.request().and_then(|request| self.callers.get(&request));
                    self.jobs.start(job, caller.map(|caller| caller.permit.token_id()));
                }
                Output::Send(link, message) => self.send(link, message),
                Output::Close(link, reason) => {
                    self.links.remove(&link).into_iter().for_each(|it| it.sender.close(&reason))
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

    fn on_api(&mut self, event: FromApi) {
        match event {
            FromApi::Ask(asked) => {
                let Asked { id, request, caller } = *asked;
                self.callers.insert(id, caller);
                self.center.handle_request(id, request, now());
            }
            FromApi::Cancel(id) => {
                self.callers.remove(&id);
                self.center.cancel(id);
            }
            FromApi::Observe(reply) => drop(reply.send(self.observe())),
        }
    }

    fn on_relay(&mut self, event: FromRelay) {
        // The relay may have just brought back the key that signed what it goes on to show.
        if self.authority.has_changed().unwrap_or(false) {
            self.on_new_authority();
        }
        match event {
            FromRelay::Joined(id, joined, link) => {
                let (hello, admitted) = *joined;
                self.center.handle_relay_up(id, &hello, admitted, now());
                self.links.insert(id, link);
            }
            FromRelay::Sent(id, message) if self.links.contains_key(&id) => {
                self.center.handle_relay_message(id, message, now());
            }
            FromRelay::Sent(..) => {}
            FromRelay::Unfetched(id, channel, cause) => {
                self.center.handle_unfetched(id, &channel, &cause, now())
            }
            FromRelay::Left(id) => self.expel(id, "the link is over"),
        }
    }

    fn on_committed(&mut self, commit: CommitId, outcome: Result<(), StoreError>) -> Flow {
        if let Err(error) = &outcome {
            tracing::warn!(%error, "a write to the store failed");
            if !matches!(error, StoreError::Unavailable(_)) {
                return ControlFlow::Break(None);
            }
        }
        self.center.handle_committed(commit, outcome, now());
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

    fn expel_untrusted(&mut self) {
        let (verifier, now) = (self.active.tokens.verifier(), SystemTime::now());
        let faults = self
            .links
            .iter()
            .filter_map(|(id, link)| Some((*id, verifier.recheck(&link.claims, now).err()?)));
        for (link, fault) in faults.collect::<Vec<_>>() {
            self.expel(link, &fault.to_string());
        }
    }

    fn expel(&mut self, id: LinkId, reason: &str) {
        if let Some(link) = self.links.remove(&id) {
            link.sender.close(reason);
            self.center.handle_relay_down(id, now());
        }
    }

    fn send(&mut self, id: LinkId, message: Down) {
        let Some(link) = self.links.get(&id) else { return };
        // On a closed link, what the relay said last is still queued, with `Left` behind it.
        if let Err(SendError::Full) = link.sender.send_or_close(message) {
            self.expel(id, "the relay does not keep up with the center");
        }
    }

    fn on_ledger_loaded(&mut self, loaded: Result<LoadedLedger, LoadFailure>) -> Flow {
        match loaded {
            Ok(ledger) => self.center.handle_ledger_loaded(ledger, now()),
            Err(failure) => return ControlFlow::Break(Some(failure)),
        }
        ControlFlow::Continue(())
    }

    fn observe(&mut self) -> Observation {
        let gauges = self.center.gauges();
        self.active.metrics.count(&self.counted, &gauges.totals);
        self.counted = gauges.totals;
        Observation { gauges, relays: self.center.relays(now()) }
    }
}
