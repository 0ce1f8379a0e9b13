//! Telling whether a value holds a private key, so that no diff shows it.
//!
//! The whole value is then hidden, since a key may be indented, escaped or wrapped anywhere in it.

/// A value that contains any of these texts holds a private key.
const SIGNS: [&str; 9] = [
    // These three are the headers of PEM and OpenSSH, of OpenPGP, and of the SSH2 format.
    "PRIVATE KEY-",
    "PRIVATE KEY BLOCK-",
    "PRIVATE KEY ----",
    // These three are "PRIVATE KEY-" in base64 at each alignment, as in a Kubernetes secret.
    "UFJJVkFURSBLRVkt",
    "BSSVZBVEUgS0VZL",
    "QUklWQVRFIEtFWS",
    "PuTTY-User-Key-File-",
    "AGE-SECRET-KEY-",
    "BEGIN OpenVPN Static key",
];
/// So does a value that contains both texts of one of these pairs. They find a private JSON Web Key, a symmetric
/// one, and WireGuard's configuration.
const PAIRS: [[&str; 2]; 3] = [["\"kty\"", "\"d\""], ["\"kty\"", "\"k\""], ["[Interface]", "PrivateKey"]];

pub(crate) fn has_private_key(text: &str) -> bool {
    let has = |sign: &&str| text.contains(sign);
    SIGNS.iter().any(has) || PAIRS.iter().any(|pair| pair.iter().all(has))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_dashboard_has_the_same_signs() {
        let script = include_str!("../../../../dashboard/text/private-keys.js");
        let singles = super::SIGNS.map(|sign| vec![sign]);
        for signs in singles.into_iter().chain(super::PAIRS.map(Vec::from)) {
            assert!(script.lines().any(|line| signs.iter().all(|sign| line.contains(sign))), "{signs:?}");
        }
    }
}
