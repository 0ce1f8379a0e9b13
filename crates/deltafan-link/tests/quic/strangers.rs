//! What peers that never say who they are can hold on the TCP port.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::*;

const MAX_PENDING_PEERS: usize = 256;

async fn until_closed(mut stream: TcpStream) {
    let _ = timeout(PATIENT, stream.read_to_end(&mut Vec::new())).await.expect("it is still open");
}

#[tokio::test]
async fn crowd_of_silent_connections_is_bounded_then_closed_and_keeps_nobody_from_quic() {
    let listener = listen("127.0.0.1:0");
    let mut crowd = JoinSet::new();
    for number in 0..=MAX_PENDING_PEERS {
        let stream = TcpStream::connect(listener.local_addr()).await.unwrap();
        crowd.spawn(async move {
            until_closed(stream).await;
            number
        });
    }
    assert_eq!(
        crowd.join_next().await.unwrap().unwrap(),
        MAX_PENDING_PEERS,
        "the one too many is closed first"
    );
    link_by(&dialer(LinkChoice::Quic, PATIENT), &listener, listener.local_addr()).await;
    crowd.join_all().await;
    link_by(&dialer(LinkChoice::Tcp, PATIENT), &listener, listener.local_addr()).await;
}

#[tokio::test]
async fn client_of_another_protocol_is_closed() {
    let listener = listen("127.0.0.1:0");
    let mut stream = TcpStream::connect(listener.local_addr()).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    until_closed(stream).await;
    link_by(&dialer(LinkChoice::Tcp, PATIENT), &listener, listener.local_addr()).await;
}
