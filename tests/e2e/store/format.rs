//! Stores and backups written by earlier releases must keep opening.
//!
//! `tests/fixtures/center-format-N` is never edited once format N is released. To add the next, raise
//! [`FORMAT`] and run these tests with `WRITE_FIXTURE=1`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::value;
use crate::fleet::*;

const FORMAT: u32 = 3;
const SQLITE_FILES: [&str; 4] = ["backend", "keys/root.key", "ledger.sqlite", "store.sqlite"];
/// So that nothing in a fixture is forgotten as the years pass.
const REMEMBER: [&str; 4] = ["--forget-after", "99y", "--idempotency-ttl", "99y"];

fn fixture_dir(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/fixtures/center-format-{format}"))
}

/// Gives every table some rows.
async fn fill(fleet: &Fleet) {
    let api = fleet.api();
    let binary = json!({"key": "规则/b", "base64": "AP8="});
    fleet
        .publish("waf", json!({"changes": [{"key": "rule", "value": "first"}, binary], "message": "a note"}))
        .await;
    api.with_header("idempotency-key", "once").put("/v1/channels/waf/keys/rule", "second").await.expect(201);
    let mut accepting = fleet.relay_api(0).websocket("edge=edge-1&labels=env=canary").await;
    let mut rejecting = fleet.websocket(0, "edge-2").await;
    for edge in [&mut accepting, &mut rejecting] {
        edge.subscribe("waf", 0).await;
        edge.update_to(2).await;
    }
    accepting.ack("waf", 2).await;
    rejecting.nack("waf", 2, "a reason").await;
    fleet.status_becomes("waf", json!({"acked": 1, "failed": 1})).await;

    fleet.put("staged", "mode", "old").await;
    accepting.subscribe("staged", 0).await;
    fleet.status_becomes("staged", json!({"pending": 1})).await;
    let rollout = json!({"waves": ["env=canary", "50%", "100%"], "bake": "1d", "timeout": "1d"});
    fleet.publish("staged", json!({"changes": [{"key": "mode", "value": "new"}], "rollout": rollout})).await;

    api.post_bytes("/v1/channels/purge/messages?ttl=3650d", "/index.html").await.expect(201);
    fleet.put("gone", "key", "value").await;
    api.delete("/v1/channels/gone").await.expect(201);
    fleet.put("flags", "dark", "on").await;
    fleet.cli(&["rollout", "policy", "flags", "--rollout", "10%,100%"]).await.ok();
    let token = api.post("/v1/tokens", &json!({"role": "viewer", "ttl": "never"})).await.expect(201).json();
    api.delete(&format!("/v1/tokens/{}", token["id"].as_str().unwrap())).await.expect(200);
    fleet.cli(&["keys", "rotate"]).await.ok();
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Files,
    /// The store has been through `deltafan restore`, which pauses rollouts and skips numbers.
    Backup,
}

/// Starts a center on `data`, and finds there everything that [`fill`] made.
async fn assert_filled(fleet: &mut Fleet, data: &str, flags: &[&str], source: Source) {
    fleet.center = Server::center(&fleet.dir().join(data), &[&REMEMBER, flags].concat(), None).await;
    fleet.center.ready().await;
    fleet.admin_token = fs::read_to_string(fleet.admin_token_file()).unwrap().trim().to_owned();
    let api = fleet.api();
    let is_restored = source == Source::Backup;

    assert_eq!(api.get("/v1/channels/waf/keys/规则/b").await.body, [0, 0xff]);
    assert_eq!(api.get("/v1/channels/waf/versions").await.json()["versions"][1]["message"], "a note");
    let repeated =
        api.with_header("idempotency-key", "once").put("/v1/channels/waf/keys/rule", "second").await;
    assert_eq!(repeated.expect(201).json()["version"], 2);
    let edges = json!([
        {"edge": "edge-1", "state": "acked", "region": "r0", "labels": {"env": "canary"}},
        {"edge": "edge-2", "state": "failed", "reason": "a reason"},
    ]);
    api.get_until("/v1/channels/waf/edges", json!({ "edges": edges })).await;
    fleet.cli(&["rollback", "waf"]).await.ok();
    assert_eq!(value(fleet, "waf", "rule").await.unwrap(), "first");

    let state = if is_restored { "paused" } else { "running" };
    api.get_until("/v1/channels/staged/rollout", json!({"version": 2, "state": state, "wave": 0})).await;
    fleet.cli(&["rollout", "abort", "staged"]).await.ok();
    assert_eq!(value(fleet, "staged", "mode").await.unwrap(), "old");

    let number =
        api.post_bytes("/v1/channels/purge/messages", "next").await.json()["number"].as_u64().unwrap();
    let version = fleet.put("gone", "key", "again").await;
    if is_restored {
        assert!(number.min(version) > 1_000_000_000);
    } else {
        assert_eq!([number, version], [2, 3]);
    }
    fleet.cli(&["rollout", "policy", "flags"]).await.ok().says("10%");
    assert!(api.get("/v1/tokens?role=viewer").await.json()["tokens"][0]["revoked_at"].is_string());
    assert_eq!(api.get("/v1/keys").await.json()["keys"].as_array().unwrap().len(), 2);
}

fn copy_files(from: &Path, to: &Path, names: &[&str]) {
    write_tree(to, &names.iter().map(|name| (*name, fs::read(from.join(name)).unwrap())).collect::<Vec<_>>());
}

async fn postgres_format(postgres: &Postgres) -> u32 {
    let row = postgres.client().await.query_one("SELECT format FROM deltafan_store", &[]).await.unwrap();
    row.get::<_, i32>(0) as u32
}

/// Opens each of the three forms of a store that `dir` holds, which must leave it in the newest format.
async fn assert_opens(dir: &Path) {
    let (mut fleet, postgres) = (Fleet::start(0).await, Postgres::start().await);
    copy_files(dir, &fleet.dir().join("sqlite"), &SQLITE_FILES);
    assert_filled(&mut fleet, "sqlite", &[], Source::Files).await;

    fleet.cli(&["restore", dir.join("backup").to_str().unwrap(), "--data", "restored"]).await.ok();
    assert_filled(&mut fleet, "restored", &[], Source::Backup).await;

    postgres
        .client()
        .await
        .batch_execute(&fs::read_to_string(dir.join("postgres.sql")).unwrap())
        .await
        .unwrap();
    let keys = fleet.path("sqlite/keys");
    assert_filled(&mut fleet, "postgres", &["--store", &postgres.url(), "--keys", &keys], Source::Files)
        .await;

    assert_eq!(postgres_format(&postgres).await, FORMAT);
    for file in ["sqlite/store", "sqlite/ledger", "restored/store", "restored/ledger"] {
        let file = rusqlite::Connection::open(fleet.path(&format!("{file}.sqlite"))).unwrap();
        let format: u32 = file.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap();
        assert_eq!(format, FORMAT);
    }
}

#[tokio::test]
async fn store_of_every_released_format_opens() {
    for format in 1..=FORMAT {
        assert_opens(&fixture_dir(format)).await;
    }
}

#[tokio::test]
async fn store_written_now_has_the_newest_fixtures_format_and_opens_as_it_does() {
    let (mut fleet, postgres) =
        (Fleet::builder().center_flags(&REMEMBER).start(1).await, Postgres::start().await);
    fill(&fleet).await;
    fleet.relays[0].kill();
    // The ledger is written behind, and a clean stop is what makes sure of it.
    assert!(fleet.center.terminate().await.success());
    let written = fleet.dir().join("written");
    copy_files(fleet.center.data_dir(), &written, &SQLITE_FILES);
    fleet.center.restart().await;
    fleet.cli(&["backup", "written/backup"]).await.ok();
    copy_files(&written, &fleet.dir().join("moved"), &SQLITE_FILES);
    fleet.cli(&["store", "move", "--data", "moved", "--to", &postgres.url()]).await.ok();
    fs::write(written.join("postgres.sql"), postgres.dump()).unwrap();

    assert_eq!(postgres_format(&postgres).await, FORMAT, "a new format needs a new fixture");
    assert_opens(&written).await;
    if std::env::var_os("WRITE_FIXTURE").is_some() {
        copy_files(
            &written,
            &fixture_dir(FORMAT),
            &[&SQLITE_FILES[..], &["backup", "postgres.sql"]].concat(),
        );
    }
}

#[tokio::test]
async fn newer_store_or_backup_is_refused_and_left_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name: &str| dir.path().join(name).to_str().unwrap().to_owned();
    copy_files(&fixture_dir(FORMAT), dir.path(), &[&SQLITE_FILES[..], &["backup"]].concat());
    let newer = format!("format {}, which is newer than this release", FORMAT + 1);

    rusqlite::Connection::open(path("store.sqlite"))
        .unwrap()
        .pragma_update(None, "user_version", FORMAT + 1)
        .unwrap();
    let before = fs::read(path("store.sqlite")).unwrap();
    let flags = ["--data", &path(""), "--http", "127.0.0.1:0", "--quic", "127.0.0.1:0"];
    Run::of(command(CENTER, &flags)).await.exits(1).says(&newer);
    assert!(fs::read(path("store.sqlite")).unwrap() == before);

    let mut backup = fs::read(path("backup")).unwrap();
    backup["deltafan backup\n".len()..][..4].copy_from_slice(&(FORMAT + 1).to_be_bytes());
    fs::write(path("backup"), backup).unwrap();
    Run::of(command(DELTAFAN, &["restore", &path("backup"), "--data", &path("restored")]))
        .await
        .exits(1)
        .says(&newer);
}
