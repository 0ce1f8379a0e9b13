//! Deleting a channel, and erasing its rows.
//!
//! The store has one writer, so a large channel's rows go in many small commits, after the one that
//! deletes it. Its record says so meanwhile, which lets a restarted center finish the job.

use deltafan_api::{Cause, ChannelKind, Refusal};
use deltafan_core::Manifest;

use super::expiries::ExpiryChange;
use super::proposal::{Drafting, Edit, Proposal};
use super::state::{Horizons, Record};
use super::tip::Tip;
use crate::machine::running::work::Work;
use crate::store::{Batch, Scan, Table};

/// The tables whose rows grow with the content.
pub(super) const LARGE_TABLES: [Table; 3] = [Table::Values, Table::History, Table::Expiries];
/// One commit erases about this much.
const STEP_BYTES: usize = 1 << 20;

/// Publishes a last, empty version. Only what keeps versions and numbers from being reused stays.
pub(crate) fn delete(tip: &Tip, author: String) -> Result<Drafting, Refusal> {
    tip.check_writable(None)?;
    tip.check_exists()?;
    Ok(draft(tip, Proposal::new(tip, author, Cause::Deletion)?).ready())
}

/// Makes the proposed version the one that deletes the channel.
pub(crate) fn draft(tip: &Tip, mut proposal: Proposal) -> Edit {
    let (keys, bytes) = (proposal.base().len(), proposal.base().memory_bytes() as u64);
    let is_large =
        keys > tip.settings.slice_edges || bytes + tip.committed.history.kept_bytes() > STEP_BYTES as u64;
    let horizons = Horizons { erased: proposal.record.last_message, ..proposal.record.horizons() };
    proposal.record = Record {
        erased_below: proposal.version,
        // Keys can be read again from their source, but a message must not be sent twice.
        bookmarks: proposal
            .record
            .bookmarks
            .clone()
            .filter(|_| proposal.record.kind != Some(ChannelKind::State)),
        last_message: proposal.record.last_message,
        horizons: (horizons.erased > 0).then(|| horizons.into()),
        jumps: proposal.record.jumps,
        skips: proposal.record.skips,
        floor: proposal.record.floor,
        settings_changed_at: proposal.record.settings_changed_at,
        creator: proposal.record.creator,
        is_erasing: is_large,
        secret: proposal.record.secret,
        ..Record::default()
    };
    proposal.record.note_new_settings(tip.now);
    proposal.expiries = Some(ExpiryChange::Replace(Box::default()));

    let mut batch = Batch::new();
    let large_tables = LARGE_TABLES.into_iter().filter(|_| !is_large);
    for table in large_tables.chain([Table::Versions, Table::Outcomes]) {
        batch.erase_scope(table, tip.channel.as_str());
    }
    proposal.with_rows(Manifest::default(), keys as u64, (0, None), batch)
}

/// Erases the first rows of the table at `place` in [`LARGE_TABLES`]. The edit is empty if it has none.
pub(super) fn erase_some(tip: &Tip, place: usize) -> Drafting {
    let (channel, mut batch) = (tip.channel.clone(), Batch::new());
    let Some(&table) = LARGE_TABLES.get(place) else {
        // This also takes the values out of the store's log.
        LARGE_TABLES.into_iter().for_each(|table| batch.erase_scope(table, channel.as_str()));
        return Edit { batch, ..Edit::of_record(Record { is_erasing: false, ..tip.state.record.clone() }) }
            .ready();
    };
    let scan = Scan::scope(table, channel.as_str()).first_page(tip.settings.slice_edges, STEP_BYTES);
    Work::reading(Some(scan), move |rows| {
        if let Some(last) = rows?.pop() {
            batch.delete_range(table, channel.as_str(), [], [&last.key[..], &[0]].concat());
        }
        Ok(Edit { batch, ..Edit::default() })
    })
}
