use serde_json::json;

use super::{VERSIONS, newest_version, setting, with};
use crate::fleet::Fleet;

#[tokio::test]
async fn a_publish_answers_with_its_position_and_a_repeat_makes_no_version() {
    let fleet = Fleet::start(0).await;
    let body = json!({"changes": [
        {"key": "a", "value": "1"}, {"key": "规则/b", "base64": "AP8="}, {"key": "empty", "value": ""},
    ]});
    let digest = "2055be18d0cab5618e030be8a4e9f20fb2a7eaca25b6594a8a73dd176a68f7bb";
    for status in [201, 200] {
        let answer = fleet.api().post(VERSIONS, &body).await.expect(status).json();
        assert_eq!(
            [&answer["channel"], &answer["version"], &answer["digest"]],
            [&json!("waf"), &json!(1), &json!(digest)]
        );
    }
    fleet.api().get_until("/v1/channels/waf", json!({"version": 1, "digest": digest, "keys": 3})).await;
    assert_eq!(fleet.api().get("/v1/channels/waf/keys/规则/b").await.expect(200).body, [0, 255]);
    assert_eq!(fleet.api().get("/v1/channels/waf/keys/empty").await.expect(200).body, b"");
}

#[tokio::test]
async fn one_key_is_written_read_and_removed_as_raw_bytes() {
    let fleet = Fleet::start(0).await;
    let (api, value) = (fleet.api(), b"\xef\xbb\xbf a\r\n\x00\xff");
    let path = "/v1/channels/waf/keys/dir/a%20b%2Fc%3F+%25";
    api.put(path, *value).await.expect(201);
    api.put(path, *value).await.expect(200);
    assert_eq!(api.get(path).await.expect(200).body, value);
    assert_eq!(api.get("/v1/channels/waf/keys").await.json()["keys"][0]["key"], "dir/a b/c?+%");

    api.delete(&format!("{path}?if_version=7")).await.refused(409, "version_conflict");
    assert_eq!(api.delete(path).await.expect(201).json()["version"], 2);
    api.delete(path).await.expect(200);
    api.get(path).await.refused(404, "not_found");
    assert_eq!(api.get(&format!("{path}?version=1")).await.expect(200).body, value);
    api.get("/v1/channels/other").await.refused(404, "not_found");
}

#[tokio::test]
async fn a_browser_neither_runs_nor_caches_a_value() {
    let fleet = Fleet::start(0).await;
    fleet.put("waf", "page.html", "<script>alert(1)</script>").await;
    let reply = fleet.api().get("/v1/channels/waf/keys/page.html").await.expect(200);
    assert_eq!(reply.header("content-type"), Some("application/octet-stream"));
    assert_eq!(reply.header("x-content-type-options"), Some("nosniff"));
    assert!(reply.header("content-security-policy").unwrap().contains("sandbox"));
    assert_eq!(reply.header("cache-control"), Some("no-store"));
}

#[tokio::test]
async fn of_many_publishers_that_expect_one_version_exactly_one_wins() {
    let fleet = Fleet::start(0).await;
    fleet.publish("waf", with(setting(&[("k", "first")]), "if_version", 0)).await;
    let api = fleet.api();
    let race = (0..20).map(|n| with(setting(&[("k", &n.to_string())]), "if_version", 1));
    let replies =
        futures_util::future::join_all(race.map(async |body| api.post(VERSIONS, &body).await)).await;

    let winner = replies.iter().position(|reply| reply.status == 201).unwrap();
    assert_eq!(replies.iter().filter(|reply| reply.status == 409).count(), 19);
    assert_eq!(api.get("/v1/channels/waf/keys/k").await.text(), winner.to_string());
}

#[tokio::test]
async fn replacing_most_of_a_channel_needs_the_flag_that_allows_it() {
    let fleet = Fleet::start(0).await;
    fleet.publish("waf", setting(&[("a", "1"), ("b", "1"), ("c", "1"), ("d", "1")])).await;
    let keep_one = with(setting(&[("a", "1")]), "replace", true);
    assert!(fleet.api().post(VERSIONS, &keep_one).await.refused(409, "mass_delete").contains("allow"));
    assert_eq!(newest_version(&fleet).await, 1);

    fleet.publish("waf", with(setting(&[("a", "1"), ("b", "1")]), "replace", true)).await;
    fleet.publish("waf", json!({"changes": [], "replace": true, "allow_mass_delete": true})).await;
    fleet.api().get_until("/v1/channels/waf", json!({"version": 3, "keys": 0})).await;
}

#[tokio::test]
async fn history_names_the_token_and_a_repeated_rollback_goes_further_back() {
    let fleet = Fleet::start(0).await;
    let (_, token) = super::issue(&fleet, json!({"role": "publisher", "name": "deploy bot"})).await;
    let api = fleet.api().with_token(&token);
    for value in ["one\n", "two\n", "three\n"] {
        api.post(VERSIONS, &with(setting(&[("k", value)]), "message", "tune")).await.expect(201);
    }
    let newest = api.get(&format!("{VERSIONS}?limit=1")).await.json();
    assert_eq!([&newest["versions"][0]["author"], &newest["versions"][0]["message"]], ["deploy bot", "tune"]);
    let diff = api.get("/v1/channels/waf/diff?from=1&to=3").await.json();
    assert!(diff["keys"][0]["text"].as_str().unwrap().contains("-one\n+three\n"), "{diff}");

    for value in ["two\n", "one\n"] {
        api.post_bytes("/v1/channels/waf/rollback", "").await.expect(201);
        assert_eq!(api.get("/v1/channels/waf/keys/k").await.text(), value);
    }
    api.post_bytes("/v1/channels/waf/rollback", "").await.refused(409, "nothing_to_roll_back");
}
