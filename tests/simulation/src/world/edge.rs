//! An edge: the product's replica and cursor, under an application that may refuse and may crash.

use deltafan_core::{
    Digest, EdgeId, Position, Replica, Version,
    cursor::{Cursor, Due},
    protocol::{Answer, FromEdge, Joiner, Subscribe, ToEdge, code},
    replica::{Received, Step},
};
use deltafan_relay::fanout::{Identity, SubscriberKind};

use super::{
    MESSAGES, World, name_of,
    network::{PipeId, Way},
    relay::{Process, Socket},
};
use crate::facts::{Channel, Edge, Fact, MARKER_KEY};

const LONG_POLL_MS: u64 = 55_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transport {
    WebSocket,
    /// Its answers go over HTTP, to any relay.
    Sse,
    Pull,
}

pub(super) struct EdgeNode {
    identity: Identity,
    pub(super) channel: Channel,
    pub(super) transport: Transport,
    /// `None` while it is down.
    replica: Option<Replica>,
    life: u64,
    applying: bool,
    /// The relay that it uses, and its connection there.
    pub(super) relay: usize,
    pub(super) pipe: Option<PipeId>,
    pub(super) disk: Disk,
}

#[derive(Default)]
pub(super) struct Disk {
    received: Option<Received>,
    applied: Option<Position>,
    /// Kept so that a nack can still be taken back after a restart.
    nack: Option<Answer>,
    cursor: Cursor,
    /// Someone has edited what it applied.
    pub(super) drifted: bool,
}

impl EdgeNode {
    pub(super) fn id(&self) -> Option<&EdgeId> {
        self.identity.edge.as_ref()
    }
}

impl World {
    pub(super) fn add_edge(&mut self, channel: Channel, observer: bool) {
        let edge = self.edges.len();
        let (id, label) = (
            (!observer).then(|| format!("edge-{edge}")),
            if self.one_in(3) { "env=canary" } else { "env=prod" },
        );
        let identity = Identity {
            edge: id.as_ref().map(|id| id.parse().expect("an id")),
            labels: label.parse().expect("a label"),
            key: self.key.update_key(),
            token: "fleet".parse().expect("an id"),
            token_is_bound: false,
        };
        let transport = [Transport::WebSocket, Transport::Sse, Transport::Pull][self.random.usize(..3)];
        let disk = Disk::default();
        self.edges.push(EdgeNode {
            identity,
            channel,
            transport,
            replica: None,
            life: 0,
            applying: false,
            relay: 0,
            pipe: None,
            disk,
        });
        self.note(Fact::Exists { edge, id, label: label.into(), channel });
        self.note(Fact::Remark(format!("edge {edge} uses {transport:?}")));
        self.start_edge(edge);
    }

    pub(super) fn start_edge(&mut self, edge: Edge) {
        let node = &mut self.edges[edge];
        if node.replica.is_none() {
            let replica =
                node.replica.insert(Replica::new(name_of(node.channel), node.disk.received.clone()));
            node.disk.nack.iter().for_each(|nack| drop(replica.answer(nack.clone())));
            (node.life, node.applying) = (node.life + 1, false);
            self.apply_soon(edge);
            self.connect(edge, true);
        }
    }

    pub(super) fn kill_edge(&mut self, edge: Edge) {
        self.edges[edge].replica = None;
        self.hang_up(edge);
    }

    fn hang_up(&mut self, edge: Edge) {
        if let Some(pipe) = self.edges[edge].pipe.take() {
            self.break_connection(edge, pipe, self.edges[edge].relay);
        }
    }

    /// The relay may go on believing in the connection for up to a minute.
    pub(super) fn break_connection(&mut self, edge: Edge, pipe: PipeId, relay: usize) {
        if !self.cut(pipe) {
            return;
        }
        let relay_notices_ms = if self.stormy && self.one_in(3) { 1000..60_000 } else { 1..40 };
        self.after(relay_notices_ms, move |world| {
            world.with_relay(relay, |process, now| {
                if let Some((shard, id)) = socket_on(process, pipe) {
                    process.sockets.remove(&(shard, id));
                    process.shards[shard].disconnect(id, now);
                }
            });
        });
        self.after(100..3000, move |world| world.reconnect(edge, pipe));
    }

    fn reconnect(&mut self, edge: Edge, pipe: PipeId) {
        if self.edges[edge].pipe == Some(pipe) {
            self.connect(edge, true);
        }
    }

    fn poll_again(&mut self, edge: Edge, pipe: PipeId) {
        if self.edges[edge].pipe == Some(pipe) {
            self.connect_with(edge, false, Replica::position);
        }
    }

    pub(super) fn connect(&mut self, edge: Edge, anywhere: bool) {
        self.connect_with(edge, anywhere, Replica::subscription);
    }

    fn connect_with(&mut self, edge: Edge, anywhere: bool, from: fn(&Replica) -> Subscribe) {
        self.hang_up(edge);
        let Some(subscribe) = self.edges[edge].replica.as_ref().map(from) else { return };
        let (pipe, other) = (self.open_pipe(), self.random.usize(..self.relays.len()));
        let node = &mut self.edges[edge];
        (node.pipe, node.relay) = (Some(pipe), if anywhere { other } else { node.relay });
        let (relay, identity) = (node.relay, node.identity.clone());
        let stay =
            if node.transport == Transport::Pull { SubscriberKind::Pull } else { SubscriberKind::Stream };
        self.note(Fact::Remark(format!("edge {edge} subscribes to relay {relay} at {}", subscribe.version)));
        self.send(pipe, Way::Up, move |world| {
            if !world.relays[relay].process.as_ref().is_some_and(|process| process.ready) {
                return world.break_connection(edge, pipe, relay);
            }
            world.with_relay(relay, |process, now| {
                let shard = edge % process.shards.len();
                let id = process.shards[shard].connect(identity, stay);
                process.sockets.insert((shard, id), Socket { pipe, edge, stay, unread: 0 });
                process.shards[shard].subscribe(id, subscribe, now);
            });
        });
        if stay == SubscriberKind::Pull {
            self.after(LONG_POLL_MS..LONG_POLL_MS + 1, move |world| world.poll_again(edge, pipe));
        }
        self.repeat_answers(edge);
    }

    pub(super) fn edge_hears(&mut self, edge: Edge, pipe: PipeId, messages: &[Vec<u8>], ends_pull: bool) {
        let (mut joiner, mut pause_ms) = (Joiner::default(), 0..20);
        for json in messages {
            match serde_json::from_slice(json).expect("a relay sends what an edge can read") {
                ToEdge::Update(part) => {
                    let (key, whole) = (self.key.update_key(), joiner.push(part).expect("the parts fit"));
                    let step = self.edges[edge]
                        .replica
                        .as_mut()
                        .zip(whole)
                        .map(|(replica, update)| replica.receive(update, &key));
                    step.into_iter().for_each(|step| self.take_step(edge, step));
                }
                ToEdge::Audit { channel, id } => {
                    let Disk { applied, drifted, .. } = self.edges[edge].disk;
                    let Position { version, digest } = applied.unwrap_or_default();
                    let digest = if drifted { Digest::from_bytes([0; 32]) } else { digest };
                    self.say(edge, FromEdge::Report { channel, id, version, digest });
                }
                ToEdge::Error { code, .. } => {
                    self.note(Fact::Remark(format!("edge {edge} is told {code}")));
                    pause_ms = 1000..4000;
                    if code == code::SUPERSEDED || (code == code::STALE && self.one_in(3)) {
                        self.after(500..3000, move |world| world.reconnect(edge, pipe));
                    }
                }
                _ => {}
            }
        }
        if ends_pull {
            let anywhere = self.stormy && self.one_in(4);
            self.after(pause_ms, move |world| {
                if anywhere { world.reconnect(edge, pipe) } else { world.poll_again(edge, pipe) }
            });
        }
    }

    fn take_step(&mut self, edge: Edge, step: Step) {
        let node = &mut self.edges[edge];
        match step {
            Step::Repeat => self.repeat_answers(edge),
            Step::Resubscribe => {
                let subscribe = node.replica.as_ref().map(Replica::subscription);
                subscribe.into_iter().for_each(|subscribe| self.say(edge, FromEdge::Subscribe(subscribe)));
                self.repeat_answers(edge);
            }
            Step::Forged | Step::UnsignedEmpty => {
                panic!("a relay sent edge {edge} an update that the center did not sign")
            }
            Step::Apply { snapshot, .. } => {
                node.disk.received = node.replica.as_ref().and_then(Replica::received).cloned();
                let Some(Received { version, content, .. }) = node.disk.received.clone() else { return };
                if snapshot && std::mem::take(&mut node.disk.drifted) {
                    self.note(Fact::Happened("repaired"));
                }
                let content = content.iter().map(|(key, value)| (key.to_string(), text(value))).collect();
                self.note(Fact::Holds { edge, version: version.get(), content });
                self.apply_soon(edge);
            }
        }
    }

    fn apply_soon(&mut self, edge: Edge) {
        if std::mem::replace(&mut self.edges[edge].applying, true) {
            return;
        }
        let (life, latency_ms) = (self.edges[edge].life, self.latency_ms());
        self.after(latency_ms, move |world| {
            let node = &mut world.edges[edge];
            if node.life == life && node.replica.is_some() {
                node.applying = false;
                node.disk.received.clone().into_iter().for_each(|received| world.apply(edge, &received));
            }
        });
    }

    /// A marker that ends in `!` is refused by every edge, and one in `?` by every other.
    fn apply(&mut self, edge: Edge, received: &Received) {
        let Received { version, content, .. } = received;
        let marker = content.get(MARKER_KEY).map(|marker| text(marker)).unwrap_or_default();
        let refused = marker.ends_with('!') || (marker.ends_with('?') && edge % 2 == 1);
        if refused || (self.edges[edge].channel == MESSAGES && !self.run_messages(edge, received)) {
            return self.answer(edge, Answer::Nack { version: *version, reason: "it does not load".into() });
        }
        self.edges[edge].disk.applied = Some(Position { version: *version, digest: content.digest() });
        self.answer(edge, Answer::Ack { version: *version, result: None });
    }

    /// Returns false if one failed; it is then tried again.
    fn run_messages(&mut self, edge: Edge, received: &Received) -> bool {
        while let Some(due) = self.edges[edge].disk.cursor.next_due(&received.content) {
            if self.stormy && self.one_in(6) {
                self.after(500..2000, move |world| world.apply_soon(edge));
                return false;
            }
            self.edges[edge].disk.cursor.advance(&due);
            self.note(match due {
                Due::Message { number, body } => Fact::Ran { edge, number, body: text(&body) },
                Due::Missed { count, .. } => Fact::Missed { edge, count },
            });
        }
        true
    }

    fn answer(&mut self, edge: Edge, answer: Answer) {
        let version = Version::get(answer.version());
        if matches!(answer, Answer::Nack { .. }) {
            self.edges[edge].disk.nack = Some(answer.clone());
            self.note(Fact::Nacked { edge, version });
        } else {
            self.note(Fact::Acked { edge, version });
        }
        let messages = self.edges[edge].replica.as_mut().map(|replica| replica.answer(answer));
        messages.into_iter().flatten().for_each(|message| self.say(edge, message));
    }

    fn repeat_answers(&mut self, edge: Edge) {
        let messages = self.edges[edge].replica.as_ref().map(Replica::last_answers);
        messages.into_iter().flatten().for_each(|message| self.say(edge, message));
    }

    fn say(&mut self, edge: Edge, message: FromEdge) {
        let EdgeNode { transport, relay, pipe, .. } = self.edges[edge];
        let id = self.edges[edge].id().map(|_| self.edges[edge].identity.clone());
        match (transport, pipe, message) {
            (Transport::WebSocket, Some(pipe), message) => self.send(pipe, Way::Up, move |world| {
                world.with_relay(relay, |process, now| {
                    let Some((shard, subscriber)) = socket_on(process, pipe) else { return };
                    let shard = &mut process.shards[shard];
                    match (message, id) {
                        (FromEdge::Subscribe(subscribe), _) => shard.subscribe(subscriber, subscribe, now),
                        (message, Some(id)) => _ = hear(shard, &id, message, now),
                        (_, None) => {}
                    }
                });
            }),
            (Transport::WebSocket, None, _) => {}
            (_, _, FromEdge::Subscribe(_)) => self.connect(edge, false),
            (_, _, message) => id.into_iter().for_each(|id| self.post(edge, id, message.clone())),
        }
    }

    /// An answer over HTTP, which may land anywhere, be lost, or arrive twice.
    fn post(&mut self, edge: Edge, id: Identity, message: FromEdge) {
        let relay =
            if self.one_in(3) { self.random.usize(..self.relays.len()) } else { self.edges[edge].relay };
        let (life, latency_ms) = (self.edges[edge].life, self.latency_ms());
        self.after(latency_ms, move |world| {
            let mut heard = false;
            if !(world.stormy && world.one_in(8)) {
                world.with_relay(relay, |process, now| {
                    let shard = edge % process.shards.len();
                    heard = process.ready && hear(&mut process.shards[shard], &id, message.clone(), now);
                });
            }
            if !heard || (world.stormy && world.one_in(8)) {
                world.after(500..3000, move |world| {
                    let node = &world.edges[edge];
                    if node.life == life
                        && node.replica.as_ref().is_some_and(|own| own.last_answers().contains(&message))
                    {
                        world.post(edge, id, message);
                    }
                });
            }
        });
    }
}

fn socket_on(process: &Process, pipe: PipeId) -> Option<(usize, usize)> {
    process.sockets.iter().find_map(|(place, socket)| (socket.pipe == pipe).then_some(*place))
}

/// Returns whether the shard took it.
fn hear(
    shard: &mut deltafan_relay::fanout::Shard,
    edge: &Identity,
    message: FromEdge,
    now: std::time::Instant,
) -> bool {
    match message {
        FromEdge::Ack { channel, version, result } => {
            shard.answer(edge, &channel, Answer::Ack { version, result }, now)
        }
        FromEdge::Nack { channel, version, reason } => {
            shard.answer(edge, &channel, Answer::Nack { version, reason }, now)
        }
        FromEdge::Report { channel, id, version, digest } => {
            shard.audited(edge, &channel, id, Position { version, digest }, now)
        }
        _ => Ok(()),
    }
    .is_ok()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
