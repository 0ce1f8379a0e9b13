//! What the driver does while it has a connection.
//!
//! About once in each `safety_pull_interval` it runs a *safety round*. That is when it pulls what the stream may have
//! lost, tries to return to a better transport or an earlier relay, and repeats what the center may have forgotten.

use std::time::{Duration, Instant};

use deltafan_core::protocol::{ToEdge, Update, code};
use deltafan_core::{ChannelName, Version};
use fastrand::Rng;

use super::Driver;
use super::interface::{Action, Delivery, Finding, Incoming, Outgoing, Settings, SideRequest};
use crate::config::Transport;
use crate::error::{Error, Fault};
use crate::machine::backoff::Backoff;
use crate::machine::reaction::{ErrorScope, Reaction};
use crate::machine::safety::Safety;
use crate::status::Status;

/// The state that lasts as long as one connection. Its relay is the route's, and its token is the current one.
#[derive(Debug)]
pub(super) struct Session {
    transport: Transport,
    /// When the relay gave its first sign of life.
    first_heard_at: Option<Instant>,
    safety: Safety,
    safety_round_at: Instant,
    /// The safety pulls under way. They are counted apart, since they are dropped once the stream brings an update.
    safety_pulls: usize,
    /// The other side requests under way.
    other_requests: usize,
    /// When to ask for another token, while the present one lacks a channel or a label.
    scope_trades: Schedule,
    /// When to ask for another token, while other relays say that the present one was revoked.
    revocation_trades: Schedule,
    /// When to look for a relay that has the center. It is `None` unless this relay has lost the center.
    searches: Option<Schedule>,
    /// See [`Driver::is_reading_paused`].
    is_reading_paused: bool,
    /// Why the relay does not serve one of the channels. The edge leaves at the next safety round, so that the other
    /// channels are served meanwhile.
    deferred_fault: Option<Fault>,
    /// The relay's error that was last logged.
    last_logged: Option<LoggedError>,
}

/// The times of something that is tried with growing pauses.
#[derive(Debug)]
struct Schedule {
    next_at: Instant,
    backoff: Backoff,
}

impl Schedule {
    /// Returns whether a try is due. If so, it counts as made.
    fn take_turn(&mut self, now: Instant, random: &mut Rng) -> bool {
        let is_due = self.next_at <= now;
        if is_due {
            self.postpone(now, random);
        }
        is_due
    }

    fn postpone(&mut self, now: Instant, random: &mut Rng) {
        self.next_at = now + self.backoff.next_pause(random);
    }
}

#[derive(Debug, PartialEq)]
struct LoggedError {
    channel: Option<ChannelName>,
    code: String,
}

impl Session {
    pub(super) fn new(transport: Transport, settings: &Settings, now: Instant, random: &mut Rng) -> Self {
        Self {
            transport,
            first_heard_at: None,
            safety: Safety::new(settings.heartbeat, now),
            safety_round_at: now + roughly(settings.safety_pull_interval, random),
            safety_pulls: 0,
            other_requests: 0,
            scope_trades: Schedule { next_at: now, backoff: Backoff::REFUSED },
            revocation_trades: Schedule { next_at: now, backoff: Backoff::REFUSED },
            searches: None,
            is_reading_paused: false,
            deferred_fault: None,
            last_logged: None,
        }
    }

    pub(super) fn transport(&self) -> Transport {
        self.transport
    }

    pub(super) fn has_heard_relay(&self) -> bool {
        self.first_heard_at.is_some()
    }

    /// The time since the relay's first sign of life, if it has given one.
    pub(super) fn lasted(&self, now: Instant) -> Option<Duration> {
        self.first_heard_at.map(|first_heard_at| now.saturating_duration_since(first_heard_at))
    }

    /// `None` until the relay has given a sign of life.
    pub(super) fn safety_round_at(&self) -> Option<Instant> {
        self.has_heard_relay().then_some(self.safety_round_at)
    }

    pub(super) fn is_reading_paused(&self) -> bool {
        self.is_reading_paused
    }
}

impl Driver {
    pub(super) fn on_incoming(&mut self, incoming: Incoming, now: Instant) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if !session.has_heard_relay() {
            session.first_heard_at = Some(now);
            let relay = self.settings.relays[self.route.relay()].clone();
            let transport = session.transport;
            tracing::info!(%relay, %transport, "connected");
            self.actions.push_back(Action::ShowStatus(Status::Connected { relay, transport }));
        }
        match incoming {
            Incoming::Part => {
                session.safety.note_part();
                // The stream is bringing an update, and a pull would only fetch the same bytes beside it.
                if session.safety_pulls > 0 {
                    session.safety_pulls = 0;
                    self.actions.push_back(Action::CancelSafetyPulls);
                }
            }
            Incoming::Update(update) => self.on_update(update)?,
            Incoming::Current(channel) => {
                if self.is_observer() {
                    let messages = self.channels.take_current_as_observer(&channel, &mut self.actions)?;
                    self.send(messages);
                }
                self.channels.note_current(channel, &mut self.actions);
            }
            Incoming::PollEnded(channel) => {
                if let Some(from) = self.channels.position(&channel) {
                    self.actions.push_back(Action::Send(Outgoing::Poll(from)));
                }
            }
            Incoming::Message(ToEdge::Pong { versions }) => {
                let held = Version::sum(self.channels.allowed_positions().map(|position| position.version));
                session.safety.note_pong(versions, held);
            }
            Incoming::Message(ToEdge::Audit { channel, id }) => {
                self.actions.push_back(Action::Deliver { channel, delivery: Delivery::Audit(id) });
            }
            Incoming::Message(ToEdge::Error { channel, code, message }) => {
                self.on_error(channel, code, message, now)?;
            }
            Incoming::Message(_) | Incoming::Heartbeat => {}
        }
        Ok(())
    }

    fn on_update(&mut self, update: Update) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        session.safety.note_update();
        let messages = self.channels.receive(update, &self.tokens.current().update_key, &mut self.actions)?;
        self.send(messages);
        Ok(())
    }

    fn on_error(
        &mut self,
        channel: Option<ChannelName>,
        code: String,
        message: String,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let scope = ErrorScope::of(channel.as_ref(), self.channels.len());
        match Reaction::to_error(&code, scope) {
            Reaction::Leave => return Err(Fault::Refused { code, message }),
            Reaction::LeaveLater => {
                session.deferred_fault =
                    Some(Fault::Refused { code: code.clone(), message: message.clone() });
            }
            Reaction::TellApplication => {
                let Some(channel) = channel else { return Ok(()) };
                return self.on_channel_refused(channel, code, message);
            }
            Reaction::SeekFreshRelay if session.searches.is_none() && self.settings.relays.len() > 1 => {
                let mut searches = Schedule { next_at: now, backoff: Backoff::STALE_RELAY };
                // A notice without a channel comes ahead of the relay's content, which waits for the first search.
                session.is_reading_paused = channel.is_none();
                if !session.is_reading_paused {
                    searches.postpone(now, &mut self.random);
                }
                session.searches = Some(searches);
            }
            Reaction::SeekFreshRelay | Reaction::Stay => {}
        }
        // A long poll hears the same error with every response, and the log shows it once.
        let error = LoggedError { channel, code };
        if session.last_logged.as_ref() != Some(&error) {
            let channel = error.channel.as_ref().map(tracing::field::display);
            tracing::warn!(channel, code = ?error.code, "the relay says {message:?}");
            session.last_logged = Some(error);
        }
        Ok(())
    }

    fn on_channel_refused(
        &mut self,
        channel: ChannelName,
        code: String,
        message: String,
    ) -> Result<(), Fault> {
        if code == code::FORBIDDEN {
            self.channels.note_forbidden(&channel);
        }
        let refusal =
            Error::Refused { channel: channel.clone(), code: code.clone(), message: message.clone() };
        self.actions.push_back(Action::Deliver { channel, delivery: Delivery::Refusal(refusal) });
        // A connection that carries no channel is not worth its heartbeats.
        if self.channels.are_all_forbidden() { Err(Fault::Refused { code, message }) } else { Ok(()) }
    }

    pub(super) fn run_safety_round(&mut self, now: Instant) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if let Some(fault) = session.deferred_fault.take() {
            return Err(fault);
        }
        session.safety_round_at = now + roughly(self.settings.safety_pull_interval, &mut self.random);

        // An edge without channels is waiting for the labels that tell it which ones to follow.
        let wants_other_token = self.channels.is_any_forbidden() || self.channels.is_empty();
        let is_trade_due = wants_other_token && session.scope_trades.take_turn(now, &mut self.random);

        // If a side request is still under way the relay is slow, and more requests would not help.
        let is_idle = session.safety_pulls == 0 && session.other_requests == 0;
        if is_idle && session.safety.take_turn_for_requests(now) {
            if session.transport != Transport::LongPoll && session.safety.needs_pulls() {
                self.start_safety_pulls();
            }
            self.try_better_transports();
            let earlier_relays = self.route.relays_to_return_to().collect();
            self.find_fresh_relay(earlier_relays);
        }

        self.actions.push_back(Action::FindDamagedBlobs);
        let mut messages = self.channels.reminders();
        if is_trade_due {
            self.start_trade(self.route.relay(), self.tokens.current().clone());
            // The center forgets a refusal that is not repeated, and then could not tell the operator of it.
            messages.extend(self.channels.subscribe_forbidden(&mut self.actions));
        }
        self.send(messages);
        Ok(())
    }

    fn start_safety_pulls(&mut self) {
        let positions: Vec<_> = self.channels.allowed_positions().collect();
        for from in positions {
            self.request(SideRequest::SafetyPull(from));
        }
    }

    fn try_better_transports(&mut self) {
        let transports = self.settings.transports[..self.route.rank()].to_vec();
        let from = self.channels.allowed_positions().next();
        if let Some(from) = from
            && !transports.is_empty()
        {
            self.request(SideRequest::TryTransports { transports, from });
        }
    }

    /// When to look for a relay that has the center, if the connection's relay has lost it.
    pub(super) fn search_at(&self) -> Option<Instant> {
        Some(self.session.as_ref()?.searches.as_ref()?.next_at)
    }

    pub(super) fn search_for_fresh_relay(&mut self, now: Instant) {
        if let Some(Session { searches: Some(searches), .. }) = &mut self.session {
            searches.postpone(now, &mut self.random);
        }
        self.find_fresh_relay(self.route.relays_from_own().collect());
    }

    /// The edge moves only to a relay that has the center, so that a fleet stays in place while the center is down.
    fn find_fresh_relay(&mut self, relays: Vec<usize>) {
        let from = self.channels.allowed_positions().next();
        if let Some(from) = from
            && !relays.is_empty()
        {
            self.request(SideRequest::FindFreshRelay { relays, from });
        } else if let Some(session) = &mut self.session {
            session.is_reading_paused = false;
        }
    }

    pub(super) fn request(&mut self, request: SideRequest) {
        let Some(session) = &mut self.session else { return };
        match request {
            SideRequest::SafetyPull(_) => session.safety_pulls += 1,
            _ => session.other_requests += 1,
        }
        self.actions.push_back(Action::Request(request));
    }

    pub(super) fn on_finding(&mut self, finding: Finding, now: Instant) -> Result<(), Fault> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match finding {
            Finding::Pulled(_) => session.safety_pulls -= 1,
            _ => session.other_requests -= 1,
        }
        match finding {
            Finding::Pulled(Some(update)) => {
                // The stream may have delivered this version meanwhile.
                let position = self.channels.position(&update.channel);
                if position.is_some_and(|position| position.version < update.version) {
                    self.on_update(update)?;
                }
            }
            Finding::WorkingTransport(Some(rank)) => {
                self.route.move_to_rank(rank);
                self.connect(now);
            }
            Finding::FreshRelay(Some(relay)) if relay == self.route.relay() => {
                session.searches = None;
                session.last_logged = None;
                session.is_reading_paused = false;
            }
            Finding::FreshRelay(Some(relay)) => {
                self.route.move_to_relay(relay);
                self.connect(now);
            }
            Finding::FreshRelay(None) => session.is_reading_paused = false,
            // A relay that has lost the center hears of no revocation, and goes on serving the token. No relay that has
            // the center takes it, so the edge cannot move until it has traded it.
            Finding::TokenRevoked { relay } => {
                session.is_reading_paused = false;
                if session.revocation_trades.take_turn(now, &mut self.random) {
                    self.start_trade(relay, self.tokens.current().clone());
                }
            }
            Finding::Renewal(Ok(token)) => {
                tracing::info!("renewed the token");
                self.keep_token(token, now);
                // A connection ends when the token that opened it expires.
                self.connect(now);
            }
            Finding::Renewal(Err(fault)) => tracing::warn!("cannot renew the token yet: {fault}"),
            Finding::Pulled(None) | Finding::WorkingTransport(None) => {}
        }
        Ok(())
    }
}

/// `interval`, give or take a quarter, so that the edges of a fleet do not act together.
fn roughly(interval: Duration, random: &mut Rng) -> Duration {
    interval.mul_f64(0.75 + random.f64() / 2.0)
}
