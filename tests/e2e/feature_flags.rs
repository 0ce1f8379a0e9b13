//! `examples/feature-flags`: a public channel behind a real nginx cache.

use std::time::Instant;

use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::fleet::*;

const SNAPSHOT: &str = "/v1/channels/flags/snapshot";

async fn flags_behind_a_cache() -> (Fleet, Nginx) {
    let fleet = Fleet::builder().relay_flags(&["--public-max-age", "2s"]).start(1).await;
    fleet.put("flags", "dark-mode", "on").await;
    fleet.api().send(Method::PATCH, "/v1/channels/flags/settings", r#"{"public":true}"#).await.expect(200);
    fleet.relays[0].http().get_until(SNAPSHOT, json!({"version": 1})).await;
    let cache = project_text("examples/feature-flags/cache.conf")
        .replace("127.0.0.1:8080", "{listen}")
        .replace("127.0.0.1:7410", &fleet.relays[0].address());
    let nginx = Nginx::start(&cache).await;
    (fleet, nginx)
}

fn start_app(nginx: &Nginx, key: &str) -> Process {
    let app = project_path("examples/feature-flags/app.py");
    let args = [&app, "--url", &nginx.url(), &format!("--key={key}"), "--every", "0.1"];
    Process::spawn("app.py", tool("python3", &args))
}

/// Polls `count` times on one connection, as apps that hold the current flags would.
async fn poll_unchanged(port: u16, etag: &str, count: usize) {
    let mut connection = BufReader::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
    let request = format!("GET {SNAPSHOT} HTTP/1.1\r\nHost: flags\r\nIf-None-Match: {etag}\r\n\r\n");
    for _ in 0..count {
        connection.write_all(request.as_bytes()).await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(connection.read_line(&mut head).await.unwrap(), 0, "nginx hung up after {head}");
        }
        assert!(head.starts_with("HTTP/1.1 304"), "{head}");
    }
}

#[tokio::test]
async fn ten_thousand_polls_reach_the_relay_as_a_handful() {
    let (fleet, nginx) = flags_behind_a_cache().await;
    let pulls = async || fleet.relays[0].metric("deltafan_relay_pulls_total").await;
    let (before, started) = (pulls().await, Instant::now());
    let first = nginx.http().get(SNAPSHOT).await.expect(200);

    let apps = (0..20).map(|_| poll_unchanged(nginx.port, first.header("etag").unwrap(), 500));
    within("10,000 polls", futures_util::future::join_all(apps)).await;

    let (reached, seconds) = (pulls().await - before, started.elapsed().as_secs_f64());
    eprintln!("{reached} of 10,000 polls reached the relay, in {seconds:.1} s");
    assert!((1.0..=2.0 + seconds).contains(&reached), "{reached} reached the relay in {seconds} s");
}

#[tokio::test]
async fn app_follows_the_flags_and_they_outlive_the_relay() {
    let (mut fleet, nginx) = flags_behind_a_cache().await;
    let keys = fleet.center.http().get("/v1/keys").await.json();
    let key = keys["keys"][0].as_str().unwrap();
    let mut app = start_app(&nginx, key);
    app.prints(r#"version 1: {"dark-mode": "on"}"#).await;
    fleet.put("flags", "dark-mode", "off").await;
    app.prints(r#"version 2: {"dark-mode": "off"}"#).await;

    fleet.relays[0].kill();
    // The cache keeps a copy for each encoding, and this is the app's.
    let as_app = nginx.http().with_header("accept-encoding", "identity");
    let is_stale = async || as_app.get(SNAPSHOT).await.expect(200).header("x-cache") == Some("STALE");
    eventually("the cache serves its expired copy", is_stale).await;
    start_app(&nginx, key).prints(r#"version 2: {"dark-mode": "off"}"#).await;
}

#[tokio::test]
async fn app_refuses_flags_that_its_key_did_not_sign() {
    let (_fleet, nginx) = flags_behind_a_cache().await;
    let other = Fleet::start(0).await.center.http().get("/v1/keys").await.json();
    let mut app = start_app(&nginx, other["keys"][0].as_str().unwrap());
    app.logs("keeping version 0: InvalidSignature").await;
    assert_eq!(app.stdout(), "");
}

#[tokio::test]
async fn nginx_accepts_the_examples_configuration() {
    let dir = tempfile::tempdir().unwrap();
    let configuration = project_path("examples/feature-flags/nginx.conf");
    let args = ["-t", "-e", "stderr", "-p", dir.path().to_str().unwrap(), "-c", &configuration];
    Run::of(tool("nginx", &args)).await.ok();
}
