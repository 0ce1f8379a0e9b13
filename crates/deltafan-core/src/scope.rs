//! What a token may do, and to which channels.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{
    ChannelName, EdgeId, Invalid, Labels,
    name::{checked_text, is_name_byte},
};

/// Holds Apollo's access keys, which are edge tokens. It is always secret, and no wildcard grants it.
pub const ACCESS_KEYS_CHANNEL: &str = "access-keys.apollo";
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
    /// Is traded for an edge's own token, and reads nothing.
    Enroll,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 6] =
        [Self::Admin, Self::Publisher, Self::Viewer, Self::Relay, Self::Edge, Self::Enroll];

    /// The name in flags and JSON.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Publisher => "publisher",
            Self::Viewer => "viewer",
            Self::Relay => "relay",
            Self::Edge => "edge",
            Self::Enroll => "enroll",
        }
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let role = Self::ALL.into_iter().find(|role| role.as_str().eq_ignore_ascii_case(text));
        role.ok_or_else(|| Invalid::new("role", text, "use admin, publisher, viewer, relay, edge or enroll"))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.as_str())
    }
}

checked_text!(
    /// Channel names, where `*` matches any run of characters. `{edge}` stands for a token's edge id, and
    /// `{label.NAME}` for one of its labels.
    ChannelPattern,
    |text| {
        let plain = fill(text, |_| Some("x")).filter(|_| (1..=MAX_PATTERN_BYTES).contains(&text.len()));
        if plain.is_some_and(|plain| plain.bytes().all(|byte| byte == b'*' || is_name_byte(byte))) {
            return Ok(());
        }
        Err(Invalid::new("channel pattern", text, "use the characters of a channel name, *, {edge} and {label.NAME}"))
    }
);

enum Placeholder<'a> {
    Edge,
    Label(&'a str),
}

/// `None` if a placeholder is malformed, or has no value that could be part of a name.
fn fill<'a, 'b>(
    text: &'a str,
    mut value_of: impl FnMut(Placeholder<'a>) -> Option<&'b str>,
) -> Option<String> {
    let mut pieces = text.split('{');
    let mut filled = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}')?;
        let label = name.strip_prefix("label.").filter(|name| !name.is_empty() && !name.contains([',', '=']));
        let value = value_of(if name == "edge" { Placeholder::Edge } else { Placeholder::Label(label?) })?;
        // A label's `*` must not become a wildcard.
        filled += Some(value).filter(|value| !value.is_empty() && value.bytes().all(is_name_byte))?;
        filled += rest;
    }
    Some(filled)
}

impl ChannelPattern {
    /// Whether the pattern holds `{edge}`, and so matches nothing without an edge id.
    pub fn needs_edge(&self) -> bool {
        self.0.contains("{edge}")
    }

    /// The names of the labels that it holds.
    pub fn label_names(&self) -> impl Iterator<Item = &str> {
        self.0.split("{label.").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
    }

    /// Whether `channel` matches, for a token that is bound to `edge` and has no labels.
    pub fn matches(&self, channel: &ChannelName, edge: Option<&EdgeId>) -> bool {
        self.matches_for(channel, edge, &Labels::default())
    }

    /// Whether `channel` matches, for a token with this edge id and these labels.
    pub fn matches_for(&self, channel: &ChannelName, edge: Option<&EdgeId>, labels: &Labels) -> bool {
        self.as_str() == "*"
            || self.as_str() == channel.as_str()
            || self
                .filled(edge, labels)
                .is_some_and(|pattern| WildMatch::new(&pattern).matches(channel.as_str()))
    }

    /// Whether it brings `channel` into the scope of a token with this edge id and these labels.
    pub fn grants(&self, channel: &ChannelName, edge: Option<&EdgeId>, labels: &Labels) -> bool {
        match channel.as_str() {
            ACCESS_KEYS_CHANNEL => self.as_str() == ACCESS_KEYS_CHANNEL,
            _ => self.matches_for(channel, edge, labels),
        }
    }

    /// Whether `channel` would match for `edge`, given the right labels.
    pub fn could_match(&self, channel: &ChannelName, edge: &EdgeId) -> bool {
        let any_value = |pattern: String, name| pattern.replace(&format!("{{label.{name}}}"), "*");
        Self(self.label_names().fold(self.0.to_string(), any_value).into()).matches(channel, Some(edge))
    }

    /// The one channel that it names for such a token, if it names one.
    pub fn channel_for(&self, edge: &EdgeId, labels: &Labels) -> Option<ChannelName> {
        self.filled(Some(edge), labels)?.parse().ok()
    }

    fn filled(&self, edge: Option<&EdgeId>, labels: &Labels) -> Option<String> {
        fill(&self.0, |placeholder| match placeholder {
            Placeholder::Edge => edge.map(EdgeId::as_str),
            Placeholder::Label(name) => labels.get(name),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_name_grants_the_channel_of_access_keys() {
        let channel = ACCESS_KEYS_CHANNEL.parse().unwrap();
        let edge = ACCESS_KEYS_CHANNEL.parse().unwrap();
        let grants = ["*", "access-keys.*", "{edge}", ACCESS_KEYS_CHANNEL].map(|pattern| {
            pattern.parse::<ChannelPattern>().unwrap().grants(&channel, Some(&edge), &Labels::default())
        });
        assert_eq!(grants, [false, false, false, true]);
    }

    #[test]
    fn a_label_fills_its_place_and_never_widens_the_pattern() {
        let pattern = "site.{label.site}.{edge}".parse::<ChannelPattern>().unwrap();
        let edge = "e".parse().unwrap();
        let channel = "site.oslo.e".parse().unwrap();
        let matches = ["site=oslo", "site=bergen", "site=*", "site=osl?", "site=", "", "site={edge}"]
            .map(|labels| pattern.matches_for(&channel, Some(&edge), &labels.parse().unwrap()));
        assert_eq!(matches, [true, false, false, false, false, false, false]);
        assert_eq!(pattern.channel_for(&edge, &"site=oslo".parse().unwrap()), Some(channel));
        assert_eq!(pattern.label_names().collect::<Vec<_>>(), ["site"]);
        for bad in ["a{", "a}", "{label}", "{label.}", "{site}", "{{edge}}", "{label.a=b}"] {
            assert!(bad.parse::<ChannelPattern>().is_err(), "{bad}");
        }
    }
}
