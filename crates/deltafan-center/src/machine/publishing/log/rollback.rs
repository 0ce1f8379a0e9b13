//! Publishing an earlier version's content again.

use std::collections::BTreeSet;

use deltafan_api::{
    Cause, ChannelKind, ErrorCode, MAX_UNDONE_LISTED, Refusal, RollbackRequest, Undone, UndoneVersion,
};
use deltafan_core::Version;

use super::history::History;
use super::latest::Latest;
use super::proposal::{Drafting, Proposal};
use crate::machine::running::work::Work;

/// The most authors that a refusal names.
const NAMED_AUTHORS: usize = 20;

/// Drafts a new version with earlier content, which a job rebuilds from the store's rows. `default_target` tells which
/// version to restore if the request names none.
pub(crate) fn roll_back(
    latest: &Latest,
    author: String,
    request: RollbackRequest,
    default_target: impl FnOnce() -> Option<Version>,
) -> Result<Drafting, Refusal> {
    latest.check_writable(Some(ChannelKind::State))?;
    latest.check_exists()?;
    latest.check_version(request.if_version)?;
    let Some(version) = request.to.or_else(default_target) else {
        let message = format!(
            "the history of {} holds no earlier content that differs and was neither rolled back nor rejected; \
             name a version with --to",
            latest.channel
        );
        return Err(Refusal::new(ErrorCode::NothingToRollBack, message));
    };
    let rewind = latest.committed.rewind_to(version)?;
    if request.to.is_none() {
        check_one_author(latest, version)?;
    }
    let mut proposal = Proposal::new(latest, author, Cause::Rollback)?.with_note(request.message)?;
    proposal.restored = Some(version);
    proposal.undone = Some(undone_by_restoring(&latest.committed.history, version));
    // A rollback goes to all edges at once. If the channel has a rollout policy, history records that it was skipped.
    proposal.skips_policy = proposal.record.policy.is_some();
    Ok(Work::reading(rewind.scan(), move |rows| Ok(proposal.with_content(rewind.content(&rows?)?))))
}

pub(crate) fn undone_by_restoring(history: &History, restored: Version) -> Undone {
    let count = history.summaries_above(restored).count();
    let listed = history.summaries().rev().take(count.min(MAX_UNDONE_LISTED));
    let versions = listed
        .map(|summary| UndoneVersion {
            version: summary.position.version,
            author: summary.author.to_string(),
        })
        .collect();
    Undone { count: count as u64, versions }
}

/// Refuses a rollback that would undo the changes of several authors.
///
/// A caller who names no version means to undo one mistake. But edges also reject each later version that still has
/// the mistake, so the last good version may lie before other people's changes.
fn check_one_author(latest: &Latest, restored: Version) -> Result<(), Refusal> {
    let history = &latest.committed.history;
    let authors = authors_of_changes_since(history, restored);
    if authors.len() <= 1 {
        return Ok(());
    }
    let mut names: Vec<&str> = authors.iter().copied().take(NAMED_AUTHORS).collect();
    if authors.len() > NAMED_AUTHORS {
        names.push("others");
    }
    let message = format!(
        "rolling {} back to version {restored} would undo the changes of several authors ({}): {}. \
         To keep the other changes, publish a fix for the bad one. To undo them all, name the version: --to {restored}",
        latest.channel,
        names.join(", "),
        undone_by_restoring(history, restored),
    );
    Err(Refusal::new(ErrorCode::SeveralAuthors, message))
}

/// Who made the changes that lead from `restored` to the newest content.
fn authors_of_changes_since(history: &History, restored: Version) -> BTreeSet<&str> {
    let mut authors = BTreeSet::new();
    // Walk from the newest version back, and at each rollback skip the versions that it undid. Versions above this one
    // are being skipped.
    let mut in_effect = Version::MAX;
    for (summary, before) in history.summaries().rev().zip(history.summaries().rev().skip(1)) {
        let version = summary.position.version;
        if version <= restored {
            break;
        }
        if version > in_effect {
            continue;
        }
        if let Some(earlier) = summary.restored {
            // A rollback has no changes of its own, and what it undid is gone already.
            in_effect = earlier;
        } else if summary.position.digest != before.position.digest {
            authors.insert(&*summary.author);
        }
    }
    authors
}
