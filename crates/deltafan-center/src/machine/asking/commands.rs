//! The requests that act on edges, on the ledger or on many channels.

use deltafan_api::{
    Audit, AuditRequest, ErrorCode, ForgetRequest, Forgotten, RecoverRequest, Recovered, Refusal, Retried,
    RetryQuery,
};
use deltafan_core::{ChannelName, EdgeId};

use super::read::ChannelNeed;
use super::reply::{ReplyBody, ShownEdges};
use super::request::{LedgerNeed, Needs, Quota, Request};

impl Request<Retried> {
    /// Has the online edges that failed a channel's newest version try it again.
    pub fn retry(name: ChannelName, query: RetryQuery) -> Self {
        let needs = Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed };
        Self::starting(needs, move |id, channels, context| {
            channels.edit(&name, context, |channel, _| {
                ChannelNeed::Exists.check(channel)?;
                channel.start_retry(id, &query);
                Ok(())
            })
        })
    }
}

impl ReplyBody for Retried {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Request<Audit> {
    /// Asks every online edge of a channel what it holds, and waits for their reports.
    pub fn audit(name: ChannelName, request: AuditRequest) -> Self {
        let needs = Needs { quota: Quota::Waits, ledger: LedgerNeed::Needed };
        Self::starting(needs, move |id, channels, context| {
            channels.edit(&name, context, |channel, context| {
                ChannelNeed::Exists.check(channel)?;
                channel.start_audit(id, &request, context);
                Ok(())
            })
        })
    }
}

impl ReplyBody for Audit {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Request<Forgotten> {
    /// Removes edges, or a relay with its edges, from the ledger.
    pub fn forget(request: ForgetRequest) -> Self {
        let needs = Needs { quota: Quota::Writes, ledger: LedgerNeed::Needed };
        Self::starting(needs, move |id, _, context| {
            let is_for_all_channels = request.channel.is_none();
            if is_for_all_channels {
                for edge in &request.edges {
                    context.lockouts.remove(edge);
                }
            }
            context.ledger.forget(id, request, &mut context.relays, context.now)
        })
    }

    /// Forgets an edge on channels that its token no longer covers.
    pub fn dismiss(edge: EdgeId, lost_channels: Vec<ChannelName>) -> Self {
        let needs = Needs { quota: Quota::Writes, ledger: LedgerNeed::Needed };
        Self::starting(needs, move |id, _, context| {
            context.ledger.dismiss(id, &edge, lost_channels);
            Ok(())
        })
    }
}

impl ReplyBody for Forgotten {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Request<Recovered> {
    /// Ends the divergence or the lock of one channel, or of every channel that has one.
    pub fn recover(author: String, request: RecoverRequest) -> Self {
        let needs = Needs { quota: Quota::Writes, ledger: LedgerNeed::Needed };
        let RecoverRequest { channel, all, keep } = request;
        Self::starting(needs, move |id, channels, context| match channel {
            Some(name) if !all => {
                channels.edit(&name, context, |channel, context| channel.recover(id, author, keep, context))
            }
            None if all => {
                context.recoveries.start(id, author, keep);
                Ok(())
            }
            _ => Err(Refusal::new(ErrorCode::BadRequest, "give either \"channel\" or \"all\":true")),
        })
    }
}

impl ReplyBody for Recovered {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}
