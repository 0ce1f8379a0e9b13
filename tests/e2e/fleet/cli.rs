//! Running a program to its end.

use std::process::{Command, Stdio};

use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::within;

pub(crate) const DELTAFAN: &str = env!("CARGO_BIN_EXE_deltafan");
pub(crate) const AGENT: &str = env!("CARGO_BIN_EXE_deltafan-agent");
pub(crate) const CENTER: &str = env!("CARGO_BIN_EXE_deltafan-center");
pub(crate) const RELAY: &str = env!("CARGO_BIN_EXE_deltafan-relay");

/// A command that inherits none of the developer's own `DELTAFAN_…` settings or proxies.
pub(crate) fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(args);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        // `DELTAFAN_LINK=tcp` runs the tests with their relays on TCP.
        if (upper.starts_with("DELTAFAN_") && upper != "DELTAFAN_LINK") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}

/// `inner`, started by a program such as `faketime` or `unshare`.
pub(crate) fn under(wrapper: &[&str], inner: &Command) -> Command {
    let mut outer = command(wrapper[0], &wrapper[1..]);
    outer.arg(inner.get_program()).args(inner.get_args());
    inner.get_current_dir().map(|dir| outer.current_dir(dir));
    outer
}

/// What a finished program left behind.
pub(crate) struct Run {
    /// `None` if a signal ended it.
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stdout_bytes: Vec<u8>,
    pub(crate) stderr: String,
    described: String,
}

impl Run {
    pub(crate) async fn of(command: Command) -> Self {
        Self::with_stdin(command, b"").await
    }

    pub(crate) async fn with_stdin(command: Command, input: &[u8]) -> Self {
        let described = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {described}: {error}"));
        let mut stdin = child.stdin.take().unwrap();
        // A program may exit without reading its input, so a failed write means nothing.
        let feed = async move { stdin.write_all(input).await.ok() };
        let (_, output) = tokio::join!(feed, within(&described, child.wait_with_output()));
        let output = output.unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stdout_bytes: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            described,
        }
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self}");
        self
    }

    /// Asserts that standard output or standard error contains `text`.
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?} from {self}");
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}, from {self}"))
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\nstdout: {:.4000}\nstderr: {:.4000}", self.described, self.stdout, self.stderr)
    }
}
