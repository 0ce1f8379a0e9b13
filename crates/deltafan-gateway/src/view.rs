//! What a client is to see of a channel.

use deltafan_core::{Manifest, Position};

/// The version of a channel that one client is to have. During a rollout, clients have different views.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Its version is 0 where nothing was ever published.
    pub position: Position,
    /// `None` if nothing is published, or the channel was deleted.
    pub content: Option<Manifest>,
}
