//! Channels that validate their values, or enforce their rollout policy.

use serde_json::json;

use crate::fleet::{Fleet, Run};

/// `deltafan COMMAND` with `token`.
async fn run(fleet: &Fleet, token: &str, command: &str) -> Run {
    let mut command = fleet.command(&command.split_whitespace().collect::<Vec<_>>());
    command.env("DELTAFAN_TOKEN", token);
    Run::of(command).await
}

#[tokio::test]
async fn no_write_puts_a_broken_file_into_a_channel_that_validates() {
    let fleet = Fleet::start(0).await;
    let (api, admin) = (fleet.api(), async |command| run(&fleet, &fleet.admin_token, command).await);
    fleet.put("app", "a.json", "{\r\n  \"a\": }").await;
    admin("channels set app --validate")
        .await
        .exits(1)
        .says("\"a.json\" is not valid JSON at line 2, column 8");
    fleet.put("app", "a.json", "\u{feff}{}\r\n").await;
    admin("channels set app --validate").await.ok().says("validate:   yes");

    let body =
        json!({"changes": [{"key": "fine.txt", "value": "{"}, {"key": "b.toml", "value": "a = 1\na = 2"}]});
    for call in ["versions", "dry-run"] {
        let error =
            api.post(&format!("/v1/channels/app/{call}"), &body).await.expect(422).json()["error"].take();
        let fields = ["code", "key", "line", "column"].map(|field| &error[field]);
        assert_eq!(json!(fields), json!(["invalid_value", "b.toml", 2, 1]));
    }
    admin("rollback app").await.exits(1).says("not valid JSON");

    let large = "- item\n".repeat(20_000);
    let refusal = api.put("/v1/channels/app/keys/c.yml", format!("{large}a: b")).await;
    assert!(refusal.refused(422, "invalid_value").contains("line 20001"));
    fleet.file("dir/c.yml", format!("{large}a: b"));
    admin("push app dir --allow-mass-delete").await.exits(1).says("line 20001");
    api.put("/v1/channels/app/keys/c.yml", vec![b'#'; 5 << 20]).await.refused(413, "too_large");
    assert_eq!(fleet.put("app", "c.yml", &large).await, 3);

    admin("channels set app --no-validate").await.ok();
    fleet.publish("app", body).await;
}

#[tokio::test]
async fn only_an_admin_goes_round_an_enforced_policy() {
    let fleet = Fleet::start(1).await;
    let token = fleet.token(&["--role", "publisher"]).await;
    let publisher = async |command: &str| run(&fleet, &token, command).await;
    let admin = async |command| run(&fleet, &fleet.admin_token, command).await;
    fleet.put("waf", "rule", "one").await;
    fleet.put("waf", "rule", "two").await;
    let _agent = fleet.agent(&[0], "edge", "waf", &[]);
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    publisher("rollout policy waf --enforce").await.exits(1).says("no rollout policy");
    publisher("rollout policy waf --rollout 10%,100% --bake 1h --enforce").await.ok().says("enforced");

    let api = fleet.center.http().with_token(&token);
    assert_eq!(api.put("/v1/channels/waf/keys/rule", "three").await.expect(201).json()["rolling_out"], true);
    publisher("rollout promote waf").await.exits(1).says("only an admin");
    publisher("rollout abort waf").await.ok();
    let weaker = [
        "100% --bake 1h",
        "10%,100% --bake 1m",
        "10%,100% --bake 1h --gate 1",
        "10%,100% --bake 1h --wave-timeout 1d",
        "10%,100% --bake 1h --on-failure pause",
    ];
    for plan in weaker {
        for command in ["put waf rule bad", "rollout policy waf"] {
            publisher(&format!("{command} --rollout {plan}")).await.exits(1).says("only an admin");
        }
    }
    for command in [
        "put waf rule bad --now",
        "put waf rule bad --now --dry-run",
        "rollback waf --to 3",
        "channels delete waf --yes",
        "rollout policy waf --clear",
        "rollout policy waf --no-enforce",
    ] {
        publisher(command).await.exits(1).says("only an admin");
    }
    api.delete("/v1/channels/waf/keys/rule?now=true").await.refused(403, "forbidden");

    publisher("rollout policy waf --rollout 10%,100% --bake 2h").await.ok().says("enforced");
    publisher("rollback waf").await.ok();
    admin("put waf rule urgent --now").await.ok();
    let history = admin("history waf --json").await.ok().json();
    let skipped: Vec<_> =
        history["versions"].as_array().unwrap().iter().map(|it| &it["skipped_policy"]).collect();
    assert_eq!(json!(skipped), json!([true, true, false, false, false, false]));
    admin("history waf").await.ok().says("publish, skipped the policy");

    admin("events --type version.published").await.ok().says("version 6 of waf (1 key), skipping its policy");

    admin("rollout policy waf --clear").await.ok();
    publisher("put waf rule free").await.ok();
}
