//! Webhooks whose receivers do not take every event.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::fleet::*;

struct Post {
    at: Instant,
    size_bytes: usize,
    event: Value,
}

struct Receiver {
    url: String,
    posts: Arc<Mutex<Vec<Post>>>,
}

impl Receiver {
    /// `respond` is given the event, and the number of posts that came before it.
    async fn start(respond: fn(&Value, usize) -> Response) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/private-path", listener.local_addr().unwrap());
        let posts = Arc::new(Mutex::new(Vec::new()));
        let received = Arc::clone(&posts);
        let take = async move |body: String| {
            let event = serde_json::from_str(&body).unwrap();
            let mut posts = received.lock();
            let response = respond(&event, posts.len());
            posts.push(Post { at: Instant::now(), size_bytes: body.len(), event });
            response
        };
        let router = axum::Router::new().route("/private-path", axum::routing::post(take));
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { url, posts }
    }

    /// Waits for this many posts, and gives the version in each post so far.
    async fn versions_after(&self, posts: usize) -> Value {
        eventually("the webhook is posted to", async || self.posts.lock().len() >= posts).await;
        self.posts.lock().iter().map(|post| post.event["version"].clone()).collect()
    }
}

fn status_if(condition: bool, status: StatusCode) -> Response {
    if condition { status } else { StatusCode::OK }.into_response()
}

#[tokio::test]
async fn an_event_that_is_refused_for_good_is_recorded_and_passed_over() {
    let receiver =
        Receiver::start(|event, _| status_if(event["version"] != 2, StatusCode::BAD_REQUEST)).await;
    let flags = ["--webhook", &receiver.url, "--webhook-events", "version.*,webhook.*"];
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    fleet.put("waf", "rule", "1").await;
    let refusal = fleet.event("webhook.refused").await;
    fleet.put("waf", "rule", "2").await;

    // The receiver refuses the record of its refusal too, and that makes no further one.
    assert_eq!(receiver.versions_after(3).await, json!([1, null, 2]));
    assert_eq!(fleet.events("webhook.*").await.len(), 1);
    assert_eq!(refusal["details"]["cursor"], fleet.events("version.*").await[0]["cursor"]);
    assert_eq!(refusal["details"]["status"], 400);
    assert!(!refusal.to_string().contains("private-path"));
}

#[tokio::test]
async fn a_receiver_is_left_alone_for_as_long_as_it_asks() {
    let receiver = Receiver::start(|_, earlier| match earlier {
        0 => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        _ => StatusCode::OK.into_response(),
    })
    .await;
    let flags = ["--webhook", &receiver.url, "--webhook-events", "version.*"];
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    fleet.put("waf", "rule", "1").await;
    assert_eq!(receiver.versions_after(2).await, json!([1, 1]));
    let posts = receiver.posts.lock();
    assert!(posts[1].at - posts[0].at >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_receiver_that_is_gone_gets_nothing_until_the_center_restarts_and_then_gets_the_rest() {
    let gone = Receiver::start(|_, earlier| status_if(earlier == 0, StatusCode::GONE)).await;
    let other = Receiver::start(|_, _| StatusCode::OK.into_response()).await;
    let flags = ["--webhook", &gone.url, "--webhook", &other.url, "--webhook-events", "version.*"];
    let mut fleet = Fleet::builder().center_flags(&flags).start(0).await;
    fleet.put("waf", "rule", "1").await;
    fleet.event("webhook.gone").await;
    fleet.put("waf", "rule", "2").await;
    other.versions_after(2).await;
    assert_eq!(gone.versions_after(1).await, json!([1]));

    fleet.center.restart().await;
    assert_eq!(gone.versions_after(3).await, json!([1, 1, 2]));
}

#[tokio::test]
async fn the_post_of_a_rollback_is_small_however_much_the_edges_said() {
    let receiver = Receiver::start(|_, _| StatusCode::OK.into_response()).await;
    let flags = ["--webhook", &receiver.url, "--webhook-events", "rollout.rolled_back"];
    let fleet = Fleet::builder().center_flags(&flags).start(1).await;
    fleet.put("waf", "rule", "old").await;
    let mut edges = Vec::new();
    for number in 0..20 {
        let edge = edges.push_mut(fleet.subscribed(0, &format!("edge-{number}"), "waf").await);
        edge.update_to(1).await;
        edge.ack("waf", 1).await;
    }
    fleet.status_becomes("waf", json!({"acked": 20})).await;
    let _put = fleet.spawn(&["put", "waf", "rule", "new", "--rollout", "100%", "--gate", "1"]);
    for (number, edge) in edges.iter_mut().enumerate() {
        edge.update_to(2).await;
        edge.nack("waf", 2, &format!("{number} {}", "@".repeat(1000))).await;
    }

    receiver.versions_after(1).await;
    let post = &receiver.posts.lock()[0];
    assert!(post.size_bytes < 8 << 10, "{}", post.size_bytes);
    assert_eq!(post.event["details"]["shortened"], true);
}
