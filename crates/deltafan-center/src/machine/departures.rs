//! Forgetting ephemeral edges that have left.

use std::time::Instant;

use deltafan_api::EdgeState;
use deltafan_core::Presence;

use super::ledger::{Entries, Entry, EntryId, Pass, Standing};
use super::relays::Relays;
use super::rollout::Rollout;
use super::settings::Settings;
use super::time::Now;

/// A channel's edges are looked over this often in each `forget_ephemeral_after`.
const PASSES: u32 = 24;

/// Exists while a channel has an ephemeral edge that is not online.
#[derive(Debug)]
pub(crate) struct Departures {
    pass: Pass,
    next_pass_at: Instant,
}

fn has_left(standing: &Standing) -> bool {
    standing.presence == Presence::Ephemeral && !standing.is_online()
}

impl Departures {
    pub(crate) fn are_needed(entries: &Entries) -> bool {
        entries.has_any(has_left)
    }

    pub(crate) fn new(settings: &Settings, now: Now) -> Self {
        Self { pass: Pass::default(), next_pass_at: now.after(settings.forget_ephemeral_after / PASSES) }
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.next_pass_at
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.pass.is_running()
    }

    /// One slice of the entries that are due to be forgotten. `rollout` is the one that is running, if any.
    pub(crate) fn advance(
        &mut self,
        entries: &Entries,
        rollout: Option<&Rollout>,
        relays: &Relays,
        settings: &Settings,
        now: Now,
    ) -> Vec<EntryId> {
        if !self.is_busy() && self.next_pass_at <= now.instant {
            *self = Self { pass: Pass::start(), ..Self::new(settings, now) };
        }
        let is_due = |entry: &Entry| {
            let standing = entry.standing;
            // Edges that the version may have killed are kept, so that they go on counting against the gate.
            let is_evidence = rollout.is_some_and(|rollout| {
                standing.wave_of(rollout.version()).is_some()
                    && (!standing.said_goodbye || standing.state(rollout.target()) == EdgeState::Failed)
            });
            let is_overdue = now.wall_ms().since(entry.last_contact()) >= settings.forget_ephemeral_after;
            let may_return = !standing.is_offline() && relays.is_expected(standing.relay, now.instant);
            !is_evidence && (standing.said_goodbye || (is_overdue && !may_return))
        };
        let left = entries.step(&mut self.pass, settings.slice_edges, has_left);
        left.into_iter().filter(|id| entries.get(*id).as_ref().is_some_and(is_due)).collect()
    }
}
