//! The events of changes to tokens. They name a token by its id, which gives no access.

use std::collections::BTreeSet;

use deltafan_core::EdgeId;
use deltafan_server::token::Claims;

use super::record::{Issued, timestamp};
use crate::new_event::{Actor, NewEvent, Pace, counted};

/// One event, however many tokens a call makes.
pub(super) fn created(records: &[Issued]) -> NewEvent {
    let [Issued { claims, .. }] = records else {
        let ids: Vec<_> = records.iter().map(|record| &record.claims.id).collect();
        let roles: BTreeSet<_> = records.iter().map(|record| record.claims.role.to_string()).collect();
        let deed = format!("made {}", counted(records.len() as u64, "token"));
        return NewEvent::new("token.created", deed)
            .times(ids.len() as u64)
            .with("ids", ids)
            .with("roles", roles);
    };
    let name = claims.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    NewEvent::new("token.created", format!("made the {} token {}{name}", claims.role, claims.id))
        .with("ids", [&claims.id])
        .with("roles", [claims.role])
        .with("name", &claims.name)
        .with("channels", &claims.channels)
        .with("edge", &claims.edge)
        .with("expires_at", claims.expires_at.map(timestamp))
}

/// Who has asked for a revocation, and of which edge's tokens if the call named one.
#[derive(Clone, Copy)]
pub(super) struct Revoker<'a> {
    pub(super) actor: &'a Actor,
    pub(super) edge: Option<&'a EdgeId>,
}

impl Revoker<'_> {
    /// The event of the commit that revokes `ids`, in a call that revokes `total` tokens. If the call takes several
    /// commits, their events are folded.
    pub(super) fn revoked(self, ids: &[String], total: usize) -> NewEvent {
        let what = match ids {
            [id] => format!("the token {id}"),
            _ => counted(ids.len() as u64, "token"),
        };
        let whose = self.edge.map(|edge| format!(" of the edge {edge}")).unwrap_or_default();
        let event = NewEvent::new("token.revoked", format!("revoked {what}{whose}")).by(self.actor);
        let event = event.times(ids.len() as u64).with("ids", ids).with("edge", self.edge);
        if ids.len() == total { event } else { event.paced(Pace::BULK) }
    }
}

/// The event of putting `successor` in the place of an edge's `old` token.
pub(super) fn replaced(kind: &'static str, deed: String, old: &Claims, successor: &Claims) -> NewEvent {
    NewEvent::new(kind, deed)
        .with("edge", &successor.edge)
        .with("labels", &successor.labels)
        .with("channels", &successor.channels)
        .with("replaces", &old.id)
        .with("ids", [&successor.id])
}

pub(super) fn enrolled(enrolment: &Claims, edge: &EdgeId) -> NewEvent {
    NewEvent::new("edges.enrolled", format!("enrolled the edge {edge}"))
        .by(&Actor::of(enrolment))
        .with("edge", edge)
        .paced(Pace::FLEET)
}
