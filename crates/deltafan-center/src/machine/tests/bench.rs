//! A center with its store and relays, and short words for what tests do to it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{self as api, ErrorCode, PublishRequest, StatusQuery};
use deltafan_core::{Change, ChannelName, Content, Profile, SigningKey, Version};
use deltafan_link::{Acked, Announcement, ChannelReport, Down, Hello, Rejected, Report, Up};

use super::relay::Relay;
use crate::machine::*;
use crate::store::{Batch, MemoryRows, Scan, StoreError, Table};

/// Unwraps a reply that is of the given type of the API.
macro_rules! reply {
    ($kind:ident, $answer:expr) => {
        $answer.and_then($crate::machine::Reply::into_body::<deltafan_api::$kind>).unwrap()
    };
}
pub(super) use reply;

pub(super) fn channel() -> ChannelName {
    "waf".parse().unwrap()
}

pub(super) fn v(number: u64) -> Version {
    Version::new(number).unwrap()
}

pub(super) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(super) fn code(answer: Response) -> ErrorCode {
    answer.expect_err("a refusal").code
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

/// A center that has yet to be given its ledger, and that ledger.
pub(super) fn load(
    rows: &MemoryRows,
    settings: &Settings,
    now: Now,
) -> Result<(Center, LoadedLedger), LoadError> {
    let mut loader = Loader::new(settings.clone(), vec![key()], now);
    while let Some(scan) = loader.next_scan()? {
        rows.scan_all(scan).into_iter().try_for_each(|row| loader.add(row))?;
    }
    let (center, mut ledger) = loader.finish(now)?;
    rows.scan_all(ledger.scan()).into_iter().try_for_each(|row| ledger.add(row))?;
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

    pub(super) fn and_fleet(self, edges: u32) -> Self {
        let mut bench = self;
        bench.put("a", "1");
        bench.add_relay("eu");
        let slots = bench.join(0, "e", edges, "");
        bench.ack(0, 1, slots);
        bench
    }

    /// As `kill -9` and a start. The relays stay away until they `connect`.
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
        let ledger;
        (self.center, ledger) = load(&self.rows, &self.settings, self.now).unwrap();
        self.run();
        ledger
    }

    pub(super) fn run(&mut self) {
        loop {
            match self.center.poll(self.now) {
                Some(Output::Reply(id, answer)) => assert!(self.responses.insert(id, answer).is_none()),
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
        let outcome =
            if self.store_is_down { Err(StoreError::Unavailable("disk full".into())) } else { Ok(()) };
        if outcome.is_ok() {
            self.rows.apply(&batch);
        }
        self.center.handle_committed(id, outcome, self.now);
    }

    pub(super) fn finish_job(&mut self) {
        let job = self.jobs.pop_front().unwrap();
        let rows = job.scan().map(|scan| self.rows.scan_all(scan)).unwrap_or_default();
        self.center.handle_finished(job.run(Ok(rows)), self.now);
    }

    fn deliver(&mut self, link: LinkId, down: Down) {
        let Some(relay) = self.relays.iter_mut().find(|relay| relay.link == link) else { return };
        relay.heard.push(down.clone());
        let answer = match down {
            Down::Transfer(transfer) => {
                let channel = transfer.channel.clone();
                relay.take(transfer);
                relay.confirms.then(|| Up::Follow(relay.follow(&channel, true)))
            }
            Down::Fetch(channel) => {
                let (position, content) = relay.copies[&channel].stable.clone().unwrap();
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
        if let Some(answer) = answer {
            self.center.handle_relay_message(link, answer, self.now);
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
        self.responses.remove(&id).expect("the request has been answered")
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
        let answer = self.read(Read::value(key.parse().unwrap(), None));
        let value: deltafan_core::Value = answer.ok()?.into_body().unwrap();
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

    /// Acked, failed, pending, offline, held and expected, for the newest version.
    pub(super) fn counts(&mut self) -> [u64; 6] {
        let counts = reply!(Status, self.ask(Request::status(channel(), StatusQuery::default()))).counts;
        [counts.acked, counts.failed, counts.pending, counts.offline, counts.held, counts.expected]
    }

    pub(super) fn wait(&mut self, percent: f64) -> RequestId {
        let query =
            StatusQuery { version: None, wait: Some(percent), timeout: Some(600.0), ..Default::default() };
        self.start(Request::status(channel(), query))
    }

    pub(super) fn reached(&mut self, wait: RequestId) -> Option<bool> {
        self.responses.remove(&wait).map(|answer| reply!(Status, answer).reached.unwrap())
    }

    pub(super) fn stored_rows(&self, table: Table) -> usize {
        self.rows.scan_all(Scan::table(table)).len()
    }

    /// Adds a relay that follows the bench's channel.
    pub(super) fn add_relay(&mut self, region: &str) -> usize {
        let mut relay = Relay::new(region);
        relay.copies.insert(channel(), Default::default());
        self.relays.push(relay);
        self.connect(self.relays.len() - 1, &[]);
        self.relays.len() - 1
    }

    /// Opens a link, follows what the relay holds, and announces its online edges.
    pub(super) fn connect(&mut self, relay: usize, warm: &[&str]) {
        self.begin_to_connect(relay, warm);
        self.say(relay, Up::Report(Report { announced_all: true, ..Report::default() }));
    }

    /// The same, but the relay has yet to say that those were all.
    pub(super) fn begin_to_connect(&mut self, relay: usize, warm: &[&str]) {
        self.last_id += 1;
        let own = &mut self.relays[relay];
        (own.link, own.mark) = (LinkId(self.last_id), 0);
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
        for follow in own.copies.keys().map(|name| own.follow(name, false)).collect::<Vec<_>>() {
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
        edges.extend((0..count).map(|number| (format!("{prefix}{number}"), labels.parse().unwrap())));
        self.rejoin(relay, slots.clone());
        slots
    }

    pub(super) fn rejoin(&mut self, relay: usize, slots: impl IntoIterator<Item = u32>) {
        let own = &mut self.relays[relay];
        let announce = |slot| {
            own.online.insert(slot);
            let (edge, labels) = &own.edges[slot as usize];
            let profile = Profile { labels: labels.clone(), presence: own.presence, ..Profile::default() };
            let token = own.edge_token.map(|token| token.parse().unwrap());
            Announcement { token, ..Announcement::new(slot, edge.parse().unwrap(), profile) }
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
        self.report(relay, |report| (report.goodbye, report.left) = (left.clone(), left));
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

    /// The version and content that the relay serves to everyone.
    pub(super) fn served(&self, relay: usize) -> (u64, Content) {
        let (signed, content) = self.relays[relay].copies[&channel()].stable.clone().unwrap();
        (signed.position.version.get(), content)
    }
}
