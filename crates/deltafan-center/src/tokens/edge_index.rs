//! An index from edge ids to the tokens that are bound to them, in 16 bytes a token.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use deltafan_core::EdgeId;
use deltafan_server::token::Claims;

/// The index may name a token of another edge, or one that was never stored. But it leaves no token out.
#[derive(Default)]
pub(super) struct EdgeIndex {
    hasher: RandomState,
    bindings: BTreeSet<Binding>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Binding {
    edge_hash: u64,
    /// A token's id is 16 hexadecimal digits, and this is their number.
    token_id: u64,
}

impl EdgeIndex {
    pub(super) fn add(&mut self, claims: &Claims) {
        if let Some(binding) = self.binding_of(claims) {
            self.bindings.insert(binding);
        }
    }

    pub(super) fn remove(&mut self, claims: &Claims) {
        if let Some(binding) = self.binding_of(claims) {
            self.bindings.remove(&binding);
        }
    }

    fn binding_of(&self, claims: &Claims) -> Option<Binding> {
        let edge_hash = self.hasher.hash_one(claims.edge.as_ref()?);
        Some(Binding { edge_hash, token_id: u64::from_str_radix(&claims.id, 16).ok()? })
    }

    pub(super) fn ids_of(&self, edge: &EdgeId) -> Vec<String> {
        let edge_hash = self.hasher.hash_one(edge);
        let of_the_edge = Binding { edge_hash, token_id: 0 }..=Binding { edge_hash, token_id: u64::MAX };
        self.bindings.range(of_the_edge).map(|binding| format!("{:016x}", binding.token_id)).collect()
    }
}
