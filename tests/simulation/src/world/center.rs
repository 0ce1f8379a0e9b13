//! The center's machine, with a store in memory.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use deltafan_blobs::BlobStores;
use deltafan_center::{
    machine::{Center, CommitId, Job, LinkId, Loader, Now, Output, Request, RequestId, Response, Settings},
    store::{Batch, MemoryRows, StoreError},
};
use deltafan_link::{Down, Hello, Transfer, Trust, Up, codec};

use super::{
    Alarm, World,
    blobs::CenterBlobs,
    channel_of,
    network::{PipeId, Way},
};
use crate::facts::{Fact, Rule};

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
    pub(super) wall_at_start: SystemTime,
}

struct Process {
    machine: Center,
    alarm: Alarm,
    callers: BTreeMap<RequestId, Caller>,
    /// The relay at the other end of each link.
    links: BTreeMap<PipeId, usize>,
}

impl CenterNode {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let settings = Settings {
            history_versions: [2, 4, 1000][random.usize(..3)],
            redeliver_after: Duration::from_secs(4),
            audit_every: None,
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
            wall_at_start: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
        }
    }
}

/// A message as it comes out at the other end of a link.
macro_rules! through_the_codec {
    ($message:expr) => {
        codec::decode(&codec::encode(&$message)).expect("what is encoded decodes")
    };
}

impl World {
    fn center_now(&self) -> Now {
        Now { instant: self.now, wall: self.center.wall_at_start + (self.now - self.began) }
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
            links: BTreeMap::new(),
        });
        self.note(Fact::Remark("the center starts".into()));
        let reading_ms = if self.stormy && self.one_in(3) { 3000 } else { 0 };
        self.in_this_life(Some(reading_ms), |world| {
            world.with_center(|center, now| center.handle_ledger_loaded(ledger, now));
            world.read_histories();
        });
    }

    pub(super) fn kill_center(&mut self) {
        let Some(process) = self.center.process.take() else { return };
        self.note(Fact::CenterCrashed);
        process.links.into_iter().for_each(|(link, relay)| self.break_link(link, relay));
        process.callers.into_values().for_each(|caller| caller(self, None));
    }

    pub(super) fn call(
        &mut self,
        request: Request,
        caller: impl FnOnce(&mut Self, Option<Response>) + 'static,
    ) {
        let id = RequestId(self.next_serial());
        let Some(process) = &mut self.center.process else { return caller(self, None) };
        process.callers.insert(id, Box::new(caller));
        self.with_center(|center, now| center.handle_request(id, request, now));
    }

    /// Returns false if the center is down.
    pub(super) fn accept_link(&mut self, link: PipeId, relay: usize, hello: &Hello) -> bool {
        let Some(process) = &mut self.center.process else { return false };
        process.links.insert(link, relay);
        self.send_down(
            link,
            Down::Welcome {
                trust: Trust { keys: vec![self.key.update_key()], ..Trust::default() },
                features: Default::default(),
            },
        );
        self.with_center(|center, now| center.handle_relay_up(LinkId(link as u64), hello, None, now));
        true
    }

    /// Each end notices in its own time.
    pub(super) fn break_link(&mut self, link: PipeId, relay: usize) {
        if self.cut(link) {
            self.after(0..2500, move |world| world.relay_loses_link(relay, link));
            self.after(0..2500, move |world| {
                if world.center.process.as_mut().and_then(|process| process.links.remove(&link)).is_some() {
                    world.with_center(|center, now| center.handle_relay_down(LinkId(link as u64), now));
                }
            });
        }
    }

    pub(super) fn send_up(&mut self, link: PipeId, mut message: Up) {
        (self.bug.up)(&mut message);
        // The center takes the fleet's blobs before its machine hears of the content.
        let fetched = if let Up::Fetched { changes, .. } = &message { &changes[..] } else { &[] };
        let blobs = fetched
            .iter()
            .filter(|change| change.blob().is_some())
            .filter_map(|change| change.value.as_ref());
        let blobs: Vec<_> =
            blobs.map(|blob| blob.load().expect("a relay has what it holds").into()).collect();
        let message = through_the_codec!(message);
        self.send(link, Way::Up, move |world| {
            blobs.iter().for_each(|blob| world.center.blobs.hold(blob));
            world.with_center(|center, now| center.handle_relay_message(LinkId(link as u64), message, now));
        });
    }

    fn send_down(&mut self, link: PipeId, message: Down) {
        let Some(&relay) = self.center.process.as_ref().and_then(|process| process.links.get(&link)) else {
            return;
        };
        self.note(match &message {
            Down::Transfer(transfer) => transferred(relay, transfer),
            Down::Settled { .. } => Fact::Told { relay, kind: "settled" },
            Down::Probe { .. } => Fact::Told { relay, kind: "probe" },
            Down::Diverged(_) => Fact::Told { relay, kind: "diverged" },
            Down::LookedUp { .. } => Fact::Told { relay, kind: "looked up" },
            _ => Fact::Told { relay, kind: "other" },
        });
        let aside = message.may_overtake() && self.stormy && self.one_in(6);
        let message = through_the_codec!(message);
        let arrive = move |world: &mut Self| world.relay_hears(relay, link, message);
        if aside { self.send_aside(link, Way::Down, arrive) } else { self.send(link, Way::Down, arrive) }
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
        let Some(process) = &mut self.center.process else { return };
        match output {
            Output::Reply(request, answer) => {
                let caller = process.callers.remove(&request).expect("a request is answered once");
                caller(self, Some(answer));
            }
            Output::Close(LinkId(link), _) => {
                if let Some(relay) = process.links.remove(&(link as usize)) {
                    self.break_link(link as usize, relay);
                }
            }
            Output::Send(LinkId(link), message) => self.send_down(link as usize, message),
            Output::Commit(id, batch) => self.commit(id, batch),
            Output::Job(job) => self.run_job(job),
            Output::Record(_) | Output::Yield => {}
        }
    }

    /// A crash may come before the write, or between it and its answer.
    fn commit(&mut self, id: CommitId, batch: Batch) {
        let slow_ms = self.center.next_commit_ms.take();
        self.in_this_life(slow_ms, move |world| {
            let outcome = if world.center.disk_full_until > Some(world.now) {
                Err(StoreError::Unavailable("the disk is full".into()))
            } else {
                world.center.rows.apply(&batch);
                Ok(())
            };
            world.in_this_life(None, move |world| {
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
    let rule = transfer.candidate.as_ref().map(|candidate| Rule {
        version: candidate.position.position.version.get(),
        digest: candidate.position.position.digest.to_string(),
        labels: candidate.admission.labels.iter().map(ToString::to_string).collect(),
        regions: candidate.admission.regions.iter().map(ToString::to_string).collect(),
        max_rank: candidate.admission.max_rank,
        origin: candidate.admission.origin,
    });
    let stable = transfer.stable.as_ref().map(|stable| stable.position.digest.to_string());
    Fact::Transferred { channel: channel_of(&transfer.channel), relay, stable, rule }
}
