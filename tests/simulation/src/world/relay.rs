//! A relay's replication and shards, with a disk that is written behind.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use deltafan_blobs::{BlobStores, FetchError, FetchedBlobs};
use deltafan_core::{
    Changes, ChannelName, Region,
    cursor::message_number,
    pack::block::BlockName,
    protocol::{write_binary_parts, write_parts},
};
use deltafan_link::{Down, Hello, Trust, Up};
use deltafan_relay::{
    Limit,
    fanout::{Delivery, Shard, ShardSettings, SubscriberId, SubscriberKind},
    replication::{
        ChannelView, HistoryLimits, Job, Output, ParentSettings, Replication, ReplicationSettings,
    },
};

use super::{
    Alarm, STATE, World,
    application::text,
    blobs::{Fetcher, tidy},
    links::Above,
    network::{PipeId, Way},
};
use crate::facts::{Edge, Fact, MARKER_KEY, region_of};

/// How many messages a connection's buffers hold before the shard must wait.
const SOCKET_ROOM: usize = 2;
const DISK_DELAY_MS: u64 = 300;

pub(super) struct RelayNode {
    pub(super) hello: Hello,
    /// The preferred first.
    pub(super) addresses: Vec<Above>,
    pub(super) history_versions: usize,
    pub(super) process: Option<Process>,
    life: u64,
    /// `None` until the relay has first reached the center.
    pub(super) disk: Option<BTreeMap<ChannelName, Arc<ChannelView>>>,
    pub(super) blobs: Arc<BlobStores>,
    pub(super) cut_off_until: Option<Instant>,
}

pub(super) struct Process {
    pub(super) replication: Replication,
    pub(super) shards: Vec<Shard>,
    pub(super) link: Option<PipeId>,
    /// A link that has yet to be welcomed, and the index of its address.
    pub(super) dialing: Option<(PipeId, usize)>,
    /// Changes whenever a link begins or ends, which drops the jobs under way.
    pub(super) epoch: u64,
    pub(super) children: BTreeSet<PipeId>,
    /// Its link leads to the center.
    pub(super) welcomed: bool,
    pub(super) ready: bool,
    pub(super) sockets: BTreeMap<(usize, SubscriberId), Socket>,
    /// The serial of each channel's newest download.
    downloads: BTreeMap<ChannelName, u64>,
    /// How far ahead the center's clock was when this process last had a way to it.
    pub(super) clock_ahead_ms: Option<i64>,
    /// Whether it serves the channel of keys without a token.
    is_public: bool,
    /// When it last took a transfer of the message channel.
    messages_kept_at: Instant,
    alarm: Alarm,
}

pub(super) struct Socket {
    pub(super) pipe: PipeId,
    pub(super) edge: Edge,
    pub(super) kind: SubscriberKind,
    pub(super) unread: usize,
}

/// A relay's download, over the link that it began on.
struct FromCenter {
    relay: usize,
    link: PipeId,
    channel: ChannelName,
    serial: u64,
}

impl Fetcher for FromCenter {
    fn is_current(&self, world: &World) -> bool {
        world.relays[self.relay]
            .process
            .as_ref()
            .is_some_and(|it| it.downloads.get(&self.channel) == Some(&self.serial))
    }

    fn ask(&self, world: &mut World, name: BlockName) -> Result<Bytes, FetchError> {
        if !world.is_open(self.link) {
            return Err(FetchError::Unreachable("the link broke".into()));
        }
        world.block_from(world.ends[&self.link].1, &self.channel, name)
    }

    fn end(self, world: &mut World, outcome: Result<FetchedBlobs, FetchError>) {
        world.with_relay(self.relay, |process, now| {
            process.replication.handle_downloaded(&self.channel, outcome, now)
        });
    }
}

/// A message that a relay sent or heard.
#[derive(Debug, PartialEq)]
pub(super) enum LinkMessage {
    Up(Up),
    Down(Down),
}

impl RelayNode {
    pub(super) fn new(number: usize, random: &mut fastrand::Rng) -> Self {
        let hello = Hello {
            joining: Default::default(),
            token: String::new(),
            name: format!("relay-{number}").parse().expect("a name"),
            region: region_of(number).parse().expect("a region"),
            release: String::new(),
            features: Default::default(),
            shards: random.u32(1..=2),
            warm: if random.bool() { vec!["*".parse().expect("a pattern")] } else { Vec::new() },
        };
        Self {
            hello,
            addresses: vec![None],
            history_versions: [0, 2, 64][random.usize(..3)],
            process: None,
            life: 0,
            disk: None,
            blobs: Arc::default(),
            cut_off_until: None,
        }
    }

    pub(super) fn shards(&self) -> usize {
        self.hello.shards as usize
    }

    fn region(&self) -> &Region {
        &self.hello.region
    }
}

impl World {
    pub(super) fn start_relay(&mut self, relay: usize) {
        let (epoch, node, now) = (self.next_serial(), &mut self.relays[relay], self.now);
        if node.process.is_some() {
            return;
        }
        let history = HistoryLimits { versions: node.history_versions, size_bytes: 1 << 20 };
        let settings = ReplicationSettings {
            warm: node.hello.warm.clone(),
            keep_unused: Duration::from_secs(20),
            history,
            parent: Some(ParentSettings {
                name: node.hello.name.clone(),
                packs: Arc::clone(&node.blobs),
                max_channels: 64,
            }),
        };
        let keys = Vec::from_iter(node.disk.as_ref().map(|_| self.key.update_key()));
        let views = node.disk.iter().flat_map(|disk| disk.values().cloned());
        let shard = |shard| {
            let region = node.region().clone();
            Shard::new(ShardSettings {
                shard,
                region,
                max_subscriptions: 64,
                max_channels: Limit { overall: 64, per_token: 64 },
                max_slots: Limit { overall: 64, per_token: 64 },
            })
        };
        node.process = Some(Process {
            replication: Replication::new(settings, Trust { keys, ..Trust::default() }, views, now),
            shards: (0..node.hello.shards).map(shard).collect(),
            link: None,
            dialing: None,
            epoch,
            children: BTreeSet::new(),
            welcomed: false,
            ready: node.disk.is_some(),
            sockets: BTreeMap::new(),
            downloads: BTreeMap::new(),
            clock_ahead_ms: None,
            is_public: false,
            messages_kept_at: self.now,
            alarm: Alarm::default(),
        });
        node.life += 1;
        self.note(Fact::Remark(format!("relay {relay} starts")));
        self.wake_relay(relay);
        self.dial(relay, 0);
    }

    pub(super) fn kill_relay(&mut self, relay: usize) {
        let Some(process) = self.relays[relay].process.take() else { return };
        self.note(Fact::RelayCrashed { relay });
        let links = process.link.into_iter().chain(process.dialing.map(|(link, _)| link));
        links.chain(process.children).for_each(|link| self.break_link(link));
        process
            .sockets
            .into_values()
            .for_each(|socket| self.break_connection(socket.edge, socket.pipe, relay));
    }

    /// Gives the relay an event, and carries out all that follows from it.
    pub(super) fn with_relay(&mut self, relay: usize, event: impl FnOnce(&mut Process, Instant)) {
        let now = self.now;
        let Some(mut process) = self.relays[relay].process.take() else { return };
        if process.welcomed && process.link.is_some_and(|link| self.is_open(link)) {
            process.clock_ahead_ms = Some(self.center.clock_ahead_ms);
        }
        if let Some(ahead_ms) = process.clock_ahead_ms {
            for shard in &mut process.shards {
                shard.set_center_time(self.wall_ms(ahead_ms), now);
            }
        }
        event(&mut process, now);
        process.replication.handle_timeout(now);
        loop {
            while let Some(output) = process.replication.poll_output() {
                self.carry_out_for(relay, &mut process, output);
            }
            let sweeps: Vec<_> =
                (0..process.shards.len()).map(|shard| self.sweep(relay, &mut process, shard)).collect();
            if !sweeps.contains(&true) {
                break;
            }
        }
        let deadline = process
            .shards
            .iter()
            .filter_map(Shard::next_deadline)
            .chain(process.replication.next_deadline())
            .min();
        if let Some(time) = process.alarm.reset(deadline, now) {
            self.at(time, move |world| world.wake_relay(relay));
        }
        self.relays[relay].process = Some(process);
    }

    fn wake_relay(&mut self, relay: usize) {
        self.with_relay(relay, |_, _| {});
    }

    fn carry_out_for(&mut self, relay: usize, process: &mut Process, output: Output) {
        match output {
            Output::Send(message) => {
                process.link.into_iter().for_each(|link| self.relay_sends(link, message.clone()))
            }
            Output::Pass(child, message) => self.send_down(child as usize, *message),
            Output::Dismiss(child, reason) => {
                if reason.contains("a loop") {
                    self.note(Fact::Happened("loop refused"));
                }
                process.children.remove(&(child as usize));
                self.break_link(child as usize);
            }
            Output::Tell(wanted, event) => {
                let shards = (0..)
                    .zip(&mut process.shards)
                    .filter(|(number, _)| wanted.is_none_or(|own| own == *number));
                shards.for_each(|(_, shard)| shard.handle_event(event.clone(), self.now));
            }
            Output::Run(job) => self.run_relay_job(relay, process, job),
            Output::Download(channel, wants) => {
                let (serial, store) = (self.next_serial(), self.relays[relay].blobs.of(&channel));
                process.downloads.insert(channel.clone(), serial);
                let Some(link) = process.link else { return };
                self.fetch(FromCenter { relay, link, channel, serial }, &store, &wants);
            }
            Output::StopDownload(channel) => drop(process.downloads.remove(&channel)),
            Output::Keep(view) => {
                if view.channel.as_str() != STATE {
                    process.messages_kept_at = self.now;
                } else if view.public != process.is_public {
                    process.is_public = view.public;
                    self.note(Fact::RelayChanged {
                        relay,
                        is_public: view.public,
                        settings_at: view.settings_at,
                    });
                }
                self.relays[relay].blobs.get(&view.channel).inspect(|store| tidy(store));
                // The real cache holds the stable version and nothing else.
                let mut stored = ChannelView::empty(view.channel.clone());
                (stored.stable, stored.erased_below) = (view.stable.clone(), view.erased_below);
                self.write_disk(relay, move |disk| match stored.stable {
                    Some(_) => drop(disk.insert(stored.channel.clone(), Arc::new(stored))),
                    None => drop(disk.remove(&stored.channel)),
                });
            }
            Output::Discard(channel) => {
                process.downloads.remove(&channel);
                self.write_disk(relay, move |disk| drop(disk.remove(&channel)));
            }
            Output::Trust(_) | Output::Revoked(_) => self.write_disk(relay, |_| {}),
            Output::Refused(channel, cause) => {
                self.note(Fact::Remark(format!("relay {relay} refuses {channel}: {cause}")))
            }
            Output::Reply(request, reply) => self.located(request, *reply),
            Output::Diverged(_) | Output::HoldsAllPublic => {}
        }
    }

    fn run_relay_job(&mut self, relay: usize, process: &mut Process, job: Job) {
        if self.random.bool() {
            return process.replication.handle_done(job.run(), self.now);
        }
        let (epoch, latency_ms) = (process.epoch, self.latency_ms());
        self.after(latency_ms, move |world| {
            if world.relays[relay].process.as_ref().is_some_and(|process| process.epoch == epoch) {
                world.with_relay(relay, |process, now| process.replication.handle_done(job.run(), now));
            }
        });
    }

    fn write_disk(
        &mut self,
        relay: usize,
        write: impl FnOnce(&mut BTreeMap<ChannelName, Arc<ChannelView>>) + 'static,
    ) {
        let life = self.relays[relay].life;
        self.after(DISK_DELAY_MS..DISK_DELAY_MS + 1, move |world| {
            let node = &mut world.relays[relay];
            if node.life == life && node.process.is_some() {
                write(node.disk.get_or_insert_default());
            }
        });
    }

    /// Returns whether replication may have more to say.
    fn sweep(&mut self, relay: usize, process: &mut Process, number: usize) -> bool {
        let shard = &mut process.shards[number];
        shard.handle_timeout(self.now);
        while let Some(id) = shard.next_ready() {
            while let Some(socket) =
                process.sockets.get_mut(&(number, id)).filter(|socket| socket.unread < SOCKET_ROOM)
                && let Some(delivery) = shard.next_delivery(id, self.now)
            {
                let (edge, pipe, linked) = (socket.edge, socket.pipe, process.welcomed);
                let ends = match socket.kind {
                    SubscriberKind::Stream => false,
                    // The client's first pull does not wait, so it ends whatever the relay has.
                    SubscriberKind::Pull => true,
                    SubscriberKind::AuditedPull => delivery.ends_pull(),
                };
                socket.unread += 1;
                shard.set_receiving(id, socket.unread == SOCKET_ROOM);
                if let Delivery::Update(difference) = &delivery
                    && self.edges[edge].habits.is_stock
                {
                    let keys = difference.to.content.iter();
                    let numbers = keys.filter_map(|(key, _)| message_number(key)).collect();
                    let age_ms = linked.then(|| (self.now - process.messages_kept_at).as_millis() as u64);
                    self.note(Fact::Offered { edge, numbers, age_ms, ahead_ms: process.clock_ahead_ms });
                }
                let messages = self.encode(delivery, edge, relay, linked);
                self.send(pipe, Way::Down, move |world| {
                    world.socket_drains(relay, (number, id), pipe);
                    world.edge_hears(edge, pipe, &messages, ends);
                });
                if ends {
                    process.sockets.remove(&(number, id));
                    shard.disconnect(id, self.now);
                }
            }
        }
        while let Some((message, link)) = shard.poll_up().zip(process.link) {
            self.relay_sends(link, message);
        }
        let interests: Vec<_> = std::iter::from_fn(|| shard.poll_interest()).collect();
        let any = !interests.is_empty();
        interests
            .into_iter()
            .for_each(|interest| process.replication.handle_interest(number as u32, interest, self.now));
        any
    }

    fn socket_drains(&mut self, relay: usize, (shard, id): (usize, SubscriberId), pipe: PipeId) {
        self.with_relay(relay, |process, _| {
            if let Some(socket) = process.sockets.get_mut(&(shard, id)).filter(|socket| socket.pipe == pipe) {
                socket.unread -= 1;
                process.shards[shard].set_receiving(id, false);
                process.shards[shard].wake(id);
            }
        });
    }

    fn encode(&mut self, delivery: Delivery, edge: Edge, relay: usize, linked: bool) -> Vec<Vec<u8>> {
        let difference = match delivery {
            Delivery::Notice(notice) => {
                return vec![serde_json::to_vec(&notice.to_message()).expect("a notice is JSON")];
            }
            Delivery::Update(difference) => difference,
        };
        let marker = difference.to.content.get(MARKER_KEY);
        let marker =
            marker.filter(|_| difference.from.as_ref().and_then(|it| it.content.get(MARKER_KEY)) != marker);
        if let Some(marker) = marker.map(text) {
            self.note(Fact::Sent { edge, marker, region: self.relays[relay].region().to_string(), linked });
        }
        let mut parts = Vec::new();
        // One edge in three is a stock client, one takes packs in binary, and one in base64.
        let update = match edge % 3 {
            0 => difference.to_update(),
            _ => difference.to_packed(&self.relays[relay].blobs, true),
        };
        match &update.changes {
            Changes::Packed(_) if !update.from.is_zero() => self.note(Fact::Happened("patched")),
            Changes::InBlob(_) => self.note(Fact::Happened("pack in a blob")),
            _ => {}
        }
        match &update.changes {
            Changes::Packed(pack) if edge % 3 == 1 => {
                write_binary_parts(&update, pack, false, |part| parts.push(part))
            }
            _ => {
                write_parts(&update, |json, _| parts.push(json.to_vec())).expect("a relay has what it holds")
            }
        }
        parts
    }
}
