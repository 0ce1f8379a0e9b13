//! The application's handle on the task that talks to relays.

use std::collections::BTreeMap;
use std::path::Path;

use deltafan_core::limits::MAX_SUBSCRIPTIONS;
use deltafan_core::results::Results;
use deltafan_core::{ChannelName, Labels, Version};
use tokio::sync::{mpsc, watch};

use crate::driver::{Command, Driver};
use crate::status::StatusSlot;
use crate::transport::Endpoint;
use crate::{
    ChannelStatus, Config, Error, Fault, Holding, LocalCopy, MessageOptions, Messages, Status, Subscription,
};

/// Follows any number of channels on one connection, and keeps that connection up for good.
///
/// It runs until [`Client::close`], or until it, its clones and its subscriptions are all dropped.
#[derive(Clone, Debug)]
pub struct Client {
    // This needs no bound: only the application fills it, and the driver drains it without waiting on a relay.
    commands: mpsc::UnboundedSender<Command>,
    status: watch::Receiver<Status>,
    labels: watch::Receiver<Option<Labels>>,
    relay: watch::Receiver<Option<Endpoint>>,
    channels: watch::Sender<BTreeMap<ChannelName, ChannelStatus>>,
}

impl Client {
    /// Checks the settings and the token, without waiting for a relay. Needs a tokio runtime.
    pub fn start(config: Config) -> Result<Self, Error> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (reporter, status) = watch::channel(Status::Connecting);
        let driver = Driver::new(config, reporter)?;
        let (labels, relay) = (driver.labels(), driver.relay());
        tokio::spawn(driver.run(inbox));
        Ok(Self { commands, status, labels, relay, channels: watch::Sender::default() })
    }

    /// Follows a channel from nothing.
    pub fn subscribe(&self, channel: ChannelName) -> Result<Subscription, Error> {
        self.resume(LocalCopy::in_memory(channel))
    }

    /// Follows a channel from a local copy, which every ack then keeps current. What the copy
    /// holds is acknowledged again, so put it to use first.
    pub fn resume<Held: Holding>(&self, copy: LocalCopy<Held>) -> Result<Subscription<Held>, Error> {
        self.follow(copy, None, false)
    }

    /// As [`Self::resume`], but an ack is repeated only once the application has checked that it still holds. Read the
    /// subscription with [`Subscription::next_news`].
    pub fn resume_with_rechecks<Held: Holding>(
        &self,
        copy: LocalCopy<Held>,
    ) -> Result<Subscription<Held>, Error> {
        self.follow(copy, None, true)
    }

    pub(crate) fn follow<Held: Holding>(
        &self,
        copy: LocalCopy<Held>,
        results: Option<(Version, Box<Results>)>,
        rechecks: bool,
    ) -> Result<Subscription<Held>, Error> {
        let (channel, mut outcome) = (copy.channel().clone(), Ok(()));
        let applied = copy.applied().map_or(Version::ZERO, |applied| applied.version);
        self.channels.send_modify(|channels| match channels.len() {
            MAX_SUBSCRIPTIONS.. => outcome = Err(Error::TooManySubscriptions),
            _ if channels.contains_key(&channel) => outcome = Err(Error::AlreadySubscribed(channel.clone())),
            _ => _ = channels.insert(channel.clone(), ChannelStatus { applied, ..ChannelStatus::default() }),
        });
        let status = StatusSlot::new(self.channels.clone(), channel);
        outcome.map(|()| Subscription::start(self.clone(), status, copy, results, rechecks))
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

    /// How far each followed channel has come, now and as that changes.
    pub fn channels(&self) -> watch::Receiver<BTreeMap<ChannelName, ChannelStatus>> {
        self.channels.subscribe()
    }

    /// The labels in the edge's token, which an operator can change; `None` until the edge has enrolled.
    /// From now on the client connects even while it follows no channel.
    pub fn labels(&self) -> watch::Receiver<Option<Labels>> {
        self.send(Command::StayConnected);
        self.labels.clone()
    }

    /// Asks the center for the newest version that this edge may have; 0 if nothing is published.
    pub async fn newest(&self, channel: &ChannelName) -> Result<Version, Fault> {
        let relay = self.relay.borrow().clone();
        relay.ok_or(Fault::Silent)?.newest(channel).await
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

    pub(crate) fn relay(&self) -> watch::Receiver<Option<Endpoint>> {
        self.relay.clone()
    }

    pub(crate) fn unsubscribe(&self, channel: &ChannelName) {
        self.send(Command::Unsubscribe(channel.clone()));
        self.channels.send_modify(|channels| _ = channels.remove(channel));
    }
}
