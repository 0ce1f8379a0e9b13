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

#[derive(Debug, Default)]
pub(crate) struct Recoveries(BTreeMap<RequestId, Recovery>);

impl Recoveries {
    pub(crate) fn start(&mut self, id: RequestId, author: String, keep: Keep) {
        let result = Recovered { channels: Vec::new(), refused: Vec::new() };
        self.0.insert(id, Recovery { author, keep, after: None, under_way: 0, result });
    }

    /// The next channel to recover, with its call, author and choice. This also ends the calls that are done.
    pub(crate) fn next_channel(
        &mut self,
        overview: &Overview,
        outbox: &mut Outbox,
    ) -> Option<(ChannelName, RequestId, String, Keep)> {
        let next = |it: &Recovery| {
            let waiting = if it.keep == Keep::Settings { overview.locked() } else { overview.diverged() };
            waiting.range::<ChannelName, _>(beyond(it.after.as_ref())).next().cloned()
        };
        for (id, done) in self.0.extract_if(.., |_, it| it.under_way == 0 && next(it).is_none()) {
            outbox.respond(id, Ok(Reply::new(done.result)));
        }
        self.0.iter_mut().filter(|(_, it)| it.under_way < CHANNELS_AT_ONCE).find_map(|(id, it)| {
            let channel = next(it)?;
            (it.after, it.under_way) = (Some(channel.clone()), it.under_way + 1);
            Some((channel, *id, it.author.clone(), it.keep))
        })
    }

    /// Takes a channel's response if it is a part of one of these calls, and else gives it back.
    pub(crate) fn take_part(
        &mut self,
        channel: &ChannelName,
        id: RequestId,
        response: Response,
    ) -> Option<Response> {
        let Some(recovery) = self.0.get_mut(&id) else { return Some(response) };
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
