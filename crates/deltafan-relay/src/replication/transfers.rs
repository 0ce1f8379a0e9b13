//! Taking a transfer: a job applies and checks it, and the new view is then served and confirmed.

use std::{sync::Arc, time::Instant};

use deltafan_core::ChannelName;
use deltafan_link::{Follow, Transfer, Up};

use super::{
    BadTransfer, ChannelView, HistoryLimits, Job, Output, Replication, Retry, ShardEvent, Uplink,
    bad_transfer::Untaken,
    job::{Arrival, Work},
};

/// All channels together keep this many earlier versions, so that a channel for each device stays cheap.
const SHARED_HISTORY_VERSIONS: usize = 4096;

impl Replication {
    pub(super) fn handle_transfer(&mut self, transfer: Transfer) {
        // A promotion carries no content, so a parent could make one up without any right to the channel. A parent that
        // is cut off has had no promotion from the center, and is not believed.
        let is_doubtful = self.uplink == Uplink::CutOff && self.is_a_promotion(&transfer);
        if !is_doubtful && self.limit.covers(&transfer.channel) {
            self.try_transfer(transfer);
        }
    }

    /// Starts the job that applies a transfer to what the relay holds.
    pub(super) fn run_transfer(&mut self, arrival: Box<Arrival>) {
        let share = (SHARED_HISTORY_VERSIONS / self.channels.len().max(1)).max(1);
        let history =
            HistoryLimits { versions: share.min(self.settings.history.versions), ..self.settings.history };
        let held = self.view_or_empty(&arrival.transfer.channel);
        let keys = Arc::clone(self.trust.keys());
        self.outputs.push_back(Output::Run(Job(Work::Take { held, arrival, keys, history })));
    }

    /// Takes the result of the job that [`Self::run_transfer`] started.
    pub(super) fn handle_taken(
        &mut self,
        arrival: Box<Arrival>,
        result: Result<ChannelView, Untaken>,
        now: Instant,
    ) {
        match result {
            Ok(view) => {
                self.take_view(view, &arrival, now);
                self.drop_overtaken_download(&arrival.transfer);
            }
            Err(Untaken::Lacks(wants)) => self.wait_for_blobs(arrival, wants, now),
            Err(Untaken::Bad(cause)) => self.refuse(arrival.transfer, cause, now),
        }
    }

    pub(super) fn ask_for_snapshot(&mut self, channel: &ChannelName) {
        self.send(Up::Follow(Follow { snapshot: true, ..self.view_or_empty(channel).confirmation() }));
    }

    /// Whether the transfer makes the candidate that the relay holds the stable version.
    fn is_a_promotion(&self, transfer: &Transfer) -> bool {
        let held = self.view(&transfer.channel).and_then(|view| view.candidate.as_ref());
        held.zip(transfer.stable.as_ref()).is_some_and(|(held, stable)| held.position() == stable.position)
    }

    /// Asks for a snapshot in place of a bad transfer. It pauses first if a snapshot is likely to fail in the same way.
    fn refuse(&mut self, transfer: Transfer, cause: BadTransfer, now: Instant) {
        let Transfer { channel, from, .. } = transfer;
        let was_a_snapshot = from.is_zero();
        if was_a_snapshot || matches!(cause, BadTransfer::GoesBack(_)) {
            self.retry_later(channel.clone(), Retry::AskForSnapshot, now);
        } else {
            self.ask_for_snapshot(&channel);
        }
        self.outputs.push_back(Output::Refused(channel, cause));
    }

    /// Serves the view that a transfer has given, and tells the sender what the relay now holds.
    fn take_view(&mut self, mut view: ChannelView, arrival: &Arrival, now: Instant) {
        let channel = &arrival.transfer.channel;
        view.taken_at = Some(now);
        self.drop_doubtful_settings(&mut view, arrival);
        // A transfer that crossed an `Unfollow` may finish after a later one, and must not replace that.
        if self.view(channel).is_none_or(|held| held.check_leads_to(&view).is_ok()) {
            self.serve(Arc::new(view), arrival);
        }
        self.review_use(channel, now);
        // The review may have dropped the channel. The center would take its confirmation as a new `Follow`, and send
        // the channel again.
        if let Some(view) = self.view(channel) {
            let follow = if arrival.is_outdated { view.follow() } else { view.confirmation() };
            self.send(Up::Follow(follow));
        }
        self.stop_awaiting_public(channel);
    }

    /// Signatures cover only content. This takes out the rollout's rule and the public setting where they may be stale.
    fn drop_doubtful_settings(&self, view: &mut ChannelView, arrival: &Arrival) {
        if arrival.is_outdated || self.uplink != Uplink::Center {
            view.admission = None;
        }
        let Some(held) = self.view(&view.channel) else { return };
        // Nothing shows that a parent which is cut off may read a private channel, so it must not open one to all.
        let is_private = !held.newest_version().is_zero() && !held.public;
        if is_private && self.uplink == Uplink::CutOff {
            view.public = false;
        }
        view.keep_later_closing_of(held);
    }

    fn serve(&mut self, view: Arc<ChannelView>, arrival: &Arrival) {
        let followed = self.channels.entry(view.channel.clone()).or_default();
        if view.stable.is_some() {
            followed.asked_by = None;
            followed.is_suggested = false;
        }
        // A transfer that an earlier link began says nothing of the present center's history.
        if !arrival.is_outdated {
            followed.has_diverged = false;
        }
        followed.view = Some(Arc::clone(&view));
        followed.is_declined = false;
        self.outputs.push_back(Output::Keep(Arc::clone(&view)));
        // Children come before the shards, since all their own edges are still to be served.
        self.feed_children(&view.channel);
        self.tell_all(ShardEvent::View(view));
    }
}
