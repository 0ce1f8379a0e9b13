//! The followed channels, each with the mailbox of its subscription and any download that it waits for.

use std::collections::{BTreeMap, VecDeque};

use deltafan_blobs::{Downloads, FetchError, Haul};
use deltafan_core::limits::MAX_SUBSCRIPTIONS;
use deltafan_core::protocol::{FromEdge, Subscribe, Update};
use deltafan_core::{ChannelName, UpdateKey};
use fastrand::Rng;
use futures_util::FutureExt;
use tokio::sync::watch;

use super::Fetcher;
use crate::machine::{Backoff, Follower, Outcome};
use crate::transport::Endpoint;
use crate::{Fault, mailbox};

/// A larger update, or a pack, is hashed on a blocking thread, so that it does not stall the runtime.
const INLINE_KEYS: usize = 256;
const INLINE_BYTES: usize = 1 << 20;

pub(crate) struct Channel {
    follower: Follower,
    mailbox: mailbox::Sender,
    fetcher: Fetcher,
    full_disk: Backoff,
    /// Whether the application wants to check before an ack is repeated.
    rechecks: bool,
    /// Whether the relay of this connection has refused it.
    is_forbidden: bool,
}

impl Channel {
    pub(crate) fn new(
        follower: Follower,
        mailbox: mailbox::Sender,
        fetcher: Fetcher,
        rechecks: bool,
    ) -> Self {
        Self { follower, mailbox, fetcher, full_disk: Backoff::FULL_DISK, rechecks, is_forbidden: false }
    }

    fn subscribe(&mut self) -> Vec<FromEdge> {
        self.is_forbidden = false;
        let messages = self.follower.subscribe();
        self.leave_ack_to_recheck(messages)
    }

    /// Takes messages that the application did not ask for.
    fn leave_ack_to_recheck(&self, mut messages: Vec<FromEdge>) -> Vec<FromEdge> {
        if !self.rechecks {
            return messages;
        }
        let is_subscription = matches!(messages.first(), Some(FromEdge::Subscribe(_)));
        messages.retain(|message| {
            let FromEdge::Ack { version, .. } = message else { return true };
            // The center is not waiting for the ack of an earlier version, which only goes along with a nack.
            self.mailbox.recheck(!is_subscription && *version == self.follower.version());
            false
        });
        messages
    }
}

#[derive(Default)]
pub(super) struct Channels {
    channels: BTreeMap<ChannelName, Channel>,
    /// An application that stops may drop its subscriptions before it closes the client. Oldest first.
    recently_left: VecDeque<ChannelName>,
    downloads: Downloads,
    /// The relay of the newest connection.
    relay: watch::Sender<Option<Endpoint>>,
}

impl Channels {
    /// Gives the messages that subscribe to it.
    pub(super) fn add(&mut self, mut channel: Channel) -> Vec<FromEdge> {
        let messages = channel.subscribe();
        self.channels.insert(channel.follower.channel().clone(), channel);
        messages
    }

    pub(super) fn remove(&mut self, channel: &ChannelName) {
        self.channels.remove(channel);
        self.downloads.stop(channel);
        self.recently_left.retain(|own| own != channel);
        if self.recently_left.len() == MAX_SUBSCRIPTIONS {
            self.recently_left.pop_front();
        }
        self.recently_left.push_back(channel.clone());
    }

    pub(super) fn goodbyes(&self) -> Vec<FromEdge> {
        let left = self.recently_left.iter().rev().filter(|channel| !self.channels.contains_key(*channel));
        self.channels
            .keys()
            .chain(left)
            .map(|channel| FromEdge::Goodbye { channel: Some(channel.clone()) })
            .collect()
    }

    pub(super) fn len(&self) -> usize {
        self.channels.len()
    }

    pub(super) fn follower(&mut self, channel: &ChannelName) -> Option<&mut Follower> {
        self.channels.get_mut(channel).map(|channel| &mut channel.follower)
    }

    pub(super) fn mailbox(&self, channel: &ChannelName) -> Option<&mailbox::Sender> {
        self.channels.get(channel).map(|channel| &channel.mailbox)
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = Subscribe> {
        self.channels.values().filter(|it| !it.is_forbidden).map(|channel| channel.follower.position())
    }

    pub(super) fn relay(&self) -> watch::Receiver<Option<Endpoint>> {
        self.relay.subscribe()
    }

    pub(super) fn note_current(&self, channel: &ChannelName) {
        let channel = self.channels.get(channel).filter(|it| !it.follower.is_catching_up());
        // A restart may have come between an ack and the removal of the blobs that it replaced.
        channel.inspect(|it| it.fetcher.tidy(false));
        channel.inspect(|it| it.mailbox.current(it.follower.position().version));
    }

    /// See [`Follower::take_current_as_observer`].
    pub(super) async fn take_current_as_observer(
        &mut self,
        channel: &ChannelName,
    ) -> Result<Vec<FromEdge>, Fault> {
        self.advance(channel, true, Follower::take_current_as_observer).await
    }

    pub(super) fn note_forbidden(&mut self, channel: &ChannelName) {
        self.channels.get_mut(channel).into_iter().for_each(|channel| channel.is_forbidden = true);
    }

    pub(super) fn forbidden(&self) -> usize {
        self.channels.values().filter(|channel| channel.is_forbidden).count()
    }

    /// Gives the messages that ask for the forbidden channels again.
    pub(super) fn subscribe_forbidden(&mut self) -> Vec<FromEdge> {
        self.channels.values_mut().filter(|it| it.is_forbidden).flat_map(Channel::subscribe).collect()
    }

    /// Gives the messages that start a new connection. Downloads move to its relay.
    pub(super) fn subscribe_all(&mut self, relay: &Endpoint) -> Vec<FromEdge> {
        self.relay.send_replace(Some(relay.clone()));
        self.channels.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.review_download(name));
        self.channels.values_mut().flat_map(Channel::subscribe).collect()
    }

    pub(super) fn reminders(&mut self) -> Vec<FromEdge> {
        self.channels.values_mut().filter_map(|channel| channel.follower.reminder()).collect()
    }

    /// Gives the messages to send back.
    pub(super) async fn receive(&mut self, update: Update, key: UpdateKey) -> Result<Vec<FromEdge>, Fault> {
        let has_few_keys = update.changes.listed().is_some_and(|changes| changes.len() <= INLINE_KEYS);
        let is_light = has_few_keys && update.changes.size_bytes() <= INLINE_BYTES;
        self.advance(&update.channel.clone(), is_light, move |follower| follower.receive(update, &key)).await
    }

    /// The end of a download. `None` if there is none. Cancel-safe.
    pub(super) async fn next_downloaded(&mut self) -> Option<(ChannelName, Result<Haul, FetchError>)> {
        self.downloads.next().await
    }

    /// Gives the messages to send back.
    pub(super) async fn take_downloaded(
        &mut self,
        name: &ChannelName,
        downloaded: Result<Haul, FetchError>,
    ) -> Result<Vec<FromEdge>, Fault> {
        let Some(channel) = self.channels.get_mut(name) else { return Ok(Vec::new()) };
        if let Err(FetchError::Disk(cause)) = downloaded {
            channel.follower.wants().inspect(|(update, _)| channel.mailbox.unstored(update.version, cause));
            let pause = tokio::time::sleep(channel.full_disk.next_pause(&mut Rng::new()));
            self.downloads.start(name.clone(), pause.map(|()| Err(FetchError::Gone)));
            return Ok(Vec::new());
        }
        if downloaded.is_ok() {
            channel.full_disk = Backoff::FULL_DISK;
        }
        self.advance(name, downloaded.is_err(), |follower| follower.take_fetched(downloaded)).await
    }

    async fn advance(
        &mut self,
        name: &ChannelName,
        is_light: bool,
        step: impl FnOnce(&mut Follower) -> Result<Outcome, Fault> + Send + 'static,
    ) -> Result<Vec<FromEdge>, Fault> {
        let Some(channel) = self.channels.get_mut(name) else { return Ok(Vec::new()) };
        let follower = &mut channel.follower;
        let outcome = if is_light {
            step(follower)
        } else {
            let mut moved = follower.clone();
            let Ok((outcome, moved)) = tokio::task::spawn_blocking(move || (step(&mut moved), moved)).await
            else {
                return Ok(Vec::new());
            };
            *follower = moved;
            outcome
        };
        if let Some((version, content)) = channel.follower.newest_content() {
            channel.mailbox.note_newest(version, content.clone());
        }
        let messages = outcome.map(|Outcome { received, messages, starts_over }| {
            if starts_over {
                self.downloads.stop(name);
            }
            if let Some((received, transfer)) = received {
                channel.fetcher.tidy(received.deleted || transfer.snapshot);
                channel.mailbox.update(received, transfer);
            }
            channel.leave_ack_to_recheck(messages)
        });
        // After a fault it is the next connection that goes on.
        messages.inspect(|_| self.review_download(name))
    }

    /// Has a download run for as long as the channel's follower waits for one.
    fn review_download(&mut self, name: &ChannelName) {
        let Some(Channel { follower, fetcher, .. }) = self.channels.get(name) else { return };
        let Some(wanted) = follower.wants() else { return self.downloads.stop(name) };
        if !self.downloads.is_running(name) {
            self.downloads.start(name.clone(), fetcher.fetch(name.clone(), wanted, self.relay.subscribe()));
        }
    }

    /// Fetches again the blobs that a read has found damaged.
    pub(super) fn repair_blobs(&mut self) {
        for (name, Channel { fetcher, .. }) in &self.channels {
            let wants: Vec<_> = fetcher.store.damaged().into_iter().map(Into::into).collect();
            if !wants.is_empty() && !self.downloads.is_running(name) {
                self.downloads.start(
                    name.clone(),
                    fetcher.fetch_blobs(name.clone(), (wants, None), self.relay.subscribe()),
                );
            }
        }
    }
}
