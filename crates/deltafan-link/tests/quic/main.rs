//! The link's transport, on real sockets. The suite runs once on each kind of link.

mod choice;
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

/// A message of any size, which stands in for those of the link.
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

/// One end of a link.
#[derive(Debug)]
struct End {
    sender: Sender<Parcel>,
    receiver: Receiver<Parcel>,
}

async fn dial_by(dialer: &Dialer, address: impl ToString) -> Result<End, LinkError> {
    let (sender, receiver) = dialer.dial_as(&address.to_string()).await?;
    Ok(End { sender, receiver })
}

fn identity() -> Identity {
    Identity::from_secret(&[1; 32]).unwrap()
}

fn listen(address: &str) -> Listener<Parcel> {
    Listener::bind(address.parse().unwrap(), &identity()).unwrap()
}

fn dialer(choice: LinkChoice, link_timeout: Duration) -> Dialer {
    Dialer::new(identity().ca_der(), link_timeout).unwrap().over(choice)
}

/// Makes a link, and returns the center's end and then the relay's.
async fn link_by(dialer: &Dialer, listener: &Listener<Parcel>, address: impl ToString) -> (End, End) {
    let relay = dial_by(dialer, address).await.unwrap();
    relay.sender.try_send(parcel(0, 10)).unwrap();
    let (hello, pending_peer) = listener.accept().await.unwrap();
    assert_eq!(hello, parcel(0, 10));
    let (sender, receiver) = pending_peer.admit_as();
    (End { sender, receiver }, relay)
}

async fn reason_given_to(end: &mut End) -> String {
    match end.receiver.recv().await {
        Err(LinkError::ClosedByPeer { reason }) => reason,
        other => panic!("expected the peer to close the link, got {other:?}"),
    }
}
