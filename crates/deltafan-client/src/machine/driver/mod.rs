//! Keeping one client connected: which relay, transport and token it uses, and when it tries others.
//!
//! The shell gives the [`Driver`] an [`Input`], carries out every [`Action`] that follows, and then waits for the next
//! input or for [`Driver::deadline`].
//!
//! | file | holds |
//! | --- | --- |
//! | `interface.rs` | The inputs and actions. |
//! | this one | Connecting, pausing after a fault, and trading the token. |
//! | `session.rs` | What happens while there is a connection: messages, errors, side requests and their findings. |
//! | `channels.rs` | The followed channels and their downloads. |
//! | `tokens.rs` | Which token is current, what is stored of it, and when it is renewed. |

mod channels;
mod interface;
mod session;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use deltafan_core::Labels;
use deltafan_core::protocol::{FromEdge, code};
use fastrand::Rng;

use self::channels::Channels;
pub use self::interface::{
    AckRepeats, Action, Delivery, Download, Finding, Incoming, Input, Outgoing, PackVersions, Settings,
    SideRequest,
};
use self::session::Session;
use self::tokens::{Clocks, Tokens};
pub use self::tokens::{Credentials, StoredTokens};
use super::route::Route;
use crate::config::Transport;
use crate::error::{Error, Fault};
use crate::status::Status;
use crate::token::Token;

/// However long the pause between attempts to connect, the token's source is read this often.
const REREAD_PERIOD: Duration = Duration::from_secs(5);
/// After a change of labels, the application gets this long to leave the channels that it has lost.
const PAUSE_AFTER_NEW_LABELS: Duration = Duration::from_millis(500);

/// The decisions of one client, across all its channels and connections.
#[derive(Debug)]
pub struct Driver {
    settings: Settings,
    tokens: Tokens,
    route: Route,
    channels: Channels,
    /// `None` between connections.
    session: Option<Session>,
    /// The earliest time for the next attempt to connect.
    connect_at: Instant,
    /// When the token's source was last read.
    source_read_at: Instant,
    /// Whether to connect even while no channel is followed.
    stays_connected: bool,
    /// The labels that the application was last shown.
    labels: Option<Labels>,
    /// The trade that is under way. No new attempt to connect begins until it has ended.
    trade: Option<Trade>,
    actions: VecDeque<Action>,
    random: Rng,
}

/// A request for another token in place of `token`.
#[derive(Debug)]
struct Trade {
    relay: usize,
    token: Token,
}

impl Driver {
    /// Starts without a connection. It fails if the token only serves to enrol, and the settings do not allow that.
    pub fn new(
        settings: Settings,
        credentials: Credentials,
        now: Instant,
        wall_time: SystemTime,
        mut random: Rng,
    ) -> Result<Self, Error> {
        let clocks = Clocks { steady: now, wall: wall_time };
        let tokens = Tokens::resume(&settings, credentials, clocks, random.fork())?;
        Ok(Self {
            labels: tokens.labels(),
            tokens,
            route: Route::new(settings.relays.len(), settings.transports.len(), random.fork()),
            channels: Channels::new(random.fork()),
            session: None,
            connect_at: now,
            source_read_at: now,
            stays_connected: false,
            trade: None,
            actions: VecDeque::new(),
            settings,
            random,
        })
    }

    /// Takes something that has happened. Afterwards, call [`Self::next_action`] until it gives `None`.
    pub fn handle(&mut self, input: Input, now: Instant) {
        if let Err(fault) = self.dispatch(input, now) {
            self.on_fault(fault, now);
        }
    }

    /// The next thing that the shell must do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to give [`Input::Deadline`]. It may have passed already.
    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [self.read_source_at(), self.search_at(), self.renew_at(), self.channels.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Whether the shell must leave the connection unread for now. A relay that has lost the center says so ahead of
    /// its content, which may be out of date, and the edge first looks for a relay that has the center.
    pub fn is_reading_paused(&self) -> bool {
        self.session.as_ref().is_some_and(Session::is_reading_paused)
    }

    /// The labels in the edge's token, or `None` until the edge has enrolled.
    pub fn labels(&self) -> Option<Labels> {
        self.labels.clone()
    }

    /// The messages with which an edge stops on purpose. An observer has none.
    pub fn goodbyes(&self) -> Vec<FromEdge> {
        if self.is_observer() { Vec::new() } else { self.channels.goodbyes() }
    }

    /// An error ends the connection.
    fn dispatch(&mut self, input: Input, now: Instant) -> Result<(), Fault> {
        match input {
            Input::StayConnected => self.stays_connected = true,
            Input::Subscribe { follower, ack_repeats } => {
                // The token may allow the new channel, so the pause after the refusal of the others ends.
                if self.channels.are_all_forbidden() {
                    self.connect_at = now;
                }
                let messages = self.channels.add(*follower, ack_repeats, &mut self.actions);
                self.send(messages);
            }
            Input::Unsubscribe(channel) => {
                self.channels.remove(&channel, &mut self.actions);
                self.send([FromEdge::Unsubscribe { channel }]);
            }
            Input::Answer { channel, answer } => {
                let messages = self.channels.answer(&channel, answer);
                self.send(messages);
            }
            Input::AuditReport(report) => self.send([report]),
            Input::Deadline => self.on_deadline(now)?,
            Input::Incoming(incoming) => self.on_incoming(incoming, now)?,
            Input::ConnectionFailed(fault) => return Err(fault),
            Input::Finding(finding) => self.on_finding(finding, now)?,
            Input::TokenSourceRead { token, wall_time } => {
                self.on_source_read(token, Clocks { steady: now, wall: wall_time })?;
            }
            Input::SecretMade(Ok(secret)) => {
                self.tokens.set_secret(secret);
                self.continue_trade();
            }
            Input::SecretMade(Err(error)) => self.on_traded(Err(Fault::Network(error.to_string())), now),
            Input::Traded(result) => self.on_traded(result, now),
            Input::Downloaded { channel, result } => {
                let messages = self.channels.take_downloaded(&channel, result, now, &mut self.actions)?;
                self.send(messages);
            }
            Input::BlobsDamaged { channel, blobs } => self.channels.repair(channel, blobs, &mut self.actions),
        }
        Ok(())
    }

    /// Does one of the things that are due. If there are more, [`Self::deadline`] stays in the past.
    fn on_deadline(&mut self, now: Instant) -> Result<(), Fault> {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if is_due(self.read_source_at()) {
            self.actions.push_back(Action::ReadTokenSource);
        } else if is_due(self.search_at()) {
            self.search_for_fresh_relay(now);
        } else if is_due(self.renew_at()) {
            self.tokens.note_renewal_started(now);
            self.request(SideRequest::RenewToken);
        } else {
            let messages = self.channels.end_pause(now, &mut self.actions)?;
            self.send(messages);
        }
        Ok(())
    }

    /// When to read the token's source. Every attempt to connect and every safety round begins with that.
    fn read_source_at(&self) -> Option<Instant> {
        match &self.session {
            Some(session) => session.safety_round_at(),
            None if self.wants_connection() => Some(self.connect_at.min(self.source_read_at + REREAD_PERIOD)),
            None => None,
        }
    }

    /// When to renew the token, which needs a relay that responds.
    fn renew_at(&self) -> Option<Instant> {
        let is_connected = self.session.as_ref().is_some_and(Session::has_heard_relay);
        self.tokens.renew_at().filter(|_| is_connected)
    }

    fn wants_connection(&self) -> bool {
        self.session.is_none() && self.trade.is_none() && (self.stays_connected || !self.channels.is_empty())
    }

    fn is_observer(&self) -> bool {
        self.settings.edge.is_none()
    }

    fn on_source_read(&mut self, token: Option<Token>, clocks: Clocks) -> Result<(), Fault> {
        let now = clocks.steady;
        self.source_read_at = now;
        self.tokens.check_clocks(clocks);
        if let Some(token) = token
            && self.tokens.take_from_source(token, clocks)
        {
            tracing::info!("{} has changed", self.settings.token_source_name);
            // The successor of the old token would otherwise take the place of the new one, even across restarts.
            if self.trade.take().is_some() {
                self.actions.push_back(Action::CancelTrade);
            }
            self.start_with_new_token(now);
        }
        if self.wants_connection() && self.connect_at <= now {
            self.connect(now);
        } else if self.session.as_ref().and_then(Session::safety_round_at).is_some_and(|at| at <= now) {
            self.run_safety_round(now)?;
        }
        Ok(())
    }

    /// Opens a connection by the present route, in place of any other. An edge that has yet to enrol does that first.
    fn connect(&mut self, now: Instant) {
        let relay = self.route.relay();
        let token = self.tokens.current().clone();
        if token.is_for_enrolment {
            return self.start_trade(relay, token);
        }
        let transport = self.settings.transports[self.route.rank()];
        self.session = Some(Session::new(transport, &self.settings, now, &mut self.random));
        self.actions.push_back(Action::Connect { relay, transport, token });
        let messages = self.channels.subscribe_all(&mut self.actions);
        self.send(messages);
    }

    fn disconnect(&mut self) -> Option<Session> {
        let session = self.session.take()?;
        self.actions.push_back(Action::Disconnect);
        Some(session)
    }

    /// Without a connection the messages are dropped, since the next connection repeats each subscription and answer.
    fn send(&mut self, messages: impl IntoIterator<Item = FromEdge>) {
        if self.session.is_none() {
            return;
        }
        for message in messages {
            let is_for_observers = matches!(message, FromEdge::Subscribe(_) | FromEdge::Unsubscribe { .. });
            if is_for_observers || !self.is_observer() {
                self.actions.push_back(Action::Send(Outgoing::Message(message)));
            }
        }
    }

    fn on_fault(&mut self, fault: Fault, now: Instant) {
        let Some(session) = self.disconnect() else { return };
        let relay = self.route.relay();
        if fault.needs_another_token() {
            // A token whose signing key is gone cannot be traded, but an enrolled machine can enrol again with its secret.
            let token = match self.tokens.enrolment_token() {
                Some(enrolment_token) if fault.has_code(code::UNAUTHORIZED) => enrolment_token,
                _ => self.tokens.current(),
            };
            self.start_trade(relay, token.clone());
        }
        let pause = self.route.on_fault(&fault, session.lasted(now));
        self.connect_at = now + pause;
        self.report_failure(relay, session.transport(), fault, pause);
    }

    fn report_failure(&mut self, relay: usize, transport: Transport, fault: Fault, pause: Duration) {
        let relay = self.settings.relays[relay].clone();
        tracing::warn!(%relay, %transport, cause = ?fault.to_string(), "not connected; retrying in {pause:.1?}");
        self.actions.push_back(Action::ShowStatus(Status::Retrying { relay, fault }));
    }

    /// Does nothing while another trade is under way, or for an observer, for which the center holds no token.
    fn start_trade(&mut self, relay: usize, token: Token) {
        if self.trade.is_none() && !self.is_observer() {
            self.trade = Some(Trade { relay, token });
            self.continue_trade();
        }
    }

    /// The secret is stored before it is first shown, because the center may remember it even if the reply is lost.
    fn continue_trade(&mut self) {
        let Some(trade) = &self.trade else { return };
        self.actions.push_back(match self.tokens.secret() {
            Some(secret) => {
                Action::Trade { relay: trade.relay, token: trade.token.clone(), secret: secret.to_owned() }
            }
            None => Action::MakeSecret(self.tokens.to_stored()),
        });
    }

    fn on_traded(&mut self, result: Result<Token, Fault>, now: Instant) {
        let Some(trade) = self.trade.take() else { return };
        match result {
            Ok(token) => {
                if trade.token.is_for_enrolment {
                    tracing::info!("enrolled");
                } else {
                    tracing::info!("traded the token for its successor");
                }
                self.keep_token(token, now);
                self.start_with_new_token(now);
            }
            // An edge that has yet to enrol makes no connections, so its trades are its attempts to connect.
            Err(fault) if self.tokens.current().is_for_enrolment => {
                let pause = self.route.on_fault(&fault, None);
                self.connect_at = now + pause;
                self.report_failure(trade.relay, Transport::LongPoll, fault, pause);
            }
            Err(fault) => tracing::debug!("the token cannot be traded: {fault}"),
        }
    }

    /// Makes a token from the center the current one, and has it stored before it is used.
    fn keep_token(&mut self, token: Token, now: Instant) {
        self.tokens.take_from_center(token, now);
        self.actions.push_back(Action::StoreTokens(self.tokens.to_stored()));
    }

    /// Ends the connection and any pause, since the new token may be accepted where the old one was not.
    fn start_with_new_token(&mut self, now: Instant) {
        let labels = self.tokens.labels();
        let have_labels_changed = self.labels.is_some() && self.labels != labels;
        self.labels = labels.clone();
        self.actions.push_back(Action::ShowLabels(labels));
        self.route.forget_refusals();
        self.disconnect();
        self.connect_at = if have_labels_changed { now + PAUSE_AFTER_NEW_LABELS } else { now };
    }
}
