//! The `deltafan-center` binary.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use deltafan_server::{heap, init_logging, settings, termination};

use crate::{Config, start};

const WRONG_USAGE: u8 = 2;

/// Runs a center from the process's flags, environment and configuration file, until SIGTERM or SIGINT.
pub fn main() -> ExitCode {
    let config: Config = settings::load();
    if let Err(error) = config.check() {
        return report(&error, ExitCode::from(WRONG_USAGE));
    }
    init_logging(config.server.log, config.server.log_json);
    std::thread::spawn(heap::release_after_growth);
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(config));
        // Everything that matters is durable by now, and a job on a large channel could outlast the drain.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(|error| report(&*error, ExitCode::FAILURE), |()| ExitCode::SUCCESS)
}

async fn run(config: Config) -> Result<(), Box<dyn Error>> {
    let mut terminated = Box::pin(termination()?);
    let center = tokio::select! {
        center = start(config) => center?,
        () = &mut terminated => return Ok(()),
    };
    let (http, quic) = (center.http_address(), center.quic_address());
    // Nobody may be reading, which is no reason to stop.
    let _ = writeln!(io::stdout(), "deltafan-center listening http={http} quic={quic}");
    Ok(center.run_until(terminated).await?)
}

fn report(error: &dyn Error, status: ExitCode) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {error}");
    status
}
