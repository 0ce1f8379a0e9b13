//! Keeps a directory equal to a channel.
//!
//! An update goes through: check, stage, mark unsettled, swap, reload, health, save the local copy,
//! ack, mark settled. The local copy is the commit point. Wherever the agent dies, its next start
//! makes the directory equal to that copy, and reloads if the mark is there.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use deltafan_client::{Audit, Client, Error, Event, Manifest, Received, Subscription, Update, Version};
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::args::OnDelete;
use super::probation::Probation;
use super::recovery::recover;
use super::service::Service;
use super::tree::Reading;

const FIRST_DISK_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_DISK_RETRY: Duration = Duration::from_secs(60);

pub(super) struct Mirror {
    service: Service,
    subscription: Subscription<Manifest>,
    probation: Probation<Replaced>,
    on_delete: OnDelete,
    retry: Option<Retry>,
    /// The version that this process last rejected. It comes again only if an operator asks for a retry.
    rejected: Option<Version>,
}

/// An update that failed because of the disk, not its content, and so is tried again.
struct Retry {
    update: Update<Manifest>,
    pause: Duration,
    at: Instant,
}

/// What the directory held before a version was installed.
enum Replaced {
    Version(Received<Manifest>),
    Nothing,
    /// Files whose local copy was lost.
    Unknown,
}

impl Mirror {
    /// Restores the directory before it subscribes, because subscribing repeats the last ack.
    pub(super) async fn start(
        client: &Client,
        service: Service,
        health_for: Duration,
        on_delete: OnDelete,
    ) -> anyhow::Result<Self> {
        let subscription = client.resume(recover(&service).await?)?;
        Ok(Self {
            subscription,
            service,
            probation: Probation::new(health_for),
            on_delete,
            retry: None,
            rejected: None,
        })
    }

    pub(super) async fn run(mut self, stop: CancellationToken) -> anyhow::Result<()> {
        let mut health_at = Instant::now();
        loop {
            let retry_at = self.retry.as_ref().map_or(health_at, |retry| retry.at);
            tokio::select! {
                biased;
                () = stop.cancelled() => return Ok(()),
                () = sleep_until(health_at.into()), if self.probation.is_running() => {
                    self.watch_health().await;
                    health_at = Instant::now() + self.service.health_interval().unwrap_or_default();
                }
                event = self.subscription.next_event() => match event {
                    Ok(Event::Update(update)) => self.on_update(update).await,
                    Ok(Event::Audit(audit)) => self.on_audit(audit).await?,
                    Err(refusal @ Error::Refused { .. }) => warn!("{refusal}"),
                    Err(error @ Error::Unstored(_)) => {
                        warn!("{error}");
                        self.tidy(true).await;
                    }
                    Err(error) => return Err(error.into()),
                },
                () = sleep_until(retry_at.into()), if self.retry.is_some() => {
                    if let Some(Retry { update, pause, .. }) = self.retry.take() {
                        self.answer(update, (2 * pause).min(SLOWEST_DISK_RETRY)).await;
                    }
                }
            }
        }
    }

    async fn on_update(&mut self, update: Update<Manifest>) {
        let kind = if update.transfer.snapshot { "snapshot" } else { "delta" };
        info!(version = %update.version, keys = update.transfer.keys, bytes = update.transfer.bytes, "received a {kind}");
        self.answer(update, FIRST_DISK_RETRY).await;
    }

    async fn answer(&mut self, update: Update<Manifest>, pause: Duration) {
        let (version, deleted) = (update.version, update.deleted);
        self.retry = None;
        match self.apply(&update).await {
            Ok(()) => info!(%version, "applied"),
            Err(error) => {
                let reason = format!("{error:#}");
                warn!(%version, ?reason, "rejected");
                self.subscription.nack(&update, &reason);
                self.rejected = Some(version);
                self.retry =
                    is_disk_failure(&error).then(|| Retry { update, pause, at: Instant::now() + pause });
            }
        }
        self.tidy(deleted || self.retry.is_some()).await;
    }

    /// Old trees are forgotten if they hold a deleted channel's values, or space that a full disk needs.
    async fn tidy(&self, forget: bool) {
        let tidy = self.service.on_disk(move |directory| {
            directory.discard_stage()?;
            if forget {
                directory.forget_retired()?;
            }
            Ok(())
        });
        if let Err(error) = tidy.await {
            warn!("cannot remove an old tree: {error}");
        }
    }

    async fn apply(&mut self, update: &Update<Manifest>) -> anyhow::Result<()> {
        if update.deleted && self.on_delete == OnDelete::Keep {
            bail!("the channel was deleted, and this agent keeps its files (see --on-delete)");
        }
        let found = self.service.read(&update.content, Reading::WhatChanged).await?;
        let replaced = match self.subscription.applied() {
            Some(applied) => Replaced::Version(applied.clone()),
            None if found.is_empty() => Replaced::Nothing,
            None => Replaced::Unknown,
        };
        let is_in_use = matches!(&replaced, Replaced::Version(applied) if applied.content == update.content)
            && found == update.content
            && !self.service.directory.is_unsettled();
        if is_in_use {
            self.subscription.ack(update).await?;
        } else {
            self.install(update, found, &replaced).await?;
        }
        let is_repair = matches!(&replaced, Replaced::Version(applied) if applied.version == update.version);
        if self.service.health_interval().is_some()
            && !is_repair
            && (!is_in_use || self.probation.is_running())
        {
            self.probation.begin(replaced, Instant::now());
        }
        Ok(())
    }

    async fn install(
        &mut self,
        update: &Update<Manifest>,
        found: Manifest,
        replaced: &Replaced,
    ) -> anyhow::Result<()> {
        self.service.check_reloads(update.version, self.rejected == Some(update.version)).await?;
        self.service.check(update.version, &update.content).await?;
        let (content, is_first) = (update.content.clone(), matches!(replaced, Replaced::Nothing));
        let stage = self.service.on_disk(move |directory| {
            directory.stage(&content, &found)?;
            directory.unsettle(is_first)?;
            directory.swap().context("cannot swap the directory")
        });
        stage.await?;

        if let Err(error) = self.put_to_use(update).await {
            let swap_back =
                self.service.on_disk(|directory| Ok(directory.swap().and_then(|()| directory.retire())?));
            if let Err(error) = swap_back.await {
                warn!("cannot swap back: {error}");
            }
            self.repair().await;
            return Err(error);
        }
        let finish = self.service.on_disk(|directory| Ok(directory.settle().and(directory.retire())?));
        if let Err(error) = finish.await {
            warn!("cannot set the old tree aside: {error}");
        }
        Ok(())
    }

    async fn put_to_use(&mut self, update: &Update<Manifest>) -> anyhow::Result<()> {
        self.service.reload(update.version).await?;
        if let Some(interval) = self.service.health_interval() {
            tokio::time::sleep(interval).await;
            self.service.health(update.version).await?;
        }
        Ok(self.subscription.ack(update).await?)
    }

    /// Brings the directory and the service back to the last ack.
    async fn repair(&self) {
        if let Some(applied) = self.subscription.applied()
            && let Err(error) = self.service.restore(&applied.content).await
        {
            return warn!("cannot restore the last good content: {error:#}");
        }
        self.service.settle(self.applied_version()).await;
    }

    async fn watch_health(&mut self) {
        let version = self.applied_version();
        let Err(error) = self.service.health(version).await else {
            return self.probation.on_healthy(Instant::now());
        };
        let reason = error.to_string();
        warn!(%version, ?reason, "rejected after all");
        let (mut restored, content) = match self.probation.on_unhealthy(Instant::now()) {
            Some(Replaced::Version(before)) => (Some(before.clone()), Some(before.content)),
            Some(Replaced::Nothing) => (None, Some(Manifest::default())),
            Some(Replaced::Unknown) | None => (None, None),
        };
        if let Some(content) = content
            && let Err(error) = self.service.restore(&content).await
        {
            warn!("cannot restore the last good content: {error:#}");
            restored = None;
        }
        if let Err(error) = self.subscription.take_back(&reason, restored.as_ref()).await {
            warn!("{error}");
        }
        self.service.settle(self.applied_version()).await;
    }

    async fn on_audit(&mut self, audit: Audit) -> anyhow::Result<()> {
        let expected = self.subscription.applied().map(|applied| applied.content.clone()).unwrap_or_default();
        let found = self.service.read(&expected, Reading::Everything).await?;
        self.subscription.report(audit, found.digest());
        let differences = expected.diff(&found);
        if let Some(first) = differences.first() {
            warn!(files = differences.len(), first = ?first.key, "the audit found drift; repairing");
            // The snapshot that follows the report may be of a version that this edge rejects.
            self.repair().await;
        }
        Ok(())
    }

    fn applied_version(&self) -> Version {
        self.subscription.applied().map_or(Version::ZERO, |applied| applied.version)
    }
}

fn is_disk_failure(error: &anyhow::Error) -> bool {
    let is_about_keys = |kind| matches!(kind, io::ErrorKind::AlreadyExists | io::ErrorKind::InvalidFilename);
    matches!(error.downcast_ref(), Some(Error::Disk { .. }))
        || error.downcast_ref::<io::Error>().is_some_and(|error| !is_about_keys(error.kind()))
}
