//! Relays whose tokens cover only some channels.

use serde_json::json;

use super::{error, id_of, relay_token};
use crate::fleet::*;

#[tokio::test]
async fn a_limit_holds_on_every_path_and_binds_the_relays_below() {
    let mut fleet = Fleet::start(0).await;
    for channel in ["shop.lyon", "shop.nice", "secret", "flags"] {
        fleet.put(channel, "k", "1").await;
    }
    fleet.cli(&["channels", "set", "flags", "--public"]).await.ok();
    let shops = relay_token(&fleet, "shops.token", &["shop.*"]).await;
    let lyon = relay_token(&fleet, "lyon.token", &["*.lyon", "secret"]).await;
    fleet.add_below(&[None], &["--token-file", &shops, "--warm", "*"]).await;
    fleet.add_below(&[Some(0)], &["--warm", "*"]).await;
    fleet.add_below(&[Some(1)], &["--token-file", &lyon, "--warm", "*"]).await;

    for (relay, held, refused) in
        [(0, 2.0, "secret"), (1, 2.0, "secret"), (2, 1.0, "secret"), (2, 1.0, "shop.nice")]
    {
        fleet.subscribed(relay, "edge-1", "shop.lyon").await.update_to(1).await;
        let refusal = error(&mut fleet.subscribed(relay, "edge-2", refused).await, "unavailable").await;
        assert!(refusal["message"].as_str().unwrap().contains("is limited to"), "{refusal}");
        for path in ["updates", "cursor?edge=e", "snapshot"] {
            let reply = fleet.relay_api(relay).get(&format!("/v1/channels/{refused}/{path}")).await;
            assert!(reply.refused(503, "unavailable").contains("shop.*"));
        }
        fleet.relay_api(relay).get("/v1/channels/flags/snapshot").await.refused(503, "unavailable");
        fleet.relays[relay].metric_becomes("deltafan_relay_channels", held).await;
    }
}

#[tokio::test]
async fn a_site_that_moves_below_a_limited_parent_gives_up_what_that_may_not_hold() {
    let mut fleet = Fleet::start(0).await;
    let shops = relay_token(&fleet, "shops.token", &["shop.*"]).await;
    fleet.add_below(&[None], &[]).await;
    fleet.add_below(&[None], &["--token-file", &shops]).await;
    let site = fleet.add_below(&[Some(0), Some(1)], &[]).await;
    let mut edge = fleet.subscribed(site, "edge-1", "secret").await;
    edge.update_to(fleet.put("secret", "k", "1").await).await;

    fleet.relays[0].kill();
    error(&mut edge, "unavailable").await;
    fleet.relays[site].metric_becomes("deltafan_relay_channels", 0.0).await;
    fleet.relays[0].restart().await;
    let updates = "/v1/channels/secret/updates?since=0";
    fleet.relay_api(site).get_until(updates, json!({"version": 1})).await;
}

#[tokio::test]
async fn revoking_a_sites_token_ends_its_link_and_those_below_it_but_not_its_parents() {
    let mut fleet = Fleet::chain(1).await;
    let token = relay_token(&fleet, "site.token", &[]).await;
    fleet.add_below(&[Some(0)], &["--token-file", &token]).await;
    fleet.add_below(&[Some(1)], &[]).await;
    fleet.cli(&["token", "revoke", &id_of(&std::fs::read_to_string(token).unwrap())]).await.ok();
    fleet.relays[1].logs("the token was revoked").await;
    fleet.center.metric_becomes("deltafan_center_relay_up", 1.0).await;
    fleet.relays[0].metric_becomes("deltafan_relay_children", 0.0).await;
    fleet.hangs_from(0, None).await;
}

#[tokio::test]
async fn a_limited_token_cannot_take_the_name_of_a_wider_relay_but_the_reverse_works() {
    let mut fleet = Fleet::chain(1).await;
    let shops = relay_token(&fleet, "shops.token", &["shop.*"]).await;
    let mut edge = fleet.subscribed(0, "edge-1", "secret").await;
    let site = fleet.add_below(&[None], &["--token-file", &shops]).await;
    fleet.relays[site].kill();

    let center = fleet.link_address(None);
    let impostor = fleet.add_relay_via(&center, "x", &["--token-file", &shops, "--name", "relay-0"]).await;
    fleet.relays[impostor].logs("belongs to a relay that may hold more channels").await;
    edge.update_to(fleet.put("secret", "k", "1").await).await;
    assert_eq!(fleet.listed_relay(0).await["region"], "r0");

    fleet.add_relay_via(&center, "y", &["--name", "relay-1"]).await;
    eventually("the name is taken", async || fleet.listed_relay(site).await["region"] == "y").await;
}

#[tokio::test]
async fn a_site_below_a_full_parent_shows_as_behind_and_catches_up_once_there_is_room() {
    let mut fleet = Fleet::chain(1).await;
    fleet.add_below(&[None], &["--max-channels", "1"]).await;
    let other = fleet.subscribed(1, "edge-2", "unpublished").await;
    fleet.relays[1].metric_becomes("deltafan_relay_channels", 1.0).await;
    let site = fleet.add_below(&[Some(0), Some(1)], &[]).await;
    let mut edge = fleet.subscribed(site, "edge-1", "waf").await;
    edge.update_to(fleet.put("waf", "k", "1").await).await;

    fleet.relays[0].kill();
    fleet.hangs_from(site, Some(1)).await;
    let version = fleet.put("waf", "k", "2").await;
    eventually("the site lags", async || fleet.listed_relay(site).await["lag_seconds"].as_f64() > Some(0.0))
        .await;
    drop(other);
    edge.update_to(version).await;
}
