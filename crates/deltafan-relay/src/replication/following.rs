//! Which channels the relay follows, and when it drops one.
//!
//! It follows the channels that its edges or its children ask for, every public channel, and those that match `--warm`.
//! It drops any other after `--keep-unused`.

use std::{collections::BTreeSet, mem, sync::Arc, time::Instant};

use deltafan_core::{ChannelName, TokenId};
use deltafan_link::{Down, Follow, Up};

use super::{ChannelView, Interest, Output, Replication, Retry, ShardEvent, Uplink};

/// A channel that the relay follows, or has asked to.
#[derive(Debug, Default)]
pub(super) struct Followed {
    /// `None` until the center has replied.
    pub(super) view: Option<Arc<ChannelView>>,
    /// The token of the edge for which the channel is followed, until something is published.
    pub(super) asked_by: Option<TokenId>,
    /// Whether the relay was told that it may not follow the channel. It asks again for the next edge that comes.
    pub(super) is_declined: bool,
    /// Whether the center has asked for the channel to be followed, and nothing published has come yet.
    pub(super) is_suggested: bool,
    /// Whether the relay holds a position that the center's history lacks.
    pub(super) has_diverged: bool,
    /// How many shards have a subscriber to the channel.
    pub(super) interested_shards: u32,
    /// When the channel is to be dropped, if nobody uses it.
    pub(super) unused_until: Option<Instant>,
}

impl Replication {
    /// A shard has gained its first subscriber to a channel, or lost its last.
    pub fn handle_interest(&mut self, shard: u32, interest: Interest, now: Instant) {
        let Interest { channel, wanted_by } = interest;
        if wanted_by.is_some() {
            self.want(&channel, wanted_by);
            let followed = self.channels.entry(channel.clone()).or_default();
            followed.interested_shards = followed.interested_shards.saturating_add(1);
            let reply = match &followed.view {
                Some(view) => ShardEvent::View(Arc::clone(view)),
                None => ShardEvent::NotHeld(channel.clone()),
            };
            self.tell(shard, reply);
        } else {
            let followed = self.channels.entry(channel.clone()).or_default();
            followed.interested_shards = followed.interested_shards.saturating_sub(1);
        }
        self.review_use(&channel, now);
    }

    /// Follows the channel, unless the relay does so already.
    pub(super) fn want(&mut self, channel: &ChannelName, asked_by: Option<TokenId>) {
        let is_new = !self.channels.contains_key(channel);
        let followed = self.channels.entry(channel.clone()).or_default();
        if is_new || mem::take(&mut followed.is_declined) {
            followed.asked_by = asked_by;
            self.follow(channel);
        }
    }

    /// Follows a public or warm channel, because the center has asked for that.
    pub(super) fn take_suggestion(&mut self, channel: ChannelName) {
        self.want(&channel, None);
        if let Some(followed) = self.channels.get_mut(&channel) {
            followed.is_suggested = true;
        }
    }

    /// Asks for the channel's newest record, from what the relay holds. A channel outside the relay's limit is dropped.
    pub(super) fn follow(&mut self, channel: &ChannelName) {
        if !self.limit.covers(channel) {
            self.downloads.remove(channel);
            self.outputs.push_back(Output::Discard(channel.clone()));
            return self.decline(channel, self.limit.refusal(channel));
        }
        let token = self.channels.get(channel).and_then(|followed| followed.asked_by.clone());
        self.send(Up::Follow(Follow { token, ..self.view_or_empty(channel).follow() }));
    }

    pub(super) fn handle_diverged(&mut self, channel: ChannelName) {
        self.stop_awaiting_public(&channel);
        if let Some(followed) = self.channels.get_mut(&channel) {
            followed.has_diverged = true;
        }
        self.outputs.push_back(Output::Diverged(channel));
    }

    /// Takes the sender's refusal to feed a channel. A relay that holds content of it goes on serving that.
    pub(super) fn handle_decline(&mut self, channel: ChannelName, reason: String, now: Instant) {
        let holds_content = self.view(&channel).is_some_and(|view| view.stable.is_some());
        let is_below_a_parent = !self.above.is_empty();
        if !holds_content {
            self.decline(&channel, reason);
        } else if is_below_a_parent {
            // A parent that is full may have room later.
            self.retry_later(channel, Retry::Follow, now);
        }
    }

    /// Takes the center's list of public channels, and waits for those that the relay does not hold as public yet.
    pub(super) fn await_public(&mut self, channels: &BTreeSet<ChannelName>) {
        let missing = channels.iter().filter(|channel| self.view(channel).is_none_or(|view| !view.public));
        self.awaited_public = Some(missing.cloned().collect());
        self.say_if_all_public_are_held();
    }

    pub(super) fn stop_awaiting_public(&mut self, channel: &ChannelName) {
        if let Some(awaited) = &mut self.awaited_public {
            awaited.remove(channel);
        }
        self.say_if_all_public_are_held();
    }

    /// Starts or stops the wait after which a channel that nobody uses is dropped. An unused channel with nothing
    /// published is dropped at once.
    pub(super) fn review_use(&mut self, channel: &ChannelName, now: Instant) {
        let Some(followed) = self.channels.get_mut(channel) else { return };
        let published = followed.view.as_ref().filter(|view| view.stable.is_some());
        let is_warm = || self.settings.warm.iter().any(|pattern| pattern.matches(channel, None));
        let is_used = followed.interested_shards > 0
            || followed.is_suggested
            || self.children.any_follows(channel)
            || published.is_some_and(|view| view.public || is_warm());
        if is_used {
            if let Some(at) = followed.unused_until.take() {
                self.unused.remove(&(at, channel.clone()));
            }
        } else if followed.unused_until.is_none() {
            if published.is_none() {
                return self.unfollow(channel.clone());
            }
            let at = now + self.settings.keep_unused;
            followed.unused_until = Some(at);
            self.unused.insert((at, channel.clone()));
        }
    }

    /// When the next unused channel is to be dropped. None is dropped while the center is away, because it could not be
    /// fetched again.
    pub(super) fn next_drop_at(&self) -> Option<Instant> {
        let (at, _) = self.unused.first()?;
        (self.uplink == Uplink::Center).then_some(*at)
    }

    pub(super) fn drop_unused(&mut self, now: Instant) {
        while self.next_drop_at().is_some_and(|at| at <= now)
            && let Some((_, channel)) = self.unused.pop_first()
        {
            self.unfollow(channel);
        }
    }

    fn say_if_all_public_are_held(&mut self) {
        if self.awaited_public.take_if(|awaited| awaited.is_empty()).is_some() {
            self.outputs.push_back(Output::HoldsAllPublic);
        }
    }

    /// Ends the subscriptions to a channel that the relay may not follow, and tells the children that follow it.
    fn decline(&mut self, channel: &ChannelName, reason: String) {
        let Some(followed) = self.channels.get_mut(channel) else { return };
        followed.is_declined = true;
        followed.is_suggested = false;
        followed.view = None;
        self.tell_all(ShardEvent::Decline(channel.clone(), reason.as_str().into()));
        self.pass_to_followers(channel, &Down::Decline { channel: channel.clone(), reason });
    }

    fn unfollow(&mut self, channel: ChannelName) {
        if let Some(at) = self.channels.remove(&channel).and_then(|followed| followed.unused_until) {
            self.unused.remove(&(at, channel.clone()));
        }
        self.downloads.remove(&channel);
        self.send(Up::Unfollow(channel.clone()));
        self.outputs.push_back(Output::Discard(channel));
    }
}
