//! The application's handle on the task that talks to relays.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use deltafan_core::limits::MAX_SUBSCRIPTIONS;
use deltafan_core::results::Results;
use deltafan_core::{ChannelName, Version};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::driver::{Command, Driver};
use crate::{Config, Error, Fault, Holding, LocalCopy, MessageOptions, Messages, Subscription, Transport};

/// Follows any number of channels on one connection, and keeps that connection up for good.
///
/// It runs until [`Client::close`], or until it, its clones and its subscriptions are all dropped.
#[derive(Clone, Debug)]
pub struct Client {
    // This needs no bound: only the application fills it, and the driver drains it without waiting on a relay.
    commands: mpsc::UnboundedSender<Command>,
    status: watch::Receiver<Status>,
    channels: Arc<Mutex<BTreeSet<ChannelName>>>,
}

/// The state of the connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// No attempt has ended yet. The first starts with the first subscription.
    Connecting,
    /// The relay has responded.
    Connected { relay: String, transport: Transport },
    /// The last attempt or connection failed, and another follows.
    Retrying { relay: String, fault: Fault },
}

impl Client {
    /// Checks the settings and the token, without waiting for a relay. Needs a tokio runtime.
    pub fn start(config: Config) -> Result<Self, Error> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (reporter, status) = watch::channel(Status::Connecting);
        tokio::spawn(Driver::new(config, reporter)?.run(inbox));
        Ok(Self { commands, status, channels: Arc::default() })
    }

    /// Follows a channel from nothing.
    pub fn subscribe(&self, channel: ChannelName) -> Result<Subscription, Error> {
        self.resume(LocalCopy::in_memory(channel))
    }

    /// Follows a channel from a local copy, which every ack then keeps current. What the copy
    /// holds is acknowledged again, so put it to use first.
    pub fn resume<Held: Holding>(&self, copy: LocalCopy<Held>) -> Result<Subscription<Held>, Error> {
        self.follow(copy, None)
    }

    pub(crate) fn follow<Held: Holding>(
        &self,
        copy: LocalCopy<Held>,
        results: Option<(Version, Box<Results>)>,
    ) -> Result<Subscription<Held>, Error> {
        let mut channels = self.channels.lock();
        if channels.len() >= MAX_SUBSCRIPTIONS {
            return Err(Error::TooManySubscriptions);
        }
        if !channels.insert(copy.channel().clone()) {
            return Err(Error::AlreadySubscribed(copy.channel().clone()));
        }
        Ok(Subscription::start(self.clone(), copy, results))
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
        Messages::open(self, channel, directory.as_ref(), options)
    }

    /// The state of the connection, now and as it changes.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Stops on purpose: sends the answers that are still waiting and a goodbye, for two seconds at most, and disconnects.
    pub async fn close(&self) {
        self.send(Command::Close { says_goodbye: true });
        self.commands.closed().await;
    }

    /// As [`Self::close`], for an application that is stopping because something is wrong.
    pub async fn close_without_goodbye(&self) {
        self.send(Command::Close { says_goodbye: false });
        self.commands.closed().await;
    }

    pub(crate) fn send(&self, command: Command) {
        // After a close, subscriptions learn of it from their mailboxes.
        let _ = self.commands.send(command);
    }

    pub(crate) fn unsubscribe(&self, channel: &ChannelName) {
        self.send(Command::Unsubscribe(channel.clone()));
        self.channels.lock().remove(channel);
    }
}
