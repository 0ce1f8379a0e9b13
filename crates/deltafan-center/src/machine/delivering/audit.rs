//! Asking the edges what they really hold, and repairing those that have drifted. Reports go in; findings come out.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_api::{Audit, AuditRequest, AuditedEdge, DEFAULT_AUDIT_TIMEOUT, ErrorCode, Finding, Refusal};
use deltafan_core::{ChannelName, EdgeId, Position, Version};
use deltafan_link::Down;
use roaring::RoaringBitmap;
use sha2::{Digest as _, Sha256};

use crate::machine::asking::paging::smallest;
use crate::machine::asking::{Reply, RequestId};
use crate::machine::counting::ledger::{ChannelLedger, EntryId, Pass, Snapshot, Standing};
use crate::machine::publishing::log::{Committed, Origin};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, WallMs, earliest};
use crate::machine::running::work::Work;
use crate::new_event::{NewEvent, counted};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// The timeout of a periodic audit. Nobody waits for one, so it can give agents the time to read large directories.
const UNASKED_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const MAX_LISTED_EDGES: usize = 10_000;
/// How many bytes of the hash of a channel's name give its moment in the period. Their sum with a time fits 64 bits.
const OFFSET_HASH_BYTES: usize = 7;

/// What audits work with.
pub(crate) struct AuditTerms<'a> {
    pub(crate) log: &'a Committed,
    pub(crate) is_diverged: bool,
    pub(crate) channel_ledger: Option<&'a ChannelLedger>,
    pub(crate) edges: &'a Snapshot,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) settings: &'a Settings,
    pub(crate) now: Now,
    /// The audit adds the number of edges that it finds to have drifted.
    pub(crate) drifted: u64,
}

/// The result of an audit's job.
pub(crate) enum AuditWork {
    /// The origin of the first position that audit `id` has yet to judge.
    Judged {
        id: u64,
        origin: Result<Origin, Refusal>,
    },
    Ended {
        audit: Box<Audit>,
        callers: Vec<RequestId>,
    },
}

/// Entries that have reported the same position, which has not been looked up in the log yet.
#[derive(Debug)]
struct Unjudged {
    position: Position,
    reporters: Vec<EntryId>,
}

/// An entry whose edge holds a position that the center's history lacks.
#[derive(Debug)]
struct Drifted {
    entry: EntryId,
    held: Position,
}

/// An edge that an audit's reply lists. The order of the fields puts drifted edges before silent ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed<'a> {
    is_silent: bool,
    edge: &'a EdgeId,
    held: Option<Position>,
}

/// An audit that is under way.
#[derive(Debug)]
struct Running {
    id: u64,
    started_at: WallMs,
    deadline: Instant,
    /// The version that everyone could have when the edges were asked.
    stable: Version,
    /// The calls that wait for this audit. The center's `--max-waits` bounds their number.
    callers: Vec<RequestId>,
    /// The pass that finds the online entries. Their edges are asked once it has ended.
    listing: Pass,
    /// The entries yet to report.
    awaited: RoaringBitmap,
    /// Each entry is here at most once, and only one job runs at a time, so reports cannot pile up work.
    unjudged: VecDeque<Unjudged>,
    is_judging: bool,
    matched: u64,
    behind: u64,
    unchecked: u64,
    drifted: Vec<Drifted>,
}

/// One channel's audits.
#[derive(Debug, Default)]
pub(crate) struct Audits {
    running: Option<Box<Running>>,
    last: Option<Box<Audit>>,
    next_unasked_at: Option<Instant>,
}

/// When the channel's next periodic audit is due. A hash of its name gives each channel its own moment in the period,
/// so that audits are spread out and a restart does not move them.
fn next_turn(channel: &ChannelName, period: Duration, now: Now) -> Instant {
    let period_ms = u64::try_from(period.as_millis()).unwrap_or(u64::MAX).max(1);
    let hash = Sha256::digest(channel.as_str());
    let offset_ms =
        hash.iter().take(OFFSET_HASH_BYTES).fold(0, |number, byte| number << 8 | u64::from(*byte));
    let into_period_ms = now.wall_ms().0.wrapping_add(offset_ms) % period_ms;
    now.after(Duration::from_millis(period_ms - into_period_ms))
}

impl Audits {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.running.as_ref().map(|running| running.deadline), self.next_unasked_at])
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.listing.is_running())
    }

    pub(crate) fn last(&self, channel: &ChannelName) -> Result<Audit, Refusal> {
        let none = || format!("no audit of {channel} has ended since the center started");
        self.last.as_deref().cloned().ok_or_else(|| Refusal::new(ErrorCode::NotFound, none()))
    }

    /// Starts an audit for a caller. One that is under way starts over, because its reports may be older than a change
    /// that the caller has just made.
    pub(crate) fn start_for(&mut self, caller: RequestId, request: &AuditRequest, id: u64, now: Now) {
        let mut callers = self.running.take().map(|running| running.callers).unwrap_or_default();
        callers.push(caller);
        let timeout = request.timeout.unwrap_or(DEFAULT_AUDIT_TIMEOUT).min(LONGEST_TIMEOUT);
        self.running = Some(Running::new(id, callers, timeout, now));
    }

    pub(crate) fn cancel(&mut self, caller: RequestId) {
        if let Some(running) = &mut self.running {
            running.callers.retain(|own| *own != caller);
        }
    }

    /// Takes what `reporters` said that they hold, unless the audit with that id is not waiting for them.
    /// `position` is `None` for edges that cannot be asked.
    pub(crate) fn take_report(&mut self, id: u64, position: Option<Position>, mut reporters: Vec<EntryId>) {
        if let Some(running) =
            self.running.as_mut().filter(|running| running.id == id && !running.listing.is_running())
        {
            reporters.retain(|entry| running.awaited.remove(*entry));
            match position {
                Some(_) if reporters.is_empty() => {}
                Some(position) => running.unjudged.push_back(Unjudged { position, reporters }),
                None => running.unchecked += reporters.len() as u64,
            }
        }
    }

    /// Stops waiting for entries that are forgotten, since their ids may go to other edges.
    pub(crate) fn forget(&mut self, entries: &[EntryId]) {
        if let Some(running) = &mut self.running {
            for entry in entries {
                running.awaited.remove(*entry);
            }
        }
    }

    /// Does what is due. Give the result of any work that it returns to [`Audits::take_work`], and call it again until
    /// it returns none.
    pub(crate) fn advance(
        &mut self,
        new_id: impl FnOnce() -> u64,
        terms: &mut AuditTerms,
    ) -> Option<Work<AuditWork>> {
        let log = terms.log;
        let entries = terms.edges.entries();
        let now = terms.now;
        if self.next_unasked_at.take_if(|at| *at <= now.instant).is_some()
            && self.running.is_none()
            && log.head.exists()
            && !terms.is_diverged
            && entries.online() > 0
        {
            self.running = Some(Running::new(new_id(), Vec::new(), UNASKED_TIMEOUT, now));
        }
        if self.next_unasked_at.is_none() && log.head.exists() && !entries.is_empty() {
            self.next_unasked_at =
                terms.settings.audit_every.map(|period| next_turn(&log.channel, period, now));
        }

        let running = self.running.as_mut()?;
        if running.listing.is_running() {
            running.awaited.extend(entries.step(
                &mut running.listing,
                terms.settings.slice_edges,
                Standing::is_online,
            ));
            if running.listing.is_running() {
                return None;
            }
            running.stable = log.head.record.stable().version;
            for link in terms.channel_ledger.into_iter().flat_map(ChannelLedger::links) {
                terms.outbox.send(link, Down::Audit { channel: log.channel.clone(), id: running.id });
            }
        }
        if running.deadline <= now.instant || (running.awaited.is_empty() && running.unjudged.is_empty()) {
            return Some(self.running.take()?.end(log.channel.clone(), terms.edges.clone()));
        }
        let first = running.unjudged.front().filter(|_| !running.is_judging)?;
        let id = running.id;
        let origin = log.origin_of(first.position);
        running.is_judging = true;
        Some(origin.map(move |origin| AuditWork::Judged { id, origin }))
    }

    pub(crate) fn take_work(&mut self, done: AuditWork, terms: &mut AuditTerms) {
        match done {
            AuditWork::Judged { id, origin } => {
                if let Some(running) = self.running.as_mut().filter(|running| running.id == id) {
                    running.judge_first(origin.ok(), terms);
                }
            }
            AuditWork::Ended { audit, callers } => {
                let Audit { channel, matched, drifted, silent, .. } = &*audit;
                if *drifted > 0 {
                    tracing::warn!(%channel, matched, drifted, silent, "an audit found edges that had drifted");
                    let found = audit.edges.iter().filter(|edge| edge.state == Finding::Drifted);
                    let deed = format!("found that {} had drifted from {channel}", counted(*drifted, "edge"));
                    let event = NewEvent::new("audit.drifted", deed).on(channel).with("drifted", drifted);
                    terms
                        .outbox
                        .record(event.with("edges", found.map(|found| &found.edge).collect::<Vec<_>>()));
                }
                for caller in callers {
                    terms.outbox.respond(caller, Ok(Reply::new((*audit).clone())));
                }
                self.last = Some(audit);
            }
        }
    }
}

impl Running {
    fn new(id: u64, callers: Vec<RequestId>, timeout: Duration, now: Now) -> Box<Self> {
        Box::new(Self {
            id,
            started_at: now.wall_ms(),
            deadline: now.after(timeout),
            stable: Version::ZERO,
            callers,
            listing: Pass::start(),
            awaited: RoaringBitmap::new(),
            unjudged: VecDeque::new(),
            is_judging: false,
            matched: 0,
            behind: 0,
            unchecked: 0,
            drifted: Vec::new(),
        })
    }

    /// Counts the first of the unjudged reports by the origin of its position. `origin` is `None` if the store could
    /// not tell, and the reporters then count as silent.
    fn judge_first(&mut self, origin: Option<Origin>, terms: &mut AuditTerms) {
        let Some(Unjudged { position, reporters }) = self.unjudged.pop_front() else { return };
        self.is_judging = false;
        match origin {
            None => self.awaited.extend(reporters),
            Some(Origin::Ours) => {
                self.matched += reporters.len() as u64;
                if position.version < self.stable {
                    self.behind += reporters.len() as u64;
                }
            }
            Some(_) => {
                self.drifted.extend(reporters.iter().map(|entry| Drifted { entry: *entry, held: position }));
                terms.drifted += reporters.len() as u64;
                // While histories differ, nothing may overwrite what an edge holds.
                let channel_ledger = terms.channel_ledger.filter(|_| !terms.is_diverged);
                // A report may have come over HTTP to any relay, so the snapshot goes to where each edge is online.
                for (shard, slots) in
                    channel_ledger.into_iter().flat_map(|channel_ledger| channel_ledger.slots_of(&reporters))
                {
                    let channel = terms.log.channel.clone();
                    terms.outbox.send(shard.link, Down::Repair { channel, shard: shard.number, slots });
                }
            }
        }
    }

    /// The work that makes the audit's reply.
    fn end(self, channel: ChannelName, edges: Snapshot) -> Work<AuditWork> {
        let is_light = edges.is_small();
        let work = Work::new(move || {
            let Self {
                started_at, callers, mut awaited, unjudged, matched, behind, unchecked, drifted, ..
            } = self;
            awaited.extend(unjudged.into_iter().flat_map(|report| report.reporters));
            let edge = |entry| Some(edges.entries().get(entry)?.edge());
            let found = drifted.iter().filter_map(|drifted| {
                Some(Listed { is_silent: false, edge: edge(drifted.entry)?, held: Some(drifted.held) })
            });
            let silent = || awaited.iter().filter_map(edge);
            let all = found.chain(silent().map(|edge| Listed { is_silent: true, edge, held: None }));
            let describe = |Listed { is_silent, edge, held }| AuditedEdge {
                edge: edge.clone(),
                state: if is_silent { Finding::Silent } else { Finding::Drifted },
                version: held.map(|held| held.version),
                digest: held.map(|held| held.digest),
            };
            let audit = Audit {
                channel,
                started_at: started_at.into(),
                matched,
                behind,
                drifted: drifted.len() as u64,
                silent: silent().count() as u64,
                unchecked,
                edges: smallest(all, MAX_LISTED_EDGES, Ord::cmp).into_iter().map(describe).collect(),
            };
            AuditWork::Ended { audit: Box::new(audit), callers }
        });
        work.light_if(is_light)
    }
}
