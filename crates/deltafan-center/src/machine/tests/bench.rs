//! The test bench: a center with its store and relays, and a method for each thing that tests do to it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{self as api, ErrorCode, PublishRequest, StatusQuery};
use deltafan_core::{Change, ChannelName, Content, Position, Profile, SignedPosition, SigningKey, Version};
use deltafan_link::{Acked, Announcement, ChannelReport, Down, Hello, Rejected, Report, Up};

use super::relay::{Edge, Held, Relay};
use crate::machine::*;
use crate::store::{Batch, MemoryRows, Scan, StoreError, Table};

/// Unwraps a reply that is of the given type of the API.
macro_rules! reply {
    ($kind:ident, $response:expr) => {
        $response.and_then($crate::machine::Reply::into_body::<deltafan_api::$kind>).unwrap()
    };
}
pub(super) use reply;

/// The index of the bench's first relay, which is the only one in most tests.
pub(super) const RELAY: usize = 0;
/// An hour and a day, in seconds.
pub(super) const HOUR: u64 = 60 * 60;
pub(super) const DAY: u64 = 24 * HOUR;

/// How the edges stand with the newest version.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct EdgeCounts {
    pub(super) acked: u64,
    pub(super) failed: u64,
    pub(super) pending: u64,
    pub(super) offline: u64,
    pub(super) held: u64,
    pub(super) expected: u64,
}

pub(super) const NO_EDGES: EdgeCounts =
    EdgeCounts { acked: 0, failed: 0, pending: 0, offline: 0, held: 0, expected: 0 };

/// What a relay serves to the edges that no rollout has admitted.
#[derive(Debug, PartialEq)]
pub(super) struct Served {
    pub(super) version: u64,
    pub(super) content: Content,
}

/// The channel that the bench's methods act on.
pub(super) fn channel() -> ChannelName {
    "waf".parse().unwrap()
}

pub(super) fn v(number: u64) -> Version {
    Version::new(number).unwrap()
}

pub(super) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(super) fn code(response: Response) -> ErrorCode {
    response.expect_err("a refusal").code
}

pub(super) fn changes(pairs: &[(&str, &str)]) -> PublishRequest {
    let changes =
        pairs.iter().map(|(key, value)| Change::put(key.parse().unwrap(), value.to_string())).collect();
    PublishRequest { changes, ..PublishRequest::default() }
}

pub(super) fn content(pairs: &[(&str, &str)]) -> Content {
    Content::from_changes(changes(pairs).changes)
}

pub(super) fn key() -> SigningKey {
    SigningKey::from_seed(&[7; 32])
}

/// Signs the position of a version that is not a deletion.
pub(super) fn sign(keys: &[SigningKey], channel: &ChannelName, position: Position) -> SignedPosition {
    let is_deleted = false;
    SignedPosition::sign(keys, channel, position, is_deleted)
}

/// Loads a center from `rows`. Its ledger is returned beside it, so that a test can hand that over later.
pub(super) fn load(
    rows: &MemoryRows,
    settings: &Settings,
    now: Now,
) -> Result<(Center, LoadedLedger), LoadError> {
    let mut loader = Loader::new(settings.clone(), vec![key()], now);
    while let Some(scan) = loader.next_scan()? {
        for row in rows.scan_all(scan) {
            loader.add(row)?;
        }
    }
    let (center, mut ledger) = loader.finish(now)?;
    for row in rows.scan_all(ledger.scan()) {
        ledger.add(row)?;
    }
    Ok((center, ledger.finish()?))
}

pub(super) struct Bench {
    pub(super) center: Center,
    pub(super) rows: MemoryRows,
    pub(super) now: Now,
    pub(super) relays: Vec<Relay>,
    pub(super) settings: Settings,
    /// While true, commits wait in `commits`.
    pub(super) holds_commits: bool,
    /// While true, jobs wait in `jobs`.
    pub(super) holds_jobs: bool,
    /// While true, the center gets no further than one slice of its sweeps with each `run`.
    pub(super) holds_sweeps: bool,
    pub(super) store_is_down: bool,
    /// The reasons for which the center has closed links.
    pub(super) closed: Vec<String>,
    pub(super) commits: VecDeque<(CommitId, Batch)>,
    pub(super) jobs: VecDeque<Job>,
    pub(super) responses: BTreeMap<RequestId, Response>,
    last_id: u64,
}

impl Bench {
    pub(super) fn new() -> Self {
        Self::with(Settings::default())
    }

    pub(super) fn with(settings: Settings) -> Self {
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH + seconds(1_800_000_000) };
        let rows = MemoryRows::default();
        let (mut center, ledger) = load(&rows, &settings, now).unwrap();
        center.handle_ledger_loaded(ledger, now);
        Self {
            center,
            rows,
            now,
            relays: Vec::new(),
            settings,
            holds_commits: false,
            holds_jobs: false,
            holds_sweeps: false,
            store_is_down: false,
            closed: Vec::new(),
            commits: VecDeque::new(),
            jobs: VecDeque::new(),
            responses: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// One relay with `edges` edges, all of which have acked version 1, where `a` is 1.
    pub(super) fn with_fleet(edges: u32) -> Self {
        Self::new().and_fleet(edges)
    }

    /// Gives this bench the fleet that [`Self::with_fleet`] describes.
    pub(super) fn and_fleet(self, edges: u32) -> Self {
        let mut bench = self;
        bench.put("a", "1");
        bench.add_relay("eu");
        let slots = bench.join(RELAY, "e", edges, "");
        bench.ack(RELAY, 1, slots);
        bench
    }

    /// Restarts the center as if after `kill -9`. The relays stay away until they `connect`.
    pub(super) fn restart(&mut self) {
        let ledger = self.restart_without_ledger();
        self.load_ledger(ledger);
    }

    pub(super) fn load_ledger(&mut self, ledger: LoadedLedger) {
        self.center.handle_ledger_loaded(ledger, self.now);
        self.run();
    }

    pub(super) fn restart_without_ledger(&mut self) -> LoadedLedger {
        self.commits.clear();
        self.jobs.clear();
        let (center, ledger) = load(&self.rows, &self.settings, self.now).unwrap();
        self.center = center;
        self.run();
        ledger
    }

    /// Carries out the center's outputs until it has none left, apart from the work that is being held.
    pub(super) fn run(&mut self) {
        loop {
            match self.center.poll(self.now) {
                Some(Output::Reply(id, response)) => assert!(self.responses.insert(id, response).is_none()),
                Some(Output::Record(_)) => {}
                Some(Output::Commit(id, batch)) => self.commits.push_back((id, batch)),
                Some(Output::Job(job)) => self.jobs.push_back(job),
                Some(Output::Send(link, down)) => self.deliver(link, down),
                Some(Output::Close(_, reason)) => self.closed.push(reason),
                Some(Output::Yield) if !self.holds_sweeps => {}
                _ if !self.holds_commits && !self.commits.is_empty() => self.finish_commit(),
                _ if !self.holds_jobs && !self.jobs.is_empty() => self.finish_job(),
                _ => return,
            }
        }
    }

    pub(super) fn finish_commit(&mut self) {
        let (id, batch) = self.commits.pop_front().unwrap();
        assert!(batch.lane().is_some());
        let result =
            if self.store_is_down { Err(StoreError::Unavailable("disk full".into())) } else { Ok(()) };
        if result.is_ok() {
            self.rows.apply(&batch);
        }
        self.center.handle_committed(id, result, self.now);
    }

    pub(super) fn finish_job(&mut self) {
        let job = self.jobs.pop_front().unwrap();
        let rows = job.scan().map(|scan| self.rows.scan_all(scan)).unwrap_or_default();
        self.center.handle_finished(job.run(Ok(rows)), self.now);
    }

    fn deliver(&mut self, link: LinkId, down: Down) {
        let Some(relay) = self.relays.iter_mut().find(|relay| relay.link == link) else { return };
        relay.heard.push(down.clone());
        let reply = match down {
            Down::Transfer(transfer) => {
                let channel = transfer.channel.clone();
                relay.take(transfer);
                relay.confirms.then(|| Up::Follow(relay.confirmation(&channel)))
            }
            Down::Fetch(channel) => {
                let Held { signed: position, content } = relay.copies[&channel].stable.clone().unwrap();
                Some(Up::Fetched {
                    channel,
                    position,
                    changes: deltafan_core::Manifest::from(content).snapshot(),
                })
            }
            Down::Mark(mark) => {
                relay.mark = mark;
                None
            }
            _ => None,
        };
        if let Some(reply) = reply {
            self.center.handle_relay_message(link, reply, self.now);
        }
    }

    /// Moves time on, stopping at every deadline.
    pub(super) fn pass(&mut self, time: Duration) {
        let end = self.now.instant + time;
        self.run();
        while self.now.instant < end {
            let next = self.center.next_deadline().min(end);
            assert!(next > self.now.instant, "a deadline that has passed was left standing");
            self.now = Now { instant: next, wall: self.now.wall + (next - self.now.instant) };
            self.run();
        }
    }

    pub(super) fn start(&mut self, request: impl Into<AnyRequest>) -> RequestId {
        self.last_id += 1;
        let id = RequestId(self.last_id);
        self.center.handle_request(id, request, self.now);
        self.run();
        id
    }

    pub(super) fn response(&mut self, id: RequestId) -> Response {
        self.responses.remove(&id).expect("the request has its response")
    }

    pub(super) fn ask(&mut self, request: impl Into<AnyRequest>) -> Response {
        let id = self.start(request);
        self.response(id)
    }

    pub(super) fn start_write<Body>(&mut self, write: Write<Body>) -> RequestId {
        self.start(Request::write(channel(), Writer { author: "ci".into(), ..Writer::default() }, write))
    }

    pub(super) fn write<Body>(&mut self, write: Write<Body>) -> Response {
        let id = self.start_write(write);
        self.response(id)
    }

    pub(super) fn read<Body>(&mut self, read: Read<Body>) -> Response {
        self.ask(Request::read(channel(), read))
    }

    pub(super) fn publish(&mut self, request: PublishRequest) -> Response {
        self.write(Write::publish(request))
    }

    pub(super) fn put(&mut self, key: &str, value: &str) -> u64 {
        reply!(Published, self.publish(changes(&[(key, value)]))).version.get()
    }

    pub(super) fn get(&mut self, key: &str) -> Option<String> {
        let response = self.read(Read::value(key.parse().unwrap(), None));
        let value: deltafan_core::Value = response.ok()?.into_body().unwrap();
        Some(String::from_utf8(value.load().unwrap().to_vec()).unwrap())
    }

    pub(super) fn info(&mut self) -> api::ChannelInfo {
        reply!(ChannelInfo, self.read(Read::info()))
    }

    pub(super) fn status_of(&mut self, version: u64) -> api::Status {
        reply!(
            Status,
            self.ask(Request::status(
                channel(),
                StatusQuery { version: Some(v(version)), ..StatusQuery::default() }
            ))
        )
    }

    pub(super) fn counts(&mut self) -> EdgeCounts {
        let counts = reply!(Status, self.ask(Request::status(channel(), StatusQuery::default()))).counts;
        let api::Counts { acked, failed, pending, offline, held, expected, .. } = counts;
        EdgeCounts { acked, failed, pending, offline, held, expected }
    }

    /// Starts a wait for `percent` of the edges to ack the newest version.
    pub(super) fn wait(&mut self, percent: f64) -> RequestId {
        let query =
            StatusQuery { version: None, wait: Some(percent), timeout: Some(600.0), ..Default::default() };
        self.start(Request::status(channel(), query))
    }

    /// Whether the wait was reached, or `None` while it goes on.
    pub(super) fn reached(&mut self, wait: RequestId) -> Option<bool> {
        self.responses.remove(&wait).map(|response| reply!(Status, response).reached.unwrap())
    }

    pub(super) fn stored_rows(&self, table: Table) -> usize {
        self.rows.scan_all(Scan::table(table)).len()
    }

    /// Adds a relay that follows the bench's channel.
    pub(super) fn add_relay(&mut self, region: &str) -> usize {
        let mut relay = Relay::new(region);
        relay.copies.insert(channel(), Default::default());
        self.relays.push(relay);
        self.connect(self.relays.len() - 1);
        self.relays.len() - 1
    }

    /// Opens a link, follows what the relay holds, and announces its online edges.
    pub(super) fn connect(&mut self, relay: usize) {
        self.connect_warm(relay, &[]);
    }

    /// Connects a relay that also asks for every channel that matches one of the patterns in `warm`.
    pub(super) fn connect_warm(&mut self, relay: usize, warm: &[&str]) {
        self.begin_to_connect(relay, warm);
        self.say(relay, Up::Report(Report { announced_all: true, ..Report::default() }));
    }

    /// Connects a relay, which does not yet say that it has announced all its edges.
    pub(super) fn begin_to_connect(&mut self, relay: usize, warm: &[&str]) {
        self.last_id += 1;
        let own = &mut self.relays[relay];
        own.link = LinkId(self.last_id);
        own.mark = 0;
        own.heard.clear();
        let hello = Hello {
            joining: Default::default(),
            token: String::new(),
            name: format!("relay-{relay}").parse().unwrap(),
            region: own.region.parse().unwrap(),
            release: String::new(),
            shards: 1,
            features: Default::default(),
            warm: warm.iter().map(|pattern| pattern.parse().unwrap()).collect(),
        };
        self.center.handle_relay_up(
            own.link,
            &hello,
            crate::machine::Admitted { token: own.token.parse().ok(), ..Default::default() },
            self.now,
        );
        for follow in own.copies.keys().map(|name| own.follow(name)).collect::<Vec<_>>() {
            self.say(relay, Up::Follow(follow));
        }
        let online: Vec<u32> = self.relays[relay].online.iter().copied().collect();
        self.rejoin(relay, online);
    }

    pub(super) fn disconnect(&mut self, relay: usize) {
        self.center.handle_relay_down(self.relays[relay].link, self.now);
        self.run();
    }

    pub(super) fn say(&mut self, relay: usize, message: Up) {
        self.center.handle_relay_message(self.relays[relay].link, message, self.now);
        self.run();
    }

    /// Sends a report on the bench's channel, with whatever `fill` puts in it.
    pub(super) fn report(&mut self, relay: usize, fill: impl FnOnce(&mut ChannelReport)) {
        let mut part = ChannelReport::new(channel());
        fill(&mut part);
        let own = &mut self.relays[relay];
        own.sequence += 1;
        let report =
            Report { sequence: own.sequence, mark: own.mark, channels: vec![part], ..Report::default() };
        self.say(relay, Up::Report(report));
    }

    /// Brings the edges `{prefix}0`, `{prefix}1`… online, and returns their slots.
    pub(super) fn join(&mut self, relay: usize, prefix: &str, count: u32, labels: &str) -> Vec<u32> {
        let edges = &mut self.relays[relay].edges;
        let slots: Vec<u32> = (edges.len() as u32..).take(count as usize).collect();
        edges.extend(
            (0..count)
                .map(|number| Edge { id: format!("{prefix}{number}"), labels: labels.parse().unwrap() }),
        );
        self.rejoin(relay, slots.clone());
        slots
    }

    pub(super) fn rejoin(&mut self, relay: usize, slots: impl IntoIterator<Item = u32>) {
        let own = &mut self.relays[relay];
        let announce = |slot| {
            own.online.insert(slot);
            let Edge { id, labels } = &own.edges[slot as usize];
            let profile = Profile { labels: labels.clone(), presence: own.presence, ..Profile::default() };
            let token = own.edge_token.map(|token| token.parse().unwrap());
            Announcement { token, ..Announcement::new(slot, id.parse().unwrap(), profile) }
        };
        let joined = slots.into_iter().map(announce).collect();
        self.report(relay, |report| report.announced = joined);
    }

    pub(super) fn leave(&mut self, relay: usize, slots: impl IntoIterator<Item = u32>) {
        let left: deltafan_link::Slots = slots.into_iter().collect();
        self.relays[relay].online.retain(|slot| !left.contains(*slot));
        self.report(relay, |report| report.left = left);
    }

    pub(super) fn say_goodbye(&mut self, relay: usize, slots: impl IntoIterator<Item = u32>) {
        let left: deltafan_link::Slots = slots.into_iter().collect();
        self.relays[relay].online.retain(|slot| !left.contains(*slot));
        self.report(relay, |report| {
            report.goodbye = left.clone();
            report.left = left;
        });
    }

    pub(super) fn ack(&mut self, relay: usize, version: u64, slots: impl IntoIterator<Item = u32>) {
        let acked = Acked { version: v(version), result: None, slots: slots.into_iter().collect() };
        self.report(relay, |report| report.acked.push(acked));
    }

    pub(super) fn nack(
        &mut self,
        relay: usize,
        version: u64,
        reason: &str,
        slots: impl IntoIterator<Item = u32>,
    ) {
        let rejected =
            Rejected { version: v(version), reason: reason.into(), slots: slots.into_iter().collect() };
        self.report(relay, |report| report.rejected.push(rejected));
    }

    pub(super) fn served(&self, relay: usize) -> Served {
        let Held { signed, content } = self.relays[relay].copies[&channel()].stable.clone().unwrap();
        Served { version: signed.position.version.get(), content }
    }
}
