//! A channel's ledger, edge by edge.

use deltafan_api::{EdgeChannel, EdgeList, EdgeRow, EdgeState, EdgesQuery, Refusal};

use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::ledger::{Member, Standing, Target};
use crate::machine::listing::page_of_unsorted;
use crate::machine::time::WallMs;

impl Channel {
    pub(crate) fn list_edges(&self, query: &EdgesQuery, context: &Context) -> Result<EdgeList, Refusal> {
        let target = self.target(self.known_version(query.version)?);
        let wanted = self.ledger.members().filter(|(_, member, standing)| {
            query.state.is_none_or(|state| standing.state(target) == state)
                && query.region.as_ref().is_none_or(|region| context.relays[standing.relay].region == *region)
                && query.after.as_ref() < Some(&member.edge)
        });
        let (listed, next) = page_of_unsorted(wanted, query.limit, |(_, member, _)| &member.edge);
        let describe = |(_, member, standing): (_, &Member, &Standing)| EdgeRow {
            edge: member.edge.clone(),
            region: context.relays[standing.relay].region.clone(),
            relay: context.relays[standing.relay].name.clone(),
            labels: member.labels.clone(),
            state: standing.state(target),
            applied_version: standing.answers.applied(),
            reason: member.reason(standing, target).map(str::to_owned),
            result: member.result.as_deref().map(str::to_owned),
            dispatched_at: self.dispatched_at(member, standing, target).map(Into::into),
            acked_at: member.acked_at().map(Into::into),
            duplicate: context.duplicates.includes(&member.edge, context.now.instant),
        };
        Ok(EdgeList { edges: listed.into_iter().map(describe).collect(), next })
    }

    pub(crate) fn describe_membership(&self, member: &Member, standing: &Standing) -> EdgeChannel {
        let (target, applied) = (self.newest_target(), standing.answers.applied());
        EdgeChannel {
            channel: self.name.clone(),
            version: self.head.version(),
            state: standing.state(target),
            applied_version: applied,
            applied_digest: self.history.entry(applied).map(|entry| entry.position.digest),
            reason: member.reason(standing, target).map(str::to_owned),
            result: member.result.as_deref().map(str::to_owned),
            acked_at: member.acked_at().map(Into::into),
        }
    }

    /// The latest of the publish, the opening of the edge's wave, and its coming online for it.
    fn dispatched_at(&self, member: &Member, standing: &Standing, target: Target) -> Option<WallMs> {
        let published_at =
            self.history.published_at(target.version).filter(|_| standing.is_expected(target))?;
        let rollout = self.head.record.live_rollout().filter(|_| target.rolling_out);
        let admitted_at = rollout.zip(standing.wave).and_then(|(rollout, wave)| rollout.opened_at(wave));
        let came_before_ack =
            standing.state(target) != EdgeState::Acked || Some(member.seen_at) <= member.acked_at();
        let came_at = (standing.is_online() && came_before_ack).then_some(member.seen_at);
        Some(published_at).max(admitted_at).max(came_at)
    }
}
