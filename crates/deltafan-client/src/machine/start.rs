//! Where an edge starts on a message channel if it has no cursor, or returns to the channel. It puts what it has seen
//! for itself together with what the center knows.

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
    /// The version at which the edge found the channel without messages. It is 0 if nothing was published yet.
    empty_at: Option<Version>,
    /// The version that a relay had for the edge when this process first asked.
    first_offer: Option<Version>,
    first_received: Option<FirstReceived>,
    /// Whether the edge has returned with its cursor, and so knows which messages it has begun.
    has_own_record: bool,
}

/// The first version that this process has received.
#[derive(Clone, Copy, Debug)]
struct FirstReceived {
    version: Version,
    /// The number of its newest message.
    last: u64,
}

impl Start {
    /// Gives `None` if the stored progress says where to go on, so that the center need not be asked.
    pub(super) fn after(stored: Option<&Progress>, options: MessageOptions) -> Option<Self> {
        if options.has_returned && options.start_at == StartAt::Now {
            return Some(Self { has_own_record: stored.is_some(), ..Self::default() });
        }
        let has_no_cursor = stored.is_none_or(Progress::is_blank);
        has_no_cursor.then(|| Self { empty_at: stored.map(Progress::version), ..Self::default() })
    }

    /// Takes the version that a relay has for the edge, and returns whether it is the first such offer.
    pub(super) fn note_offer(&mut self, version: Version) -> bool {
        let is_first = self.first_offer.is_none();
        self.first_offer.get_or_insert(version);
        is_first
    }

    /// Takes a version without messages, and returns whether it is the first such version.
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
        let skips_earlier_messages =
            options.start_at == StartAt::Now && (cursor == 0 || options.has_returned);
        let mut spans = Vec::new();
        if point.cursor > cursor {
            spans.push(Span::new(cursor + 1..=point.cursor, MessageOutcome::Unknown));
        } else if joined > cursor && skips_earlier_messages {
            spans.push(Span::new(cursor + 1..=joined, MessageOutcome::Expired));
        }

        // If the center knew this id before the waiting messages were sent, they may have reached a disk that is gone.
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
