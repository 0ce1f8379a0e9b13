//! The way to one relay: its own connection, or that of the highest relay above it.

use deltafan_link::quic::{BlockLink, SendError, Sender};
use deltafan_link::{Down, Route};
use tokio_util::sync::CancellationToken;

const FULL: &str = "the relay does not keep up with the center";

#[derive(Clone)]
pub(crate) struct Line {
    sender: Sender<Down>,
    route: Route,
    closed: CancellationToken,
}

impl Line {
    pub(crate) fn direct(sender: Sender<Down>) -> Self {
        Self { sender, route: Route::default(), closed: CancellationToken::new() }
    }

    /// The line to a relay that hangs from this one. It closes with this one.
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

    /// Sends a message that the relay must not miss. If there is no room, it is made to join again.
    pub(crate) fn send_or_close(&self, message: Down) -> Result<(), SendError> {
        self.try_send(message).inspect_err(|error| {
            if *error == SendError::Full {
                self.sender.close(FULL);
            }
        })
    }

    pub(crate) fn close(&self, reason: &str) {
        if self.route.is_empty() {
            self.sender.close(reason);
        } else if !self.is_closed() {
            _ = self.send_or_close(Down::Dismiss(reason.to_owned()));
        }
        self.closed.cancel();
    }

    /// Whether the center has closed it. A parent may not have done so yet.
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
