//! What an edge says of itself, and what its token says of it.

use serde::{Deserialize, Serialize};

use crate::{Labels, Presence, Release};

/// The description of an edge. A relay builds it from each request and announces it to the center. The ledger
/// stores it, and the API shows it.
///
/// Edges with equal profiles share one copy in the ledger. A value that differs for every edge, or that
/// changes often, therefore does not belong here.
///
/// To add a field, see [`ProfileExtras`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    /// The edge's own labels, overridden by those of its token.
    pub labels: Labels,
    /// How the edge counts while it is away. Its token decides this.
    pub presence: Presence,
    /// Whether its acks say only that it has received a version, and not that it has applied it.
    pub only_receives: bool,
    /// The program that it runs, if it says.
    pub release: Option<Release>,
    /// All other fields.
    pub extras: ProfileExtras,
}

/// The place for new fields of a [`Profile`].
///
/// The link and the stored ledger each have a fixed place for the profile's first four fields. They carry
/// this struct whole, so a field that is added here needs no change to either. To add one:
///
/// 1. Declare it here, with `#[serde(skip_serializing_if = "crate::is_default")]`. Its default must mean "the edge
///    did not say". Give it a type of bounded size that is cheap to clone, as [`Release`] is.
/// 2. Read it from the request, in `Query::profile` (`deltafan-relay/src/http/query.rs`).
/// 3. Show it in `EdgeRow` and `EdgeDetail` (`deltafan-api/src/edge.rs`).
///
/// The compiler points to both places. A relay or a center that does not know the field ignores it, and one
/// that does not find it in a message or a stored row takes the default. The field's name is sent and stored,
/// so it must never change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ProfileExtras {}
