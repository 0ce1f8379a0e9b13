//! The link's transport, on real sockets. The suite runs once on each kind of link.

mod fallback;
mod path;
mod strangers;

#[path = "."]
mod on_quic {
    const CHOICE: super::LinkChoice = super::LinkChoice::Quic;
    mod suite;
}

#[path = "."]
#[expect(clippy::duplicate_mod, reason = "it reads another CHOICE here")]
mod on_tcp {
    const CHOICE: super::LinkChoice = super::LinkChoice::Tcp;
    mod suite;
}

use std::time::Duration;

use bytes::Bytes;
use deltafan_link::quic::{Dialer, Identity, LinkChoice, LinkError, Listener, Message, Receiver, Sender};
use serde::{Deserialize, Serialize};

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

fn dialer(choice: LinkChoice, link_timeout: Duration) -> Dialer {
    Dialer::new(identity().ca_der(), link_timeout).unwrap().over(choice)
}

/// The center's end and the relay's.
async fn link_by(dialer: &Dialer, listener: &Listener<Parcel>, address: impl ToString) -> (End, End) {
    let relay: End = dialer.dial_as(&address.to_string()).await.unwrap();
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
