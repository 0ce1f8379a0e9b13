//! Visits to many channels, made a slice at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use deltafan_core::ChannelName;

use crate::machine::channels::Channels;
use crate::machine::context::Context;
use crate::machine::delivering::link::LinkId;

/// A relay checks the signature of each transfer in turn, so a publish waits behind at most this many.
const UNCONFIRMED_TRANSFERS: usize = 64;

/// Brings one link's channels up to date, no faster than its relay confirms them.
#[derive(Default)]
struct LinkSweep {
    after: Option<ChannelName>,
    unconfirmed: BTreeSet<ChannelName>,
}

#[derive(Default)]
pub(crate) struct ChannelSweeps {
    by_link: BTreeMap<LinkId, LinkSweep>,
    /// The link that had the last slice.
    last_link: Option<LinkId>,
    /// Channels that only need a turn.
    to_touch: VecDeque<BTreeSet<ChannelName>>,
    /// Present while every channel is getting a turn: the last that has had one.
    touching_all: Option<Option<ChannelName>>,
}

/// The names of the next `count` channels.
fn names_after(channels: &Channels, after: Option<&ChannelName>, count: usize) -> Vec<ChannelName> {
    let start = after.map_or(Bound::Unbounded, |name| Bound::Excluded(name.as_str()));
    channels.from(start).take(count).map(|channel| channel.name().clone()).collect()
}

impl ChannelSweeps {
    /// Sends the link the channels that it wants unasked, and new signatures for those that it holds.
    pub(crate) fn start(&mut self, link: LinkId) {
        self.by_link.entry(link).or_default().after = None;
    }

    /// The link's relay has spoken of `channel`.
    pub(crate) fn note_heard(&mut self, link: LinkId, channel: &ChannelName) {
        if let Some(sweep) = self.by_link.get_mut(&link) {
            sweep.unconfirmed.remove(channel);
        }
    }

    /// The channels that a link had `followed` let go of it in their next turns.
    pub(crate) fn end_link(&mut self, link: LinkId, followed: BTreeSet<ChannelName>) {
        self.by_link.remove(&link);
        self.to_touch.push_back(followed);
    }

    pub(crate) fn touch_all(&mut self) {
        self.touching_all = Some(None);
    }

    /// Does one slice. Returns false if there is nothing to do until a relay confirms a transfer.
    pub(crate) fn step(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let slice = context.settings.slice_channels();
        let names: Vec<_> = if let Some(names) = self.to_touch.front_mut() {
            let some = std::iter::from_fn(|| names.pop_first()).take(slice).collect();
            self.to_touch.pop_front_if(|names| names.is_empty());
            some
        } else if let Some(after) = self.touching_all.take() {
            let some = names_after(channels, after.as_ref(), slice);
            self.touching_all = some.last().cloned().map(Some);
            some
        } else {
            return self.step_link(channels, context);
        };
        names.into_iter().for_each(|name| channels.touch(name));
        true
    }

    fn step_link(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let open = self.by_link.iter().filter(|(_, sweep)| sweep.unconfirmed.len() < UNCONFIRMED_TRANSFERS);
        let next = open.map(|(link, _)| *link).min_by_key(|link| (Some(*link) <= self.last_link, *link));
        let Some((link, sweep)) = next.and_then(|link| Some((link, self.by_link.get_mut(&link)?))) else {
            return false;
        };
        self.last_link = Some(link);
        let names = names_after(channels, sweep.after.as_ref(), context.settings.slice_edges);
        let (is_finished, mut room) = (names.is_empty(), context.settings.slice_channels().div_ceil(4));
        for name in names {
            if channels
                .get(&name)
                .is_some_and(|it| it.feed().concerns(link, it.log().durable(), &context.relays))
            {
                room -= 1;
                let is_sent = channels.edit(&name, context, |channel, context| {
                    channel.with_feed(context, |feed, supply| feed.bring_up_to_date(link, supply))
                });
                sweep.unconfirmed.extend(is_sent.then(|| name.clone()));
            }
            sweep.after = Some(name);
            if room == 0 || sweep.unconfirmed.len() == UNCONFIRMED_TRANSFERS {
                break;
            }
        }
        if is_finished {
            self.by_link.remove(&link);
        }
        true
    }
}
