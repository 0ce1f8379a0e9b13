//! `examples/python-edge`, which knows the product only from `docs/reference/protocol.md`.

use serde_json::{Value, json};

use crate::fleet::*;

fn start_edge(fleet: &Fleet) -> Process {
    let (token_file, file) = (fleet.path("edge.token"), fleet.path("settings.json"));
    let mut python = tool("python3", &[&project_path("examples/python-edge/edge.py")]);
    python.args([
        "--edge",
        "python-1",
        "--channel",
        "settings",
        "--token-file",
        &token_file,
        "--file",
        &file,
    ]);
    for relay in &fleet.relays {
        python.args(["--relay", &relay.url()]);
    }
    Process::spawn("edge.py", python)
}

fn applied(fleet: &Fleet) -> Value {
    serde_json::from_slice(&std::fs::read(fleet.path("settings.json")).unwrap()).unwrap()
}

#[tokio::test]
async fn python_edge_applies_snapshots_deltas_and_parts() {
    let fleet = Fleet::start(1).await;
    fleet.put("settings", "old", "1").await;
    let _edge = start_edge(&fleet);
    fleet.status_becomes("settings", json!({"version": 1, "acked": 1})).await;
    assert_eq!(applied(&fleet), json!({"old": "1"}));

    let large = "规则 \"quoted\"\n".repeat(50_000);
    let changes = json!([{"key": "old", "deleted": true}, {"key": "规则/b", "value": large}, {"key": "e", "value": ""}]);
    fleet.publish("settings", json!({"changes": changes})).await;
    fleet.status_becomes("settings", json!({"version": 2, "acked": 1})).await;
    assert!(applied(&fleet) == json!({"规则/b": large, "e": ""}));
    // Its library asks for permessage-deflate by itself, and compresses the acks too.
    assert!(fleet.relays[0].metric("deltafan_relay_sent_bytes_total").await < large.len() as f64 / 50.0);
}

#[tokio::test]
async fn python_edge_nacks_and_takes_the_next_version_from_another_relay() {
    let mut fleet = Fleet::start(2).await;
    fleet.put("settings", "a", "1").await;
    let _edge = start_edge(&fleet);
    fleet.status_becomes("settings", json!({"version": 1, "acked": 1})).await;

    fleet.api().put("/v1/channels/settings/keys/binary", [0x00, 0xff]).await.expect(201);
    fleet.status_becomes("settings", json!({"version": 2, "failed": 1})).await;
    let edges = fleet.api().get("/v1/channels/settings/edges").await.json();
    assert!(edges["edges"][0]["reason"].as_str().unwrap().contains("can't decode"), "{edges}");
    assert_eq!(applied(&fleet), json!({"a": "1"}));

    fleet.relays[0].kill();
    fleet.put("settings", "binary", "text now").await;
    fleet.status_becomes("settings", json!({"version": 3, "acked": 1})).await;
    assert_eq!(applied(&fleet), json!({"a": "1", "binary": "text now"}));
}

#[tokio::test]
async fn python_edge_reports_drift_and_is_repaired() {
    let fleet = Fleet::start(1).await;
    fleet.put("settings", "a", "1").await;
    let _edge = start_edge(&fleet);
    fleet.status_becomes("settings", json!({"acked": 1})).await;
    assert_eq!(fleet.cli(&["audit", "settings", "--json"]).await.json()["matched"], 1);

    fleet.file("settings.json", r#"{"a": "edited by hand"}"#);
    assert_eq!(fleet.cli(&["audit", "settings", "--json"]).await.json()["drifted"], 1);
    eventually("the file is repaired", async || applied(&fleet) == json!({"a": "1"})).await;
}

#[tokio::test]
async fn python_edge_rejects_a_message_channel_since_it_runs_nothing() {
    let fleet = Fleet::start(1).await;
    fleet.cli(&["send", "settings", "reboot"]).await.ok();
    let _edge = start_edge(&fleet);
    fleet.status_becomes("settings", json!({"version": 1, "failed": 1})).await;
    fleet.cli(&["results", "settings", "1"]).await.ok().says("runs no messages");
}
