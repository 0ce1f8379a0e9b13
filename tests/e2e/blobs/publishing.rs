use super::*;

const VERSIONS: &str = "/v1/channels/geo/versions";

#[tokio::test]
async fn uploaded_blobs_are_published_together_as_one_version() {
    let (fleet, values) = (Fleet::start(0).await, [random_bytes(5_000_000, 1), b"short".to_vec()]);
    let blobs = [upload(&fleet, "geo", "a", &values[0]).await, upload(&fleet, "geo", "b", &values[1]).await];
    assert_eq!(blobs[0], json!({"key": "a", "sha256": sha256(&values[0]), "bytes": 5_000_000}));
    fleet.api().get("/v1/channels/geo").await.expect(404);

    assert_eq!(
        fleet.publish("geo", json!({"blobs": blobs, "changes": [{"key": "c", "value": "1"}]})).await,
        1
    );
    assert!([fetched(&fleet, "geo", "a").await, fetched(&fleet, "geo", "b").await] == values);
    // The digest does not depend on how a value came.
    fleet.api().put("/v1/channels/geo/keys/a", values[0].clone()).await.expect(200);
    fleet.api().put("/v1/channels/geo/keys/b", "short").await.expect(200);
}

#[tokio::test]
async fn a_publish_cannot_name_a_blob_that_is_missing_of_another_size_or_of_another_channel() {
    let fleet = Fleet::start(0).await;
    let own = upload(&fleet, "geo", "a", b"its own").await;
    let others = upload(&fleet, "secret", "a", b"another channel's").await;
    fleet
        .api()
        .get(&format!("/v1/channels/geo/blobs/{}", others["sha256"].as_str().unwrap()))
        .await
        .expect(404);
    let wrong_size = json!({"key": "a", "sha256": own["sha256"], "bytes": 8});
    for blob in [others, wrong_size, json!({"key": "a", "sha256": sha256(b"unknown"), "bytes": 7})] {
        let message = fleet
            .api()
            .post(VERSIONS, &json!({"blobs": [blob], "changes": []}))
            .await
            .refused(409, "missing_blob");
        assert!(message.contains("upload it first"), "{message}");
    }
    fleet
        .api()
        .post(VERSIONS, &json!({"blobs": [own], "changes": [{"key": "a", "value": "twice"}]}))
        .await
        .expect(400);
    fleet.api().post_bytes("/v1/channels/geo/blobs", "").await.expect(400);
    let viewer = fleet.api().with_token(&fleet.token(&["--role", "viewer"]).await);
    viewer.post_bytes("/v1/channels/geo/blobs", "value").await.expect(403);
}

#[tokio::test]
async fn blobs_that_wait_for_a_publish_are_bounded_for_each_channel_and_token() {
    let flags = ["--max-channel-size", "1MB", "--max-unpublished-size", "3MB"];
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    let mut newest = Value::Null;
    for seed in 0..5 {
        newest = upload(&fleet, "geo", "a", &random_bytes(600_000, seed)).await;
    }
    upload(&fleet, "second", "a", &random_bytes(600_000, 1)).await;
    let third = async |api: Http| api.post_bytes("/v1/channels/third/blobs", random_bytes(600_000, 1)).await;
    assert!(third(fleet.api()).await.refused(429, "busy").contains("--max-unpublished-size-per-token"));
    third(fleet.api().with_token(&fleet.token(&["--role", "publisher"]).await)).await.expect(201);
    fleet.publish("geo", json!({"blobs": [newest], "changes": []})).await;
    third(fleet.api()).await.expect(201);
}

#[tokio::test]
async fn a_repeated_publish_gets_its_first_reply_though_its_blob_has_gone() {
    let fleet = Fleet::builder().center_flags(&["--history-versions", "2"]).start(0).await;
    let (value, keyed) = (random_bytes(100_000, 1), fleet.api().with_header("idempotency-key", "once"));
    let body = json!({"blobs": [upload(&fleet, "geo", "a", &value).await], "changes": []});
    let first = keyed.post(VERSIONS, &body).await.expect(201).json();
    for number in 0..3 {
        fleet.put("geo", "a", &number.to_string()).await;
    }
    eventually("the blob is collected", async || fleet.api().get("/v1/backup").await.body.len() < 50_000)
        .await;
    assert_eq!(keyed.post(VERSIONS, &body).await.expect(201).json(), first);
}

#[tokio::test]
async fn the_command_line_streams_values_that_are_larger_than_any_publish() {
    let fleet = Fleet::builder().center_flags(&["--max-publish-size", "1MiB"]).start(0).await;
    let values = [1, 2, 3].map(|seed| random_bytes(3_000_000, seed));
    fleet.file("files/a", &values[0]);
    fleet.file("files/d/b", &values[1]);
    fleet.cli(&["push", "geo", "files", "--dry-run"]).await.ok().says("d/b");
    fleet.cli(&["push", "geo", "files"]).await.ok();
    Run::with_stdin(fleet.command(&["put", "geo", "c", "--file", "-"]), &values[2]).await.ok();
    for (key, value) in ["a", "d/b", "c"].into_iter().zip(values) {
        assert!(fleet.cli(&["get", "geo", key]).await.ok().stdout_bytes == value, "{key}");
    }
}

#[tokio::test]
async fn a_diff_shows_the_lines_of_a_blob() {
    let fleet = Fleet::start(0).await;
    let list: String = (0..5000).map(|number| format!("host-{number}.example.com\n")).collect();
    fleet.put("geo", "list", &list).await;
    fleet.put("geo", "list", &list.replace("host-77.", "seven.")).await;
    fleet.cli(&["diff", "geo"]).await.ok().says("+seven.example.com");
}

#[tokio::test]
async fn a_limit_either_works_or_is_refused_at_the_start() {
    let fleet = Fleet::builder()
        .center_flags(&["--max-channel-size", "8TiB", "--max-value-size", "64GiB"])
        .start(0)
        .await;
    for (flag, size) in [("--max-value-size", "65GiB"), ("--max-channel-memory", "2GiB")] {
        let flags =
            ["--data", &fleet.path("other"), "--http", "127.0.0.1:0", "--quic", "127.0.0.1:0", flag, size];
        Run::of(command(CENTER, &flags)).await.exits(2).says(&format!("{flag} can be at most"));
    }
}

#[tokio::test]
async fn only_what_stays_in_memory_counts_against_that_limit() {
    let fleet = Fleet::builder().center_flags(&["--max-channel-memory", "100kB"]).start(0).await;
    fleet.put_bytes("geo", "large", &random_bytes(1_000_000, 1)).await;
    fleet.put_bytes("geo", "a", &random_bytes(60_000, 2)).await;
    let message = fleet
        .api()
        .put("/v1/channels/geo/keys/b", random_bytes(60_000, 3))
        .await
        .refused(413, "channel_full");
    assert!(message.contains("--max-channel-memory"), "{message}");
}
