//! A namespace in the forms that Apollo sends it in.

use std::{collections::BTreeMap, fmt::Write};

use deltafan_core::Manifest;
use serde_json::{Value, json};

use crate::{
    http1::{JSON, TEXT},
    texts::{self, Fault},
};

#[derive(Debug)]
pub(super) enum Form {
    /// These fields, with the properties under `configurations`.
    Release(Value),
    /// The properties as one JSON object.
    Json,
    /// The properties as a Java properties file.
    Properties,
    /// The key `content` of a namespace that is a file.
    File,
}

impl Form {
    pub(super) fn content_type(&self) -> &'static str {
        if matches!(self, Self::Release(_) | Self::Json) { JSON } else { TEXT }
    }

    /// Makes the text of the namespace. This may block, since large values are on the disk.
    pub(super) fn render(self, content: &Manifest) -> Result<String, Fault> {
        texts::check_size(content.total_bytes())?;
        let mut properties = BTreeMap::new();
        for (key, value) in content.iter() {
            let text = texts::load(value).map_err(|fault| match fault {
                Fault::Unfit(reason) => {
                    Fault::Unfit(format!("has the key {:.256}, which {reason}", key.as_str()))
                }
                other => other,
            })?;
            properties.insert(key.as_str(), text);
        }
        let text = match self {
            Self::Release(mut fields) => {
                fields["configurations"] = json!(properties);
                fields.to_string()
            }
            Self::Json => json!(properties).to_string(),
            Self::Properties => {
                let line = |(key, value): (&&str, &String)| {
                    format!("{}={}\n", escape(key, Side::Key), escape(value, Side::Value))
                };
                properties.iter().map(line).collect()
            }
            Self::File => properties.remove("content").unwrap_or_default(),
        };
        texts::check_size(text.len() as u64).map(|()| text)
    }
}

/// The side of the `=` on which a text stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Key,
    Value,
}

/// Escapes a text for a Java properties file.
fn escape(text: &str, side: Side) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (place, letter) in text.char_indices() {
        let _ = match letter {
            '\n' => escaped.write_str("\\n"),
            '\r' => escaped.write_str("\\r"),
            '\t' => escaped.write_str("\\t"),
            '\u{c}' => escaped.write_str("\\f"),
            '\\' | '=' | ':' | '#' | '!' => write!(escaped, "\\{letter}"),
            ' ' if side == Side::Key || place == 0 => escaped.write_str("\\ "),
            _ => escaped.write_char(letter),
        };
    }
    escaped
}
