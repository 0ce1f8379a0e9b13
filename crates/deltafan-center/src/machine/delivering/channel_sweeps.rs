//! Sweeps over many channels, made a slice at a time so that other events go between the slices.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use deltafan_core::ChannelName;

use crate::machine::channels::Channels;
use crate::machine::context::Context;
use crate::machine::delivering::link::LinkId;

/// How many of a sweep's transfers a relay may have unconfirmed. The relay checks each one's signature in turn, so a
/// publish waits behind at most this many.
const UNCONFIRMED_TRANSFERS: usize = 64;
/// Bringing a channel up to date may take a signature, so it counts as this many channels of a slice.
const COST_OF_A_TRANSFER: usize = 4;

/// Brings one link's channels up to date, no faster than its relay confirms them.
#[derive(Default)]
struct LinkSweep {
    /// The last channel that the sweep has looked at.
    after: Option<ChannelName>,
    unconfirmed: BTreeSet<ChannelName>,
}

/// Gives every channel a turn.
struct FullSweep {
    /// The last channel that has had its turn.
    after: Option<ChannelName>,
}

#[derive(Default)]
pub(crate) struct ChannelSweeps {
    by_link: BTreeMap<LinkId, LinkSweep>,
    /// The link that had the last slice. The links take turns.
    last_link: Option<LinkId>,
    /// Channels that only need a turn.
    to_touch: VecDeque<BTreeSet<ChannelName>>,
    touching_all: Option<FullSweep>,
}

/// The names of the `count` channels that follow `after`, or of the first ones.
fn names_after(channels: &Channels, after: Option<&ChannelName>, count: usize) -> Vec<ChannelName> {
    let start = after.map_or(Bound::Unbounded, |name| Bound::Excluded(name.as_str()));
    channels.from(start).take(count).map(|channel| channel.name().clone()).collect()
}

impl ChannelSweeps {
    /// Starts a sweep that sends the link its public and warm channels, and new signatures for the channels that it
    /// holds. A sweep that is under way starts over.
    pub(crate) fn start(&mut self, link: LinkId) {
        self.by_link.entry(link).or_default().after = None;
    }

    /// Notes that the link's relay has sent a message about `channel`, which makes room for another transfer.
    pub(crate) fn note_heard(&mut self, link: LinkId, channel: &ChannelName) {
        if let Some(sweep) = self.by_link.get_mut(&link) {
            sweep.unconfirmed.remove(channel);
        }
    }

    /// Ends the link's sweep. The channels that it had `followed` get a turn, in which they drop its follower.
    pub(crate) fn end_link(&mut self, link: LinkId, followed: BTreeSet<ChannelName>) {
        self.by_link.remove(&link);
        self.to_touch.push_back(followed);
    }

    /// Starts a sweep that gives every channel a turn.
    pub(crate) fn touch_all(&mut self) {
        self.touching_all = Some(FullSweep { after: None });
    }

    /// Does one slice. Returns false if there is nothing to do until a relay confirms a transfer.
    pub(crate) fn step(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let slice = context.settings.slice_channels();
        if let Some(names) = self.to_touch.front_mut() {
            for name in std::iter::from_fn(|| names.pop_first()).take(slice) {
                channels.touch(name);
            }
            self.to_touch.pop_front_if(|names| names.is_empty());
        } else if let Some(sweep) = self.touching_all.take() {
            let names = names_after(channels, sweep.after.as_ref(), slice);
            self.touching_all = names.last().map(|last| FullSweep { after: Some(last.clone()) });
            for name in names {
                channels.touch(name);
            }
        } else {
            return self.step_link(channels, context);
        }
        true
    }

    /// The link after the last one whose sweep has room for a transfer. After the highest link comes the lowest.
    fn next_link(&self) -> Option<LinkId> {
        let with_room =
            self.by_link.iter().filter(|(_, sweep)| sweep.unconfirmed.len() < UNCONFIRMED_TRANSFERS);
        let has_had_turn = |link: LinkId| Some(link) <= self.last_link;
        with_room.map(|(link, _)| *link).min_by_key(|link| (has_had_turn(*link), *link))
    }

    fn step_link(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let Some(link) = self.next_link() else { return false };
        let Some(sweep) = self.by_link.get_mut(&link) else { return false };
        self.last_link = Some(link);
        let names = names_after(channels, sweep.after.as_ref(), context.settings.slice_edges);
        let is_finished = names.is_empty();
        let mut room = context.settings.slice_channels().div_ceil(COST_OF_A_TRANSFER);
        for name in names {
            let concerns_link = channels.get(&name).is_some_and(|channel| {
                channel.feed().concerns(link, channel.log().durable(), &context.relays)
            });
            if concerns_link {
                room -= 1;
                let is_sent = channels.edit(&name, context, |channel, context| {
                    channel.with_feed(context, |feed, feed_context| feed.bring_up_to_date(link, feed_context))
                });
                if is_sent {
                    sweep.unconfirmed.insert(name.clone());
                }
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
