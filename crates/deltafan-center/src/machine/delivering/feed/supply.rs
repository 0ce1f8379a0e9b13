//! What a feed works with, and what it asks for.

use std::sync::Arc;

use deltafan_api::Refusal;
use deltafan_core::Version;
use deltafan_link::{Fallback, Follow, Lookup, LookupOutcome};

use super::offer::{MadeTransfer, Offer};
use super::packer::Packer;
use crate::machine::delivering::link::{Link, LinkId};
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::log::{Committed, Origin};
use crate::machine::publishing::signer::Signer;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;
use crate::machine::running::work::{JobKind, Work};

pub(crate) struct Supply<'a> {
    pub(crate) log: &'a Committed,
    pub(crate) signer: &'a Signer,
    pub(crate) packer: &'a Packer,
    pub(crate) relays: &'a mut Relays,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) now: Now,
    /// Whether the fleet may have decided something that the log does not show yet. No relay is sent the channel
    /// meanwhile, since it might hold a cancelled message, an erased value or a version that was taken back.
    pub(crate) is_withheld: bool,
    /// Gains the work to run for each link. Its result goes to [`Feed::take_prepared`](super::Feed::take_prepared).
    pub(crate) jobs: Vec<(LinkId, JobKind, Work<Prepared>)>,
    /// Gains the highest version that the center signed and its history lacks.
    pub(crate) foreign: Option<Version>,
}

/// The result of a feed's job. A ticket tells whether its follower still waits for it.
pub(crate) enum Prepared {
    Transfer {
        ticket: u32,
        transfer: Arc<MadeTransfer>,
        offer: Arc<Offer>,
    },
    /// The origin of the stable version that a relay follows from.
    Origin {
        ticket: u32,
        follow: Box<Follow>,
        origin: Result<Origin, Refusal>,
    },
    LookedUp(Box<Lookup>, LookupOutcome),
    /// The reply to the question with this number.
    FellBack(u64, Fallback),
}

impl Supply<'_> {
    pub(super) fn has_room_for_job(&self, link: LinkId) -> bool {
        self.relays.link(link).is_some_and(Link::has_room_for_job)
    }

    /// The job runs even if the link has ended, since other followers may wait for it.
    pub(super) fn start(&mut self, id: LinkId, kind: JobKind, work: Work<Prepared>) {
        if let Some(link) = self.relays.link_mut(id) {
            link.start_job();
        }
        self.jobs.push((id, kind, work));
    }

    /// Notes a version from another history. Returns false if a recovery has dealt with it already.
    pub(super) fn note_foreign(&mut self, version: Version) -> bool {
        let is_new = version >= self.log.head.record.recovered_at();
        self.foreign = self.foreign.max(is_new.then_some(version));
        is_new
    }
}
