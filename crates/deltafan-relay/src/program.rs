//! The `deltafan-relay` program: it reads its settings, runs a relay until it is told to stop, and reports errors.

use std::process::ExitCode;

use deltafan_gateway::Protocol;
use deltafan_server::{settings, termination};

use crate::{
    config::Config,
    server::{Relay, StartError, start},
};

/// The whole of the `deltafan-relay` program.
pub fn main() -> ExitCode {
    let config: Config = settings::load();
    config.server.init_logging();
    match run(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(config: Config) -> Result<(), StartError> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(config.shards() as usize)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_background();
    result
}

async fn serve(config: Config) -> Result<(), StartError> {
    let terminated = termination()?;
    let relay = start(config).await?;
    println!("{}", listening_line(&relay));
    terminated.await;
    relay.shutdown().await;
    Ok(())
}

/// The line from which scripts and tests learn the addresses that were bound.
fn listening_line(relay: &Relay) -> String {
    let mut line = format!("deltafan-relay listening http={}", relay.address());
    for (name, address) in [
        ("quic", relay.quic_address()),
        ("nacos", relay.gateway_address(Protocol::NacosHttp)),
        ("apollo", relay.gateway_address(Protocol::Apollo)),
    ] {
        if let Some(address) = address {
            line += &format!(" {name}={address}");
        }
    }
    line
}
