//! A process's CPU time and memory, as the kernel accounts them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

const SAMPLE_PERIOD: Duration = Duration::from_millis(10);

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
        proc_number(&format!("/proc/{}/smaps_rollup", self.pid), "Rss:")
    }

    /// The resident memory that no file backs.
    pub(crate) fn heap_kib(&self) -> Result<f64> {
        proc_number(&format!("/proc/{}/status", self.pid), "RssAnon:")
    }

    /// Through `read` and `write`, whether or not the kernel's cache spared the disk.
    pub(crate) fn read_and_written_bytes(&self) -> Result<f64> {
        ["rchar:", "wchar:"]
            .map(|field| proc_number(&format!("/proc/{}/io", self.pid), field))
            .into_iter()
            .sum()
    }
}

/// Samples the heaps of some processes, on a thread that a busy conductor does not hold up.
pub(crate) struct Peaks<const N: usize>(mpsc::Sender<()>, JoinHandle<[f64; N]>);

impl<const N: usize> Peaks<N> {
    pub(crate) fn of_heaps(processes: [&super::Process; N]) -> Self {
        let ((stop, stopped), mut peaks) =
            (mpsc::channel(), processes.map(|it| (Usage::of(it.usage.pid), 0.0)));
        let sample = move || {
            while stopped.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                peaks.iter_mut().for_each(|(usage, kib)| *kib = usage.heap_kib().unwrap_or(0.0).max(*kib));
            }
            peaks.map(|(_, kib)| kib)
        };
        Self(stop, thread::spawn(sample))
    }

    /// The largest of each, in KiB.
    pub(crate) fn end(self) -> [f64; N] {
        drop(self.0);
        self.1.join().expect("sampling does not panic")
    }
}

/// A field of a `/proc` file whose lines read `Name:   123 kB`.
pub(crate) fn proc_number(file: &str, field: &str) -> Result<f64> {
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
