//! The relays that the center remembers, and their links.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Index;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::RelayInfo;
use deltafan_core::{Region, RelayName, Release, TokenId, Version};
use deltafan_link::{ChannelLimit, Hello, Report};
use deltafan_server::quota::{Limit, Quota};
use serde::{Deserialize, Serialize};

use crate::machine::delivering::link::{Admitted, Link, LinkId};
use crate::machine::running::settings::at_limit;
use crate::machine::running::time::{Now, WallMs};
use crate::new_event::NewEvent;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// A restarted center expects its relays until none has announced edges for this long.
const RETURN_WAIT: Duration = Duration::from_secs(15);

/// How often those who wait for that look whether the relays are back.
pub(crate) const RETURN_CHECK_EVERY: Duration = Duration::from_millis(100);

/// A relay's last contact is stored anew at most this often.
const CONTACT_PRECISION: Duration = Duration::from_secs(1);

/// A relay's number in the ledger. The relay is forgotten only after every entry that names it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RelayId(u64);

/// What a relay is called, and where it stands.
#[derive(Debug, Clone)]
pub(crate) struct Site {
    pub(crate) name: RelayName,
    pub(crate) region: Region,
}

/// Every relay's site. A copy is cheap, and does not change.
#[derive(Debug, Clone, Default)]
pub(crate) struct Sites(Arc<BTreeMap<RelayId, Site>>);

impl Sites {
    pub(crate) fn contains(&self, id: RelayId) -> bool {
        self.0.contains_key(&id)
    }

    pub(crate) fn has_region(&self, region: &Region) -> bool {
        self.0.values().any(|site| site.region == *region)
    }
}

impl Index<RelayId> for Sites {
    type Output = Site;

    fn index(&self, id: RelayId) -> &Site {
        &self.0[&id]
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Relay {
    name: RelayName,
    region: Region,
    /// When it was last known to be there. While it is linked this lags, since each change is stored.
    last_contact: WallMs,
    /// True from the start of a link until its end is seen, so also after a crash of the center.
    expected: bool,
    /// The token that it first joined with.
    #[serde(default)]
    token: Option<TokenId>,
    /// The token that it last joined with, and the channels that it could hold then.
    #[serde(default)]
    holder: (Option<TokenId>, ChannelLimit),
    /// The relay that it last hung from.
    #[serde(default)]
    parent: Option<RelayName>,
    #[serde(default)]
    release: Option<Release>,
    /// Whether it sent its edges away before its last link ended.
    #[serde(default)]
    has_drained: bool,
    /// [`Relays::waited_after`] as this row was written.
    #[serde(default)]
    waited_after: Version,
    #[serde(skip)]
    link: Option<LinkId>,
    /// The count of versions published when its link went down.
    #[serde(skip)]
    publishes_when_lost: u64,
    #[serde(skip)]
    is_being_forgotten: bool,
}

impl Relay {
    fn event(&self, kind: &'static str, verb: &str) -> NewEvent {
        let Self { name, region, .. } = self;
        NewEvent::new(kind, format!("{verb} relay {name}, in {region}"))
            .with("relay", name)
            .with("region", region)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Relays {
    relays: BTreeMap<RelayId, Relay>,
    sites: Sites,
    links: BTreeMap<LinkId, (RelayId, Link)>,
    quota: Quota,
    /// Relays whose rows must be written or deleted.
    unsaved: BTreeSet<RelayId>,
    last_id: u64,
    expected_until: Option<Instant>,
    /// The floor of a restore, while relays may return that the store has never heard of.
    waiting_after: Option<Version>,
    /// The floor of the newest restore after which a center has waited for them to the end.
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
        self.links.get(&id).map(|(_, link)| link)
    }

    pub(crate) fn relay_on(&self, link: LinkId) -> Option<RelayId> {
        self.links.get(&link).map(|(relay, _)| *relay)
    }

    pub(crate) fn link_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(&id).map(|(_, link)| link)
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        self.links.iter().map(|(id, (_, link))| (*id, link))
    }

    /// The link, and then those of the relays above it.
    pub(crate) fn upwards(&self, link: LinkId) -> impl Iterator<Item = LinkId> {
        std::iter::successors(Some(link), |link| self.link(*link)?.parent())
    }

    pub(crate) fn has_announced_all(&self, relay: RelayId) -> bool {
        self.link_of(relay).and_then(|link| self.link(link)).is_some_and(Link::has_announced_all)
    }

    /// Taking a name ends its relay's link and speaks for its edges, so a limited relay may not take a wider one's.
    /// The error is the reason to give the relay.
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
        Admitted { token, parent, limit: channels }: Admitted,
        limit: Limit,
        now: Now,
    ) -> Result<(), String> {
        let name_of = |link| Some(self.sites[self.links.get(&link)?.0].name.clone());
        let parent_name = parent.map(|link| name_of(link).ok_or("the center has lost this relay's parent"));
        let parent_name = parent_name.transpose()?;
        let holder = (token.clone(), channels.clone());
        let (id, token) = match self.named(&hello.name) {
            Some(id) if self.relays[&id].is_being_forgotten => {
                return Err("the center is forgetting a relay of this name; try again shortly".into());
            }
            Some(id) => (id, self.take(id).and_then(|relay| relay.token)),
            None => {
                self.quota.check(token.as_ref(), 1, limit).map_err(|full| {
                    format!("{}; drop old ones with `deltafan forget --relay`", at_limit(full, "relays"))
                })?;
                (RelayId(self.last_id.saturating_add(1)), token)
            }
        };
        let relay = Relay {
            name: hello.name.clone(),
            region: hello.region.clone(),
            last_contact: now.wall_ms(),
            expected: true,
            token,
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
        self.links.insert(link, (id, Link::new(hello, parent, channels)));
        parent.and_then(|parent| self.link_mut(parent)).into_iter().for_each(|parent| parent.adopt(link));
        self.unsaved.insert(id);
        Ok(())
    }

    /// `publishes` is the count of versions published so far.
    pub(crate) fn disconnect(&mut self, link: LinkId, publishes: u64, now: Now) -> Option<Link> {
        let (link_id, (id, link)) = self.links.remove_entry(&link)?;
        link.parent().and_then(|parent| self.link_mut(parent)).into_iter().for_each(|it| it.lose(link_id));
        let relay = self.relays.get_mut(&id)?;
        (relay.link, relay.expected) = (None, false);
        self.events.push_back(relay.event("relay.lost", "lost"));
        (relay.last_contact, relay.publishes_when_lost) = (now.wall_ms(), publishes);
        self.unsaved.insert(id);
        Some(link)
    }

    /// The report's relay, and whether this report is the last of its first announcements.
    pub(crate) fn note_report(&mut self, link: LinkId, report: &Report, now: Now) -> Option<(RelayId, bool)> {
        self.note_contact(self.links.get(&link)?.0, now);
        let (relay, link) = self.links.get_mut(&link)?;
        self.relays.entry(*relay).and_modify(|relay| relay.has_drained = report.draining);
        let was_announcing = !link.has_announced_all();
        if was_announcing && self.expected_until > Some(now.instant) {
            self.expected_until = Some(now.after(RETURN_WAIT));
        }
        link.note_report(report).then(|| (*relay, was_announcing && link.has_announced_all()))
    }

    /// Has the store learn that the linked relays are there, so that a restarted center knows when they last were.
    pub(crate) fn note_contact_with_all(&mut self, now: Now) {
        let linked: Vec<_> = self.links.values().map(|(relay, _)| *relay).collect();
        linked.into_iter().for_each(|relay| self.note_contact(relay, now));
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
        self.relays.entry(id).and_modify(|relay| relay.is_being_forgotten = true);
    }

    pub(crate) fn forget(&mut self, id: RelayId) {
        if let Some(relay) = self.take(id) {
            tracing::info!(relay = %relay.name, "forgot a relay");
            self.events.push_back(relay.event("relay.forgotten", "forgot"));
            self.unsaved.insert(id);
        }
    }

    pub(crate) fn away_for(&self, time: Duration, now: Now) -> Vec<RelayId> {
        let is_gone = |relay: &Relay| {
            relay.link.is_none()
                && !relay.is_being_forgotten
                && now.wall_ms().since(relay.last_contact) >= time
        };
        self.relays.iter().filter(|(_, relay)| is_gone(relay)).map(|(id, _)| *id).collect()
    }

    pub(crate) fn expect_returns(&mut self, now: Now) {
        self.expected_until = Some(now.after(RETURN_WAIT));
    }

    /// Whether relays from before the center's start may still be on their way back. Until they are,
    /// the online edges are not a fair sample of the fleet.
    pub(crate) fn are_returning(&self, now: Instant) -> bool {
        (self.waiting_after.is_some() && self.expected_until > Some(now))
            || self.are_known_ones_returning(now)
    }

    /// Makes [`Relays::are_returning`] true for the whole of the wait, whoever has returned, unless an earlier center
    /// has waited that out since the restore with this floor. Returns whether it did.
    pub(crate) fn expect_unknown_ones(&mut self, floor: Version) -> bool {
        self.waiting_after = (floor > self.waited_after).then_some(floor);
        self.waiting_after.is_some()
    }

    /// When [`Relays::end_wait_after_restore`] is due.
    pub(crate) fn restore_deadline(&self) -> Option<Instant> {
        self.waiting_after.and(self.expected_until)
    }

    /// Has the store learn that the wait is over, so that the next start need not repeat it.
    pub(crate) fn end_wait_after_restore(&mut self) {
        let Some(floor) = self.waiting_after.take() else { return };
        self.waited_after = floor;
        for (id, relay) in &mut self.relays {
            relay.waited_after = floor;
            self.unsaved.insert(*id);
        }
    }

    /// Whether a relay that the store has as linked may still be on its way back.
    pub(crate) fn are_known_ones_returning(&self, now: Instant) -> bool {
        let is_missing = |(id, relay): (&RelayId, &Relay)| relay.expected && !self.has_announced_all(*id);
        self.expected_until > Some(now) && self.relays.iter().any(is_missing)
    }

    /// Whether over half of the relays that the center knows are linked, and have said what they hold.
    pub(crate) fn are_most_back(&self) -> bool {
        let back = self.links.values().filter(|(_, link)| link.has_announced_all()).count();
        2 * back > self.relays.len()
    }

    /// When the center stops waiting for its relays to return.
    pub(crate) fn return_deadline(&self) -> Option<Instant> {
        self.expected_until
    }

    /// Stops expecting the relays that have not returned, so that their absence starts to age.
    pub(crate) fn stop_expecting(&mut self, now: Instant) {
        if self.expected_until.take_if(|until| *until <= now).is_none() {
            return;
        }
        for (id, relay) in self.relays.iter_mut().filter(|(_, relay)| relay.expected && relay.link.is_none())
        {
            relay.expected = false;
            self.events.push_back(relay.event("relay.lost", "has not heard since its own start from"));
            self.unsaved.insert(*id);
        }
    }

    /// Every relay, by name. `edges_behind` counts a relay's edges.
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

    /// The relays whose rows are out of date, and the newest report of each shard, since the last call.
    pub(crate) fn take_unsaved(&mut self) -> (BTreeSet<RelayId>, BTreeMap<(LinkId, u32), u64>) {
        let reports = self.links.iter_mut().flat_map(|(id, (_, link))| {
            link.take_unsettled().into_iter().map(|(shard, sequence)| ((*id, shard), sequence))
        });
        (std::mem::take(&mut self.unsaved), reports.collect())
    }

    pub(crate) fn unsaved(&self) -> &BTreeSet<RelayId> {
        &self.unsaved
    }

    pub(crate) fn write(&self, id: RelayId, batch: &mut Batch) {
        match self.relays.get(&id) {
            Some(relay) => batch.put(Table::Relays, "", rows::number_key(id.0), rows::encode(relay)),
            None => batch.delete(Table::Relays, "", rows::number_key(id.0)),
        }
    }

    pub(crate) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        let relay: Relay = rows::decode(&row.value)?;
        self.waited_after = self.waited_after.max(relay.waited_after);
        self.insert(RelayId(rows::key_number(&row.key)?), relay);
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
        Arc::make_mut(&mut self.sites.0).insert(id, site);
        self.relays.insert(id, relay);
    }

    fn take(&mut self, id: RelayId) -> Option<Relay> {
        let relay = self.relays.remove(&id)?;
        self.quota.give_back(relay.token.as_ref(), 1);
        Arc::make_mut(&mut self.sites.0).remove(&id);
        Some(relay)
    }
}
