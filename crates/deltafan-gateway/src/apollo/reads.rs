//! Reading a namespace, with a release key or without.

use std::sync::Arc;

use deltafan_core::{ChannelName, ValueHash, Version};
use deltafan_server::HttpError;
use http::StatusCode;
use serde_json::json;

use super::{Client, forms::Form};
use crate::{
    Peer, View, Who,
    edges::Receipt,
    http1::{self, Response},
    texts::{self, Name},
};

/// What clients send for a release key while they have none.
const NO_KEY: [&str; 4] = ["", "-1", "null", "undefined"];

/// Names a version of a channel. Clients send back the one that they have.
struct ReleaseKey {
    version: Version,
    channel: String,
    digest: String,
}

impl ReleaseKey {
    fn of(channel: &ChannelName, view: &View) -> Self {
        Self {
            version: view.position.version,
            channel: hex::encode(&ValueHash::of(channel.as_str()).as_bytes()[..4]),
            digest: hex::encode(&view.position.digest.as_bytes()[..12]),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let [version, channel, digest] = text.strip_prefix('v')?.splitn(3, '-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self { version: version.parse().ok()?, channel: channel.into(), digest: digest.into() })
    }

    fn to_text(&self) -> String {
        format!("v{}-{}-{}", self.version, self.channel, self.digest)
    }
}

/// Without a `form`, the namespace comes as a release.
pub(super) async fn respond(
    client: &Client,
    namespace: &str,
    form: Option<Form>,
    release_key: &str,
    peer: &Peer<'_>,
) -> Result<Response, HttpError> {
    let Client { who, edge, app, .. } = client;
    let (mut empty, mut found) = (Vec::new(), None);
    let (places, observer) = (client.places(namespace, peer)?, Who::observer(Arc::clone(&who.claims)));
    let (mut reader, sends_key) = (who, form.is_none() && !NO_KEY.contains(&release_key));
    let can_confirm = edge.as_ref().is_some_and(|edge| edge.can_confirm(sends_key));
    edge.iter().for_each(|edge| edge.relabel(&who.labels));
    for (cluster, item) in places {
        let mut view = peer.gateways.edges.read(who, edge.as_ref(), &item.channel).await?;
        // The edge has another process's labels, and so perhaps its wave. This one gets what everyone may have.
        if edge.as_ref().is_some_and(|edge| !edge.has_labels(&who.labels)) {
            reader = &observer;
            view = peer.gateways.edges.read(reader, None, &item.channel).await?;
        }
        if let Some(content) = view.content.clone() {
            found = Some((cluster, item, view, content));
            break;
        }
        empty.push((item, view));
    }
    let note =
        |item, view, receipt| edge.iter().for_each(|edge| edge.note(item, view, Receipt::clone(&receipt)));
    let note_empty = || empty.iter().for_each(|(item, view)| note(item, view, Receipt::Has));
    let Some((cluster, item, view, content)) = &found else {
        for (item, view) in &empty {
            peer.gateways.check_absence((reader, &item.channel), view, |view| view.content.is_some())?;
        }
        note_empty();
        return Ok(http1::with_status(StatusCode::NOT_FOUND, "no cluster of the app has this namespace"));
    };

    let (own, held) =
        (ReleaseKey::of(&item.channel, view), ReleaseKey::parse(release_key).filter(|_| form.is_none()));
    if let Some(held) = held.as_ref().filter(|held| held.channel == own.channel) {
        if held.digest == own.digest {
            note_empty();
            note(item, view, Receipt::Has);
        }
        // A relay that is behind takes no client back.
        if held.digest == own.digest || held.version > own.version {
            return Ok(http1::with_status(StatusCode::NOT_MODIFIED, ""));
        }
    }
    let is_release = form.is_none();
    let form = form.unwrap_or_else(|| {
        Form::Release(json!({"appId": app, "cluster": cluster, "namespaceName": namespace, "releaseKey": own.to_text()}))
    });
    let (name, content_type) = (Name::Content(content.digest(), format!("{form:?}")), form.content_type());
    let content = content.clone();
    let text = peer.gateways.texts.get(name, move || form.render(&content)).await?.map_err(|reason| {
        let reason = format!("the namespace {reason}, so Apollo cannot carry it");
        note(item, view, Receipt::Unfit(reason.as_str().into()));
        texts::refuse(reason)
    })?;
    // A client that sends its release key is asked to read once more, and so proves that this response arrived.
    // No client has a key at first, so only a second read without one shows that it keeps none.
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
