//! What an agent runs when it is new to a message channel, or has lost what it knew.

use super::messages::{EXEC, send};
use super::results::result_becomes;
use super::*;

#[tokio::test]
async fn device_that_slept_after_following_an_unpublished_name_runs_its_first_message() {
    let mut fleet = Fleet::start(1).await;
    let mut agent =
        fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC, "--start-at", "now", "--at-most-once"]);
    let cursor = fleet.dir().join("edge/.deltafan/cursor");
    eventually("it has seen the channel empty", async || cursor.exists()).await;
    agent.kill();
    // Whatever the center knew of the edge, it now knows nothing.
    fleet.relays[0].restart().await;
    fleet.relays[0].ready().await;
    fleet.cli(&["forget", "edge"]).await;
    send(&fleet, "wake", "24h").await;
    let unknown_edge = json!({"cursor": 0, "joined": 1});
    fleet.relay_api(0).get_until("/v1/channels/jobs/cursor?edge=edge", unknown_edge).await;

    agent.respawn();
    result_becomes(&fleet, 1, "ran", Some("did wake")).await;
}

#[tokio::test]
async fn agent_without_exec_has_run_nothing_and_runs_the_message_once_it_has_a_command() {
    let fleet = Fleet::start(1).await;
    send(&fleet, "first", "1h").await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &[]);
    assert!(rejected(&fleet, "jobs", 1).await.contains("needs --exec"));
    fleet.cli(&["send", "jobs", "second", "--wait", "100", "--timeout", "2s"]).await.exits(3);
    agent.respawn();
    assert!(rejected(&fleet, "jobs", send(&fleet, "third", "1h").await).await.contains("needs --exec"));
    fleet.cli(&["results", "jobs", "1"]).await.ok().says("1 failed");
    agent.terminate().await;

    let _agent = fleet.agent(&[0], "edge", "jobs", &["--dir", "commands", "--exec", EXEC]);
    acked(&fleet, "jobs", 3).await;
    assert_eq!(lines(&fleet, "ran"), ["1:first", "2:second", "3:third"]);
}

#[tokio::test]
async fn channel_of_keys_with_a_key_named_last_is_applied_as_usual() {
    let fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", fleet.put("conf", "last", "7").await).await;
    acked(&fleet, "conf", fleet.put("conf", "first", "1").await).await;
}

#[tokio::test]
async fn command_that_erases_the_agents_directory_runs_once() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", "sh"]);
    acked(&fleet, "jobs", send(&fleet, "echo reset >> ran; rm -r edge", "1h").await).await;
    agent.respawn();
    acked(&fleet, "jobs", send(&fleet, "echo next >> ran", "1h").await).await;
    assert_eq!(lines(&fleet, "ran"), ["reset", "next"]);
}

#[tokio::test]
async fn factory_reset_that_also_cuts_the_power_runs_at_most_once() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", "sh", "--at-most-once"]);
    acked(&fleet, "jobs", send(&fleet, "true", "1h").await).await;
    send(&fleet, &format!("echo reset >> ran; rm -r edge; kill -9 {}", agent.pid()), "1h").await;
    agent.exit().await;
    agent.respawn();
    let why = "the edge has lost its cursor, and may have begun this message before";
    result_becomes(&fleet, 2, "unknown", Some(why)).await;
    acked(&fleet, "jobs", send(&fleet, "echo next >> ran", "1h").await).await;
    assert_eq!(lines(&fleet, "ran"), ["reset", "next"]);
}
