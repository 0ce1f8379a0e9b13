//! Having the edges that failed the newest version try it again.

use deltafan_api::{EdgeState, Retried};
use deltafan_core::{ChannelName, Version};
use deltafan_link::Down;

use crate::machine::asking::{Reply, RequestId};
use crate::machine::counting::ledger::{ChannelLedger, Entry, Pass, Selection, Standing, Target, withdraw};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;

/// One caller's retry, which goes over the edges a slice at a time.
#[derive(Debug)]
pub(crate) struct Retry {
    caller: RequestId,
    selection: Selection,
    pass: Pass,
    reply: Retried,
}

impl Retry {
    pub(crate) fn new(
        caller: RequestId,
        channel: ChannelName,
        version: Version,
        selection: Selection,
    ) -> Self {
        let reply = Retried { channel, version, retried: 0, unreachable: 0 };
        Self { caller, selection, pass: Pass::start(), reply }
    }

    /// Does one slice. Returns false once the caller has been sent its reply.
    pub(crate) fn advance(
        &mut self,
        channel_ledger: &mut ChannelLedger,
        slice: usize,
        outbox: &mut Outbox,
        now: Now,
    ) -> bool {
        let Retried { channel, version, retried, unreachable } = &mut self.reply;
        let target = Target { version: *version, ..Target::default() };
        let has_failed = |standing: &Standing| standing.state(target) == EdgeState::Failed;
        let failed = channel_ledger.entries().step(&mut self.pass, slice, has_failed);
        let is_selected = |entry: &Entry| self.selection.has(entry.edge(), entry.labels());
        let (online, away): (Vec<_>, _) = failed
            .iter()
            .filter_map(|id| channel_ledger.entries().get(*id))
            .filter(is_selected)
            .partition(|entry| entry.standing.is_online());
        *retried += online.len() as u64;
        *unreachable += away.len() as u64;

        // Withdrawing the nacks makes these edges pending, so that a wait does not end on what they said before.
        let ids: Vec<_> = online.iter().map(|entry| entry.id).collect();
        let keep = version.previous();
        withdraw(channel_ledger.entries_mut(), &ids, keep, now);
        for (shard, slots) in channel_ledger.slots_of(&ids) {
            outbox
                .send(shard.link, Down::Retry { channel: channel.clone(), shard: shard.number, slots, keep });
        }
        if !self.pass.is_running() {
            tracing::info!(%channel, %version, edges = *retried, "edges are to try a version again");
            outbox.respond(self.caller, Ok(Reply::new(self.reply.clone())));
        }
        self.pass.is_running()
    }
}
