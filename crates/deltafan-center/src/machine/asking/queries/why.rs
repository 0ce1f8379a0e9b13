//! What the edges that lack a version have in common.

use std::collections::BTreeMap;
use std::hash::Hash;

use deltafan_api::{EdgeState, LagGroup, Why, WhyQuery};
use deltafan_core::Version;

use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::counting::ledger::{
    Contact, Group, Groups, Judgement, ReasonKey, Selection, Standing, Target,
};
use crate::machine::delivering::link::LinkId;
use crate::machine::running::work::Work;

const MAX_GROUPS: usize = 50;
/// The work checks whether its caller has left each time that it has found this many lagging edges.
const EDGES_PER_CANCEL_CHECK: u64 = 4096;

impl Read<Why> {
    /// Groups the edges that lack a version by relay, by label and by reason.
    pub fn why(query: WhyQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::HasVersion, shows_values: false };
        Self::new(needs, move |channel, context| group_lagging_edges(channel, &query, context))
    }
}

impl ReplyBody for Why {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

fn group_lagging_edges(channel: &Channel, query: &WhyQuery, context: &Context) -> Prepared<Why> {
    let name = channel.name().clone();
    let edges = context.snapshot(&name).narrowed(Selection::new(&query.label, &query.edge));
    let target = edges.aim(channel.log().durable().known_target(query.version)?);
    let lockouts = context.lockouts.recent().clone();
    let now = context.now.wall_ms();
    // The work cannot see the feed, so the cause for the online edges of each relay is found now.
    let mut online_causes = BTreeMap::new();
    for (standing, _) in edges.entries().groups(Version::MAX) {
        let link = context.relays.link_of(standing.relay);
        online_causes.insert(standing.relay, cause_while_online(channel, link, target.version));
    }

    Ok(Work::cancellable(None, move |_, cancel| {
        let mut lagging = 0;
        let mut by_relay = Groups::default();
        let mut by_label = Groups::default();
        let mut by_reason = Groups::default();
        for entry in edges.selected() {
            let edge = entry.edge();
            let standing = entry.standing;
            let judgement = entry.judge(target);
            let state = judgement.state;
            let is_gone = standing.is_ephemeral() && standing.is_offline();
            if state == EdgeState::Acked || (is_gone && !judgement.is_expected) {
                continue;
            }
            if lagging % EDGES_PER_CANCEL_CHECK == 0 && cancel.is_cancelled() {
                break;
            }
            lagging += 1;
            by_relay.add((edges.site_of(standing).name.as_str(), state), 1, [edge]);
            for label in entry.labels().as_str().split(',').filter(|label| !label.is_empty()) {
                by_label.add((label, state), 1, [edge]);
            }
            let lockout = lockouts.of(edge, now).filter(|lockout| {
                lockout.keeps_from(&name) && !standing.is_online() && !lockout.ended_by(entry.last_contact())
            });
            let cause = entry
                .reason(target)
                .or(lockout.map(|lockout| lockout.reason()))
                .or_else(|| cause_of_absence(standing, judgement, target))
                .unwrap_or_else(|| online_causes[&standing.relay]);
            by_reason.add((ReasonKey::of(cause), state), 1, [edge]);
        }

        let departed = edges.departed_counts(target);
        for (state, count) in [(EdgeState::Offline, departed.offline), (EdgeState::Failed, departed.failed)] {
            if count > 0 {
                lagging += count;
                let cause = "away for so long that the center dropped its name";
                by_reason.add((ReasonKey::of(cause), state), count, []);
            }
        }
        let by_relay = describe(by_relay, |relay| relay);
        let by_label = describe(by_label, |label| label);
        let by_reason = describe(by_reason, |reason| reason.text);
        Ok(Why {
            channel: name,
            version: target.version,
            lagging,
            left: departed.left,
            by_relay,
            by_label,
            by_reason,
        })
    }))
}

fn describe<Key: Ord + Hash>(
    groups: Groups<(Key, EdgeState)>,
    name_of: impl Fn(&Key) -> &str,
) -> Vec<LagGroup> {
    let mut described = Vec::new();
    for Group { key: (key, state), count, examples } in groups.largest(MAX_GROUPS) {
        described.push(LagGroup { name: name_of(&key).to_owned(), state, count, examples });
    }
    described
}

/// Why an online edge behind the relay on `link` has not answered `version`.
fn cause_while_online(channel: &Channel, link: Option<LinkId>, version: Version) -> &'static str {
    match link {
        Some(link) if channel.feed().has_diverged(link) => "its relay holds another history",
        Some(link) if channel.feed().confirmed_by(link) >= version => "online, and has not answered yet",
        _ => "its relay is still receiving the version",
    }
}

/// Why an edge could not have answered, if it could not.
fn cause_of_absence(standing: &Standing, judgement: Judgement, target: Target) -> Option<&'static str> {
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
