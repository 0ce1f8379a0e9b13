//! Rollouts while servers crash.

use serde_json::json;

use super::{CHANNEL, Stage, put_args};
use crate::fleet::eventually;

#[tokio::test]
async fn rollout_survives_a_killed_center_at_each_step() {
    let mut stage = Stage::start(1, 4).await;
    let mut put = stage.fleet.spawn(&put_args("new", "--rollout env=canary,50%,100% --bake 1h"));
    put.prints("published version 2").await;
    for (wave, admitted) in [1, 2, 4].into_iter().enumerate() {
        let mut waves = vec![json!({}); 3];
        waves[wave] = json!({"state": "baking"});
        // Once as the wave begins, and once in its bake.
        for _ in 0..2 {
            stage.fleet.center.restart().await;
            stage.rollout_becomes(json!({"state": "running", "wave": wave, "waves": waves})).await;
            assert_eq!(stage.exposed_to("new").len(), admitted);
        }
        stage.rollout("promote", "").await.ok();
    }
    assert_eq!(put.exit().await.code(), Some(0));
    stage.fleet.center.restart().await;
    stage.rollout_becomes(json!({"version": 2, "state": "done"})).await;
}

#[tokio::test]
async fn restarted_center_finishes_a_rollout_by_itself() {
    let mut stage = Stage::start(1, 2).await;
    stage.put("new", "--rollout env=canary,100% --bake 1s --detach").await.ok();
    stage.fleet.center.restart().await;
    stage.rollout("status", "--follow").await.ok();
    assert_eq!(stage.exposed_to("new").len(), 2);
}

#[tokio::test]
async fn paused_and_rolled_back_rollouts_stay_so_across_a_killed_center() {
    let mut stage = Stage::start(1, 3).await;
    stage.put("bad", "--rollout env=canary,100% --on-failure pause").await.exits(3);
    stage.fleet.center.restart().await;
    stage.rollout_becomes(json!({"state": "paused", "reasons": [{"count": 1}]})).await;
    stage.rollout("abort", "").await.ok();
    assert!(stage.fleet.center.logs("rolled the rollout back").await.contains("aborted by"));
    stage.fleet.center.restart().await;
    stage.fleet.status_becomes(CHANNEL, json!({"version": 3, "acked": 3})).await;
    stage.rollout("status", "").await.ok().says("rolled back").says("unknown directive");
    assert_eq!(stage.exposed_to("bad"), ["edge-0"]);
}

#[tokio::test]
async fn relay_that_is_cut_off_admits_nobody_new() {
    let mut stage = Stage::start(1, 2).await;
    stage.put("new", "--rollout env=canary,100% --bake 1h --detach").await.ok();
    eventually("the canary has it", async || stage.exposed_to("new") == ["edge-0"]).await;
    stage.fleet.center.kill();
    stage.fleet.relays[0].metric_becomes("deltafan_relay_center_up", 0.0).await;

    // For all that the relay knows, the rollout has been taken back by now.
    stage.add_edge(0, "late-canary", true).await;
    eventually("the newcomer is served", async || stage.exposed_to("old").contains(&"late-canary".into()))
        .await;
    let pull = "/v1/channels/waf/updates?since=0&edge=pulling-canary&labels=env=canary";
    assert_eq!(stage.fleet.relay_api(0).get(pull).await.expect(200).json()["version"], 1);
    assert_eq!(stage.exposed_to("new"), ["edge-0"]);

    stage.fleet.center.restart().await;
    eventually("the newcomer is admitted", async || stage.exposed_to("new").len() == 2).await;
    assert_eq!(stage.exposed_to("new"), ["edge-0", "late-canary"]);
}

#[tokio::test]
async fn before_its_relays_are_back_a_restarted_center_skips_no_wave_and_forgets_no_reason() {
    let mut stage = Stage::start(1, 3).await;
    stage.put("bad", "--rollout env=canary,50%,100% --on-failure pause --detach").await.ok();
    stage.rollout_becomes(json!({"state": "paused"})).await;
    stage.fleet.center.kill();
    stage.fleet.relays[0].kill();
    stage.fleet.center.restart().await;

    let promote = stage.fleet.api().post("/v1/channels/waf/rollout/promote", &json!({})).await;
    promote.refused(503, "unavailable");
    let aborted = stage.rollout("abort", "--json").await.ok().json();
    assert_eq!(aborted["waves"][0]["failed"], 1);
    let frozen = stage.fleet.api().get("/v1/channels/waf/status?version=2").await.json();
    for report in [aborted, frozen] {
        assert_eq!(report["reasons"][0]["reason"], "unknown directive");
    }
}
