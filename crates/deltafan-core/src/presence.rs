//! How an edge counts while it is away.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What kind of machine an edge is. Its token says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Presence {
    /// A server. It is expected until it returns or is forgotten.
    #[default]
    Steady,
    /// A device that sleeps. It is expected only if it has been online since the publish.
    Intermittent,
    /// A pod. It leaves every list at its goodbye, and joins no new one while it is away.
    Ephemeral,
}

impl fmt::Display for Presence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}
