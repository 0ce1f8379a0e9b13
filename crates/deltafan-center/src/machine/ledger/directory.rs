//! Every edge by id, across channels. It is rebuilt from the channels' ledgers, not stored.

use std::collections::BTreeMap;
use std::ops::Bound;

use deltafan_core::{ChannelName, EdgeId};
use smallvec::SmallVec;

use super::{MemberId, Presence, Standing};
use crate::machine::relays::RelayId;

#[derive(Debug, Default)]
pub(crate) struct Edge {
    /// Sorted by channel.
    memberships: SmallVec<[(ChannelName, MemberId); 1]>,
    /// How many of them are online.
    online: u32,
    /// How many of them are online or lost.
    present: u32,
    /// The relay that it is counted behind, while `present` is above zero.
    relay: Option<RelayId>,
}

impl Edge {
    pub(crate) fn is_online(&self) -> bool {
        self.online > 0
    }

    pub(crate) fn memberships(&self) -> impl Iterator<Item = &(ChannelName, MemberId)> {
        self.memberships.iter()
    }

    fn place_of(&self, channel: &ChannelName) -> Result<usize, usize> {
        self.memberships.binary_search_by(|(own, _)| own.cmp(channel))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Directory {
    edges: BTreeMap<EdgeId, Edge>,
    online: u64,
    behind: BTreeMap<RelayId, u64>,
}

impl Directory {
    pub(crate) fn len(&self) -> usize {
        self.edges.len()
    }

    pub(crate) fn online(&self) -> u64 {
        self.online
    }

    /// The edges that are online behind `relay`, or were when it was lost.
    pub(crate) fn behind(&self, relay: RelayId) -> u64 {
        self.behind.get(&relay).copied().unwrap_or(0)
    }

    pub(crate) fn get(&self, id: &EdgeId) -> Option<&Edge> {
        self.edges.get(id)
    }

    pub(crate) fn after(&self, id: Option<&EdgeId>) -> impl Iterator<Item = (&EdgeId, &Edge)> {
        self.edges.range::<EdgeId, _>((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub(super) fn member(&self, id: &EdgeId, channel: &ChannelName) -> Option<MemberId> {
        let edge = self.edges.get(id)?;
        Some(edge.memberships[edge.place_of(channel).ok()?].1)
    }

    /// Adds a membership, which starts offline.
    pub(super) fn enrol(&mut self, id: &EdgeId, channel: &ChannelName, member: MemberId) {
        let edge = self.edges.entry(id.clone()).or_default();
        if let Err(place) = edge.place_of(channel) {
            edge.memberships.insert(place, (channel.clone(), member));
        }
    }

    /// Removes a membership, which must have gone offline.
    pub(super) fn strike(&mut self, id: &EdgeId, channel: &ChannelName) {
        let Some(edge) = self.edges.get_mut(id) else { return };
        edge.memberships.retain(|(own, _)| own != channel);
        if edge.memberships.is_empty() {
            self.edges.remove(id);
        }
    }

    /// Notes that one of the edge's memberships went from `before` to the presence in `after`.
    pub(super) fn note_presence(&mut self, id: &EdgeId, before: Presence, after: &Standing) {
        let Some(edge) = self.edges.get_mut(id) else { return };
        let online = |presence| u32::from(presence == Presence::Online);
        let present = |presence| u32::from(!matches!(presence, Presence::Offline { .. }));

        self.online -= u64::from(edge.is_online());
        edge.online = edge.online + online(after.presence) - online(before);
        edge.present = edge.present + present(after.presence) - present(before);
        self.online += u64::from(edge.is_online());

        let relay = match (edge.present, edge.relay) {
            (0, _) => None,
            (_, Some(relay)) if !after.is_online() => Some(relay),
            _ => Some(after.relay),
        };
        if let Some(relay) = relay {
            *self.behind.entry(relay).or_default() += 1;
        }
        if let Some(old) = std::mem::replace(&mut edge.relay, relay)
            && let Some(edges) = self.behind.remove(&old)
            && edges > 1
        {
            self.behind.insert(old, edges - 1);
        }
    }
}
