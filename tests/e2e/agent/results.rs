//! Each message's outcome on each agent, and the flags that make a command safe.

use super::messages::{EXEC, send};
use super::*;

/// Notes each run, and takes the agent down if the body is `reboot`.
const REBOOTING: &str = r#"body=$(cat); echo $body >> ran; if [ $body = reboot ]; then kill -9 $PPID; fi"#;

pub(super) async fn result_becomes(fleet: &Fleet, number: u64, outcome: &str, output: Option<&str>) {
    let edges = json!({"edges": [{"edge": "edge", "outcome": outcome, "output": output}]});
    fleet.api().get_until(&format!("/v1/channels/jobs/messages/{number}/results"), edges).await;
}

#[tokio::test]
async fn message_that_expires_while_its_device_is_off_fails_the_wait_and_each_output_is_its_own() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    fleet.cli(&["send", "jobs", "one", "--wait", "100"]).await.ok().says("message 1: 1 ran");
    agent.kill();
    fleet.cli(&["send", "jobs", "two", "--ttl", "1s"]).await.ok();
    result_becomes(&fleet, 2, "expired", None).await;
    agent.respawn();
    fleet.cli(&["send", "jobs", "three", "--wait", "100"]).await.ok();
    fleet.cli(&["status", "jobs", "--version", "2", "--wait", "100"]).await.exits(3).says("1 expired");
    fleet.cli(&["results", "jobs", "1"]).await.ok().says("did one");
    fleet.cli(&["results", "jobs", "3"]).await.ok().says("did three");
}

#[tokio::test]
async fn cancel_frees_a_stuck_agent_and_keeps_its_reason() {
    let fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    fleet.file("rock", "");
    let reason = Some("--exec failed (exit status: 1): rock is in the way");
    send(&fleet, "rock", "1h").await;
    result_becomes(&fleet, 1, "failed", reason).await;
    let version = send(&fleet, "next", "1h").await;
    fleet.status_becomes("jobs", json!({"version": version, "failed": 1})).await;
    let held_up = fleet.cli(&["status", "jobs", "--wait", "100", "--timeout", "1s"]).await;
    held_up.exits(3).says("1 stuck on an earlier message");
    fleet.cli(&["cancel", "jobs", "1"]).await.ok();
    result_becomes(&fleet, 2, "ran", Some("did next")).await;
    result_becomes(&fleet, 1, "cancelled", reason).await;
    assert!(!lines(&fleet, "ran").iter().any(|line| line.starts_with("missed")));
}

#[tokio::test]
async fn max_attempts_gives_a_message_up() {
    let fleet = Fleet::start(1).await;
    fleet.file("rock", "");
    for body in ["rock", "next"] {
        send(&fleet, body, "1h").await;
    }
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC, "--max-attempts", "2"]);
    result_becomes(&fleet, 2, "ran", Some("did next")).await;
    result_becomes(&fleet, 1, "failed", Some("--exec failed (exit status: 1): rock is in the way")).await;
    assert_eq!(lines(&fleet, "ran"), ["1:rock", "1:rock", "2:next"]);
}

#[tokio::test]
async fn message_that_reboots_runs_twice_by_default_and_once_if_asked() {
    for (flags, reboots) in [(&[][..], 2), (&["--at-most-once"], 1)] {
        let fleet = Fleet::start(1).await;
        for body in ["reboot", "next"] {
            send(&fleet, body, "1h").await;
        }
        let mut agent = fleet.agent(&[0], "edge", "jobs", &[&["--exec", REBOOTING], flags].concat());
        for _ in 0..reboots {
            agent.exit().await;
            agent.respawn();
        }
        result_becomes(&fleet, 2, "ran", None).await;
        result_becomes(&fleet, 1, "unknown", None).await;
        assert_eq!(lines(&fleet, "ran"), [vec!["reboot"; reboots], vec!["next"]].concat());
    }
}

#[tokio::test]
async fn agent_that_lost_its_disk_goes_on_after_what_it_acked() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC]);
    acked(&fleet, "jobs", send(&fleet, "factory-reset", "1h").await).await;
    agent.kill();
    std::fs::remove_dir_all(fleet.path("edge")).unwrap();
    send(&fleet, "while-away", "1h").await;
    agent.respawn();
    result_becomes(&fleet, 2, "ran", Some("did while-away")).await;
    result_becomes(&fleet, 1, "ran", Some("did factory-reset")).await;
    assert_eq!(lines(&fleet, "ran"), ["1:factory-reset", "2:while-away"]);
}

#[tokio::test]
async fn agent_that_starts_at_now_runs_nothing_from_before_it_came() {
    let fleet = Fleet::start(1).await;
    send(&fleet, "old", "1h").await;
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--exec", EXEC, "--start-at", "now"]);
    result_becomes(&fleet, 1, "expired", None).await;
    fleet.cli(&["send", "jobs", "new", "--wait", "100"]).await.ok();
    assert_eq!(lines(&fleet, "ran"), ["2:new"]);
}

#[tokio::test]
async fn batch_takes_waiting_messages_as_lines_and_a_body_with_a_line_break_alone() {
    let fleet = Fleet::start(1).await;
    for body in ["a", "b", "c", "d", "two\nlines", "e", "f"] {
        send(&fleet, body, "1h").await;
    }
    let exec = r"{ tr '\n' ,; echo; } >> ran";
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--exec", exec, "--exec-batch", "3"]);
    acked(&fleet, "jobs", 7).await;
    assert_eq!(lines(&fleet, "ran"), ["a,b,c,", "d,", "two,lines", "e,f,"]);
}

#[tokio::test]
async fn one_bad_message_fails_alone_even_with_a_single_attempt() {
    let fleet = Fleet::start(1).await;
    for body in ["good", "bad", "good"] {
        send(&fleet, body, "1h").await;
    }
    let flags = ["--exec", "! grep -q bad", "--exec-batch", "10", "--max-attempts", "1"];
    let _agent = fleet.agent(&[0], "edge", "jobs", &flags);
    for number in [3, 1] {
        result_becomes(&fleet, number, "ran", None).await;
    }
    fleet.cli(&["results", "jobs", "2"]).await.says("1 failed");
}

#[tokio::test]
async fn clean_stops_in_a_backlog_lose_and_repeat_nothing() {
    for flags in [&[][..], &["--at-most-once"]] {
        let fleet = Fleet::start(1).await;
        for number in 1..=100 {
            send(&fleet, &number.to_string(), "1h").await;
        }
        let exec = "n=$(cat); echo $n >> ran; if [ $((n % 10)) = 0 ]; then kill $PPID; fi";
        let mut agent = fleet.agent(&[0], "edge", "jobs", &[&["--exec", exec], flags].concat());
        agent.exit().await;
        while lines(&fleet, "ran").last().is_none_or(|last| last != "100") {
            agent.respawn();
            agent.exit().await;
        }
        assert_eq!(lines(&fleet, "ran"), (1..=100).map(|it| it.to_string()).collect::<Vec<_>>());
    }
}
