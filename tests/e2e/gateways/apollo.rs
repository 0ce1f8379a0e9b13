//! Apollo's protocol, request by request.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};

use super::*;

const OWN_CLUSTER: &str = "apollo.shop.eu.application";
const READ: &str = "/configs/shop/eu/application";
const READ_FILE: &str = "/configfiles/json/shop/eu/application";
const KEY_UPDATES: &str = "/v1/channels/access-keys.apollo/updates?since=0";

/// A client of the app `shop` in the cluster `eu`, with its secret.
struct Client(Http, String);

impl Client {
    /// Also gives the id of its token.
    async fn with_key(fleet: &Fleet) -> (Self, String) {
        let (token, id) = token_for(fleet, "apollo.shop.*").await;
        let version = fleet.put(ACCESS_KEYS, "shop", &token).await;
        let keeper = fleet.relay_api(0).with_token(&token_for(fleet, ACCESS_KEYS).await.0);
        keeper.get_until(KEY_UPDATES, json!({"version": version})).await;
        (Self(gateway(&fleet.relays[0], "--apollo"), token), id)
    }

    async fn get_at(&self, time: SystemTime, path: &str) -> Reply {
        let timestamp = time.duration_since(UNIX_EPOCH).unwrap().as_millis().to_string();
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, self.1.as_bytes());
        let signature = STANDARD.encode(hmac::sign(&key, format!("{timestamp}\n{path}").as_bytes()));
        let http = self.0.with_header("Authorization", &format!("Apollo shop:{signature}"));
        http.with_header("Timestamp", &timestamp).get(path).await
    }

    /// Asks again, as a client does, while the relay is fetching a channel.
    async fn get(&self, path: &str) -> Reply {
        let ask =
            async || Some(self.get_at(SystemTime::now(), path).await).filter(|reply| reply.status != 503);
        eventually_some("the relay has the channels", ask).await
    }

    async fn poll(&self, id: &Value) -> Reply {
        let listed =
            encode(&json!([{"namespaceName": "application.properties", "notificationId": id}]).to_string());
        self.get(&format!("/notifications/v2?appId=shop&cluster=eu&notifications={listed}")).await
    }

    /// Polls so that it is an edge, and then reads with this query.
    async fn read_as_edge(&self, query: &str) -> Value {
        self.next_id(&json!(-1)).await;
        self.get(&format!("{READ}?{query}")).await.expect(200).json()
    }

    async fn next_id(&self, id: &Value) -> Value {
        let mut notifications = self.poll(id).await.expect(200).json();
        assert_eq!(notifications[0]["namespaceName"], "application");
        notifications[0]["notificationId"].take()
    }
}

#[tokio::test]
async fn the_token_in_the_manual_reads_its_app_and_not_one_whose_name_begins_alike() {
    let manual = project_text("docs/guides/gateways.md");
    let recipe =
        manual.lines().filter_map(|line| line.strip_suffix(" > shop.token")).find(|it| it.contains("apollo"));
    let fleet = start().await;
    let arguments: Vec<_> = recipe.unwrap().split(' ').skip(1).map(|word| word.trim_matches('\'')).collect();
    let token = fleet.cli(&arguments).await.ok().stdout.trim().to_owned();
    let version = fleet.put(ACCESS_KEYS, "shop", &token).await;
    let keeper = fleet.relay_api(0).with_token(&token_for(&fleet, ACCESS_KEYS).await.0);
    keeper.get_until(KEY_UPDATES, json!({"version": version})).await;
    fleet.put(APOLLO, "discount", "10").await;
    fleet.put("apollo.shop.admin.default.application", "password", "hunter2").await;

    let client = Client(gateway(&fleet.relays[0], "--apollo"), token);
    let release = client.get("/configs/shop/default/application").await.expect(200).json();
    assert_eq!(release["configurations"], json!({"discount": "10"}));
    client.get("/configs/shop/admin/default.application").await.expect(403);
    let relay = fleet.relay_api(0).with_token(&client.1);
    relay.get("/v1/channels/apollo.shop.admin.default.application/updates?since=0").await.expect(403);
}

#[tokio::test]
async fn a_namespace_comes_in_each_form_from_the_first_cluster_that_has_it() {
    let fleet = start().await;
    let (client, _) = Client::with_key(&fleet).await;
    fleet.put(APOLLO, "a key", " 一:1\n").await;
    fleet.put("apollo.shop.rack.application", "a key", "rack").await;
    fleet.put("apollo.shop.default.db.yaml", "content", "size: 1\n").await;

    let release = client.get(READ).await.expect(200).json();
    assert_eq!(
        [&release["cluster"], &release["configurations"]],
        [&json!("default"), &json!({"a key": " 一:1\n"})]
    );
    client.get(&format!("{READ}?releaseKey={}", release["releaseKey"].as_str().unwrap())).await.expect(304);
    for (path, expected) in [
        ("/configfiles/json/shop/eu/application?dataCenter=rack", r#"{"a key":"rack"}"#),
        ("/configfiles/shop/eu/application.properties", "a\\ key=\\ 一\\:1\\n\n"),
        ("/configfiles/raw/shop/eu/db.yaml", "size: 1\n"),
    ] {
        assert_eq!(client.get(path).await.expect(200).text(), expected);
    }
    client.get("/configs/shop/eu/nothing").await.expect(404);
    refused(client.get("/configs/shop/eu/a%20b").await, 400, "not a valid channel name");
    refused(client.get("/openapi/v1/apps").await, 501, "deltafan put");
    let services = client.0.get("/services/config").await.expect(200).json();
    assert_eq!(
        services[0]["homepageUrl"],
        format!("http://{}/", fleet.relays[0].gateway_address("--apollo"))
    );
}

#[tokio::test]
async fn a_client_counts_once_it_sends_the_release_key_back_and_moves_to_a_new_cluster() {
    let fleet = start().await;
    let (client, _) = Client::with_key(&fleet).await;
    fleet.put(APOLLO, "a", "1").await;
    let read = async |key: &Value| {
        client.get(&format!("{READ}?label=blue&releaseKey={}", key.as_str().unwrap())).await
    };
    let id = client.next_id(&json!(-1)).await;
    let first = read(&json!("")).await.expect(200).json();
    read(&first["releaseKey"]).await.expect(304);
    fleet.status_becomes(APOLLO, json!({"acked": 1})).await;
    assert_eq!(edges(&fleet, APOLLO).await[0]["labels"]["label"], "blue");

    let (id, _) = tokio::join!(client.next_id(&id), fleet.put(OWN_CLUSTER, "a", "2"));
    let second = read(&first["releaseKey"]).await.expect(200).json();
    assert_eq!([&second["cluster"], &second["configurations"]["a"]], ["eu", "2"]);
    assert_ne!(client.next_id(&id).await, id, "it is asked to read once more");
    fleet.status_becomes(OWN_CLUSTER, json!({"acked": 0, "pending": 1})).await;
    read(&second["releaseKey"]).await.expect(304);
    fleet.status_becomes(OWN_CLUSTER, json!({"acked": 1})).await;
    client_leaves(&fleet, APOLLO).await;
    assert_eq!(
        online_count(&fleet, OWN_CLUSTER).await,
        1,
        "it has left one channel, and has not merely timed out"
    );
}

#[tokio::test]
async fn a_request_needs_a_fresh_signature_by_a_token_that_is_listed_and_not_revoked() {
    let fleet = start().await;
    let (client, id) = Client::with_key(&fleet).await;
    fleet.put(APOLLO, "a", "1").await;
    let read = async |client: &Client| client.get(READ).await;
    read(&client).await.expect(200);
    refused(client.0.get(READ).await, 401, "the secret of its access key");
    refused(read(&Client(client.0.clone(), fleet.edge_token.clone())).await, 401, ACCESS_KEYS);
    refused(client.get_at(SystemTime::now() - 2 * PATIENCE, READ).await, 401, "Timestamp");
    refused(client.get("/configs/bank/eu/application").await, 401, "no access key of this app");

    let last = client.next_id(&json!(-1)).await;
    client.get(READ_FILE).await.expect(200);
    let revoke = ["token", "revoke", &id];
    let (ended, _) = tokio::join!(client.poll(&last), fleet.cli(&revoke));
    refused(ended, 401, "revoked");
}

async fn change_settings(fleet: &Fleet, channel: &str, change: Value) -> Reply {
    let path = format!("/v1/channels/{channel}/settings");
    fleet.api().send(reqwest::Method::PATCH, &path, change.to_string()).await
}

#[tokio::test]
async fn access_keys_are_always_secret_and_only_for_a_token_that_names_their_channel() {
    let fleet = start().await;
    Client::with_key(&fleet).await;
    let everything = fleet.relay_api(0).with_token(&token_for(&fleet, "*").await.0);
    refused(everything.get(KEY_UPDATES).await, 403, "does not cover");
    for (channel, status) in [("*", 403), (ACCESS_KEYS, 200)] {
        let api = fleet.api().with_token(&fleet.token(&["--role", "publisher", "--channel", channel]).await);
        api.get(&format!("/v1/channels/{ACCESS_KEYS}/keys/shop")).await.expect(status);
        assert_eq!(api.get("/v1/channels").await.expect(200).text().contains(ACCESS_KEYS), status == 200);
    }
    refused(change_settings(&fleet, ACCESS_KEYS, json!({"public": true})).await, 409, "public and secret");
    refused(change_settings(&fleet, ACCESS_KEYS, json!({"secret": false})).await, 409, "always secret");
}

#[tokio::test]
async fn a_candidate_goes_only_to_a_process_that_has_the_label_of_its_wave() {
    let fleet = start().await;
    let (client, _) = Client::with_key(&fleet).await;
    fleet.put(APOLLO, "a", "stable").await;
    let value = async |query| client.read_as_edge(query).await["configurations"]["a"].take();
    let label_becomes = async |label: Value| {
        let has_it = async || edges(&fleet, APOLLO).await.iter().any(|it| it["labels"]["label"] == label);
        eventually("the edge has the label", has_it).await;
    };
    assert_eq!(value("label=canary").await, "stable");
    label_becomes(json!("canary")).await;
    let rollout = json!({"waves": ["label=canary", "100%"], "bake": "1h"});
    fleet.publish(APOLLO, json!({"changes": [{"key": "a", "value": "trial"}], "rollout": rollout})).await;
    eventually("the canary has the candidate", async || value("label=canary").await == "trial").await;

    assert_eq!(value("label=").await, "stable");
    label_becomes(Value::Null).await;
    // The edge is a canary again, and now keeps its labels for a while.
    eventually("the canary has the candidate", async || value("label=canary").await == "trial").await;
    assert_eq!([value("label=stable").await, value("label=").await], ["stable", "stable"]);
}

#[tokio::test]
async fn a_response_counts_by_itself_only_for_a_client_that_keeps_no_release_key() {
    let fleet = start().await;
    let (client, _) = Client::with_key(&fleet).await;
    fleet.put(APOLLO, "a", "1").await;
    // Only a client that has not been counted is given another id for the same content.
    let is_asked_again = async || client.next_id(&client.next_id(&json!(-1)).await).await;
    client.read_as_edge("releaseKey=-1").await;
    is_asked_again().await;
    client.read_as_edge("releaseKey=-1").await;
    fleet.status_becomes(APOLLO, json!({"version": 1, "acked": 1})).await;

    let id = client.next_id(&json!(-1)).await;
    tokio::join!(client.next_id(&id), fleet.put(APOLLO, "a", "2"));
    let foreign = "releaseKey=20260101120000-0123456789abcdef";
    client.read_as_edge(foreign).await;
    let release = client.read_as_edge(foreign).await;
    client.get(READ_FILE).await.expect(200);
    is_asked_again().await;
    fleet.status_becomes(APOLLO, json!({"version": 2, "acked": 0, "pending": 1})).await;
    client.get(&format!("{READ}?releaseKey={}", release["releaseKey"].as_str().unwrap())).await.expect(304);
    fleet.status_becomes(APOLLO, json!({"version": 2, "acked": 1})).await;
}

#[tokio::test]
async fn a_relay_without_its_center_calls_no_namespace_absent() {
    let mut fleet = start().await;
    let (client, _) = Client::with_key(&fleet).await;
    relay_has(&fleet, APOLLO, fleet.put(APOLLO, "a", "1").await).await;
    let (present, absent) = ("/configs/shop/default/application", "/configs/shop/default/nothing");
    client.get(absent).await.expect(404);

    fleet.relays[0].terminate().await;
    fleet.center.kill();
    fleet.relays[0].restart().await;
    let client = Client(gateway(&fleet.relays[0], "--apollo"), client.1);
    assert_eq!(client.get(present).await.expect(200).json()["configurations"]["a"], "1");
    client.get_at(SystemTime::now(), absent).await.expect(503);
}

#[tokio::test]
async fn a_public_namespace_is_served_without_an_access_key() {
    let fleet = start().await;
    fleet.put(APOLLO, "a", "public").await;
    fleet.put(OWN_CLUSTER, "a", "private").await;
    change_settings(&fleet, APOLLO, json!({"public": true})).await.expect(200);
    let stranger = gateway(&fleet.relays[0], "--apollo");
    let read = async || Some(stranger.get(READ).await).filter(|reply| reply.status == 200);
    assert_eq!(eventually_some("the channel is public", read).await.json()["configurations"]["a"], "public");
    refused(stranger.get("/configs/shop/eu/other").await, 401, "no public channel");
}
