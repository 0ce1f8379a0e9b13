//! A process's CPU time and memory, as the kernel accounts them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) struct Usage {
    pid: u32,
    /// Threads that have ended stay here with their last reading, so the sum never falls.
    cpu_ns_by_thread: HashMap<OsString, u64>,
}

impl Usage {
    pub(crate) fn of(pid: u32) -> Self {
        Self { pid, cpu_ns_by_thread: HashMap::new() }
    }

    /// User and system time so far. `schedstat` counts nanoseconds, where `stat` has 10 ms ticks.
    pub(crate) fn cpu(&mut self) -> Result<Duration> {
        let threads =
            fs::read_dir(format!("/proc/{}/task", self.pid)).context("a measured process has ended")?;
        for thread in threads.flatten() {
            let Ok(schedstat) = fs::read_to_string(thread.path().join("schedstat")) else { continue };
            let on_cpu_ns = schedstat.split(' ').next().unwrap_or_default().parse()?;
            self.cpu_ns_by_thread.insert(thread.file_name(), on_cpu_ns);
        }
        Ok(Duration::from_nanos(self.cpu_ns_by_thread.values().sum()))
    }

    pub(crate) fn open_files(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid)).context("a measured process has ended")?.count())
    }

    pub(crate) fn resident_kib(&self) -> Result<f64> {
        proc_kib(&format!("/proc/{}/smaps_rollup", self.pid), "Rss:")
    }
}

/// A field of a `/proc` file whose lines read `Name:   123 kB`.
pub(crate) fn proc_kib(file: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.with_context(|| format!("{file} has no {field}"))?.parse()?)
}

pub(crate) fn total_cpu<'a>(processes: impl IntoIterator<Item = &'a mut super::Process>) -> Result<Duration> {
    processes.into_iter().map(|process| process.usage.cpu()).sum()
}

pub(crate) fn total_resident_kib<'a>(processes: impl IntoIterator<Item = &'a super::Process>) -> Result<f64> {
    processes.into_iter().map(|process| process.usage.resident_kib()).sum()
}
