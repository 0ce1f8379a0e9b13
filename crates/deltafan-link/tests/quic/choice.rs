//! The choice between the two kinds of link.

use deltafan_link::quic::{DEFAULT_LINK_TIMEOUT, LinkKind, Proxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::path::{Conditions, Path};
use crate::*;

/// A handshake on QUIC takes fewer packets than this, and the dialer's check of whether UDP works takes more.
const PACKETS_FOR_A_HANDSHAKE_ONLY: usize = 30;
/// The first part of this name is over the 63 bytes that DNS allows, so the resolver fails without asking anyone.
const UNKNOWN: &str = "a-name-that-only-the-proxy-knows-and-that-is-too-long-to-be-a-label.invalid:7401";

async fn behind_firewall(listener: &Listener<Parcel>, udp_packets_per_flow: usize) -> Path {
    Path::new(Conditions { udp_packets_per_flow, ..Conditions::perfect(listener.local_addr()) }).await
}

async fn failure(dialer: Dialer, address: &str) -> String {
    dial_by(&dialer, address).await.unwrap_err().to_string()
}

#[tokio::test]
async fn quic_is_preferred() {
    let listener = listen("127.0.0.1:0");
    let (center, relay) = link_by(&dialer(LinkChoice::Auto, PATIENT), &listener, listener.local_addr()).await;
    assert_eq!((center.sender.kind(), relay.sender.kind()), (LinkKind::Quic, LinkKind::Quic));
}

#[tokio::test]
async fn relay_moves_to_tcp_at_once_if_udp_is_blocked_and_returns_to_quic_when_udp_works() {
    let listener = listen("127.0.0.1:0");
    let dialer = dialer(LinkChoice::Auto, PATIENT * 2);
    let path = behind_firewall(&listener, 0).await;
    let (mut center, mut relay) = timeout(PATIENT, link_by(&dialer, &listener, &path.address)).await.unwrap();
    assert_eq!((center.sender.kind(), relay.sender.kind()), (LinkKind::Tcp, LinkKind::Tcp));

    path.change(|path| path.udp_packets_per_flow = usize::MAX);
    assert!(matches!(timeout(PATIENT, relay.receiver.recv()).await, Ok(Err(LinkError::UdpIsBack))));
    assert!(reason_given_to(&mut center).await.contains("moves from TCP to QUIC"));
    let (_center, relay) = link_by(&dialer, &listener, &path.address).await;
    assert_eq!(relay.sender.kind(), LinkKind::Quic);
}

#[tokio::test]
async fn relay_moves_to_tcp_after_a_firewall_has_silenced_two_quic_links() {
    let listener = listen("127.0.0.1:0");
    let dialer = dialer(LinkChoice::Auto, DEFAULT_LINK_TIMEOUT);
    let path = behind_firewall(&listener, PACKETS_FOR_A_HANDSHAKE_ONLY).await;
    for _ in 0..2 {
        let (center, mut relay) = link_by(&dialer, &listener, &path.address).await;
        center.sender.try_send(parcel(1, 100_000)).unwrap();
        assert!(matches!(relay.receiver.recv().await, Err(LinkError::TimedOut)));
    }
    let (center, mut relay) = link_by(&dialer, &listener, &path.address).await;
    center.sender.try_send(parcel(1, 100_000)).unwrap();
    assert_eq!(relay.receiver.recv().await.unwrap().number, 1);
    // This is longer than the first test of UDP takes.
    assert!(timeout(Duration::from_secs(5), relay.receiver.recv()).await.is_err(), "the link left TCP");
}

#[tokio::test]
async fn center_whose_tcp_port_is_taken_still_takes_relays_on_quic() {
    // Try another port if the UDP side of this one happens to be taken too.
    let (_taken, listener) = loop {
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        match Listener::bind(taken.local_addr().unwrap(), &identity()) {
            Ok(listener) => break (taken, listener),
            Err(_) => assert!(std::net::UdpSocket::bind(taken.local_addr().unwrap()).is_err()),
        }
    };
    link_by(&dialer(LinkChoice::Auto, PATIENT), &listener, listener.local_addr()).await;
}

#[tokio::test]
async fn failure_of_both_kinds_gives_both_causes() {
    let listener = listen("127.0.0.1:0");
    let path = Path::new(Conditions { loss: 1.0, ..Conditions::perfect(listener.local_addr()) }).await;
    let error = failure(dialer(LinkChoice::Auto, Duration::from_millis(200)), &path.address).await;
    assert!(error.contains("UDP is blocked") && error.contains("over TCP: no answer"), "{error}");
}

#[tokio::test]
async fn proxy_that_cannot_be_used_is_named_without_its_password_and_does_not_stop_quic() {
    let listener = listen("127.0.0.1:0");
    let address = listener.local_addr().to_string();
    for url in
        ["socks5://ann:secret@127.0.0.1:1", "https://ann:secret@127.0.0.1:1", "http://ann:secret@[oops"]
    {
        let through = |choice| dialer(choice, PATIENT).through(Proxy::new(url, ""));
        let error = failure(through(LinkChoice::Tcp), &address).await;
        assert!(error.contains("HTTPS_PROXY") && !error.contains("secret"), "{error}");
        link_by(&through(LinkChoice::Auto), &listener, &address).await;
    }
}

#[tokio::test]
async fn name_that_only_the_proxy_knows_is_reached_through_it_with_the_credentials() {
    let listener = listen("127.0.0.1:0");
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://ann:p%40ss@{}", proxy.local_addr().unwrap());
    let center = listener.local_addr();
    tokio::spawn(async move {
        let (mut relay, _) = proxy.accept().await.unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(relay.read_u8().await.unwrap());
        }
        let head = String::from_utf8(head).unwrap();
        // The credentials are `ann:p@ss`, in base64.
        assert!(
            head.starts_with(&format!("CONNECT {UNKNOWN} ")) && head.contains("Basic YW5uOnBAc3M="),
            "{head}"
        );
        relay.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        copy_bidirectional(&mut relay, &mut TcpStream::connect(center).await.unwrap()).await
    });
    let dialer = dialer(LinkChoice::Auto, PATIENT).through(Proxy::new(&url, ""));
    let (_center, relay) = link_by(&dialer, &listener, UNKNOWN).await;
    assert_eq!(relay.sender.kind(), LinkKind::Tcp);
}
