//! What one end of a link can do beyond the messages that every release of this link version knows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The names of the optional abilities that one end has. An end sends a feature's messages only to a peer that has
/// named the feature, and ignores the names that it does not know. No feature is defined yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Features(BTreeSet<String>);

impl Features {
    /// Whether the peer named this feature.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }
}

impl<Name: Into<String>> FromIterator<Name> for Features {
    fn from_iter<Names: IntoIterator<Item = Name>>(names: Names) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }
}
