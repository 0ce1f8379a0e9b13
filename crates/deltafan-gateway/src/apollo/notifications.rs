//! The long poll. A client lists the id of the last notification that it had for each namespace, and reads those
//! that it is given another id for.
//!
//! An id stands for a channel's content, so every relay gives the same. Its lowest bit says nothing of the
//! content. The relay flips that bit to make a client read again, if it has yet to see that the client has the
//! content.

use std::time::Duration;

use deltafan_core::ValueHash;
use deltafan_server::HttpError;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{CREDENTIAL_HINT, Client, without_properties_ending};
use crate::{
    edge::{Item, Receipt},
    edge_table::Listener,
    http1::{self, BETWEEN_POLLS, JSON, LONGEST_POLL, Response},
    peer::Peer,
    refusal::malformed,
    view::View,
    who::Who,
};

/// How long a client has to read, before it is asked again.
const READ_PATIENCE: Duration = Duration::from_secs(1);

/// The bit of an id that is flipped to make a client read again.
const READ_AGAIN_BIT: i64 = 1;

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Notification {
    namespace_name: String,
    /// A client sends 0 or less until it has had a notification.
    #[serde(default)]
    notification_id: i64,
}

struct Namespace {
    /// The last notification that the client has had.
    last: Notification,
    /// The channels to look in for the namespace, in order.
    places: Vec<Item>,
}

pub(super) struct Poll {
    who: Who,
    namespaces: Vec<Namespace>,
}

/// What one look at the namespaces has found.
#[derive(Default)]
struct Findings {
    changed: Vec<Notification>,
    /// The client was told of these, and has not shown that it has them.
    unconfirmed: Vec<Notification>,
    failure: Option<HttpError>,
}

impl Poll {
    pub(super) fn new(client: Client, listed: &str, peer: &Peer) -> Result<Self, HttpError> {
        let listed: Vec<Notification> =
            serde_json::from_str(listed).map_err(|cause| malformed(format!("notifications: {cause}")))?;
        let mut namespaces = Vec::with_capacity(listed.len());
        for mut last in listed.into_iter().filter(|last| !last.namespace_name.is_empty()) {
            let places =
                client.places(&last.namespace_name, peer)?.into_iter().map(|place| place.item).collect();
            last.namespace_name.truncate(without_properties_ending(&last.namespace_name).len());
            namespaces.push(Namespace { last, places });
        }
        if namespaces.is_empty() {
            return Err(malformed("notifications: list at least one namespace"));
        }
        Ok(Self { who: client.who, namespaces })
    }

    pub(super) async fn respond(self, peer: &Peer<'_>) -> Result<Response, HttpError> {
        let started = Instant::now();
        let mut listener = peer.gateways.edges.listen(&self.who);
        let edge = listener.handle().clone();
        // This is set once the client has had its time to read, and is then asked again for what is unconfirmed.
        let mut has_timed_out = false;
        let result = loop {
            let next_change = edge.changed();
            let Findings { mut changed, mut unconfirmed, failure } = Box::pin(self.look(&mut listener)).await;
            // Nothing is known of what an observer has read.
            if self.who.edge.is_none() {
                unconfirmed.clear();
            }
            if has_timed_out {
                changed.append(&mut unconfirmed);
            }
            if !changed.is_empty() {
                break Ok(changed);
            }
            if let Some(refusal) = failure {
                break Err(refusal);
            }
            let deadline =
                if unconfirmed.is_empty() { started + LONGEST_POLL } else { Instant::now() + READ_PATIENCE };
            has_timed_out = timeout_at(deadline, next_change).await.is_err();
            if started.elapsed() >= LONGEST_POLL {
                break Ok(changed);
            }
        };
        // The client may have lost its right to a channel during the wait.
        for item in listener.items() {
            peer.authorize(&self.who, &item.channel, CREDENTIAL_HINT)?;
        }
        listener.leave_for(BETWEEN_POLLS);
        Ok(match &result?[..] {
            [] => http1::with_status(StatusCode::NOT_MODIFIED, ""),
            changed => http1::reply(JSON, serde_json::json!(changed).to_string()),
        })
    }

    async fn look(&self, listener: &mut Listener) -> Findings {
        let mut findings = Findings::default();
        let asked_at = std::time::Instant::now();
        // The first place of every namespace is asked for now, so that the relay fetches them together.
        findings.failure =
            listener.watch(self.namespaces.iter().flat_map(|namespace| namespace.places.first())).err();
        for namespace in &self.namespaces {
            let looked = namespace.look(listener, &mut findings, asked_at).await;
            findings.failure = findings.failure.take().or(looked.err());
        }
        findings
    }
}

impl Namespace {
    /// Adds the namespace to `findings` if the client must read it.
    ///
    /// The edge follows the places up to the first that exists, since no change of a later one reaches the client.
    async fn look(
        &self,
        listener: &mut Listener,
        findings: &mut Findings,
        asked_at: std::time::Instant,
    ) -> Result<(), HttpError> {
        let edge = listener.handle().clone();
        let mut places = self.places.iter();
        let mut id = None;
        let mut lacks = false;
        for item in places.by_ref() {
            listener.watch([item])?;
            let view = edge.view(&item.channel, asked_at).await?;
            if view.position.version.is_zero() {
                edge.note(item, &view, Receipt::Has);
                continue;
            }
            id = Some(id_of(item, &view));
            lacks = lacks || edge.lacks(item);
            if view.content.is_some() {
                break;
            }
        }
        listener.unwatch(places);
        let Some(id) = id else { return Ok(()) };
        let with_id = |notification_id| Notification { notification_id, ..self.last.clone() };
        if self.last.notification_id & !READ_AGAIN_BIT != id {
            findings.changed.push(with_id(id));
        } else if lacks {
            findings.unconfirmed.push(with_id(self.last.notification_id ^ READ_AGAIN_BIT));
        }
        Ok(())
    }
}

/// The id for a view's content. It is even and positive, and fits the signed 32 bits that some clients have for it.
fn id_of(item: &Item, view: &View) -> i64 {
    let exists = [u8::from(view.content.is_some())];
    let hash =
        ValueHash::of([item.channel.as_str().as_bytes(), view.position.digest.as_bytes(), &exists].concat());
    let number = hash.as_bytes().iter().take(4).fold(0, |number, byte| number << 8 | i64::from(*byte));
    // This keeps 30 of the 32 bits, and leaves the lowest bit clear.
    (number >> 2 << 1).max(2)
}
