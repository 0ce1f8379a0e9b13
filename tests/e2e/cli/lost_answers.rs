//! What the command line does when a publish goes through and its answer does not.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::fleet::Fleet;

#[derive(PartialEq)]
pub(super) enum Fate {
    Pass,
    LoseAnswer,
}

/// Stands before the center, one request a connection, and asks `fate` about each POST by its number.
pub(super) struct Proxy {
    pub(super) url: String,
    bodies: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Proxy {
    pub(super) async fn start<F: Future<Output = Fate> + Send>(
        fleet: &Fleet,
        fate: impl Fn(usize) -> F + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), bodies: Arc::default() };
        let (bodies, center) = (proxy.bodies.clone(), fleet.center.address());
        tokio::spawn(async move {
            loop {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.unwrap() > 0 {}
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
                client.read_exact(&mut body).await.unwrap();

                let mut is_lost = false;
                if head.starts_with("POST") {
                    let number = bodies.lock().unwrap().len();
                    bodies.lock().unwrap().push(body.clone());
                    let deciding = fate(number);
                    is_lost = deciding.await == Fate::LoseAnswer;
                }
                let mut center = TcpStream::connect(&center).await.unwrap();
                let head = head.replacen("\r\n", "\r\nconnection: close\r\n", 1);
                center.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
                let mut answer = Vec::new();
                center.read_to_end(&mut answer).await.unwrap();
                if !is_lost {
                    client.write_all(&answer).await.unwrap();
                }
            }
        });
        proxy
    }

    pub(super) fn writes(&self) -> Vec<Value> {
        self.bodies.lock().unwrap().iter().map(|body| serde_json::from_slice(body).unwrap()).collect()
    }
}

#[tokio::test]
async fn write_whose_answers_are_lost_happens_once_and_exits_0() {
    let fleet = Fleet::start(0).await;
    for value in ["one", "two", "three"] {
        fleet.put("state", "k", value).await;
    }
    // Each of these would do something else if it ran a second time.
    for (args, channel, version) in [
        (&["send", "purges", "/a"][..], "purges", 1),
        (&["rollback", "state"], "state", 4),
        (&["put", "state", "k", "four", "--if-version", "4"], "state", 5),
    ] {
        let proxy =
            Proxy::start(&fleet, async |write| if write < 2 { Fate::LoseAnswer } else { Fate::Pass }).await;
        let answer = fleet.cli(&[args, &["--json", "--url", &proxy.url]].concat()).await.ok().json();
        assert_eq!((answer["version"].as_u64(), answer["created"].as_bool()), (Some(version), Some(true)));
        assert_eq!(fleet.status(channel).await["version"], version);
    }
}

#[tokio::test]
async fn promote_and_abort_whose_answers_are_lost_happen_once_and_exit_0() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "old").await;
    let _agents = ["first", "second", "third"]
        .map(|name| fleet.agent(&[0], name, "waf", &["--label", &format!("turn={name}")]));
    fleet.status_becomes("waf", json!({"acked": 3})).await;
    let plan = ["--rollout", "turn=first,turn=second,100%", "--bake", "1h", "--detach"];
    fleet.cli(&[&["put", "waf", "rule", "new"][..], &plan].concat()).await.ok();

    for (command, result) in [("promote", "still running, in wave 2 of 3"), ("abort", "by version 3")] {
        let proxy =
            Proxy::start(&fleet, async |write| if write < 2 { Fate::LoseAnswer } else { Fate::Pass }).await;
        fleet.cli(&["rollout", command, "waf", "--url", &proxy.url]).await.ok().says(result);
        assert_eq!(proxy.writes().len(), 3);
    }
    assert_eq!(fleet.events("rollout.promoted").await.len(), 1);

    // A promote that names no wave is as safe, and its key outlasts a restart.
    fleet.cli(&[&["put", "waf", "rule", "newer"][..], &plan].concat()).await.ok();
    for _ in 0..2 {
        let api = fleet.api().with_header("idempotency-key", "once");
        assert_eq!(
            api.post("/v1/channels/waf/rollout/promote", &json!({})).await.expect(200).json()["wave"],
            1
        );
        api.post("/v1/channels/waf/rollout/abort", &json!({})).await.refused(422, "idempotency_mismatch");
        fleet.center.restart().await;
        fleet.center.ready().await;
    }
}

#[tokio::test]
async fn write_that_is_never_answered_says_so_and_exits_3() {
    let fleet = Fleet::start(0).await;
    let proxy = Proxy::start(&fleet, async |_| Fate::LoseAnswer).await;
    fleet
        .cli(&["send", "c", "/a", "--url", &proxy.url, "--retry-for", "200ms"])
        .await
        .exits(3)
        .says("cannot tell");
    assert_eq!(fleet.status("c").await["version"], 1);
}

#[tokio::test]
async fn write_to_a_center_that_is_down_exits_1() {
    let mut fleet = Fleet::start(0).await;
    fleet.center.kill();
    fleet.cli(&["put", "c", "k", "v", "--retry-for", "100ms"]).await.exits(1).says(&fleet.center.url());
}
