//! A sweep that goes over the entries of many channels.

use std::collections::BTreeSet;

use deltafan_api::Forgotten;
use deltafan_core::ChannelName;

use super::ageing::age;
use super::{Budget, Next, SweepContext};
use crate::machine::asking::{Reply, RequestId, Response};
use crate::machine::counting::ledger::channel_ledger::ChannelLedger;
use crate::machine::counting::ledger::channel_ledgers::ChannelLedgers;
use crate::machine::counting::ledger::channel_log::ChannelContext;
use crate::machine::counting::ledger::entries::Pass;
use crate::machine::counting::ledger::entries::departed::Cause;
use crate::machine::counting::ledger::entry::EntryId;
use crate::machine::counting::ledger::indexes::Indexes;
use crate::machine::counting::ledger::reports::erasure::Erased;
use crate::machine::counting::ledger::standing::{Contact, Standing};
use crate::machine::delivering::relays::{RelayId, Relays};
use crate::new_event::{NewEvent, counted};

#[derive(Debug)]
pub(crate) enum Purpose {
    /// The relay is back and has announced all its edges, so those that are still lost have left it.
    Depart(RelayId),
    /// Applies the timer of ephemeral edges.
    AgeEphemeral,
    /// Applies the timer of the other edges. It also forgets those of `relays` that no entry names any more.
    Age { relays: BTreeSet<RelayId> },
    /// Forgets a relay, and the edges that were last seen behind it.
    ForgetRelay { relay: RelayId, caller: RequestId },
    /// Removes the texts about erased versions and messages.
    Erase,
}

impl Purpose {
    /// Whether the sweep is for an entry with this standing. It looks only at the standing's class, so that
    /// most channels can be skipped without visiting their entries.
    fn wants(&self, standing: &Standing) -> bool {
        match self {
            Self::Depart(relay) => standing.lost_relays().any(|lost| lost == *relay),
            Self::AgeEphemeral => standing.is_ephemeral() && !standing.is_online(),
            Self::Age { .. } => !standing.is_ephemeral() && !standing.is_online(),
            Self::ForgetRelay { relay, .. } => standing.names(*relay),
            Self::Erase => true,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Visit {
    purpose: Purpose,
    /// The channels that are still to be visited. `None` stands for all whose names sort after `channel`.
    only: Option<BTreeSet<ChannelName>>,
    channel: Option<ChannelName>,
    pass: Pass,
    /// How many edges have lost their last entry to this sweep.
    forgotten: u64,
    has_erased: bool,
}

impl Visit {
    pub(crate) fn new(purpose: Purpose, only: Option<BTreeSet<ChannelName>>) -> Self {
        Self { purpose, only, channel: None, pass: Pass::default(), forgotten: 0, has_erased: false }
    }

    pub(crate) fn has_erased(&self) -> bool {
        self.has_erased
    }

    /// Works on one slice of one channel.
    pub(crate) fn advance(
        &mut self,
        ledgers: &mut ChannelLedgers,
        budget: &mut Budget,
        context: &mut SweepContext,
    ) -> Next {
        if let Purpose::Depart(relay) = self.purpose
            && !self.follow_return(relay, &mut ledgers.indexes, context.relays)
        {
            return Next::Ended;
        }
        if !self.pass.is_running() {
            self.channel = match &mut self.only {
                Some(channels) => channels.pop_first(),
                None => ledgers.channel_after(self.channel.as_ref()).cloned(),
            };
            self.pass = Pass::start();
        }
        let Some(channel) = self.channel.clone() else { return Next::Ended };
        let channel_context = context.for_channel(&channel);
        let has_nothing_to_erase =
            matches!(self.purpose, Purpose::Erase) && channel_context.log.erased() == Erased::default();
        let entries = ledgers.get(&channel).map(ChannelLedger::entries);
        match entries.filter(|it| !has_nothing_to_erase && it.has_any(|it| self.purpose.wants(it))) {
            Some(entries) => {
                let ids = entries.step(&mut self.pass, budget.left().max(1), |it| self.purpose.wants(it));
                budget.spend(if self.pass.is_running() { usize::MAX } else { entries.len() });
                let act = |ledger: &mut ChannelLedger, indexes: &mut Indexes| {
                    self.act(ledger, &ids, context.relays, indexes, &channel_context)
                };
                let removed = ledgers.edit(&channel, act);
                if !ids.is_empty() {
                    context.changed.push((channel.clone(), removed));
                }
            }
            None => self.pass = Pass::default(),
        }
        if !self.pass.is_running() {
            self.end_channel(&channel, ledgers);
        }
        Next::GoesOn
    }

    /// Finishes the sweep. Returns the response, if a caller waits for one.
    pub(crate) fn end(
        self,
        ledgers: &mut ChannelLedgers,
        context: &mut SweepContext,
    ) -> Option<(RequestId, Response)> {
        let edges = self.forgotten;
        match self.purpose {
            Purpose::Depart(_) | Purpose::AgeEphemeral | Purpose::Erase => None,
            Purpose::Age { relays } => {
                // A relay that has come back during the sweep is kept, because it may have edges in the
                // channels that were visited first.
                let still_away = context.relays.away_for(context.settings.forget_after, context.now);
                for relay in still_away.into_iter().filter(|relay| relays.contains(relay)) {
                    ledgers.indexes.lost.remove(&relay);
                    context.relays.forget(relay);
                }
                if edges > 0 {
                    tracing::info!(edges, on_request = false, "forgot edges");
                    let deed = format!("forgot {}, after --forget-after", counted(edges, "edge"));
                    context.outbox.record(NewEvent::new("edges.forgotten", deed).with("forgotten", edges));
                }
                None
            }
            Purpose::ForgetRelay { relay, caller } => {
                ledgers.indexes.lost.remove(&relay);
                context.relays.forget(relay);
                tracing::info!(edges, on_request = true, "forgot edges");
                Some((caller, Ok(Reply::new(Forgotten { edges }))))
            }
        }
    }

    /// Returns whether the relay is still back. If so, the sweep takes from the index the channels in which
    /// the relay has lost entries. If the relay is lost again, the sweep gives back those that it has not
    /// finished.
    fn follow_return(&mut self, relay: RelayId, indexes: &mut Indexes, relays: &Relays) -> bool {
        let is_back = relays.has_announced_all(relay);
        if is_back {
            self.only.get_or_insert_with(|| indexes.lost.remove(&relay).unwrap_or_default());
        } else if let Some(channels) = self.only.take() {
            indexes.lost.entry(relay).or_default().extend(channels.into_iter().chain(self.channel.take()));
        }
        is_back
    }

    /// Returns the entries that it has removed.
    fn act(
        &mut self,
        ledger: &mut ChannelLedger,
        ids: &[EntryId],
        relays: &Relays,
        indexes: &mut Indexes,
        context: &ChannelContext,
    ) -> Vec<EntryId> {
        match self.purpose {
            Purpose::Depart(relay) => {
                for &id in ids {
                    ledger.note_contact(id, relay, Contact::Offline, indexes, context);
                }
                ledger.remove_leavers(ids, indexes, context)
            }
            Purpose::AgeEphemeral | Purpose::Age { .. } => {
                let mut removed = ledger.remove_leavers(ids, indexes, context);
                for &id in ids {
                    if let Some(removal) = age(ledger, id, relays, indexes, context) {
                        self.forgotten += u64::from(removal.was_last_of_its_edge);
                        removed.push(id);
                    }
                }
                removed
            }
            Purpose::ForgetRelay { relay, .. } => {
                let mut removed = Vec::new();
                for &id in ids {
                    if ledger
                        .entries()
                        .get(id)
                        .is_some_and(|entry| entry.standing.other_relays.iter().count() > 0)
                    {
                        ledger.note_contact(id, relay, Contact::Offline, indexes, context);
                    } else {
                        self.forgotten += u64::from(ledger.remove(id, Cause::Left, indexes, context));
                        removed.push(id);
                    }
                }
                removed
            }
            Purpose::Erase => {
                context.log.erased().apply_to_entries(ledger.entries_mut(), ids);
                self.has_erased = true;
                Vec::new()
            }
        }
    }

    fn end_channel(&mut self, channel: &ChannelName, ledgers: &mut ChannelLedgers) {
        let has_any = |wanted: &dyn Fn(&Standing) -> bool| {
            ledgers.get(channel).is_some_and(|it| it.entries().has_any(wanted))
        };
        match &mut self.purpose {
            Purpose::Age { relays } => relays.retain(|relay| !has_any(&|standing| standing.names(*relay))),
            Purpose::AgeEphemeral if !has_any(&|standing| Purpose::AgeEphemeral.wants(standing)) => {
                ledgers.indexes.with_ephemeral_away.remove(channel);
            }
            _ => {}
        }
    }
}
