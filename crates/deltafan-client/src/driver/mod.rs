//! The task behind a client: it owns the connection and the replicas, and never waits on a relay
//! or on the application.

mod channels;
mod errands;
mod route;

use std::time::Duration;

use deltafan_core::protocol::{Answer, FromEdge, ToEdge, code};
use deltafan_core::{ChannelName, Replica};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::channels::Channels;
use self::errands::Finding;
pub(crate) use self::route::Backoff;
use self::route::Route;
use crate::token::Tokens;
use crate::transport::{Connection, Endpoint, Incoming, Outgoing, Relays};
use crate::{Config, Error, Fault, Status, Transport, mailbox};

const STALE_PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

pub(crate) enum Command {
    Subscribe(Box<Replica>, mailbox::Sender),
    Unsubscribe(ChannelName),
    Answer(ChannelName, Answer),
    Report(FromEdge),
    Close,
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
}

/// One connection, and what ends with it.
struct Session {
    endpoint: Endpoint,
    transport: Transport,
    connection: Connection,
    first_heard_at: Option<Instant>,
    errands: JoinSet<Option<Finding>>,
    safety_pull_at: Instant,
    /// While the relay has lost the center: when to look for one that has it.
    stale: Option<(Instant, Backoff)>,
    /// Why one channel is not served. For the sake of the others, the relay is left only later.
    unavailable: Option<Fault>,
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
        Ok(Self {
            tokens: Tokens::open(config.token.clone(), config.renewed_token_file.clone())?,
            route: Route::new(relays.len(), config.transports.len()),
            channels: Channels::default(),
            session: None,
            connect_at: Instant::now(),
            config,
            relays,
            status,
        })
    }

    pub(crate) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let wants_connection = self.session.is_none() && self.channels.len() > 0;
            let outcome = tokio::select! {
                command = commands.recv() => match command {
                    Some(Command::Close) | None => break,
                    Some(command) => self.on_command(command),
                },
                wake = next_wake(&mut self.session, self.tokens.renew_at()) => self.on_wake(wake).await,
                () = sleep_until(self.connect_at), if wants_connection => self.connect(),
            };
            if let Err(fault) = outcome {
                self.on_fault(fault);
            }
        }
        if let Some(session) = self.session.take() {
            session.connection.close().await;
        }
    }

    fn connect(&mut self) -> Result<(), Fault> {
        self.tokens.reread();
        let endpoint = self.relays.endpoint(self.route.relay(), self.tokens.current(), &self.config);
        let transport = self.config.transports[self.route.rank()];
        self.session = Some(Session {
            connection: Connection::open(endpoint.clone(), transport),
            endpoint,
            transport,
            first_heard_at: None,
            errands: JoinSet::new(),
            safety_pull_at: about(self.config.safety_pull_interval),
            stale: None,
            unavailable: None,
            last_notice: None,
        });
        let greetings = self.channels.greetings();
        self.send(greetings)
    }

    fn on_fault(&mut self, fault: Fault) {
        let Some(Session { endpoint, transport, first_heard_at, .. }) = self.session.take() else { return };
        let pause = self.route.on_fault(&fault, first_heard_at.map(|at| at.elapsed()));
        self.connect_at = Instant::now() + pause;
        let cause = fault.to_string();
        tracing::warn!(relay = %endpoint.base, %transport, ?cause, "not connected; retrying in {pause:.1?}");
        self.status.send_replace(Status::Retrying { relay: endpoint.base, fault });
    }

    /// Without a connection the messages are dropped: the next one starts with all that stands.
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
            Command::Subscribe(replica, mailbox) => self.channels.add(*replica, mailbox),
            Command::Unsubscribe(channel) => {
                self.channels.remove(&channel);
                vec![FromEdge::Unsubscribe { channel }]
            }
            Command::Answer(channel, answer) => self.channels.answer(&channel, answer),
            Command::Report(report) => vec![report],
            Command::Close => Vec::new(),
        };
        self.send(messages)
    }

    async fn on_wake(&mut self, wake: Wake) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match wake {
            Wake::Incoming(incoming) => return self.on_incoming(incoming?).await,
            Wake::Finding(finding) => return self.on_finding(finding).await,
            Wake::SafetyPull if self.tokens.reread() => return self.connect(),
            Wake::SafetyPull => {
                session.unavailable.take().map_or(Ok(()), Err)?;
                session.safety_pull_at = about(self.config.safety_pull_interval);
                // An errand that is still out means a slow relay, which more of them would not help.
                if session.errands.is_empty() {
                    session.start_safety_pulls(&self.channels, &self.config.transports[..self.route.rank()]);
                }
            }
            Wake::Stale => {
                if let Some((look_at, backoff)) = &mut session.stale {
                    *look_at = Instant::now() + backoff.next_pause();
                }
                // Its own relay comes first: no message says that a relay has the center again.
                let order =
                    (0..self.relays.len()).map(|step| (self.route.relay() + step) % self.relays.len());
                let relays = order
                    .map(|relay| (relay, self.relays.endpoint(relay, self.tokens.current(), &self.config)));
                if let Some(from) = self.channels.positions().next() {
                    session.errands.spawn(errands::find_fresh_relay(relays.collect(), from));
                }
            }
            Wake::Renewal => {
                self.tokens.renewal_started();
                session.errands.spawn(errands::renew_token(session.endpoint.clone()));
            }
        }
        Ok(())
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
            Incoming::Update(update) => {
                match self.channels.receive(update, session.endpoint.token.update_key).await {
                    Err(fault @ Fault::UnsignedEmpty(_)) if self.channels.len() > 1 => {
                        tracing::warn!("{fault}");
                        session.unavailable = Some(fault);
                    }
                    replies => self.send(replies?)?,
                }
            }
            Incoming::PollEnded(channel) => {
                if let Some(from) = self.channels.position(&channel) {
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
        match (code.as_str(), &channel) {
            (code::UNAVAILABLE | code::TOO_MANY_EDGES, Some(_)) if self.channels.len() > 1 => {
                session.unavailable = Some(Fault::Refused { code: code.clone(), message: message.clone() });
            }
            (
                code::SUPERSEDED
                | code::DRAINING
                | code::UNAVAILABLE
                | code::TOO_MANY_EDGES
                | code::TOKEN_EXPIRED
                | code::TOKEN_REVOKED,
                _,
            ) => {
                return Err(Fault::Refused { code, message });
            }
            (code::FORBIDDEN | code::TOO_MANY_SUBSCRIPTIONS, Some(channel)) => {
                let refusal = Error::Refused { channel: channel.clone(), code, message };
                if let Some(mailbox) = self.channels.mailbox(channel) {
                    mailbox.refusal(refusal);
                }
                return Ok(());
            }
            (code::STALE, _) if session.stale.is_none() && self.relays.len() > 1 => {
                let mut backoff = Backoff::new(STALE_PAUSES.0, STALE_PAUSES.1);
                session.stale = Some((Instant::now() + backoff.next_pause(), backoff));
            }
            _ => {}
        }
        // A long poll hears the same notice with every answer.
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
            // The stream has delivered it meanwhile.
            Finding::Update(update) if update.version <= self.channels.version(&update.channel) => {
                return Ok(());
            }
            Finding::Update(update) => return self.on_incoming(Incoming::Update(update)).await,
            Finding::FreshRelay(relay) if relay == self.route.relay() => {
                self.session
                    .iter_mut()
                    .for_each(|session| (session.stale, session.last_notice) = (None, None));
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
    fn start_safety_pulls(&mut self, channels: &Channels, better: &[Transport]) {
        if self.transport != Transport::LongPoll {
            for from in channels.positions() {
                self.errands.spawn(errands::safety_pull(self.endpoint.clone(), from));
            }
        }
        if let Some(from) = channels.positions().next() {
            self.errands.spawn(errands::try_transports(self.endpoint.clone(), better.to_vec(), from));
        }
    }
}

/// Cancel-safe.
async fn next_wake(session: &mut Option<Session>, renew_at: Option<Instant>) -> Wake {
    let Some(session) = session else { return std::future::pending().await };
    let heard = session.first_heard_at.is_some();
    loop {
        return tokio::select! {
            incoming = session.connection.next() => Wake::Incoming(incoming),
            Some(errand) = session.errands.join_next() => match errand {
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
