//! A client that sends exactly the bytes that a test gives it, when the test says.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fleet::{Fleet, within};

pub(super) struct RawCall(TcpStream);

impl RawCall {
    /// Connects and says nothing.
    pub(super) async fn connect(fleet: &Fleet) -> Self {
        Self(TcpStream::connect(fleet.center.address()).await.unwrap())
    }

    /// Sends the head of an admin's call, such as `("PUT /v1/…", "Content-Length: 5")`.
    pub(super) async fn begin(fleet: &Fleet, call: &str, header: &str) -> Self {
        Self::begin_as(fleet, &fleet.admin_token, call, header).await
    }

    pub(super) async fn begin_as(fleet: &Fleet, token: &str, call: &str, header: &str) -> Self {
        let mut raw = Self::connect(fleet).await;
        let shared = format!("Host: center\r\nConnection: close\r\nAuthorization: Bearer {token}");
        raw.send(format!("{call} HTTP/1.1\r\n{shared}\r\n{header}\r\n\r\n")).await;
        raw
    }

    pub(super) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        within("the center to read", self.0.write_all(bytes.as_ref())).await.unwrap();
    }

    /// Reads until `text` has come.
    pub(super) async fn hears(&mut self, text: &str) {
        let mut heard = Vec::new();
        while !String::from_utf8_lossy(&heard).contains(text) {
            let count = within(text, self.0.read_buf(&mut heard)).await.unwrap();
            assert!(count > 0, "no {text:?} in {:?}", String::from_utf8_lossy(&heard));
        }
    }

    /// Waits until the center has closed the connection.
    pub(super) async fn is_closed(&mut self) {
        let _ = within("the center to hang up", self.0.read_to_end(&mut Vec::new())).await;
    }
}
