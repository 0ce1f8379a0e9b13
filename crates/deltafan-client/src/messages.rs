//! A message channel: each message in order, at least once, from a cursor on disk.

use std::path::Path;
use std::time::Duration;

use deltafan_core::cursor::{Cursor, Due, last_number, message_key};
use deltafan_core::limits::MAX_RESULT_BYTES;
use deltafan_core::{ChannelName, Version};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use crate::disk::{RecordFile, blocking};
use crate::driver::Backoff;
use crate::{Client, Error, LocalCopy, Subscription, Update};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

/// Gives one message at a time; call [`Self::done`] or [`Self::failed`] after each.
///
/// A version is acknowledged once all its messages are done.
#[derive(Debug)]
pub struct Messages {
    subscription: Subscription,
    file: RecordFile,
    progress: Progress,
    /// The version that is being worked through.
    update: Option<Update>,
    /// A later version. It waits, or a channel that never rests would never be acknowledged.
    newer: Option<Update>,
    failure: Option<Failure>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Progress {
    channel: ChannelName,
    cursor: Cursor,
    /// The version in which the cursor last moved.
    version: Version,
    result: Option<String>,
}

#[derive(Debug)]
struct Failure {
    due: Due,
    reason: String,
    backoff: Backoff,
    retry_at: Instant,
}

impl Messages {
    pub(crate) fn open(client: &Client, channel: ChannelName, directory: &Path) -> Result<Self, Error> {
        let copy = LocalCopy::open(channel.clone(), directory.join("copy"))?;
        let file = RecordFile::new(directory.join("cursor"), "cursor");
        let saved = file.read_last::<Progress>()?.filter(|saved| saved.channel == channel);
        // Without a cursor, the last ack still tells how far the messages had run.
        let progress = saved.unwrap_or_else(|| Progress {
            channel,
            cursor: Cursor(last_number(&copy.content()).unwrap_or(0)),
            version: copy.applied().map_or(Version::ZERO, |applied| applied.version),
            result: copy.result().cloned(),
        });
        Ok(Self {
            subscription: client.resume(copy)?,
            file,
            progress,
            update: None,
            newer: None,
            failure: None,
        })
    }

    /// The number of the last message that is done.
    pub fn cursor(&self) -> u64 {
        self.progress.cursor.0
    }

    /// Waits for the next message, or for the news that some expired unseen. After a failure it
    /// gives the same one again, with growing pauses, until that is done or expires. Cancel-safe.
    pub async fn next(&mut self) -> Result<Due, Error> {
        loop {
            self.ack_if_finished().await?;
            if let Some(update) = self.subscription.next().now_or_never() {
                self.newer = Some(update?);
            }
            if let Some(newer) = self.take_newer() {
                self.take(newer);
                continue;
            }
            let Some(due) = self.due() else {
                let update = self.subscription.next().await?;
                self.take(update);
                continue;
            };
            let Some(failure) = self.failure.as_ref().filter(|failure| failure.due == due) else {
                return Ok(due);
            };
            tokio::select! {
                biased;
                update = self.subscription.next() => self.take(update?),
                () = sleep_until(failure.retry_at) => return Ok(due),
            }
        }
    }

    /// Moves the cursor past what [`Self::next`] gave. The result, of at most 1 KiB, travels with
    /// the ack. After an error, `next` gives the same message again, unless the cursor was saved.
    pub async fn done(&mut self, result: Option<&str>) -> Result<(), Error> {
        let (Some(due), Some(update)) = (self.due(), &self.update) else { return Ok(()) };
        if let Some(result) = result.filter(|result| result.len() > MAX_RESULT_BYTES) {
            return Err(Error::ResultTooLarge(result.len()));
        }
        let mut progress =
            Progress { version: update.version, result: result.map(str::to_owned), ..self.progress.clone() };
        progress.cursor.advance(&due);
        let (file, record) = (self.file.clone(), progress.clone());
        blocking(move || file.replace(&record)).await?;
        (self.progress, self.failure) = (progress, None);
        self.ack_if_finished().await
    }

    /// Nacks the version, and schedules another try of what [`Self::next`] gave.
    pub fn failed(&mut self, reason: &str) {
        let (Some(due), Some(update)) = (self.due(), &self.update) else { return };
        self.subscription.nack(update, reason);
        let earlier = self.failure.take().filter(|failure| failure.due == due);
        let mut backoff = earlier.map_or(Backoff::new(FIRST_RETRY, SLOWEST_RETRY), |failure| failure.backoff);
        let retry_at = Instant::now() + backoff.next_pause();
        self.failure = Some(Failure { due, reason: reason.to_owned(), backoff, retry_at });
    }

    fn due(&self) -> Option<Due> {
        self.progress.cursor.next_due(&self.update.as_ref()?.content)
    }

    /// The later version, unless the one in hand goes on with a message that has not expired since.
    fn take_newer(&mut self) -> Option<Update> {
        match self.due() {
            Some(Due::Message { number, .. }) if self.failure.is_none() => {
                self.newer.take_if(|newer| newer.content.get(message_key(number).as_str()).is_none())
            }
            _ => self.newer.take(),
        }
    }

    fn take(&mut self, update: Update) {
        match last_number(&update.content) {
            None if !update.content.is_empty() => {
                tracing::warn!(channel = %self.progress.channel, "this is not a message channel");
                return self.subscription.nack(&update, "this is not a message channel");
            }
            // A center restored from a backup uses numbers again, and those must not be skipped.
            Some(last) if last < self.cursor() && update.version > self.progress.version => {
                self.progress.cursor = Cursor(last);
            }
            _ => {}
        }
        let due = self.progress.cursor.next_due(&update.content);
        if let Some(failure) = self.failure.as_ref().filter(|failure| Some(&failure.due) == due.as_ref()) {
            self.subscription.nack(&update, &failure.reason);
        }
        self.update = Some(update);
    }

    async fn ack_if_finished(&mut self) -> Result<(), Error> {
        if let (None, Some(update)) = (self.due(), &self.update) {
            self.subscription.acknowledge(update, self.progress.result.clone()).await?;
            self.update = None;
        }
        Ok(())
    }
}
