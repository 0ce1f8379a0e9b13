//! Checking TOML from its parser's events, without building a document.
//!
//! The parser knows the grammar. This adds what a document would have found: numbers and dates that are out of range,
//! and keys that are defined twice. For that it keeps a few bytes for each key, and nothing of any value.

use std::borrow::Cow;
use std::collections::BTreeMap;

use toml::value::Datetime;
use toml_parser::decoder::ScalarKind;
use toml_parser::parser::{Event, EventKind, RecursionGuard, ValidateWhitespace, parse_document};
use toml_parser::{Expected, ParseError, Raw, Source, Span};

use super::syntax::Fault;

/// For arrays and inline tables, and for the parts of one key.
const MAX_DEPTH: u32 = 80;
const ROOT: TableId = 0;

type TableId = u32;
type NameId = u32;

/// What a key stands for, which decides what may still be added to it.
#[derive(Debug, Clone, Copy)]
enum Definition {
    /// Anything after an `=`, an inline table included. Nothing may be added.
    Value,
    /// The `a` of `[a.b]`. It may still get a header of its own.
    Implied(TableId),
    /// The `a` of `a.b = 1`.
    Dotted(TableId),
    /// The `a` of `[a]`.
    Header(TableId),
    /// The `a` of `[[a]]`, with the newest of its tables.
    Array(TableId),
}

/// One part of a dotted key.
#[derive(Debug, Clone, Copy)]
struct Part {
    name: NameId,
    span: Span,
}

#[derive(Default)]
struct Checker<'a> {
    names: BTreeMap<Cow<'a, str>, NameId>,
    definitions: BTreeMap<(TableId, NameId), Definition>,
    last_table: TableId,
    /// The table of the newest header.
    section: TableId,
    /// The inline tables that have not ended.
    inline_tables: Vec<TableId>,
    /// The key that is being read.
    key: Vec<Part>,
}

pub(super) fn check(text: &str) -> Result<(), Fault> {
    let source = Source::new(text);
    let mut checker = Checker::default();
    let mut wrong_meaning = None;
    let mut take = |event: Event| {
        if wrong_meaning.is_none() {
            wrong_meaning = checker.take(&event, source).err();
        }
    };
    let mut wrong_grammar: Option<ParseError> = None;
    let mut with_whitespace = ValidateWhitespace::new(&mut take, source);
    let mut receiver = RecursionGuard::new(&mut with_whitespace, MAX_DEPTH);
    parse_document(&source.lex().into_vec(), &mut receiver, &mut wrong_grammar);
    match wrong_grammar.or(wrong_meaning) {
        Some(error) => Err(Fault::at(text, error.unexpected().map_or(0, |it| it.start()), &describe(&error))),
        None => Ok(()),
    }
}

impl<'a> Checker<'a> {
    fn take(&mut self, event: &Event, source: Source<'a>) -> Result<(), ParseError> {
        match (event.kind(), source.get(event)) {
            (EventKind::SimpleKey, Some(raw)) => self.read_part(raw, event.span())?,
            (EventKind::Scalar, Some(raw)) => check_scalar(raw, event.span())?,
            (EventKind::KeyValSep, _) => self.define_value()?,
            (kind @ (EventKind::StdTableClose | EventKind::ArrayTableClose), _) => {
                self.begin_section(kind)?
            }
            (EventKind::InlineTableOpen, _) => {
                let table = self.new_table();
                self.inline_tables.push(table);
            }
            (EventKind::InlineTableClose, _) => _ = self.inline_tables.pop(),
            _ => {}
        }
        Ok(())
    }

    fn read_part(&mut self, raw: Raw<'a>, span: Span) -> Result<(), ParseError> {
        let mut text = Cow::Borrowed("");
        let mut error: Option<ParseError> = None;
        raw.decode_key(&mut text, &mut error);
        if let Some(error) = error {
            return Err(error);
        }
        if self.key.len() == MAX_DEPTH as usize {
            return Err(ParseError::new("the key has too many parts").with_unexpected(span));
        }
        let unused = self.names.len() as NameId;
        let name = *self.names.entry(text).or_insert(unused);
        self.key.push(Part { name, span });
        Ok(())
    }

    /// Takes the key before an `=`.
    fn define_value(&mut self) -> Result<(), ParseError> {
        let key = std::mem::take(&mut self.key);
        let Some((last, parents)) = key.split_last() else { return Ok(()) };
        let mut table = self.inline_tables.last().copied().unwrap_or(self.section);
        let mut is_in_array = false;
        for part in parents {
            let place = (table, part.name);
            let known = self.definitions.get(&place).copied();
            is_in_array = matches!(known, Some(Definition::Array(_)));
            table = match known {
                None => self.new_table(),
                Some(Definition::Implied(id) | Definition::Dotted(id) | Definition::Array(id)) => id,
                Some(Definition::Header(_) | Definition::Value) => return Err(duplicate(part)),
            };
            if !is_in_array {
                self.definitions.insert(place, Definition::Dotted(table));
            }
        }
        if is_in_array || self.definitions.insert((table, last.name), Definition::Value).is_some() {
            return Err(duplicate(last));
        }
        Ok(())
    }

    /// Takes the key of a header, which `close` has ended.
    fn begin_section(&mut self, close: EventKind) -> Result<(), ParseError> {
        let key = std::mem::take(&mut self.key);
        let Some((last, parents)) = key.split_last() else { return Ok(()) };
        let mut table = ROOT;
        for part in parents {
            let place = (table, part.name);
            table = match self.definitions.get(&place).copied() {
                None => {
                    let id = self.new_table();
                    self.definitions.insert(place, Definition::Implied(id));
                    id
                }
                Some(Definition::Value) => return Err(duplicate(part)),
                Some(
                    Definition::Implied(id)
                    | Definition::Dotted(id)
                    | Definition::Header(id)
                    | Definition::Array(id),
                ) => id,
            };
        }
        let place = (table, last.name);
        let is_array = close == EventKind::ArrayTableClose;
        self.section = match self.definitions.get(&place).copied() {
            None => self.new_table(),
            Some(Definition::Array(_)) if is_array => self.new_table(),
            Some(Definition::Implied(id)) if !is_array => id,
            Some(_) => return Err(duplicate(last)),
        };
        let definition =
            if is_array { Definition::Array(self.section) } else { Definition::Header(self.section) };
        self.definitions.insert(place, definition);
        Ok(())
    }

    fn new_table(&mut self) -> TableId {
        self.last_table += 1;
        self.last_table
    }
}

fn duplicate(part: &Part) -> ParseError {
    ParseError::new("duplicate key").with_unexpected(part.span)
}

fn check_scalar(raw: Raw<'_>, span: Span) -> Result<(), ParseError> {
    let mut text = Cow::Borrowed("");
    let mut error: Option<ParseError> = None;
    let kind = raw.decode_scalar(&mut text, &mut error);
    if let Some(error) = error {
        return Err(error);
    }
    let cause = match kind {
        ScalarKind::String | ScalarKind::Boolean(_) => None,
        ScalarKind::DateTime => text.parse::<Datetime>().err().map(|error| error.to_string()),
        ScalarKind::Integer(radix) => {
            i64::from_str_radix(&text, radix.value()).err().map(|error| format!("a bad integer: {error}"))
        }
        ScalarKind::Float => match text.parse::<f64>() {
            Ok(number) if !number.is_infinite() || text.contains("inf") => None,
            Ok(_) => Some("the number is too large".to_owned()),
            Err(error) => Some(error.to_string()),
        },
    };
    cause.map_or(Ok(()), |cause| Err(ParseError::new(cause).with_unexpected(span)))
}

fn describe(error: &ParseError) -> String {
    let mut expected = Vec::new();
    for choice in error.expected().unwrap_or_default() {
        match choice {
            Expected::Literal(text) => expected.push(format!("{text:?}")),
            Expected::Description(text) => expected.push((*text).to_owned()),
            _ => {}
        }
    }
    if expected.is_empty() {
        return error.description().to_owned();
    }
    format!("{}, expected {}", error.description(), expected.join(" or "))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    const SCALARS: &[&str] = &[
        "1",
        "-0",
        "0x7f",
        "1_000",
        "9223372036854775807",
        "9223372036854775808",
        "01",
        "1.5",
        "1e999",
        "-inf",
        "nan",
        "true",
        "'text'",
        r#""\u00e9""#,
        r#""\q""#,
        "2020-02-29",
        "2021-02-29",
        "2020-01-01 10:00:00Z",
        "25:00:00",
    ];
    const STRAY: &[&str] = &["[", "]", "{", "}", ".", ",", "=", "\n", "\r", "#", "\"", " ", "\u{1}"];

    fn key(random: &mut Rng) -> String {
        let parts = (0..random.usize(1..=3)).map(|_| *random.choice(&["a", "b", "\"a\""]).unwrap());
        parts.collect::<Vec<_>>().join(".")
    }

    fn value(random: &mut Rng) -> String {
        let items = 0..random.usize(..3);
        match random.u8(..8) {
            0 => format!("[{}]", items.map(|_| value(random)).collect::<Vec<_>>().join(", ")),
            1 | 2 => format!("{{{}}}", items.map(|_| pair(random)).collect::<Vec<_>>().join(", ")),
            3 => (*random.choice(SCALARS).unwrap()).to_owned(),
            _ => "1".to_owned(),
        }
    }

    fn pair(random: &mut Rng) -> String {
        format!("{} = {}", key(random), value(random))
    }

    fn document(random: &mut Rng) -> String {
        let mut text = String::new();
        for _ in 0..random.usize(1..=6) {
            text += &match random.u8(..4) {
                0 => format!("[{}]\n", key(random)),
                1 => format!("[[{}]]\n", key(random)),
                _ => pair(random) + "\n",
            };
        }
        if random.u8(..5) == 0 {
            text.insert_str(random.usize(..=text.len()), random.choice(STRAY).unwrap());
        }
        text
    }

    #[test]
    fn a_text_passes_exactly_if_the_toml_library_can_make_a_document_of_it() {
        let mut random = Rng::with_seed(1);
        let long_keys = (78..84).map(|parts| format!("{}a = 1", "a.".repeat(parts)));
        let mut passed = 0;
        for text in (0..20_000).map(|_| document(&mut random)).chain(long_keys) {
            let is_valid = text.parse::<toml::Table>().is_ok();
            assert_eq!(super::check(&text).is_ok(), is_valid, "{text}");
            passed += usize::from(is_valid);
        }
        assert!((4000..16_000).contains(&passed), "{passed} passed, so one side is hardly tested");
    }
}
