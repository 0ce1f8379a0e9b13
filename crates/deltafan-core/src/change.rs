//! One key set or deleted, and its spellings in JSON and in binary formats.

use base64::{Engine, display::Base64Display, engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error, ser::SerializeMap};

use crate::{Blob, Invalid, Key, Value};

/// Sets a key to a value, or deletes it.
///
/// In JSON it is `{"key":K,"value":"text"}`, `{"key":K,"base64":"…"}` or
/// `{"key":K,"deleted":true}`, and any other field is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change<Held = Bytes> {
    pub key: Key,
    /// `None` deletes the key.
    pub value: Option<Held>,
}

impl<Held: Into<Value>> Change<Held> {
    /// The same change, in the form that could also hold a blob.
    pub fn into_general(self) -> Change<Value> {
        Change { key: self.key, value: self.value.map(Into::into) }
    }
}

impl Change<Value> {
    /// The blob that it sets, if it sets one.
    pub fn blob(&self) -> Option<Blob> {
        self.value.as_ref()?.blob()
    }

    /// The bytes of the key, and of the value unless that is a blob.
    pub fn memory_bytes(&self) -> usize {
        self.key.as_str().len() + self.value.as_ref().and_then(Value::in_memory).map_or(0, Bytes::len)
    }
}

impl Change {
    /// Sets `key` to `value`.
    pub fn put(key: Key, value: impl Into<Bytes>) -> Self {
        Self { key, value: Some(value.into()) }
    }

    /// Deletes `key`.
    pub fn delete(key: Key) -> Self {
        Self { key, value: None }
    }

    /// The bytes of key and value together.
    pub fn size_bytes(&self) -> usize {
        self.key.as_str().len() + self.value.as_ref().map_or(0, Bytes::len)
    }

    /// Serializes `changes`, and uses `base64` even for text if JSON's escapes would make the text longer.
    /// A file of zeros is valid UTF-8, and six times its size as a JSON string.
    pub fn serialize_briefly<S: Serializer>(changes: &[Self], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(changes.iter().map(|change| {
            let bytes = change.value.as_deref().unwrap_or_default();
            let escape_bytes: usize = bytes.iter().map(|byte| escaped_len(*byte) - 1).sum();
            Spelling { change, allows_text: escape_bytes <= bytes.len() / 3 }
        }))
    }

    pub(crate) fn from_json_fields(
        key: Key,
        text: Option<String>,
        base64: Option<String>,
        deleted: bool,
    ) -> Result<Self, Invalid> {
        let value = match (text, base64, deleted) {
            (Some(text), None, false) => Some(text.into_bytes()),
            (None, Some(base64), false) => Some(BASE64.decode(base64).map_err(|error| {
                Invalid::new("change", key.as_str(), &format!("its \"base64\" does not decode: {error}"))
            })?),
            (None, None, true) => None,
            _ => {
                let rule = "give exactly one of \"value\", \"base64\" and \"deleted\":true";
                return Err(Invalid::new("change", key.as_str(), rule));
            }
        };
        Ok(Self { key, value: value.map(|value| value.into_boxed_slice().into()) })
    }
}

/// The bytes that one byte of text takes inside a JSON string, at most.
pub(crate) const fn escaped_len(byte: u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        0..0x20 => 6,
        _ => 1,
    }
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Spelling { change: self, allows_text: true }.serialize(serializer)
    }
}

impl Serialize for Change<Value> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return (&self.key, &self.value).serialize(serializer);
        }
        let value = self.value.as_ref().map(Value::load).transpose().map_err(serde::ser::Error::custom)?;
        Change { key: self.key.clone(), value }.serialize(serializer)
    }
}

/// For binary formats only. JSON has no blobs among its changes.
impl<'de> Deserialize<'de> for Change<Value> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(|(key, value)| Self { key, value })
    }
}

struct Spelling<'a> {
    change: &'a Change,
    allows_text: bool,
}

impl Serialize for Spelling<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Change { key, value } = self.change;
        if !serializer.is_human_readable() {
            return (key, value).serialize(serializer);
        }
        let mut object = serializer.serialize_map(Some(2))?;
        object.serialize_entry("key", key)?;
        match value.as_deref().map(|bytes| (bytes, str::from_utf8(bytes))) {
            None => object.serialize_entry("deleted", &true)?,
            Some((_, Ok(text))) if self.allows_text => object.serialize_entry("value", text)?,
            Some((bytes, _)) => {
                object.serialize_entry("base64", &format_args!("{}", Base64Display::new(bytes, &BASE64)))?;
            }
        }
        object.end()
    }
}

impl<'de> Deserialize<'de> for Change {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a change, such as {\"key\":\"a\",\"value\":\"1\"}")]
        struct Fields {
            key: Key,
            value: Option<String>,
            base64: Option<String>,
            #[serde(default)]
            deleted: bool,
        }

        if !deserializer.is_human_readable() {
            return Deserialize::deserialize(deserializer).map(|(key, value)| Self { key, value });
        }
        let Fields { key, value, base64, deleted } = Fields::deserialize(deserializer)?;
        Self::from_json_fields(key, value, base64, deleted).map_err(D::Error::custom)
    }
}
