//! Writes down what relays' reports tell the center, edge by edge.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_center::machine::LinkId;
use deltafan_core::results::MessageOutcome;
use deltafan_link::{ChannelReport, Report, Slots};

use super::{World, channel_of};
use crate::facts::{Channel, Edge, Fact, News, Place, Relay};

/// What has come over one relay's link to the center.
pub(super) struct Reports {
    relay: Relay,
    /// The edge in each slot, by shard and channel.
    slots: BTreeMap<(u32, Channel), BTreeMap<u32, Edge>>,
    /// The shards that have announced all their edges.
    complete_shards: BTreeSet<u32>,
    /// The journal's length after each report, by shard and sequence.
    places: BTreeMap<(u32, u64), Place>,
}

impl World {
    /// A relay has one link, so this ends any earlier one.
    pub(super) fn note_link_began(&mut self, link: LinkId, relay: Relay) {
        if let Some((&earlier, _)) = self.center.reports.iter().find(|(_, reports)| reports.relay == relay) {
            self.note_link_ended(earlier);
        }
        let reports = Reports {
            relay,
            slots: BTreeMap::new(),
            complete_shards: BTreeSet::new(),
            places: BTreeMap::new(),
        };
        self.center.reports.insert(link, reports);
    }

    pub(super) fn note_link_ended(&mut self, link: LinkId) {
        if let Some(reports) = self.center.reports.remove(&link) {
            self.center.mark_before_last_loss = Some(self.mark_before_now());
            self.note(Fact::RelayLost { relay: reports.relay });
        }
    }

    /// The world learns that a child's link has ended only after the center has sent the marks for that loss.
    pub(super) fn mark_before_now(&self) -> u64 {
        let is_from_now = self.center.newest_mark_at == self.now - self.began;
        self.center
            .newest_mark
            .map_or(0, |newest| if is_from_now { self.center.earlier_mark } else { newest })
    }

    pub(super) fn note_report(&mut self, link: LinkId, report: &Report) {
        let Some(mut reports) = self.center.reports.remove(&link) else { return };
        let relay = reports.relay;
        let is_after_losses = reports.complete_shards.len() == self.relays[relay].shards()
            && self.center.mark_before_last_loss.is_none_or(|mark| report.mark > mark);
        for part in &report.channels {
            let slots = reports.slots.entry((report.shard, channel_of(&part.channel))).or_default();
            let connected: BTreeSet<Edge> = slots.values().copied().collect();
            for (edge, news) in self.news_in(part, report.mark, slots) {
                let has_spoken = matches!(news, News::Acked(_) | News::Rejected(_) | News::Goodbye);
                let is_alive_there =
                    matches!(news, News::Online { .. }) || (has_spoken && connected.contains(&edge));
                if is_after_losses && is_alive_there {
                    self.note(Fact::HeardAfterLosses { edge });
                }
                self.note(Fact::Heard { edge, relay, news });
            }
        }
        if report.announced_all
            && reports.complete_shards.insert(report.shard)
            && reports.complete_shards.len() == self.relays[relay].shards()
        {
            self.note(Fact::RelayReported { relay });
        }
        reports.places.insert((report.shard, report.sequence), self.journal.len());
        self.center.reports.insert(link, reports);
    }

    pub(super) fn note_report_settled(&mut self, link: LinkId, shard: u32, sequence: u64) {
        let reports = self.center.reports.get(&link);
        if let Some(&before) = reports.and_then(|reports| reports.places.get(&(shard, sequence))) {
            self.note(Fact::Durable { before });
        }
    }

    /// Also brings `slots` up to date.
    fn news_in(&self, part: &ChannelReport, mark: u64, slots: &mut BTreeMap<u32, Edge>) -> Vec<(Edge, News)> {
        let is_current = self.center.newest_mark == Some(mark);
        let mut news = Vec::new();
        let mut online: BTreeSet<Edge> = slots.values().copied().collect();
        for announcement in &part.announced {
            // A test that plays its own edges keeps no journal of them.
            let Some(edge) = self.find_edge(&announcement.edge) else { continue };
            slots.insert(announcement.slot, edge);
            if announcement.online {
                online.insert(edge);
            }
            news.push((edge, if announcement.online { News::Online { is_current } } else { News::Passing }));
        }

        let mut add = |named: &Slots, said: News| {
            news.extend(named.iter().filter_map(|slot| slots.get(&slot)).map(|edge| (*edge, said)));
        };
        for line in &part.gave_results {
            for span in line.results.spans.iter().filter(|span| span.outcome != MessageOutcome::Ran) {
                add(&line.slots, News::PassedOver { first: span.first, last: span.last });
            }
        }
        for line in &part.acked {
            add(&line.slots, News::Acked(line.version.get()));
        }
        for line in &part.rejected {
            add(&line.slots, News::Rejected(line.version.get()));
        }
        add(&part.goodbye, News::Goodbye);

        slots.retain(|slot, _| !part.left.contains(*slot));
        online.retain(|edge| !slots.values().any(|holder| holder == edge));
        news.extend(online.into_iter().map(|edge| (edge, News::Left)));
        news
    }
}
