//! The edge's token: where it comes from, when to renew it, and keeping the one that it was renewed or traded for.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use deltafan_core::token::{NotAToken, from_file_text, unverified_claims};
use deltafan_core::{EdgeId, Labels, Role, Signature, UpdateKey};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::disk::RecordFile;
use crate::{Config, Error};

/// Keeps every sum of times far from overflow, whatever a token claims.
const LONGEST_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);
/// A client that keeps its renewals takes no token to last longer, so that it moves to a new signing key
/// within a month, and the old one can be retired.
const LONGEST_KEPT_LIFETIME: Duration = Duration::from_secs(60 * 86_400);
/// A clock that is further off than this, or moves by more at once, is not just inexact.
const CLOCK_ERROR: Duration = Duration::from_secs(10 * 60);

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
            Self::File(path) => {
                write!(out, "the token file {}", deltafan_core::quotable(&path.to_string_lossy()))
            }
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
    /// Whether it only serves to enrol.
    pub(crate) enrols: bool,
    edge: Option<EdgeId>,
    labels: Labels,
    /// Since the epoch.
    pub(crate) issued_at: Option<Duration>,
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
            role: Option<Role>,
            edge: Option<EdgeId>,
            #[serde(default)]
            labels: Labels,
            iat: Option<u64>,
            exp: Option<u64>,
        }

        let text = from_file_text(text)?;
        let Claims { update_key, endorsement, role, edge, labels, iat, exp } = unverified_claims(text)?;
        let lifetime = exp.zip(iat).map(|(exp, iat)| Duration::from_secs(exp.saturating_sub(iat)));
        Ok(Self {
            text: text.into(),
            update_key,
            endorsement,
            enrols: role == Some(Role::Enroll),
            edge,
            labels,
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
    #[serde(default)]
    secret: Option<String>,
}

/// The source's token, or the newest that it has been renewed or traded for.
pub(crate) struct Tokens {
    source: TokenSource,
    file: Option<RecordFile>,
    edge: Option<EdgeId>,
    original: Token,
    current: Token,
    /// Tells this machine from another that has a copy of its token.
    secret: Option<String>,
    renew_at: Option<Instant>,
    /// Both clocks, when they were last compared.
    clocks: (Instant, SystemTime),
}

impl Tokens {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        let (source, edge) = (config.token.clone(), config.edge.clone());
        let original = source.read()?;
        if original.enrols && (config.renewed_token_file.is_none() || edge.is_none()) {
            return Err(Error::Config("an enrolment token needs an edge id and a renewed_token_file".into()));
        }
        let file = config.renewed_token_file.clone().map(|path| RecordFile::new(path, "token"));
        let saved: Option<Renewal> = file.as_ref().map(RecordFile::read_last).transpose()?.flatten();
        let (current, clocks) = (original.clone(), (Instant::now(), SystemTime::now()));
        let mut tokens = Self { source, file, edge, original, current, secret: None, renew_at: None, clocks };
        // An image that was made from a running machine holds that machine's token.
        if let Some(saved) = saved
            && let Ok(renewed) = Token::parse(&saved.renewed)
            && (renewed.edge.is_none() || tokens.edge.is_none() || renewed.edge == tokens.edge)
        {
            if *saved.original == *tokens.original.text || tokens.outranks_source(&renewed) {
                tokens.current = renewed;
            }
            tokens.secret = saved.secret;
        }
        Ok(Self { renew_at: tokens.first_renewal(), ..tokens })
    }

    pub(crate) fn current(&self) -> &Token {
        &self.current
    }

    /// The source's token, if that serves to enrol.
    pub(crate) fn for_enrolment(&self) -> Option<&Token> {
        Some(&self.original).filter(|token| token.enrols)
    }

    /// The labels of the edge's own token, once it has one.
    pub(crate) fn labels(&self) -> Option<Labels> {
        (!self.current.enrols).then(|| self.current.labels.clone())
    }

    /// The secret for a trade. It is stored first, since the center may remember it though its reply is lost.
    pub(crate) fn secret(&mut self) -> Result<String, Error> {
        if let Some(secret) = &self.secret {
            return Ok(secret.clone());
        }
        let mut bytes = [0; 16];
        aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
        self.secret = Some(hex::encode(bytes));
        self.save().inspect_err(|_| self.secret = None).map(|()| hex::encode(bytes))
    }

    /// Gives whether the source has another token now. One that cannot be read changes nothing,
    /// since a file is empty for a moment while it is rewritten.
    pub(crate) fn reread(&mut self) -> bool {
        match self.source.read() {
            Ok(token) if token.enrols && (self.file.is_none() || self.edge.is_none()) => {}
            Ok(token) if token.text != self.original.text => {
                tracing::info!("{:?} has changed", self.source);
                self.original = token;
                if !self.outranks_source(&self.current) {
                    self.current = self.original.clone();
                    self.renew_at = self.first_renewal();
                }
                return true;
            }
            Ok(_) => {}
            Err(error) => tracing::warn!("{error}; keeping the token that was read before"),
        }
        false
    }

    /// Reckons the token's age afresh if the wall clock was set, or the machine has slept.
    pub(crate) fn check_clock(&mut self) {
        let (instant, wall) = std::mem::replace(&mut self.clocks, (Instant::now(), SystemTime::now()));
        if self.clocks.1 > wall + instant.elapsed() + CLOCK_ERROR {
            self.renew_at = self.first_renewal();
        }
    }

    /// A new image may bring a new enrolment token to a machine that has enrolled already.
    fn outranks_source(&self, token: &Token) -> bool {
        self.original.enrols && token.edge.is_some()
    }

    fn save(&self) -> Result<(), Error> {
        let (original, renewed) = (self.original.text.to_string(), self.current.text.to_string());
        let renewal = Renewal { original, renewed, secret: self.secret.clone() };
        self.file.iter().try_for_each(|file| file.replace(&renewal).map(drop))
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
        self.current = token;
        if let Err(error) = self.save() {
            tracing::warn!("the renewed token will not outlive a restart: {error}");
        }
        // Counted from now, so that a wrong wall clock cannot make renewals loop.
        let pause = |lifetime| renewal_age(lifetime).max(Duration::from_millis(500));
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
        let issued_at = self.current.issued_at?;
        // A clock that reads a time before the token's cannot tell how old that is.
        let age = if now + CLOCK_ERROR < issued_at { Duration::MAX } else { now.saturating_sub(issued_at) };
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
            let config = Config { renewed_token_file: file, ..Config::new([""], endless_token_of_age(days)) };
            let renew_at = Tokens::open(&config).unwrap().renew_at();
            renew_at.map(|renew_at| renew_at <= Instant::now())
        };
        assert_eq!(is_due(20, Some(dir.path().join("token"))), Some(false));
        assert_eq!(is_due(31, Some(dir.path().join("token"))), Some(true));
        assert_eq!(is_due(31, None), None);
    }
}
