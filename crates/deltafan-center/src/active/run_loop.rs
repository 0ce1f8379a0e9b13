//! The one task that owns the state machine: it feeds it events, and does what it asks.
//!
//! Nothing here waits for a caller, a relay, the store or a job, so none of them can hold up another.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_link::quic::{SendError, Sender};
use deltafan_link::{Down, Hello, Up};
use deltafan_server::token::Claims;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{Active, Observation, now};
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::machine::{Answer, Center, CommitId, Finished, Job, LinkId, Output, Request, RequestId, Totals};
use crate::quota::Permit;
use crate::store::StoreError;

/// What a relay is told when a term ends.
pub(super) const STEPPED_DOWN: &str = "this center is no longer the active one";
/// Events handled together, so that a burst costs each channel one turn.
const BURST_EVENTS: usize = 64;
const COMPUTING_JOBS: usize = 16;
/// Fewer, because each may hold a channel's whole history in memory.
const READING_JOBS: usize = 4;
const TOKEN_CHECK_PERIOD: Duration = Duration::from_secs(1);

pub(super) enum FromApi {
    Ask(RequestId, Box<Request>, Caller),
    Cancel(RequestId),
    Observe(oneshot::Sender<Observation>),
}

/// Whoever waits for a reply, with what the request takes of the center's limits.
pub(super) struct Caller {
    pub(super) reply: oneshot::Sender<Answer>,
    pub(super) _call: Permit,
    pub(super) _upload: Option<Permit>,
}

pub(super) enum FromRelay {
    Joined(LinkId, Box<Hello>, Link),
    Said(LinkId, Up),
    Left(LinkId),
}

pub(super) struct Link {
    pub(super) sender: Sender<Down>,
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
    jobs: FuturesUnordered<BoxFuture<'static, Finished>>,
    computing_places: Arc<Semaphore>,
    reading_places: Arc<Semaphore>,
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
            center,
            active,
            api_queue,
            relay_queue,
            authority,
            ring,
            callers: HashMap::new(),
            links: HashMap::new(),
            commits: FuturesUnordered::new(),
            jobs: FuturesUnordered::new(),
            computing_places: Arc::new(Semaphore::new(COMPUTING_JOBS)),
            reading_places: Arc::new(Semaphore::new(READING_JOBS)),
            counted: Totals::default(),
            save_timeout,
        }
    }

    /// Runs until the term ends, or until `stop` is cancelled and the ledger is saved.
    pub(crate) async fn run(mut self, stop: &CancellationToken) {
        let term = self.active.term.clone();
        let stopped = tokio::select! {
            biased;
            () = term.ended() => false,
            flow = self.run_until(stop) => flow.is_continue(),
        };
        if stopped && timeout(self.save_timeout, self.save()).await.is_err() {
            tracing::warn!("the ledger was not saved in time; the relays will repeat what it lacks");
        }
        self.observe();
        self.links.values().for_each(|link| link.sender.close(STEPPED_DOWN));
        // Freeing a large fleet takes a while, in which a standby could already be taking over.
        let center = self.center;
        tokio::task::spawn_blocking(move || drop(center));
    }

    async fn run_until(&mut self, stop: &CancellationToken) -> ControlFlow<()> {
        let mut stop = pin!(stop.cancelled());
        let mut alarm = pin!(sleep_until(self.center.next_deadline().into()));
        let mut token_check = interval(TOKEN_CHECK_PERIOD);
        token_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.carry_out()?;
            alarm.as_mut().reset(self.center.next_deadline().into());
            tokio::select! {
                Some(event) = self.api_queue.recv() => self.on_api(event),
                Some(event) = self.relay_queue.recv() => self.on_relay(event),
                Some((commit, outcome)) = self.commits.next() => self.on_committed(commit, outcome)?,
                Some(finished) = self.jobs.next() => self.center.handle_finished(finished, now()),
                Ok(()) = self.authority.changed() => self.on_new_authority(),
                _ = token_check.tick() => self.expel_untrusted(),
                () = &mut alarm => {}
                () = &mut stop => return ControlFlow::Continue(()),
            }
            self.take_burst();
        }
    }

    fn take_burst(&mut self) {
        for _ in 0..BURST_EVENTS {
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
    async fn save(&mut self) -> ControlFlow<()> {
        self.take_burst();
        loop {
            self.carry_out()?;
            self.center.flush(now());
            self.carry_out()?;
            if self.center.is_saved() {
                break;
            }
            tokio::select! {
                Some((commit, outcome)) = self.commits.next() => self.on_committed(commit, outcome)?,
                Some(finished) = self.jobs.next() => self.center.handle_finished(finished, now()),
                () = sleep_until(self.center.next_deadline().into()) => {}
            }
        }
        // The ledger is safe, so a relay that does not take the news in time is no cause for a warning.
        let farewells =
            join_all(self.links.values().map(|link| link.sender.finish("the center is stopping")));
        let _ = timeout(self.save_timeout / 4, farewells).await;
        ControlFlow::Continue(())
    }

    /// Does all that the machine asks for. Breaks if the term is over.
    fn carry_out(&mut self) -> ControlFlow<()> {
        // After a pause, another center may have moved on, and this one's memory is the past.
        if !self.active.term.is_current() {
            return ControlFlow::Break(());
        }
        let now = now();
        while let Some(output) = self.center.poll(now) {
            match output {
                Output::Reply(request, answer) => {
                    if let Some(caller) = self.callers.remove(&request) {
                        let _ = caller.reply.send(answer);
                    }
                }
                Output::Commit(commit, batch) => {
                    let outcome = self.active.term.store().commit(batch);
                    self.commits.push(outcome.map(move |outcome| (commit, outcome)).boxed());
                }
                Output::Job(job) => self.start_job(job),
                Output::Send(link, message) => self.send(link, message),
                Output::Close(link) => {
                    if let Some(link) = self.links.remove(&link) {
                        link.sender
                            .close("another relay joined under the same name; each needs its own --name");
                    }
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn on_api(&mut self, event: FromApi) {
        match event {
            FromApi::Ask(id, request, caller) => {
                self.callers.insert(id, caller);
                self.center.handle_request(id, *request, now());
            }
            FromApi::Cancel(id) => {
                self.callers.remove(&id);
                self.center.cancel(id);
            }
            FromApi::Observe(reply) => drop(reply.send(self.observe())),
        }
    }

    fn on_relay(&mut self, event: FromRelay) {
        match event {
            FromRelay::Joined(id, hello, link) => {
                self.links.insert(id, link);
                self.center.handle_relay_up(id, &hello, now());
            }
            FromRelay::Said(id, message) if self.links.contains_key(&id) => {
                self.center.handle_relay_message(id, message, now());
            }
            FromRelay::Said(..) => {}
            FromRelay::Left(id) => self.expel(id, "the link is over"),
        }
    }

    fn on_committed(&mut self, commit: CommitId, outcome: Result<(), StoreError>) -> ControlFlow<()> {
        if let Err(error) = &outcome {
            tracing::warn!(%error, "a write to the store failed");
            if !matches!(error, StoreError::Unavailable(_)) {
                return ControlFlow::Break(());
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
        if let Err(SendError::Full) = link.sender.try_send(message) {
            self.expel(id, "the relay does not keep up with the center");
        }
    }

    fn start_job(&mut self, job: Job) {
        let (store, scan) = (self.active.term.store(), job.scan());
        let places = Arc::clone(if scan.is_some() { &self.reading_places } else { &self.computing_places });
        self.jobs.push(Box::pin(async move {
            let _place = places.acquire().await;
            let rows = match scan {
                Some(scan) => store.scan_all(scan).await,
                None => Ok(Vec::new()),
            };
            blocking::run(move || job.run(rows)).await
        }));
    }

    fn observe(&mut self) -> Observation {
        let gauges = self.center.gauges();
        self.active.metrics.count(&self.counted, &gauges.totals);
        self.counted = gauges.totals;
        Observation { gauges, relays: self.center.relays(now()) }
    }
}
