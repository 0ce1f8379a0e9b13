//! What the holder of a token can read from it. Checking a token is the servers' job.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::de::DeserializeOwned;

/// Why some text is not a token. It never quotes the text, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotAToken {
    #[error("it holds no token")]
    Empty,
    #[error("it holds more than one line or word, and a token is one")]
    SeveralWords,
    #[error("it is not a deltafan token; make one with `deltafan token create`")]
    Malformed,
}

/// The token in a file's text, without a byte-order mark or the blank space around it.
pub fn from_file_text(text: &str) -> Result<&str, NotAToken> {
    let mut words = text.trim_start_matches('\u{feff}').split_whitespace();
    let token = words.next().ok_or(NotAToken::Empty)?;
    if words.next().is_some() {
        return Err(NotAToken::SeveralWords);
    }
    unverified_claims::<serde::de::IgnoredAny>(token).map(|_| token)
}

/// The claims of one's own token, taken on trust.
pub fn unverified_claims<Claims: DeserializeOwned>(token: &str) -> Result<Claims, NotAToken> {
    let [_header, claims, _signature] = token.split('.').collect::<Vec<_>>()[..] else {
        return Err(NotAToken::Malformed);
    };
    let json = URL_SAFE_NO_PAD.decode(claims).map_err(|_| NotAToken::Malformed)?;
    serde_json::from_slice(&json).map_err(|_| NotAToken::Malformed)
}
