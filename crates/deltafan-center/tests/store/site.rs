//! Somewhere for a center to keep its data, and short forms of what the tests do there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use deltafan_center::store::{Batch, Scan, Storage, StorageSettings, StoreError, Table, Term};
use tempfile::TempDir;

use crate::server::Postgres;

pub(crate) const PATIENCE: Duration = Duration::from_secs(45);

pub(crate) struct Site {
    pub(crate) settings: StorageSettings,
    pub(crate) postgres: Option<Postgres>,
    dir: TempDir,
}

impl Site {
    pub(crate) async fn sqlite() -> Self {
        let dir = TempDir::new().unwrap();
        // The lease is so long that only a test that asks for it sees a lease run out.
        let lease = PATIENCE * 2;
        let settings =
            StorageSettings { data: dir.path().join("data"), keys: None, postgres_url: None, lease };
        Self { settings, postgres: None, dir }
    }

    pub(crate) async fn postgres() -> Self {
        let mut site = Self::sqlite().await;
        let postgres = Postgres::start().await;
        site.settings.postgres_url = Some(postgres.url());
        site.postgres = Some(postgres);
        site
    }

    pub(crate) fn server(&mut self) -> &mut Postgres {
        self.postgres.as_mut().unwrap()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The settings of a further center with the same keys and database.
    pub(crate) fn second_center(&self) -> StorageSettings {
        StorageSettings {
            data: self.path("second"),
            keys: Some(self.path("data/keys")),
            ..self.settings.clone()
        }
    }
}

pub(crate) async fn become_active(settings: &StorageSettings) -> (Storage, Term) {
    let storage = Storage::open(settings).await.unwrap();
    let term = soon(storage.campaign("http://first")).await.unwrap();
    (storage, term)
}

/// Starts a center and stops it again, which leaves its keys and its store behind.
pub(crate) async fn start_and_stop(settings: &StorageSettings) {
    term_of(settings).await.release().await;
}

/// The term of a center that has started, and has already let go of its directory.
pub(crate) async fn term_of(settings: &StorageSettings) -> Term {
    let (_storage, term) = become_active(settings).await;
    term
}

/// Why a center does not start with these settings.
pub(crate) async fn refusal(settings: &StorageSettings) -> String {
    Storage::open(settings).await.err().expect("the start is refused").to_string()
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it happens in time")
}

pub(crate) fn put(
    term: &Term,
    key: &str,
    value: impl Into<Vec<u8>>,
) -> impl Future<Output = Result<(), StoreError>> + 'static {
    let mut batch = Batch::new();
    batch.put(Table::Channels, "scope", key, value.into());
    term.store().commit(batch)
}

/// The keys that [`put`] has written, joined by spaces.
pub(crate) async fn keys(term: &Term) -> String {
    let rows = term.store().scan_all(Scan::table(Table::Channels)).await.unwrap();
    rows.into_iter().map(|row| String::from_utf8(row.key).unwrap()).collect::<Vec<_>>().join(" ")
}

/// Copies a directory as it is now, which for an open store is what `kill -9` would leave.
pub(crate) fn copy_dir(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success());
}
