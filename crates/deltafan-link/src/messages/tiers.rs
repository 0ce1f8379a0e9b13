//! Tiers of relays: where a relay is in the tree, and which channels it may hold there.

use std::fmt;

use bytes::Bytes;
use deltafan_core::{ChannelName, ChannelPattern, RelayName, Signature, is_default};
use serde::{Deserialize, Serialize};

use super::LinkKind;
use crate::proof::{ParentKey, Proof};

/// The most relays that may stand between the center and an edge.
pub const MAX_TIERS: usize = 6;

/// The part of a [`Hello`](super::Hello) that concerns tiers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Joining {
    /// Present if the relay takes children. It wants a certificate for this key.
    #[serde(skip_serializing_if = "is_default")]
    pub key: Option<ParentKey>,
    /// Sent to a parent in place of the token's signature.
    #[serde(skip_serializing_if = "is_default")]
    pub proof: Option<Proof>,
    /// New for each hello to a parent, so that no [seal](crate::Seals) of another link fits this one.
    #[serde(skip_serializing_if = "is_default")]
    pub nonce: [u8; 16],
    /// The relay has a link already, so a parent that is cut off is of no use to it.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_center: bool,
    /// What the link runs on, for operators.
    #[serde(skip_serializing_if = "is_default")]
    pub kind: Option<LinkKind>,
    /// The [lists of signing keys](super::Trust::KEY_LIST) that the relay holds. A restored center may need one
    /// before it can check the relay's token.
    #[serde(skip_serializing_if = "is_default")]
    pub key_lists: Vec<String>,
}

/// The part of a [`Welcome`](super::Down::Welcome) that says where the relay is in the tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    /// The relays above it, the highest first.
    #[serde(skip_serializing_if = "is_default")]
    pub above: Vec<RelayName>,
    /// The parent has lost the center. This link gives what the parent holds, and carries nothing up.
    #[serde(skip_serializing_if = "is_default")]
    pub is_cut_off: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub limit: ChannelLimit,
    /// The certificate for [`Joining::key`], in DER.
    #[serde(skip_serializing_if = "is_default")]
    pub certificate: Option<Bytes>,
    /// Present below a parent. It is the center's signature on the trust and the limit.
    #[serde(skip_serializing_if = "is_default")]
    pub seal: Option<Signature>,
}

/// The channels that a relay may hold: those that are covered by its own token and by the token of each relay above it.
///
/// It holds one list of patterns for each token that is limited. The default has none, and so covers every channel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChannelLimit(Vec<Vec<ChannelPattern>>);

impl ChannelLimit {
    /// The limit of a relay's token with these patterns. A token without any covers every channel.
    pub fn of_token(patterns: &[ChannelPattern]) -> Self {
        let is_open = patterns.is_empty() || patterns.iter().any(|pattern| pattern.as_str() == "*");
        Self(if is_open { Vec::new() } else { vec![patterns.to_vec()] })
    }

    /// The channels that both limits cover.
    pub fn within(mut self, other: &Self) -> Self {
        for patterns in &other.0 {
            if !self.0.contains(patterns) {
                self.0.push(patterns.clone());
            }
        }
        self
    }

    /// Whether the relay may hold the channel.
    pub fn covers(&self, channel: &ChannelName) -> bool {
        self.0.iter().all(|patterns| patterns.iter().any(|pattern| pattern.matches(channel, None)))
    }

    /// Whether this limit covers at least the channels that `other` does. It compares patterns as texts, so it may say
    /// no where one pattern covers another.
    pub fn includes(&self, other: &Self) -> bool {
        self.0.iter().all(|own| {
            let is_subset = |theirs: &Vec<ChannelPattern>| theirs.iter().all(|pattern| own.contains(pattern));
            other.0.iter().any(is_subset)
        })
    }

    /// Whether the message names no channel, or one that is covered.
    pub fn allows(&self, message: &super::Up) -> bool {
        message.channel().is_none_or(|channel| self.covers(channel))
    }

    /// What to tell whoever asks for a channel that is not covered.
    pub fn refusal(&self, channel: &ChannelName) -> String {
        format!(
            "this relay may not hold the channel {channel}: its token, or that of a relay above it, \
             is limited to {self}; use another relay"
        )
    }
}

impl fmt::Display for ChannelLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |patterns: &Vec<_>| Vec::from_iter(patterns.iter().map(ChannelPattern::as_str)).join(", ");
        out.write_str(&Vec::from_iter(self.0.iter().map(list)).join(" within "))
    }
}

/// Checks that the relay `name` may join below the relays `above`, which are listed highest first. The error is the
/// reason to give that relay.
pub fn check_tier(above: &[RelayName], name: &RelayName) -> Result<(), String> {
    let chain = || Vec::from_iter(above.iter().chain([name]).map(RelayName::as_str)).join(" > ");
    if above.contains(name) {
        return Err(format!(
            "this would be a loop ({}): a relay cannot hang below itself; check each --center and --name",
            chain()
        ));
    }
    if above.len() >= MAX_TIERS {
        return Err(format!("there may be {MAX_TIERS} tiers of relays, and this is one more ({})", chain()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed<T: std::str::FromStr<Err: fmt::Debug>>(words: &str) -> Vec<T> {
        words.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    #[test]
    fn a_channel_must_be_covered_by_every_token_on_the_way() {
        let limit = |patterns| ChannelLimit::of_token(&parsed(patterns));
        let below = limit("shop.* waf").within(&limit("*")).within(&limit("")).within(&limit("*.lyon waf"));
        let covered = parsed::<ChannelName>("waf shop.lyon shop.nice cdn.lyon").into_iter();
        assert_eq!(Vec::from_iter(covered.map(|it| below.covers(&it))), [true, true, false, false]);
        assert_eq!(below.to_string(), "shop.*, waf within *.lyon, waf");
    }

    #[test]
    fn a_loop_and_a_tier_too_many_are_refused_with_the_chain() {
        let check = |above, name: &str| check_tier(&parsed(above), &name.parse().unwrap());
        assert_eq!(check("a b c d e", "f"), Ok(()));
        assert!(check("a b", "a").unwrap_err().contains("a loop (a > b > a)"));
        assert!(check("a b c d e f", "g").unwrap_err().contains("6 tiers"));
    }
}
