//! Large values at the center and on relays. `agent::large_values` has the edge's side.

mod publishing;
mod serving;
mod storage;
mod upgrade;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::fleet::*;

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A key's value at the center. `key` may end in a query.
async fn fetched(fleet: &Fleet, channel: &str, key: &str) -> Vec<u8> {
    fleet.api().get(&format!("/v1/channels/{channel}/keys/{key}")).await.expect(200).body
}

async fn upload(fleet: &Fleet, channel: &str, key: &str, value: &[u8]) -> Value {
    let mut blob =
        fleet.api().post_bytes(&format!("/v1/channels/{channel}/blobs"), value).await.expect(201).json();
    blob["key"] = json!(key);
    blob
}
