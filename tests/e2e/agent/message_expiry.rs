//! No edge begins a message whose time is up, though the center's deletion never reaches it.

use super::clocks::with_clock;
use super::messages::{EXEC, send};
use super::results::result_becomes;
use super::*;

const SNAPSHOT: &str = "/v1/channels/jobs/updates?checks_expiry=true";

/// Sends `brief` as message 2 and `lasting` as message 3, and kills the center once the relay has them.
/// Gives the time at which `brief` expires.
async fn send_two_and_kill_the_center(fleet: &mut Fleet) -> u64 {
    send(fleet, "brief", "5s").await;
    let version = send(fleet, "lasting", "1h").await;
    let snapshot = fleet.relay_api(0).get_until(SNAPSHOT, json!({"version": version})).await;
    fleet.center.kill();
    let mut changes = snapshot["changes"].as_array().unwrap().iter();
    let expiry = changes.find(|change| change["key"] == "expires/000000000000000").unwrap();
    expiry["value"].as_str().unwrap().split(',').nth(2).unwrap().parse().unwrap()
}

async fn relays_time_passes(fleet: &Fleet, time_ms: u64) {
    eventually("the message's time is up", async || {
        fleet.relays[0].http().get("/v1/time").await.expect(200).json()["now_ms"].as_u64() > Some(time_ms)
    })
    .await;
    let snapshot = fleet.relay_api(0).get(SNAPSHOT).await.expect(200).text();
    assert!(snapshot.contains("brief"), "the relay should still hold the message: {snapshot}");
}

async fn only_the_lasting_one_runs(fleet: &Fleet) {
    eventually("the last message has run", async || lines(fleet, "ran").contains(&"3:lasting".into())).await;
    assert_eq!(lines(fleet, "ran"), ["1:first", "missed 1:", "3:lasting"]);
}

async fn stays_unrun_behind_a_relay_without_the_center(clock: &str) {
    let mut fleet = Fleet::start(1).await;
    let mut agent = with_clock(&fleet, clock, fleet.agent_command(&[0], "edge", "jobs", &["--exec", EXEC]));
    acked(&fleet, "jobs", send(&fleet, "first", "1h").await).await;
    agent.terminate().await;
    let expiry_ms = send_two_and_kill_the_center(&mut fleet).await;
    relays_time_passes(&fleet, expiry_ms).await;

    agent.respawn();
    only_the_lasting_one_runs(&fleet).await;
    fleet.center.restart().await;
    result_becomes(&fleet, 3, "ran", Some("did lasting")).await;
    result_becomes(&fleet, 2, "expired", None).await;
}

#[tokio::test]
async fn device_in_1970_passes_over_what_expired_while_the_center_is_down() {
    stays_unrun_behind_a_relay_without_the_center("@1970-01-02 00:00:00").await;
}

#[tokio::test]
async fn device_that_is_days_ahead_still_runs_what_has_not_expired() {
    stays_unrun_behind_a_relay_without_the_center("+3d").await;
}

#[tokio::test]
async fn frozen_agent_that_wakes_with_the_message_in_its_socket_and_no_relay_passes_over_it() {
    let mut fleet = Fleet::start(1).await;
    let agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    acked(&fleet, "jobs", send(&fleet, "first", "1h").await).await;
    agent.pause();
    let expiry_ms = send_two_and_kill_the_center(&mut fleet).await;
    relays_time_passes(&fleet, expiry_ms).await;
    fleet.relays[0].pause();
    agent.resume();
    only_the_lasting_one_runs(&fleet).await;
}

#[tokio::test]
async fn relay_that_restarts_from_its_cache_lets_nothing_run_until_it_knows_the_time() {
    let mut fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    acked(&fleet, "jobs", send(&fleet, "first", "1h").await).await;
    agent.terminate().await;
    let expiry_ms = send_two_and_kill_the_center(&mut fleet).await;
    relays_time_passes(&fleet, expiry_ms).await;
    assert!(fleet.relays[0].terminate().await.success());
    fleet.relays[0].restart().await;
    fleet.relay_api(0).get_until(SNAPSHOT, json!({"version": 3})).await;

    agent.respawn();
    agent.logs("has not reached the center since it started").await;
    fleet.center.restart().await;
    only_the_lasting_one_runs(&fleet).await;
}

#[tokio::test]
async fn relay_without_the_center_keeps_an_expired_message_from_a_client_that_does_not_check() {
    let mut fleet = Fleet::start(1).await;
    send(&fleet, "first", "1h").await;
    let expiry_ms = send_two_and_kill_the_center(&mut fleet).await;
    relays_time_passes(&fleet, expiry_ms).await;
    eventually("the relay has lost the center", async || {
        fleet.relay_api(0).get(SNAPSHOT).await.header("deltafan-stale").is_some()
    })
    .await;

    let mut socket = fleet.subscribed(0, "stock", "jobs").await;
    assert_eq!(socket.next().await["code"], "stale");
    fleet.center.restart().await;
    let first_update = socket.next_of("update").await.to_string();
    assert!(first_update.contains("lasting") && !first_update.contains("brief"), "{first_update}");
}
