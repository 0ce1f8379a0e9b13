//! The edge protocol as a relay serves it, seen through stock clients.

mod answers;
mod cache;
mod cache_format;
mod catching_up;
mod clocks;
mod duplicates;
mod endurance;
mod limits;
mod load;
mod made_up_names;
mod public;
mod refused;
mod tokens;
mod transports;

use serde_json::{Value, json};

use crate::fleet::*;

/// One whole update from `relay`, once it has reached `version`.
async fn pulled(fleet: &Fleet, relay: usize, channel: &str, since: u64, version: u64) -> Value {
    let (api, path) = (fleet.relay_api(relay), format!("/v1/channels/{channel}/updates?since={since}"));
    eventually_some("the relay has the version", async || {
        let reply = api.get(&path).await;
        (reply.status == 200).then(|| reply.json()).filter(|update| update["version"] == version)
    })
    .await
}

async fn delete_key(fleet: &Fleet, channel: &str, key: &str) -> u64 {
    fleet.publish(channel, json!({"changes": [{"key": key, "deleted": true}]})).await
}

/// Text that no compression shrinks much.
fn noise(size_bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    (0..size_bytes).map(|_| random.alphanumeric()).collect()
}
