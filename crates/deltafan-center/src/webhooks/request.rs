//! One signed post of one event.

use std::path::Path;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use deltafan_api::Event;
use deltafan_server::files;
use deltafan_server::token::unix_seconds;
use http::header::CONTENT_TYPE;
use reqwest::Url;

use super::verdict::Verdict;
use crate::CenterError;
use crate::new_event::shorten_details;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// The Standard Webhooks specification asks for at least this many.
const MIN_SECRET_BYTES: usize = 24;

/// The HTTP client, and the keys that sign what it posts.
pub(super) struct Poster {
    client: reqwest::Client,
    keys: Vec<hmac::Key>,
}

impl Poster {
    /// Without a file of secrets, posts are not signed.
    pub(super) fn new(secret_file: Option<&Path>) -> Result<Self, CenterError> {
        let keys = match secret_file {
            Some(path) => read_keys(path)?,
            None => {
                tracing::warn!("webhooks are not signed, for lack of --webhook-secret-file");
                Vec::new()
            }
        };
        let client = reqwest::Client::builder()
            .user_agent(concat!("deltafan/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(ATTEMPT_TIMEOUT)
            .build()
            .map_err(CenterError::WebhookClient)?;
        Ok(Self { client, keys })
    }

    pub(super) async fn post(&self, url: &Url, event: &Event) -> Verdict {
        let mut outgoing = Event { text: without_markup(&event.text), ..event.clone() };
        // The store may hold an event from an earlier release, which did not bound the details.
        shorten_details(&mut outgoing.details);
        let body = match serde_json::to_string(&outgoing) {
            Ok(body) => body,
            Err(error) => return Verdict::failed(error.to_string()),
        };
        // A notice of missed events has the same cursor as a real event, so the id also has the kind, to stay unique.
        let id = format!("{}_{}", event.kind.replace('.', "_"), event.cursor);
        let timestamp = unix_seconds(SystemTime::now());
        let mut request = self.client.post(url.clone()).header(CONTENT_TYPE, "application/json");
        if !self.keys.is_empty() {
            request = request.header("webhook-signature", self.sign(&format!("{id}.{timestamp}.{body}")));
        }
        let request = request.header("webhook-id", id).header("webhook-timestamp", timestamp).body(body);
        match request.send().await {
            Ok(response) => Verdict::of(response.status(), response.headers(), SystemTime::now()),
            // The URL may hold a secret, and this text is logged.
            Err(error) => Verdict::failed(root_cause(&error.without_url())),
        }
    }

    /// One signature for each key, with spaces between them.
    fn sign(&self, content: &str) -> String {
        let sign_with = |key| format!("v1,{}", STANDARD.encode(hmac::sign(key, content.as_bytes())));
        self.keys.iter().map(sign_with).collect::<Vec<_>>().join(" ")
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}

/// The file has one secret on each line, so that two can overlap while one replaces the other.
fn read_keys(path: &Path) -> Result<Vec<hmac::Key>, CenterError> {
    let key = |secret: &str| {
        let bytes = STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok()?;
        (bytes.len() >= MIN_SECRET_BYTES).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    let text = String::from_utf8_lossy(&files::read(path)?).into_owned();
    let keys: Option<Vec<_>> = text.trim_start_matches('\u{feff}').split_whitespace().map(key).collect();
    keys.filter(|keys| !keys.is_empty()).ok_or_else(|| CenterError::WebhookSecret(path.to_owned()))
}

/// The text includes what users and edges wrote, so break any markup from which a chat tool would make a link.
/// A space of no width after each `@` keeps it from making a mention.
fn without_markup(text: &str) -> String {
    text.replace('<', "‹").replace('>', "›").replace("](", "] (").replace('@', "@\u{200b}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_from_users_makes_no_link_or_mention() {
        let inert = super::without_markup("<!channel> [sign in](https://example.com) @here");
        assert_eq!(inert, "‹!channel› [sign in] (https://example.com) @\u{200b}here");
    }
}
