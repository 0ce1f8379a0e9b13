//! A person at the wheel: promote, abort, pause, and walking away.

use serde_json::json;

use super::{CHANNEL, Stage, put_args};

#[tokio::test]
async fn promote_admits_one_wave_at_a_time_while_other_publishes_are_refused() {
    let stage = Stage::start(1, 4).await;
    let mut put = stage.fleet.spawn(&put_args("new", "--rollout env=canary,50%,100% --bake 1h"));
    put.logs("wave env=canary baking: 1 of 1 acked").await;
    stage.put("other", "--now").await.exits(1).says("rollout");
    stage.fleet.cli(&["status", CHANNEL]).await.ok().says("3 held");
    stage.fleet.cli(&["status", CHANNEL, "--wait", "100", "--timeout", "50ms"]).await.exits(3);

    stage.rollout("promote", "").await.ok().says("wave 2 of 3");
    stage.fleet.status_becomes(CHANNEL, json!({"acked": 2, "held": 2})).await;
    stage.rollout("promote", "").await.ok();
    stage.fleet.status_becomes(CHANNEL, json!({"acked": 4})).await;
    stage.rollout("promote", "").await.ok().says("is done");
    assert_eq!(put.exit().await.code(), Some(0));
    stage.rollout("promote", "").await.exits(1);
}

#[tokio::test]
async fn abort_restores_the_canary_and_fails_the_follower() {
    let stage = Stage::start(1, 3).await;
    let mut put = stage.fleet.spawn(&put_args("new", "--rollout env=canary,100% --bake 1h"));
    put.logs("baking").await;
    stage.rollout("abort", "").await.ok().says("by version 3");
    assert_eq!(put.exit().await.code(), Some(3));
    stage.fleet.status_becomes(CHANNEL, json!({"version": 3, "acked": 3})).await;
    assert_eq!(
        (stage.exposed_to("new"), stage.value_at_center().await),
        (vec!["edge-0".into()], "old".into())
    );
}

#[tokio::test]
async fn failed_wave_can_pause_until_a_person_decides() {
    let stage = Stage::start(1, 3).await;
    stage.put("bad", "--rollout env=canary,100% --on-failure pause").await.exits(3).says("paused");
    stage.rollout("status", "").await.ok().says("paused").says("unknown directive");
    stage.rollout("status", "--follow").await.exits(3);
    stage.fleet.status_becomes(CHANNEL, json!({"version": 2, "failed": 1, "held": 2})).await;
    stage.rollout("abort", "").await.ok();
    stage.fleet.status_becomes(CHANNEL, json!({"version": 3, "acked": 3})).await;
    assert_eq!(stage.exposed_to("bad"), ["edge-0"]);
}

#[tokio::test]
async fn rollout_goes_on_without_the_command_that_started_it() {
    let stage = Stage::start(1, 3).await;
    let mut put = stage.fleet.spawn(&put_args("new", "--rollout env=canary,100% --bake 500ms"));
    put.prints("published version 2").await;
    put.kill();
    stage.rollout("status", "--follow").await.ok().says("is done");
    assert_eq!(stage.exposed_to("new").len(), 3);

    stage
        .put("newer", "--rollout env=canary,100% --bake 1h --timeout 50ms")
        .await
        .exits(3)
        .says("still running");
    assert_eq!(stage.rollout("status", "--json").await.ok().json()["state"], "running");
}

#[tokio::test]
async fn follower_that_missed_the_end_still_exits_by_its_own_rollout() {
    let stage = Stage::start(1, 1).await;
    for (ending, code) in [("promote", 0), ("abort", 3)] {
        let mut put = stage.fleet.spawn(&put_args(ending, "--rollout 100% --bake 1h"));
        put.logs("baking").await;
        put.pause();
        stage.rollout(ending, "").await.ok();
        stage.put("next", "--rollout 100% --bake 1h --detach").await.ok();
        put.resume();
        assert_eq!(put.exit().await.code(), Some(code));
        stage.rollout("abort", "").await.ok();
    }
}

#[tokio::test]
async fn each_step_of_a_rollout_is_an_event_that_names_who_took_it() {
    let stage = Stage::start(1, 3).await;
    stage.put("bad", "--rollout env=canary,100%").await.exits(3);
    stage.fleet.status_becomes(CHANNEL, json!({"version": 3, "acked": 3})).await;
    stage.put("bad", "--rollout env=canary,100% --on-failure pause").await.exits(3);
    stage.rollout("abort", "").await.ok();
    stage.put("new", "--rollout env=canary,100% --bake 1ms").await.ok();
    let mut put = stage.fleet.spawn(&put_args("newer", "--rollout env=canary,100% --bake 1h"));
    put.logs("baking").await;
    stage.rollout("promote", "").await.ok();

    let events = stage.fleet.events("rollout.*").await;
    let steps = events.iter().map(|it| json!([it["type"], it["version"], it["actor"] == "center"]));
    let expected = json!([
        ["rollout.started", 2, false],
        ["rollout.rolled_back", 2, true],
        ["rollout.started", 4, false],
        ["rollout.paused", 4, true],
        ["rollout.rolled_back", 4, false],
        ["rollout.started", 6, false],
        ["rollout.wave_passed", 6, true],
        ["rollout.wave_passed", 6, true],
        ["rollout.done", 6, true],
        ["rollout.started", 7, false],
        ["rollout.promoted", 7, false],
    ]);
    assert_eq!(json!(steps.collect::<Vec<_>>()), expected);
    assert!(events[1]["text"].as_str().unwrap().ends_with("1 edge said: unknown directive"), "{}", events[1]);
    assert_eq!(events[1]["details"]["reasons"][0]["examples"], json!(["edge-0"]));
}
