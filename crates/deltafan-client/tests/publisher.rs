//! What the publisher concludes when responses go missing, against a scripted server.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use deltafan_client::publisher::api::{ErrorCode, Published};
use deltafan_client::publisher::{Publisher, PublisherError};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

/// What the server does with a request.
#[derive(Clone, Copy)]
enum Step {
    Hang,
    Close,
    /// Refuses as a center does, with this status and code.
    Refuse(u16, &'static str),
    /// Responds with this status and a page, as a proxy does.
    Foreign(u16),
    Accept,
}

/// Starts a server that takes the next step for each request, and repeats the last step for good. Gives its URL, and
/// the idempotency key of each request so far.
async fn server(script: &[Step]) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let keys = Arc::new(Mutex::new(Vec::new()));
    let seen = keys.clone();
    let script = script.to_vec();
    tokio::spawn(async move {
        let mut hanging = Vec::new();
        for step in script.iter().chain(script.last().into_iter().cycle()) {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
            let length = header("content-length: ").map_or(0, |length| length.parse().unwrap());
            stream.read_exact(&mut vec![0; length]).await.unwrap();
            seen.lock().unwrap().push(header("idempotency-key: ").unwrap_or_default().to_owned());
            let (status, body) = match *step {
                Step::Hang => {
                    hanging.push(stream);
                    continue;
                }
                Step::Close => continue,
                Step::Refuse(status, code) => {
                    (status, format!(r#"{{"error":{{"code":"{code}","message":"no"}}}}"#))
                }
                Step::Foreign(status) => (status, "<html>".to_owned()),
                Step::Accept => {
                    (201, format!(r#"{{"channel":"c","version":7,"digest":"{:064}","created":true}}"#, 0))
                }
            };
            let length = body.len();
            let response =
                format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    });
    (url, keys)
}

/// An address that refuses connections for as long as the socket lives.
fn closed_port() -> (String, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

fn publisher(urls: &[&str], retry_ms: u64) -> Publisher {
    Publisher::builder(urls.to_vec(), "token").retry_for(Duration::from_millis(retry_ms)).build().unwrap()
}

async fn put(publisher: &Publisher) -> Result<Published, PublisherError> {
    publisher.put(&"c".parse().unwrap(), "k".parse().unwrap(), "v").await
}

#[tokio::test]
async fn lost_responses_are_retried_under_one_key_and_the_next_write_gets_another() {
    let script = [Step::Close, Step::Foreign(502), Step::Refuse(503, "outcome_unknown"), Step::Accept];
    let (url, keys) = server(&script).await;
    let publisher = publisher(&[&url], 30_000);
    assert_eq!(put(&publisher).await.unwrap().version.get(), 7);
    put(&publisher).await.unwrap();
    let keys = keys.lock().unwrap();
    assert_eq!(keys.len(), 5);
    assert!(keys[..4].iter().all(|key| *key == keys[0] && !key.is_empty()));
    assert_ne!(keys[4], keys[0]);
}

#[tokio::test]
async fn dead_and_silent_centers_are_passed_over_and_then_avoided() {
    let (dead, _socket) = closed_port();
    let (silent, silent_keys) = server(&[Step::Hang]).await;
    let (live, live_keys) = server(&[Step::Accept]).await;
    let builder = Publisher::builder([dead, silent, live], "token").answer_timeout(Duration::from_secs(1));
    let publisher = builder.build().unwrap();
    put(&publisher).await.unwrap();
    put(&publisher).await.unwrap();
    assert_eq!(*silent_keys.lock().unwrap(), live_keys.lock().unwrap()[..1]);
}

#[tokio::test]
async fn write_that_never_left_or_was_turned_away_changed_nothing() {
    let (dead, _socket) = closed_port();
    assert!(matches!(put(&publisher(&[&dead], 50)).await, Err(PublisherError::Unreachable(_))));
    let (url, _) = server(&[Step::Refuse(503, "unavailable")]).await;
    assert_eq!(put(&publisher(&[&url], 50)).await.unwrap_err().code(), Some(ErrorCode::Unavailable));
    let (url, _) = server(&[Step::Foreign(404)]).await;
    assert!(matches!(put(&publisher(&[&url], 50)).await, Err(PublisherError::NotACenter(_))));
}

#[tokio::test]
async fn doubt_is_lifted_only_by_a_center_that_looked_for_the_key() {
    for last in [Step::Close, Step::Refuse(503, "unavailable"), Step::Refuse(401, "token_expired")] {
        let (url, _) = server(&[Step::Close, last]).await;
        assert!(matches!(put(&publisher(&[&url], 100)).await, Err(PublisherError::OutcomeUnknown(_))));
    }
    let (url, _) = server(&[Step::Close, Step::Refuse(409, "version_conflict")]).await;
    assert_eq!(put(&publisher(&[&url], 30_000)).await.unwrap_err().code(), Some(ErrorCode::VersionConflict));
}

#[tokio::test]
async fn call_that_would_happen_twice_is_not_repeated() {
    let (url, requests) = server(&[Step::Close]).await;
    let result = publisher(&[&url], 30_000).rotate_keys().await;
    assert!(matches!(result, Err(PublisherError::OutcomeUnknown(_))));
    assert_eq!(requests.lock().unwrap().len(), 1);
}

#[tokio::test]
async fn calls_can_be_spawned_on_other_threads() {
    let (url, _) = server(&[Step::Refuse(404, "not_found"), Step::Accept]).await;
    let publisher = publisher(&[&url], 0);
    let push = async move {
        publisher.replace(&"c".parse().unwrap(), &Default::default(), &Default::default()).await
    };
    assert!(tokio::spawn(push).await.unwrap().unwrap().created);
}

#[test]
fn address_without_a_scheme_is_refused_with_an_example() {
    let error = Publisher::builder(["localhost:7400"], "token").build().unwrap_err();
    assert!(error.to_string().contains("http://127.0.0.1:7400"), "{error}");
}
