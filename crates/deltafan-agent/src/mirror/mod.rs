//! Keeps a directory equal to a channel and its overlays.

mod blame;
mod health;
mod install;
mod layers;
mod probation;
mod reloads;
mod service;
mod stored_watch;
mod watch;
mod wellness;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use deltafan_client::{
    Audit, ChannelName, ChannelStatus, Client, Digest, Error, Event, Manifest, News, Occasion, Update,
};
use futures_util::FutureExt;
use tokio::sync::watch::Receiver;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::blame::Offers;
use self::install::{Install, Installed, repair};
use self::layers::{Layers, Stack};
pub(crate) use self::service::Service;
use self::service::{FailedCheck, Unwell};
use self::watch::Watch;
use crate::args::{OnDelete, Settings};
use crate::disk::{Directory, Files, Reading};
use crate::group::Names;

const FIRST_DISK_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_DISK_RETRY: Duration = Duration::from_secs(60);
/// While a service refuses its first files, it is given them without an overlay only once in this many tries. The cause
/// is more often that it has yet to start, and then it should start with them all.
const TRIES_PER_SEARCH: u32 = 4;
/// What an audit is told of a directory that differs. Its real digest might be that of one layer.
const DRIFTED: Digest = Digest::from_bytes([0xff; 32]);

pub(crate) struct Mirror {
    service: Service,
    layers: Layers,
    statuses: Receiver<BTreeMap<ChannelName, ChannelStatus>>,
    watch: Watch,
    on_delete: OnDelete,
    is_once: bool,
    /// How often every choice has failed while the base has had nothing applied.
    first_failures: u32,
    has_told_unpublished: bool,
    /// When to try again what the disk has kept from working, and the pause before that.
    disk_retry: Option<(Instant, Duration)>,
}

impl Mirror {
    /// Restores the directory from the agent's own disk first, because subscribing repeats the last acks.
    pub(crate) async fn start(
        client: &Client,
        service: Service,
        names: &Names,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let names = names.clone();
        let open = move |directory: &Directory| {
            let mut copies = layers::open_copies(&names, directory.state())?;
            let stored_watch = stored_watch::load(directory.state(), &mut copies)?;
            Ok((copies, stored_watch))
        };
        let (copies, stored_watch) = service.on_disk(open).await?;
        let applied = Stack::of_copies(&copies);
        let (is_held, contents) = (service.holds(&applied), applied.contents());
        let has_ever_acked = layers::has_ever_acked(service.directory().state());
        // Where nothing has been acknowledged, whatever the directory holds is someone else's.
        if is_held || !has_ever_acked {
            service.on_disk(move |directory| directory.refuse_if_replaced(&Files::merge(&contents)?)).await?;
        }
        let restored = is_held && service.restore(&applied).await?;
        service.directory().set_outdated(!is_held && service.undone_layers(&applied).is_empty());
        if has_ever_acked {
            service.directory().note_content();
        }
        if has_ever_acked && !service.directory().is_unsettled_by_first() {
            service.settle(&applied).await;
        }
        if is_held {
            info!(version = %applied.base_version(), restored, "starting from the local copy");
        }
        // With `--once`, the agent may exit as soon as a relay says that there is nothing new.
        let verdict = match settings.once && is_held {
            true => Some(service.vouch_for(&applied).await),
            false => None,
        };
        let streak = service.new_streak().filter(|_| !settings.once);
        let leaves_watch_alone = settings.once && !stored_watch.replaced.is_empty();
        let mut mirror = Self {
            layers: Layers::resume(client, copies)?,
            statuses: client.channels(),
            service,
            watch: Watch::resume(streak, settings.health_for, stored_watch),
            on_delete: settings.on_delete,
            is_once: settings.once,
            first_failures: 0,
            has_told_unpublished: false,
            disk_retry: None,
        };
        match verdict {
            Some(Ok(())) => mirror.layers.iter().for_each(|layer| layer.subscription.repeat_ack()),
            Some(Err(unwell)) => mirror.reject_applied(0, &unwell.to_string()).await,
            None => {}
        }
        // Earlier versions that no watch needs may hold secrets. `--once` leaves a watch to the agent that began it.
        if !mirror.watch.is_running() && !leaves_watch_alone {
            mirror.watch.save(&mirror.service, &mirror.layers).await;
        }
        Ok(mirror)
    }

    pub(crate) async fn run(mut self, leave: &CancellationToken) -> anyhow::Result<()> {
        loop {
            let health_at = self.watch.next_run_at().filter(|_| self.needs_health());
            tokio::select! {
                biased;
                () = leave.cancelled() => return Ok(()),
                Some(()) = deadline(health_at) => self.watch_health().await,
                (place, news) = self.layers.next_news() => {
                    self.take(place, news).await?;
                    // Updates that have come together are applied together.
                    for _ in 1..self.layers.iter().count() {
                        let Some((place, news)) = self.layers.next_news().now_or_never() else { break };
                        self.take(place, news).await?;
                    }
                }
                Some(()) = deadline(self.disk_retry.map(|(at, _)| at)) => {
                    self.layers.reopen();
                    self.disk_retry.iter_mut().for_each(|(at, _)| *at = Instant::now() + SLOWEST_DISK_RETRY);
                }
                Ok(()) = self.statuses.changed(), if self.is_outdated() => self.tell_if_unpublished(),
            }
            while !leave.is_cancelled() && self.can_choose() && self.choose().await {}
        }
    }

    async fn take(&mut self, place: usize, news: Result<News<Manifest>, Error>) -> anyhow::Result<()> {
        match news {
            Ok(News::Event(Event::Update(update))) => self.take_update(place, update).await,
            Ok(News::Event(Event::Audit(audit))) => self.audit(place, audit).await,
            Ok(News::Recheck { is_probe: true }) => self.answer_afresh(place).await,
            Ok(News::Recheck { is_probe: false }) => self.repeat_ack_when_well(place).await,
            Ok(_) => {}
            Err(refusal @ Error::Refused { .. }) => warn!("{refusal}"),
            Err(error @ Error::Unstored(_)) => {
                warn!("{error}");
                self.drop_checked().await;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn take_update(&mut self, place: usize, update: Update<Manifest>) {
        let is_outdated = self.is_outdated();
        let layer = &mut self.layers[place];
        let (Update { transfer, occasion, .. }, version, applied) =
            (&update, update.version, layer.subscription.applied());
        // An overlay that has failed on a working service would only disturb it again.
        if *occasion == Occasion::Repeated
            && (self.is_once || (place > 0 && applied.is_none() && !is_outdated))
        {
            return;
        }
        let kind = if transfer.snapshot { "snapshot" } else { "delta" };
        layer.span.in_scope(|| match occasion {
            Occasion::Received => {
                info!(%version, keys = transfer.keys, bytes = transfer.bytes, "received a {kind}")
            }
            Occasion::Repeated => info!(%version, "trying again"),
            Occasion::Fallback => info!(%version, "falling back to the last version that the fleet accepted"),
        });
        let has_files_to_keep = place == 0 || applied.is_some_and(|applied| !applied.content.is_empty());
        let (deleted, is_snapshot) = (update.deleted, transfer.snapshot);
        layer.pending = Some(update);
        if deleted && has_files_to_keep && self.on_delete == OnDelete::Keep {
            layer.reject("the channel was deleted, and this agent keeps its files (see --on-delete)", false);
            layer.rejected = None;
        }
        if deleted || is_snapshot {
            self.drop_checked().await;
        }
        if self.layers[0].subscription.applied().is_none() {
            self.layers.reopen();
        }
    }

    /// A service must not be given the base alone only because an overlay is a moment late, nor a version that was
    /// rolled back only because the rollback has yet to come again after a restart.
    fn can_choose(&self) -> bool {
        let undone = self.service.undone_layers(&self.layers.applied());
        if undone.into_iter().any(|place| self.layers[place].newest().is_none()) {
            return false;
        }
        let statuses = self.statuses.borrow();
        let is_unpublished =
            |channel| statuses.get(channel).and_then(|it| it.offered).is_some_and(|it| it.is_zero());
        !self.is_outdated()
            || self
                .layers
                .iter()
                .all(|layer| layer.is_known() || is_unpublished(layer.subscription.channel()))
    }

    fn tell_if_unpublished(&mut self) {
        let offered =
            self.statuses.borrow().get(self.layers[0].subscription.channel()).and_then(|it| it.offered);
        if offered.is_some_and(|it| it.is_zero()) && !std::mem::replace(&mut self.has_told_unpublished, true)
        {
            warn!(
                "nothing is published on this channel, so the agent has nothing to apply; is the name right?"
            );
        }
    }

    /// Applies the best choice among the pending updates, or rejects them. Gives whether there may be more to choose from.
    async fn choose(&mut self) -> bool {
        let (before, pending) = (self.layers.applied(), self.layers.those(|layer| layer.pending.is_some()));
        let rejected = self.layers.those(|layer| layer.pending.is_none() && layer.rejected.is_some());
        let needs_base = !before.has_base();
        let choices =
            Offers { pending: &pending, rejected: &rejected, needs_base, is_outdated: self.is_outdated() }
                .choices();
        let searches = self.is_once || (self.first_failures + 1).is_multiple_of(TRIES_PER_SEARCH);
        let mut install = Install {
            service: &self.service,
            layers: &mut self.layers,
            watch: &mut self.watch,
            may_leave_files: true,
        };
        let mut failures = Vec::new();
        for chosen in choices {
            match install.try_with(&chosen).await {
                Ok(Installed::Withdrawn) => return true,
                Ok(Installed::Applied) => {
                    self.service.directory().set_outdated(false);
                    (self.first_failures, self.disk_retry) = (0, None);
                    self.layers.reopen();
                    return true;
                }
                Err(error) if is_disk_failure(&error) => {
                    pending.iter().for_each(|place| self.layers[*place].reject(&format!("{error:#}"), true));
                    let pause = self
                        .disk_retry
                        .map_or(FIRST_DISK_RETRY, |(_, pause)| (2 * pause).min(SLOWEST_DISK_RETRY));
                    self.disk_retry = Some((Instant::now() + pause, pause));
                    self.drop_checked().await;
                    return false;
                }
                Err(error) => failures.push((chosen, error)),
            }
            if !install.may_leave_files && !searches {
                break;
            }
        }
        self.disk_retry.take_if(|_| !failures.is_empty());
        if needs_base {
            self.blame_first(&failures)
        } else {
            self.blame(failures).await
        }
        false
    }

    /// No overlay can be tried without the base, so that is blamed first. If it fails again so are they, and then fall back too.
    fn blame_first(&mut self, failures: &[(Vec<usize>, anyhow::Error)]) {
        let Some((all, error)) = failures.first() else { return };
        self.first_failures += 1;
        for place in all.iter().filter(|place| **place == 0 || self.first_failures > 1 || self.is_once) {
            self.layers[*place].reject(&format!("{error:#}"), true);
        }
    }

    async fn blame(&mut self, failures: Vec<(Vec<usize>, anyhow::Error)>) {
        for (chosen, error) in &failures {
            match chosen[..] {
                [place] => {
                    self.layers[place].reject(&format!("{error:#}"), error.is::<FailedCheck>());
                    self.layers[place].awaits_health = error.is::<Unwell>();
                }
                // The files of an overlay that is gone cannot be taken out, and only the base is left to say so.
                [] if failures.len() == 1 => {
                    return self.take_back_layer(0, &format!("{error:#}"), None).await;
                }
                _ => {}
            }
        }
        if !failures.is_empty() {
            self.service.directory().set_outdated(false);
        }
    }

    fn is_outdated(&self) -> bool {
        self.service.directory().is_outdated()
    }

    async fn audit(&mut self, place: usize, audit: Audit) {
        let applied = self.layers.applied();
        let compared = self.service.compare(&applied, Reading::Everything).await;
        // Files that wait for the service to start are nobody's drift.
        let example = compared
            .as_ref()
            .map_or(Some("".as_ref()), |(_, it)| it.example())
            .filter(|_| applied.has_base());
        let own = applied.get(place).map_or(Digest::EMPTY, |it| it.content.digest());
        self.layers[place].subscription.report(audit, example.map_or(own, |_| DRIFTED));
        if let Some(first) = example {
            warn!(?first, "the audit found drift; repairing");
            // The snapshot that follows the report may be of a version that this edge rejects.
            repair(&self.service, &applied).await;
        }
    }

    /// That copy may hold values that were erased or deleted, or space that a full disk needs.
    async fn drop_checked(&self) {
        self.service.on_disk(Directory::drop_checked).await.unwrap_or_else(|error| warn!("{error:#}"));
    }
}

async fn deadline(at: Option<Instant>) -> Option<()> {
    sleep_until(at?.into()).await;
    Some(())
}

fn is_disk_failure(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Disk { .. }))
        || error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() != io::ErrorKind::InvalidFilename)
}
