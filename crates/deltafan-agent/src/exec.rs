//! `--exec`: runs a command for each message of a channel, or for each batch.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::num::NonZeroU32;
use std::time::Duration;

use deltafan_client::{ChannelName, Due, Error, Messages};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use crate::command::ShellLine;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

pub(crate) struct Exec {
    pub(crate) channel: ChannelName,
    pub(crate) command: ShellLine,
    /// `--exec-batch`.
    pub(crate) batch: Option<NonZeroU32>,
    /// Cancelled when the whole agent stops.
    pub(crate) stop: CancellationToken,
}

/// A batch has one message on each line, so a body with a line break must run alone.
fn is_one_line(body: &[u8]) -> bool {
    !body.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}

impl Exec {
    pub(crate) async fn run(self, mut messages: Messages, leave: &CancellationToken) -> anyhow::Result<()> {
        info!(cursor = messages.cursor(), "waiting for messages");
        let most = self.batch.map_or(1, |most| most.get() as usize);
        while let Some(due) = leave.run_until_cancelled(messages.next_batch(most, is_one_line)).await {
            match due {
                Ok(batch) => self.run_batch(&batch, &mut messages).await,
                Err(error @ (Error::Refused { .. } | Error::Disk { .. })) => {
                    warn!("{error}");
                    leave.run_until_cancelled(tokio::time::sleep(PAUSE_AFTER_ERROR)).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    async fn run_batch(&self, batch: &[Due], messages: &mut Messages) {
        let (variable, number) = match batch.first() {
            Some(Due::Message { number, .. }) => ("DELTAFAN_MESSAGE", number.to_string()),
            Some(Due::Missed { count, .. }) => ("DELTAFAN_MISSED", count.to_string()),
            None => return,
        };
        let variables =
            [(variable, OsStr::new(&number)), ("DELTAFAN_CHANNEL", OsStr::new(self.channel.as_str()))];
        let others = if batch.len() > 1 { format!(" and {} more", batch.len() - 1) } else { String::new() };
        match self.command.run(&variables, &self.input(batch)).await {
            Ok(output) => {
                let output = Some(output.as_str()).filter(|output| !output.is_empty());
                // A channel that is run in batches is too busy for a line of the log for each run.
                let is_routine = self.batch.is_some() && matches!(batch.first(), Some(Due::Message { .. }));
                match messages.done(output).await {
                    Ok(()) if is_routine => debug!("ran {variable}={number}{others}"),
                    Ok(()) => info!("ran {variable}={number}"),
                    Err(error) => warn!("{variable}={number}{others} ran, but: {error}"),
                }
            }
            // The message stays marked as begun, and so counts as interrupted. If it counted as failed, a message that
            // shuts the machine down would be tried again at every boot.
            Err(failure) if failure.is_caused_by_shutdown(&self.stop).await => {
                warn!("{variable}={number}{others} was interrupted");
            }
            Err(failure) => {
                warn!(reason = ?failure.reason, "{variable}={number}{others} failed");
                messages.failed(&failure.reason);
            }
        }
    }

    /// The standard input of the command. A message that runs alone gets no line break added.
    fn input<'a>(&self, batch: &'a [Due]) -> Cow<'a, [u8]> {
        if let [Due::Message { body, .. }] = batch
            && (self.batch.is_none() || !is_one_line(body))
        {
            return Cow::Borrowed(body);
        }
        let mut lines = Vec::new();
        for due in batch {
            if let Due::Message { body, .. } = due {
                lines.extend_from_slice(body);
                lines.push(b'\n');
            }
        }
        Cow::Owned(lines)
    }
}
