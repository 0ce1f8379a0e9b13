//! The connections that read. Each page of a scan has one to itself, so a long scan delays no other.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// This is more than the number of long scans that a center runs at once, so a short scan always finds a connection.
const CONNECTIONS: usize = 12;

/// Connections are opened by their first user, and then kept.
pub(super) struct Pool<Connection> {
    idle: Mutex<Vec<Connection>>,
    turns: Arc<Semaphore>,
}

impl<Connection> Pool<Connection> {
    pub(super) fn new() -> Self {
        Self { idle: Mutex::default(), turns: Arc::new(Semaphore::new(CONNECTIONS)) }
    }

    /// Waits for a turn, and gives an idle connection with it if there is one.
    pub(super) async fn take(&self) -> (OwnedSemaphorePermit, Option<Connection>) {
        let turn = Arc::clone(&self.turns).acquire_owned().await.expect("the semaphore is never closed");
        (turn, self.idle.lock().pop())
    }

    /// Ends a turn, and keeps its connection for the next.
    pub(super) fn put_back(&self, _turn: OwnedSemaphorePermit, connection: Connection) {
        self.idle.lock().push(connection);
    }

    pub(super) fn close_idle(&self) {
        self.idle.lock().clear();
    }
}
