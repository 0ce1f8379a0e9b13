//! One try at putting some layers' updates to use.
//!
//! It goes through: check, stage, mark unsettled, switch, reload, health, save the watch and the local copies, ack, commit,
//! mark settled. Wherever the agent dies, its next start undoes the switch, makes the directory equal to the local copies,
//! and reloads if the mark is there. Up to the switch, a newer version that withdraws the update ends the try.

use std::sync::Arc;

use deltafan_client::Occasion;
use tracing::{info, warn};

use super::layers::{Layer, Layers, Stack};
use super::service::{Service, Unwell};
use super::watch::{Effect, Watch};
use crate::disk::{Directory, Reading};

/// How a try ended that did not fail.
pub(super) enum Installed {
    /// The updates are acked.
    Applied,
    /// One of them was withdrawn, and is forgotten. The service has seen nothing.
    Withdrawn,
}

pub(super) struct Install<'a> {
    pub(super) service: &'a Service,
    pub(super) layers: &'a mut Layers,
    pub(super) watch: &'a mut Watch,
    /// Whether files may stay that the service has not accepted, if the directory has nothing better. A service that
    /// has yet to start may need them for that. This is false once some have stayed.
    pub(super) may_leave_files: bool,
}

impl Install<'_> {
    pub(super) async fn try_with(&mut self, chosen: &[usize]) -> anyhow::Result<Installed> {
        let service = self.service;
        let before = self.layers.applied();
        // Another layer's update must not bring back a version that was rolled back, so the rollback comes along.
        let mut with_undone = service.undone_layers(&before);
        with_undone.extend(chosen);
        with_undone.sort_unstable();
        with_undone.dedup();
        let chosen = &with_undone[..];
        if self.skip_withdrawn(chosen) {
            return Ok(Installed::Withdrawn);
        }
        let stack = self.layers.with_newest_of(chosen);
        let (files, difference) = service.compare(&stack, Reading::WhatChanged).await?;
        let is_retry = chosen.iter().any(|place| is_retried(&self.layers[*place]));
        let is_in_use = difference.example().is_none()
            && !is_retry
            && !service.directory().is_unsettled()
            && service.holds(&before)
            && (before.fingerprint() == stack.fingerprint()
                || service.compare(&before, Reading::WhatChanged).await?.0 == files);
        if is_in_use {
            if !chosen.is_empty() {
                service.vouch_for(&stack).await?;
            }
            self.ack(chosen, &stack, Effect::Nothing).await?;
            return Ok(Installed::Applied);
        }

        service.check_reloads(&stack, is_retry).await?;
        service.check(&stack, Arc::clone(&files)).await?;
        let is_first = !before.has_base()
            && (difference.is_all_missing() || service.directory().is_unsettled_by_first());
        let staged_files = Arc::clone(&files);
        let staged = service.on_disk(move |directory| directory.stage(&staged_files, &difference)).await;
        let mut outcome = match staged {
            Ok(_) if self.skip_withdrawn(chosen) => {
                service.on_disk(Directory::commit).await.unwrap_or_else(|error| warn!("{error:#}"));
                return Ok(Installed::Withdrawn);
            }
            Ok(paths) => service.on_disk(move |directory| directory.install(&files, &paths, is_first)).await,
            Err(error) => Err(error),
        };
        let stays = outcome.is_ok() && is_first && std::mem::take(&mut self.may_leave_files);
        if stays {
            service.directory().note_content();
        }
        if outcome.is_ok() {
            outcome = self.put_to_use(chosen, &stack).await;
        }
        // Only the files that were rolled back could return in its place, and the service may just be slow to recover.
        let awaits_recovery = outcome.as_ref().is_err_and(|error| error.is::<Unwell>());
        if awaits_recovery {
            self.watch.note_rollback(service, self.layers, &stack).await;
            service.note_undone(&before, &stack).await.unwrap_or_else(|error| warn!("{error:#}"));
        }
        let end =
            if outcome.is_ok() || stays || awaits_recovery { Directory::commit } else { Directory::undo };
        if let Err(error) = service.on_disk(end).await {
            warn!("{error:#}");
        }
        match outcome {
            Ok(()) => {
                service.directory().settle().unwrap_or_else(|error| warn!("cannot clear a flag: {error}"))
            }
            Err(_) if is_first || awaits_recovery => {}
            Err(_) => repair(service, &self.layers.applied()).await,
        }
        outcome.map(|()| Installed::Applied)
    }

    /// Gives whether any of the chosen updates was withdrawn.
    fn skip_withdrawn(&mut self, chosen: &[usize]) -> bool {
        chosen.iter().any(|place| self.layers[*place].skip_if_withdrawn())
    }

    async fn put_to_use(&mut self, chosen: &[usize], stack: &Stack) -> anyhow::Result<()> {
        self.service.reload(stack).await?;
        if let Err(error) = self.service.judge_health(stack).await {
            let is_rollback = self.watch.is_rollback(&self.layers.applied(), stack);
            return Err(if is_rollback { Unwell(error.to_string()).into() } else { error });
        }
        // Once one layer is acked, its files must stay whatever becomes of the next.
        if chosen.len() > 1 {
            self.service.on_disk(Directory::commit).await?;
        }
        self.ack(chosen, stack, Effect::Reloaded).await
    }

    async fn ack(&mut self, chosen: &[usize], stack: &Stack, effect: Effect) -> anyhow::Result<()> {
        let change = self.watch.prepare(self.service, self.layers, stack, effect).await?;
        self.service.note_held(stack).await?;
        self.service.directory().note_content();
        for (place, version) in chosen.iter().filter_map(|place| Some((*place, stack.get(*place)?))) {
            let layer = &mut self.layers[place];
            layer.subscription.ack(version).await?;
            layer.span.in_scope(|| info!(version = %version.version, "applied"));
            layer.forget_update();
            layer.owes_ack = false;
        }
        self.service.forget_undone().await;
        self.watch.on_acked(change);
        Ok(())
    }
}

/// A relay sends a rejected version again only if an operator asks for that.
fn is_retried(Layer { pending, rejected, .. }: &Layer) -> bool {
    let both = pending.as_ref().zip(rejected.as_ref());
    both.is_some_and(|(pending, rejected)| {
        pending.occasion == Occasion::Received && pending.version == rejected.version
    })
}

/// Brings the directory and the service back to what is applied.
pub(super) async fn repair(service: &Service, applied: &Stack) {
    if service.holds(applied)
        && let Err(error) = service.restore(applied).await
    {
        return warn!("{error:#}");
    }
    service.settle(applied).await;
}
