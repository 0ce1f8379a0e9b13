//! One story, told with each client that others wrote. The programs in `clients/` only print what they are given.

use super::*;

/// Starts a client in a directory of its own, so that it has no copy but what it is sent.
fn client(fleet: &Fleet, script: &str, secret: &str, arguments: &[&str]) -> Process {
    let flag = if script.starts_with("nacos") { "--nacos" } else { "--apollo" };
    let scheme = if fleet.certificate.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", fleet.relays[0].gateway_address(flag));
    let (path, home) =
        (project_path(&format!("tests/e2e/gateways/clients/{script}")), fleet.path(arguments[0]));
    let mut command = tool(if script.ends_with(".py") { "python3" } else { "node" }, &[&path, &url, secret]);
    std::fs::create_dir(&home).unwrap();
    command.args(arguments).current_dir(&home).env("HOME", &home).env("PYTHONUTF8", "1");
    command.env("NODE_PATH", project_path("target/tools/gateway-clients/node_modules"));
    Process::spawn(arguments[0], command)
}

async fn has(client: &mut Process, value: impl Into<Value>) {
    client.prints(&format!("value {}", value.into())).await;
}

/// `wave` is how the client named `canary` is known.
async fn tell_story(script: &str, channel: &str, wave: &str) -> (Fleet, [Process; 2]) {
    let mut fleet = start().await;
    let pattern = if channel == NACOS { NACOS } else { "apollo.shop.*" };
    let plain = fleet.token(&["--role", "edge", "--channel", pattern]).await;
    let mut marked = plain.clone();
    if channel == APOLLO {
        marked = fleet.token(&["--role", "edge", "--channel", pattern, "--label", wave]).await;
        fleet.put(ACCESS_KEYS, "shop", &plain).await;
        fleet.put(ACCESS_KEYS, "shop/canaries", &format!("{marked}\n")).await;
    }
    fleet.put(channel, "app.yaml", "first").await;
    let mut clients =
        [client(&fleet, script, &marked, &["canary"]), client(&fleet, script, &plain, &["prod"])];
    let all_have = async |fleet: &Fleet, clients: &mut [Process; 2], version: u64, value: Value| {
        for client in clients {
            has(client, value.clone()).await;
        }
        fleet
            .status_becomes(channel, json!({"version": version, "total": 2, "acked": 2, "received": 2}))
            .await;
    };
    all_have(&fleet, &mut clients, 1, json!("first")).await;
    for edge in edges(&fleet, channel).await {
        assert_eq!([&edge["presence"], &edge["only_receives"]], [&json!("ephemeral"), &json!(true)]);
    }
    fleet.cli(&["edges", channel]).await.ok().says("received");

    // Long enough to be a large value.
    let text = "限流: \"开\" 🚦 a+b%20\n".repeat(4000);
    fleet.file("text", &text);
    let put = fleet.cli(&["put", channel, "app.yaml", "--file", "text", "--wait", "100"]).await;
    put.ok().says("2 of the acks show only that it was received");
    all_have(&fleet, &mut clients, 2, json!(text)).await;

    let rollout = json!({"waves": [wave, "100%"], "bake": "1h"});
    fleet
        .publish(channel, json!({"changes": [{"key": "app.yaml", "value": "trial"}], "rollout": rollout}))
        .await;
    has(&mut clients[0], "trial").await;
    fleet.status_becomes(channel, json!({"version": 3, "acked": 1, "held": 1})).await;
    fleet.cli(&["rollout", "abort", channel]).await.ok();
    fleet.status_becomes(channel, json!({"version": 4, "acked": 2})).await;

    fleet.relays[0].kill();
    fleet.put(channel, "app.yaml", "while away").await;
    fleet.relays[0].restart().await;
    all_have(&fleet, &mut clients, 5, json!("while away")).await;
    assert!(!clients[1].stdout().contains("trial"), "a client outside the wave had its version");
    assert!(clients.iter().all(|client| !client.stdout().contains("value null")));

    let changes = json!([{"key": "app.yaml", "deleted": true}, {"key": "other", "value": "1"}]);
    fleet.publish(channel, json!({"changes": changes})).await;
    all_have(&fleet, &mut clients, 6, Value::Null).await;
    (fleet, clients)
}

#[tokio::test]
async fn nacos_python_client_over_grpc() {
    let (fleet, [mut canary, _prod]) = tell_story("nacos_grpc.py", NACOS, "env=canary").await;
    canary.prints("publish with `deltafan put`").await;
    canary.prints("\"nacos.public.no good\" is not a valid channel name").await;
    fleet.cli(&["put", NACOS, "unheard-of", "1", "--wait", "100"]).await.ok().says("2 of 2 edges acked");
    assert_eq!(fleet.cli(&["audit", NACOS, "--json"]).await.json()["matched"], 2);
}

#[tokio::test]
#[ignore = "needs Node"]
async fn nacos_node_client_over_http() {
    tell_story("nacos_http.cjs", NACOS, "user=canary").await;
}

#[tokio::test]
async fn apollo_python_client() {
    tell_story("apollo.py", APOLLO, "env=canary").await;
}

#[tokio::test]
#[ignore = "needs Node"]
async fn apollo_node_client() {
    tell_story("apollo.cjs", APOLLO, "env=canary").await;
}

#[tokio::test]
async fn a_grpc_client_over_tls_is_pending_while_it_hangs_and_leaves_when_its_token_is_revoked() {
    let fleet = Fleet::builder().tls().relay_flags(&GATEWAYS).start(1).await;
    let ((token, id), files) = (token_for(&fleet, NACOS).await, fleet.certificate.as_ref().unwrap());
    fleet.put(NACOS, "app.yaml", "first").await;
    let arguments = ["prod", &files.ca_file, &files.cert_file, &files.key_file];
    let mut client = client(&fleet, "nacos_grpc.py", &token, &arguments);
    fleet.status_becomes(NACOS, json!({"acked": 1})).await;

    client.pause();
    fleet.cli(&["put", NACOS, "app.yaml", "second", "--wait", "100", "--timeout", "1s"]).await.exits(3);
    client.resume();
    has(&mut client, "second").await;
    fleet.status_becomes(NACOS, json!({"version": 2, "acked": 1})).await;

    fleet.cli(&["token", "revoke", &id]).await.ok();
    client_leaves(&fleet, NACOS).await;
    fleet.relays[0].metric_becomes(r#"deltafan_relay_connections{transport="gateway"}"#, 0.0).await;
}

#[tokio::test]
async fn the_example_moves_a_nacos_application_over_and_rolls_a_change_out() {
    let binaries = std::path::Path::new(DELTAFAN).parent().unwrap().display();
    let path =
        format!("{binaries}:{}:{}", project_path("target/tools/python/bin"), std::env::var("PATH").unwrap());
    let mut script = command(&project_path("examples/nacos-app/run.sh"), &[]);
    script.env("PATH", path);
    let run = Run::of(script).await.ok();
    let readme = project_text("examples/nacos-app/README.md");
    assert!(readme.contains(&format!("```text\n{}```", run.stdout)), "the README differs from {run}");
}
