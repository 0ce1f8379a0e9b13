//! What replication and the shards tell each other.

use std::sync::Arc;

use deltafan_core::{ChannelName, TokenId, UpdateKey, Version};
use deltafan_link::{Lookup, Slots};

use super::{job::LookupResult, view::ChannelView};

/// From replication to a shard.
#[derive(Clone, Debug)]
pub enum ShardEvent {
    /// A link to the center has begun.
    Linked,
    /// The center is ready for reports: announce every slot.
    Announce,
    /// The link has ended.
    Unlinked,
    /// The link has been down for long enough to tell the edges.
    Stale,
    /// A link to a parent that has lost the center has begun or ended. While it lasts, the relay may
    /// still be given a channel that it does not hold.
    Supplied { is_supplied: bool },
    /// The center's signing keys, and perhaps its revocations, have changed.
    Keys(Arc<[UpdateKey]>),
    /// A channel's new record.
    View(Arc<ChannelView>),
    /// The relay has no record yet of a channel that the shard has asked for.
    NotHeld(ChannelName),
    /// The center's reply to a lookup.
    LookedUp(Arc<Lookup>, LookupResult),
    /// Make these edges answer again.
    Probe(ChannelName, Slots),
    /// Send these edges a snapshot.
    Repair(ChannelName, Slots),
    /// Withdraw these edges' answers above this version, and then send them a snapshot.
    Retry(ChannelName, Slots, Version),
    /// End these edges' subscriptions for this reason, because the center will not track them.
    Refuse(ChannelName, Slots, Arc<str>),
    /// End every subscription to this name for this reason, because the relay may not follow it.
    Decline(ChannelName, Arc<str>),
    /// Ask every online edge what it has applied, for the audit with this id.
    Audit(ChannelName, u64),
    /// See [`Down::Mark`](deltafan_link::Down::Mark).
    Mark(u64),
    /// The shard's reports up to the one with this number are durable.
    Settled(u64),
}

/// From a shard to replication: it has begun or ceased to need a channel.
#[derive(Clone, Debug)]
pub struct Interest {
    pub channel: ChannelName,
    /// The token of its first subscriber, or `None` once the last has left.
    pub wanted_by: Option<TokenId>,
}
