//! One scripted relay, without I/O. It keeps nothing for an edge: all follows from the edge's number.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::{ChannelName, Labels, Manifest, Profile, SignedPosition, Version};
use deltafan_link::{
    Acked, Announcement, ChannelReport, Down, Follow, Rejected, Report, Slots, Transfer, Up,
};

use super::script::{Cast, Reaction, scramble};
use crate::generator::orders::POISON_KEY;

/// As on a relay with four cores.
pub(super) const SHARDS: u32 = 4;
/// Edges that connect one by one are announced in small reports, between those of the other relays.
const SLOTS_PER_ARRIVAL_REPORT: u32 = 64;
/// On a new link, a relay announces all its slots at once, in reports of the largest size.
const SLOTS_PER_FULL_REPORT: u32 = 1024;
/// The relays together let this many edges arrive, and then wait until the center has stored them.
const ARRIVALS_PER_WAVE: u32 = 1_000_000;
/// Each shard spreads its answers to a version over this many reports, with the slots scattered among them.
const REPORTS_PER_VERSION: u32 = 3;
const REPORT_PERIOD: Duration = Duration::from_millis(100);
/// The center limits the edges of one token.
const TOKENS: u32 = 16;
const LABELS: [&str; 3] = ["env=prod,model=a", "env=prod,model=b", "env=canary,model=a"];

struct Channel {
    name: ChannelName,
    /// Behind all the relays together.
    edges: u32,
    stable: Option<SignedPosition>,
    content: Manifest,
    is_poisoned: bool,
}

/// A report that is still to be made.
enum Step {
    Announce { channel: usize, shard: u32, slots: Range<u32>, is_arrival: bool },
    AnnouncedAll { shard: u32 },
    Answer { channel: usize, shard: u32, part: u32, at: Instant },
}

#[derive(Clone, Copy, Default)]
struct Shard {
    reported: u64,
    settled: u64,
}

pub(super) struct Relay {
    cast: Arc<Cast>,
    number: u32,
    labels: Vec<Labels>,
    channels: Vec<Channel>,
    by_name: HashMap<ChannelName, usize>,
    shards: [Shard; SHARDS as usize],
    follows: VecDeque<Follow>,
    steps: VecDeque<Step>,
    links: u32,
    may_report: bool,
    mark: u64,
    arrivals_in_wave: u32,
}

impl Relay {
    pub(super) fn new(cast: Arc<Cast>, number: u32) -> Result<Self> {
        let channel = |(name, edges): &(ChannelName, u32)| Channel {
            name: name.clone(),
            edges: *edges,
            stable: None,
            content: Manifest::default(),
            is_poisoned: false,
        };
        Ok(Self {
            number,
            labels: LABELS.into_iter().map(str::parse).collect::<Result<_, _>>()?,
            channels: cast.channels.iter().map(channel).collect(),
            by_name: cast.channels.iter().map(|(name, _)| name.clone()).zip(0..).collect(),
            shards: Default::default(),
            follows: VecDeque::new(),
            steps: VecDeque::new(),
            links: 0,
            may_report: false,
            mark: 0,
            arrivals_in_wave: 0,
            cast,
        })
    }

    pub(super) fn links(&self) -> u32 {
        self.links
    }

    pub(super) fn is_settled(&self) -> bool {
        self.may_report && self.steps.is_empty() && self.are_reports_settled()
    }

    pub(super) fn signed_by_one_key(&self) -> u64 {
        let signatures = |channel: &Channel| channel.stable.as_ref().map_or(0, |it| it.signatures.len());
        self.channels.iter().filter(|channel| signatures(channel) < 2).count() as u64
    }

    /// On its first link a relay is empty, and its edges arrive afterwards. On a later one it announces
    /// them all, and repeats their answers only if the center may have lost some.
    pub(super) fn handle_linked(&mut self, now: Instant) {
        let (is_first, was_settled) = (self.links == 0, self.is_settled());
        (self.links, self.may_report, self.mark) = (self.links + 1, false, 0);
        self.follows = self.channels.iter().map(|channel| channel.follow(false)).collect();
        self.steps.clear();
        if !is_first {
            self.plan_announcements(false);
        }
        self.steps.extend((0..SHARDS).map(|shard| Step::AnnouncedAll { shard }));
        if is_first {
            self.plan_announcements(true);
        } else if !was_settled {
            (0..self.channels.len()).for_each(|channel| self.plan_answers(channel, now));
        }
    }

    pub(super) fn handle(&mut self, message: Down, now: Instant) -> Result<()> {
        match message {
            Down::Announce => self.may_report = true,
            Down::Transfer(transfer) => self.handle_transfer(transfer, now)?,
            Down::Mark(mark) => self.mark = mark,
            Down::Settled { shard, sequence } => {
                if let Some(shard) = self.shards.get_mut(shard as usize) {
                    shard.settled = sequence;
                }
            }
            Down::Refuse { reason, .. } => bail!("the center refuses edges: {reason}"),
            Down::Diverged(channel) => bail!("the center has lost a version of {channel}"),
            _ => {}
        }
        Ok(())
    }

    /// When [`Self::poll`] has more to give, unless the center sends something sooner.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.steps.front() {
            Some(Step::Answer { at, .. }) if self.may_report => Some(*at),
            _ => None,
        }
    }

    pub(super) fn poll(&mut self, now: Instant) -> Result<Option<Up>> {
        if let Some(follow) = self.follows.pop_front() {
            return Ok(Some(Up::Follow(follow)));
        }
        if self.are_reports_settled() {
            self.arrivals_in_wave = 0;
        }
        let is_ready = |step: &mut Step| match step {
            _ if !self.may_report => false,
            Step::Announce { channel, is_arrival: true, .. } => {
                self.channels[*channel].stable.is_some()
                    && self.arrivals_in_wave < ARRIVALS_PER_WAVE / self.cast.relays
            }
            Step::Answer { at, .. } => *at <= now,
            _ => true,
        };
        let Some(step) = self.steps.pop_front_if(is_ready) else { return Ok(None) };
        let (shard, channel_report) = match step {
            Step::AnnouncedAll { shard } => (shard, None),
            Step::Announce { channel, shard, slots, is_arrival } => {
                let arrivals = if is_arrival { slots.clone() } else { 0..0 };
                self.arrivals_in_wave += arrivals.len() as u32;
                let mut report = self.answers(channel, shard, arrivals);
                report.announced = slots.map(|slot| self.announcement(shard, slot)).collect::<Result<_>>()?;
                (shard, Some(report))
            }
            Step::Answer { channel, shard, part, .. } => {
                let is_in_part = |slot: &u32| (scramble(*slot) >> 16) % REPORTS_PER_VERSION == part;
                let slots = (0..self.slots(channel, shard)).filter(is_in_part);
                (shard, Some(self.answers(channel, shard, slots)))
            }
        };
        let reported = &mut self.shards[shard as usize].reported;
        *reported += 1;
        Ok(Some(Up::Report(Report {
            shard,
            sequence: *reported,
            mark: self.mark,
            announced_all: channel_report.is_none(),
            channels: channel_report.into_iter().collect(),
            draining: false,
        })))
    }

    fn are_reports_settled(&self) -> bool {
        self.shards.iter().all(|shard| shard.settled >= shard.reported)
    }

    fn handle_transfer(&mut self, transfer: Transfer, now: Instant) -> Result<()> {
        let Some(&index) = self.by_name.get(&transfer.channel) else { return Ok(()) };
        let channel = &mut self.channels[index];
        let version_before = channel.version();
        channel.stable = transfer.stable;
        let base = if transfer.from.is_zero() { Manifest::default() } else { channel.content.clone() };
        let digest = channel.stable.as_ref().map_or(base.digest(), |stable| stable.position.digest);
        let content = transfer.changes.apply_names(&base, digest, MAX_UPDATE_BYTES);
        channel.content = content.map_err(|fault| anyhow::anyhow!("a transfer does not apply: {fault:?}"))?;
        channel.is_poisoned = channel.content.get(POISON_KEY).is_some();
        self.follows.push_back(channel.follow(true));
        // Edges answer the first version as they arrive.
        if version_before != Version::ZERO && channel.version() > version_before {
            self.plan_answers(index, now);
        }
        Ok(())
    }

    fn plan_announcements(&mut self, is_arrival: bool) {
        let batch = if is_arrival { SLOTS_PER_ARRIVAL_REPORT } else { SLOTS_PER_FULL_REPORT };
        for channel in 0..self.channels.len() {
            // No shard has more slots than the first.
            for first in (0..self.slots(channel, 0)).step_by(batch as usize) {
                for shard in 0..SHARDS {
                    let slots = first..self.slots(channel, shard).min(first + batch);
                    if !slots.is_empty() {
                        self.steps.push_back(Step::Announce { channel, shard, slots, is_arrival });
                    }
                }
            }
        }
    }

    fn plan_answers(&mut self, channel: usize, now: Instant) {
        for part in 0..REPORTS_PER_VERSION {
            let at = now + REPORT_PERIOD * part;
            self.steps.extend((0..SHARDS).map(|shard| Step::Answer { channel, shard, part, at }));
        }
    }

    /// The number of the edge that has this slot, on every channel.
    fn edge(&self, shard: u32, slot: u32) -> u32 {
        (slot * SHARDS + shard) * self.cast.relays + self.number
    }

    fn slots(&self, channel: usize, shard: u32) -> u32 {
        self.channels[channel].edges.saturating_sub(self.edge(shard, 0)).div_ceil(SHARDS * self.cast.relays)
    }

    fn announcement(&self, shard: u32, slot: u32) -> Result<Announcement> {
        let edge = self.edge(shard, slot);
        let scattered = scramble(edge) >> 16;
        let labels = self.labels[scattered as usize % LABELS.len()].clone();
        Ok(Announcement {
            token: Some(format!("{:016x}", scattered % TOKENS).parse()?),
            ..Announcement::new(
                slot,
                self.cast.edge_id(edge).parse()?,
                Profile { labels, ..Profile::default() },
            )
        })
    }

    fn answers(&self, channel: usize, shard: u32, slots: impl Iterator<Item = u32>) -> ChannelReport {
        let channel = &self.channels[channel];
        let (mut acks, mut nacks) = (Slots::new(), Slots::new());
        for slot in slots {
            match if channel.is_poisoned {
                Reaction::to_poison(self.edge(shard, slot))
            } else {
                Reaction::Ack
            } {
                Reaction::Ack => acks.insert(slot),
                Reaction::Nack => nacks.insert(slot),
                Reaction::Silence => continue,
            };
        }
        let (mut report, version) = (ChannelReport::new(channel.name.clone()), channel.version());
        if !acks.is_empty() {
            report.acked.push(Acked { version, result: None, slots: acks });
        }
        if !nacks.is_empty() {
            report.rejected.push(Rejected { version, reason: "poison".into(), slots: nacks });
        }
        report
    }
}

impl Channel {
    fn version(&self) -> Version {
        self.stable.as_ref().map_or(Version::ZERO, |signed| signed.position.version)
    }

    fn follow(&self, confirms: bool) -> Follow {
        Follow {
            channel: self.name.clone(),
            confirms,
            stable: self.stable.clone(),
            candidate: None,
            snapshot: false,
            token: None,
            safeguards: None,
        }
    }
}
