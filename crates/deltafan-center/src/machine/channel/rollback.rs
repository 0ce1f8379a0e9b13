//! Publishing an earlier version's content again.

use deltafan_api::{Cause, ChannelKind, ErrorCode, Refusal, RollbackRequest};
use deltafan_core::Version;

use super::draft::Basis;
use super::{Asker, Channel, History, no_such_channel};
use crate::machine::context::Context;
use crate::machine::job::Rows;

impl Channel {
    pub(super) fn begin_rollback(
        &mut self,
        asker: Asker,
        author: String,
        request: RollbackRequest,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let record = &self.head.record;
        self.check_writable(record, Some(ChannelKind::State))?;
        if !self.head.exists() {
            return Err(no_such_channel(&self.name));
        }
        self.check_version(record, request.if_version)?;
        let Some(version) = request.to.or_else(|| self.history.rollback_target(record.erased_below)) else {
            let message = format!(
                "the history of {} holds no earlier content that differs and was never rolled back; \
                 name a version with --to",
                self.name
            );
            return Err(Refusal::new(ErrorCode::NothingToRollBack, message));
        };
        let rewind = self.rewind_to(version)?;
        let mut proposal = self.propose(Some(asker), author, Cause::Rollback)?.with_note(request.message)?;
        proposal.restored = Some(version);
        let scan = rewind.scan();
        let make = move |basis: Basis, rows: Rows| Ok(basis.draft(rewind.content(&rows?)?));
        self.draft(proposal, false, scan, make, context)
    }
}

impl History {
    /// Where a bare rollback goes: the newest earlier content that differs and was not rolled back.
    fn rollback_target(&self, erased_below: Version) -> Option<Version> {
        let mut entries = self.entries().rev().peekable();
        let mut unwanted = vec![entries.peek()?.position.digest];
        // What lies between a rollback and the version that it restored was given up along with it.
        let mut ceiling = Version::MAX;
        for entry in entries.take_while(|entry| entry.position.version > erased_below) {
            let (version, digest) = (entry.position.version, entry.position.digest);
            if self.is_rolled_back(version) {
                unwanted.push(digest);
            }
            if version > ceiling {
                continue;
            }
            if !unwanted.contains(&digest) {
                return Some(version);
            }
            ceiling = entry.restored.unwrap_or(version);
        }
        None
    }
}
