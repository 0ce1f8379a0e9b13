//! The first step of every child: tie itself to the conductor, take its cores, and become its program.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::process::{
    Resource, Rlimit, Signal, getrlimit, nice, set_parent_process_death_signal, setrlimit,
};

use super::{Priority, Program, placement};

pub(crate) const ROLE: &str = "deltafan-launch";
/// Stays valid when a rebuild replaces the file during a run.
pub(super) const OWN_EXECUTABLE: &str = "/proc/self/exe";

const LOW_PRIORITY_NICE: i32 = 10;

#[derive(Parser)]
struct Launch {
    conductor_pid: u32,
    #[arg(long, value_delimiter = ',')]
    cores: Vec<usize>,
    #[arg(long)]
    nice: i32,
    executable: OsString,
    name: OsString,
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

/// The launcher's arguments; the program's own follow them.
pub(super) fn arguments(program: Program<'_>, cores: &[usize], priority: Priority) -> Vec<OsString> {
    let (executable, name) = match program {
        Program::Role(role) => (OWN_EXECUTABLE.into(), role.into()),
        Program::Installed(path) => (path.into(), path.into()),
        Program::OfBuild(directory, role) => (directory.join(role).into(), role.into()),
    };
    let nice = if priority == Priority::Low { LOW_PRIORITY_NICE } else { 0 };
    let cores = cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    vec![
        std::process::id().to_string().into(),
        format!("--cores={cores}").into(),
        format!("--nice={nice}").into(),
        executable,
        name,
        "--".into(),
    ]
}

pub(crate) fn main() -> Result<()> {
    let launch = Launch::parse();
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(std::os::unix::process::parent_id() == launch.conductor_pid, "the conductor has already ended");
    placement::confine_thread(&launch.cores)?;
    nice(launch.nice)?;
    raise_open_files()?;
    let error = Command::new(&launch.executable).arg0(launch.name).args(launch.arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", launch.executable.display()))
}

/// Raises this process's open-file limit as far as it may go, and returns it.
pub(crate) fn raise_open_files() -> Result<u64> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    Ok(maximum.unwrap_or(u64::MAX))
}
