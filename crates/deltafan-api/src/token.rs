//! Tokens, and the keys that sign them.
//!
//! `GET /v1/backup` belongs with these, since its response (`application/octet-stream`) holds the keys.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use deltafan_core::{ChannelPattern, EdgeId, Labels, Presence, Role, is_default};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Timestamp, schema};

/// How long a token lives: a duration such as `365d`, or `never`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Ttl {
    /// It does not expire.
    Never,
    /// It expires this long after it is issued or renewed.
    After(Duration),
}

/// Text that is not a [`Ttl`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a ttl: write a duration from 1s to 100y, such as 30d, or never")]
pub struct TtlError(String);

impl FromStr for Ttl {
    type Err = TtlError;

    fn from_str(text: &str) -> Result<Self, TtlError> {
        const LONGEST_SECONDS: u64 = 36_525 * 24 * 60 * 60;
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self::Never);
        }
        match humantime::parse_duration(text) {
            Ok(ttl) if (1..=LONGEST_SECONDS).contains(&ttl.as_secs()) => Ok(Self::After(ttl)),
            _ => Err(TtlError(text.to_owned())),
        }
    }
}

impl fmt::Display for Ttl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Never => formatter.write_str("never"),
            Self::After(ttl) => humantime::format_duration(*ttl).fmt(formatter),
        }
    }
}

impl TryFrom<String> for Ttl {
    type Error = TtlError;

    fn try_from(text: String) -> Result<Self, TtlError> {
        text.parse()
    }
}

impl From<Ttl> for String {
    fn from(ttl: Ttl) -> Self {
        ttl.to_string()
    }
}

/// The body of `POST /v1/tokens`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// What the token may do.
    #[schema(value_type = schema::Role)]
    pub role: Role,
    /// Who or what it is for. History shows it as the author.
    pub name: Option<String>,
    /// The only edge id that may use it. Without one, a fleet may share an edge token.
    #[schema(value_type = Option<schema::Name>)]
    pub edge: Option<EdgeId>,
    /// Its channels: `*` matches any run of characters, `{edge}` stands for `edge`, and `{label.NAME}` for a
    /// label. An edge or enrolment token needs some; a publisher, viewer or relay without any gets `*`.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub channels: Vec<ChannelPattern>,
    /// Labels that an edge cannot override.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// How its edge counts while it is away; `steady` by default.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(value_type = schema::Presence)]
    pub presence: Presence,
    /// For an enrolment token, how many edges may enrol with it; 100,000 by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub max_uses: Option<u32>,
    /// A duration or `never`. By default 365d, and never for a relay.
    #[schema(value_type = Option<String>, example = "365d")]
    pub ttl: Option<Ttl>,
}

impl TokenRequest {
    /// A request for a token of this role, with every default.
    pub fn new(role: Role) -> Self {
        Self {
            role,
            name: None,
            edge: None,
            channels: Vec::new(),
            labels: Labels::default(),
            presence: Presence::Steady,
            max_uses: None,
            ttl: None,
        }
    }
}

/// The most tokens in one call of `POST /v1/tokens/bulk`.
pub const MAX_BULK_TOKENS: usize = 100_000;

/// The body of `POST /v1/tokens/bulk`: all are made, or none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkTokenRequest {
    /// At most 100,000.
    pub tokens: Vec<TokenRequest>,
}

/// The response to `POST /v1/tokens`. The center does not keep the token, and cannot show it again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    /// The id to revoke it by.
    pub id: String,
    /// The token itself.
    pub token: String,
    /// The edge id that it is bound to.
    #[schema(value_type = Option<schema::Name>)]
    pub edge: Option<EdgeId>,
    /// When it expires, if ever.
    pub expires_at: Option<Timestamp>,
}

/// The response to `POST /v1/tokens/bulk`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct IssuedTokens {
    /// In the order asked for.
    pub tokens: Vec<IssuedToken>,
}

/// The response to `GET /v1/whoami` and to `DELETE /v1/tokens/{id}`, which revokes; a row of [`TokenList`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenInfo {
    /// The id to revoke it by. Renewals keep it.
    pub id: String,
    /// What it may do.
    #[schema(value_type = schema::Role)]
    pub role: Role,
    /// Who or what it is for.
    pub name: Option<String>,
    /// The edge id that it is bound to.
    #[schema(value_type = Option<schema::Name>)]
    pub edge: Option<EdgeId>,
    /// Its channels.
    #[schema(value_type = Vec<String>)]
    pub channels: Vec<ChannelPattern>,
    /// The labels that it fixes.
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// How its edge counts while it is away.
    #[serde(default)]
    #[schema(value_type = schema::Presence)]
    pub presence: Presence,
    /// When it was issued or last renewed.
    pub issued_at: Timestamp,
    /// When it expires, if ever.
    pub expires_at: Option<Timestamp>,
    /// When it was revoked, if it was.
    pub revoked_at: Option<Timestamp>,
    /// The id of the token that its holder gets in its place, after a change of labels or a readmission.
    pub successor: Option<String>,
    /// For an enrolment token, how many edges may enrol with it.
    pub max_uses: Option<u64>,
    /// In a list, how many have.
    pub uses: Option<u64>,
}

/// The body of `POST /v1/edges/{edge}/labels`. Labels that it does not name stay.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelRequest {
    /// The labels to add or change.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub set: Labels,
    /// The names of the labels to remove.
    #[serde(default)]
    pub remove: Vec<String>,
}

/// The body of `POST /v1/edges/{edge}/readmit`; it may be empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadmitRequest {
    /// The id of the token that the edge holds; by default the newest that is bound to it.
    pub token: Option<String>,
    /// Channels to add to its scope.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub channels: Vec<ChannelPattern>,
}

/// The response to a change of one edge's tokens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeTokens {
    /// The tokens that the edge is to have from now on; after a revocation, those that it has lost.
    pub tokens: Vec<TokenInfo>,
}

/// The query of `GET /v1/tokens`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TokensQuery {
    /// Only tokens of this role.
    #[param(value_type = Option<schema::Role>, inline)]
    pub role: Option<Role>,
    /// Only tokens bound to this edge id.
    #[param(value_type = Option<String>)]
    pub edge: Option<EdgeId>,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/tokens`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenList {
    /// One page, by id.
    pub tokens: Vec<TokenInfo>,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

/// The response to `GET /v1/keys`, which needs no token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PublicKeys {
    /// The raw Ed25519 keys that check updates, in unpadded base64url, oldest first.
    pub keys: Vec<String>,
}

/// The response to `GET /v1/keys/generations`, `POST /v1/keys/rotate` and `POST /v1/keys/retire`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyGenerations {
    /// The active generations, oldest first. All sign updates; the last signs new tokens.
    pub generations: Vec<KeyGeneration>,
}

/// One generation of the signing key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyGeneration {
    /// Its number, from 0.
    pub generation: u32,
    /// Its public key, in unpadded base64url.
    pub key: String,
    /// The tokens signed by it that are neither expired, revoked nor renewed under a newer one.
    pub live_tokens: u64,
}

/// The body of `POST /v1/keys/retire`, which drops every generation but the newest; it may be empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RetireRequest {
    /// Retires them even though live tokens will stop working.
    #[serde(default)]
    pub force: bool,
}

/// The body of `POST /v1/revocations`, which revokes many tokens at once and gives a 204.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeRequest {
    /// At most 100,000. They need not be listed: a restore loses the records of the newest tokens.
    pub ids: Vec<String>,
}
