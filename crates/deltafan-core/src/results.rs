//! What became of an edge's messages, in bounded space. Edges, relays and the center keep it alike.

use std::{fmt, ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Version;
use crate::{Invalid, limits::cut};

/// What became of one message on one edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageOutcome {
    Ran,
    Failed,
    Expired,
    Cancelled,
    Pending,
    /// The edge began it and never saw it end, or the record of it has been dropped.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for MessageOutcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

/// Messages in a row that have the same outcome and output.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub first: u64,
    pub last: u64,
    pub outcome: MessageOutcome,
    #[serde(default)]
    pub output: Option<Arc<str>>,
}

impl Span {
    /// A span without output.
    pub fn new(numbers: RangeInclusive<u64>, outcome: MessageOutcome) -> Self {
        Self { first: *numbers.start(), last: *numbers.end(), outcome, output: None }
    }

    /// The same with `output`, unless that is empty.
    #[must_use]
    pub fn with_output(self, output: Option<&str>) -> Self {
        Self { output: output.filter(|output| !output.is_empty()).map(Into::into), ..self }
    }

    /// Whether the messages did not simply run.
    pub fn is_exception(&self) -> bool {
        self.outcome != MessageOutcome::Ran
    }

    /// The most that its output takes in JSON.
    fn output_bytes(&self) -> usize {
        let size = |byte| match byte {
            ..b' ' => 6,
            b'"' | b'\\' => 2,
            _ => 1,
        };
        self.output.iter().flat_map(|output| output.bytes()).map(size).sum()
    }
}

/// How much a list of spans may hold.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub spans: usize,
    pub output_bytes: usize,
}

impl Room {
    /// What an edge keeps. It fits in one message to a relay.
    pub const ON_EDGE: Self = Self { spans: 32, output_bytes: 6 * 1024 };
    /// What a relay and the center keep for one edge on one channel.
    pub const ON_SERVER: Self = Self { spans: 256, output_bytes: 16 * 1024 };
}

/// Spans in order, of which none overlaps another.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Span>")]
pub struct Spans(Vec<Span>);

impl TryFrom<Vec<Span>> for Spans {
    type Error = Invalid;

    fn try_from(spans: Vec<Span>) -> Result<Self, Invalid> {
        let is_sound = spans.len() <= Room::ON_SERVER.spans
            && spans.iter().all(|span| (1..=span.last).contains(&span.first) && span.last < u64::MAX)
            && spans.is_sorted_by(|before, after| before.last < after.first);
        let rule = || format!("give at most {} spans, from 1, in order and apart", Room::ON_SERVER.spans);
        if is_sound { Ok(Self(spans)) } else { Err(Invalid(rule())) }
    }
}

impl Spans {
    /// Oldest first.
    pub fn iter(&self) -> std::slice::Iter<'_, Span> {
        self.0.iter()
    }

    /// The span that has `number`.
    pub fn get(&self, number: u64) -> Option<&Span> {
        self.first_reaching(number).filter(|span| span.first <= number)
    }

    /// Puts `span` in place of all that it overlaps. Numbers start at 1, and an empty span changes nothing.
    pub fn set(&mut self, mut span: Span) {
        span.first = span.first.max(1);
        if span.first > span.last {
            return;
        }
        let mut place = self.clear(span.first..=span.last);
        let joins = |before: &Span, after: &Span| {
            before.last + 1 == after.first && before.outcome == after.outcome && before.output == after.output
        };
        if self.0.get(place).is_some_and(|after| joins(&span, after)) {
            span.last = self.0.remove(place).last;
        }
        if place > 0 && joins(&self.0[place - 1], &span) {
            place -= 1;
            span.first = self.0.remove(place).first;
        }
        self.0.reserve_exact(1);
        self.0.insert(place, span);
    }

    /// Takes `numbers` out of every span, and returns the place of the first span after them.
    pub fn clear(&mut self, numbers: RangeInclusive<u64>) -> usize {
        let (first, last) = numbers.into_inner();
        let start = self.0.partition_point(|span| span.last < first);
        let touched = &self.0[start..self.0.partition_point(|span| span.first <= last).max(start)];
        let before =
            touched.first().filter(|it| it.first < first).map(|it| Span { last: first - 1, ..it.clone() });
        let after =
            touched.last().filter(|it| it.last > last).map(|it| Span { first: last + 1, ..it.clone() });
        let place = start + usize::from(before.is_some());
        self.0.splice(start..start + touched.len(), before.into_iter().chain(after));
        place
    }

    /// Adds what an edge says of the numbers above `known`. The outcomes up to `known` stay as they are, and can only
    /// gain an output that they lack.
    pub fn merge(&mut self, known: u64, heard: &Self) {
        for span in heard.iter() {
            let fills_in = span.output.is_some()
                && match self.first_reaching(span.first).filter(|own| own.first <= span.last) {
                    Some(own) => {
                        let covers = own.first <= span.first && span.last <= own.last;
                        covers && own.outcome == span.outcome && own.output.is_none()
                    }
                    None => !span.is_exception(),
                };
            let first = if fills_in { span.first } else { span.first.max(known.saturating_add(1)) };
            self.set(Span { first, ..span.clone() });
        }
    }

    /// Drops the oldest detail until the rest fits. No exception is ever turned into a message that ran.
    pub fn trim(&mut self, room: Room) {
        let mut bytes_left = Some(room.output_bytes);
        let kept = self.0.iter().rev().take_while(|span| {
            bytes_left = bytes_left.and_then(|left| left.checked_sub(span.output_bytes()));
            bytes_left.is_some()
        });
        let stripped = self.0.len() - kept.count();
        if let Some(newest) = stripped.checked_sub(1) {
            *self = self.with_outputs_above(self.0[newest].last);
        }
        while self.0.len() > room.spans {
            match self.0[..self.0.len() / 2].iter().position(|span| !span.is_exception()) {
                Some(place) => drop(self.0.remove(place)),
                None => self.set(Span::new(self.0[0].first..=self.0[1].last, MessageOutcome::Unknown)),
            }
        }
    }

    /// The same outcomes, without the outputs of the spans up to `number`.
    #[must_use]
    pub fn with_outputs_above(&self, number: u64) -> Self {
        let strip = |span: &Span| match span.output {
            Some(_) if span.last <= number => {
                span.is_exception().then(|| Span { output: None, ..span.clone() })
            }
            _ => Some(span.clone()),
        };
        Self(self.iter().filter_map(strip).collect())
    }

    fn first_reaching(&self, number: u64) -> Option<&Span> {
        self.0.get(self.0.partition_point(|span| span.last < number))
    }
}

/// What became of an edge's messages: each up to `cursor` ran, unless a span says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Results {
    pub cursor: u64,
    #[serde(default)]
    pub spans: Spans,
}

impl Results {
    /// Adds what `heard` knows and these results do not. `heard` may be older or newer.
    pub fn merge(&mut self, heard: &Self, room: Room) {
        self.spans.merge(self.cursor, &heard.spans);
        self.spans.trim(room);
        self.cursor = self.cursor.max(heard.cursor);
    }

    /// The results without the messages above `cursor`.
    #[must_use]
    pub fn up_to(mut self, cursor: u64) -> Self {
        self.cursor = self.cursor.min(cursor);
        self.spans.clear(self.cursor.saturating_add(1)..=u64::MAX);
        self
    }

    /// Only the spans that reach above `number`, for someone who has heard the rest.
    ///
    /// The rest is marked as unknown, so that a receiver which has lost it does not conclude that those messages ran.
    #[must_use]
    pub fn above(&self, number: u64) -> Self {
        let mut spans = Spans::default();
        spans.set(Span::new(1..=number, MessageOutcome::Unknown));
        for span in self.spans.iter().filter(|span| span.last > number) {
            spans.set(span.clone());
        }
        spans.trim(Room::ON_SERVER);
        Self { cursor: self.cursor, spans }
    }

    /// Makes an edge's results safe to keep: it cuts outputs to `max_bytes`, lowers an impossible cursor, and drops the
    /// spans above the cursor.
    #[must_use]
    pub fn within(mut self, max_bytes: usize) -> Self {
        for output in self.spans.0.iter_mut().filter_map(|span| span.output.as_mut()) {
            if output.len() > max_bytes {
                *output = cut(output, max_bytes).into();
            }
        }
        self.up_to(Version::MAX.get())
    }
}

/// What the center knows of an edge on a message channel. An edge that has no cursor of its own starts from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartingPoint {
    /// How far the edge has come.
    pub cursor: u64,
    /// The newest message's number when the center first saw the edge.
    pub joined: u64,
}

#[cfg(test)]
mod tests {
    use super::MessageOutcome::*;
    use super::*;

    fn outcome_of(results: &Results, number: u64) -> MessageOutcome {
        results.spans.get(number).map_or(Ran, |span| span.outcome)
    }

    #[test]
    fn what_a_relay_passes_on_can_always_be_read() {
        let mut full = Results { cursor: 1000, ..Results::default() };
        for index in 1..=Room::ON_SERVER.spans as u64 {
            full.spans.set(Span::new(3 * index..=3 * index, Failed));
        }
        let endless = Results { cursor: u64::MAX, ..Results::default() }.within(0);
        for results in [full.above(1), endless.above(endless.cursor)] {
            let text = serde_json::to_string(&results).unwrap();
            assert_eq!(serde_json::from_str::<Results>(&text).unwrap(), results);
        }
    }

    #[test]
    fn however_results_are_lost_reordered_and_trimmed_no_message_gains_a_wrong_outcome_or_output() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut edge = Results::default();
            let mut sent = Vec::new();
            let mut truth = vec![(Ran, None)];
            for _ in 0..60 {
                let numbers = edge.cursor + 1..=edge.cursor + random.u64(1..4);
                let outcome = [Ran, Ran, Failed, Expired, Cancelled][random.usize(..5)];
                let span =
                    Span::new(numbers.clone(), outcome).with_output(Some(&"\n".repeat(random.usize(..3))));
                truth.extend(numbers.map(|_| (outcome, span.output.clone())));
                let before = std::mem::replace(&mut edge.cursor, span.last);
                if span.is_exception() || span.output.is_some() {
                    edge.spans.set(span);
                }
                edge.spans.trim(Room { spans: 6, output_bytes: 30 });
                sent.push(Results { spans: edge.spans.with_outputs_above(before), ..edge.clone() });
            }
            let mut in_order = Results::default();
            let mut jumbled = Results::default();
            for results in &sent {
                in_order.merge(results, Room::ON_SERVER);
            }
            random.shuffle(&mut sent);
            for results in sent.iter().take(20) {
                jumbled.merge(results, Room { spans: 9, output_bytes: 50 });
            }
            assert!(Spans::try_from(jumbled.spans.0.clone()).is_ok() && jumbled.spans.0.len() <= 9);

            for (number, (outcome, output)) in (0..).zip(&truth).skip(1) {
                let output_in =
                    |results: &Results| results.spans.get(number).and_then(|it| it.output.clone());
                assert_eq!((outcome_of(&in_order, number), &output_in(&in_order)), (*outcome, output));
                let guess = outcome_of(&jumbled, number);
                assert!(number > jumbled.cursor || [*outcome, Unknown].contains(&guess), "seed {seed}");
                assert!(output_in(&jumbled).is_none_or(|own| Some(own) == *output), "seed {seed}");
            }
        }
    }

    #[test]
    fn spans_out_of_order_are_refused_and_those_past_the_cursor_dropped() {
        let parse = |spans| serde_json::from_str::<Results>(&format!(r#"{{"cursor":5,"spans":[{spans}]}}"#));
        for bad in [r#"{"first":0,"last":1,"outcome":"ran"}"#, r#"{"first":3,"last":2,"outcome":"ran"}"#] {
            assert!(parse(bad.to_owned()).is_err(), "{bad}");
        }
        let span = r#"{"first":4,"last":9,"outcome":"vanished","output":"abcdef"}"#;
        assert!(parse(format!("{span},{span}")).is_err());
        let kept = Span::new(4..=5, Unknown).with_output(Some("abc"));
        assert_eq!(parse(span.to_owned()).unwrap().within(3).spans.0, [kept]);
    }
}
