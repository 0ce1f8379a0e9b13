//! The application's handle on the task that talks to relays.

use std::collections::BTreeMap;
use std::path::Path;

use deltafan_core::{ChannelName, Labels, Version};
use tokio::sync::watch;

use crate::config::Config;
use crate::disk::LocalCopy;
use crate::error::{Error, Fault};
use crate::holding::Holding;
use crate::machine::{AckRepeats, MessageOptions};
use crate::messages::Messages;
use crate::shell::{self, Command, Handle, Parting};
use crate::status::{ChannelStatus, Status};
use crate::subscription::Subscription;

/// Follows any number of channels on one connection, and keeps that connection up for good.
///
/// It runs until [`Client::close`], or until it, its clones and its subscriptions are all dropped.
#[derive(Clone, Debug)]
pub struct Client {
    task: Handle,
}

impl Client {
    /// Checks the settings and the token, without waiting for a relay. Needs a tokio runtime.
    pub fn start(config: Config) -> Result<Self, Error> {
        Ok(Self { task: shell::start(config)? })
    }

    /// Follows a channel from nothing.
    pub fn subscribe(&self, channel: ChannelName) -> Result<Subscription, Error> {
        self.resume(LocalCopy::in_memory(channel))
    }

    /// Follows a channel from a local copy, which every ack then keeps current. What the copy
    /// holds is acknowledged again, so put it to use first.
    pub fn resume<Held: Holding>(&self, copy: LocalCopy<Held>) -> Result<Subscription<Held>, Error> {
        Subscription::start(self.task.clone(), copy, None, AckRepeats::Automatic)
    }

    /// As [`Self::resume`], but an ack is repeated only once the application has checked that it still holds. Read the
    /// subscription with [`Subscription::next_news`].
    pub fn resume_with_rechecks<Held: Holding>(
        &self,
        copy: LocalCopy<Held>,
    ) -> Result<Subscription<Held>, Error> {
        Subscription::start(self.task.clone(), copy, None, AckRepeats::AfterRecheck)
    }

    /// Follows a message channel. Its cursor and local copy are files in
    /// `directory`, which must exist and serve no other channel.
    pub fn messages(&self, channel: ChannelName, directory: impl AsRef<Path>) -> Result<Messages, Error> {
        self.messages_with(channel, directory, MessageOptions::default())
    }

    /// As [`Self::messages`], with other options than the defaults.
    pub fn messages_with(
        &self,
        channel: ChannelName,
        directory: impl AsRef<Path>,
        options: MessageOptions,
    ) -> Result<Messages, Error> {
        Messages::open(self.task.clone(), channel, directory.as_ref(), options)
    }

    /// The state of the connection, now and as it changes.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.task.status.clone()
    }

    /// How far each followed channel has come, now and as that changes.
    pub fn channels(&self) -> watch::Receiver<BTreeMap<ChannelName, ChannelStatus>> {
        self.task.channels.subscribe()
    }

    /// The labels in the edge's token, which an operator can change; `None` until the edge has enrolled.
    /// From now on the client connects even while it follows no channel.
    pub fn labels(&self) -> watch::Receiver<Option<Labels>> {
        self.task.send(Command::StayConnected);
        self.task.labels.clone()
    }

    /// Asks the center for the newest version that this edge may have; 0 if nothing is published.
    pub async fn newest(&self, channel: &ChannelName) -> Result<Version, Fault> {
        self.task.relay().ok_or(Fault::Silent)?.newest(channel).await
    }

    /// Stops on purpose: sends the answers that are still waiting and a goodbye, for two seconds at most, and disconnects.
    pub async fn close(&self) {
        self.task.close(Parting::WithGoodbye).await;
    }

    /// As [`Self::close`], for an application that is stopping because something is wrong.
    pub async fn close_without_goodbye(&self) {
        self.task.close(Parting::WithoutGoodbye).await;
    }
}
