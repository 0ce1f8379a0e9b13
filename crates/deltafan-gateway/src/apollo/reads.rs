//! Serves a read of a namespace, and notes what that shows of the content that the client has.

use std::sync::Arc;

use deltafan_core::{ChannelName, Manifest, ValueHash, Version};
use deltafan_server::HttpError;
use http::StatusCode;
use serde_json::json;

use super::{Client, Place, forms::Form};
use crate::{
    edge::{Item, Receipt},
    http1::{self, Response},
    peer::Peer,
    refusal::unfit,
    texts::Name,
    view::View,
    who::Who,
};

/// What clients send for a release key while they have none.
const NO_KEY: [&str; 4] = ["", "-1", "null", "undefined"];

// A release key holds this much of the hash of its channel's name, and of the content's digest.
const CHANNEL_HASH_BYTES: usize = 4;
const DIGEST_BYTES: usize = 12;

/// A release key names a version of a channel. A client sends back the key of the content that it has.
struct ReleaseKey {
    version: Version,
    channel: String,
    digest: String,
}

impl ReleaseKey {
    fn of(channel: &ChannelName, view: &View) -> Self {
        Self {
            version: view.position.version,
            channel: hex::encode(&ValueHash::of(channel.as_str()).as_bytes()[..CHANNEL_HASH_BYTES]),
            digest: hex::encode(&view.position.digest.as_bytes()[..DIGEST_BYTES]),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (version, rest) = text.strip_prefix('v')?.split_once('-')?;
        let (channel, digest) = rest.split_once('-')?;
        Some(Self { version: version.parse().ok()?, channel: channel.into(), digest: digest.into() })
    }

    fn to_text(&self) -> String {
        format!("v{}-{}-{}", self.version, self.channel, self.digest)
    }
}

/// The first place that has the namespace.
struct Found<'a> {
    place: Place<'a>,
    view: View,
    content: Manifest,
}

/// A place that was looked in first, and lacks the namespace.
struct Empty {
    item: Item,
    view: View,
}

/// Responds to a read. Without a `form`, the namespace comes as a release, which has a release key.
pub(super) async fn respond(
    client: &Client,
    namespace: &str,
    form: Option<Form>,
    release_key: &str,
    peer: &Peer<'_>,
) -> Result<Response, HttpError> {
    let Client { who, edge, app, .. } = client;
    let places = client.places(namespace, peer)?;
    let is_release = form.is_none();
    let sends_key = is_release && !NO_KEY.contains(&release_key);
    let mut can_confirm = false;
    if let Some(edge) = edge {
        can_confirm = edge.can_confirm(sends_key);
        edge.relabel(&who.labels);
    }

    let observer = Who::observer(Arc::clone(&who.claims));
    let mut reader = who;
    let mut empty = Vec::new();
    let mut found = None;
    for place in places {
        let mut view = peer.gateways.edges.read(who, edge.as_ref(), &place.item.channel).await?;
        // Several processes may share an edge. If it has the labels of another, it may be in a wave that is not
        // this process's. So this process reads as an observer, and gets what everyone may have.
        if edge.as_ref().is_some_and(|edge| !edge.has_labels(&who.labels)) {
            reader = &observer;
            view = peer.gateways.edges.read(reader, None, &place.item.channel).await?;
        }
        if let Some(content) = view.content.clone() {
            found = Some(Found { place, view, content });
            break;
        }
        empty.push(Empty { item: place.item, view });
    }

    let note = |item: &Item, view: &View, receipt: Receipt| {
        if let Some(edge) = edge {
            edge.note(item, view, receipt);
        }
    };
    // A client that has the right content also has all there is to have of the places before it.
    let note_empty = || {
        for Empty { item, view } in &empty {
            note(item, view, Receipt::Has);
        }
    };
    let Some(Found { place: Place { cluster, item }, view, content }) = &found else {
        for Empty { item, view } in &empty {
            peer.gateways.check_absence(reader, &item.channel, view, |view| view.content.is_some())?;
        }
        note_empty();
        return Ok(http1::with_status(StatusCode::NOT_FOUND, "no cluster of the app has this namespace"));
    };

    let own = ReleaseKey::of(&item.channel, view);
    let held = ReleaseKey::parse(release_key).filter(|_| is_release);
    if let Some(held) = held.as_ref().filter(|held| held.channel == own.channel) {
        if held.digest == own.digest {
            note_empty();
            note(item, view, Receipt::Has);
        }
        // A client with a newer version keeps it. A relay that is behind must not take the client back.
        if held.digest == own.digest || held.version > own.version {
            return Ok(http1::with_status(StatusCode::NOT_MODIFIED, ""));
        }
    }
    let form = form.unwrap_or_else(|| {
        Form::Release(json!({"appId": app, "cluster": cluster, "namespaceName": namespace, "releaseKey": own.to_text()}))
    });
    let name = Name::Content(content.digest(), format!("{form:?}"));
    let content_type = form.content_type();
    let content = content.clone();
    let text = peer.gateways.texts.get(name, move || form.render(&content)).await?.map_err(|reason| {
        let reason = format!("the namespace {reason}, so Apollo cannot carry it");
        note(item, view, Receipt::Unfit(reason.as_str().into()));
        unfit(reason)
    })?;
    // A client that sends its release key is asked to read once more, and so proves that this response arrived.
    // Any other client cannot prove that, and counts as having what it is sent. But no client has a key at its
    // first read, so only a second read without one shows that the client keeps none.
    if !can_confirm {
        let receipt = edge.as_ref().and_then(|edge| edge.receipt(item));
        if is_release && !matches!(receipt, Some(Receipt::Sent | Receipt::Has)) {
            note(item, view, Receipt::Sent);
        } else {
            note_empty();
            note(item, view, Receipt::Has);
        }
    }
    Ok(http1::reply(content_type, text.bytes.clone()))
}
