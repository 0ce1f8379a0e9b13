//! What the rest of the center may know of the store's health, and of which center is active.

use std::fmt::Display;
use std::mem;

use tokio::sync::watch;

/// What a center knows of its store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoreStatus {
    /// Whether the last use of the store succeeded.
    pub store_up: bool,
    /// The URL that the active center advertises, while that is another center.
    pub active_url: Option<String>,
}

/// Keeps the [`StoreStatus`] current. It logs only changes, so that an outage takes two lines of the log.
#[derive(Clone)]
pub(super) struct StatusReporter(watch::Sender<StoreStatus>);

impl StatusReporter {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(StoreStatus { store_up: true, active_url: None }))
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<StoreStatus> {
        self.0.subscribe()
    }

    pub(super) fn report_up(&self) {
        let was_down = self.0.send_if_modified(|status| !mem::replace(&mut status.store_up, true));
        if was_down {
            tracing::info!("the store is back");
        }
    }

    pub(super) fn report_down(&self, error: &dyn Display) {
        let was_up = self.0.send_if_modified(|status| mem::replace(&mut status.store_up, false));
        if was_up {
            tracing::error!(%error, "the store is down");
        }
    }

    pub(super) fn report_active_center(&self, url: Option<String>) {
        self.0.send_if_modified(|status| {
            let is_change = status.active_url != url;
            status.active_url = url;
            is_change
        });
    }
}
