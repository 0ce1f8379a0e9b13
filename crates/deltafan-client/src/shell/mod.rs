//! The task behind a client. It carries out what the [`Driver`] asks, and tells it what has happened.
//!
//! The task never waits for a relay or for the application: whatever takes time runs in a task of its own.

mod blobs;
mod fallback;
mod handle;
mod side_requests;
mod token_files;

use std::collections::BTreeMap;
use std::future::pending;
use std::time::{Instant, SystemTime};

use deltafan_blobs::Downloads;
use deltafan_core::pack::Want;
use deltafan_core::protocol::Update;
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, Labels};
use fastrand::Rng;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, spawn_blocking};

pub(crate) use self::fallback::fetch_fallback;
pub(crate) use self::handle::{Command, Handle, NewChannel, Parting};
use self::token_files::TokenFiles;
use crate::config::{Config, Transport};
use crate::disk::BlobStorage;
use crate::error::{Error, Fault};
use crate::machine::{Action, Delivery, Driver, Finding, Incoming, Input, Outgoing, Settings, SideRequest};
use crate::mailbox;
use crate::status::Status;
use crate::token::Token;
use crate::transport::{Connection, Endpoint, Relays};

/// An update with more keys or bytes than these, or with a pack, is hashed on a blocking thread, so that it does not
/// stall the runtime.
const INLINE_KEYS: usize = 256;
const INLINE_BYTES: usize = 1 << 20;

/// Checks the settings and the token, and starts the task.
pub(crate) fn start(config: Config) -> Result<Handle, Error> {
    let relays = Relays::new(&config)?;
    let token_files = TokenFiles::new(&config);
    let settings = Settings {
        relays: relays.addresses().to_vec(),
        transports: config.transports,
        edge: config.edge.clone(),
        heartbeat: config.heartbeat,
        safety_pull_interval: config.safety_pull_interval,
        has_token_file: config.renewed_token_file.is_some(),
        token_source_name: format!("{:?}", config.token),
    };
    let driver = Driver::new(settings, token_files.load()?, now(), SystemTime::now(), Rng::new())?;
    let (command_sender, commands) = mpsc::unbounded_channel();
    let shell = Shell {
        commands,
        relays,
        token_files,
        is_observer: config.edge.is_none(),
        session: None,
        trade: JoinSet::new(),
        downloads: Downloads::default(),
        subscribers: BTreeMap::new(),
        status: watch::Sender::new(Status::Connecting),
        labels: watch::Sender::new(driver.labels()),
        latest_relay: watch::Sender::default(),
    };
    let handle = Handle {
        commands: command_sender,
        status: shell.status.subscribe(),
        labels: shell.labels.subscribe(),
        latest_relay: shell.latest_relay.subscribe(),
        channels: watch::Sender::default(),
    };
    tokio::spawn(shell.run(driver));
    Ok(handle)
}

struct Shell {
    commands: mpsc::UnboundedReceiver<Command>,
    relays: Relays,
    token_files: TokenFiles,
    is_observer: bool,
    session: Option<Session>,
    /// The trade that is under way, if one is.
    trade: JoinSet<Result<Token, Fault>>,
    downloads: Downloads,
    subscribers: BTreeMap<ChannelName, Subscriber>,
    status: watch::Sender<Status>,
    labels: watch::Sender<Option<Labels>>,
    /// The relay of the latest connection, which downloads and the application's own questions go to.
    latest_relay: watch::Sender<Option<Endpoint>>,
}

/// One connection, and the requests beside it. Dropping this ends them all.
struct Session {
    endpoint: Endpoint,
    connection: Connection,
    safety_pulls: JoinSet<Finding>,
    other_requests: JoinSet<Finding>,
    /// The application's questions about where to start on a message channel. The driver knows nothing of them.
    questions: JoinSet<()>,
}

/// Where one channel's deliveries and blobs go.
struct Subscriber {
    mailbox: mailbox::Sender,
    blobs: BlobStorage,
}

impl Shell {
    async fn run(mut self, mut driver: Driver) {
        let parting = loop {
            let input = match self.next_input(&driver).await {
                Ok(input) => input,
                Err(parting) => break parting,
            };
            if takes_long(&input) {
                let handling = spawn_blocking(move || {
                    driver.handle(input, now());
                    driver
                });
                // The driver does not come back if the runtime is shutting down.
                let Ok(returned) = handling.await else { return };
                driver = returned;
            } else {
                driver.handle(input, now());
            }
            while let Some(action) = driver.next_action() {
                self.carry_out(action, &mut driver);
            }
        };
        let Some(session) = self.session.take() else { return };
        if parting == Parting::WithGoodbye {
            for goodbye in driver.goodbyes() {
                // If the relay has stopped reading, the edge leaves without its goodbye.
                _ = session.connection.send(Outgoing::Message(goodbye));
            }
        }
        session.connection.close().await;
    }

    /// Waits for something that the driver must know. The error says that the client is to stop, and how.
    async fn next_input(&mut self, driver: &Driver) -> Result<Input, Parting> {
        loop {
            let command = tokio::select! {
                command = self.commands.recv() => command.ok_or(Parting::WithoutGoodbye)?,
                input = next_from_session(&mut self.session, driver) => return Ok(input),
                Some((channel, result)) = self.downloads.next() => return Ok(Input::Downloaded { channel, result }),
                Some(Ok(result)) = self.trade.join_next() => return Ok(Input::Traded(result)),
                () = sleep_until(driver.deadline()) => return Ok(Input::Deadline),
            };
            match command {
                Command::StayConnected => return Ok(Input::StayConnected),
                Command::Subscribe(channel) => {
                    let NewChannel { follower, ack_repeats, mailbox, blobs } = channel;
                    self.subscribers.insert(follower.channel().clone(), Subscriber { mailbox, blobs });
                    return Ok(Input::Subscribe { follower, ack_repeats });
                }
                Command::Unsubscribe(channel) => {
                    self.subscribers.remove(&channel);
                    return Ok(Input::Unsubscribe(channel));
                }
                Command::Answer { channel, answer } => return Ok(Input::Answer { channel, answer }),
                Command::AuditReport(report) => return Ok(Input::AuditReport(report)),
                Command::Locate { channel, reply } => self.locate(channel, reply),
                Command::Close(parting) => return Err(parting),
            }
        }
    }

    fn carry_out(&mut self, action: Action, driver: &mut Driver) {
        match action {
            Action::Connect { relay, transport, token } => self.connect(relay, transport, &token),
            Action::Disconnect => self.session = None,
            Action::Send(outgoing) => {
                if let Some(session) = &self.session
                    && let Err(fault) = session.connection.send(outgoing)
                {
                    // The messages that follow must not be sent with this one missing.
                    self.session = None;
                    driver.handle(Input::ConnectionFailed(fault), now());
                }
            }
            Action::Request(request) => self.start_request(request),
            Action::CancelSafetyPulls => {
                if let Some(session) = &mut self.session {
                    session.safety_pulls = JoinSet::new();
                }
            }
            Action::ReadTokenSource => {
                let token = self.token_files.reread_source();
                driver.handle(Input::TokenSourceRead { token, wall_time: SystemTime::now() }, now());
            }
            Action::MakeSecret(tokens) => {
                driver.handle(Input::SecretMade(self.token_files.make_secret(tokens)), now());
            }
            Action::StoreTokens(tokens) => {
                if let Err(error) = self.token_files.store(&tokens) {
                    tracing::warn!("the renewed token will not outlive a restart: {error}");
                }
            }
            Action::Trade { relay, token, secret } => {
                let endpoint = self.relays.endpoint(relay, &token);
                self.trade.spawn(async move { endpoint.trade_token(&secret).await });
            }
            Action::CancelTrade => self.trade = JoinSet::new(),
            Action::StartDownload { channel, download } => {
                if let Some(subscriber) = self.subscribers.get(&channel) {
                    let relay = self.latest_relay.subscribe();
                    let fetching = blobs::fetch(subscriber.blobs.clone(), channel.clone(), download, relay);
                    self.downloads.start(channel, fetching);
                }
            }
            Action::StopDownload(channel) => self.downloads.stop(&channel),
            Action::FindDamagedBlobs => self.report_damaged_blobs(driver),
            Action::Deliver { channel, delivery } => self.deliver(&channel, delivery),
            Action::ShowStatus(status) => _ = self.status.send_replace(status),
            Action::ShowLabels(labels) => _ = self.labels.send_replace(labels),
        }
    }

    fn connect(&mut self, relay: usize, transport: Transport, token: &Token) {
        let endpoint = self.relays.endpoint(relay, token);
        self.latest_relay.send_replace(Some(endpoint.clone()));
        self.session = Some(Session {
            connection: Connection::open(endpoint.clone(), transport),
            endpoint,
            safety_pulls: JoinSet::new(),
            other_requests: JoinSet::new(),
            questions: JoinSet::new(),
        });
    }

    fn start_request(&mut self, request: SideRequest) {
        let Some(session) = &mut self.session else { return };
        let endpoint = session.endpoint.clone();
        match request {
            SideRequest::SafetyPull(from) => {
                session.safety_pulls.spawn(side_requests::safety_pull(endpoint, from));
            }
            SideRequest::TryTransports { transports, from } => {
                session.other_requests.spawn(side_requests::try_transports(endpoint, transports, from));
            }
            SideRequest::FindFreshRelay { relays, from } => {
                let with_endpoint = |relay: usize| (relay, self.relays.endpoint(relay, &endpoint.token));
                let endpoints = relays.into_iter().map(with_endpoint).collect();
                session.other_requests.spawn(side_requests::find_fresh_relay(endpoints, from));
            }
            SideRequest::RenewToken => {
                session.other_requests.spawn(async move { Finding::Renewal(endpoint.renew_token().await) });
            }
        }
    }

    fn locate(&mut self, channel: ChannelName, reply: oneshot::Sender<Option<StartingPoint>>) {
        if self.is_observer {
            _ = reply.send(None);
        } else if let Some(session) = &mut self.session {
            // A task that has ended keeps its memory until it is joined.
            while session.questions.try_join_next().is_some() {}
            session.questions.spawn(side_requests::locate(session.endpoint.clone(), channel, reply));
        }
    }

    fn report_damaged_blobs(&self, driver: &mut Driver) {
        for (channel, subscriber) in &self.subscribers {
            let blobs: Vec<Want> = subscriber.blobs.store.damaged().into_iter().map(Want::from).collect();
            if !blobs.is_empty() {
                driver.handle(Input::BlobsDamaged { channel: channel.clone(), blobs }, now());
            }
        }
    }

    fn deliver(&self, channel: &ChannelName, delivery: Delivery) {
        let Some(subscriber) = self.subscribers.get(channel) else { return };
        match &delivery {
            Delivery::Update { received, transfer } if received.deleted || transfer.snapshot => {
                blobs::remove_as_released(&subscriber.blobs);
            }
            // A restart may have come between an ack and the removal of the blobs that it replaced, so an edge that is
            // current looks for them too.
            Delivery::Update { .. } | Delivery::Current(_) => blobs::remove_unused(&subscriber.blobs),
            _ => {}
        }
        subscriber.mailbox.deliver(delivery);
    }
}

/// Waits for the connection or for one of its side requests. Cancel-safe.
async fn next_from_session(session: &mut Option<Session>, driver: &Driver) -> Input {
    let Some(session) = session else { return pending().await };
    tokio::select! {
        incoming = session.connection.next(), if !driver.is_reading_paused() => match incoming {
            Ok(incoming) => Input::Incoming(incoming),
            Err(fault) => Input::ConnectionFailed(fault),
        },
        Some(Ok(finding)) = session.safety_pulls.join_next() => Input::Finding(finding),
        Some(Ok(finding)) = session.other_requests.join_next() => Input::Finding(finding),
        else => pending().await,
    }
}

/// Whether the driver may hash so much for this input that it must not run on the runtime's own threads.
fn takes_long(input: &Input) -> bool {
    match input {
        Input::Incoming(Incoming::Update(update)) | Input::Finding(Finding::Pulled(Some(update))) => {
            !is_small(update)
        }
        Input::Downloaded { result, .. } => result.is_ok(),
        _ => false,
    }
}

fn is_small(update: &Update) -> bool {
    let has_few_keys = update.changes.listed().is_some_and(|changes| changes.len() <= INLINE_KEYS);
    has_few_keys && update.changes.size_bytes() <= INLINE_BYTES
}

/// The time by tokio's clock, which an application's tests may have paused.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Without a deadline this never ends.
async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => pending().await,
    }
}
