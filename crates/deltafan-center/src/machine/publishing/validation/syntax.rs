//! The formats that a channel can validate, and where a value breaks its format.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

#[derive(Debug, Clone, Copy)]
pub(super) enum Format {
    Json,
    Yaml,
    Toml,
}

/// Lines and columns count from 1, and columns are in characters.
#[derive(Debug)]
pub(super) struct Fault {
    pub(super) line: usize,
    pub(super) column: usize,
    pub(super) cause: String,
}

impl Fault {
    pub(super) fn at(text: &str, offset: usize, cause: &str) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let column = before.chars().rev().take_while(|it| *it != '\n').count() + 1;
        Self { line: before.matches('\n').count() + 1, column, cause: cause.to_owned() }
    }
}

impl Format {
    pub(super) fn of(key: &str) -> Option<Self> {
        match key.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
            "json" => Some(Self::Json),
            "yaml" | "yml" => Some(Self::Yaml),
            "toml" => Some(Self::Toml),
            _ => None,
        }
    }

    /// A check of YAML or TOML remembers keys and tokens, which can take 50 times a value's size in memory.
    pub(super) fn max_bytes(self) -> u64 {
        match self {
            Self::Json => 64 << 20,
            Self::Yaml | Self::Toml => 4 << 20,
        }
    }

    pub(super) fn check(self, value: &[u8]) -> Result<(), Fault> {
        let value = value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value);
        let text = str::from_utf8(value).map_err(|error| {
            let valid = String::from_utf8_lossy(&value[..error.valid_up_to()]);
            Fault::at(&valid, valid.len(), "it is not UTF-8; save it in that encoding")
        })?;
        match self {
            Self::Json => check_json(text),
            Self::Yaml => super::yaml::check(text),
            Self::Toml => super::toml::check(text),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Json => "JSON",
            Self::Yaml => "YAML",
            Self::Toml => "TOML",
        })
    }
}

fn check_json(text: &str) -> Result<(), Fault> {
    let Err(error) = serde_json::from_str::<AnyJson>(text) else { return Ok(()) };
    let line_start: usize =
        text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    Err(Fault::at(text, line_start + error.column().saturating_sub(1), cause))
}

/// Keeps nothing. Unlike serde's `IgnoredAny`, it has the parser check escapes and bound the nesting.
struct AnyJson;

impl<'de> Deserialize<'de> for AnyJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for AnyJson {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        while entries.next_entry::<Self, Self>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(key: &str, value: impl AsRef<[u8]>) -> Option<Fault> {
        Format::of(key).unwrap().check(value.as_ref()).err()
    }

    #[test]
    fn files_pass_as_people_save_them() {
        for (key, text) in [
            ("a.JSON", "{\n  \"é\": [1, -2, 1e30, 123456789012345678901234567890, null, true]\n}\n"),
            ("a.yaml", "# nothing\n"),
            (
                "a.yml",
                "---\nbase: &b {x: 1}\nuse:\n  <<: *b\n  1: !Ref a\n  '1': |\n    text\n...\n---\nbase: 2\n",
            ),
            ("a.yml", "- {a: a, b: a}\n- {a: [a, a], b: {a: 1}}\n"),
            ("a.toml", "# é\n[a]\nb = \"\"\"\nc\"\"\"\nat = 2020-01-01\n"),
        ] {
            for saved in [text, &text.replace('\n', "\r\n"), &format!("\u{feff}{text}"), text.trim_end()] {
                assert!(fault(key, saved).is_none(), "{saved:?}: {:?}", fault(key, saved));
            }
        }
    }

    #[test]
    fn a_fault_has_the_line_and_column_that_an_editor_shows() {
        for (key, text, place) in [
            ("a.json", "", (1, 1)),
            ("a.json", "\u{feff}{\"é\": x}", (1, 7)),
            ("a.json", "{}\r\n{}", (2, 1)),
            ("a.yaml", "a: 1\r\n---\r\né: b: c\r\n", (3, 5)),
            ("a.yaml", "a: [1]\nb: 2\na: 3\n", (3, 1)),
            ("a.yaml", "a: 1\n\0b: [", (2, 1)),
            ("a.yaml", "a: &x [*x]\n", (1, 8)),
            ("a.yaml", "a: &x 1\n---\nb: *x\n", (3, 4)),
            ("a.toml", "a = 1\r\na = 2\r\n", (2, 1)),
        ] {
            assert_eq!(fault(key, text).map(|it| (it.line, it.column)), Some(place), "{text:?}");
        }
        assert!(fault("a.json", b"\xff\xfe{\0}\0").unwrap().cause.contains("UTF-8"));
    }

    #[test]
    fn nesting_and_aliases_are_bounded() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        for (key, start) in [("a.json", ""), ("a.yaml", ""), ("a.toml", "a = ")] {
            assert!(fault(key, format!("{start}{}", nested(64))).is_none(), "{key}");
            for depth in [200, 100_000] {
                assert!(fault(key, format!("{start}{}", nested(depth))).is_some(), "{key}");
            }
        }
        assert!(fault("a.yaml", "- ".repeat(100_000)).is_some());
        let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(10));
        let levels = |count| (1..count).fold("l0: &l0 x\n".to_owned(), |text, n| text + &level(n));
        assert!(fault("a.yaml", levels(5)).is_none());
        assert!(fault("a.yaml", levels(30)).unwrap().cause.contains("aliases"));
    }
}
