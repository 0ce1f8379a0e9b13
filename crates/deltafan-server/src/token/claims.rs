//! What a token says of its holder.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use deltafan_core::token::{self, NotAToken};
use deltafan_core::{
    ChannelName, ChannelPattern, EdgeId, Labels, Presence, Role, Signature, UpdateKey, is_default,
};
use serde::{Deserialize, Serialize};

use crate::http_error::HttpError;

/// The body of a token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    /// The id to revoke it by. A renewal keeps it.
    #[serde(rename = "jti")]
    pub id: String,
    /// The kind of work that it is for.
    pub role: Role,
    /// Who or what it is for.
    #[serde(rename = "sub", default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The only edge id that it may use. A token without one can be shared by a fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edge: Option<EdgeId>,
    /// Its channels. An admin has all, whatever this says, and so has a relay without any.
    #[serde(default)]
    pub channels: Vec<ChannelPattern>,
    /// Labels that the edge cannot override.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// How the edge counts while it is away.
    #[serde(default, skip_serializing_if = "is_default")]
    pub presence: Presence,
    /// For an enrolment token, how many edges may enrol with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_uses: Option<u64>,
    /// When it was issued, in [`unix_seconds`].
    #[serde(rename = "iat")]
    pub issued_at: u64,
    /// The first of the [`unix_seconds`] in which it no longer works.
    #[serde(rename = "exp", default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<u64>,
    /// The key that signed the token, and by which its holder checks updates.
    pub update_key: UpdateKey,
    /// In a renewal that changes `update_key`, the former key's signature on the new one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endorsement: Option<Signature>,
    /// For a relay, the link's CA certificate, as DER in unpadded base64url.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

/// Whole seconds since 1970, as tokens count time.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Claims {
    /// The claims of a token that never expires and names no edge, channel, label or CA.
    pub fn new(id: String, role: Role, update_key: UpdateKey, now: SystemTime) -> Self {
        Self {
            id,
            role,
            name: None,
            edge: None,
            channels: Vec::new(),
            labels: Labels::default(),
            presence: Presence::default(),
            max_uses: None,
            issued_at: unix_seconds(now),
            expires_at: None,
            update_key,
            endorsement: None,
            ca: None,
        }
    }

    /// Reads a token's claims without checking its signature. They can be trusted only for one's own token.
    pub fn unverified(token: &str) -> Result<Self, NotAToken> {
        token::unverified_claims(token)
    }

    /// Pins the link's CA certificate.
    pub fn with_ca(self, certificate_der: &[u8]) -> Self {
        Self { ca: Some(URL_SAFE_NO_PAD.encode(certificate_der)), ..self }
    }

    /// The pinned CA certificate.
    pub fn ca_der(&self) -> Option<Vec<u8>> {
        URL_SAFE_NO_PAD.decode(self.ca.as_ref()?).ok()
    }

    /// Whether its time has run out.
    pub fn is_expired(&self, now: SystemTime) -> bool {
        self.expires_at.is_some_and(|expiry| unix_seconds(now) >= expiry)
    }

    /// Whether the channel is in its scope.
    pub fn covers(&self, channel: &ChannelName) -> bool {
        let matches =
            if self.role == Role::Relay { ChannelPattern::matches_for } else { ChannelPattern::grants };
        self.role == Role::Admin
            || (self.role == Role::Relay && self.channels.is_empty())
            || self.channels.iter().any(|pattern| matches(pattern, channel, self.edge.as_ref(), &self.labels))
    }

    /// Fails with a 403 unless the token has one of these roles.
    pub fn require_role(&self, allowed: &[Role]) -> Result<(), HttpError> {
        if allowed.contains(&self.role) {
            return Ok(());
        }
        let allowed = allowed.iter().map(|role| role.as_str()).collect::<Vec<_>>().join(" or ");
        Err(HttpError::forbidden(format!("this needs a token with the role {allowed}, not {}", self.role)))
    }

    /// Fails with a 403 unless the channel is in the token's scope.
    pub fn require_channel(&self, channel: &ChannelName) -> Result<(), HttpError> {
        if self.covers(channel) {
            return Ok(());
        }
        Err(HttpError::forbidden(format!(
            "the token does not cover the channel {channel}; make one with --channel {channel}"
        )))
    }

    /// Fails with a 403 if the token is bound to another edge id.
    pub fn require_edge(&self, edge: &EdgeId) -> Result<(), HttpError> {
        match &self.edge {
            Some(own) if own != edge => {
                Err(HttpError::forbidden(format!("the token is for the edge {own}, not {edge}")))
            }
            _ => Ok(()),
        }
    }
}
