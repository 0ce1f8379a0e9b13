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

/// Waits for the channel's one client to leave it. What it has confirmed stands, so only a new version shows that.
async fn client_leaves(fleet: &Fleet, channel: &str) {
    let mut tries = 0;
    eventually("a new version lists nobody", async || {
        tries += 1;
        fleet.put(channel, "later", &tries.to_string()).await;
        let status = fleet.api().get(&format!("/v1/channels/{channel}/status")).await.expect(200).json();
        status["offline"] == 1 && status["expected"] == 0
    })
    .await;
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
