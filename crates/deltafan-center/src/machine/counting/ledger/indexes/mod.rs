//! What the ledger knows of edges across all channels.

pub(super) mod awaited_names;
pub(super) mod directory;
pub(super) mod duplicates;
pub(super) mod forgotten;

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;

use self::awaited_names::AwaitedNames;
use self::directory::Directory;
use self::duplicates::Duplicates;
use self::forgotten::Forgotten;
use crate::machine::delivering::relays::RelayId;

/// Every change to a channel's ledger must keep these up to date.
#[derive(Debug, Default)]
pub(crate) struct Indexes {
    pub(super) directory: Directory,
    pub(super) duplicates: Duplicates,
    pub(super) forgotten: Forgotten,
    pub(super) awaited_names: AwaitedNames,
    /// The channels in which each relay has had lost entries since it last announced all its edges.
    pub(super) lost: BTreeMap<RelayId, BTreeSet<ChannelName>>,
    /// The channels that may have an ephemeral edge that is not online.
    pub(super) with_ephemeral_away: BTreeSet<ChannelName>,
    /// The channels that have gained an entry since the last round of saving began.
    pub(super) with_new_entries: BTreeSet<ChannelName>,
}
