//! The center's signatures, which keep a relay from altering what it passes on.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use crate::{ChannelName, Digest, Position, Version, position::fixed_bytes};

fixed_bytes!(
    /// An Ed25519 signature over a channel and a position.
    Signature,
    64,
    |bytes| URL_SAFE_NO_PAD.encode(bytes),
    |text| URL_SAFE_NO_PAD.decode(text).ok(),
    "signature",
    "it is 64 bytes in unpadded base64url"
);
fixed_bytes!(
    /// The public key that checks a [`Signature`].
    UpdateKey,
    32,
    |bytes| URL_SAFE_NO_PAD.encode(bytes),
    |text| URL_SAFE_NO_PAD.decode(text).ok(),
    "update key",
    "it is 32 bytes in unpadded base64url"
);

fn statement(channel: &ChannelName, position: &Position) -> String {
    format!("deltafan/1\n{channel}\n{}\n{}", position.version, position.digest)
}

fn empty_statement(channel: &ChannelName, version: Version, deleted: bool) -> String {
    format!("deltafan/empty/1\n{channel}\n{version}\n{}", if deleted { "deleted" } else { "emptied" })
}

fn succession(successor: &UpdateKey) -> String {
    format!("deltafan/key/1\n{successor}")
}

impl UpdateKey {
    /// Whether this key named `successor` as the center's next. A renewed token passes through a
    /// relay, which must not be able to put a key of its own in it.
    pub fn endorses(&self, successor: &UpdateKey, endorsement: &Signature) -> bool {
        self.verifies_text(&succession(successor), endorsement)
    }

    /// Whether this key signed `position` of `channel`.
    pub fn verifies(&self, channel: &ChannelName, position: &Position, signature: &Signature) -> bool {
        self.verifies_text(&statement(channel, position), signature)
    }

    /// Whether this key signed that the empty `version` deleted `channel`, or that it did not.
    pub fn verifies_empty(
        &self,
        channel: &ChannelName,
        version: Version,
        deleted: bool,
        signature: &Signature,
    ) -> bool {
        self.verifies_text(&empty_statement(channel, version, deleted), signature)
    }

    fn verifies_text(&self, text: &str, signature: &Signature) -> bool {
        UnparsedPublicKey::new(&ED25519, self.as_bytes())
            .verify(text.as_bytes(), signature.as_bytes())
            .is_ok()
    }
}

/// One of the center's private keys.
#[derive(Clone, Debug)]
pub struct SigningKey(std::sync::Arc<Ed25519KeyPair>);

impl SigningKey {
    /// The key that these secret bytes stand for.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are an Ed25519 seed").into())
    }

    /// The public half.
    pub fn update_key(&self) -> UpdateKey {
        UpdateKey(self.0.public_key().as_ref().try_into().expect("an Ed25519 public key has 32 bytes"))
    }

    /// Signs `position` of `channel`.
    pub fn sign(&self, channel: &ChannelName, position: &Position) -> Signature {
        self.sign_text(&statement(channel, position))
    }

    /// Signs whether the empty `version` deleted `channel`, or only removed its keys.
    pub fn sign_empty(&self, channel: &ChannelName, version: Version, deleted: bool) -> Signature {
        self.sign_text(&empty_statement(channel, version, deleted))
    }

    /// Tells those who trust this key to trust `successor`.
    pub fn endorse(&self, successor: &UpdateKey) -> Signature {
        self.sign_text(&succession(successor))
    }

    fn sign_text(&self, text: &str) -> Signature {
        let signature = self.0.sign(text.as_bytes());
        Signature(signature.as_ref().try_into().expect("an Ed25519 signature has 64 bytes"))
    }

    /// The key as PKCS #8 DER, for the library that signs tokens.
    pub fn to_pkcs8(&self) -> Vec<u8> {
        self.0.to_pkcs8v1().expect("a key made from a seed can be written out").as_ref().to_vec()
    }
}

/// A position with one signature by each of the center's active keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedPosition {
    pub position: Position,
    /// Oldest key first.
    pub signatures: Vec<(UpdateKey, Signature)>,
    /// For a version without keys, each key's signature of whether it deleted the channel.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub empty_signatures: Vec<(UpdateKey, Signature)>,
}

impl SignedPosition {
    /// Signs with each of `keys`. `deleted` says whether this version deleted the channel.
    pub fn sign(keys: &[SigningKey], channel: &ChannelName, position: Position, deleted: bool) -> Self {
        let signatures = keys.iter().map(|key| (key.update_key(), key.sign(channel, &position))).collect();
        let empty_signers = if position.digest == Digest::EMPTY { keys } else { &[] };
        let empty_signatures = empty_signers
            .iter()
            .map(|key| (key.update_key(), key.sign_empty(channel, position.version, deleted)))
            .collect();
        Self { position, signatures, empty_signatures }
    }

    /// A position that no key vouches for.
    pub fn unsigned(position: Position) -> Self {
        Self { position, signatures: Vec::new(), empty_signatures: Vec::new() }
    }

    /// The signature by `key`, unchecked.
    pub fn signature_by(&self, key: &UpdateKey) -> Option<Signature> {
        made_by(key, &self.signatures)
    }

    /// The signature by `key` of whether this empty version deleted the channel, unchecked.
    pub fn empty_signature_by(&self, key: &UpdateKey) -> Option<Signature> {
        made_by(key, &self.empty_signatures)
    }

    /// Whether one of the `trusted` keys signed, and none of their signatures is wrong.
    pub fn is_vouched_for(&self, channel: &ChannelName, trusted: &[UpdateKey]) -> bool {
        let mut by_trusted = self.signatures.iter().filter(|(key, _)| trusted.contains(key)).peekable();
        by_trusted.peek().is_some()
            && by_trusted.all(|(key, signature)| key.verifies(channel, &self.position, signature))
    }

    /// Whether each of the `trusted` keys that signed has also signed this value of `deleted`. Only an empty version can delete.
    pub fn bears_out(&self, channel: &ChannelName, deleted: bool, trusted: &[UpdateKey]) -> bool {
        if self.position.digest != Digest::EMPTY {
            return !deleted && self.empty_signatures.is_empty();
        }
        self.signatures.iter().filter(|(key, _)| trusted.contains(key)).all(|(key, _)| {
            let signature = self.empty_signature_by(key);
            signature.is_some_and(|it| key.verifies_empty(channel, self.position.version, deleted, &it))
        })
    }
}

fn made_by(key: &UpdateKey, signatures: &[(UpdateKey, Signature)]) -> Option<Signature> {
    signatures.iter().find_map(|(signer, signature)| (signer == key).then_some(*signature))
}
