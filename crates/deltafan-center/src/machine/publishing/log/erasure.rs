//! Erasing a channel's earlier versions.
//!
//! It makes a version with the same content. That reaches relays and edges as a snapshot, however late they come, and
//! they keep nothing from before a snapshot. So their acks tell who has erased.

use std::sync::Arc;

use deltafan_api::{Cause, ChannelKind, Refusal};
use deltafan_core::{ChannelName, Version};

use super::proposal::{Drafting, Proposal};
use super::state::Erasure;
use super::tip::Tip;
use crate::rows;
use crate::store::{Batch, Table};

pub(crate) fn erase(tip: &Tip, author: String, before: Version) -> Result<Drafting, Refusal> {
    tip.check_writable(Some(ChannelKind::State))?;
    tip.check_exists()?;
    let kept_from = tip.committed.known_version(Some(before))?.max(tip.state.record.oldest_kept());
    let note = format!("erased the versions before {kept_from}");
    let mut proposal = Proposal::new(tip, author, Cause::Erasure)?.with_note(Some(note))?;
    let batch = erase_before(kept_from, tip.channel, &mut proposal);
    Ok(proposal.with_rows(tip.state.newest.content.clone(), 0, (0, None), batch).ready())
}

/// Makes the proposed version an erasure. The batch must be committed with it, after its other rows.
pub(super) fn erase_before(kept_from: Version, channel: &ChannelName, proposal: &mut Proposal) -> Batch {
    proposal.record.erasure = Some(Arc::new(Erasure { kept_from, version: proposal.version }));
    // Its reasons may quote an erased value.
    proposal.record.rollout.take_if(|rollout| rollout.version() < kept_from);

    // The commit trims the earlier versions. What undoes the oldest that stays holds their values too.
    let mut batch = Batch::new();
    batch.delete_range(Table::History, channel.as_str(), [], rows::number_key(kept_from.get() + 1));
    // No channel has this name. Erasing its rows takes the deleted ones out of the store's log.
    batch.erase_scope(Table::History, "");
    batch
}
