//! Which token the edge uses, what it stores of it, and when it renews it.

use std::fmt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use deltafan_core::Labels;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::interface::Settings;
use crate::error::Error;
use crate::token::Token;

/// A client that stores its renewals treats no token as lasting longer than this. So it moves to a new signing key
/// within a month, and the old key can be retired.
const LONGEST_STORED_LIFETIME: Duration = Duration::from_secs(60 * 86_400);
/// A wall clock that is off by more than this, or jumps by more, is wrong and not merely inexact.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(10 * 60);
/// After a renewal fails, the next is tried once the lifetime divided by this has passed, within the bounds below.
const RETRIES_PER_LIFETIME: u32 = 20;
const SHORTEST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(600);
/// Even a token that claims to have no lifetime at all is used for this long before it is renewed.
const SHORTEST_RENEWAL_AGE: Duration = Duration::from_millis(500);

/// What a client starts with.
#[derive(Debug)]
pub struct Credentials {
    /// The token that the source holds now.
    pub from_source: Token,
    /// What an earlier process has stored.
    pub stored: Option<StoredTokens>,
}

/// What a client stores of its tokens. It is stored as a list, so the order of the fields must stay.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredTokens {
    /// The source's token, from which `renewed` descends. If the source holds another one, that takes precedence.
    pub original: String,
    /// The newest token that the original has been renewed or traded for.
    pub renewed: String,
    /// Tells this machine from another that has a copy of its token.
    #[serde(default)]
    pub secret: Option<String>,
}

/// Shows none of the fields, since all of them are secret.
impl fmt::Debug for StoredTokens {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("StoredTokens").finish_non_exhaustive()
    }
}

/// What the steady clock and the wall clock read at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clocks {
    pub(super) steady: Instant,
    pub(super) wall: SystemTime,
}

pub(super) struct Tokens {
    /// The token that the source last gave.
    original: Token,
    /// The original, or the newest token that it has been renewed or traded for.
    current: Token,
    /// See [`StoredTokens::secret`].
    secret: Option<String>,
    has_file: bool,
    /// Enrolment needs an edge id, and a file in which to keep the edge's own token.
    may_enrol: bool,
    renew_at: Option<Instant>,
    /// The clocks when they were last compared.
    clocks: Clocks,
    random: Rng,
}

/// Leaves out the secret.
impl fmt::Debug for Tokens {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Tokens").field("renew_at", &self.renew_at).finish_non_exhaustive()
    }
}

impl Tokens {
    pub(super) fn resume(
        settings: &Settings,
        credentials: Credentials,
        clocks: Clocks,
        random: Rng,
    ) -> Result<Self, Error> {
        let original = credentials.from_source;
        let may_enrol = settings.has_token_file && settings.edge.is_some();
        if original.is_for_enrolment && !may_enrol {
            return Err(Error::Config("an enrolment token needs an edge id and a renewed_token_file".into()));
        }
        let mut tokens = Self {
            current: original.clone(),
            original,
            secret: None,
            has_file: settings.has_token_file,
            may_enrol,
            renew_at: None,
            clocks,
            random,
        };
        if let Some(stored) = credentials.stored
            && let Ok(renewed) = Token::parse(&stored.renewed)
        {
            // An image that was made from a running machine holds that machine's token and secret.
            let is_of_other_edge =
                renewed.edge.is_some() && settings.edge.is_some() && renewed.edge != settings.edge;
            if !is_of_other_edge {
                if *stored.original == *tokens.original.text || tokens.outranks_source(&renewed) {
                    tokens.current = renewed;
                }
                tokens.secret = stored.secret;
            }
        }
        tokens.schedule_renewal_by_age(clocks);
        Ok(tokens)
    }

    pub(super) fn current(&self) -> &Token {
        &self.current
    }

    /// The source's token, if that serves to enrol.
    pub(super) fn enrolment_token(&self) -> Option<&Token> {
        self.original.is_for_enrolment.then_some(&self.original)
    }

    /// The labels of the edge's own token, once it has one.
    pub(super) fn labels(&self) -> Option<Labels> {
        (!self.current.is_for_enrolment).then(|| self.current.labels.clone())
    }

    pub(super) fn secret(&self) -> Option<&str> {
        self.secret.as_deref()
    }

    pub(super) fn set_secret(&mut self, secret: String) {
        self.secret = Some(secret);
    }

    pub(super) fn to_stored(&self) -> StoredTokens {
        StoredTokens {
            original: self.original.text.to_string(),
            renewed: self.current.text.to_string(),
            secret: self.secret.clone(),
        }
    }

    /// Takes the token that the source holds now, and returns whether it is a new one that can be used.
    pub(super) fn take_from_source(&mut self, token: Token, clocks: Clocks) -> bool {
        if token.text == self.original.text || (token.is_for_enrolment && !self.may_enrol) {
            return false;
        }
        self.original = token;
        if !self.outranks_source(&self.current) {
            self.current = self.original.clone();
            self.schedule_renewal_by_age(clocks);
        }
        true
    }

    /// Whether `token` stays in use although the source has changed. A new image may bring a new enrolment token to a
    /// machine that has enrolled already.
    fn outranks_source(&self, token: &Token) -> bool {
        self.original.is_for_enrolment && token.edge.is_some()
    }

    /// Takes the token that a renewal or a trade has given.
    pub(super) fn take_from_center(&mut self, token: Token, now: Instant) {
        self.current = token;
        // The age is counted from now, so that a wrong wall clock cannot make renewals loop.
        self.renew_at = self.renewal_age().map(|age| now + age.max(SHORTEST_RENEWAL_AGE));
    }

    pub(super) fn renew_at(&self) -> Option<Instant> {
        self.renew_at
    }

    /// Schedules the next attempt, in case this one fails.
    pub(super) fn note_renewal_started(&mut self, now: Instant) {
        self.renew_at = self.lifetime().map(|lifetime| {
            now + (lifetime / RETRIES_PER_LIFETIME).clamp(SHORTEST_RETRY_PAUSE, LONGEST_RETRY_PAUSE)
        });
    }

    /// Works out the token's age again if the wall clock has run ahead of the steady one. That happens when the wall
    /// clock is set, and when the machine sleeps.
    pub(super) fn check_clocks(&mut self, clocks: Clocks) {
        let before = std::mem::replace(&mut self.clocks, clocks);
        let expected_wall = before.wall + clocks.steady.saturating_duration_since(before.steady);
        if clocks.wall > expected_wall + CLOCK_TOLERANCE {
            self.schedule_renewal_by_age(clocks);
        }
    }

    /// Schedules the renewal of a token whose age only the wall clock can tell.
    fn schedule_renewal_by_age(&mut self, clocks: Clocks) {
        self.renew_at = self.time_until_renewal(clocks.wall).map(|left| clocks.steady + left);
    }

    fn time_until_renewal(&mut self, wall_time: SystemTime) -> Option<Duration> {
        let since_epoch = wall_time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let issued_at = self.current.issued_at?;
        let renewal_age = self.renewal_age()?;
        // A clock that reads a time before the token was issued cannot tell its age, so the token is renewed at once.
        if since_epoch + CLOCK_TOLERANCE < issued_at {
            return Some(Duration::ZERO);
        }
        let age = since_epoch.saturating_sub(issued_at);
        Some(renewal_age.saturating_sub(age))
    }

    /// The age at which to renew the current token: 35 to 50 % of its lifetime. That is early because a device may often
    /// be offline, and random because a fleet's tokens are often issued together.
    fn renewal_age(&mut self) -> Option<Duration> {
        Some(self.lifetime()?.mul_f64(0.35 + 0.15 * self.random.f64()))
    }

    /// How long the current token is taken to last, or `None` if it is never renewed.
    fn lifetime(&self) -> Option<Duration> {
        if self.has_file {
            Some(self.current.lifetime.unwrap_or(Duration::MAX).min(LONGEST_STORED_LIFETIME))
        } else {
            // Without a file, a restart brings the original token back. Renewing it early would let the center retire
            // the signing key that the original needs.
            self.current.lifetime
        }
    }
}
