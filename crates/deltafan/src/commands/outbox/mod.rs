//! `deltafan outbox`.

mod metrics;
mod pump;
mod table;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use deltafan_center::postgres::{Database, DatabaseError};
use deltafan_server::settings::{parse_positive_duration, parse_size};
use tokio_postgres::error::SqlState;

use self::metrics::Metrics;
use self::pump::Pump;
use self::table::{SCHEMA, Table};
use super::daemon::{Daemon, Progress, writer};
use crate::context::Context;
use crate::failure::WrongUsage;
use crate::terminal::print_bytes;

/// Publish the rows that an application inserts in its own PostgreSQL transactions
///
/// Each transaction becomes one version of each channel that it names, exactly once. Rows that can
/// never be published stay in the table with their reason. It runs until SIGTERM.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan outbox --print-schema | psql shop
  deltafan outbox --dsn postgres://outbox@db/shop --metrics 127.0.0.1:7420")]
pub(super) struct Args {
    /// Read the table in this database of the application.
    #[arg(long, value_name = "URL", env = "DELTAFAN_DSN", hide_env_values = true)]
    #[arg(required_unless_present = "print_schema")]
    dsn: Option<String>,
    /// Print the SQL that creates the table, and exit
    #[arg(long)]
    print_schema: bool,
    /// Look for rows this often while there are none.
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = parse_positive_duration)]
    poll: Duration,
    /// Set aside a transaction that is larger than this, without reading it.
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    max_publish_size: usize,
    /// Serve /metrics and /healthz at this address. They hold only counts, and need no token.
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    if args.print_schema {
        return Ok(print_bytes(SCHEMA.as_bytes())?);
    }
    let dsn = args.dsn.as_ref().context("give --dsn")?;
    let database = Database::from_url(dsn).map_err(|error| WrongUsage(error.to_string()))?;
    // A wrong --url or a missing token should end the command now, and not be tried again.
    context.publisher()?;
    let metrics = Metrics::new();
    let daemon = Daemon {
        name: "outbox",
        registry: &metrics.registry,
        metrics_address: args.metrics,
        is_misconfiguration,
    };
    let attempt = async |progress: &Progress| {
        let table = Table::open(&database).await.map_err(explain_missing_table)?;
        let publisher = writer(context).await?;
        let pump = Pump {
            table: &table,
            publisher: &publisher,
            metrics: &metrics,
            max_publish_bytes: args.max_publish_size,
        };
        let on_progress = || {
            if progress.note() {
                tracing::info!(%database, "publishing the outbox");
            }
        };
        pump.run(args.poll, on_progress).await
    };
    daemon.run(attempt).await
}

fn explain_missing_table(error: DatabaseError) -> anyhow::Error {
    if error.state() == Some(&SqlState::UNDEFINED_TABLE) {
        return anyhow!(
            "the database has no table deltafan_outbox; `deltafan outbox --print-schema` gives it"
        );
    }
    error.into()
}

fn is_misconfiguration(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_none_or(DatabaseError::is_misconfiguration)
}
