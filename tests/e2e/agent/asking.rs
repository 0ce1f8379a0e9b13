//! `--once`, `agent status` and `--metrics`: what the agent says of itself.

use super::*;

async fn status_becomes(fleet: &Fleet, dir: &str, code: i32, text: &str) {
    eventually(&format!("the status is {code}, with {text:?}"), async || {
        let run = fleet.cli(&["agent", "status", "--dir", dir]).await;
        run.code == Some(code) && (run.stdout + &run.stderr).contains(text)
    })
    .await;
}

#[tokio::test]
async fn once_exits_by_what_became_of_the_newest_version() {
    let mut fleet = Fleet::start(1).await;
    let once = |fleet: &Fleet, flags: &[&str]| {
        Run::of(fleet.agent_command(&[0], "edge", "conf", &[&["--once", "--check", PICKY], flags].concat()))
    };
    once(&fleet, &["--timeout", "1s"]).await.exits(1);
    fleet.put("conf", "a", "good").await;
    for transport in ["websocket", "sse", "pull"] {
        once(&fleet, &["--transport", transport, "--overlay", "unpublished"]).await.ok();
        acked(&fleet, "conf", 1).await;
    }
    fleet.put("conf", "a", "bad").await;
    once(&fleet, &[]).await.exits(3).says("--check failed");
    rejected(&fleet, "conf", 2).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

    fleet.cli(&["send", "jobs", "sweep"]).await.ok();
    Run::of(fleet.agent_command(&[0], "runner", "jobs", &["--once", "--exec", "cat >> ran"])).await.ok();
    assert_eq!(lines(&fleet, "ran"), ["sweep"]);

    fleet.relays[0].kill();
    once(&fleet, &["--timeout", "1s"]).await.exits(1).says("no version of conf was applied in time");
}

#[tokio::test]
async fn status_passes_only_while_the_agent_has_what_the_center_wants_it_to_have() {
    let (mut fleet, mut agent) =
        fleet_with_agent(&["--check", &format!("while test -e slow; do sleep 0.02; done; {PICKY}")]).await;
    status_becomes(&fleet, "edge", 0, "conf: version 1 is applied").await;
    let report =
        Run::of(command(AGENT, &["status", "--json", "--dir", &fleet.path("edge")])).await.ok().json();
    assert_eq!(report["channels"], json!([{"channel": "conf", "applied": 1, "newest": 1, "problem": null}]));

    let slow = fleet.file("slow", "");
    fleet.put("conf", "a", "bad").await;
    fleet.cli(&["agent", "status", "--dir", "edge"]).await.exits(1).says("the newest is 2");
    std::fs::remove_file(slow).unwrap();
    status_becomes(&fleet, "edge", 1, "version 2 was rejected: --check failed").await;
    fleet.put("conf", "a", "mended").await;
    status_becomes(&fleet, "edge", 0, "version 3").await;

    let _canary = fleet.agent(&[0], "canary", "conf", &["--label", "env=canary"]);
    fleet.status_becomes("conf", json!({"acked": 2})).await;
    let rollout = json!({"waves": ["env=canary", "100%"], "bake": "1h"});
    fleet.publish("conf", json!({"changes": [{"key": "a", "value": "next"}], "rollout": rollout})).await;
    status_becomes(&fleet, "canary", 0, "version 4").await;
    status_becomes(&fleet, "edge", 0, "version 3").await;

    assert!(fleet.center.terminate().await.success());
    status_becomes(&fleet, "edge", 1, "cannot ask the center").await;
    agent.kill();
    status_becomes(&fleet, "edge", 1, "no agent is running for edge").await;
}

#[tokio::test]
async fn only_channel_that_is_mistyped_or_forbidden_is_said_to_be_so() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    for transport in ["websocket", "sse", "pull"] {
        let mut agent = fleet.agent(&[0], transport, "cnof", &["--transport", transport]);
        agent.logs("nothing is published on this channel").await;
        status_becomes(&fleet, transport, 1, "cnof: nothing is published on it").await;
    }
    let token = fleet.file("narrow.token", fleet.token(&["--role", "edge", "--channel", "other"]).await);
    let mut agent = fleet.agent(&[0], "edge", "conf", &["--token-file", &token]);
    agent.logs("the token does not cover the channel conf").await;
    status_becomes(&fleet, "edge", 1, "(forbidden)").await;
}

#[tokio::test]
async fn metrics_tell_of_content_versions_and_the_connection() {
    let mut fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "conf", &["--metrics", "127.0.0.1:0", "--check", PICKY]);
    let http = Http::new(&format!("http://{}", agent.logs("listening").await.rsplit_once('=').unwrap().1));
    let shows = async |lines: &[&str]| {
        eventually(&format!("the metrics have {lines:?}"), async || {
            let text = http.get("/metrics").await.expect(200).text();
            lines.iter().all(|line| text.contains(&format!("\ndeltafan_agent_{line}\n")))
        })
        .await;
    };
    shows(&["ready 0", "connected 1", "refused 0"]).await;
    assert_eq!([http.get("/healthz").await.status, http.get("/readyz").await.status], [200, 503]);
    acked(&fleet, "conf", fleet.put("conf", "a", "good").await).await;
    fleet.put("conf", "a", "bad").await;
    shows(&["ready 1", r#"applied_version{channel="conf"} 1"#, r#"rejected_version{channel="conf"} 2"#])
        .await;
    fleet.cli(&["token", "revoke", &id(&fleet.edge_token)]).await.ok();
    shows(&["connected 0", "refused 1"]).await;
    fleet.relays[0].kill();
    http.get("/readyz").await.expect(200);
}
