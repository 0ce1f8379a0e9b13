//! The flags that say where a stopped center keeps its keys and its store.
//!
//! They have the same names and variables as the center's own, so one environment serves both programs.

use std::path::PathBuf;

use deltafan_center::store::{DEFAULT_LEASE, StorageSettings};

#[derive(Debug, clap::Args)]
pub(super) struct DataFlags {
    /// Use this as the center's data directory.
    #[arg(long, value_name = "DIR", env = "DELTAFAN_DATA")]
    pub(super) data: PathBuf,
    /// Use this as the directory of the center's keys. [default: `keys` in --data]
    #[arg(long, value_name = "DIR", env = "DELTAFAN_KEYS")]
    pub(super) keys: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub(super) struct StorageFlags {
    #[command(flatten)]
    directories: DataFlags,
    /// Use this PostgreSQL database for the store. [default: SQLite in --data]
    #[arg(long, value_name = "postgres://…", env = "DELTAFAN_STORE", hide_env_values = true)]
    store: Option<String>,
}

impl StorageFlags {
    pub(super) fn into_settings(self) -> StorageSettings {
        let DataFlags { data, keys } = self.directories;
        StorageSettings { data, keys, postgres_url: self.store, lease: DEFAULT_LEASE }
    }
}
