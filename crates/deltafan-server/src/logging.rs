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

/// Starts logging. Only the first call in a process has an effect.
pub fn init_logging(level: LogLevel, json: bool) {
    let level = LevelFilter::from(level);
    // Below a warning, libraries log whole requests, and with them tokens.
    let filter = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("deltafan", level);
    // The Kafka client warns of each retry, which the bridge reports once. Only a failed fetch is news.
    let filter = filter
        .with_target("krafka", level.min(LevelFilter::ERROR))
        .with_target("krafka::consumer::fetcher", level.min(LevelFilter::WARN));
    // Reporting a failed write to standard error would write there again, and panic.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = if json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed()
    };
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
}
