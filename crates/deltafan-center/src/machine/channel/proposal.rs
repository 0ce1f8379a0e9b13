//! The path that every new version takes, whatever asked for it: propose, draft, stage.

use std::sync::Arc;

use deltafan_api::{Cause, ErrorCode, Plan, Published, Recovered, Refusal};
use deltafan_core::{Position, Version};

use super::draft::{Basis, Draft};
use super::history::{Entry, VersionRow};
use super::messages::Expiry;
use super::{Asker, Channel, Edition, Pending, Record};
use crate::machine::context::Context;
use crate::machine::job::Rows;
use crate::machine::{Job, Reply, rows};
use crate::store::{Scan, Table};

const MAX_NOTE_BYTES: usize = 4096;

/// All that is known of a version before its content is.
pub(crate) struct Proposal {
    pub(crate) asker: Option<Asker>,
    /// Whether the asker gets the rollout for an answer, and not the version.
    pub(crate) answers_with_rollout: bool,
    pub(crate) version: Version,
    pub(crate) cause: Cause,
    pub(crate) author: String,
    pub(crate) message: Option<String>,
    pub(crate) restored: Option<Version>,
    /// The channel's next record, but for its position.
    pub(crate) record: Record,
    pub(super) plan: Option<Plan>,
    pub(super) messages_sent: Vec<Expiry>,
    pub(super) messages_gone: Vec<Expiry>,
}

impl Proposal {
    pub(super) fn with_note(self, message: Option<String>) -> Result<Self, Refusal> {
        if message.as_ref().is_some_and(|message| message.len() > MAX_NOTE_BYTES) {
            let text = format!("a version's message may have at most {MAX_NOTE_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::TooLarge, text));
        }
        Ok(Self { message, ..self })
    }
}

pub(super) fn version_after(version: Version, steps: u64) -> Result<Version, Refusal> {
    let exhausted =
        || Refusal::new(ErrorCode::Conflict, "the channel has used up its versions; use another name");
    version.checked_add(steps).ok_or_else(exhausted)
}

impl Channel {
    /// Proposes the version after the tip.
    pub(crate) fn propose(
        &self,
        asker: Option<Asker>,
        author: String,
        cause: Cause,
    ) -> Result<Proposal, Refusal> {
        Ok(Proposal {
            asker,
            answers_with_rollout: false,
            version: version_after(self.tip().version(), 1)?,
            cause,
            author,
            message: None,
            restored: None,
            record: self.tip().record.clone(),
            plan: None,
            messages_sent: Vec::new(),
            messages_gone: Vec::new(),
        })
    }

    pub(super) fn basis(&self, proposal: &Proposal) -> Basis {
        Basis {
            channel: self.name.clone(),
            content: self.tip().newest.content.clone(),
            version: proposal.version,
            keeps_undo: self.tip().exists(),
        }
    }

    /// Drafts a version with `make`: here if the work is light and needs no rows, else in a job.
    /// The channel's later writes wait for it, and no other channel does.
    pub(crate) fn draft(
        &mut self,
        proposal: Proposal,
        is_light: bool,
        scan: Option<Scan>,
        make: impl FnOnce(Basis, Rows) -> Result<Draft, Refusal> + Send + 'static,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let basis = self.basis(&proposal);
        if is_light && scan.is_none() {
            return self.stage(proposal, make(basis, Ok(Vec::new()))?, context);
        }
        let (ticket, asker) = (context.serial(), proposal.asker);
        self.pipeline().drafting = Some((ticket, asker));
        let finish = move |channel: &mut Channel, draft: Result<Draft, Refusal>, context: &mut Context| {
            // A failed commit may have taken the basis away, and refused this write already.
            if channel.pipeline().drafting.take_if(|(own, _)| *own == ticket).is_some()
                && let Err(refusal) = draft.and_then(|draft| channel.stage(proposal, draft, context))
            {
                channel.refuse(asker, refusal, context);
            }
        };
        context.start(Job::resuming(&self.name, scan, move |rows| make(basis, rows), finish));
        Ok(())
    }

    pub(super) fn stage(
        &mut self,
        mut proposal: Proposal,
        draft: Draft,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let is_optional = matches!(proposal.cause, Cause::Publish | Cause::Rollback);
        if is_optional && draft.changes == 0 {
            let unchanged = self.describe(self.tip().record.position, false);
            self.stage_published(proposal.asker, unchanged, context);
            return Ok(());
        }
        let position = Position { version: proposal.version, digest: draft.content.digest() };
        if let Some(plan) = proposal.plan.take() {
            proposal.record.rollout = Some(Arc::new(self.start_rollout(plan, position.version, context)?));
        }
        let published = Published {
            rolling_out: proposal.record.live_rollout().is_some(),
            number: (proposal.cause == Cause::Message).then_some(proposal.record.last_message),
            restored: proposal.restored,
            ..self.describe(position, true)
        };
        let asker = proposal.asker;
        if proposal.answers_with_rollout {
            self.stage_reply(asker, Pending::Rollout);
        } else if proposal.cause == Cause::Recovery {
            let recovered = Recovered { channels: vec![published], refused: Vec::new() };
            self.stage_reply(asker, Ok(Reply::Recovered(recovered)).into());
        } else {
            self.stage_published(asker, published, context);
        }
        self.stage_version(proposal, position, draft, context);
        Ok(())
    }

    fn stage_version(&mut self, proposal: Proposal, position: Position, draft: Draft, context: &Context) {
        let (name, superseded) = (self.name.clone(), self.tip().version());
        let outcome = match proposal.cause {
            Cause::Deletion => None,
            // Whatever follows a version that is still rolling out takes it back.
            cause if cause == Cause::Rollback || self.tip().record.live_rollout().is_some() => {
                Some(self.outcome(superseded, true, context))
            }
            // Acks are cumulative, so the next version's would hide this one's failures.
            _ => (self.ledger.counts(self.target(superseded)).failed > 0)
                .then(|| self.outcome(superseded, false, context)),
        };
        let row = VersionRow {
            digest: position.digest,
            published_at: context.now.wall_ms(),
            author: proposal.author,
            message: proposal.message,
            cause: proposal.cause,
            changes: draft.changes,
            restored: proposal.restored,
            undo_bytes: draft.undo_bytes,
        };

        let pipeline = self.pipeline();
        let (staged, scope) = (&mut pipeline.staged, name.as_str());
        staged.batch.append(draft.batch);
        staged.batch.put(
            Table::Versions,
            scope,
            rows::number_key(position.version.get()),
            rows::encode(&row),
        );
        staged.versions.push(Entry::of(position.version, &row));
        if let Some(outcome) = outcome {
            staged.batch.put(
                Table::Outcomes,
                scope,
                rows::number_key(superseded.get()),
                rows::encode(&outcome),
            );
            staged.outcomes.push((superseded, outcome));
        }
        proposal.messages_gone.iter().for_each(|expiry| expiry.delete(scope, &mut staged.batch));
        proposal.messages_sent.iter().for_each(|expiry| expiry.write(scope, &mut staged.batch));
        staged.messages_gone.extend(proposal.messages_gone);
        staged.messages_sent.extend(proposal.messages_sent);

        let newest = Edition { content: draft.content, churn: pipeline.tip.newest.churn + draft.changes };
        pipeline.tip.before_rollout = Some(std::mem::replace(&mut pipeline.tip.newest, newest));
        self.stage_record(Record { position, ..proposal.record });
    }

    fn stage_published(&mut self, asker: Option<Asker>, published: Published, context: &Context) {
        if let Some(claim) = asker.and_then(|asker| asker.claim) {
            let (key, value) = self.receipts.stage(claim, published.clone(), context.now);
            let staged = &mut self.pipeline().staged;
            staged.batch.put(Table::Idempotency, published.channel.as_str(), key, value);
            staged.has_writes = true;
        }
        self.stage_reply(asker, Ok(Reply::Published(published)).into());
    }

    fn describe(&self, Position { version, digest }: Position, created: bool) -> Published {
        let channel = self.name.clone();
        Published { channel, version, digest, created, rolling_out: false, number: None, restored: None }
    }
}
