//! The QUIC transport, on real sockets.

mod path;

use std::time::Duration;

use bytes::Bytes;
use deltafan_link::Down;
use deltafan_link::quic::{
    DEFAULT_LINK_TIMEOUT, Dialer, Identity, LinkError, Listener, Message, Receiver, SendError, Sender,
};
use path::{Conditions, Path};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

const PATIENT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Parcel {
    number: u32,
    overtakes: bool,
    body: Bytes,
}

impl Message for Parcel {
    const MAX_BYTES: u32 = 32 << 20;

    fn may_overtake(&self) -> bool {
        self.overtakes
    }

    fn owned_bytes(&self) -> usize {
        self.body.len()
    }
}

fn parcel(number: u32, size_bytes: usize) -> Parcel {
    let body = format!("{number:07}").repeat(size_bytes.div_ceil(7)).into();
    Parcel { number, overtakes: false, body }
}

type End = (Sender<Parcel>, Receiver<Parcel>);

fn identity() -> Identity {
    Identity::from_secret(&[1; 32]).unwrap()
}

fn listen(address: &str) -> Listener<Parcel> {
    Listener::bind(address.parse().unwrap(), &identity()).unwrap()
}

async fn dial(address: impl ToString, link_timeout: Duration) -> Result<End, LinkError> {
    Dialer::new(identity().ca_der(), link_timeout).unwrap().dial_as(&address.to_string()).await
}

/// The center's end and the relay's.
async fn link(listener: &Listener<Parcel>, address: impl ToString, link_timeout: Duration) -> (End, End) {
    let relay = dial(address, link_timeout).await.unwrap();
    relay.0.try_send(parcel(0, 10)).unwrap();
    let (hello, pending_peer) = listener.accept().await.unwrap();
    assert_eq!(hello, parcel(0, 10));
    (pending_peer.admit_as(), relay)
}

async fn reason_given_to(end: &mut End) -> String {
    match end.1.recv().await {
        Err(LinkError::ClosedByPeer { reason }) => reason,
        other => panic!("expected the peer to close the link, got {other:?}"),
    }
}

#[tokio::test]
async fn messages_keep_their_order_whatever_their_size() {
    let listener = listen("127.0.0.1:0");
    let (mut center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let sizes = [0, 1, 2 << 20, 100, 65_500, 65_540, 0, 300_000, 5];
    let parcels: Vec<_> = (1..).zip(sizes).map(|(number, size)| parcel(number, size)).collect();
    for parcel in &parcels {
        center.0.try_send(parcel.clone()).unwrap();
        relay.0.send(parcel.clone()).await.unwrap();
    }
    for parcel in &parcels {
        assert!(relay.1.recv().await.unwrap() == *parcel);
        assert!(center.1.recv().await.unwrap() == *parcel);
    }
    assert!(listener.traffic().received_bytes() > 2 << 20);
    assert!(listener.traffic().sent_bytes() > 2 << 20);
}

#[tokio::test]
async fn small_message_passes_large_ones_that_may_overtake() {
    let listener = listen("127.0.0.1:0");
    let (center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let large = |number| Parcel { overtakes: true, ..parcel(number, 1 << 20) };
    for number in 1..=10 {
        center.0.try_send(large(number)).unwrap();
    }
    center.0.try_send(parcel(11, 10)).unwrap();
    let mut order = Vec::new();
    for _ in 0..11 {
        let got = relay.1.recv().await.unwrap();
        assert!(got.number == 11 || got == large(got.number));
        order.push(got.number);
    }
    assert_ne!(order.last(), Some(&11));
    order.sort_unstable();
    assert_eq!(order, Vec::from_iter(1..=11));
}

#[tokio::test]
async fn cancelled_receive_loses_nothing() {
    let listener = listen("127.0.0.1:0");
    let (center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    center.0.try_send(parcel(1, 2 << 20)).unwrap();
    let got = loop {
        if let Ok(got) = timeout(Duration::from_millis(1), relay.1.recv()).await {
            break got.unwrap();
        }
    };
    assert!(got == parcel(1, 2 << 20));
}

#[tokio::test]
async fn center_is_found_by_name_and_over_either_ip_version() {
    let listener = listen("[::]:0");
    for host in ["localhost", "127.0.0.1", "[::1]"] {
        link(&listener, format!("{host}:{}", listener.local_addr().port()), PATIENT).await;
    }
    assert!(matches!(dial("localhost", PATIENT).await, Err(LinkError::Resolve { .. })));
}

#[tokio::test]
async fn center_with_other_keys_is_not_trusted() {
    let other = Identity::from_secret(&[2; 32]).unwrap();
    let listener = Listener::<Parcel>::bind("127.0.0.1:0".parse().unwrap(), &other).unwrap();
    assert!(matches!(dial(listener.local_addr(), PATIENT).await, Err(LinkError::Untrusted(_))));
}

#[tokio::test]
async fn blocked_udp_is_named_as_a_cause() {
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let error = dial(silent.local_addr().unwrap(), Duration::from_millis(200)).await.unwrap_err();
    assert!(error.to_string().contains("UDP is blocked"), "{error}");
}

#[tokio::test]
async fn refused_relay_hears_why_without_control_characters() {
    let listener = listen("127.0.0.1:0");
    let mut relay = dial(listener.local_addr(), PATIENT).await.unwrap();
    relay.0.try_send(parcel(0, 10)).unwrap();
    listener.accept().await.unwrap().1.refuse("token\nrevoked");
    assert_eq!(reason_given_to(&mut relay).await, "token revoked");
}

#[tokio::test]
async fn large_first_message_is_refused() {
    let listener = listen("127.0.0.1:0");
    let mut relay = dial(listener.local_addr(), PATIENT).await.unwrap();
    relay.0.try_send(parcel(0, 1 << 20)).unwrap();
    assert!(reason_given_to(&mut relay).await.contains("over the limit of 16384"));
}

#[tokio::test]
async fn silent_peer_is_closed_and_delays_nobody() {
    let listener = listen("127.0.0.1:0");
    let mut silent = dial(listener.local_addr(), PATIENT).await.unwrap();
    link(&listener, listener.local_addr(), PATIENT).await;
    assert!(timeout(Duration::ZERO, silent.1.recv()).await.is_err(), "the other had to wait for it");
    assert!(reason_given_to(&mut silent).await.contains("no first message"));
}

#[tokio::test]
async fn message_over_the_limit_ends_the_link_with_its_size() {
    let listener = listen("127.0.0.1:0");
    let (mut center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    relay.0.try_send(parcel(1, 33 << 20)).unwrap();
    assert!(matches!(relay.1.recv().await, Err(LinkError::TooLarge { .. })));
    assert!(reason_given_to(&mut center).await.contains("over the limit"));
}

#[tokio::test]
async fn finishing_delivers_what_was_queued_and_then_the_reason() {
    let listener = listen("127.0.0.1:0");
    let (mut center, relay) = link(&listener, listener.local_addr(), PATIENT).await;
    for number in 1..=500 {
        relay.0.try_send(parcel(number, 20)).unwrap();
    }
    relay.0.finish("draining").await;
    for number in 1..=500 {
        assert_eq!(center.1.recv().await.unwrap().number, number);
    }
    assert_eq!(reason_given_to(&mut center).await, "draining");
}

#[tokio::test]
async fn peer_that_stops_reading_fills_the_queue() {
    let listener = listen("127.0.0.1:0");
    let (center, _relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let parcel = parcel(1, 10_000);
    let refusal = (0..1 << 20).find_map(|_| center.0.try_send(parcel.clone()).err());
    assert_eq!(refusal, Some(SendError::Full));
}

#[tokio::test]
async fn few_large_messages_fill_the_queue_by_their_bytes() {
    let listener = listen("127.0.0.1:0");
    let (center, _relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let parcel = parcel(1, 16 << 20);
    // The peer's own queue takes 64 messages, and 32 of these fill the sender's.
    let refusal = (0..128).find_map(|_| center.0.try_send(parcel.clone()).err());
    assert_eq!(refusal, Some(SendError::Full));
}

/// What a later release might send.
#[derive(Debug, Serialize, Deserialize)]
enum LaterDown {
    Blob { bytes: Bytes },
    Mark(u64),
    Settled { shard: String },
}

impl Message for LaterDown {
    const MAX_BYTES: u32 = u32::MAX;

    fn may_overtake(&self) -> bool {
        false
    }

    fn owned_bytes(&self) -> usize {
        0
    }
}

#[tokio::test]
async fn unknown_messages_are_skipped_and_a_malformed_known_one_ends_the_link() {
    let listener = listen("127.0.0.1:0");
    let dialer = Dialer::new(identity().ca_der(), PATIENT).unwrap();
    let (up, mut down) = dialer.dial_as::<Parcel, Down>(&listener.local_addr().to_string()).await.unwrap();
    up.try_send(parcel(0, 10)).unwrap();
    let (center, _from_relay) = listener.accept().await.unwrap().1.admit_as::<LaterDown, Parcel>();
    for size_bytes in [10, 1 << 20] {
        center.try_send(LaterDown::Blob { bytes: vec![0; size_bytes].into() }).unwrap();
    }
    center.try_send(LaterDown::Mark(7)).unwrap();
    assert_eq!(down.recv().await.unwrap(), Down::Mark(7));
    center.try_send(LaterDown::Settled { shard: "first".into() }).unwrap();
    assert!(matches!(down.recv().await, Err(LinkError::Malformed(_))));
}

#[tokio::test]
async fn dead_peer_is_noticed_at_both_ends() {
    let listener = listen("127.0.0.1:0");
    let path = Path::new(Conditions::perfect(listener.local_addr())).await;
    let (mut center, mut relay) = link(&listener, &path.address, DEFAULT_LINK_TIMEOUT).await;
    path.change(|conditions| conditions.loss = 1.0);
    assert!(matches!(timeout(PATIENT, relay.1.recv()).await, Ok(Err(LinkError::TimedOut))));
    assert!(matches!(timeout(PATIENT, center.1.recv()).await, Ok(Err(LinkError::TimedOut))));
}

#[tokio::test]
async fn restarted_center_is_noticed_without_a_timeout() {
    let (before, after) = (listen("127.0.0.1:0"), listen("127.0.0.1:0"));
    let path = Path::new(Conditions::perfect(before.local_addr())).await;
    let (_center, mut relay) = link(&before, &path.address, PATIENT).await;
    path.change(|conditions| conditions.center = after.local_addr());
    relay.0.try_send(parcel(1, 10)).unwrap();
    assert!(matches!(relay.1.recv().await, Err(LinkError::Restarted)));
}

#[tokio::test]
async fn link_outlives_a_blocked_application_thread() {
    let listener = listen("127.0.0.1:0");
    let (center, mut relay) = link(&listener, listener.local_addr(), DEFAULT_LINK_TIMEOUT).await;
    std::thread::sleep(DEFAULT_LINK_TIMEOUT + Duration::from_millis(500));
    center.0.try_send(parcel(1, 10)).unwrap();
    assert_eq!(relay.1.recv().await.unwrap().number, 1);
}

#[tokio::test]
async fn large_message_crosses_a_path_with_an_mtu_of_1280() {
    let listener = listen("127.0.0.1:0");
    let narrow = Conditions { max_payload_bytes: 1280 - 48, ..Conditions::perfect(listener.local_addr()) };
    let path = Path::new(narrow).await;
    let (center, mut relay) = link(&listener, &path.address, PATIENT).await;
    center.0.try_send(parcel(1, 1 << 20)).unwrap();
    assert!(relay.1.recv().await.unwrap() == parcel(1, 1 << 20));
}

#[tokio::test]
async fn link_holds_on_a_slow_and_lossy_path() {
    let listener = listen("127.0.0.1:0");
    let far = Conditions {
        one_way_delay: Duration::from_millis(100),
        ..Conditions::perfect(listener.local_addr())
    };
    let path = Path::new(far).await;
    let (center, mut relay) = link(&listener, &path.address, DEFAULT_LINK_TIMEOUT).await;
    path.change(|conditions| conditions.loss = 0.1);
    assert!(timeout(DEFAULT_LINK_TIMEOUT * 3 / 2, relay.1.recv()).await.is_err(), "the idle link ended");
    center.0.try_send(parcel(1, 30_000)).unwrap();
    assert!(relay.1.recv().await.unwrap() == parcel(1, 30_000));
}
