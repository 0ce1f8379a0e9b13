//! Runs an operator's shell line with a time limit, and keeps a bounded part of what it prints.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

// How much of the start and the end of an output is kept. With the words before them, they fit in a reason of 1 KiB.
const HEAD_BYTES: usize = 300;
const TAIL_BYTES: usize = 600;
/// The most that a pipe can still hold once its writer has exited.
const PIPE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 8192;
/// A shell whose child was ended by a signal exits with this plus the signal's number.
pub(crate) const SIGNAL_EXIT_BASE: i32 = 128;
/// How much later than a command the agent itself may get the signal of a shutdown.
const SHUTDOWN_LAG: Duration = Duration::from_secs(2);

/// One of `--check`, `--reload`, `--health` and `--exec`.
#[derive(Clone, Debug)]
pub(crate) struct ShellLine {
    pub(crate) flag: &'static str,
    pub(crate) line: String,
    pub(crate) time_limit: Duration,
}

/// Why a command did not succeed.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Failure {
    pub(crate) reason: String,
    was_killed: bool,
}

impl Failure {
    /// Whether the command ended because the machine is going down. If a signal ended it, this waits a moment for the
    /// agent to get one too.
    pub(crate) async fn is_caused_by_shutdown(&self, stop: &CancellationToken) -> bool {
        stop.is_cancelled()
            || (self.was_killed && tokio::time::timeout(SHUTDOWN_LAG, stop.cancelled()).await.is_ok())
    }
}

/// Whether one of the signals of a shutdown has ended the shell, or the program that it ran.
fn was_killed(status: ExitStatus) -> bool {
    let number = status.signal().or(status.code().map(|code| code - SIGNAL_EXIT_BASE));
    [Signal::HUP, Signal::INT, Signal::KILL, Signal::TERM]
        .iter()
        .any(|signal| Some(signal.as_raw()) == number)
}

impl ShellLine {
    /// Gives what the command printed.
    pub(crate) async fn run(&self, variables: &[(&str, &OsStr)], input: &[u8]) -> Result<String, Failure> {
        let mut output = Excerpt::default();
        let status = self.supervise(variables, input, &mut output).await;
        let failure = match &status {
            Ok(Some(status)) if status.success() => return Ok(output.text()),
            Ok(Some(status)) => format!("failed ({status})"),
            Ok(None) => format!("timed out after {}", humantime::format_duration(self.time_limit)),
            Err(error) => format!("could not run ({error})"),
        };
        let reason = match output.text() {
            text if text.is_empty() => format!("{} {failure}", self.flag),
            text => format!("{} {failure}: {text}", self.flag),
        };
        Err(Failure { reason, was_killed: status.ok().flatten().is_some_and(was_killed) })
    }

    /// Runs the command and collects its output. Gives `None` if the time limit has passed.
    async fn supervise(
        &self,
        variables: &[(&str, &OsStr)],
        input: &[u8],
        output: &mut Excerpt,
    ) -> io::Result<Option<ExitStatus>> {
        let (reader, writer) = io::pipe()?;
        let mut child = Command::new("/bin/sh")
            .args(["-c", &self.line])
            .env_remove("DELTAFAN_TOKEN")
            .env_remove("NOTIFY_SOCKET")
            .env_remove("DELTAFAN_MESSAGE")
            .env_remove("DELTAFAN_MISSED")
            .envs(variables.iter().copied())
            .stdin(as_a_file(input)?)
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        let mut group = ProcessGroup { leader: child.id().and_then(|id| Pid::from_raw(id.cast_signed())) };
        let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let mut buffer = vec![0; READ_BYTES];

        let collect = async {
            while let Ok(count @ 1..) = reader.read(&mut buffer).await {
                output.push(&buffer[..count]);
            }
        };
        // The wait ends when the command exits, and not when its output ends, because a daemon may inherit the pipe.
        let status = tokio::select! {
            status = child.wait() => Some(status?),
            () = tokio::time::sleep(self.time_limit) => None,
            () = async { collect.await; std::future::pending().await } => None,
        };
        if status.is_some() {
            // A command that has exited by itself may leave daemons running.
            group.leader = None;
        }
        drop(group);

        // What is still in the pipe is read without waiting. If the pipe does not end, something else holds it open.
        for _ in 0..PIPE_BYTES / buffer.len() {
            match rustix::io::read(&reader, &mut buffer[..]) {
                Ok(0) => return Ok(status),
                Ok(count) => output.push(&buffer[..count]),
                Err(_) => break,
            }
        }
        if let Err(error) = discard_the_rest(reader) {
            tracing::warn!("a daemon that {} has started may die at its next output: {error}", self.flag);
        }
        Ok(status)
    }
}

/// Leaves the pipe to `cat`, which outlives the agent and ends with the daemon that has inherited the pipe. Closing it
/// would kill that daemon with SIGPIPE when it next logs a line.
fn discard_the_rest(reader: pipe::Receiver) -> io::Result<()> {
    let mut cat = Command::new("cat");
    cat.stdin(reader.into_blocking_fd()?)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .map(drop)
}

/// The input is given as a file in memory. A pipe would end early if the agent died, and the command would then take the
/// start of a message for the whole.
fn as_a_file(input: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
    file.write_all_at(input, 0).map(|()| file)
}

/// Dropping this kills a command that has not ended, with all that it has started.
struct ProcessGroup {
    leader: Option<Pid>,
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.leader {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// The start and the end of an output, which is where programs put the cause of a failure.
#[derive(Default)]
struct Excerpt {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Excerpt {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() > HEAD_BYTES + TAIL_BYTES {
            self.bytes.drain(HEAD_BYTES..self.bytes.len() - TAIL_BYTES);
            self.is_cut = true;
        }
    }

    fn text(&self) -> String {
        // The usual replacement character is three bytes long, and would break the bound.
        let decode = |bytes| String::from_utf8_lossy(bytes).replace(char::REPLACEMENT_CHARACTER, "?");
        let text = if self.is_cut {
            let (head, tail) = self.bytes.split_at(HEAD_BYTES);
            format!("{} [...] {}", decode(head), decode(tail))
        } else {
            decode(&self.bytes)
        };
        text.trim().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(line: &str, limit_ms: u64) -> ShellLine {
        ShellLine { flag: "--check", line: line.into(), time_limit: Duration::from_millis(limit_ms) }
    }

    #[tokio::test]
    async fn input_and_variables_reach_the_command_as_text() {
        let variables = [("WORD", OsStr::new("$(exit 1); b"))];
        let output = check(r#"cat; echo "$WORD" >&2"#, 20_000).run(&variables, b"a ").await;
        assert_eq!(output.unwrap(), "a $(exit 1); b");
    }

    #[tokio::test]
    async fn long_output_keeps_its_start_and_end_within_a_reason() {
        let line = r"echo first; head -c 3000000 /dev/zero | tr '\0' '\377'; echo last; exit 7";
        let reason = check(line, 20_000).run(&[], &vec![0; 1 << 20]).await.unwrap_err().reason;
        assert!(reason.starts_with("--check failed (exit status: 7): first"), "{reason}");
        assert!(reason.ends_with("last") && reason.len() <= 1024, "{reason}");
    }

    #[tokio::test]
    async fn daemon_that_keeps_the_output_open_does_not_hold_up_the_command() {
        let pid = check("sleep 60 & echo $!", 20_000).run(&[], b"").await.unwrap();
        let pid = Pid::from_raw(pid.parse().unwrap()).unwrap();
        rustix::process::kill_process(pid, Signal::KILL).expect("the daemon was left running");
    }

    #[tokio::test]
    async fn time_limit_kills_the_children_too() {
        let reason = check("sleep 600 & echo $!; wait", 1000).run(&[], b"").await.unwrap_err().reason;
        let pid = reason.strip_prefix("--check timed out after 1s: ").unwrap();
        let running = || std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
        let gone = async {
            while running() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(20), gone).await.unwrap();
    }
}
