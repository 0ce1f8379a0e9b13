//! The relays' links: who hangs from whom, and the messages between them.

use std::collections::BTreeMap;

use deltafan_link::{ChannelLimit, Down, Hello, Joining, Up, codec};

use super::{
    World,
    network::{PipeId, Way},
    relay::LinkMessage,
};
use crate::facts::Fact;

/// A parent, or `None` for the center.
pub(super) type Above = Option<usize>;

/// The lower and the upper end of each link.
pub(super) type Ends = BTreeMap<PipeId, (usize, Above)>;

/// A message as it comes out at the other end of a link.
macro_rules! through_the_codec {
    ($message:expr) => {
        codec::decode(&codec::encode(&$message)).expect("what is encoded decodes")
    };
}

/// The addresses of one of `count` relays, the preferred first. One of them always leads toward the center, and
/// another may make a loop.
pub(super) fn choose_addresses(relay: usize, count: usize, random: &mut fastrand::Rng) -> Vec<Above> {
    let higher = if random.bool() { relay.checked_sub(1) } else { random.usize(..=relay).checked_sub(1) };
    let other = random.usize(..=count).checked_sub(1).filter(|other| *other != relay);
    match random.u8(..4) {
        0 => vec![higher],
        1 => vec![other, higher],
        _ => vec![higher, other],
    }
}

impl World {
    /// Tries the relay's addresses in turn, from the one at `index`. A link that it has stays meanwhile.
    pub(super) fn dial(&mut self, relay: usize, index: usize) {
        let (link, node) = (self.open_pipe(), &mut self.relays[relay]);
        let Some(process) = node.process.as_mut().filter(|process| process.dialing.is_none()) else { return };
        process.dialing = Some((link, index));
        let above = node.addresses[index % node.addresses.len()];
        let joining = Joining { needs_center: process.link.is_some(), ..Joining::default() };
        let hello = Hello { joining, ..node.hello.clone() };
        self.ends.insert(link, (relay, above));
        self.send(link, Way::Up, move |world| {
            let is_taken = world.relays[relay].cut_off_until <= Some(world.now)
                && match above {
                    None => world.accept_link(link, &hello),
                    Some(parent) => world.accept_child(parent, link, hello),
                };
            if !is_taken {
                world.break_link(link);
            }
        });
    }

    fn accept_child(&mut self, parent: usize, link: PipeId, hello: Hello) -> bool {
        // A parent's certificate, and the tokens that it knows, are on its disk.
        let node = &self.relays[parent];
        let is_ready = node.process.as_ref().is_some_and(|process| process.ready);
        let known = node.disk.as_ref().map(|_| ChannelLimit::default());
        if is_ready {
            self.with_relay(parent, |process, _| {
                process.children.insert(link);
                process.replication.handle_child_hello(link as u64, hello, known);
            });
        }
        is_ready
    }

    /// Each end notices in its own time.
    pub(super) fn break_link(&mut self, link: PipeId) {
        if self.cut(link) {
            let (relay, above) = self.ends[&link];
            self.after(0..2500, move |world| world.relay_loses_link(relay, link));
            self.after(0..2500, move |world| match above {
                None => world.center_loses_link(link),
                Some(parent) => world.with_relay(parent, |process, now| {
                    process.children.remove(&link);
                    process.replication.handle_child_left(link as u64, now);
                }),
            });
        }
    }

    fn relay_loses_link(&mut self, relay: usize, link: PipeId) {
        let Some(process) = &mut self.relays[relay].process else { return };
        if let Some((_, index)) = process.dialing.take_if(|(dialing, _)| *dialing == link) {
            if !process.welcomed {
                self.dial(relay, index + 1);
            }
        } else if process.link == Some(link) {
            let epoch = self.next_serial();
            self.with_relay(relay, |process, now| {
                (process.link, process.welcomed, process.epoch) = (None, false, epoch);
                process.replication.handle_link_lost(now);
            });
            self.dial(relay, 0);
        }
    }

    pub(super) fn link_of(&self, relay: usize) -> Option<PipeId> {
        self.relays[relay].process.as_ref()?.link
    }

    /// The relay, and then those above it.
    pub(super) fn upwards(&self, relay: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(relay), |relay| self.ends[&self.link_of(*relay)?].1)
            .take(self.relays.len())
    }

    pub(super) fn relay_sends(&mut self, link: PipeId, message: Up) {
        self.link_log.iter_mut().for_each(|log| log.push(LinkMessage::Up(message.clone())));
        self.send_up(link, message);
    }

    pub(super) fn send_up(&mut self, link: PipeId, mut message: Up) {
        (self.bug.up)(&mut message);
        // The center takes the fleet's blobs before its machine hears of the content.
        let fetched = if let Up::Fetched { changes, .. } = &message { &changes[..] } else { &[] };
        for blob in fetched.iter().filter(|it| it.blob().is_some()).filter_map(|it| it.value.as_ref()) {
            self.center.blobs.hold(&blob.load().expect("a relay has what it holds").into());
        }
        let message = through_the_codec!(message);
        self.send(link, Way::Up, move |world| match world.ends[&link].1 {
            None => world.center_hears(link, message),
            Some(parent) => world.with_relay(parent, |process, now| {
                process.replication.handle_child_message(link as u64, message, now)
            }),
        });
    }

    pub(super) fn send_down(&mut self, link: PipeId, message: Down) {
        let aside = message.may_overtake() && self.stormy && self.one_in(6);
        let message = through_the_codec!(message);
        let arrive = move |world: &mut Self| world.relay_hears(link, message);
        if aside { self.send_aside(link, Way::Down, arrive) } else { self.send(link, Way::Down, arrive) }
    }

    fn relay_hears(&mut self, link: PipeId, mut message: Down) {
        (self.bug.down)(&mut message);
        let (relay, _) = self.ends[&link];
        if let Down::Welcome { place, .. } = &message {
            self.begin_link(relay, link, place.is_cut_off, place.above.len());
        }
        if self.link_of(relay) == Some(link) {
            self.link_log.iter_mut().for_each(|log| log.push(LinkMessage::Down(message.clone())));
            self.with_relay(relay, |process, now| process.replication.handle_message(message, now));
        }
    }

    fn begin_link(&mut self, relay: usize, link: PipeId, is_cut_off: bool, relays_above: usize) {
        let epoch = self.next_serial();
        let Some(process) = &mut self.relays[relay].process else { return };
        let Some((_, index)) = process.dialing.take_if(|(dialing, _)| *dialing == link) else { return };
        (process.welcomed, process.ready, process.epoch) = (!is_cut_off, true, epoch);
        process.link.replace(link).into_iter().for_each(|old| self.break_link(old));
        if is_cut_off {
            self.note(Fact::Happened("joined a parent that is cut off"));
            self.dial(relay, index + 1);
        } else if relays_above >= 2 {
            self.note(Fact::Happened("joined the third tier"));
        }
    }
}
