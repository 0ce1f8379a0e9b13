//! `token`, `keys` and `init`.

use crate::fleet::{DELTAFAN, Fleet, Run, Server, command, read_tree};

#[tokio::test]
async fn created_token_is_printed_alone_and_works_until_revoked() {
    let fleet = Fleet::start(0).await;
    let created = fleet
        .cli(&["token", "create", "--role", "publisher", "--name", "ci", "--channel", "waf*"])
        .await
        .ok();
    assert_eq!((created.stdout.split_whitespace().count(), created.stderr.as_str()), (1, ""));
    let file = fleet.file("ci.token", &created.stdout);
    let put = async |channel| fleet.cli(&["put", channel, "k", "v", "--token-file", &file]).await;
    put("waf.eu").await.ok();
    put("flags").await.exits(1).says("flags");
    assert_eq!(fleet.cli(&["history", "waf.eu", "--json"]).await.json()["versions"][0]["author"], "ci");

    let listed = fleet.cli(&["token", "list", "--role", "publisher"]).await.ok();
    let id = listed.stdout.lines().nth(1).unwrap().split(' ').next().unwrap();
    fleet.cli(&["token", "revoke", id]).await.ok();
    put("waf.us").await.exits(1).says("revoked");
    fleet.cli(&["token", "list"]).await.ok().says("revoked");
}

#[tokio::test]
async fn unlisted_token_id_is_revoked_only_by_force() {
    let fleet = Fleet::start(0).await;
    let issued = fleet.cli(&["token", "create", "--role", "viewer", "--json"]).await.ok().json();
    let id = issued["id"].as_str().unwrap();
    let unlisted: String = id.chars().rev().collect();
    fleet.cli(&["token", "revoke", &unlisted]).await.exits(1);
    fleet.cli(&["token", "revoke", "--force", &unlisted]).await.ok();
    fleet.cli(&["token", "revoke", "--force", id]).await.ok();
    let viewer = fleet.center.http().with_token(issued["token"].as_str().unwrap());
    viewer.get("/v1/relays").await.refused(401, "token_revoked");
}

#[tokio::test]
async fn bulk_tokens_are_each_bound_to_their_edge() {
    let fleet = Fleet::start(1).await;
    let create = async |ids: &str| {
        let flags =
            ["--channel", "device.{edge}", "--label", "model=x1", "--ttl", "never", "--edges-file", "-"];
        let create = fleet.command(&[&["token", "create", "--role", "edge"], &flags[..]].concat());
        Run::with_stdin(create, ids.as_bytes()).await
    };
    create("pump-1\nnot an id\n").await.exits(1).says("line 2");
    create("pump-1\npump-1\n").await.exits(1).says("repeats");

    let run = create("\u{feff}pump-1\r\n\r\n pump-2 \r\n").await.ok();
    let rows: Vec<_> = run.stdout.lines().map(|line| line.split_once('\t').unwrap()).collect();
    assert_eq!(rows.iter().map(|row| row.0).collect::<Vec<_>>(), ["pump-1", "pump-2"]);
    let as_pump_2 = fleet.relays[0].http().with_token(rows[1].1);
    as_pump_2.get("/v1/channels/device.pump-1/updates?since=0").await.expect(403);
    fleet.put("device.pump-2", "k", "v").await;
    as_pump_2
        .get("/v1/channels/device.pump-2/updates?since=0&wait=30&edge=pump-2&labels=model=fake")
        .await
        .expect(200);
    fleet.api().get_until("/v1/edges/pump-2", serde_json::json!({"labels": {"model": "x1"}})).await;
}

#[tokio::test]
async fn key_that_live_tokens_need_is_retired_only_by_force() {
    let fleet = Fleet::start(0).await;
    assert_eq!(fleet.cli(&["keys", "rotate", "--json"]).await.ok().json()["generations"][1]["generation"], 1);
    let admin = fleet.file("new.token", fleet.token(&["--role", "admin"]).await);
    fleet.cli(&["keys", "retire", "--token-file", &admin]).await.exits(1).says("--force");
    let left = fleet.cli(&["keys", "retire", "--force", "--json", "--token-file", &admin]).await.ok().json();
    assert_eq!(left["generations"].as_array().unwrap().len(), 1);
    fleet.cli(&["keys", "list"]).await.exits(1);
}

#[tokio::test]
async fn keys_and_tokens_from_init_start_a_fleet_and_are_never_overwritten() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name| dir.path().join(name).to_str().unwrap().to_owned();
    let init = async || Run::of(command(DELTAFAN, &["init", "--keys", &path("keys")])).await;
    init().await.ok().says("relay.token");
    let before = read_tree(path("keys"));
    init().await.exits(1);
    assert_eq!(read_tree(path("keys")), before);

    let center = Server::center(&dir.path().join("center"), &["--keys", &path("keys")], None).await;
    let flags =
        ["--center", &center.quic_address(), "--region", "eu", "--token-file", &path("keys/relay.token")];
    let relay = Server::relay(&dir.path().join("relay"), &flags, None).await;
    relay.ready().await;
    let relays =
        command(DELTAFAN, &["relays", "--url", &center.url(), "--token-file", &path("keys/admin.token")]);
    Run::of(relays).await.ok().says("connected");
}
