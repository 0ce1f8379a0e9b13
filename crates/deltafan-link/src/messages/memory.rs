//! How much memory a queued message keeps for itself, by which the send queues are bounded.
//!
//! Keys, values and names that a message shares with its sender's state are not counted, since dropping the
//! message would not free them. The lists that point to them are.

use deltafan_core::{Change, Changes};

use super::{ChannelReport, Down, Fallback, LookupOutcome, Renewal, Slots, Up};

impl Up {
    /// Roughly the heap memory that only this message holds.
    pub fn owned_bytes(&self) -> usize {
        match self {
            // A parent keeps no copy of a message that it passes up, so all of the message counts.
            Self::Via(_) => size_of::<Self>() + crate::codec::encode(self).len(),
            Self::Left => 0,
            Self::Report(report) => report.channels.iter().map(report_bytes).sum(),
            Self::Revoked(ids) => id_bytes(ids),
            Self::Fetched { changes, .. } => size_of_val(changes.as_slice()),
            Self::Renew { token, .. } => token.len(),
            Self::Follow(follow) => follow.safeguards.as_ref().map_or(0, |signed| signed.len()),
            Self::Refused(turned_away) => turned_away.code.len(),
            Self::Hello(_)
            | Self::Unfollow(_)
            | Self::Lookup(_)
            | Self::Locate { .. }
            | Self::Newest { .. }
            | Self::FallBack { .. } => 0,
        }
    }
}

impl Down {
    /// Roughly the heap memory that only this message holds.
    pub fn owned_bytes(&self) -> usize {
        match self {
            Self::Via(via) => size_of::<Self>() + via.message().map_or(0, Self::owned_bytes),
            Self::Transfer(transfer) => {
                let candidate = transfer.candidate.as_ref().map(|next| list_bytes(&next.changes));
                list_bytes(&transfer.changes) + candidate.unwrap_or(0)
            }
            // An old version is rebuilt from the store for each lookup, so its values are not shared.
            Self::LookedUp { outcome: LookupOutcome::Found { changes, .. }, .. } => {
                changes.listed().map_or(0, size_of_val) + changes.size_bytes()
            }
            Self::FellBack { fallback: Fallback::Found { changes, .. }, .. } => {
                size_of_val(changes.as_slice()) + changes.iter().map(Change::memory_bytes).sum::<usize>()
            }
            Self::Revoked(ids) | Self::NotRevoked(ids) => id_bytes(ids),
            Self::Decline { reason, .. } | Self::Dismiss(reason) => reason.len(),
            Self::Probe { slots, .. } | Self::Repair { slots, .. } | Self::Retry { slots, .. } => {
                slots.serialized_size()
            }
            Self::Refuse { slots, reason, .. } => slots.serialized_size() + reason.len(),
            Self::Renewed {
                outcome: Renewal::Token(text) | Renewal::Refused { message: text, .. }, ..
            } => text.len(),
            Self::Welcome { .. }
            | Self::Suggest(_)
            | Self::SealedTrust { .. }
            | Self::Announce
            | Self::Trust(_)
            | Self::Diverged(_)
            | Self::Public(_)
            | Self::LookedUp { .. }
            | Self::Fetch(_)
            | Self::Audit { .. }
            | Self::Mark(_)
            | Self::Time(_)
            | Self::Settled { .. }
            | Self::Located { .. }
            | Self::Newest { .. }
            | Self::FellBack { .. }
            | Self::Renewed { .. } => 0,
        }
    }
}

fn id_bytes(ids: &[String]) -> usize {
    size_of_val(ids) + ids.iter().map(String::len).sum::<usize>()
}

/// Of listed changes only the list counts, since their values are shared. A pack counts whole.
fn list_bytes(changes: &Changes) -> usize {
    changes.listed().map_or(changes.size_bytes(), size_of_val)
}

fn report_bytes(report: &ChannelReport) -> usize {
    let results = report.acked.iter().filter_map(|line| line.result.as_ref());
    let reasons = report.rejected.iter().map(|line| &line.reason);
    let text_bytes: usize = results.chain(reasons).map(String::len).sum();
    let spans = report.gave_results.iter().flat_map(|line| line.results.spans.iter());
    let span_bytes: usize =
        spans.map(|span| size_of_val(span) + span.output.as_deref().map_or(0, str::len)).sum();
    let set_bytes: usize = report.slot_sets().map(|slots| size_of::<Slots>() + slots.serialized_size()).sum();
    size_of_val(report) + size_of_val(report.announced.as_slice()) + text_bytes + span_bytes + set_bytes
}
