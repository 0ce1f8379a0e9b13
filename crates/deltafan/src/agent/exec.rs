//! `--exec`: runs a command for each message of a channel.

use std::ffi::OsStr;
use std::time::Duration;

use deltafan_client::{ChannelName, Client, Due, Error};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::shell::ShellLine;
use super::state::StateDirectory;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

pub(super) async fn run(
    client: Client,
    channel: ChannelName,
    state: StateDirectory,
    command: ShellLine,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let mut messages = client.messages(channel.clone(), state.path())?;
    info!(cursor = messages.cursor(), "waiting for messages");
    while let Some(due) = stop.run_until_cancelled(messages.next()).await {
        let (variable, number, body) = match &due {
            Ok(Due::Message { number, body }) => ("DELTAFAN_MESSAGE", number, &body[..]),
            Ok(Due::Missed { count, .. }) => ("DELTAFAN_MISSED", count, &[][..]),
            Err(error @ (Error::Refused { .. } | Error::Disk { .. })) => {
                warn!("{error}");
                stop.run_until_cancelled(tokio::time::sleep(PAUSE_AFTER_ERROR)).await;
                continue;
            }
            Err(_) => return Ok(due.map(drop)?),
        };
        let number = number.to_string();
        let variables = [(variable, OsStr::new(&number)), ("DELTAFAN_CHANNEL", OsStr::new(channel.as_str()))];
        let outcome = match command.run(&variables, body).await {
            Ok(output) => {
                let result = Some(output.as_str()).filter(|output| !output.is_empty());
                messages.done(result).await.map_err(|error| error.to_string())
            }
            Err(reason) => Err(reason),
        };
        match outcome {
            Ok(()) => info!("ran {variable}={number}"),
            Err(reason) => {
                warn!(?reason, "{variable}={number} failed, and will be tried again");
                messages.failed(&reason);
            }
        }
    }
    Ok(())
}
