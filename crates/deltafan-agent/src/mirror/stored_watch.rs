//! The watch of `--health-for` on the disk, so that it outlasts a restart.
//!
//! The file `watch` lists the layers' versions at each step since the last that passed. Each layer keeps the content of
//! its earlier versions beside its local copy. Both are written before a version is acked, and the list has that version
//! too. So wherever the agent dies, the applied versions are one of the steps, and those before it are the way back.

use std::fs::{self, File};
use std::io::{self, Write};

use anyhow::{Context, bail};
use deltafan_client::{ChannelName, LocalCopy, Manifest, Received, Version};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::layers::{Layers, Stack};
use super::service::Service;
use crate::disk::StateDirectory;

const FILE: &str = "watch";
const DRAFT: &str = "watch.new";
const FORMAT: u32 = 1;

/// What the layers held before a version that is being watched.
#[derive(Clone)]
pub(super) struct Replaced {
    pub(super) stack: Stack,
    /// Whether the directory held just that, so that it can return without a check.
    pub(super) can_return: bool,
}

/// What an earlier run of the agent was watching.
#[derive(Default)]
pub(super) struct StoredWatch {
    /// Oldest first.
    pub(super) replaced: Vec<Replaced>,
    pub(super) has_rebooted: bool,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    boot_id: String,
    channels: Vec<ChannelName>,
    /// Oldest first.
    steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    /// One for each channel, or 0 where it had none.
    versions: Vec<Version>,
    can_return: bool,
}

/// This blocks.
pub(super) fn load(
    state: &StateDirectory,
    copies: &mut [LocalCopy<Manifest>],
) -> anyhow::Result<StoredWatch> {
    let earlier: Vec<_> = copies.iter_mut().map(LocalCopy::take_earlier).collect();
    let Some(record) = read(state)? else { return Ok(StoredWatch::default()) };
    if !copies.iter().map(LocalCopy::channel).eq(&record.channels) {
        return Ok(StoredWatch::default());
    }
    let applied = Stack::of_copies(copies);
    let present = record.steps.iter().position(|step| step.versions == applied.versions()).unwrap_or(0);
    let rebuild = |step: &Step| {
        let mut stack = applied.clone();
        for (place, (version, earlier)) in step.versions.iter().zip(&earlier).enumerate() {
            let found = earlier.iter().chain(applied.get(place)).find(|kept| kept.version == *version);
            stack.set(place, found.cloned());
        }
        Replaced { can_return: step.can_return && stack.versions() == step.versions, stack }
    };
    let replaced = record.steps[..present].iter().map(rebuild).collect();
    Ok(StoredWatch { replaced, has_rebooted: record.boot_id != boot_id() })
}

/// Stores the way back from `newest`, which is applied or about to be. With nothing `replaced`, it removes all.
pub(super) async fn save(
    service: &Service,
    layers: &Layers,
    replaced: &[Replaced],
    newest: &Stack,
) -> anyhow::Result<()> {
    for (place, layer) in layers.iter().enumerate() {
        let mut earlier: Vec<Received<Manifest>> =
            replaced.iter().filter_map(|replaced| replaced.stack.get(place).cloned()).collect();
        earlier.dedup_by_key(|kept| kept.version);
        // A layer that has not changed since the watch began has all that it needs in its local copy.
        let newest_version = newest.get(place).map(|newest| newest.version);
        earlier.retain(|kept| Some(kept.version) != newest_version);
        layer.subscription.keep_earlier(&earlier).await?;
    }
    if replaced.is_empty() {
        return service.on_disk(|directory| Ok(directory.state().lower_flag(FILE)?)).await;
    }
    let mut steps: Vec<_> =
        replaced.iter().map(|it| Step { versions: it.stack.versions(), can_return: it.can_return }).collect();
    steps.push(Step { versions: newest.versions(), can_return: true });
    let channels = layers.iter().map(|layer| layer.subscription.channel().clone()).collect();
    service
        .on_disk(move |directory| {
            let state = directory.state();
            let record = Record { format: FORMAT, boot_id: boot_id(), channels, steps };
            write(state, &record).with_context(|| format!("cannot write {}", state.join(FILE).display()))
        })
        .await
}

fn read(state: &StateDirectory) -> anyhow::Result<Option<Record>> {
    let path = state.join(FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if let Ok(Header { format }) = serde_json::from_slice(&bytes)
        && format > FORMAT
    {
        bail!(
            "{} has format {format}, which is newer than this release; upgrade, or delete it",
            path.display()
        );
    }
    let record = serde_json::from_slice(&bytes);
    Ok(record.inspect_err(|_| warn!("{} is damaged; starting afresh without it", path.display())).ok())
}

fn write(state: &StateDirectory, record: &Record) -> io::Result<()> {
    state.lower_flag(DRAFT)?;
    let mut draft = File::create_new(state.join(DRAFT))?;
    draft.write_all(&serde_json::to_vec(record)?)?;
    draft.sync_all()?;
    fs::rename(state.join(DRAFT), state.join(FILE))?;
    File::open(state.path())?.sync_all()
}

/// It changes when the machine starts. Where it cannot be read, no reboot is ever noticed.
fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
