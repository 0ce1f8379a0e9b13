use tokio::io::AsyncWriteExt;

use super::*;

/// Finds its way into every value that must leave the disks.
const MARK: &[u8] = b"a mark that no other bytes have";

fn marked(seed: u64) -> Vec<u8> {
    random_bytes(200_000, seed).chunks(1000).flat_map(|piece| [piece, MARK].concat()).collect()
}

fn holders_of_the_mark(fleet: &Fleet) -> Vec<String> {
    let files = read_tree(fleet.dir()).into_iter();
    files.filter(|(_, bytes)| memchr::memmem::find(bytes, MARK).is_some()).map(|(name, _)| name).collect()
}

async fn backup_bytes(fleet: &Fleet) -> usize {
    fleet.api().get("/v1/backup").await.expect(200).body.len()
}

async fn history_keeps_what_changed_and_the_rest_is_collected(flags: &[&str]) {
    let fleet =
        Fleet::builder().center_flags(&[flags, &["--history-versions", "12"]].concat()).start(0).await;
    let mut versions = vec![random_bytes(3_000_000, 1)];
    for edit in 1..10 {
        let mut value = versions[edit - 1].clone();
        value.insert(edit * 250_000, b'x');
        versions.push(value);
    }
    for value in &versions {
        fleet.put_bytes("geo", "db", value).await;
    }
    assert!(backup_bytes(&fleet).await < 3_700_000);

    // By the time that this blob has gone, the collector has looked at those of the history too.
    let refused = fleet.api().put("/v1/channels/geo/keys/db?if_version=1", random_bytes(1_000_000, 2)).await;
    refused.refused(409, "version_conflict");
    eventually("what was refused is collected", async || backup_bytes(&fleet).await < 3_700_000).await;
    for (version, value) in (1..).zip(&versions) {
        assert!(fetched(&fleet, "geo", &format!("db?version={version}")).await == *value, "{version}");
    }

    for number in 0..13 {
        fleet.put("geo", "db", &number.to_string()).await;
    }
    eventually("what history has dropped is collected", async || backup_bytes(&fleet).await < 50_000).await;
}

#[tokio::test]
async fn sqlite_keeps_what_changed_and_collects_the_rest() {
    history_keeps_what_changed_and_the_rest_is_collected(&[]).await;
}

#[tokio::test]
async fn postgres_keeps_what_changed_and_collects_the_rest() {
    let postgres = Postgres::start().await;
    history_keeps_what_changed_and_the_rest_is_collected(&["--store", &postgres.url()]).await;
}

#[tokio::test]
async fn history_is_charged_what_changed_also_by_a_rollback_and_beside_values_that_are_sent_again() {
    let fleet = Fleet::builder().center_flags(&["--history-size", "500kB"]).start(0).await;
    let first_is_kept = async || fleet.api().get("/v1/channels/geo/keys?version=1").await.status == 200;
    let mut value = random_bytes(1_000_000, 1);
    for edit in 0..4 {
        value[edit] ^= 1;
        fleet.put_bytes("geo", "db", &value).await;
    }
    fleet.cli(&["rollback", "geo"]).await.ok();
    fleet.put("geo", "a", "1").await;
    fleet.put("geo", "a", "2").await;
    assert!(first_is_kept().await);

    for seed in 2..6 {
        let blobs = [
            upload(&fleet, "geo", "db", &value).await,
            upload(&fleet, "geo", "new", &random_bytes(300_000, seed)).await,
        ];
        fleet.publish("geo", json!({"blobs": blobs, "changes": []})).await;
    }
    assert!(!first_is_kept().await);
}

#[tokio::test]
async fn a_caller_that_leaves_during_the_last_commit_leaves_no_blob_without_its_chunks() {
    let postgres = Postgres::start().await;
    let fleet = Fleet::builder().center_flags(&["--store", &postgres.url(), "--lease", "60s"]).start(0).await;
    let (database, value) = (postgres.client().await, random_bytes(6_000_000, 1));
    let count = async |query| database.query_one(query, &[]).await.unwrap().get::<_, i64>(0);
    let mut caller = tokio::net::TcpStream::connect(fleet.center.address()).await.unwrap();
    let head = format!(
        "POST /v1/channels/geo/blobs HTTP/1.1\r\nHost: c\r\nAuthorization: Bearer {}\r\nContent-Length: 6000000\r\n\r\n",
        fleet.admin_token
    );
    caller.write_all(&[head.as_bytes(), &value[..5_999_999]].concat()).await.unwrap();
    eventually("chunks are stored", async || count("SELECT count(*) FROM deltafan_rows").await > 100).await;
    database.batch_execute("BEGIN; LOCK TABLE deltafan_rows IN SHARE MODE").await.unwrap();
    caller.write_all(&value[5_999_999..]).await.unwrap();
    eventually("the commit waits", async || {
        count("SELECT count(*) FROM pg_locks WHERE NOT granted").await > 0
    })
    .await;
    drop(caller);
    // Nothing shows from outside that the collector, which runs each second, has had its chance.
    database.batch_execute("SELECT pg_sleep(2.5); COMMIT").await.unwrap();

    fleet.cli(&["put", "geo", "a", "--file", &fleet.file("value", &value)]).await.ok();
    assert!(fetched(&fleet, "geo", "a").await == value);
}

#[tokio::test]
async fn a_channel_that_is_made_again_while_its_deletion_is_applied_keeps_its_new_blobs() {
    let fleet = Fleet::start(1).await;
    let reload = "while [ -e hold ]; do touch holding; sleep 0.05; done";
    let _agent = fleet.agent(&[0], "edge", "geo", &["--on-delete", "empty", "--reload", reload]);
    fleet.put("geo", "a", "1").await;
    fleet.status_becomes("geo", json!({"acked": 1})).await;
    fleet.file("hold", "");
    fleet.api().delete("/v1/channels/geo").await.expect(201);
    eventually("the deletion is being applied", async || fleet.dir().join("holding").exists()).await;
    fleet.put_bytes("geo", "db", &marked(1)).await;
    let has_arrived =
        || read_tree(fleet.path(".edge.deltafan/copy.blobs")).into_values().any(|it| it == marked(1));
    eventually("the blob has arrived", async || has_arrived()).await;
    std::fs::remove_file(fleet.path("hold")).unwrap();
    fleet.status_becomes("geo", json!({"version": 3, "acked": 1})).await;
}

#[tokio::test]
async fn a_relay_and_an_agent_drop_the_blobs_that_they_can_no_longer_need() {
    let fleet = Fleet::builder().relay_flags(&["--history-size", "0"]).start(1).await;
    let _agent = fleet.agent(&[0], "edge", "geo", &[]);
    for seed in 1..=6 {
        fleet.put_bytes("geo", "db", &random_bytes(100_000, seed)).await;
        fleet.status_becomes("geo", json!({"version": seed, "acked": 1})).await;
    }
    for dir in ["relay-0/blobs", ".edge.deltafan/copy.blobs"] {
        eventually(&format!("{dir} has few"), async || (2..=3).contains(&read_tree(fleet.path(dir)).len()))
            .await;
    }
}

#[tokio::test]
async fn a_deleted_channels_blobs_leave_every_disk() {
    let fleet = Fleet::start(1).await;
    let _agent = fleet.agent(&[0], "edge", "geo", &["--on-delete", "empty", "--check", "true"]);
    for seed in 1..=3 {
        fleet.put_bytes("geo", "db", &marked(seed)).await;
        fleet.status_becomes("geo", json!({"version": seed, "acked": 1})).await;
    }
    upload(&fleet, "geo", "never published", &marked(4)).await;
    let holders = holders_of_the_mark(&fleet);
    for place in ["center/", "relay-0/", "edge/", ".edge.deltafan/"] {
        assert!(holders.iter().any(|name| name.starts_with(place)), "{holders:?}");
    }

    upload(&fleet, "unborn", "a", &marked(5)).await;
    fleet.api().delete("/v1/channels/unborn").await.expect(404);
    fleet.api().delete("/v1/channels/geo").await.expect(201);
    eventually("no file holds a value", async || holders_of_the_mark(&fleet).is_empty()).await;
    fleet
        .relay_api(0)
        .get(&format!("/v1/channels/geo/blobs/{}", sha256(&marked(1))))
        .await
        .refused(404, "no_blob");
}

#[tokio::test]
async fn a_backup_has_the_blobs_and_the_fleet_gives_back_those_published_since() {
    let mut fleet = Fleet::builder().relay_flags(&["--warm", "*"]).start(1).await;
    let values = [1, 2].map(|seed| random_bytes(2_500_000, seed));
    fleet.put_bytes("geo", "old", &values[0]).await;
    fleet.cli(&["backup", "copy"]).await.ok();
    for channel in ["geo", "waf"] {
        let version = fleet.put_bytes(channel, "new", &values[1]).await;
        fleet.subscribed(0, "edge", channel).await.update_to(version).await;
    }

    fleet.restore_center("copy").await;
    assert!(fetched(&fleet, "geo", "old").await == values[0]);
    fleet.center.metric_becomes("deltafan_center_channels_diverged", 2.0).await;
    fleet.cli(&["recover", "--all", "--keep", "fleet"]).await.ok();
    fleet.center.restart().await;
    fleet.center.ready().await;
    for channel in ["geo", "waf"] {
        assert!(fetched(&fleet, channel, "new").await == values[1]);
    }
}
