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

    fleet.api().delete("/v1/channels/geo").await.expect(201);
    eventually("no file holds a value", async || holders_of_the_mark(&fleet).is_empty()).await;
}

#[tokio::test]
async fn a_backup_has_the_blobs_and_the_fleet_gives_back_those_published_since() {
    let (mut fleet, values) = (Fleet::start(1).await, [1, 2].map(|seed| random_bytes(2_500_000, seed)));
    let _agent = fleet.agent(&[0], "edge", "geo", &[]);
    fleet.put_bytes("geo", "old", &values[0]).await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.put_bytes("geo", "new", &values[1]).await;
    fleet.status_becomes("geo", json!({"version": 2, "acked": 1})).await;

    fleet.restore_center("copy").await;
    assert!(fetched(&fleet, "geo", "old").await == values[0]);
    fleet.api().get_until("/v1/channels/geo", json!({"diverged": true})).await;
    fleet.cli(&["recover", "geo", "--keep", "fleet"]).await.ok();
    fleet.center.restart().await;
    fleet.center.ready().await;
    assert!([fetched(&fleet, "geo", "old").await, fetched(&fleet, "geo", "new").await] == values);
}
