//! The child processes of a run. None outlives the conductor, however that ends.

pub(crate) mod launch;
pub(crate) mod orders;
pub(crate) mod placement;
pub(crate) mod usage;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use self::usage::Usage;

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
const LOG_LINES_SHOWN: usize = 8;

/// What a child process runs.
#[derive(Clone, Copy)]
pub(crate) enum Program<'a> {
    /// This executable under another name, which `main` takes for the role to play.
    Role(&'static str),
    Installed(&'a Path),
    /// The executable of this name in the directory of another build.
    OfBuild(&'a Path, &'static str),
}

/// A real center and its publishers have machines of their own. Here they would get a thirtieth of the
/// cores, beside the relays and generators, so those run at a low priority, as do the floor and the peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    Low,
}

/// A child that is spoken to in lines, and killed when dropped.
pub(crate) struct Process {
    name: String,
    child: Child,
    stdin: ChildStdin,
    stdout: Lines<BufReader<ChildStdout>>,
    log: PathBuf,
    pub(crate) usage: Usage,
}

impl Process {
    /// Starts `program` on `cores` at a low priority, with its standard error in `directory/NAME.log`.
    pub(crate) fn spawn(
        name: String,
        program: Program<'_>,
        arguments: &[String],
        cores: &[usize],
        directory: &Path,
    ) -> Result<Self> {
        Self::spawn_at(Priority::Low, name, program, arguments, cores, directory)
    }

    pub(crate) fn spawn_at(
        priority: Priority,
        name: String,
        program: Program<'_>,
        arguments: &[String],
        cores: &[usize],
        directory: &Path,
    ) -> Result<Self> {
        let log = directory.join(format!("{name}.log"));
        let mut command = Command::new(launch::OWN_EXECUTABLE);
        command.arg0(launch::ROLE).args(launch::arguments(program, cores, priority)).args(arguments);
        // The servers would take the operator's own settings from these. The kind of link is theirs to choose.
        for (variable, _) in std::env::vars_os() {
            if variable.as_encoded_bytes().starts_with(b"DELTAFAN_") && variable != "DELTAFAN_LINK" {
                command.env_remove(variable);
            }
        }
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            // Out of the terminal's reach, so that Ctrl-C ends a run in the conductor's order.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        let stdin = child.stdin.take().context("no standard input")?;
        let stdout = BufReader::new(child.stdout.take().context("no standard output")?).lines();
        let usage = Usage::of(child.id().context("no process id")?);
        Ok(Self { name, child, stdin, stdout, log, usage })
    }

    pub(crate) async fn write_line(&mut self, line: &[u8]) -> Result<()> {
        let written = self.stdin.write_all(&[line, b"\n"].concat()).await;
        written.map_err(|_| self.failure("has ended"))
    }

    pub(crate) async fn read_line(&mut self) -> Result<String> {
        match tokio::time::timeout(SILENCE_LIMIT, self.stdout.next_line()).await {
            Ok(Ok(Some(line))) => Ok(line),
            Ok(_) => Err(self.failure("has ended")),
            Err(_) => Err(self.failure("does not answer")),
        }
    }

    pub(crate) fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => Err(self.failure(&format!("has ended ({status})"))),
            None => Ok(()),
        }
    }

    /// Returns once its standard error holds `text`.
    pub(crate) async fn await_log(&mut self, text: &str, patience: Duration) -> Result<()> {
        let deadline = tokio::time::Instant::now() + patience;
        while !fs::read_to_string(&self.log)?.contains(text) {
            self.ensure_running()?;
            if deadline < tokio::time::Instant::now() {
                return Err(self.failure(&format!("does not say {text:?}")));
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    /// Waits for its end.
    pub(crate) async fn succeeds(&mut self) -> Result<()> {
        let status = self.child.wait().await?;
        if status.success() { Ok(()) } else { Err(self.failure(&format!("has failed ({status})"))) }
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub(crate) async fn kill(&mut self) -> Result<()> {
        Ok(self.child.kill().await?)
    }

    /// An error that quotes the end of the log, which is about to be deleted with the run's directory.
    pub(crate) fn failure(&self, what: &str) -> anyhow::Error {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let skipped = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
        let tail: String = log.lines().skip(skipped).map(|line| format!("\n  {line}")).collect();
        anyhow!("{} {what}{tail}", self.name)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A dying server may still write a file, which would defeat the removal of its directory.
        if self.child.start_kill().is_ok() {
            while matches!(self.child.try_wait(), Ok(None)) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
