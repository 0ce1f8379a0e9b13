//! Opening a center's keys and store, and becoming the active center.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::backend::Backend;
use super::data_dir::{DataDir, Use};
use super::postgres::{self, Postgres};
use super::sqlite::{self, Sqlite};
use super::status::StatusReporter;
use super::{OpenError, StoreStatus, Term};
use crate::blocking;
use crate::keys::RootSecret;
use crate::postgres::Database;

/// This is short enough for a standby to take over and load the store within five seconds.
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

/// A center's locked data directory, its keys and its store.
pub struct Storage {
    kind: Kind,
    secret: RootSecret,
    status: StatusReporter,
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

    /// Opens the keys and the store, or makes them on a first start. Refuses any start that would lose data.
    ///
    /// A PostgreSQL that is merely out of reach is no error: [`Self::campaign`] waits for it.
    pub async fn open(settings: &StorageSettings) -> Result<Self, OpenError> {
        let database = settings.postgres_url.as_deref().map(Database::from_url).transpose()?;
        let dir = Arc::new(DataDir::lock(&settings.data, settings.keys.as_deref())?);
        let past_use = dir.past_use()?;
        let status = StatusReporter::new();
        let (kind, secret) = match (database, past_use) {
            (_, Some(Use::Restoring)) => return Err(OpenError::RestoreUnfinished(dir.path().into())),
            (Some(_), Some(Use::Sqlite)) => return Err(OpenError::UsesSqlite(dir.path().into())),
            (None, Some(Use::Postgres)) => return Err(OpenError::UsesPostgres(dir.path().into())),
            (None, _) => {
                let dir = dir.clone();
                let (sqlite, secret) = blocking::run(move || open_sqlite(&dir, past_use)).await?;
                (Kind::Sqlite(sqlite), secret)
            }
            (Some(database), _) => {
                let postgres = Postgres::new(database, settings.lease, status.clone());
                let secret = postgres.check_at_start(&dir).await?;
                (Kind::Postgres(postgres), secret)
            }
        };
        if past_use.is_none() || !dir.has_admin_token() {
            dir.write_first_admin_token(&secret)?;
        }
        Ok(Self { kind, secret, status, dir })
    }

    /// The root of the center's keys.
    pub fn secret(&self) -> &RootSecret {
        &self.secret
    }

    /// Tells whether the store is up and, during a campaign, which center is the active one.
    pub fn status(&self) -> watch::Receiver<StoreStatus> {
        self.status.subscribe()
    }

    /// Waits until this center is the active one; standbys will forward calls to `advertised_url`.
    ///
    /// The previous term must have been released. The call is cancel-safe. An error means that the center must stop.
    pub async fn campaign(&self, advertised_url: &str) -> Result<Term, OpenError> {
        let ended = CancellationToken::new();
        let backend: Arc<dyn Backend> = match &self.kind {
            Kind::Sqlite(sqlite) => Arc::new(sqlite.campaign(&ended).await),
            Kind::Postgres(postgres) => {
                postgres.campaign(&self.dir, &self.secret, advertised_url, &ended).await?
            }
        };
        self.status.report_up();
        Ok(Term::begin(backend, ended, self.secret.clone(), &self.status))
    }
}

fn open_sqlite(dir: &DataDir, past_use: Option<Use>) -> Result<(Sqlite, RootSecret), OpenError> {
    let secret = if past_use.is_some() {
        dir.existing_secret()?
    } else {
        let secret = dir.secret_for_new_store()?;
        Sqlite::create(dir.path(), &secret)?;
        secret
    };
    let sqlite = Sqlite::open(dir.path(), &secret)?;
    dir.record_use(Use::Sqlite)?;
    Ok((sqlite, secret))
}
