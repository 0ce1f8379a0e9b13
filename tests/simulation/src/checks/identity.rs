//! Who has an edge id: one `forget` frees it, and until then no other machine gets it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Run, require};
use crate::facts::{Edge, Fact, Forgetting, News, Place, Relay};

pub(super) fn one_forget_holds(run: &Run) -> Result<(), String> {
    let mut running = BTreeSet::new();
    // When each edge last ran, or a subscription of its reached a relay. That may bring it back.
    let mut last_alive = BTreeMap::<Edge, Place>::new();
    let mut forgotten_at = BTreeMap::<Edge, Place>::new();
    // A relay can take a minute to notice that a connection is dead. Until then, the center has to believe it.
    let mut said_to_be_online = BTreeMap::<(Edge, Relay), Place>::new();
    // When the center heard that such a connection had ended. A crash may lose that.
    let mut ended_at = BTreeMap::<Edge, Place>::new();
    // Each edge's last such connection: when the center heard of it, and when it heard of its end.
    let mut last_connection = BTreeMap::<Edge, Range<Place>>::new();
    let mut durable = 0;
    for (place, fact) in run.facts().enumerate() {
        let is_gone = |edge: &Edge, asked_at: &Place| {
            forgotten_at.get(edge).is_some_and(|at| at < asked_at)
                && !said_to_be_online.keys().any(|(own, _)| own == edge)
        };
        match fact {
            Fact::Started { edge } | Fact::Subscribed { edge } => {
                if matches!(fact, Fact::Started { .. }) {
                    running.insert(edge);
                }
                last_alive.insert(*edge, place);
                forgotten_at.remove(edge);
            }
            Fact::Crashed { edge } if running.contains(edge) => {
                running.remove(edge);
                last_alive.insert(*edge, place);
            }
            Fact::Heard { edge, relay, news: News::Online { .. } } => {
                _ = said_to_be_online.insert((*edge, *relay), place)
            }
            Fact::Heard { edge, relay, news: News::Left }
                if said_to_be_online.contains_key(&(*edge, *relay)) =>
            {
                let heard_at = said_to_be_online.remove(&(*edge, *relay)).unwrap_or(place);
                last_connection.insert(*edge, heard_at..place);
                if let Some(at) = forgotten_at.get_mut(edge) {
                    *at = place;
                    ended_at.insert(*edge, place);
                }
            }
            Fact::Durable { before } => durable = durable.max(*before),
            Fact::CenterCrashed => {
                forgotten_at.retain(|edge, _| ended_at.get(edge).is_none_or(|at| *at < durable))
            }
            Fact::ForgetEnded { edge, outcome: Forgetting::Done, asked_at }
                if !running.contains(edge)
                    && last_alive.get(edge) < Some(asked_at)
                    && !forgotten_at.contains_key(edge) =>
            {
                said_to_be_online.retain(|(own, _), heard_at| own != edge || *heard_at > *asked_at);
                forgotten_at.insert(*edge, place);
                // The reply waits for the store, so a whole connection may be reported between the forget and its reply.
                if let Some(connection) = last_connection.get(edge).filter(|it| it.start > *asked_at) {
                    ended_at.insert(*edge, connection.end);
                }
            }
            // The backup lacks what was forgotten after it, so the center expects those edges again.
            Fact::Restored => forgotten_at.retain(|_, at| *at < run.backed_up_at),
            Fact::Counted { edge, asked_at, .. } => {
                require!(!is_gone(edge, asked_at), "edge {edge} was forgotten, and is back: {fact:?}");
            }
            Fact::Enrolment { edge, is_granted: false, asked_at } => {
                require!(!is_gone(edge, asked_at), "edge {edge} was forgotten, and its id is still taken");
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn held_ids_are_not_enrolled(run: &Run) -> Result<(), String> {
    run.replay(|lists, _, fact| {
        if let Fact::Enrolment { edge, is_granted: true, asked_at } = fact {
            require!(!lists.holds_its_id(*edge, *asked_at), "another machine got the id of edge {edge}");
        }
        Ok(())
    })
}
