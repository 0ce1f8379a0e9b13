//! What the center does when a relay connects, speaks or is lost.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::ChannelName;
use deltafan_link::{Down, Hello, Report, Up};

use super::relays::{Link, RelayId};
use super::{Center, LinkId, Now, Output};

impl Center {
    /// Takes a relay whose token is good, and which has been sent its welcome.
    pub fn handle_relay_up(&mut self, link: LinkId, hello: &Hello, now: Now) {
        self.context.now = now;
        let relays = &mut self.context.relays;
        let id =
            relays.named(&hello.name).unwrap_or_else(|| relays.add(hello.name.clone(), hello.region.clone()));
        if let Some(old) = relays[id].link.as_ref().map(|old| old.id) {
            self.handle_relay_down(old, now);
            self.context.outputs.push_back(Output::Close(old));
        }

        let relays = &mut self.context.relays;
        relays.by_link.insert(link, id);
        relays.unsaved.insert(id);
        let relay = &mut relays[id];
        relay.region = hello.region.clone();
        relay.last_contact = now.wall_ms();
        relay.expected = true;
        relay.link = Some(Link {
            id: link,
            shards: hello.shards.max(1),
            pictured: BTreeSet::new(),
            warm: hello.warm.clone(),
            unsettled: BTreeMap::new(),
            channels_followed: 0,
            behind: BTreeSet::new(),
        });
        let mark = relays.mark;
        self.context.send(id, Down::Announce);
        if mark > 0 {
            self.context.send(id, Down::Mark(mark));
        }
        self.saver.schedule(&self.context);
    }

    /// Takes the end of a link. Its edges stay pending until the relay returns or they show up elsewhere.
    pub fn handle_relay_down(&mut self, link: LinkId, now: Now) {
        self.context.now = now;
        let Some(id) = self.context.relays.by_link.remove(&link) else { return };
        self.context.relays.unsaved.insert(id);
        let relay = &mut self.context.relays[id];
        relay.link = None;
        relay.expected = false;
        relay.last_contact = now.wall_ms();
        relay.publishes_when_lost = self.context.totals.publishes;
        for name in relay.channels.clone() {
            self.with_channel(&name, |channel, context| {
                channel.unfollow(id, context);
                channel.ledger.lose_relay(&channel.name, id, context);
            });
            self.release_if_unused(id, &name);
        }
        self.saver.schedule(&self.context);
    }

    /// Takes a relay's message. Those about tokens are not the center's to answer, and are ignored.
    pub fn handle_relay_message(&mut self, link: LinkId, message: Up, now: Now) {
        self.context.now = now;
        let Some(&id) = self.context.relays.by_link.get(&link) else { return };
        match message {
            Up::Follow(follow) => {
                let name = follow.channel.clone();
                self.with_channel(&name, |channel, context| channel.follow(id, follow, context));
            }
            Up::Unfollow(name) => {
                self.with_channel(&name, |channel, context| channel.unfollow(id, context));
                self.release_if_unused(id, &name);
            }
            Up::Lookup(recall) => {
                let name = recall.channel.clone();
                self.with_channel(&name, |channel, context| channel.recall(id, link, recall, context));
            }
            Up::Fetched { channel, position, changes } => {
                self.with_channel(&channel, |channel, context| {
                    channel.fetched(id, position, changes, context)
                });
            }
            Up::Report(report) => self.take_report(id, report),
            Up::Hello(_) | Up::Renew { .. } => {}
        }
    }

    fn take_report(&mut self, id: RelayId, report: Report) {
        let Report { shard, sequence, mark, announced_all, channels } = report;
        let relays = &mut self.context.relays;
        // A mark that this center has not sent says nothing of when the answers were heard.
        let mark = if mark <= relays.mark { mark } else { 0 };
        let Some(link) = relays[id].link.as_mut().filter(|link| shard < link.shards) else { return };
        link.unsettled.insert(shard, sequence);
        let became_whole = announced_all && link.pictured.insert(shard) && link.has_whole_picture();

        for news in channels {
            let (name, has_leavers) = (news.channel.clone(), !news.left.is_empty());
            self.with_channel(&name, |channel, context| channel.take_report(id, shard, mark, news, context));
            if has_leavers {
                self.release_if_unused(id, &name);
            }
        }
        if became_whole {
            self.take_whole_picture(id);
        }
        self.saver.schedule(&self.context);
    }

    fn take_whole_picture(&mut self, id: RelayId) {
        for name in self.context.relays[id].channels.clone() {
            self.with_channel(&name, |channel, context| {
                channel.ledger.give_up_lost(id, channel.head.version(), context);
            });
            self.release_if_unused(id, &name);
        }

        // By now the relay has asked for what it holds, so nothing pushed can overwrite that.
        let Some(link) = &self.context.relays[id].link else { return };
        let mut unasked: Vec<ChannelName> = self.census.public.iter().cloned().collect();
        let public = Down::Public(unasked.clone());
        if !link.warm.is_empty() {
            let is_warm = |name: &ChannelName| link.warm.iter().any(|pattern| pattern.matches(name, None));
            let warm = self.channels.iter().filter(|(name, channel)| channel.head.exists() && is_warm(name));
            unasked.extend(warm.map(|(name, _)| name.clone()));
        }
        self.context.send(id, public);
        for name in unasked {
            self.with_channel(&name, |channel, context| channel.push_to(id, context));
        }
    }

    fn release_if_unused(&mut self, id: RelayId, name: &ChannelName) {
        let is_used = self
            .channels
            .get(name)
            .is_some_and(|channel| channel.followers.includes(id) || channel.ledger.depends_on(id));
        if !is_used {
            self.context.relays[id].channels.remove(name);
        }
    }
}
