//! Keeping events small. As JSON, none has 8 KiB, even with a text that has grown fourfold for a chat tool.

use deltafan_core::limits;
use serde_json::{Map, Value};

const MAX_TEXT_BYTES: usize = 1024;
const MAX_DETAILS_BYTES: usize = 3072;
/// The detail which says that other details were cut.
const SHORTENED: &str = "shortened";

/// How long each text and each list in the details may be.
#[derive(Clone, Copy)]
struct Allowance {
    text_bytes: usize,
    items: usize,
}

/// The first of these under which the details fit is used. The last leaves only numbers and the like.
const ALLOWANCES: [Allowance; 5] = [
    Allowance { text_bytes: 1024, items: 20 },
    Allowance { text_bytes: 256, items: 20 },
    Allowance { text_bytes: 256, items: 8 },
    Allowance { text_bytes: 64, items: 4 },
    Allowance { text_bytes: 0, items: 0 },
];

/// Cuts an event's sentence, counting each character as JSON writes it.
pub(super) fn shorten_text(mut text: String) -> String {
    let mut size_bytes = 0;
    let first_too_many = text.char_indices().find(|(_, character)| {
        size_bytes += match character {
            '"' | '\\' => 2,
            '\0'..' ' => r"\u0000".len(),
            _ => character.len_utf8(),
        };
        size_bytes > MAX_TEXT_BYTES
    });
    if let Some((end, _)) = first_too_many {
        text.truncate(end);
        text.push('…');
    }
    text
}

pub(crate) fn shorten_details(details: &mut Map<String, Value>) {
    for allowance in ALLOWANCES {
        if allowance.cut_each(details.values_mut()) {
            details.insert(SHORTENED.to_owned(), true.into());
        }
        if serde_json::to_vec(details).is_ok_and(|json| json.len() <= MAX_DETAILS_BYTES) {
            return;
        }
    }
}

impl Allowance {
    /// Returns whether anything was cut.
    fn cut_each<'a>(self, values: impl Iterator<Item = &'a mut Value>) -> bool {
        let mut was_cut = false;
        for value in values {
            was_cut |= self.cut(value);
        }
        was_cut
    }

    fn cut(self, value: &mut Value) -> bool {
        match value {
            Value::String(text) if text.len() > self.text_bytes => {
                *text = format!("{}…", limits::cut(text, self.text_bytes));
                true
            }
            Value::Array(items) => {
                let is_long = items.len() > self.items;
                items.truncate(self.items);
                self.cut_each(items.iter_mut()) || is_long
            }
            Value::Object(fields) => {
                let is_long = fields.len() > self.items;
                *fields = std::mem::take(fields).into_iter().take(self.items).collect();
                self.cut_each(fields.values_mut()) || is_long
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::json;

    use crate::new_event::NewEvent;

    #[test]
    fn an_event_is_small_whatever_it_quotes_and_says_that_it_was_cut() {
        for character in ["x", "é", "\u{1}", "\""] {
            let long = character.repeat(5000);
            let reasons = vec![json!({"reason": long, "count": 3}); 50];
            let event = NewEvent::new("rollout.rolled_back", &long).with("reasons", reasons).with("wave", 1);
            let event = event.with("reason", &long).happened(UNIX_EPOCH.into());
            assert!(json!(event).to_string().len() < 4500, "{character:?}");
            assert_eq!(event.details["shortened"], true);
            assert_eq!(event.details["wave"], 1);
            assert_eq!(event.details["reasons"][0]["count"], 3);
        }
    }
}
