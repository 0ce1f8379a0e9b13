//! Counting what each token uses of something limited, so that one token cannot take it all.

use std::collections::HashMap;

use deltafan_core::TokenId;

/// By default, one part in this many is kept from any one token. A whole fleet may share a token, so the
/// default is a share for the others and not a small number.
const RESERVED_ONE_IN: usize = 50;

/// How much there is of something, and how much of it one token may use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    total: usize,
    per_token: usize,
}

impl Limit {
    /// Without `per_token`, a token may use 98 % of `total`.
    pub fn new(total: usize, per_token: Option<usize>) -> Self {
        Self { total, per_token: per_token.unwrap_or(total - total / RESERVED_ONE_IN) }
    }

    pub(crate) fn total(self) -> usize {
        self.total
    }
}

/// Which limit has been reached, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exceeded {
    Total(usize),
    PerToken(usize),
}

/// The use of one [`Limit`]. A token that uses nothing takes no memory.
#[derive(Debug, Default)]
pub(crate) struct Quota {
    limit: Limit,
    used: usize,
    by_token: HashMap<TokenId, usize>,
}

impl Quota {
    pub(crate) fn new(limit: Limit) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(crate) fn used_by(&self, token: &TokenId) -> usize {
        self.by_token.get(token).copied().unwrap_or(0)
    }

    /// Whether the token may take one more.
    pub(crate) fn check(&self, token: &TokenId) -> Result<(), Exceeded> {
        if self.used >= self.limit.total {
            Err(Exceeded::Total(self.limit.total))
        } else if self.used_by(token) >= self.limit.per_token {
            Err(Exceeded::PerToken(self.limit.per_token))
        } else {
            Ok(())
        }
    }

    /// Counts one more. The id that it returns shares its memory with all the token's other uses.
    pub(crate) fn take(&mut self, token: &TokenId) -> TokenId {
        self.used += 1;
        let entry = self.by_token.entry(token.clone());
        let shared = entry.key().clone();
        *entry.or_default() += 1;
        shared
    }

    pub(crate) fn give_back(&mut self, token: &TokenId) {
        let Some(count) = self.by_token.get_mut(token) else { return };
        (self.used, *count) = (self.used - 1, *count - 1);
        if *count == 0 {
            self.by_token.remove(token);
        }
    }
}
