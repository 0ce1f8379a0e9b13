//! An index from edge ids to the tokens that are bound to them, in 16 bytes a token.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use deltafan_core::EdgeId;
use deltafan_server::token::Claims;

/// It may name a token of another edge, or one that was never stored, but it leaves none out.
#[derive(Default)]
pub(super) struct Bound {
    hasher: RandomState,
    /// The hash of an edge id, and a token's id as the number that it spells.
    pairs: BTreeSet<(u64, u64)>,
}

impl Bound {
    pub(super) fn add(&mut self, claims: &Claims) {
        self.pairs.extend(self.pair_of(claims));
    }

    pub(super) fn remove(&mut self, claims: &Claims) {
        self.pair_of(claims).map(|pair| self.pairs.remove(&pair));
    }

    fn pair_of(&self, claims: &Claims) -> Option<(u64, u64)> {
        Some((self.hasher.hash_one(claims.edge.as_ref()?), u64::from_str_radix(&claims.id, 16).ok()?))
    }

    pub(super) fn ids_of(&self, edge: &EdgeId) -> Vec<String> {
        let edge = self.hasher.hash_one(edge);
        self.pairs.range((edge, 0)..=(edge, u64::MAX)).map(|(_, id)| format!("{id:016x}")).collect()
    }
}
