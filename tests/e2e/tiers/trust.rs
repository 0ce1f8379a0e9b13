//! What a parent can and cannot do. The test plays the parent, with a genuine token and certificate.

use std::sync::Arc;

use deltafan_core::{SigningKey, ValueHash, pack::block::BlockName};
use deltafan_link::quic::{Dialer, Listener, ParentIdentity, PendingPeer, Receiver, Sender};
use deltafan_link::{
    Acked, Announcement, BlockRequest, ChannelReport, Down, Follow, Hello, Joining, Lookup, Report, Up,
};
use deltafan_server::token::Claims;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::fleet::*;

struct Parent {
    dialer: Dialer,
    listener: Listener,
    up: Sender<Up>,
    down: Receiver<Down>,
    last_child: u64,
}

impl Parent {
    /// Joins the center with a token for `shop.*`.
    async fn start(fleet: &Fleet) -> Self {
        let token = fleet.token(&["--role", "relay", "--channel", "shop.*"]).await;
        let dialer = Dialer::new(&Claims::unverified(&token).unwrap().ca_der().unwrap(), PATIENCE).unwrap();
        let identity = Arc::new(ParentIdentity::from_secret(&[1; 32]).unwrap());
        let (up, mut down) = dialer.dial(&fleet.center.quic_address()).await.unwrap();
        let hello = Hello {
            token,
            name: "parent".parse().unwrap(),
            region: "r0".parse().unwrap(),
            release: String::new(),
            shards: 1,
            warm: Vec::new(),
            features: Default::default(),
            joining: Joining { key: Some(identity.key()), ..Joining::default() },
        };
        up.try_send(Up::Hello(hello)).unwrap();
        let Ok(Down::Welcome { place, .. }) = down.recv().await else { panic!("no welcome") };
        identity.install(&place.certificate.unwrap()).unwrap();
        let listener = Listener::bind_as_parent("127.0.0.1:0".parse().unwrap(), identity).unwrap();
        Self { dialer, listener, up, down, last_child: 0 }
    }

    async fn child(&self) -> (Hello, PendingPeer) {
        let Some((Up::Hello(hello), peer)) = within("a child", self.listener.accept()).await else {
            panic!("no hello")
        };
        (hello, peer)
    }

    /// The center's reply to a child's hello.
    async fn introduce(&mut self, mut hello: Hello) -> Down {
        hello.joining.proof = hello.joining.proof.map(|proof| proof.passed_up());
        self.last_child += 1;
        let message = Up::Hello(hello).passed_up(self.last_child);
        let (route, _) = message.clone().traced().unwrap();
        self.up.try_send(message).unwrap();
        loop {
            if let Down::Via(via) = self.hear().await
                && let Some((_, reply)) = via.open().filter(|(own, _)| *own == route)
            {
                return reply;
            }
        }
    }

    async fn hear(&mut self) -> Down {
        within("the center's message", self.down.recv()).await.unwrap()
    }

    /// Why the center or the relay at `address` turns the hello away.
    async fn refusal(&self, address: &str, hello: Hello) -> String {
        let (sender, mut receiver) = self.dialer.dial(address).await.unwrap();
        sender.try_send(Up::Hello(hello)).unwrap();
        within("a refusal", receiver.recv()).await.unwrap_err().to_string()
    }
}

#[tokio::test]
async fn what_a_child_shows_its_parent_gains_nothing_elsewhere() {
    let mut fleet = Fleet::chain(1).await;
    let mut parent = Parent::start(&fleet).await;
    fleet.add_relay_via(&parent.listener.local_addr().to_string(), "r1", &[]).await;
    let (hello, _peer) = parent.child().await;
    assert!(hello.token.ends_with('.'), "the parent was given the token's signature");

    for above in [None, Some(0)] {
        let refusal = parent.refusal(&fleet.link_address(above), hello.clone()).await;
        assert!(refusal.contains("malformed or was altered"), "{refusal}");
    }
    let unproved = Hello { joining: Joining::default(), ..hello.clone() };
    assert!(matches!(parent.introduce(unproved).await, Down::Dismiss(_)));
    let Down::Welcome { place, .. } = parent.introduce(hello).await else { panic!("no welcome") };
    assert_eq!(place.limit.to_string(), "shop.*");
}

#[tokio::test]
async fn a_child_takes_no_keys_or_limit_that_the_center_has_not_sealed_for_its_link() {
    let mut fleet = Fleet::start(0).await;
    let mut parent = Parent::start(&fleet).await;
    fleet.add_relay_via(&parent.listener.local_addr().to_string(), "r0", &[]).await;
    let own_key = SigningKey::from_seed(&[9; 32]).update_key();
    let mut earlier = None;
    for trick in ["own key", "no limit", "earlier welcome", "cut off", "later keys"] {
        let (hello, peer) = parent.child().await;
        let mut welcome = parent.introduce(hello).await;
        let earlier = earlier.get_or_insert(welcome.clone());
        let Down::Welcome { trust, place, .. } = &mut welcome else { panic!("{welcome:?}") };
        let mut forged = trust.clone();
        forged.keys.push(own_key);
        match trick {
            "own key" => *trust = forged.clone(),
            "no limit" => place.limit = Default::default(),
            "earlier welcome" => welcome = earlier.clone(),
            "cut off" => (*trust, place.is_cut_off) = (forged.clone(), true),
            _ => {}
        }
        let (sender, mut receiver) = peer.admit();
        _ = sender.try_send(welcome);
        _ = sender.try_send(Down::Trust(forged));
        within("the child to leave", async { while receiver.recv().await.is_ok() {} }).await;
        let child = fleet.relays[0].http();
        if trick == "later keys" {
            fleet.relays[0].ready().await;
            assert_eq!(child.get("/v1/keys").await.json(), fleet.center.http().get("/v1/keys").await.json());
        } else {
            child.get("/v1/keys").await.refused(503, "not_ready");
        }
    }
    fleet.relays[0].logs("the center has not sealed").await;
}

#[tokio::test]
async fn the_center_gives_and_takes_nothing_of_a_channel_outside_a_relays_limit() {
    let fleet = Fleet::start(0).await;
    let value = random_bytes(100_000, 1);
    let channels = ["secret", "shop.lyon"].map(|name| name.parse::<deltafan_core::ChannelName>().unwrap());
    for channel in &channels {
        fleet.put_bytes(channel.as_str(), "k", &value).await;
    }
    let mut parent = Parent::start(&fleet).await;
    while parent.hear().await != Down::Announce {}

    let name =
        BlockName { blob: ValueHash::from_bytes(Sha256::digest(&value).into()), base: None, offset: 0 };
    for (channel, is_covered) in channels.into_iter().zip([false, true]) {
        let request =
            BlockRequest { channel: channel.clone(), name, only_a_patch: false, route: Default::default() };
        assert_eq!(parent.up.blocks().ask(&request).await.bytes.is_empty(), !is_covered);
        let edge = "e".parse::<deltafan_core::EdgeId>().unwrap();
        let announced = Announcement::new(0, edge.clone(), Default::default());
        let acked = vec![Acked { version: 1.into(), result: None, slots: [0].into() }];
        let part = ChannelReport { announced: vec![announced], acked, ..ChannelReport::new(channel.clone()) };
        let (stable, candidate, token) = Default::default();
        for message in [
            Up::Follow(Follow {
                channel: channel.clone(),
                confirms: false,
                stable,
                candidate,
                snapshot: false,
                token,
                safeguards: None,
            }),
            Up::Lookup(Lookup { channel: channel.clone(), version: 1.into(), signed: None, base: 1.into() }),
            Up::Report(Report { channels: vec![part], ..Report::default() }),
            Up::Locate { request: is_covered.into(), channel, edge },
        ] {
            parent.up.try_send(message).unwrap();
        }
    }
    // The center replies in order, so the last question's reply ends all that it says of the first channel.
    let mut declined = Vec::new();
    loop {
        match parent.hear().await {
            Down::Located { request: 1, .. } => break,
            Down::Decline { channel, .. } => declined.push(channel.to_string()),
            other => {
                assert!(!matches!(other, Down::Located { .. }) && !format!("{other:?}").contains("secret"))
            }
        }
    }
    assert_eq!(declined, ["secret"]);
    fleet.status_becomes("shop.lyon", json!({"acked": 1})).await;
    assert_eq!(fleet.status("secret").await["total"], 0);
}
