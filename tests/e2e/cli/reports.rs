//! The commands that report, for people and with `--json`.

use serde_json::json;

use crate::fleet::{Fleet, WebSocket};

/// Version 2 of `waf`, acked by `good` in r0, rejected by `bad` and unanswered by `slow` in r1.
async fn mixed_fleet(reason: &str) -> (Fleet, Vec<WebSocket>) {
    let fleet = Fleet::start(2).await;
    fleet.put("waf", "rules", "allow\n").await;
    fleet.cli(&["put", "waf", "rules", "deny\n", "-m", "Tighten the rules"]).await.ok();
    let mut edges = Vec::new();
    for (relay, query) in [(0, "edge=good"), (1, "edge=bad&labels=os=old"), (1, "edge=slow")] {
        let mut edge = fleet.relay_api(relay).websocket(query).await;
        edge.subscribe("waf", 0).await;
        edge.update_to(2).await;
        edges.push(edge);
    }
    edges[0].ack("waf", 2).await;
    edges[1].nack("waf", 2, reason).await;
    fleet.status_becomes("waf", json!({"acked": 1, "failed": 1, "pending": 1})).await;
    (fleet, edges)
}

#[tokio::test]
async fn every_report_has_a_form_for_people_and_one_for_programs() {
    let (fleet, _edges) = mixed_fleet("unknown directive").await;
    for (args, for_people, pointer, for_programs) in [
        ("status", "3 edges online", "/edges_online", json!(3)),
        ("status waf", "1 of 3 edges acked (33.3%), 1 failed, 1 pending", "/regions/1/failed", json!(1)),
        ("status waf --why", "os=old", "/lagging", json!(2)),
        ("status --prefix wa", "1 channel, 0 converged", "/lagging/0/channel", json!("waf")),
        ("channels", "33.3%", "/channels/0/version", json!(2)),
        ("channels show waf", "1 key", "/settings/public", json!(false)),
        ("relays", "relay-1", "/relays/1/edges", json!(2)),
        ("edges", "slow", "/edges/2/edge", json!("slow")),
        ("edges --search oo", "good", "/edges/0/edge", json!("good")),
        ("edges waf --state failed", "unknown directive", "/edges/0/edge", json!("bad")),
        ("edges waf --region r0", "acked", "/edges/0/edge", json!("good")),
        ("edges waf --limit 1", "raise --limit", "/next", json!("bad")),
        ("edges show bad", "unknown directive", "/channels/0/state", json!("failed")),
        ("history waf", "Tighten the rules", "/versions/1/version", json!(1)),
        ("diff waf", "    -allow\n    +deny", "/changed", json!(1)),
        ("diff waf --from 0 --to 1", "added   rules", "/added", json!(1)),
        ("get waf", "rules", "/keys/0/bytes", json!(5)),
        ("audit waf --timeout 50ms", "3 silent", "/silent", json!(3)),
        ("keys list", "GENERATION", "/generations/0/generation", json!(0)),
    ] {
        let args: Vec<&str> = args.split(' ').collect();
        fleet.cli(&args).await.ok().says(for_people);
        let answer = fleet.cli(&[&args[..], &["--json"]].concat()).await.ok().json();
        assert_eq!(answer.pointer(pointer), Some(&for_programs), "{args:?}: {answer}");
    }
}

#[tokio::test]
async fn control_characters_never_reach_the_terminal() {
    let noise = "\x1b[2J\x07\r\u{9b}\u{202e}noise";
    let (fleet, _edges) = mixed_fleet(noise).await;
    let changes = [json!({"key": "\u{202e}noise", "value": noise})];
    fleet.publish("other", json!({"changes": changes, "message": noise})).await;
    fleet.file("src/fine", "x");
    fleet.file(&format!("src/.{noise}"), "x");

    for args in [
        "status waf",
        "status waf --why",
        "status waf --wait 100",
        "edges waf",
        "edges show bad",
        "history other",
        "diff other",
        "get other",
        "push pushed src",
    ] {
        for format in [&[][..], &["--json"]] {
            let run =
                fleet.cli(&[&args.split(' ').collect::<Vec<_>>()[..], format].concat()).await.says("noise");
            let output = format!("{}{}", run.stdout, run.stderr);
            assert!(
                !output.contains(|c: char| c != '\n' && (c.is_control() || c == '\u{202e}')),
                "{output:?}"
            );
        }
    }
}

#[tokio::test]
async fn watch_prints_each_change_from_before_the_first_publish_and_across_a_restart() {
    let mut fleet = Fleet::start(1).await;
    let mut watch = fleet.spawn(&["watch", "c", "--interval", "20ms", "--retry-for", "0s"]);
    watch.logs("does not exist").await;
    let mut edge = fleet.subscribed(0, "edge-1", "c").await;
    fleet.put("c", "k", "1").await;
    watch.prints("version 1: 0 of 1 edge acked").await;
    edge.update_to(1).await;
    edge.ack("c", 1).await;
    watch.prints("version 1: 1 of 1 edge acked").await;

    fleet.center.restart().await;
    fleet.cli(&["put", "c", "k", "2"]).await.ok();
    watch.prints("version 2").await;
}

#[tokio::test]
async fn forgotten_edges_and_relays_are_no_longer_counted() {
    let (mut fleet, mut edges) = mixed_fleet("no").await;
    drop(edges.remove(0));
    fleet.api().get_until("/v1/edges/good", json!({"online": false})).await;
    fleet.cli(&["forget", "good"]).await.ok().says("1 edge");
    assert_eq!(fleet.status("waf").await["total"], 2);

    fleet.relays[1].kill();
    fleet.api().get_until("/v1/relays", json!({"relays": [{}, {"connected": false}]})).await;
    fleet.cli(&["forget", "--relay", "relay-1"]).await.ok().says("2 edges");
    assert_eq!(fleet.status("waf").await["total"], 0);
}

#[tokio::test]
async fn reasons_that_differ_in_times_and_pids_are_one_and_those_past_twenty_are_counted() {
    let (fleet, mut edges) = (Fleet::start(1).await, Vec::new());
    fleet.put("waf", "rules", "bad").await;
    for number in 0..40 {
        let edge = edges.push_mut(fleet.subscribed(0, &format!("edge-{number}"), "waf").await);
        let line = if number < 15 { 0 } else { number };
        edge.update_to(1).await;
        edge.nack(
            "waf",
            1,
            &format!("2026/01/02 10:00:{number:02} [emerg] {number}#{number}: bad in a:{line}"),
        )
        .await;
    }
    fleet.status_becomes("waf", json!({"failed": 40})).await;
    let run = fleet.cli(&["status", "waf"]).await.ok();
    run.says("15 edges failed").says("7 edges failed").says("(7 other reasons)");
    assert_eq!(fleet.api().get("/v1/channels/waf/why").await.json()["by_reason"][0]["count"], 15);
}
