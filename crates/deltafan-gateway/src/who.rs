//! A client's identity. Neither protocol has an edge id, so one is made from what the protocol does carry.

use std::sync::Arc;

use deltafan_core::{EdgeId, Labels, ValueHash};
use deltafan_server::token::Claims;

/// The longest that the readable part of an edge id may be. The client chooses that part.
const MAX_NAME_BYTES: usize = 120;
/// How much of the hash goes into an edge id.
const HASH_BYTES: usize = 6;

/// A client instance, as the relay and the center know it.
#[derive(Clone, Debug)]
pub struct Who {
    /// `None` for an observer: a client without a credential, or a gateway that waits for a channel.
    pub edge: Option<EdgeId>,
    pub labels: Labels,
    pub claims: Arc<Claims>,
}

impl Who {
    /// Names a client. Every relay comes to the same edge id for it.
    ///
    /// The parts of `name` make the id readable for people. `instance` tells clients of one name apart. Both are
    /// hashed with the token's id, so that no token can answer for another's clients.
    pub(crate) fn new(claims: Arc<Claims>, name: &[&str], instance: &str, labels: Labels) -> Self {
        if claims.channels.is_empty() {
            return Self::observer(claims);
        }
        let edge = claims.edge.clone().or_else(|| {
            let name = name.join(":");
            let hash = ValueHash::of([&claims.id, &name, instance].join("\n"));
            let plain = |letter: char| letter.is_ascii_alphanumeric() || ".:_".contains(letter);
            let name = name.chars().map(|letter| if plain(letter) { letter } else { '-' });
            let name: String = name.take(MAX_NAME_BYTES).collect();
            format!("{name}:{}", hex::encode(&hash.as_bytes()[..HASH_BYTES])).parse().ok()
        });
        Self { edge, labels: labels.overridden_by(&claims.labels), claims }
    }

    pub(crate) fn observer(claims: Arc<Claims>) -> Self {
        Self { edge: None, labels: Labels::default(), claims }
    }

    /// Whether the client showed no token. The relay then gives it claims that cover no channel.
    pub(crate) fn is_anonymous(&self) -> bool {
        self.claims.channels.is_empty()
    }
}
