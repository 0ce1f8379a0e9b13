//! What the agent does at its start, from its own disk and with no network.

use anyhow::{Context, bail};
use deltafan_client::{LocalCopy, Manifest, Version};
use tracing::info;

use super::directory::holds_foreign_files;
use super::service::Service;
use super::tree::Reading;

/// Brings the directory and the service back to the local copy, and gives that copy. If it was
/// lost, the files stay as they are until the channel has been fetched again.
pub(super) async fn recover(service: &Service) -> anyhow::Result<LocalCopy<Manifest>> {
    let channel = service.channel.clone();
    let copy = service
        .on_disk(|directory| Ok(LocalCopy::open_on_disk(channel, directory.state.local_copy())?))
        .await?;
    if let Some(applied) = copy.applied() {
        refuse_a_replaced_directory(service, &applied.content).await?;
        let restored =
            service.restore(&applied.content).await.context("cannot restore the last good content")?;
        service.settle(applied.version).await;
        info!(version = %applied.version, keys = applied.content.len(), restored, "starting from the local copy");
    } else if service.directory.is_unsettled_by_first() && !copy.was_damaged() {
        service.restore(&Manifest::default()).await?;
        service.settle(Version::ZERO).await;
    } else if !service.directory.state.local_copy().exists() {
        // Nothing has been acknowledged here, so whatever the directory holds is someone else's.
        refuse_a_replaced_directory(service, &Manifest::default()).await?;
    }
    Ok(copy)
}

/// Refuses a directory that someone has put in place of the agent's own, since its files would be deleted.
async fn refuse_a_replaced_directory(service: &Service, expected: &Manifest) -> anyhow::Result<()> {
    let path = service.directory.path();
    if service.directory.is_unsettled() || path.is_symlink() || !path.is_dir() {
        return Ok(());
    }
    let found = service.read(expected, Reading::WhatChanged).await?;
    let has_own_file = expected.iter().any(|(key, _)| found.get(key.as_str()).is_some());
    match found.iter().next() {
        Some((key, _)) if !has_own_file => bail!(holds_foreign_files(path, key.as_str())),
        _ => Ok(()),
    }
}
