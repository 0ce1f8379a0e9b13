//! Probing edges that stay pending, less and less often, and at last giving up on them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use deltafan_api::EdgeState;
use deltafan_core::Version;
use deltafan_link::Down;

use super::{Ledger, MemberId, Standing};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::status::Ripening;
use crate::machine::time::{earliest, later};

/// A channel's edges are looked over at most this often in each `redeliver_after`.
const SWEEPS: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct Redelivery {
    /// Versions become overdue `redeliver_after` after their publish.
    overdue: Ripening,
    sweep_at: Option<Instant>,
}

impl Redelivery {
    pub(crate) fn note_version(&mut self, version: Version, context: &Context) {
        self.overdue.push(version, context.settings.redeliver_after, context.now);
    }

    /// Some edge may have become pending for an old version.
    pub(crate) fn watch(&mut self, context: &Context) {
        let at = context.now.after(context.settings.redeliver_after);
        self.sweep_at = earliest([self.sweep_at, Some(at)]);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.sweep_at, self.overdue.deadline()])
    }
}

impl Channel {
    pub(crate) fn redeliver(&mut self, context: &mut Context) {
        let (now, first_wait) = (context.now, context.settings.redeliver_after);
        if !self.redelivery.overdue.advance(now) && !now.has_reached(self.redelivery.sweep_at) {
            return;
        }
        let overdue = self.redelivery.overdue.ripe();
        let stable = self.head.record.stable().version;
        let rolling_out = self.head.record.live_rollout().is_some();
        // An edge that a rollout holds back owes an answer only to the version before.
        let owed = |standing: &Standing| {
            if rolling_out && standing.wave.is_none() { overdue.min(stable) } else { overdue }
        };
        let is_silent = |standing: &Standing| {
            standing.is_online() && standing.state(self.target(owed(standing))) == EdgeState::Pending
        };

        let (mut probed, mut given_up, mut next) = (BTreeSet::new(), Vec::new(), None);
        for id in self.ledger.members_where(is_silent) {
            let Some((member, standing)) = self.ledger.member(id) else { continue };
            let due = later(member.quiet_since, backoff(first_wait, member.tries));
            let look_again = if due > now.instant {
                due
            } else if !self.followers.has_confirmed(standing.relay, owed(standing)) {
                // The version is still on its way to the relay, so the edge is not to blame.
                now.after(first_wait)
            } else if member.tries < context.settings.redeliver_tries {
                probed.insert(id);
                now.after(backoff(first_wait, member.tries + 1))
            } else {
                given_up.push(id);
                continue;
            };
            next = earliest([next, Some(look_again)]);
        }

        let soonest = now.after((first_wait / SWEEPS).max(Duration::from_millis(1)));
        self.redelivery.sweep_at = next.map(|next| next.max(soonest));
        self.ledger.count_try(&probed, now.instant);
        self.ledger.shift(
            &given_up,
            |standing| standing.gave_up = owed(standing),
            |member, _, _| {
                member.tries = 0;
                false
            },
        );
        if !probed.is_empty() {
            self.probe(|id| probed.contains(&id), context);
        }
    }

    /// Makes the online edges that `wanted` accepts answer again.
    pub(crate) fn probe(&self, wanted: impl Fn(MemberId) -> bool, context: &mut Context) {
        for (address, slots) in self.ledger.slots_of(wanted) {
            context.totals.probes += slots.len();
            context
                .send(address.relay, Down::Probe { channel: self.name.clone(), shard: address.shard, slots });
        }
    }
}

fn backoff(first_wait: Duration, tries: u8) -> Duration {
    first_wait.saturating_mul(2_u32.saturating_pow(tries.into()))
}

impl Ledger {
    fn count_try(&mut self, ids: &BTreeSet<MemberId>, now: Instant) {
        for id in ids {
            if let Some(member) = &mut self.members[*id as usize] {
                (member.quiet_since, member.tries) = (now, member.tries + 1);
            }
        }
    }

    /// Takes back the last probe of edges that turned out to be still receiving.
    pub(super) fn excuse_try(&mut self, ids: &[MemberId]) {
        for id in ids {
            if let Some(member) = &mut self.members[*id as usize] {
                member.tries = member.tries.saturating_sub(1);
            }
        }
    }
}
