//! How an edge counts while it is away.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What an edge's token says of its habits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Presence {
    /// A server. It is expected until it returns or is forgotten.
    #[default]
    Steady,
    /// A device that sleeps. It is expected only if it has been online since the publish.
    Intermittent,
    /// A pod. It is forgotten at its goodbye, or soon after its last contact.
    Ephemeral,
}

impl fmt::Display for Presence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}
