//! Numbers that only grow: for commits, audits and marks.

use deltafan_link::Down;

use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::Relays;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;

const NO_MARK: u64 = 0;

#[derive(Debug, Default)]
pub(crate) struct Serials {
    last: u64,
    /// The newest mark sent, or [`NO_MARK`].
    mark: u64,
    /// The mark that was sent when a link last ended, or [`NO_MARK`].
    loss_mark: u64,
}

impl Serials {
    /// The numbers start from the wall clock, so that they differ from those that relays and edges were given
    /// before a restart.
    pub(crate) fn next(&mut self, now: Now) -> u64 {
        self.last = (self.last + 1).max(now.wall_ms().0);
        self.last
    }

    /// Tells every relay a new mark. A relay puts it in the reports of whatever it hears from then on.
    pub(crate) fn send_mark(&mut self, relays: &Relays, outbox: &mut Outbox, now: Now) -> u64 {
        self.mark = self.next(now);
        for (link, _) in relays.links() {
            self.repeat_mark(link, outbox);
        }
        self.mark
    }

    /// Sends a mark because a link has ended. Only what relays hear after it shows that an edge has left that link's relay.
    pub(crate) fn mark_loss(&mut self, relays: &Relays, outbox: &mut Outbox, now: Now) {
        self.loss_mark = self.send_mark(relays, outbox, now);
    }

    pub(crate) fn is_after_last_loss(&self, mark: u64) -> bool {
        mark >= self.loss_mark
    }

    pub(crate) fn repeat_mark(&self, link: LinkId, outbox: &mut Outbox) {
        if self.mark != NO_MARK {
            outbox.send(link, Down::Mark(self.mark));
        }
    }

    /// The mark of a report, unless it is newer than any that this center has sent. Such a mark says nothing of
    /// when the report's answers were heard.
    pub(crate) fn checked_mark(&self, mark: u64) -> u64 {
        if mark <= self.mark { mark } else { NO_MARK }
    }
}
