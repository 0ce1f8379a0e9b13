//! What every part of a run shares: its options, its directory, its cores and its progress line.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tempfile::TempDir;

use crate::limits;
use crate::options::Options;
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
}

impl Run {
    pub(crate) fn prepare(options: Options) -> Result<Self> {
        let generators = limits::check(&options)?;
        let placement = if options.one_core() { Placement::one_core()? } else { Placement::shared()? };
        let directory =
            TempDir::with_prefix("deltafan-loadtest-").context("cannot make a temporary directory")?;
        let certificate = options.tls.then(|| Certificate::create(directory.path())).transpose()?;
        Ok(Self { options, generators, placement, certificate, progress: ProgressLine::new()?, directory })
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
