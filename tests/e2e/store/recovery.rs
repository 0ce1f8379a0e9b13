//! A center restored from a backup that is older than what the fleet holds.

use std::fs;

use serde_json::{Value, json};

use super::value;
use crate::fleet::*;

const JUMP: u64 = 1_000_000_000;

async fn rule_becomes(fleet: &Fleet, expected: &str) {
    let holds = async || fs::read_to_string(fleet.path("edge-1/rule")).is_ok_and(|rule| rule == expected);
    eventually(&format!("the edge's rule is {expected:?}"), holds).await;
}

async fn becomes_diverged(fleet: &Fleet, channel: &str) {
    fleet.api().get_until(&format!("/v1/channels/{channel}"), json!({"diverged": true})).await;
    fleet.api().put(&format!("/v1/channels/{channel}/keys/x"), "y").await.refused(409, "diverged");
}

/// The backup holds version 1; the relay and the agent hold version 2, which the center has lost.
async fn fleet_ahead_of_its_center() -> (Fleet, Process) {
    let mut fleet = Fleet::start(1).await;
    let agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    fleet.put("waf", "rule", "in the backup").await;
    fleet.put("untouched", "key", "1").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.put("waf", "rule", "after the backup").await;
    rule_becomes(&fleet, "after the backup").await;

    fleet.restore_center("copy").await;
    becomes_diverged(&fleet, "waf").await;
    fleet.center.metric_becomes("deltafan_center_channels_diverged", 1.0).await;
    assert!(fleet.center.logs("the channel has diverged").await.contains("waf"));
    assert_eq!(fleet.event("channel.diverged").await["channel"], "waf");
    fleet.put("untouched", "key", "2").await;
    assert_eq!(fleet.relay_api(0).get("/v1/channels/waf/updates?since=0").await.json()["version"], 2);
    assert_eq!(fs::read_to_string(fleet.path("edge-1/rule")).unwrap(), "after the backup");
    (fleet, agent)
}

async fn recover(fleet: &Fleet, arguments: &[&str]) -> u64 {
    let recovered = fleet.cli(&[&["recover", "--json"], arguments].concat()).await.ok().json();
    let version = recovered["channels"][0]["version"].as_u64().unwrap();
    assert!(version > JUMP, "{recovered}");
    assert_eq!(fleet.event("channel.recovered").await["version"], version);
    version
}

#[tokio::test]
async fn keeping_the_fleets_content_brings_the_lost_version_back_to_the_center() {
    let (fleet, _agent) = fleet_ahead_of_its_center().await;
    let version = recover(&fleet, &["waf", "--keep", "fleet"]).await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "after the backup");
    fleet.status_becomes("waf", json!({"version": version, "acked": 1})).await;
    rule_becomes(&fleet, "after the backup").await;

    assert_eq!(fleet.put("waf", "rule", "onward").await, version + 1);
    rule_becomes(&fleet, "onward").await;
}

#[tokio::test]
async fn keeping_the_centers_content_moves_the_edges_forward_to_it_and_the_choice_survives_a_restart() {
    let (mut fleet, _agent) = fleet_ahead_of_its_center().await;
    fleet.center.restart().await;
    becomes_diverged(&fleet, "waf").await;
    let version = recover(&fleet, &["--all", "--keep", "center"]).await;
    fleet.status_becomes("waf", json!({"version": version, "acked": 1})).await;
    rule_becomes(&fleet, "in the backup").await;

    fleet.center.restart().await;
    assert_eq!(fleet.put("waf", "rule", "onward").await, version + 1);
    rule_becomes(&fleet, "onward").await;
}

#[tokio::test]
async fn lost_version_is_noticed_when_its_relay_returns_after_a_publish() {
    let mut fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    fleet.put("waf", "rule", "in the backup").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.put("waf", "rule", "the lost version 2").await;
    rule_becomes(&fleet, "the lost version 2").await;
    assert!(fleet.relays[0].terminate().await.success());

    fleet.restore_center("copy").await;
    assert!(fleet.put("waf", "other", "after the restore").await > JUMP);
    fleet.relays[0].restart().await;
    becomes_diverged(&fleet, "waf").await;
    assert_eq!(read_tree(fleet.path("edge-1")).len(), 1);

    recover(&fleet, &["waf", "--keep", "center"]).await;
    rule_becomes(&fleet, "in the backup").await;
    assert_eq!(fs::read_to_string(fleet.path("edge-1/other")).unwrap(), "after the restore");
}

#[tokio::test]
async fn channel_made_after_the_backup_comes_back_from_the_fleet() {
    let mut fleet = Fleet::start(1).await;
    fleet.cli(&["backup", "copy"]).await.ok();
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    fleet.put("waf", "rule", "unknown to the backup").await;
    rule_becomes(&fleet, "unknown to the backup").await;

    fleet.restore_center("copy").await;
    becomes_diverged(&fleet, "waf").await;
    recover(&fleet, &["--all", "--keep", "fleet"]).await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "unknown to the backup");
}

#[tokio::test]
async fn edge_alone_proves_a_lost_version_with_its_signature_and_not_without() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "in the backup").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.put("waf", "rule", "after the backup").await;
    let held = fleet.subscribed(0, "edge-1", "waf").await.update_to(2).await;
    fleet.relays[0].kill();
    fleet.restore_center("copy").await;
    let empty_relay = fleet.add_relay("r1", &[]).await;

    let resume = async |edge: &str, version: u64, sig: &Value| {
        let mut socket = fleet.websocket(empty_relay, edge).await;
        let digest = &held["digest"];
        socket.send(json!({"type": "subscribe", "channel": "waf", "version": version, "digest": digest, "sig": sig})).await;
        let answer = socket.next().await;
        assert_eq!(answer["type"], "error", "{answer}");
        socket
    };
    let _boaster = resume("edge-2", 9, &held["sig"]).await;
    assert_eq!(fleet.api().get("/v1/channels/waf").await.json()["diverged"], false);
    let mut edge = resume("edge-1", 2, &held["sig"]).await;
    becomes_diverged(&fleet, "waf").await;

    let version = recover(&fleet, &["waf", "--keep", "center"]).await;
    let update = edge.update_to(version).await;
    assert_eq!(
        (&update["from"], &update["changes"]),
        (&json!(0), &json!([{"key": "rule", "value": "in the backup"}]))
    );
}

#[tokio::test]
async fn revocation_that_only_a_lower_relay_knows_returns_to_a_restored_center() {
    let mut fleet = Fleet::chain(2).await;
    fleet.put("waf", "rule", "deny").await;
    let mut tokens = Vec::new();
    for request in [json!({"role": "admin"}), json!({"role": "edge", "channels": ["waf"]})] {
        tokens.push(fleet.api().post("/v1/tokens", &request).await.expect(201).json());
    }
    fleet.cli(&["backup", "copy"]).await.ok();
    let ids: Vec<_> = tokens.iter().map(|it| &it["id"]).collect();
    fleet.api().post("/v1/revocations", &json!({"ids": ids})).await.expect(204);
    let [admin, edge] = [0, 1].map(|index| tokens[index]["token"].as_str().unwrap());
    let refuses = async |server: &Server, token, path| {
        let reply = server.http().with_token(token).get(path).await;
        reply.status == 401 && reply.json()["error"]["code"] == "token_revoked"
    };
    let pull = "/v1/channels/waf/updates?since=0";
    eventually("the lower relay knows", async || refuses(&fleet.relays[1], edge, pull).await).await;

    assert!(fleet.relays[1].terminate().await.success());
    fleet.relays[0].kill();
    fs::remove_dir_all(fleet.relays[0].data_dir()).unwrap();
    fleet.restore_center("copy").await;
    fleet.relays[0].restart().await;
    fleet.hangs_from(0, None).await;
    fleet.center.http().with_token(admin).get("/v1/whoami").await.expect(200);

    fleet.relays[1].restart().await;
    eventually("the center knows again", async || refuses(&fleet.center, admin, "/v1/whoami").await).await;
    assert!(refuses(&fleet.relays[1], edge, pull).await);
    eventually("the upper relay knows too", async || refuses(&fleet.relays[0], edge, pull).await).await;

    fleet.relays.iter_mut().for_each(|relay| relay.kill());
    fleet.center.restart().await;
    fleet.center.ready().await;
    assert!(refuses(&fleet.center, admin, "/v1/whoami").await);
}

#[tokio::test]
async fn revocation_that_a_relay_has_made_up_is_dropped() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "deny").await;
    let issued = fleet.api().post("/v1/tokens", &json!({"role": "edge", "channels": ["waf"]})).await.json();
    let (token, pull) = (issued["token"].as_str().unwrap(), "/v1/channels/waf/updates?since=0");
    assert!(fleet.relays[0].terminate().await.success());
    let cache = rusqlite::Connection::open(fleet.relays[0].data_dir().join("cache.db")).unwrap();
    let made_up = format!("{} ..{}", issued["id"].as_str().unwrap(), "0".repeat(20));
    cache.execute("INSERT INTO revoked VALUES (?)", [made_up]).unwrap();
    drop(cache);

    fleet.center.kill();
    fleet.relays[0].restart().await;
    let edge = fleet.relays[0].http().with_token(token);
    edge.get(pull).await.refused(401, "token_revoked");
    fleet.center.restart().await;
    eventually("the relay takes the token again", async || edge.get(pull).await.status == 200).await;
    fleet.center.http().with_token(token).get("/v1/whoami").await.expect(200);
}
