//! `send`, and the channels that it makes.

use serde_json::json;

use crate::fleet::{Fleet, Run, read_tree};

#[tokio::test]
async fn same_body_sent_twice_runs_twice_on_an_agent() {
    let fleet = Fleet::start(1).await;
    let _agent =
        fleet.agent(&[0], "cache-1", "purges", &["--exec", &format!("cat >> {}", fleet.path("ran"))]);
    fleet.cli(&["send", "purges", "/a", "--wait", "100"]).await.ok().says("message 1");
    fleet.cli(&["send", "purges", "/a", "--wait", "100"]).await.ok().says("message 2");
    Run::with_stdin(fleet.command(&["send", "purges", "--file", "-", "--wait", "100"]), b"\x00\xff")
        .await
        .ok();
    assert_eq!(read_tree(fleet.dir())["ran"], b"/a/a\x00\xff");
    assert_eq!(fleet.cli(&["get", "purges", "0000000000000002"]).await.ok().stdout, "/a");
    assert_eq!(fleet.cli(&["get", "purges", "last"]).await.ok().stdout.parse(), Ok(3));
}

#[tokio::test]
async fn failing_command_makes_send_exit_3_with_its_output() {
    let fleet = Fleet::start(1).await;
    let flags = ["--exec", "echo the cache is locked; false", "--max-attempts", "1"];
    let _agent = fleet.agent(&[0], "cache-1", "purges", &flags);
    fleet.cli(&["send", "purges", "/a", "--wait", "100"]).await.exits(3).says("the cache is locked");
}

#[tokio::test]
async fn wait_for_a_command_that_keeps_being_tried_exits_3_at_its_timeout_with_its_output() {
    let fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "cache-1", "purges", &["--exec", "echo the cache is locked; false"]);
    fleet.cli(&["send", "purges", "/a"]).await.ok();
    fleet.status_becomes("purges", json!({"failed": 1})).await;
    let wait = fleet.cli(&["results", "purges", "1", "--wait", "100", "--timeout", "1s"]).await;
    wait.exits(3).says("the cache is locked");
}

#[tokio::test]
async fn channel_of_one_kind_refuses_the_writes_of_the_other() {
    let fleet = Fleet::start(0).await;
    fleet.put("state", "k", "v").await;
    fleet.cli(&["send", "purges", "/a"]).await.ok();
    fleet.file("src/last", "9");
    for args in [
        "send state /a",
        "put purges k v",
        "delete purges last",
        "push purges src --allow-mass-delete",
        "rollback purges",
        "rollout policy purges --rollout 100%",
    ] {
        fleet.cli(&args.split(' ').collect::<Vec<_>>()).await.exits(1).says("message");
    }
    for channel in ["state", "purges"] {
        assert_eq!(fleet.status(channel).await["version"], 1);
    }
}

#[tokio::test]
async fn expired_message_is_deleted_even_across_a_restart_and_its_number_is_not_reused() {
    let mut fleet = Fleet::start(0).await;
    fleet.cli(&["send", "purges", "/brief", "--ttl", "1s"]).await.ok();
    fleet.cli(&["send", "purges", "/lasting"]).await.ok();
    fleet.center.restart().await;
    let left =
        json!({"keys": [{"key": "0000000000000002"}, {"key": "expires/000000000000000"}, {"key": "last"}]});
    fleet.api().get_until("/v1/channels/purges/keys", left).await;
    assert_eq!(fleet.cli(&["send", "purges", "/next", "--json"]).await.ok().json()["number"], 3);
}
