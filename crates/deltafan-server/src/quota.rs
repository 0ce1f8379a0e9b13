//! Counting what each token uses of something limited, so that one token cannot take it all.

use std::collections::BTreeMap;

use deltafan_core::TokenId;

/// How much there may be of something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    /// For all tokens together.
    pub overall: usize,
    /// For each token.
    pub per_token: usize,
}

/// The part of a [`Limit`] that is used up, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Full {
    Overall(usize),
    Token(usize),
}

/// How much of something is in use, overall and by each token. A token that uses nothing takes no memory.
///
/// A use without a token counts only toward the overall limit.
#[derive(Debug)]
pub struct Quota<Token = TokenId> {
    overall: usize,
    by_token: BTreeMap<Token, usize>,
}

impl<Token> Default for Quota<Token> {
    fn default() -> Self {
        Self { overall: 0, by_token: BTreeMap::new() }
    }
}

impl<Token: Ord + Clone> Quota<Token> {
    /// How much `token` uses.
    pub fn used_by(&self, token: &Token) -> usize {
        self.by_token.get(token).copied().unwrap_or(0)
    }

    /// Whether `token` may take `amount` more. If both parts of the limit forbid it, the error is the token's.
    pub fn check(&self, token: Option<&Token>, amount: usize, limit: Limit) -> Result<(), Full> {
        if token.is_some_and(|token| amount > limit.per_token.saturating_sub(self.used_by(token))) {
            Err(Full::Token(limit.per_token))
        } else if amount > limit.overall.saturating_sub(self.overall) {
            Err(Full::Overall(limit.overall))
        } else {
            Ok(())
        }
    }

    /// Counts `amount` more, whatever the limit.
    pub fn take(&mut self, token: Option<&Token>, amount: usize) {
        self.overall += amount;
        if let Some(token) = token.filter(|_| amount > 0) {
            *self.by_token.entry(token.clone()).or_default() += amount;
        }
    }

    /// Takes one, and returns an equal token that shares its memory with all the token's other uses.
    pub fn take_sharing(&mut self, token: &Token) -> Token {
        self.take(Some(token), 1);
        self.by_token.get_key_value(token).map_or(token, |(shared, _)| shared).clone()
    }

    /// Undoes [`Quota::take`].
    pub fn give_back(&mut self, token: Option<&Token>, amount: usize) {
        self.overall -= amount;
        let Some(token) = token else { return };
        match self.by_token.get_mut(token) {
            Some(used) if *used > amount => *used -= amount,
            _ => drop(self.by_token.remove(token)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_tells_which_limit_was_met_and_nothing_stays_of_what_is_given_back() {
        let mut quota = Quota::default();
        let limit = Limit { overall: 5, per_token: 3 };
        quota.take(Some(&"first"), 2);
        assert_eq!(
            [1, 2].map(|amount| quota.check(Some(&"first"), amount, limit)),
            [Ok(()), Err(Full::Token(3))]
        );
        quota.take(None, 3);
        assert_eq!(quota.check(Some(&"second"), 1, limit), Err(Full::Overall(5)));

        quota.give_back(Some(&"first"), 2);
        quota.give_back(None, 3);
        assert_eq!((quota.overall, quota.by_token.len()), (0, 0));
    }
}
