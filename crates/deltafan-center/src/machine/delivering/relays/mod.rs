//! The relays that the center remembers, and their links.

mod record;
mod returning;
mod sites;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use deltafan_api::RelayInfo;
use deltafan_core::{RelayName, Version};
use deltafan_link::{Hello, Report};
use deltafan_server::quota::{Limit, Quota};

use self::record::Relay;
pub(crate) use self::returning::RETURN_CHECK_EVERY;
use self::returning::RETURN_WAIT;
pub(crate) use self::sites::{RelayId, Site, Sites};
use crate::machine::delivering::link::{Admitted, Link, LinkId};
use crate::machine::running::settings::at_limit;
use crate::machine::running::time::{Now, WallMs};
use crate::new_event::NewEvent;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// A relay's row is written at most this often just to update its last contact.
const CONTACT_PRECISION: Duration = Duration::from_secs(1);

/// A link, and the relay at its other end.
#[derive(Debug)]
struct Linked {
    relay: RelayId,
    link: Link,
}

/// What [`Relays::note_report`] tells of a report.
pub(crate) struct NotedReport {
    pub(crate) relay: RelayId,
    /// Whether, with this report, every shard of the relay has announced its edges for the first time on this link.
    pub(crate) has_just_announced_all: bool,
}

/// What has changed since the last save began.
pub(crate) struct UnsavedRelays {
    /// The relays whose rows are out of date.
    pub(crate) relays: BTreeSet<RelayId>,
    /// For each link and shard, the sequence number of the newest report.
    pub(crate) reports: BTreeMap<(LinkId, u32), u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Relays {
    relays: BTreeMap<RelayId, Relay>,
    sites: Sites,
    links: BTreeMap<LinkId, Linked>,
    /// Counts each relay against the token that it first joined with.
    quota: Quota,
    /// Relays whose rows must be written or deleted.
    unsaved: BTreeSet<RelayId>,
    last_id: u32,
    /// Until when a center that has just started waits for its relays to return.
    expected_until: Option<Instant>,
    /// Present while the center waits, after a restore, for relays that its store has never heard of. It holds that
    /// restore's floor, the version above which all new ones are numbered.
    waiting_after: Option<Version>,
    /// The floor of the newest restore after which some center has waited out that whole time.
    waited_after: Version,
    events: VecDeque<NewEvent>,
}

impl Relays {
    pub(crate) fn next_event(&mut self) -> Option<NewEvent> {
        self.events.pop_front()
    }

    pub(crate) fn sites(&self) -> &Sites {
        &self.sites
    }

    pub(crate) fn named(&self, name: &RelayName) -> Option<RelayId> {
        self.relays.iter().find_map(|(id, relay)| (relay.name == *name).then_some(*id))
    }

    pub(crate) fn link_of(&self, relay: RelayId) -> Option<LinkId> {
        self.relays.get(&relay)?.link
    }

    pub(crate) fn link(&self, id: LinkId) -> Option<&Link> {
        self.links.get(&id).map(|linked| &linked.link)
    }

    pub(crate) fn relay_on(&self, link: LinkId) -> Option<RelayId> {
        self.links.get(&link).map(|linked| linked.relay)
    }

    pub(crate) fn link_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(&id).map(|linked| &mut linked.link)
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        self.links.iter().map(|(id, linked)| (*id, &linked.link))
    }

    /// The link, and then those of the relays above it.
    pub(crate) fn upwards(&self, link: LinkId) -> impl Iterator<Item = LinkId> {
        std::iter::successors(Some(link), |link| self.link(*link)?.parent())
    }

    pub(crate) fn has_announced_all(&self, relay: RelayId) -> bool {
        self.link_of(relay).and_then(|link| self.link(link)).is_some_and(Link::has_announced_all)
    }

    /// Checks that a joining relay may have this name. The error is the reason to give the relay.
    ///
    /// Whoever takes a name ends the link of the relay that had it, and speaks for that relay's edges. So a relay with
    /// another token may take a name only if it may hold at least the same channels.
    pub(crate) fn check_name(&self, name: &RelayName, admitted: &Admitted) -> Result<(), String> {
        match self.named(name).map(|id| &self.relays[&id].holder) {
            Some((token, limit)) if *token != admitted.token && !admitted.limit.includes(limit) => {
                Err(format!(
                    "the name {name} belongs to a relay that may hold more channels; choose another --name, \
                 or free it with `deltafan forget --relay {name}`"
                ))
            }
            _ => Ok(()),
        }
    }

    /// Takes a link from a relay that has none. The error is the reason to give the relay.
    pub(crate) fn connect(
        &mut self,
        link: LinkId,
        hello: &Hello,
        admitted: Admitted,
        max_relays: Limit,
        now: Now,
    ) -> Result<(), String> {
        let Admitted { token, parent, limit: channels } = admitted;
        let name_of = |link| Some(self.sites[self.relay_on(link)?].name.clone());
        let parent_name = parent.map(|link| name_of(link).ok_or("the center has lost this relay's parent"));
        let parent_name = parent_name.transpose()?;
        let holder = (token.clone(), channels.clone());
        let id;
        let first_token;
        if let Some(known) = self.named(&hello.name) {
            if self.relays[&known].is_being_forgotten {
                return Err("the center is forgetting a relay of this name; try again shortly".into());
            }
            id = known;
            first_token = self.take(known).and_then(|relay| relay.token);
        } else {
            self.quota.check(token.as_ref(), 1, max_relays).map_err(|full| {
                format!("{}; drop old ones with `deltafan forget --relay`", at_limit(full, "relays"))
            })?;
            id = RelayId(self.last_id.saturating_add(1));
            first_token = token;
        }
        let relay = Relay {
            name: hello.name.clone(),
            region: hello.region.clone(),
            last_contact: now.wall_ms(),
            expected: true,
            token: first_token,
            holder,
            parent: parent_name,
            release: hello.release.parse().ok(),
            has_drained: false,
            waited_after: self.waited_after,
            link: Some(link),
            publishes_when_lost: 0,
            is_being_forgotten: false,
        };
        self.events.push_back(relay.event("relay.joined", "admitted"));
        self.insert(id, relay);
        self.links.insert(link, Linked { relay: id, link: Link::new(hello, parent, channels) });
        if let Some(parent) = parent.and_then(|parent| self.link_mut(parent)) {
            parent.adopt(link);
        }
        self.unsaved.insert(id);
        Ok(())
    }

    /// Ends a link, and returns it. `publishes` is the number of versions that have been published so far.
    pub(crate) fn disconnect(&mut self, link_id: LinkId, publishes: u64, now: Now) -> Option<Link> {
        let Linked { relay: id, link } = self.links.remove(&link_id)?;
        if let Some(parent) = link.parent().and_then(|parent| self.link_mut(parent)) {
            parent.lose(link_id);
        }
        let relay = self.relays.get_mut(&id)?;
        relay.link = None;
        relay.expected = false;
        self.events.push_back(relay.event("relay.lost", "lost"));
        relay.last_contact = now.wall_ms();
        relay.publishes_when_lost = publishes;
        self.unsaved.insert(id);
        Some(link)
    }

    /// Takes note of a report. `None` if the center does not know its link, or the relay has no such shard.
    pub(crate) fn note_report(&mut self, link: LinkId, report: &Report, now: Now) -> Option<NotedReport> {
        let id = self.relay_on(link)?;
        self.note_contact(id, now);
        if let Some(relay) = self.relays.get_mut(&id) {
            relay.has_drained = report.draining;
        }
        let link = &mut self.links.get_mut(&link)?.link;
        let was_announcing = !link.has_announced_all();
        // The wait for returning relays goes on for as long as some are still announcing their edges.
        if was_announcing && self.expected_until > Some(now.instant) {
            self.expected_until = Some(now.after(RETURN_WAIT));
        }
        if !link.note_report(report) {
            return None;
        }
        Some(NotedReport { relay: id, has_just_announced_all: was_announcing && link.has_announced_all() })
    }

    /// Updates the last contact of every linked relay, so that a restarted center knows when each was last there.
    pub(crate) fn note_contact_with_all(&mut self, now: Now) {
        let linked: Vec<_> = self.links.values().map(|linked| linked.relay).collect();
        for relay in linked {
            self.note_contact(relay, now);
        }
    }

    pub(crate) fn last_contacts(&self) -> BTreeMap<RelayId, WallMs> {
        self.relays.iter().map(|(id, relay)| (*id, relay.last_contact)).collect()
    }

    /// Whether the relay has stopped in good order, and so is known to have no edges.
    pub(crate) fn has_drained(&self, id: RelayId) -> bool {
        self.relays.get(&id).is_some_and(|relay| relay.has_drained)
    }

    /// Keeps the relay from joining until [`Relays::forget`].
    pub(crate) fn begin_forgetting(&mut self, id: RelayId) {
        if let Some(relay) = self.relays.get_mut(&id) {
            relay.is_being_forgotten = true;
        }
    }

    pub(crate) fn forget(&mut self, id: RelayId) {
        if let Some(relay) = self.take(id) {
            tracing::info!(relay = %relay.name, "forgot a relay");
            self.events.push_back(relay.event("relay.forgotten", "forgot"));
            self.unsaved.insert(id);
        }
    }

    /// The relays that have had no link for at least this long, and are not being forgotten already.
    pub(crate) fn away_for(&self, time: Duration, now: Now) -> Vec<RelayId> {
        let is_gone = |relay: &Relay| {
            relay.link.is_none()
                && !relay.is_being_forgotten
                && now.wall_ms().since(relay.last_contact) >= time
        };
        self.relays.iter().filter(|(_, relay)| is_gone(relay)).map(|(id, _)| *id).collect()
    }

    /// Describes every relay, in the order of their names. `edges_behind` counts a relay's edges, and `publishes` is
    /// the number of versions that have been published so far.
    pub(crate) fn describe(
        &self,
        edges_behind: impl Fn(RelayId) -> u64,
        publishes: u64,
        now: Now,
    ) -> Vec<RelayInfo> {
        let describe = |(id, relay): (&RelayId, &Relay)| {
            let link = relay.link.and_then(|link| self.link(link));
            let lag = match link {
                Some(link) => link.behind_since().map(|since| now.instant.saturating_duration_since(since)),
                None => {
                    (publishes > relay.publishes_when_lost).then(|| now.wall_ms().since(relay.last_contact))
                }
            };
            RelayInfo {
                relay: relay.name.clone(),
                region: relay.region.clone(),
                parent: relay.parent.clone(),
                release: relay.release.clone(),
                link: link.and_then(Link::kind).map(|kind| kind.to_string()),
                connected: link.is_some(),
                edges: edges_behind(*id),
                channels: link.map_or(0, |link| link.followed() as u64),
                lag_seconds: lag.unwrap_or_default().as_secs_f64(),
                last_contact: if link.is_some() { now.wall_ms() } else { relay.last_contact }.into(),
            }
        };
        let mut relays: Vec<_> = self.relays.iter().map(describe).collect();
        relays.sort_by(|left, right| left.relay.cmp(&right.relay));
        relays
    }

    /// What has changed since the last call.
    pub(crate) fn take_unsaved(&mut self) -> UnsavedRelays {
        let mut reports = BTreeMap::new();
        for (id, linked) in &mut self.links {
            for (shard, sequence) in linked.link.take_unsettled() {
                reports.insert((*id, shard), sequence);
            }
        }
        UnsavedRelays { relays: std::mem::take(&mut self.unsaved), reports }
    }

    pub(crate) fn unsaved(&self) -> &BTreeSet<RelayId> {
        &self.unsaved
    }

    /// Adds the relay's row to the batch, or the row's deletion if the relay was forgotten.
    pub(crate) fn write(&self, id: RelayId, batch: &mut Batch) {
        match self.relays.get(&id) {
            Some(relay) => batch.put(Table::Relays, "", rows::number_key(id.0.into()), rows::encode(relay)),
            None => batch.delete(Table::Relays, "", rows::number_key(id.0.into())),
        }
    }

    pub(crate) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        let relay: Relay = rows::decode(&row.value)?;
        self.waited_after = self.waited_after.max(relay.waited_after);
        let id = u32::try_from(rows::key_number(&row.key)?).map_err(BadRow::damaged)?;
        self.insert(RelayId(id), relay);
        Ok(())
    }

    fn note_contact(&mut self, id: RelayId, now: Now) {
        let is_outdated = |relay: &&mut Relay| now.wall_ms().since(relay.last_contact) >= CONTACT_PRECISION;
        if let Some(relay) = self.relays.get_mut(&id).filter(is_outdated) {
            relay.last_contact = now.wall_ms();
            self.unsaved.insert(id);
        }
    }

    fn insert(&mut self, id: RelayId, relay: Relay) {
        self.last_id = self.last_id.max(id.0);
        self.quota.take(relay.token.as_ref(), 1);
        let site = Site { name: relay.name.clone(), region: relay.region.clone() };
        self.sites.insert(id, site);
        self.relays.insert(id, relay);
    }

    fn take(&mut self, id: RelayId) -> Option<Relay> {
        let relay = self.relays.remove(&id)?;
        self.quota.give_back(relay.token.as_ref(), 1);
        self.sites.remove(id);
        Some(relay)
    }
}
