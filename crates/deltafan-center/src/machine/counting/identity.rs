//! Whether an edge id is taken, which an enrolment must know.
//!
//! An id is taken while the ledger counts an edge that has it, or while a token that is bound to it holds it.
//! A `forget` ends both.

use std::time::Duration;

use deltafan_core::{EdgeId, Presence};

use crate::machine::asking::queries::{Catalog, Listing};
use crate::machine::counting::ledger::{Contact, Entry, is_overdue};

/// A token that is bound to an edge id, and that no other has replaced.
#[derive(Debug, Clone, Copy)]
pub struct BoundToken {
    pub presence: Presence,
    /// Whether a device got it by enrolling. Otherwise an operator made it.
    pub is_enrolled: bool,
    /// Whether its edge was forgotten, and has not renewed it since.
    pub is_forgotten: bool,
    /// The time since it was issued or last renewed.
    pub age: Duration,
}

/// Whether a second machine must be refused the id. `is_counted` is the reply to
/// [`Request::is_counted`](crate::machine::Request::is_counted).
pub fn is_id_taken(is_counted: bool, tokens: &[BoundToken], forget_ephemeral_after: Duration) -> bool {
    let holds_it = |token: &BoundToken| {
        // Nobody forgets pods by hand. So the token of an enrolled pod holds the id only for a short while,
        // in which the ledger hears of the edge. After that the ledger alone decides.
        let is_left_to_the_ledger =
            token.is_enrolled && token.presence == Presence::Ephemeral && token.age > forget_ephemeral_after;
        !token.is_forgotten && !is_left_to_the_ledger
    };
    is_counted || tokens.iter().any(holds_it)
}

/// Finds whether the ledger counts an edge with this id, on any channel.
pub(in crate::machine) fn is_counted(id: EdgeId) -> Listing<bool> {
    let mut after = None;
    Box::new(move |catalog| {
        let ledger = &catalog.context.ledger;
        // The edge may have come back between two slices, on a channel that an earlier slice has passed.
        if ledger.directory().get(&id).is_some_and(|edge| edge.is_online()) {
            return Some(Ok(true));
        }
        for _ in 0..catalog.context.settings.slice_channels() {
            let next = ledger.directory().get(&id).and_then(|edge| edge.next_entry(after.as_ref()));
            let Some((channel, entry)) = next else { return Some(Ok(false)) };
            let entry =
                ledger.channel(channel).and_then(|channel_ledger| channel_ledger.entries().get(entry));
            if entry.is_some_and(|entry| !is_long_gone(entry, catalog)) {
                return Some(Ok(true));
            }
            after = Some(channel.clone());
        }
        None
    })
}

/// Whether the ledger keeps the entry only for the lists that it is already on. A steady or intermittent edge
/// is then retired. An ephemeral one is never retired, so its timer decides.
fn is_long_gone(entry: Entry, catalog: &Catalog) -> bool {
    let context = catalog.context;
    entry.standing.contact == Contact::Retired
        || (entry.standing.is_ephemeral() && is_overdue(entry, &context.settings, context.now))
}
