//! Connecting to PostgreSQL, for the store and for the outbox.

mod tls;
mod url;

use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

pub use url::UrlError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Each host gets this long before the next is tried too, so a silent host delays a connection by no more.
const HEAD_START: Duration = Duration::from_millis(200);
/// How the server's error codes start for a wrong login, database name, schema name, and privilege or syntax.
const MISCONFIGURATION_CLASSES: [&str; 4] = ["28", "3D", "3F", "42"];

/// A database, on one of several hosts. It is displayed without its password.
#[derive(Clone)]
pub struct Database {
    hosts: Vec<Server>,
    tls: MakeRustlsConnect,
}

/// One of the hosts that a URL names.
#[derive(Clone)]
struct Server {
    /// The host and port, as messages show them.
    address: String,
    config: Config,
}

/// An open session. Dropping it closes the socket, which ends any transaction.
pub struct Connection {
    client: Client,
    _driver: AbortOnDropHandle<()>,
}

/// What went wrong in talking to a database.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DatabaseError {
    message: String,
    state: Option<SqlState>,
    is_misconfiguration: bool,
}

impl Database {
    /// Reads a `postgres://` URL, and the certificate files that it names.
    pub fn from_url(url: &str) -> Result<Self, UrlError> {
        url::parse(url)
    }

    /// A session on the first host that accepts writes. Gives up within a few seconds.
    pub async fn connect(&self) -> Result<Connection, DatabaseError> {
        let mut attempts = FuturesUnordered::new();
        for (rank, server) in (0..).zip(&self.hosts) {
            attempts.push(async move {
                tokio::time::sleep(HEAD_START * rank).await;
                let attempt = within(CONNECT_TIMEOUT, self.connect_to(&server.config)).await;
                attempt.map_err(|error| (&server.address, error))
            });
        }
        let mut causes = Vec::new();
        let mut is_misconfiguration = true;
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(connection) => return Ok(connection),
                Err((address, error)) => {
                    causes.push(format!("{address}: {error}"));
                    is_misconfiguration &= error.is_misconfiguration;
                }
            }
        }
        let message = format!("cannot connect to PostgreSQL at {}", causes.join("; nor at "));
        Err(DatabaseError { message, state: None, is_misconfiguration })
    }

    async fn connect_to(&self, config: &Config) -> Result<Connection, DatabaseError> {
        let (client, connection) = config.connect(self.tls.clone()).await?;
        let driver = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(error = %DatabaseError::from(error), "a PostgreSQL session ended");
            }
        });
        Ok(Connection { client, _driver: AbortOnDropHandle::new(driver) })
    }
}

impl fmt::Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.hosts.iter().map(|server| server.address.as_str()).collect();
        let name = self.hosts.first().and_then(|server| server.config.get_dbname()).unwrap_or_default();
        write!(out, "postgres://{}/{name}", addresses.join(","))
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DatabaseError {
    /// A failure that may pass.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), state: None, is_misconfiguration: false }
    }

    /// The server's code for the error, if it is the server's.
    pub fn state(&self) -> Option<&SqlState> {
        self.state.as_ref()
    }

    /// Whether waiting is unlikely to help: a wrong password, name, privilege or certificate.
    pub fn is_misconfiguration(&self) -> bool {
        self.is_misconfiguration
    }
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(refusal) = error.as_db_error() {
            let is_misconfiguration =
                MISCONFIGURATION_CLASSES.iter().any(|class| refusal.code().code().starts_with(class));
            return Self {
                message: refusal.message().into(),
                state: Some(refusal.code().clone()),
                is_misconfiguration,
            };
        }
        let Some(cause) = error.source() else { return Self::new(error.to_string()) };
        // A failure of the network may pass. Any other, such as one of TLS, needs a change of settings.
        match cause.downcast_ref::<std::io::Error>() {
            Some(cause) if !cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
                Self::new(cause.to_string())
            }
            _ => {
                let message = format!("{error}: {cause}");
                let hint =
                    if message.contains("TLS") { " (see sslmode and sslrootcert in the URL)" } else { "" };
                Self { message: message + hint, state: None, is_misconfiguration: true }
            }
        }
    }
}

/// Bounds the wait for a database. After a timeout, the session must be dropped.
pub async fn within<T, E: Into<DatabaseError>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, DatabaseError> {
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(DatabaseError::new(format!("PostgreSQL gave no reply within {limit:.1?}"))),
    }
}
