//! The I/O around a [`Mirror`]: it hands the mirror what happens, and performs the actions that the mirror asks for.
//!
//! Nothing is decided here. `disk_actions.rs`, `service.rs` and `channels.rs` each perform one kind of action, and
//! `stored.rs` reads what an earlier run of the agent has left.

mod channels;
mod disk_actions;
mod service;
mod stored;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use deltafan_client::{Client, Error};
use futures_util::FutureExt;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;

use self::channels::{Channels, LayerNews};
use self::disk_actions::Disk;
pub(crate) use self::service::Service;
use crate::disk::Directory;
use crate::mirror::{Action, Command, Failure, FailureKind, Input, Mirror, Reply, Settings, Stack};

pub(crate) struct Driver {
    mirror: Mirror,
    disk: Disk,
    service: Service,
    channels: Channels,
}

impl Driver {
    /// Reads the stored state. The directory is not changed before [`Self::run`].
    pub(crate) async fn open(
        client: &Client,
        directory: Arc<Directory>,
        service: Service,
        settings: Settings,
    ) -> anyhow::Result<Self> {
        let disk = Disk::new(directory, settings.channels.clone());
        let names = settings.channels.clone();
        let opened = disk.blocking(move |directory| stored::open(directory.state(), &names)).await?;
        Ok(Self {
            mirror: Mirror::new(settings, opened.stored, Instant::now()),
            channels: Channels::new(client, opened.copies),
            disk,
            service,
        })
    }

    /// Runs until `leave` is cancelled and the update that is under way has ended.
    pub(crate) async fn run(mut self, leave: &CancellationToken) -> anyhow::Result<()> {
        loop {
            self.perform_actions(leave).await?;
            self.disk.forget_comparison();

            let deadline = self.mirror.deadline();
            let is_outdated = self.mirror.is_outdated();
            tokio::select! {
                biased;
                () = leave.cancelled() => return Ok(()),
                Some(()) = sleep_until_some(deadline) => self.mirror.take_input(Input::Deadline, Instant::now()),
                news = self.channels.next_news(is_outdated) => self.take_all_news(news)?,
            }
            if is_outdated {
                self.mirror.take_input(Input::Unpublished(self.channels.unpublished()), Instant::now());
            }
        }
    }

    /// Takes `first`, and the news of other layers that has come with it, so that their updates are applied together.
    fn take_all_news(&mut self, first: Option<LayerNews>) -> anyhow::Result<()> {
        let mut next = first;
        for layers_left in (0..self.channels.len()).rev() {
            let Some(news) = next.take() else { break };
            if let Some(input) = self.channels.input_for(news, &self.mirror)? {
                self.mirror.take_input(input, Instant::now());
            }
            if layers_left > 0 {
                next = self.channels.next_layer_news().now_or_never();
            }
        }
        Ok(())
    }

    /// Returns when the mirror is idle.
    async fn perform_actions(&mut self, leave: &CancellationToken) -> anyhow::Result<()> {
        loop {
            if leave.is_cancelled() {
                self.mirror.leave();
            }
            self.channels.tell_rollbacks(&mut self.mirror);
            let action = self.mirror.next_action(Instant::now());
            // `/readyz` and `--once` must see these before an ack goes out.
            self.disk.directory().set_outdated(self.mirror.is_outdated());
            if self.mirror.has_content() {
                self.disk.directory().note_content();
            }
            let result = match action {
                None => return Ok(()),
                Some(Action::Exit(reason)) => bail!(reason),
                Some(Action::Disk(action)) => self.disk.perform(action).await,
                Some(Action::Run(command, stack)) => self.run_command(command, &stack).await,
                Some(Action::Subscribe) => self.channels.subscribe(),
                Some(Action::Channel(layer, action)) => self.channels.perform(layer, action).await,
                Some(Action::SleepUntil(at)) => {
                    sleep_until(at.into()).await;
                    Ok(Reply::Done)
                }
            };
            self.mirror.take_reply(result.unwrap_or_else(|error| Reply::Failed(failure_of(&error))));
        }
    }

    async fn run_command(&mut self, command: Command, stack: &Stack) -> anyhow::Result<Reply> {
        let directory = match command {
            Command::Check => self.disk.copy_for_check().await?,
            Command::Reload | Command::Health => self.disk.directory().path().to_owned(),
        };
        Ok(self.service.run(command, &directory, stack).await)
    }
}

async fn sleep_until_some(deadline: Option<Instant>) -> Option<()> {
    sleep_until(deadline?.into()).await;
    Some(())
}

/// Tells a fault of the disk, which may pass, from a fault of the content, such as a path that is too long.
fn failure_of(error: &anyhow::Error) -> Failure {
    let is_of_a_state_file = matches!(error.downcast_ref(), Some(Error::Disk { .. }));
    let is_of_the_directory =
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() != io::ErrorKind::InvalidFilename);
    let kind = if is_of_a_state_file || is_of_the_directory { FailureKind::Disk } else { FailureKind::Other };
    Failure::new(kind, format!("{error:#}"))
}
