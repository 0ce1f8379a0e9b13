//! The long poll. A client lists the id of the last notification that it had for each namespace, and reads those
//! that it is given another id for.
//!
//! An id stands for a channel's content, so every relay gives the same. Its lowest bit means nothing: it is turned
//! over to make a client read again, where the relay has yet to see that the client has the content.

use std::time::Duration;

use deltafan_core::ValueHash;
use deltafan_server::HttpError;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{CREDENTIAL_HINT, Client, without_properties_ending};
use crate::{
    Peer, View, Who,
    body::malformed,
    edges::{Item, Listener, Receipt},
    http1::{self, BETWEEN_POLLS, JSON, LONGEST_POLL, Response},
};

/// How long a client has to read, before it is asked again.
const READ_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Notification {
    namespace_name: String,
    /// 0 or less before the first.
    #[serde(default)]
    notification_id: i64,
}

struct Namespace {
    last: Notification,
    /// In the order in which they are tried.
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
                client.places(&last.namespace_name, peer)?.into_iter().map(|(_, item)| item).collect();
            last.namespace_name.truncate(without_properties_ending(&last.namespace_name).len());
            namespaces.push(Namespace { last, places });
        }
        if namespaces.is_empty() {
            return Err(malformed("notifications: list at least one namespace"));
        }
        Ok(Self { who: client.who, namespaces })
    }

    pub(super) async fn respond(self, peer: &Peer<'_>) -> Result<Response, HttpError> {
        let (started, mut listener) = (Instant::now(), peer.gateways.edges.listen(&self.who));
        let (edge, mut was_patient) = (listener.handle().clone(), false);
        let outcome = loop {
            let next_change = edge.changed();
            let Findings { mut changed, mut unconfirmed, failure } = Box::pin(self.look(&mut listener)).await;
            // Nothing is known of what an observer has read.
            unconfirmed.retain(|_| self.who.edge.is_some());
            if was_patient {
                changed.append(&mut unconfirmed);
            }
            if !changed.is_empty() || failure.is_some() {
                break failure.filter(|_| changed.is_empty()).map_or(Ok(changed), Err);
            }
            let deadline =
                if unconfirmed.is_empty() { started + LONGEST_POLL } else { Instant::now() + READ_PATIENCE };
            was_patient = timeout_at(deadline, next_change).await.is_err();
            if started.elapsed() >= LONGEST_POLL {
                break Ok(changed);
            }
        };
        listener
            .items()
            .iter()
            .try_for_each(|item| peer.authorize(&self.who, &item.channel, CREDENTIAL_HINT))?;
        listener.leave_for(BETWEEN_POLLS);
        Ok(match &outcome?[..] {
            [] => http1::with_status(StatusCode::NOT_MODIFIED, ""),
            changed => http1::reply(JSON, serde_json::json!(changed).to_string()),
        })
    }

    async fn look(&self, listener: &mut Listener) -> Findings {
        let (mut findings, asked_at) = (Findings::default(), std::time::Instant::now());
        // All first choices are asked for at once.
        findings.failure = listener.watch(self.namespaces.iter().flat_map(|it| it.places.first())).err();
        for namespace in &self.namespaces {
            let looked = namespace.look(listener, &mut findings, asked_at).await;
            findings.failure = findings.failure.take().or(looked.err());
        }
        findings
    }
}

impl Namespace {
    /// The edge follows the places up to the first that exists, since no change of a later one reaches the client.
    async fn look(
        &self,
        listener: &mut Listener,
        findings: &mut Findings,
        asked_at: std::time::Instant,
    ) -> Result<(), HttpError> {
        let (edge, mut places) = (listener.handle().clone(), self.places.iter());
        let (mut id, mut lacks) = (None, false);
        for item in places.by_ref() {
            listener.watch([item])?;
            let view = edge.view(&item.channel, asked_at).await?;
            if view.position.version.is_zero() {
                edge.note(item, &view, Receipt::Has);
                continue;
            }
            (id, lacks) = (Some(id_of(item, &view)), lacks || edge.lacks(item));
            if view.content.is_some() {
                break;
            }
        }
        listener.unwatch(places);
        let Some(id) = id else { return Ok(()) };
        let with_id = |notification_id| Notification { notification_id, ..self.last.clone() };
        if self.last.notification_id & !1 != id {
            findings.changed.push(with_id(id));
        } else if lacks {
            findings.unconfirmed.push(with_id(self.last.notification_id ^ 1));
        }
        Ok(())
    }
}

/// Even, positive, and within the 32 bits that some clients have for it.
fn id_of(item: &Item, view: &View) -> i64 {
    let exists = [u8::from(view.content.is_some())];
    let hash =
        ValueHash::of([item.channel.as_str().as_bytes(), view.position.digest.as_bytes(), &exists].concat());
    let number = hash.as_bytes().iter().take(4).fold(0, |number, byte| number << 8 | i64::from(*byte));
    (number >> 2 << 1).max(2)
}
