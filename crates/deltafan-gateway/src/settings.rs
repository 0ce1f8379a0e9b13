//! The part of the relay's configuration that the gateways need.

use deltafan_server::quota::Limit;

/// What the gateways need to know of the relay's configuration.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The relay itself speaks TLS.
    pub has_tls: bool,
    /// A proxy's `X-Forwarded-…` headers are believed.
    pub is_behind_proxy: bool,
    /// How many labels one client may have.
    pub max_labels: usize,
    /// How many channels one client may listen to.
    pub max_subscriptions: usize,
    /// How many pairs of client and item there may be.
    pub max_watches: Limit,
}
