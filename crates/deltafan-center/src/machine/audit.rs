//! Asking the edges what they really hold, and repairing those that have drifted.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use deltafan_api::{Audit, AuditRequest, AuditedEdge, DEFAULT_AUDIT_TIMEOUT, ErrorCode, Finding, Refusal};
use deltafan_core::{ChannelName, EdgeId, Position};
use deltafan_link::{Audited, Down};
use roaring::RoaringBitmap;
use sha2::{Digest as _, Sha256};

use super::channel::{Channel, Verdict};
use super::context::Context;
use super::job::Rows;
use super::ledger::{Address, MemberId, Standing};
use super::time::{WallMs, earliest};
use super::{Job, Now, Reply, RequestId};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// Nobody waits for an unasked audit, so it can give large directories the time that they need.
const UNASKED_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const MAX_CALLERS: usize = 64;
const MAX_LISTED_EDGES: usize = 10_000;

#[derive(Debug)]
struct Running {
    id: u64,
    started_at: WallMs,
    deadline: Instant,
    callers: Vec<RequestId>,
    /// The members yet to report.
    awaited: RoaringBitmap,
    matched: u64,
    drifted: Vec<(EdgeId, Position)>,
}

#[derive(Debug, Default)]
pub(crate) struct Audits {
    running: Option<Box<Running>>,
    last: Option<Box<Audit>>,
    next_unasked_at: Option<Instant>,
}

impl Audits {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.running.as_ref().map(|running| running.deadline), self.next_unasked_at])
    }
}

/// Each channel has its own moment in the period, which a restart does not move.
fn next_turn(channel: &ChannelName, period: Duration, now: Now) -> Instant {
    let period_ms = u64::try_from(period.as_millis()).unwrap_or(u64::MAX).max(1);
    let offset_ms =
        Sha256::digest(channel.as_str()).iter().take(7).fold(0, |sum, byte| sum << 8 | u64::from(*byte));
    now.after(Duration::from_millis(period_ms - now.wall_ms().0.wrapping_add(offset_ms) % period_ms))
}

impl Channel {
    pub(crate) fn last_audit(&self) -> Result<Audit, Refusal> {
        let none = || format!("no audit of {} has ended since the center started", self.name);
        self.audits.last.as_deref().cloned().ok_or_else(|| Refusal::new(ErrorCode::NotFound, none()))
    }

    /// An audit under way starts over, since its reports may be from before what the caller has just done.
    pub(crate) fn audit_on_call(
        &mut self,
        id: RequestId,
        request: &AuditRequest,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if self.audits.running.as_ref().is_some_and(|running| running.callers.len() >= MAX_CALLERS) {
            let message = format!("{MAX_CALLERS} calls are waiting for an audit of {} already", self.name);
            return Err(Refusal::new(ErrorCode::Busy, message));
        }
        let mut callers = self.audits.running.take().map(|running| running.callers).unwrap_or_default();
        callers.push(id);
        self.start_audit(
            callers,
            request.timeout.unwrap_or(DEFAULT_AUDIT_TIMEOUT).min(LONGEST_TIMEOUT),
            context,
        );
        Ok(())
    }

    pub(crate) fn run_audits(&mut self, context: &mut Context) {
        let now = context.now;
        let is_over =
            |running: &mut Box<Running>| running.awaited.is_empty() || running.deadline <= now.instant;
        if let Some(running) = self.audits.running.take_if(is_over) {
            self.end_audit(*running, context);
        }
        if now.has_reached(self.audits.next_unasked_at) {
            self.audits.next_unasked_at = None;
            let has_audience = self.ledger.cohorts().any(|(standing, _)| standing.is_online());
            if has_audience && self.head.exists() && !self.is_diverged() && self.audits.running.is_none() {
                self.start_audit(Vec::new(), UNASKED_TIMEOUT, context);
            }
        }
        if self.audits.next_unasked_at.is_none() && self.head.exists() && !self.ledger.is_empty() {
            self.audits.next_unasked_at =
                context.settings.audit_every.map(|period| next_turn(&self.name, period, now));
        }
    }

    fn start_audit(&mut self, callers: Vec<RequestId>, timeout: Duration, context: &mut Context) {
        let id = context.serial();
        let relays: BTreeSet<_> =
            self.ledger.slots_of(|_| true).iter().map(|(address, _)| address.relay).collect();
        for relay in relays {
            context.send(relay, Down::Audit { channel: self.name.clone(), id });
        }
        self.audits.running = Some(Box::new(Running {
            id,
            started_at: context.now.wall_ms(),
            deadline: context.now.after(timeout),
            callers,
            awaited: self.ledger.members_where(Standing::is_online).into_iter().collect(),
            matched: 0,
            drifted: Vec::new(),
        }));
    }

    pub(crate) fn take_audited(&mut self, address: Address, audited: Audited, context: &mut Context) {
        let position = Position { version: audited.version, digest: audited.digest };
        // Found now: a report that came over HTTP to another relay frees its slot before a job could end.
        let reporters = self.ledger.members_in(address, &audited.slots);
        match self.verdict_on(position) {
            Verdict::Stored(scan) => {
                let judge = move |rows: Rows| rows.map(|rows| Verdict::from_rows(position, &rows));
                context.start(Job::resuming(
                    &self.name,
                    Some(scan),
                    judge,
                    move |channel, verdict, context| {
                        if let Ok(verdict) = verdict {
                            channel.enter_findings(reporters, audited, &verdict, context);
                        }
                    },
                ));
            }
            verdict => self.enter_findings(reporters, audited, &verdict, context),
        }
    }

    fn enter_findings(
        &mut self,
        mut reporters: Vec<MemberId>,
        audited: Audited,
        verdict: &Verdict,
        context: &mut Context,
    ) {
        let Some(running) = self.audits.running.as_mut().filter(|running| running.id == audited.id) else {
            return;
        };
        reporters.retain(|id| running.awaited.remove(*id));
        if matches!(verdict, Verdict::Ours) {
            running.matched += reporters.len() as u64;
            return;
        }
        let position = Position { version: audited.version, digest: audited.digest };
        let edges = reporters.iter().filter_map(|id| self.ledger.member(*id));
        running.drifted.extend(edges.map(|(member, _)| (member.edge.clone(), position)));
        context.totals.audit_drifted += reporters.len() as u64;
        // While histories differ, nothing may overwrite what an edge holds.
        if !reporters.is_empty() && !self.is_diverged() {
            self.repair(&reporters.into_iter().collect(), context);
        }
    }

    /// A report may have come over HTTP to any relay, so the snapshot goes to where each edge is online.
    fn repair(&self, members: &RoaringBitmap, context: &mut Context) {
        for (address, slots) in self.ledger.slots_of(|id| members.contains(id)) {
            context.send(
                address.relay,
                Down::Repair { channel: self.name.clone(), shard: address.shard, slots },
            );
        }
    }

    fn end_audit(&mut self, mut running: Running, context: &mut Context) {
        let mut silent: Vec<&EdgeId> =
            running.awaited.iter().filter_map(|id| Some(&self.ledger.member(id)?.0.edge)).collect();
        silent.sort_unstable();
        running.drifted.sort_unstable();
        let finding = |edge: &EdgeId, state, held: Option<Position>| AuditedEdge {
            edge: edge.clone(),
            state,
            version: held.map(|held| held.version),
            digest: held.map(|held| held.digest),
        };
        let drifted = running.drifted.iter().map(|(edge, held)| finding(edge, Finding::Drifted, Some(*held)));
        let edges = drifted.chain(silent.iter().map(|edge| finding(edge, Finding::Silent, None)));
        let audit = Audit {
            channel: self.name.clone(),
            started_at: running.started_at.into(),
            matched: running.matched,
            drifted: running.drifted.len() as u64,
            silent: silent.len() as u64,
            edges: edges.take(MAX_LISTED_EDGES).collect(),
        };
        for caller in running.callers {
            context.reply(caller, Ok(Reply::Audit(audit.clone())));
        }
        self.audits.last = Some(Box::new(audit));
    }
}
