//! Forgetting the edges that a caller names, one entry at a time.

use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Forgotten, Refusal};
use deltafan_core::ChannelName;

use super::{Next, SweepContext};
use crate::machine::asking::{Reply, RequestId, Response};
use crate::machine::counting::ledger::channel_ledgers::ChannelLedgers;
use crate::machine::counting::ledger::entries::departed::Cause;
use crate::machine::counting::ledger::entry::EntryId;
use crate::machine::counting::ledger::indexes::forgotten::{ForgottenEdge, TIME_TO_LEAVE};
use crate::machine::running::time::Now;

/// An edge that has just stopped may seem online for this long, until its relay has reported that.
const REPORT_DELAY: Duration = Duration::from_secs(3);
/// A relay ends a subscription that its token no longer allows within this time.
const DISMISSAL_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Stage {
    /// Nothing is forgotten while any of the edges is online. The first `checked` of them are known not to
    /// be.
    Checking { checked: usize, gives_up_at: Instant },
    /// The edges are removed from the end of the list. `mark` is `None` until the relays have been sent one.
    /// `after` is the last channel that is done for the present edge.
    Removing { mark: Option<u64>, after: Option<ChannelName> },
}

#[derive(Debug)]
pub(crate) struct Forgetting {
    caller: RequestId,
    whom: Vec<ForgottenEdge>,
    stage: Stage,
    /// An edge that is online and stays for longer than this is not forgotten.
    time_to_leave: Duration,
    /// Whether any of the edges had an entry. If none had, the caller is told that they are unknown.
    knows_some: bool,
    forgotten: u64,
}

impl Forgetting {
    /// Forgets edges at an operator's request. The request is refused if one of them is still online.
    pub(crate) fn of_the_absent(caller: RequestId, whom: Vec<ForgottenEdge>, now: Now) -> Self {
        let stage = Stage::Checking { checked: 0, gives_up_at: now.after(REPORT_DELAY) };
        Self { caller, whom, stage, time_to_leave: TIME_TO_LEAVE, knows_some: false, forgotten: 0 }
    }

    /// Forgets edges on channels that they may no longer follow. One that is still online goes as soon as its
    /// relay ends the subscription.
    pub(crate) fn of_the_dismissed(caller: RequestId, whom: Vec<ForgottenEdge>) -> Self {
        Self {
            caller,
            whom,
            stage: Stage::Removing { mark: None, after: None },
            time_to_leave: DISMISSAL_DELAY,
            knows_some: true,
            forgotten: 0,
        }
    }

    /// Works on one edge or entry.
    pub(crate) fn advance(&mut self, ledgers: &mut ChannelLedgers, context: &mut SweepContext) -> Next {
        match &mut self.stage {
            Stage::Checking { checked, gives_up_at } => {
                let Some(whom) = self.whom.get(*checked) else {
                    self.stage = Stage::Removing { mark: None, after: None };
                    return Next::GoesOn;
                };
                if !is_online(ledgers, whom) {
                    *checked += 1;
                    Next::GoesOn
                } else if context.now.instant < *gives_up_at {
                    Next::Waits
                } else {
                    Next::Ended
                }
            }
            Stage::Removing { mark, after } => {
                let Some(whom) = self.whom.last() else { return Next::Ended };
                let now = context.now;
                let mark = *mark
                    .get_or_insert_with(|| context.serials.send_mark(context.relays, context.outbox, now));
                if after.is_none() {
                    ledgers.indexes.forgotten.add(whom.clone(), mark, now.instant);
                }
                let Some((channel, id)) = next_entry(ledgers, whom, after.as_ref()) else {
                    self.forgotten += u64::from(after.take().is_some());
                    self.whom.pop();
                    return Next::GoesOn;
                };
                self.knows_some = true;
                let leaves_by = now.after(self.time_to_leave);
                let channel_context = context.for_channel(&channel);
                ledgers.edit(&channel, |ledger, indexes| {
                    if ledger.entries().get(id).is_some_and(|entry| entry.standing.is_online()) {
                        indexes.forgotten.shorten(whom, leaves_by);
                    } else {
                        ledger.remove(id, Cause::Left, indexes, &channel_context);
                    }
                });
                context.changed.push((channel.clone(), vec![id]));
                *after = Some(channel);
                Next::GoesOn
            }
        }
    }

    pub(crate) fn into_response(self) -> (RequestId, Response) {
        let response = match self.stage {
            Stage::Checking { checked, .. } => {
                let edge = &self.whom[checked].edge;
                let message = format!(
                    "edge {edge} is online; stop it first, or name a channel that it has left (--channel)"
                );
                Err(Refusal::new(ErrorCode::Conflict, message))
            }
            Stage::Removing { .. } if self.knows_some => {
                tracing::info!(edges = self.forgotten, on_request = true, "forgot edges");
                Ok(Reply::new(Forgotten { edges: self.forgotten }))
            }
            Stage::Removing { .. } => {
                Err(Refusal::new(ErrorCode::NotFound, "the center knows none of these edges"))
            }
        };
        (self.caller, response)
    }
}

fn is_online(ledgers: &ChannelLedgers, whom: &ForgottenEdge) -> bool {
    if whom.channel.is_none() {
        return ledgers.indexes.directory.get(&whom.edge).is_some_and(|edge| edge.is_online());
    }
    let entry =
        next_entry(ledgers, whom, None).and_then(|(channel, id)| ledgers.get(&channel)?.entries().get(id));
    entry.is_some_and(|entry| entry.standing.is_online())
}

fn next_entry(
    ledgers: &ChannelLedgers,
    whom: &ForgottenEdge,
    after: Option<&ChannelName>,
) -> Option<(ChannelName, EntryId)> {
    let directory = &ledgers.indexes.directory;
    match &whom.channel {
        None => directory.get(&whom.edge)?.next_entry(after).map(|(channel, id)| (channel.clone(), id)),
        Some(_) if after.is_some() => None,
        Some(channel) => Some((channel.clone(), directory.entry_of(&whom.edge, channel)?)),
    }
}
