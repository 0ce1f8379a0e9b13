//! When the fleet holds what the center's history lacks, and how an operator ends that.

use std::time::{Duration, Instant};

use deltafan_api::{Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, Keep, Refusal};
use deltafan_core::cursor::{LAST_KEY, message_number};
use deltafan_core::{Change, Content, Position, SignedPosition, SigningKey, Version};
use deltafan_link::Down;

use super::draft::Basis;
use super::messages::{Expiry, set_last};
use super::proposal::version_after;
use super::{Asker, Channel, Proposal, Task};
use crate::machine::RequestId;
use crate::machine::context::Context;
use crate::machine::relays::RelayId;

/// Far enough to pass whatever an edge that is still away may hold.
const JUMP: u64 = 1_000_000_000;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// A recovery that waits for a relay's content.
pub(super) struct Fetch {
    id: RequestId,
    author: String,
    relay: RelayId,
    pub(super) deadline: Instant,
}

impl Channel {
    /// Refuses publishes from now on. A chore stores the fact.
    pub(crate) fn diverge(&mut self, foreign: Version) {
        self.foreign = self.foreign.max(Some(foreign));
    }

    pub(crate) fn is_signed_by_center(&self, position: &SignedPosition, context: &Context) -> bool {
        let keys: Vec<_> = context.signing_keys.iter().map(SigningKey::update_key).collect();
        position.is_vouched_for(&self.name, &keys)
    }

    pub(crate) fn recover(
        &mut self,
        id: RequestId,
        author: &str,
        keep: Keep,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        self.check_diverged()?;
        let (name, author) = (&self.name, author.to_owned());
        if self.fetch.is_some() {
            return Err(Refusal::new(
                ErrorCode::Conflict,
                format!("a recovery of {name} is under way already"),
            ));
        }
        if keep == Keep::Center {
            return self.enqueue(Task::Recover { id, author, fleet: None });
        }
        let Some(relay) = self.followers.furthest_diverged() else {
            let message = format!(
                "no connected relay holds the fleet's content of {name}; start one that does, \
                 or keep the center's and publish the content again"
            );
            return Err(Refusal::new(ErrorCode::Conflict, message));
        };
        context.send(relay, Down::Fetch(name.clone()));
        self.fetch = Some(Box::new(Fetch { id, author, relay, deadline: context.now.after(FETCH_TIMEOUT) }));
        Ok(())
    }

    pub(crate) fn fetched(
        &mut self,
        relay: RelayId,
        signed: SignedPosition,
        changes: Vec<Change>,
        context: &mut Context,
    ) {
        let Some(fetch) = self.fetch.take_if(|fetch| fetch.relay == relay) else { return };
        let Fetch { id, author, .. } = *fetch;
        let queued = if self.is_signed_by_center(&signed, context) {
            self.enqueue(Task::Recover { id, author, fleet: Some((signed.position, changes)) })
        } else {
            Err(bad_fetch("is not signed by this center"))
        };
        if let Err(refusal) = queued {
            context.reply_for(&self.name, id, Err(refusal));
        }
    }

    pub(super) fn expire_fetch(&mut self, context: &mut Context) {
        let is_hopeless = |fetch: &mut Box<Fetch>| {
            fetch.deadline <= context.now.instant || !self.followers.has_diverged(fetch.relay)
        };
        if let Some(fetch) = self.fetch.take_if(is_hopeless) {
            context.reply_for(&self.name, fetch.id, Err(bad_fetch("did not arrive")));
        }
    }

    pub(super) fn begin_recovery(
        &mut self,
        asker: Asker,
        author: String,
        fleet: Option<(Position, Vec<Change>)>,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (foreign, newest) = (self.check_diverged()?, self.head.version());
        let mut proposal = self.propose(Some(asker), author, Cause::Recovery)?;
        let fetched = fleet.as_ref().map_or(Version::ZERO, |(position, _)| position.version);
        proposal.version = version_after(newest.max(foreign).max(fetched), JUMP)?;
        proposal.message =
            Some(format!("kept the {}'s content", if fleet.is_some() { "fleet" } else { "center" }));
        proposal.record.diverged = None;
        proposal.record.jumps.push((newest, proposal.version));
        proposal.record.rollout = self.rollout_overtaken_by(proposal.version, context);
        match fleet {
            Some((position, changes)) => self.keep_fleet(proposal, position, changes, context),
            None => self.keep_center(proposal, context),
        }
    }

    fn keep_center(&mut self, mut proposal: Proposal, context: &mut Context) -> Result<(), Refusal> {
        let record = &mut proposal.record;
        if record.kind.is_none() {
            // To the center it does not exist, so the fleet is told that it is deleted.
            record.erased_below = proposal.version;
        }
        if record.kind != Some(ChannelKind::State) {
            // Edges' cursors may be past the center's numbers, and would skip new messages in silence.
            record.last_message += JUMP;
        }
        let last = (record.kind == Some(ChannelKind::Messages)).then(|| set_last(record.last_message));
        let kept = self.head.stable().content.clone();
        self.draft(proposal, false, None, move |basis, _| Ok(basis.draft(kept.apply(last))), context)
    }

    fn keep_fleet(
        &mut self,
        mut proposal: Proposal,
        position: Position,
        changes: Vec<Change>,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let record = &mut proposal.record;
        let fleet_last = last_message_in(&changes).filter(|_| record.kind != Some(ChannelKind::State));
        record.kind = Some(if fleet_last.is_some() { ChannelKind::Messages } else { ChannelKind::State });
        record.last_message = record.last_message.max(fleet_last.unwrap_or(0));
        let last = fleet_last.map(|_| set_last(record.last_message));
        proposal.messages_gone = self.expiries.iter().collect();
        if last.is_some() {
            // Relays do not know when messages expire, so each gets a whole life again.
            let at = context.now.wall_ms().after(DEFAULT_MESSAGE_TTL);
            let numbers = changes.iter().filter_map(|change| message_number(&change.key));
            proposal.messages_sent = numbers.map(|number| Expiry { at, number }).collect();
        }
        let make = move |basis: Basis, _| {
            let content = Content::from_changes(changes);
            if content.digest() != position.digest {
                return Err(bad_fetch("does not match its digest"));
            }
            Ok(basis.draft(content.apply(last)))
        };
        self.draft(proposal, false, None, make, context)
    }

    /// Follows a recovery that has become durable.
    pub(super) fn leave_divergence(&mut self, context: &mut Context) {
        self.foreign = self.foreign.filter(|foreign| *foreign >= self.head.record.recovered_at());
        self.restart_diverged_followers(context);
    }

    fn check_diverged(&self) -> Result<Version, Refusal> {
        let message = || format!("{} has not diverged, so there is nothing to recover", self.name);
        self.foreign.ok_or_else(|| Refusal::new(ErrorCode::Conflict, message()))
    }
}

/// The newest message's number, if `changes` are the content of a message channel.
fn last_message_in(changes: &[Change]) -> Option<u64> {
    let mut others = changes.iter().filter(|change| message_number(&change.key).is_none());
    let last = others.next().filter(|only| only.key.as_str() == LAST_KEY && others.next().is_none())?;
    str::from_utf8(last.value.as_deref()?).ok()?.parse().ok().filter(|number| *number <= Version::MAX.get())
}

fn bad_fetch(fault: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!("the relay's content {fault}; nothing was changed, so try again"),
    )
}
