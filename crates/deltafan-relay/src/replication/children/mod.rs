//! A relay as a parent. It feeds the relays below it from its own copy, and passes on all else that they and the
//! center say to each other.
//!
//! Whenever the parent's own link begins or ends, the parent ends the links of all its children. So nothing that a
//! child was told, such as who may have a candidate, outlives the way to the center on which it came.

mod feed;
mod placing;
mod rewind;
mod transfer_plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use deltafan_blobs::BlobStores;
use deltafan_core::{ChannelName, RelayName};
use deltafan_link::{
    ChannelLimit, ChildId, Down, Features, Follow, Hello, Lookup, Place, Transfer, Trust, Up, Via,
    check_tier,
    feed::{Ticket, Tickets},
};
use feed::{Feed, FeedContext};
pub(super) use rewind::Rewind;
pub(super) use transfer_plan::TransferPlan;

use super::{Job, LookupResult, Output, Replication, Uplink, Work};

const MAX_CHILDREN: usize = 5000;
const NOT_HELD: &str =
    "the relay above this one has lost the center and does not hold the channel; try another relay";

/// What a relay needs in order to take relays below it.
#[derive(Clone, Debug)]
pub struct ParentSettings {
    pub name: RelayName,
    /// Where to keep the packs that are too large to push.
    pub packs: Arc<BlobStores>,
    /// No child may add to the channels once the relay follows this many.
    pub max_channels: usize,
}

#[derive(Debug, Default)]
struct Child {
    /// The channels that the child may hold. `None` until it has been welcomed.
    limit: Option<ChannelLimit>,
    followed: BTreeSet<ChannelName>,
}

#[derive(Debug, Default)]
pub(super) struct Children {
    by_id: BTreeMap<ChildId, Child>,
    feeds: BTreeMap<ChannelName, Feed>,
    /// One series for all feeds, because a feed may be dropped and made again while one of its jobs runs.
    tickets: Tickets,
}

impl Children {
    pub(super) fn any_follows(&self, channel: &ChannelName) -> bool {
        self.feeds.contains_key(channel)
    }
}

impl Replication {
    /// Takes a relay that wants to become a child. It is welcomed or dismissed, at once or when the center has replied.
    /// `known_limit` is its limit, if the center has accepted its token here before.
    pub fn handle_child_hello(&mut self, child: ChildId, hello: Hello, known_limit: Option<ChannelLimit>) {
        if let Err(reason) = self.try_to_admit(child, hello, known_limit) {
            self.outputs.push_back(Output::Dismiss(child, reason));
        }
    }

    /// Takes a child's message after its hello. The parent replies to some itself, and passes most of them up.
    pub fn handle_child_message(&mut self, child: ChildId, message: Up, now: Instant) {
        let Some(limit) = self.children.by_id.get(&child).and_then(|known| known.limit.as_ref()) else {
            return;
        };
        match &message {
            Up::Follow(Follow { channel, .. }) if !limit.covers(channel) => {
                return self
                    .pass(child, Down::Decline { channel: channel.clone(), reason: limit.refusal(channel) });
            }
            _ if !limit.allows(&message) => return,
            Up::Hello(_) | Up::Left => return,
            Up::Follow(follow) => {
                if let Err(reason) = self.take_follow(child, follow.clone(), now) {
                    self.pass(child, Down::Decline { channel: follow.channel.clone(), reason });
                    // A child that holds content goes on serving it. Its follow is therefore still passed up, so that
                    // the center knows if that content is old or from another history.
                    if follow.stable.is_none() {
                        return;
                    }
                }
            }
            Up::Unfollow(channel) => self.stop_feeding(child, channel, now),
            Up::Lookup(lookup) => {
                if let Some(rewind) = self.view(&lookup.channel).and_then(|view| Rewind::of(view, lookup)) {
                    return self.outputs.push_back(Output::Run(Job(Work::Rewind(child, rewind))));
                }
            }
            _ => {}
        }
        if self.uplink == Uplink::Center {
            self.send(message.passed_up(child));
        }
    }

    /// A child's link has ended.
    pub fn handle_child_left(&mut self, child: ChildId, now: Instant) {
        let Some(Child { followed, .. }) = self.children.by_id.remove(&child) else { return };
        if self.uplink == Uplink::Center {
            self.send(Up::Left.passed_up(child));
        }
        for channel in &followed {
            self.stop_feeding(child, channel, now);
        }
    }

    /// Hands on the center's message for a relay below.
    pub(super) fn pass_down(&mut self, via: Via<Down>, now: Instant) {
        let Some((route, mut message)) = via.open() else { return };
        let Some((child, rest)) = route.split_first() else { return };
        match &mut message {
            // The message is for a relay further down, whose own parent will look at it.
            _ if !rest.is_empty() => {}
            Down::Dismiss(reason) => return self.dismiss(child, reason, now),
            Down::SealedTrust { trust, .. } => *trust = self.with_revoked(trust),
            Down::Welcome { trust, place, .. } => {
                *trust = self.with_revoked(trust);
                let limit = place.limit.clone().within(&self.limit);
                if let Some(known) = self.children.by_id.get_mut(&child) {
                    known.limit = Some(limit);
                }
            }
            _ => {}
        }
        self.pass(child, message.along(&rest));
    }

    /// Sends a message to a child, if that has been welcomed.
    pub(super) fn pass(&mut self, child: ChildId, message: Down) {
        if self.children.by_id.get(&child).is_some_and(|known| known.limit.is_some()) {
            self.outputs.push_back(Output::Pass(child, Box::new(message)));
        }
    }

    pub(super) fn pass_to_all(&mut self, message: &Down) {
        for child in Vec::from_iter(self.children.by_id.keys().copied()) {
            self.pass(child, message.clone());
        }
    }

    pub(super) fn pass_to_followers(&mut self, channel: &ChannelName, message: &Down) {
        for child in Vec::from_iter(self.children.feeds.get(channel).into_iter().flat_map(Feed::children)) {
            self.pass(child, message.clone());
        }
    }

    pub(super) fn dismiss_all(&mut self, reason: &str, now: Instant) {
        for child in Vec::from_iter(self.children.by_id.keys().copied()) {
            self.dismiss(child, reason, now);
        }
    }

    /// Sends the channel's new record to the children that are ready for it.
    pub(super) fn feed_children(&mut self, channel: &ChannelName) {
        self.with_feed(channel, Feed::take_view);
    }

    pub(super) fn place_children(&mut self, lookup: &Lookup, result: &LookupResult) {
        self.with_feed(&lookup.channel, |feed, context| feed.take_lookup(lookup, result, context));
    }

    pub(super) fn take_made_transfer(&mut self, ticket: Ticket, transfer: Transfer) {
        self.with_feed(&transfer.channel.clone(), |feed, context| feed.take_made(ticket, transfer, context));
    }

    /// Passes the hello up to the center. Without the center, the parent itself welcomes a child whose token it knows.
    /// The error is the reason to give the child.
    fn try_to_admit(
        &mut self,
        child: ChildId,
        hello: Hello,
        known_limit: Option<ChannelLimit>,
    ) -> Result<(), String> {
        let Some(settings) = &self.settings.parent else { return Ok(()) };
        let above = Vec::from_iter(self.above.iter().chain([&settings.name]).cloned());
        check_tier(&above, &hello.name)?;
        if self.children.by_id.len() >= MAX_CHILDREN {
            return Err(format!("a relay takes at most {MAX_CHILDREN} relays directly below it"));
        }
        if self.uplink == Uplink::Center {
            self.children.by_id.insert(child, Child::default());
            self.send(Up::Hello(hello).passed_up(child));
            return Ok(());
        }
        // A parent that has only just lost the center may have it back in a moment, which would end the child's link.
        let is_just_lost = self.stale_at.is_some();
        if hello.joining.needs_center || is_just_lost {
            return Err("this relay has lost the center".into());
        }
        let limit = known_limit
            .ok_or("this relay has lost the center, and has not seen the center accept your token")?;
        self.children.by_id.insert(child, Child { limit: Some(limit.clone()), ..Child::default() });
        let place = Place { above, is_cut_off: true, limit, ..Place::default() };
        let welcome = Down::Welcome { trust: self.trust.of_center(), features: Features::default(), place };
        self.pass(child, welcome);
        Ok(())
    }

    fn dismiss(&mut self, child: ChildId, reason: &str, now: Instant) {
        self.outputs.push_back(Output::Dismiss(child, reason.to_owned()));
        self.handle_child_left(child, now);
    }

    /// The center leaves the revocations out of a trust that it sends through a parent. This adds the parent's copy.
    fn with_revoked(&mut self, trust: &Trust) -> Trust {
        Trust { keys: trust.keys.clone(), ..self.trust.of_center() }
    }

    /// Begins or goes on feeding the child. The error is the reason to decline the channel.
    fn take_follow(&mut self, child: ChildId, follow: Follow, now: Instant) -> Result<(), String> {
        let channel = follow.channel.clone();
        let token = follow.token.clone();
        let max_channels = self.settings.parent.as_ref().map_or(0, |settings| settings.max_channels);
        if self.uplink == Uplink::None && self.view(&channel).is_none() {
            return Err(NOT_HELD.into());
        }
        if self.channels.len() >= max_channels && !self.channels.contains_key(&channel) {
            return Err(format!(
                "the relay above this one follows its limit of {max_channels} (--max-channels)"
            ));
        }
        if let Some(known) = self.children.by_id.get_mut(&child) {
            known.followed.insert(channel.clone());
        }
        self.children.feeds.entry(channel.clone()).or_default().take_follow(child, follow);
        self.want(&channel, token);
        self.with_feed(&channel, |feed, context| feed.advance(child, context));
        self.review_use(&channel, now);
        Ok(())
    }

    fn stop_feeding(&mut self, child: ChildId, channel: &ChannelName, now: Instant) {
        if let Some(known) = self.children.by_id.get_mut(&child) {
            known.followed.remove(channel);
        }
        let Some(feed) = self.children.feeds.get_mut(channel) else { return };
        feed.remove(child);
        if feed.children().next().is_none() {
            self.children.feeds.remove(channel);
            self.review_use(channel, now);
        }
    }

    /// Runs `act` on the channel's feed. A feed has nothing to do until the relay holds the channel.
    fn with_feed(&mut self, channel: &ChannelName, act: impl FnOnce(&mut Feed, &mut FeedContext)) {
        if let Some(feed) = self.children.feeds.get_mut(channel)
            && let Some(followed) = self.channels.get(channel)
            && let Some(view) = &followed.view
            && let Some(settings) = &self.settings.parent
        {
            let mut context = FeedContext {
                view,
                can_ask: self.uplink == Uplink::Center,
                has_diverged: followed.has_diverged,
                packs: &settings.packs,
                tickets: &mut self.children.tickets,
                outputs: &mut self.outputs,
            };
            act(feed, &mut context);
        }
    }
}
