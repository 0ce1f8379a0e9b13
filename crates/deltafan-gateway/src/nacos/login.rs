//! The password is an edge token. A login wraps it in an access token that also tells this instance from others.
//!
//! So a relay keeps nothing of a login, and a client is the same edge on every relay.

use std::{net::IpAddr, time::SystemTime};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use deltafan_core::limits::cut;
use deltafan_server::{HttpError, token::unix_seconds};
use serde_json::json;

use crate::{Peer, Who};

/// No token has it, and a URL takes it as it is.
const SEPARATOR: char = '~';
const MAX_USER_BYTES: usize = 64;
/// A client that logs in again becomes another edge, so it is not asked to before its token expires.
const TTL_SECONDS: std::ops::RangeInclusive<u64> = 60..=10 * 365 * 24 * 60 * 60;

/// The body of the response to a login.
pub(super) fn respond(user: &str, password: &str, peer: &Peer) -> Result<String, HttpError> {
    let (user, token) = (cut(user, MAX_USER_BYTES), password.trim());
    let claims = peer.admit(Some(token))?;
    let left = claims.expires_at.unwrap_or(u64::MAX).saturating_sub(unix_seconds(SystemTime::now()));
    let (instance, encoded_user) = (fastrand::u64(..), URL_SAFE_NO_PAD.encode(user));
    let body = json!({
        "accessToken": format!("{instance:x}{SEPARATOR}{encoded_user}{SEPARATOR}{token}"),
        "tokenTtl": left.clamp(*TTL_SECONDS.start(), *TTL_SECONDS.end()),
        "globalAdmin": false,
        "username": user,
    });
    Ok(body.to_string())
}

/// What a request has to show.
#[derive(Default)]
pub(super) struct Credential<'a> {
    pub(super) access_token: &'a str,
    /// Some clients never log in, and send these two each time.
    pub(super) user: &'a str,
    pub(super) password: &'a str,
}

impl Credential<'_> {
    /// `labels` are those that the protocol carries. Clients that have not logged in are told apart by `source`.
    pub(super) fn identify<'a>(
        &self,
        source: IpAddr,
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        peer: &Peer,
    ) -> Result<Who, HttpError> {
        let (source, mut parts) = (source.to_string(), self.access_token.splitn(3, SEPARATOR));
        let (instance, user, token) = match [parts.next(), parts.next(), parts.next()] {
            [Some(instance), Some(user), Some(token)] => {
                let user = URL_SAFE_NO_PAD.decode(user).ok().and_then(|user| String::from_utf8(user).ok());
                (instance, user.unwrap_or_default(), token)
            }
            _ if self.access_token.is_empty() => (&*source, self.user.to_owned(), self.password.trim()),
            _ => (&*source, self.user.to_owned(), self.access_token),
        };
        let claims = peer.admit(Some(token).filter(|token| !token.is_empty()))?;
        let user = cut(&user, MAX_USER_BYTES);
        let mut pairs = vec![("ip", &*source), ("user", user)];
        for pair in labels {
            pairs.push(pair);
        }
        pairs.push(("gateway", "nacos"));
        Ok(Who::new(claims, &["nacos", user], instance, peer.labels(pairs)?))
    }
}
