use serde_json::json;

use crate::fleet::{Fleet, eventually, random_bytes, read_tree};

/// The files of the fleet's programs that hold one of `marks`.
fn holders(fleet: &Fleet, marks: &[&[u8]]) -> Vec<String> {
    let holds = |bytes: &[u8]| marks.iter().any(|mark| memchr::memmem::find(bytes, mark).is_some());
    read_tree(fleet.dir()).into_iter().filter(|(_, bytes)| holds(bytes)).map(|(name, _)| name).collect()
}

async fn acked(fleet: &Fleet, version: u64, edges: u64) {
    fleet.status_becomes("db", json!({"version": version, "acked": edges})).await;
}

#[tokio::test]
async fn an_erased_value_leaves_every_disk_even_of_those_that_were_away() {
    let mut fleet = Fleet::start(2).await;
    let (small, large, kept) = (random_bytes(32, 1), random_bytes(300_000, 2), random_bytes(300_000, 3));
    // A database cuts a large value into pages, which may divide one of these.
    let (small_marks, large_marks) = ([&small[..]], [&large[..32], &large[100_000..100_032]]);
    fleet.put("base", "a", "b").await;
    fleet.put_bytes("db", "kept", &kept).await;
    let _live = fleet.agent(&[0], "live", "db", &["--check", "true", "--reload", "echo >> live.reloads"]);
    let _layered = fleet.agent(&[0], "layered", "base", &["--overlay", "db"]);
    let mut away = fleet.agent(&[1], "away", "db", &[]);
    acked(&fleet, 1, 3).await;
    for (key, value) in [("pin", &small), ("key", &large)] {
        acked(&fleet, fleet.put_bytes("db", key, value).await, 3).await;
    }
    for marks in [&small_marks[..], &large_marks] {
        for place in ["center/", "relay-0/", "relay-1/", ".live.", ".layered.", ".away."] {
            let is_stored = async || holders(&fleet, marks).iter().any(|name| name.starts_with(place));
            eventually(&format!("{place} has the value"), is_stored).await;
        }
    }
    away.kill();
    fleet.relays[1].kill();
    for key in ["pin", "key", "other"] {
        acked(&fleet, fleet.put("db", key, "new").await, 2).await;
    }
    let reloads = std::fs::read(fleet.path("live.reloads")).unwrap();

    fleet.cli(&["history", "erase", "db", "--before", "7"]).await.exits(1).says("no version 7");
    fleet.cli(&["history", "erase", "db", "--before", "5"]).await.ok().says("version 7");
    acked(&fleet, 7, 2).await;
    fleet.relays[1].restart().await;
    away.respawn();
    acked(&fleet, 7, 3).await;
    let marks = [&small_marks[..], &large_marks].concat();
    let mut left = Vec::new();
    eventually("no file holds an erased value", async || {
        if std::mem::replace(&mut left, holders(&fleet, &marks)) != left {
            println!("held by {left:?}");
        }
        left.is_empty()
    })
    .await;
    assert_eq!(std::fs::read(fleet.path("live.reloads")).unwrap(), reloads);

    fleet.center.kill();
    fleet.center.restart().await;
    fleet.center.ready().await;
    let api = fleet.api();
    api.get("/v1/channels/db/keys/key?version=4").await.refused(410, "version_gone");
    assert_eq!(api.get("/v1/channels/db/keys/kept?version=5").await.expect(200).body, kept);
    fleet.cli(&["history", "db"]).await.ok().says("erased the versions before 5");
    fleet.cli(&["events", "--type", "history.erased"]).await.ok().says("before 5 of db");
    fleet.cli(&["rollback", "db"]).await.ok().says("with the content of 5");
    acked(&fleet, 8, 3).await;
    fleet.cli(&["rollback", "db"]).await.exits(1).says("no earlier content");
    assert_eq!(std::fs::read(fleet.path("away/kept")).unwrap(), kept);
}

#[tokio::test]
async fn a_reason_that_quotes_an_erased_value_goes_with_it() {
    let fleet = Fleet::start(1).await;
    fleet.put("db", "pin", "hunter2").await;
    let mut edge = fleet.subscribed(0, "pump", "db").await;
    edge.update().await;
    edge.nack("db", 1, "hunter2 is too weak").await;
    let ledger_has_it = async || holders(&fleet, &[b"hunter2"]).iter().any(|name| name.contains("ledger"));
    eventually("the ledger has stored the reason", ledger_has_it).await;
    fleet.put("db", "pin", "stronger").await;
    edge.update().await;
    edge.ack("db", 2).await;
    acked(&fleet, 2, 1).await;
    fleet.cli(&["history", "erase", "db", "--before", "2"]).await.ok();
    eventually("no file quotes the value", async || holders(&fleet, &[b"hunter2"]).is_empty()).await;
}
