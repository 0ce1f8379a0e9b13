//! Edges coming, going and being forgotten.
//!
//! Two relays' claims on one edge cannot be ordered, so it is online while any relay claims it.

use std::collections::BTreeSet;
use std::time::Duration;

use deltafan_core::{ChannelName, EdgeId, Labels, Version};
use deltafan_link::{Announcement, Slots};
use smallvec::SmallVec;

use super::slots::{Slot, SlotTables};
use super::{Address, Ledger, Member, MemberId, Presence, Standing, file_rejection, unfile_rejection};
use crate::machine::context::Context;
use crate::machine::relays::RelayId;
use crate::machine::time::WallMs;

/// Edges are forgotten in at most this many sweeps of the channel in each `forget_after`.
const FORGET_SWEEPS: u32 = 100;
const NOT_YET_SEEN: Presence = Presence::Offline { newest: Version::ZERO };

impl Ledger {
    /// Takes a slot's announcement. `newest` is the channel's newest version.
    pub(super) fn join(
        &mut self,
        channel: &ChannelName,
        address: Address,
        joined: Announcement,
        newest: Version,
        context: &mut Context,
    ) -> Option<MemberId> {
        if !SlotTables::accepts(joined.slot) {
            return None;
        }
        let absent = Presence::Offline { newest };
        let id = context.directory.member(&joined.edge, channel).unwrap_or_else(|| {
            let id = self.free.pop().unwrap_or(self.members.len() as MemberId);
            self.enrol(channel, id, joined.edge, Standing::new(address.relay, absent), context);
            self.unsaved.mark_roster(id);
            if !joined.online {
                self.forget_at.get_or_insert(context.now.after(context.settings.forget_after));
            }
            id
        });
        if let Some(labels) = joined.labels
            && let Some(member) = &mut self.members[id as usize]
            && member.labels != labels
        {
            member.labels = labels;
            self.unsaved.mark_roster(id);
        }

        let slot = Slot { member: id, claims: joined.online };
        let before = self.slots.assign(address, joined.slot, slot);
        if before != Some(slot) {
            if slot.claims {
                self.claim(channel, id, address.relay, context);
            }
            self.unclaim(channel, before, address.relay, absent, context);
        }
        Some(id)
    }

    /// Puts a new member at `id`.
    pub(super) fn enrol(
        &mut self,
        channel: &ChannelName,
        id: MemberId,
        edge: EdgeId,
        standing: Standing,
        context: &mut Context,
    ) -> &mut Member {
        context.directory.enrol(&edge, channel, id);
        if !matches!(standing.presence, Presence::Offline { .. }) {
            context.directory.note_presence(&edge, NOT_YET_SEEN, &standing);
        }
        if self.members.len() <= id as usize {
            // Most channels of a device fleet never get a second edge.
            if self.members.is_empty() {
                self.members.reserve_exact(1);
            }
            self.members.resize_with(id as usize + 1, || None);
        }
        self.members[id as usize].insert(Member {
            edge,
            labels: Labels::default(),
            cohort: self.cohorts.enter(standing),
            claims: SmallVec::new(),
            reason: None,
            result: None,
            acked_at: WallMs::default(),
            seen_at: context.now.wall_ms(),
            quiet_since: context.now.instant,
            tries: 0,
        })
    }

    pub(super) fn file_loaded_rejection(&mut self, id: MemberId) {
        if let Some(member) = &self.members[id as usize] {
            file_rejection(&mut self.rejections, id, member, self.cohorts.standing(member.cohort));
        }
    }

    pub(super) fn leave(
        &mut self,
        channel: &ChannelName,
        address: Address,
        numbers: &Slots,
        newest: Version,
        context: &mut Context,
    ) {
        let released = self.slots.release(address, numbers);
        self.unclaim(channel, released, address.relay, Presence::Offline { newest }, context);
    }

    /// Takes the end of a relay's link, which says nothing of whether its edges are still there.
    pub(crate) fn lose_relay(&mut self, channel: &ChannelName, relay: RelayId, context: &mut Context) {
        let released = self.slots.release_relay(relay);
        self.unclaim(channel, released, relay, Presence::Lost, context);
    }

    /// The relay is back and has announced all its edges, so those still lost have left.
    pub(crate) fn give_up_lost(&mut self, relay: RelayId, newest: Version, context: &mut Context) {
        for id in
            self.members_where(|standing| standing.relay == relay && standing.presence == Presence::Lost)
        {
            self.set_presence(id, relay, Presence::Offline { newest }, context);
        }
    }

    /// Whether the relay has slots here, or edges that wait for its return.
    pub(crate) fn depends_on(&self, relay: RelayId) -> bool {
        self.slots.has_relay(relay)
            || self
                .cohorts()
                .any(|(standing, _)| standing.relay == relay && standing.presence == Presence::Lost)
    }

    pub(crate) fn last_seen_behind(&self, relay: RelayId) -> Vec<MemberId> {
        self.members_where(|standing| standing.relay == relay)
    }

    fn claim(&mut self, channel: &ChannelName, id: MemberId, relay: RelayId, context: &mut Context) {
        let Some(member) = &mut self.members[id as usize] else { return };
        member.claims.push(relay);
        (member.quiet_since, member.tries) = (context.now.instant, 0);
        if member.claims.iter().any(|other| *other != relay) {
            context.duplicates.note_contest(&member.edge, channel, true, context.now.instant);
        }
        self.set_presence(id, relay, Presence::Online, context);
    }

    /// Drops the claims of `slots`. An edge that nobody else claims becomes `absent`.
    fn unclaim(
        &mut self,
        channel: &ChannelName,
        slots: impl IntoIterator<Item = Slot>,
        relay: RelayId,
        absent: Presence,
        context: &mut Context,
    ) {
        for slot in slots.into_iter().filter(|slot| slot.claims) {
            let Some(member) = &mut self.members[slot.member as usize] else { continue };
            if let Some(place) = member.claims.iter().position(|own| *own == relay) {
                member.claims.remove(place);
            }
            let Some(&latest) = member.claims.last() else {
                self.set_presence(slot.member, relay, absent, context);
                continue;
            };
            let contested = member.claims.iter().any(|other| *other != latest);
            context.duplicates.note_contest(&member.edge, channel, contested, context.now.instant);
            self.set_presence(slot.member, latest, Presence::Online, context);
        }
    }

    fn set_presence(&mut self, id: MemberId, relay: RelayId, presence: Presence, context: &mut Context) {
        let change = |standing: &mut Standing| {
            (standing.relay, standing.presence) = (relay, presence);
            if presence == Presence::Online {
                // A new connection is a new chance.
                standing.gave_up = Version::ZERO;
            }
        };
        self.shift(&[id], change, |member, before, after| {
            context.directory.note_presence(&member.edge, before.presence, after);
            if before.is_online() != after.is_online() {
                member.seen_at = context.now.wall_ms();
            }
            false
        });
        if presence != Presence::Online {
            self.forget_at.get_or_insert(context.now.after(context.settings.forget_after));
        }
    }

    pub(crate) fn forget(&mut self, channel: &ChannelName, ids: &[MemberId], context: &mut Context) {
        let ids: BTreeSet<MemberId> = ids.iter().copied().collect();
        self.slots.release_members(&ids);
        for id in ids {
            let Some(member) = self.members[id as usize].take() else { continue };
            let standing = *self.cohorts.standing(member.cohort);
            unfile_rejection(&mut self.rejections, id, &member, &standing);
            self.cohorts.leave(member.cohort);
            self.free.push(id);
            self.unsaved.mark_roster(id);
            let gone = Standing::new(standing.relay, NOT_YET_SEEN);
            context.directory.note_presence(&member.edge, standing.presence, &gone);
            context.directory.strike(&member.edge, channel);
            context.duplicates.clear(&member.edge, channel, context.now.instant);
        }
    }

    /// Forgets the edges that have been away too long, if it is time to look.
    pub(crate) fn forget_the_long_gone(&mut self, channel: &ChannelName, context: &mut Context) {
        let (now, forget_after) = (context.now, context.settings.forget_after);
        if !now.has_reached(self.forget_at) {
            return;
        }
        let (mut overdue, mut least_left) = (Vec::new(), None::<Duration>);
        for (id, member, _) in self.members().filter(|(_, _, standing)| !standing.is_online()) {
            let left = forget_after.saturating_sub(now.wall_ms().since(member.last_contact()));
            if left.is_zero() {
                overdue.push(id);
            } else {
                least_left = Some(least_left.map_or(left, |least| least.min(left)));
            }
        }
        self.forget_at = least_left.map(|left| now.after(left.max(forget_after / FORGET_SWEEPS)));
        if !overdue.is_empty() {
            self.forget(channel, &overdue, context);
        }
    }
}
