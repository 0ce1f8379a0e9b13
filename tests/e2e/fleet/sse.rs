//! A reader of server-sent events.

use reqwest::{Method, Response};
use serde_json::Value;

use super::{Http, within};

impl Http {
    /// Opens an event stream, such as `/v1/channels/waf/events?edge=a`, which must answer 200.
    pub(crate) async fn events(&self, path: &str) -> EventStream {
        let response = within(path, self.request(Method::GET, path).send()).await.unwrap();
        assert_eq!(response.status(), 200, "{path}");
        EventStream { response, unread: Vec::new() }
    }
}

/// One block of lines. A heartbeat has none of the fields.
#[derive(Debug, Default)]
pub(crate) struct Event {
    pub(crate) id: Option<String>,
    pub(crate) retry_ms: Option<u64>,
    /// `Null` if the block had no `data:`.
    pub(crate) data: Value,
}

pub(crate) struct EventStream {
    pub(crate) response: Response,
    unread: Vec<u8>,
}

impl EventStream {
    /// The next block, or `None` once the stream has ended.
    pub(crate) async fn block(&mut self) -> Option<Event> {
        let mut event = Event::default();
        loop {
            let line = self.line().await?;
            if line.is_empty() {
                return Some(event);
            }
            let (field, value) = line.split_once(':').unwrap_or((&line, ""));
            let value = value.strip_prefix(' ').unwrap_or(value);
            match field {
                "id" => event.id = Some(value.to_owned()),
                "retry" => event.retry_ms = Some(value.parse().unwrap()),
                "data" => event.data = serde_json::from_str(value).unwrap(),
                "" => {}
                _ => panic!("unexpected line in an event stream: {line:.200}"),
            }
        }
    }

    /// The next event that carries a message.
    pub(crate) async fn next(&mut self) -> Event {
        self.find("an event", |message| !message.is_null()).await
    }

    /// Skips to the next message of this `type`.
    pub(crate) async fn next_of(&mut self, kind: &str) -> Event {
        self.find(kind, |message| message["type"] == kind).await
    }

    async fn find(&mut self, what: &str, wanted: impl Fn(&Value) -> bool) -> Event {
        within(what, async {
            loop {
                let event = self.block().await.expect("the event stream ended");
                if wanted(&event.data) {
                    return event;
                }
            }
        })
        .await
    }

    async fn line(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8(self.unread.drain(..=end).collect()).unwrap();
                return Some(line.trim_end_matches(['\r', '\n']).to_owned());
            }
            self.unread.extend(within("more of the event stream", self.response.chunk()).await.ok()??);
        }
    }
}
