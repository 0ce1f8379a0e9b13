//! Every channel, and whose turn it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use deltafan_core::ChannelName;

use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::counting::gauges::{Footprint, Overview};
use crate::machine::counting::ledger::EntryId;
use crate::machine::publishing::log::StoredLog;

/// The least time until a deadline gives a channel another turn. A turn may make more work due at once, and
/// without this gap the center might never rest.
const NEXT_TURN_GAP: Duration = Duration::from_millis(1);

struct Scheduled {
    channel: Channel,
    /// What the overview holds for the channel.
    footprint: Footprint,
    /// The channel's entry in `alarms`.
    alarm: Option<Instant>,
}

impl Scheduled {
    fn new(channel: Channel) -> Box<Self> {
        Box::new(Self { channel, footprint: Footprint::default(), alarm: None })
    }
}

#[derive(Default)]
pub(super) struct Channels {
    by_name: BTreeMap<ChannelName, Box<Scheduled>>,
    /// Channels that an event has touched since they last took their turn.
    touched: BTreeSet<ChannelName>,
    /// Each channel's earliest deadline.
    alarms: BTreeSet<(Instant, ChannelName)>,
    overview: Overview,
}

impl Channels {
    /// This counts the names that relays follow although nothing is published under them.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.by_name.len()
    }

    pub(super) fn get(&self, name: &ChannelName) -> Option<&Channel> {
        self.by_name.get(name).map(|scheduled| &scheduled.channel)
    }

    /// The channels from `start` on, in the order of their names.
    pub(super) fn from(&self, start: Bound<&str>) -> impl Iterator<Item = &Channel> + use<'_> {
        self.by_name.range::<str, _>((start, Bound::Unbounded)).map(|(_, scheduled)| &scheduled.channel)
    }

    pub(super) fn overview(&self) -> &Overview {
        &self.overview
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|(at, _)| *at)
    }

    pub(super) fn insert(&mut self, channel: Channel) {
        let name = channel.name().clone();
        self.by_name.insert(name.clone(), Scheduled::new(channel));
        self.touched.insert(name);
    }

    /// Runs `act` on a channel, which need not have been published, and queues its turn.
    pub(super) fn edit<Made>(
        &mut self,
        name: &ChannelName,
        context: &mut Context,
        act: impl FnOnce(&mut Channel, &mut Context) -> Made,
    ) -> Made {
        let scheduled = self
            .by_name
            .entry(name.clone())
            .or_insert_with(|| Scheduled::new(Channel::new(StoredLog::empty(name.clone()), context)));
        self.touched.insert(name.clone());
        act(&mut scheduled.channel, context)
    }

    /// Queues a channel's turn.
    pub(super) fn touch(&mut self, name: ChannelName) {
        self.touched.insert(name);
    }

    /// Queues the turn of a channel whose entries a sweep has changed. The `removed` entries are gone.
    pub(super) fn take_sweep(&mut self, name: ChannelName, removed: &[EntryId]) {
        if let Some(scheduled) = self.by_name.get_mut(&name) {
            scheduled.channel.note_removed(removed);
            self.touched.insert(name);
        }
    }

    /// Queues the turns of up to `most` channels whose deadlines have passed. Returns whether there were any.
    pub(super) fn wake(&mut self, most: usize, now: Instant) -> bool {
        let due = self.alarms.iter().take(most).take_while(|(at, _)| *at <= now);
        self.touched.extend(due.map(|(_, name)| name.clone()));
        !self.touched.is_empty()
    }

    /// Lets one touched channel act on what has happened to it. Returns false if there is none.
    pub(super) fn take_turn(&mut self, context: &mut Context) -> bool {
        let Some(name) = self.touched.pop_first() else { return false };
        let Some(scheduled) = self.by_name.get_mut(&name) else { return true };
        let Scheduled { channel, footprint, alarm } = &mut **scheduled;
        channel.advance(context);
        let before = std::mem::replace(footprint, channel.footprint(context));
        self.overview.replace(&name, &before, footprint);

        if let Some(at) = alarm.take() {
            self.alarms.remove(&(at, name.clone()));
        }
        if channel.is_vacant() {
            self.by_name.remove(&name);
            return true;
        }
        *alarm = if channel.is_busy() {
            Some(context.now.instant)
        } else {
            channel.next_deadline(context).map(|at| at.max(context.now.after(NEXT_TURN_GAP)))
        };
        if let Some(at) = *alarm {
            self.alarms.insert((at, name));
        }
        true
    }
}
