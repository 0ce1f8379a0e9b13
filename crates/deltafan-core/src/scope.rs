//! What a token may do, and to which channels.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{
    ChannelName, EdgeId, Invalid,
    name::{checked_text, is_name_byte},
};

const EDGE_PLACEHOLDER: &str = "{edge}";
const MAX_PATTERN_BYTES: usize = 256;

/// The kind of work that a token is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Everything on the center.
    Admin,
    /// Reads and writes its channels.
    Publisher,
    /// Sees status and history, but no values.
    Viewer,
    /// Joins the center.
    Relay,
    /// Subscribes on a relay.
    Edge,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 5] = [Self::Admin, Self::Publisher, Self::Viewer, Self::Relay, Self::Edge];

    /// The name in flags and JSON.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Publisher => "publisher",
            Self::Viewer => "viewer",
            Self::Relay => "relay",
            Self::Edge => "edge",
        }
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let role = Self::ALL.into_iter().find(|role| role.as_str().eq_ignore_ascii_case(text));
        role.ok_or_else(|| Invalid::new("role", text, "use admin, publisher, viewer, relay or edge"))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.as_str())
    }
}

checked_text!(
    /// Channel names, where `*` matches any run of characters and `{edge}` a token's edge id.
    ChannelPattern,
    |text| {
        let plain = text.replace(EDGE_PLACEHOLDER, "e");
        let fits = (1..=MAX_PATTERN_BYTES).contains(&text.len());
        if fits && plain.bytes().all(|byte| byte == b'*' || is_name_byte(byte)) {
            return Ok(());
        }
        Err(Invalid::new("channel pattern", text, "use the characters of a channel name, * and {edge}"))
    }
);

impl ChannelPattern {
    /// Whether the pattern holds `{edge}`, and so matches nothing without an edge id.
    pub fn needs_edge(&self) -> bool {
        self.0.contains(EDGE_PLACEHOLDER)
    }

    /// Whether `channel` matches, for a token bound to `edge`.
    pub fn matches(&self, channel: &ChannelName, edge: Option<&EdgeId>) -> bool {
        if matches!(self.as_str(), "*") || self.as_str() == channel.as_str() {
            return true;
        }
        let pattern = match edge {
            Some(edge) => &self.0.replace(EDGE_PLACEHOLDER, edge.as_str()),
            None => self.as_str(),
        };
        WildMatch::new(pattern).matches(channel.as_str())
    }
}
