//! What the store lacks of a page of entries.

use super::standing::Standing;

/// How much of a page must be written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unsaved {
    #[default]
    Nothing,
    Answers,
    Standings,
    Everything,
}

impl Unsaved {
    pub(super) fn between(before: &Standing, after: &Standing) -> Self {
        if (before.presence, before.relay, before.gave_up) != (after.presence, after.relay, after.gave_up) {
            Self::Standings
        } else if before.answers != after.answers {
            Self::Answers
        } else {
            Self::Nothing
        }
    }
}
