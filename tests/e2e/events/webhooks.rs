use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;

use super::text_of;
use crate::fleet::*;

const SECRETS: [&str; 2] =
    ["whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3", "whsec_ZmVkY2JhOTg3NjU0MzIxMGZlZGNiYTk4"];

#[derive(Default)]
struct Received {
    /// What every post gets. Without one, posts hang.
    status: Option<StatusCode>,
    posts: usize,
    /// Those that got a 200, each id once.
    taken: Vec<(String, Value)>,
}

struct Receiver {
    url: String,
    received: Arc<Mutex<Received>>,
}

impl Receiver {
    async fn start(status: Option<StatusCode>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/private-path", listener.local_addr().unwrap());
        let received = Arc::new(Mutex::new(Received { status, ..Received::default() }));
        let shared = received.clone();
        let take = async move |headers: HeaderMap, body: String| {
            let (id, event) = (headers["webhook-id"].to_str().unwrap(), serde_json::from_str(&body).unwrap());
            let status = shared.lock().take(id, event);
            if let Some(status) = status { status } else { std::future::pending().await }
        };
        let router = axum::Router::new().route("/private-path", axum::routing::post(take));
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { url, received }
    }

    async fn is_posted_to(&self, times: usize) {
        eventually("the webhook is tried", async || self.received.lock().posts >= times).await;
    }

    /// Waits until the event of this version is taken, and returns all that are.
    async fn takes(&self, version: u64) -> Vec<Value> {
        self.received.lock().status = Some(StatusCode::OK);
        let taken = || self.received.lock().taken.iter().map(|(_, event)| event.clone()).collect::<Vec<_>>();
        eventually("the event is taken", async || taken().iter().any(|it| it["version"] == version)).await;
        taken()
    }
}

impl Received {
    fn take(&mut self, id: &str, event: Value) -> Option<StatusCode> {
        self.posts += 1;
        if self.status == Some(StatusCode::OK) && self.taken.iter().all(|(known, _)| known != id) {
            self.taken.push((id.to_owned(), event));
        }
        self.status
    }
}

#[tokio::test]
async fn the_standard_webhooks_library_accepts_each_secret_of_the_file_and_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        write_tree(dir.path(), &[(name, text)]);
        dir.path().join(name).to_str().unwrap().to_owned()
    };
    let (mut receivers, mut urls) = (Vec::new(), Vec::new());
    for secret in SECRETS.into_iter().chain(["whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"]) {
        let args = [&*project_path("examples/webhook/receiver.py"), &file(secret, secret), "0"];
        let receiver = receivers.push_mut(Process::spawn("receiver", tool("python3", &args)));
        urls.push(format!("--webhook={}", receiver.prints("listening").await.rsplit(' ').next().unwrap()));
    }
    let secrets = file("both", &format!("\u{feff}{}\r\n{}\r\n", SECRETS[0], SECRETS[1]));
    let flags: Vec<_> = urls.iter().map(String::as_str).chain(["--webhook-secret-file", &secrets]).collect();
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    fleet.cli(&["put", "waf", "rule", "deny", "-m", "größer"]).await.ok();
    for receiver in &mut receivers[..2] {
        receiver.prints("published version 1 of waf (1 key): größer").await;
    }
    receivers[2].prints("refused").await;

    let (data, weak) = (dir.path().join("center"), file("weak", "hunter2"));
    let args = ["--data", data.to_str().unwrap(), &urls[0], "--webhook-secret-file", &weak];
    Run::of(command(CENTER, &args)).await.exits(1).says("at least 24 bytes in base64");
}

#[tokio::test]
async fn a_receiver_that_hangs_delays_nobody_and_gets_all_in_order_after_a_crash() {
    let (slow, quick) = (Receiver::start(None).await, Receiver::start(Some(StatusCode::OK)).await);
    let flags = ["--webhook", &slow.url, "--webhook", &quick.url, "--webhook-events", "version.*"];
    let mut fleet = Fleet::builder().center_flags(&flags).start(0).await;
    for number in 1..=20 {
        fleet.put("waf", "rule", &number.to_string()).await;
    }
    let events = fleet.events("version.*").await;
    assert_eq!(quick.takes(20).await, events);
    slow.is_posted_to(1).await;

    fleet.center.kill();
    slow.received.lock().status = Some(StatusCode::OK);
    fleet.center.restart().await;
    assert_eq!(slow.takes(20).await, events);
}

#[tokio::test]
async fn a_standby_goes_on_where_the_active_center_stopped() {
    let (postgres, receiver) = (Postgres::start().await, Receiver::start(Some(StatusCode::OK)).await);
    let flags = ["--store", &postgres.url(), "--webhook", &receiver.url, "--webhook-events", "version.*"];
    let mut fleet = Fleet::builder().center_flags(&flags).start(0).await;
    let keys = fleet.path("center/keys");
    let standby =
        Server::center(&fleet.dir().join("standby"), &[&flags[..], &["--keys", &keys]].concat(), None).await;
    fleet.put("waf", "rule", "1").await;
    receiver.takes(1).await;
    receiver.received.lock().status = Some(StatusCode::INTERNAL_SERVER_ERROR);
    fleet.put("waf", "rule", "2").await;
    fleet.put("waf", "rule", "3").await;
    assert!(!fleet.center.logs("a webhook fails").await.contains("private-path"));

    fleet.center.kill();
    let versions: Vec<_> = receiver.takes(3).await.iter().map(|event| event["version"].clone()).collect();
    assert_eq!(versions, [1, 2, 3]);
    eventually("they are counted", async || {
        standby.metric("deltafan_center_webhook_events_total").await >= 2.0
    })
    .await;
}

#[tokio::test]
async fn a_receiver_that_was_away_too_long_is_told_that_it_missed_events() {
    let receiver = Receiver::start(Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    let flags = ["--webhook", &receiver.url, "--webhook-events", "version.*", "--events-size", "2KiB"];
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    fleet.put("waf", "rule", "1").await;
    receiver.is_posted_to(1).await;
    for number in 2..=30 {
        fleet.put("waf", "rule", &number.to_string()).await;
    }
    eventually("old events are gone", async || fleet.events("*").await.len() < 15).await;
    let taken = receiver.takes(30).await;
    assert_eq!(text_of(&taken[..2], "type"), ["version.published", "webhook.missed"]);
}
