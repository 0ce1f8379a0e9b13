//! One channel. It passes events among its parts and the ledger, and runs them in the right order.
//!
//! This file has the channel's parts and its turn. Each file beside it runs the parts from the machine's folder
//! of the same name.

mod counting;
mod delivering;
mod publishing;

use std::time::Instant;

use deltafan_core::ChannelName;

use crate::machine::asking::RequestId;
use crate::machine::context::Context;
use crate::machine::counting::rollout::Waves;
use crate::machine::counting::status::{Curves, Waits};
use crate::machine::delivering::audit::Audits;
use crate::machine::delivering::crossed_answers::CrossedAnswers;
use crate::machine::delivering::feed::Feed;
use crate::machine::delivering::redelivery::Redelivery;
use crate::machine::delivering::retry::Retry;
use crate::machine::delivering::version_ages::VersionAges;
use crate::machine::publishing::fetch::Fetch;
use crate::machine::publishing::log::{Log, StoredLog};
use crate::machine::running::job::ChannelWork;
use crate::machine::running::time::earliest;

/// A fleet may have a channel for each device, so the parts that only a busy channel needs are boxed.
pub(super) struct Channel {
    log: Log,
    feed: Feed,
    redelivery: Redelivery,
    crossed_answers: Option<Box<CrossedAnswers>>,
    /// Present while a rollout is live, once the ledger is loaded.
    waves: Option<Box<Waves>>,
    audits: Audits,
    waits: Option<Box<Waits>>,
    /// They run one at a time, oldest first. The center's `--max-calls` bounds them.
    retries: Vec<Retry>,
    curves: Curves,
    /// Finds the newest version that is old enough for its ack rate to matter.
    version_ages: VersionAges,
    /// Present while a recovery waits for the fleet's content from a relay.
    fetch: Option<Box<Fetch>>,
}

impl Channel {
    pub(super) fn new(stored: StoredLog, context: &Context) -> Self {
        let log = Log::new(stored.after(context.restore));
        let settings = &context.settings;
        let now = context.now;
        let mut version_ages = VersionAges::default();
        for summary in log.durable().history.summaries() {
            let age = now.wall_ms().since(summary.published_at);
            version_ages.push(summary.position.version, settings.ack_rate_age.saturating_sub(age), now);
            version_ages.advance(now);
        }
        let mut redelivery = Redelivery::default();
        if log.is_stored() {
            redelivery.note_version(log.record().position.version, settings, now);
        }
        Self {
            log,
            feed: Feed::default(),
            redelivery,
            crossed_answers: None,
            waves: None,
            audits: Audits::default(),
            waits: None,
            retries: Vec::new(),
            curves: Curves::default(),
            version_ages,
            fetch: None,
        }
    }

    pub(super) fn name(&self) -> &ChannelName {
        &self.log.durable().channel
    }

    pub(super) fn log(&self) -> &Log {
        &self.log
    }

    pub(super) fn feed(&self) -> &Feed {
        &self.feed
    }

    pub(super) fn audits(&self) -> &Audits {
        &self.audits
    }

    pub(super) fn curves(&self) -> &Curves {
        &self.curves
    }

    /// Whether dropping the channel would lose nothing.
    pub(super) fn is_vacant(&self) -> bool {
        self.log.is_vacant() && self.feed.is_empty()
    }

    /// The channel's turn. It does all that the channel's state and the time call for, or one slice of that.
    /// Calling it again does no harm.
    pub(super) fn advance(&mut self, context: &mut Context) {
        self.log.review_opening(&context.relays);
        self.with_feed(context, Feed::advance);
        self.end_hopeless_fetch(context);
        self.redeliver(context);
        self.ask_about_crossed_answers(context);
        self.run_retries(context);
        self.run_waves(context);
        self.run_log(context);
        self.version_ages.advance(context.now);

        let edges = context.snapshot(self.name());
        self.run_audits(None, &edges, context);
        self.curves.sample(self.log.durable(), edges.entries(), context.now);
        self.end_waits(&edges, context);
    }

    /// Whether a sweep over the edges is under way, so that the next turn is due at once.
    pub(super) fn is_busy(&self) -> bool {
        self.redelivery.is_busy()
            || !self.retries.is_empty()
            || self.audits.is_busy()
            || self.waves.as_deref().is_some_and(Waves::is_busy)
    }

    pub(super) fn next_deadline(&self, context: &Context) -> Option<Instant> {
        earliest([
            self.internal_write_deadline(context),
            self.feed.deadline(),
            self.redelivery.deadline(),
            self.crossed_answers.as_deref().and_then(CrossedAnswers::deadline),
            self.waves.as_deref().and_then(Waves::deadline),
            self.audits.deadline(),
            self.waits.as_deref().and_then(Waits::deadline),
            self.version_ages.deadline(),
            self.fetch.as_deref().map(Fetch::deadline),
        ])
    }

    /// Gives the result of a job to the part that asked for it.
    pub(super) fn take_work(&mut self, work: ChannelWork, context: &mut Context) {
        match work {
            ChannelWork::Drafted(drafted) => self.take_drafted(drafted, context),
            ChannelWork::Prepared(link, prepared) => {
                self.with_feed(context, |feed, feed_context| {
                    feed.take_prepared(link, prepared, feed_context)
                });
            }
            ChannelWork::Waited(ended) => self.take_ended_waits(ended, context),
            ChannelWork::Audit(done) => self.run_audits(Some(done), &context.snapshot(self.name()), context),
        }
    }

    /// Stops holding a wait or an audit for a caller who has gone.
    pub(super) fn cancel(&mut self, id: RequestId) {
        if let Some(waits) = &mut self.waits {
            waits.cancel(id);
        }
        self.audits.cancel(id);
    }
}
