//! A version that has been withdrawn never reaches the service, and its fix does not wait behind it.

use std::fs;

use super::middlebox::{Middlebox, Mode};
use super::*;

/// Notes each version that the service is given.
const RELOAD: &str = r#"echo "$DELTAFAN_VERSION" >> "$DELTAFAN_DIR.loaded""#;
/// Waits for as long as the file `hold` exists.
const HELD_CHECK: &str = "echo $DELTAFAN_VERSION >> checked; while test -e hold; do sleep 0.01; done";
const TRANSPORTS: [&str; 3] = ["websocket", "sse", "pull"];
const SENT_TO_EDGES: &str = "deltafan_relay_sent_bytes_total";

async fn relay_has_sent(fleet: &Fleet, bytes: f64) {
    eventually("the download has begun", async || fleet.relays[0].metric(SENT_TO_EDGES).await > bytes).await;
}

/// A fleet with one agent for each transport, at version 1, on lines that carry no more than 300 kB of any response.
async fn fleet_on_stalling_lines() -> (Fleet, Middlebox, [Process; 3]) {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let line = Middlebox::before(&fleet.relays[0], Mode::StallAfter(300_000)).await;
    let agents = TRANSPORTS.map(|name| {
        let flags =
            ["--relay", &line.url, "--transport", name, "--reload", RELOAD, "--silence-timeout", "5m"];
        fleet.agent(&[], name, "conf", &flags)
    });
    fleet.status_becomes("conf", json!({"acked": 3})).await;
    (fleet, line, agents)
}

async fn each_has_loaded_only_the_first_and(fleet: &Fleet, version: u64) {
    fleet.status_becomes("conf", json!({"version": version, "acked": 3})).await;
    for name in TRANSPORTS {
        assert_eq!(lines(fleet, &format!("{name}.loaded")), ["1", &version.to_string()], "{name}");
    }
}

#[tokio::test]
async fn small_fix_passes_a_large_mistake_on_every_transport() {
    let (fleet, _line, _agents) = fleet_on_stalling_lines().await;
    fleet.put_bytes("conf", "a", &random_bytes(1_000_000, 1)).await;
    relay_has_sent(&fleet, 3e6).await;
    fleet.put("conf", "b", "unrelated").await;
    each_has_loaded_only_the_first_and(&fleet, fleet.put("conf", "a", "fix").await).await;
}

#[tokio::test]
async fn fix_that_needs_a_download_of_its_own_passes_a_mistake_of_many_files() {
    let (fleet, _line, _agents) = fleet_on_stalling_lines().await;
    for number in 0..50 {
        fleet.file(&format!("mistake/{number}"), random_bytes(20_000, number));
    }
    fleet.cli(&["push", "conf", "mistake", "--allow-mass-delete"]).await.ok();
    relay_has_sent(&fleet, 3e6).await;
    fleet.file("fix/a", random_bytes(100_000, 99));
    fleet.cli(&["push", "conf", "fix", "--allow-mass-delete"]).await.ok();
    each_has_loaded_only_the_first_and(&fleet, 3).await;
}

#[tokio::test]
async fn mistake_that_was_half_fetched_before_a_restart_is_not_finished_after_it() {
    let (fleet, _line, mut agents) = fleet_on_stalling_lines().await;
    fleet.put_bytes("conf", "a", &random_bytes(1_000_000, 1)).await;
    relay_has_sent(&fleet, 3e6).await;
    agents.iter_mut().for_each(Process::kill);
    fleet.put("conf", "a", "fix").await;
    agents.iter_mut().for_each(Process::respawn);
    each_has_loaded_only_the_first_and(&fleet, 3).await;
}

/// Publishes with `change` until the agent `edge` has been given a second version.
async fn publish_until_one_arrives(fleet: &Fleet, mut change: impl AsyncFnMut(u64)) {
    let mut number = 0;
    eventually("a version arrives while newer ones keep coming", async || {
        number += 1;
        change(number).await;
        lines(fleet, "edge.loaded").len() > 1
    })
    .await;
}

async fn fleet_on_a_slow_line() -> (Fleet, Middlebox, Process) {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let line = Middlebox::before(&fleet.relays[0], Mode::Slow(100_000)).await;
    let agent = fleet.agent(&[], "edge", "conf", &["--relay", &line.url, "--reload", RELOAD]);
    acked(&fleet, "conf", 1).await;
    (fleet, line, agent)
}

#[tokio::test]
async fn slow_line_finishes_while_large_versions_keep_coming() {
    let (fleet, _line, _agent) = fleet_on_a_slow_line().await;
    publish_until_one_arrives(&fleet, async |number| {
        fleet.put_bytes("conf", "a", &random_bytes(100_000, number)).await;
    })
    .await;
    acked(&fleet, "conf", fleet.put("conf", "a", "last").await).await;
}

#[tokio::test]
async fn small_versions_do_not_make_a_download_start_over() {
    let (fleet, _line, _agent) = fleet_on_a_slow_line().await;
    let large = random_bytes(200_000, 1);
    fleet.put_bytes("conf", "large", &large).await;
    publish_until_one_arrives(&fleet, async |number| {
        fleet.put("conf", "a", &number.to_string()).await;
    })
    .await;
    assert!(fs::read(fleet.path("edge/large")).unwrap() == large);
    assert!(fleet.relays[0].metric(SENT_TO_EDGES).await < 400_000.0);
}

#[tokio::test]
async fn version_that_is_replaced_while_it_is_checked_is_never_loaded() {
    let (fleet, _agent) = fleet_with_agent(&["--check", HELD_CHECK, "--reload", RELOAD]).await;
    let hold = fleet.file("hold", "");
    fleet.put("conf", "a", "mistake").await;
    eventually("the check has begun", async || lines(&fleet, "checked") == ["1", "2"]).await;

    // A blob shows on the disk when the agent has heard of its version.
    fleet.put_bytes("conf", "a", &random_bytes(100_000, 1)).await;
    let has_heard = async || !read_tree(fleet.path(".edge.deltafan/copy.blobs")).is_empty();
    eventually("the agent has heard of the fix", has_heard).await;
    fs::remove_file(hold).unwrap();
    acked(&fleet, "conf", 3).await;
    assert_eq!(lines(&fleet, "edge.loaded"), ["1", "3"]);
}

#[tokio::test]
async fn version_that_waits_for_the_agent_is_skipped_while_its_fix_is_still_being_fetched() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let line = Middlebox::before(&fleet.relays[0], Mode::StallAfter(300_000)).await;
    let flags = ["--relay", &line.url, "--check", HELD_CHECK, "--reload", RELOAD, "--silence-timeout", "5m"];
    let _agent = fleet.agent(&[], "edge", "conf", &flags);
    acked(&fleet, "conf", 1).await;
    let hold = fleet.file("hold", "");
    fleet.put("conf", "b", "unrelated").await;
    eventually("the check has begun", async || lines(&fleet, "checked") == ["1", "2"]).await;

    let sent_before = fleet.relays[0].metric(SENT_TO_EDGES).await;
    fleet.put("conf", "a", "mistake").await;
    relay_has_sent(&fleet, sent_before).await;
    fleet.put_bytes("conf", "a", &random_bytes(1_000_000, 1)).await;
    relay_has_sent(&fleet, 1e6).await;
    fs::remove_file(hold).unwrap();
    eventually("version 2 is acked", async || edge_row(&fleet, "conf").await["applied_version"] == 2).await;

    acked(&fleet, "conf", fleet.put("conf", "a", "last").await).await;
    assert_eq!(lines(&fleet, "checked"), ["1", "2", "5"]);
    assert_eq!(lines(&fleet, "edge.loaded"), ["1", "2", "5"]);
}

/// A fleet whose agent, at version 1, hangs from a relay on a link of 300 kB/s. `parent` is where that link leads.
async fn agent_behind_a_slow_link(fleet: &mut Fleet, parent: Option<usize>) -> (UdpPath, Process) {
    let path = UdpPath::new(Conditions::perfect(fleet.link_address(parent).parse().unwrap())).await;
    let relay = fleet.add_relay_via(&path.address, "far", &[]).await;
    fleet.put("conf", "a", "good").await;
    let agent = fleet.agent(&[relay], "edge", "conf", &["--reload", RELOAD]);
    acked(fleet, "conf", 1).await;
    path.change(|path| path.byte_time = std::time::Duration::from_secs(1) / 300_000);
    (path, agent)
}

async fn fix_passes_a_mistake_on_the_link(mut fleet: Fleet, parent: Option<usize>) {
    let (path, _agent) = agent_behind_a_slow_link(&mut fleet, parent).await;
    let link_bytes = || usize::MAX - path.change(|path| path.bytes_left);
    fleet.put_bytes("conf", "a", &random_bytes(6_000_000, 1)).await;
    eventually("the relay is fetching", async || link_bytes() > 100_000).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "fix").await).await;
    assert_eq!(lines(&fleet, "edge.loaded"), ["1", "3"]);
    assert!(link_bytes() < 6_000_000, "{}", link_bytes());
}

#[tokio::test]
async fn fix_passes_a_mistake_that_the_relay_is_fetching_from_the_center() {
    fix_passes_a_mistake_on_the_link(Fleet::start(0).await, None).await;
}

#[tokio::test]
async fn fix_passes_a_mistake_that_the_relay_is_fetching_from_its_parent() {
    fix_passes_a_mistake_on_the_link(Fleet::chain(1).await, Some(0)).await;
}

#[tokio::test]
async fn relay_on_a_slow_link_finishes_while_large_versions_keep_coming() {
    let mut fleet = Fleet::start(0).await;
    let (_path, _agent) = agent_behind_a_slow_link(&mut fleet, None).await;
    publish_until_one_arrives(&fleet, async |number| {
        fleet.put_bytes("conf", "a", &random_bytes(500_000, number)).await;
    })
    .await;
}
