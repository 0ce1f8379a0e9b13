//! What a feed borrows from the rest of the center for one step, and the jobs that it asks for.

use std::sync::Arc;

use deltafan_api::Refusal;
use deltafan_core::Version;
use deltafan_link::feed::Ticket;
use deltafan_link::{Fallback, Follow, Lookup, LookupOutcome};

use super::offer::MadeTransfer;
use super::packer::Packer;
use crate::machine::delivering::link::{Link, LinkId};
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::log::{Committed, Origin};
use crate::machine::publishing::signer::Signer;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;
use crate::machine::running::work::{JobKind, Work};

pub(crate) struct FeedContext<'a> {
    pub(crate) log: &'a Committed,
    pub(crate) signer: &'a Signer,
    pub(crate) packer: &'a Packer,
    pub(crate) relays: &'a mut Relays,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) now: Now,
    /// Whether the fleet may have decided something that the log does not show yet. No relay is sent the channel
    /// meanwhile, since it might hold a cancelled message, an erased value or a version that was taken back.
    pub(crate) is_withheld: bool,
    /// The feed adds the jobs that the caller must start, each with the link that it is for. Their results go to
    /// [`Feed::take_prepared`](super::Feed::take_prepared).
    pub(crate) jobs: Vec<(LinkId, JobKind, Work<Prepared>)>,
    /// The feed sets this to the highest version it has seen that the center signed and that its history lacks.
    pub(crate) foreign: Option<Version>,
}

/// The result of a feed's job. A ticket tells which followers still wait for it.
pub(crate) enum Prepared {
    Transfer {
        ticket: Ticket,
        transfer: Arc<MadeTransfer>,
    },
    /// The origin of the stable version that a relay follows from.
    Origin {
        ticket: Ticket,
        follow: Box<Follow>,
        origin: Result<Origin, Refusal>,
    },
    LookedUp {
        lookup: Box<Lookup>,
        result: LookupOutcome,
    },
    /// The reply to a relay's request for a fallback.
    FellBack {
        request: u64,
        fallback: Fallback,
    },
}

impl FeedContext<'_> {
    pub(super) fn has_room_for_job(&self, link: LinkId) -> bool {
        self.relays.link(link).is_some_and(Link::has_room_for_job)
    }

    /// Asks for a job, and counts it against the link. The job runs even if the link has ended, since other followers
    /// may wait for it.
    pub(super) fn start(&mut self, id: LinkId, kind: JobKind, work: Work<Prepared>) {
        if let Some(link) = self.relays.link_mut(id) {
            link.start_job();
        }
        self.jobs.push((id, kind, work));
    }

    /// Notes a version from another history. Returns false if a recovery has dealt with it already.
    pub(super) fn note_foreign(&mut self, version: Version) -> bool {
        let is_new = version >= self.log.head.record.recovered_at();
        if is_new {
            self.foreign = self.foreign.max(Some(version));
        }
        is_new
    }
}
