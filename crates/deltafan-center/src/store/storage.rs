//! Opening a center's keys and store, and becoming the active center.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::backend::Backend;
use super::data_dir::{DataDir, Use};
use super::postgres::{self, Postgres};
use super::sqlite::{self, Sqlite};
use super::{OpenError, Term};
use crate::blocking;
use crate::keys::RootSecret;
use crate::postgres::Database;

/// Short enough that a standby has taken over and loaded within five seconds.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(3);

/// Where a center keeps what it must not lose.
#[derive(Clone)]
pub struct StorageSettings {
    /// The center's own directory.
    pub data: PathBuf,
    /// The directory of the keys; by default `keys` inside `data`.
    pub keys: Option<PathBuf>,
    /// Keeps the rows in this PostgreSQL database, not in SQLite files inside `data`.
    pub postgres_url: Option<String>,
    /// On PostgreSQL, how long the active center may be silent before another takes over.
    pub lease: Duration,
}

/// What a center knows of its store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoreStatus {
    /// Whether the last use of the store succeeded.
    pub store_up: bool,
    /// The URL that the active center advertises, while that is another center.
    pub active_url: Option<String>,
}

impl StoreStatus {
    /// Logs only a change, so that an outage is two lines.
    pub(super) fn report_store(status: &watch::Sender<Self>, outcome: Result<(), &dyn Display>) {
        if status
            .send_if_modified(|now| std::mem::replace(&mut now.store_up, outcome.is_ok()) != outcome.is_ok())
        {
            match outcome {
                Ok(()) => tracing::info!("the store is back"),
                Err(error) => tracing::error!(%error, "the store is down"),
            }
        }
    }
}

/// A center's locked data directory, its keys and its store.
pub struct Storage {
    kind: Kind,
    secret: RootSecret,
    status: watch::Sender<StoreStatus>,
    dir: Arc<DataDir>,
}

enum Kind {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

impl Storage {
    /// Whether there is a store where the settings say. Unlike [`Self::open`], this never makes one.
    pub(crate) async fn exists(settings: &StorageSettings) -> Result<bool, OpenError> {
        match &settings.postgres_url {
            Some(url) => postgres::has_store(&Database::from_url(url)?).await,
            None => Ok(sqlite::has_traces_in(&settings.data)?),
        }
    }

    /// Opens what is there, or on a first start makes it. Refuses whatever would lose data.
    ///
    /// A PostgreSQL that is merely out of reach is no error: [`Self::campaign`] waits for it.
    pub async fn open(settings: &StorageSettings) -> Result<Self, OpenError> {
        let database = settings.postgres_url.as_deref().map(Database::from_url).transpose()?;
        let dir = Arc::new(DataDir::lock(&settings.data, settings.keys.as_deref())?);
        let past_use = dir.past_use()?;
        let status = watch::Sender::new(StoreStatus { store_up: true, active_url: None });
        let (kind, secret) = match (database, past_use) {
            (_, Some(Use::Restoring)) => return Err(OpenError::RestoreUnfinished(dir.path().into())),
            (Some(_), Some(Use::Sqlite)) => return Err(OpenError::UsesSqlite(dir.path().into())),
            (None, Some(Use::Postgres)) => return Err(OpenError::UsesPostgres(dir.path().into())),
            (None, _) => {
                let dir = dir.clone();
                blocking::run(move || open_sqlite(&dir, past_use.is_some())).await?
            }
            (Some(database), _) => {
                let postgres = Postgres::new(database, settings.lease, status.clone());
                let secret = postgres.check_at_start(&dir).await?;
                (Kind::Postgres(postgres), secret)
            }
        };
        dir.provide_admin_token(&secret, past_use.is_none())?;
        Ok(Self { kind, secret, status, dir })
    }

    /// The root of the center's keys.
    pub fn secret(&self) -> &RootSecret {
        &self.secret
    }

    /// Follows the store's health, and during a campaign the active center.
    pub fn status(&self) -> watch::Receiver<StoreStatus> {
        self.status.subscribe()
    }

    /// Waits until this center is the active one; standbys will forward calls to `advertised_url`.
    ///
    /// The term before must have been released. Cancel-safe. An error means that the center must stop.
    pub async fn campaign(&self, advertised_url: &str) -> Result<Term, OpenError> {
        let ended = CancellationToken::new();
        let backend: Arc<dyn Backend> = match &self.kind {
            Kind::Sqlite(sqlite) => Arc::new(sqlite.campaign(&ended).await),
            Kind::Postgres(postgres) => {
                postgres.campaign(&self.dir, &self.secret, advertised_url, &ended).await?
            }
        };
        StoreStatus::report_store(&self.status, Ok(()));
        Ok(Term::begin(backend, ended, self.secret.clone(), &self.status))
    }
}

fn open_sqlite(dir: &DataDir, was_used: bool) -> Result<(Kind, RootSecret), OpenError> {
    let secret = if was_used { dir.existing_secret()? } else { dir.secret_for_new_store()? };
    if !was_used {
        Sqlite::create(dir.path(), &secret)?;
    }
    let sqlite = Sqlite::open(dir.path(), &secret)?;
    dir.record_use(Use::Sqlite)?;
    Ok((Kind::Sqlite(sqlite), secret))
}
