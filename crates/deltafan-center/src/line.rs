//! Sending to one relay, wherever it is in the tree of relays.

use deltafan_link::quic::{BlockLink, SendError, Sender};
use deltafan_link::{Down, Route};
use tokio_util::sync::CancellationToken;

const FULL: &str = "the relay does not keep up with the center";

/// The sending half of one relay's link. For a relay below a parent, it runs over the connection of the highest
/// relay above it.
#[derive(Clone)]
pub(crate) struct Line {
    sender: Sender<Down>,
    /// It is empty for the relay that made the connection.
    route: Route,
    closed: CancellationToken,
}

impl Line {
    /// The line to the relay that made the connection.
    pub(crate) fn direct(sender: Sender<Down>) -> Self {
        Self { sender, route: Route::default(), closed: CancellationToken::new() }
    }

    /// The line to a child of this relay. It closes when this line does.
    pub(crate) fn below(&self, route: Route) -> Self {
        Self { sender: self.sender.clone(), route, closed: self.closed.child_token() }
    }

    pub(crate) fn route(&self) -> &Route {
        &self.route
    }

    pub(crate) fn blocks(&self) -> BlockLink {
        self.sender.blocks()
    }

    pub(crate) fn try_send(&self, message: Down) -> Result<(), SendError> {
        self.sender.try_send(message.along(&self.route))
    }

    /// Sends a message that the relay must not miss. If the queue is full, this closes the whole connection, so that
    /// the relay joins again.
    pub(crate) fn send_or_close(&self, message: Down) -> Result<(), SendError> {
        let sent = self.try_send(message);
        if sent == Err(SendError::Full) {
            self.sender.close(FULL);
        }
        sent
    }

    /// Closes the connection, or tells the parent to close it if the relay has one.
    pub(crate) fn close(&self, reason: &str) {
        if self.route.is_empty() {
            self.sender.close(reason);
        } else if !self.is_closed() {
            _ = self.send_or_close(Down::Dismiss(reason.to_owned()));
        }
        self.closed.cancel();
    }

    /// Whether the center has closed the line. The relay's parent may not have acted on that yet.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Ends a connection once what is queued has arrived. That ends the lines below it too.
    pub(crate) async fn finish(&self, reason: &str) {
        if self.route.is_empty() {
            self.sender.finish(reason).await;
        }
    }
}
