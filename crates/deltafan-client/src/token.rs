//! The edge's token: where it comes from, when to renew it, and keeping the renewed one.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use deltafan_core::token::{NotAToken, from_file_text, unverified_claims};
use deltafan_core::{Signature, UpdateKey};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::Error;
use crate::disk::RecordFile;

/// Keeps every sum of times far from overflow, whatever a token claims.
const LONGEST_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);
/// A client that keeps its renewals takes no token to last longer, so that it moves to a new signing key
/// within a month, and the old one can be retired.
const LONGEST_KEPT_LIFETIME: Duration = Duration::from_secs(60 * 86_400);

/// Where a client gets its token. It asks again each time it connects.
#[derive(Clone)]
pub enum TokenSource {
    /// The token itself.
    Text(String),
    /// A file that holds it.
    File(PathBuf),
    /// A function that gives it, or says why not. It must not block for long.
    Function(Arc<dyn Fn() -> Result<String, String> + Send + Sync>),
}

impl fmt::Debug for TokenSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(out, "the token file {}", path.display()),
            Self::Text(_) | Self::Function(_) => out.write_str("the given token"),
        }
    }
}

impl TokenSource {
    fn read(&self) -> Result<Token, Error> {
        let text = match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => std::fs::read_to_string(path).map_err(|error| error.to_string()),
            Self::Function(function) => function(),
        };
        let token = text.and_then(|text| Token::parse(&text).map_err(|error| error.to_string()));
        token.map_err(|cause| Error::Token(format!("cannot use {self:?}: {cause}")))
    }
}

#[derive(Clone)]
pub(crate) struct Token {
    pub(crate) text: Arc<str>,
    pub(crate) update_key: UpdateKey,
    endorsement: Option<Signature>,
    /// Since the epoch.
    issued_at: Option<Duration>,
    /// `None` if it never expires.
    lifetime: Option<Duration>,
}

impl Token {
    /// Whether `renewed` keeps this token's key, or carries that key's endorsement of the new one.
    pub(crate) fn vouches_for(&self, renewed: &Self) -> bool {
        renewed.update_key == self.update_key
            || renewed
                .endorsement
                .is_some_and(|endorsement| self.update_key.endorses(&renewed.update_key, &endorsement))
    }

    pub(crate) fn parse(text: &str) -> Result<Self, NotAToken> {
        #[derive(Deserialize)]
        struct Claims {
            update_key: UpdateKey,
            endorsement: Option<Signature>,
            iat: Option<u64>,
            exp: Option<u64>,
        }

        let text = from_file_text(text)?;
        let Claims { update_key, endorsement, iat, exp } = unverified_claims(text)?;
        let lifetime = exp.zip(iat).map(|(exp, iat)| Duration::from_secs(exp.saturating_sub(iat)));
        Ok(Self {
            text: text.into(),
            update_key,
            endorsement,
            issued_at: iat.map(Duration::from_secs),
            lifetime: lifetime.map(|lifetime| lifetime.min(LONGEST_LIFETIME)),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Renewal {
    /// The source's token that this descends from. Any other in the source takes precedence.
    original: String,
    renewed: String,
}

/// The source's token, or the newest renewal of it.
pub(crate) struct Tokens {
    source: TokenSource,
    file: Option<RecordFile>,
    original: Arc<str>,
    current: Token,
    renew_at: Option<Instant>,
}

impl Tokens {
    pub(crate) fn open(source: TokenSource, renewed_file: Option<PathBuf>) -> Result<Self, Error> {
        let original = source.read()?;
        let file = renewed_file.map(|path| RecordFile::new(path, "token"));
        let saved: Option<Renewal> = file.as_ref().map(RecordFile::read_last).transpose()?.flatten();
        let renewed = saved.filter(|saved| *saved.original == *original.text);
        let current = renewed.and_then(|saved| Token::parse(&saved.renewed).ok()).unwrap_or(original.clone());
        let tokens = Self { source, file, original: original.text, current, renew_at: None };
        Ok(Self { renew_at: tokens.first_renewal(), ..tokens })
    }

    pub(crate) fn current(&self) -> &Token {
        &self.current
    }

    /// Gives whether the source has another token now. One that cannot be read changes nothing,
    /// since a file is empty for a moment while it is rewritten.
    pub(crate) fn reread(&mut self) -> bool {
        match self.source.read() {
            Ok(token) if token.text != self.original => {
                tracing::info!("{:?} has changed", self.source);
                (self.original, self.current) = (token.text.clone(), token);
                self.renew_at = self.first_renewal();
                return true;
            }
            Ok(_) => {}
            Err(error) => tracing::warn!("{error}; keeping the token that was read before"),
        }
        false
    }

    pub(crate) fn renew_at(&self) -> Option<Instant> {
        self.renew_at
    }

    /// Schedules the next attempt, in case this one fails.
    pub(crate) fn renewal_started(&mut self) {
        let pause =
            |lifetime: Duration| (lifetime / 20).clamp(Duration::from_secs(1), Duration::from_secs(600));
        self.renew_at = self.lifetime().map(|lifetime| Instant::now() + pause(lifetime));
    }

    pub(crate) fn renewed(&mut self, token: Token) {
        let renewal = Renewal { original: self.original.to_string(), renewed: token.text.to_string() };
        if let Some(Err(error)) = self.file.as_ref().map(|file| file.replace(&renewal)) {
            tracing::warn!("the renewed token will not outlive a restart: {error}");
        }
        // Counted from now, so that a wrong wall clock cannot make renewals loop.
        let pause = |lifetime| renewal_age(lifetime).max(Duration::from_millis(500));
        self.current = token;
        self.renew_at = self.lifetime().map(|lifetime| Instant::now() + pause(lifetime));
    }

    /// The span within which the current token is to be renewed, if it is.
    fn lifetime(&self) -> Option<Duration> {
        match self.file {
            Some(_) => Some(self.current.lifetime.unwrap_or(Duration::MAX).min(LONGEST_KEPT_LIFETIME)),
            // Without a file a restart brings the original token back. Renewing early would let the center
            // retire the key that the original needs.
            None => self.current.lifetime,
        }
    }

    fn first_renewal(&self) -> Option<Instant> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let age = now.saturating_sub(self.current.issued_at?);
        Some(Instant::now() + renewal_age(self.lifetime()?).saturating_sub(age))
    }
}

/// Renewal comes early, since a device may often be offline, and at a random age, since a fleet's tokens
/// are often issued together.
fn renewal_age(lifetime: Duration) -> Duration {
    lifetime.mul_f64(0.35 + 0.15 * fastrand::f64())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use deltafan_core::SigningKey;

    use super::*;

    fn endless_token_of_age(days: u64) -> TokenSource {
        let issued_at = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - days * 86_400;
        let update_key = SigningKey::from_seed(&[1; 32]).update_key();
        let claims = serde_json::json!({"iat": issued_at, "update_key": update_key});
        TokenSource::Text(format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims.to_string())))
    }

    #[test]
    fn token_without_expiry_is_renewed_monthly_but_only_where_the_renewal_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let is_due = |days, file| {
            let renew_at = Tokens::open(endless_token_of_age(days), file).unwrap().renew_at();
            renew_at.map(|renew_at| renew_at <= Instant::now())
        };
        assert_eq!(is_due(20, Some(dir.path().join("token"))), Some(false));
        assert_eq!(is_due(31, Some(dir.path().join("token"))), Some(true));
        assert_eq!(is_due(31, None), None);
    }
}
