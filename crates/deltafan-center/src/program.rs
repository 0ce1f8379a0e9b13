//! The `deltafan-center` binary.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use deltafan_server::{heap, settings, termination};

use crate::{Config, start};

const WRONG_USAGE: u8 = 2;

/// Runs a center from the process's flags, environment and configuration file, until SIGTERM or SIGINT.
pub fn main() -> ExitCode {
    let config: Config = settings::load();
    if let Err(error) = config.check() {
        return report(&error, ExitCode::from(WRONG_USAGE));
    }
    config.server.init_logging();
    std::thread::spawn(heap::release_after_growth);
    match run_in_a_runtime(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => report(&*error, ExitCode::FAILURE),
    }
}

fn run_in_a_runtime(config: Config) -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run(config));
    // The exit does not wait for jobs, since one on a large channel could outlast the drain. Everything that
    // matters is durable by now.
    runtime.shutdown_background();
    result
}

async fn run(config: Config) -> Result<(), Box<dyn Error>> {
    let mut terminated = Box::pin(termination()?);
    let center = tokio::select! {
        center = start(config) => center?,
        () = &mut terminated => return Ok(()),
    };
    let http = center.http_address();
    let quic = center.quic_address();
    // Standard output may be closed, which is no reason to stop.
    let _ = writeln!(io::stdout(), "deltafan-center listening http={http} quic={quic}");
    Ok(center.run_until(terminated).await?)
}

fn report(error: &dyn Error, status: ExitCode) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {error}");
    status
}
