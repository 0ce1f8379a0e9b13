//! The followed channels, and the downloads that they wait for.
//!
//! The methods here add what the shell must do to `actions`, and return the messages for the relay, which the driver
//! sends if it has a connection.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use deltafan_blobs::{FetchError, FetchedBlobs};
use deltafan_core::limits::MAX_SUBSCRIPTIONS;
use deltafan_core::pack::Want;
use deltafan_core::protocol::{Answer, FromEdge, Subscribe, Update};
use deltafan_core::{ChannelName, UpdateKey};
use fastrand::Rng;

use super::interface::{AckRepeats, Action, Delivery, Download};
use crate::error::Fault;
use crate::machine::backoff::Backoff;
use crate::machine::follower::{Effects, Follower};

type Actions = VecDeque<Action>;

#[derive(Debug)]
pub(super) struct Channels {
    channels: BTreeMap<ChannelName, Channel>,
    /// The channels that the application has left, oldest first. They get a goodbye too, because an application that
    /// stops may drop its subscriptions before it closes the client.
    recently_left: VecDeque<ChannelName>,
    /// A channel has at most one download.
    downloads: BTreeMap<ChannelName, DownloadState>,
    random: Rng,
}

#[derive(Debug)]
struct Channel {
    follower: Follower,
    ack_repeats: AckRepeats,
    /// The pauses between tries to store blobs, while the disk refuses them.
    full_disk: Backoff,
    /// Whether the relay of the latest connection has said that the token does not allow this channel.
    is_forbidden: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum DownloadState {
    Running,
    /// The blobs could not be stored, and the edge tries again at this time.
    PausedUntil(Instant),
}

impl Channel {
    fn subscribe(&mut self, actions: &mut Actions) -> Vec<FromEdge> {
        self.is_forbidden = false;
        self.replace_acks_with_rechecks(self.follower.subscribe(), actions)
    }

    /// Takes messages that the client is about to send by itself. If the application wants to check before an ack is
    /// repeated, each ack is taken out, and the application is asked instead.
    fn replace_acks_with_rechecks(
        &self,
        mut messages: Vec<FromEdge>,
        actions: &mut Actions,
    ) -> Vec<FromEdge> {
        if self.ack_repeats == AckRepeats::Automatic {
            return messages;
        }
        let is_subscription = matches!(messages.first(), Some(FromEdge::Subscribe(_)));
        for message in &messages {
            if let FromEdge::Ack { version, .. } = message {
                // The ack of an earlier version only goes along with a nack, and the center is not waiting for it.
                let is_probe = !is_subscription && *version == self.follower.version();
                self.deliver(Delivery::Recheck { is_probe }, actions);
            }
        }
        messages.retain(|message| !matches!(message, FromEdge::Ack { .. }));
        messages
    }

    fn deliver(&self, delivery: Delivery, actions: &mut Actions) {
        actions.push_back(Action::Deliver { channel: self.follower.channel().clone(), delivery });
    }
}

impl Channels {
    pub(super) fn new(random: Rng) -> Self {
        Self { channels: BTreeMap::new(), recently_left: VecDeque::new(), downloads: BTreeMap::new(), random }
    }

    pub(super) fn add(
        &mut self,
        follower: Follower,
        ack_repeats: AckRepeats,
        actions: &mut Actions,
    ) -> Vec<FromEdge> {
        let mut channel =
            Channel { follower, ack_repeats, full_disk: Backoff::FULL_DISK, is_forbidden: false };
        let messages = channel.subscribe(actions);
        self.channels.insert(channel.follower.channel().clone(), channel);
        messages
    }

    pub(super) fn remove(&mut self, name: &ChannelName, actions: &mut Actions) {
        self.channels.remove(name);
        self.stop_download(name, actions);
        self.recently_left.retain(|left| left != name);
        if self.recently_left.len() == MAX_SUBSCRIPTIONS {
            self.recently_left.pop_front();
        }
        self.recently_left.push_back(name.clone());
    }

    pub(super) fn goodbyes(&self) -> Vec<FromEdge> {
        let left = self.recently_left.iter().rev().filter(|name| !self.channels.contains_key(*name));
        let names = self.channels.keys().chain(left);
        names.map(|name| FromEdge::Goodbye { channel: Some(name.clone()) }).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.channels.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.channels.is_empty()
    }

    pub(super) fn position(&self, name: &ChannelName) -> Option<Subscribe> {
        self.channels.get(name).map(|channel| channel.follower.position())
    }

    /// The positions of the channels that are not forbidden.
    pub(super) fn allowed_positions(&self) -> impl Iterator<Item = Subscribe> {
        let allowed = self.channels.values().filter(|channel| !channel.is_forbidden);
        allowed.map(|channel| channel.follower.position())
    }

    pub(super) fn note_forbidden(&mut self, name: &ChannelName) {
        if let Some(channel) = self.channels.get_mut(name) {
            channel.is_forbidden = true;
        }
    }

    pub(super) fn is_any_forbidden(&self) -> bool {
        self.channels.values().any(|channel| channel.is_forbidden)
    }

    /// This is false if there are no channels.
    pub(super) fn are_all_forbidden(&self) -> bool {
        !self.is_empty() && self.channels.values().all(|channel| channel.is_forbidden)
    }

    /// Asks for the forbidden channels again.
    pub(super) fn subscribe_forbidden(&mut self, actions: &mut Actions) -> Vec<FromEdge> {
        let mut messages = Vec::new();
        for channel in self.channels.values_mut().filter(|channel| channel.is_forbidden) {
            messages.extend(channel.subscribe(actions));
        }
        messages
    }

    /// Starts every channel on a new connection, and resumes the downloads that a fault has ended.
    pub(super) fn subscribe_all(&mut self, actions: &mut Actions) -> Vec<FromEdge> {
        let names: Vec<ChannelName> = self.channels.keys().cloned().collect();
        for name in &names {
            self.review_download(name, actions);
        }
        let mut messages = Vec::new();
        for channel in self.channels.values_mut() {
            messages.extend(channel.subscribe(actions));
        }
        messages
    }

    /// See [`Follower::reminder`].
    pub(super) fn reminders(&mut self) -> Vec<FromEdge> {
        self.channels.values_mut().filter_map(|channel| channel.follower.reminder()).collect()
    }

    pub(super) fn answer(&mut self, name: &ChannelName, answer: Answer) -> Vec<FromEdge> {
        self.channels.get_mut(name).map(|channel| channel.follower.answer(answer)).unwrap_or_default()
    }

    pub(super) fn receive(
        &mut self,
        update: Update,
        key: &UpdateKey,
        actions: &mut Actions,
    ) -> Result<Vec<FromEdge>, Fault> {
        let name = update.channel.clone();
        self.advance(&name, |follower| follower.receive(update, key), actions)
    }

    /// See [`Follower::take_current_as_observer`].
    pub(super) fn take_current_as_observer(
        &mut self,
        name: &ChannelName,
        actions: &mut Actions,
    ) -> Result<Vec<FromEdge>, Fault> {
        self.advance(name, Follower::take_current_as_observer, actions)
    }

    /// Tells the subscription that the relay has nothing newer, unless a version is still on its way to it.
    pub(super) fn note_current(&self, name: ChannelName, actions: &mut Actions) {
        if let Some(Channel { follower, .. }) = self.channels.get(&name)
            && !follower.is_catching_up()
        {
            let delivery = Delivery::Current(follower.position().version);
            actions.push_back(Action::Deliver { channel: name, delivery });
        }
    }

    pub(super) fn take_downloaded(
        &mut self,
        name: &ChannelName,
        result: Result<FetchedBlobs, FetchError>,
        now: Instant,
        actions: &mut Actions,
    ) -> Result<Vec<FromEdge>, Fault> {
        self.downloads.remove(name);
        let Some(channel) = self.channels.get_mut(name) else { return Ok(Vec::new()) };
        if let Err(FetchError::Disk(cause)) = result {
            if let Some((update, _)) = channel.follower.wants() {
                channel.deliver(Delivery::Unstored { version: update.version, cause }, actions);
            }
            let retry_at = now + channel.full_disk.next_pause(&mut self.random);
            self.downloads.insert(name.clone(), DownloadState::PausedUntil(retry_at));
            return Ok(Vec::new());
        }
        if result.is_ok() {
            channel.full_disk = Backoff::FULL_DISK;
        }
        self.advance(name, |follower| follower.take_fetched(result), actions)
    }

    /// When the first of the paused downloads is to be tried again.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_downloads().map(|(_, retry_at)| retry_at).min()
    }

    /// Ends the pause of one download whose time has come. The edge subscribes again rather than fetch the same blobs,
    /// because the newest version may need less room.
    pub(super) fn end_pause(&mut self, now: Instant, actions: &mut Actions) -> Result<Vec<FromEdge>, Fault> {
        let due =
            self.paused_downloads().find(|(_, retry_at)| *retry_at <= now).map(|(name, _)| name.clone());
        match due {
            Some(name) => self.take_downloaded(&name, Err(FetchError::Gone), now, actions),
            None => Ok(Vec::new()),
        }
    }

    fn paused_downloads(&self) -> impl Iterator<Item = (&ChannelName, Instant)> {
        self.downloads.iter().filter_map(|(name, state)| match state {
            DownloadState::PausedUntil(retry_at) => Some((name, *retry_at)),
            DownloadState::Running => None,
        })
    }

    /// Fetches damaged blobs again, unless the channel has a download already.
    pub(super) fn repair(&mut self, name: ChannelName, blobs: Vec<Want>, actions: &mut Actions) {
        if self.channels.contains_key(&name) && !self.downloads.contains_key(&name) {
            self.start_download(name, Download { wants: blobs, pack: None }, actions);
        }
    }

    /// Has the channel's follower take one step, and passes on what follows from that.
    fn advance(
        &mut self,
        name: &ChannelName,
        step: impl FnOnce(&mut Follower) -> Result<Effects, Fault>,
        actions: &mut Actions,
    ) -> Result<Vec<FromEdge>, Fault> {
        let Some(channel) = self.channels.get_mut(name) else { return Ok(Vec::new()) };
        let result = step(&mut channel.follower);
        if let Some((version, content)) = channel.follower.newest_content() {
            let rolled_back = channel.follower.rolled_back().clone();
            channel.deliver(Delivery::Newest { version, content: content.clone(), rolled_back }, actions);
        }
        // After a fault no download starts here. The next connection starts it.
        let effects = result?;
        if let Some((received, transfer)) = effects.received {
            channel.deliver(Delivery::Update { received, transfer }, actions);
        }
        let messages = channel.replace_acks_with_rechecks(effects.messages, actions);
        if effects.starts_over {
            self.stop_download(name, actions);
        }
        self.review_download(name, actions);
        Ok(messages)
    }

    /// Makes sure that the channel has a download if, and only if, its follower waits for one.
    fn review_download(&mut self, name: &ChannelName, actions: &mut Actions) {
        let Some(Channel { follower, .. }) = self.channels.get(name) else { return };
        if follower.wants().is_none() {
            self.stop_download(name, actions);
        } else if !self.downloads.contains_key(name)
            && let Some(download) = Download::wanted_by(follower)
        {
            self.start_download(name.clone(), download, actions);
        }
    }

    fn start_download(&mut self, name: ChannelName, download: Download, actions: &mut Actions) {
        self.downloads.insert(name.clone(), DownloadState::Running);
        actions.push_back(Action::StartDownload { channel: name, download });
    }

    fn stop_download(&mut self, name: &ChannelName, actions: &mut Actions) {
        if self.downloads.remove(name) == Some(DownloadState::Running) {
            actions.push_back(Action::StopDownload(name.clone()));
        }
    }
}
