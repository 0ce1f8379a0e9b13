//! Publishing keys, and the guards that can refuse it.

use std::collections::HashSet;

use bytesize::ByteSize;
use deltafan_api::{Cause, ChannelKind, DryRun, ErrorCode, Plan, PublishRequest, Refusal};
use deltafan_core::{Change, Content, Version, limits};

use super::diff::Comparison;
use super::draft::{Basis, is_light};
use super::proposal::version_after;
use super::{Asker, Channel, Record};
use crate::machine::context::Context;
use crate::machine::{Job, Reply, RequestId, Settings};

/// How much of a key an error repeats.
const QUOTED_KEY_BYTES: usize = 80;

impl Channel {
    pub(super) fn begin_publish(
        &mut self,
        asker: Asker,
        author: String,
        mut request: PublishRequest,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let plan = self.admit_publish(&self.tip().record, &request)?;
        let mut proposal =
            self.propose(Some(asker), author, Cause::Publish)?.with_note(request.message.take())?;
        proposal.plan = plan;
        proposal.record.kind = Some(ChannelKind::State);

        let is_light = !request.replace && is_light(&self.tip().newest.content, &request.changes);
        let (size_guard, settings) = (proposal.record.size_guard, context.settings.clone());
        let make = move |basis: Basis, _| {
            let (content, changes) = apply(&basis.content, request, size_guard, &settings)?;
            Ok(basis.draft_with(content, changes))
        };
        self.draft(proposal, is_light, None, make, context)
    }

    pub(crate) fn dry_run_job(
        &self,
        id: RequestId,
        request: PublishRequest,
        context: &Context,
    ) -> Result<Job, Refusal> {
        let plan = self.admit_publish(&self.head.record, &request)?;
        let from = self.head.version();
        let next = version_after(from, 1)?;
        let waves = plan.map_or(Ok(Vec::new()), |plan| self.forecast(&plan, next, context));
        let edges = |online: bool| {
            self.ledger.cohorts().filter(|(it, _)| it.is_online() == online).map(|it| it.1).sum()
        };
        let (online, offline) = (edges(true), edges(false));

        let (channel, old) = (self.name.clone(), self.head.newest.content.clone());
        let (size_guard, settings) = (self.head.record.size_guard, context.settings.clone());
        Ok(Job::answering(id, None, move |_| {
            let (new, changes) = apply(&old, request, size_guard, &settings)?;
            let (to, waves) = if changes.is_empty() { (from, Vec::new()) } else { (next, waves?) };
            let diff = Comparison { channel, from, to, old, changes }.page(None, None, true);
            Ok(Reply::DryRun(DryRun { digest: new.digest(), diff, online, offline, waves }))
        }))
    }

    /// Checks what needs no look at the content. Returns the plan that applies, if any.
    fn admit_publish(&self, record: &Record, request: &PublishRequest) -> Result<Option<Plan>, Refusal> {
        if let Some(plan) = &request.rollout {
            plan.validate().map_err(|error| Refusal::new(ErrorCode::BadPlan, error.to_string()))?;
            if request.now {
                return Err(Refusal::new(ErrorCode::BadRequest, "give \"rollout\" or \"now\", not both"));
            }
        }
        self.check_writable(record, Some(ChannelKind::State))?;
        self.check_version(record, request.if_version)?;
        let policy = record.policy.as_deref().filter(|_| !request.now);
        Ok(request.rollout.as_ref().or(policy).cloned())
    }

    /// Refuses a new version of the wrong kind, or one that a divergence or a rollout stands in the way of.
    pub(super) fn check_writable(&self, record: &Record, kind: Option<ChannelKind>) -> Result<(), Refusal> {
        let name = &self.name;
        if let Some(version) = self.foreign {
            let message = format!(
                "the fleet holds a version {version} of {name} that the center's history lacks, as after a restore; \
                 run `deltafan recover {name}` with `--keep fleet` or `--keep center`"
            );
            return Err(Refusal::new(ErrorCode::Diverged, message));
        }
        if let Some(rollout) = record.live_rollout() {
            let message = format!(
                "version {} of {name} is still rolling out; wait for it, or run `deltafan rollout abort {name}`",
                rollout.version
            );
            return Err(Refusal::new(ErrorCode::RolloutInProgress, message));
        }
        match (record.kind, kind) {
            (Some(ChannelKind::Messages), Some(ChannelKind::State)) => Err(self.takes_only_messages()),
            (Some(ChannelKind::State), Some(ChannelKind::Messages)) => {
                let message =
                    format!("{name} holds keys and takes no messages; send them to another channel");
                Err(Refusal::new(ErrorCode::WrongKind, message))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn takes_only_messages(&self) -> Refusal {
        let message =
            format!("{} is a message channel: it takes no other write, rollback or rollout", self.name);
        Refusal::new(ErrorCode::WrongKind, message)
    }

    pub(super) fn check_version(&self, record: &Record, if_version: Option<Version>) -> Result<(), Refusal> {
        let newest = record.position.version;
        match if_version {
            // A deleted channel is new again, though its versions go on.
            Some(wanted) if wanted != newest && !(wanted.is_zero() && record.is_deleted()) => {
                let message =
                    format!("if_version is {wanted}, but the newest version of {} is {newest}", self.name);
                Err(Refusal::new(ErrorCode::VersionConflict, message))
            }
            _ => Ok(()),
        }
    }
}

/// The content after `request`, and its net difference from `old`.
fn apply(
    old: &Content,
    request: PublishRequest,
    size_guard: Option<f64>,
    settings: &Settings,
) -> Result<(Content, Vec<Change>), Refusal> {
    check_changes(&request.changes, settings)?;
    let mut new =
        if request.replace { Content::from_changes(request.changes) } else { old.apply(request.changes) };
    let changes = old.diff(&new);
    if request.replace && changes.len() < new.len() {
        // Rebuilt on the old content, so that the two share what did not change.
        new = old.apply(changes.iter().cloned());
    }

    let removed = changes.iter().filter(|change| change.value.is_none()).count();
    if (request.replace || request.refuse_mass_delete)
        && !request.allow_mass_delete
        && removed * 2 > old.len()
    {
        let message = format!(
            "this would remove {removed} of the channel's {} keys; \
             if that is meant, set allow_mass_delete (--allow-mass-delete)",
            old.len()
        );
        return Err(Refusal::new(ErrorCode::MassDelete, message));
    }
    check_room(old, &new, settings)?;
    let (old_bytes, new_bytes) = (old.value_bytes(), new.value_bytes());
    if let Some(factor) = size_guard
        && !request.allow_growth
        && old_bytes > 0
        && new_bytes as f64 > old_bytes as f64 * factor
    {
        let message = format!(
            "this would grow the channel from {old_bytes} to {new_bytes} bytes, past its size guard of {factor} \
             times; if that is meant, set allow_growth (--allow-growth)"
        );
        return Err(Refusal::new(ErrorCode::SizeGuard, message));
    }
    Ok((new, changes))
}

fn check_changes(changes: &[Change], settings: &Settings) -> Result<(), Refusal> {
    let size_bytes = changes.iter().map(Change::size_bytes).sum();
    check_size("the publish", size_bytes, settings.max_publish_bytes)?;
    check_key_count(changes.iter().filter(|change| change.value.is_some()).count(), settings)?;
    let mut seen = HashSet::with_capacity(changes.len());
    for change in changes {
        let key = change.key.as_str();
        let quoted = limits::cut(key, QUOTED_KEY_BYTES);
        check_size(format_args!("the key {quoted:?}"), key.len(), settings.max_key_bytes)?;
        let value_bytes = change.size_bytes() - key.len();
        check_size(format_args!("the value of {quoted:?}"), value_bytes, settings.max_value_bytes)?;
        if !seen.insert(key) {
            return Err(Refusal::new(ErrorCode::BadRequest, format!("the key {quoted:?} is changed twice")));
        }
    }
    Ok(())
}

pub(super) fn check_size(what: impl std::fmt::Display, bytes: usize, limit: usize) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("{what} has {bytes} bytes, and the limit is {limit} ({})", ByteSize(limit as u64));
    Err(Refusal::new(ErrorCode::TooLarge, message))
}

fn check_key_count(keys: usize, settings: &Settings) -> Result<(), Refusal> {
    if keys <= settings.max_channel_keys {
        return Ok(());
    }
    let message =
        format!("the channel would hold {keys} keys, and the limit is {}", settings.max_channel_keys);
    Err(Refusal::new(ErrorCode::ChannelFull, message))
}

/// Refuses growth past a channel's limits. One that is past a lowered limit may still shrink.
pub(super) fn check_room(old: &Content, new: &Content, settings: &Settings) -> Result<(), Refusal> {
    if new.len() > old.len() {
        check_key_count(new.len(), settings)?;
    }
    let (bytes, limit) = (new.size_bytes(), settings.max_channel_bytes);
    if bytes > limit && bytes > old.size_bytes() {
        let message = format!(
            "the channel would hold {bytes} bytes, and the limit is {limit} ({})",
            ByteSize(limit as u64)
        );
        return Err(Refusal::new(ErrorCode::ChannelFull, message));
    }
    Ok(())
}
