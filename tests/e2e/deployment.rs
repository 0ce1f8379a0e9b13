//! The files in `deploy/`. No container engine or cluster is needed: the tools that know each format check it,
//! and the real servers are started with the flags that it gives them.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fleet::*;

const CHART: &str = "deploy/helm/deltafan";

/// The file system of a container or host, as a temporary directory with the keys and a certificate in it.
struct Host {
    root: TempDir,
    certificate: Certificate,
}

impl Host {
    async fn new() -> Self {
        let root = TempDir::new().unwrap();
        let etc = root.path().join("etc/deltafan");
        let certificate = Certificate::issue(&etc.join("tls"));
        Run::of(command(DELTAFAN, &["init", "--keys", etc.join("keys").to_str().unwrap()])).await.ok();
        let copy = |from: &str, to: &str| write_tree(&etc, &[(to, std::fs::read(etc.join(from)).unwrap())]);
        copy("keys/relay.token", "join/relay.token");
        copy("tls/cert.pem", "tls/tls.crt");
        copy("tls/key.pem", "tls/tls.key");
        Self { root, certificate }
    }

    fn path(&self, absolute: &str) -> String {
        format!("{}{absolute}", self.root.path().display())
    }

    /// Starts a server with `--flag=value` arguments, its paths and addresses moved to this host.
    async fn start(&self, name: &str, args: &[Value], center: Option<&Server>) -> Server {
        let data_dir = self.path(&format!("/{name}"));
        let mut flags = Vec::new();
        for arg in args.iter().map(|arg| arg.as_str().unwrap()) {
            flags.extend(match arg.split_once('=') {
                // On loopback, all that it does is to close `/metrics`.
                None if arg == "--behind-proxy" => Vec::new(),
                None => vec![arg.to_owned()],
                Some((flag, value)) => vec![
                    flag.to_owned(),
                    match flag {
                        "--data" => data_dir.clone(),
                        "--center" => center.unwrap().quic_address(),
                        _ if value.starts_with('/') => self.path(value),
                        _ if value.starts_with("0.0.0.0:") => "127.0.0.1:0".to_owned(),
                        _ => value.replace("$(POD_NAME)", name),
                    },
                ],
            });
        }
        let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
        let certificate = flags.contains(&"--tls-cert").then_some(&self.certificate);
        let server = match center {
            None => Server::center(Path::new(&data_dir), &flags, certificate).await,
            Some(_) => Server::relay(Path::new(&data_dir), &flags, certificate).await,
        };
        server.ready().await;
        server
    }
}

pub(crate) async fn documents_of(yaml: &str) -> Vec<Value> {
    let to_json = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.stdin))))";
    let run = Run::with_stdin(tool("python3", &["-c", to_json]), yaml.as_bytes()).await.ok();
    serde_json::from_str(&run.stdout).unwrap()
}

async fn helm_template(values: &str) -> Run {
    Run::of(tool("helm", &["template", "fan", &project_path(CHART), "--set", values])).await
}

/// Lints and renders the chart.
async fn manifests(values: &str) -> Vec<Value> {
    Run::of(tool("helm", &["lint", "--strict", &project_path(CHART), "--set", values])).await.ok();
    documents_of(&helm_template(values).await.ok().stdout).await
}

fn named<'a>(manifests: &'a [Value], kind: &str, name: &str) -> Option<&'a Value> {
    manifests.iter().find(|manifest| manifest["kind"] == kind && manifest["metadata"]["name"] == name)
}

fn pod<'a>(manifests: &'a [Value], name: &str) -> &'a Value {
    &named(manifests, "StatefulSet", name).unwrap()["spec"]["template"]["spec"]
}

fn args_of(pod: &Value) -> &[Value] {
    pod["containers"][0]["args"].as_array().unwrap()
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn charts_pods_start_and_pass_their_probes() {
    for values in ["tls.behindProxy=true", "tls.secret=certificate"] {
        let (manifests, host) = (manifests(values).await, Host::new().await);
        let (center_pod, relay_pod) = (pod(&manifests, "fan-center"), pod(&manifests, "fan-relay"));
        let center = host.start("fan-center-0", args_of(center_pod), None).await;
        let relay = host.start("fan-relay-0", args_of(relay_pod), Some(&center)).await;
        for (pod, server) in [(center_pod, &center), (relay_pod, &relay)] {
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
                let get = &pod["containers"][0][probe]["httpGet"];
                assert!(
                    server.url().starts_with(&format!("{}:", get["scheme"].as_str().unwrap().to_lowercase()))
                );
                server.http().get(get["path"].as_str().unwrap()).await.expect(200);
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn chart_on_postgresql_gives_relays_a_service_on_udp_and_tcp_for_each_center() {
    let values = "tls.secret=tls,center.replicas=3,center.postgres.secret=db,center.postgres.tlsSecret=db-ca,\
                  podMonitor.tokenSecret=viewer,relay.resources.limits.cpu=1500m";
    let manifests = manifests(values).await;
    for index in 0..3 {
        let service = &named(&manifests, "Service", &format!("fan-link-{index}")).unwrap()["spec"];
        for (port, protocol) in [(&service["ports"][0], "UDP"), (&service["ports"][1], "TCP")] {
            let target = json!({"name": port["targetPort"], "containerPort": 7401, "protocol": protocol});
            assert_eq!((&port["port"], &port["protocol"]), (&json!(7401), &json!(protocol)));
            assert!(
                pod(&manifests, "fan-center")["containers"][0]["ports"].as_array().unwrap().contains(&target)
            );
        }
        assert_eq!(service["selector"]["statefulset.kubernetes.io/pod-name"], format!("fan-center-{index}"));
        assert!(
            args_of(pod(&manifests, "fan-relay")).contains(&json!(format!("--center=fan-link-{index}:7401")))
        );
    }
    let center = pod(&manifests, "fan-center");
    let store =
        json!({"name": "DELTAFAN_STORE", "valueFrom": {"secretKeyRef": {"name": "db", "key": "url"}}});
    assert!(center["containers"][0]["env"].as_array().unwrap().contains(&store));
    assert!(args_of(center).contains(&json!("--advertise=$(POD_NAME).fan-center-pods:7401")));
    let mount = json!({"name": "postgres", "mountPath": "/etc/deltafan/postgres", "readOnly": true});
    assert!(center["containers"][0]["volumeMounts"].as_array().unwrap().contains(&mount));
    let is_the_ca =
        |volume: &Value| volume["name"] == "postgres" && volume["secret"]["secretName"] == "db-ca";
    assert!(center["volumes"].as_array().unwrap().iter().any(is_the_ca));
    let threads = &pod(&manifests, "fan-relay")["containers"][0]["env"][1];
    assert_eq!(threads["name"], "DELTAFAN_THREADS");
    assert_eq!(threads["valueFrom"]["resourceFieldRef"]["resource"], "limits.cpu");
    assert!(named(&manifests, "PodMonitor", "fan").is_some());
    Host::new().await.start("fan-center-0", args_of(center), None).await;
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn chart_can_run_relays_alone_and_never_shows_them_the_root_key() {
    let manifests = manifests("tls.secret=tls,center.enabled=false,relay.centers={far.example:7401}").await;
    assert!(named(&manifests, "StatefulSet", "fan-center").is_none());
    let relay = pod(&manifests, "fan-relay");
    assert!(args_of(relay).contains(&json!("--center=far.example:7401")));
    assert_eq!(
        relay["volumes"][0]["secret"]["items"],
        json!([{"key": "relay.token", "path": "relay.token"}])
    );
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn chart_gives_each_relay_that_takes_relays_a_service_and_others_join_it() {
    let (manifests, host) =
        (manifests("tls.behindProxy=true,relay.linkService.enabled=true").await, Host::new().await);
    let relay_pod = pod(&manifests, "fan-relay");
    let service = &named(&manifests, "Service", "fan-relay-link-1").unwrap()["spec"];
    assert_eq!(service["selector"]["statefulset.kubernetes.io/pod-name"], "fan-relay-1");
    for (port, protocol) in [(&service["ports"][0], "UDP"), (&service["ports"][1], "TCP")] {
        let target = json!({"name": port["targetPort"], "containerPort": 7401, "protocol": protocol});
        assert!(relay_pod["containers"][0]["ports"].as_array().unwrap().contains(&target));
    }
    let center = host.start("fan-center-0", args_of(pod(&manifests, "fan-center")), None).await;
    let parent = host.start("fan-relay-0", args_of(relay_pod), Some(&center)).await;
    let _site = host.start("site-relay-0", args_of(relay_pod), Some(&parent)).await;
    center.metric_becomes(r#"deltafan_center_relay_info{parent="default-fan-relay-0-}"#, 1.0).await;
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn chart_refuses_values_that_cannot_work() {
    for (values, advice) in [
        ("relay.region=eu", "set tls.secret"),
        ("tls.secret=tls,center.replicas=2", "set center.postgres.secret"),
        ("tls.secret=tls,center.enabled=false", "set relay.centers"),
    ] {
        helm_template(values).await.exits(1).says(advice);
    }
}

#[tokio::test]
async fn compose_files_servers_and_agent_start_and_join() {
    let compose = documents_of(&project_text("deploy/compose.yml")).await.remove(0);
    let args = |service: &str| &compose["services"][service]["command"].as_array().unwrap()[1..];
    let host = Host::new().await;
    let center = host.start("center", args("center"), None).await;
    let eu = host.start("relay-eu", args("relay-eu"), Some(&center)).await;
    let us = host.start("relay-us", args("relay-us"), Some(&center)).await;
    let _site = host.start("relay-site", args("relay-site"), Some(&eu)).await;
    center.metric_becomes("deltafan_center_relay_up", 3.0).await;

    // Twice, as each `docker compose up` runs them again.
    for volume in ["/etc/deltafan/metrics", "/etc/deltafan/edge"] {
        std::fs::create_dir(host.path(volume)).unwrap();
    }
    for job in ["keys", "metrics-token", "edge-token"].repeat(2) {
        let script = args(job)[1].as_str().unwrap().replace("/etc/", &host.path("/etc/"));
        let mut shell = command("sh", &["-ec", &format!("deltafan() {{ '{DELTAFAN}' \"$@\"; }}\n{script}")]);
        shell.env("DELTAFAN_URL", center.url());
        Run::of(shell).await.ok();
    }
    let viewer = std::fs::read_to_string(host.path("/etc/deltafan/metrics/viewer.token")).unwrap();
    assert_eq!(center.http().with_token(viewer.trim()).get("/v1/whoami").await.json()["role"], "viewer");

    let mut agent = command(AGENT, &[]);
    agent.args(args("agent").iter().map(|arg| {
        let arg = arg.as_str().unwrap().replace("=/", &format!("={}", host.path("/")));
        let arg = arg.replace("relay-eu:7410", &eu.address()).replace("relay-us:7410", &us.address());
        arg.replace("0.0.0.0:7420", "127.0.0.1:0")
    }));
    let _agent = Process::spawn("agent", agent);
    let api = center.http().with_token(viewer.trim());
    api.get_until("/v1/channels/demo/status", json!({"version": 1, "acked": 1})).await;
}

#[tokio::test]
async fn systemd_accepts_the_units_and_rates_the_servers_well_confined() {
    let (dir, binaries) = (TempDir::new().unwrap(), Path::new(DELTAFAN).parent().unwrap());
    for name in ["deltafan-center.service", "deltafan-relay.service", "deltafan-agent@.service"] {
        let text = project_text(&format!("deploy/systemd/{name}"));
        write_tree(&dir, &[(name, text.replace("/usr/local/bin", binaries.to_str().unwrap()))]);
        let unit = dir.path().join(name).to_str().unwrap().to_owned();
        // A misspelt setting is only a warning.
        let said = Run::of(tool("systemd-analyze", &["verify", &unit])).await.ok().stderr;
        assert!(!said.contains("deltafan"), "{said}");
        if !name.contains('@') {
            Run::of(tool("systemd-analyze", &["security", "--offline=true", "--threshold=20", &unit]))
                .await
                .ok();
        }
    }
}

#[tokio::test]
async fn servers_start_from_the_units_configuration_files() {
    let host = Host::new().await;
    let configuration = |name: &str| {
        let text = project_text(&format!("deploy/systemd/{name}"));
        write_tree(&host.root, &[(name, text.replace("\"/", &format!("\"{}", host.path("/"))))]);
        vec![json!(format!("--config=/{name}")), json!("--tls-cert=/etc/deltafan/tls/cert.pem")]
    };
    std::fs::copy(host.path("/etc/deltafan/keys/relay.token"), host.path("/etc/deltafan/relay.token"))
        .unwrap();
    let center_args = [configuration("center.toml"), vec![json!("--keys=/etc/deltafan/keys")]].concat();
    let center = host.start("center", &center_args, None).await;
    let relay_args = [configuration("relay.toml"), vec![json!("--center=")]].concat();
    let _relay = host.start("relay", &relay_args, Some(&center)).await;
    center.metric_becomes(r#"deltafan_center_relay_up{region="eu"}"#, 1.0).await;
}

#[tokio::test]
#[ignore = "needs helm; `scripts/test all` runs it"]
async fn charts_relays_in_two_clusters_with_one_release_name_both_stay_joined() {
    let (manifests, here, there) = (manifests("tls.secret=tls").await, Host::new().await, Host::new().await);
    let token = "/etc/deltafan/keys/relay.token";
    std::fs::copy(here.path(token), there.path(token)).unwrap();
    let center = here.start("fan-center-0", args_of(pod(&manifests, "fan-center")), None).await;
    let relay_args = args_of(pod(&manifests, "fan-relay"));
    let _near = here.start("fan-relay-0", relay_args, Some(&center)).await;
    let _far = there.start("fan-relay-0", relay_args, Some(&center)).await;
    center.metric_becomes("deltafan_center_relay_up", 2.0).await;
    assert!(center.log().contains("default-fan-relay-0-"));
}
