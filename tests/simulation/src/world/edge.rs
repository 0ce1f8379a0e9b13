//! An edge's process: the client's own state machines, with a simulated network in place of its driver.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use bytes::Bytes;
use deltafan_blobs::{FetchError, FetchedBlobs};
use deltafan_client::{
    Fault,
    machine::{Backoff, Effects, ErrorScope, Follower, Reaction, Route, poll},
};
use deltafan_core::{
    EdgeId, Position,
    pack::block::BlockName,
    protocol::{Answer, Assembler, FromEdge, Subscribe, ToEdge, Update},
};
use deltafan_relay::fanout::{Identity, Shard, SubscriberKind};

use super::{
    World,
    application::{Application, Disk, text},
    blobs::{Fetcher, tidy},
    name_of,
    network::{PipeId, Way},
    relay::{Process, Socket},
};
use crate::facts::{Channel, Edge, Fact, Habits, Presence};

/// The client's default, which decides how long a poll waits.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(40);
const SAFETY_PULL_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    WebSocket,
    /// Its answers go over HTTP, to any relay.
    Sse,
    Pull,
}

pub(super) struct EdgeNode {
    identity: Identity,
    pub(super) channel: Channel,
    pub(super) habits: Habits,
    transport: Transport,
    /// `None` while it is down.
    pub(super) process: Option<EdgeProcess>,
    /// It will not start again, unless a new machine gets its id.
    pub(super) is_gone: bool,
    pub(super) disk: Disk,
    /// The relay that has its stream or its latest poll, and the pipe that leads there.
    pub(super) relay: usize,
    pub(super) pipe: Option<PipeId>,
}

pub(super) struct EdgeProcess {
    /// Tells this process from the edge's earlier ones, whose timers are void.
    pub(super) life: u64,
    follower: Follower,
    route: Route,
    connection: Option<Connection>,
    /// The serial of the download that is running.
    download: Option<u64>,
    pub(super) application: Application,
}

/// A stream, or a series of polls, until its first fault.
struct Connection {
    serial: u64,
    first_heard_at: Option<Instant>,
    polled_at: Instant,
    seeks_fresh_relay: bool,
}

/// An edge's download, from whichever relay it uses at the time.
struct FromRelay {
    edge: Edge,
    serial: u64,
}

impl Fetcher for FromRelay {
    fn is_current(&self, world: &World) -> bool {
        world.edges[self.edge].process.as_ref().is_some_and(|process| process.download == Some(self.serial))
    }

    fn ask(&self, world: &mut World, name: BlockName) -> Result<Bytes, FetchError> {
        let relay = world.relay_behind_balancer(self.edge, world.stormy);
        world.block_from_relay(relay, name)
    }

    fn end(self, world: &mut World, outcome: Result<FetchedBlobs, FetchError>) {
        let Some(EdgeProcess { follower, download, .. }) = &mut world.edges[self.edge].process else {
            return;
        };
        *download = None;
        match follower.take_fetched(outcome) {
            Err(fault @ (Fault::Network(_) | Fault::Protocol(_))) => world.on_fault(self.edge, &fault),
            outcome => world.follow(self.edge, outcome),
        }
    }
}

impl EdgeNode {
    pub(super) fn id(&self) -> Option<&EdgeId> {
        self.identity.edge.as_ref()
    }

    /// `None` for an observer, whose answers go nowhere.
    fn answers_as(&self) -> Option<Identity> {
        self.id().map(|_| self.identity.clone())
    }

    fn connection(&mut self) -> Option<&mut Connection> {
        self.process.as_mut()?.connection.as_mut()
    }

    fn connection_serial(&self) -> Option<u64> {
        Some(self.process.as_ref()?.connection.as_ref()?.serial)
    }
}

impl World {
    pub(super) fn identity(&self, id: Option<&str>, label: &str) -> Identity {
        Identity {
            checks_expiry: true,
            instance: None,
            edge: id.map(|id| id.parse().expect("an id")),
            profile: deltafan_core::Profile { labels: label.parse().expect("a label"), ..Default::default() },
            key: self.key.update_key(),
            token: "fleet".parse().expect("an id"),
            token_is_bound: false,
        }
    }

    pub(super) fn add_edge(&mut self, channel: Channel, presence: Presence) {
        self.add_subscriber(channel, Some(format!("edge-{}", self.edges.len())), presence);
    }

    pub(super) fn add_observer(&mut self, channel: Channel) {
        self.add_subscriber(channel, None, Presence::Steady);
    }

    fn add_subscriber(&mut self, channel: Channel, id: Option<String>, presence: Presence) {
        let edge = self.edges.len();
        let label = if self.one_in(3) { "env=canary" } else { "env=prod" };
        let mut identity = self.identity(id.as_deref(), label);
        identity.profile.presence = match presence {
            Presence::Steady => deltafan_core::Presence::Steady,
            Presence::Intermittent => deltafan_core::Presence::Intermittent,
            Presence::Ephemeral => deltafan_core::Presence::Ephemeral,
        };
        let kind = self.random.u8(..6);
        let habits = Habits {
            presence,
            is_stock: kind == 0,
            at_most_once: kind == 1,
            max_attempts: (kind == 2).then_some(2),
            batch: if kind > 0 && self.one_in(3) { 4 } else { 1 },
        };
        identity.checks_expiry = !habits.is_stock;
        let transport = [Transport::WebSocket, Transport::Sse, Transport::Pull][self.random.usize(..3)];
        let disk = Disk::default();
        self.edges.push(EdgeNode {
            identity,
            channel,
            habits,
            transport,
            process: None,
            is_gone: false,
            disk,
            relay: 0,
            pipe: None,
        });
        self.note(Fact::Exists { edge, id, label: label.into(), channel, habits });
        self.note(Fact::Remark(format!("edge {edge} uses {transport:?}")));
        self.start_edge(edge);
    }

    pub(super) fn start_edge(&mut self, edge: Edge) {
        let (life, node) = (self.next_serial(), &mut self.edges[edge]);
        if node.process.is_some() || node.is_gone {
            return;
        }
        let application = Application::resume(node.channel, node.habits, &node.disk, self.random.fork());
        node.identity.instance = NonZeroU32::new(life as u32);
        let results = application.runner.as_ref().map(|runner| runner.results());
        node.process = Some(EdgeProcess {
            life,
            follower: Follower::resume(name_of(node.channel), &node.disk.checkpoint, results),
            route: Route::new(self.relays.len(), 1, self.random.fork()),
            connection: None,
            download: None,
            application,
        });
        self.note(Fact::Started { edge });
        let relay = self.random.usize(..self.relays.len());
        self.move_edge(edge, relay);
        self.remind_later(edge, life);
    }

    fn remind_later(&mut self, edge: Edge, life: u64) {
        self.at(self.now + SAFETY_PULL_INTERVAL, move |world| {
            let Some(process) = world.edges[edge].process.as_mut().filter(|own| own.life == life) else {
                return;
            };
            let reminder = process.follower.reminder();
            world.say(edge, reminder.into_iter().collect());
            world.remind_later(edge, life);
        });
    }

    /// Says goodbye, and hangs up once that has had time to leave.
    pub(super) fn stop_edge(&mut self, edge: Edge) {
        self.note(Fact::SaidGoodbye { edge });
        self.say(edge, vec![FromEdge::Goodbye { channel: Some(name_of(self.edges[edge].channel)) }]);
        let (pipe, relay) = (self.edges[edge].pipe.take(), self.edges[edge].relay);
        self.kill_edge(edge);
        pipe.into_iter()
            .for_each(|pipe| self.after(20..100, move |world| world.break_connection(edge, pipe, relay)));
    }

    pub(super) fn kill_edge(&mut self, edge: Edge) {
        self.edges[edge].process = None;
        self.hang_up(edge);
        self.note(Fact::Crashed { edge });
    }

    pub(super) fn move_edge(&mut self, edge: Edge, relay: usize) {
        let Some(process) = &mut self.edges[edge].process else { return };
        process.route.move_to_relay(relay);
        self.connect(edge);
    }

    fn connect(&mut self, edge: Edge) {
        self.hang_up(edge);
        let (serial, node) = (self.next_serial(), &mut self.edges[edge]);
        let Some(process) = &mut node.process else { return };
        process.connection =
            Some(Connection { serial, first_heard_at: None, polled_at: self.now, seeks_fresh_relay: false });
        node.relay = process.route.relay();
        let messages = process.follower.subscribe();
        self.follow(edge, Ok(messages.into()));
    }

    fn on_fault(&mut self, edge: Edge, fault: &Fault) {
        let Some(process) = &mut self.edges[edge].process else { return };
        let Some(connection) = process.connection.take() else { return };
        let pause = process.route.on_fault(fault, connection.first_heard_at.map(|at| self.now - at));
        let life = process.life;
        self.hang_up(edge);
        self.at(self.now + pause, move |world| {
            if world.edges[edge]
                .process
                .as_ref()
                .is_some_and(|own| own.life == life && own.connection.is_none())
            {
                world.connect(edge);
            }
        });
    }

    fn hang_up(&mut self, edge: Edge) {
        if let Some(pipe) = self.edges[edge].pipe.take() {
            self.break_connection(edge, pipe, self.edges[edge].relay);
        }
    }

    /// Each end notices in its own time. The relay may go on believing in the connection for a minute.
    pub(super) fn break_connection(&mut self, edge: Edge, pipe: PipeId, relay: usize) {
        if !self.cut(pipe) {
            return;
        }
        let relay_notices_ms = if self.stormy && self.one_in(3) { 1000..60_000 } else { 1..40 };
        self.after(relay_notices_ms, move |world| _ = world.close_socket(relay, pipe));
        if self.edges[edge].pipe == Some(pipe) {
            self.after(1..3000, move |world| {
                if world.edges[edge].pipe == Some(pipe) {
                    world.on_fault(edge, &Fault::Network("the connection broke".into()));
                }
            });
        }
    }

    /// Opens a stream or sends a pull, in place of the one before.
    fn request(&mut self, edge: Edge, relay: usize, from: Subscribe, kind: SubscriberKind) -> PipeId {
        self.hang_up(edge);
        let (pipe, node) = (self.open_pipe(), &mut self.edges[edge]);
        (node.pipe, node.relay) = (Some(pipe), relay);
        node.connection().into_iter().for_each(|connection| connection.polled_at = self.now);
        let identity = node.identity.clone();
        self.note(Fact::Remark(format!("edge {edge} subscribes to relay {relay} at {}", from.version)));
        self.send(pipe, Way::Up, move |world| {
            if !world.relays[relay].process.as_ref().is_some_and(|process| process.ready) {
                return world.break_connection(edge, pipe, relay);
            }
            world.note(Fact::Subscribed { edge });
            world.with_relay(relay, |process, now| {
                let shard = edge % process.shards.len();
                let id = process.shards[shard].connect(identity, kind);
                process.sockets.insert((shard, id), Socket { pipe, edge, kind, unread: 0 });
                process.shards[shard].subscribe(id, from, now);
            });
        });
        pipe
    }

    /// Starts the long poll that follows the pull on `pipe`. A balancer may send it to any relay.
    fn poll_at(&mut self, time: Instant, edge: Edge, pipe: PipeId) {
        self.at(time, move |world| {
            let node = &world.edges[edge];
            let process = node.process.as_ref().filter(|_| node.pipe == Some(pipe));
            let Some(from) = process.map(|process| process.follower.position()) else { return };
            let relay = world.relay_behind_balancer(edge, world.stormy);
            let pipe = world.request(edge, relay, from, SubscriberKind::AuditedPull);
            world.at(world.now + poll::wait(SILENCE_TIMEOUT), move |world| world.end_poll(edge, relay, pipe));
            world.poll_at(world.now + SILENCE_TIMEOUT, edge, pipe);
        });
    }

    /// The relay responds to a poll that has waited its time for nothing.
    fn end_poll(&mut self, edge: Edge, relay: usize, pipe: PipeId) {
        if self.close_socket(relay, pipe) {
            self.send(pipe, Way::Down, move |world| world.edge_hears(edge, pipe, &[], true));
        }
    }

    /// Returns whether the relay had a socket on `pipe`.
    fn close_socket(&mut self, relay: usize, pipe: PipeId) -> bool {
        let Some((shard, id)) = self.relays[relay].process.as_ref().and_then(|it| socket_on(it, pipe)) else {
            return false;
        };
        self.with_relay(relay, |process, now| {
            process.sockets.remove(&(shard, id));
            process.shards[shard].disconnect(id, now);
        });
        true
    }

    fn relay_behind_balancer(&mut self, edge: Edge, may_stray: bool) -> usize {
        if may_stray && self.one_in(3) {
            self.random.usize(..self.relays.len())
        } else {
            self.edges[edge].relay
        }
    }

    pub(super) fn edge_hears(&mut self, edge: Edge, pipe: PipeId, messages: &[Vec<u8>], ends_pull: bool) {
        let Some(connection) = self.edges[edge].connection() else { return };
        let is_new = connection.first_heard_at.is_none();
        connection.first_heard_at.get_or_insert(self.now);
        let took = self.now - connection.polled_at;
        if is_new && let Some(runner) = self.runner(edge) {
            runner.connected();
            self.work_at(self.now, edge);
        }
        let (mut assembler, mut ending) = (Assembler::default(), poll::Ending::Nothing);
        for json in messages {
            match ToEdge::parse(json).expect("a relay sends what an edge can read") {
                ToEdge::Update(part) => {
                    ending = poll::Ending::Delivered;
                    let whole = assembler.push(part).expect("the parts fit");
                    whole.into_iter().for_each(|update| self.on_update(edge, update));
                }
                ToEdge::Audit { id, .. } => {
                    ending = poll::Ending::Delivered;
                    self.audit_edge(edge, id);
                }
                ToEdge::Current { .. } if self.edges[edge].id().is_none() => {
                    if let Some(process) = &mut self.edges[edge].process {
                        let outcome = process.follower.take_current_as_observer();
                        self.follow(edge, outcome);
                    }
                }
                ToEdge::Error { channel, code, message } => {
                    self.on_error(edge, ErrorScope::of(channel.as_ref(), 1), code, message)
                }
                _ => {}
            }
        }
        if ends_pull {
            self.poll_at(self.now + ending.pause(took), edge, pipe);
        }
    }

    fn on_update(&mut self, edge: Edge, update: Update) {
        let Some(process) = &mut self.edges[edge].process else { return };
        let outcome = process.follower.receive(update, &self.key.update_key());
        self.follow(edge, outcome);
    }

    fn follow(&mut self, edge: Edge, outcome: Result<Effects, Fault>) {
        let Effects { received, messages, starts_over } = outcome
            .unwrap_or_else(|fault| panic!("edge {edge} cannot use what an honest relay sent: {fault}"));
        let (serial, store) = (self.next_serial(), self.edges[edge].disk.blobs.clone());
        if let Some((received, transfer)) = received {
            let content =
                received.content.iter().map(|(key, value)| (key.to_string(), text(value))).collect();
            self.note(Fact::Holds { edge, version: received.version.get(), content });
            self.hand_to_application(edge, received, transfer);
            tidy(&store);
        }
        self.say(edge, messages);
        let Some(EdgeProcess { follower, download, .. }) = &mut self.edges[edge].process else { return };
        match follower.wants().map(|(_, wants)| wants.to_vec()) {
            None => *download = None,
            Some(_) if download.is_some() && !starts_over => {}
            Some(wants) => {
                *download = Some(serial);
                self.fetch(FromRelay { edge, serial }, &store, &wants);
            }
        }
    }

    fn on_error(&mut self, edge: Edge, scope: ErrorScope, code: String, message: String) {
        self.note(Fact::Remark(format!("edge {edge} is told {code}")));
        let Some(connection) = self.edges[edge].connection() else { return };
        match Reaction::to_error(&code, scope) {
            Reaction::Leave | Reaction::LeaveLater => self.on_fault(edge, &Fault::Refused { code, message }),
            Reaction::SeekFreshRelay if !connection.seeks_fresh_relay => {
                connection.seeks_fresh_relay = true;
                self.seek_fresh_relay(edge, Backoff::STALE_RELAY);
            }
            _ => {}
        }
    }

    fn seek_fresh_relay(&mut self, edge: Edge, mut backoff: Backoff) {
        let (serial, pause) = (self.edges[edge].connection_serial(), backoff.next_pause(&mut self.random));
        self.at(self.now + pause, move |world| {
            let node = &world.edges[edge];
            let Some(process) = node.process.as_ref().filter(|_| node.connection_serial() == serial) else {
                return;
            };
            let is_fresh =
                |relay: &usize| world.relays[*relay].process.as_ref().is_some_and(|it| it.welcomed);
            let fresh = process.route.relays_from_own().find(is_fresh);
            match fresh {
                None => world.seek_fresh_relay(edge, backoff),
                Some(relay) if relay != process.route.relay() => world.move_edge(edge, relay),
                Some(_) => {
                    world.edges[edge].connection().into_iter().for_each(|it| it.seeks_fresh_relay = false)
                }
            }
        });
    }

    pub(super) fn answer(&mut self, edge: Edge, answer: Answer) {
        let messages = self.edges[edge].process.as_mut().map(|process| process.follower.answer(answer));
        self.say(edge, messages.unwrap_or_default());
    }

    /// Without a connection the messages are lost.
    pub(super) fn say(&mut self, edge: Edge, messages: Vec<FromEdge>) {
        let Some(serial) = self.edges[edge].connection_serial() else { return };
        for mut message in messages {
            match &mut message {
                FromEdge::Results { .. } if self.edges[edge].habits.is_stock => continue,
                FromEdge::Ack { results, .. } if self.edges[edge].habits.is_stock => *results = None,
                _ => {}
            }
            let EdgeNode { transport, relay, pipe, .. } = self.edges[edge];
            match (transport, pipe, message) {
                (Transport::WebSocket, Some(pipe), message) => self.send_frame(edge, pipe, message),
                (Transport::Pull, _, FromEdge::Subscribe(from)) => {
                    _ = self.request(edge, relay, from, SubscriberKind::Pull)
                }
                (_, _, FromEdge::Subscribe(from)) => {
                    _ = self.request(edge, relay, from, SubscriberKind::Stream)
                }
                (_, _, message) => self.post(edge, serial, message),
            }
        }
    }

    fn send_frame(&mut self, edge: Edge, pipe: PipeId, message: FromEdge) {
        let (relay, id) = (self.edges[edge].relay, self.edges[edge].answers_as());
        self.send(pipe, Way::Up, move |world| {
            world.with_relay(relay, |process, now| {
                let Some((shard, subscriber)) = socket_on(process, pipe) else { return };
                let shard = &mut process.shards[shard];
                match (message, id) {
                    (FromEdge::Subscribe(subscribe), _) => shard.subscribe(subscriber, subscribe, now),
                    (FromEdge::Goodbye { .. }, _) => _ = shard.goodbye_on(subscriber, None, now),
                    (message, Some(id)) => _ = hear(shard, &id, message, now),
                    (_, None) => {}
                }
            });
        });
    }

    /// Sends an answer over HTTP. It may land on any relay, and it or its response may be lost.
    fn post(&mut self, edge: Edge, serial: u64, message: FromEdge) {
        let Some(id) = self.edges[edge].answers_as() else { return };
        let (relay, latency_ms) = (self.relay_behind_balancer(edge, true), self.latency_ms());
        self.after(latency_ms, move |world| {
            let mut heard = false;
            if !(world.stormy && world.one_in(12)) {
                world.with_relay(relay, |process, now| {
                    let shard = edge % process.shards.len();
                    heard = process.ready && hear(&mut process.shards[shard], &id, message, now);
                });
            }
            world.note(Fact::Remark(format!("edge {edge} posts to relay {relay}, heard: {heard}")));
            if !heard || (world.stormy && world.one_in(12)) {
                world.after(1..3000, move |world| {
                    if world.edges[edge].connection_serial() == Some(serial) {
                        world.on_fault(edge, &Fault::Silent);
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
fn hear(shard: &mut Shard, edge: &Identity, message: FromEdge, now: Instant) -> bool {
    match message {
        FromEdge::Goodbye { channel: Some(channel) } => shard.goodbye(edge, &channel, now),
        FromEdge::Report { channel, id, version, digest } => {
            shard.audited(edge, &channel, id, Position { version, digest }, now)
        }
        FromEdge::Receiving { channel } => shard.still_receiving(edge, &channel, now),
        other => {
            other.into_answer().map_or(Ok(()), |(channel, answer)| shard.answer(edge, &channel, answer, now))
        }
    }
    .is_ok()
}
