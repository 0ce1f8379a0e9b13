//! A child process that ends with the test.

use std::fs::File;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::eventually_some;

const LOG_LINES_SHOWN: usize = 60;

/// Killed when dropped. If the test is failing then, the end of its output is printed.
pub(crate) struct Process {
    name: String,
    command: Command,
    child: Child,
    logs: TempDir,
    /// Where the output of the current run starts.
    stdout_start: usize,
}

impl Process {
    pub(crate) fn spawn(name: &str, mut command: Command) -> Self {
        let logs = TempDir::new().unwrap();
        let log = |name| File::options().create(true).append(true).open(logs.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(log("stdout")).stderr(log("stderr"));
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { name: name.to_owned(), command, child, logs, stdout_start: 0 }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// A figure from the process's `status` in `/proc`, such as `RssAnon` for now or `VmHWM` for the peak.
    pub(crate) fn memory_bytes(&self, figure: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(figure)?.strip_prefix(':')).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    /// What the current run has printed on standard output.
    pub(crate) fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.read("stdout")[self.stdout_start..]).into_owned()
    }

    /// What all runs have printed on standard error.
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&self.read("stderr")).into_owned()
    }

    /// Waits for a whole line of standard output that contains `text`.
    pub(crate) async fn prints(&mut self, text: &str) -> String {
        self.line_of(Self::stdout, text).await
    }

    /// Waits for a whole line of standard error that contains `text`.
    pub(crate) async fn logs(&mut self, text: &str) -> String {
        self.line_of(Self::log, text).await
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// `kill -9`. The process is gone on return.
    pub(crate) fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// SIGSTOP: its sockets stay open, and it reads nothing.
    pub(crate) fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub(crate) fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGTERM and waits for the exit.
    pub(crate) async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit().await
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until the process ends by itself.
    pub(crate) async fn exit(&mut self) -> ExitStatus {
        let what = format!("{} exits", self.name);
        eventually_some(&what, async || self.child.try_wait().unwrap()).await
    }

    /// Runs the same command again, after a `kill -9` if it is still running.
    pub(crate) fn respawn(&mut self) {
        self.kill();
        self.stdout_start = self.read("stdout").len();
        self.child = self.command.spawn().unwrap();
    }

    /// Like [`Self::respawn`], with another command.
    pub(super) fn respawn_as(&mut self, mut command: Command) {
        let log = |name| File::options().append(true).open(self.logs.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(log("stdout")).stderr(log("stderr"));
        self.command = command;
        self.respawn();
    }

    async fn line_of(&mut self, output: fn(&Self) -> String, text: &str) -> String {
        eventually_some(&format!("{} prints {text:?}", self.name), async || {
            let was_running = self.is_running();
            let output = output(self);
            let line = output.split_inclusive('\n').find(|line| line.ends_with('\n') && line.contains(text));
            assert!(line.is_some() || was_running, "{} exited without printing {text:?}", self.name);
            line.map(|line| line.trim_end().to_owned())
        })
        .await
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.logs.path().join(name)).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self.child.try_wait().ok().flatten();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let state = ended.map_or("running".to_owned(), |status| status.to_string());
            eprintln!("---- {} ({state}) ----", self.name);
            for output in [self.stdout(), self.log()] {
                let skipped = output.lines().count().saturating_sub(LOG_LINES_SHOWN);
                output.lines().skip(skipped).for_each(|line| eprintln!("{line:.400}"));
            }
        }
    }
}
