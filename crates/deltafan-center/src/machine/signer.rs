//! The center's signing keys, as the state machine uses them.

use deltafan_core::{ChannelName, SignedPosition, SigningKey};

#[derive(Debug)]
pub(crate) struct Signer {
    keys: Vec<SigningKey>,
    /// Grows each time that the keys change.
    epoch: u32,
}

impl Signer {
    pub(crate) fn new(keys: Vec<SigningKey>) -> Self {
        Self { keys, epoch: 0 }
    }

    pub(crate) fn replace_keys(&mut self, keys: Vec<SigningKey>) {
        (self.keys, self.epoch) = (keys, self.epoch.wrapping_add(1));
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
        let keys: Vec<_> = self.keys.iter().map(SigningKey::update_key).collect();
        position.is_vouched_for(channel, &keys)
    }
}
