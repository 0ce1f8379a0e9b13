//! What the directory holds whenever someone may rely on it.

use std::collections::BTreeSet;

use super::history::History;
use crate::agent::facts::{Entry, Fact};

/// The directory may hold a mixture only during a switch, or while the disk refuses to undo one. Even then the service
/// is not told to load it.
pub(super) fn holds_whole_versions(journal: &[Entry]) -> Result<(), String> {
    let history = History::of(journal);
    let mut is_undo_refused = false;
    let mut last_judged = None;
    for Entry { at_ms, fact } in journal {
        let files = match fact {
            Fact::DiskFailed { during: "undo" } => {
                is_undo_refused = true;
                continue;
            }
            Fact::Undid | Fact::Finished => {
                is_undo_refused = false;
                continue;
            }
            Fact::Idle { directory } if !is_undo_refused => directory,
            Fact::Started { directory } | Fact::Rested { directory } => directory,
            Fact::Reloaded { files, .. } => files,
            _ => continue,
        };
        if last_judged.replace(files) != Some(files) && !history.is_whole(files, None) {
            return Err(format!("at {at_ms} ms, {fact:?} is a mixture"));
        }
    }
    Ok(())
}

pub(super) fn only_checked_files_are_loaded(journal: &[Entry]) -> Result<(), String> {
    if !History::of(journal).setup.has_check {
        return Ok(());
    }
    let mut checked = BTreeSet::new();
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::Checked { files, passed: true } => _ = checked.insert(files),
            // A directory is empty before its first version.
            Fact::Switching { files } | Fact::Reloaded { files, .. }
                if !files.is_empty() && !checked.contains(files) =>
            {
                return Err(format!("at {at_ms} ms, {fact:?} had passed no check"));
            }
            _ => {}
        }
    }
    Ok(())
}
