//! Plans that pass, fail, or are refused.

use serde_json::json;

use super::{CHANNEL, Stage};

#[tokio::test]
async fn good_change_goes_through_every_wave() {
    let stage = Stage::start(2, 10).await;
    let run =
        stage.put("new", "--rollout env=canary,region=r1,80%,100% --bake 50ms --wait 100 --json").await.ok();
    let outcome = run.json();
    assert_eq!((&outcome["rollout"]["state"], &outcome["status"]["acked"]), (&json!("done"), &json!(10)));
    let added: Vec<_> =
        outcome["rollout"]["waves"].as_array().unwrap().iter().map(|wave| &wave["edges"]).collect();
    assert_eq!(added, [1, 5, 2, 2]);
}

#[tokio::test]
async fn rejected_change_stops_at_the_first_wave_and_exits_3_with_the_reasons() {
    let stage = Stage::start(2, 20).await;
    let run = stage.put("bad", "--rollout 10%,50%,100% --bake 50ms").await;
    run.exits(3).says("rolled back in wave 1 of 3").says("unknown directive");
    stage.fleet.status_becomes(CHANNEL, json!({"version": 3, "acked": 20})).await;
    assert!((1..=2).contains(&stage.exposed_to("bad").len()), "{:?}", stage.exposed_to("bad"));
    assert_eq!(stage.value_at_center().await, "old");
    stage.fleet.cli(&["status", CHANNEL, "--version", "2", "--wait", "1"]).await.exits(3).says("rolled back");
}

#[tokio::test]
async fn canary_that_crashes_or_hangs_fails_the_wave() {
    for value in ["crash", "ack then crash", "hang"] {
        let stage = Stage::start(1, 3).await;
        let run = stage.put(value, "--rollout env=canary,100% --bake 500ms --wave-timeout 1s").await;
        run.exits(3).says("rolled back in wave 1 of 2");
        stage.fleet.api().get_until("/v1/edges/edge-2", json!({"channels": [{"applied_version": 3}]})).await;
        assert_eq!(stage.exposed_to(value), ["edge-0"]);
    }
}

#[tokio::test]
async fn plan_that_cannot_work_is_refused_before_anything_is_published() {
    let stage = Stage::start(1, 2).await;
    for (flags, code, cause) in [
        ("--rollout 10%,1%,100%", 2, "must rise"),
        ("--rollout 1%,1O%,100%", 2, "1O%"),
        ("--rollout 1,10,100", 2, "not a wave"),
        ("--rollout 10%", 2, "100%"),
        ("--rollout 100% --gate 0", 2, "gate"),
        ("--rollout env=canery,100%", 1, "env=canery"),
        ("--rollout env=canary", 1, "whole fleet"),
        ("--rollout env=canary,region=mars,100%", 1, "mars"),
    ] {
        stage.put("new", flags).await.exits(code).says(cause);
    }
    assert_eq!(stage.fleet.status(CHANNEL).await["version"], 1);
    stage.fleet.cli(&["put", "fresh", "k", "v", "--rollout", "100%"]).await.exits(1).says("earlier");
}

#[tokio::test]
async fn policy_applies_to_every_publish_but_now_and_rollback_skip_it() {
    let stage = Stage::start(1, 3).await;
    stage.rollout("policy", "--rollout env=canary,100% --bake 1h").await.ok();
    stage.rollout("policy", "").await.ok().says("env=canary,100% (bake 1h, gate 95%");
    stage.put("bad", "").await.exits(3).says("unknown directive");
    assert_eq!(stage.exposed_to("bad"), ["edge-0"]);

    stage.put("urgent", "--now --wait 100").await.ok();
    stage.fleet.cli(&["rollback", CHANNEL, "--wait", "100"]).await.ok();
    assert_eq!(stage.value_at_center().await, "old");
    stage.rollout("policy", "--clear").await.ok().says("no rollout policy");
    stage.put("new", "--wait 100").await.ok();
}

#[tokio::test]
async fn share_of_two_edges_falls_on_both_regions() {
    let stage = Stage::start(2, 20).await;
    for round in 0..8 {
        let value = format!("round-{round}");
        stage.put(&value, "--rollout 10%,100% --bake 1h --detach").await.ok();
        let regions = json!([{"acked": 1, "held": 9}, {"acked": 1, "held": 9}]);
        stage.fleet.status_becomes(CHANNEL, json!({ "regions": regions })).await;
        assert_eq!(stage.exposed_to(&value).len(), 2);
        stage.rollout("abort", "").await.ok();
    }
}

#[tokio::test]
async fn rollbacks_by_hand_and_by_a_gate_skip_content_that_the_fleet_rejected() {
    let stage = Stage::start(1, 3).await;
    let reject = async || {
        stage.put("bad", "").await.ok();
        stage.fleet.status_becomes(CHANNEL, serde_json::json!({"failed": 3})).await;
    };
    reject().await;
    stage.put("next", "--wait 100").await.ok();
    stage.fleet.cli(&["rollback", CHANNEL, "--wait", "100"]).await.ok().says("with the content of 1");

    reject().await;
    stage.put("hang", "--rollout env=canary,100% --detach").await.ok();
    stage.rollout("abort", "").await.ok();
    assert_eq!(stage.value_at_center().await, "old");
    stage.fleet.status_becomes(CHANNEL, serde_json::json!({"acked": 3})).await;
}

#[tokio::test]
async fn rollout_that_passes_with_failures_prints_them() {
    let stage = Stage::start(1, 3).await;
    let mut odd = stage.fleet.subscribed(0, "odd", CHANNEL).await;
    odd.update_to(1).await;
    let reject = async {
        odd.update_to(2).await;
        odd.nack(CHANNEL, 2, "out of disk").await;
    };
    let (run, ()) = tokio::join!(stage.put("new", "--rollout env=canary,100% --gate 60 --bake 2s"), reject);
    run.ok().says("rolled out to every wave").says("out of disk");
}
