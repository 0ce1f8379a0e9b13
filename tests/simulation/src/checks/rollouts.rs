//! Who sees a value that is rolling out.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::{Run, Subscriber, digest, require};
use crate::facts::{Channel, Content, Fact, MARKER_KEY, Rule};

pub(super) fn values_stay_inside_their_waves(run: &Run) -> Result<(), String> {
    let channels: BTreeSet<Channel> = run.writes.values().map(|(channel, _)| *channel).collect();
    for channel in channels {
        for (write, content, waves) in run.publishes(channel).filter(|(.., waves)| !waves.is_empty()) {
            check_rollout(run, channel, write, content, waves)?;
        }
    }
    Ok(())
}

fn check_rollout(
    run: &Run,
    channel: Channel,
    write: usize,
    content: &Content,
    waves: &[String],
) -> Result<(), String> {
    let (marker, digest) = (&content[MARKER_KEY], digest(content));
    let (mut rules, mut holders) = (Vec::<&Rule>::new(), BTreeSet::new());
    let (mut may_widen, mut is_calm) = (false, false);
    for fact in run.facts() {
        match fact {
            Fact::Calm => is_calm = true,
            Fact::Submitted { write: own, .. } if *own == write => may_widen = run.restores > 0 && !is_calm,
            Fact::Promoted { channel: own } => may_widen |= *own == channel,
            Fact::Holds { edge, version, content: held } if held == content => {
                _ = holders.insert((edge, version))
            }
            Fact::Acked { edge, version } => may_widen |= holders.contains(&(edge, version)),
            Fact::Transferred { channel: own, stable, rule, .. } if *own == channel => {
                if stable.as_ref() == Some(&digest) {
                    require!(may_widen, "{marker} was released with no ack");
                    return Ok(());
                }
                let Some(rule) = rule.as_ref().filter(|rule| rule.digest == digest) else { continue };
                let fits = |opened: &usize| fits_waves(run, channel, rule, &waves[..*opened], is_calm);
                let opened = (1..waves.len()).find(fits);
                require!(
                    opened.is_some() || rule.max_rank == Some(u64::MAX),
                    "{rule:?} is no step of the plan {waves:?}"
                );
                require!(
                    opened == Some(1) || may_widen,
                    "{rule:?} passed the first of {waves:?} with no ack"
                );
                rules.push(rule);
            }
            Fact::Sent { edge, marker: sent, region, linked } if sent == marker => {
                let admitted = rules.iter().any(|rule| admits(rule, &run.edges[edge], region));
                require!(admitted, "edge {edge} in {region} was sent {marker}, outside {:?}", rules.last());
                require!(*linked, "a relay that was cut off sent {marker} to edge {edge}");
            }
            _ => {}
        }
    }
    Ok(())
}

/// Whether the waves in `opened`, which do not include the last, account for all that `rule` admits.
fn fits_waves(run: &Run, channel: Channel, rule: &Rule, opened: &[String], is_calm: bool) -> bool {
    let share = opened.iter().filter_map(|wave| wave.strip_suffix('%')?.parse::<usize>().ok()).max();
    let fits_share = |max_rank: u64| {
        let ranks: Vec<_> = run.tracked(channel).filter_map(|edge| rank(rule, &run.edges[&edge])).collect();
        let admitted = ranks.iter().filter(|rank| **rank <= max_rank).count();
        // A share is of the edges that the center believes online, which only in the calm are all.
        let is_small_enough = |share: usize| !is_calm || admitted <= (share * ranks.len()).div_ceil(100);
        let is_narrow = |share: usize| u128::from(max_rank) <= (share as u128 * (1 << 64)).div_ceil(100);
        share.is_some_and(|share| (ranks.contains(&max_rank) || is_narrow(share)) && is_small_enough(share))
    };
    rule.labels.iter().all(|label| opened.contains(label))
        && rule.regions.iter().all(|region| opened.contains(&format!("region={region}")))
        && rule.max_rank.is_none_or(fits_share)
}

/// `None` for an observer.
fn rank(rule: &Rule, subscriber: &Subscriber) -> Option<u64> {
    let name = format!("{}\n{}", subscriber.channel, subscriber.id?);
    let hash = Sha256::digest([&rule.version.to_be_bytes(), name.as_bytes()].concat());
    hash.first_chunk().map(|first| u64::from_be_bytes(*first).wrapping_sub(rule.origin))
}

fn admits(rule: &Rule, subscriber: &Subscriber, region: &String) -> bool {
    let Some(rank) = rank(rule, subscriber) else { return false };
    rule.labels.iter().any(|label| label == subscriber.label)
        || rule.regions.contains(region)
        || Some(rank) <= rule.max_rank
}
