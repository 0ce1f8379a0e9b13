//! Figures for the whole center, kept current so that reading them visits no channel.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use deltafan_core::{ChannelName, TokenId};
use deltafan_server::quota::Quota;

use crate::machine::counting::counts::{add_one, remove_one};
use crate::machine::counting::ledger::Ledger;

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
    /// Edges that the center remembers, and no relay has now.
    pub edges_offline: u64,
    /// Expected edges that have not confirmed their channel's newest version. An edge counts once for each
    /// channel, and a version counts only once it is old enough to be judged.
    pub edges_behind: u64,
    /// Ids that two machines seem to share.
    pub duplicate_edges: u64,
    /// The lowest ack rate of any channel, for that same version. It is 100 if no version is old enough.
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
    /// Subscriptions refused because the ledger was at a limit.
    pub edges_refused: u64,
}

/// What one channel adds to the [`Overview`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// The token that created the channel, if that is known. Until the channel is created, it is the token
    /// that first asked for the name.
    pub(crate) token: Option<TokenId>,
    /// Whether the store has the channel, even if only as deleted.
    pub(crate) stored: bool,
    /// The relays that follow it while the store does not have it.
    pub(crate) waiting_relays: u32,
    /// Whether it is published and not deleted.
    pub(crate) exists: bool,
    pub(crate) diverged: bool,
    pub(crate) locked: bool,
    /// Whether it has yet to store the changes that must follow a restore from a backup.
    pub(crate) catching_up: bool,
    pub(crate) public: bool,
    pub(crate) rolling_out: bool,
    /// Its part of [`Gauges::edges_behind`].
    pub(crate) behind: u32,
    /// In hundredths of a percent.
    pub(crate) ack_rate: Option<u16>,
}

/// The sum of every channel's [`Footprint`].
#[derive(Debug, Default)]
pub(crate) struct Overview {
    stored: Quota,
    awaited: Quota,
    existing: u64,
    rolling_out: u64,
    behind: u64,
    channels_by_ack_rate: BTreeMap<u16, usize>,
    diverged: BTreeSet<ChannelName>,
    locked: BTreeSet<ChannelName>,
    catching_up: u64,
    public: Arc<BTreeSet<ChannelName>>,
}

impl Overview {
    /// The channels that the store has, deleted ones included.
    pub(crate) fn stored(&self) -> &Quota {
        &self.stored
    }

    /// The names that relays follow and the store does not have, each counted once for each relay.
    pub(crate) fn awaited(&self) -> &Quota {
        &self.awaited
    }

    pub(crate) fn diverged(&self) -> &BTreeSet<ChannelName> {
        &self.diverged
    }

    pub(crate) fn locked(&self) -> &BTreeSet<ChannelName> {
        &self.locked
    }

    pub(crate) fn is_any_catching_up(&self) -> bool {
        self.catching_up > 0
    }

    pub(crate) fn public(&self) -> &Arc<BTreeSet<ChannelName>> {
        &self.public
    }

    /// Updates the sums for a channel whose footprint has changed.
    pub(crate) fn replace(&mut self, name: &ChannelName, old: &Footprint, new: &Footprint) {
        if old == new {
            return;
        }
        self.existing = self.existing + u64::from(new.exists) - u64::from(old.exists);
        self.rolling_out = self.rolling_out + u64::from(new.rolling_out) - u64::from(old.rolling_out);
        self.behind = self.behind + u64::from(new.behind) - u64::from(old.behind);
        let set = |names: &mut BTreeSet<_>, belongs| {
            if belongs {
                names.insert(name.clone());
            } else {
                names.remove(name);
            }
        };
        set(&mut self.diverged, new.diverged);
        set(&mut self.locked, new.locked);
        self.catching_up = self.catching_up + u64::from(new.catching_up) - u64::from(old.catching_up);
        if new.public != old.public {
            set(Arc::make_mut(&mut self.public), new.public);
        }
        self.stored.give_back(old.token.as_ref(), old.stored.into());
        self.stored.take(new.token.as_ref(), new.stored.into());
        self.awaited.give_back(old.token.as_ref(), old.waiting_relays as usize);
        self.awaited.take(new.token.as_ref(), new.waiting_relays as usize);
        if let Some(rate) = &new.ack_rate {
            add_one(&mut self.channels_by_ack_rate, rate);
        }
        if let Some(rate) = &old.ack_rate {
            remove_one(&mut self.channels_by_ack_rate, rate);
        }
    }

    pub(crate) fn gauges(&self, ledger: &Ledger, totals: Totals, ack_rate_floor_percent: f64) -> Gauges {
        let percent = |hundredths: &u16| f64::from(*hundredths) / 100.0;
        let worst_rate = self.channels_by_ack_rate.keys().next();
        let below_the_floor =
            self.channels_by_ack_rate.iter().take_while(|(rate, _)| percent(rate) < ack_rate_floor_percent);
        Gauges {
            channels: self.existing,
            channels_diverged: self.diverged.len() as u64,
            rollouts_running: self.rolling_out,
            edges_online: ledger.directory().online(),
            edges_offline: ledger.directory().away(),
            edges_behind: self.behind,
            duplicate_edges: ledger.shared_ids().len() as u64,
            worst_ack_rate_percent: worst_rate.map_or(100.0, percent),
            channels_below_ack_rate: below_the_floor.map(|(_, channels)| *channels as u64).sum(),
            totals,
        }
    }
}
