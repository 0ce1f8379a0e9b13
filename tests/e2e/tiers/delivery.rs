//! What passes through the tiers, down and up.

use serde_json::json;

use super::id_of;
use crate::fleet::*;

const RECEIVED: &str = "deltafan_relay_link_received_bytes_total";

#[tokio::test]
async fn answers_reasons_audits_and_messages_cross_three_tiers_and_the_tree_is_shown() {
    let fleet = Fleet::chain(3).await;
    let _agent = fleet.agent(&[2], "edge-1", "waf", &[]);
    let mut picky = fleet.subscribed(2, "picky", "waf").await;
    picky.update_to(fleet.put("waf", "rule", "deny").await).await;
    picky.nack("waf", 1, "no such directive").await;
    let reasons = json!([{"reason": "no such directive", "count": 1}]);
    fleet.status_becomes("waf", json!({"acked": 1, "failed": 1, "reasons": reasons})).await;
    drop(picky);
    fleet.api().get_until("/v1/edges/picky", json!({"online": false, "release": null})).await;
    let audit = fleet.cli(&["audit", "waf", "--json"]).await.ok().json();
    assert_eq!((&audit["matched"], &audit["drifted"]), (&json!(1), &json!(0)), "{audit}");

    fleet.api().post_bytes("/v1/channels/commands/messages", "reboot").await.expect(201);
    let mut device = fleet.subscribed(2, "device", "commands").await;
    device.update_to(1).await;
    device.ack("commands", 1).await;
    fleet.status_becomes("commands", json!({"acked": 1})).await;
    assert_eq!(fleet.relay_api(2).get("/v1/channels/commands/cursor?edge=device").await.json()["cursor"], 1);

    let release = env!("CARGO_PKG_VERSION");
    fleet.cli(&["edges"]).await.ok().says(&format!("rust/{release}"));
    let table = fleet.cli(&["relays"]).await.ok().stdout;
    for (row, name) in table.lines().skip(1).zip(["relay-0 ", "  relay-1 ", "    relay-2 "]) {
        let words: Vec<_> = row.split_whitespace().rev().take(2).collect();
        assert!(
            row.starts_with(name) && words[0] == release && ["quic", "tcp"].contains(&words[1]),
            "{table}"
        );
    }
    assert_eq!(table.lines().count(), 4);
    let info = r#"deltafan_center_relay_info{relay="relay-2",parent="relay-1"}"#;
    assert_eq!(fleet.center.metric(info).await, 1.0);
}

#[tokio::test]
async fn one_copy_of_a_value_crosses_each_line_and_an_edit_travels_as_a_patch() {
    let mut fleet = Fleet::chain(1).await;
    for _ in 0..3 {
        fleet.add_below(&[Some(0)], &[]).await;
    }
    let _agents = [1, 2, 3].map(|site| fleet.agent(&[site], &format!("edge-{site}"), "waf", &[]));
    let mut value = random_bytes(3_000_000, 1);
    fleet.put_bytes("waf", "list", &value).await;
    fleet.status_becomes("waf", json!({"version": 1, "acked": 3})).await;
    let before = [fleet.relays[0].metric(RECEIVED).await, fleet.relays[1].metric(RECEIVED).await];
    assert!(before.iter().all(|bytes| (3e6..5.9e6).contains(bytes)), "{before:?}");

    value[1_500_000] ^= 1;
    fleet.put_bytes("waf", "list", &value).await;
    fleet.status_becomes("waf", json!({"version": 2, "acked": 3})).await;
    for (relay, before) in fleet.relays.iter().zip(before) {
        assert!(relay.metric(RECEIVED).await - before < 300_000.0);
    }
    assert!(read_tree(fleet.path("edge-3"))["list"] == value);
}

#[tokio::test]
async fn a_site_and_an_edge_that_were_away_get_only_what_changed_from_a_parent_without_history() {
    let mut fleet = Fleet::start(0).await;
    fleet.add_below(&[None], &["--history", "0", "--warm", "*"]).await;
    fleet.add_below(&[Some(0)], &["--history", "0", "--warm", "*"]).await;
    for key in 0..10 {
        fleet.put_bytes("waf", &format!("part-{key}"), &random_bytes(50_000, key)).await;
    }
    fleet.subscribed(1, "edge-1", "waf").await.update_to(10).await;
    assert!(fleet.relays[1].terminate().await.success());
    fleet.put("waf", "a", "1").await;
    fleet.subscribed(0, "edge-0", "waf").await.update_to(fleet.put("waf", "b", "2").await).await;

    fleet.relays[1].restart().await;
    fleet.subscribed(1, "edge-2", "waf").await.update_to(12).await;
    assert!(fleet.relays[1].metric(RECEIVED).await < 250_000.0);
    let mut edge = fleet.websocket(1, "edge-1").await;
    edge.subscribe("waf", 10).await;
    let update = edge.update_to(12).await;
    assert_eq!((&update["from"], update["changes"].as_array().unwrap().len()), (&json!(10), 2));
}

#[tokio::test]
async fn public_and_warm_channels_reach_the_lowest_tier_unasked() {
    let mut fleet = Fleet::chain(2).await;
    fleet.put("warm.early", "k", "1").await;
    let site = fleet.add_below(&[Some(1)], &["--warm", "warm.*"]).await;
    for channel in ["cold", "warm.late", "flags"] {
        fleet.put(channel, "k", "1").await;
    }
    fleet.cli(&["channels", "set", "flags", "--public"]).await.ok();
    fleet.relays[site].http().get_until("/v1/channels/flags/snapshot", json!({"version": 1})).await;
    fleet.relays[site].metric_becomes("deltafan_relay_channels", 3.0).await;
    eventually("the center knows that the site is current", async || {
        let listed = fleet.listed_relay(site).await;
        listed["channels"] == 3 && listed["lag_seconds"] == 0.0
    })
    .await;
}

#[tokio::test]
async fn renewal_revocation_and_new_keys_reach_the_lowest_tier_without_breaking_a_link() {
    let mut fleet = Fleet::start(0).await;
    let earlier = fleet.token(&["--role", "edge", "--channel", "waf"]).await;
    fleet.cli(&["token", "revoke", &id_of(&earlier)]).await.ok();
    for tier in 0..3_usize {
        fleet.add_below(&[tier.checked_sub(1)], &[]).await;
    }
    let site = fleet.relay_api(2);
    site.with_token(&earlier).get("/v1/channels/waf/updates").await.refused(401, "token_revoked");

    let later = fleet.token(&["--role", "edge", "--channel", "waf"]).await;
    let mut doomed = site.with_token(&later).websocket("edge=doomed").await;
    fleet.cli(&["token", "revoke", &id_of(&later)]).await.ok();
    doomed.closed().await;

    fleet.put("waf", "k", "1").await;
    fleet.subscribed(2, "old", "waf").await.update_to(1).await;
    fleet.api().post_bytes("/v1/keys/rotate", "").await.expect(200);
    site.get_until("/v1/keys", fleet.center.http().get("/v1/keys").await.json()).await;
    let renewed = eventually_some("the token is renewed", async || {
        site.post_bytes("/v1/token", "").await.json()["token"].as_str().map(str::to_owned)
    });
    let mut edge = site.with_token(&renewed.await).websocket("edge=renewed").await;
    edge.subscribe("waf", 0).await;
    edge.update_to(1).await;
    site.with_token(&later).get("/v1/channels/waf/updates").await.refused(401, "token_revoked");

    let late = fleet.add_below(&[Some(2)], &[]).await;
    fleet
        .relay_api(late)
        .with_token(&later)
        .get("/v1/channels/waf/updates")
        .await
        .refused(401, "token_revoked");
    assert!(fleet.relays.iter().all(|relay| !relay.log().contains("has not sealed")));
}

#[tokio::test]
async fn a_device_enrols_below_two_parents_and_starts_with_an_earlier_version_that_no_relay_held() {
    let mut fleet = Fleet::start(0).await;
    let large = random_bytes(300_000, 1);
    fleet.put_bytes("conf", "a", &large).await;
    fleet.put("conf", "a", "bad").await;
    for tier in 0..3_usize {
        fleet.add_below(&[tier.checked_sub(1)], &[]).await;
    }
    fleet.file("image.token", fleet.token(&["--role", "enroll", "--channel", "conf"]).await);
    let flags = ["--token-file", "image.token", "--once", "--check", r#"! grep -qx bad "$DELTAFAN_DIR/a""#];
    Run::of(fleet.agent_command(&[2], "till", "conf", &flags)).await.exits(3).says("and applied version 1");
    assert!(read_tree(fleet.path("till"))["a"] == large);
    fleet.cli(&["token", "list", "--role", "enroll"]).await.says("used 1 of");
}

#[tokio::test]
async fn a_rollout_opens_wave_by_wave_below_a_parent_and_a_cut_off_site_admits_nobody() {
    let mut fleet = Fleet::chain(2).await;
    let subscribe = async |fleet: &Fleet, query| {
        let mut socket = fleet.relay_api(1).websocket(query).await;
        socket.subscribe("waf", 0).await;
        socket
    };
    fleet.put("waf", "rule", "old").await;
    let mut canary = subscribe(&fleet, "edge=canary&labels=env=canary").await;
    let mut other = subscribe(&fleet, "edge=other&labels=env=prod").await;
    for edge in [&mut canary, &mut other] {
        edge.update_to(1).await;
        edge.ack("waf", 1).await;
    }
    fleet.status_becomes("waf", json!({"acked": 2})).await;
    let put = ["put", "waf", "rule", "new", "--rollout", "env=canary,100%", "--bake", "1h", "--detach"];
    fleet.cli(&put).await.ok();
    canary.update_to(2).await;
    canary.ack("waf", 2).await;
    fleet.api().get_until("/v1/channels/waf/rollout", json!({"waves": [{"state": "baking"}, {}]})).await;

    fleet.center.kill();
    fleet.relays[1].metric_becomes("deltafan_relay_center_up", 0.0).await;
    fleet.relays[1].logs("linked to a parent that has lost the center").await;
    let mut late = subscribe(&fleet, "edge=late&labels=env=canary").await;
    assert_eq!(late.update().await["version"], 1);
    for edge in [&mut late, &mut other] {
        assert!(edge.drain().await.iter().all(|message| message["version"] != 2));
    }

    fleet.center.restart().await;
    late.update_to(2).await;
    assert!(other.drain().await.iter().all(|message| message["version"] != 2));
    fleet.cli(&["rollout", "promote", "waf"]).await.ok();
    other.update_to(2).await;
}

#[tokio::test]
async fn a_center_recovers_a_large_value_that_only_a_site_holds() {
    let mut fleet = Fleet::chain(3).await;
    let _agent = fleet.agent(&[2], "edge-1", "waf", &[]);
    fleet.put("waf", "rule", "in the backup").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    let value = random_bytes(300_000, 1);
    fleet.put_bytes("waf", "list", &value).await;
    fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;

    for parent in &mut fleet.relays[..2] {
        parent.kill();
        std::fs::remove_dir_all(parent.data_dir()).unwrap();
    }
    fleet.restore_center("copy").await;
    for parent in &mut fleet.relays[..2] {
        parent.restart().await;
    }
    fleet.api().get_until("/v1/channels/waf", json!({"diverged": true})).await;
    let recovered = eventually_some("the recovery finds the site", async || {
        let run = fleet.cli(&["recover", "waf", "--keep", "fleet", "--json"]).await;
        (run.code == Some(0)).then(|| run.json()["channels"][0]["version"].clone())
    });
    fleet.status_becomes("waf", json!({"version": recovered.await, "acked": 1})).await;
    assert!(fleet.api().get("/v1/channels/waf/keys/list").await.expect(200).body == value);
}
