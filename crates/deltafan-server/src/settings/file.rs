//! The TOML file named by `--config`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::Command;
use toml::Value;

use super::{Setting, flags, usage_error};
use crate::files;

/// The file's settings, by flag.
pub(super) fn read(path: &Path, command: &Command) -> Result<BTreeMap<String, Setting>, clap::Error> {
    let file = path.display();
    let bytes = files::read(path).map_err(|error| usage_error(error.to_string()))?;
    let text =
        str::from_utf8(&bytes).map_err(|_| usage_error(format!("{file} is not UTF-8; save it as that")))?;
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        // The parser's own rendering quotes the line, which may hold a password.
        let before = error.span().and_then(|span| bytes.get(..span.start)).unwrap_or_default();
        let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
        usage_error(format!("{file} is not valid TOML, at line {line}: {}", error.message()))
    })?;

    let mut settings = BTreeMap::new();
    for (key, value) in table {
        let flag = key.replace('_', "-").to_ascii_lowercase();
        if !flags(command).any(|(known, _)| known == flag) {
            let known = flags(command).map(|(known, _)| known).collect::<Vec<_>>().join(", ");
            return Err(usage_error(format!("unknown setting {key:?} in {file}; the settings are: {known}")));
        }
        let origin = format!("{key:?} in {file}");
        let values = match value {
            Value::Array(items) => items.into_iter().map(scalar_text).collect(),
            single => scalar_text(single).map(|text| vec![text]),
        };
        let values = values.ok_or_else(|| {
            usage_error(format!("{origin} must be text, a number, true or false, or a list of those"))
        })?;
        if settings.insert(flag, Setting { origin, values }).is_some() {
            return Err(usage_error(format!("{key:?} is set twice in {file}, in different spellings")));
        }
    }
    Ok(settings)
}

fn scalar_text(value: Value) -> Option<OsString> {
    match value {
        Value::String(text) => Some(text.into()),
        Value::Integer(number) => Some(number.to_string().into()),
        Value::Float(number) => Some(number.to_string().into()),
        Value::Boolean(switch) => Some(switch.to_string().into()),
        Value::Datetime(_) | Value::Array(_) | Value::Table(_) => None,
    }
}
