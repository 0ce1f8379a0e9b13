//! All that a gateway asks of its relay: to check a token, to view a channel, and to wait and answer as an edge.

use std::sync::Arc;

use deltafan_core::ChannelName;
use deltafan_server::{HttpError, token::Claims};

use crate::{edge::Edge, view::View, who::Who};

/// The relay that the gateways run in. No call blocks.
pub trait Relay: Send + Sync {
    /// Checks an edge token, and returns its claims. Without a token, it returns claims that cover no channel.
    /// It fails with a 503 unless the relay is ready.
    fn verify(&self, token: Option<&str>) -> Result<Arc<Claims>, HttpError>;

    /// Fails unless the relay is still ready, and the claims are still good.
    fn recheck(&self, claims: &Claims) -> Result<(), HttpError>;

    /// Whether the relay has the channel from the center, on a link that is still up.
    fn is_current(&self, channel: &ChannelName) -> bool;

    /// Whether anyone may read the channel. `None` if the relay cannot tell now.
    fn is_public(&self, channel: &ChannelName) -> Option<bool>;

    /// What `who` may have of the channel now. `None` if the relay does not follow it.
    fn view(&self, who: &Who, channel: &ChannelName) -> Option<View>;

    /// Makes the relay call [`Edge::take_steps`] soon.
    fn attend(&self, edge: &Arc<Edge>);

    /// Counts a refused request.
    fn count_refusal(&self, refusal: &HttpError);
}

/// The relay's record of one connection.
pub trait Connection: Send + Sync {
    /// Fails with a 503 if the relay was full when the connection came.
    fn check_room(&self) -> Result<(), HttpError>;

    /// Counts the connection against a token, unless that has as many as it may.
    fn count_against(&self, claims: &Claims) -> Result<(), HttpError>;
}
