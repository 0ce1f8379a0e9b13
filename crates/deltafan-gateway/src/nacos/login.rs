//! Nacos's login. The password is an edge token, and the login wraps it in an access token, with a random number
//! that tells this instance from others.
//!
//! So a relay keeps nothing of a login, and a client is the same edge on every relay.

use std::{net::IpAddr, time::SystemTime};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use deltafan_core::limits::cut;
use deltafan_server::{HttpError, token::unix_seconds};
use serde_json::json;

use crate::{peer::Peer, who::Who};

/// This separates the parts of an access token. No edge token holds it, and a URL needs no escape for it.
const SEPARATOR: char = '~';
const MAX_USER_BYTES: usize = 64;
/// The bounds on how long a login lasts. Within them it lasts as long as the edge token, because a client that
/// logs in again becomes another edge.
const TTL_SECONDS: std::ops::RangeInclusive<u64> = 60..=10 * 365 * 24 * 60 * 60;

/// The body of the response to a login.
pub(super) fn respond(user: &str, password: &str, peer: &Peer) -> Result<String, HttpError> {
    let user = cut(user, MAX_USER_BYTES);
    let token = password.trim();
    let claims = peer.admit(Some(token))?;
    let left = claims.expires_at.unwrap_or(u64::MAX).saturating_sub(unix_seconds(SystemTime::now()));
    let instance = fastrand::u64(..);
    let encoded_user = URL_SAFE_NO_PAD.encode(user);
    let body = json!({
        "accessToken": format!("{instance:x}{SEPARATOR}{encoded_user}{SEPARATOR}{token}"),
        "tokenTtl": left.clamp(*TTL_SECONDS.start(), *TTL_SECONDS.end()),
        "globalAdmin": false,
        "username": user,
    });
    Ok(body.to_string())
}

/// The parts of an access token that a login has made.
struct Login<'a> {
    instance: &'a str,
    user: String,
    edge_token: &'a str,
}

impl<'a> Login<'a> {
    fn parse(access_token: &'a str) -> Option<Self> {
        let (instance, rest) = access_token.split_once(SEPARATOR)?;
        let (encoded_user, edge_token) = rest.split_once(SEPARATOR)?;
        let user = URL_SAFE_NO_PAD.decode(encoded_user).ok().and_then(|user| String::from_utf8(user).ok());
        Some(Self { instance, user: user.unwrap_or_default(), edge_token })
    }
}

/// The credential in a request. Any of its parts may be empty.
#[derive(Default)]
pub(super) struct Credential<'a> {
    pub(super) access_token: &'a str,
    /// Some clients never log in, and send these two each time.
    pub(super) user: &'a str,
    pub(super) password: &'a str,
}

impl Credential<'_> {
    /// Checks the credential, and names its client. `labels` are those that the protocol carries.
    pub(super) fn identify<'a>(
        &self,
        source: IpAddr,
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        peer: &Peer,
    ) -> Result<Who, HttpError> {
        let source = source.to_string();
        // A client that has not logged in shows its edge token itself, and is told from others by its address.
        let Login { instance, user, edge_token } = Login::parse(self.access_token).unwrap_or_else(|| Login {
            instance: &source,
            user: self.user.to_owned(),
            edge_token: if self.access_token.is_empty() { self.password.trim() } else { self.access_token },
        });
        let claims = peer.admit(Some(edge_token).filter(|token| !token.is_empty()))?;
        let user = cut(&user, MAX_USER_BYTES);
        let mut pairs = vec![("ip", &*source), ("user", user)];
        for pair in labels {
            pairs.push(pair);
        }
        pairs.push(("gateway", "nacos"));
        Ok(Who::new(claims, &["nacos", user], instance, peer.labels(pairs)?))
    }
}
