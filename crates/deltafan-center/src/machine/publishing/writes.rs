//! Drafting each kind of write. This is where the log, the ledger and a rollout meet.

use std::sync::Arc;

use deltafan_api::{Cause, ErrorCode, OnFailure, Refusal, RolloutCommand, SettingsChange};
use deltafan_core::{Manifest, Version};

use crate::machine::asking::{Operation, Writer};
use crate::machine::counting::ledger::{Outcome, Snapshot};
use crate::machine::counting::rollout::{Decision, PassedBy, Rollout};
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::messages::CENTER_AS_AUTHOR;
use crate::machine::publishing::log::recovery::{self, FleetContent};
use crate::machine::publishing::log::{
    Drafting, Edit, Proposal, Record, Rewind, Tip, configure, deletion, erasure, messages, publish, rollback,
};
use crate::machine::publishing::privileges;
use crate::machine::publishing::validation::Validator;
use crate::machine::running::work::Work;

/// A channel as its next write finds it.
pub(crate) struct Drafter<'a> {
    pub(crate) tip: Tip<'a>,
    pub(crate) edges: Snapshot,
    pub(crate) blobs: &'a Arc<dyn BlobAccess>,
    pub(crate) is_ledger_loaded: bool,
    pub(crate) relays_are_returning: bool,
}

impl Drafter<'_> {
    pub(crate) fn write(&self, writer: Writer, write: Operation) -> Result<Drafting, Refusal> {
        let (tip, Writer { author, is_admin, fresh_bytes, obstacle, .. }) = (&self.tip, writer);
        obstacle.map_or(Ok(()), |refusal| Err(*refusal))?;
        if !is_admin {
            privileges::check(tip, &write, || self.rollback_target())?;
        }
        match write {
            Operation::Publish(request) => {
                let plan = publish::admit(tip, &request)?;
                if plan.is_some() && !self.is_ledger_loaded {
                    return Err(cannot_size());
                }
                let rollout = plan.map(|plan| (plan, self.edges.clone()));
                let drafting = publish::publish(tip, author, (request, fresh_bytes), rollout)?;
                Ok(self.superseding(self.validating(drafting), false))
            }
            Operation::Messages { bodies, ttl, written_at, bookmarks } => {
                messages::send(tip, author, bodies, ttl, written_at, &bookmarks)
            }
            Operation::Cancel(number) => messages::cancel(tip, author, number),
            Operation::Rollback(request) => {
                let drafting = rollback::roll_back(tip, author, request, || self.rollback_target())?;
                Ok(self.superseding(self.validating(drafting), true))
            }
            Operation::Delete => deletion::delete(tip, author),
            Operation::Erase(before) => Ok(self.superseding(erasure::erase(tip, author, before)?, false)),
            Operation::Settings(change) => self.configure(change),
            Operation::Promote(command) => {
                let rollout = self.commanded(&command)?;
                // Waves are sized by the edges that the center knows, and it may not know all until then.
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
        let mut proposal = recovery::propose(&self.tip, author, fleet.as_ref())?;
        if fleet.as_ref().map_or(!self.tip.state.exists(), |fleet| fleet.is_deleted) {
            return Ok(deletion::draft(&self.tip, proposal).ready());
        }
        let erasure = recovery::repeat_erasure(&self.tip, &mut proposal);
        let (stable, edges, now) = (Arc::clone(self.tip.state.stable()), self.edges.clone(), self.tip.now);
        let live = proposal.record.live_rollout().cloned();
        // The fleet's content has nothing of what was published here since the restore.
        let base = self.tip.state.record.restored_base().filter(|_| fleet.is_some());
        let undoes_a_version = live.is_some() || base.is_some();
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
        Ok(self.superseding(work, undoes_a_version).map(move |edit| Ok(edit?.undoing_all_above(base))))
    }

    /// Stores the decisions that relays have given back after a restore. A rollout that was running in the backup goes
    /// no further by itself, since it may have been stopped.
    pub(crate) fn catch_up(&self) -> Drafting {
        let mut record = self.tip.state.record.clone();
        let returned = self.tip.returned;
        returned.inspect(|returned| returned.apply_to(&mut record));
        let is_finished =
            returned.is_some_and(|it| it.finishes_rollout_of(&record)) && self.tip.check_diverged().is_err();
        let must_pause = std::mem::take(&mut record.must_pause);
        let Some(mut rollout) = record.live_rollout().filter(|_| is_finished || must_pause).cloned() else {
            return Edit::of_record(record).ready();
        };
        let channel = self.tip.channel.clone();
        let edges = self.edges.clone();
        let now = self.tip.now;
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
    pub(crate) fn late_outcome(&self, version: Version, edges: Snapshot) -> Drafting {
        let (record, history) = (&self.tip.state.record, &self.tip.committed.history);
        let stored = history.outcome(version);
        let rolled_back = stored.is_some_and(|outcome| outcome.rolled_back);
        let is_superseded = version < record.position.version && history.summary(version).is_some();
        if !is_superseded
            || record.is_of_messages()
            || !(rolled_back || edges.entries().counts(record.target(version)).failed > 0)
        {
            return Edit::default().ready();
        }
        let restored = stored.and_then(|outcome| outcome.restored);
        outcome(record, version, rolled_back, edges)
            .map(move |it| Ok(Edit::default().with_outcome(version, Outcome { restored, ..it })))
    }

    /// Has a new version store the outcome of the one before, if that is being `rolled_back` or has failures.
    /// It says which content a rollback must skip, and outlasts the edges that failed.
    pub(crate) fn superseding(&self, drafting: Drafting, rolled_back: bool) -> Drafting {
        let (record, version) = (&self.tip.state.record, self.tip.state.version());
        if version.is_zero()
            || record.is_of_messages()
            || (!rolled_back && self.edges.entries().counts(record.target(version)).failed == 0)
        {
            return drafting;
        }
        let outcome = outcome(record, version, rolled_back, self.edges.clone());
        let is_light = drafting.is_light() && outcome.is_light();
        let add = move |edit: Edit| {
            if edit.makes_a_version() { edit.with_outcome(version, outcome.run_here()) } else { edit }
        };
        drafting.map(|drafted| drafted.map(add)).light_if(is_light)
    }

    /// Refuses a new version with a value that does not parse, if the channel asks for that.
    fn validating(&self, drafting: Drafting) -> Drafting {
        let Some(validator) = Validator::of(&self.tip, self.blobs) else { return drafting };
        let base = Arc::clone(&self.tip.state.newest);
        let check = move |edit: Edit| {
            edit.content().map_or(Ok(()), |new| validator.check(&base.content, new)).map(|()| edit)
        };
        drafting.map(|drafted| drafted.and_then(check)).light_if(false)
    }

    /// Turning validation on checks the newest content, and any that a failed rollout would restore.
    fn configure(&self, change: SettingsChange) -> Result<Drafting, Refusal> {
        let (state, validates) = (self.tip.state, change.validate == Some(true));
        let is_secret = state.record.secret || change.secret == Some(true);
        let drafting = configure::configure(&self.tip, change)?;
        if !validates || state.record.validates {
            return Ok(drafting);
        }
        let validator = Validator::new(&self.tip, self.blobs, is_secret);
        let (newest, stable) = (Arc::clone(&state.newest), Arc::clone(state.stable()));
        let check = move |drafted| {
            validator.check(&Manifest::default(), &newest.content)?;
            validator.check(&newest.content, &stable.content).and(drafted)
        };
        Ok(drafting.map(check).light_if(false))
    }

    fn rollback_target(&self) -> Option<Version> {
        let deleted_at = self.tip.state.record.erased_below;
        self.tip.committed.history.rollback_target(deleted_at, |it| self.is_rejected(it))
    }

    /// Nacks may come after the next version, and the edges that gave them may since be forgotten.
    fn is_rejected(&self, version: Version) -> bool {
        self.tip.committed.history.was_rejected(version) || self.edges.entries().have_mostly_rejected(version)
    }

    fn commanded(&self, command: &RolloutCommand) -> Result<Rollout, Refusal> {
        let channel = self.tip.channel;
        let none =
            || Refusal::new(ErrorCode::NoRollout, format!("{channel} has no running or paused rollout"));
        let rollout = self.tip.state.record.live_rollout().ok_or_else(none)?;
        rollout.check_command(channel, command, self.edges.entries()).map(|()| rollout.clone())
    }

    fn pass_wave(&self, rollout: Rollout, by: PassedBy) -> Drafting {
        let (channel, now) = (self.tip.channel.clone(), self.tip.now);
        self.step(move |edges| rollout.passed(&channel, by, edges, now))
    }

    /// A step of the rollout that makes no version.
    fn step(&self, next: impl FnOnce(&Snapshot) -> Rollout + Send + 'static) -> Drafting {
        let (record, edges) = (self.tip.state.record.clone(), self.edges.clone());
        let work = Work::new(move || {
            Ok(Edit::of_record(Record { rollout: Some(Arc::new(next(&edges))), ..record }))
        });
        work.light_if(self.edges.is_small())
    }

    fn take_back(&self, rollout: Rollout, author: String, reason: String) -> Result<Drafting, Refusal> {
        let mut proposal =
            Proposal::new(&self.tip, author, Cause::Rollback)?.with_note(Some(reason.clone()))?;
        let (stable, edges, now) = (Arc::clone(self.tip.state.stable()), self.edges.clone(), self.tip.now);
        let log = self.tip.committed;
        let accepted = self.is_rejected(rollout.stable().version).then(|| self.rollback_target());
        let validator = Validator::of(&self.tip, self.blobs);
        let rewind = accepted.flatten().and_then(|version| log.rewind_to(version).ok());
        let undone_to_stable = rollback::undone_by_restoring(&log.history, rollout.stable().version);
        let undone_to_accepted =
            rewind.as_ref().map(|it| rollback::undone_by_restoring(&log.history, it.target().version));
        let work = Work::reading(rewind.as_ref().and_then(Rewind::scan), move |rows| {
            // The canaries must get off the bad version even if history cannot be read.
            let accepted = rewind.and_then(|it| Some((it.target().version, it.content(&rows.ok()?).ok()?)));
            let accepted = accepted
                .filter(|(_, content)| validator.is_none_or(|it| it.check(&stable.content, content).is_ok()));
            let further = undone_to_accepted.filter(|_| accepted.is_some());
            let reason = match &further {
                Some(undone) => {
                    format!("{reason}; edges had rejected earlier versions too, so this undid {undone}")
                }
                None => reason,
            };
            proposal.undone = Some(further.unwrap_or(undone_to_stable));
            let (version, content) =
                accepted.unwrap_or_else(|| (rollout.stable().version, stable.content.clone()));
            proposal.restored = Some(version);
            proposal.record.rollout =
                Some(Arc::new(rollout.taken_back(proposal.version, reason, &edges, now)));
            Ok(proposal.with_content(content).replying_with_rollout())
        });
        Ok(self.superseding(work, true))
    }
}

/// How the edges stand with `version` as the next one comes.
fn outcome(record: &Record, version: Version, rolled_back: bool, edges: Snapshot) -> Work<Outcome> {
    let target = record.target(version);
    let rollout = record.rollout.clone().filter(|_| target.rolling_out);
    let is_light = edges.has_light_outcome(target);
    let work = Work::new(move || {
        let outcome = edges.outcome(target);
        let reasons = rollout.map_or(outcome.reasons, |rollout| rollout.reasons(&edges));
        Outcome { rolled_back, reasons, ..outcome }
    });
    work.light_if(is_light)
}

fn cannot_size() -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        "a wave cannot be sized until the relays are back; try again shortly",
    )
}
