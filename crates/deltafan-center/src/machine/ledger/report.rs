//! Entering a shard's report in the ledger.

use std::sync::Arc;

use deltafan_core::Version;
use deltafan_link::{Acked, ChannelReport, Rejected, Slots};

use super::{Address, Ledger, MemberId, Standing};
use crate::machine::Now;
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::relays::RelayId;

impl Channel {
    pub(crate) fn take_report(
        &mut self,
        relay: RelayId,
        shard: u32,
        mark: u64,
        mut report: ChannelReport,
        context: &mut Context,
    ) {
        let (address, newest, now) = (Address { relay, shard }, self.head.version(), context.now);
        if !report.announced.is_empty() {
            context.relays[relay].channels.insert(self.name.clone());
            // Any id can send an answer over HTTP, and one that is dropped must not add an edge.
            let heard = self.slots_with_a_say(&report);
            let joined = report.announced.into_iter();
            let joined = joined.filter(|it| it.online || it.labels.is_some() || heard.contains(it.slot));
            let joined: Vec<MemberId> =
                joined.filter_map(|it| self.ledger.join(&self.name, address, it, newest, context)).collect();
            self.place_in_waves(&joined, context);
            self.redelivery.watch(context);
        }
        for withdrawn in report.withdrawn {
            self.ledger.withdraw(&self.ledger.members_in(address, &withdrawn.slots), withdrawn.keep, now);
            self.redelivery.watch(context);
        }

        // A relay with another history uses the same numbers for other content.
        let shares_history = !self.followers.has_diverged(relay);
        let is_known = |version| shares_history && self.head.record.has_published(version);
        report.acked.retain(|acked| is_known(acked.version));
        report.rejected.retain(|rejected| is_known(rejected.version));
        let verifying = self.wave_verified_by(mark);
        for acked in &report.acked {
            let members = self.ledger.members_in(address, &acked.slots);
            context.totals.acks += members.len() as u64;
            self.ledger.ack(&members, acked, verifying.filter(|_| acked.version == newest), now);
        }
        for rejected in &report.rejected {
            let members = self.ledger.members_in(address, &rejected.slots);
            context.totals.nacks += members.len() as u64;
            self.ledger.nack(&members, rejected, now);
            // An edge may have come, rejected the version and gone within this one report.
            self.place_in_waves(&members, context);
        }
        for audited in report.audited {
            self.take_audited(address, audited, context);
        }

        self.ledger.excuse_try(&self.ledger.members_in(address, &report.receiving));
        for id in self.ledger.members_in(address, &report.superseded) {
            if let Some((member, _)) = self.ledger.member(id) {
                context.duplicates.note_takeover(&member.edge, &self.name, now.instant);
            }
        }
        self.ledger.leave(&self.name, address, &report.left, newest, context);
    }

    /// The slots that answer a published version, or an audit.
    fn slots_with_a_say(&self, report: &ChannelReport) -> Slots {
        let acked = report.acked.iter().map(|line| (line.version, &line.slots));
        let rejected = report.rejected.iter().map(|line| (line.version, &line.slots));
        let known = acked.chain(rejected).filter(|(version, _)| self.head.record.has_published(*version));
        let audited = report.audited.iter().map(|line| &line.slots);
        known.map(|(_, slots)| slots).chain(audited).fold(Slots::new(), |all, slots| all | slots)
    }
}

impl Ledger {
    /// `verifying` is the wave whose bake ended before these acks were heard, if any.
    fn ack(&mut self, members: &[MemberId], acked: &Acked, verifying: Option<u8>, now: Now) {
        let result: Option<Arc<str>> = acked.result.as_deref().map(Arc::from);
        let heard_at = now.wall_ms();
        let change = |standing: &mut Standing| {
            if standing.answers.ack(acked.version) && verifying.is_some() && standing.wave == verifying {
                standing.verified = true;
            }
        };
        self.shift(members, change, |member, before, after| {
            if after.answers.applied() != acked.version {
                return false;
            }
            let is_progress = before.answers.applied() != acked.version;
            if is_progress {
                (member.acked_at, member.quiet_since, member.tries) = (heard_at, now.instant, 0);
                if after.rejection().is_none() {
                    member.reason = None;
                }
            }
            // A repeated ack, as in a poll, need not repeat its result.
            let has_new_result = (is_progress || result.is_some()) && member.result != result;
            if has_new_result {
                member.result.clone_from(&result);
            }
            has_new_result
        });
    }

    fn nack(&mut self, members: &[MemberId], rejected: &Rejected, now: Now) {
        let reason = Some(Arc::from(rejected.reason.as_str()));
        let change = |standing: &mut Standing| standing.answers.nack(rejected.version);
        self.shift(members, change, |member, before, after| {
            if before.answers != after.answers {
                (member.quiet_since, member.tries) = (now.instant, 0);
            }
            if before.answers.applied() != after.answers.applied() {
                member.result = None;
            }
            let has_new_reason = after.answers.rejected() == rejected.version && member.reason != reason;
            if has_new_reason {
                member.reason.clone_from(&reason);
            }
            has_new_reason
        });
    }

    fn withdraw(&mut self, members: &[MemberId], keep: Version, now: Now) {
        let change = |standing: &mut Standing| {
            standing.verified &= standing.answers.applied() <= keep;
            standing.answers.withdraw_above(keep);
            standing.gave_up = standing.gave_up.min(keep);
        };
        self.shift(members, change, |member, before, after| {
            if before != after {
                (member.quiet_since, member.tries) = (now.instant, 0);
            }
            if before.answers.applied() != after.answers.applied() {
                member.result = None;
            }
            false
        });
    }
}
