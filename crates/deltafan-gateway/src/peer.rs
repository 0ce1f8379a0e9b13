//! The other end of one connection: where it is, and what it may read.

use std::{net::IpAddr, sync::Arc, time::Duration};

use deltafan_core::{ChannelName, Labels};
use deltafan_server::{HttpError, token::Claims};
use http::HeaderMap;

use crate::{gateways::Gateways, refusal::unsure, relay::Connection, who::Who};

/// How long a peer may take for its handshake, and again for its first request.
pub(crate) const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection, as its requests see it.
pub(crate) struct Peer<'a> {
    pub(crate) gateways: &'a Gateways,
    pub(crate) connection: &'a dyn Connection,
    pub(crate) address: IpAddr,
}

impl Peer<'_> {
    /// Checks a token, and counts the connection against it.
    pub(crate) fn admit(&self, token: Option<&str>) -> Result<Arc<Claims>, HttpError> {
        self.connection.check_room()?;
        let claims = self.gateways.relay.verify(token)?;
        if token.is_some() {
            self.connection.count_against(&claims)?;
        }
        Ok(claims)
    }

    /// Fails unless `who` may read the channel now. `hint` tells a client without a credential how to give one.
    pub(crate) fn authorize(&self, who: &Who, channel: &ChannelName, hint: &str) -> Result<(), HttpError> {
        let relay = &self.gateways.relay;
        relay.recheck(&who.claims)?;
        if !who.is_anonymous() {
            return who.claims.require_channel(channel);
        }
        if relay.is_public(channel).ok_or_else(|| unsure(channel))? {
            return Ok(());
        }
        let message = format!("there is no public channel {channel}; {hint}");
        Err(HttpError::new(http::StatusCode::UNAUTHORIZED, "unauthorized", message))
    }

    /// Makes labels of the pairs that have a value. A pair that cannot be a label is left out and not refused,
    /// because clients send these pairs without their users' choosing.
    pub(crate) fn labels<'a>(
        &self,
        pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Labels, HttpError> {
        let is_usable =
            |&(name, value): &(&str, &str)| !value.is_empty() && Labels::from_pairs([(name, value)]).is_ok();
        let labels = Labels::from_pairs(pairs.into_iter().filter(is_usable)).unwrap_or_default();
        let limit = self.gateways.settings.max_labels;
        if labels.len() > limit {
            let message = format!("an edge may have {limit} labels, and this one has {}", labels.len());
            return Err(HttpError::bad_request("too_many_labels", message));
        }
        Ok(labels)
    }

    /// The last value of a header that a proxy in front has set.
    pub(crate) fn forwarded<'a>(&self, headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
        if !self.gateways.settings.is_behind_proxy {
            return None;
        }
        let value = headers.get_all(name).iter().next_back()?;
        Some(value.to_str().ok()?.rsplit(',').next()?.trim())
    }

    /// Where a request comes from.
    pub(crate) fn source(&self, headers: &HeaderMap) -> IpAddr {
        self.forwarded(headers, "x-forwarded-for").and_then(|text| text.parse().ok()).unwrap_or(self.address)
    }
}
