//! A stand-in for the center: the versions that it publishes, and the tokens that it issues, renews and trades.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use deltafan_client::machine::Token;
use deltafan_core::protocol::Update;
use deltafan_core::{Change, ChannelName, Content, Position, SigningKey, Version};
use fastrand::Rng;
use serde_json::json;

use super::{MINUTE_MS, SECOND_MS, START_SECONDS};
use crate::client::facts::{Channel, Refusal, TokenId};

pub(super) const EDGE: &str = "edge";
const MOST_CHANNELS: usize = 2;
/// The channel that some tokens do not allow.
const RESTRICTED_CHANNEL: Channel = 1;
/// Each fault publishes at most one version, and the start and the calm one each.
const MOST_VERSIONS: u32 = super::FAULTS_PER_STORM as u32 + 2;

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_seed(&[1; 32]));
static NAMES: LazyLock<Vec<ChannelName>> = LazyLock::new(|| {
    (0..MOST_CHANNELS).map(|channel| format!("channel-{channel}").parse().expect("a name")).collect()
});
/// Every version of every channel. All seeds share them, because signing would take much of a seed's time.
static SNAPSHOTS: LazyLock<Vec<Vec<Update>>> = LazyLock::new(|| {
    let versions_of = |name| (0..=MOST_VERSIONS).map(|version| signed_snapshot(name, version)).collect();
    NAMES.iter().map(versions_of).collect()
});

fn signed_snapshot(name: &ChannelName, version: u32) -> Update {
    let content = Content::from_changes([Change::put("key".parse().expect("a key"), version.to_string())]);
    let position = Position { version: version.into(), digest: content.digest() };
    Update {
        channel: name.clone(),
        from: Version::ZERO,
        version: position.version,
        digest: position.digest,
        sig: KEY.sign(name, &position),
        deleted: false,
        empty_sig: None,
        rolled_back: Default::default(),
        changes: content.snapshot().into(),
    }
}

pub(super) fn name_of(channel: Channel) -> ChannelName {
    NAMES[channel].clone()
}

pub(super) fn channel_named(name: &ChannelName) -> Channel {
    NAMES.iter().position(|known| known == name).expect("the client follows only the world's channels")
}

pub(super) fn snapshot(channel: Channel, version: u32) -> Update {
    SNAPSHOTS[channel][version as usize].clone()
}

/// A snapshot of a version that is never published, with the signature of another.
pub(super) fn forged_snapshot(channel: Channel) -> Update {
    Update { version: (MOST_VERSIONS + 1).into(), ..snapshot(channel, 1) }
}

pub(super) struct Center {
    /// The newest version of each channel.
    pub(super) versions: Vec<u32>,
    /// The newest version of each channel whose ack the center has heard.
    pub(super) confirmed: Vec<u32>,
    /// How long each token lasts, if tokens expire.
    lifetime_ms: Option<u64>,
    /// Whether the first tokens of a family lack [`RESTRICTED_CHANNEL`]. A successor allows every channel.
    restricts_first_tokens: bool,
    families: Vec<Family>,
    /// Every token that was issued, by its serial.
    tokens: Vec<Issued>,
}

/// What the center keeps for the tokens that descend from one in the client's source.
#[derive(Default)]
struct Family {
    /// Grows each time that an operator revokes the family's tokens in favour of a successor.
    generation: u32,
    /// Whether an expired token may be traded for the successor too.
    is_readmitted: bool,
    /// The secret with which the edge has enrolled.
    secret: Option<String>,
}

struct Issued {
    id: TokenId,
    token: Token,
    generation: u32,
    expires_at_ms: Option<u64>,
}

/// Why the center gives no token for a trade.
pub(super) enum NoTrade {
    Refused(Refusal),
    /// The token is good, and the center holds no other in its place.
    NoSuccessor,
}

impl Center {
    pub(super) fn new(random: &mut Rng) -> Self {
        let channel_count = random.usize(1..=MOST_CHANNELS);
        Self {
            versions: vec![0; channel_count],
            confirmed: vec![0; channel_count],
            lifetime_ms: (random.u8(..4) > 0).then(|| random.u64(10..=30) * MINUTE_MS),
            restricts_first_tokens: random.u8(..3) == 0,
            families: Vec::new(),
            tokens: Vec::new(),
        }
    }

    pub(super) fn channel_count(&self) -> usize {
        self.versions.len()
    }

    pub(super) fn token(&self, id: TokenId) -> Token {
        self.tokens[id.serial].token.clone()
    }

    /// Each token's text begins with its serial.
    pub(super) fn id_of(&self, token: &Token) -> TokenId {
        let (serial, _) = token.text().split_once('.').expect("a token has three parts");
        self.tokens[serial.parse::<usize>().expect("a serial")].id
    }

    pub(super) fn expires_at_ms(&self, id: TokenId) -> Option<u64> {
        self.tokens[id.serial].expires_at_ms
    }

    pub(super) fn has_expired(&self, id: TokenId, now_ms: u64) -> bool {
        self.expires_at_ms(id).is_some_and(|expires_at_ms| expires_at_ms <= now_ms)
    }

    pub(super) fn is_revoked(&self, id: TokenId) -> bool {
        self.tokens[id.serial].generation < self.families[id.family].generation
    }

    pub(super) fn allows(&self, id: TokenId, channel: Channel) -> bool {
        let is_restricted = self.restricts_first_tokens && self.tokens[id.serial].generation == 0;
        !(is_restricted && channel == RESTRICTED_CHANNEL)
    }

    /// Issues a token for the client's source.
    pub(super) fn issue_new_family(&mut self, now_ms: u64) -> TokenId {
        self.families.push(Family::default());
        self.issue(self.families.len() - 1, now_ms)
    }

    /// Issues a token for the client's source that never expires, and serves only to enrol.
    pub(super) fn issue_for_enrolment(&mut self) -> TokenId {
        let id = TokenId { family: self.families.len(), serial: self.tokens.len(), is_for_enrolment: true };
        self.families.push(Family::default());
        self.record(id, json!({"role": "enroll"}), None)
    }

    /// Issues a token of the family's present generation. Each generation has other labels.
    pub(super) fn issue(&mut self, family: usize, now_ms: u64) -> TokenId {
        let id = TokenId { family, serial: self.tokens.len(), is_for_enrolment: false };
        let expires_at_ms = self.lifetime_ms.map(|lifetime_ms| now_ms + lifetime_ms);
        let unix_seconds = |ms: u64| START_SECONDS + ms / SECOND_MS;
        let claims = json!({
            "edge": EDGE,
            "labels": {"generation": self.families[family].generation.to_string()},
            "iat": unix_seconds(now_ms),
            "exp": expires_at_ms.map(unix_seconds),
        });
        self.record(id, claims, expires_at_ms)
    }

    fn record(&mut self, id: TokenId, mut claims: serde_json::Value, expires_at_ms: Option<u64>) -> TokenId {
        claims["update_key"] = json!(KEY.update_key());
        let text = format!("{}.{}.unsigned", id.serial, URL_SAFE_NO_PAD.encode(claims.to_string()));
        let token = Token::parse(&text).expect("the client can read the center's tokens");
        self.tokens.push(Issued {
            id,
            token,
            generation: self.families[id.family].generation,
            expires_at_ms,
        });
        id
    }

    /// Revokes the family's tokens, and holds a successor for any of them that has not expired.
    pub(super) fn change_labels(&mut self, family: usize) {
        self.families[family].generation += 1;
    }

    /// As [`Self::change_labels`], for expired tokens too.
    pub(super) fn readmit(&mut self, family: usize) {
        self.change_labels(family);
        self.families[family].is_readmitted = true;
    }

    pub(super) fn trade(&mut self, shown: TokenId, secret: &str, now_ms: u64) -> Result<TokenId, NoTrade> {
        let has_successor = self.is_revoked(shown);
        let has_expired = self.has_expired(shown, now_ms);
        let family = &mut self.families[shown.family];
        if shown.is_for_enrolment {
            family.secret.get_or_insert_with(|| secret.to_owned());
        }
        if family.secret.as_ref().is_some_and(|known| known != secret) {
            Err(NoTrade::Refused(Refusal::WrongSecret))
        } else if has_expired && !(has_successor && family.is_readmitted) {
            Err(NoTrade::Refused(Refusal::Expired))
        } else if has_successor || shown.is_for_enrolment {
            Ok(self.issue(shown.family, now_ms))
        } else {
            Err(NoTrade::NoSuccessor)
        }
    }
}
