//! Rollouts, driven through the command line against real servers.

mod faults;
mod held;
mod plans;
mod steering;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::fleet::{Fleet, Run};

const CHANNEL: &str = "waf";

/// A fleet whose edges, on version 1, answer by the value that they are given:
/// `bad` is rejected, `crash` ends the connection, `ack then crash` does so after an ack, and `hang` is ignored.
struct Stage {
    fleet: Fleet,
    /// Each value that an edge has received, with that edge's id.
    seen: Arc<Mutex<BTreeSet<(String, String)>>>,
}

impl Stage {
    /// `edge-0` is the canary. The edges take turns over the relays.
    async fn start(relays: usize, edges: usize) -> Self {
        let stage = Self { fleet: Fleet::start(relays).await, seen: Arc::default() };
        stage.fleet.put(CHANNEL, "rule", "old").await;
        for index in 0..edges {
            stage.add_edge(index % relays, &format!("edge-{index}"), index == 0).await;
        }
        stage.fleet.status_becomes(CHANNEL, json!({"acked": edges})).await;
        stage
    }

    async fn add_edge(&self, relay: usize, id: &str, is_canary: bool) {
        let query = format!("edge={id}&labels=env={}", if is_canary { "canary" } else { "prod" });
        let mut socket = self.fleet.relay_api(relay).websocket(&query).await;
        socket.subscribe(CHANNEL, 0).await;
        let (seen, id) = (self.seen.clone(), id.to_owned());
        tokio::spawn(async move {
            let mut value = String::new();
            while let Some(message) = socket.receive().await {
                if message["type"] != "update" {
                    continue;
                }
                if let Some(new) = message["changes"][0]["value"].as_str() {
                    value = new.to_owned();
                    seen.lock().unwrap().insert((value.clone(), id.clone()));
                }
                let version = message["version"].as_u64().unwrap();
                match value.as_str() {
                    "bad" => socket.nack(CHANNEL, version, "unknown directive").await,
                    "crash" | "hang" => {}
                    _ => socket.ack(CHANNEL, version).await,
                }
                if value.ends_with("crash") {
                    return;
                }
            }
        });
    }

    /// The edges that ever received `value`.
    fn exposed_to(&self, value: &str) -> Vec<String> {
        self.seen.lock().unwrap().iter().filter(|(seen, _)| seen == value).map(|(_, id)| id.clone()).collect()
    }

    /// `deltafan put waf rule VALUE FLAGS`.
    async fn put(&self, value: &str, flags: &str) -> Run {
        self.fleet.cli(&put_args(value, flags)).await
    }

    /// `deltafan rollout ACTION waf FLAGS`.
    async fn rollout(&self, action: &str, flags: &str) -> Run {
        let args: Vec<&str> =
            ["rollout", action, CHANNEL].into_iter().chain(flags.split_whitespace()).collect();
        self.fleet.cli(&args).await
    }

    async fn rollout_becomes(&self, fields: Value) -> Value {
        self.fleet.api().get_until("/v1/channels/waf/rollout", fields).await
    }

    async fn value_at_center(&self) -> String {
        self.fleet.cli(&["get", CHANNEL, "rule"]).await.ok().stdout
    }
}

fn put_args<'a>(value: &'a str, flags: &'a str) -> Vec<&'a str> {
    ["put", CHANNEL, "rule", value].into_iter().chain(flags.split_whitespace()).collect()
}
