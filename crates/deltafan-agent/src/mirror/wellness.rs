//! Keeping the acks true to the service's health: none is sent while it is unwell, and a watched one is taken back.

use deltafan_client::{Manifest, Received};
use tracing::warn;

use super::Mirror;
use super::layers::{Layer, Stack};
use super::stored_watch::Replaced;

impl Mirror {
    /// Whether anything depends on the next run of `--health`.
    pub(super) fn needs_health(&self) -> bool {
        self.watch.is_running() || self.layers.iter().any(|layer| layer.owes_ack || layer.awaits_health)
    }

    pub(super) async fn watch_health(&mut self) {
        let outcome = self.service.health(&self.layers.applied()).await;
        match self.watch.count(outcome) {
            Some(Ok(())) => {
                self.watch.on_healthy(&self.service, &self.layers).await;
                self.answer_what_waited();
            }
            Some(Err(error)) => self.take_back(&error.to_string()).await,
            None => {}
        }
    }

    /// Follows a run of `--health` that has passed.
    fn answer_what_waited(&mut self) {
        let has_loaded = !self.service.directory().is_unsettled();
        for layer in self.layers.iter_mut() {
            if std::mem::take(&mut layer.owes_ack) && has_loaded {
                layer.subscription.repeat_ack();
            }
            if std::mem::take(&mut layer.awaits_health) && layer.pending.is_none() {
                layer.pending = layer.rejected.take();
            }
        }
    }

    /// Repeats a layer's ack once the service is well. The center is not waiting for it, and has the one from before.
    pub(super) async fn repeat_ack_when_well(&mut self, place: usize) {
        self.layers[place].owes_ack = true;
        if self.service.health(&self.layers.applied()).await.is_ok() {
            self.answer_what_waited();
        }
    }

    /// Acks a layer's version again or rejects it, for a rollout's gate or whoever else is waiting.
    pub(super) async fn answer_afresh(&mut self, place: usize) {
        if self.watch.is_starting() {
            return self.repeat_ack_when_well(place).await;
        }
        let applied = self.layers.applied();
        self.service.settle(&applied).await;
        match self.service.vouch_for(&applied).await {
            Ok(()) => {
                self.layers[place].owes_ack = true;
                self.answer_what_waited();
            }
            Err(unwell) if self.watch.is_running() => self.take_back(&unwell.to_string()).await,
            Err(unwell) => self.reject_applied(place, &unwell.to_string()).await,
        }
    }

    /// Rejects the newest versions that are being watched, and goes back to what they replaced.
    async fn take_back(&mut self, reason: &str) {
        let Some(Replaced { stack, can_return }) = self.watch.on_unhealthy() else { return };
        let changed = stack.differing_from(&self.layers.applied());
        let has_returned =
            can_return && self.go_back_to(&stack).await.inspect_err(|error| warn!("{error:#}")).is_ok();
        self.service.directory().set_outdated(!has_returned);
        for place in changed {
            self.take_back_layer(place, reason, stack.get(place).filter(|_| has_returned)).await;
        }
        self.service.forget_undone().await;
        self.watch.save(&self.service, &self.layers).await;
        let applied = self.layers.applied();
        match applied.has_base() {
            true => self.service.settle(&applied).await,
            false => self.service.directory().unsettle(true).unwrap_or_else(|error| warn!("{error:#}")),
        }
    }

    /// Restores the files even if recording their versions fails, as it may on a full disk.
    async fn go_back_to(&self, stack: &Stack) -> anyhow::Result<bool> {
        self.service.note_held(stack).await.and(self.service.restore(stack).await)
    }

    pub(super) async fn take_back_layer(
        &mut self,
        place: usize,
        reason: &str,
        restored: Option<&Received<Manifest>>,
    ) {
        let layer = &mut self.layers[place];
        // An update that waits is worth another try only if it has the content that has just returned.
        let waiting_content = layer.rejected.as_ref().map(|update| &update.content);
        layer.awaits_health &= waiting_content == restored.map(|it| &it.content);
        let Layer { subscription, span, .. } = layer;
        let version = subscription.applied().map(|it| it.version).unwrap_or_default();
        span.in_scope(|| warn!(%version, ?reason, "rejected after all"));
        if let Err(error) = subscription.take_back(reason, restored).await {
            warn!("{error}");
        }
    }

    /// The files stay, since the agent no longer has those before. The next version, or a retry, is reloaded.
    pub(super) async fn reject_applied(&mut self, place: usize, reason: &str) {
        let Layer { subscription, span, .. } = &mut self.layers[place];
        let Some(applied) = subscription.applied() else { return };
        span.in_scope(|| warn!(version = %applied.version, ?reason, "rejected after all"));
        subscription.reject_applied(reason).await.unwrap_or_else(|error| warn!("{error}"));
        self.watch.note_late_failure();
        self.service.directory().unsettle(false).unwrap_or_else(|error| warn!("{error:#}"));
    }
}
