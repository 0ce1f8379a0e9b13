use deltafan_core::{Position, UpdateKey};
use deltafan_server::token::Claims;
use serde_json::{Value, json};

use super::issue;
use crate::fleet::{Fleet, Http, WebSocket};

/// Whether the key in `token` checks the update's signature.
fn checks(token: &str, update: &Value) -> bool {
    let key: UpdateKey = Claims::unverified(token).unwrap().update_key;
    let position: Position =
        serde_json::from_value(json!({"version": update["version"], "digest": update["digest"]})).unwrap();
    key.verifies(&"waf".parse().unwrap(), &position, &serde_json::from_value(update["sig"].clone()).unwrap())
}

async fn follow(fleet: &Fleet, token: &str, edge: &str) -> WebSocket {
    let mut socket = fleet.relay_api(0).with_token(token).websocket(&format!("edge={edge}")).await;
    socket.subscribe("waf", 0).await;
    socket
}

/// Rotates, and waits until the relay knows the new key.
async fn rotate(fleet: &Fleet) {
    fleet.api().post_bytes("/v1/keys/rotate", "").await.expect(200);
    fleet.relays[0].http().get_until("/v1/keys", fleet.center.http().get("/v1/keys").await.json()).await;
}

async fn live_tokens(admin: &Http) -> Vec<u64> {
    let answer = admin.get("/v1/keys/generations").await.expect(200).json();
    answer["generations"].as_array().unwrap().iter().map(|key| key["live_tokens"].as_u64().unwrap()).collect()
}

#[tokio::test]
async fn after_a_rotation_old_and_new_tokens_each_get_a_signature_that_they_can_check() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "k", "1").await;
    let mut old = follow(&fleet, &fleet.edge_token, "old").await;
    old.update_to(1).await;
    rotate(&fleet).await;

    let (_, new_token) = issue(&fleet, json!({"role": "edge", "channels": ["waf"]})).await;
    let mut new = follow(&fleet, &new_token, "new").await;
    let from_before = new.update_to(1).await;
    assert!(checks(&new_token, &from_before) && !checks(&fleet.edge_token, &from_before));

    fleet.center.restart().await;
    fleet.put("waf", "k", "2").await;
    assert!(checks(&fleet.edge_token, &old.update_to(2).await));
    assert!(checks(&new_token, &new.update_to(2).await));
}

#[tokio::test]
async fn a_key_retires_once_its_tokens_are_renewed_or_revoked() {
    let fleet = Fleet::start(1).await;
    let (_, device) = issue(&fleet, json!({"role": "edge", "edge": "d1", "channels": ["waf"]})).await;
    let older = fleet.api().get("/v1/tokens").await.json()["tokens"].take();
    rotate(&fleet).await;
    let admin = fleet.api().with_token(&issue(&fleet, json!({"role": "admin"})).await.1);
    admin.post_bytes("/v1/keys/retire", "").await.refused(409, "key_in_use");

    let before = live_tokens(&admin).await[0];
    let renew =
        async |token: &str| fleet.relay_api(0).with_token(token).post_bytes("/v1/token", "").await.json();
    let device = renew(&device).await["token"].as_str().unwrap().to_owned();
    renew(&fleet.edge_token).await;
    assert_eq!(live_tokens(&admin).await[0], before - 1, "others may still hold the shared token");

    fleet.file("relay.token", issue(&fleet, json!({"role": "relay"})).await.1);
    let mut edge = follow(&fleet, &device, "d1").await;
    let unbound = older.as_array().unwrap().iter().filter(|token| token["edge"].is_null());
    let ids: Value = unbound.map(|token| token["id"].clone()).collect();
    admin.post("/v1/revocations", &json!({"ids": ids})).await.expect(204);
    admin.post_bytes("/v1/keys/retire", "").await.expect(200);

    assert_eq!(live_tokens(&admin).await.len(), 1);
    admin.put("/v1/channels/waf/keys/k", "1").await.expect(201);
    assert!(checks(&device, &edge.update_to(1).await));
}

#[tokio::test]
async fn retiring_by_force_ends_every_token_of_a_leaked_key() {
    let mut fleet = Fleet::start(0).await;
    fleet.api().post_bytes("/v1/keys/rotate", "").await.expect(200);
    let retire = "/v1/keys/retire";
    fleet.api().post(retire, &json!({"force": true})).await.refused(409, "conflict");
    let admin = fleet.api().with_token(&issue(&fleet, json!({"role": "admin"})).await.1);
    admin.post(retire, &json!({"force": true})).await.expect(200);

    fleet.center.restart().await;
    fleet.api().get("/v1/whoami").await.refused(401, "unauthorized");
    admin.get("/v1/whoami").await.expect(200);
}
