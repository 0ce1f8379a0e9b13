//! Drafting each kind of write. This is where the log, the ledger and a rollout meet.

use std::sync::Arc;

use deltafan_api::{Cause, ErrorCode, OnFailure, Refusal, RolloutCommand, SettingsChange, Undone};
use deltafan_core::{Manifest, Version};

use crate::machine::asking::{Operation, Writer};
use crate::machine::counting::ledger::{Snapshot, VersionCounts};
use crate::machine::counting::rollout::{Decision, PassedBy, Rollout};
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::messages::CENTER_AS_AUTHOR;
use crate::machine::publishing::log::recovery::{self, FleetContent};
use crate::machine::publishing::log::{
    Drafting, Edit, Latest, Proposal, Record, Rewind, configure, deletion, erasure, messages, publish,
    rollback,
};
use crate::machine::publishing::privileges;
use crate::machine::publishing::validation::Validator;
use crate::machine::running::work::Work;

/// What a new version does to the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Previous {
    BuiltOn,
    RolledBack,
}

/// A channel as its next write finds it.
pub(crate) struct Drafter<'a> {
    pub(crate) latest: Latest<'a>,
    pub(crate) edges: Snapshot,
    pub(crate) blobs: &'a Arc<dyn BlobAccess>,
    pub(crate) is_ledger_loaded: bool,
    pub(crate) relays_are_returning: bool,
}

impl Drafter<'_> {
    pub(crate) fn write(&self, writer: Writer, write: Operation) -> Result<Drafting, Refusal> {
        let latest = &self.latest;
        let Writer { author, is_admin, fresh_bytes, obstacle, .. } = writer;
        if let Some(refusal) = obstacle {
            return Err(*refusal);
        }
        if !is_admin {
            privileges::check(latest, &write, || self.rollback_target())?;
        }
        match write {
            Operation::Publish(request) => {
                let plan = publish::admit(latest, &request)?;
                if plan.is_some() && !self.is_ledger_loaded {
                    return Err(cannot_size());
                }
                let rollout = plan.map(|plan| publish::Planned { plan, edges: self.edges.clone() });
                let drafting = publish::publish(latest, author, request, fresh_bytes, rollout)?;
                Ok(self.superseding(self.validating(drafting), Previous::BuiltOn))
            }
            Operation::Messages { bodies, ttl, written_at, bookmarks } => {
                messages::send(latest, author, bodies, ttl, written_at, &bookmarks)
            }
            Operation::Cancel(number) => messages::cancel(latest, author, number),
            Operation::Rollback(request) => {
                let drafting = rollback::roll_back(latest, author, request, || self.rollback_target())?;
                Ok(self.superseding(self.validating(drafting), Previous::RolledBack))
            }
            Operation::Delete => deletion::delete(latest, author),
            Operation::Erase(before) => {
                Ok(self.superseding(erasure::erase(latest, author, before)?, Previous::BuiltOn))
            }
            Operation::Settings(change) => self.configure(change),
            Operation::Promote(command) => {
                let rollout = self.commanded(&command)?;
                // Waves are sized by the edges that the center knows, and it may lack some until the relays are back.
                if self.relays_are_returning {
                    return Err(cannot_size());
                }
                Ok(self.pass_wave(rollout, PassedBy::Person))
            }
            Operation::Abort(command) => {
                let rollout = self.commanded(&command)?;
                let reason = match rollout.reason() {
                    Some(failure) => format!("aborted by {author} after {failure}"),
                    None => format!("aborted by {author}"),
                };
                self.take_back(rollout.aborted(), author, reason)
            }
        }
    }

    /// Acts on what the gate has decided.
    pub(crate) fn decision(&self, rollout: Rollout, decision: Decision) -> Result<Drafting, Refusal> {
        match (decision, rollout.on_failure()) {
            (Decision::Pass, _) => Ok(self.pass_wave(rollout, PassedBy::Gate)),
            (Decision::Fail(reason), OnFailure::Pause) => {
                Ok(self.step(|edges| rollout.paused(reason, edges)))
            }
            (Decision::Fail(reason), OnFailure::Rollback) => {
                self.take_back(rollout, CENTER_AS_AUTHOR.to_owned(), reason)
            }
        }
    }

    pub(crate) fn recovery(&self, author: String, fleet: Option<FleetContent>) -> Result<Drafting, Refusal> {
        let mut proposal = recovery::propose(&self.latest, author, fleet.as_ref())?;
        if fleet.as_ref().map_or(!self.latest.state.exists(), |fleet| fleet.is_deleted) {
            return Ok(deletion::draft(&self.latest, proposal).ready());
        }
        let erasure = recovery::repeat_erasure(&self.latest, &mut proposal);
        let stable = Arc::clone(self.latest.state.stable());
        let edges = self.edges.clone();
        let now = self.latest.now;
        let live = proposal.record.live_rollout().cloned();
        // The fleet's content has nothing of what was published here since the restore.
        let base = self.latest.state.record.restored_base().filter(|_| fleet.is_some());
        let previous =
            if live.is_some() || base.is_some() { Previous::RolledBack } else { Previous::BuiltOn };
        let work = Work::new(move || {
            if let Some(live) = live {
                let ended = live.aborted().taken_back(
                    proposal.version,
                    "the channel was recovered".to_owned(),
                    &edges,
                    now,
                );
                proposal.record.rollout = Some(Arc::new(ended));
            }
            let edit = match fleet {
                Some(fleet) => recovery::keep_fleet(proposal, fleet, now)?,
                None => recovery::keep_center(proposal, &stable.content),
            };
            Ok(edit.followed_by(erasure))
        });
        Ok(self.superseding(work, previous).map(move |edit| Ok(edit?.undoing_all_above(base))))
    }

    /// Stores the decisions that relays have given back after a restore. A rollout that was running in the backup goes
    /// no further by itself, since it may have been stopped.
    pub(crate) fn catch_up(&self) -> Drafting {
        let mut record = self.latest.state.record.clone();
        let returned = self.latest.returned;
        if let Some(returned) = returned {
            returned.apply_to(&mut record);
        }
        let is_diverged = self.latest.check_diverged().is_ok();
        let is_finished =
            !is_diverged && returned.is_some_and(|returned| returned.finishes_rollout_of(&record));
        let must_pause = std::mem::take(&mut record.must_pause);
        let Some(mut rollout) = record.live_rollout().filter(|_| is_finished || must_pause).cloned() else {
            return Edit::of_record(record).ready();
        };
        let channel = self.latest.channel.clone();
        let edges = self.edges.clone();
        let now = self.latest.now;
        Work::new(move || {
            if is_finished {
                while rollout.is_live() {
                    rollout = rollout.passed(&channel, PassedBy::Person, &edges, now);
                }
            } else {
                rollout = rollout.paused("the center was restored from a backup".to_owned(), &edges);
            }
            Ok(Edit::of_record(Record { rollout: Some(Arc::new(rollout)), ..record }))
        })
    }

    /// Stores how `edges` stood with `version`, if a later version has hidden that.
    pub(crate) fn late_counts(&self, version: Version, edges: Snapshot) -> Drafting {
        let record = &self.latest.state.record;
        let history = &self.latest.committed.history;
        let stored = history.final_counts_of(version);
        let rolled_back = stored.is_some_and(|counts| counts.rolled_back);
        let is_superseded = version < record.position.version && history.summary(version).is_some();
        if !is_superseded
            || record.is_of_messages()
            || !(rolled_back || edges.entries().counts(record.target(version)).failed > 0)
        {
            return Edit::default().ready();
        }
        let restored = stored.and_then(|counts| counts.restored);
        final_counts(record, version, rolled_back, edges)
            .map(move |it| Ok(Edit::default().with_final_counts(version, VersionCounts { restored, ..it })))
    }

    /// Makes a new version also store the counts of the one before, if that is rolled back or has failures. A later
    /// rollback reads them to learn which content to skip, even after the edges that failed are gone.
    pub(crate) fn superseding(&self, drafting: Drafting, previous: Previous) -> Drafting {
        let record = &self.latest.state.record;
        let version = self.latest.state.version();
        let rolled_back = previous == Previous::RolledBack;
        if version.is_zero()
            || record.is_of_messages()
            || (!rolled_back && self.edges.entries().counts(record.target(version)).failed == 0)
        {
            return drafting;
        }
        let counts = final_counts(record, version, rolled_back, self.edges.clone());
        let is_light = drafting.is_light() && counts.is_light();
        let add = move |edit: Edit| {
            if edit.makes_a_version() { edit.with_final_counts(version, counts.run_here()) } else { edit }
        };
        drafting.map(|drafted| drafted.map(add)).light_if(is_light)
    }

    /// Refuses a new version with a value that does not parse, if the channel asks for that.
    fn validating(&self, drafting: Drafting) -> Drafting {
        let Some(validator) = Validator::of(&self.latest, self.blobs) else { return drafting };
        let base = Arc::clone(&self.latest.state.newest);
        let check = move |edit: Edit| {
            if let Some(new) = edit.content() {
                validator.check(&base.content, new)?;
            }
            Ok(edit)
        };
        drafting.map(|drafted| drafted.and_then(check)).heavy()
    }

    /// Turning validation on checks the newest content, and any that a failed rollout would restore.
    fn configure(&self, change: SettingsChange) -> Result<Drafting, Refusal> {
        let state = self.latest.state;
        let validates = change.validate == Some(true);
        let is_secret = state.record.secret || change.secret == Some(true);
        let drafting = configure::configure(&self.latest, change)?;
        if !validates || state.record.validates {
            return Ok(drafting);
        }
        let validator = Validator::new(&self.latest, self.blobs, is_secret);
        let newest = Arc::clone(&state.newest);
        let stable = Arc::clone(state.stable());
        let check = move |drafted| {
            validator.check(&Manifest::default(), &newest.content)?;
            validator.check(&newest.content, &stable.content).and(drafted)
        };
        Ok(drafting.map(check).heavy())
    }

    fn rollback_target(&self) -> Option<Version> {
        let deleted_at = self.latest.state.record.erased_below;
        self.latest.committed.history.rollback_target(deleted_at, |version| self.is_rejected(version))
    }

    /// Asks both history and the ledger. History lacks the nacks that came after the next version, and the ledger
    /// lacks the edges that have been forgotten.
    fn is_rejected(&self, version: Version) -> bool {
        self.latest.committed.history.was_rejected(version)
            || self.edges.entries().have_mostly_rejected(version)
    }

    fn commanded(&self, command: &RolloutCommand) -> Result<Rollout, Refusal> {
        let channel = self.latest.channel;
        let none =
            || Refusal::new(ErrorCode::NoRollout, format!("{channel} has no running or paused rollout"));
        let rollout = self.latest.state.record.live_rollout().ok_or_else(none)?;
        rollout.check_command(channel, command, self.edges.entries()).map(|()| rollout.clone())
    }

    fn pass_wave(&self, rollout: Rollout, by: PassedBy) -> Drafting {
        let channel = self.latest.channel.clone();
        let now = self.latest.now;
        self.step(move |edges| rollout.passed(&channel, by, edges, now))
    }

    /// A step of the rollout that makes no version.
    fn step(&self, next: impl FnOnce(&Snapshot) -> Rollout + Send + 'static) -> Drafting {
        let record = self.latest.state.record.clone();
        let edges = self.edges.clone();
        let work = Work::new(move || {
            Ok(Edit::of_record(Record { rollout: Some(Arc::new(next(&edges))), ..record }))
        });
        work.light_if(self.edges.is_small())
    }

    /// Ends a rollout by publishing earlier content again. That is the stable version's, unless edges have rejected it
    /// too. Then it is the last content that they accepted.
    fn take_back(&self, rollout: Rollout, author: String, mut reason: String) -> Result<Drafting, Refusal> {
        let mut proposal =
            Proposal::new(&self.latest, author, Cause::Rollback)?.with_note(Some(reason.clone()))?;
        let log = self.latest.committed;
        let stable = Arc::clone(self.latest.state.stable());
        let stable_version = rollout.stable().version;
        proposal.restored = Some(stable_version);
        proposal.undone = Some(rollback::undone_by_restoring(&log.history, stable_version));

        let accepted = if self.is_rejected(stable_version) { self.rollback_target() } else { None };
        let further = accepted.and_then(|version| {
            let rewind = log.rewind_to(version).ok()?;
            Some(FurtherBack { rewind, undone: rollback::undone_by_restoring(&log.history, version) })
        });
        let validator = Validator::of(&self.latest, self.blobs);
        let edges = self.edges.clone();
        let now = self.latest.now;
        let scan = further.as_ref().and_then(|further| further.rewind.scan());
        let work = Work::reading(scan, move |rows| {
            let mut content = stable.content.clone();
            // If any of this fails, the stable content has to do: the canaries must get off the bad version.
            if let Some(FurtherBack { rewind, undone }) = further
                && let Ok(rows) = rows
                && let Ok(accepted) = rewind.content(&rows)
                && validator.is_none_or(|validator| validator.check(&stable.content, &accepted).is_ok())
            {
                reason = format!("{reason}; edges had rejected earlier versions too, so this undid {undone}");
                proposal.restored = Some(rewind.target().version);
                proposal.undone = Some(undone);
                content = accepted;
            }
            let ended = rollout.taken_back(proposal.version, reason, &edges, now);
            proposal.record.rollout = Some(Arc::new(ended));
            Ok(proposal.with_content(content).replying_with_rollout())
        });
        Ok(self.superseding(work, Previous::RolledBack))
    }
}

/// A rollback that goes back past the stable version.
struct FurtherBack {
    rewind: Rewind,
    undone: Undone,
}

/// How the edges stand with `version` as the next one comes.
fn final_counts(
    record: &Record,
    version: Version,
    rolled_back: bool,
    edges: Snapshot,
) -> Work<VersionCounts> {
    let target = record.target(version);
    let rollout = record.rollout.clone().filter(|_| target.rolling_out);
    let is_light = edges.is_light_to_count(target);
    let work = Work::new(move || {
        let counts = edges.version_counts(target);
        let reasons = rollout.map_or(counts.reasons, |rollout| rollout.reasons(&edges));
        VersionCounts { rolled_back, reasons, ..counts }
    });
    work.light_if(is_light)
}

fn cannot_size() -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        "a wave cannot be sized until the relays are back; try again shortly",
    )
}
