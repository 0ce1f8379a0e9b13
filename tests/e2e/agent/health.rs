//! The agent sends no ack while it knows its service to be unwell, and its watch outlasts a restart.

use std::fs;

use super::*;

/// Counts its runs, and fails while the file `ill` exists.
const HEALTH: &str = "echo >> runs; test ! -e ill";
const RELOAD: &str = r#"echo "$(cat "$DELTAFAN_DIR/a")" >> loaded"#;
/// Fails on the value `leak` while the file `ill` exists.
const LEAKY: &str = r#"echo >> runs; ! { test -e ill && grep leak "$DELTAFAN_DIR/a"; }"#;

fn flags<'a>(health: &'a str, health_for: &'a str) -> [&'a str; 8] {
    ["--health", health, "--health-interval", "10ms", "--health-for", health_for, "--reload", RELOAD]
}

async fn health_runs_again(fleet: &Fleet, times: usize) {
    let wanted = lines(fleet, "runs").len() + times;
    eventually("--health has run again", async || lines(fleet, "runs").len() >= wanted).await;
}

async fn watch_ends(fleet: &Fleet) {
    eventually("the watch has ended", async || !fleet.dir().join(".edge.deltafan/watch").exists()).await;
}

fn recover(fleet: &Fleet) {
    fs::remove_file(fleet.path("ill")).unwrap();
}

#[tokio::test]
async fn service_that_goes_by_whole_seconds_loads_each_version_and_the_file_that_returns() {
    let reload = r#"time=$(stat -c %Y "$DELTAFAN_DIR/a")
        if [ "$time" -gt "$(cat time || echo 0)" ]; then echo "$time" > time; cp "$DELTAFAN_DIR/a" running; fi"#;
    let flags = ["--reload", reload, "--health", "! grep bad running", "--health-interval", "10ms"];
    let (fleet, _agent) = fleet_with_agent(&flags).await;

    fleet.put("conf", "a", "bad").await;
    assert!(rejected(&fleet, "conf", 2).await.starts_with("--health failed"));
    assert_eq!(lines(&fleet, "running"), ["good"]);
    fleet.cli(&["rollback", "conf", "--wait", "100"]).await.ok();
}

#[tokio::test]
async fn rollback_that_changes_no_file_is_acked_only_once_the_service_is_well() {
    let (fleet, _agent) = fleet_with_agent(&flags(HEALTH, "1ms")).await;
    watch_ends(&fleet).await;
    fleet.file("ill", "");
    rejected(&fleet, "conf", fleet.put("conf", "a", "bad").await).await;

    fleet.cli(&["rollback", "conf", "--wait", "100"]).await.exits(3).says("--health failed");
    recover(&fleet);
    acked(&fleet, "conf", 3).await;
    assert_eq!(lines(&fleet, "loaded"), ["good", "bad", "good"]);
}

#[tokio::test]
async fn overlay_that_changes_no_file_is_acked_only_once_the_service_is_well() {
    let (fleet, _agent) =
        fleet_with_agent(&[&flags(HEALTH, "1ms")[..], &["--overlay", "site"]].concat()).await;
    watch_ends(&fleet).await;
    fleet.file("ill", "");
    fleet.put("site", "a", "good").await;
    assert!(rejected(&fleet, "site", 1).await.starts_with("--health failed"));
    recover(&fleet);
    acked(&fleet, "site", 1).await;
    assert_eq!(lines(&fleet, "loaded"), ["good"]);
}

#[tokio::test]
async fn restarted_agent_repeats_its_ack_only_once_the_service_is_well() {
    let (fleet, mut agent) = fleet_with_agent(&flags(HEALTH, "1ms")).await;
    watch_ends(&fleet).await;
    agent.terminate().await;
    fleet.file("ill", "");

    // The center has no ack from this id yet, so it shows whether one is sent.
    let mut command = flags(HEALTH, "1ms").to_vec();
    command.extend(["--dir", "edge"]);
    let mut renamed = fleet.agent(&[0], "renamed", "conf", &command);
    renamed.logs("connected").await;
    fleet.status_becomes("conf", json!({"pending": 1})).await;
    health_runs_again(&fleet, 5).await;
    assert_eq!(fleet.status("conf").await["pending"], 1);

    recover(&fleet);
    fleet.status_becomes("conf", json!({"pending": 0, "failed": 0})).await;
}

#[tokio::test]
async fn once_does_not_succeed_for_a_service_that_is_unwell() {
    let (fleet, mut agent) = fleet_with_agent(&flags(HEALTH, "1ms")).await;
    agent.terminate().await;
    let once = [&flags(HEALTH, "1ms")[..], &["--once"]].concat();
    assert_eq!(fleet.agent(&[0], "edge", "conf", &once).exit().await.code(), Some(0));
    fleet.file("ill", "");
    assert_eq!(fleet.agent(&[0], "edge", "conf", &once).exit().await.code(), Some(3));
    assert!(rejected(&fleet, "conf", 1).await.starts_with("--health failed"));
    recover(&fleet);
    assert_eq!(fleet.agent(&[0], "edge", "conf", &once).exit().await.code(), Some(0));
    acked(&fleet, "conf", 1).await;
}

#[tokio::test]
async fn watch_outlasts_restarts_and_goes_back_step_by_step_with_large_files_and_no_network() {
    let (mut fleet, mut agent) = fleet_with_agent(&flags(LEAKY, "10m")).await;
    let large = random_bytes(100_000, 1);
    acked(&fleet, "conf", fleet.put_bytes("conf", "large", &large).await).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "leak").await).await;
    acked(&fleet, "conf", fleet.put_bytes("conf", "large", &random_bytes(100_000, 2)).await).await;
    agent.terminate().await;
    agent.respawn();
    health_runs_again(&fleet, 2).await;
    agent.kill();

    fleet.relays[0].kill();
    fleet.file("ill", "");
    agent.respawn();
    agent.logs("rejected after all version=3").await;
    eventually("the service reloads", async || lines(&fleet, "loaded").last().unwrap() == "good").await;
    assert!(fs::read(fleet.path("edge/large")).unwrap() == large);

    fleet.relays[0].restart().await;
    rejected(&fleet, "conf", 4).await;
}

#[tokio::test]
async fn restarted_agent_takes_its_ack_back_and_keeps_nothing_once_the_watch_has_passed() {
    let (fleet, mut agent) = fleet_with_agent(&flags(LEAKY, "10m")).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "leak").await).await;
    agent.kill();
    let runs_before = lines(&fleet, "runs").len();
    agent.respawn();
    // The run that a killed agent had begun may still count itself.
    eventually("the new agent has found the service well", async || {
        lines(&fleet, "runs").len() > runs_before + 2
    })
    .await;
    fleet.file("ill", "");
    assert_eq!(rejected(&fleet, "conf", 2).await, "--health failed (exit status: 1): leak");
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

    acked(&fleet, "conf", fleet.put("conf", "a", "mended").await).await;
    let earlier = fleet.dir().join(".edge.deltafan/copy.earlier");
    assert!(earlier.exists());
    agent.terminate().await;
    let _agent = fleet.agent(&[0], "edge", "conf", &flags(LEAKY, "1ms"));
    watch_ends(&fleet).await;
    assert!(!earlier.exists());
}

#[tokio::test]
async fn watch_from_a_later_release_stops_the_agent_and_a_damaged_one_does_not() {
    let (fleet, mut agent) = fleet_with_agent(&flags(HEALTH, "10m")).await;
    agent.terminate().await;
    fleet.file(".edge.deltafan/watch", "deltafan watch 2\nunknown");
    agent.respawn();
    assert_eq!(agent.exit().await.code(), Some(1));
    assert!(agent.log().contains("has format 2, which is newer"));

    fleet.file(".edge.deltafan/watch", "{");
    agent.respawn();
    agent.logs("watch is damaged").await;
    acked(&fleet, "conf", fleet.put("conf", "a", "new").await).await;
}

#[tokio::test]
async fn version_that_was_rolled_back_does_not_return_when_the_service_is_slow_to_recover() {
    // The service falls ill as it loads the rollback.
    let reload = format!("{RELOAD}; if rm armed 2>/dev/null; then touch ill; fi");
    let flags = ["--health", HEALTH, "--health-interval", "10ms", "--health-for", "10m", "--reload", &reload];
    let (fleet, mut agent) = fleet_with_agent(&flags).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "mistake").await).await;
    fleet.file("armed", "");
    fleet.cli(&["rollback", "conf"]).await.ok();
    agent.logs("rejected version=3").await;
    recover(&fleet);
    acked(&fleet, "conf", 3).await;

    // Nor does it return if the rollback fails later.
    fleet.file("ill", "");
    rejected(&fleet, "conf", 3).await;
    assert_eq!(lines(&fleet, "loaded").iter().filter(|value| *value == "mistake").count(), 1);
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
}

#[tokio::test]
async fn no_version_that_a_rollback_undid_returns_while_the_service_stays_unwell() {
    let reload = format!("{RELOAD}; if rm armed 2>/dev/null; then touch ill; fi");
    let flags = ["--health", HEALTH, "--health-interval", "10ms", "--health-for", "10m", "--reload", &reload];
    let (fleet, mut agent) = fleet_with_agent(&flags).await;
    for value in ["mistake", "another"] {
        acked(&fleet, "conf", fleet.put("conf", "a", value).await).await;
    }
    fleet.file("armed", "");
    fleet.cli(&["rollback", "conf", "--to", "1"]).await.ok();
    agent.logs("rejected after all version=1").await;
    assert_eq!(lines(&fleet, "loaded").iter().filter(|value| *value == "mistake").count(), 1);
}

#[tokio::test]
async fn rolled_back_version_does_not_return_to_an_agent_that_missed_the_rollback_and_is_killed_in_the_next_reload()
 {
    let reload = format!("{RELOAD}; if rm armed 2>/dev/null; then kill -9 $PPID; fi");
    let (mut fleet, mut agent) = fleet_with_agent(&["--reload", &reload]).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "mistake").await).await;
    agent.kill();
    fleet.cli(&["rollback", "conf"]).await.ok();
    let version = fleet.put("conf", "a", "later").await;
    // The relay's cache must keep what was rolled back too.
    fleet.relay_api(0).get_until("/v1/channels/conf/updates", json!({"version": version})).await;
    fleet.relays[0].terminate().await;
    fleet.center.kill();
    fleet.relays[0].restart().await;

    fleet.file("armed", "");
    agent.respawn();
    agent.exit().await;
    fleet.relays[0].kill();
    let loads = lines(&fleet, "loaded").len();
    agent.respawn();
    agent.logs("not connected").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "later"}));
    assert_eq!(lines(&fleet, "loaded")[loads - 1..], ["later", "later"]);
}

#[tokio::test]
async fn files_of_a_rollback_that_waits_for_the_service_outlast_a_restart() {
    let reload = format!("{RELOAD}; if rm armed 2>/dev/null; then touch ill; fi");
    let flags = ["--health", HEALTH, "--health-interval", "200ms", "--health-for", "10m"];
    let (mut fleet, mut agent) = fleet_with_agent(&[&flags[..], &["--reload", &reload]].concat()).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "mistake").await).await;
    fleet.file("armed", "");
    fleet.cli(&["rollback", "conf"]).await.ok();
    agent.logs("rejected version=3").await;
    agent.kill();
    fleet.relays[0].kill();

    agent.respawn();
    agent.logs("not connected").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    assert_eq!(lines(&fleet, "loaded").iter().filter(|value| *value == "mistake").count(), 1);
}
