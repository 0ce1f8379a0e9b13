//! Edges that the center will not track. The center here is scripted, on a real link, and refuses every edge.

use std::time::SystemTime;

use deltafan_core::{Role, SigningKey, Version};
use deltafan_link::{
    Down, Features, Transfer, Trust, Up,
    quic::{Identity, Listener},
};
use deltafan_server::token::{Claims, Signer};
use serde_json::json;
use tokio::sync::watch;

use crate::fleet::*;

const REASON: &str = "the center is at its --max-edges";

async fn refuse_everyone(listener: Listener, trust: Trust, refusals: watch::Sender<u64>) {
    let (relay, mut messages) = listener.accept().await.unwrap().1.admit();
    let send = |message| relay.try_send(message).unwrap();
    send(Down::Welcome { trust, features: Features::default(), place: Default::default() });
    send(Down::Announce);
    while let Ok(message) = messages.recv().await {
        match message {
            Up::Follow(follow) if !follow.confirms => send(Down::Transfer(Transfer {
                channel: follow.channel,
                from: Version::ZERO,
                stable: None,
                changes: Default::default(),
                candidate: None,
                public: false,
                deleted: false,
                erased_below: Version::ZERO,
                settings_at: 0,
                rolled_back: Default::default(),
                safeguards: None,
            })),
            Up::Report(report) => {
                for part in report.channels.into_iter().filter(|part| !part.announced.is_empty()) {
                    let slots = part.announced.iter().map(|announcement| announcement.slot).collect();
                    send(Down::Refuse {
                        channel: part.channel,
                        shard: report.shard,
                        slots,
                        reason: REASON.into(),
                    });
                    refusals.send_modify(|count| *count += 1);
                }
                send(Down::Settled { shard: report.shard, sequence: report.sequence });
            }
            _ => {}
        }
    }
}

/// A fleet whose one relay is linked to the scripted center, and how often that has refused.
async fn refusing_fleet() -> (Fleet, watch::Receiver<u64>) {
    let mut fleet = Fleet::start(0).await;
    let key = Claims::unverified(&fleet.edge_token).unwrap().update_key;
    let identity = Identity::from_secret(&[1; 32]).unwrap();
    let claims = Claims::new("join".into(), Role::Relay, key, SystemTime::now()).with_ca(identity.ca_der());
    fleet.file("relay.token", Signer::new(&SigningKey::from_seed(&[1; 32])).sign(&claims));

    let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), &identity).unwrap();
    fleet.add_relay_via(&listener.local_addr().to_string(), "r0", &[]).await;
    let (counter, refusals) = watch::channel(0);
    tokio::spawn(refuse_everyone(listener, Trust { keys: vec![key], ..Trust::default() }, counter));
    fleet.relays[0].ready().await;
    (fleet, refusals)
}

#[tokio::test]
async fn a_refused_edge_is_given_the_centers_reason_on_every_transport() {
    let (fleet, _) = refusing_fleet().await;
    let error = json!({"type": "error", "channel": "waf", "code": "too_many_edges", "message": REASON});
    assert_eq!(fleet.subscribed(0, "socket", "waf").await.next_of("error").await, error);
    let relay = fleet.relay_api(0);
    assert_eq!(relay.events("/v1/channels/waf/events?edge=sse").await.next_of("error").await.data, error);

    for wait in [30, 0] {
        let reply = relay.get(&format!("/v1/channels/waf/updates?edge=puller&wait={wait}")).await;
        assert_eq!(reply.refused(429, "too_many_edges"), REASON);
    }
    let ack = json!({"type": "ack", "version": 1});
    relay.post("/v1/channels/waf/acks?edge=puller", &ack).await.refused(429, "too_many_edges");
}

#[tokio::test]
async fn a_refused_agent_logs_the_reason_and_tries_again() {
    let (fleet, mut refusals) = refusing_fleet().await;
    let mut agent = fleet.agent(&[0], "e", "waf", &[]);
    agent.logs(REASON).await;
    within("the third try", refusals.wait_for(|count| *count >= 3)).await.unwrap();
}
