//! What every part of a run shares: its options, its directory, its cores and its progress line.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tempfile::TempDir;

use crate::limits;
use crate::options::{Options, Scenario};
use crate::process::placement::Placement;
use crate::wire::tls::Certificate;

pub(crate) struct Run {
    pub(crate) options: Options,
    /// For each fleet.
    pub(crate) generators: u32,
    pub(crate) placement: Placement,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) progress: ProgressLine,
    pub(crate) directory: TempDir,
    memory_directory: Option<TempDir>,
}

impl Run {
    pub(crate) fn prepare(options: Options) -> Result<Self> {
        let generators = limits::check(&options)?;
        let placement = if options.one_core() { Placement::one_core()? } else { Placement::shared()? };
        let directory =
            TempDir::with_prefix("deltafan-loadtest-").context("cannot make a temporary directory")?;
        let certificate = options.tls.then(|| Certificate::create(directory.path())).transpose()?;
        // Relays have disks of their own. On the center's, their writes would hold up the sync of each publish.
        let in_memory = || TempDir::with_prefix_in("deltafan-loadtest-", "/dev/shm");
        let memory_directory = (options.scenario() == Scenario::Bystander).then(in_memory).transpose();
        let memory_directory = memory_directory.context("cannot make a directory in /dev/shm")?;
        let progress = ProgressLine::new()?;
        Ok(Self { options, generators, placement, certificate, progress, directory, memory_directory })
    }

    /// Where the relays keep their caches.
    pub(crate) fn relay_directory(&self) -> &Path {
        self.memory_directory.as_ref().unwrap_or(&self.directory).path()
    }
}

/// One live line on a terminal, or a line for each phase in a log.
pub(crate) struct ProgressLine(ProgressBar);

impl ProgressLine {
    fn new() -> Result<Self> {
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr_with_hz(4));
        bar.set_style(ProgressStyle::with_template("{spinner} {elapsed:>4} {prefix} {msg:.dim}")?);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(250));
        }
        Ok(Self(bar))
    }

    pub(crate) fn phase(&self, phase: impl Into<String>) {
        let phase = phase.into();
        if !io::stderr().is_terminal() {
            eprintln!("{:6.1}s {phase}", self.0.elapsed().as_secs_f64());
        }
        self.0.set_prefix(phase);
        self.0.set_message("");
    }

    pub(crate) fn detail(&self, detail: String) {
        self.0.set_message(detail);
    }

    pub(crate) fn finish(&self) {
        self.0.finish_and_clear();
    }
}
