//! Figures for the whole center, kept current so that reading them visits no channel.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;

use super::Center;

/// The center's state in numbers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gauges {
    /// Channels that are published and not deleted.
    pub channels: u64,
    /// Channels that wait for a recovery.
    pub channels_diverged: u64,
    /// Rollouts that are running or paused.
    pub rollouts_running: u64,
    /// Edges that some relay has now.
    pub edges_online: u64,
    /// Ids that two machines seem to share.
    pub duplicate_edges: u64,
    /// The lowest ack rate among each channel's newest version that is old enough; 100 if none is.
    pub worst_ack_rate_percent: f64,
    /// Channels where that rate is under the floor.
    pub channels_below_ack_rate: u64,
    /// What has happened since the center was loaded.
    pub totals: Totals,
}

/// Counts of events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Versions made durable.
    pub publishes: u64,
    /// Acks heard, repeats included.
    pub acks: u64,
    /// Nacks heard, repeats included.
    pub nacks: u64,
    /// Edges probed.
    pub probes: u64,
    /// Rollouts that failed or were aborted.
    pub rollouts_rolled_back: u64,
    /// Edges that an audit found drifted.
    pub audit_drifted: u64,
}

/// What one channel adds to the [`Census`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub(crate) exists: bool,
    pub(crate) diverged: bool,
    pub(crate) public: bool,
    pub(crate) rolling_out: bool,
    /// In hundredths of a percent.
    pub(crate) ack_rate: Option<u16>,
}

/// The sum of every channel's [`Footprint`].
#[derive(Debug, Default)]
pub(crate) struct Census {
    channels: u64,
    rolling_out: u64,
    channels_by_ack_rate: BTreeMap<u16, u64>,
    pub(crate) diverged: BTreeSet<ChannelName>,
    pub(crate) public: BTreeSet<ChannelName>,
}

impl Census {
    pub(crate) fn replace(&mut self, name: &ChannelName, old: Footprint, new: Footprint) {
        if old == new {
            return;
        }
        self.channels = self.channels + u64::from(new.exists) - u64::from(old.exists);
        self.rolling_out = self.rolling_out + u64::from(new.rolling_out) - u64::from(old.rolling_out);
        for (names, belongs) in [(&mut self.diverged, new.diverged), (&mut self.public, new.public)] {
            if belongs {
                names.insert(name.clone());
            } else {
                names.remove(name);
            }
        }
        if let Some(rate) = new.ack_rate {
            *self.channels_by_ack_rate.entry(rate).or_default() += 1;
        }
        if let Some(rate) = old.ack_rate
            && let Some(channels) = self.channels_by_ack_rate.remove(&rate)
            && channels > 1
        {
            self.channels_by_ack_rate.insert(rate, channels - 1);
        }
    }
}

impl Center {
    /// The figures as of the last [`Center::poll`].
    pub fn gauges(&self) -> Gauges {
        let (census, context) = (&self.census, &self.context);
        let rates =
            || census.channels_by_ack_rate.iter().map(|(rate, count)| (f64::from(*rate) / 100.0, *count));
        let floor = context.settings.ack_rate_floor_percent;
        Gauges {
            channels: census.channels,
            channels_diverged: census.diverged.len() as u64,
            rollouts_running: census.rolling_out,
            edges_online: context.directory.online(),
            duplicate_edges: context.duplicates.edges(context.now.instant).count() as u64,
            worst_ack_rate_percent: rates().next().map_or(100.0, |(rate, _)| rate),
            channels_below_ack_rate: rates()
                .take_while(|(rate, _)| *rate < floor)
                .map(|(_, count)| count)
                .sum(),
            totals: context.totals,
        }
    }
}
