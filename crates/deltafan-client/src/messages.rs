//! A message channel as the application sees it: the I/O around a [`MessageRunner`].

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use deltafan_core::cursor::Due;
use deltafan_core::protocol::Answer;
use deltafan_core::replica::Received;
use deltafan_core::{ChannelName, Version};
use fastrand::Rng;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::disk::{LocalCopy, ProgressFiles};
use crate::error::Error;
use crate::machine::{
    AckRepeats, Backoff, Batching, Durability, MessageOptions, MessageRunner, Next, ResultsSoFar, Task,
    TimeReply,
};
use crate::shell::{Command, Handle};
use crate::status::{ChannelStatus, Status};
use crate::subscription::Subscription;
use crate::uptime;

/// Past this many open questions for the time, a new one ends the others.
const MAX_TIME_QUESTIONS: usize = 4;

/// Gives one message or batch at a time; call [`Self::done`] or [`Self::failed`] after each.
///
/// A version is acknowledged once all its messages are dealt with.
#[derive(Debug)]
pub struct Messages {
    client: Handle,
    subscription: Subscription,
    files: ProgressFiles,
    runner: MessageRunner,
    /// The earliest time at which to ask the center again where to start.
    locate_at: Instant,
    locate_backoff: Backoff,
    connection: watch::Receiver<Status>,
    /// These are watched only until a relay has said what it has of this channel, and are `None` after that.
    statuses: Option<watch::Receiver<BTreeMap<ChannelName, ChannelStatus>>>,
    /// The questions for the center's time that are under way. A new connection asks again before the last reply is in.
    time_questions: JoinSet<TimeExchange>,
    /// While the disk fails, the version that was last nacked for that reason.
    nacked_for_disk: Option<Version>,
}

/// One question for the center's time, with its reply.
#[derive(Debug)]
struct TimeExchange {
    asked_at: Instant,
    reply: TimeReply,
    replied_at: Instant,
}

impl Messages {
    pub(crate) fn open(
        client: Handle,
        channel: ChannelName,
        directory: &Path,
        options: MessageOptions,
    ) -> Result<Self, Error> {
        let copy = LocalCopy::open(channel.clone(), directory.join("copy"))?;
        let (files, progress) = ProgressFiles::open(directory)?;
        let runner = MessageRunner::resume(channel, options, progress, copy.checkpoint(), Rng::new());
        let subscription =
            Subscription::start(client.clone(), copy, Some(runner.results()), AckRepeats::Automatic)?;
        let mut connection = client.status.clone();
        // A connection that exists already is new to the runner.
        connection.mark_changed();
        Ok(Self {
            subscription,
            files,
            runner,
            locate_at: uptime::now(),
            locate_backoff: Backoff::LOCATE,
            connection,
            statuses: Some(client.channels.subscribe()),
            time_questions: JoinSet::new(),
            nacked_for_disk: None,
            client,
        })
    }

    /// The number of the last message that is dealt with.
    pub fn cursor(&self) -> u64 {
        self.runner.cursor()
    }

    /// Waits for the next message, or for a count of messages that expired unseen. After a failure it
    /// gives the same one again, with growing pauses, until that is done, expires or is given up. Cancel-safe.
    ///
    /// It gives no message whose time is up, so begin each at once.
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
        while let Some(task) = self.runner.task() {
            self.carry_out(task).await?;
        }
        Ok(())
    }

    /// Nacks the version and schedules another try of what was last given, unless that is now given up.
    pub fn failed(&mut self, reason: &str) {
        self.runner.failed(reason, uptime::now());
        // A task that must wait for the disk stays due, and the next call carries it out.
        while let Some(task) = self.runner.task()
            && self.carry_out_at_once(task).is_none()
        {}
    }

    async fn next_step(&mut self, batching: Batching) -> Result<Vec<Due>, Error> {
        loop {
            if let Some(update) = self.subscription.next().now_or_never() {
                self.runner.receive(Received::clone(&*update?));
            }
            self.note_connection();
            // A reply may have come while the application ran the last message.
            while let Some(Ok(exchange)) = self.time_questions.try_join_next() {
                self.runner.take_time(exchange.asked_at, exchange.reply, exchange.replied_at);
            }
            let now = uptime::now();
            match self.runner.next(batching, now) {
                Next::Run(batch) => return Ok(batch),
                Next::Task(task) => self.carry_out(task).await?,
                Next::Locate if now < self.locate_at => self.wait(Some(self.locate_at)).await?,
                Next::Locate => self.locate().await,
                Next::AskTime => self.ask_time(now),
                Next::Wait(until) => self.wait(until).await?,
            }
        }
    }

    /// Tells the runner of a new connection, and of the first version that a relay has had for the channel.
    fn note_connection(&mut self) {
        let status = self.connection.borrow_and_update();
        if status.has_changed() && matches!(*status, Status::Connected { .. }) {
            self.runner.connected();
        }
        let first_offered = self.statuses.as_mut().and_then(|statuses| {
            statuses.borrow_and_update().get(self.subscription.channel())?.first_offered
        });
        if let Some(version) = first_offered {
            self.runner.first_offered(version);
            self.statuses = None;
        }
    }

    /// Waits for anything that the runner should know, and at most until `until`.
    async fn wait(&mut self, until: Option<Instant>) -> Result<(), Error> {
        let pause = until.unwrap_or_else(uptime::now).saturating_duration_since(uptime::now());
        let status_changed = async { self.statuses.as_mut()?.changed().await.ok() };
        tokio::select! {
            update = self.subscription.next() => self.runner.receive(Received::clone(&*update?)),
            Some(Ok(exchange)) = self.time_questions.join_next() => {
                self.runner.take_time(exchange.asked_at, exchange.reply, exchange.replied_at);
            }
            // Waiting marks the change as seen, and `note_connection` has yet to see it.
            Ok(()) = self.connection.changed() => self.connection.mark_changed(),
            Some(()) = status_changed => {}
            () = tokio::time::sleep(pause), if until.is_some() => {}
        }
        Ok(())
    }

    async fn locate(&mut self) {
        let (reply, located) = oneshot::channel();
        self.client.send(Command::Locate { channel: self.subscription.channel().clone(), reply });
        match located.await {
            Ok(point) => self.runner.start_from(point),
            Err(_) => self.locate_at = uptime::now() + self.locate_backoff.next_pause(&mut Rng::new()),
        }
    }

    fn ask_time(&mut self, asked_at: Instant) {
        let relay = self.client.relay();
        let channel = self.subscription.channel().clone();
        if self.time_questions.len() >= MAX_TIME_QUESTIONS {
            self.time_questions = JoinSet::new();
        }
        self.time_questions.spawn(async move {
            let reply = match relay {
                Some(relay) => relay.center_time().await.unwrap_or_else(|fault| {
                    tracing::warn!(%channel, "cannot learn the center's time, so messages that may have expired wait: {fault}");
                    TimeReply::Failed
                }),
                None => TimeReply::Failed,
            };
            TimeExchange { asked_at, reply, replied_at: uptime::now() }
        });
    }

    async fn carry_out(&mut self, task: Task) -> Result<(), Error> {
        let done = match self.carry_out_at_once(task) {
            Some(Task::Save { progress, .. }) => {
                self.files.save(progress).await.map(|()| self.runner.saved())
            }
            Some(Task::Ack { update, result, results }) => {
                let acked = self.subscription.acknowledge(&update, result, Some(results)).await;
                acked.map(|()| self.runner.acked())
            }
            _ => return Ok(()),
        };
        match &done {
            Ok(()) => self.nacked_for_disk = None,
            Err(error) => self.nack_for_disk(error),
        }
        done
    }

    /// Tells the center, once for each version, what has run so far and why nothing more runs.
    fn nack_for_disk(&mut self, error: &Error) {
        let Some(open) = self.runner.open_version() else { return };
        if self.nacked_for_disk.replace(open) == Some(open) {
            return;
        }
        let so_far = self.runner.results();
        if !so_far.version.is_zero() {
            self.report(so_far);
        }
        let reason = format!("no message runs until the edge can store its progress: {error}");
        self.subscription.nack_version(open, &reason);
    }

    /// Gives the task back if it must wait for the disk.
    fn carry_out_at_once(&mut self, task: Task) -> Option<Task> {
        match task {
            Task::Save { progress, durability: Durability::Unsynced } => {
                self.files.save_unsynced(&progress);
                self.runner.saved();
            }
            Task::Report(so_far) => self.report(so_far),
            Task::Nack { version, reason } => self.subscription.nack_version(version, &reason),
            slow => return Some(slow),
        }
        None
    }

    fn report(&self, so_far: ResultsSoFar) {
        self.subscription.answer(Answer::Results { version: so_far.version, results: so_far.results });
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        if let Some(progress) = self.runner.stop() {
            self.files.save_at_stop(&progress);
        }
    }
}
