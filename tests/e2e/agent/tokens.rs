//! Tokens that expire, are revoked, are replaced and are renewed.

use super::*;

async fn edge_token(fleet: &Fleet, ttl: &str) -> String {
    fleet.token(&["--role", "edge", "--channel", "conf", "--ttl", ttl]).await
}

#[tokio::test]
async fn revoked_agent_returns_with_the_new_token_in_its_file() {
    let (fleet, mut agent) = fleet_with_agent(&[]).await;
    fleet.cli(&["token", "revoke", &id(&fleet.edge_token)]).await.ok();
    agent.logs("(token_revoked)").await;
    fleet.put("conf", "a", "2").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

    fleet.file("edge.token", format!("\u{feff}{}\r\n\r\n", edge_token(&fleet, "1d").await));
    acked(&fleet, "conf", 2).await;
}

#[tokio::test]
async fn agent_whose_token_expired_unrenewed_returns_with_a_new_one() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let no_renewal =
        middlebox::Middlebox::before(&fleet.relays[0], middlebox::Mode::Blocking(&["/v1/token"])).await;
    fleet.file("edge.token", edge_token(&fleet, "4s").await);
    let mut agent = fleet.agent(&[], "edge", "conf", &["--relay", &no_renewal.url]);
    acked(&fleet, "conf", 1).await;
    agent.logs("(token_expired)").await;

    fleet.file("edge.token", edge_token(&fleet, "1d").await);
    acked(&fleet, "conf", fleet.put("conf", "a", "2").await).await;
}

#[tokio::test]
async fn renewed_token_outlives_the_original_a_restart_and_a_key_rotation() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let original = edge_token(&fleet, "6s").await;
    fleet.file("edge.token", &original);
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    fleet.cli(&["keys", "rotate"]).await.ok();

    let relay = fleet.relay_api(0).with_token(&original);
    eventually("the original expires", async || {
        relay.get("/v1/channels/conf/updates?since=1").await.status == 401
    })
    .await;
    agent.logs("renewed the token").await;
    agent.respawn();
    acked(&fleet, "conf", fleet.put("conf", "a", "2").await).await;
    assert!(!agent.log().contains("token_expired"));
}

#[tokio::test]
async fn unusable_settings_are_named_before_any_directory_is_made() {
    let fleet = Fleet::start(1).await;
    let (empty, words) = (fleet.file("empty", "\n"), fleet.file("words", "hello"));
    for (flags, cause) in [
        (["--token-file", &empty], "holds no token"),
        (["--token-file", &words], "not a deltafan token"),
        (["--token-file", "missing"], "missing: No such file"),
        (["--ca-file", &words], "no PEM certificate"),
        (["--relay", "localhost:7410"], "not a relay's base address"),
    ] {
        let mut agent = fleet.agent(&[0], "edge", "conf", &flags);
        assert_eq!(agent.exit().await.code(), Some(1));
        assert!(agent.log().contains(cause), "{}", agent.log());
        assert!(!std::fs::exists(fleet.path("edge")).unwrap());
    }
}

#[tokio::test]
async fn forbidden_channel_is_named_and_the_others_go_on() {
    let fleet = Fleet::start(1).await;
    fleet.file("edge.token", edge_token(&fleet, "1d").await);
    let mut agent =
        fleet.agent(&[0], "edge", "secret", &["--dir", "secret", "--channel", "conf", "--dir", "conf"]);
    agent.logs("the relay refused secret").await;
    acked(&fleet, "conf", fleet.put("conf", "a", "1").await).await;
}
