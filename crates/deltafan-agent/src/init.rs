//! The agent and the init system: as a unit of systemd, or as the first process of a container.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::command::SIGNAL_EXIT_BASE;

pub(crate) fn is_first_process() -> bool {
    std::process::id() == 1
}

/// Runs the agent as a child process, passes signals on to it, and reaps every orphan. The agent cannot reap orphans
/// itself, because that would also take the exit statuses of its own commands.
pub(crate) async fn supervise() -> anyhow::Result<ExitCode> {
    let mut child_ended = signal(SignalKind::child())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_else(|_| name.clone().into());
    let agent = Pid::from_child(
        &Command::new(program).arg0(name).args(arguments).spawn().context("cannot start the agent")?,
    );
    loop {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == agent {
                return Ok(exit_code_of(status));
            }
        }
        tokio::select! {
            _ = child_ended.recv() => continue,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        let _ = kill_process(agent, Signal::TERM);
    }
}

/// The exit code that a shell would give for this status.
fn exit_code_of(status: WaitStatus) -> ExitCode {
    let code = status.exit_status().or(status.terminating_signal().map(|signal| SIGNAL_EXIT_BASE + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Tells systemd that no directory holds half of a version, so that a service which is ordered after the agent may start.
pub(crate) fn tell_systemd_ready() {
    let Ok(path) = std::env::var("NOTIFY_SOCKET") else { return };
    let address = match path.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&path),
    };
    let sent = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address));
    if let Err(error) = sent {
        tracing::warn!("cannot tell systemd that the agent is ready: {error}");
    }
}
