//! What the timers do to edges that stay away. They never take an edge off the list of what it has not confirmed.

use std::time::Duration;

use super::book::Book;
use super::books::Indexes;
use super::channel_log::Terms;
use super::departed::{Cause, Remains, records_of};
use super::entry::{Entry, EntryId};
use super::standing::Contact;
use crate::machine::delivering::relays::Relays;

/// An edge that owes an answer keeps its entry, and so its name, for at least as long as a wait can last.
const DEBTORS_KEPT_FOR: Duration = Duration::from_secs(60 * 60);

/// Whether the edge has been away for as long as its presence allows.
pub(super) fn is_overdue(entry: Entry, terms: &Terms) -> bool {
    let settings = terms.settings;
    let limit =
        if entry.standing.is_ephemeral() { settings.forget_ephemeral_after } else { settings.forget_after };
    !entry.standing.is_online() && time_away(entry, terms) >= limit
}

/// Takes an overdue edge off the lists of versions to come, and drops its entry once nothing needs that.
/// Returns `None` if the entry stays, and else whether it was its edge's last.
pub(super) fn age(
    book: &mut Book,
    id: EntryId,
    relays: &Relays,
    indexes: &mut Indexes,
    terms: &Terms,
) -> Option<bool> {
    let entry = book.entries().get(id).filter(|entry| is_overdue(*entry, terms))?;
    let standing = *entry.standing;
    if standing.contact == Contact::Lost {
        // Only a relay that has drained is known to have no edges. Any other may be serving them still.
        let is_known_to_be_away = relays.has_drained(standing.relay);
        if !is_known_to_be_away && time_away(entry, terms) < terms.settings.forget_after {
            return None;
        }
    }
    let next = if standing.is_ephemeral() { Contact::Offline } else { Contact::Retired };
    if standing.contact != next {
        book.set_contact(id, standing.relay, next, indexes, terms);
    }
    let is_needed = is_needed(book.entries().get(id)?, terms);
    (!is_needed).then(|| book.remove(id, Cause::Timer, indexes, terms))
}

fn is_needed(entry: Entry, terms: &Terms) -> bool {
    let head = &terms.head;
    let is_in_a_wave = entry.standing.place_in(head.version).is_some_and(|place| place.is_listed);
    // The version may have killed it, which the gate must see.
    if is_in_a_wave && head.waves.as_ref().is_some_and(|waves| waves.is_running()) {
        return true;
    }
    // An operator must be able to see who holds up the present version, and to forget that edge.
    let owes = |version| entry.judge(terms.log.target(version)).owes();
    if !head.version.is_zero() && (owes(head.version) || owes(head.stable)) {
        return true;
    }
    let may_still_confirm = time_away(entry, terms) < DEBTORS_KEPT_FOR || lacks_a_live_message(entry, terms);
    may_still_confirm && records_of(entry, Cause::Timer, terms).iter().any(|it| it.remains != Remains::Left)
}

/// Whether the edge would run a message that it is expected for, if it came back now. Without its entry it would
/// come back as a second edge, and the first would keep that message's wait from ever passing.
fn lacks_a_live_message(entry: Entry, terms: &Terms) -> bool {
    let Some(messages) = terms.log.messages() else { return false };
    let last_expected = messages.last_in(entry.standing.listed_until);
    last_expected.is_some_and(|last| messages.has_live(entry.standing.cursor.number, last))
}

fn time_away(entry: Entry, terms: &Terms) -> Duration {
    terms.now.wall_ms().since(entry.last_contact())
}
