//! What the messages of one gRPC connection mean.
//!
//! Some clients list their new MD5 after a read, and others say nothing. Those are sent a *check* behind the
//! response, on the same connection, and their reply to it shows that the response has arrived.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use bytes::Bytes;
use deltafan_core::{Labels, ValueHash, limits::cut};
use deltafan_server::HttpError;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    Listed, Reading,
    frames::{Payload, encode},
    login::Credential,
};
use crate::{
    edge::{Item, Lacking, Receipt},
    edge_table::{Handle, Listener},
    peer::Peer,
    refusal::{malformed, unavailable, unfit, unsupported},
    texts::{self, Name},
    view::View,
    who::Who,
};

/// How long a check waits. A client that lists its MD5 by itself does so within this time, and then needs none.
const CHECK_DELAY: Duration = Duration::from_millis(250);
/// A client that still lacks something is told again after this, since it may have missed the first notice in a race.
const REPEAT_AFTER: Duration = Duration::from_secs(3);
/// How long a call waits for the client's introduction, which comes on the stream.
const INTRODUCTION_PATIENCE: Duration = Duration::from_secs(1);
const MAX_REQUEST_ID_BYTES: usize = 64;
const CONFIG_NOT_FOUND: i32 = 300;
/// This code stands for HTTP's 400. To Nacos's clients, a plain 400 means that a write is under way.
const INVALID_PARAMETER: i32 = -400;
/// Labels that every client has, and that say nothing of the instance.
const IGNORED_LABELS: [&str; 4] = ["source", "module", "taskId", "ClientVersion"];

/// The JSON of any message from a client. Each kind of message has only some of these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Message<'a> {
    #[serde(borrow)]
    request_id: Option<Cow<'a, str>>,
    tenant: Option<Cow<'a, str>>,
    group: Option<Cow<'a, str>>,
    data_id: Option<Cow<'a, str>>,
    listen: Option<bool>,
    config_listen_contexts: Option<Vec<Config>>,
    labels: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    tenant: Option<String>,
    group: Option<String>,
    data_id: Option<String>,
    md5: Option<String>,
}

fn text(field: &Option<impl AsRef<str>>) -> &str {
    field.as_ref().map_or("", AsRef::as_ref)
}

/// A response to a read that the client has not yet confirmed.
pub(super) struct Sent {
    item: Item,
    view: View,
    /// The number of the first check that was sent behind it.
    check: Option<u64>,
}

/// What a successful response holds besides the fields that all have.
#[derive(Default)]
struct Success {
    /// JSON fields, each with a comma before it.
    fields: String,
    /// The value of the last field, if that is sent as a piece of its own. A configuration's content is, so that
    /// it need not be copied for each client.
    last_value: Option<Bytes>,
}

impl Success {
    fn with(fields: String) -> Self {
        Self { fields, last_value: None }
    }

    /// The pieces of the response's frame.
    fn encode(self, kind: &str, id: &str) -> Vec<Bytes> {
        let Self { fields, last_value } = self;
        let head =
            format!(r#"{{"resultCode":200,"errorCode":0,"success":true,"requestId":{}{fields}"#, json!(id));
        match last_value {
            None => vec![encode(kind, &(head + "}"), 0)],
            Some(value) => vec![encode(kind, &head, value.len() + 1), value, Bytes::from_static(b"}")],
        }
    }
}

/// The sender of a request, kept so that its next request with the same access token needs no new check.
struct Caller {
    access_token_hash: ValueHash,
    who: Who,
}

/// What the connection listens to, and as whom.
struct Listening {
    listener: Listener,
    who: Who,
}

/// What is due on the client's stream.
struct Due {
    frames: Vec<Bytes>,
    /// When more may be due, even if nothing happens meanwhile.
    next_at: Option<Instant>,
}

#[derive(Default)]
struct State {
    /// `None` until the client has introduced itself.
    labels: Option<Result<Labels, Box<HttpError>>>,
    last_caller: Option<Caller>,
    listening: Option<Listening>,
    /// The client calls the default namespace by its name, and expects the same in notices.
    names_public: bool,
    /// The connection must end.
    is_over: bool,
    sent: Vec<Sent>,
    /// After its last read the client listed the new MD5 by itself, so a check would most likely be wasted.
    lists_unasked: bool,
    /// When to send a check behind the responses in `sent`.
    check_at: Option<Instant>,
    /// When to tell the client again of what it lacks.
    repeat_at: Option<Instant>,
    /// How many requests the stream has carried to the client. Each has its number as its id.
    pushes: u64,
}

pub(super) struct Session<'a> {
    peer: &'a Peer<'a>,
    state: Mutex<State>,
    heard_at: Mutex<Instant>,
    /// Wakes the stream when the state has changed.
    state_changed: Notify,
    /// Wakes the calls that wait for the client's labels.
    introduced: Notify,
}

impl<'a> Session<'a> {
    pub(super) fn new(peer: &'a Peer<'a>) -> Self {
        Self {
            peer,
            state: Mutex::default(),
            heard_at: Mutex::new(Instant::now()),
            state_changed: Notify::new(),
            introduced: Notify::new(),
        }
    }

    pub(super) fn peer(&self) -> &Peer<'a> {
        self.peer
    }

    pub(super) fn heard_at(&self) -> Instant {
        *self.heard_at.lock()
    }

    /// The pieces of the frame that replies to a call. A read also fills `sent`, for [`Self::check_behind`].
    pub(super) async fn respond(
        &self,
        frame: Result<Vec<u8>, HttpError>,
        sent: &mut Option<Sent>,
    ) -> Vec<Bytes> {
        *self.heard_at.lock() = Instant::now();
        let request = frame.as_deref().map_err(Clone::clone).and_then(Payload::decode).and_then(|payload| {
            Ok((serde_json::from_slice::<Message>(payload.json).map_err(malformed)?, payload))
        });
        let (message, payload) = match request {
            Ok(request) => request,
            Err(refusal) => return self.refuse("ErrorResponse", "", &refusal),
        };
        let id = cut(text(&message.request_id), MAX_REQUEST_ID_BYTES);
        // A client shows the error in a response of the type that it expects, and retries after any other.
        let (kind, result) = match payload.kind {
            "ServerCheckRequest" => {
                let fields = format!(r#","connectionId":"{:x}""#, fastrand::u64(..));
                match self.peer.admit(None) {
                    Ok(_) => ("ServerCheckResponse", Ok(Success::with(fields))),
                    Err(refusal) => ("ErrorResponse", Err(refusal)),
                }
            }
            "HealthCheckRequest" => {
                ("HealthCheckResponse", self.peer.admit(None).map(|_| Success::default()))
            }
            "ConfigQueryRequest" => match self.query(&payload, &message, sent).await.transpose() {
                Some(result) => ("ConfigQueryResponse", result),
                None => return failure("ConfigQueryResponse", id, CONFIG_NOT_FOUND, "config data not exist"),
            },
            "ConfigBatchListenRequest" => {
                ("ConfigChangeBatchListenResponse", self.listen(&payload, &message).await)
            }
            other => {
                let kind = match other {
                    "ConfigPublishRequest" => "ConfigPublishResponse",
                    "ConfigRemoveRequest" => "ConfigRemoveResponse",
                    _ => "ErrorResponse",
                };
                (kind, Err(unsupported(super::UNSUPPORTED)))
            }
        };
        match result {
            Ok(success) => success.encode(kind, id),
            Err(refusal) => self.refuse(kind, id, &refusal),
        }
    }

    fn refuse(&self, kind: &str, id: &str, refusal: &HttpError) -> Vec<Bytes> {
        self.peer.gateways.relay.count_refusal(refusal);
        let code = match refusal.status.as_u16() {
            400 => INVALID_PARAMETER,
            // Nacos's clients do not understand a 401.
            401 => 403,
            status => status.into(),
        };
        failure(kind, id, code, &refusal.message)
    }

    async fn identify(&self, payload: &Payload<'_>) -> Result<Who, HttpError> {
        // The client does not wait for its introduction to arrive before it calls.
        let introduced = self.introduced.notified();
        if self.state.lock().labels.is_none() {
            let _ = Box::pin(tokio::time::timeout(INTRODUCTION_PATIENCE, introduced)).await;
        }
        let mut state = self.state.lock();
        let access_token_hash = ValueHash::of(payload.access_token);
        if let Some(caller) = &state.last_caller
            && caller.access_token_hash == access_token_hash
        {
            return Ok(caller.who.clone());
        }
        let missing = || unavailable("the connection has no stream yet; try again");
        let labels =
            state.labels.as_ref().ok_or_else(missing)?.as_ref().map_err(|refusal| (**refusal).clone())?;
        let credential = Credential { access_token: payload.access_token, ..Credential::default() };
        let who = credential.identify(self.peer.address, labels.iter(), self.peer)?;
        state.last_caller = Some(Caller { access_token_hash, who: who.clone() });
        Ok(who)
    }

    /// Reads one configuration. `None` means that there is no such configuration.
    async fn query(
        &self,
        payload: &Payload<'_>,
        message: &Message<'_>,
        sent: &mut Option<Sent>,
    ) -> Result<Option<Success>, HttpError> {
        let who = self.identify(payload).await?;
        let item = super::item(text(&message.tenant), text(&message.group), text(&message.data_id))?;
        let Reading { view, text: found } = super::read(&item, &who, self.peer).await?;
        let mut response = None;
        if let Some((found, (_, hash))) = found.zip(super::value(&item, &view)) {
            let bytes = found.bytes.clone();
            let quote = move || {
                let quoted = json!(String::from_utf8_lossy(&bytes)).to_string();
                texts::check_size(quoted.len() as u64).map(|()| quoted)
            };
            let quoted = self.peer.gateways.texts.get(Name::Quoted(hash), quote).await?;
            let quoted = quoted.map_err(|reason| {
                let reason = format!("as JSON, {} {reason}, so Nacos cannot carry it", super::data_id(&item));
                if let Some(edge) = self.edge() {
                    edge.note(&item, &view, Receipt::Unfit(reason.as_str().into()));
                }
                unfit(reason)
            })?;
            let md5 = &found.md5;
            let kind = super::config_type(&item);
            let fields = format!(r#","md5":"{md5}","contentType":"{kind}","lastModified":0,"content":"#);
            response = Some(Success { fields, last_value: Some(quoted.bytes.clone()) });
        }
        *sent = Some(Sent { item, view, check: None });
        Ok(response)
    }

    /// Plans a check behind a response that has gone out, if the client listens to that configuration and lacked it.
    pub(super) fn check_behind(&self, sent: Sent) {
        let mut state = self.state.lock();
        state.sent.retain(|earlier| earlier.item != sent.item);
        if state.listening.as_ref().is_some_and(|listening| listening.listener.handle().lacks(&sent.item)) {
            state.sent.reserve_exact(1);
            state.sent.push(sent);
            let now = Instant::now();
            let delay = if state.lists_unasked { REPEAT_AFTER / 2 } else { CHECK_DELAY };
            state.check_at.get_or_insert(now + delay);
            state.repeat_at = Some(now + REPEAT_AFTER);
            self.state_changed.notify_one();
        }
    }

    fn edge(&self) -> Option<Handle> {
        self.state.lock().listening.as_ref().map(|listening| listening.listener.handle().clone())
    }

    /// Starts or stops listening to configurations. The response lists those that the client must read again.
    async fn listen(&self, payload: &Payload<'_>, message: &Message<'_>) -> Result<Success, HttpError> {
        let who = self.identify(payload).await?;
        let configs = message.config_listen_contexts.as_deref().unwrap_or_default();
        super::check_count(configs.len())?;
        let list = |config: &Config| {
            let item = super::item(text(&config.tenant), text(&config.group), text(&config.data_id))?;
            Ok(Listed { item, md5: super::md5(text(&config.md5)) })
        };
        let listed = configs.iter().map(list).collect::<Result<Vec<_>, HttpError>>()?;
        let mut changed = Vec::new();
        if message.listen == Some(false) {
            self.unwatch(&listed);
        } else if !listed.is_empty() {
            super::authorize(&listed, &who, self.peer)?;
            let edge = self.watch(&listed, configs, who.clone())?;
            let changes = super::changes(&listed, &who, &edge, self.peer).await;
            // The stream must look again, because it repeats its notice of what the client goes on lacking.
            self.state_changed.notify_one();
            changed = changes?;
        }
        let name = |config: &Config| names(text(&config.tenant), text(&config.group), text(&config.data_id));
        let changed: Vec<_> =
            changed.into_iter().map(|place| format!("{{{}}}", name(&configs[place]))).collect();
        Ok(Success::with(format!(r#","changedConfigs":[{}]"#, changed.join(","))))
    }

    /// Adds `listed` to what the connection listens to. `configs` are the same, as the client has named them.
    fn watch(&self, listed: &[Listed], configs: &[Config], who: Who) -> Result<Handle, HttpError> {
        let state = &mut *self.state.lock();
        if state.listening.as_ref().is_some_and(|listening| listening.who.edge != who.edge) {
            state.is_over = true;
            self.state_changed.notify_one();
            return Err(unavailable("the client has logged in again, and must connect again"));
        }
        let edges = &self.peer.gateways.edges;
        let Listening { listener, .. } =
            state.listening.get_or_insert_with(|| Listening { listener: edges.listen(&who), who });
        let watched =
            listener.watch(listed.iter().map(|listed| &listed.item)).map(|()| listener.handle().clone());
        state.listening.take_if(|listening| listening.listener.items().is_empty());
        state.names_public |= configs.iter().any(|config| text(&config.tenant) == super::PUBLIC);
        self.state_changed.notify_one();
        state.lists_unasked |= !state.sent.is_empty();
        // A client that is at work on a change need not be told again.
        state.repeat_at = None;
        // The MD5 that the client now lists tells more than a check of what it was sent.
        state.sent.retain(|sent| listed.iter().all(|listed| listed.item != sent.item));
        watched
    }

    fn unwatch(&self, listed: &[Listed]) {
        let mut state = self.state.lock();
        if let Some(Listening { listener, .. }) = &mut state.listening {
            listener.unwatch(listed.iter().map(|listed| &listed.item));
        }
        state.listening.take_if(|listening| listening.listener.items().is_empty());
        state.sent.retain(|sent| listed.iter().all(|listed| listed.item != sent.item));
    }

    /// Takes a message from the client's stream.
    pub(super) fn hear(&self, payload: &Payload) {
        *self.heard_at.lock() = Instant::now();
        // The only other message is the reply to a notice of a change, which says nothing of what the client has.
        if !matches!(payload.kind, "ConnectionSetupRequest" | "ClientDetectionResponse") {
            return;
        }
        let message: Message = serde_json::from_slice(payload.json).unwrap_or_default();
        let state = &mut *self.state.lock();
        if payload.kind == "ConnectionSetupRequest" {
            let labels =
                message.labels.iter().flatten().filter(|(name, _)| !IGNORED_LABELS.contains(&name.as_str()));
            let labels = labels.map(|(name, value)| match name.as_str() {
                "AppName" | "Client-AppName" => ("app", text(value)),
                "Vipserver-Tag" => ("tag", text(value)),
                // Clients put this before the labels that their users give them.
                name => (name.strip_prefix("app_").unwrap_or(name), text(value)),
            });
            let labels = [("ip", payload.client_ip)].into_iter().chain(labels);
            state.labels.get_or_insert_with(|| self.peer.labels(labels).map_err(Box::new));
            self.introduced.notify_waiters();
        } else if let Ok(replied) = text(&message.request_id).parse()
            && let Some(Listening { listener, .. }) = &state.listening
        {
            // The client has replied to a check, so every response that went out before that check has arrived.
            for sent in state.sent.extract_if(.., |sent| sent.check.is_some_and(|check| check <= replied)) {
                listener.handle().note(&sent.item, &sent.view, Receipt::Has);
                state.lists_unasked = false;
            }
        }
    }

    /// The next frames for the client's stream. `None` means that the connection must end.
    ///
    /// This misses no change, even between two calls, since it starts by looking at what the client lacks.
    pub(super) async fn next_pushes(&self) -> Option<Vec<Bytes>> {
        loop {
            let edge = self.edge();
            let changed = edge.as_ref().map(Handle::changed);
            let Due { frames, next_at } = self.state.lock().advance(Instant::now(), self.peer)?;
            if !frames.is_empty() {
                return Some(frames);
            }
            let changed = futures_util::future::OptionFuture::from(changed);
            tokio::select! {
                Some(()) = changed => {}
                () = self.state_changed.notified() => {}
                () = sleep_until(next_at.unwrap_or_else(Instant::now)), if next_at.is_some() => {}
            }
        }
    }
}

impl State {
    /// Takes what is due on the stream. `None` means that the connection must end.
    fn advance(&mut self, now: Instant, peer: &Peer) -> Option<Due> {
        let mut frames = Vec::new();
        let Some(Listening { listener, who }) = &mut self.listening else {
            return Some(Due { frames, next_at: None });
        };
        if listener.handle().check().is_err() || self.is_over {
            return None;
        }
        let mut push = |kind, fields: String| {
            self.pushes += 1;
            let json = format!(r#"{{"requestId":"{}","headers":{{}},{fields}}}"#, self.pushes);
            frames.push(encode(kind, &json, 0));
            self.pushes
        };
        if self.sent.is_empty() {
            self.check_at = None;
        }
        if self.check_at.take_if(|at| *at <= now).is_some() {
            let check = push("ClientDetectionRequest", r#""module":"internal""#.into());
            for sent in &mut self.sent {
                sent.check.get_or_insert(check);
            }
        }
        let is_repeat = self.repeat_at.take_if(|at| *at <= now).is_some();
        let lacking = listener.lacking();
        for Lacking { item, .. } in lacking.iter().filter(|lacking| lacking.is_new || is_repeat) {
            peer.authorize(who, &item.channel, super::CREDENTIAL_HINT).ok()?;
            let (namespace, group) = super::namespace_and_group(&item.channel);
            let tenant = if namespace == super::PUBLIC && !self.names_public { "" } else { namespace };
            let names = names(tenant, group, super::data_id(item));
            push("ConfigChangeNotifyRequest", format!(r#""module":"config",{names}"#));
            self.repeat_at = Some(now + REPEAT_AFTER);
        }
        self.repeat_at = (!lacking.is_empty()).then_some(self.repeat_at.unwrap_or(now + REPEAT_AFTER));
        Some(Due { frames, next_at: self.check_at.into_iter().chain(self.repeat_at).min() })
    }
}

/// The JSON fields that name a configuration.
fn names(tenant: &str, group: &str, data_id: &str) -> String {
    format!(r#""tenant":{},"group":{},"dataId":{}"#, json!(tenant), json!(group), json!(data_id))
}

fn failure(kind: &str, id: &str, code: i32, message: &str) -> Vec<Bytes> {
    let body =
        json!({"resultCode": 500, "errorCode": code, "success": false, "message": message, "requestId": id});
    vec![encode(kind, &body.to_string(), 0)]
}
