//! What differs on a real terminal, which util-linux's `script` provides.

use serde_json::json;

use crate::fleet::{DELTAFAN, Fleet, Run, command};

async fn on_terminal(fleet: &Fleet, args: &str, typed: &str) -> Run {
    let line = format!("stty cols 100 rows 30; \"$PROGRAM\" {args}");
    let mut script = command("script", &["--quiet", "--return", "--command", &line, "/dev/null"]);
    script.env("PROGRAM", DELTAFAN).env("SHELL", "/bin/sh").env("TERM", "xterm");
    script.env("DELTAFAN_URL", fleet.center.url()).env("DELTAFAN_TOKEN", &fleet.admin_token);
    Run::with_stdin(script, typed.as_bytes()).await
}

#[tokio::test]
async fn rollout_draws_a_bar_for_each_wave() {
    let fleet = Fleet::start(1).await;
    let _canary = fleet.agent(&[0], "first", "c", &["--label", "env=canary"]);
    let _other = fleet.agent(&[0], "second", "c", &[]);
    fleet.put("c", "k", "old").await;
    fleet.status_becomes("c", json!({"acked": 2})).await;
    let run = on_terminal(&fleet, "put c k new --rollout env=canary,100% --bake 50ms", "").await.ok();
    run.says("env=canary [").says("100% [").says("] 1/1 passed");
}

#[tokio::test]
async fn value_is_shown_escaped() {
    let fleet = Fleet::start(0).await;
    fleet.put("c", "text", "a\x1b[2Jb\n").await;
    assert_eq!(on_terminal(&fleet, "get c text", "").await.ok().stdout, "a\\u{1b}[2Jb\r\n");
    fleet.publish("c", json!({"changes": [{"key": "bytes", "base64": "/xs="}]})).await;
    on_terminal(&fleet, "get c bytes", "").await.ok().says("2 B of binary data");
}

#[tokio::test]
async fn channel_is_deleted_only_once_its_name_is_typed() {
    let fleet = Fleet::start(0).await;
    fleet.put("device", "k", "v").await;
    on_terminal(&fleet, "channels delete device", "y\n").await.exits(1).says("nothing was deleted");
    fleet.api().get("/v1/channels/device").await.expect(200);
    on_terminal(&fleet, "channels delete device", "device\n").await.ok();
    fleet.api().get("/v1/channels/device").await.expect(404);
}
