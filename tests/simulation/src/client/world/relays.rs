//! Stand-ins for the relays, as the client's transports show them: what a connection brings, and how requests end.

use deltafan_client::machine::{Finding, Incoming, Input, Outgoing, SideRequest};
use deltafan_client::{Fault, Transport};
use deltafan_core::Version;
use deltafan_core::protocol::{FromEdge, Subscribe, ToEdge, code};

use super::center::{NoTrade, channel_named, forged_snapshot, name_of, snapshot};
use super::{Bug, SECOND_MS, World};
use crate::client::facts::{Channel, Exchange, Fact, Refusal, Relay, Request, TokenId};

/// The client's default timeouts, and the pause between its pings.
const CONNECT_TIMEOUT_MS: u64 = 5 * SECOND_MS;
const SILENCE_TIMEOUT_MS: u64 = 40 * SECOND_MS;
const PING_PERIOD_MS: u64 = SILENCE_TIMEOUT_MS / 2;

const REFUSAL_CODES: [(Refusal, &str); 4] = [
    (Refusal::Expired, code::TOKEN_EXPIRED),
    (Refusal::Revoked, code::TOKEN_REVOKED),
    (Refusal::Unauthorized, code::UNAUTHORIZED),
    (Refusal::WrongSecret, code::ALREADY_ENROLLED),
];

#[derive(Default)]
pub(super) struct RelayNode {
    pub(super) condition: Condition,
    /// The transports that something on the way to this relay does not let through.
    pub(super) blocked: Vec<Transport>,
    /// The newest version that it has of each channel.
    versions: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Condition {
    #[default]
    Healthy,
    /// It refuses connections.
    Down,
    /// It accepts connections, and then says nothing.
    Stalled,
    /// It has lost the center, and serves what it has.
    Stale,
    /// It ends each connection right after the first sign of life, and fails every request.
    Flapping,
    /// It refuses every token, as if it did not know the signing key.
    RefusingTokens,
    /// It cannot serve the last of the channels.
    LackingChannel,
    /// It sends updates that the center has not signed.
    Forging,
}

/// The client's connection, from the attempt to make it until the client drops it.
pub(super) struct Connection {
    serial: u64,
    relay: Relay,
    transport: Transport,
    token: TokenId,
    /// The delay in each direction. It is constant, so that messages keep their order.
    latency_ms: u64,
    /// Whether the relay has accepted the connection, and neither it nor the network has ended it since.
    is_open: bool,
    subscriptions: Vec<Subscription>,
    /// Grows when the client drops its safety pulls.
    pull_generation: u64,
}

struct Subscription {
    channel: Channel,
    /// The version that the relay takes the edge to hold.
    version: u32,
    /// Whether the relay can send an update now. Between two long polls it cannot.
    is_listening: bool,
}

/// How a request ends, and after how long.
pub(super) struct Reply<Value> {
    pub(super) result: Result<Value, Fault>,
    pub(super) delay_ms: u64,
}

pub(super) fn refusal_with_code(code: &str) -> Option<Refusal> {
    REFUSAL_CODES.iter().find(|(_, own)| *own == code).map(|(refusal, _)| *refusal)
}

fn code_of(refusal: Refusal) -> &'static str {
    REFUSAL_CODES.iter().find(|(own, _)| *own == refusal).map(|(_, code)| *code).expect("each has a code")
}

fn refused(code: &str) -> Fault {
    Fault::Refused { code: code.into(), message: String::new() }
}

fn error(channel: Option<Channel>, code: &str) -> Incoming {
    Incoming::Message(ToEdge::Error {
        channel: channel.map(name_of),
        code: code.into(),
        message: String::new(),
    })
}

fn number_of(version: Version) -> u32 {
    version.get() as u32
}

impl World {
    fn connection(&mut self) -> Option<&mut Connection> {
        self.process.as_mut()?.connection.as_mut()
    }

    fn open_connection_mut(&mut self) -> Option<&mut Connection> {
        self.connection().filter(|connection| connection.is_open)
    }

    /// The relay that the client is connected to, or is trying to reach.
    pub(super) fn relay_in_use(&mut self) -> Option<Relay> {
        self.connection().map(|connection| connection.relay)
    }

    /// Plans an event that happens only if the client still has its present connection by then.
    fn on_connection(&mut self, delay_ms: u64, event: impl FnOnce(&mut Self) + 'static) {
        let Some(serial) = self.connection().map(|connection| connection.serial) else { return };
        self.at(self.now_ms + delay_ms, move |world| {
            if world.connection().is_some_and(|connection| connection.serial == serial) {
                event(world);
            }
        });
    }

    fn has_center(&self, relay: Relay) -> bool {
        !matches!(self.relays[relay].condition, Condition::Down | Condition::Stalled | Condition::Stale)
    }

    /// Why the relay does not accept the token now, if it does not. A relay without the center hears of no revocation.
    fn check_token(&mut self, relay: Relay, token: TokenId) -> Option<Refusal> {
        if self.relays[relay].condition == Condition::RefusingTokens {
            Some(Refusal::Unauthorized)
        } else if self.center.has_expired(token, self.now_ms) {
            self.note_lockout(relay, token);
            Some(Refusal::Expired)
        } else if self.has_center(relay) && self.center.is_revoked(token) {
            Some(Refusal::Revoked)
        } else {
            None
        }
    }

    /// In the calm, an operator readmits the edge as soon as the center hears that its token does not serve it.
    fn note_lockout(&mut self, relay: Relay, token: TokenId) {
        if !self.is_stormy && self.has_center(relay) {
            self.note(Fact::Fault("client: readmitted"));
            self.center.readmit(token.family);
        }
    }

    /// Whether a relay takes a request on this transport with this token. A plain request has no transport, and is never
    /// blocked.
    fn admit(&mut self, relay: Relay, transport: Option<Transport>, token: TokenId) -> Reply<()> {
        let node = &self.relays[relay];
        let is_blocked = transport.is_some_and(|transport| node.blocked.contains(&transport));
        let result = match node.condition {
            Condition::Down => Err(Fault::Network("connection refused".into())),
            Condition::Stalled => Err(Fault::Silent),
            // One kind of proxy strips an upgrade, and another holds a stream back.
            _ if is_blocked && transport == Some(Transport::WebSocket) => {
                Err(Fault::Protocol("no upgrade".into()))
            }
            _ if is_blocked => Err(Fault::Silent),
            Condition::Flapping if transport.is_none() => Err(Fault::Protocol("no response".into())),
            _ => self.check_token(relay, token).map_or(Ok(()), |refusal| Err(refused(code_of(refusal)))),
        };
        let delay_ms =
            if result == Err(Fault::Silent) { CONNECT_TIMEOUT_MS } else { self.random.u64(2..200) };
        Reply { result, delay_ms }
    }

    pub(super) fn open_connection(&mut self, relay: Relay, transport: Transport, token: TokenId) {
        let admission = self.admit(relay, Some(transport), token);
        let connection = Connection {
            serial: self.next_serial(),
            relay,
            transport,
            token,
            latency_ms: admission.delay_ms / 2,
            is_open: admission.result.is_ok(),
            subscriptions: Vec::new(),
            pull_generation: 0,
        };
        let Some(process) = &mut self.process else { return };
        process.connection = Some(connection);
        if let Err(fault) = admission.result {
            return self.reach_client(admission.delay_ms, Err(fault));
        }
        if self.relays[relay].condition == Condition::Stale {
            self.send_to_client(error(None, code::STALE));
        }
        match transport {
            Transport::WebSocket => self.keep_ponging(),
            Transport::Sse | Transport::LongPoll => self.send_to_client(Incoming::Heartbeat),
        }
        if let Some(expires_at_ms) = self.center.expires_at_ms(token) {
            self.on_connection(expires_at_ms - self.now_ms, Self::review_connection);
        }
        self.review_connection();
    }

    /// Replies to the ping that the client's transport sends at first, and then now and again.
    fn keep_ponging(&mut self) {
        let Some(connection) = self.open_connection_mut() else { return };
        let versions =
            Version::sum(connection.subscriptions.iter().map(|subscription| subscription.version.into()));
        self.send_to_client(Incoming::Message(ToEdge::Pong { versions }));
        self.on_connection(PING_PERIOD_MS, Self::keep_ponging);
    }

    fn reach_client(&mut self, delay_ms: u64, read: Result<Incoming, Fault>) {
        self.on_connection(delay_ms, |world| {
            if let Some(process) = &mut world.process {
                process.unread.push_back(read);
            }
            world.run_process();
        });
    }

    fn send_to_client(&mut self, incoming: Incoming) {
        if let Some(latency_ms) = self.open_connection_mut().map(|connection| connection.latency_ms) {
            self.reach_client(latency_ms, Ok(incoming));
        }
    }

    /// Ends the connection. The client notices silence only after its timeout.
    pub(super) fn break_connection(&mut self, fault: Fault) {
        let Some(connection) = self.open_connection_mut() else { return };
        connection.is_open = false;
        let delay_ms = if fault == Fault::Silent { SILENCE_TIMEOUT_MS } else { connection.latency_ms };
        self.reach_client(delay_ms, Err(fault));
    }

    /// Sends an error about the whole connection, and ends it.
    pub(super) fn turn_away(&mut self, code: &str) {
        self.send_to_client(error(None, code));
        self.break_connection(Fault::Network("closed by the relay".into()));
    }

    /// Has the connection's relay act on a change of its own condition, of the token, or of what is published.
    pub(super) fn review_connection(&mut self) {
        let Some(&mut Connection { relay, transport, token, .. }) = self.open_connection_mut() else {
            return;
        };
        let node = &self.relays[relay];
        if node.condition == Condition::Stalled || node.blocked.contains(&transport) {
            self.break_connection(Fault::Silent);
        } else if matches!(node.condition, Condition::Down | Condition::Flapping) {
            self.break_connection(Fault::Network("connection reset".into()));
        } else if let Some(refusal) = self.check_token(relay, token) {
            self.turn_away(code_of(refusal));
        } else {
            for channel in 0..self.center.channel_count() {
                self.serve(channel);
            }
        }
    }

    pub(super) fn set_condition(&mut self, relay: Relay, condition: Condition) {
        self.note(Fact::Remark(format!("relay {relay} is {condition:?}")));
        self.relays[relay].condition = condition;
        if condition == Condition::Stale && self.relay_in_use() == Some(relay) {
            self.send_to_client(error(Some(0), code::STALE));
        }
        self.spread_versions();
    }

    /// Brings the newest versions to every relay that has the center.
    pub(super) fn spread_versions(&mut self) {
        for relay in 0..self.relays.len() {
            if self.has_center(relay) {
                self.relays[relay].versions.clone_from(&self.center.versions);
            }
        }
        self.review_connection();
    }

    /// Has the relay believe that it has sent the channel's newest version, which never arrives.
    pub(super) fn lose_update(&mut self, channel: Channel) {
        let newest = self.center.versions[channel];
        let Some(relay) = self.relay_in_use().filter(|relay| self.has_center(*relay)) else { return };
        self.relays[relay].versions[channel] = newest;
        let Some(connection) = self.open_connection_mut() else { return };
        // A long poll says where the edge stands each time, so it cannot lose an update.
        if connection.transport != Transport::LongPoll {
            for subscription in connection.subscriptions.iter_mut().filter(|own| own.channel == channel) {
                subscription.version = newest;
            }
        }
    }

    /// Sends the edge what it lacks of a channel that it listens to.
    fn serve(&mut self, channel: Channel) {
        let Some(relay) = self.relay_in_use() else { return };
        let condition = self.relays[relay].condition;
        let newest = self.relays[relay].versions[channel];
        let is_lacking = condition == Condition::LackingChannel && channel + 1 == self.center.channel_count();
        let Some(connection) = self.open_connection_mut() else { return };
        let is_long_poll = connection.transport == Transport::LongPoll;
        let listening =
            connection.subscriptions.iter().position(|own| own.channel == channel && own.is_listening);
        let Some(index) = listening else { return };
        let subscription = &mut connection.subscriptions[index];
        if is_lacking {
            connection.subscriptions.remove(index);
            self.send_to_client(error(Some(channel), code::UNAVAILABLE));
        } else if condition == Condition::Forging {
            self.send_to_client(Incoming::Update(forged_snapshot(channel)));
        } else if subscription.version < newest {
            subscription.version = newest;
            subscription.is_listening = !is_long_poll;
            self.send_to_client(Incoming::Update(snapshot(channel, newest)));
            if is_long_poll {
                self.send_to_client(Incoming::PollEnded(name_of(channel)));
            }
        }
    }

    pub(super) fn send_to_relay(&mut self, outgoing: Outgoing) {
        let Some(latency_ms) = self.open_connection_mut().map(|connection| connection.latency_ms) else {
            return;
        };
        self.on_connection(latency_ms, move |world| match outgoing {
            Outgoing::Message(FromEdge::Subscribe(from)) | Outgoing::Poll(from) => {
                world.take_subscription(&from)
            }
            Outgoing::Message(FromEdge::Ack { channel, version, .. }) => {
                world.take_ack(channel_named(&channel), number_of(version));
            }
            Outgoing::Message(_) => {}
        });
    }

    fn take_subscription(&mut self, from: &Subscribe) {
        let channel = channel_named(&from.channel);
        let Some(&mut Connection { relay, token, .. }) = self.open_connection_mut() else { return };
        if !self.center.allows(token, channel) {
            self.note(Fact::Fault("client: channel forbidden"));
            self.send_to_client(error(Some(channel), code::FORBIDDEN));
            self.note_lockout(relay, token);
            return self.review_connection();
        }
        let Some(connection) = self.open_connection_mut() else { return };
        connection.subscriptions.retain(|subscription| subscription.channel != channel);
        connection.subscriptions.push(Subscription {
            channel,
            version: number_of(from.version),
            is_listening: true,
        });
        self.serve(channel);
    }

    fn take_ack(&mut self, channel: Channel, version: u32) {
        let Some(&mut Connection { relay, .. }) = self.open_connection_mut() else { return };
        if self.has_center(relay) {
            self.note(Fact::AckCounted { channel, version });
            self.center.confirmed[channel] = version;
            if !self.is_stormy && self.center.confirmed == self.center.versions {
                self.end_after_settling();
            }
        }
    }

    pub(super) fn cancel_safety_pulls(&mut self) {
        if let Some(connection) = self.connection() {
            connection.pull_generation += 1;
        }
    }

    pub(super) fn make_side_request(&mut self, request: SideRequest) {
        let Some(&mut Connection { relay, token, .. }) = self.connection() else { return };
        let kind = match request {
            SideRequest::SafetyPull(from) => {
                self.safety_pull(relay, token, &from);
                Request::SafetyPull
            }
            SideRequest::TryTransports { transports, .. } => {
                self.try_transports(relay, token, &transports);
                Request::TryTransports
            }
            SideRequest::FindFreshRelay { relays, from } => {
                self.find_fresh_relay(&relays, token, &from);
                Request::FindFreshRelay
            }
            SideRequest::RenewToken => {
                self.renew(relay, token);
                Request::Renewal
            }
        };
        self.note(Fact::Requested { kind, token });
    }

    fn safety_pull(&mut self, relay: Relay, token: TokenId, from: &Subscribe) {
        let admission = self.admit(relay, None, token);
        let channel = channel_named(&from.channel);
        let newest = self.relays[relay].versions[channel];
        let is_served = admission.result.is_ok() && self.center.allows(token, channel);
        let update = (is_served && number_of(from.version) < newest).then(|| snapshot(channel, newest));
        let generation = self.connection().map(|connection| connection.pull_generation);
        self.on_connection(admission.delay_ms, move |world| {
            if world.connection().map(|connection| connection.pull_generation) == generation {
                world.give(Input::Finding(Finding::Pulled(update)));
            }
        });
    }

    fn try_transports(&mut self, relay: Relay, token: TokenId, transports: &[Transport]) {
        let mut delay_ms = 0;
        let mut working = None;
        for (rank, transport) in transports.iter().enumerate() {
            let admission = self.admit(relay, Some(*transport), token);
            delay_ms += admission.delay_ms;
            if admission.result.is_ok() && self.bug != Some(Bug::FindsNoBetterTransport) {
                working = Some(rank);
                break;
            }
        }
        self.on_connection(delay_ms, move |world| {
            world.give(Input::Finding(Finding::WorkingTransport(working)))
        });
    }

    fn find_fresh_relay(&mut self, relays: &[Relay], token: TokenId, from: &Subscribe) {
        let mut delay_ms = 0;
        let mut finding = Finding::FreshRelay(None);
        for &relay in relays {
            let admission = self.admit(relay, None, token);
            delay_ms += admission.delay_ms;
            let is_served =
                admission.result.is_ok() && self.center.allows(token, channel_named(&from.channel));
            if is_served && self.has_center(relay) && self.bug != Some(Bug::FindsNoFreshRelay) {
                finding = Finding::FreshRelay(Some(relay));
                break;
            }
            if admission.result == Err(refused(code::TOKEN_REVOKED)) {
                self.note(Fact::Fault("client: revocation found by a search"));
                finding = Finding::TokenRevoked { relay };
            }
        }
        self.on_connection(delay_ms, move |world| world.give(Input::Finding(finding)));
    }

    fn renew(&mut self, relay: Relay, shown: TokenId) {
        let admission = self.admit(relay, None, shown);
        let result = match admission.result {
            Err(fault) => Err(fault),
            Ok(()) if !self.has_center(relay) || self.bug == Some(Bug::NeverRenews) => {
                Err(refused(code::UNAVAILABLE))
            }
            Ok(()) => Ok(self.center.issue(shown.family, self.now_ms)),
        };
        let reply = self.on_the_way_back(Reply { result, delay_ms: admission.delay_ms });
        self.on_connection(reply.delay_ms, move |world| {
            let renewed = reply.result.map(|token| world.receive_token(token, shown, Exchange::Renewal));
            world.give(Input::Finding(Finding::Renewal(renewed)));
        });
    }

    /// A relay passes a trade on to the center even if the token has expired or was revoked.
    pub(super) fn trade_through(&mut self, relay: Relay, shown: TokenId, secret: &str) -> Reply<TokenId> {
        let result = match self.relays[relay].condition {
            Condition::Down | Condition::Flapping => Err(Fault::Network("connection refused".into())),
            Condition::Stalled => return Reply { result: Err(Fault::Silent), delay_ms: SILENCE_TIMEOUT_MS },
            Condition::Stale => Err(refused(code::UNAVAILABLE)),
            Condition::RefusingTokens => Err(refused(code::UNAUTHORIZED)),
            _ => self.center.trade(shown, secret, self.now_ms).map_err(|no_trade| match no_trade {
                NoTrade::Refused(refusal) => refused(code_of(refusal)),
                NoTrade::NoSuccessor => refused(code::NO_SUCCESSOR),
            }),
        };
        let delay_ms = self.random.u64(2..200);
        self.on_the_way_back(Reply { result, delay_ms })
    }

    /// In the storm, a new token is sometimes lost on its way to the client, or takes long.
    fn on_the_way_back(&mut self, reply: Reply<TokenId>) -> Reply<TokenId> {
        if !self.is_stormy || reply.result.is_err() {
            reply
        } else if self.one_in(5) {
            self.note(Fact::Fault("client: new token lost on the way"));
            Reply { result: Err(Fault::Silent), delay_ms: SILENCE_TIMEOUT_MS }
        } else if self.one_in(3) {
            Reply { delay_ms: self.random.u64(SECOND_MS..SILENCE_TIMEOUT_MS), ..reply }
        } else {
            reply
        }
    }
}
