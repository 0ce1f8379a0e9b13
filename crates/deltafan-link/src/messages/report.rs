//! What a relay tells the center about its edges, in aggregate.

use deltafan_core::{ChannelName, Digest, Position, Version, is_default, results::Results};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::{Announcement, Slots};

/// A report is malformed if all its sets together name more slots than this. That is far above what a relay
/// sends. Sets are compressed, so without a limit a few bytes could ask a great deal of work of the center.
const MAX_SLOTS_NAMED: u64 = 1 << 21;

/// What one shard has heard from its edges. To take a report twice does no harm. On a new link, reports start
/// after [`Down::Announce`](super::Down::Announce), and the first ones announce every slot.
///
/// Edges that have said the same thing share one *line*, such as an [`Acked`]. A relay keeps each report
/// cheap for the center: it ends one at 512 channels, or at about 1,024 announcements and lines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub shard: u32,
    /// Grows with each report of this shard.
    pub sequence: u64,
    /// The newest [`Down::Mark`](super::Down::Mark) that came before these answers were heard.
    /// It is 0 in the reports that start a link, which only repeat old answers.
    pub mark: u64,
    /// With this report, the shard has announced every edge that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub announced_all: bool,
    /// The relay is stopping, so the edges that leave it may well be running still.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draining: bool,
    #[serde(deserialize_with = "bounded_channels")]
    pub channels: Vec<ChannelReport>,
}

/// The part of a report about one channel's edges. The center applies the fields in the order in which they
/// are declared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelReport {
    pub channel: ChannelName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub announced: Vec<Announcement>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub withdrawn: Vec<Withdrawn>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked: Vec<Unchecked>,
    /// An ack that came with results is never reported before them.
    #[serde(rename = "accounted", default, skip_serializing_if = "is_default")]
    pub gave_results: Vec<GaveResults>,
    /// Includes acks that only repeat an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub acked: Vec<Acked>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rejected: Vec<Rejected>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub audited: Vec<Audited>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unaudited: Vec<Unaudited>,
    /// Edges that were probed while they were still receiving an update. That probe does not count against
    /// them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(with = "super::slots")]
    pub receiving: Slots,
    /// Edges that another stream with the same id has pushed out, on this relay.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(with = "super::slots")]
    pub superseded: Slots,
    /// Edges that have said that they are stopping on purpose.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(with = "super::slots")]
    pub goodbye: Slots,
    /// Slots that are free again. Their edges are no longer online here.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(with = "super::slots")]
    pub left: Slots,
}

/// These edges took back their answers to every version above `keep`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdrawn {
    pub keep: Version,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges acked a version with this digest, which the relay could not check because it does not hold
/// that version. If the center has another digest for the version, their acks of it in this report do not
/// count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unchecked {
    pub position: Position,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges gave these results of their messages while at `version`. The spans that an earlier report on
/// this link has given for them are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GaveResults {
    pub version: Version,
    pub results: Results,
    /// The spans up to this message number are left out. If the center lacks them, it probes the edges, and
    /// the relay then reports all spans again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_out: u64,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges applied `version`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Acked {
    pub version: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: Option<String>,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges rejected `version`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejected {
    pub version: Version,
    pub reason: String,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges answered audit `id` with this version and digest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audited {
    pub id: u64,
    pub version: Version,
    pub digest: Digest,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

/// These edges pull without taking audits, so they cannot be asked for audit `id`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unaudited {
    pub id: u64,
    #[serde(with = "super::slots")]
    pub slots: Slots,
}

fn bounded_channels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ChannelReport>, D::Error> {
    let channels = Vec::<ChannelReport>::deserialize(deserializer)?;
    let named: u64 = channels.iter().flat_map(ChannelReport::slot_sets).map(Slots::len).sum();
    if named > MAX_SLOTS_NAMED {
        return Err(D::Error::custom(format_args!("a report may name {MAX_SLOTS_NAMED} slots, not {named}")));
    }
    Ok(channels)
}

impl ChannelReport {
    pub(super) fn slot_sets(&self) -> impl Iterator<Item = &Slots> {
        [&self.receiving, &self.superseded, &self.goodbye, &self.left]
            .into_iter()
            .chain(self.withdrawn.iter().map(|line| &line.slots))
            .chain(self.unchecked.iter().map(|line| &line.slots))
            .chain(self.gave_results.iter().map(|line| &line.slots))
            .chain(self.acked.iter().map(|line| &line.slots))
            .chain(self.rejected.iter().map(|line| &line.slots))
            .chain(self.audited.iter().map(|line| &line.slots))
            .chain(self.unaudited.iter().map(|line| &line.slots))
    }

    /// A report that says nothing yet.
    pub fn new(channel: ChannelName) -> Self {
        Self {
            channel,
            announced: Vec::new(),
            withdrawn: Vec::new(),
            unchecked: Vec::new(),
            gave_results: Vec::new(),
            acked: Vec::new(),
            rejected: Vec::new(),
            audited: Vec::new(),
            unaudited: Vec::new(),
            receiving: Slots::new(),
            superseded: Slots::new(),
            goodbye: Slots::new(),
            left: Slots::new(),
        }
    }
}
