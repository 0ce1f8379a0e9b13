//! What other tools take for the same edit.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::clock::Moment;

/// The two files, and a directory for what the tools make.
pub(super) struct Tools<'a> {
    pub(super) old: &'a Path,
    pub(super) new: &'a Path,
    pub(super) scratch: &'a Path,
}

impl Tools<'_> {
    pub(super) fn zstd_bytes(&self) -> Result<f64> {
        Ok(output(Command::new("zstd").args(["-3", "-c", "--"]).arg(self.old))?.len() as f64)
    }

    /// The size of zstd's patch, and the shortest of three times that it took.
    pub(super) fn zstd_patch(&self) -> Result<(f64, Duration)> {
        let (mut zstd, mut patch) = (Command::new("zstd"), (0.0, Duration::MAX));
        zstd.args(["-3", "-c", "--patch-from"]).arg(self.old).arg("--").arg(self.new);
        for _ in 0..3 {
            let started_at = Moment::now();
            patch = (output(&mut zstd)?.len() as f64, started_at.elapsed().min(patch.1));
        }
        Ok(patch)
    }

    /// Both ways together.
    pub(super) fn rsync_bytes(&self) -> Result<f64> {
        let (copy, mut rsync) = (self.scratch.join("rsync-copy"), Command::new("rsync"));
        fs::copy(self.old, &copy)?;
        rsync.args(["-z", "-L", "--no-whole-file", "--ignore-times", "--stats", "--no-human-readable"]);
        let stats = String::from_utf8(output(rsync.arg(std::path::absolute(self.new)?).arg(copy))?)?;
        let total = |way| {
            let figure = stats.lines().find_map(|line| line.strip_prefix(way)?.trim().parse::<f64>().ok());
            figure.with_context(|| format!("rsync did not print {way:?}"))
        };
        Ok(total("Total bytes sent:")? + total("Total bytes received:")?)
    }

    pub(super) fn bsdiff_patch(&self) -> Result<(f64, Duration)> {
        let (patch, started_at) = (self.scratch.join("bsdiff-patch"), Moment::now());
        output(Command::new("bsdiff").args([self.old, self.new, &patch]))?;
        Ok((fs::metadata(patch)?.len() as f64, started_at.elapsed()))
    }
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}
