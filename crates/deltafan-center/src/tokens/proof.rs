//! Proofs of revocations, and of the list of signing keys. Relays keep them, and give them back to a center that has
//! been restored.
//!
//! Only the root secret makes one, so a relay can return what a center once revoked, and nothing else. A proof also
//! says for how long it is needed, so that one which was rightly dropped is not taken back.

use std::time::SystemTime;

use aws_lc_rs::{constant_time, hmac};
use deltafan_link::Trust;
use deltafan_server::token::{split_revocation, unix_seconds};

use super::record::Revoked;
use crate::keys::RootSecret;

/// A tag is short, because every relay holds one for each revocation. That is safe, since the only way to test a guess
/// is to send it to the center.
const TAG_BYTES: usize = 10;

#[derive(Clone)]
pub(super) struct Prover(hmac::Key);

impl Prover {
    pub(super) fn new(secret: &RootSecret) -> Self {
        Self(secret.revocation_key())
    }

    /// The revocation as relays hold it: `ID NEEDED_UNTIL.GENERATION.TAG`.
    pub(super) fn write(&self, id: &str, revoked: &Revoked) -> String {
        let field = |number: Option<u64>| number.map(|number| format!("{number:x}")).unwrap_or_default();
        self.prove(&format!(
            "{id} {}.{}",
            field(revoked.needed_until),
            field(revoked.generation.map(u64::from))
        ))
    }

    /// Reads what [`Self::write`] wrote: the id, and its revocation as if made `now`. Any other text gives `None`.
    pub(super) fn read(&self, text: &str, now: SystemTime) -> Option<(String, Revoked)> {
        let (id, proof) = split_revocation(text);
        let mut fields = proof?.split('.');
        let revoked = Revoked {
            at: unix_seconds(now),
            needed_until: u64::from_str_radix(fields.next()?, 16).ok(),
            generation: u32::from_str_radix(fields.next()?, 16).ok(),
        };
        constant_time::verify_slices_are_equal(self.write(id, &revoked).as_bytes(), text.as_bytes()).ok()?;
        Some((id.to_owned(), revoked))
    }

    /// A list of the signing keys as relays hold it: `signing-keys LIST.TAG`. No key follows from it without the
    /// root secret.
    pub(super) fn write_keys(&self, list: &[u8]) -> String {
        self.prove(&format!("{} {}", Trust::KEY_LIST, hex::encode(list)))
    }

    /// The list that [`Self::write_keys`] wrote. `None` for any other text.
    pub(super) fn read_keys(&self, text: &str) -> Option<Vec<u8>> {
        let proof = text.strip_prefix(Trust::KEY_LIST)?.strip_prefix(' ')?;
        let (list, _tag) = proof.split_once('.')?;
        let list = hex::decode(list).ok()?;
        constant_time::verify_slices_are_equal(self.write_keys(&list).as_bytes(), text.as_bytes()).ok()?;
        Some(list)
    }

    fn prove(&self, statement: &str) -> String {
        let tag = hmac::sign(&self.0, statement.as_bytes());
        format!("{statement}.{}", hex::encode(&tag.as_ref()[..TAG_BYTES]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_of_keys_cannot_be_altered_or_taken_from_another_center() {
        let own = Prover::new(&RootSecret::generate(&[]).unwrap());
        let other = Prover::new(&RootSecret::generate(&[]).unwrap());
        let text = own.write_keys(&[0xab, 0xcd]);
        assert_eq!(own.read_keys(&text), Some(vec![0xab, 0xcd]));
        assert_eq!(other.read_keys(&text), None);
        assert_eq!(own.read_keys(&text.replacen("abcd", "abce", 1)), None);
        assert!(own.read(&text, SystemTime::now()).is_none());
    }

    #[test]
    fn proof_fits_only_its_id_terms_and_center() {
        let own = Prover::new(&RootSecret::generate(&[]).unwrap());
        let other = Prover::new(&RootSecret::generate(&[]).unwrap());
        let text = own.write("abc", &Revoked { at: 1, needed_until: Some(255), generation: Some(2) });
        let (id, read) = own.read(&text, SystemTime::now()).unwrap();
        assert_eq!(id, "abc");
        assert_eq!(read.needed_until, Some(255));
        assert_eq!(read.generation, Some(2));
        assert!(other.read(&text, SystemTime::now()).is_none());
        for altered in
            [text.replacen("abc", "abd", 1), text.replacen(" ff.", " .", 1), "abc ff.2.".into(), "abc".into()]
        {
            assert!(own.read(&altered, SystemTime::now()).is_none(), "{altered}");
        }
    }
}
