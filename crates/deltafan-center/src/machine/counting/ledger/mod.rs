//! The ledger: where each edge of each channel stands. Reports go in; counts, snapshots and slots come out.
//!
//! It knows nothing of content, rollouts or audits. No call here takes longer as the fleet grows. Work that
//! must visit many entries is either a sweep, which is done in slices, or reads a [`Snapshot`] on another
//! thread.
//!
//! Start with `entry.rs` and `standing.rs`, which say what is known of one edge on one channel. A
//! [`ChannelLedger`] has a channel's entries, and the `slots` behind which their edges are online.
//!
//! - `entries/` keeps one channel's entries so that they can be counted and changed many at a time.
//! - `indexes/` has what is known of an edge across channels.
//! - `reports/` changes entries as relays report.
//! - `sweeps/` changes many entries, when a link ends, a timer is due or an operator asks.
//! - `judging/` reads entries, and gives states and counts.
//! - `storing/` saves and loads them.

mod channel_ledger;
mod channel_ledgers;
mod channel_log;
mod entries;
mod entry;
mod indexes;
mod judging;
mod reports;
mod slots;
mod standing;
mod storing;
mod sweeps;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, ForgetRequest, Refusal};
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::ChannelReport;

pub(crate) use self::channel_ledger::ChannelLedger;
use self::channel_ledgers::ChannelLedgers;
pub(crate) use self::channel_log::{
    ChannelContext, ChannelLog, Head, MessageLog, UndoneVersions, Unpublished, WaveRules,
};
pub(crate) use self::entries::{Entries, Pass};
pub(crate) use self::entry::{Entry, EntryId};
pub(crate) use self::indexes::directory::{Directory, beyond};
use self::indexes::duplicates::EntryName;
pub(crate) use self::indexes::duplicates::SharedIds;
use self::indexes::forgotten::ForgottenEdge;
pub(crate) use self::judging::groups::{Group, Groups, MAX_EXAMPLES};
pub(crate) use self::judging::judgement::Judgement;
pub(crate) use self::judging::reason_key::ReasonKey;
pub(crate) use self::judging::selection::Selection;
pub(crate) use self::judging::snapshot::{Prospect, Snapshot, VersionCounts};
pub(crate) use self::judging::target::{Ending, Messages, Target};
pub(crate) use self::reports::answers::{give_up, withdraw};
pub(crate) use self::reports::erasure::Erased;
pub(crate) use self::reports::{AuditReport, Heard, Source, Trust};
pub(crate) use self::slots::Shard;
pub(crate) use self::standing::{Contact, Standing};
pub(crate) use self::storing::loader::Start;
pub use self::storing::loader::{LedgerLoader, LoadedLedger};
use self::storing::saver::Saver;
pub(crate) use self::sweeps::SweepContext;
pub(crate) use self::sweeps::ageing::is_overdue;
use self::sweeps::forgetting::Forgetting;
use self::sweeps::visit::{Purpose, Visit};
use self::sweeps::{Sweep, Sweeps};
use crate::machine::asking::{Reply, RequestId, Response, ShownEdges};
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::{RelayId, Relays};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::Work;
use crate::store::Batch;

/// The most slots that one link's tables may have together. A relay's own limits keep it far below this.
const MAX_LINK_SLOTS: usize = 1 << 25;
/// The ledger looks for overdue edges this many times within `--forget-after`.
const EXPIRY_CHECKS: u32 = 100;
/// It looks for overdue ephemeral edges this many times within `--forget-ephemeral-after`.
const EPHEMERAL_EXPIRY_CHECKS: u32 = 24;
const SHORTEST_EXPIRY_PERIOD: Duration = Duration::from_millis(250);
const LONGEST_EXPIRY_PERIOD: Duration = Duration::from_secs(60 * 60);

/// The channels in which one link has slots, and the total size of its tables.
#[derive(Debug, Default)]
struct LinkSlots {
    channels: BTreeSet<ChannelName>,
    size: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    ledgers: ChannelLedgers,
    sweeps: Sweeps,
    saver: Saver,
    links: BTreeMap<LinkId, LinkSlots>,
    /// When to look next for edges and relays that have been away too long. `None` until it is loaded.
    expiry_at: Option<Instant>,
    /// The same for ephemeral edges. `None` while none is away.
    ephemeral_expiry_at: Option<Instant>,
}

impl Ledger {
    /// Until it is loaded, the ledger is empty, and must be given no report.
    pub(crate) fn is_loaded(&self) -> bool {
        self.expiry_at.is_some()
    }

    pub(crate) fn load(&mut self, loaded: LoadedLedger, settings: &Settings, now: Now) {
        self.ledgers = loaded.ledgers;
        self.expiry_at = Some(now.instant);
        // The center may have stopped between an erasure and its sweep.
        self.visit(Purpose::Erase, None);
        self.save_soon(settings, now);
    }

    pub(crate) fn channel(&self, channel: &ChannelName) -> Option<&ChannelLedger> {
        self.ledgers.get(channel)
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.ledgers.indexes.directory
    }

    /// Whether it is ignoring late reports about edges that were forgotten. Relays then need a mark, because
    /// only that tells which reports are not late.
    pub(crate) fn has_forgotten_lately(&self) -> bool {
        !self.ledgers.indexes.forgotten.is_empty()
    }

    pub(crate) fn shared_ids(&self) -> &SharedIds {
        self.ledgers.indexes.duplicates.confirmed()
    }

    pub(crate) fn snapshot(&self, channel: &ChannelName, relays: &Relays) -> Snapshot {
        let entries = self.channel(channel).map(|ledger| ledger.entries().clone()).unwrap_or_default();
        Snapshot::new(entries, relays.sites().clone(), self.shared_ids().clone())
    }

    /// Lets another part of the center read a channel's ledger, and note its probes and waves there.
    pub(crate) fn edit<Made>(
        &mut self,
        channel: &ChannelName,
        settings: &Settings,
        now: Now,
        change: impl FnOnce(&mut ChannelLedger) -> Made,
    ) -> Made {
        let made = self.ledgers.edit(channel, |ledger, _| change(ledger));
        if self.ledgers.has_unsaved() {
            self.save_soon(settings, now);
        }
        made
    }

    /// Call it before a report on a name that is no channel. Names that have become channels then stop
    /// counting against the limit of the report's edges.
    pub(crate) fn review_awaited_names(
        &mut self,
        report: &ChannelReport,
        is_published: impl Fn(&ChannelName) -> bool,
    ) {
        for announcement in &report.announced {
            self.ledgers.indexes.awaited_names.drop_published(&announcement.edge, &is_published);
        }
    }

    pub(crate) fn take_report(
        &mut self,
        report: ChannelReport,
        source: Source,
        trust: &Trust,
        context: &ChannelContext,
    ) -> Heard {
        let channel = report.channel.clone();
        let link = self.links.entry(source.shard.link).or_default();
        self.ledgers.edit(&channel, |ledger, indexes| {
            let size_before = ledger.slots().size_of(source.shard.link);
            let heard = reports::enter_report(ledger, report, source, trust, indexes, context);
            let size = ledger.slots().size_of(source.shard.link);
            link.size = link.size + size - size_before;
            if size_before == 0 && size > 0 {
                link.channels.insert(channel.clone());
            } else if size_before > 0 && size == 0 {
                link.channels.remove(&channel);
            }
            heard
        })
    }

    /// Whether a link has announced slots that no sound relay would have.
    pub(crate) fn has_too_many_slots(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.size > MAX_LINK_SLOTS)
    }

    /// Notes that a link has ended. Its edges stay pending until their relay returns, or until they show up
    /// elsewhere.
    pub(crate) fn lose_link(&mut self, link: LinkId) {
        if let Some(slots) = self.links.remove(&link) {
            self.sweeps.push(Sweep::Release { link, channels: slots.channels });
        }
    }

    /// Notes that a relay has announced all its edges. Those that were lost behind it and were not announced
    /// have left.
    pub(crate) fn note_announced_all(&mut self, relay: RelayId) {
        self.visit(Purpose::Depart(relay), None);
    }

    /// Removes the texts about what the channel has [`Erased`]. Call it whenever that grows.
    pub(crate) fn erase(&mut self, channel: &ChannelName) {
        if self.is_loaded() {
            self.visit(Purpose::Erase, Some([channel.clone()].into()));
        }
    }

    /// Starts to forget some edges, or a relay. The response follows at the end of a sweep.
    pub(crate) fn forget(
        &mut self,
        id: RequestId,
        request: ForgetRequest,
        relays: &mut Relays,
        now: Now,
    ) -> Result<(), Refusal> {
        match (request.edges.is_empty(), request.relay) {
            (false, None) => {
                let whom = request
                    .edges
                    .into_iter()
                    .map(|edge| ForgottenEdge { edge, channel: request.channel.clone() });
                self.sweeps.push(Sweep::Forget(Forgetting::of_the_absent(id, whom.collect(), now)));
            }
            (true, Some(name)) if request.channel.is_none() => {
                let unknown =
                    || Refusal::new(ErrorCode::NotFound, format!("the center knows no relay named {name}"));
                let relay = relays.named(&name).ok_or_else(unknown)?;
                if relays.link_of(relay).is_some() {
                    let message = format!("relay {name} is connected; stop it before forgetting it");
                    return Err(Refusal::new(ErrorCode::Conflict, message));
                }
                relays.begin_forgetting(relay);
                self.visit(Purpose::ForgetRelay { relay, caller: id }, None);
            }
            _ => {
                return Err(Refusal::new(
                    ErrorCode::BadRequest,
                    "give either \"edges\", perhaps with a \"channel\", or \"relay\"",
                ));
            }
        }
        Ok(())
    }

    /// Forgets an edge on channels that it may no longer follow. The response follows at the end of a sweep.
    pub(crate) fn dismiss(&mut self, id: RequestId, edge: &EdgeId, channels: Vec<ChannelName>) {
        let whom =
            channels.into_iter().map(|channel| ForgottenEdge { edge: edge.clone(), channel: Some(channel) });
        self.sweeps.push(Sweep::Forget(Forgetting::of_the_dismissed(id, whom.collect())));
    }

    /// Where an edge that has no cursor is to start. `last_message` is the channel's newest.
    pub(crate) fn starting_point(
        &self,
        channel: &ChannelName,
        edge: &EdgeId,
        last_message: u64,
    ) -> StartingPoint {
        let entry =
            self.directory().entry_of(edge, channel).and_then(|id| self.channel(channel)?.entries().get(id));
        let known =
            |entry: Entry| StartingPoint { cursor: entry.standing.cursor.number, joined: entry.joined() };
        entry.map_or(StartingPoint { cursor: 0, joined: last_message }, known)
    }

    /// Does one slice of whatever is under way or due. Returns false if there was nothing.
    pub(crate) fn step(&mut self, context: &mut SweepContext) -> bool {
        let settings = context.settings;
        let now = context.now;
        if now.has_reached(self.ledgers.indexes.duplicates.next_review()) {
            self.ledgers.indexes.duplicates.review(settings.slice_edges, now.instant);
            return true;
        }
        if let Some(name) = self.ledgers.indexes.duplicates.next_change() {
            let is_duplicate = self.ledgers.indexes.duplicates.is_confirmed(&name);
            let EntryName { edge, channel } = name;
            if let Some(id) = self.directory().entry_of(&edge, &channel) {
                self.ledgers.edit(&channel, |ledger, _| {
                    ledger.entries_mut().change(&[id], |it| it.is_duplicate = is_duplicate)
                });
                context.changed.push((channel, Vec::new()));
            }
            return true;
        }
        // Notes that have ended must leave the store too, because a restart gives each stored note its full
        // time again.
        if now.has_reached(self.ledgers.indexes.forgotten.next_end()) {
            self.ledgers.indexes.forgotten.drop_ended(now.instant);
            self.save_soon(settings, now);
            return true;
        }
        if !self.sweeps.has_work(now) && !self.start_timers(context) {
            return false;
        }
        let ended = self.sweeps.step(&mut self.ledgers, context);
        if ended.has_erased {
            self.saver.clear_traces();
            self.save_soon(settings, now);
        }
        match ended.response {
            Some((id, Err(refusal))) if refusal.code != ErrorCode::NotFound => {
                context.outbox.respond(id, Err(refusal));
            }
            // An operator who is told that an edge is forgotten or unknown must not see it again after a
            // crash. So the response waits until the ledger is durable.
            Some((id, response)) => self.saver.hold(id, response, now),
            None => {}
        }
        if self.ledgers.has_unsaved() || !context.relays.unsaved().is_empty() {
            self.save_soon(settings, now);
        }
        true
    }

    /// Gives a response back, unless it shows edges that the store lacks. Such a response is held until those
    /// are durable, and then comes from [`Ledger::next_released`].
    pub(crate) fn pass_once_durable(
        &mut self,
        id: RequestId,
        response: Response,
        now: Now,
    ) -> Option<Response> {
        let channel = match response.as_ref().map(Reply::shown_edges) {
            Ok(ShownEdges::Of(channel)) => Some(channel.clone()),
            Ok(ShownEdges::OfAnyChannel) => None,
            Ok(ShownEdges::None) | Err(_) => return Some(response),
        };
        self.saver.hold_for_new_entries(id, response, channel.as_ref(), &self.ledgers, now)
    }

    /// The next response that was held until the ledger was durable.
    pub(crate) fn next_released(&mut self) -> Option<(RequestId, Response)> {
        self.saver.next_released()
    }

    /// Drops the held response of a caller who has hung up.
    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.saver.cancel(id);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([
            self.expiry_at,
            self.ephemeral_expiry_at,
            self.sweeps.deadline(),
            self.saver.deadline(),
            self.ledgers.indexes.forgotten.next_end(),
            self.ledgers.indexes.duplicates.next_review(),
        ])
    }

    pub(crate) fn save_soon(&mut self, settings: &Settings, now: Now) {
        self.saver.schedule(now.after(settings.ledger_delay));
    }

    pub(crate) fn save_now(&mut self, now: Now) {
        self.saver.schedule(now.instant);
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.saver.is_idle()
    }

    /// The next batch to commit, if one is due. Tell [`Ledger::committed`] whether the commit succeeded.
    pub(crate) fn next_batch(
        &mut self,
        relays: &mut Relays,
        outbox: &mut Outbox,
        settings: &Settings,
        now: Now,
    ) -> Option<Work<Batch>> {
        self.saver.next_batch(&mut self.ledgers, relays, outbox, settings, now)
    }

    pub(crate) fn committed(&mut self, is_durable: bool, outbox: &mut Outbox, settings: &Settings, now: Now) {
        self.saver.committed(is_durable, &mut self.ledgers, outbox, settings, now);
    }

    fn visit(&mut self, purpose: Purpose, only: Option<BTreeSet<ChannelName>>) {
        self.sweeps.push(Sweep::Visit(Visit::new(purpose, only)));
    }

    /// Starts the sweeps that look for what has been away too long. Returns false if none is due.
    fn start_timers(&mut self, context: &mut SweepContext) -> bool {
        let settings = context.settings;
        let now = context.now;
        let after = |time: Duration, checks: u32| {
            now.after((time / checks).clamp(SHORTEST_EXPIRY_PERIOD, LONGEST_EXPIRY_PERIOD))
        };

        let is_ephemeral_due = self.ephemeral_expiry_at.take_if(|at| *at <= now.instant).is_some();
        if self.ephemeral_expiry_at.is_none() && !self.ledgers.indexes.with_ephemeral_away.is_empty() {
            self.ephemeral_expiry_at = Some(after(settings.forget_ephemeral_after, EPHEMERAL_EXPIRY_CHECKS));
        }
        let is_due = now.has_reached(self.expiry_at);
        if is_due {
            self.expiry_at = Some(after(settings.forget_after, EXPIRY_CHECKS));
            context.relays.stop_expecting(now.instant);
        }
        // No edge ages while relays are returning after a restart. Their edges' last contacts are from before
        // the restart, however long that took.
        let may_age = !context.relays.are_returning(now.instant);
        if is_ephemeral_due && may_age {
            self.visit(Purpose::AgeEphemeral, Some(self.ledgers.indexes.with_ephemeral_away.clone()));
        }
        if is_due && may_age {
            context.relays.note_contact_with_all(now);
            let mut away = context.relays.away_for(settings.forget_after, now);
            if context.has_locked_channels {
                // After a restore from an old backup, every relay that is not back yet looks long gone. If
                // those were forgotten, a single relay could be a majority of the known ones.
                away.clear();
            }
            self.visit(Purpose::Age { relays: away.into_iter().collect() }, None);
        }
        is_due || is_ephemeral_due
    }
}
