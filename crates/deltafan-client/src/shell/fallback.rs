//! Fetching the fallback: the version that an edge starts with in place of one that it has rejected.

use deltafan_core::replica::Received;
use deltafan_core::{ChannelName, Manifest, Version};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::blobs;
use crate::disk::BlobStorage;
use crate::error::Fault;
use crate::machine::{Checkpoint, Download, Follower, Incoming};
use crate::transport::{self, Endpoint};

/// The fallback goes through a follower of its own. So it passes the same checks as any update, and the subscription
/// stays where it is.
pub(crate) async fn fetch_fallback(
    channel: ChannelName,
    rejected: Version,
    storage: BlobStorage,
    latest_relay: watch::Receiver<Option<Endpoint>>,
) -> Result<Received<Manifest>, Fault> {
    let unusable = || Fault::Protocol("the relay's response is no snapshot".into());
    let endpoint = latest_relay.borrow().clone().ok_or(Fault::Silent)?.as_observer();
    let Incoming::Update(update) = transport::fallback(&endpoint, &channel, rejected).await? else {
        return Err(unusable());
    };
    let mut follower = Follower::resume(channel.clone(), &Checkpoint::default(), None);
    // Each step hashes content, so the follower goes to a blocking thread and comes back with the step's result.
    let mut step = spawn_blocking(move || (follower.receive(update, &endpoint.token.update_key), follower));
    loop {
        let (result, mut follower) = step.await.map_err(|_| unusable())?;
        if let Some((received, _)) = result?.received {
            return Ok(received);
        }
        let download = Download::wanted_by(&follower).ok_or_else(unusable)?;
        let fetched = blobs::fetch(storage.clone(), channel.clone(), download, latest_relay.clone()).await;
        step = spawn_blocking(move || (follower.take_fetched(fetched), follower));
    }
}
