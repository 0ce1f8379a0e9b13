//! Recovering every diverged or locked channel for one call, a few channels at a time.

use std::collections::BTreeMap;

use deltafan_api::{Keep, Recovered, Unrecovered};
use deltafan_core::ChannelName;

use crate::machine::asking::{Reply, RequestId, Response};
use crate::machine::counting::gauges::Overview;
use crate::machine::counting::ledger::beyond;
use crate::machine::running::outbox::Outbox;

const CHANNELS_AT_ONCE: usize = 64;

#[derive(Debug)]
struct Recovery {
    author: String,
    keep: Keep,
    /// The last channel begun.
    after: Option<ChannelName>,
    under_way: usize,
    result: Recovered,
}

impl Recovery {
    fn next_channel<'a>(&self, overview: &'a Overview) -> Option<&'a ChannelName> {
        let waiting = if self.keep == Keep::Settings { overview.locked() } else { overview.diverged() };
        waiting.range::<ChannelName, _>(beyond(self.after.as_ref())).next()
    }
}

/// One channel's part of a call.
pub(crate) struct ChannelToRecover {
    pub(crate) channel: ChannelName,
    pub(crate) id: RequestId,
    pub(crate) author: String,
    pub(crate) keep: Keep,
}

#[derive(Debug, Default)]
pub(crate) struct Recoveries {
    calls: BTreeMap<RequestId, Recovery>,
}

impl Recoveries {
    pub(crate) fn start(&mut self, id: RequestId, author: String, keep: Keep) {
        let result = Recovered { channels: Vec::new(), refused: Vec::new() };
        self.calls.insert(id, Recovery { author, keep, after: None, under_way: 0, result });
    }

    /// The next channel to recover. This also responds to the calls that are done.
    pub(crate) fn next_channel(
        &mut self,
        overview: &Overview,
        outbox: &mut Outbox,
    ) -> Option<ChannelToRecover> {
        let is_done = |call: &Recovery| call.under_way == 0 && call.next_channel(overview).is_none();
        for (id, done) in self.calls.extract_if(.., |_, call| is_done(call)) {
            outbox.respond(id, Ok(Reply::new(done.result)));
        }
        for (&id, call) in &mut self.calls {
            if call.under_way < CHANNELS_AT_ONCE
                && let Some(channel) = call.next_channel(overview).cloned()
            {
                call.after = Some(channel.clone());
                call.under_way += 1;
                return Some(ChannelToRecover { channel, id, author: call.author.clone(), keep: call.keep });
            }
        }
        None
    }

    /// Takes a channel's response if it is a part of one of these calls, and else gives it back.
    pub(crate) fn take_part(
        &mut self,
        channel: &ChannelName,
        id: RequestId,
        response: Response,
    ) -> Option<Response> {
        let Some(recovery) = self.calls.get_mut(&id) else { return Some(response) };
        recovery.under_way -= 1;
        match response.and_then(Reply::into_body::<Recovered>) {
            Ok(part) => recovery.result.channels.extend(part.channels),
            Err(refusal) => recovery
                .result
                .refused
                .push(Unrecovered { channel: channel.clone(), message: refusal.message }),
        }
        None
    }
}
