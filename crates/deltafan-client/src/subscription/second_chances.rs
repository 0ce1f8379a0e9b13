//! The timer and the download that a [`FirstContent`] needs, which does no I/O itself.

use std::future::pending;

use deltafan_core::replica::Received;
use deltafan_core::{Manifest, Version};
use fastrand::Rng;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::error::Fault;
use crate::machine::{FirstContent, Occasion};
use crate::status::StatusSlot;

type Fetched = Result<Received<Manifest>, Fault>;

/// Gives updates again while the application has applied nothing. It lasts until a relay sends the next update.
#[derive(Debug)]
pub(super) struct SecondChances {
    first: FirstContent,
    /// The download of the fallback, while it runs.
    fetching: Option<AbortOnDropHandle<Fetched>>,
    status: StatusSlot,
}

impl SecondChances {
    pub(super) fn new(newest: Received<Manifest>, status: StatusSlot) -> Self {
        let chances = Self { first: FirstContent::new(newest), fetching: None, status };
        chances.update_status();
        chances
    }

    pub(super) fn is_fallback(&self, version: Version) -> bool {
        self.first.is_fallback(version)
    }

    /// Takes a rejection that leaves nothing applied. `fetch` downloads the fallback for the version that it is given.
    pub(super) fn rejected<Fetch>(&mut self, version: Version, fetch: impl FnOnce(Version) -> Fetch)
    where
        Fetch: Future<Output = Fetched> + Send + 'static,
    {
        if let Some(newest) = self.first.rejected(version, Instant::now().into_std(), &mut Rng::new()) {
            self.fetching.get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(fetch(newest))));
        }
        self.update_status();
    }

    pub(super) fn applied(&mut self, version: Version) {
        self.first.applied(version, Instant::now().into_std());
        self.fetching = None;
        self.update_status();
    }

    /// Waits until a version is to be given again, and says why it is. Cancel-safe.
    pub(super) async fn next(&mut self) -> (Received<Manifest>, Occasion) {
        loop {
            let deadline = self.first.deadline().map(Instant::from_std);
            tokio::select! {
                Some(fetched) = async { Some(self.fetching.as_mut()?.await) } => {
                    match fetched {
                        Ok(Ok(fallback)) => self.first.take_fallback(fallback, Instant::now().into_std()),
                        Ok(Err(fault)) => tracing::info!("no earlier version to start with: {fault}"),
                        Err(_task_was_aborted) => {}
                    }
                    self.fetching = None;
                    self.update_status();
                }
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    if let Some(due) = self.first.take_due() {
                        return due;
                    }
                }
                else => pending().await,
            }
        }
    }

    fn update_status(&self) {
        self.status.change(|status| {
            status.is_falling_back = self.fetching.is_some() || self.first.is_fallback_untried()
        });
    }
}
