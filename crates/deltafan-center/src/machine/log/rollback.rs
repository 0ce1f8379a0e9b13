//! Publishing an earlier version's content again.

use deltafan_api::{Cause, ChannelKind, ErrorCode, Refusal, RollbackRequest};
use deltafan_core::Version;

use super::proposal::{Drafting, Proposal};
use super::tip::Tip;
use crate::machine::work::Work;

pub(crate) fn roll_back(
    tip: &Tip,
    author: String,
    request: RollbackRequest,
    earlier: impl FnOnce() -> Option<Version>,
) -> Result<Drafting, Refusal> {
    tip.check_writable(Some(ChannelKind::State))?;
    tip.check_exists()?;
    tip.check_version(request.if_version)?;
    let Some(version) = request.to.or_else(earlier) else {
        let message = format!(
            "the history of {} holds no earlier content that differs and was neither rolled back nor rejected; \
             name a version with --to",
            tip.channel
        );
        return Err(Refusal::new(ErrorCode::NothingToRollBack, message));
    };
    let rewind = tip.committed.rewind_to(version)?;
    let mut proposal = Proposal::new(tip, author, Cause::Rollback)?.with_note(request.message)?;
    proposal.restored = Some(version);
    proposal.skips_policy = proposal.record.policy.is_some();
    Ok(Work::reading(rewind.scan(), move |rows| Ok(proposal.with_content(rewind.content(&rows?)?))))
}
