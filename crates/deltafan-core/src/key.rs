//! The name of a value within a channel.

use crate::{Invalid, limits::KEY_CEILING_BYTES, name::checked_text};

checked_text!(
    /// Non-empty UTF-8 without control characters. The center sets the limit on its length.
    Key,
    |text| {
        let broken_rule = if text.is_empty() {
            "it is empty"
        } else if text.len() > KEY_CEILING_BYTES {
            "it is longer than 32 KiB"
        } else if text.chars().any(char::is_control) {
            "it holds a control character"
        } else {
            return Ok(());
        };
        Err(Invalid::new("key", text, broken_rule))
    }
);
