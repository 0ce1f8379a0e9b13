//! Limits on what tokens can make the center hold.

use std::collections::BTreeMap;

use deltafan_core::TokenId;

/// How many of something there may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    /// For all tokens together.
    pub overall: usize,
    /// For each token.
    pub per_token: usize,
}

/// The part of a [`Limit`] that is used up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Full {
    Center(usize),
    Token(usize),
}

impl Full {
    /// The refusal's text. `things` is the word in the flags, such as "edges".
    pub(crate) fn describe(self, things: &str) -> String {
        match self {
            Self::Center(limit) => format!("the center has its limit of {limit} {things} (--max-{things})"),
            Self::Token(limit) => {
                format!(
                    "this token has its limit of {limit} {things} (the center's --max-{things}-per-token)"
                )
            }
        }
    }
}

/// How many of something there are, overall and for each token.
#[derive(Debug, Default)]
pub(crate) struct Quota {
    overall: usize,
    by_token: BTreeMap<TokenId, usize>,
}

impl Quota {
    pub(crate) fn overall(&self) -> usize {
        self.overall
    }

    /// Whether `token` may add one more.
    pub(crate) fn check(&self, token: Option<&TokenId>, limit: Limit) -> Result<(), Full> {
        if token.and_then(|token| self.by_token.get(token)).is_some_and(|used| *used >= limit.per_token) {
            Err(Full::Token(limit.per_token))
        } else if self.overall >= limit.overall {
            Err(Full::Center(limit.overall))
        } else {
            Ok(())
        }
    }

    pub(crate) fn add(&mut self, token: Option<&TokenId>) {
        self.overall += 1;
        if let Some(token) = token {
            add_one(&mut self.by_token, token);
        }
    }

    pub(crate) fn remove(&mut self, token: Option<&TokenId>) {
        self.overall -= 1;
        if let Some(token) = token {
            remove_one(&mut self.by_token, token);
        }
    }
}

pub(crate) fn add_one<Key: Ord + Clone>(counts: &mut BTreeMap<Key, usize>, key: &Key) {
    match counts.get_mut(key) {
        Some(count) => *count += 1,
        None => drop(counts.insert(key.clone(), 1)),
    }
}

/// A key whose count falls to zero leaves the map.
pub(crate) fn remove_one<Key: Ord>(counts: &mut BTreeMap<Key, usize>, key: &Key) {
    match counts.get_mut(key) {
        Some(count @ 2..) => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}
