//! `--check`, `--reload` and `--health` decide what is acknowledged.

use super::*;

/// Notes what it finds, and fails if that is `bad`.
const PICKY: &str = r#"echo "$(cat "$DELTAFAN_DIR/a")" >> seen; ! grep bad "$DELTAFAN_DIR/a""#;

#[tokio::test]
async fn rejected_version_is_tried_once_and_the_next_one_arrives() {
    let mut fleet = Fleet::builder().center_flags(&["--redeliver-after", "50ms"]).start(2).await;
    fleet.put("conf", "a", "good").await;
    let _agent = fleet.agent(&[0, 1], "edge", "conf", &["--check", PICKY]);
    acked(&fleet, "conf", 1).await;

    fleet.put("conf", "a", "bad").await;
    assert_eq!(rejected(&fleet, "conf", 2).await, "--check failed (exit status: 1): bad");
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

    fleet.relays[0].terminate().await;
    fleet.api().get_until("/v1/edges/edge", json!({"relay": "relay-1", "online": true})).await;
    rejected(&fleet, "conf", 2).await;
    fleet.put("conf", "a", "mended").await;
    acked(&fleet, "conf", 3).await;
    assert_eq!(lines(&fleet, "seen"), ["good", "bad", "mended"]);
}

#[tokio::test]
async fn failed_reload_puts_the_last_good_content_back_and_reloads_it() {
    let (fleet, _agent) = fleet_with_agent(&["--reload", PICKY]).await;
    let changes = json!([{"key": "a", "value": "bad"}, {"key": "new/b", "value": ""}]);
    fleet.publish("conf", json!({"changes": changes})).await;

    assert!(rejected(&fleet, "conf", 2).await.starts_with("--reload failed"));
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    assert_eq!(edge_row(&fleet, "conf").await["applied_version"], 1);

    // The service never left this content, so there is nothing to reload.
    fleet.cli(&["rollback", "conf", "--wait", "100"]).await.ok();
    assert_eq!(lines(&fleet, "seen"), ["good", "bad", "good"]);
}

#[tokio::test]
async fn command_that_hangs_is_stopped_and_nacked() {
    let check = r#"grep -q good "$DELTAFAN_DIR/a" || { echo stuck; sleep 600; }"#;
    let (fleet, _agent) = fleet_with_agent(&["--check", check, "--command-timeout", "2s"]).await;
    fleet.put("conf", "a", "slow").await;
    assert_eq!(rejected(&fleet, "conf", 2).await, "--check timed out after 2s: stuck");
}

#[tokio::test]
async fn what_a_check_writes_never_reaches_the_service() {
    let check = r#"echo more >> "$DELTAFAN_DIR/a"; touch "$DELTAFAN_DIR/litter""#;
    let (fleet, _agent) = fleet_with_agent(&["--check", check]).await;
    acked(&fleet, "conf", fleet.put("conf", "b", "2").await).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good", "b": "2"}));
}

#[tokio::test]
async fn service_that_is_unhealthy_at_once_is_never_acknowledged() {
    let (fleet, mut agent) = fleet_with_agent(&["--health", PICKY, "--health-interval", "20ms"]).await;
    fleet.put("conf", "a", "bad").await;
    assert!(rejected(&fleet, "conf", 2).await.starts_with("--health failed"));
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    agent.logs("rejected version=2").await;
}

#[tokio::test]
async fn service_that_falls_ill_later_takes_its_ack_back() {
    let health = r#"! { test -e ill && grep leak "$DELTAFAN_DIR/a"; }"#;
    let flags = ["--health", health, "--health-interval", "20ms", "--health-for", "10m", "--reload", PICKY];
    let (mut fleet, mut agent) = fleet_with_agent(&flags).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "leak").await).await;

    fleet.file("ill", "");
    assert_eq!(rejected(&fleet, "conf", 2).await, "--health failed (exit status: 1): leak");
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    assert_eq!(edge_row(&fleet, "conf").await["applied_version"], 1);
    eventually("the service reloads", async || lines(&fleet, "seen") == ["good", "leak", "good"]).await;

    fleet.relays[0].kill();
    agent.respawn();
    agent.logs("starting from the local copy version=1").await;
}
