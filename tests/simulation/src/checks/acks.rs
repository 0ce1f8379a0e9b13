//! What the center says of the edges.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, digest, holdings::Holdings, require};
use crate::facts::Fact;

pub(super) fn only_real_acks_count(run: &Run) -> Result<(), String> {
    let mut acked = BTreeSet::new();
    for fact in run.facts() {
        match fact {
            Fact::Acked { edge, version } => _ = acked.insert((edge, version)),
            Fact::Counted { edge, applied, state } => {
                let said_so = acked.contains(&(edge, applied));
                require!(
                    said_so || (*applied == 0 && state != "acked"),
                    "edge {edge} never acked version {applied}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn all_converge(run: &Run) -> Result<(), String> {
    let (mut holdings, mut counted, mut last_answer) =
        (Holdings::default(), BTreeMap::new(), BTreeMap::new());
    let (mut nacked, mut settled) = (BTreeSet::new(), 0);
    for fact in run.facts() {
        holdings.follow(fact);
        match fact {
            Fact::Acked { edge, version } => _ = last_answer.insert(edge, (version, "acked")),
            Fact::Nacked { edge, version } => {
                // A late nack of the applied version leaves the nack of a newer one standing.
                if last_answer.get(edge).is_none_or(|last| last.0 <= version || last.1 != "failed") {
                    last_answer.insert(edge, (version, "failed"));
                }
                nacked.insert((edge, version));
            }
            Fact::Counted { edge, state, .. } => _ = counted.insert(edge, state.as_str()),
            Fact::Settled { channel, version, digest: wanted, drifted } => {
                settled += 1;
                require!(drifted.is_empty(), "an audit left the edges {drifted:?} drifted");
                for (edge, subscriber) in run.edges.iter().filter(|(_, own)| own.channel == *channel) {
                    let holds = holdings.of(*edge).map(|(version, content)| (version, digest(content)));
                    require!(
                        holds == Some((*version, wanted.clone())),
                        "edge {edge} holds {holds:?}, not version {version}"
                    );
                    if subscriber.id.is_none() {
                        continue;
                    }
                    let said = last_answer
                        .get(edge)
                        .filter(|(answered, _)| *answered == version)
                        .map(|(_, state)| *state);
                    let state = counted.get(edge).copied();
                    // A nack that one relay delivers late outweighs the ack that took it back through another.
                    let late_nack = state == Some("failed") && nacked.contains(&(edge, version));
                    require!(
                        said.is_some() && (state == said || late_nack),
                        "of version {version} edge {edge} said {said:?}, and the center counts {state:?}"
                    );
                }
            }
            _ => {}
        }
    }
    require!(settled > 0, "the center never settled");
    Ok(())
}
