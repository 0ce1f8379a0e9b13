//! An edge's token, and the claims that the client reads from it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use deltafan_core::token::{NotAToken, from_file_text, unverified_claims};
use deltafan_core::{EdgeId, Labels, Role, Signature, UpdateKey};
use serde::Deserialize;

/// Whatever a token claims, this bound keeps every sum of times far from overflow.
const LONGEST_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A token with its claims, which the client takes on trust. Only servers check a token's signature.
#[derive(Clone)]
pub struct Token {
    pub(crate) text: Arc<str>,
    /// The key that signs the updates on a connection which this token has opened.
    pub(crate) update_key: UpdateKey,
    /// The former key's signature of `update_key`, if a renewal has changed the key.
    endorsement: Option<Signature>,
    /// Whether the token opens no connection, and can only be traded for the edge's own.
    pub(crate) is_for_enrolment: bool,
    /// The only edge that may use the token, if it is bound to one.
    pub(crate) edge: Option<EdgeId>,
    pub(crate) labels: Labels,
    /// The time since the Unix epoch at which the token was issued.
    pub(crate) issued_at: Option<Duration>,
    /// `None` if the token never expires.
    pub(crate) lifetime: Option<Duration>,
}

#[derive(Deserialize)]
struct Claims {
    update_key: UpdateKey,
    endorsement: Option<Signature>,
    role: Option<Role>,
    edge: Option<EdgeId>,
    #[serde(default)]
    labels: Labels,
    #[serde(rename = "iat")]
    issued_at_seconds: Option<u64>,
    #[serde(rename = "exp")]
    expires_at_seconds: Option<u64>,
}

impl Token {
    /// Reads a token, which may have blank space around it.
    pub fn parse(text: &str) -> Result<Self, NotAToken> {
        let text = from_file_text(text)?;
        let claims: Claims = unverified_claims(text)?;
        let lifetime =
            claims.expires_at_seconds.zip(claims.issued_at_seconds).map(|(expires_at, issued_at)| {
                Duration::from_secs(expires_at.saturating_sub(issued_at)).min(LONGEST_LIFETIME)
            });
        Ok(Self {
            text: text.into(),
            update_key: claims.update_key,
            endorsement: claims.endorsement,
            is_for_enrolment: claims.role == Some(Role::Enroll),
            edge: claims.edge,
            labels: claims.labels,
            issued_at: claims.issued_at_seconds.map(Duration::from_secs),
            lifetime,
        })
    }

    /// The token as it is shown to a relay.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether `renewed` keeps this token's key, or carries that key's endorsement of the new one.
    pub(crate) fn vouches_for(&self, renewed: &Self) -> bool {
        let endorses = |endorsement: Signature| self.update_key.endorses(&renewed.update_key, &endorsement);
        renewed.update_key == self.update_key || renewed.endorsement.is_some_and(endorses)
    }
}

/// Leaves out the text, which is a secret.
impl fmt::Debug for Token {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Token").field("edge", &self.edge).finish_non_exhaustive()
    }
}
