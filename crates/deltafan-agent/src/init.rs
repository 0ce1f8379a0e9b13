//! The agent and the init system: as a unit of systemd, or as the first process of a container.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

pub(crate) fn is_first_process() -> bool {
    std::process::id() == 1
}

/// Runs the agent as a child, and reaps every orphan. In the agent itself that would take the statuses of its commands.
pub(crate) async fn supervise() -> anyhow::Result<ExitCode> {
    let (mut ended, mut terminate, mut interrupt) =
        (signal(SignalKind::child())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_else(|_| name.clone().into());
    let agent = Pid::from_child(
        &Command::new(program).arg0(name).args(arguments).spawn().context("cannot start the agent")?,
    );
    loop {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == agent {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(code
                    .and_then(|code| u8::try_from(code).ok())
                    .map_or(ExitCode::FAILURE, ExitCode::from));
            }
        }
        tokio::select! {
            _ = ended.recv() => continue,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        let _ = kill_process(agent, Signal::TERM);
    }
}

/// Says that no directory holds half of a version, so that a service which is ordered after the agent may start.
pub(crate) fn tell_systemd_ready() {
    let Ok(path) = std::env::var("NOTIFY_SOCKET") else { return };
    let address = path
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&path), SocketAddr::from_abstract_name);
    if let Err(error) =
        address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address))
    {
        tracing::warn!("cannot tell systemd that the agent is ready: {error}");
    }
}
