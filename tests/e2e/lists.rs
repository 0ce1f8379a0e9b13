//! No wait or gate passes for edges that are not there, with real agents that die, reboot and sleep.

use serde_json::json;

use crate::fleet::*;

/// Starts an agent for each id on the channel `conf`, with a token of this presence.
async fn agents(fleet: &Fleet, presence: &str, ids: &[&str], flags: &[&str]) -> Vec<Process> {
    let token = fleet.token(&["--role", "edge", "--channel", "*", "--presence", presence]).await;
    let token_file = fleet.file(&format!("{}.token", ids[0]), token);
    let flags = [&["--token-file", token_file.as_str()], flags].concat();
    ids.iter().map(|id| fleet.agent(&[0], id, "conf", &flags)).collect()
}

async fn offline_edges_become(fleet: &Fleet, count: f64) {
    fleet.center.metric_becomes("deltafan_center_edges_offline", count).await;
}

async fn wait_for_all(fleet: &Fleet) -> Run {
    fleet.cli(&["status", "conf", "--wait", "100", "--timeout", "1s"]).await
}

#[tokio::test]
async fn canaries_that_ack_and_never_return_from_a_reboot_stop_the_rollout() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let mut canaries = agents(&fleet, "steady", &["c1", "c2", "c3", "c4"], &["--label", "env=canary"]).await;
    let _other = agents(&fleet, "steady", &["other"], &[]).await;
    fleet.status_becomes("conf", json!({"acked": 5})).await;

    let plan = ["--rollout", "env=canary,100%", "--bake", "12s", "--wave-timeout", "12s", "--wait", "100"];
    let mut publish = fleet.spawn(&[&["put", "conf", "a", "bricks"], &plan[..]].concat());
    fleet.status_becomes("conf", json!({"version": 2, "acked": 4})).await;
    for canary in &mut canaries[..2] {
        assert!(canary.terminate().await.success());
    }
    assert_eq!(publish.exit().await.code(), Some(3));
    fleet.api().get_until("/v1/channels/conf/rollout", json!({"state": "rolled_back", "exposed": 4})).await;
    assert_eq!(read_tree(fleet.path("other"))["a"], b"good");
}

#[tokio::test]
async fn pods_that_a_version_killed_fail_a_wait_after_their_timer_too() {
    let fleet = Fleet::builder().center_flags(&["--forget-ephemeral-after", "1s"]).start(1).await;
    fleet.put("conf", "a", "good").await;
    let dies = r#"! grep -q bad "$DELTAFAN_DIR/a" || kill -9 $PPID"#;
    let _doomed = agents(&fleet, "ephemeral", &["p1", "p2", "p3"], &["--reload", dies]).await;
    let mut others = agents(&fleet, "ephemeral", &["survivor", "clock"], &[]).await;
    fleet.status_becomes("conf", json!({"acked": 5})).await;
    fleet.put("conf", "a", "bad").await;
    fleet.status_becomes("conf", json!({"acked": 2, "offline": 3})).await;

    // This one vanishes last, so once it has been dropped the timer has run for all.
    others[1].kill();
    fleet.status_becomes("conf", json!({"acked": 1, "left": 1})).await;
    wait_for_all(&fleet).await.exits(3).says("1 of 4 edges").says("p1, p2, p3");
    fleet.cli(&["forget", "p1", "p2", "p3"]).await.ok();
    wait_for_all(&fleet).await.ok();
    assert_eq!(fleet.status("conf").await["left"], 4);
}

#[tokio::test]
async fn servers_that_went_down_before_the_first_version_are_expected_even_after_a_crash_of_everything() {
    let mut fleet = Fleet::start(1).await;
    let mut servers = agents(&fleet, "steady", &["s1", "s2", "s3", "s4"], &[]).await;
    eventually("the center lists them", async || {
        fleet.api().get("/v1/edges").await.json()["edges"].as_array().unwrap().len() == 4
    })
    .await;
    fleet.center.kill();
    fleet.relays[0].kill();
    for server in &mut servers[1..] {
        server.kill();
    }
    fleet.center.restart().await;
    fleet.center.ready().await;
    fleet.relays[0].restart().await;

    fleet.put("conf", "a", "first").await;
    fleet.status_becomes("conf", json!({"acked": 1, "offline": 3})).await;
    wait_for_all(&fleet).await.exits(3).says("1 of 4 edges").says("s2, s3, s4");
}

#[tokio::test]
async fn version_that_was_rolled_back_while_an_edge_was_away_is_never_reached() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let mut edge = agents(&fleet, "steady", &["edge"], &[]).await.remove(0);
    fleet.status_becomes("conf", json!({"acked": 1})).await;
    edge.terminate().await;
    fleet.put("conf", "b", "2").await;
    fleet.put("conf", "c", "3").await;
    fleet.cli(&["rollback", "conf", "--to", "1"]).await.ok();
    edge.respawn();
    fleet.status_becomes("conf", json!({"version": 4, "acked": 1})).await;
    for version in ["2", "3"] {
        fleet
            .cli(&["status", "conf", "--version", version, "--wait", "100"])
            .await
            .exits(3)
            .says("rolled back");
    }
}

#[tokio::test]
async fn rollout_waits_for_sleeping_devices_and_gates_them_when_they_wake() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let _canary = agents(&fleet, "intermittent", &["canary"], &["--label", "env=canary"]).await;
    let picky = r#"! grep -q bad "$DELTAFAN_DIR/a""#;
    let mut devices =
        agents(&fleet, "intermittent", &["d1", "d2", "d3", "d4", "d5"], &["--check", picky]).await;
    fleet.status_becomes("conf", json!({"acked": 6})).await;
    for device in &mut devices {
        device.terminate().await;
    }
    offline_edges_become(&fleet, 5.0).await;

    let plan = ["--rollout", "env=canary,10%,50%,100%", "--bake", "100ms", "--detach"];
    fleet.cli(&[&["put", "conf", "a", "bad"], &plan[..]].concat()).await.ok();
    let waiting =
        fleet.api().get_until("/v1/channels/conf/rollout", json!({"state": "running", "wave": 2})).await;
    assert_eq!(waiting["waves"][2]["asleep"], 2);
    for device in &mut devices {
        device.respawn();
    }
    let ended = fleet.api().get_until("/v1/channels/conf/rollout", json!({"state": "rolled_back"})).await;
    assert!(ended["exposed"].as_u64().unwrap() <= 3, "{ended}");
}

#[tokio::test]
async fn one_forget_frees_the_id_of_a_device_that_has_only_just_stopped() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let image = fleet.token(&["--role", "enroll", "--channel", "conf", "--channel", "own.{edge}"]).await;
    fleet.file("image.token", &image);
    let replace = async |id: String| {
        let mut device =
            fleet.agent(&[0], &id, "conf", &["--token-file", "image.token", "--overlay", "own.{edge}"]);
        eventually("it has its files", async || read_tree(fleet.path(&id)).contains_key("a")).await;
        device.terminate().await;
        fleet.cli(&["forget", &id]).await.ok();
        id
    };
    let mut ids = Vec::new();
    for round in 0..4 {
        ids.extend(
            futures_util::future::join_all((0..15).map(|number| replace(format!("till-{round}-{number}"))))
                .await,
        );
    }

    // Reports come in order, so once this edge's ack is counted, none of the others' is still on its way.
    let _last = fleet.agent(&[0], "last", "conf", &[]);
    fleet.status_becomes("conf", json!({"acked": 1, "total": 1})).await;
    let relay = fleet.relay_api(0).with_token(&image);
    for id in ids {
        relay
            .post(&format!("/v1/token?edge={id}"), &json!({"secret": "the next machine's secret"}))
            .await
            .expect(200);
    }
}
