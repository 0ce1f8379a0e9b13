//! The client's process: the product's [`Driver`], with a simulated shell, disk and application around it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_client::machine::{
    AckRepeats, Action, Checkpoint, Credentials, Delivery, Driver, Follower, Incoming, Input, StoredTokens,
    Token,
};
use deltafan_client::{ChannelName, Error, Fault, Status, Transport};
use deltafan_core::protocol::{Answer, ToEdge, code};

use super::center::{channel_named, name_of};
use super::relays::{Connection, refusal_with_code};
use super::{Bug, World};
use crate::client::facts::{Exchange, Fact, Relay, TokenId};

/// What outlasts a crash. The application keeps no content, so each process fetches it again.
#[derive(Default)]
pub(super) struct Disk {
    tokens: Option<StoredTokens>,
    pub(super) is_full: bool,
}

pub(super) struct Process {
    driver: Driver,
    pub(super) connection: Option<Connection>,
    /// What has come on the connection, and has yet to be read.
    pub(super) unread: VecDeque<Result<Incoming, Fault>>,
    /// The serial of the trade that is under way.
    trade: Option<u64>,
    /// The earliest time at which an event will look at the driver's deadline.
    wakes_at_ms: Option<u64>,
    /// The token that the process last read from its source.
    source: TokenId,
    first_token: Option<TokenId>,
    /// Whether the process is to crash while it deals with the next token that it gets from the center.
    pub(super) crashes_at_next_token: bool,
    actions_until_crash: Option<u32>,
}

impl World {
    /// Does nothing if the client is running.
    pub(super) fn start_process(&mut self) {
        if self.process.is_some() {
            return;
        }
        self.note(Fact::Started);
        self.note(Fact::ReadFromSource(self.source));
        let credentials =
            Credentials { from_source: self.center.token(self.source), stored: self.disk.tokens.clone() };
        let random = self.random.fork();
        let driver = Driver::new(self.settings.clone(), credentials, self.clock(), self.wall_time(), random);
        self.process = Some(Process {
            driver: driver.expect("the settings allow enrolment"),
            connection: None,
            unread: VecDeque::new(),
            trade: None,
            wakes_at_ms: None,
            source: self.source,
            first_token: None,
            crashes_at_next_token: false,
            actions_until_crash: None,
        });
        for channel in 0..self.center.channel_count() {
            let follower = Box::new(Follower::resume(name_of(channel), &Checkpoint::default(), None));
            self.give(Input::Subscribe { follower, ack_repeats: AckRepeats::Automatic });
        }
    }

    /// Ends the process, and starts another after a while.
    pub(super) fn crash(&mut self, longest_downtime_ms: u64) {
        if self.process.take().is_some() {
            self.note(Fact::Crashed);
            self.after(0..longest_downtime_ms, Self::start_process);
        }
    }

    /// How far the client's steady clock moves in each millisecond.
    fn tick(&self) -> Duration {
        if self.bug == Some(Bug::FastClock) {
            Duration::from_millis(100)
        } else if self.bug == Some(Bug::SlowClock) {
            Duration::from_micros(10)
        } else {
            Duration::from_millis(1)
        }
    }

    /// What the client's steady clock reads.
    fn clock(&self) -> Instant {
        self.origin + self.tick() * self.now_ms as u32
    }

    /// The first millisecond at which the client's steady clock has reached `reading`.
    fn time_of(&self, reading: Instant) -> u64 {
        (reading - self.origin).as_nanos().div_ceil(self.tick().as_nanos()) as u64
    }

    /// Gives the driver an input, and runs the process until it has nothing left to do.
    pub(super) fn give(&mut self, input: Input) {
        self.tell_driver(input);
        self.run_process();
    }

    fn tell_driver(&mut self, input: Input) {
        let now = self.clock();
        if let Some(process) = &mut self.process {
            process.driver.handle(input, now);
        }
    }

    /// Carries out the driver's actions and reads the connection, for as long as there is either to do.
    pub(super) fn run_process(&mut self) {
        while let Some(process) = &mut self.process {
            if process.actions_until_crash == Some(0) {
                self.note(Fact::Fault("client: crashed as it got a token"));
                return self.crash(super::SECOND_MS);
            }
            if let Some(action) = process.driver.next_action() {
                process.actions_until_crash = process.actions_until_crash.map(|left| left - 1);
                self.carry_out(action);
            } else if !process.driver.is_reading_paused()
                && let Some(read) = process.unread.pop_front()
            {
                self.read(read);
            } else {
                return self.wake_at_deadline();
            }
        }
    }

    fn wake_at_deadline(&mut self) {
        let Some(deadline) = self.process.as_ref().and_then(|process| process.driver.deadline()) else {
            return;
        };
        let at_ms = self.time_of(deadline).max(self.now_ms);
        let Some(process) = &mut self.process else { return };
        if process.wakes_at_ms.is_some_and(|planned_ms| planned_ms <= at_ms) {
            return;
        }
        process.wakes_at_ms = Some(at_ms);
        self.at(at_ms, move |world| {
            let now = world.clock();
            let Some(process) = &mut world.process else { return };
            if process.wakes_at_ms.take_if(|planned_ms| *planned_ms == at_ms).is_none() {
                return;
            }
            // The deadline may have moved since this event was planned.
            if process.driver.deadline().is_some_and(|deadline| deadline <= now) {
                world.tell_driver(Input::Deadline);
            }
            world.run_process();
        });
    }

    fn read(&mut self, read: Result<Incoming, Fault>) {
        if let Ok(Incoming::Message(ToEdge::Error { code, .. })) | Err(Fault::Refused { code, .. }) = &read {
            if let Some(refusal) = refusal_with_code(code) {
                self.note(Fact::TokenRefused(refusal));
            } else if code == code::SUPERSEDED {
                self.note(Fact::Superseded);
            }
        }
        self.tell_driver(match read {
            Ok(incoming) => Input::Incoming(incoming),
            Err(fault) => Input::ConnectionFailed(fault),
        });
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Connect { relay, transport, token } => self.connect(relay, transport, &token),
            Action::Disconnect => {
                self.drop_connection();
                self.note(Fact::Disconnected);
            }
            Action::Send(outgoing) => self.send_to_relay(outgoing),
            Action::Request(request) => self.make_side_request(request),
            Action::CancelSafetyPulls => self.cancel_safety_pulls(),
            Action::ReadTokenSource => self.read_source(),
            Action::MakeSecret(tokens) => self.make_secret(tokens),
            Action::StoreTokens(tokens) => {
                if self.bug != Some(Bug::StoresNoTokens) {
                    _ = self.store(tokens);
                }
            }
            Action::Trade { relay, token, secret } => self.trade(relay, &token, secret),
            Action::CancelTrade => {
                if let Some(process) = &mut self.process {
                    process.trade = None;
                }
            }
            Action::Deliver { channel, delivery } => self.deliver(channel, &delivery),
            Action::ShowStatus(Status::Connected { .. }) => self.note(Fact::Connected),
            Action::ShowStatus(_) | Action::ShowLabels(_) | Action::FindDamagedBlobs => {}
            Action::StartDownload { .. } | Action::StopDownload(_) => panic!("no version has a blob"),
        }
    }

    fn connect(&mut self, relay: Relay, transport: Transport, token: &Token) {
        self.drop_connection();
        let mut token = self.center.id_of(token);
        if let Some(process) = &mut self.process
            && self.bug == Some(Bug::KeepsFirstToken)
        {
            token = *process.first_token.get_or_insert(token);
        }
        let rank = self.settings.transports.iter().position(|configured| *configured == transport);
        self.note(Fact::Connecting { relay, rank: rank.expect("the transport is configured"), token });
        self.open_connection(relay, transport, token);
    }

    fn drop_connection(&mut self) {
        if let Some(process) = &mut self.process {
            process.connection = None;
            process.unread.clear();
        }
    }

    /// In the storm the source is sometimes unreadable, as a file is while it is rewritten.
    fn read_source(&mut self) {
        let is_readable = !(self.is_stormy && self.one_in(20));
        let Some(process) = &mut self.process else { return };
        let mut token = is_readable.then(|| self.center.token(self.source));
        if is_readable && process.source != self.source {
            process.source = self.source;
            self.note(Fact::ReadFromSource(self.source));
        }
        if self.bug == Some(Bug::ReadsSourceOnce) {
            token = None;
        }
        self.tell_driver(Input::TokenSourceRead { token, wall_time: self.wall_time() });
    }

    fn make_secret(&mut self, tokens: StoredTokens) {
        let secret = format!("secret-{}", self.next_serial());
        let stored = self.store(StoredTokens { secret: Some(secret.clone()), ..tokens });
        if stored.is_err() {
            self.note(Fact::SecretNotStored);
        }
        self.tell_driver(Input::SecretMade(stored.map(|()| secret)));
    }

    fn store(&mut self, mut tokens: StoredTokens) -> Result<(), Error> {
        if self.disk.is_full {
            return Err(Error::Disk { path: "token".into(), cause: std::io::ErrorKind::StorageFull.into() });
        }
        if self.bug == Some(Bug::StoresNoSecret) {
            tokens.secret = None;
        }
        self.disk.tokens = Some(tokens);
        Ok(())
    }

    fn trade(&mut self, relay: Relay, token: &Token, secret: String) {
        let shown = self.center.id_of(token);
        let reply = self.trade_through(relay, shown, &secret);
        self.note(Fact::Trading { token: shown, secret });
        let serial = self.next_serial();
        let Some(process) = &mut self.process else { return };
        process.trade = Some(serial);
        let is_first_enrolment = shown.is_for_enrolment && process.driver.labels().is_none();
        let has_successor = !shown.is_for_enrolment && self.center.is_revoked(shown);
        self.at(self.now_ms + reply.delay_ms, move |world| {
            let Some(process) = &mut world.process else { return };
            if process.trade.take_if(|trade| *trade == serial).is_none() {
                return;
            }
            // Any other trade follows a refusal of the connection, which is in the journal already.
            if is_first_enrolment
                && let Err(Fault::Refused { code, .. }) = &reply.result
                && let Some(refusal) = refusal_with_code(code)
            {
                world.note(Fact::TokenRefused(refusal));
            }
            if has_successor && reply.result.is_err() {
                world.note(Fact::SuccessorMissed);
            }
            let exchange = if shown.is_for_enrolment { Exchange::Enrolment } else { Exchange::Trade };
            let traded = reply.result.map(|token| world.receive_token(token, shown, exchange));
            world.give(Input::Traded(traded));
        });
    }

    /// Notes that the client is about to be given a token, and gives it in the client's form.
    pub(super) fn receive_token(&mut self, token: TokenId, in_place_of: TokenId, by: Exchange) -> Token {
        self.note(Fact::TokenReceived { token, in_place_of, by });
        if let Some(process) = &mut self.process
            && std::mem::take(&mut process.crashes_at_next_token)
            && self.is_stormy
        {
            process.actions_until_crash = Some(self.random.u32(..4));
        }
        self.center.token(token)
    }

    /// The application acks every version at once.
    fn deliver(&mut self, channel: ChannelName, delivery: &Delivery) {
        if let Delivery::Update { received, .. } = delivery {
            self.note(Fact::Applied {
                channel: channel_named(&channel),
                version: received.version.get() as u32,
            });
            self.tell_driver(Input::Answer { channel, answer: Answer::ack(received.version) });
        }
    }
}
