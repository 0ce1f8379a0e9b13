//! The task behind a client: it does the I/O for the channels' followers, and never waits on a relay
//! or on the application.

mod channels;
mod fallback;
mod fetcher;
mod side_requests;

use std::time::Duration;

use deltafan_core::protocol::{Answer, FromEdge, ToEdge, code};
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, Labels, Version};
use fastrand::Rng;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub(crate) use self::channels::Channel;
use self::channels::Channels;
pub(crate) use self::fallback::fetch_fallback;
pub(crate) use self::fetcher::Fetcher;
use self::side_requests::Finding;
use crate::machine::{Backoff, Reaction, Route, Safety};
use crate::token::{Token, Tokens};
use crate::transport::{Connection, Endpoint, Incoming, Outgoing, Relays};
use crate::{Config, Error, Fault, Status, Transport};

/// However long the pause between attempts, a new token in the source is noticed within this.
const REREAD_PERIOD: Duration = Duration::from_secs(5);
/// After a change of labels, the application gets this long to leave the channels that it has lost.
const MOVE_PAUSE: Duration = Duration::from_millis(500);

pub(crate) enum Command {
    StayConnected,
    Subscribe(Box<Channel>),
    Unsubscribe(ChannelName),
    Answer(ChannelName, Answer),
    Report(FromEdge),
    /// Asks where to start on a message channel. The reply is dropped if the center cannot be asked now.
    Locate(ChannelName, oneshot::Sender<Option<StartingPoint>>),
    Close {
        says_goodbye: bool,
    },
}

pub(crate) struct Driver {
    config: Config,
    relays: Relays,
    tokens: Tokens,
    route: Route,
    channels: Channels,
    status: watch::Sender<Status>,
    session: Option<Session>,
    connect_at: Instant,
    stays_connected: bool,
    labels: watch::Sender<Option<Labels>>,
    /// The request for another token in place of the present one, with the relay that it went to.
    trade: JoinSet<(Endpoint, Result<Token, Fault>)>,
}

/// One connection, and the state that is dropped when it ends.
struct Session {
    endpoint: Endpoint,
    transport: Transport,
    connection: Connection,
    first_heard_at: Option<Instant>,
    side_requests: JoinSet<Option<Finding>>,
    /// Apart from the other requests, since they are dropped once the stream brings an update itself.
    safety_pulls: JoinSet<Option<Finding>>,
    safety: Safety,
    safety_pull_at: Instant,
    /// While the token lacks a channel or a label: when to ask for another.
    trade_at: (Instant, Backoff),
    /// While the relay has lost the center: when to look for one that has it.
    stale: Option<(Instant, Backoff)>,
    /// The relay said so before its content, which is not read until the search for a fresh relay has ended.
    is_held: bool,
    /// Why one channel is not served. The relay is left at the next safety pull, so that it serves the
    /// other channels meanwhile.
    deferred_fault: Option<Fault>,
    last_notice: Option<(Option<ChannelName>, String)>,
}

enum Wake {
    Incoming(Result<Incoming, Fault>),
    Finding(Finding),
    SafetyPull,
    Stale,
    Renewal,
}

impl Driver {
    pub(crate) fn new(config: Config, status: watch::Sender<Status>) -> Result<Self, Error> {
        let relays = Relays::new(&config)?;
        let tokens = Tokens::open(&config)?;
        Ok(Self {
            labels: watch::Sender::new(tokens.labels()),
            tokens,
            stays_connected: false,
            trade: JoinSet::new(),
            route: Route::new(relays.len(), config.transports.len(), Rng::new()),
            channels: Channels::default(),
            session: None,
            connect_at: Instant::now(),
            config,
            relays,
            status,
        })
    }

    pub(crate) fn labels(&self) -> watch::Receiver<Option<Labels>> {
        self.labels.subscribe()
    }

    pub(crate) fn relay(&self) -> watch::Receiver<Option<Endpoint>> {
        self.channels.relay()
    }

    pub(crate) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let wants_connection = self.session.is_none()
                && self.trade.is_empty()
                && (self.channels.len() > 0 || self.stays_connected);
            let outcome = tokio::select! {
                command = commands.recv() => match command {
                    Some(Command::Close { says_goodbye: true }) => {
                        let _ = self.send(self.channels.goodbyes());
                        break;
                    }
                    Some(Command::Close { .. }) | None => break,
                    Some(command) => self.on_command(command),
                },
                wake = next_wake(&mut self.session, self.tokens.renew_at()) => self.on_wake(wake).await,
                Some((channel, downloaded)) = self.channels.next_downloaded() => {
                    self.channels.take_downloaded(&channel, downloaded).await.and_then(|messages| self.send(messages))
                }
                Some(Ok((endpoint, traded))) = self.trade.join_next() => {
                    self.on_traded(endpoint, traded);
                    Ok(())
                }
                () = sleep_until(self.connect_at.min(Instant::now() + REREAD_PERIOD)), if wants_connection => self.connect_if_due(),
            };
            if let Err(fault) = outcome {
                self.on_fault(fault);
            }
        }
        if let Some(session) = self.session.take() {
            session.connection.close().await;
        }
    }

    fn connect_if_due(&mut self) -> Result<(), Fault> {
        if self.tokens.reread() {
            self.start_with_new_token();
        }
        if self.connect_at <= Instant::now() { self.connect() } else { Ok(()) }
    }

    fn connect(&mut self) -> Result<(), Fault> {
        if self.tokens.current().enrols {
            self.start_trade(self.route.relay(), self.tokens.current().clone());
            return Ok(());
        }
        self.tokens.check_clock();
        let endpoint = self.relays.endpoint(self.route.relay(), self.tokens.current(), &self.config);
        let transport = self.config.transports[self.route.rank()];
        let subscriptions = self.channels.subscribe_all(&endpoint);
        self.session = Some(Session {
            connection: Connection::open(endpoint.clone(), transport),
            endpoint,
            transport,
            first_heard_at: None,
            side_requests: JoinSet::new(),
            safety_pulls: JoinSet::new(),
            safety: Safety::new(self.config.heartbeat, Instant::now().into_std()),
            safety_pull_at: about(self.config.safety_pull_interval),
            trade_at: (Instant::now(), Backoff::REFUSED),
            stale: None,
            is_held: false,
            deferred_fault: None,
            last_notice: None,
        });
        self.send(subscriptions)
    }

    fn on_fault(&mut self, fault: Fault) {
        let Some(Session { endpoint, transport, first_heard_at, .. }) = self.session.take() else { return };
        if fault.needs_another_token() {
            // A token whose key is gone cannot be traded, but an enrolled machine can show its secret again.
            let enrolment = self.tokens.for_enrolment().filter(|_| fault.has_code(code::UNAUTHORIZED));
            self.start_trade(self.route.relay(), enrolment.unwrap_or(&endpoint.token).clone());
        }
        self.pause_after(fault, (endpoint.base, transport), first_heard_at.map(|at| at.elapsed()));
    }

    fn pause_after(
        &mut self,
        fault: Fault,
        (relay, transport): (String, Transport),
        lasted: Option<Duration>,
    ) {
        let pause = self.route.on_fault(&fault, lasted);
        self.connect_at = Instant::now() + pause;
        let cause = fault.to_string();
        tracing::warn!(%relay, %transport, ?cause, "not connected; retrying in {pause:.1?}");
        self.status.send_replace(Status::Retrying { relay, fault });
    }

    fn start_trade(&mut self, relay: usize, token: Token) {
        if self.trade.is_empty() && self.config.edge.is_some() {
            let (endpoint, secret) =
                (self.relays.endpoint(relay, &token, &self.config), self.tokens.secret());
            self.trade.spawn(side_requests::trade_token(endpoint, secret));
        }
    }

    fn on_traded(&mut self, endpoint: Endpoint, traded: Result<Token, Fault>) {
        match traded {
            Ok(token) => {
                tracing::info!(
                    "{}",
                    if endpoint.token.enrols { "enrolled" } else { "traded the token for its successor" }
                );
                self.tokens.renewed(token);
                self.start_with_new_token();
            }
            Err(fault) if self.tokens.current().enrols => {
                self.pause_after(fault, (endpoint.base, Transport::LongPoll), None)
            }
            Err(fault) => tracing::debug!("the token cannot be traded: {fault}"),
        }
    }

    fn start_with_new_token(&mut self) {
        let (before, labels) = (self.labels.borrow().clone(), self.tokens.labels());
        let has_moved = before.is_some() && before != labels;
        self.labels.send_replace(labels);
        self.route.forget_refusals();
        (self.session, self.connect_at) =
            (None, Instant::now() + if has_moved { MOVE_PAUSE } else { Duration::ZERO });
    }

    /// Without a connection the messages are dropped: the next connection repeats each subscription and answer.
    fn send(&self, messages: impl IntoIterator<Item = FromEdge>) -> Result<(), Fault> {
        let Some(session) = &self.session else { return Ok(()) };
        let is_for_observers =
            |message: &_| matches!(message, FromEdge::Subscribe(_) | FromEdge::Unsubscribe { .. });
        let mut messages =
            messages.into_iter().filter(|message| self.config.edge.is_some() || is_for_observers(message));
        messages.try_for_each(|message| session.connection.send(Outgoing::Message(message)))
    }

    fn on_command(&mut self, command: Command) -> Result<(), Fault> {
        let messages = match command {
            Command::StayConnected => {
                self.stays_connected = true;
                Vec::new()
            }
            Command::Subscribe(channel) => {
                if self.channels.forbidden() == self.channels.len() && self.channels.len() > 0 {
                    self.connect_at = Instant::now();
                }
                self.channels.add(*channel)
            }
            Command::Unsubscribe(channel) => {
                self.channels.remove(&channel);
                vec![FromEdge::Unsubscribe { channel }]
            }
            Command::Answer(channel, answer) => {
                self.channels.follower(&channel).map(|follower| follower.answer(answer)).unwrap_or_default()
            }
            Command::Report(report) => vec![report],
            Command::Locate(channel, reply) => {
                if self.config.edge.is_none() {
                    let _ = reply.send(None);
                } else if let Some(session) = &mut self.session {
                    session.side_requests.spawn(side_requests::locate(
                        session.endpoint.clone(),
                        channel,
                        reply,
                    ));
                }
                Vec::new()
            }
            Command::Close { .. } => Vec::new(),
        };
        self.send(messages)
    }

    async fn on_wake(&mut self, wake: Wake) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match wake {
            Wake::Incoming(incoming) => return self.on_incoming(incoming?).await,
            Wake::Finding(finding) => return self.on_finding(finding).await,
            Wake::SafetyPull if self.tokens.reread() => self.start_with_new_token(),
            Wake::SafetyPull => {
                session.deferred_fault.take().map_or(Ok(()), Err)?;
                session.safety_pull_at = about(self.config.safety_pull_interval);
                let is_trade_due = (self.channels.forbidden() > 0 || self.channels.len() == 0)
                    && session.take_turn_to_trade();
                // If a side request is still running the relay is slow, and more requests would not help.
                if session.side_requests.is_empty()
                    && session.safety_pulls.is_empty()
                    && session.safety.allows_requests(Instant::now().into_std())
                {
                    session.start_safety_pulls(&self.channels, &self.config.transports[..self.route.rank()]);
                    let earlier = self.route.relays_to_return_to();
                    self.seek_fresh_relay(earlier.collect());
                }
                self.channels.repair_blobs();
                self.tokens.check_clock();
                let mut messages = self.channels.reminders();
                if is_trade_due {
                    self.start_trade(self.route.relay(), self.tokens.current().clone());
                    // The center forgets a refusal that is not repeated.
                    messages.extend(self.channels.subscribe_forbidden());
                }
                return self.send(messages);
            }
            Wake::Stale => {
                if let Some((look_at, backoff)) = &mut session.stale {
                    *look_at = Instant::now() + backoff.next_pause(&mut Rng::new());
                }
                self.seek_fresh_relay(self.route.relays_from_own().collect());
            }
            Wake::Renewal => {
                self.tokens.renewal_started();
                session.side_requests.spawn(side_requests::renew_token(session.endpoint.clone()));
            }
        }
        Ok(())
    }

    fn seek_fresh_relay(&mut self, among: Vec<usize>) {
        let endpoint = |relay| (relay, self.relays.endpoint(relay, self.tokens.current(), &self.config));
        let relays = among.into_iter().map(endpoint).collect();
        let Some(session) = &mut self.session else { return };
        match self.channels.positions().next() {
            Some(from) => drop(session.side_requests.spawn(side_requests::find_fresh_relay(relays, from))),
            None => session.is_held = false,
        }
    }

    async fn on_incoming(&mut self, incoming: Incoming) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if session.first_heard_at.is_none() {
            session.first_heard_at = Some(Instant::now());
            let (relay, transport) = (session.endpoint.base.clone(), session.transport);
            tracing::info!(%relay, %transport, "connected");
            self.status.send_replace(Status::Connected { relay, transport });
        }
        match incoming {
            Incoming::Part => {
                session.safety.note_part();
                session.safety_pulls.abort_all();
            }
            Incoming::Message(ToEdge::Pong { versions }) => session
                .safety
                .note_pong(versions, Version::sum(self.channels.positions().map(|it| it.version))),
            Incoming::Update(update) => {
                session.safety.note_update();
                match self.channels.receive(update, session.endpoint.token.update_key).await {
                    Err(fault @ Fault::UnsignedEmpty(_)) if self.channels.len() > 1 => {
                        tracing::warn!("{fault}");
                        session.deferred_fault = Some(fault);
                    }
                    replies => self.send(replies?)?,
                }
            }
            Incoming::Current(channel) => {
                if self.config.edge.is_none() {
                    let replies = self.channels.take_current_as_observer(&channel).await?;
                    self.send(replies)?;
                }
                self.channels.note_current(&channel);
            }
            Incoming::PollEnded(channel) => {
                if let Some(from) = self.channels.follower(&channel).and_then(|follower| follower.next_poll())
                {
                    session.connection.send(Outgoing::Poll(from))?;
                }
            }
            Incoming::Message(ToEdge::Audit { channel, id }) => {
                self.channels.mailbox(&channel).inspect(|mailbox| mailbox.audit(id));
            }
            Incoming::Message(ToEdge::Error { channel, code, message }) => {
                self.on_error(channel, code, message)?
            }
            Incoming::Message(_) | Incoming::Heartbeat => {}
        }
        Ok(())
    }

    fn on_error(&mut self, channel: Option<ChannelName>, code: String, message: String) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match Reaction::to_error(&code, channel.is_some(), self.channels.len()) {
            Reaction::Leave => return Err(Fault::Refused { code, message }),
            Reaction::LeaveLater => {
                session.deferred_fault =
                    Some(Fault::Refused { code: code.clone(), message: message.clone() });
            }
            Reaction::TellApplication => {
                let Some(channel) = channel else { return Ok(()) };
                if code == code::FORBIDDEN {
                    self.channels.note_forbidden(&channel);
                }
                let refusal =
                    Error::Refused { channel: channel.clone(), code: code.clone(), message: message.clone() };
                self.channels
                    .mailbox(&channel)
                    .into_iter()
                    .zip([refusal])
                    .for_each(|(mailbox, it)| mailbox.refusal(it));
                // A connection that carries nothing is not worth its heartbeats.
                let is_useless = self.channels.len() > 0 && self.channels.forbidden() == self.channels.len();
                return if is_useless { Err(Fault::Refused { code, message }) } else { Ok(()) };
            }
            Reaction::SeekFreshRelay if session.stale.is_none() && self.relays.len() > 1 => {
                let mut backoff = Backoff::STALE_RELAY;
                // Only the notice that goes ahead of the content names no channel.
                session.is_held = channel.is_none();
                let pause =
                    if session.is_held { Duration::ZERO } else { backoff.next_pause(&mut Rng::new()) };
                session.stale = Some((Instant::now() + pause, backoff));
            }
            Reaction::SeekFreshRelay | Reaction::Stay => {}
        }
        // A long poll hears the same notice with every response.
        let notice = Some((channel.clone(), code.clone()));
        if session.last_notice != notice {
            session.last_notice = notice;
            let channel = channel.map(tracing::field::display);
            tracing::warn!(channel, ?code, "the relay says {message:?}");
        }
        Ok(())
    }

    async fn on_finding(&mut self, finding: Finding) -> Result<(), Fault> {
        match finding {
            Finding::Update(update) => {
                // The stream may have delivered this version meanwhile.
                let is_new = self
                    .channels
                    .follower(&update.channel)
                    .is_some_and(|follower| follower.position().version < update.version);
                return if is_new { self.on_incoming(Incoming::Update(update)).await } else { Ok(()) };
            }
            Finding::FreshRelay(relay) if relay == self.route.relay() => {
                self.session.iter_mut().for_each(|session| {
                    (session.stale, session.last_notice, session.is_held) = (None, None, false)
                });
                return Ok(());
            }
            Finding::NoFreshRelay => {
                self.session.iter_mut().for_each(|session| session.is_held = false);
                return Ok(());
            }
            Finding::FreshRelay(relay) => self.route.move_to_relay(relay),
            Finding::BetterTransport(rank) => self.route.move_to_rank(rank),
            Finding::RenewedToken(token) => {
                tracing::info!("renewed the token");
                self.tokens.renewed(token);
            }
        }
        self.connect()
    }
}

impl Session {
    fn take_turn_to_trade(&mut self) -> bool {
        let ((at, backoff), now) = (&mut self.trade_at, Instant::now());
        let is_due = *at <= now;
        if is_due {
            *at = now + backoff.next_pause(&mut Rng::new());
        }
        is_due
    }

    fn start_safety_pulls(&mut self, channels: &Channels, better: &[Transport]) {
        if self.transport != Transport::LongPoll && self.safety.needs_pulls() {
            for from in channels.positions() {
                self.safety_pulls.spawn(side_requests::safety_pull(self.endpoint.clone(), from));
            }
        }
        if let Some(from) = channels.positions().next() {
            self.side_requests.spawn(side_requests::try_transports(
                self.endpoint.clone(),
                better.to_vec(),
                from,
            ));
        }
    }
}

/// Cancel-safe.
async fn next_wake(session: &mut Option<Session>, renew_at: Option<Instant>) -> Wake {
    let Some(session) = session else { return std::future::pending().await };
    let heard = session.first_heard_at.is_some();
    loop {
        return tokio::select! {
            incoming = session.connection.next(), if !session.is_held => Wake::Incoming(incoming),
            Some(pulled) = session.safety_pulls.join_next() => match pulled {
                Ok(Some(finding)) => Wake::Finding(finding),
                _ => continue,
            },
            Some(request) = session.side_requests.join_next() => match request {
                Ok(Some(finding)) => Wake::Finding(finding),
                _ => continue,
            },
            () = sleep_until(session.safety_pull_at), if heard => Wake::SafetyPull,
            Some(()) = deadline(session.stale.as_ref().map(|(look_at, _)| *look_at)) => Wake::Stale,
            Some(()) = deadline(renew_at), if heard => Wake::Renewal,
        };
    }
}

async fn deadline(at: Option<Instant>) -> Option<()> {
    sleep_until(at?).await;
    Some(())
}

/// `interval` from now, give or take a quarter.
fn about(interval: Duration) -> Instant {
    Instant::now() + interval.mul_f64(0.75 + fastrand::f64() / 2.0)
}
