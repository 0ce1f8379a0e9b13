//! The mirror's files in the state directory: a local copy for each layer, and the steps of the watch. Both functions block.

use deltafan_client::{ChannelName, LocalCopy, Manifest, RecordFile};
use deltafan_core::ValueHash;
use serde::{Deserialize, Serialize};

use crate::disk::StateDirectory;
use crate::mirror::{Stored, WatchStep};

const BASE_COPY: &str = "copy";
const OVERLAY_PREFIX: &str = "overlay-";
const WATCH: &str = "watch";

pub(super) struct Opened {
    /// One for each layer.
    pub(super) copies: Vec<LocalCopy<Manifest>>,
    pub(super) stored: Stored,
}

#[derive(Serialize, Deserialize)]
struct WatchRecord {
    boot_id: String,
    /// The steps mean nothing for other layers than these.
    channels: Vec<ChannelName>,
    /// Oldest first.
    steps: Vec<WatchStep>,
}

/// Reads the state of these layers, and removes the local copies of any other overlays.
pub(super) fn open(state: &StateDirectory, channels: &[ChannelName]) -> anyhow::Result<Opened> {
    let overlays = channels.iter().skip(1);
    let mut copy_names = vec![BASE_COPY.to_owned()];
    copy_names.extend(overlays.map(|channel| format!("{OVERLAY_PREFIX}{}", ValueHash::of(channel.as_str()))));

    // A copy's other files, such as its blobs, have its name with an extension.
    for name in state.names()? {
        if name.starts_with(OVERLAY_PREFIX) && !copy_names.iter().any(|own| name.starts_with(own)) {
            state.remove(&name)?;
        }
    }
    let mut copies = Vec::new();
    for (channel, name) in channels.iter().zip(&copy_names) {
        copies.push(LocalCopy::open_on_disk(channel.clone(), state.join(name))?);
    }

    let watch = watch_file(state).read_last::<WatchRecord>()?.filter(|record| record.channels == channels);
    let stored = Stored {
        applied: copies.iter().map(|copy| copy.applied().cloned()).collect(),
        earlier: copies.iter_mut().map(LocalCopy::take_earlier).collect(),
        has_rebooted: watch.as_ref().is_some_and(|record| record.boot_id != boot_id()),
        watch: watch.map(|record| record.steps).unwrap_or_default(),
        flags: state.names()?,
        has_ever_acked: state.join(BASE_COPY).exists(),
    };
    Ok(Opened { copies, stored })
}

/// Removes the file if there are no `steps`.
pub(super) fn save_watch(
    state: &StateDirectory,
    channels: Vec<ChannelName>,
    steps: Vec<WatchStep>,
) -> anyhow::Result<()> {
    if steps.is_empty() {
        watch_file(state).remove()?;
    } else {
        watch_file(state).replace(&WatchRecord { boot_id: boot_id(), channels, steps })?;
    }
    Ok(())
}

fn watch_file(state: &StateDirectory) -> RecordFile {
    RecordFile::new(state.join(WATCH), WATCH)
}

/// Changes whenever the machine starts. Where it cannot be read, the agent never notices a reboot.
fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
