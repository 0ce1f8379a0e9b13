//! The directory and the agent's state. This is all that outlasts a crash.

use std::collections::BTreeSet;

use deltafan_agent::mirror::{Comparison, DiskAction, Failure, FailureKind, Reply, Stored, WatchStep};

use super::publisher::Publisher;
use super::{Bug, Crash, World};
use crate::agent::facts::{Fact, Files};

/// A name with the value that it is to have, or `None` for no file.
type FileChange = (&'static str, Option<u32>);

/// What exists of a switch from its stage to its commit.
struct Journal {
    old: Vec<FileChange>,
    new: Vec<FileChange>,
    final_flag: Option<String>,
}

/// A layer's local copy.
#[derive(Clone, Default)]
pub(super) struct LocalCopy {
    /// `None` until the copy is first saved, and 0 once its only version has been taken back.
    pub(super) version: Option<u32>,
    pub(super) earlier: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Disk {
    pub(super) directory: Files,
    journal: Option<Journal>,
    pub(super) flags: BTreeSet<String>,
    pub(super) copies: Vec<LocalCopy>,
    watch: Vec<WatchStep>,
    pub(super) has_rebooted_since_watch: bool,
    pub(super) full_until_ms: u64,

    /// The files of the last comparison, and how the directory then differed from them.
    pub(super) compared: Files,
    difference: Vec<FileChange>,
}

/// Whether a write fails on a full disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Space {
    Needed,
    NotNeeded,
}

impl Disk {
    pub(super) fn new(layers: usize) -> Self {
        Self { copies: vec![LocalCopy::default(); layers], ..Self::default() }
    }

    pub(super) fn stored(&self, publisher: &Publisher) -> Stored {
        let mut applied = Vec::new();
        let mut earlier = Vec::new();
        for (layer, copy) in self.copies.iter().enumerate() {
            applied.push(publisher.received(layer, copy.version.unwrap_or(0)));
            earlier.push(
                copy.earlier.iter().filter_map(|version| publisher.received(layer, *version)).collect(),
            );
        }
        Stored {
            applied: applied.into_iter().collect(),
            earlier,
            watch: self.watch.clone(),
            has_rebooted: self.has_rebooted_since_watch,
            flags: self.flags.iter().cloned().collect(),
            has_ever_acked: self.copies[0].version.is_some(),
        }
    }

    fn compare(&mut self, files: Files) -> Comparison {
        let names: BTreeSet<_> = files.keys().chain(self.directory.keys()).copied().collect();
        let differing = names.into_iter().filter(|name| files.get(name) != self.directory.get(name));
        self.difference = differing.map(|name| (name, files.get(name).copied())).collect();
        self.compared = files;
        Comparison { is_equal: self.difference.is_empty(), is_directory_empty: self.directory.is_empty() }
    }

    fn change_file(&mut self, change: FileChange) {
        match change {
            (name, Some(value)) => self.directory.insert(name, value),
            (name, None) => self.directory.remove(name),
        };
    }
}

impl World {
    pub(super) fn perform_on_disk(&mut self, action: DiskAction) -> Result<Reply, Crash> {
        let result = match action {
            DiskAction::Compare(stack) => {
                return Ok(Reply::Compared(self.disk.compare(self.publisher.merged(&stack))));
            }
            DiskAction::Verify(stack) | DiskAction::VerifyEveryByte(stack) => {
                let is_equal = self.publisher.merged(&stack) == self.disk.directory;
                if is_equal { Ok(()) } else { Err(Failure::new(FailureKind::Other, "a file differs")) }
            }
            // Nobody else writes in this directory, and the copy for the check is not modelled.
            DiskAction::RefuseIfReplaced(_) | DiskAction::DropChecked => Ok(()),
            DiskAction::Stage { final_flag } => self.stage(final_flag),
            DiskAction::Switch => self.switch()?,
            DiskAction::Commit => self.write("commit", Space::NotNeeded).map(|()| self.disk.journal = None),
            DiskAction::Undo => self.write("undo", Space::NotNeeded).map(|()| self.undo_switch()),
            DiskAction::RaiseFlag(flag) => {
                self.write("raising a flag", Space::Needed).map(|()| _ = self.disk.flags.insert(flag))
            }
            DiskAction::LowerFlag(flag) => {
                self.write("lowering a flag", Space::NotNeeded).map(|()| _ = self.disk.flags.remove(&flag))
            }
            DiskAction::SaveWatch(steps) => self.save_watch(steps),
        };
        Ok(reply_of(result))
    }

    /// Decides whether a write works. One that fails changes nothing.
    pub(super) fn write(&mut self, during: &'static str, space: Space) -> Result<(), Failure> {
        let lacks_space = space == Space::Needed && self.now_ms < self.disk.full_until_ms;
        if lacks_space || self.goes_wrong(self.rates.disk_error) {
            self.note(Fact::DiskFailed { during });
            return Err(Failure::new(FailureKind::Disk, "the disk has failed"));
        }
        Ok(())
    }

    fn stage(&mut self, final_flag: Option<String>) -> Result<(), Failure> {
        // As on a real disk, a stage that is still there is undone to make room for the new one.
        self.undo_switch();
        let duration_ms = self.random.u64(1..200);
        self.pass(duration_ms);
        self.write("stage", Space::Needed)?;
        let disk = &mut self.disk;
        let old = disk.difference.iter().map(|(name, _)| (*name, disk.directory.get(name).copied()));
        disk.journal = Some(Journal { old: old.collect(), new: disk.difference.clone(), final_flag });
        Ok(())
    }

    /// A crash or an error may come between any two renames.
    fn switch(&mut self) -> Result<Result<(), Failure>, Crash> {
        self.note(Fact::Switching { files: self.disk.compared.clone() });
        for change in self.disk.difference.clone() {
            self.maybe_crash()?;
            if let Err(failure) = self.write("switch", Space::NotNeeded) {
                return Ok(Err(failure));
            }
            self.disk.change_file(change);
        }
        self.notice_directory();
        let disk = &self.disk;
        let has_every_file =
            disk.compared.iter().all(|(name, value)| disk.directory.get(name) == Some(value));
        Ok(if has_every_file {
            Ok(())
        } else {
            Err(Failure::new(FailureKind::Other, "a file is not as written"))
        })
    }

    /// Ends the switch that a crash has cut short.
    pub(super) fn recover_switch(&mut self) {
        let flag = self.disk.journal.as_ref().and_then(|journal| journal.final_flag.as_ref());
        if flag.is_some_and(|flag| self.disk.flags.contains(flag)) && self.bug != Some(Bug::UndoFinalSwitches)
        {
            self.end_switch(Fact::Finished, |journal| journal.new);
        } else {
            self.undo_switch();
        }
    }

    pub(super) fn undo_switch(&mut self) {
        self.end_switch(Fact::Undid, |journal| journal.old);
    }

    fn end_switch(&mut self, fact: Fact, side: fn(Journal) -> Vec<FileChange>) {
        let Some(journal) = self.disk.journal.take() else { return };
        self.note(fact);
        for change in side(journal) {
            self.disk.change_file(change);
        }
        self.notice_directory();
    }

    fn save_watch(&mut self, steps: Vec<WatchStep>) -> Result<(), Failure> {
        self.write("saving the watch", if steps.is_empty() { Space::NotNeeded } else { Space::Needed })?;
        self.disk.watch = steps;
        self.disk.has_rebooted_since_watch = false;
        Ok(())
    }
}

pub(super) fn reply_of(result: Result<(), Failure>) -> Reply {
    result.map_or_else(Reply::Failed, |()| Reply::Done)
}
