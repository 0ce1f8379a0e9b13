//! What the edges that lack a version have in common.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use deltafan_api::{EdgeState, LagGroup, Refusal, Why};
use deltafan_core::{EdgeId, Version};

use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::ledger::{MAX_EXAMPLES, Presence, Standing, Target};

const MAX_GROUPS: usize = 50;

#[derive(Default)]
struct Groups<'a>(BTreeMap<(&'a str, EdgeState), (u64, Vec<&'a EdgeId>)>);

impl<'a> Groups<'a> {
    fn add(&mut self, name: &'a str, state: EdgeState, edge: &'a EdgeId) {
        let (count, examples) = self.0.entry((name, state)).or_default();
        *count += 1;
        if examples.len() < MAX_EXAMPLES {
            examples.push(edge);
        }
    }

    fn largest(self) -> Vec<LagGroup> {
        let mut groups: Vec<_> = self.0.into_iter().collect();
        groups.sort_by_key(|(_, (count, _))| Reverse(*count));
        let largest =
            groups.into_iter().take(MAX_GROUPS).map(|((name, state), (count, examples))| LagGroup {
                name: name.to_owned(),
                state,
                count,
                examples: examples.into_iter().cloned().collect(),
            });
        largest.collect()
    }
}

impl Channel {
    pub(crate) fn why(&self, version: Option<Version>, context: &Context) -> Result<Why, Refusal> {
        let target = self.target(self.known_version(version)?);
        let [mut by_relay, mut by_label, mut by_reason] = <[Groups; 3]>::default();
        let lagging = self.ledger.members_where(|standing| standing.state(target) != EdgeState::Acked);
        for (member, standing) in lagging.iter().filter_map(|id| self.ledger.member(*id)) {
            let (state, edge) = (standing.state(target), &member.edge);
            by_relay.add(context.relays[standing.relay].name.as_str(), state, edge);
            for label in member.labels.as_str().split(',').filter(|label| !label.is_empty()) {
                by_label.add(label, state, edge);
            }
            by_reason.add(
                member.reason(standing, target).unwrap_or_else(|| self.silence(standing, target)),
                state,
                edge,
            );
        }
        Ok(Why {
            channel: self.name.clone(),
            version: target.version,
            lagging: lagging.len() as u64,
            by_relay: by_relay.largest(),
            by_label: by_label.largest(),
            by_reason: by_reason.largest(),
        })
    }

    /// The center's account of why an edge has not answered.
    fn silence(&self, standing: &Standing, target: Target) -> &'static str {
        match (standing.state(target), standing.presence) {
            (EdgeState::Held, _) => "the rollout has not reached it",
            (_, Presence::Lost) => "the center has lost its relay",
            (_, Presence::Offline { newest }) if newest < target.version => {
                "offline since before the publish"
            }
            (_, Presence::Offline { .. }) => "went offline after the publish",
            _ if self.followers.has_diverged(standing.relay) => "its relay holds another history",
            _ if !self.followers.has_confirmed(standing.relay, target.version) => {
                "its relay is still receiving the version"
            }
            _ => "online, and has not answered yet",
        }
    }
}
