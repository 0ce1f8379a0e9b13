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
        let rest = |it: &Standing| (it.contact, it.class(), it.gave_up);
        if rest(before) != rest(after) {
            Self::Standings
        } else if (before.answers, before.cursor) != (after.answers, after.cursor) {
            Self::Answers
        } else {
            Self::Nothing
        }
    }
}
