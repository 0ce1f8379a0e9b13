//! When to give up a download for that of a newer version. Edges and relays decide this alike.
//!
//! The newer version may be the fix for a mistake, so it should not wait. But a receiver that always started over would
//! never finish while large versions come faster than its link carries them.

use std::collections::BTreeSet;

use crate::ValueHash;
use crate::pack::Want;

/// A receiver starts over this often for a download of any size.
const FREE_START_OVERS: u8 = 2;
/// What asking for the newest version costs, besides the reply's changes.
const QUESTION_BYTES: u64 = 4 << 10;

/// What to do about a newer version that needs a download too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// It needs just the blobs that are being fetched. Take it in place of the older one, and let the download run.
    SameDownload,
    /// Fetch its blobs instead.
    StartOver,
    /// Finish the download that is under way first.
    Finish,
}

/// What a receiver has spent on chasing newer versions since it fell behind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    start_overs: u8,
    /// The size of the download that it last started over for.
    last_start_bytes: u64,
    /// What it may still spend on questions during the present download.
    question_budget_bytes: u64,
}

impl Patience {
    /// Notes that a download begins. Questions may cost as much as it does, so they at most double its time.
    pub fn begin(&mut self, wants: &[Want]) {
        self.question_budget_bytes = size_bytes(wants);
    }

    /// Whether the receiver may ask what the newest version would take.
    pub fn may_ask(&self) -> bool {
        self.question_budget_bytes > 0
    }

    /// Notes a reply whose changes took this many bytes.
    pub fn note_reply(&mut self, reply_bytes: usize) {
        self.spend(QUESTION_BYTES + reply_bytes as u64);
    }

    /// Decides between the blobs that are being fetched and those that a newer version needs.
    pub fn choose(&mut self, present: &[Want], newer: &[Want]) -> Choice {
        let present_hashes = hashes(present);
        let newer_hashes = hashes(newer);
        if newer_hashes == present_hashes {
            return Choice::SameDownload;
        }
        if newer_hashes.is_subset(&present_hashes) {
            return Choice::StartOver;
        }
        // A size can be halved only so often, so some download is finished in the end.
        let newer_bytes = size_bytes(newer);
        if self.start_overs < FREE_START_OVERS || newer_bytes <= self.last_start_bytes / 2 {
            self.start_overs = self.start_overs.saturating_add(1);
            self.last_start_bytes = newer_bytes;
            return Choice::StartOver;
        }
        // The sender has made a pack that will not be fetched. Charge for it, so that the receiver asks less often.
        if newer.iter().any(|want| want.is_pack) {
            self.spend(newer_bytes);
        }
        Choice::Finish
    }

    fn spend(&mut self, bytes: u64) {
        self.question_budget_bytes = self.question_budget_bytes.saturating_sub(bytes);
    }
}

fn hashes(wants: &[Want]) -> BTreeSet<ValueHash> {
    wants.iter().map(|want| want.blob.sha256).collect()
}

fn size_bytes(wants: &[Want]) -> u64 {
    wants.iter().map(|want| want.blob.bytes).fold(0, u64::saturating_add)
}
