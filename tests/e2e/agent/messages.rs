//! `--exec`: every message, in order, at least once.

use super::*;

/// Notes each run. It fails while the file named by the body exists.
pub(super) const EXEC: &str = r#"body=$(cat); echo "${DELTAFAN_MESSAGE:-missed $DELTAFAN_MISSED}:$body" >> ran
    if [ -e "$body" ]; then echo "$body is in the way"; exit 1; fi; echo "did $body""#;

pub(super) async fn send(fleet: &Fleet, body: &str, ttl: &str) -> u64 {
    let reply = fleet.api().post_bytes(&format!("/v1/channels/jobs/messages?ttl={ttl}"), body).await;
    reply.expect(201).json()["version"].as_u64().unwrap()
}

fn runs(fleet: &Fleet) -> Vec<String> {
    let mut runs = lines(fleet, "ran");
    runs.dedup();
    runs
}

#[tokio::test]
async fn same_body_twice_runs_twice_and_the_ack_carries_the_output() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    send(&fleet, "$(x)", "1h").await;
    acked(&fleet, "jobs", send(&fleet, "$(x)", "1h").await).await;
    assert_eq!(edge_row(&fleet, "jobs").await["result"], "did $(x)");

    agent.kill();
    let while_away = send(&fleet, "y", "1h").await;
    agent.respawn();
    acked(&fleet, "jobs", while_away).await;
    assert_eq!(lines(&fleet, "ran"), ["1:$(x)", "2:$(x)", "3:y"]);
}

#[tokio::test]
async fn failing_message_holds_back_later_ones_until_a_retry_succeeds() {
    let fleet = Fleet::start(1).await;
    let transports = ["websocket", "sse", "pull"];
    let exec =
        r#"body=$(cat); if [ -e "$body" ]; then echo "$body is in the way"; exit 1; fi; echo $body >> ran."#;
    let _agents = transports.map(|name| {
        fleet.agent(&[0], name, "jobs", &["--transport", name, "--exec", &format!("{exec}{name}")])
    });
    let obstacle = fleet.file("rock", "");
    send(&fleet, "rock", "1h").await;
    fleet.status_becomes("jobs", json!({"failed": 3})).await;
    send(&fleet, "next", "1h").await;
    fleet.status_becomes("jobs", json!({"version": 2, "failed": 3})).await;
    assert_eq!(
        edge_row(&fleet, "jobs").await["reason"],
        "--exec failed (exit status: 1): rock is in the way"
    );

    std::fs::remove_file(obstacle).unwrap();
    fleet.status_becomes("jobs", json!({"version": 2, "acked": 3, "failed": 0})).await;
    for name in transports {
        assert_eq!(lines(&fleet, &format!("ran.{name}")), ["rock", "next"], "{name}");
    }
}

#[tokio::test]
async fn message_that_fails_until_it_expires_is_reported_as_missed() {
    let fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    acked(&fleet, "jobs", send(&fleet, "first", "1h").await).await;
    fleet.file("rock", "");
    send(&fleet, "rock", "2s").await;
    send(&fleet, "last", "1h").await;
    eventually("all have run", async || runs(&fleet) == ["1:first", "2:rock", "missed 1:", "3:last"]).await;
    fleet.status_becomes("jobs", json!({"acked": 1})).await;
}

#[tokio::test]
async fn agent_killed_inside_a_command_resumes_from_its_cursor() {
    let fleet = Fleet::start(1).await;
    for body in ["a", "fatal", "c"] {
        send(&fleet, body, "1h").await;
    }
    let exec = format!(r#"{EXEC}; if [ "$body" = fatal ] && mkdir died; then kill -9 $PPID; fi"#);
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", &exec]);
    agent.exit().await;
    assert_eq!(fleet.status("jobs").await["acked"], 0);
    agent.respawn();
    acked(&fleet, "jobs", 3).await;
    assert_eq!(lines(&fleet, "ran"), ["1:a", "2:fatal", "2:fatal", "3:c"]);

    agent.terminate().await;
    fleet.file("edge/.deltafan/cursor", [0; 90]);
    agent.respawn();
    agent.logs("cursor is damaged").await;
    acked(&fleet, "jobs", send(&fleet, "d", "1h").await).await;
    assert_eq!(lines(&fleet, "ran")[4..], ["4:d"]);
}

#[tokio::test]
async fn device_follows_three_channels_on_one_connection() {
    let fleet = Fleet::start(1).await;
    let more = [
        "--dir",
        "shared",
        "--channel",
        "state",
        "--dir",
        "state",
        "--channel",
        "jobs",
        "--dir",
        "jobs",
        "--exec",
        EXEC,
    ];
    let _agent = fleet.agent(&[0], "device", "shared", &more);
    acked(&fleet, "shared", fleet.put("shared", "firmware", "7").await).await;
    acked(&fleet, "state", fleet.put("state", "speed", "40").await).await;
    acked(&fleet, "jobs", send(&fleet, "reboot", "1h").await).await;
    assert_eq!(
        [files(&fleet, "shared"), files(&fleet, "state")],
        [json!({"firmware": "7"}), json!({"speed": "40"})]
    );
    fleet.relays[0].metric_becomes("deltafan_relay_connections", 1.0).await;
}

#[tokio::test]
async fn exec_on_a_channel_of_keys_runs_nothing_and_says_why() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let _agent = fleet.agent(&[0], "edge", "conf", &["--exec", EXEC]);
    assert_eq!(rejected(&fleet, "conf", 1).await, "this is not a message channel");
    assert!(runs(&fleet).is_empty());
}

#[tokio::test]
async fn retry_that_succeeded_out_of_any_relays_hearing_is_acked_after_a_restart() {
    let mut fleet = Fleet::start(2).await;
    let obstacle = fleet.file("rock", "");
    send(&fleet, "first", "1h").await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    rejected(&fleet, "jobs", send(&fleet, "rock", "1h").await).await;
    fleet.relays[0].kill();
    std::fs::remove_file(obstacle).unwrap();
    agent.logs("ran DELTAFAN_MESSAGE=2").await;
    agent.kill();

    let _agent = fleet.agent(&[1], "edge", "jobs", &["--exec", EXEC]);
    acked(&fleet, "jobs", 2).await;
}

#[tokio::test]
async fn command_that_outlives_the_agent_still_reads_its_whole_message() {
    let fleet = Fleet::start(1).await;
    let exec = "touch begun; for _ in $(seq 600); do [ -e go ] && break; sleep 0.05; done; wc -c > ran";
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", exec]);
    send(&fleet, &"x".repeat(300_000), "1h").await;
    eventually("the command has begun", async || fleet.dir().join("begun").exists()).await;
    agent.kill();
    fleet.file("go", "");
    eventually("it has read its input", async || !lines(&fleet, "ran").is_empty()).await;
    assert_eq!(lines(&fleet, "ran"), ["300000"]);
}
