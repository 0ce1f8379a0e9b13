//! The agent, and through it the Rust client, against a real center and real relays.

mod asking;
mod beside_services;
mod clocks;
mod commands;
mod counting;
mod devices;
mod directory;
mod examples;
mod first_content;
mod health;
mod large_values;
mod message_expiry;
mod message_starts;
mod messages;
mod middlebox;
mod network;
mod overlays;
mod real_services;
mod refusals;
mod restarts;
mod results;
mod tokens;
mod upgrade;
mod withdrawn;

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::fleet::*;

/// Notes what it finds, and fails if that is `bad`.
const PICKY: &str = r#"echo "$(cat "$DELTAFAN_DIR/a")" >> seen; ! grep bad "$DELTAFAN_DIR/a""#;

/// Runs a shell line in the fleet's directory.
async fn shell(fleet: &Fleet, line: &str) -> Run {
    let mut shell = command("sh", &["-c", line]);
    shell.current_dir(fleet.dir());
    Run::of(shell).await
}

fn claims_of(token: &str) -> Value {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap()
}

fn id(token: &str) -> String {
    claims_of(token)["jti"].as_str().unwrap().to_owned()
}

/// The text files under `name` in the fleet's directory, as a JSON object.
fn files(fleet: &Fleet, name: &str) -> Value {
    let text = |(name, bytes): (String, Vec<u8>)| (name, String::from_utf8_lossy(&bytes).into_owned());
    json!(read_tree(fleet.path(name)).into_iter().map(text).collect::<BTreeMap<_, _>>())
}

async fn files_become(fleet: &Fleet, name: &str, expected: Value) {
    eventually(&format!("{name} holds {expected:.200}"), async || files(fleet, name) == expected).await;
}

/// The lines of a file that an agent's commands append to.
fn lines(fleet: &Fleet, name: &str) -> Vec<String> {
    std::fs::read_to_string(fleet.path(name)).unwrap_or_default().lines().map(str::to_owned).collect()
}

/// Waits until one edge has acked `version`, which is the newest.
async fn acked(fleet: &Fleet, channel: &str, version: u64) {
    fleet.status_becomes(channel, json!({"version": version, "acked": 1})).await;
}

/// Waits until one edge has rejected `version`, which is the newest, and gives its reason.
async fn rejected(fleet: &Fleet, channel: &str, version: u64) -> String {
    fleet.status_becomes(channel, json!({"version": version, "failed": 1})).await;
    edge_row(fleet, channel).await["reason"].as_str().unwrap().to_owned()
}

async fn edge_row(fleet: &Fleet, channel: &str) -> Value {
    fleet.api().get(&format!("/v1/channels/{channel}/edges")).await.expect(200).json()["edges"][0].take()
}

/// A fleet whose agent `edge` has acked version 1 of `conf`, in which `a` is `good`.
async fn fleet_with_agent(flags: &[&str]) -> (Fleet, Process) {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let agent = fleet.agent(&[0], "edge", "conf", flags);
    acked(&fleet, "conf", 1).await;
    (fleet, agent)
}
