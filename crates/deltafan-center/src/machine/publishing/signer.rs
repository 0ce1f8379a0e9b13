//! The center's signing keys, as the state machine uses them.

use aws_lc_rs::{constant_time, hmac};
use bytes::Bytes;
use deltafan_core::{ChannelName, SignedPosition, SigningKey, UpdateKey};

const TAG_BYTES: usize = 16;

#[derive(Debug)]
pub(crate) struct Signer {
    keys: Vec<SigningKey>,
    /// An HMAC key for each of `keys`. It proves what only the center itself checks, at far less cost than a signature.
    sealing_keys: Vec<hmac::Key>,
    /// Grows each time that the keys change.
    epoch: u32,
}

impl Signer {
    pub(crate) fn new(keys: Vec<SigningKey>) -> Self {
        let sealing_keys =
            keys.iter().map(|key| hmac::Key::new(hmac::HMAC_SHA256, &key.to_pkcs8())).collect();
        Self { keys, sealing_keys, epoch: 0 }
    }

    pub(crate) fn replace_keys(&mut self, keys: Vec<SigningKey>) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::new(keys) };
    }

    /// Oldest first.
    pub(crate) fn keys(&self) -> &[SigningKey] {
        &self.keys
    }

    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// What a relay says of a position counts only if this is true of it.
    pub(crate) fn has_signed(&self, channel: &ChannelName, position: &SignedPosition) -> bool {
        position.is_vouched_for(channel, &self.update_keys())
    }

    /// Whether the center signed the position as the one that deleted the channel.
    pub(crate) fn has_signed_deletion(&self, channel: &ChannelName, position: &SignedPosition) -> bool {
        self.has_signed(channel, position) && position.bears_out(channel, true, &self.update_keys())
    }

    fn update_keys(&self) -> Vec<UpdateKey> {
        self.keys.iter().map(SigningKey::update_key).collect()
    }

    /// `text`, followed by a proof that the center said it of `channel`.
    pub(crate) fn seal(&self, channel: &ChannelName, text: &[u8]) -> Bytes {
        let mut sealed = text.to_vec();
        if let Some(newest) = self.sealing_keys.last() {
            sealed.extend_from_slice(&tag(newest, channel, text).as_ref()[..TAG_BYTES]);
        }
        sealed.into()
    }

    /// The text, if an active key sealed it for `channel`.
    pub(crate) fn unseal<'a>(&self, channel: &ChannelName, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (text, given) = sealed.split_last_chunk::<TAG_BYTES>()?;
        let fits = |key| {
            constant_time::verify_slices_are_equal(&tag(key, channel, text).as_ref()[..TAG_BYTES], given)
                .is_ok()
        };
        self.sealing_keys.iter().any(fits).then_some(text)
    }
}

fn tag(key: &hmac::Key, channel: &ChannelName, text: &[u8]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(key);
    context.update(channel.as_str().as_bytes());
    context.update(b"\n");
    context.update(text);
    context.sign()
}
