//! What the mirror needs to know of the command line.

use std::time::Duration;

use deltafan_client::ChannelName;

/// The settings of one `--dir`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The channel of each layer: the `--channel`, and then its overlays.
    pub channels: Vec<ChannelName>,
    /// Whether any `--overlay` was given, even one for which the token's labels name no channel.
    pub has_overlays: bool,
    pub has_check: bool,
    pub has_reload: bool,
    /// `None` without `--health`.
    pub health: Option<HealthSettings>,
    /// `--on-delete keep`.
    pub keeps_files_of_deleted_channels: bool,
    /// `--once`.
    pub is_once: bool,
}

/// How `--health` is run.
#[derive(Clone, Copy, Debug)]
pub struct HealthSettings {
    /// The pause before each run.
    pub interval: Duration,
    /// The service counts as unwell after this many failures in a row.
    pub most_failures: u32,
    /// For how long a version is watched after its ack.
    pub watch_for: Duration,
}
