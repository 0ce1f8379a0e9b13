//! Checking YAML from its parser's events, without building a document or expanding an alias.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Marker, Parser, ScalarStyle};

use super::syntax::Fault;

const MAX_DEPTH: usize = 128;
/// What aliases may add to a value, for a reader that expands them.
const MAX_ALIASED_BYTES: u64 = 64 << 20;
/// What each node costs such a reader, besides its text.
const NODE_BYTES: u64 = 64;

/// A sequence or a mapping that has not ended.
struct Collection<'a> {
    anchor: usize,
    bytes: u64,
    nodes: u64,
    /// A mapping's keys so far, each with whether it is unquoted: `1` and `"1"` differ.
    keys: Option<HashSet<(Cow<'a, str>, bool)>>,
}

pub(super) fn check(text: &str) -> Result<(), Fault> {
    // YAML forbids these, and the parser would take a NUL for the end.
    if let Some(offset) = text.find(|it: char| it.is_ascii_control() && !"\t\n\r".contains(it)) {
        return Err(Fault::at(text, offset, "a control character"));
    }
    let fault =
        |at: &Marker, cause: &str| Fault { line: at.line(), column: at.col() + 1, cause: cause.into() };
    let (mut open, mut anchored, mut aliased_bytes) = (Vec::<Collection>::new(), HashMap::new(), 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| fault(error.marker(), error.info()))?;
        let refuse = |cause| Err(fault(&span.start, cause));
        let (anchor, bytes) = match event {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                if open.len() == MAX_DEPTH {
                    return refuse("it nests too deeply");
                }
                let keys = matches!(event, Event::MappingStart(..)).then(HashSet::new);
                open.push(Collection { anchor, bytes: NODE_BYTES, nodes: 0, keys });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop().map_or((0, 0), |it| (it.anchor, it.bytes)),
            Event::Scalar(text, style, anchor, _) => {
                let bytes = NODE_BYTES + text.len() as u64;
                if let Some(Collection { keys: Some(keys), nodes, .. }) = open.last_mut()
                    && nodes.is_multiple_of(2)
                    && text != "<<"
                    && !keys.insert((text, style == ScalarStyle::Plain))
                {
                    return refuse("duplicate key");
                }
                (anchor, bytes)
            }
            Event::Alias(anchor) => {
                let Some(&bytes) = anchored.get(&anchor) else {
                    return refuse("an alias is inside its own anchor");
                };
                aliased_bytes += bytes;
                if aliased_bytes > MAX_ALIASED_BYTES {
                    return refuse("its aliases expand too far");
                }
                (0, bytes)
            }
            _ => continue,
        };
        // The parser gives 0 for a node without an anchor, and no alias names that.
        anchored.insert(anchor, bytes);
        if let Some(parent) = open.last_mut() {
            (parent.bytes, parent.nodes) = (parent.bytes + bytes, parent.nodes + 1);
        }
    }
    Ok(())
}
