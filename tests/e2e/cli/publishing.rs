//! `put`, `delete`, `rollback` and `get`, and what their exit statuses mean.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::fleet::{Fleet, Run};

#[tokio::test]
async fn values_come_back_byte_for_byte_from_arguments_files_and_standard_input() {
    let fleet = Fleet::start(0).await;
    let bytes: Vec<u8> = [0xef, 0xbb, 0xbf].into_iter().chain(0..=255).chain(*b"\r\n").collect();
    fleet.cli(&["put", "c", "file", "--file", &fleet.file("value", &bytes)]).await.ok();
    Run::with_stdin(fleet.command(&["put", "c", "stdin", "--file", "-"]), &bytes).await.ok();
    let mut not_utf8 = fleet.command(&["put", "c", "argument"]);
    not_utf8.arg(OsStr::from_bytes(b"\xff\xfe\n"));
    Run::of(not_utf8).await.ok();
    fleet.cli(&["put", "c", "empty", ""]).await.ok();
    fleet.cli(&["put", "c", "negative", "-1"]).await.ok();

    let expected: [(_, &[u8]); 5] = [
        ("file", &bytes),
        ("stdin", &bytes),
        ("argument", b"\xff\xfe\n"),
        ("empty", b""),
        ("negative", b"-1"),
    ];
    for (key, value) in expected {
        assert_eq!(fleet.cli(&["get", "c", key]).await.ok().stdout_bytes, value, "{key}");
    }
    let as_json = fleet.cli(&["get", "c", "argument", "--json"]).await.ok().json();
    assert_eq!(as_json, json!({"key": "argument", "base64": "//4K"}));
}

#[tokio::test]
async fn keys_that_mean_something_in_a_url_are_only_keys() {
    let fleet = Fleet::start(0).await;
    for key in ["a/b", "a/../b", "/lead", "trail/", "a%2Fb", "what?x=1#y", "a b+c", "规则", "a\\b"] {
        fleet.cli(&["put", "c", key, key]).await.ok();
        assert_eq!(fleet.cli(&["get", "c", key]).await.ok().stdout, key);
    }
    fleet.cli(&["get", "c", "absent"]).await.exits(1).says("absent");
}

#[tokio::test]
async fn stale_if_version_and_an_unchanged_value_make_no_version() {
    let fleet = Fleet::start(0).await;
    fleet.cli(&["put", "c", "k", "1", "--if-version", "0"]).await.ok().says("version 1");
    fleet.cli(&["put", "c", "k", "2", "--if-version", "0"]).await.exits(1);
    fleet.cli(&["put", "c", "k", "1"]).await.ok().says("nothing changed");
    fleet.cli(&["put", "c", "k", "3", "--dry-run"]).await.ok().says("1 changed");
    assert_eq!(fleet.status("c").await["version"], 1);
}

#[tokio::test]
async fn delete_takes_many_keys_in_one_version() {
    let fleet = Fleet::start(0).await;
    let changes = ["a", "b", "c"].map(|key| json!({"key": key, "value": "1"}));
    fleet.publish("c", json!({"changes": changes})).await;
    assert_eq!(fleet.cli(&["delete", "c", "a", "b", "a", "--json"]).await.ok().json()["version"], 2);
    assert_eq!(fleet.cli(&["get", "c"]).await.ok().stdout, "KEY  SIZE\nc    1 B\n");
}

#[tokio::test]
async fn repeated_rollback_goes_further_back() {
    let fleet = Fleet::start(0).await;
    for value in ["one", "two", "three"] {
        fleet.put("c", "k", value).await;
    }
    for value in ["two", "one"] {
        fleet.cli(&["rollback", "c"]).await.ok();
        assert_eq!(fleet.cli(&["get", "c", "k"]).await.ok().stdout, value);
    }
    fleet.cli(&["rollback", "c"]).await.exits(1);
    fleet.cli(&["rollback", "c", "--to", "3"]).await.ok().says("version 6");
    assert_eq!(fleet.cli(&["get", "c", "k"]).await.ok().stdout, "three");
    assert_eq!(fleet.cli(&["get", "c", "k", "--version", "2"]).await.ok().stdout, "two");
}

#[tokio::test]
async fn wait_exits_0_on_acks_and_3_with_the_reasons_on_a_nack() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "edge-1", "c").await;
    let put = async |value| fleet.cli(&["put", "c", "k", value, "--wait", "100", "--timeout", "1h"]).await;

    let (run, ()) = tokio::join!(put("good"), async {
        edge.update_to(1).await;
        edge.ack("c", 1).await;
    });
    run.ok().says("1 of 1 edge acked");

    let (run, ()) = tokio::join!(put("bad"), async {
        edge.update_to(2).await;
        edge.nack("c", 2, "unknown directive").await;
    });
    run.exits(3).says("published version 2").says("edge-1").says("unknown directive");
}

#[tokio::test]
async fn wait_on_an_empty_fleet_is_published_but_not_a_success() {
    let fleet = Fleet::start(0).await;
    let run =
        fleet.cli(&["put", "c", "k", "v", "--wait", "0", "--timeout", "100ms", "--json"]).await.exits(3);
    assert_eq!((&run.json()["version"], &run.json()["status"]["reached"]), (&json!(1), &json!(false)));
    fleet.cli(&["status", "c", "--wait", "100", "--timeout", "0"]).await.exits(3).says("no edge");
}

#[tokio::test]
async fn wait_outlasts_a_restart_of_the_center() {
    let mut fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "edge-1", "c").await;
    let mut put = fleet.spawn(&["put", "c", "k", "v", "--wait", "100"]);
    put.prints("published version 1").await;
    edge.update_to(1).await;
    fleet.center.restart().await;
    edge.ack("c", 1).await;
    assert_eq!(put.exit().await.code(), Some(0));
}

#[tokio::test]
async fn oversized_value_is_refused_as_nothing_changed() {
    let fleet = Fleet::builder()
        .center_flags(&["--max-value-size", "1KiB", "--max-publish-size", "64KiB"])
        .start(0)
        .await;
    for size_bytes in [2_000, 20_000_000] {
        let file = fleet.file("value", vec![b'x'; size_bytes]);
        fleet.cli(&["put", "c", "k", "--file", &file]).await.exits(1).says("limit");
    }
    fleet
        .cli(&["put", "c", "k", "--file", "/dev/zero", "--max-size", "1MiB"])
        .await
        .exits(1)
        .says("--max-size");
    fleet.api().get("/v1/channels/c").await.expect(404);
}

#[tokio::test]
async fn wrong_usage_exits_2_and_names_the_cause() {
    let fleet = Fleet::start(0).await;
    for (args, cause) in [
        ("put c k", "VALUE"),
        ("put c k v --file f", "--file"),
        ("put no/slash k v", "channel"),
        ("put c k v --wait 101", "0 to 100"),
        ("put c k v --bake 1s", "--rollout"),
        ("put c k v --now --rollout 100%", "--now"),
        ("send c body --ttl soon", "duration"),
        ("token create --role edge", "--channel"),
        ("token create --role king", "publisher"),
        ("recover c", "--keep"),
        ("forget", "--relay"),
        ("status --wait 100", "CHANNEL"),
        ("status --url localhost:7400", "http://"),
    ] {
        fleet.cli(&args.split(' ').collect::<Vec<_>>()).await.exits(2).says(cause);
    }
    assert_eq!(fleet.cli(&["channels", "--json"]).await.ok().json()["channels"], json!([]));
}

#[tokio::test]
async fn delete_from_a_channel_that_does_not_exist_fails() {
    let fleet = Fleet::start(0).await;
    fleet.cli(&["delete", "typo", "k"]).await.exits(1).says("no channel typo");
    fleet.cli(&["delete", "typo", "k", "--wait", "100"]).await.exits(1).says("no channel typo");
}

#[tokio::test]
async fn largest_value_is_published_even_if_json_would_escape_every_byte() {
    let limits = ["--max-value-size", "64KiB", "--max-publish-size", "256KiB"];
    let fleet = Fleet::builder().center_flags(&limits).start(0).await;
    let zeros = vec![0_u8; 64 << 10];
    fleet.cli(&["put", "c", "k", "--file", &fleet.file("zeros", &zeros)]).await.ok();
    assert!(fleet.cli(&["get", "c", "k"]).await.ok().stdout_bytes == zeros);
}
