//! Numbers that only grow: for commits, audits and marks.

use deltafan_link::Down;

use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::Relays;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;

#[derive(Debug, Default)]
pub(crate) struct Serials {
    last: u64,
    /// The newest mark sent, or 0.
    mark: u64,
}

impl Serials {
    /// The numbers start from the wall clock, so that no relay or edge takes one for one from before a restart.
    pub(crate) fn next(&mut self, now: Now) -> u64 {
        self.last = (self.last + 1).max(now.wall_ms().0);
        self.last
    }

    /// Tells every relay a new mark, which reports of whatever is heard from now on will carry.
    pub(crate) fn send_mark(&mut self, relays: &Relays, outbox: &mut Outbox, now: Now) -> u64 {
        self.mark = self.next(now);
        relays.links().for_each(|(link, _)| self.repeat_mark(link, outbox));
        self.mark
    }

    pub(crate) fn repeat_mark(&self, link: LinkId, outbox: &mut Outbox) {
        if self.mark > 0 {
            outbox.send(link, Down::Mark(self.mark));
        }
    }

    /// A mark that this center has not sent says nothing of when a report's answers were heard.
    pub(crate) fn checked_mark(&self, mark: u64) -> u64 {
        if mark <= self.mark { mark } else { 0 }
    }
}
