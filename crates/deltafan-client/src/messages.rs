//! A message channel as the application sees it: the I/O around a [`MessageRunner`].

use std::path::Path;

use deltafan_core::ChannelName;
use deltafan_core::cursor::Due;
use deltafan_core::replica::Received;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use crate::disk::{RecordFile, blocking};
use crate::machine::{MessageRunner, Next};
use crate::{Client, Error, LocalCopy, Subscription};

/// Gives one message at a time; call [`Self::done`] or [`Self::failed`] after each.
///
/// A version is acknowledged once all its messages are done.
#[derive(Debug)]
pub struct Messages {
    subscription: Subscription,
    file: RecordFile,
    runner: MessageRunner,
}

impl Messages {
    pub(crate) fn open(client: &Client, channel: ChannelName, directory: &Path) -> Result<Self, Error> {
        let copy = LocalCopy::open(channel.clone(), directory.join("copy"))?;
        let file = RecordFile::new(directory.join("cursor"), "cursor");
        let runner =
            MessageRunner::resume(channel, file.read_last()?, copy.checkpoint(), fastrand::Rng::new());
        Ok(Self { subscription: client.resume(copy)?, file, runner })
    }

    /// The number of the last message that is done.
    pub fn cursor(&self) -> u64 {
        self.runner.cursor()
    }

    /// Waits for the next message, or for a count of messages that expired unseen. After a failure it
    /// gives the same one again, with growing pauses, until that is done or expires. Cancel-safe.
    pub async fn next(&mut self) -> Result<Due, Error> {
        loop {
            if let Some(update) = self.subscription.next().now_or_never() {
                self.runner.receive(Received::clone(&*update?));
            }
            match self.runner.next(Instant::now().into_std()) {
                Next::Run(due) => return Ok(due),
                Next::Ack(update, result) => self.ack(&update, result).await?,
                Next::Nack(version, reason) => self.subscription.nack_version(version, &reason),
                Next::Wait(until) => {
                    let update = match until {
                        Some(until) => timeout_at(until.into(), self.subscription.next()).await.ok(),
                        None => Some(self.subscription.next().await),
                    };
                    if let Some(update) = update {
                        self.runner.receive(Received::clone(&*update?));
                    }
                }
            }
        }
    }

    /// Moves the cursor past what [`Self::next`] gave. The result, of at most 1 KiB, travels with
    /// the ack. After an error, `next` gives the same message again, unless the cursor was saved.
    pub async fn done(&mut self, result: Option<&str>) -> Result<(), Error> {
        let Some(progress) = self.runner.prepare_done(result)? else { return Ok(()) };
        let (file, record) = (self.file.clone(), progress.clone());
        blocking(move || file.replace(&record)).await?;
        self.runner.done(progress);
        match self.runner.finished() {
            Some((update, result)) => self.ack(&update, result).await,
            None => Ok(()),
        }
    }

    /// Nacks the version, and schedules another try of what [`Self::next`] gave.
    pub fn failed(&mut self, reason: &str) {
        if let Some(version) = self.runner.failed(reason, Instant::now().into_std()) {
            self.subscription.nack_version(version, reason);
        }
    }

    async fn ack(&mut self, update: &Received, result: Option<String>) -> Result<(), Error> {
        self.subscription.acknowledge(update, result).await?;
        self.runner.acked();
        Ok(())
    }
}
