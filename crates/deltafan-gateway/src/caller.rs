//! Who is asking: neither protocol has an edge id, so one is made from what it does carry.

use std::{net::IpAddr, sync::Arc};

use deltafan_core::{ChannelName, EdgeId, Labels, ValueHash};
use deltafan_server::{HttpError, token::Claims};
use http::HeaderMap;

use crate::Peer;

/// The part of an edge id that the client chooses.
const MAX_NAME_BYTES: usize = 120;

/// A client instance, as the relay and the center know it.
#[derive(Clone, Debug)]
pub struct Who {
    /// `None` for an observer: a client without a credential, or a gateway that waits for a channel.
    pub edge: Option<EdgeId>,
    pub labels: Labels,
    pub claims: Arc<Claims>,
}

impl Who {
    /// `name` is for people. `instance` tells clients of one name apart, and is hashed with the token's id, so that
    /// no token can answer for another's clients. Every relay comes to the same id.
    pub(crate) fn new(claims: Arc<Claims>, name: &[&str], instance: &str, labels: Labels) -> Self {
        if claims.channels.is_empty() {
            return Self::observer(claims);
        }
        let edge = claims.edge.clone().or_else(|| {
            let name = name.join(":");
            let hash = ValueHash::of([&claims.id, &name, instance].join("\n"));
            let plain = |letter: char| letter.is_ascii_alphanumeric() || ".:_".contains(letter);
            let name = name.chars().map(|letter| if plain(letter) { letter } else { '-' });
            let name: String = name.take(MAX_NAME_BYTES).collect();
            format!("{name}:{}", hex::encode(&hash.as_bytes()[..6])).parse().ok()
        });
        Self { edge, labels: labels.overridden_by(&claims.labels), claims }
    }

    pub(crate) fn observer(claims: Arc<Claims>) -> Self {
        Self { edge: None, labels: Labels::default(), claims }
    }

    pub(crate) fn is_anonymous(&self) -> bool {
        self.claims.channels.is_empty()
    }
}

impl Peer<'_> {
    /// Checks a token, and counts the connection against it.
    pub(crate) fn admit(&self, token: Option<&str>) -> Result<Arc<Claims>, HttpError> {
        self.connection.check_room()?;
        let claims = self.gateways.relay.verify(token)?;
        token.map(|_| self.connection.count_against(&claims)).transpose()?;
        Ok(claims)
    }

    /// Whether `who` may read the channel at this moment. `hint` says how its protocol carries a credential.
    pub(crate) fn authorize(&self, who: &Who, channel: &ChannelName, hint: &str) -> Result<(), HttpError> {
        let relay = &self.gateways.relay;
        relay.recheck(&who.claims)?;
        if !who.is_anonymous() {
            return who.claims.require_channel(channel);
        }
        if relay.is_public(channel).ok_or_else(|| crate::unsure(channel))? {
            return Ok(());
        }
        let message = format!("there is no public channel {channel}; {hint}");
        Err(HttpError::new(http::StatusCode::UNAUTHORIZED, "unauthorized", message))
    }

    /// The pairs that have a value, as labels. A pair that cannot be a label is left out, since the client
    /// sends it unasked.
    pub(crate) fn labels<'a>(
        &self,
        pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Labels, HttpError> {
        let fit = pairs.into_iter().filter(|pair| !pair.1.is_empty() && Labels::from_pairs([*pair]).is_ok());
        let (labels, limit) =
            (Labels::from_pairs(fit).unwrap_or_default(), self.gateways.settings.max_labels);
        if labels.len() > limit {
            let message = format!("an edge may have {limit} labels, and this one has {}", labels.len());
            return Err(HttpError::bad_request("too_many_labels", message));
        }
        Ok(labels)
    }

    /// The last value of a header that a proxy in front has set.
    pub(crate) fn forwarded<'a>(&self, headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
        let value =
            headers.get_all(name).iter().next_back().filter(|_| self.gateways.settings.is_behind_proxy);
        Some(value?.to_str().ok()?.rsplit(',').next()?.trim())
    }

    /// Where a request comes from.
    pub(crate) fn source(&self, headers: &HeaderMap) -> IpAddr {
        self.forwarded(headers, "x-forwarded-for").and_then(|text| text.parse().ok()).unwrap_or(self.address)
    }
}
