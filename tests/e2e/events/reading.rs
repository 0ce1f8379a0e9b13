use serde_json::{Value, json};

use super::text_of;
use crate::fleet::*;

fn lines(run: &Run) -> Vec<Value> {
    run.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_reader_sees_its_own_channels_and_pages_both_ways() {
    let fleet = Fleet::start(0).await;
    for number in 1..=5 {
        fleet.put("team.a", "key", &number.to_string()).await;
        fleet.put("other", "key", &number.to_string()).await;
    }
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.event("backup.taken").await;
    let token = fleet.token(&["--role", "viewer", "--channel", "team.*"]).await;
    let (viewer, token_file) = (fleet.api().with_token(&token), fleet.file("viewer.token", &token));
    let all = lines(&fleet.cli(&["events", "--json", "--token-file", &token_file]).await.ok());
    assert_eq!(text_of(&all, "type"), [&["center.activated"][..], &["version.published"; 5]].concat());
    assert_eq!(text_of(&all[1..], "channel"), ["team.a"; 5]);
    viewer.get("/v1/events?channel=other").await.refused(403, "forbidden");

    for (start, from) in [("limit=2", "after"), ("limit=2&newest_first=true", "before")] {
        let (mut query, mut paged) = (start.to_owned(), Vec::new());
        loop {
            let page = viewer.get(&format!("/v1/events?{query}")).await.expect(200).json();
            paged.extend(page["events"].as_array().unwrap().iter().cloned());
            if page["more"] == false {
                break;
            }
            query = format!("{start}&{from}={}", page["next"]);
        }
        if from == "before" {
            paged.reverse();
        }
        assert_eq!(paged, all);
    }
    let last = fleet.cli(&["events", "--json", "--channel", "team.a", "--last", "2"]).await.ok();
    assert_eq!(lines(&last), all[4..]);
}

#[tokio::test]
async fn a_follower_prints_each_event_once_across_a_restart_and_a_restore() {
    let mut fleet = Fleet::start(0).await;
    let mut follower = fleet.spawn(&["events", "--follow", "--channel", "waf"]);
    fleet.put("waf", "rule", "1").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.center.restart().await;
    fleet.put("waf", "rule", "2").await;
    follower.prints("version 2 of waf").await;

    fleet.restore_center("copy").await;
    assert_eq!(fleet.events("version.*").await.len(), 1);
    fleet.api().delete("/v1/channels/waf").await.expect(201);
    follower.prints("deleted waf").await;
    assert_eq!(follower.stdout().lines().count(), 3, "{}", follower.stdout());
}

#[tokio::test]
async fn events_are_dropped_by_size_and_a_cursor_before_them_is_refused() {
    let fleet = Fleet::builder().center_flags(&["--events-size", "4KiB"]).start(0).await;
    let cursor = fleet.api().get("/v1/events").await.json()["next"].to_string();
    for number in 1..=60 {
        fleet.put("waf", "rule", &number.to_string()).await;
    }
    let kept = eventually_some("old events are gone", async || {
        Some(fleet.events("*").await).filter(|kept| kept.len() < 25)
    });
    assert_eq!(kept.await.last().unwrap()["version"], 60);
    fleet.api().get(&format!("/v1/events?after={cursor}")).await.refused(410, "cursor_gone");
    fleet.cli(&["events", "--after", &cursor]).await.exits(1).says("no longer kept");
    fleet.api().get("/v1/events?after=9007199254740991").await.refused(410, "cursor_gone");
}

#[tokio::test]
async fn events_are_dropped_by_age_and_a_reader_that_had_them_goes_on() {
    let fleet = Fleet::builder().center_flags(&["--keep-events", "500ms"]).start(0).await;
    fleet.put("waf", "rule", "deny").await;
    let cursor = fleet.api().get("/v1/events").await.json()["next"].clone();
    eventually("every event is gone", async || fleet.events("*").await.is_empty()).await;
    let page = fleet.api().get(&format!("/v1/events?after={cursor}")).await.expect(200).json();
    assert_eq!(page, json!({"events": [], "next": cursor, "more": false}));
}
