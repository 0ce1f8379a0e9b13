//! The shipped Prometheus rules and Grafana dashboard, against a real Prometheus that scrapes a real fleet.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::fleet::*;

const RULES: &str = "deploy/prometheus/rules.yml";
const DASHBOARD: &str = "deploy/grafana/dashboard.json";

struct Prometheus {
    http: Http,
    _process: Process,
}

impl Prometheus {
    /// Runs the compose file's configuration, aimed at this fleet.
    async fn scraping(fleet: &Fleet) -> Self {
        Self::scraping_agents(fleet, &[]).await
    }

    async fn scraping_agents(fleet: &Fleet, agents: &[&str]) -> Self {
        let viewer_token = fleet.file("viewer.token", fleet.token(&["--role", "viewer"]).await);
        let configuration = project_text("deploy/prometheus/prometheus.yml")
            .replace("15s", "1s")
            .replace("rules.yml", &project_path(RULES))
            .replace("/run/deltafan/viewer.token", &viewer_token)
            .replace(r#"["agent:7420"]"#, &format!("{agents:?}"))
            .replace("center:7400", &fleet.center.address())
            .replace("relay-eu:7410", &fleet.relays[0].address())
            .replace(", \"relay-site:7410\"", "")
            .replace("relay-us:7410", &on_loopback(&fleet.relays[1]));
        let address = format!("127.0.0.1:{}", free_port());
        let mut prometheus = tool("prometheus", &["--web.listen-address", &address]);
        prometheus.args(["--config.file", &fleet.file("prometheus.yml", configuration)]);
        prometheus.args(["--storage.tsdb.path", &fleet.path("prometheus")]);
        let _process = Process::spawn("prometheus", prometheus);
        Self { http: Http::new(&format!("http://{address}")), _process }
    }

    /// Waits until the expression has a result, and returns the first.
    async fn finds(&self, expression: &str) -> Value {
        let mut url = reqwest::Url::parse("http://prometheus/").unwrap();
        url.query_pairs_mut().append_pair("query", expression);
        let path = format!("/api/v1/query?{}", url.query().unwrap());
        eventually_some(&format!("Prometheus finds {expression}"), async || {
            let reply = self.http.try_get(&path).await.filter(|reply| reply.status != 503)?;
            reply.expect(200).json()["data"]["result"].get(0).cloned()
        })
        .await
    }
}

fn on_loopback(server: &Server) -> String {
    server.address().replace("0.0.0.0", "127.0.0.1")
}

fn metrics_named_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("deltafan_")).collect()
}

#[tokio::test]
async fn prometheus_finds_every_metric_of_the_rules_the_runbook_and_the_panels() {
    let fleet = Fleet::start(2).await;
    let mut agent = fleet.agent(&[0], "edge-1", "waf", &["--metrics", "127.0.0.1:0"]);
    let listening = agent.logs("listening").await;
    let prometheus = Prometheus::scraping_agents(&fleet, &[listening.rsplit_once('=').unwrap().1]).await;
    fleet.put("waf", "rule", "deny").await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;

    prometheus.finds("sum(up) == 4").await;
    prometheus.finds("deltafan_center_acks_total > 0").await;
    for file in [RULES, DASHBOARD, "docs/operations/runbook.md"] {
        let text = project_text(file);
        let metrics = metrics_named_in(&text);
        assert!(!metrics.is_empty(), "{file} names no metric");
        for metric in metrics {
            prometheus.finds(metric).await;
        }
    }
    let dashboard: Value = serde_json::from_str(&project_text(DASHBOARD)).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten() {
        let series =
            prometheus.finds(&target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")).await;
        if let Some(label) = target["legendFormat"].as_str().and_then(|legend| legend.strip_prefix("{{")) {
            assert!(series["metric"][label.trim_end_matches('}')].is_string(), "{target} gives {series}");
        }
    }
    prometheus.finds(r#"absent(ALERTS{alertstate="firing"})"#).await;
}

#[tokio::test]
async fn killed_relay_raises_its_alert_in_a_real_prometheus() {
    let mut fleet = Fleet::start(2).await;
    let prometheus = Prometheus::scraping(&fleet).await;
    fleet.relays[1].kill();
    let alert = prometheus.finds(r#"ALERTS{alertname="DeltafanRelayLost"}"#).await;
    assert_eq!((&alert["metric"]["relay"], &alert["metric"]["region"]), (&json!("relay-1"), &json!("r1")));
}

#[tokio::test]
async fn new_relay_that_cannot_join_and_one_that_is_down_raise_their_alerts() {
    let mut fleet = Fleet::start(1).await;
    let center = fleet.center.quic_address().parse().unwrap();
    let path = UdpPath::new(Conditions { loss: 1.0, ..Conditions::perfect(center) }).await;
    fleet.add_relay_via(&path.address, "r1", &["--listen", "0.0.0.0:0", "--behind-proxy"]).await;
    let prometheus = Prometheus::scraping(&fleet).await;
    fleet.relays[0].kill();
    for (relay, alert) in fleet.relays.iter().zip(["DeltafanTargetDown", "DeltafanRelayNotReady"]) {
        prometheus
            .finds(&format!(r#"ALERTS{{alertname="{alert}", instance="{}"}}"#, on_loopback(relay)))
            .await;
    }

    let anonymous = Http::new(&format!("http://{}", on_loopback(&fleet.relays[1])));
    assert_eq!(metrics_named_in(&anonymous.get("/metrics").await.expect(200).text()).len(), 2);
    path.change(|path| path.loss = 0.0);
    prometheus.finds("deltafan_relay_ready == 1 and on () count(up == 1) == 2").await;
    eventually("metrics need a token", async || anonymous.get("/metrics").await.status == 401).await;
}

#[tokio::test]
async fn silent_edge_raises_the_ack_rate_alert_on_a_channel_that_never_stops_changing() {
    let fleet = Fleet::builder().center_flags(&["--ack-rate-age", "2s"]).start(2).await;
    let prometheus = Prometheus::scraping(&fleet).await;
    let _agent = fleet.agent(&[0], "prompt", "busy", &[]);
    let _silent = fleet.subscribed(1, "silent", "busy").await;
    let publishing = async {
        for number in 0u64.. {
            fleet.put("busy", "counter", &number.to_string()).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    // Exactly half: the edge that keeps up counts, though newer versions are always under way.
    let firing = r#"deltafan_center_worst_ack_rate_percent == 50
        and on () ALERTS{alertname="DeltafanAckRateLow", alertstate="firing"}"#;
    tokio::select! {
        _ = prometheus.finds(firing) => {}
        () = publishing => unreachable!(),
    }
}

#[tokio::test]
async fn eight_dead_servers_of_fifteen_raise_the_ack_rate_alert_until_they_are_forgotten() {
    let fleet = Fleet::builder().center_flags(&["--ack-rate-age", "1s"]).start(2).await;
    let prometheus = Prometheus::scraping(&fleet).await;
    let ids: Vec<_> = (0..15).map(|number| format!("web-{number}")).collect();
    let mut agents: Vec<_> = ids.iter().map(|id| fleet.agent(&[0], id, "waf", &[])).collect();
    fleet.put("waf", "rule", "allow").await;
    fleet.status_becomes("waf", json!({"acked": 15})).await;

    // They are offline before the publish, so nothing but their presence makes them count.
    agents[..8].iter_mut().for_each(Process::kill);
    prometheus.finds("deltafan_center_edges_offline == 8").await;
    fleet.put("waf", "rule", "deny").await;
    let alert = r#"ALERTS{alertname="DeltafanAckRateLow", alertstate="firing"}"#;
    prometheus.finds(&format!("round(deltafan_center_worst_ack_rate_percent) == 47 and on () {alert}")).await;
    prometheus.finds("deltafan_center_edges_behind == 8").await;

    let forget: Vec<_> = ["forget"].into_iter().chain(ids[..8].iter().map(String::as_str)).collect();
    fleet.cli(&forget).await.ok();
    prometheus.finds(&format!("deltafan_center_edges_behind == 0 unless on () {alert}")).await;
    prometheus.finds("deltafan_center_edges_offline == 0").await;
}

#[tokio::test]
async fn rules_fire_when_they_should_and_only_then() {
    Run::of(tool("promtool", &["test", "rules", &project_path("deploy/prometheus/rules.test.yml")]))
        .await
        .ok();
}

#[test]
fn every_alert_has_a_rule_test_and_a_runbook_entry() {
    let (rules, runbook) = (project_text(RULES), project_text("docs/operations/runbook.md"));
    let rule_tests = project_text("deploy/prometheus/rules.test.yml");
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(runbook.contains(&format!("\n## {alert}\n")), "{alert} is not in the runbook");
        assert!(rule_tests.contains(&format!("alertname: {alert}\n")), "{alert} never fires in a rule test");
        assert!(
            rules.contains(&format!("docs/operations/runbook.md#{}\n", alert.to_lowercase())),
            "{alert} has no link"
        );
    }
}
