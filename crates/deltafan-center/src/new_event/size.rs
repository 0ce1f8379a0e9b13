//! Keeping events small. Each stays under 8 KiB of JSON, even after a webhook has made its text safe for a chat tool,
//! which can make that text four times as long.

use std::io;

use deltafan_core::limits;
use serde::Serialize;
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

/// An event's details, which always fit in [`MAX_DETAILS_BYTES`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Details {
    fields: Map<String, Value>,
    /// The fields take at most this much as JSON, without their braces. Adding one therefore measures only that one.
    size_bound_bytes: usize,
}

impl Details {
    pub(super) fn insert(&mut self, name: &str, mut value: Value) {
        let [most_generous, ..] = ALLOWANCES;
        if most_generous.cut(&mut value) {
            self.insert_whole(SHORTENED, true.into());
        }
        self.insert_whole(name, value);
        if self.size_bound_bytes + "{}".len() > MAX_DETAILS_BYTES {
            shorten_details(&mut self.fields);
            self.size_bound_bytes = json_bytes(&self.fields);
        }
    }

    fn insert_whole(&mut self, name: &str, value: Value) {
        self.size_bound_bytes += json_bytes(&name) + json_bytes(&value) + ":,".len();
        self.fields.insert(name.to_owned(), value);
    }

    pub(super) fn into_fields(self) -> Map<String, Value> {
        self.fields
    }
}

/// The length of the value as JSON.
fn json_bytes(value: &impl Serialize) -> usize {
    let mut counter = ByteCounter(0);
    serde_json::to_writer(&mut counter, value).expect("details are JSON already, and counting cannot fail");
    counter.0
}

/// Counts what is written to it, and keeps none of it.
struct ByteCounter(usize);

impl io::Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Cuts an event's sentence, counting each character as JSON writes it.
pub(super) fn shorten_text(mut text: String) -> String {
    let mut size_bytes = 0;
    for (index, character) in text.char_indices() {
        size_bytes += match character {
            '"' | '\\' => 2,
            '\0'..' ' => r"\u0000".len(),
            _ => character.len_utf8(),
        };
        if size_bytes > MAX_TEXT_BYTES {
            text.truncate(index);
            text.push('…');
            break;
        }
    }
    text
}

/// Cuts texts and lists until the details fit, and adds a detail that says so.
pub(crate) fn shorten_details(details: &mut Map<String, Value>) {
    for allowance in ALLOWANCES {
        if allowance.cut_each(details.values_mut()) {
            details.insert(SHORTENED.to_owned(), true.into());
        }
        if json_bytes(details) <= MAX_DETAILS_BYTES {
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

    use super::*;
    use crate::new_event::NewEvent;

    #[test]
    fn details_are_cut_as_if_all_were_measured_after_each_addition() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut details = Details::default();
            let mut measured_in_full = Map::new();
            for _ in 0..8 {
                let name = rng.choice(["a", "b", "c", "d", "e"]).unwrap();
                let text = rng.choice(["x", "é", "\""]).unwrap().repeat(rng.usize(..1100));
                let value = if rng.u8(..8) == 0 { json!(vec![text; rng.usize(..25)]) } else { json!(text) };
                details.insert(name, value.clone());
                measured_in_full.insert(name.to_owned(), value);
                shorten_details(&mut measured_in_full);
                assert_eq!(details.fields, measured_in_full);
            }
        }
    }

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
