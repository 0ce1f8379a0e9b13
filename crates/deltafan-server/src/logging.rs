//! Logs, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// The least severe events to log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

impl From<LogLevel> for LevelFilter {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Off => Self::OFF,
            LogLevel::Error => Self::ERROR,
            LogLevel::Warn => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Trace => Self::TRACE,
        }
    }
}

pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Starts logging as plain text. Only the first call in a process has an effect.
pub fn init_logging(level: LogLevel) {
    init_logging_as(level, LogFormat::Text);
}

pub(crate) fn init_logging_as(level: LogLevel, format: LogFormat) {
    let level = LevelFilter::from(level);
    // Libraries may log only warnings and errors. At lower levels they log whole requests, with their tokens.
    let filter = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("deltafan", level);
    // The Kafka client warns of each retry, though the bridge reports the fault once itself. Only the warning
    // of a failed fetch tells something more.
    let filter = filter
        .with_target("krafka", level.min(LevelFilter::ERROR))
        .with_target("krafka::consumer::fetcher", level.min(LevelFilter::WARN));
    // Reporting a failed write to standard error would write there again, and panic.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
    };
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
}
