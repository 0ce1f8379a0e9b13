//! Nacos's HTTP protocol, request by request.

use super::*;

const MD5_OF_1: &str = "c4ca4238a0b923820dcc509a6f75849b";
const MD5_OF_2: &str = "c81e728d9d4c2f636f067f89cc14862c";

/// A client instance that has logged in, or with an empty token, one without a credential.
struct Client(Http, String);

impl Client {
    async fn log_in(relay: &Server, token: &str) -> Self {
        let http = gateway(relay, "--nacos");
        let reply =
            http.post_bytes("/nacos/v3/auth/user/login?username=shop", format!("password={token}")).await;
        Self(http, reply.expect(200).json()["accessToken"].as_str().unwrap().to_owned())
    }

    async fn read(&self, query: &str) -> Reply {
        self.0.get(&format!("/nacos/v1/cs/configs?accessToken={}&{query}", self.1)).await
    }

    /// Asks again, as a client does, while the relay is fetching the channel.
    async fn listen(&self, md5: &str, wait_ms: u32) -> Reply {
        let ask = async || Some(self.poll(md5, wait_ms).await).filter(|reply| reply.status != 503);
        eventually_some("the relay has the channel", ask).await
    }

    /// Lists the MD5 of the data id `a`, and waits up to `wait_ms` for another.
    async fn poll(&self, md5: &str, wait_ms: u32) -> Reply {
        let form = format!("Listening-Configs={}", encode(&format!("a\u{2}DEFAULT_GROUP\u{2}{md5}\u{1}")));
        let path = format!("/nacos/v1/cs/configs/listener?accessToken={}", self.1);
        self.0.with_header("Long-Pulling-Timeout", &wait_ms.to_string()).post_bytes(&path, form).await
    }
}

#[tokio::test]
async fn a_version_counts_only_once_the_client_lists_its_md5() {
    let fleet = start().await;
    fleet.put(NACOS, "a", "1").await;
    let client = Client::log_in(&fleet.relays[0], &fleet.edge_token).await;
    let (changed, _) = tokio::join!(client.listen(MD5_OF_1, 60_000), async {
        fleet.status_becomes(NACOS, json!({"acked": 1})).await;
        fleet.put(NACOS, "a", "2").await
    });
    assert_eq!(changed.expect(200).text(), "a%02DEFAULT%5FGROUP%01");
    let read = client.read("dataId=a&group=DEFAULT_GROUP&tenant=public").await.expect(200);
    assert_eq!((read.text(), read.header("content-md5")), ("2".into(), Some(MD5_OF_2)));
    fleet.cli(&["status", NACOS, "--wait", "100", "--timeout", "1s"]).await.exits(3);
    assert_eq!(client.listen(MD5_OF_2, 0).await.expect(200).text(), "");
    fleet.status_becomes(NACOS, json!({"version": 2, "total": 1, "acked": 1})).await;
}

#[tokio::test]
async fn a_value_that_is_not_text_fails_its_version_and_the_client_keeps_its_copy() {
    let fleet = start().await;
    fleet.put_bytes(NACOS, "a", &[0xff]).await;
    let client = Client::log_in(&fleet.relays[0], &fleet.edge_token).await;
    relay_has(&fleet, NACOS, 1).await;
    assert_eq!(client.listen(MD5_OF_1, 0).await.expect(200).text(), "");
    refused(client.read("dataId=a").await, 422, "a is not UTF-8 text");
    fleet.status_becomes(NACOS, json!({"failed": 1})).await;
    fleet.cli(&["status", NACOS]).await.says("a is not UTF-8 text, so Nacos cannot carry it");
}

#[tokio::test]
async fn only_a_public_channel_is_served_without_a_token_that_covers_it() {
    let fleet = start().await;
    fleet.put(NACOS, "a", "1").await;
    relay_has(&fleet, NACOS, 1).await;
    let (relay, (token, id)) = (&fleet.relays[0], token_for(&fleet, "nacos.public.*").await);
    let (client, stranger) =
        (Client::log_in(relay, &token).await, Client(gateway(relay, "--nacos"), String::new()));
    refused(stranger.read("dataId=a").await, 403, "an edge token as its password");
    refused(stranger.listen("", 0).await, 403, "an edge token as its password");
    refused(
        client.read("dataId=a&tenant=prod").await,
        403,
        "does not cover the channel nacos.prod.DEFAULT_GROUP",
    );
    for (password, cause) in [("nacos", "malformed"), (&fleet.admin_token, "the role edge")] {
        refused(
            stranger.0.post_bytes("/nacos/v1/auth/login", format!("password={password}")).await,
            403,
            cause,
        );
    }

    let (ended, _) = tokio::join!(client.listen(MD5_OF_1, 60_000), async {
        fleet.status_becomes(NACOS, json!({"acked": 1})).await;
        fleet.cli(&["token", "revoke", &id]).await.ok()
    });
    refused(ended, 403, "revoked");
    refused(client.read("dataId=a").await, 403, "revoked");

    let public = json!({"public": true}).to_string();
    fleet
        .api()
        .send(reqwest::Method::PATCH, &format!("/v1/channels/{NACOS}/settings"), public)
        .await
        .expect(200);
    eventually("the channel is public", async || stranger.read("dataId=a").await.text() == "1").await;
    assert_eq!(stranger.listen(MD5_OF_2, 0).await.expect(200).text(), "a%02DEFAULT%5FGROUP%01");
}

#[tokio::test]
async fn bad_names_and_other_calls_get_their_causes_and_never_a_404() {
    let fleet =
        Fleet::builder().relay_flags(&GATEWAYS).relay_flags(&["--max-subscriptions", "1"]).start(1).await;
    let client = Client::log_in(&fleet.relays[0], &fleet.edge_token).await;
    refused(client.read("dataId=a&group=a/b").await, 400, "not a valid channel name");
    refused(client.read("dataId=a&tenant=a.b").await, 400, "no dot");
    refused(client.read("group=g").await, 400, "it is empty");
    refused(client.0.post_bytes("/nacos/v1/cs/configs", "dataId=a&content=1").await, 501, "deltafan put");
    refused(client.0.get("/nacos/v1/ns/instance/list").await, 501, "keep naming on a Nacos server");
    let path = format!("/nacos/v1/cs/configs/listener?accessToken={}", client.1);
    refused(client.0.post_bytes(&path, "Listening-Configs=a").await, 400, "must list");
    let two_groups = "Listening-Configs=a%02one%02%01a%02two%02%01";
    refused(client.0.post_bytes(&path, two_groups).await, 400, "--max-subscriptions");
}

#[tokio::test]
async fn a_relay_without_its_center_serves_what_it_has_and_calls_nothing_absent() {
    let mut fleet = start().await;
    fleet.put(NACOS, "a", "1").await;
    relay_has(&fleet, NACOS, 1).await;
    let client = Client::log_in(&fleet.relays[0], &fleet.edge_token).await;
    client.read("dataId=b").await.expect(404);

    // Its cache lacks `b`, which clients of other relays have by now.
    fleet.relays[0].terminate().await;
    fleet.put(NACOS, "b", "1").await;
    fleet.center.kill();
    fleet.relays[0].restart().await;
    let client = Client::log_in(&fleet.relays[0], &fleet.edge_token).await;
    assert_eq!(client.read("dataId=a").await.expect(200).text(), "1");
    refused(client.read("dataId=b").await, 503, "keep what you have");
    client.read("dataId=a&group=OTHER").await.expect(503);

    let fresh = fleet.add_relay_via(&fleet.center.quic_address(), "r1", &[]).await;
    let newcomer = Client(gateway(&fleet.relays[fresh], "--nacos"), client.1.clone());
    refused(newcomer.read("dataId=a").await, 503, "has not yet reached the center");
    newcomer.poll(MD5_OF_1, 0).await.expect(503);

    fleet.center.restart().await;
    eventually("the relay has caught up", async || {
        let status = client.read("dataId=b").await.status;
        assert_ne!(status, 404);
        status == 200
    })
    .await;
}

#[tokio::test]
async fn a_token_has_one_share_of_connections_for_all_listeners() {
    let flags = ["--max-connections-per-token", "1"];
    let fleet = Fleet::builder().relay_flags(&GATEWAYS).relay_flags(&flags).start(1).await;
    let _edge = fleet.websocket(0, "edge-1").await;
    let client = Client(gateway(&fleet.relays[0], "--nacos"), fleet.edge_token.clone());
    refused(client.read("dataId=a").await, 429, "--max-connections-per-token");
}
