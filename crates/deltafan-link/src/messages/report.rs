//! What a relay tells the center about its edges, in aggregate.

use deltafan_core::{ChannelName, Digest, EdgeId, Labels, Version};
use serde::{Deserialize, Serialize};

use super::{Slots, is_default};

/// News from one shard. Reports are idempotent, and a new connection starts with the whole picture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub shard: u32,
    /// Grows with each report of this shard.
    pub sequence: u64,
    /// The newest [`Down::Mark`](super::Down::Mark) that came before these answers were heard.
    /// It is 0 in the picture, which only repeats old answers.
    pub mark: u64,
    /// With this report, the shard has announced every edge that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub completes_picture: bool,
    pub channels: Vec<ChannelReport>,
}

/// News about one channel's edges. The fields take effect in the order in which they stand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelReport {
    pub channel: ChannelName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub joined: Vec<Joined>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub withdrawn: Vec<Withdrawn>,
    /// Includes acks that only repeat an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub acked: Vec<Acked>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rejected: Vec<Rejected>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub audited: Vec<Audited>,
    /// Probed edges that are still receiving an update: that try does not count against them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub receiving: Slots,
    /// Edges that another stream with the same id has pushed out, on this relay.
    #[serde(default, skip_serializing_if = "is_default")]
    pub superseded: Slots,
    /// Slots that are free again. Their edges are no longer online here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left: Slots,
}

/// Gives a slot to an edge, or changes what was said of the edge that has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joined {
    pub slot: u32,
    pub edge: EdgeId,
    /// `None` for an edge that only sent an answer over HTTP: its labels stay as they are.
    pub labels: Option<Labels>,
    /// False if the slot only carries answers, and makes no claim that the edge is here.
    pub online: bool,
}

/// These edges took back their answers to every version above `keep`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdrawn {
    pub keep: Version,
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

impl ChannelReport {
    /// A report that says nothing yet.
    pub fn new(channel: ChannelName) -> Self {
        Self {
            channel,
            joined: Vec::new(),
            withdrawn: Vec::new(),
            acked: Vec::new(),
            rejected: Vec::new(),
            audited: Vec::new(),
            receiving: Slots::new(),
            superseded: Slots::new(),
            left: Slots::new(),
        }
    }
}
