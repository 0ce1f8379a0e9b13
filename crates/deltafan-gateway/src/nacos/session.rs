//! What the messages of one gRPC connection mean.
//!
//! Some clients list their new MD5 after a read, and others say nothing. Those are sent a *check* behind the
//! response, on the same connection, and their reply to it shows that the response has arrived.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use bytes::Bytes;
use deltafan_core::Labels;
use deltafan_server::HttpError;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    Listed,
    frames::{Payload, encode},
    login::Credential,
};
use crate::{
    Peer, View, Who,
    body::malformed,
    edges::{Handle, Item, Listener, Receipt},
    texts::{self, Name},
};

/// A client that lists its MD5 by itself does so within this, and is spared the check.
const CHECK_DELAY: Duration = Duration::from_millis(250);
/// A client that still lacks something is told again after this, as it may have lost the word in a race.
const REPEAT_AFTER: Duration = Duration::from_secs(3);
const CONFIG_NOT_FOUND: i32 = 300;
/// To Nacos's clients, a plain 400 means that a write is under way.
const INVALID_PARAMETER: i32 = -400;
/// Labels that every client has, and that say nothing of the instance.
const DULL_LABELS: [&str; 4] = ["source", "module", "taskId", "ClientVersion"];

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
    /// The first check that was sent behind it.
    check: Option<u64>,
}

#[derive(Default)]
struct State {
    /// `None` until the client has introduced itself.
    labels: Option<Result<Labels, Box<HttpError>>>,
    /// The caller of the last request, and the hash of its access token.
    caller: Option<(deltafan_core::ValueHash, Who)>,
    listener: Option<(Listener, Who)>,
    /// The client calls the default namespace by its name, and expects the same.
    names_public: bool,
    is_over: bool,
    sent: Vec<Sent>,
    /// After its last read the client listed the new MD5 by itself, so a check would most likely be wasted.
    lists_unasked: bool,
    check_at: Option<Instant>,
    repeat_at: Option<Instant>,
    pushes: u64,
}

pub(super) struct Session<'a> {
    peer: &'a Peer<'a>,
    state: Mutex<State>,
    heard_at: Mutex<Instant>,
    /// The stream has something new to consider.
    stirred: Notify,
    introduced: Notify,
}

impl<'a> Session<'a> {
    pub(super) fn new(peer: &'a Peer<'a>) -> Self {
        let (stirred, introduced) = Default::default();
        Self { peer, state: Mutex::default(), heard_at: Mutex::new(Instant::now()), stirred, introduced }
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
        let id = deltafan_core::limits::cut(text(&message.request_id), 64);
        // A client shows the error in a response of the type that it expects, and retries after any other.
        let (kind, outcome) = match payload.kind {
            "ServerCheckRequest" => {
                let fields = format!(r#","connectionId":"{:x}""#, fastrand::u64(..));
                match self.peer.admit(None) {
                    Ok(_) => ("ServerCheckResponse", Ok((fields, None))),
                    Err(refusal) => ("ErrorResponse", Err(refusal)),
                }
            }
            "HealthCheckRequest" => {
                ("HealthCheckResponse", self.peer.admit(None).map(|_| (String::new(), None)))
            }
            "ConfigQueryRequest" => match self.query(&payload, &message, sent).await.transpose() {
                Some(outcome) => ("ConfigQueryResponse", outcome),
                None => return failure("ConfigQueryResponse", id, CONFIG_NOT_FOUND, "config data not exist"),
            },
            "ConfigBatchListenRequest" => (
                "ConfigChangeBatchListenResponse",
                self.listen(&payload, &message).await.map(|it| (it, None)),
            ),
            other => {
                let kind = match other {
                    "ConfigPublishRequest" => "ConfigPublishResponse",
                    "ConfigRemoveRequest" => "ConfigRemoveResponse",
                    _ => "ErrorResponse",
                };
                (kind, Err(crate::http1::unsupported(super::UNSUPPORTED)))
            }
        };
        let (fields, last_value) = match outcome {
            Ok(success) => success,
            Err(refusal) => return self.refuse(kind, id, &refusal),
        };
        let head =
            format!(r#"{{"resultCode":200,"errorCode":0,"success":true,"requestId":{}{fields}"#, json!(id));
        match last_value {
            None => vec![encode(kind, &(head + "}"), 0)],
            Some(value) => vec![encode(kind, &head, value.len() + 1), value, Bytes::from_static(b"}")],
        }
    }

    fn refuse(&self, kind: &str, id: &str, refusal: &HttpError) -> Vec<Bytes> {
        self.peer.gateways.relay.count_refusal(refusal);
        let code = match refusal.status.as_u16() {
            400 => INVALID_PARAMETER,
            401 => 403,
            status => status.into(),
        };
        failure(kind, id, code, &refusal.message)
    }

    async fn identify(&self, payload: &Payload<'_>) -> Result<Who, HttpError> {
        // The client does not wait for its introduction to arrive before it calls.
        let introduced = self.introduced.notified();
        if self.state.lock().labels.is_none() {
            let _ = Box::pin(tokio::time::timeout(Duration::from_secs(1), introduced)).await;
        }
        let (mut state, hash) = (self.state.lock(), deltafan_core::ValueHash::of(payload.access_token));
        if let Some((_, who)) = state.caller.as_ref().filter(|(own, _)| *own == hash) {
            return Ok(who.clone());
        }
        let missing = || crate::unavailable("the connection has no stream yet; try again");
        let labels =
            state.labels.as_ref().ok_or_else(missing)?.as_ref().map_err(|refusal| (**refusal).clone())?;
        let credential = Credential { access_token: payload.access_token, ..Credential::default() };
        let who = credential.identify(self.peer.address, labels.iter(), self.peer)?;
        state.caller = Some((hash, who.clone()));
        Ok(who)
    }

    /// The response's fields, and the value of the last. `None` if there is no such configuration.
    async fn query(
        &self,
        payload: &Payload<'_>,
        message: &Message<'_>,
        sent: &mut Option<Sent>,
    ) -> Result<Option<(String, Option<Bytes>)>, HttpError> {
        let who = self.identify(payload).await?;
        let item = super::item(text(&message.tenant), text(&message.group), text(&message.data_id))?;
        let (view, found) = super::read(&item, &who, self.peer).await?;
        let mut response = None;
        if let Some((found, (_, hash))) = found.zip(super::value(&item, &view)) {
            let (bytes, md5, kind) = (found.bytes.clone(), &found.md5, super::config_type(&item));
            let quote = move || {
                let quoted = json!(String::from_utf8_lossy(&bytes)).to_string();
                texts::check_size(quoted.len() as u64).map(|()| quoted)
            };
            let quoted = self.peer.gateways.texts.get(Name::Quoted(hash), quote).await?;
            let quoted = quoted.map_err(|reason| {
                let reason = format!("as JSON, {} {reason}, so Nacos cannot carry it", super::data_id(&item));
                self.edge().inspect(|edge| edge.note(&item, &view, Receipt::Unfit(reason.as_str().into())));
                texts::refuse(reason)
            })?;
            let fields = format!(r#","md5":"{md5}","contentType":"{kind}","lastModified":0,"content":"#);
            response = Some((fields, Some(quoted.bytes.clone())));
        }
        *sent = Some(Sent { item, view, check: None });
        Ok(response)
    }

    /// Has a check follow a response that has gone out.
    pub(super) fn check_behind(&self, sent: Sent) {
        let mut state = self.state.lock();
        state.sent.retain(|earlier| earlier.item != sent.item);
        if state.listener.as_ref().is_some_and(|(listener, _)| listener.handle().lacks(&sent.item)) {
            state.sent.reserve_exact(1);
            state.sent.push(sent);
            let (now, delay) =
                (Instant::now(), if state.lists_unasked { REPEAT_AFTER / 2 } else { CHECK_DELAY });
            state.check_at.get_or_insert(now + delay);
            state.repeat_at = Some(now + REPEAT_AFTER);
            self.stirred.notify_one();
        }
    }

    fn edge(&self) -> Option<Handle> {
        self.state.lock().listener.as_ref().map(|(listener, _)| listener.handle().clone())
    }

    /// The response's fields.
    async fn listen(&self, payload: &Payload<'_>, message: &Message<'_>) -> Result<String, HttpError> {
        let who = self.identify(payload).await?;
        let configs = message.config_listen_contexts.as_deref().unwrap_or_default();
        super::check_count(configs.len())?;
        let list = |it: &Config| {
            let item = super::item(text(&it.tenant), text(&it.group), text(&it.data_id))?;
            Ok(Listed { item, md5: super::md5(text(&it.md5)) })
        };
        let listed = configs.iter().map(list).collect::<Result<Vec<_>, HttpError>>()?;
        let mut changed = Vec::new();
        if message.listen == Some(false) {
            self.unwatch(&listed);
        } else if !listed.is_empty() {
            super::authorize(&listed, &who, self.peer)?;
            let edge =
                self.watch(&listed, who.clone(), configs.iter().any(|it| text(&it.tenant) == super::PUBLIC))?;
            let changes = super::changes(&listed, (&who, &edge), self.peer).await;
            // The stream repeats what the client goes on lacking.
            self.stirred.notify_one();
            changed = changes?;
        }
        let name = |it: &Config| names(text(&it.tenant), text(&it.group), text(&it.data_id));
        let changed: Vec<_> =
            changed.into_iter().map(|place| format!("{{{}}}", name(&configs[place]))).collect();
        Ok(format!(r#","changedConfigs":[{}]"#, changed.join(",")))
    }

    fn watch(&self, listed: &[Listed], who: Who, names_public: bool) -> Result<Handle, HttpError> {
        let state = &mut *self.state.lock();
        if state.listener.as_ref().is_some_and(|(_, own)| own.edge != who.edge) {
            state.is_over = true;
            self.stirred.notify_one();
            return Err(crate::unavailable("the client has logged in again, and must connect again"));
        }
        let (listener, _) =
            state.listener.get_or_insert_with(|| (self.peer.gateways.edges.listen(&who), who));
        let watched =
            listener.watch(listed.iter().map(|listed| &listed.item)).map(|()| listener.handle().clone());
        state.listener.take_if(|(listener, _)| listener.items().is_empty());
        state.names_public |= names_public;
        self.stirred.notify_one();
        state.lists_unasked |= !state.sent.is_empty();
        // A client that is at work on a change need not be told again.
        state.repeat_at = None;
        // What the client now says replaces what it was sent.
        state.sent.retain(|sent| listed.iter().all(|listed| listed.item != sent.item));
        watched
    }

    fn unwatch(&self, listed: &[Listed]) {
        let mut state = self.state.lock();
        if let Some((listener, _)) = &mut state.listener {
            listener.unwatch(listed.iter().map(|listed| &listed.item));
        }
        state.listener.take_if(|(listener, _)| listener.items().is_empty());
        state.sent.retain(|sent| listed.iter().all(|listed| listed.item != sent.item));
    }

    /// Takes a message from the client's stream.
    pub(super) fn hear(&self, payload: &Payload) {
        *self.heard_at.lock() = Instant::now();
        // A reply to word of a change says nothing of what the client has.
        if !matches!(payload.kind, "ConnectionSetupRequest" | "ClientDetectionResponse") {
            return;
        }
        let message: Message = serde_json::from_slice(payload.json).unwrap_or_default();
        let state = &mut *self.state.lock();
        if payload.kind == "ConnectionSetupRequest" {
            let labels =
                message.labels.iter().flatten().filter(|(name, _)| !DULL_LABELS.contains(&name.as_str()));
            let labels = labels.map(|(name, value)| match name.as_str() {
                "AppName" | "Client-AppName" => ("app", text(value)),
                "Vipserver-Tag" => ("tag", text(value)),
                // Clients put this before the labels that their users give them.
                name => (name.strip_prefix("app_").unwrap_or(name), text(value)),
            });
            let labels = [("ip", payload.client_ip)].into_iter().chain(labels);
            state.labels.get_or_insert_with(|| self.peer.labels(labels).map_err(Box::new));
            self.introduced.notify_waiters();
        } else if let (Ok(replied), Some((listener, _))) =
            (text(&message.request_id).parse(), &state.listener)
        {
            for sent in state.sent.extract_if(.., |sent| sent.check.is_some_and(|check| check <= replied)) {
                listener.handle().note(&sent.item, &sent.view, Receipt::Has);
                state.lists_unasked = false;
            }
        }
    }

    /// The next frames for the client's stream. `None` once the connection must end. It misses no change, even
    /// between two calls, since it starts by looking at what the client lacks.
    pub(super) async fn next_pushes(&self) -> Option<Vec<Bytes>> {
        loop {
            let edge = self.edge();
            let changed = edge.as_ref().map(Handle::changed);
            let (frames, deadline) = self.state.lock().advance(Instant::now(), self.peer)?;
            if !frames.is_empty() {
                return Some(frames);
            }
            let changed = futures_util::future::OptionFuture::from(changed);
            tokio::select! {
                Some(()) = changed => {}
                () = self.stirred.notified() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
        }
    }
}

impl State {
    /// What is due on the stream, and when more may be.
    fn advance(&mut self, now: Instant, peer: &Peer) -> Option<(Vec<Bytes>, Option<Instant>)> {
        let mut frames = Vec::new();
        let Some((listener, who)) = &mut self.listener else { return Some((frames, None)) };
        listener.handle().check().ok().filter(|()| !self.is_over)?;
        let mut push = |kind, fields: String| {
            self.pushes += 1;
            frames.push(encode(
                kind,
                &format!(r#"{{"requestId":"{}","headers":{{}},{fields}}}"#, self.pushes),
                0,
            ));
            self.pushes
        };
        self.check_at = self.check_at.filter(|_| !self.sent.is_empty());
        if self.check_at.take_if(|at| *at <= now).is_some() {
            let check = push("ClientDetectionRequest", r#""module":"internal""#.into());
            self.sent.iter_mut().for_each(|sent| _ = sent.check.get_or_insert(check));
        }
        let is_repeat = self.repeat_at.take_if(|at| *at <= now).is_some();
        let lacking = listener.lacking();
        for (item, _) in lacking.iter().filter(|(_, is_new)| *is_new || is_repeat) {
            peer.authorize(who, &item.channel, super::CREDENTIAL_HINT).ok()?;
            let (namespace, group) = super::namespace_and_group(&item.channel);
            let tenant = if namespace == super::PUBLIC && !self.names_public { "" } else { namespace };
            let names = names(tenant, group, super::data_id(item));
            push("ConfigChangeNotifyRequest", format!(r#""module":"config",{names}"#));
            self.repeat_at = Some(now + REPEAT_AFTER);
        }
        self.repeat_at = (!lacking.is_empty()).then_some(self.repeat_at.unwrap_or(now + REPEAT_AFTER));
        Some((frames, self.check_at.into_iter().chain(self.repeat_at).min()))
    }
}

fn names(tenant: &str, group: &str, data_id: &str) -> String {
    format!(r#""tenant":{},"group":{},"dataId":{}"#, json!(tenant), json!(group), json!(data_id))
}

fn failure(kind: &str, id: &str, code: i32, message: &str) -> Vec<Bytes> {
    let body =
        json!({"resultCode": 500, "errorCode": code, "success": false, "message": message, "requestId": id});
    vec![encode(kind, &body.to_string(), 0)]
}
