//! A model of the client library: one subscription for each layer, with what it gives the mirror and what it answers.

use deltafan_agent::mirror::{ChannelAction, Failure, FailureKind, Input, LayerId, Mirror, Offer, Reply};
use deltafan_client::{Manifest, Occasion, Received, RolledBack};

use super::disk::{Space, reply_of};
use super::script::Event;
use super::{Bug, Crash, World};
use crate::agent::facts::{Fact, LayerVersion};

/// The client passes over this many replaced versions in a row, so that a key which never rests is still applied.
const MOST_SKIPS: u32 = 3;

/// A version of 0 means none.
#[derive(Default)]
pub(super) struct Subscription {
    is_connected: bool,
    has_status_changed: bool,
    /// The version of the local copy when the agent subscribed.
    began_at: u32,
    /// The newest version that the edge knows of.
    heard: u32,
    /// The newest version that has come whole.
    downloaded: u32,
    /// The last version that the mirror was offered, other than a fallback.
    offered: u32,
    applied: u32,
    /// The version that was last nacked, unless it has been acked since.
    nacked: u32,
    skips_in_a_row: u32,
    was_fallback_last: bool,

    // What waits for the mirror.
    has_audit: bool,
    has_update: bool,
    has_probe: bool,
    has_recheck: bool,
    second_chance_at_ms: Option<u64>,
}

impl World {
    pub(super) fn subscribe(&mut self) {
        for layer in 0..self.setup.layers {
            let applied = self.disk.copies[layer].version.unwrap_or(0);
            self.subscriptions.push(Subscription {
                began_at: applied,
                applied,
                downloaded: applied,
                ..Subscription::default()
            });
            let delay_ms = self.random.u64(1..1_500);
            self.after(delay_ms, Event::Connect { layer });
        }
    }

    pub(super) fn connect(&mut self, layer: usize) {
        let Some(subscription) = self.subscriptions.get_mut(layer) else { return };
        subscription.is_connected = true;
        subscription.has_status_changed = true;
        subscription.has_recheck = subscription.applied > 0;
        self.hear(layer);
    }

    fn connected(&mut self, layer: usize) -> Option<&mut Subscription> {
        self.subscriptions.get_mut(layer).filter(|subscription| subscription.is_connected)
    }

    pub(super) fn hear(&mut self, layer: usize) {
        let version = self.publisher.newest(layer);
        let Some(subscription) = self.connected(layer) else { return };
        if version > subscription.heard {
            subscription.heard = version;
            self.note(Fact::Heard(LayerVersion { layer, version }));
            let delay_ms = if self.goes_wrong(self.rates.slowness) { self.random.u64(..4_000) } else { 0 };
            self.after(delay_ms, Event::Downloaded { layer, version });
        }
    }

    pub(super) fn finish_download(&mut self, layer: usize, version: u32) {
        let Some(subscription) = self.connected(layer) else { return };
        // A download that was begun before a restart is not finished after it.
        if version > subscription.downloaded && version <= subscription.heard {
            subscription.downloaded = version;
            subscription.has_update = true;
        }
    }

    pub(super) fn retry(&mut self, layer: usize) {
        let Some(subscription) = self.connected(layer) else { return };
        subscription.has_update |= subscription.nacked > 0 && subscription.nacked == subscription.downloaded;
    }

    pub(super) fn probe(&mut self, layer: usize) {
        let Some(subscription) = self.connected(layer) else { return };
        subscription.has_probe |= subscription.applied > 0;
    }

    pub(super) fn audit(&mut self, layer: usize) {
        let Some(subscription) = self.connected(layer) else { return };
        subscription.has_audit = true;
    }

    pub(super) fn take_status_change(&mut self) -> bool {
        let mut has_changed = false;
        for subscription in &mut self.subscriptions {
            has_changed |= std::mem::take(&mut subscription.has_status_changed);
        }
        has_changed
    }

    pub(super) fn unpublished_layers(&self) -> Vec<LayerId> {
        let is_unpublished =
            |subscription: &Subscription| subscription.is_connected && subscription.heard == 0;
        (0..self.setup.layers)
            .filter(|layer| is_unpublished(&self.subscriptions[*layer]))
            .map(LayerId)
            .collect()
    }

    /// The next input of each layer that has one.
    pub(super) fn news(&mut self, mirror: &Mirror) -> Vec<Input> {
        (0..self.setup.layers).filter_map(|layer| self.news_of(layer, mirror)).collect()
    }

    fn news_of(&mut self, layer: usize, mirror: &Mirror) -> Option<Input> {
        let id = LayerId(layer);
        let subscription = &mut self.subscriptions[layer];
        if std::mem::take(&mut subscription.has_audit) {
            return Some(Input::Audit(id));
        }
        let newest = subscription.downloaded;
        if std::mem::take(&mut subscription.has_update) {
            subscription.second_chance_at_ms = None;
            if !self.passes_over(layer, newest) {
                return self.offer(layer, newest, Occasion::Received);
            }
        }
        let subscription = &mut self.subscriptions[layer];
        if std::mem::take(&mut subscription.has_probe) {
            subscription.has_recheck = false;
            return Some(Input::Probe(id));
        }
        if std::mem::take(&mut subscription.has_recheck) {
            return Some(Input::Recheck(id));
        }
        subscription.second_chance_at_ms.take_if(|at_ms| *at_ms <= self.now_ms)?;
        // The fallback and the newest version take turns.
        let may_fall_back = subscription.applied == 0 && !subscription.was_fallback_last;
        subscription.was_fallback_last = may_fall_back;
        match self.publisher.fallback_for(layer, newest).filter(|_| may_fall_back) {
            Some(fallback) => self.offer(layer, fallback, Occasion::Fallback),
            None if self.passes_over(layer, newest) || !mirror.wants(id, Occasion::Repeated) => None,
            None => self.offer(layer, newest, Occasion::Repeated),
        }
    }

    fn offer(&mut self, layer: usize, version: u32, occasion: Occasion) -> Option<Input> {
        let received = self.publisher.received(layer, version)?;
        let is_fallback = occasion == Occasion::Fallback;
        if !is_fallback {
            self.subscriptions[layer].offered = version;
        }
        self.note(Fact::Offered { of: LayerVersion { layer, version }, is_fallback });
        Some(Input::Update(LayerId(layer), Offer { received, occasion, is_snapshot: false }))
    }

    pub(super) fn tell_rollbacks(&self, mirror: &mut Mirror) {
        if self.bug != Some(Bug::HideRollbacks) {
            for layer in 0..self.subscriptions.len() {
                mirror.take_rolled_back(LayerId(layer), self.known_rolled_back(layer));
            }
        }
    }

    fn known_rolled_back(&self, layer: usize) -> RolledBack {
        let Subscription { began_at, heard, .. } = self.subscriptions[layer];
        self.publisher.rolled_back(layer, began_at, heard)
    }

    /// Whether the newest version that the edge knows of takes back or replaces a change of `version`.
    fn passes_over(&mut self, layer: usize, version: u32) -> bool {
        if self.known_rolled_back(layer).contains(version.into()) {
            self.note(Fact::Skipped(LayerVersion { layer, version }));
            return true;
        }
        let subscription = &mut self.subscriptions[layer];
        let applied = self.publisher.files(layer, subscription.applied);
        let offered = self.publisher.files(layer, version);
        let newest = self.publisher.files(layer, subscription.heard.max(version));
        let is_withdrawn =
            |name: &&str| offered.get(name) != applied.get(name) && offered.get(name) != newest.get(name);
        let may_skip = newest == applied || subscription.skips_in_a_row < MOST_SKIPS;
        let skips = may_skip && offered.keys().chain(applied.keys()).any(is_withdrawn);
        if skips {
            subscription.skips_in_a_row += 1;
            self.note(Fact::Skipped(LayerVersion { layer, version }));
        }
        skips
    }

    pub(super) fn perform_on_channel(&mut self, layer: usize, action: ChannelAction) -> Result<Reply, Crash> {
        let result = match action {
            ChannelAction::SkipIfWithdrawn => self.skip_if_withdrawn(layer),
            ChannelAction::Ack(received) => self.save_and_ack(layer, number_of(&received))?,
            ChannelAction::Nack { received, reason } => {
                self.nack(layer, number_of(&received), reason);
                Ok(())
            }
            ChannelAction::RepeatAck => {
                let Subscription { applied, nacked, .. } = self.subscriptions[layer];
                if applied > 0 && applied != nacked {
                    self.send_ack(layer);
                }
                Ok(())
            }
            ChannelAction::TakeBack { reason, restored } => {
                self.take_back(layer, reason, restored.as_ref().map_or(0, number_of))
            }
            ChannelAction::RejectApplied { reason } => {
                self.nack(layer, self.subscriptions[layer].applied, reason);
                Ok(())
            }
            ChannelAction::KeepEarlier(versions) => {
                let space = if versions.is_empty() { Space::NotNeeded } else { Space::Needed };
                let earlier = versions.iter().map(number_of).collect();
                self.write("keeping earlier versions", space)
                    .map(|()| self.disk.copies[layer].earlier = earlier)
            }
            ChannelAction::Report(_) => Ok(()),
        };
        Ok(reply_of(result))
    }

    fn skip_if_withdrawn(&mut self, layer: usize) -> Result<(), Failure> {
        if self.bug != Some(Bug::HideWithdrawals)
            && self.passes_over(layer, self.subscriptions[layer].offered)
        {
            return Err(Failure::new(FailureKind::Withdrawn, "a newer version has replaced it"));
        }
        Ok(())
    }

    fn save_copy(&mut self, layer: usize, version: u32) -> Result<(), Failure> {
        self.write("saving a local copy", Space::Needed)?;
        self.disk.copies[layer].version = Some(version);
        self.note(Fact::Saved(LayerVersion { layer, version }));
        Ok(())
    }

    /// The agent may die after the local copy is saved and before the ack has left.
    fn save_and_ack(&mut self, layer: usize, version: u32) -> Result<Result<(), Failure>, Crash> {
        if let Err(failure) = self.save_copy(layer, version) {
            return Ok(Err(failure));
        }
        self.maybe_crash()?;
        let subscription = &mut self.subscriptions[layer];
        subscription.applied = version;
        subscription.skips_in_a_row = 0;
        if subscription.nacked <= version {
            subscription.nacked = 0;
        }
        // After a fallback the newest version gets one more try.
        let was_fallback = version < subscription.offered;
        subscription.second_chance_at_ms = was_fallback.then_some(self.now_ms);
        self.send_ack(layer);
        Ok(Ok(()))
    }

    fn send_ack(&mut self, layer: usize) {
        let subscription = &mut self.subscriptions[layer];
        subscription.has_status_changed = true;
        let of = LayerVersion { layer, version: subscription.applied };
        self.note(Fact::Acked { of, in_service: self.service.loaded.clone() });
    }

    fn nack(&mut self, layer: usize, version: u32, reason: String) {
        let subscription = &mut self.subscriptions[layer];
        subscription.nacked = subscription.nacked.max(version);
        subscription.skips_in_a_row = 0;
        subscription.has_status_changed = true;
        if subscription.applied == 0 {
            let pause_ms = self.random.u64(1_000..30_000);
            subscription.second_chance_at_ms = Some(self.now_ms + pause_ms);
            self.after(pause_ms, Event::SecondChance);
        }
        self.note(Fact::Nacked { of: LayerVersion { layer, version }, reason });
    }

    /// The nack is sent even if the local copy cannot be saved. The ack of `restored` waits for a recheck.
    fn take_back(&mut self, layer: usize, reason: String, restored: u32) -> Result<(), Failure> {
        let subscription = &mut self.subscriptions[layer];
        let version = std::mem::replace(&mut subscription.applied, restored);
        subscription.has_recheck |= restored > 0;
        self.note(Fact::TookBack(LayerVersion { layer, version }));
        self.nack(layer, version, reason);
        self.save_copy(layer, restored)
    }
}

fn number_of(received: &Received<Manifest>) -> u32 {
    received.version.get() as u32
}
