//! The center's side of its links: relays joining and leaving, and what they say.

use std::sync::Arc;

use deltafan_core::{ChannelName, EdgeId, Labels, Region, Version};
use deltafan_link::{ChannelLimit, Down, Fallback, Follow, Hello, Report, Up};
use deltafan_server::quota::Full;

use super::Center;
use crate::machine::counting::ledger::{Shard, Source};
use crate::machine::delivering::feed::{Feed, FeedContext, fallback};
use crate::machine::delivering::link::{Admitted, LinkId};
use crate::machine::delivering::relays::NotedReport;
use crate::machine::running::output::Output;
use crate::machine::running::settings::at_limit;
use crate::machine::running::time::Now;

impl Center {
    /// Takes a relay whose token is valid, and which has been sent its welcome.
    pub fn handle_relay_up(&mut self, link: LinkId, hello: &Hello, admitted: Admitted, now: Now) {
        let relays = &self.context.relays;
        if let Err(reason) = relays.check_name(&hello.name, &admitted) {
            self.context.push(Output::Close(link, reason));
            return;
        }
        if let Some(old_link) = relays.named(&hello.name).and_then(|relay| relays.link_of(relay)) {
            self.close(old_link, "another relay joined under the same name; each needs its own --name", now);
        }
        let context = &mut self.context;
        context.now = now;
        if let Err(reason) = context.relays.connect(link, hello, admitted, context.settings.max_relays, now) {
            context.push(Output::Close(link, reason));
            return;
        }
        context.serials.repeat_mark(link, &mut context.outbox);
        if context.ledger.is_loaded() {
            context.outbox.send(link, Down::Announce);
        }
        context.ledger.save_soon(&context.settings, now);
    }

    /// Takes the end of a link, which also ends the links below it. The relay's edges stay pending until it
    /// returns or they show up elsewhere.
    pub fn handle_relay_down(&mut self, id: LinkId, now: Now) {
        let children = self.context.relays.link(id).map(|link| link.children().clone()).unwrap_or_default();
        for child in children {
            self.close(child, "the center has lost this relay's parent", now);
        }
        let context = &mut self.context;
        context.now = now;
        let Some(link) = context.relays.disconnect(id, context.totals.publishes, now) else { return };
        self.sweeps.end_link(id, link.into_followed());
        context.serials.mark_loss(&context.relays, &mut context.outbox, now);
        context.ledger.lose_link(id);
        context.ledger.save_soon(&context.settings, now);
    }

    /// Ends a recovery whose blobs the shell could not fetch from the relay on `link`.
    pub fn handle_unfetched(&mut self, link: LinkId, name: &ChannelName, cause: &str, now: Now) {
        self.context.now = now;
        self.channels
            .edit(name, &mut self.context, |channel, context| channel.fail_fetch(link, cause, context));
    }

    /// Takes a relay's message. Those about tokens and routes are for the shell, and are ignored here.
    pub fn handle_relay_message(&mut self, link: LinkId, message: Up, now: Now) {
        self.context.now = now;
        let Some(relay) = self.context.relays.relay_on(link) else { return };
        if !self.context.relays.link(link).is_some_and(|link| link.limit().allows(&message)) {
            return;
        }
        match message {
            Up::Follow(follow) => self.take_follow(link, follow),
            Up::Unfollow(name) => {
                self.sweeps.note_heard(link, &name);
                self.with_feed(&name, |feed, feed_context| feed.unfollow(link, feed_context));
            }
            Up::Lookup(lookup) => {
                let name = lookup.channel.clone();
                self.with_feed(&name, |feed, feed_context| feed.look_up(link, lookup, feed_context));
            }
            Up::Fetched { channel: name, position, changes } => {
                self.channels.edit(&name, &mut self.context, |channel, context| {
                    channel.take_fetched(link, &position, changes, context);
                });
            }
            Up::Locate { request, channel: name, edge } => {
                let last_message =
                    self.channels.get(&name).map_or(0, |channel| channel.log().record().last_message);
                let ledger = &self.context.ledger;
                let point = ledger.is_loaded().then(|| ledger.starting_point(&name, &edge, last_message));
                self.context.outbox.send(link, Down::Located { request, point });
            }
            Up::Newest { request, channel, edge, labels } => {
                let region = &self.context.relays.sites()[relay].region;
                let version = self.newest_version_for(&channel, &edge, &labels, region);
                self.context.outbox.send(link, Down::Newest { request, version });
            }
            Up::FallBack { request, channel, rejected, base } => {
                self.send_fallback(link, request, &channel, base, rejected);
            }
            Up::Refused(refusal) => {
                let site = self.context.relays.sites()[relay].clone();
                self.context.lockouts.note(refusal, site, now.wall_ms());
            }
            Up::Report(report) => self.take_report(link, report),
            Up::Hello(_) | Up::Via(_) | Up::Left | Up::Renew { .. } | Up::Revoked(_) => {}
        }
    }

    fn take_follow(&mut self, link: LinkId, follow: Follow) {
        let name = follow.channel.clone();
        self.sweeps.note_heard(link, &name);
        if let Err(full) = self.check_room(link, &follow) {
            let reason = at_limit(full, "channels") + " that edges wait for, and nothing is published here";
            self.context.outbox.send(link, Down::Decline { channel: name, reason });
            return;
        }
        self.channels
            .edit(&name, &mut self.context, |channel, context| channel.follow(link, follow, context));
    }

    /// Checks that a relay may follow a name. Only a name under which nothing is published can be refused.
    fn check_room(&self, link: LinkId, follow: &Follow) -> Result<(), Full> {
        let channel = self.channels.get(&follow.channel);
        if channel.is_some_and(|channel| channel.log().is_stored() || channel.feed().is_followed_by(link)) {
            return Ok(());
        }
        let token = channel.and_then(|channel| channel.feed().asked_by()).or(follow.token.as_ref());
        let awaited = self.channels.overview().awaited();
        let Err(full) = awaited.check(token, 1, self.context.settings.max_channels) else { return Ok(()) };
        // A relay that holds a position which the center signed and no longer has shows a divergence. The center
        // must hear of that, even at its limit.
        let is_signed = |position| self.context.signer.has_signed(&follow.channel, position);
        if follow.stable.iter().any(is_signed) { Ok(()) } else { Err(full) }
    }

    /// The newest version that an edge may have. That is the stable one while a rollout has not admitted it.
    fn newest_version_for(
        &self,
        name: &ChannelName,
        edge: &EdgeId,
        labels: &Labels,
        region: &Region,
    ) -> Version {
        let Some(channel) = self.channels.get(name) else { return Version::ZERO };
        let record = channel.log().record();
        let newest = record.position.version;
        match record.live_rollout() {
            Some(rollout) if !rollout.admission().admits(name, newest, edge, labels, region) => {
                record.stable().version
            }
            _ => newest,
        }
    }

    /// Tells a relay the last version that the fleet accepted, for an edge that has `rejected` a newer one.
    fn send_fallback(
        &mut self,
        link: LinkId,
        request: u64,
        name: &ChannelName,
        base: Version,
        rejected: Version,
    ) {
        let is_ledger_loaded = self.context.ledger.is_loaded();
        let edges = self.context.snapshot(name);
        self.with_feed(name, |feed, feed_context| {
            if !is_ledger_loaded || feed.has_diverged(link) {
                feed_context.outbox.send(link, Down::FellBack { request, fallback: Fallback::Unavailable });
            } else if let Some(version) = fallback::choose(feed_context.log, edges.entries(), rejected) {
                fallback::send(link, request, base, version, feed_context);
            } else {
                feed_context.outbox.send(link, Down::FellBack { request, fallback: Fallback::None });
            }
        });
    }

    /// Gives each channel its part of a report.
    fn take_report(&mut self, link: LinkId, report: Report) {
        let context = &mut self.context;
        // Every relay is asked to announce its edges again once the ledger is loaded.
        if !context.ledger.is_loaded() {
            return;
        }
        let Some(NotedReport { relay, has_just_announced_all }) =
            context.relays.note_report(link, &report, context.now)
        else {
            return;
        };
        let mark = context.serials.checked_mark(report.mark);
        let is_catching_up = has_just_announced_all || !context.relays.has_announced_all(relay);
        let source = Source {
            shard: Shard { link, relay, number: report.shard },
            mark,
            is_draining: report.draining,
            is_catching_up,
            is_after_last_loss: !is_catching_up && context.serials.is_after_last_loss(mark),
        };
        let limit = context.relays.link(link).map(|link| link.limit().clone()).unwrap_or_default();
        for part in report.channels.into_iter().filter(|part| limit.covers(&part.channel)) {
            let name = part.channel.clone();
            let is_published = |name: &ChannelName| {
                self.channels
                    .get(name)
                    .is_some_and(|channel| !channel.log().durable().head.version().is_zero())
            };
            if !part.announced.is_empty() && !is_published(&name) {
                context.ledger.review_awaited_names(&part, is_published);
            }
            self.channels.edit(&name, context, |channel, context| channel.take_report(source, part, context));
            if context.ledger.has_too_many_slots(link) {
                let now = context.now;
                self.close(link, "the relay has announced far more slots than it has edges", now);
                return;
            }
        }
        context.ledger.save_soon(&context.settings, context.now);

        if has_just_announced_all {
            context.ledger.note_announced_all(relay);
            self.offer_public_and_warm_channels(link, &limit);
        }
    }

    /// Names the public channels to a relay, and starts to send it those and the ones that it keeps warm.
    fn offer_public_and_warm_channels(&mut self, link: LinkId, limit: &ChannelLimit) {
        let mut public = Arc::clone(self.channels.overview().public());
        if !deltafan_core::is_default(limit) {
            Arc::make_mut(&mut public).retain(|channel| limit.covers(channel));
        }
        self.context.outbox.send(link, Down::Public(Arc::clone(&public)));
        if !public.is_empty() || self.context.relays.link(link).is_some_and(|link| link.keeps_any_warm()) {
            self.sweeps.start(link);
        }
    }

    fn with_feed(&mut self, name: &ChannelName, act: impl FnOnce(&mut Feed, &mut FeedContext)) {
        self.channels.edit(name, &mut self.context, |channel, context| channel.with_feed(context, act));
    }

    fn close(&mut self, link: LinkId, reason: &str, now: Now) {
        self.handle_relay_down(link, now);
        self.context.push(Output::Close(link, reason.to_owned()));
    }
}
