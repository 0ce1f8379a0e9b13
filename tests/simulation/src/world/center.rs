//! The center's machine, with a store in memory.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use deltafan_api::Refusal;
use deltafan_blobs::BlobStores;
use deltafan_center::{
    machine::{
        Admitted, Center, CommitId, Job, LinkId, Loader, Now, Output, Reply, Request, RequestId, Response,
        Settings,
    },
    store::{Batch, Lane, MemoryRows, StoreError, Table, Write},
};
use deltafan_core::RelayName;
use deltafan_link::{Down, Hello, Place, Route, Transfer, Trust, Up};

use super::{
    Alarm, World, blobs::CenterBlobs, channel_of, commits::plain_rule, network::PipeId, reports::Reports,
};
use crate::facts::{Channel, Fact, Rollout, STATE};

/// The center's time as a run begins, in Unix milliseconds.
const FIRST_WALL_MS: u64 = 1_800_000_000_000;
/// So short that steady edges and relays are forgotten within a storm.
const SHORT_MEMORY: Duration = Duration::from_secs(15);

/// Takes the center's answer, or `None` if the center died first.
type Caller = Box<dyn FnOnce(&mut World, Option<Response>)>;

pub(super) struct CenterNode {
    pub(super) settings: Settings,
    process: Option<Process>,
    /// Counts the starts, so that what an earlier process began is dropped.
    pub(super) life: u64,
    pub(super) rows: MemoryRows,
    pub(super) blobs: CenterBlobs,
    /// The packs that are too large to push.
    pub(super) packs: Arc<BlobStores>,
    pub(super) backup: Option<(MemoryRows, CenterBlobs)>,
    pub(super) disk_full_until: Option<Instant>,
    /// Makes the next commit take this long, as a huge publish would.
    pub(super) next_commit_ms: Option<u64>,
    pub(super) jobs_take_no_time: bool,
    /// How far all its jumps have put the center's clock ahead.
    pub(super) clock_ahead_ms: i64,
    /// Of the links that the center believes in.
    pub(super) reports: BTreeMap<LinkId, Reports>,
    /// The newest that this process has sent. It sends one with each forget.
    pub(super) newest_mark: Option<u64>,
    /// When the newest mark was sent, and the newest one from before that moment.
    pub(super) newest_mark_at: Duration,
    pub(super) earlier_mark: u64,
    /// The newest mark when a link last ended. `None` if none has ended since the center started.
    pub(super) mark_before_last_loss: Option<u64>,
    pub(super) stored_rollout: Option<Rollout>,
    /// The version that a relay last gave for a recovery.
    pub(super) fetched: BTreeMap<Channel, u64>,
}

struct Process {
    machine: Center,
    alarm: Alarm,
    callers: BTreeMap<RequestId, Caller>,
    /// The relays on each connection, each with the names from the highest down to its own.
    trees: BTreeMap<PipeId, BTreeMap<Route, (LinkId, Vec<RelayName>)>>,
    /// The way to each link's relay, and which that is.
    lines: BTreeMap<LinkId, (PipeId, Route, usize)>,
}

impl CenterNode {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let settings = Settings {
            history_versions: [2, 4, 1000][random.usize(..3)],
            redeliver_after: Duration::from_secs(4),
            audit_every: None,
            forget_after: if random.u8(..4) == 0 { SHORT_MEMORY } else { Settings::default().forget_after },
            forget_ephemeral_after: Duration::from_secs([3, 120][random.usize(..2)]),
            // Small slices let events fall into the middle of every sweep.
            slice_edges: [1, 2, 1024][random.usize(..3)],
            ..Settings::default()
        };
        Self {
            settings,
            process: None,
            life: 0,
            rows: MemoryRows::default(),
            blobs: CenterBlobs::default(),
            packs: Arc::default(),
            backup: None,
            disk_full_until: None,
            next_commit_ms: None,
            jobs_take_no_time: false,
            clock_ahead_ms: 0,
            reports: BTreeMap::new(),
            newest_mark: None,
            newest_mark_at: Duration::ZERO,
            earlier_mark: 0,
            mark_before_last_loss: None,
            stored_rollout: None,
            fetched: BTreeMap::new(),
        }
    }
}

impl World {
    /// The time on a clock that is `ahead_ms` ahead of one that has never jumped.
    pub(super) fn wall_ms(&self, ahead_ms: i64) -> u64 {
        (FIRST_WALL_MS + (self.now - self.began).as_millis() as u64).saturating_add_signed(ahead_ms)
    }

    pub(super) fn center_now(&self) -> Now {
        let since_epoch = Duration::from_millis(self.wall_ms(self.center.clock_ahead_ms));
        Now { instant: self.now, wall: SystemTime::UNIX_EPOCH + since_epoch }
    }

    pub(super) fn start_center(&mut self) {
        if self.center.process.is_some() {
            return;
        }
        let (now, whole) = (self.center_now(), "the store holds only what the center wrote");
        let mut loader = Loader::new(self.center.settings.clone(), vec![self.key.clone()], now)
            .with_blobs(self.center.packs.clone());
        while let Some(scan) = loader.next_scan().expect(whole) {
            self.center.rows.scan_all(scan).into_iter().for_each(|row| loader.add(row).expect(whole));
        }
        let (machine, mut ledger) = loader.finish(now).expect(whole);
        self.center.rows.scan_all(ledger.scan()).into_iter().for_each(|row| ledger.add(row).expect(whole));
        let ledger = ledger.finish().expect(whole);
        self.center.life += 1;
        self.center.process = Some(Process {
            machine,
            alarm: Alarm::default(),
            callers: BTreeMap::new(),
            trees: BTreeMap::new(),
            lines: BTreeMap::new(),
        });
        self.note(Fact::CenterStarted);
        let reading_ms = if self.stormy && self.one_in(3) { 3000 } else { 0 };
        self.in_this_life(Some(reading_ms), |world| {
            world.with_center(|center, now| center.handle_ledger_loaded(ledger, now));
            world.read_histories();
        });
    }

    pub(super) fn kill_center(&mut self) {
        let Some(process) = self.center.process.take() else { return };
        self.center.reports.clear();
        self.center.newest_mark = None;
        self.center.mark_before_last_loss = None;
        self.note(Fact::CenterCrashed);
        process.trees.into_keys().for_each(|link| self.break_link(link));
        process.callers.into_values().for_each(|caller| caller(self, None));
    }

    pub(super) fn call<Body: 'static>(
        &mut self,
        request: Request<Body>,
        caller: impl FnOnce(&mut Self, Option<Result<Body, Refusal>>) + 'static,
    ) {
        let typed = |reply: Reply| reply.into_body().expect("a reply has the type that its request names");
        let caller = move |world: &mut Self, response: Option<Response>| {
            caller(world, response.map(|response| response.map(typed)));
        };
        let id = RequestId(self.next_serial());
        let Some(process) = &mut self.center.process else { return caller(self, None) };
        process.callers.insert(id, Box::new(caller));
        self.with_center(|center, now| center.handle_request(id, request, now));
    }

    /// Returns false if the center is down.
    pub(super) fn accept_link(&mut self, link: PipeId, hello: &Hello) -> bool {
        let Some(process) = &mut self.center.process else { return false };
        process.trees.insert(link, BTreeMap::new());
        self.center_hears(link, Up::Hello(hello.clone()));
        true
    }

    pub(super) fn center_loses_link(&mut self, link: PipeId) {
        let tree = self.center.process.as_mut().and_then(|process| process.trees.remove(&link));
        if let Some((id, _)) = tree.and_then(|mut tree| tree.remove(&Route::default())) {
            self.note_link_ended(id);
            self.with_center(|center, now| center.handle_relay_down(id, now));
        }
    }

    pub(super) fn center_hears(&mut self, link: PipeId, message: Up) {
        let (id, (route, message)) = (LinkId(self.next_serial()), message.traced().expect("a known message"));
        let Some(process) = &mut self.center.process else { return };
        let Some(tree) = process.trees.get_mut(&link) else { return };
        match (message, tree.get(&route).map(|(id, _)| *id)) {
            (Up::Hello(hello), _) => {
                let parent =
                    route.parent().map(|above| tree.get(&above).cloned().expect("a parent joins first"));
                let (parent, above) = parent.unzip();
                let above = above.unwrap_or_default();
                tree.insert(route.clone(), (id, above.iter().chain([&hello.name]).cloned().collect()));
                let relay =
                    self.relays.iter().position(|node| node.hello.name == hello.name).expect("a relay");
                process.lines.insert(id, (link, route, relay));
                self.note_link_began(id, relay);
                let trust = Trust { keys: vec![self.key.update_key()], ..Trust::default() };
                let place = Place { above, ..Place::default() };
                self.center_sends(id, Down::Welcome { trust, features: Default::default(), place });
                let admitted = Admitted { parent, ..Admitted::default() };
                self.with_center(|center, now| center.handle_relay_up(id, &hello, admitted, now));
            }
            (Up::Left, Some(id)) => {
                route.prune(tree);
                self.note_link_ended(id);
                self.with_center(|center, now| center.handle_relay_down(id, now));
            }
            (message, Some(id)) => {
                if let Up::Report(report) = &message {
                    self.note_report(id, report);
                } else if let Up::Fetched { channel, position, .. } = &message {
                    self.center.fetched.insert(channel_of(channel), position.position.version.get());
                }
                self.with_center(|center, now| center.handle_relay_message(id, message, now))
            }
            (_, None) => {}
        }
    }

    fn center_sends(&mut self, id: LinkId, message: Down) {
        let line = self.center.process.as_ref().and_then(|process| process.lines.get(&id));
        let Some((link, route, relay)) = line.cloned() else { return };
        if let Down::Settled { shard, sequence } = message {
            self.note_report_settled(id, shard, sequence);
        } else if let Down::Mark(mark) = message {
            self.center.earlier_mark = self.mark_before_now();
            self.center.newest_mark = Some(mark);
            self.center.newest_mark_at = self.now - self.began;
        } else if let Down::Diverged(channel) = &message {
            self.note(Fact::Diverged { channel: channel_of(channel) });
        }
        self.note(match &message {
            Down::Transfer(transfer) => transferred(relay, transfer),
            Down::Settled { .. } => Fact::Told { relay, kind: "settled" },
            Down::Probe { .. } => Fact::Told { relay, kind: "probe" },
            Down::Diverged(_) => Fact::Told { relay, kind: "diverged" },
            Down::LookedUp { .. } => Fact::Told { relay, kind: "looked up" },
            _ => Fact::Told { relay, kind: "other" },
        });
        self.send_down(link, message.along(&route));
    }

    /// Gives the machine an event, and carries out all that follows from it.
    fn with_center(&mut self, event: impl FnOnce(&mut Center, Now)) {
        let now = self.center_now();
        let Some(process) = &mut self.center.process else { return };
        event(&mut process.machine, now);
        while let Some(output) = self.center.process.as_mut().and_then(|process| process.machine.poll(now)) {
            if matches!(output, Output::Yield) && self.stormy && self.one_in(4) {
                return self.after(0..40, Self::wake_center);
            }
            self.carry_out(output);
        }
        let Some(Process { machine, alarm, .. }) = &mut self.center.process else { return };
        if let Some(time) = alarm.reset(Some(machine.next_deadline()), self.now) {
            self.at(time, Self::wake_center);
        }
    }

    fn wake_center(&mut self) {
        self.with_center(|_, _| {});
    }

    fn carry_out(&mut self, output: Output) {
        if let Output::Close(id, _) = output {
            self.note_link_ended(id);
        }
        let Some(process) = &mut self.center.process else { return };
        match output {
            Output::Reply(request, answer) => {
                let caller = process.callers.remove(&request).expect("a request is answered once");
                caller(self, Some(answer));
            }
            Output::Close(id, reason) => match process.lines.get(&id) {
                Some(&(link, ref route, _)) if route.is_empty() => self.break_link(link),
                _ => self.center_sends(id, Down::Dismiss(reason)),
            },
            Output::Send(id, message) => self.center_sends(id, message),
            Output::Commit(id, batch) => self.commit(id, batch),
            Output::Job(job) => self.run_job(job),
            Output::Record(_) | Output::Yield => {}
        }
    }

    /// A crash may come before the write, or between it and its answer.
    fn commit(&mut self, id: CommitId, batch: Batch) {
        let changes_the_state = |write: &Write| matches!(write, Write::Put { table: Table::Channels, scope, .. } if scope == STATE);
        if batch.writes().iter().any(changes_the_state) {
            self.note(Fact::Committing { channel: STATE });
        }
        let slow_ms = self.center.next_commit_ms.take();
        self.in_this_life(slow_ms, move |world| {
            let mut changed = None;
            let outcome = if world.center.disk_full_until > Some(world.now) {
                Err(StoreError::Unavailable("the disk is full".into()))
            } else {
                world.center.rows.apply(&batch);
                changed = world.note_commit(&batch);
                Ok(())
            };
            world.in_this_life(None, move |world| {
                if batch.lane() == Some(Lane::Ledger) {
                    world.note(Fact::LedgerWritten { has_failed: outcome.is_err() });
                }
                if let Some(channel) = changed {
                    world.note(Fact::TookEffect { channel });
                }
                world.with_center(|center, now| center.handle_committed(id, outcome, now))
            });
        });
    }

    fn run_job(&mut self, job: Job) {
        let run = |world: &mut Self| {
            let rows = job.scan().map(|scan| world.center.rows.scan_all(scan)).unwrap_or_default();
            world.with_center(|center, now| center.handle_finished(job.run(Ok(rows)), now));
        };
        if self.center.jobs_take_no_time { run(self) } else { self.in_this_life(None, run) }
    }

    fn in_this_life(&mut self, delay_ms: Option<u64>, event: impl FnOnce(&mut Self) + 'static) {
        let (life, delay_ms) =
            (self.center.life, delay_ms.map_or_else(|| self.latency_ms(), |ms| ms..ms + 1));
        self.after(delay_ms, move |world| {
            if world.center.life == life && world.center.process.is_some() {
                event(world);
            }
        });
    }
}

fn transferred(relay: usize, transfer: &Transfer) -> Fact {
    let candidate = transfer.candidate.as_ref();
    Fact::Transferred {
        channel: channel_of(&transfer.channel),
        relay,
        stable: transfer.stable.as_ref().map(|stable| stable.position.version.get()),
        rule: candidate.map(|it| plain_rule(it.position.position.version, &it.admission)),
        is_public: transfer.public,
    }
}
