use serde_json::json;

use crate::fleet::{Fleet, Http, eventually};

/// What every `GET` that the center describes gives `client` about the channel `db` and the edge `pump`.
async fn everything(client: &Http) -> String {
    let description = client.get("/openapi.json").await.expect(200).json();
    let mut seen = String::new();
    for path in description["paths"].as_object().unwrap().keys() {
        let names = [("{channel}", "db"), ("{edge}", "pump"), ("{number}", "1")];
        let path = names.iter().fold(path.clone(), |path, (name, value)| path.replace(name, value));
        let reply = client.get(&path).await;
        if reply.status == 200 && path.starts_with("/v1/") {
            seen += &format!("{path} {}\n", reply.text());
        }
    }
    seen
}

async fn clients(fleet: &Fleet) -> [Http; 2] {
    let client = async |role| fleet.center.http().with_token(&fleet.token(&["--role", role]).await);
    [client("viewer").await, client("publisher").await]
}

#[tokio::test]
async fn a_viewer_gets_nothing_against_which_to_test_a_guess() {
    let fleet = Fleet::start(1).await;
    let [viewer, publisher] = clients(&fleet).await;
    fleet.put("db", "pin", "1234").await;
    let digest = fleet.api().get("/v1/channels/db").await.json()["digest"].as_str().unwrap().to_owned();
    let mut edge = fleet.subscribed(0, "pump", "db").await;
    edge.update().await;
    edge.ack("db", 1).await;
    fleet.status_becomes("db", json!({"acked": 1})).await;
    let _drifting = fleet.agent(&[0], "drifter", "db", &[]);
    fleet.status_becomes("db", json!({"acked": 2})).await;
    fleet.put("db", "pin", "4321").await;
    edge.update().await;
    edge.nack("db", 2, &format!("bad pin 4321! It was {digest}.")).await;
    fleet.status_becomes("db", json!({"acked": 1, "failed": 1})).await;
    let audit = async || fleet.api().post("/v1/channels/db/audit", &json!({"timeout": "1s"})).await.json();
    eventually("an audit finds the drift", async || {
        fleet.file("drifter/pin", "0000");
        audit().await["drifted"] == 1
    })
    .await;

    let tells = [&digest, "digest\":\"", "\"bytes\":4", "old_bytes\":4", "new_bytes\":4", "sha256"];
    let (hidden, shown) = (everything(&viewer).await, everything(&publisher).await);
    for tell in tells {
        assert!(shown.contains(tell) && !hidden.contains(tell), "{tell} in {hidden}");
    }
    assert!(hidden.contains("bad pin 4321! It was (hash)."), "{hidden}");

    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    let (hidden, shown) = (everything(&viewer).await, everything(&publisher).await);
    assert!(shown.contains("4321!") && !hidden.contains("4321!"), "{hidden}");
}

#[tokio::test]
async fn the_outputs_of_a_secret_channel_are_for_publishers() {
    let fleet = Fleet::start(1).await;
    let [viewer, publisher] = clients(&fleet).await;
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    fleet.cli(&["send", "db", "hunter2"]).await.ok();
    let _agent = fleet.agent(&[0], "pump", "db", &["--exec", "cat"]);
    publisher
        .get_until("/v1/channels/db/messages/1/results", json!({"edges": [{"output": "hunter2"}]}))
        .await;
    let hidden = everything(&viewer).await;
    assert!(hidden.contains("the channel is secret") && !hidden.contains("hunter2"), "{hidden}");
}

#[tokio::test]
async fn the_reasons_of_a_secret_channel_stay_out_of_events() {
    let fleet = Fleet::start(1).await;
    let [viewer, publisher] = clients(&fleet).await;
    fleet.put("db", "pin", "good").await;
    let _agent = fleet.agent(&[0], "pump", "db", &["--check", "! grep bad- $DELTAFAN_DIR/pin"]);
    fleet.status_becomes("db", json!({"acked": 1})).await;
    fleet.cli(&["put", "db", "pin", "bad-before", "--rollout", "100%"]).await.exits(3).says("bad-before");
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    fleet.status_becomes("db", json!({"acked": 1})).await;
    fleet.cli(&["put", "db", "pin", "bad-after", "--rollout", "100%"]).await.exits(3).says("bad-after");

    // Webhooks get the events as they are stored.
    let stored = publisher.get("/v1/events").await.expect(200).text();
    assert!(stored.contains("bad-before") && !stored.contains("bad-after"), "{stored}");
    let hidden = everything(&viewer).await;
    assert!(hidden.contains("rollout.rolled_back") && !hidden.contains("bad-"), "{hidden}");
}

#[tokio::test]
async fn a_viewer_is_not_shown_a_reason_that_quotes_a_private_key_on_any_channel() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "edge-1", "tls").await;
    edge.update_to(fleet.put("tls", "key.pem", "broken").await).await;
    edge.nack("tls", 1, "cannot load -----BEGIN PRIVATE KEY-----\nMIIEvQ").await;
    assert!(fleet.status_becomes("tls", json!({"failed": 1})).await.to_string().contains("MIIEvQ"));

    let viewer = fleet.api().with_token(&fleet.token(&["--role", "viewer"]).await);
    for view in ["status", "edges"] {
        let shown = viewer.get(&format!("/v1/channels/tls/{view}")).await.expect(200).text();
        assert!(shown.contains("it quotes a private key") && !shown.contains("MIIEvQ"), "{shown}");
    }
}
