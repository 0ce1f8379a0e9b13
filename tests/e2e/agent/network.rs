//! Transports, failover, and networks that misbehave.

use super::middlebox::{Middlebox, Mode};
use super::*;

#[tokio::test]
async fn every_transport_carries_updates_and_answers_over_tls() {
    let fleet = Fleet::builder().tls().start(1).await;
    let transports = ["websocket", "sse", "pull"];
    let check = r#"! grep -r bad "$DELTAFAN_DIR""#;
    let _agents = transports.map(|name| {
        fleet.agent(&[0], name, "conf", &["--transport", name, "--check", check, "--label", "site=a&b c"])
    });

    let large = "规则".repeat(100_000);
    fleet.put("conf", "large", &large).await;
    fleet.status_becomes("conf", json!({"acked": 3})).await;
    fleet.put("conf", "a", "bad").await;
    fleet.status_becomes("conf", json!({"version": 2, "failed": 3})).await;
    fleet.put("conf", "a", "").await;
    fleet.status_becomes("conf", json!({"version": 3, "acked": 3})).await;
    for name in transports {
        assert!(files(&fleet, name) == json!({"a": "", "large": large}), "{name}");
        fleet.api().get_until(&format!("/v1/edges/{name}"), json!({"labels": {"site": "a&b c"}})).await;
    }
}

#[tokio::test]
async fn relay_with_an_unknown_certificate_is_not_trusted() {
    let fleet = Fleet::builder().tls().start(1).await;
    let other = Certificate::issue(&fleet.dir().join("other"));
    fleet.agent(&[0], "edge", "conf", &["--ca-file", &other.ca_file]).logs("invalid peer certificate").await;
}

#[tokio::test]
async fn relay_cannot_pass_a_deletion_off_as_an_emptied_channel() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let middlebox = Middlebox::before(&fleet.relays[0], Mode::Erasing(r#""deleted":true,"#)).await;
    let mut agent = fleet.agent(&[], "edge", "conf", &["--relay", &middlebox.url]);
    acked(&fleet, "conf", 1).await;

    fleet.api().delete("/v1/channels/conf").await;
    agent.logs("is not signed by the center").await;
    middlebox.switch_to(Mode::Open);
    agent.logs("the channel was deleted, and this agent keeps its files").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "1"}));

    fleet.put("conf", "b", "2").await;
    files_become(&fleet, "edge", json!({"b": "2"})).await;
    fleet.publish("conf", json!({"changes": [{"key": "b", "deleted": true}]})).await;
    files_become(&fleet, "edge", json!({})).await;
}

#[tokio::test]
async fn update_that_is_cut_off_changes_nothing() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let middlebox = Middlebox::before(&fleet.relays[0], Mode::CutAfter(30_000)).await;
    let transports = ["websocket", "sse", "pull"];
    let mut agents = transports
        .map(|name| fleet.agent(&[], name, "conf", &["--relay", &middlebox.url, "--transport", name]));
    fleet.status_becomes("conf", json!({"acked": 3})).await;

    // Random, so that no compression gets it under the limit.
    let mut random = fastrand::Rng::with_seed(1);
    let large: String = (0..60_000).map(|_| random.alphanumeric()).collect();
    fleet
        .publish("conf", json!({"changes": [{"key": "a", "value": "2"}, {"key": "z", "value": large}]}))
        .await;
    for (agent, name) in agents.iter_mut().zip(transports) {
        agent.logs("retrying").await;
        assert_eq!(files(&fleet, name), json!({"a": "1"}));
    }

    middlebox.switch_to(Mode::Open);
    fleet.status_becomes("conf", json!({"version": 2, "acked": 3})).await;
    for agent in &mut agents {
        agent.logs("received a delta version=2 keys=2").await;
    }
}

#[tokio::test]
async fn silent_servers_are_left_for_the_next_relay() {
    let fleet = Fleet::start(2).await;
    fleet.put("conf", "a", "1").await;
    let before = Middlebox::before(&fleet.relays[0], Mode::Silent).await;
    let after = Middlebox::before(&fleet.relays[0], Mode::SilentAfterHandshake).await;
    let later = Middlebox::before(&fleet.relays[0], Mode::Open).await;
    let relays = [&before.url, &after.url, &later.url, &fleet.relays[1].url()].map(String::as_str).join(",");
    let flags = ["--relay", &relays, "--connect-timeout", "1s", "--silence-timeout", "2s"];
    let mut agent = fleet.agent(&[], "edge", "conf", &flags);
    acked(&fleet, "conf", 1).await;

    later.switch_to(Mode::Silent);
    acked(&fleet, "conf", fleet.put("conf", "a", "2").await).await;
    for silent in [before, after, later] {
        agent.logs(&format!("relay={} transport=websocket cause=\"timed out", silent.url)).await;
    }
}

#[tokio::test]
async fn agent_falls_back_to_what_gets_through_and_returns_to_the_best() {
    let fleet = Fleet::start(1).await;
    let middlebox = Middlebox::before(&fleet.relays[0], Mode::Blocking(&["/ws", "/events"])).await;
    let mut agent =
        fleet.agent(&[], "edge", "conf", &["--relay", &middlebox.url, "--safety-pull-interval", "200ms"]);
    let steps = [("pull", Mode::Blocking(&["/ws"])), ("sse", Mode::Open), ("websocket", Mode::Open)];
    for (transport, next) in steps {
        agent.logs(&format!("connected relay={} transport={transport}", middlebox.url)).await;
        acked(&fleet, "conf", fleet.put("conf", "a", transport).await).await;
        middlebox.switch_to(next);
    }
    assert_eq!(agent.log().matches("snapshot").count(), 1);
}

/// Two relays that hold version 1, of which the first reaches the center by the path.
async fn fleet_with_a_far_relay() -> (Fleet, UdpPath) {
    let mut fleet = Fleet::builder().relay_flags(&["--warm", "conf"]).start(0).await;
    let path = UdpPath::new(Conditions::perfect(fleet.center.quic_address().parse().unwrap())).await;
    fleet.put("conf", "a", "1").await;
    fleet.add_relay_via(&path.address, "far", &[]).await;
    fleet.add_relay("near", &[]).await;
    fleet.relays[0].ready().await;
    fleet.subscribed(0, "warmer", "conf").await.update_to(1).await;
    (fleet, path)
}

async fn is_on(agent: &Process, relay: &Server) {
    eventually("the agent has moved", async || {
        let (log, wanted) = (agent.log(), format!("connected relay={} ", relay.url()));
        log.lines().rfind(|line| line.contains("connected relay=")).is_some_and(|line| line.contains(&wanted))
    })
    .await;
}

#[tokio::test]
async fn agent_leaves_a_relay_that_has_lost_the_center_and_returns_once_it_has_it_again() {
    let (fleet, path) = fleet_with_a_far_relay().await;
    let mut agent = fleet.agent(&[0, 1], "edge", "conf", &["--safety-pull-interval", "200ms"]);
    is_on(&agent, &fleet.relays[0]).await;
    path.change(|path| path.loss = 1.0);
    agent.logs("code=\"stale\"").await;
    fleet.put("conf", "a", "2").await;
    files_become(&fleet, "edge", json!({"a": "2"})).await;

    path.change(|path| path.loss = 0.0);
    is_on(&agent, &fleet.relays[0]).await;
}

#[tokio::test]
async fn agent_returns_to_its_first_relay_after_that_has_restarted() {
    let mut fleet = Fleet::start(2).await;
    let agent = fleet.agent(&[0, 1], "edge", "conf", &["--safety-pull-interval", "200ms"]);
    is_on(&agent, &fleet.relays[0]).await;
    fleet.relays[0].terminate().await;
    is_on(&agent, &fleet.relays[1]).await;
    fleet.relays[0].restart().await;
    is_on(&agent, &fleet.relays[0]).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "1").await).await;
}

#[tokio::test]
async fn new_agents_and_balancers_pass_over_a_relay_that_is_cut_off_unless_all_are() {
    let (mut fleet, path) = fleet_with_a_far_relay().await;
    let is_stale =
        async |relay: &Server| relay.http().get("/readyz").await.header("deltafan-stale").is_some();
    path.change(|path| path.loss = 1.0);
    fleet.put("conf", "a", "2").await;
    eventually("the relay knows that it is cut off", async || is_stale(&fleet.relays[0]).await).await;
    assert_eq!(fleet.relays[0].http().get("/readyz").await.expect(200).json()["current"], false);
    fleet.relays[0].http().get("/readyz?current").await.refused(503, "stale");
    fleet.relays[1].http().get("/readyz?current").await.expect(200);

    let transports = ["websocket", "sse", "pull"];
    for name in transports {
        let mut agent = fleet.agent(&[0, 1], name, "conf", &["--transport", name]);
        assert!(agent.logs("applied version=").await.contains("version=2"), "{name}");
    }
    fleet.center.kill();
    eventually("the other is cut off too", async || is_stale(&fleet.relays[1]).await).await;
    for name in transports {
        fleet
            .agent(&[0, 1], &format!("late-{name}"), "conf", &["--transport", name])
            .logs("applied version=1")
            .await;
    }
}

#[tokio::test]
async fn agent_and_cli_reach_ipv6_addresses_through_a_proxy() {
    let fleet = Fleet::builder().tls().start(1).await;
    // A client would not take `[::1]` through a proxy. This is loopback too.
    let as_ipv6 = |address: String| address.replace("127.0.0.1", "[::ffff:7f00:1]");
    let servers = [&fleet.center, &fleet.relays[0]].map(|server| as_ipv6(server.address()));
    let proxy = Tinyproxy::start(&[&servers[0], &servers[1]]).await;
    let behind_proxy = |args: &[&str]| {
        let mut command = fleet.command(args);
        command
            .env("HTTPS_PROXY", proxy.url())
            .env("DELTAFAN_URL", as_ipv6(fleet.center.url()))
            .env("TMPDIR", fleet.dir());
        command
    };
    let (relay, token_file) = (as_ipv6(fleet.relays[0].url()), fleet.path("edge.token"));
    let flags = ["agent", "--edge", "edge", "--channel", "conf", "--dir", "edge", "--relay", &relay];
    let mut agent = behind_proxy(&[flags.as_slice(), &["--token-file", &token_file]].concat());
    agent.env_remove("DELTAFAN_TOKEN");
    let mut agent = Process::spawn("agent", agent);
    agent.logs("transport=websocket").await;
    Run::of(behind_proxy(&["put", "conf", "a", "1"])).await.ok();
    files_become(&fleet, "edge", json!({"a": "1"})).await;
    assert!(servers.iter().all(|server| proxy.requests_for(server) > 0));
}

#[tokio::test]
async fn clones_with_one_edge_id_back_off_and_count_once() {
    let (fleet, mut original) = fleet_with_agent(&[]).await;
    let mut clone = fleet.agent(&[0], "edge", "conf", &["--dir", "clone"]);
    let line = original.logs("(superseded)").await;
    let seconds: f64 = line.split("retrying in ").nth(1).unwrap().split('s').next().unwrap().parse().unwrap();
    assert!(seconds >= 5.0, "{line}");

    clone.logs("applied version=1").await;
    acked(&fleet, "conf", fleet.put("conf", "a", "2").await).await;
    assert_eq!(fleet.status("conf").await["total"], 1);
}
