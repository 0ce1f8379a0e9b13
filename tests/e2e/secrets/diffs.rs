use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use crate::fleet::Fleet;

#[tokio::test]
async fn no_diff_shows_a_private_key() {
    let fleet = Fleet::start(0).await;
    for round in ["first", "second"] {
        let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
        fleet.file("tls/server.key", &key);
        fleet.file("tls/windows.pem", key.replace('\n', "\r\n"));
        fleet.file("tls/account.json", json!({"private_key": key}).to_string());
        fleet.file("tls/jwk.json", json!({"kty": "OKP", "d": round}).to_string());
        for padding in ["", "#", "##"] {
            let encoded = BASE64_STANDARD.encode(format!("{padding}{key}"));
            fleet.file(&format!("tls/secret-{}.yaml", padding.len()), format!("tls.key: {encoded}"));
        }
        fleet.file("tls/site.conf", format!("listen {round};"));

        let forecast = fleet.cli(&["push", "tls", "tls", "--dry-run", "--json"]).await.ok().json();
        fleet.cli(&["push", "tls", "tls"]).await.ok();
        let diff = fleet.cli(&["diff", "tls", "--json"]).await.ok().json();
        for keys in [&forecast["diff"]["keys"], &diff["keys"]].map(|keys| keys.as_array().unwrap()) {
            assert_eq!(keys.len(), 8);
            for key in keys {
                let is_key = key["key"] != "site.conf";
                assert!(key["hidden"] == is_key && key["text"].is_null() == is_key, "{key}");
            }
        }
    }
    fleet.cli(&["delete", "tls", "server.key"]).await.ok();
    assert!(!fleet.cli(&["diff", "tls"]).await.ok().says("hidden").stdout.contains("PRIVATE"));
}

#[tokio::test]
async fn a_secret_channel_shows_its_values_only_in_get() {
    let mut fleet = Fleet::start(1).await;
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    fleet.center.kill();
    fleet.center.restart().await;
    fleet.center.ready().await;
    let _agent = fleet.agent(&[0], "edge", "db", &[]);
    // The second round follows a deletion.
    for password in ["hunter2", "swordfish"] {
        let forecast = fleet.cli(&["put", "db", "password", password, "--dry-run"]).await.ok();
        fleet.cli(&["put", "db", "password", password]).await.ok();
        for shown in [forecast, fleet.cli(&["diff", "db"]).await.ok()] {
            assert!(!shown.says("hidden").stdout.contains(password));
        }
        assert_eq!(fleet.cli(&["get", "db", "password"]).await.ok().stdout, password);
        fleet.status_becomes("db", json!({"acked": 1})).await;
        fleet.cli(&["channels", "set", "db", "--public"]).await.exits(1).says("both public and secret");
        fleet.cli(&["channels", "delete", "db"]).await.ok();
    }
    let reads = fleet.api().get("/v1/events?type=secret.read").await.expect(200).json()["events"].take();
    assert_eq!(reads.as_array().unwrap().len(), 2, "{reads}");
    assert!(reads[0]["channel"] == "db" && reads[0]["details"] == json!({"key": "password"}), "{reads}");
    let publisher = fleet.center.http().with_token(&fleet.token(&["--role", "publisher"]).await);
    let change = publisher.send(reqwest::Method::PATCH, "/v1/channels/db/settings", r#"{"secret":false}"#);
    change.await.refused(403, "forbidden");
}
