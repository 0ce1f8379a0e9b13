//! What an edit of a real file costs on each hop, and how soon a fleet has it.

mod tools;

use std::fs;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use deltafan_api::PublishRequest;
use deltafan_blobs::PASSED_ON_BYTES;
use deltafan_core::Change;
use reqwest::Method;

use self::tools::Tools;
use super::steady::connect_with_references;
use crate::client_edge::ClientEdge;
use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::local::LINK_RECEIVED;
use crate::generator::orders::Names;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::rounds::Contender;
use crate::run::Run;

const ALLOWANCE_BYTES: f64 = 2048.0;

pub(super) async fn edit(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let [old_path, new_path] = &run.options.files[..] else { unreachable!("the flag takes two files") };
    let read = |path| fs::read(path).map(Bytes::from).with_context(|| format!("cannot read {path:?}"));
    let (old, new) = (read(old_path)?, read(new_path)?);
    ensure!(old != new, "the two files are equal");
    report.add("file_bytes", "the file", old.len() as f64, "B");

    run.progress.phase("running zstd, rsync and bsdiff");
    let tools = Tools { old: old_path, new: new_path, scratch: run.directory.path() };
    let (zstd_bytes, (patch_bytes, patch_time)) = (tools.zstd_bytes()?, tools.zstd_patch()?);
    report.add("zstd_bytes", "  zstd -3", zstd_bytes, "B");
    report.add("zstd_patch_bytes", "the edit with zstd -3 --patch-from", patch_bytes, "B");
    report.add("zstd_patch_ms", "  in", millis(patch_time), "ms");
    match tools.rsync_bytes() {
        Ok(bytes) => _ = report.add("rsync_bytes", "  with rsync -z, both ways", bytes, "B"),
        Err(cause) => report.note(format!("rsync was not measured: {cause}")),
    }
    match tools.bsdiff_patch() {
        Ok((bytes, time)) => {
            report.add("bsdiff_bytes", "  with bsdiff", bytes, "B");
            report.add("bsdiff_ms", "  in", millis(time), "ms");
        }
        Err(cause) => report.note(format!("bsdiff was not measured: {cause}")),
    }

    run.progress.phase("counting the bytes to one edge");
    let (put, edit_bound) = (
        |key: &str, value: &Bytes| anyhow::Ok(Change::put(key.parse()?, value.clone())),
        2.0 * patch_bytes + ALLOWANCE_BYTES,
    );
    let steps = [
        ("new", "a new value", vec![put("first", &old)?], 1.1 * zstd_bytes),
        ("edit", "the edit", vec![put("first", &new)?], edit_bound),
        ("rollback", "back to the value before", vec![put("first", &old)?], ALLOWANCE_BYTES),
        ("rename", "renamed", vec![Change::delete("first".parse()?), put("second", &old)?], ALLOWANCE_BYTES),
    ];
    let (mut meter, mut is_pushed) = (Meter::start(run, deployment).await?, true);
    for (key, label, changes, most_bytes) in steps {
        let hops = [("link", "center → relay"), ("edge", "relay → edge")];
        for ((hop, way), bytes) in hops.into_iter().zip(meter.publish(changes).await?) {
            let figure = report.add(&format!("{key}.{hop}_bytes"), &format!("{label}: {way}"), bytes, "B");
            figure.target(Bound::AtMost(most_bytes.round()), "");
            is_pushed &= (key, hop) != ("edit", "edge") || bytes < PASSED_ON_BYTES as f64;
        }
    }
    drop(meter);
    if !is_pushed {
        report.note("Each edge would fetch a patch of this size, which the generators do not, so the fleet is not timed.");
        return Ok(());
    }

    let (ours, floor_ms) = time_fleet(run, deployment, report, [old, new]).await?;
    report.add("floor_last_ack_ms.p50", "the floor for a small change", floor_ms, "ms");
    report
        .add(
            "last_ack_ms.p50",
            "the edit: its publish is answered → last ack counted",
            ours.median_ms(),
            "ms",
        )
        .target(Bound::AtMost(1.5 * floor_ms + millis(patch_time)), "for 8 MB and 15,000 edges");
    Ok(())
}

/// Publishes the two files in turn. Gives the times, and the floor's median.
async fn time_fleet(
    run: &Run,
    deployment: &mut Deployment,
    report: &mut Report,
    files: [Bytes; 2],
) -> Result<(Times, f64)> {
    let (mut product, mut references) = connect_with_references(run, deployment, report).await?;
    let ((floor, floor_rounds), mut times) = (&mut references[0], Times::default());
    // In the first, each generator fetches the whole file.
    for (round, file) in (0..=run.options.rounds).zip(files.iter().cycle()) {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        // The round's number keeps it from being a rollback, which needs no patch.
        let prepared = product.feed.prepare([file, round.to_string().as_bytes()].concat().into())?;
        let (version, committed_at) = (product.feed.publish_prepared(prepared).await?, Moment::now());
        let last_ack_at = product.converge(run, version).await?;
        product.collect().await?;
        if round > 0 {
            times.record(last_ack_at - committed_at, 1);
            floor_rounds.play(run, floor).await?;
        }
    }
    Ok((times, floor_rounds.last_ack.median_ms()))
}

/// A channel whose one edge is the Rust client.
struct Meter<'a> {
    deployment: &'a Deployment,
    path: String,
    edge: ClientEdge,
}

impl<'a> Meter<'a> {
    async fn start(run: &Run, deployment: &'a Deployment) -> Result<Self> {
        let names = Names { run: format!("{}-bytes", deployment.names.run), channels: 1 };
        let (path, config) =
            (format!("channels/{}/versions", names.channel(0)), ClientEdge::config(deployment, &names)?);
        let edge = ClientEdge::start(deployment.center.clone(), config, names, run.options.timeout)?;
        let mut meter = Self { deployment, path, edge };
        // Connecting is no part of what an update costs.
        meter.publish(vec![Change::put("small".parse()?, "value")]).await?;
        Ok(meter)
    }

    /// The bytes on the link and to the edge, until that has acked.
    async fn publish(&mut self, changes: Vec<Change>) -> Result<[f64; 2]> {
        let (before, request) =
            (self.sent_bytes().await?, PublishRequest { changes, ..PublishRequest::default() });
        let published = self.deployment.center.call(Method::POST, &self.path, &request).await?;
        self.edge.await_ack(&published).await?;
        let after = self.sent_bytes().await?;
        Ok([after[0] - before[0], after[1] - before[1]])
    }

    async fn sent_bytes(&self) -> Result<[f64; 2]> {
        self.deployment
            .metrics_of(&self.deployment.relays[0], [LINK_RECEIVED, "deltafan_relay_sent_bytes_total"])
            .await
    }
}
