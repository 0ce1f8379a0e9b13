//! Two centers on one PostgreSQL.

use std::cell::RefCell;
use std::fs;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;
use tokio::sync::Notify;

use super::value;
use crate::fleet::*;

const ACTIVE: &str = "deltafan_center_active";

/// `fleet.center` is the active one, and the fleet's one relay knows both.
struct Pair {
    standby: Server,
    fleet: Fleet,
    postgres: Postgres,
}

impl Pair {
    async fn start() -> Self {
        let postgres = Postgres::start().await;
        let mut fleet = Fleet::builder().center_flags(&["--store", &postgres.url()]).start(0).await;
        let flags = ["--store", &postgres.url(), "--keys", &fleet.path("center/keys")];
        let standby = Server::center(&fleet.dir().join("standby"), &flags, None).await;
        standby.ready().await;
        fleet.add_relay("r0", &["--center", &standby.quic_address()]).await;
        Self { standby, fleet, postgres }
    }

    fn standby_api(&self) -> Http {
        self.standby.http().with_token(&self.fleet.admin_token)
    }
}

/// Sends a message until a center answers it, as a careful client would. Returns its number.
async fn send(centers: &[Http], body: &str) -> u64 {
    let mut centers = centers.iter().cycle();
    eventually_some(&format!("{body} is sent"), async || {
        let center = centers.next().unwrap().with_header("idempotency-key", body);
        let reply = center.try_send(Method::POST, "/v1/channels/purge/messages", body).await.ok()?;
        (reply.status != 503).then(|| reply.expect(201).json()["number"].as_u64().unwrap())
    })
    .await
}

/// Messages, because a doubled one would show, where a doubled put changes nothing.
async fn fail_under_load(fail: fn(&mut Server), through_standby_only: bool) {
    let mut pair = Pair::start().await;
    let mut edge = pair.fleet.subscribed(0, "edge-1", "purge").await;
    let centers = [pair.standby_api(), pair.fleet.api()];
    let centers = &centers[..if through_standby_only { 1 } else { 2 }];
    let (answers, under_way) = (RefCell::new(Vec::new()), Notify::new());
    let sender = async |name: char| {
        let mut last_number = 0;
        for count in 0..30 {
            let body = format!("{name}{count}");
            let number = send(centers, &body).await;
            assert!(number > std::mem::replace(&mut last_number, number));
            answers.borrow_mut().push((number, body, Instant::now()));
            if answers.borrow().len() == 40 {
                under_way.notify_one();
            }
        }
    };
    let strike = async {
        under_way.notified().await;
        fail(&mut pair.fleet.center);
    };
    tokio::join!(join_all(['a', 'b', 'c', 'd'].map(sender)), strike);

    let mut answers = answers.into_inner();
    let gap = answers.windows(2).map(|two| two[1].2 - two[0].2).max().unwrap_or(Duration::ZERO);
    eprintln!("the longest time without an answered publish: {gap:.2?}");
    assert_eq!(pair.standby.metric(ACTIVE).await, 1.0);
    answers.sort();
    assert!(answers.iter().map(|(number, ..)| *number).eq(1..=120));
    let mut expected: Vec<_> = answers
        .iter()
        .map(|(number, body, _)| json!({"key": format!("{number:016}"), "value": body}))
        .collect();
    expected.push(json!({"key": "last", "value": "120"}));
    let version = pair.standby_api().get("/v1/channels/purge").await.json()["version"].as_u64().unwrap();
    loop {
        let reached = edge.update().await["version"].as_u64().unwrap();
        edge.ack("purge", reached).await;
        if reached == version {
            break;
        }
    }
    let snapshot = pair.fleet.relay_api(0).get("/v1/channels/purge/updates?since=0").await.json();
    let mut held = snapshot["changes"].as_array().unwrap().clone();
    let is_expiry = |change: &mut serde_json::Value| change["key"].as_str().unwrap().starts_with("expires/");
    assert_eq!(held.extract_if(.., is_expiry).count(), 13, "one for each ten of the numbers from 0 to 120");
    held.sort_by_key(|change| change["key"].to_string());
    assert_eq!(held, expected);
    pair.standby_api().get_until("/v1/channels/purge/status", json!({"acked": 1})).await;
}

#[tokio::test]
async fn killing_the_active_center_under_load_loses_doubles_and_reorders_nothing() {
    fail_under_load(|center| center.kill(), false).await;
}

#[tokio::test]
async fn freezing_the_active_center_under_load_loses_doubles_and_reorders_nothing() {
    fail_under_load(|center| center.pause(), true).await;
}

#[tokio::test]
async fn center_paused_past_its_lease_neither_writes_nor_answers_from_its_old_state() {
    let pair = Pair::start().await;
    let (fleet, path) = (&pair.fleet, "/v1/channels/waf/keys/rule");
    fleet.put("waf", "rule", "first").await;
    fleet.center.pause();
    pair.standby.metric_becomes(ACTIVE, 1.0).await;
    eventually("the standby takes a publish", async || {
        pair.standby_api().put(path, "second").await.status == 201
    })
    .await;

    // Both requests are on their way, or waiting in its socket, when the old center resumes.
    let api = fleet.api();
    let resume = async {
        api_is_silent(&api).await;
        fleet.center.resume();
    };
    let stale_publish = json!({"changes": [{"key": "rule", "value": "stale"}], "if_version": 1});
    let (write, read, ()) =
        tokio::join!(api.post("/v1/channels/waf/versions", &stale_publish), api.get(path), resume);
    assert!([409, 503].contains(&write.status), "{}", write.text());
    assert!(read.status == 503 || read.text() == "second", "{}", read.text());

    fleet.center.metric_becomes(ACTIVE, 0.0).await;
    fleet.center.ready().await;
    assert_eq!(fleet.put("waf", "rule", "third, through the old center").await, 3);
    assert_eq!(pair.standby.metric(ACTIVE).await, 1.0);
}

async fn api_is_silent(api: &Http) {
    assert!(tokio::time::timeout(Duration::from_millis(100), api.get("/healthz")).await.is_err());
}

#[tokio::test]
async fn cli_and_relay_follow_a_center_that_hands_over_at_sigterm() {
    let mut pair = Pair::start().await;
    let _agent = pair.fleet.agent(&[0], "edge-1", "waf", &[]);
    pair.standby_api().put("/v1/channels/waf/keys/rule", "through the standby").await.expect(201);
    pair.fleet.status_becomes("waf", json!({"acked": 1})).await;
    assert_eq!(pair.standby.metric(ACTIVE).await, 0.0);
    pair.fleet.cli(&["backup", "copy", "--url", &pair.standby.url()]).await.ok();

    assert!(pair.fleet.center.terminate().await.success());
    let urls = format!("{},{}", pair.fleet.center.url(), pair.standby.url());
    pair.fleet.cli(&["put", "waf", "rule", "after the handover", "--url", &urls, "--wait", "100"]).await.ok();
    assert_eq!(fs::read_to_string(pair.fleet.path("edge-1/rule")).unwrap(), "after the handover");
}

#[tokio::test]
async fn while_the_database_is_down_publishes_get_a_503_and_edges_are_served() {
    let mut pair = Pair::start().await;
    let (fleet, path) = (&pair.fleet, "/v1/channels/waf/keys/rule");
    fleet.put("waf", "rule", "before").await;
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.update_to(1).await;

    pair.postgres.crash();
    let refusal = fleet.api().put(path, "at once").await.refused(503, "unavailable");
    assert!(refusal.contains("PostgreSQL") || refusal.contains("database"), "{refusal}");
    fleet.center.metric_becomes(ACTIVE, 0.0).await;
    for center in [&fleet.center, &pair.standby] {
        assert_eq!(center.metric("deltafan_center_store_up").await, 0.0);
        let api = center.http().with_token(&fleet.admin_token);
        assert!(api.put(path, "later").await.refused(503, "unavailable").contains("database"));
    }
    assert_eq!(fleet.subscribed(0, "edge-2", "waf").await.update().await["version"], 1);
    edge.ack("waf", 1).await;

    pair.postgres.start_again().await;
    fleet.status_becomes("waf", json!({"version": 1, "acked": 1})).await;
    assert_eq!(fleet.put("waf", "rule", "after").await, 2);
    edge.update_to(2).await;
}

#[tokio::test]
async fn center_reaches_postgres_over_tls_and_only_the_server_that_its_url_trusts() {
    let (mut postgres, dir) = (Postgres::start().await, tempfile::tempdir().unwrap());
    let [right, wrong] = ["right", "wrong"].map(|name| Certificate::issue(&dir.path().join(name)));
    let pem = |file| fs::read_to_string(file).unwrap();
    postgres.require_tls(&pem(&right.cert_file), &pem(&right.key_file)).await;
    let url = |trusted: &Certificate| {
        let by_name = Postgres::url_of(&format!("localhost:{}", postgres.port));
        format!("{by_name}?hostaddr={}&sslmode=verify-full&sslrootcert={}", postgres.host, trusted.ca_file)
    };

    let fleet = Fleet::builder().center_flags(&["--store", &url(&right)]).start(0).await;
    fleet.put("waf", "rule", "deny").await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "deny");
    let flags = [
        "--data",
        &fleet.path("second"),
        "--http",
        "127.0.0.1:0",
        "--quic",
        "127.0.0.1:0",
        "--store",
        &url(&wrong),
    ];
    let refused = Run::of(command(CENTER, &flags)).await.exits(1).says("invalid peer certificate");
    assert!(!refused.stderr.contains("hunter2") && !fleet.center.log().contains("hunter2"));
}
