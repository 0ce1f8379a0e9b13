//! The center's machine with a store in memory, an operator, and a link to one relay.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{Keep, OnFailure, Plan, PublishRequest, RecoverRequest, Wave};
use deltafan_center::{
    machine::{
        self, Idempotency, LinkId, LoadError, Loader, Now, Output, Read, Reply, Request, RequestId, Scope,
        Settings, Write, Writer,
    },
    store::MemoryRows,
};
use deltafan_core::{Change, Role};
use deltafan_link::{Down, Hello, Trust, Up};
use serde::Serialize;

use crate::scene::{Event, KEY, channel};

pub(crate) struct Center {
    machine: machine::Center,
    reply_checks: BTreeMap<RequestId, fn(Reply)>,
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
        let mut center = Self {
            machine,
            reply_checks: BTreeMap::new(),
            now,
            link: LinkId(0),
            requests: 0,
            backup,
            rows,
            sent: Vec::new(),
        };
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
            Event::Promote => self.write("waf", Write::promote(Default::default())),
            Event::RollBack => self.write("waf", Write::roll_back(Default::default())),
            Event::Message => self.write("purge", Write::message("/".into(), None)),
            Event::Delete => self.write("waf", Write::delete()),
            Event::Audit => self.ask(Request::audit(channel(), Default::default())),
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
        self.write("waf", Write::publish(PublishRequest { changes, rollout, ..PublishRequest::default() }));
    }

    fn recover(&mut self, keep: Keep) {
        let request = RecoverRequest { channel: None, all: true, keep };
        self.ask(Request::recover("ci".into(), request));
    }

    fn read_all(&mut self) {
        self.read(Read::info());
        self.read(Read::settings());
        self.read(Read::value("rule".parse().expect("a key"), Some(1.into())));
        self.read(Read::keys(Default::default()));
        self.read(Read::history(Default::default()));
        self.read(Read::diff(Default::default(), Role::Publisher));
        self.ask(Request::status(channel(), Default::default()));
        self.read(Read::why(Default::default()));
        self.read(Read::convergence(None));
        self.read(Read::edges(Default::default()));
        self.read(Read::rollout());
        self.read(Read::last_audit());
        self.ask(Request::channels(Scope::All, Default::default()));
        self.ask(Request::search_edges(Scope::All, Default::default()));
        self.ask(Request::edge(Scope::All, "canary".parse().expect("an id")));
        self.machine.gauges();
    }

    fn read<Body: Serialize + 'static>(&mut self, read: Read<Body>) {
        self.ask(Request::read(channel(), read));
    }

    fn write<Body: Serialize + 'static>(&mut self, channel: &str, write: Write<Body>) {
        let idempotency = Some(Idempotency { key: self.requests.to_string(), fingerprint: [0; 32] });
        let writer = Writer { author: "ci".into(), idempotency, ..Writer::default() };
        self.ask(Request::write(channel.parse().expect("a name"), writer, write));
    }

    fn ask<Body: Serialize + 'static>(&mut self, request: Request<Body>) {
        self.requests += 1;
        self.reply_checks.insert(RequestId(self.requests), check_reply::<Body>);
        self.machine.handle_request(RequestId(self.requests), request, self.now);
    }

    fn settle(&mut self) {
        while let Some(output) = self.machine.poll(self.now) {
            match output {
                Output::Reply(id, response) => {
                    let check = self.reply_checks.remove(&id).expect("a request gets one response");
                    if let Ok(reply) = response {
                        check(reply);
                    }
                }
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

fn check_reply<Body: Serialize + 'static>(reply: Reply) {
    let body: Body = reply.into_body().expect("a reply has the type that its request names");
    // A reply that cannot be written is the caller's error, but must not be a panic.
    _ = serde_json::to_vec(&body);
}
