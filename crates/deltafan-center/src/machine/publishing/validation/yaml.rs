//! Checking YAML from its parser's events, without building a document or expanding an alias.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use granit_parser::{BufferedInput, Event, Marker, Parser, ScalarStyle, options};

use super::syntax::Fault;

const MAX_DEPTH: usize = 128;
/// What aliases may add to a value, for a reader that expands them.
const MAX_ALIASED_BYTES: u64 = 64 << 20;
/// What each node costs such a reader, besides its text.
const NODE_BYTES: u64 = 64;
/// The parser's anchor id for a node that has none.
const NO_ANCHOR: usize = 0;
/// How far the parser reads ahead to learn whether something is a key. It keeps all that in memory meanwhile.
const MAX_KEY_CHARACTERS: usize = 64 << 10;

/// A mapping's keys so far, each with whether it is unquoted: `1` and `"1"` differ.
type Keys<'a> = BTreeSet<(Cow<'a, str>, bool)>;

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
    // YAML forbids these, and the parser would take a NUL for the end.
    if let Some(offset) = text.find(|it: char| it.is_ascii_control() && !"\t\n\r".contains(it)) {
        return Err(Fault::at(text, offset, "a control character"));
    }
    let fault =
        |at: &Marker, cause: &str| Fault { line: at.line(), column: at.col() + 1, cause: cause.to_owned() };
    let options =
        options! { simple_key_max_lookahead: MAX_KEY_CHARACTERS, bom_inside_document_as_content: true };
    let mut checker = Checker::default();
    for event in Parser::with_options(BufferedInput::new(text.chars().map(printable)), options) {
        let (event, span) = event.map_err(|error| fault(error.marker(), &error.info()))?;
        checker.take(event).map_err(|cause| fault(&span.start, cause))?;
    }
    Ok(())
}

/// The parser refuses these characters even in quotes, where YAML allows them. Each gets a private-use one in its place.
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
    fn take(&mut self, event: Event<'a>) -> Result<(), &'static str> {
        match event {
            Event::SequenceStart { anchor_id, .. } => self.begin(anchor_id, None)?,
            Event::MappingStart { anchor_id, .. } => self.begin(anchor_id, Some(Keys::new()))?,
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                if let Some(ended) = self.open.pop() {
                    self.add_node(ended.anchor, ended.bytes);
                }
            }
            Event::Scalar { value: text, style, anchor_id, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let bytes = NODE_BYTES + text.len() as u64;
                if let Some(Collection { keys: Some(keys), nodes, .. }) = self.open.last_mut()
                    && nodes.is_multiple_of(2)
                    && text != "<<"
                    && !keys.insert((text, is_plain))
                {
                    return Err("duplicate key");
                }
                self.add_node(anchor_id, bytes);
            }
            Event::Alias { anchor_id, .. } => {
                let bytes =
                    *self.anchored_bytes.get(&anchor_id).ok_or("an alias is inside its own anchor")?;
                self.aliased_bytes += bytes;
                if self.aliased_bytes > MAX_ALIASED_BYTES {
                    return Err("its aliases expand too far");
                }
                self.add_node(NO_ANCHOR, bytes);
            }
            _ => {}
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
        for items in [10, 2 * MAX_KEY_CHARACTERS] {
            let line_of_fault =
                |end: &str| check(&format!("[{}\n {end}", "a,".repeat(items))).err().map(|it| it.line);
            assert_eq!(line_of_fault(&long_key), None, "{items}");
            assert_eq!(line_of_fault("{a: 1, a: 2}]"), Some(2), "{items}");
            assert!(line_of_fault("a").is_some(), "{items}");
        }
    }

    #[test]
    fn a_sign_that_begins_a_block_of_text_needs_quotes_in_a_list() {
        assert!(check("operators: ['>', <]").is_ok());
        assert!(check("operators: [>, <]").is_err());
    }

    #[test]
    fn a_closing_bracket_may_stand_at_the_start_of_a_line() {
        assert!(check("ports: [\n  80,\n  443,\n]\n").is_ok());
    }
}
