//! Fetching the version that an edge starts with in place of one that it has rejected.

use deltafan_core::replica::Received;
use deltafan_core::{ChannelName, Manifest, Version};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::Fetcher;
use crate::Fault;
use crate::machine::{Checkpoint, Follower};
use crate::transport::{self, Endpoint, Incoming};

/// It passes the same checks as any update, and leaves the subscription where it is.
pub(crate) async fn fetch_fallback(
    (channel, rejected): (ChannelName, Version),
    fetcher: Fetcher,
    relay: watch::Receiver<Option<Endpoint>>,
) -> Result<Received<Manifest>, Fault> {
    let unusable = || Fault::Protocol("the relay's response is no snapshot".into());
    let endpoint = relay.borrow().clone().ok_or(Fault::Silent)?.as_observer();
    let Incoming::Update(update) = transport::fallback(&endpoint, &channel, rejected).await? else {
        return Err(unusable());
    };
    let mut follower = Follower::resume(channel.clone(), &Checkpoint::default(), None);
    let mut step = spawn_blocking(move || (follower.receive(update, &endpoint.token.update_key), follower));
    loop {
        let (outcome, mut follower) = step.await.map_err(|_| unusable())?;
        if let Some((received, _)) = outcome?.received {
            return Ok(received);
        }
        let fetched =
            fetcher.fetch(channel.clone(), follower.wants().ok_or_else(unusable)?, relay.clone()).await;
        step = spawn_blocking(move || (follower.take_fetched(fetched), follower));
    }
}
