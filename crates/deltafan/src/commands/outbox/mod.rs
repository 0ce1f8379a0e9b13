//! `deltafan outbox`.

mod metrics;
mod pump;
mod table;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use deltafan_center::postgres::{Database, DatabaseError};
use deltafan_client::publisher::{Publisher, PublisherError};
use deltafan_core::Role;
use deltafan_server::settings::{parse_positive_duration, parse_size};
use deltafan_server::termination;
use tokio_postgres::error::SqlState;

use self::metrics::Metrics;
use self::pump::Pump;
use self::table::{SCHEMA, Table};
use crate::context::Context;
use crate::failure::WrongUsage;
use crate::terminal::{print, print_bytes};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Publish the rows that an application inserts in its own PostgreSQL transactions
///
/// Each transaction becomes one version of each channel that it names, exactly once. Rows that can
/// never be published stay in the table with their reason. It runs until SIGTERM.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan outbox --print-schema | psql shop
  deltafan outbox --dsn postgres://outbox@db/shop --metrics 127.0.0.1:7420")]
pub(super) struct Args {
    /// The application's database
    #[arg(long, value_name = "URL", env = "DELTAFAN_DSN", hide_env_values = true)]
    #[arg(required_unless_present = "print_schema")]
    dsn: Option<String>,
    /// Print the SQL that creates the table, and exit
    #[arg(long)]
    print_schema: bool,
    /// How often to look for rows while there are none
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = parse_positive_duration)]
    poll: Duration,
    /// Set a larger transaction aside without reading it
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    max_publish_size: usize,
    /// Serve /metrics and /healthz here; they hold only counts, and need no token
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let (false, Some(dsn)) = (args.print_schema, &args.dsn) else {
        return Ok(print_bytes(SCHEMA.as_bytes())?);
    };
    let database = Database::from_url(dsn).map_err(|error| WrongUsage(error.to_string()))?;
    context.publisher()?;
    let termination = termination()?;
    let metrics = Metrics::new()?;
    if let Some(address) = args.metrics {
        print(format!("deltafan-outbox listening http={}", metrics.serve(address)?))?;
    }
    // Stopping at any point is as safe as a crash.
    tokio::select! {
        () = termination => Ok(()),
        error = keep_pumping(&args, context, &database, &metrics) => Err(error),
    }
}

/// Returns only if the settings are wrong from the start. Whatever fails later may pass.
async fn keep_pumping(
    args: &Args,
    context: &Context,
    database: &Database,
    metrics: &Metrics,
) -> anyhow::Error {
    let (mut has_worked, mut is_working, mut last_fault) = (false, false, None);
    loop {
        let attempt = async {
            let table = Table::open(database).await.map_err(explain_missing_table)?;
            // Anew each time, which reads a token file that was replaced.
            let publisher = context.publisher()?;
            require_write_role(&publisher).await?;
            let pump = Pump {
                table: &table,
                publisher: &publisher,
                metrics,
                max_publish_bytes: args.max_publish_size,
            };
            pump.run(args.poll, || {
                if !std::mem::replace(&mut is_working, true) {
                    tracing::info!(%database, "publishing the outbox");
                }
            })
            .await
        };
        let Err(error) = attempt.await;
        if std::mem::take(&mut is_working) {
            (has_worked, last_fault) = (true, None);
        }
        if !has_worked && is_misconfiguration(&error) {
            return error;
        }
        let fault = format!("{error:#}");
        if last_fault.as_ref() != Some(&fault) {
            tracing::warn!("trying again every second: {fault}");
        }
        last_fault = Some(fault);
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// With another role every row would be refused, and so set aside.
async fn require_write_role(publisher: &Publisher) -> Result<()> {
    match publisher.whoami().await?.role {
        Role::Admin | Role::Publisher => Ok(()),
        role => Err(anyhow!("the outbox needs a token with the role publisher, not {role}")),
    }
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
    match (error.downcast_ref::<DatabaseError>(), error.downcast_ref::<PublisherError>()) {
        (Some(error), _) => error.is_misconfiguration(),
        (_, Some(error)) => error.code().is_some_and(|code| matches!(code.status(), 401 | 403 | 404)),
        _ => true,
    }
}
