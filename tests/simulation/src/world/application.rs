//! The application on an edge, which may refuse a version or take an ack back, and its disk.

use std::{ops::Range, sync::Arc, time::Instant};

use deltafan_blobs::BlobStore;
use deltafan_client::{
    Transfer,
    machine::{Applied, Checkpoint, MessageRunner},
};
use deltafan_core::{Digest, Manifest, Value, Version, results::Results};

use super::{MESSAGES, World, messages::Saved, name_of};
use crate::facts::{Channel, Edge, Fact, Habits, MARKER_KEY};

type Received = deltafan_client::Received<Manifest>;

/// What is wrong with a version. The last character of its marker tells the application.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Flaw {
    AllRefuse = b'!',
    SomeRefuse = b'?',
    /// Most edges die before they answer.
    Kills = b'#',
    /// Most edges ack, reboot, and never return.
    Bricks = b'~',
}

impl Flaw {
    pub(super) fn mark(self) -> char {
        char::from(self as u8)
    }

    fn of(marker: &str) -> Option<Self> {
        let all = [Self::AllRefuse, Self::SomeRefuse, Self::Kills, Self::Bricks];
        all.into_iter().find(|flaw| marker.ends_with(flaw.mark()))
    }
}

/// What outlives a crash: the records that the client writes to its files.
#[derive(Default)]
pub(super) struct Disk {
    pub(super) checkpoint: Checkpoint,
    pub(super) blobs: Arc<BlobStore>,
    pub(super) saved: Saved,
    /// Someone has edited what the application applied.
    pub(super) drifted: bool,
}

pub(super) struct Application {
    applied: Applied,
    /// The version before the applied one, which a late nack goes back to.
    replaced: Option<Received>,
    /// Only on a message channel.
    pub(super) runner: Option<MessageRunner>,
    /// The newest version that the application has not yet taken.
    waiting: Option<Received>,
    is_busy: bool,
}

impl Application {
    pub(super) fn resume(channel: Channel, habits: Habits, disk: &Disk, random: fastrand::Rng) -> Self {
        let runner = (channel == MESSAGES).then(|| disk.saved.resume(habits, &disk.checkpoint, random));
        Self {
            applied: Applied::resume(disk.checkpoint.clone()),
            replaced: None,
            runner,
            waiting: None,
            is_busy: false,
        }
    }
}

impl World {
    pub(super) fn application(&mut self, edge: Edge) -> Option<&mut Application> {
        Some(&mut self.edges[edge].process.as_mut()?.application)
    }

    pub(super) fn hand_to_application(&mut self, edge: Edge, received: Received, transfer: Transfer) {
        if transfer.snapshot && std::mem::take(&mut self.edges[edge].disk.drifted) {
            self.note(Fact::Happened("repaired"));
        }
        let Some(application) = self.application(edge) else { return };
        application.waiting = Some(received);
        self.work_soon(edge);
    }

    fn work_soon(&mut self, edge: Edge) {
        let latency_ms = self.latency_ms();
        self.busy_for(latency_ms, edge, |_| {});
    }

    pub(super) fn work_at(&mut self, time: Instant, edge: Edge) {
        self.at(time, move |world| world.work_soon(edge));
    }

    /// Unless the application is busy, makes it so for a while. Then `finish` runs, and it works on.
    pub(super) fn busy_for(
        &mut self,
        busy_ms: Range<u64>,
        edge: Edge,
        finish: impl FnOnce(&mut Self) + 'static,
    ) {
        let Some(process) = self.edges[edge].process.as_mut().filter(|it| !it.application.is_busy) else {
            return;
        };
        process.application.is_busy = true;
        let life = process.life;
        self.after(busy_ms, move |world| {
            if let Some(process) = world.edges[edge].process.as_mut().filter(|process| process.life == life) {
                process.application.is_busy = false;
                finish(world);
                world.work(edge);
            }
        });
    }

    fn work(&mut self, edge: Edge) {
        let Some(application) = self.application(edge) else { return };
        match (&mut application.runner, application.waiting.take()) {
            (Some(runner), waiting) => {
                waiting
                    .into_iter()
                    .for_each(|update| runner.receive(update.convert().expect("a message is no blob")));
                self.run_messages(edge, self.now);
            }
            (None, Some(update)) => self.apply(edge, &update),
            (None, None) => {}
        }
    }

    fn apply(&mut self, edge: Edge, update: &Received) {
        let flaw = update.content.get(MARKER_KEY).map(text).and_then(|marker| Flaw::of(&marker));
        let is_frail = self.stormy && self.edges[edge].id().is_some() && !self.one_in(4);
        match flaw {
            Some(Flaw::AllRefuse) => self.nack(edge, update.version, "it does not load"),
            Some(Flaw::SomeRefuse) if edge % 2 == 1 => self.nack(edge, update.version, "it does not load"),
            Some(Flaw::Kills) if is_frail => {
                self.note(Fact::Happened("killed by a version"));
                self.destroy_edge(edge);
            }
            Some(Flaw::Bricks) if is_frail => {
                self.ack(edge, update, None, None);
                self.busy_for(0..700, edge, move |world| {
                    world.note(Fact::Happened("bricked by a version"));
                    world.retire_edge(edge);
                });
            }
            _ => self.ack(edge, update, None, None),
        }
    }

    pub(super) fn ack(
        &mut self,
        edge: Edge,
        update: &Received,
        result: Option<String>,
        results: Option<Box<Results>>,
    ) {
        let Some(Application { applied, replaced, .. }) = self.application(edge) else { return };
        if let Some(earlier) = applied.received().filter(|earlier| earlier.version < update.version) {
            *replaced = Some(earlier.clone());
        }
        let checkpoint = applied.prepare_ack(update, result).expect("the result is short");
        let answer = applied.ack(checkpoint.clone(), results);
        self.edges[edge].disk.checkpoint = checkpoint;
        self.note(Fact::Acked { edge, version: update.version.get() });
        self.answer(edge, answer);
    }

    pub(super) fn nack(&mut self, edge: Edge, version: Version, reason: &str) {
        let Some(application) = self.application(edge) else { return };
        let answer = application.applied.nack(version, reason);
        self.note(Fact::Nacked { edge, version: version.get() });
        self.answer(edge, answer);
    }

    /// The service fails some time after its ack, and goes back one version.
    pub(super) fn take_ack_back(&mut self, edge: Edge) {
        let Some(Application { applied, replaced, runner: None, .. }) = self.application(edge) else {
            return;
        };
        let Some((restored, rejected)) = replaced.take().zip(applied.received().map(|it| it.version)) else {
            return;
        };
        let (checkpoint, answers) =
            applied.take_back("it leaks", Some(&restored)).expect("a version is applied");
        self.edges[edge].disk.checkpoint = checkpoint;
        self.note(Fact::Nacked { edge, version: rejected.get() });
        self.note(Fact::TookBack { edge, version: rejected.get() });
        answers.into_iter().for_each(|answer| self.answer(edge, answer));
    }

    pub(super) fn audit_edge(&mut self, edge: Edge, id: u64) {
        let (channel, drifted) = (name_of(self.edges[edge].channel), self.edges[edge].disk.drifted);
        let Some(Application { applied, .. }) = self.application(edge) else { return };
        let found = if drifted { Digest::from_bytes([0; 32]) } else { applied.content().digest() };
        let report = applied.audit_report(channel, id, found);
        self.say(edge, vec![report]);
    }
}

pub(super) fn text(value: &Value) -> String {
    String::from_utf8_lossy(&value.load().expect("a value that is held can be read")).into_owned()
}
