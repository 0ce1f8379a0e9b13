//! The signing keys and revocations that the relay has from the center.
//!
//! A center that was restored from a backup has forgotten its later revocations. The relay therefore gives back those
//! that a welcome lacks, and keeps them in force until the center has said which of them it took.

use std::{collections::BTreeSet, mem, sync::Arc};

use deltafan_core::UpdateKey;
use deltafan_link::Trust;
use deltafan_server::token::split_revocation;

#[derive(Debug)]
pub(super) struct HeldTrust {
    keys: Arc<[UpdateKey]>,
    /// The revocations of the center's last whole trust. The shell shares this set.
    revoked: Arc<BTreeSet<String>>,
    /// The revocations that have come since. They are kept apart until somebody needs them all, because adding one to
    /// `revoked` would copy that whole set.
    revoked_later: BTreeSet<String>,
    /// What an earlier center revoked, and the present one has yet to take back or to drop.
    returned: BTreeSet<String>,
}

impl HeldTrust {
    pub(super) fn new(trust: Trust) -> Self {
        Self {
            keys: trust.keys.into(),
            revoked: trust.revoked,
            revoked_later: BTreeSet::new(),
            returned: BTreeSet::new(),
        }
    }

    pub(super) fn keys(&self) -> &Arc<[UpdateKey]> {
        &self.keys
    }

    /// The revocations that the relay has given back to the present center.
    pub(super) fn returned(&self) -> &BTreeSet<String> {
        &self.returned
    }

    /// The trust as the center has it, which is what children are given. It lacks the revocations that were given back.
    pub(super) fn of_center(&mut self) -> Trust {
        if !self.revoked_later.is_empty() {
            Arc::make_mut(&mut self.revoked).extend(mem::take(&mut self.revoked_later));
        }
        Trust { keys: self.keys.to_vec(), revoked: Arc::clone(&self.revoked) }
    }

    /// The revocations in `trust` that the relay does not have yet.
    pub(super) fn unknown_revocations(&self, trust: &Trust) -> Vec<String> {
        let is_unknown = |id: &&String| !self.revoked.contains(*id) && !self.revoked_later.contains(*id);
        trust.revoked.iter().filter(is_unknown).cloned().collect()
    }

    pub(super) fn revoke(&mut self, ids: &[String]) {
        self.revoked_later.extend(ids.iter().cloned());
    }

    /// Takes the trust of a center's welcome, and returns the trust to enforce. The caller must send
    /// [`Self::returned`] to that center.
    pub(super) fn take_welcome(&mut self, trust: Trust) -> Trust {
        let mut missing = mem::take(&mut self.returned);
        missing.extend(self.of_center().revoked.difference(&trust.revoked).cloned());
        missing.retain(|revocation| {
            // The center takes back only what it can verify.
            let (_id, proof) = split_revocation(revocation);
            proof.is_some() && !trust.revoked.contains(revocation)
        });
        self.set(trust, missing)
    }

    /// Takes the center's word that it did not take back these revocations, and returns the trust to enforce.
    pub(super) fn drop_returned(&mut self, dropped: &[String]) -> Trust {
        let mut returned = mem::take(&mut self.returned);
        for revocation in dropped {
            returned.remove(revocation);
        }
        let trust = self.of_center();
        self.set(trust, returned)
    }

    /// Replaces all that the relay knew, and returns the trust to enforce.
    pub(super) fn replace(&mut self, trust: Trust) -> Trust {
        self.set(trust, BTreeSet::new())
    }

    fn set(&mut self, mut trust: Trust, returned: BTreeSet<String>) -> Trust {
        self.keys = trust.keys.as_slice().into();
        self.revoked = Arc::clone(&trust.revoked);
        self.revoked_later = BTreeSet::new();
        if !returned.is_empty() {
            Arc::make_mut(&mut trust.revoked).extend(returned.iter().cloned());
        }
        self.returned = returned;
        trust
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trust(revoked: &[&str]) -> Trust {
        Trust { keys: Vec::new(), revoked: Arc::new(revoked.iter().map(ToString::to_string).collect()) }
    }

    #[test]
    fn revocations_that_a_welcome_lacks_stay_in_force_until_the_center_drops_them() {
        let mut held = HeldTrust::new(trust(&["a proof", "b proof", "unproven"]));
        held.revoke(&["c proof".into()]);

        assert_eq!(held.take_welcome(trust(&["a proof"])), trust(&["a proof", "b proof", "c proof"]));
        assert_eq!(Vec::from_iter(held.returned()), ["b proof", "c proof"]);
        assert_eq!(held.of_center(), trust(&["a proof"]));
        assert_eq!(held.drop_returned(&["b proof".into()]), trust(&["a proof", "c proof"]));
    }

    #[test]
    fn revocation_that_was_given_back_is_given_again_to_the_next_center() {
        let mut held = HeldTrust::new(trust(&["a proof"]));
        held.take_welcome(trust(&[]));
        assert_eq!(held.take_welcome(trust(&[])), trust(&["a proof"]));
        assert_eq!(Vec::from_iter(held.returned()), ["a proof"]);
    }
}
