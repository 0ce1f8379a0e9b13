//! What `--forget-after` and `--forget-ephemeral-after` do to edges that stay away.
//!
//! These timers take an edge off the lists of future versions. They never take it off the list of a version
//! that it has not confirmed.

use std::time::Duration;

use crate::machine::counting::ledger::channel_ledger::ChannelLedger;
use crate::machine::counting::ledger::channel_log::ChannelContext;
use crate::machine::counting::ledger::entries::departed::{Cause, Remains, records_of};
use crate::machine::counting::ledger::entry::{Entry, EntryId};
use crate::machine::counting::ledger::indexes::Indexes;
use crate::machine::counting::ledger::standing::{Contact, OtherRelays};
use crate::machine::delivering::relays::Relays;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;

/// An edge that owes an answer keeps its entry, and so its name, for at least as long as a wait can last.
const DEBTORS_KEPT_FOR: Duration = Duration::from_secs(60 * 60);

/// Whether the edge has been away for as long as its presence allows.
pub(crate) fn is_overdue(entry: Entry, settings: &Settings, now: Now) -> bool {
    let limit =
        if entry.standing.is_ephemeral() { settings.forget_ephemeral_after } else { settings.forget_after };
    !entry.standing.is_online() && time_away(entry, now) >= limit
}

/// An entry that [`age`] has removed.
pub(crate) struct Removed {
    pub(crate) was_last_of_its_edge: bool,
}

/// Takes an overdue edge off the lists of future versions, and removes its entry once nothing needs that.
pub(crate) fn age(
    ledger: &mut ChannelLedger,
    id: EntryId,
    relays: &Relays,
    indexes: &mut Indexes,
    context: &ChannelContext,
) -> Option<Removed> {
    let entry = ledger.entries().get(id).filter(|entry| is_overdue(*entry, context.settings, context.now))?;
    let standing = *entry.standing;
    if standing.contact == Contact::Lost {
        // Only a relay that has drained is known to have no edges. Any other may be serving them still.
        let is_known_to_be_away = standing.lost_relays().all(|relay| relays.has_drained(relay));
        if !is_known_to_be_away && time_away(entry, context.now) < context.settings.forget_after {
            return None;
        }
    }
    let next = if standing.is_ephemeral() { Contact::Offline } else { Contact::Retired };
    if standing.contact != next {
        ledger.set_contact(id, standing.relay, OtherRelays::default(), next, indexes, context);
    }
    if is_needed(ledger.entries().get(id)?, context) {
        return None;
    }
    Some(Removed { was_last_of_its_edge: ledger.remove(id, Cause::Timer, indexes, context) })
}

/// Whether an overdue edge must still keep its entry.
fn is_needed(entry: Entry, context: &ChannelContext) -> bool {
    let head = &context.head;
    let is_in_a_wave = entry.standing.place_in(head.version).is_some_and(|place| place.is_listed);
    // The version that is rolling out may have killed the edge, and the gate must see that.
    if is_in_a_wave && head.waves.as_ref().is_some_and(|waves| waves.is_running()) {
        return true;
    }
    // An operator must be able to see who holds up the present version, and to forget that edge.
    let owes = |version| entry.judge(context.log.target(version)).owes();
    if !head.version.is_zero() && (owes(head.version) || owes(head.stable)) {
        return true;
    }
    let may_still_confirm =
        time_away(entry, context.now) < DEBTORS_KEPT_FOR || lacks_a_live_message(entry, context);
    may_still_confirm && records_of(entry, Cause::Timer, context).iter().any(|it| it.remains != Remains::Left)
}

/// Whether the edge would run a message that it is expected for, if it came back now. Without its entry it
/// would come back as a second edge, and the first would keep that message's wait from ever passing.
fn lacks_a_live_message(entry: Entry, context: &ChannelContext) -> bool {
    let Some(messages) = context.log.messages() else { return false };
    let last_expected = messages.last_in(entry.standing.listed_until);
    last_expected.is_some_and(|last| messages.has_live(entry.standing.cursor.number, last))
}

fn time_away(entry: Entry, now: Now) -> Duration {
    now.wall_ms().since(entry.last_contact())
}
