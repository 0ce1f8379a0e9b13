//! What RFC 6455 and RFC 9110 ask of both servers, where stock clients would not show it.

use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fleet::*;

const HANDSHAKE: &str = "GET /v1/ws HTTP/1.1\r\nHost: relay\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\n\
                         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==";

async fn send(server: &Server, token: &str, head: &str, body: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).await.unwrap();
    let head = format!("{head}\r\nAuthorization: Bearer {token}\r\n\r\n");
    socket.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
    socket
}

/// Reads a response's head, and no more.
async fn head_of(socket: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(within("a response", socket.read_u8()).await.unwrap().into());
    }
    head
}

/// A short frame, under a mask of zeros.
fn frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    [&[first_byte, 0x80 | payload.len() as u8, 0, 0, 0, 0], payload].concat()
}

/// The next frame that is not a ping.
async fn next_frame(socket: &mut TcpStream) -> (u8, Vec<u8>) {
    loop {
        let [first_byte, length] = within("a frame", socket.read_u16()).await.unwrap().to_be_bytes();
        let mut payload = vec![0; length.into()];
        socket.read_exact(&mut payload).await.unwrap();
        if first_byte != 0x89 {
            return (first_byte, payload);
        }
    }
}

#[tokio::test]
async fn websocket_is_closed_with_the_code_that_its_fault_calls_for() {
    let fleet = Fleet::start(1).await;
    let close = |code: u16, reason: &[u8]| frame(0x88, &[&code.to_be_bytes(), reason].concat());
    let mut cases = vec![
        (frame(0x81, b"\"\xff\""), 1007),
        (frame(0x81, b"\"\xed\xa0\x80\""), 1007),
        ([frame(0x01, b"\"\xc3"), frame(0x80, b"\"")].concat(), 1007),
        (close(1000, b"\xff"), 1007),
        (frame(0x88, &[3]), 1002),
        (frame(0x83, b""), 1002),
        (frame(0x80, b"{}"), 1002),
        (frame(0x88, b""), 1000),
    ];
    cases.extend([0, 999, 1004, 1005, 1006, 1015, 2999, 5000].map(|code| (close(code, b""), 1002)));
    cases.extend([1000, 1001, 1011, 3000, 4999].map(|code| (close(code, "adiós".as_bytes()), 1000_u16)));
    for (frames, code) in cases {
        let mut socket = send(&fleet.relays[0], &fleet.edge_token, HANDSHAKE, &frames).await;
        assert!(head_of(&mut socket).await.contains(" 101 "));
        let (first_byte, payload) = next_frame(&mut socket).await;
        assert_eq!((first_byte, &payload[..2]), (0x88, &code.to_be_bytes()[..]), "{frames:?}");
    }

    let split_character = [frame(0x01, b"{\"type\":\"ping\",\"x\":\"\xc3"), frame(0x80, b"\xa9\"}")].concat();
    let mut socket = send(&fleet.relays[0], &fleet.edge_token, HANDSHAKE, &split_character).await;
    head_of(&mut socket).await;
    assert!(String::from_utf8(next_frame(&mut socket).await.1).unwrap().contains("pong"));
}

#[tokio::test]
async fn loose_handshake_is_refused_and_told_what_is_taken() {
    let fleet = Fleet::start(1).await;
    for (right, wrong, status) in [
        ("HTTP/1.1", "HTTP/1.0", " 426 "),
        (", Upgrade", "", " 426 "),
        ("Version: 13", "Version: 8", " 426 "),
        ("Host: relay\r\n", "", " 400 "),
        ("MDEyMzQ1Njc4OWFiY2RlZg==", "c2hvcnQ=", " 400 "),
        ("Zg==", "Zg==\r\nSec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==", " 400 "),
    ] {
        let mut socket =
            send(&fleet.relays[0], &fleet.edge_token, &HANDSHAKE.replace(right, wrong), b"").await;
        let head = head_of(&mut socket).await;
        assert!(head.contains(status), "{wrong:?} for {right:?}: {head}");
        assert!(head.contains("sec-websocket-version: 13") && head.contains("upgrade: websocket"), "{head}");
    }
}

#[tokio::test]
async fn wrong_method_is_told_the_right_ones() {
    let fleet = Fleet::start(1).await;
    for (http, path, allowed) in [
        (fleet.relay_api(0), "/v1/channels/waf/acks", "POST, OPTIONS"),
        (fleet.relay_api(0), "/healthz", "GET, HEAD, OPTIONS"),
        (fleet.api(), "/v1/whoami", "GET,HEAD"),
        (fleet.api(), "/", "GET,HEAD"),
    ] {
        assert_eq!(http.send(Method::PATCH, path, "").await.expect(405).header("allow"), Some(allowed));
    }
}

#[tokio::test]
async fn client_that_closes_its_own_half_gets_its_response() {
    let fleet = Fleet::start(1).await;
    let (center, relay) = ((&fleet.center, &fleet.admin_token), (&fleet.relays[0], &fleet.edge_token));
    for ((server, token), call, body, status) in [
        (center, "GET /healthz", "", " 200 "),
        (center, "PUT /v1/channels/waf/keys/rule", "deny", " 201 "),
        (relay, "GET /v1/channels/waf/updates?since=0&edge=e", "", " 200 "),
        (relay, "POST /v1/channels/waf/acks?edge=e", r#"{"type":"ack","version":1}"#, " 204 "),
        (relay, "GET /v1/channels/waf/updates?since=1&edge=e&wait=55", "", " 304 "),
    ] {
        let head = format!("{call} HTTP/1.1\r\nHost: deltafan\r\nContent-Length: {}", body.len());
        let mut socket = send(server, token, &head, body.as_bytes()).await;
        socket.shutdown().await.unwrap();
        let mut response = String::new();
        within(call, socket.read_to_string(&mut response)).await.unwrap();
        assert!(response.starts_with(&format!("HTTP/1.1{status}")), "{call}: {response:?}");
    }
}

#[tokio::test]
async fn write_with_a_header_that_would_change_its_meaning_stores_nothing() {
    let fleet = Fleet::start(1).await;
    let path = "/v1/channels/waf/keys/rule";
    for (http, method, path) in
        [(fleet.api(), Method::PUT, path), (fleet.relay_api(0), Method::POST, "/v1/channels/waf/acks?edge=e")]
    {
        let reply = http.with_header("content-encoding", "gzip").send(method, path, [0x1f, 0x8b]).await;
        assert_eq!(reply.header("accept-encoding"), Some("identity"));
        reply.refused(415, "unsupported_encoding");
    }
    for (name, value) in [("content-range", "bytes 0-1/9"), ("if-match", "\"1\""), ("if-none-match", "*")] {
        fleet.api().with_header(name, value).put(path, "de").await.refused(400, "bad_request");
    }
    let head = format!("PUT {path} HTTP/1.1\r\nHost: center\r\nTransfer-Encoding: gzip, chunked");
    let mut socket = send(&fleet.center, &fleet.admin_token, &head, b"1\r\nx\r\n0\r\n\r\n").await;
    assert!(head_of(&mut socket).await.contains(" 415 "));
    fleet.api().get(path).await.expect(404);
    fleet.api().with_header("content-encoding", "identity").put(path, "deny").await.expect(201);
}
