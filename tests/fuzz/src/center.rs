//! The center's machine with a store in memory, an operator, and a link to one relay.

use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{Keep, OnFailure, Plan, PublishRequest, RecoverRequest, Wave};
use deltafan_center::{
    machine::{
        self, Idempotency, LinkId, LoadError, Loader, Now, Output, Read, Request, RequestId, Scope, Settings,
        Write, Writer,
    },
    store::MemoryRows,
};
use deltafan_core::Change;
use deltafan_link::{Down, Hello, Trust, Up};

use crate::scene::{Event, KEY, channel};

pub(crate) struct Center {
    machine: machine::Center,
    now: Now,
    link: LinkId,
    requests: u64,
    backup: MemoryRows,
    pub(crate) rows: MemoryRows,
    pub(crate) sent: Vec<Down>,
}

fn load(rows: &MemoryRows, now: Now) -> Result<machine::Center, LoadError> {
    let settings = Settings { history_versions: 4, ..Settings::default() };
    let mut loader = Loader::new(settings, vec![KEY.clone()], now);
    while let Some(scan) = loader.next_scan()? {
        rows.scan_all(scan).into_iter().try_for_each(|row| loader.add(row))?;
    }
    let (mut center, mut ledger) = loader.finish(now)?;
    rows.scan_all(ledger.scan()).into_iter().try_for_each(|row| ledger.add(row))?;
    center.handle_ledger_loaded(ledger.finish()?, now);
    Ok(center)
}

impl Center {
    pub(crate) fn empty() -> Self {
        Self::start(MemoryRows::default()).expect("an empty store loads")
    }

    pub(crate) fn start(rows: MemoryRows) -> Result<Self, LoadError> {
        let wall = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        let now = Now { instant: Instant::now(), wall };
        let (machine, backup) = (load(&rows, now)?, MemoryRows::default());
        let mut center = Self { machine, now, link: LinkId(0), requests: 0, backup, rows, sent: Vec::new() };
        center.undergo(Event::Relink);
        Ok(center)
    }

    pub(crate) fn hear(&mut self, message: Up) {
        self.machine.handle_relay_message(self.link, message, self.now);
        self.settle();
    }

    pub(crate) fn undergo(&mut self, event: Event) {
        self.now =
            Now { instant: self.now.instant + event.duration(), wall: self.now.wall + event.duration() };
        match event {
            Event::Seconds | Event::Minute | Event::Month | Event::OldEdge => {}
            Event::Publish => self.publish(None),
            Event::RollOut => self.publish(Some(Plan {
                waves: Wave::parse_list("env=canary,100%").expect("waves"),
                bake: Duration::from_secs(10),
                timeout: Duration::from_secs(30),
                gate: 95.0,
                on_failure: OnFailure::Rollback,
            })),
            Event::Promote => self.write("waf", Write::Promote(Default::default())),
            Event::RollBack => self.write("waf", Write::Rollback(Default::default())),
            Event::Message => self.write("purge", Write::Message { body: "/".into(), ttl: None }),
            Event::Delete => self.write("waf", Write::Delete),
            Event::Audit => self.ask(Request::Read(channel(), Read::Audit(Default::default()))),
            Event::ReadAll => self.read_all(),
            Event::Relink => self.relink(),
            Event::Restart => self.restart(),
            Event::BackUp => self.backup = self.rows.clone(),
            Event::Restore => {
                self.rows = self.backup.clone();
                self.restart();
            }
            Event::KeepFleet => self.recover(Keep::Fleet),
            Event::KeepCenter => self.recover(Keep::Center),
        }
        self.settle();
    }

    fn restart(&mut self) {
        self.machine = load(&self.rows, self.now).expect("the center loads whatever it has written");
        self.relink();
    }

    fn relink(&mut self) {
        self.link.0 += 1;
        self.sent = vec![Down::Welcome {
            place: Default::default(),
            trust: Trust { keys: vec![KEY.update_key()], ..Trust::default() },
            features: Default::default(),
        }];
        let hello = Hello {
            joining: Default::default(),
            token: String::new(),
            name: "relay".parse().expect("a name"),
            region: "eu".parse().expect("a region"),
            release: String::new(),
            shards: 1,
            warm: Vec::new(),
            features: Default::default(),
        };
        self.machine.handle_relay_up(self.link, &hello, Default::default(), self.now);
    }

    fn publish(&mut self, rollout: Option<Plan>) {
        let put = |key: &str| Change::put(key.parse().expect("a key"), self.requests.to_string());
        let changes = vec![put("rule"), put(&format!("rules/{}", self.requests))];
        self.write("waf", Write::Publish(PublishRequest { changes, rollout, ..PublishRequest::default() }));
    }

    fn recover(&mut self, keep: Keep) {
        let request = RecoverRequest { channel: None, all: true, keep };
        self.ask(Request::Recover { author: "ci".into(), request });
    }

    fn read_all(&mut self) {
        let reads = [
            Read::Info,
            Read::Settings,
            Read::Value { key: "rule".parse().expect("a key"), version: Some(1.into()) },
            Read::Keys(Default::default()),
            Read::History(Default::default()),
            Read::Diff { query: Default::default(), with_text: true },
            Read::Status(Default::default()),
            Read::Why(Default::default()),
            Read::Convergence(None),
            Read::Edges(Default::default()),
            Read::Rollout,
            Read::LastAudit,
        ];
        reads.into_iter().for_each(|read| self.ask(Request::Read(channel(), read)));
        self.ask(Request::Channels(Scope::All, Default::default()));
        self.ask(Request::SearchEdges(Scope::All, Default::default()));
        self.ask(Request::Edge(Scope::All, "canary".parse().expect("an id")));
        self.machine.gauges();
    }

    fn write(&mut self, channel: &str, write: Write) {
        let idempotency = Some(Idempotency { key: self.requests.to_string(), fingerprint: [0; 32] });
        let writer = Writer { author: "ci".into(), idempotency, ..Writer::default() };
        self.ask(Request::Write(channel.parse().expect("a name"), writer, write));
    }

    fn ask(&mut self, request: Request) {
        self.requests += 1;
        self.machine.handle_request(RequestId(self.requests), request, self.now);
    }

    fn settle(&mut self) {
        while let Some(output) = self.machine.poll(self.now) {
            match output {
                // An answer that cannot be written is the caller's error, but must not be a panic.
                Output::Reply(_, answer) => drop(answer.map(|reply| serde_json::to_vec(&reply))),
                Output::Send(_, message) => self.sent.push(message),
                Output::Close(..) | Output::Record(_) | Output::Yield => {}
                Output::Commit(id, batch) => {
                    self.rows.apply(&batch);
                    self.machine.handle_committed(id, Ok(()), self.now);
                }
                Output::Job(job) => {
                    let rows = job.scan().map(|scan| self.rows.scan_all(scan)).unwrap_or_default();
                    self.machine.handle_finished(job.run(Ok(rows)), self.now);
                }
            }
        }
    }
}
