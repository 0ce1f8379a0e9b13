//! Checking YAML from a parser's events, without building a document or expanding an alias.
//!
//! There are two parsers. Saphyr judges every value that it can. But it holds all of a `[…]` or `{…}` in memory, at 200
//! times its size, until it knows whether that is a key. So a value with a very large one goes to Granit, which looks
//! only a little way ahead. Granit does not judge all values, because it refuses some that readers take, such as `[>, <]`.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};

use super::syntax::Fault;

const MAX_DEPTH: usize = 128;
/// What aliases may add to a value, for a reader that expands them.
const MAX_ALIASED_BYTES: u64 = 64 << 20;
/// What each node costs such a reader, besides its text.
const NODE_BYTES: u64 = 64;
/// Both parsers' anchor id for a node that has none.
const NO_ANCHOR: usize = 0;
/// How much punctuation Saphyr may read between two events. It takes some to make a token, so this bounds those.
const MAX_PUNCTUATION_AHEAD: usize = 100_000;
/// How long a key in a `{…}` may be for Granit.
const MAX_KEY_CHARACTERS: usize = 64 << 10;

/// A mapping's keys so far, each with whether it is unquoted: `1` and `"1"` differ.
type Keys<'a> = BTreeSet<(Cow<'a, str>, bool)>;

/// What the checks need of either parser's events.
enum Step<'a> {
    BeginSequence { anchor: usize },
    BeginMapping { anchor: usize },
    End,
    Scalar { text: Cow<'a, str>, is_plain: bool, anchor: usize },
    Alias { anchor: usize },
}

/// A sequence or a mapping that has not ended.
struct Collection<'a> {
    anchor: usize,
    bytes: u64,
    nodes: u64,
    /// `None` for a sequence.
    keys: Option<Keys<'a>>,
}

#[derive(Default)]
struct Checker<'a> {
    open: Vec<Collection<'a>>,
    /// What each anchor's node costs a reader.
    anchored_bytes: HashMap<usize, u64>,
    aliased_bytes: u64,
}

pub(super) fn check(text: &str) -> Result<(), Fault> {
    // YAML forbids these, and a parser would take a NUL for the end.
    if let Some(offset) = text.find(|it: char| it.is_ascii_control() && !"\t\n\r".contains(it)) {
        return Err(Fault::at(text, offset, "a control character"));
    }
    let punctuation_ahead = Cell::new(0);
    let outcome = check_with_saphyr(text, &punctuation_ahead);
    if punctuation_ahead.get() > MAX_PUNCTUATION_AHEAD { check_with_granit(text) } else { outcome }
}

/// The outcome means nothing if `punctuation_ahead` has passed its limit, since the text was then cut short.
fn check_with_saphyr(text: &str, punctuation_ahead: &Cell<usize>) -> Result<(), Fault> {
    use saphyr_parser::{Event, Marker, Parser, ScalarStyle};

    let fault =
        |at: &Marker, cause: &str| Fault { line: at.line(), column: at.col() + 1, cause: cause.to_owned() };
    let characters = text.chars().take_while(|character| {
        punctuation_ahead.update(|count| count + usize::from(character.is_ascii_punctuation()));
        punctuation_ahead.get() <= MAX_PUNCTUATION_AHEAD
    });
    let mut checker = Checker::default();
    for event in Parser::new_from_iter(characters) {
        if punctuation_ahead.get() > MAX_PUNCTUATION_AHEAD {
            break;
        }
        punctuation_ahead.set(0);
        let (event, span) = event.map_err(|error| fault(error.marker(), error.info()))?;
        let step = match event {
            Event::SequenceStart(anchor, _) => Step::BeginSequence { anchor },
            Event::MappingStart(anchor, _) => Step::BeginMapping { anchor },
            Event::SequenceEnd | Event::MappingEnd => Step::End,
            Event::Scalar(text, style, anchor, _) => {
                Step::Scalar { text, is_plain: style == ScalarStyle::Plain, anchor }
            }
            Event::Alias(anchor) => Step::Alias { anchor },
            _ => continue,
        };
        checker.take(step).map_err(|cause| fault(&span.start, cause))?;
    }
    Ok(())
}

fn check_with_granit(text: &str) -> Result<(), Fault> {
    use granit_parser::{BufferedInput, Event, Marker, Parser, ScalarStyle, options};

    let fault =
        |at: &Marker, cause: &str| Fault { line: at.line(), column: at.col() + 1, cause: cause.to_owned() };
    let options = options! { simple_key_max_lookahead: MAX_KEY_CHARACTERS };
    let mut checker = Checker::default();
    for event in Parser::with_options(BufferedInput::new(text.chars().map(printable)), options) {
        let (event, span) = event.map_err(|error| fault(error.marker(), &error.info()))?;
        let step = match event {
            Event::SequenceStart { anchor_id: anchor, .. } => Step::BeginSequence { anchor },
            Event::MappingStart { anchor_id: anchor, .. } => Step::BeginMapping { anchor },
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => Step::End,
            Event::Scalar { value, style, anchor_id: anchor, .. } => {
                Step::Scalar { text: value, is_plain: matches!(style, ScalarStyle::Plain { .. }), anchor }
            }
            Event::Alias { anchor_id: anchor, .. } => Step::Alias { anchor },
            _ => continue,
        };
        checker.take(step).map_err(|cause| fault(&span.start, cause))?;
    }
    Ok(())
}

/// Granit refuses these characters even in quotes, where JSON may have them. Each gets a private-use one in its place.
fn printable(character: char) -> char {
    const PRIVATE_USE: u32 = 0xF_0000;
    match character {
        '\u{80}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}' => {
            char::from_u32(PRIVATE_USE + (u32::from(character) & 0xff)).unwrap_or(character)
        }
        _ => character,
    }
}

impl<'a> Checker<'a> {
    fn take(&mut self, step: Step<'a>) -> Result<(), &'static str> {
        match step {
            Step::BeginSequence { anchor } => self.begin(anchor, None)?,
            Step::BeginMapping { anchor } => self.begin(anchor, Some(Keys::new()))?,
            Step::End => {
                if let Some(ended) = self.open.pop() {
                    self.add_node(ended.anchor, ended.bytes);
                }
            }
            Step::Scalar { text, is_plain, anchor } => {
                let bytes = NODE_BYTES + text.len() as u64;
                if let Some(Collection { keys: Some(keys), nodes, .. }) = self.open.last_mut()
                    && nodes.is_multiple_of(2)
                    && text != "<<"
                    && !keys.insert((text, is_plain))
                {
                    return Err("duplicate key");
                }
                self.add_node(anchor, bytes);
            }
            Step::Alias { anchor } => {
                let bytes = *self.anchored_bytes.get(&anchor).ok_or("an alias is inside its own anchor")?;
                self.aliased_bytes += bytes;
                if self.aliased_bytes > MAX_ALIASED_BYTES {
                    return Err("its aliases expand too far");
                }
                self.add_node(NO_ANCHOR, bytes);
            }
        }
        Ok(())
    }

    fn begin(&mut self, anchor: usize, keys: Option<Keys<'a>>) -> Result<(), &'static str> {
        if self.open.len() == MAX_DEPTH {
            return Err("it nests too deeply");
        }
        self.open.push(Collection { anchor, bytes: NODE_BYTES, nodes: 0, keys });
        Ok(())
    }

    fn add_node(&mut self, anchor: usize, bytes: u64) {
        if anchor != NO_ANCHOR {
            self.anchored_bytes.insert(anchor, bytes);
        }
        if let Some(parent) = self.open.last_mut() {
            parent.bytes += bytes;
            parent.nodes += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_very_large_collection_is_checked_like_that_of_a_small_one() {
        let long_key = format!("{{\"{}\": \"\u{92}\"}}]", "k".repeat(2000));
        for items in [10, MAX_PUNCTUATION_AHEAD + 1] {
            let line_of_fault =
                |end: &str| check(&format!("[{}\n {end}", "a,".repeat(items))).err().map(|it| it.line);
            assert_eq!(line_of_fault(&long_key), None, "{items}");
            assert_eq!(line_of_fault("{a: 1, a: 2}]"), Some(2), "{items}");
            assert!(line_of_fault("a").is_some(), "{items}");
        }
    }

    #[test]
    fn a_long_file_of_small_collections_may_have_what_readers_take() {
        assert!(check(&"- [>, <]\n".repeat(MAX_PUNCTUATION_AHEAD / 5)).is_ok());
    }
}
