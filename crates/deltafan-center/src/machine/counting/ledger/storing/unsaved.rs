//! What the store lacks of a page of entries.

use crate::machine::counting::ledger::standing::Standing;

/// Which of a page's rows must be written. Each kind covers those before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unsaved {
    #[default]
    Nothing,
    Answers,
    Standings,
    Everything,
}

impl Unsaved {
    /// What must be written when an entry's standing changes from `before` to `after`.
    pub(crate) fn between(before: &Standing, after: &Standing) -> Self {
        let changes_more_than_answers = before.class() != after.class()
            || before.listed_until != after.listed_until
            || before.said_goodbye != after.said_goodbye
            || before.only_receives != after.only_receives
            || before.gave_up != after.gave_up;
        // A place that an ack has cleared need not be cleared in the store, because it is in the rollout of
        // an old version.
        let has_new_place = after.place.is_some() && after.place != before.place;
        if changes_more_than_answers || has_new_place {
            Self::Standings
        } else if before.answers != after.answers || before.cursor != after.cursor {
            Self::Answers
        } else {
            Self::Nothing
        }
    }
}
