//! Deleting a channel, and erasing its rows.
//!
//! The store has one writer, so a large channel's rows go in many small commits, after the one that
//! deletes it. Meanwhile its record has `is_erasing` set, which lets a restarted center finish the job.

use deltafan_api::{Cause, ChannelKind, Refusal};
use deltafan_core::Manifest;

use super::expiries::ExpiryChange;
use super::latest::Latest;
use super::proposal::{ContentRows, Drafting, Edit, Proposal};
use super::state::{Horizons, Record};
use crate::machine::running::work::Work;
use crate::store::{Batch, Scan, Table};

/// The tables whose rows grow with the content.
pub(super) const LARGE_TABLES: [Table; 3] = [Table::Values, Table::History, Table::Expiries];
/// One commit erases about this much.
const STEP_BYTES: usize = 1 << 20;

/// Publishes a last, empty version. The record keeps what prevents a number from being used twice.
pub(crate) fn delete(latest: &Latest, author: String) -> Result<Drafting, Refusal> {
    latest.check_writable(None)?;
    latest.check_exists()?;
    Ok(draft(latest, Proposal::new(latest, author, Cause::Deletion)?).ready())
}

/// Makes the proposed version the one that deletes the channel.
pub(crate) fn draft(latest: &Latest, mut proposal: Proposal) -> Edit {
    let keys = proposal.base().len();
    let bytes = proposal.base().memory_bytes() as u64;
    let is_large = keys > latest.settings.slice_edges
        || bytes + latest.committed.history.kept_bytes() > STEP_BYTES as u64;
    let horizons = Horizons { erased: proposal.record.last_message, ..proposal.record.horizons() };
    proposal.record = Record {
        erased_below: proposal.version,
        // A writer can read keys from its source again. For messages the bookmarks stay, so that none is sent twice.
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
    proposal.record.note_new_settings(latest.now);
    proposal.expiries = Some(ExpiryChange::Replace(Box::default()));

    let mut batch = Batch::new();
    let large_tables = LARGE_TABLES.into_iter().filter(|_| !is_large);
    for table in large_tables.chain([Table::Versions, Table::Outcomes]) {
        batch.erase_scope(table, latest.channel.as_str());
    }
    proposal
        .with_rows(Manifest::default(), ContentRows { batch, changes: keys as u64, ..ContentRows::default() })
}

/// Erases the first rows of the table at `place` in [`LARGE_TABLES`]. The edit is empty if it has none.
pub(super) fn erase_some(latest: &Latest, place: usize) -> Drafting {
    let channel = latest.channel.clone();
    let mut batch = Batch::new();
    let Some(&table) = LARGE_TABLES.get(place) else {
        // The tables are empty by now. Erasing them once more also clears the values from the store's write-ahead log.
        for table in LARGE_TABLES {
            batch.erase_scope(table, channel.as_str());
        }
        let record = Record { is_erasing: false, ..latest.state.record.clone() };
        return Edit { batch, ..Edit::of_record(record) }.ready();
    };
    let scan = Scan::scope(table, channel.as_str()).first_page(latest.settings.slice_edges, STEP_BYTES);
    Work::reading(Some(scan), move |rows| {
        if let Some(last) = rows?.pop() {
            let just_after_last = [&last.key[..], &[0]].concat();
            batch.delete_range(table, channel.as_str(), [], just_after_last);
        }
        Ok(Edit { batch, ..Edit::default() })
    })
}
