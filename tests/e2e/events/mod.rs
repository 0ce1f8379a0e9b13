//! Events: what is recorded, who reads it, how long it is kept, and its way to webhooks.

mod keeping;
mod reading;
mod recording;
mod refusals;
mod webhooks;

use serde_json::Value;

fn text_of<'a>(events: &'a [Value], field: &str) -> Vec<&'a str> {
    events.iter().map(|event| event[field].as_str().unwrap()).collect()
}
