//! The relays that the center remembers, and their links.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use deltafan_api::RelayInfo;
use deltafan_core::{ChannelName, ChannelPattern, Region, RelayName};
use serde::{Deserialize, Serialize};

use super::rows::{self, BadRow};
use super::time::WallMs;
use super::{Center, LinkId, Now};
use crate::store::{Batch, Row, Table};

/// How long a center that has just been loaded expects the relays of before to return.
const RETURN_WAIT: Duration = Duration::from_secs(15);

/// A relay's number in the ledger. The relay is forgotten only after all that names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RelayId(u64);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Relay {
    pub(crate) name: RelayName,
    pub(crate) region: Region,
    /// When its link last came up or went down.
    pub(crate) last_contact: WallMs,
    /// True from the start of a link until its end is seen, so also after a crash of the center.
    pub(crate) expected: bool,
    #[serde(skip)]
    pub(crate) link: Option<Link>,
    /// Every channel where it may be a follower, have slots, or have lost edges.
    #[serde(skip)]
    pub(crate) channels: BTreeSet<ChannelName>,
    /// The count of versions published when its link went down.
    #[serde(skip)]
    pub(crate) publishes_when_lost: u64,
}

/// What lasts only as long as one connection.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) id: LinkId,
    pub(crate) shards: u32,
    /// The shards that have announced all their edges.
    pub(crate) pictured: BTreeSet<u32>,
    pub(crate) warm: Vec<ChannelPattern>,
    /// Each shard's newest report that is not yet being written.
    pub(crate) unsettled: BTreeMap<u32, u64>,
    pub(crate) channels_followed: u64,
    /// The channels with news that it has not confirmed, and since when.
    pub(crate) behind: BTreeSet<(Instant, ChannelName)>,
}

impl Link {
    pub(crate) fn has_whole_picture(&self) -> bool {
        self.pictured.len() >= self.shards as usize
    }
}

#[derive(Debug, Default)]
pub(crate) struct Relays {
    relays: BTreeMap<RelayId, Relay>,
    pub(crate) by_link: BTreeMap<LinkId, RelayId>,
    /// Relays whose rows must be written or deleted.
    pub(crate) unsaved: BTreeSet<RelayId>,
    /// The newest mark sent, or 0.
    pub(crate) mark: u64,
    last_id: u64,
    expected_until: Option<Instant>,
}

impl Relays {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (RelayId, &Relay)> {
        self.relays.iter().map(|(id, relay)| (*id, relay))
    }

    pub(crate) fn contains(&self, id: RelayId) -> bool {
        self.relays.contains_key(&id)
    }

    pub(crate) fn named(&self, name: &RelayName) -> Option<RelayId> {
        self.iter().find_map(|(id, relay)| (relay.name == *name).then_some(id))
    }

    pub(crate) fn add(&mut self, name: RelayName, region: Region) -> RelayId {
        self.last_id += 1;
        let relay = Relay {
            name,
            region,
            last_contact: WallMs::default(),
            expected: false,
            link: None,
            channels: BTreeSet::new(),
            publishes_when_lost: 0,
        };
        self.relays.insert(RelayId(self.last_id), relay);
        RelayId(self.last_id)
    }

    pub(crate) fn remove(&mut self, id: RelayId) {
        self.relays.remove(&id);
        self.unsaved.insert(id);
    }

    /// Until when relays from before the center's start may still be on their way back. Till then
    /// the online edges are not a fair sample of the fleet.
    pub(crate) fn returning_until(&self, now: Instant) -> Option<Instant> {
        let is_missing =
            |relay: &Relay| relay.expected && !relay.link.as_ref().is_some_and(Link::has_whole_picture);
        self.expected_until.filter(|until| now < *until && self.relays.values().any(is_missing))
    }

    /// Stops expecting the relays that have not returned, so that their absence starts to age.
    pub(crate) fn stop_expecting(&mut self, now: Instant) {
        if self.expected_until.take_if(|until| *until <= now).is_none() {
            return;
        }
        for (id, relay) in self.relays.iter_mut().filter(|(_, relay)| relay.expected && relay.link.is_none())
        {
            relay.expected = false;
            self.unsaved.insert(*id);
        }
    }

    pub(crate) fn write(&self, id: RelayId, batch: &mut Batch) {
        match self.relays.get(&id) {
            Some(relay) => batch.put(Table::Relays, "", rows::number_key(id.0), rows::encode(relay)),
            None => batch.delete(Table::Relays, "", rows::number_key(id.0)),
        }
    }

    pub(crate) fn load(&mut self, row: &Row, now: Now) -> Result<(), BadRow> {
        let id = rows::key_number(&row.key)?;
        let mut relay: Relay = rows::decode(&row.value)?;
        if relay.expected {
            relay.last_contact = now.wall_ms();
        }
        self.last_id = self.last_id.max(id);
        self.relays.insert(RelayId(id), relay);
        Ok(())
    }

    pub(crate) fn expect_returns(&mut self, now: Now) {
        self.expected_until = Some(now.after(RETURN_WAIT));
    }
}

impl Index<RelayId> for Relays {
    type Output = Relay;

    fn index(&self, id: RelayId) -> &Relay {
        &self.relays[&id]
    }
}

impl IndexMut<RelayId> for Relays {
    fn index_mut(&mut self, id: RelayId) -> &mut Relay {
        self.relays.get_mut(&id).expect("a relay is forgotten only after all that names it")
    }
}

impl Center {
    /// Every relay that the center remembers, by name.
    pub fn relays(&self, now: Now) -> Vec<RelayInfo> {
        let context = &self.context;
        let describe = |(id, relay): (RelayId, &Relay)| {
            let lag = match &relay.link {
                Some(link) => {
                    link.behind.first().map(|(since, _)| now.instant.saturating_duration_since(*since))
                }
                None => (context.totals.publishes > relay.publishes_when_lost)
                    .then(|| now.wall_ms().since(relay.last_contact)),
            };
            RelayInfo {
                relay: relay.name.clone(),
                region: relay.region.clone(),
                connected: relay.link.is_some(),
                edges: context.directory.behind(id),
                channels: relay.link.as_ref().map_or(0, |link| link.channels_followed),
                lag_seconds: lag.unwrap_or_default().as_secs_f64(),
                last_contact: if relay.link.is_some() { now.wall_ms() } else { relay.last_contact }.into(),
            }
        };
        let mut relays: Vec<_> = context.relays.iter().map(describe).collect();
        relays.sort_by(|left, right| left.relay.cmp(&right.relay));
        relays
    }
}
