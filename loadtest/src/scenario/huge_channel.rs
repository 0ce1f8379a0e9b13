//! A directory far larger than any program's memory, from `deltafan push` to a real agent.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::client_edge::ClientEdge;
use crate::clock::Moment;
use crate::deployment::{CLI_ROLE, Deployment};
use crate::feed::noise;
use crate::fleet::Misdelivery;
use crate::generator::orders::Names;
use crate::process::usage::Peaks;
use crate::process::{Process, Program};
use crate::report::{Bound, Report};
use crate::run::Run;

/// One value takes a fifth of `--size`, and these share the rest.
const OTHER_LARGE_FILES: u64 = 32;
const SMALL_FILES: u32 = 1000;
const PIECE_BYTES: u64 = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(3600);
const MIB: f64 = (1 << 20) as f64;

pub(super) async fn huge_channel(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let (directory, names) = (run.directory.path(), deployment.names.clone());
    let (source, copy, channel) = (directory.join("source"), directory.join("copy"), names.channel(0));
    run.progress.phase("writing the files");
    write_files(&source, run.options.size_bytes())?;

    let bystander = Names { run: format!("{}-small", names.run), channels: 1 };
    let config = ClientEdge::config(deployment, &bystander)?;
    let mut small = ClientEdge::start(deployment.center.clone(), config, bystander, PATIENCE)?;
    let alone_ms = small.time_alone().await?;

    run.progress.phase("pushing them to an agent");
    let agent = deployment.start_agent(run, &copy, [])?;
    let (center, started_at) = (deployment.center.clone(), Moment::now());
    let mut push = Process::spawn(
        "push".into(),
        Program::Role(CLI_ROLE),
        &[
            "push".into(),
            channel.to_string(),
            source.display().to_string(),
            format!("--url={}", center.url()),
            format!("--token-file={}", directory.join(&names.run).join("center/admin.token").display()),
        ],
        &run.placement.others,
        directory,
    )?;
    let servers = deployment.own_servers()?;
    let heaps = Peaks::of_heaps([&servers.center, &servers.relays[0], &agent, &push]);
    let publish_ms = small.time_beside(push.succeeds()).await?;
    report.add("push_s", "deltafan push", started_at.elapsed().as_secs_f64(), "s");
    let deliver_ms = small.time_beside(center.await_acks(&names, 1.into(), 1, PATIENCE)).await?;
    report.add("last_ack_s", "  until the agent has acked", started_at.elapsed().as_secs_f64(), "s");

    for (program, kib) in ["center", "relay", "agent", "cli"].into_iter().zip(heaps.end()) {
        let figure =
            report.add(&format!("heap_mib.{program}"), &format!("peak heap: {program}"), kib / 1024.0, "MiB");
        figure.target(Bound::AtMost(256.0), "for 10 GiB");
    }
    report.add("alone_ms", "another channel's small update, publish → ack", alone_ms, "ms");
    for (key, label, ms) in [("publish", "the push", publish_ms), ("delivery", "the delivery", deliver_ms)] {
        let figure =
            report.add(&format!("beside_{key}_ms"), &format!("  the slowest beside {label}"), ms, "ms");
        figure.target(Bound::AtMost(alone_ms + 500.0), "");
    }

    let before = agent.usage.read_and_written_bytes()?;
    fs::write(source.join("small-0"), "changed")?;
    center.await_acks(&names, center.put(&channel, "small-0", "changed").await?.version, 1, PATIENCE).await?;
    let bytes = agent.usage.read_and_written_bytes()? - before;
    let figure =
        report.add("one_file_mib", "one small file changed: the agent reads and writes", bytes / MIB, "MiB");
    figure.target(Bound::AtMost(1.0), "");

    run.progress.phase("comparing the directories");
    if !Command::new("diff").arg("-qr").args([source, copy]).output()?.status.success() {
        bail!(Misdelivery::wrong(1, "the agent's directory differs from the one that was pushed".into()));
    }
    Ok(())
}

fn write_files(directory: &Path, size_bytes: u64) -> Result<()> {
    fs::create_dir(directory)?;
    for number in 0..=OTHER_LARGE_FILES {
        let file_bytes = if number == 0 { size_bytes / 5 } else { size_bytes * 4 / 5 / OTHER_LARGE_FILES };
        let mut file = File::create(directory.join(format!("large-{number}")))?;
        for start in (0..file_bytes).step_by(PIECE_BYTES as usize) {
            file.write_all(&noise(PIECE_BYTES.min(file_bytes - start)))?;
        }
        // Or the center's syncs would wait for these writes.
        file.sync_all()?;
    }
    Ok((0..SMALL_FILES)
        .try_for_each(|number| fs::write(directory.join(format!("small-{number}")), noise(256)))?)
}
