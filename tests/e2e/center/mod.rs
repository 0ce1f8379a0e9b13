//! The center as its callers see it: the API, who may use it, its limits, and its life as a process.

mod access;
mod clients;
mod growth;
mod idempotency;
mod input;
mod key_rotation;
mod limits;
mod openapi;
mod process;
mod publishing;
mod quotas;
mod raw;
mod standby;
mod status;
mod tokens;

use serde_json::{Value, json};

use crate::fleet::Fleet;

const VERSIONS: &str = "/v1/channels/waf/versions";

/// The body of a publish that sets these keys.
fn setting(pairs: &[(&str, &str)]) -> Value {
    json!({"changes": pairs.iter().map(|(key, value)| json!({"key": key, "value": value})).collect::<Value>()})
}

/// `body` with one more field.
fn with(mut body: Value, field: &str, value: impl Into<Value>) -> Value {
    body[field] = value.into();
    body
}

async fn newest_version(fleet: &Fleet) -> u64 {
    fleet.api().get("/v1/channels/waf").await.expect(200).json()["version"].as_u64().unwrap()
}

/// Makes a token through the API, and returns its id and its text.
async fn issue(fleet: &Fleet, request: Value) -> (String, String) {
    let issued = fleet.api().post("/v1/tokens", &request).await.expect(201).json();
    (issued["id"].as_str().unwrap().to_owned(), issued["token"].as_str().unwrap().to_owned())
}
