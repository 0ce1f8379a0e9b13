//! The Nacos and Apollo gateways: with clients that others wrote, and request by request.

mod apollo;
mod nacos;
mod stock_clients;

use serde_json::{Value, json};

use crate::fleet::*;

const GATEWAYS: [&str; 4] = ["--nacos", "127.0.0.1:0", "--apollo", "127.0.0.1:0"];
const NACOS: &str = "nacos.public.DEFAULT_GROUP";
const APOLLO: &str = "apollo.shop.default.application";
const ACCESS_KEYS: &str = "access-keys.apollo";

async fn start() -> Fleet {
    Fleet::builder().relay_flags(&GATEWAYS).start(1).await
}

/// A client of the gateway that `flag` names.
fn gateway(relay: &Server, flag: &str) -> Http {
    Http::new(&format!("http://{}", relay.gateway_address(flag)))
}

async fn edges(fleet: &Fleet, channel: &str) -> Vec<Value> {
    let mut list = fleet.api().get(&format!("/v1/channels/{channel}/edges")).await.expect(200).json();
    serde_json::from_value(list["edges"].take()).unwrap()
}

/// How many of the channel's edges the center takes to be online. Asking publishes nothing.
async fn online_count(fleet: &Fleet, channel: &str) -> u64 {
    let request = json!({"changes": [{"key": "later", "value": "1"}]});
    let dry_run = fleet.api().post(&format!("/v1/channels/{channel}/dry-run"), &request).await;
    dry_run.expect(200).json()["online"].as_u64().unwrap()
}

/// Requires that the center hears of the channel's one client leaving it, with no publish to prompt that. What the
/// client has confirmed stands, and the very next version does not wait for it.
async fn client_leaves(fleet: &Fleet, channel: &str) {
    eventually("the client has left the channel", async || online_count(fleet, channel).await == 0).await;
    fleet.status_becomes(channel, json!({"acked": 1, "expected": 1})).await;
    let version = fleet.put(channel, "later", "1").await;
    fleet.status_becomes(channel, json!({"version": version, "offline": 1, "expected": 0})).await;
}

/// Returns once the relay has `version` of the channel.
async fn relay_has(fleet: &Fleet, channel: &str, version: u64) {
    let path = format!("/v1/channels/{channel}/updates?since=0");
    fleet.relay_api(0).get_until(&path, json!({"version": version})).await;
}

/// An edge token for these channels, and its id.
async fn token_for(fleet: &Fleet, channels: &str) -> (String, String) {
    let made = fleet.api().post("/v1/tokens", &json!({"role": "edge", "channels": [channels]})).await.json();
    ["token", "id"].map(|field| made[field].as_str().unwrap().to_owned()).into()
}

fn encode(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

#[track_caller]
fn refused(reply: Reply, status: u16, cause: &str) {
    let text = reply.expect(status).text();
    assert!(text.contains(cause), "{text}");
}
