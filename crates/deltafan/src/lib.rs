//! The `deltafan` command line: its commands, and the demo fleet of `deltafan dev`.
//!
//! It owns flags, the terminal and exit statuses. It reaches a running center only through the
//! publisher API, and holds no rule of the protocol.

mod commands;
mod context;
mod dev;
mod failure;
#[cfg(test)]
mod reference;
mod terminal;

use std::process::ExitCode;

use anyhow::Context as _;

use self::commands::CommandLine;

/// The whole `deltafan` binary.
pub fn main() -> ExitCode {
    let command_line = CommandLine::from_process();
    if let Some(args) = command_line.for_the_agent() {
        return deltafan_agent::run(args);
    }
    let outcome = tokio::runtime::Runtime::new().context("cannot start the runtime").and_then(|runtime| {
        let outcome = runtime.block_on(command_line.run());
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}
