//! What the store lacks of a page of entries.

use crate::machine::counting::ledger::standing::Standing;

/// How much of a page must be written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unsaved {
    #[default]
    Nothing,
    Answers,
    Standings,
    Everything,
}

impl Unsaved {
    pub(crate) fn between(before: &Standing, after: &Standing) -> Self {
        let rest =
            |it: &Standing| (it.class(), it.listed_until, it.said_goodbye, it.only_receives, it.gave_up);
        // A place that an ack has ended may stay in the store, since it names an old version.
        let has_new_place = after.place.is_some() && after.place != before.place;
        if rest(before) != rest(after) || before.other_relay != after.other_relay || has_new_place {
            Self::Standings
        } else if (before.answers, before.cursor) != (after.answers, after.cursor) {
            Self::Answers
        } else {
            Self::Nothing
        }
    }
}
