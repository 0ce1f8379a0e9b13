//! What the center says of the edges.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, digest, holdings::Holdings, require};
use crate::facts::Fact;

pub(super) fn only_real_acks_count(run: &Run) -> Result<(), String> {
    let (mut acked, mut has_run) = (BTreeSet::new(), BTreeSet::new());
    for fact in run.facts() {
        match fact {
            Fact::Acked { edge, version } => _ = acked.insert((edge, version)),
            Fact::Ran { edge, .. } => _ = has_run.insert(edge),
            Fact::Counted { edge, applied, state, of, .. } => {
                let said_so = acked.contains(&(edge, applied));
                require!(
                    said_so
                        || (*applied == 0 && (state != "acked" || of.is_some() || has_run.contains(edge))),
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
    let mut settled = 0;
    for fact in run.facts() {
        holdings.follow(fact);
        match fact {
            Fact::Acked { edge, version } => _ = last_answer.insert((edge, version), "acked"),
            Fact::Nacked { edge, version } => _ = last_answer.insert((edge, version), "failed"),
            Fact::Counted { edge, state, of: None, .. } => _ = counted.insert(edge, state.as_str()),
            Fact::Settled { version, digest: wanted, running, drifted, .. } => {
                settled += 1;
                require!(drifted.is_empty(), "an audit left the edges {drifted:?} drifted");
                for edge in running {
                    let holds = holdings.of(*edge).map(|(version, content)| (version, digest(content)));
                    require!(
                        holds == Some((*version, wanted.clone())),
                        "edge {edge} holds {holds:?}, not version {version}"
                    );
                    if run.edges[edge].id.is_none() {
                        continue;
                    }
                    let said = last_answer.get(&(edge, version)).copied();
                    let state = counted.get(edge).copied();
                    // An edge acks a version also when it has passed over its message.
                    let has_messages =
                        holdings.of(*edge).is_some_and(|(_, content)| content.contains_key("last"));
                    let has_passed = has_messages && matches!(state, Some("failed" | "held"));
                    require!(
                        said.is_some() && (state == said || has_passed),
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
