use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::issue;
use crate::fleet::{Fleet, Http, eventually};

#[tokio::test]
async fn a_token_stops_working_when_it_expires() {
    let fleet = Fleet::start(0).await;
    let (_, token) = issue(&fleet, json!({"role": "viewer", "ttl": "1s"})).await;
    let viewer = fleet.api().with_token(&token);
    eventually("it expires", async || viewer.get("/v1/whoami").await.status != 200).await;
    viewer.get("/v1/whoami").await.refused(401, "token_expired");
}

async fn listed_ids(admin: &Http) -> BTreeSet<String> {
    let tokens = admin.get("/v1/tokens").await.expect(200).json()["tokens"].take();
    tokens.as_array().unwrap().iter().map(|token| token["id"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn the_record_of_an_expired_token_goes_and_makes_room_for_another() {
    let fleet =
        Fleet::builder().center_flags(&["--keep-expired-tokens", "1s", "--max-tokens", "20"]).start(0).await;
    let (api, lasting) = (fleet.api(), json!({"role": "viewer"}));
    let room = 20 - listed_ids(&api).await.len();
    let bulk = |count| json!({"tokens": vec![&lasting; count]});
    let message = api.post("/v1/tokens/bulk", &bulk(room + 1)).await.refused(409, "limit_reached");
    assert!(message.contains("--max-tokens"), "{message}");
    api.post("/v1/tokens/bulk", &bulk(room - 1)).await.expect(201);
    let before = listed_ids(&api).await;

    issue(&fleet, json!({"role": "viewer", "ttl": "1s"})).await;
    eventually("only its record is gone", async || listed_ids(&api).await == before).await;
    issue(&fleet, lasting.clone()).await;
    api.post("/v1/tokens", &lasting).await.refused(409, "limit_reached");
}

#[tokio::test]
async fn at_the_limit_of_revocations_a_listed_token_is_still_revoked_and_retiring_its_key_makes_room() {
    let flags = ["--keep-expired-tokens", "1s", "--max-revoked-tokens", "2"];
    let mut fleet = Fleet::builder().center_flags(&flags).start(0).await;
    let revoke = async |admin: &Http, ids: &[&str]| admin.post("/v1/revocations", &json!({"ids": ids})).await;
    revoke(&fleet.api(), &["lost-1", "lost-2"]).await.expect(204);
    fleet.center.restart().await;
    let message = revoke(&fleet.api(), &["lost-3"]).await.refused(409, "limit_reached");
    assert!(message.contains("--max-revoked-tokens"), "{message}");
    let (id, token) = issue(&fleet, json!({"role": "viewer"})).await;
    revoke(&fleet.api(), &[&id]).await.expect(204);
    fleet.api().with_token(&token).get("/v1/whoami").await.refused(401, "token_revoked");

    fleet.api().post_bytes("/v1/keys/rotate", "").await.expect(200);
    let (admin_id, admin) = issue(&fleet, json!({"role": "admin"})).await;
    let (newer_id, newer) = issue(&fleet, json!({"role": "viewer"})).await;
    let admin = fleet.api().with_token(&admin);
    revoke(&admin, &[&newer_id]).await.expect(204);
    admin.post("/v1/keys/retire", &json!({"force": true})).await.expect(200);
    let left = BTreeSet::from([admin_id, newer_id]);
    eventually("the older key's tokens are gone", async || listed_ids(&admin).await == left).await;
    revoke(&admin, &["lost-3"]).await.expect(204);
    fleet.api().with_token(&token).get("/v1/whoami").await.refused(401, "unauthorized");
    fleet.api().with_token(&newer).get("/v1/whoami").await.refused(401, "token_revoked");
}

#[tokio::test]
async fn a_token_that_would_not_do_what_it_seems_to_is_refused() {
    let fleet = Fleet::start(0).await;
    let labels = |count: usize| (0..count).map(|n| (format!("l{n}"), "v")).collect::<Value>();
    let many_channels: Value = (0..100).map(|n| format!("{n:0>100}")).collect();
    issue(&fleet, json!({"role": "edge", "channels": ["*"], "labels": labels(16)})).await;
    for (request, fault) in [
        (json!({"role": "edge"}), "--channel"),
        (json!({"role": "edge", "channels": ["device.{edge}"]}), "--edge"),
        (json!({"role": "edge", "channels": ["*"], "labels": labels(17)}), "16"),
        (json!({"role": "edge", "channels": many_channels}), "too long"),
        (json!({"role": "admin", "channels": ["waf"]}), "every channel"),
        (json!({"role": "viewer", "edge": "e1"}), "edge token"),
        (json!({"role": "viewer", "name": "a\nb"}), "name"),
        (json!({"role": "viewer", "ttl": "0s"}), "ttl"),
        (json!({"role": "viewer", "ttl": "9999y"}), "ttl"),
        (json!({"role": "root"}), "root"),
    ] {
        let message = fleet.api().post("/v1/tokens", &request).await.refused(400, "bad_request");
        assert!(message.contains(fault), "{request} got {message:?}");
    }
}

#[tokio::test]
async fn an_enrolment_token_whose_holder_could_choose_others_channels_is_refused() {
    let fleet = Fleet::start(0).await;
    let labels = json!({"site": "*", "tenant": "acme"});
    let request = |channels: &[&str]| json!({"role": "enroll", "channels": channels, "labels": labels});
    for (channels, fault) in [
        (&["{edge}"][..], "fixed prefix"),
        (&["{label.site}.config"], "fixed prefix"),
        (&["till.{edge}*"], "name each channel"),
        (&["*.{edge}"], "name each channel"),
        (&["till.{edge}", "till.{edge}.commands"], "a prefix of its own"),
        (&["till.commands.{edge}", "till.{edge}"], "a prefix of its own"),
    ] {
        let message = fleet.api().post("/v1/tokens", &request(channels)).await.refused(400, "bad_request");
        assert!(message.contains(fault), "{channels:?} got {message:?}");
    }
    for channels in [
        &["tills.*", "site.{label.site}", "till.{edge}", "commands.{edge}"][..],
        &["till.{edge}.config", "till.{edge}.commands"],
        &["{label.tenant}.{label.site}.{edge}"],
    ] {
        issue(&fleet, request(channels)).await;
    }
    issue(&fleet, json!({"role": "edge", "edge": "till-1", "channels": ["{edge}.*"]})).await;
}

#[tokio::test]
async fn tokens_in_bulk_are_made_together_or_not_at_all_and_listed_in_pages() {
    let fleet = Fleet::start(0).await;
    let device =
        |n| json!({"role": "edge", "edge": format!("d{n}"), "channels": ["device.{edge}"], "ttl": "never"});
    let spoilt = json!({"tokens": [device(0), {"role": "edge"}]});
    assert!(
        fleet.api().post("/v1/tokens/bulk", &spoilt).await.refused(400, "bad_request").contains("tokens[1]")
    );

    let request = json!({"tokens": (0..2000).map(device).collect::<Value>()});
    let issued = fleet.api().post("/v1/tokens/bulk", &request).await.expect(201).json();
    let last = fleet.api().with_token(issued["tokens"][1999]["token"].as_str().unwrap());
    last.get_until("/v1/whoami", json!({"edge": "d1999", "expires_at": null})).await;

    let (mut listed, mut after) = (Vec::new(), Some(String::new()));
    while let Some(id) = after {
        let page = fleet.api().get(&format!("/v1/tokens?role=edge&limit=700&after={id}")).await.json();
        listed.extend(
            page["tokens"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|row| row["edge"].as_str().map(str::to_owned)),
        );
        after = page["next"].as_str().map(str::to_owned);
    }
    assert_eq!([listed.len(), listed.iter().collect::<BTreeSet<_>>().len()], [2000, 2000]);
}

#[tokio::test]
async fn a_revocation_holds_at_once_and_after_a_crash() {
    let mut fleet = Fleet::start(0).await;
    let (id, token) = issue(&fleet, json!({"role": "viewer"})).await;
    let viewer = fleet.api().with_token(&token);
    viewer.get("/v1/channels").await.expect(200);
    fleet.api().delete("/v1/tokens/0123456789abcdef").await.refused(404, "not_found");
    let revoked = fleet.api().delete(&format!("/v1/tokens/{id}")).await.expect(200).json();
    assert!(revoked["revoked_at"].is_string());
    viewer.get("/v1/channels").await.refused(401, "token_revoked");

    fleet.center.restart().await;
    viewer.get("/v1/channels").await.refused(401, "token_revoked");
    assert_eq!(fleet.api().delete(&format!("/v1/tokens/{id}")).await.expect(200).json(), revoked);
}

#[tokio::test]
async fn a_token_that_the_store_has_lost_can_still_be_revoked() {
    let mut fleet = Fleet::start(0).await;
    fleet.center.kill();
    let older = crate::fleet::read_tree(fleet.center.data_dir());
    fleet.center.restart().await;
    let (id, token) = issue(&fleet, json!({"role": "viewer"})).await;
    fleet.center.kill();
    std::fs::remove_dir_all(fleet.center.data_dir()).unwrap();
    crate::fleet::write_tree(
        fleet.center.data_dir(),
        &older.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect::<Vec<_>>(),
    );
    fleet.center.restart().await;

    let viewer = fleet.api().with_token(&token);
    viewer.get("/v1/channels").await.expect(200);
    fleet.api().delete(&format!("/v1/tokens/{id}")).await.refused(404, "not_found");
    fleet.api().post("/v1/revocations", &json!({"ids": [id]})).await.expect(204);
    viewer.get("/v1/channels").await.refused(401, "token_revoked");
}

#[tokio::test]
async fn a_revocation_ends_live_connections_and_reaches_a_relay_that_was_away() {
    let mut fleet = Fleet::start(2).await;
    let (id, token) = issue(&fleet, json!({"role": "edge", "channels": ["waf"]})).await;
    let mut edge = fleet.relay_api(0).with_token(&token).websocket("edge=stolen").await;
    let mut bystander = fleet.subscribed(0, "honest", "waf").await;
    fleet.relays[1].kill();
    fleet.api().delete(&format!("/v1/tokens/{id}")).await.expect(200);

    assert_eq!(edge.next_of("error").await["code"], "token_revoked");
    assert_eq!(edge.closed().await, Some(4401));
    fleet.put("waf", "k", "1").await;
    bystander.update_to(1).await;

    fleet.relays[1].restart().await;
    let away = fleet.relay_api(1).with_token(&token);
    away.get_until("/v1/channels/waf/updates?since=0", json!({"error": {"code": "token_revoked"}})).await;
}

#[tokio::test]
async fn a_relay_whose_token_is_revoked_is_cut_off_and_told_why() {
    let mut fleet = Fleet::start(1).await;
    let token = std::fs::read_to_string(fleet.path("relay.token")).unwrap();
    let id = fleet.api().with_token(&token).get("/v1/whoami").await.json()["id"].take();
    fleet.api().delete(&format!("/v1/tokens/{}", id.as_str().unwrap())).await.expect(200);
    fleet.relays[0].logs("revoked").await;
    fleet.center.logs("refused a relay").await;
    fleet.api().get_until("/v1/relays", json!({"relays": [{"connected": false}]})).await;
}

#[tokio::test]
async fn a_renewed_token_keeps_its_id_and_scope_and_falls_with_the_original() {
    let fleet = Fleet::start(1).await;
    let request =
        json!({"role": "edge", "edge": "d1", "channels": ["waf"], "labels": {"site": "a"}, "ttl": "1h"});
    let (id, token) = issue(&fleet, request).await;
    let renew = async |token: &str| fleet.relay_api(0).with_token(token).post_bytes("/v1/token", "").await;
    let renewed = renew(&token).await.expect(200).json()["token"].as_str().unwrap().to_owned();
    let same = json!({"id": id, "edge": "d1", "channels": ["waf"], "labels": {"site": "a"}});
    assert!(fleet.api().with_token(&renewed).get_until("/v1/whoami", same).await["expires_at"].is_string());

    fleet.api().delete(&format!("/v1/tokens/{id}")).await.expect(200);
    renew(&renewed).await.refused(401, "token_revoked");
}

#[tokio::test]
async fn an_operator_who_has_revoked_every_admin_token_gets_another_by_a_flag() {
    let mut fleet = Fleet::start(0).await;
    let id = fleet.api().get("/v1/whoami").await.json()["id"].take();
    fleet.api().delete(&format!("/v1/tokens/{}", id.as_str().unwrap())).await.expect(200);
    fleet.center.flags.push("--new-admin-token".into());
    fleet.center.restart().await;

    fleet.api().get("/v1/tokens").await.refused(401, "token_revoked");
    let token = std::fs::read_to_string(fleet.admin_token_file()).unwrap();
    let admin = fleet.api().with_token(token.trim());
    admin.get("/v1/tokens").await.expect(200);
    assert!(admin.get("/v1/whoami").await.json()["expires_at"].is_null());
}
