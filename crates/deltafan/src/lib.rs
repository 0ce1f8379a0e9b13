//! The `deltafan` command line: its commands, and the demo fleet of `deltafan dev`.
//!
//! It owns the commands' flags, what they print, and their exit statuses. It must know no rule of the protocol,
//! and it reaches a running center only through the publisher API.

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

/// Runs the `deltafan` program with the process's arguments.
pub fn main() -> ExitCode {
    let command_line = CommandLine::from_process();
    if let Some(args) = command_line.for_the_agent() {
        return deltafan_agent::run(args);
    }
    match run_in_a_runtime(command_line) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(&error),
    }
}

fn run_in_a_runtime(command_line: CommandLine) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let result = runtime.block_on(command_line.run());
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
