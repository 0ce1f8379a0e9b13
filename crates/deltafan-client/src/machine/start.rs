//! Where an edge starts that has no cursor, or returns to a channel: what it has seen for itself, put together with
//! what the center knows.

use deltafan_core::Version;
use deltafan_core::cursor::last_number;
use deltafan_core::replica::Received;
use deltafan_core::results::{MessageOutcome, Span, StartingPoint};

use super::messages::{MessageOptions, StartAt};
use super::progress::Progress;

const MAY_HAVE_BEGUN: &str = "the edge has lost its cursor, and may have begun this message before";

/// What the edge has seen before the center's reply.
#[derive(Debug, Default)]
pub(super) struct Start {
    /// The version at which it found the channel without messages: 0 if nothing was published yet.
    empty_at: Option<Version>,
    /// What a relay had for it when this process first asked.
    first_offer: Option<Version>,
    first_received: Option<FirstReceived>,
    /// It has returned with its cursor, so it knows which messages it has begun.
    has_own_record: bool,
}

#[derive(Clone, Copy, Debug)]
struct FirstReceived {
    version: Version,
    last: u64,
}

impl Start {
    /// `None` if the stored progress says where to go on.
    pub(super) fn after(stored: Option<&Progress>, options: MessageOptions) -> Option<Self> {
        if options.has_returned && options.start_at == StartAt::Now {
            return Some(Self { has_own_record: stored.is_some(), ..Self::default() });
        }
        let is_open = stored.is_none_or(Progress::is_blank);
        is_open.then(|| Self { empty_at: stored.map(Progress::version), ..Self::default() })
    }

    /// Says whether this is the first.
    pub(super) fn note_offer(&mut self, version: Version) -> bool {
        let is_first = self.first_offer.is_none();
        self.first_offer.get_or_insert(version);
        is_first
    }

    /// Says whether this is the first time.
    pub(super) fn note_empty(&mut self, version: Version) -> bool {
        let is_first = self.empty_at.is_none();
        self.empty_at.get_or_insert(version);
        is_first
    }

    pub(super) fn note_received(&mut self, update: &Received) {
        let last = last_number(&update.content).unwrap_or(0);
        self.first_received.get_or_insert(FirstReceived { version: update.version, last });
    }

    /// The messages after `cursor` that the edge must not run, in order.
    pub(super) fn spans_to_skip(
        &self,
        point: StartingPoint,
        cursor: u64,
        options: MessageOptions,
    ) -> Vec<Span> {
        // Whatever the center remembers, an edge that saw the name unpublished came before every message.
        let joined = if self.empty_at == Some(Version::ZERO) { 0 } else { point.joined };
        let mut spans = Vec::new();
        if point.cursor > cursor {
            spans.push(Span::new(cursor + 1..=point.cursor, MessageOutcome::Unknown));
        } else if joined > cursor && options.start_at == StartAt::Now && (cursor == 0 || options.has_returned)
        {
            spans.push(Span::new(cursor + 1..=joined, MessageOutcome::Expired));
        }

        // The center knew this id before those messages were sent, so they may have reached a disk that is gone.
        // One of them may even be the factory reset that erased it.
        let passed = spans.last().map_or(cursor, |span| span.last);
        let waiting = self.last_found_waiting();
        let had_earlier_life = point.cursor > 0 || point.joined < waiting;
        if options.at_most_once && had_earlier_life && !self.has_own_record && waiting > passed {
            spans.push(
                Span::new(passed + 1..=waiting, MessageOutcome::Unknown).with_output(Some(MAY_HAVE_BEGUN)),
            );
        }
        spans
    }

    /// The newest message that was sent before the edge's own record begins, or 0.
    fn last_found_waiting(&self) -> u64 {
        match self.first_received {
            Some(first) if self.empty_at.is_none() && self.first_offer == Some(first.version) => first.last,
            _ => 0,
        }
    }
}
