//! The state that all of a relay's gateway connections use.

use std::sync::Arc;

use deltafan_core::ChannelName;
use deltafan_server::HttpError;

use crate::{
    access_keys::AccessKeys, body::Budget, edge_table::EdgeTable, refusal::unsure, relay::Relay,
    settings::Settings, texts::Texts, view::View, who::Who,
};

/// The gateways of one relay. [`Self::serve`] serves a connection.
pub struct Gateways {
    pub(crate) relay: Arc<dyn Relay>,
    pub(crate) settings: Settings,
    pub(crate) edges: Arc<EdgeTable>,
    pub(crate) texts: Texts,
    pub(crate) bodies: Budget,
    pub(crate) access_keys: AccessKeys,
}

impl Gateways {
    /// Gateways with no client yet. [`Self::review`] must run beside them.
    pub fn new(relay: Arc<dyn Relay>, settings: Settings) -> Self {
        Self {
            edges: Arc::new(EdgeTable::new(Arc::clone(&relay), settings)),
            relay,
            settings,
            texts: Texts::default(),
            bodies: Budget::default(),
            access_keys: AccessKeys::default(),
        }
    }

    /// Ends the edges that have stopped polling, or whose tokens no longer work. It never returns.
    pub async fn review(&self) {
        self.edges.keep_reviewing().await;
    }

    /// Fails unless the relay is sure that a configuration does not exist.
    ///
    /// A client that is told "no such configuration" deletes its copy, so a relay that may be behind must not say
    /// it. `view` is the view that lacks the configuration, and `has` tells whether another view has it.
    pub(crate) fn check_absence(
        &self,
        who: &Who,
        channel: &ChannelName,
        view: &View,
        has: impl Fn(&View) -> bool,
    ) -> Result<(), HttpError> {
        if self.relay.is_current(channel)
            && let Some(newest) = self.relay.view(who, channel)
            && (newest.position.version <= view.position.version || !has(&newest))
        {
            return Ok(());
        }
        Err(unsure(channel))
    }
}
