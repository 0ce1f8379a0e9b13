//! A message channel as the application sees it: the I/O around a [`MessageRunner`].

use std::path::Path;

use deltafan_core::ChannelName;
use deltafan_core::cursor::Due;
use deltafan_core::protocol::Answer;
use deltafan_core::replica::Received;
use fastrand::Rng;
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::disk::ProgressFiles;
use crate::driver::Command;
use crate::machine::{Backoff, Batching, Chore, MessageRunner, Next};
use crate::{Client, Error, LocalCopy, MessageOptions, Subscription};

/// Gives one message or batch at a time; call [`Self::done`] or [`Self::failed`] after each.
///
/// A version is acknowledged once all its messages are dealt with.
#[derive(Debug)]
pub struct Messages {
    client: Client,
    subscription: Subscription,
    files: ProgressFiles,
    runner: MessageRunner,
    /// When to ask the center again where to start, and the pause after that.
    locating: (Instant, Backoff),
}

impl Messages {
    pub(crate) fn open(
        client: &Client,
        channel: ChannelName,
        directory: &Path,
        options: MessageOptions,
    ) -> Result<Self, Error> {
        let copy = LocalCopy::open(channel.clone(), directory.join("copy"))?;
        let (files, progress) = ProgressFiles::open(directory)?;
        let runner = MessageRunner::resume(channel, options, progress, copy.checkpoint(), Rng::new());
        let subscription = client.follow(copy, Some(runner.results()), false)?;
        Ok(Self {
            client: client.clone(),
            subscription,
            files,
            runner,
            locating: (Instant::now(), Backoff::LOCATE),
        })
    }

    /// The number of the last message that is dealt with.
    pub fn cursor(&self) -> u64 {
        self.runner.cursor()
    }

    /// Waits for the next message, or for a count of messages that expired unseen. After a failure it
    /// gives the same one again, with growing pauses, until that is done, expires or is given up. Cancel-safe.
    pub async fn next(&mut self) -> Result<Due, Error> {
        Ok(self.next_step(Batching::NONE).await?.swap_remove(0))
    }

    /// As [`Self::next`], with up to `most` of the messages that are waiting. One whose body `may_share` refuses
    /// comes alone, and so does [`Due::Missed`]. After a failure, the same messages come in smaller batches.
    pub async fn next_batch(&mut self, most: usize, may_share: fn(&[u8]) -> bool) -> Result<Vec<Due>, Error> {
        self.next_step(Batching { most, may_share }).await
    }

    /// Moves the cursor past what was last given. The output, of at most 1 KiB, is shown by `deltafan results`.
    /// If the cursor cannot be saved, the next call tries that again.
    pub async fn done(&mut self, output: Option<&str>) -> Result<(), Error> {
        self.runner.done(output)?;
        while let Some(chore) = self.runner.chore() {
            self.carry_out(chore).await?;
        }
        Ok(())
    }

    /// Nacks the version and schedules another try of what was last given, unless that is now given up.
    pub fn failed(&mut self, reason: &str) {
        self.runner.failed(reason, Instant::now().into_std());
        // A chore that must wait for the disk stays due, and the next call does it.
        while let Some(chore) = self.runner.chore()
            && self.carry_out_at_once(chore).is_none()
        {}
    }

    async fn next_step(&mut self, batching: Batching) -> Result<Vec<Due>, Error> {
        loop {
            if let Some(update) = self.subscription.next().now_or_never() {
                self.runner.receive(Received::clone(&*update?));
            }
            match self.runner.next(batching, Instant::now().into_std()) {
                Next::Run(batch) => return Ok(batch),
                Next::Chore(chore) => self.carry_out(chore).await?,
                Next::Locate if Instant::now() < self.locating.0 => self.wait(Some(self.locating.0)).await?,
                Next::Locate => self.locate().await,
                Next::Wait(until) => self.wait(until.map(Into::into)).await?,
            }
        }
    }

    async fn wait(&mut self, until: Option<Instant>) -> Result<(), Error> {
        let update = match until {
            Some(until) => timeout_at(until, self.subscription.next()).await.ok(),
            None => Some(self.subscription.next().await),
        };
        update.transpose()?.into_iter().for_each(|update| self.runner.receive(Received::clone(&update)));
        Ok(())
    }

    async fn locate(&mut self) {
        let (reply, located) = oneshot::channel();
        self.client.send(Command::Locate(self.subscription.channel().clone(), reply));
        match located.await {
            Ok(point) => self.runner.start_from(point),
            Err(_) => self.locating.0 = Instant::now() + self.locating.1.next_pause(&mut Rng::new()),
        }
    }

    async fn carry_out(&mut self, chore: Chore) -> Result<(), Error> {
        match self.carry_out_at_once(chore) {
            Some(Chore::Save { progress, .. }) => {
                self.files.save(progress).await.map(|()| self.runner.saved())
            }
            Some(Chore::Ack(update, result, results)) => self
                .subscription
                .acknowledge(&update, result, Some(results))
                .await
                .map(|()| self.runner.acked()),
            _ => Ok(()),
        }
    }

    /// Gives the chore back if it needs a sync.
    fn carry_out_at_once(&mut self, chore: Chore) -> Option<Chore> {
        match chore {
            Chore::Save { progress, durably: false } => {
                self.files.save_unsynced(&progress);
                self.runner.saved();
            }
            Chore::Report(version, results) => self.subscription.answer(Answer::Results { version, results }),
            Chore::Nack(version, reason) => self.subscription.nack_version(version, &reason),
            slow => return Some(slow),
        }
        None
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.runner.stop().inspect(|progress| self.files.save_unsynced(progress));
    }
}
