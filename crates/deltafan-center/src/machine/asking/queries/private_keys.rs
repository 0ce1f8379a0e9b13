//! Telling whether a value holds a private key, so that no diff shows it.
//!
//! The whole value is then hidden, since a key may be indented, escaped or wrapped anywhere in it.

/// Any of these gives a key away.
const MARKS: [&str; 9] = [
    // PEM, OpenSSH and OpenPGP; then the SSH2 format.
    "PRIVATE KEY-",
    "PRIVATE KEY BLOCK-",
    "PRIVATE KEY ----",
    // "PRIVATE KEY-" in base64 at each alignment, as in a Kubernetes secret.
    "UFJJVkFURSBLRVkt",
    "BSSVZBVEUgS0VZL",
    "QUklWQVRFIEtFWS",
    "PuTTY-User-Key-File-",
    "AGE-SECRET-KEY-",
    "BEGIN OpenVPN Static key",
];
/// So does each of these pairs: a JSON Web Key, private or symmetric, and WireGuard's configuration.
const PAIRS: [[&str; 2]; 3] = [["\"kty\"", "\"d\""], ["\"kty\"", "\"k\""], ["[Interface]", "PrivateKey"]];

pub(crate) fn has_private_key(text: &str) -> bool {
    let has = |mark: &&str| text.contains(mark);
    MARKS.iter().any(has) || PAIRS.iter().any(|pair| pair.iter().all(has))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_dashboard_has_the_same_marks() {
        let script = include_str!("../../../../dashboard/text/private-keys.js");
        let singles = super::MARKS.map(|mark| vec![mark]);
        for marks in singles.into_iter().chain(super::PAIRS.map(Vec::from)) {
            assert!(script.lines().any(|line| marks.iter().all(|mark| line.contains(mark))), "{marks:?}");
        }
    }
}
