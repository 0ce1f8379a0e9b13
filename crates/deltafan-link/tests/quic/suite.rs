//! What holds for a link of either kind.

use deltafan_core::{ValueHash, pack::block::BlockName};
use deltafan_link::quic::{DEFAULT_LINK_TIMEOUT, LinkKind, SendError};
use deltafan_link::{BlockRequest, Down};
use tokio::time::timeout;

use super::CHOICE;
use crate::path::{Conditions, Path};
use crate::*;

const KIND: LinkKind = if matches!(CHOICE, LinkChoice::Tcp) { LinkKind::Tcp } else { LinkKind::Quic };

async fn dial(address: impl ToString, link_timeout: Duration) -> Result<End, LinkError> {
    dial_by(&dialer(CHOICE, link_timeout), address).await
}

async fn link(listener: &Listener<Parcel>, address: impl ToString, link_timeout: Duration) -> (End, End) {
    let (center, relay) = link_by(&dialer(CHOICE, link_timeout), listener, address).await;
    assert_eq!((center.sender.kind(), relay.sender.kind()), (KIND, KIND));
    (center, relay)
}

#[tokio::test]
async fn messages_keep_their_order_whatever_their_size() {
    let listener = listen("127.0.0.1:0");
    let (mut center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let sizes = [0, 1, 2 << 20, 100, 65_500, 65_540, 0, 300_000, 5];
    let parcels: Vec<_> = (1..).zip(sizes).map(|(number, size)| parcel(number, size)).collect();
    for parcel in &parcels {
        center.sender.try_send(parcel.clone()).unwrap();
        relay.sender.send(parcel.clone()).await.unwrap();
    }
    for parcel in &parcels {
        assert!(relay.receiver.recv().await.unwrap() == *parcel);
        assert!(center.receiver.recv().await.unwrap() == *parcel);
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
        center.sender.try_send(large(number)).unwrap();
    }
    center.sender.try_send(parcel(11, 10)).unwrap();
    let mut order = Vec::new();
    for _ in 0..11 {
        let got = relay.receiver.recv().await.unwrap();
        assert!(got.number == 11 || got == large(got.number));
        order.push(got.number);
    }
    assert_ne!(order.last(), Some(&11));
    order.sort_unstable();
    assert_eq!(order, Vec::from_iter(1..=11));
}

/// On TCP the path is a proxy, whose buffers would take all of the large messages.
#[tokio::test]
async fn small_message_passes_large_ones_that_are_under_way_on_a_thin_line() {
    let listener = listen("127.0.0.1:0");
    let thin =
        Conditions { byte_time: Duration::from_micros(1), ..Conditions::perfect(listener.local_addr()) };
    let path = Path::new(thin).await;
    let (center, mut relay) = link(&listener, &path.address, PATIENT).await;
    // Small updates must not have earned the link a large window.
    for _ in 0..100 {
        center.sender.try_send(parcel(1, 20_000)).unwrap();
        relay.receiver.recv().await.unwrap();
    }
    for size_bytes in [200_000, 8 << 20, 8 << 20] {
        center.sender.try_send(Parcel { overtakes: true, ..parcel(1, size_bytes) }).unwrap();
    }
    assert!(relay.receiver.recv().await.unwrap().body.len() < 1 << 20);
    for number in 2..8 {
        let before = path.change(|path| path.bytes_left);
        center.sender.try_send(parcel(number, 10)).unwrap();
        assert_eq!(relay.receiver.recv().await.unwrap().number, number);
        let ahead_bytes = before - path.change(|path| path.bytes_left);
        assert!(ahead_bytes < 1_000_000, "it waited for {ahead_bytes} bytes");
    }
}

#[tokio::test]
async fn either_end_gets_blocks_from_the_other() {
    let listener = listen("127.0.0.1:0");
    let (center, relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let block = parcel(1, 1 << 20).body;
    let name = BlockName { blob: ValueHash::of(&block), base: None, offset: 0 };
    let request = BlockRequest {
        route: Default::default(),
        channel: "waf".parse().unwrap(),
        name,
        only_a_patch: false,
    };
    for (server, asker) in [(&center.sender, &relay.sender), (&relay.sender, &center.sender)] {
        let served = block.clone();
        tokio::spawn(server.blocks().serve(move |_| std::future::ready(Ok(Some(served.clone())))));
        assert!(asker.blocks().ask(&request).await.bytes == block);
    }
}

#[tokio::test]
async fn cancelled_receive_loses_nothing() {
    let listener = listen("127.0.0.1:0");
    let (center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    center.sender.try_send(parcel(1, 2 << 20)).unwrap();
    let got = loop {
        if let Ok(got) = timeout(Duration::from_millis(1), relay.receiver.recv()).await {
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
async fn blocked_path_is_named_as_a_cause() {
    let listener = listen("127.0.0.1:0");
    let path = Path::new(Conditions { loss: 1.0, ..Conditions::perfect(listener.local_addr()) }).await;
    let error = dial(&path.address, Duration::from_millis(200)).await.unwrap_err();
    let cause = if KIND == LinkKind::Quic { "UDP is blocked" } else { "over TCP: no answer" };
    assert!(error.to_string().contains(cause), "{error}");
}

#[tokio::test]
async fn closed_listener_gives_its_reason() {
    let listener = listen("127.0.0.1:0");
    let (_center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    listener.close("moving").await;
    assert_eq!(reason_given_to(&mut relay).await, "moving");
    assert!(listener.accept().await.is_none());
}

#[tokio::test]
async fn refused_relay_hears_why_without_control_characters() {
    let listener = listen("127.0.0.1:0");
    let mut relay = dial(listener.local_addr(), PATIENT).await.unwrap();
    relay.sender.try_send(parcel(0, 10)).unwrap();
    let (_, peer) = listener.accept().await.unwrap();
    peer.refuse("token\nrevoked");
    assert_eq!(reason_given_to(&mut relay).await, "token revoked");
}

#[tokio::test]
async fn large_first_message_is_refused() {
    let listener = listen("127.0.0.1:0");
    let mut relay = dial(listener.local_addr(), PATIENT).await.unwrap();
    relay.sender.try_send(parcel(0, 1 << 20)).unwrap();
    assert!(reason_given_to(&mut relay).await.contains("over the limit of 16384"));
}

#[tokio::test]
async fn silent_peer_is_closed_and_delays_nobody() {
    let listener = listen("127.0.0.1:0");
    let mut silent = dial(listener.local_addr(), PATIENT).await.unwrap();
    link(&listener, listener.local_addr(), PATIENT).await;
    assert!(timeout(Duration::ZERO, silent.receiver.recv()).await.is_err(), "the other had to wait for it");
    assert!(reason_given_to(&mut silent).await.contains("no first message"));
}

#[tokio::test]
async fn message_over_the_limit_ends_the_link_with_its_size() {
    let listener = listen("127.0.0.1:0");
    let (mut center, mut relay) = link(&listener, listener.local_addr(), PATIENT).await;
    relay.sender.try_send(parcel(1, 33 << 20)).unwrap();
    assert!(matches!(relay.receiver.recv().await, Err(LinkError::TooLarge { .. })));
    assert!(reason_given_to(&mut center).await.contains("over the limit"));
}

#[tokio::test]
async fn finishing_delivers_what_was_queued_and_then_the_reason() {
    let listener = listen("127.0.0.1:0");
    let (mut center, relay) = link(&listener, listener.local_addr(), PATIENT).await;
    for number in 1..=500 {
        relay.sender.try_send(parcel(number, 20)).unwrap();
    }
    relay.sender.finish("draining").await;
    for number in 1..=500 {
        assert_eq!(center.receiver.recv().await.unwrap().number, number);
    }
    assert_eq!(reason_given_to(&mut center).await, "draining");
}

#[tokio::test]
async fn peer_that_stops_reading_fills_the_queue() {
    let listener = listen("127.0.0.1:0");
    let (center, _relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let parcel = parcel(1, 10_000);
    let refusal = (0..1 << 20).find_map(|_| center.sender.try_send(parcel.clone()).err());
    assert_eq!(refusal, Some(SendError::Full));
}

#[tokio::test]
async fn few_large_messages_fill_the_queue_by_their_bytes() {
    let listener = listen("127.0.0.1:0");
    let (center, _relay) = link(&listener, listener.local_addr(), PATIENT).await;
    let parcel = parcel(1, 16 << 20);
    // The peer's own queue takes 64 messages, and 32 of these fill the sender's.
    let refusal = (0..128).find_map(|_| center.sender.try_send(parcel.clone()).err());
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
    let dialer = dialer(CHOICE, PATIENT);
    let (up, mut down) = dialer.dial_as::<Parcel, Down>(&listener.local_addr().to_string()).await.unwrap();
    up.try_send(parcel(0, 10)).unwrap();
    let (_, peer) = listener.accept().await.unwrap();
    let (center, _from_relay) = peer.admit_as::<LaterDown, Parcel>();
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
    assert!(matches!(timeout(PATIENT, relay.receiver.recv()).await, Ok(Err(LinkError::TimedOut))));
    assert!(matches!(timeout(PATIENT, center.receiver.recv()).await, Ok(Err(LinkError::TimedOut))));
}

#[tokio::test]
async fn restarted_center_is_noticed_without_a_timeout() {
    let before = listen("127.0.0.1:0");
    let after = listen("127.0.0.1:0");
    let path = Path::new(Conditions::perfect(before.local_addr())).await;
    let (_center, mut relay) = link(&before, &path.address, PATIENT).await;
    path.change(|conditions| conditions.center = after.local_addr());
    relay.sender.try_send(parcel(1, 10)).unwrap();
    let ending = (KIND, relay.receiver.recv().await);
    assert!(matches!(
        ending,
        (LinkKind::Quic, Err(LinkError::Restarted)) | (LinkKind::Tcp, Err(LinkError::Cut(_)))
    ));
}

#[tokio::test]
async fn link_outlives_a_blocked_application_thread() {
    let listener = listen("127.0.0.1:0");
    let (center, mut relay) = link(&listener, listener.local_addr(), DEFAULT_LINK_TIMEOUT).await;
    std::thread::sleep(DEFAULT_LINK_TIMEOUT + Duration::from_millis(500));
    center.sender.try_send(parcel(1, 10)).unwrap();
    assert_eq!(relay.receiver.recv().await.unwrap().number, 1);
}

#[tokio::test]
async fn large_message_crosses_a_path_with_an_mtu_of_1280() {
    let listener = listen("127.0.0.1:0");
    let narrow = Conditions { max_payload_bytes: 1280 - 48, ..Conditions::perfect(listener.local_addr()) };
    let path = Path::new(narrow).await;
    let (center, mut relay) = link(&listener, &path.address, PATIENT).await;
    center.sender.try_send(parcel(1, 1 << 20)).unwrap();
    assert!(relay.receiver.recv().await.unwrap() == parcel(1, 1 << 20));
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
    assert!(
        timeout(DEFAULT_LINK_TIMEOUT * 3 / 2, relay.receiver.recv()).await.is_err(),
        "the idle link ended"
    );
    center.sender.try_send(parcel(1, 30_000)).unwrap();
    assert!(relay.receiver.recv().await.unwrap() == parcel(1, 30_000));
}
