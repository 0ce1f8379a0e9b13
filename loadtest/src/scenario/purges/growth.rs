//! Whether a program's memory and disk level off under a steady load.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::Process;
use crate::report::{Bound, Report};

const SAMPLES: usize = 150;
const BLOCK_BYTES: u64 = 512;

pub(super) struct Growth {
    name: &'static str,
    cores: f64,
    memory_kib: Vec<u64>,
    disk_kib: Vec<u64>,
}

impl Growth {
    /// Samples each named process and its directory, evenly over `duration`.
    pub(super) async fn watch<const N: usize>(
        mut programs: [(&'static str, &mut Process, PathBuf); N],
        duration: Duration,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (name, process, directory) in &mut programs {
            fs::metadata(&directory).with_context(|| format!("the {name} has no directory"))?;
            let growth = Self { name, cores: 0.0, memory_kib: Vec::new(), disk_kib: Vec::new() };
            all.push((growth, process.usage.cpu()?));
        }
        let mut ticks = tokio::time::interval(duration / SAMPLES as u32);
        ticks.tick().await;
        for _ in 0..SAMPLES {
            ticks.tick().await;
            for ((growth, cpu_before), (_, process, directory)) in all.iter_mut().zip(&mut programs) {
                process.ensure_running()?;
                growth.cores = (process.usage.cpu()? - *cpu_before).div_duration_f64(duration);
                growth.memory_kib.push(process.usage.resident_kib()? as u64);
                growth.disk_kib.push(disk_bytes(directory) / 1024);
            }
        }
        Ok(all.into_iter().map(|(growth, _)| growth).collect())
    }

    /// The channel fills in the first third, so the last is compared with the middle one.
    pub(super) fn add_to(&self, report: &mut Report) {
        let name = self.name;
        report.add(&format!("{name}.cores"), &format!("{name}: CPU"), self.cores, "cores");
        for (what, series) in [("memory", &self.memory_kib), ("disk", &self.disk_kib)] {
            let peak_mib = |third: usize| {
                let samples = series.iter().skip(third * SAMPLES / 3).take(SAMPLES / 3);
                samples.copied().max().unwrap_or(0) as f64 / 1024.0
            };
            let (key, label) = (format!("{name}.{what}"), format!("  {what}, peak of the last third"));
            report.add(&format!("{key}_mib"), &label, peak_mib(2), "MiB");
            report
                .add(
                    &format!("{key}_growth"),
                    "    ÷ that of the middle third",
                    peak_mib(2) / peak_mib(1),
                    "×",
                )
                .target(Bound::AtMost(1.1), "once the channel is full");
            report.add_detail(&format!("{key}_kib_series"), series.clone());
        }
    }
}

/// A file that goes while it is being counted takes no room.
fn disk_bytes(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() { disk_bytes(&entry.path()) } else { metadata.blocks() * BLOCK_BYTES })
    });
    sizes.sum()
}
