//! One simulated edge: its connections, and what it does when they are ready.

use anyhow::{Result, bail};
use deltafan_core::Version;
use mio::Token;

use super::decoder::{self, Decoded, Decoder};
use super::dialer::Dialer;
use super::encoder::{Answer, Encoder, WriteBuffers};
use super::follower::{Follower, Heard};
use super::journal::Journal;
use super::orders::{Assignment, Dialect, Mode, OnPoison};
use super::verifier::Verifier;
use crate::clock::Moment;
use crate::mix::Transport;
use crate::wire::socket::{Peer, ReadBuffers, Socket};
use crate::wire::{http, websocket};

/// What the edges of a generator share.
pub(super) struct Shared {
    pub(super) assignment: Assignment,
    pub(super) dialer: Dialer,
    /// Indexed by [`Edge::verifier_index`].
    pub(super) verifiers: Vec<Verifier>,
    pub(super) journal: Journal,
    pub(super) read: ReadBuffers,
    pub(super) write: WriteBuffers,
}

/// Which of an edge's two connections a poll token names.
#[derive(Clone, Copy)]
pub(super) enum Line {
    Updates,
    /// Carries the POSTs of an edge that is not on a WebSocket.
    Answers,
}

impl Line {
    pub(super) fn of(Token(token): Token) -> (usize, Self) {
        (token / 2, if token % 2 == 0 { Self::Updates } else { Self::Answers })
    }

    fn token(self, index: usize) -> Token {
        Token(index * 2 + self as usize)
    }
}

struct Stream {
    socket: Socket,
    decoder: Decoder,
    /// Whether an answer may be sent: the stream is open, or no poll is outstanding.
    can_answer: bool,
}

struct AnswerLine {
    socket: Socket,
    in_flight: bool,
}

pub(super) struct Edge {
    index: usize,
    number: u32,
    transport: Transport,
    pub(super) server: usize,
    pub(super) mode: Mode,
    pub(super) follower: Follower,
    pub(super) exposed: bool,
    stream: Option<Stream>,
    answer_line: Option<Box<AnswerLine>>,
}

impl Edge {
    pub(super) fn new(index: usize, assignment: &Assignment) -> Self {
        let number = assignment.edges.start + index as u32;
        Self {
            index,
            number,
            transport: assignment.mix.transport_of(number),
            server: number as usize % assignment.servers.len(),
            mode: Mode::Active,
            follower: Follower::default(),
            exposed: false,
            stream: None,
            answer_line: None,
        }
    }

    pub(super) fn successor(&self, fleet_edges: u32, assignment: &Assignment) -> Self {
        Self { number: self.number + fleet_edges, ..Self::new(self.index, assignment) }
    }

    pub(super) fn is_in_tenth(&self, assignment: &Assignment) -> bool {
        (self.number as usize / assignment.servers.len()).is_multiple_of(10)
    }

    pub(super) fn is_connected(&self) -> bool {
        self.stream.is_some()
    }

    pub(super) fn is_behind(&self, goal: Version) -> bool {
        let Follower { subscribed, owes_answer, .. } = self.follower;
        self.mode == Mode::Active && (!subscribed || owes_answer || self.follower.version() < goal)
    }

    fn verifier_index(&self, assignment: &Assignment) -> usize {
        self.index % assignment.names.channels as usize
    }

    pub(super) fn connect(&mut self, shared: &mut Shared) -> Result<()> {
        let Shared { assignment, dialer, verifiers, write, .. } = shared;
        let server = &assignment.servers[self.server];
        let narrow = assignment.narrow_tenth && self.is_in_tenth(assignment);
        let mut socket = dialer.dial(server, Line::Updates.token(self.index), narrow)?;
        let subscription = self.follower.subscription(&verifiers[self.verifier_index(assignment)]);
        write.wire.clear();
        let mut encoder = Encoder { assignment, server, edge: self.number, buffers: write };
        match self.transport {
            Transport::WebSocket => encoder.upgrade()?,
            Transport::Sse => encoder.event_stream(&subscription)?,
            // The first poll does not wait, so its answer shows that the relay knows the edge.
            Transport::LongPoll => encoder.poll(&subscription, None, false)?,
        }
        socket.send(&write.wire)?;
        let decoder = Decoder::new(self.transport, assignment.dialect);
        self.stream = Some(Stream { socket, decoder, can_answer: false });
        Ok(())
    }

    pub(super) fn disconnect(&mut self) {
        (self.stream, self.answer_line) = (None, None);
        self.follower.disconnect();
    }

    /// Only for a WebSocket.
    pub(super) fn say_goodbye(&mut self, shared: &mut Shared) -> Result<()> {
        let Some(stream) = &mut self.stream else { bail!("not connected") };
        shared.write.wire.clear();
        websocket::write_as_client(&mut shared.write.wire, websocket::TEXT, br#"{"type":"goodbye"}"#);
        Ok(stream.socket.send(&shared.write.wire)?)
    }

    /// Reads what has come and answers it. After an error the caller must disconnect.
    pub(super) fn serve(&mut self, line: Line, hint: Peer, shared: &mut Shared) -> Result<()> {
        shared.write.wire.clear();
        match line {
            Line::Updates => self.read_updates(hint, shared)?,
            Line::Answers => self.read_receipt(hint, shared)?,
        }
        if self.mode == Mode::Offline {
            self.disconnect();
        }
        self.write(shared)
    }

    fn read_updates(&mut self, hint: Peer, shared: &mut Shared) -> Result<()> {
        let Shared { assignment, verifiers, journal, read, write, .. } = shared;
        let verifier = &mut verifiers[self.verifier_index(assignment)];
        let Self { stream: Some(stream), follower, mode, exposed, .. } = self else { return Ok(()) };
        let server = &assignment.servers[self.server];
        let mut encoder = Encoder { assignment, server, edge: self.number, buffers: write };
        let peer = stream.socket.receive(read, hint)?;
        let mut on_message = |follower: &mut Follower, verifier: &mut Verifier, message: &[u8]| {
            if *mode == Mode::Offline {
                return;
            }
            match follower.hear(message, verifier) {
                Ok(Heard::Update { before }) => {
                    let from = before.as_ref().map_or(Version::ZERO, |held| held.received.version);
                    journal.arrival(self.number % assignment.names.channels, from);
                    if follower.held.as_ref().is_some_and(|held| held.poisoned) {
                        *exposed = true;
                        journal.first_exposed_at.get_or_insert_with(Moment::now);
                        if assignment.on_poison == OnPoison::Crash {
                            (*mode, follower.held) = (Mode::Offline, before);
                        }
                    } else if *exposed {
                        journal.last_restored_at = Some(Moment::now());
                    }
                }
                Ok(Heard::Refusal(cause)) => journal.error(cause),
                Ok(Heard::Nothing) => {}
                Err(fault) => journal.fault(fault),
            }
        };
        let parsed_bytes = stream.decoder.decode(&read.input, &mut |decoded| match decoded {
            Decoded::Opened => {
                stream.can_answer = true;
                follower.subscribed = assignment.dialect == Dialect::Bare;
                if self.transport == Transport::WebSocket {
                    encoder.subscribe(follower.subscription(verifier));
                }
            }
            Decoded::NatsPong => follower.subscribed = true,
            Decoded::NatsPing => encoder.frame(websocket::BINARY, b"PONG\r\n"),
            Decoded::Ping(payload) => encoder.frame(websocket::PONG, payload),
            Decoded::Message(message) => on_message(follower, verifier, message),
            Decoded::PollEnded => (stream.can_answer, follower.subscribed) = (true, true),
        })?;
        stream.socket.keep(read, parsed_bytes);
        if peer == Peer::Closed {
            bail!("the server closed the connection");
        }
        Ok(())
    }

    /// Reads the response to a POSTed answer.
    fn read_receipt(&mut self, hint: Peer, shared: &mut Shared) -> Result<()> {
        let Some(line) = &mut self.answer_line else { return Ok(()) };
        // A server may close an idle connection at any time; the next answer opens another.
        let peer = match line.socket.receive(&mut shared.read, hint) {
            Err(_) if !line.in_flight => Peer::Closed,
            result => result?,
        };
        let mut parsed_bytes = 0;
        if line.in_flight
            && let Some(response) = http::parse_response(&shared.read.input)?
        {
            if response.status != 204 {
                return Err(decoder::refusal(response.status, &response.body));
            }
            (line.in_flight, parsed_bytes) = (false, response.size_bytes);
        }
        line.socket.keep(&mut shared.read, parsed_bytes);
        if peer == Peer::Closed {
            self.follower.owes_answer |= line.in_flight;
            self.answer_line = None;
        }
        Ok(())
    }

    /// Sends, in one write, the frames that reading produced and the answer that is owed.
    fn write(&mut self, shared: &mut Shared) -> Result<()> {
        let Shared { assignment, dialer, verifiers, write, .. } = shared;
        let verifier = &verifiers[self.verifier_index(assignment)];
        let Some(stream) = self.stream.as_mut().filter(|stream| stream.can_answer) else { return Ok(()) };
        let server = &assignment.servers[self.server];
        let mut encoder = Encoder { assignment, server, edge: self.number, buffers: write };
        let mut owed = self.follower.held.as_ref().filter(|_| self.follower.owes_answer).map(|held| {
            match (held.poisoned, assignment.on_poison) {
                (true, OnPoison::Reject) => Answer::Nack(held.received.version, 0),
                (true, OnPoison::RejectUniquely) => Answer::Nack(held.received.version, self.number),
                _ => Answer::Ack(held.received.version),
            }
        });
        match self.transport {
            Transport::WebSocket => {
                owed.take().map(|answer| encoder.answer_frame(&verifier.channel, answer)).transpose()?;
            }
            Transport::LongPoll => {
                let acked =
                    owed.take_if(|answer| matches!(answer, Answer::Ack(_))).map(|_| self.follower.version());
                encoder.poll(&self.follower.subscription(verifier), acked, true)?;
                stream.can_answer = false;
            }
            Transport::Sse => {}
        }
        if !encoder.buffers.wire.is_empty() {
            stream.socket.send(&encoder.buffers.wire)?;
        }
        if let Some(answer) = owed {
            let line = match &mut self.answer_line {
                // Answers are cumulative, so the newest alone is sent once this one is through.
                Some(line) if line.in_flight => return Ok(()),
                Some(line) => line,
                None => {
                    let socket = dialer.dial(server, Line::Answers.token(self.index), false)?;
                    self.answer_line.insert(Box::new(AnswerLine { socket, in_flight: false }))
                }
            };
            encoder.buffers.wire.clear();
            encoder.answer_request(&verifier.channel, answer)?;
            line.socket.send(&encoder.buffers.wire)?;
            line.in_flight = true;
        }
        self.follower.owes_answer = false;
        Ok(())
    }
}
