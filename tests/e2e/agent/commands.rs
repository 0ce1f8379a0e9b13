//! `--check`, `--reload` and `--health` decide what is acknowledged.

use super::*;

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

#[tokio::test]
async fn blip_of_health_takes_nothing_back_and_retry_returns_a_version_that_was() {
    // It fails once for each line of `ill`.
    let health = "echo >> runs; test ! -s ill || { sed -i 1d ill; false; }";
    let (fleet, _agent) =
        fleet_with_agent(&["--health", health, "--health-interval", "10ms", "--health-for", "10m"]).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "block").await).await;
    let fail = async |times: usize| {
        std::fs::rename(fleet.file("next", "\n".repeat(times)), fleet.path("ill")).unwrap();
        eventually("the failures are used up", async || lines(&fleet, "ill").is_empty()).await;
    };
    for _ in 0..2 {
        fail(2).await;
        let runs = lines(&fleet, "runs").len();
        eventually("it passes again", async || lines(&fleet, "runs").len() > runs + 1).await;
    }
    assert_eq!(
        (files(&fleet, "edge"), fleet.status("conf").await["acked"].take()),
        (json!({"a": "block"}), json!(1))
    );

    fail(3).await;
    rejected(&fleet, "conf", 2).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    fleet.cli(&["retry", "conf", "--wait", "100"]).await.ok();
    assert_eq!(files(&fleet, "edge"), json!({"a": "block"}));
}

#[tokio::test]
async fn service_that_breaks_after_its_watch_but_within_the_bake_fails_the_wave() {
    // The second run for the new version is its last in the watch, and any later one finds the service broken.
    let health = r#"! grep -q leak "$DELTAFAN_DIR/a" || { echo >> runs; test $(wc -l < runs) -le 2; }"#;
    let (fleet, _agent) =
        fleet_with_agent(&["--health", health, "--health-interval", "10ms", "--health-for", "1ms"]).await;
    let rollout = fleet.cli(&["put", "conf", "a", "leak", "--rollout", "100%", "--bake", "1s"]).await;
    rollout.exits(3).says("--health failed");
    acked(&fleet, "conf", 3).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    fleet.cli(&["put", "conf", "a", "mended", "--rollout", "100%", "--bake", "100ms"]).await.ok();
}
