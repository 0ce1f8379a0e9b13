//! What large values, and having nothing to say, cost on the wire.

use std::fs;

use super::middlebox::{Middlebox, Mode};
use super::*;

const SENT_TO_EDGES: &str = "deltafan_relay_sent_bytes_total";
const TRANSPORTS: [&str; 3] = ["websocket", "sse", "pull"];

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

async fn put(fleet: &Fleet, key: &str, value: &[u8]) -> u64 {
    let reply = fleet.api().put(&format!("/v1/channels/conf/keys/{key}"), value).await;
    reply.expect(201).json()["version"].as_u64().unwrap()
}

async fn total(fleet: &Fleet, metric: &str) -> f64 {
    let each = futures_util::future::join_all(fleet.relays.iter().map(|relay| relay.metric(metric)));
    each.await.into_iter().sum()
}

#[tokio::test]
async fn an_edit_of_a_geoip_database_costs_a_few_kilobytes_on_both_hops_and_every_transport() {
    let mut database =
        fs::read("/usr/share/GeoIP/GeoIPv6.dat").expect("Debian's geoip-database is installed");
    let fleet = Fleet::start(2).await;
    let _agents: Vec<_> = (0..)
        .zip(TRANSPORTS)
        .map(|(number, name)| fleet.agent(&[number % 2], name, "conf", &["--transport", name]))
        .collect();
    put(&fleet, "geo.dat", &database).await;
    fleet.status_becomes("conf", json!({"acked": 3})).await;
    let on_links = async || total(&fleet, "deltafan_relay_link_received_bytes_total").await;
    let before = (on_links().await, total(&fleet, SENT_TO_EDGES).await);

    database[1_000_000..1_000_030].fill(7);
    database.splice(3_000_000..3_000_000, *b"a new record");
    put(&fleet, "geo.dat", &database).await;
    fleet.status_becomes("conf", json!({"version": 2, "acked": 3})).await;
    for name in TRANSPORTS {
        assert!(fs::read(fleet.path(&format!("{name}/geo.dat"))).unwrap() == database, "{name}");
    }
    let (links, edges) = (on_links().await - before.0, total(&fleet, SENT_TO_EDGES).await - before.1);
    // The links' figure includes their keep-alives, for as long as this has taken.
    assert!(links < 50_000.0 && edges < 3.0 * 1024.0, "{links} {edges}");
}

#[tokio::test]
async fn an_agent_that_was_away_for_many_versions_gets_one_small_patch_even_from_a_new_relay() {
    let (mut fleet, mut value) = (Fleet::start(1).await, noise(500_000));
    put(&fleet, "list", &value).await;
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", 1).await;
    agent.terminate().await;
    for edit in 1..=10 {
        value.insert(edit * 40_000, b'x');
        put(&fleet, "list", &value).await;
    }

    let relay = fleet.add_relay("us", &[]).await;
    let _agent = fleet.agent(&[relay], "edge", "conf", &[]);
    acked(&fleet, "conf", 11).await;
    assert!(fs::read(fleet.path("edge/list")).unwrap() == value);
    assert!(fleet.relays[relay].metric(SENT_TO_EDGES).await < 1024.0);
}

#[tokio::test]
async fn an_update_that_outlasts_the_silence_timeout_and_the_safety_pull_comes_once() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let middlebox = Middlebox::before(&fleet.relays[0], Mode::Slow(40_000)).await;
    let flags = ["--relay", &middlebox.url, "--silence-timeout", "3s", "--safety-pull-interval", "500ms"];
    let agent = fleet.agent(&[], "edge", "conf", &flags);
    acked(&fleet, "conf", 1).await;

    // It is one message, and takes five seconds.
    acked(&fleet, "conf", put(&fleet, "large", &noise(200_000)).await).await;
    assert!(total(&fleet, SENT_TO_EDGES).await < 210_000.0);
    assert!(!agent.log().contains("retrying"), "{}", agent.log());
}

#[tokio::test]
async fn an_idle_websocket_is_never_pulled_beside_and_an_event_stream_is() {
    let fleet = Fleet::start(2).await;
    fleet.put("conf", "a", "1").await;
    let _agents = [(0, "websocket"), (1, "sse")].map(|(relay, name)| {
        let flags = ["--transport", name, "--safety-pull-interval", "100ms", "--silence-timeout", "30s"];
        fleet.agent(&[relay], name, "conf", &flags)
    });
    fleet.status_becomes("conf", json!({"acked": 2})).await;
    let pulls = async |relay: usize| fleet.relays[relay].metric("deltafan_relay_pulls_total").await;
    let at_least = async |more| {
        let wanted = pulls(1).await + more;
        eventually("the event stream is pulled beside", async || pulls(1).await >= wanted).await
    };
    at_least(3.0).await;
    let before = pulls(0).await;
    at_least(10.0).await;
    assert_eq!(pulls(0).await, before);
}
