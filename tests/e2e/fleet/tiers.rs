//! Relays below relays.

use serde_json::Value;

use super::port::free_address;
use super::{Fleet, eventually_some};

impl Fleet {
    /// A center, and below it one relay in each of `tiers` tiers.
    pub(crate) async fn chain(tiers: usize) -> Self {
        let mut fleet = Self::start(0).await;
        for tier in 0..tiers {
            fleet.add_below(&[tier.checked_sub(1)], &[]).await;
        }
        fleet
    }

    /// Starts a relay that takes relays, and waits until it hangs from the first of `above`. `None` is the center.
    pub(crate) async fn add_below(&mut self, above: &[Option<usize>], flags: &[&str]) -> usize {
        let addresses: Vec<_> = above.iter().map(|above| self.link_address(*above)).collect();
        let others = addresses[1..].iter().flat_map(|address| ["--center", address]);
        let quic = free_address();
        let flags: Vec<_> = others.chain(["--quic", &quic]).chain(flags.iter().copied()).collect();
        let relay = self.add_relay_via(&addresses[0], &format!("r{}", self.relays.len()), &flags).await;
        self.hangs_from(relay, above[0]).await;
        relay
    }

    pub(crate) fn link_address(&self, relay: Option<usize>) -> String {
        relay.map_or(&self.center, |relay| &self.relays[relay]).quic_address()
    }

    /// Waits until the relay and the center agree that it is linked there, and returns what the center says of it.
    pub(crate) async fn hangs_from(&self, relay: usize, parent: Option<usize>) -> Value {
        let parent = Value::from(parent.map(|parent| format!("relay-{parent}")));
        let what = format!("relay-{relay} hangs from {parent}");
        let listed = eventually_some(&what, async || {
            Some(self.listed_relay(relay).await)
                .filter(|it| it["connected"] == true && it["parent"] == parent)
        });
        let listed = listed.await;
        self.relays[relay].metric_becomes("deltafan_relay_center_up", 1.0).await;
        listed
    }

    /// The relay's row in `GET /v1/relays`, or null.
    pub(crate) async fn listed_relay(&self, relay: usize) -> Value {
        let list = self.api().get("/v1/relays").await.json();
        let rows = list["relays"].as_array().into_iter().flatten();
        rows.into_iter().find(|it| it["relay"] == format!("relay-{relay}")).cloned().unwrap_or_default()
    }
}
