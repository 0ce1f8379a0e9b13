//! Erasing a channel's earlier versions.
//!
//! An erasure makes a version with the same content. Relays and edges get it as a snapshot, however late they come, and
//! they keep nothing from before a snapshot. So an ack of that version shows that the edge has erased too.

use std::sync::Arc;

use deltafan_api::{Cause, ChannelKind, Refusal};
use deltafan_core::{ChannelName, Version};

use super::latest::Latest;
use super::proposal::{ContentRows, Drafting, Proposal};
use super::state::Erasure;
use crate::rows;
use crate::store::{Batch, Table};

pub(crate) fn erase(latest: &Latest, author: String, before: Version) -> Result<Drafting, Refusal> {
    latest.check_writable(Some(ChannelKind::State))?;
    latest.check_exists()?;
    let kept_from = latest.committed.known_version(Some(before))?.max(latest.state.record.oldest_kept());
    let note = format!("erased the versions before {kept_from}");
    let mut proposal = Proposal::new(latest, author, Cause::Erasure)?.with_note(Some(note))?;
    let batch = erase_before(kept_from, latest.channel, &mut proposal);
    let content = latest.state.newest.content.clone();
    Ok(proposal.with_rows(content, ContentRows { batch, ..ContentRows::default() }).ready())
}

/// Makes the proposed version an erasure. The batch must be committed with it, after its other rows.
pub(super) fn erase_before(kept_from: Version, channel: &ChannelName, proposal: &mut Proposal) -> Batch {
    proposal.record.erasure = Some(Arc::new(Erasure { kept_from, version: proposal.version }));
    // The reasons in an old rollout may quote an erased value.
    proposal.record.rollout.take_if(|rollout| rollout.version() < kept_from);

    // The commit itself drops the versions below `kept_from`. The rows that undo `kept_from` must go as well,
    // since they hold values of the version before it.
    let mut batch = Batch::new();
    batch.delete_range(Table::History, channel.as_str(), [], rows::number_key(kept_from.get() + 1));
    // No channel has this name, but any erasure also clears deleted rows from the store's write-ahead log.
    batch.erase_scope(Table::History, "");
    batch
}
