//! Telling the center which edge a slot stands for.

use std::borrow::Cow;

use deltafan_core::{EdgeId, Labels, Presence, Profile, ProfileExtras, Release, TokenId, is_default};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Gives a slot to an edge, or changes what was said of the edge that has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Announcement {
    pub slot: u32,
    pub edge: EdgeId,
    pub profile: Profile,
    /// False for an edge that has only sent an answer over HTTP, which does not describe the edge. The center
    /// then takes only `presence` and `only_receives` from the profile, and keeps the rest as it was.
    pub has_subscribed: bool,
    /// The id of the edge's token, against which the center counts the edge. `None` for a token that is
    /// bound to this edge id, since such a token cannot add edges.
    pub token: Option<TokenId>,
    /// False if the slot only carries answers, and the edge is not connected here. Such a slot lasts for
    /// this one report, which also lists it in [`ChannelReport::left`](super::ChannelReport::left).
    pub online: bool,
}

impl Announcement {
    /// An edge that has subscribed and is online, and whose token is bound to it.
    pub fn new(slot: u32, edge: EdgeId, profile: Profile) -> Self {
        Self { slot, edge, profile, has_subscribed: true, token: None, online: true }
    }
}

/// An announcement as the link carries it. A new field of the profile travels in `extras`, and changes
/// nothing here.
#[derive(Serialize, Deserialize)]
struct Encoded<'a> {
    slot: u32,
    edge: Cow<'a, EdgeId>,
    /// `None` says that the edge has not subscribed.
    labels: Option<Cow<'a, Labels>>,
    #[serde(default, skip_serializing_if = "is_default")]
    token: Cow<'a, Option<TokenId>>,
    #[serde(default, skip_serializing_if = "is_default")]
    presence: Presence,
    #[serde(default, skip_serializing_if = "is_default")]
    only_receives: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    release: Cow<'a, Option<Release>>,
    #[serde(default, skip_serializing_if = "is_default")]
    extras: Cow<'a, ProfileExtras>,
    online: bool,
}

impl Serialize for Announcement {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Profile { labels, presence, only_receives, release, extras } = &self.profile;
        let encoded = Encoded {
            slot: self.slot,
            edge: Cow::Borrowed(&self.edge),
            labels: self.has_subscribed.then_some(Cow::Borrowed(labels)),
            token: Cow::Borrowed(&self.token),
            presence: *presence,
            only_receives: *only_receives,
            release: Cow::Borrowed(release),
            extras: Cow::Borrowed(extras),
            online: self.online,
        };
        encoded.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Announcement {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let encoded = Encoded::deserialize(deserializer)?;
        Ok(Self {
            slot: encoded.slot,
            edge: encoded.edge.into_owned(),
            has_subscribed: encoded.labels.is_some(),
            profile: Profile {
                labels: encoded.labels.map(Cow::into_owned).unwrap_or_default(),
                presence: encoded.presence,
                only_receives: encoded.only_receives,
                release: encoded.release.into_owned(),
                extras: encoded.extras.into_owned(),
            },
            token: encoded.token.into_owned(),
            online: encoded.online,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::codec;

    fn plain() -> Announcement {
        Announcement::new(4, "e".parse().unwrap(), Profile::default())
    }

    #[test]
    fn an_edge_without_labels_is_told_apart_from_one_that_has_not_subscribed() {
        let only_answered = Announcement { has_subscribed: false, ..plain() };
        for (announcement, labels) in [(plain(), json!({})), (only_answered, json!(null))] {
            let bytes = codec::encode(&announcement);
            let fields: serde_json::Value = codec::decode(&bytes).unwrap();
            assert_eq!(fields, json!({"slot": 4, "edge": "e", "labels": labels, "online": true}));
            assert_eq!(codec::decode::<Announcement>(&bytes).unwrap(), announcement);
        }
    }

    #[test]
    fn a_profile_field_from_a_later_release_is_ignored() {
        let later = json!({"slot": 4, "edge": "e", "labels": {}, "extras": {"later": [1]}, "online": true});
        assert_eq!(codec::decode::<Announcement>(&codec::encode(&later)).unwrap(), plain());
    }
}
