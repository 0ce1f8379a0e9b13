//! What each edge holds at a point in the journal.

use std::collections::BTreeMap;

use crate::facts::{Content, Edge, Fact};

#[derive(Default)]
pub(super) struct Holdings<'a>(BTreeMap<Edge, Holding<'a>>);

#[derive(Default)]
struct Holding<'a> {
    newest: Option<(u64, &'a Content)>,
    received: BTreeMap<u64, &'a Content>,
    /// The acks that the edge has not taken back. Only the newest of them outlives a crash.
    acked: BTreeMap<u64, &'a Content>,
}

impl<'a> Holdings<'a> {
    pub(super) fn follow(&mut self, fact: &'a Fact) {
        match fact {
            Fact::Holds { edge, version, content } => {
                let holding = self.0.entry(*edge).or_default();
                holding.newest = Some((*version, content));
                holding.received.insert(*version, content);
            }
            Fact::Acked { edge, version } => {
                let holding = self.0.entry(*edge).or_default();
                holding.acked.extend(holding.received.get(version).map(|content| (*version, *content)));
            }
            Fact::TookBack { edge, version } => _ = self.0.entry(*edge).or_default().acked.remove(version),
            Fact::Crashed { edge } => {
                let holding = self.0.entry(*edge).or_default();
                holding.newest =
                    holding.acked.last_key_value().map(|(version, content)| (*version, *content));
            }
            Fact::LostDisk { edge } => _ = self.0.remove(edge),
            _ => {}
        }
    }

    pub(super) fn of(&self, edge: Edge) -> Option<(u64, &'a Content)> {
        self.0.get(&edge)?.newest
    }
}
