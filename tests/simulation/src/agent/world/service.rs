//! The service that reads the directory, and its three commands.

use deltafan_agent::mirror::{Command, Failure, FailureKind, Reply};

use super::disk::{Space, reply_of};
use super::publisher::Flaw;
use super::script::STORM_MS;
use super::{Bug, Crash, World};
use crate::agent::facts::{Fact, Files};

/// For how long the service bears a value with [`Flaw::FailsHealthLater`].
const LATE_FAILURE_MS: u64 = 4_000;

#[derive(Default)]
pub(super) struct Service {
    /// The files that the service is running.
    pub(super) loaded: Files,
    loaded_at_ms: u64,
    /// Until then the service is unwell whatever its files are, and may refuse to reload.
    pub(super) ill_until_ms: u64,
    /// The machine has rebooted, and the service starts once the agent has taken the directory.
    is_down: bool,
}

impl World {
    pub(super) fn run_command(&mut self, command: Command) -> Result<Reply, Crash> {
        let result = match command {
            Command::Check => self.check(),
            Command::Reload => self.reload()?,
            Command::Health => self.health(),
        };
        Ok(reply_of(result))
    }

    fn take_time(&mut self) {
        let longest_ms = if self.goes_wrong(self.rates.slowness) { 5_000 } else { 50 };
        let duration_ms = self.random.u64(1..longest_ms);
        self.pass(duration_ms);
    }

    fn check(&mut self) -> Result<(), Failure> {
        // The copy for the check is made through the stage, so a stage that is still there is undone.
        self.undo_switch();
        self.write("copying for the check", Space::Needed)?;
        self.take_time();
        let passed = !self.publisher.has_flaw(&self.disk.compared, Flaw::FailsCheck);
        self.note(Fact::Checked { files: self.disk.compared.clone(), passed });
        if passed { Ok(()) } else { Err(Failure::new(FailureKind::Check, "--check failed")) }
    }

    fn reload(&mut self) -> Result<Result<(), Failure>, Crash> {
        let files = self.disk.directory.clone();
        let reboots = self.publisher.has_flaw(&files, Flaw::RebootsOnReload);
        let is_too_ill = self.now_ms < self.service.ill_until_ms && self.random.u8(..4) == 0;
        let passed = !reboots && !is_too_ill && !self.publisher.has_flaw(&files, Flaw::FailsReload);
        self.note(Fact::Reloaded { files, passed });
        // A reload that fails may have loaded the files all the same.
        if passed || self.random.bool() {
            self.load_directory();
        }
        self.take_time();
        if reboots {
            self.reboot();
            return Err(Crash);
        }
        Ok(if passed { Ok(()) } else { Err(Failure::new(FailureKind::Other, "--reload failed")) })
    }

    fn health(&mut self) -> Result<(), Failure> {
        self.take_time();
        let Service { loaded, loaded_at_ms, ill_until_ms, .. } = &self.service;
        let is_late = self.now_ms > loaded_at_ms + LATE_FAILURE_MS;
        let is_harmed = self.publisher.has_flaw(loaded, Flaw::FailsHealth)
            || (is_late && self.publisher.has_flaw(loaded, Flaw::FailsHealthLater));
        let passed = !is_harmed && self.now_ms >= *ill_until_ms;
        self.note(Fact::HealthRan { passed });
        if passed || self.bug == Some(Bug::HideIllness) {
            Ok(())
        } else {
            Err(Failure::new(FailureKind::Other, "--health failed"))
        }
    }

    fn load_directory(&mut self) {
        self.service.loaded = self.disk.directory.clone();
        self.service.loaded_at_ms = self.now_ms;
    }

    /// A service without `--reload` follows every change of the directory by itself.
    pub(super) fn notice_directory(&mut self) {
        self.note(Fact::Holds { files: self.disk.directory.clone() });
        if !self.setup.has_reload {
            self.load_directory();
        }
    }

    pub(super) fn reboot(&mut self) {
        self.is_killed = true;
        self.service.is_down = true;
        self.disk.has_rebooted_since_watch = true;
    }

    pub(super) fn start_service_after_reboot(&mut self) {
        if std::mem::take(&mut self.service.is_down) {
            self.load_directory();
            self.service.ill_until_ms = STORM_MS.min(self.now_ms + self.random.u64(..5_000));
        }
    }
}
