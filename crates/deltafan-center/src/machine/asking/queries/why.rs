//! What the edges that lack a version have in common.

use std::collections::BTreeMap;
use std::hash::Hash;

use deltafan_api::{EdgeState, LagGroup, Refusal, Why, WhyQuery};
use deltafan_core::Version;

use crate::machine::asking::request::{Reply, Response};
use crate::machine::context::Context;
use crate::machine::counting::ledger::{
    Contact, Gist, Groups, Judgement, Selection, Snapshot, Standing, Target,
};
use crate::machine::delivering::feed::Feed;
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

const MAX_GROUPS: usize = 50;

pub(super) fn why(
    log: &Committed,
    query: &WhyQuery,
    feed: &Feed,
    context: &Context,
    edges: Snapshot,
) -> Result<Work<Response>, Refusal> {
    let (channel, edges) = (log.channel.clone(), edges.narrowed(Selection::new(&query.label, &query.edge)));
    let target = edges.aim(log.known_target(query.version)?);
    let (relays, lockouts, now) = (&context.relays, context.lockouts.recent().clone(), context.now.wall_ms());
    let blame = |relay| match relays.link_of(relay) {
        Some(link) if feed.has_diverged(link) => "its relay holds another history",
        Some(link) if feed.confirmed_by(link) >= target.version => "online, and has not answered yet",
        _ => "its relay is still receiving the version",
    };
    let online_causes: BTreeMap<_, _> = edges
        .entries()
        .groups(Version::MAX)
        .map(|(standing, _)| (standing.relay, blame(standing.relay)))
        .collect();

    Ok(Work::cancellable(None, move |_, cancel| {
        let (mut lagging, [mut by_relay, mut by_label], mut by_reason) =
            (0, <[Groups<_>; 2]>::default(), Groups::default());
        for entry in edges.selected() {
            let (judgement, edge, standing) = (entry.judge(target), entry.edge(), entry.standing);
            let state = judgement.state;
            let is_gone = standing.is_ephemeral() && standing.is_offline();
            if state == EdgeState::Acked || (is_gone && !judgement.is_expected) {
                continue;
            }
            if lagging % 4096 == 0 && cancel.is_cancelled() {
                break;
            }
            lagging += 1;
            by_relay.add((edges.site_of(standing).name.as_str(), state), 1, [edge]);
            for label in entry.labels().as_str().split(',').filter(|label| !label.is_empty()) {
                by_label.add((label, state), 1, [edge]);
            }
            let lockout = lockouts.of(edge, now).filter(|it| {
                it.keeps_from(&channel) && !standing.is_online() && !it.ended_by(entry.last_contact())
            });
            let cause = entry
                .reason(target)
                .or(lockout.map(|it| it.reason()))
                .or_else(|| absence(standing, judgement, target));
            by_reason.add(
                (Gist::of(cause.unwrap_or_else(|| online_causes[&standing.relay])), state),
                1,
                [edge],
            );
        }
        let departed = edges.departed_counts(target);
        for (state, edges) in [(EdgeState::Offline, departed.offline), (EdgeState::Failed, departed.failed)] {
            if edges > 0 {
                lagging += edges;
                by_reason.add(
                    (Gist::of("away for so long that the center dropped its name"), state),
                    edges,
                    [],
                );
            }
        }
        let [by_relay, by_label] = [by_relay, by_label].map(|groups| describe(groups, |name| name));
        let by_reason = describe(by_reason, |gist| gist.text);
        Ok(Reply::Why(Why {
            channel,
            version: target.version,
            lagging,
            left: departed.left,
            by_relay,
            by_label,
            by_reason,
        }))
    }))
}

fn describe<Key: Ord + Hash>(
    groups: Groups<(Key, EdgeState)>,
    name_of: impl Fn(&Key) -> &str,
) -> Vec<LagGroup> {
    let describe =
        |((key, state), count, examples)| LagGroup { name: name_of(&key).to_owned(), state, count, examples };
    groups.largest(MAX_GROUPS).map(describe).collect()
}

/// Why an edge could not have answered, if it could not.
fn absence(standing: &Standing, judgement: Judgement, target: Target) -> Option<&'static str> {
    let Judgement { state, is_expected, .. } = judgement;
    let has_acked = standing.answers.applied() >= target.version;
    Some(match (state, standing.contact) {
        (EdgeState::Held, _) if target.messages.is_some() => "it joined after the message was sent",
        (EdgeState::Held | EdgeState::Pending, _) if target.is_rolled_back() => {
            "the version was rolled back first"
        }
        (EdgeState::Held, _) if target.rolling_out => "the rollout has not reached it",
        (EdgeState::Held, _) => "it joined after the version was replaced",
        (EdgeState::Offline, _) if !is_expected => "away, and not expected",
        _ if standing.is_duplicate => "two machines use its id, so its ack proves nothing; give each its own",
        _ if has_acked && target.messages.is_some() => {
            "it follows the channel, but does not run its messages"
        }
        _ if standing.said_goodbye => "it said goodbye",
        (_, Contact::Online) => return None,
        (_, Contact::Lost) => "the center has lost its relay",
        (_, Contact::Retired) => "offline for longer than --forget-after",
        (_, Contact::Offline) if standing.listed_until < target.version => "offline since before the publish",
        (_, Contact::Offline) => "went offline after the publish",
    })
}
