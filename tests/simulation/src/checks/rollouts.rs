//! Who sees a value that is rolling out.

use sha2::{Digest, Sha256};

use super::{Run, Subscriber, digest, require};
use crate::facts::{Cause, Content, Edge, Fact, MARKER_KEY, Rule, STATE, Write};

pub(super) fn values_stay_inside_their_waves(run: &Run) -> Result<(), String> {
    for (_, content, plan) in run.publishes() {
        if let Some(plan) = plan {
            check_rollout(run, content, &plan.waves)?;
        }
    }
    Ok(())
}

fn check_rollout(run: &Run, content: &Content, waves: &[String]) -> Result<(), String> {
    let marker = &content[MARKER_KEY];
    let digest = digest(content);
    let has_it =
        |version: &u64| run.lineage.versions.get(&(STATE, *version)).is_some_and(|it| it.digest == digest);
    let is_named = |to: u64| run.writes.values().any(|(_, what)| **what == Write::Rollback { to: Some(to) });
    let mut rules = Vec::<&Rule>::new();
    let mut may_widen = false;
    let mut calm_fleet = None;
    for fact in run.facts() {
        match fact {
            Fact::Calm { running } => calm_fleet = Some(&running[..]),
            // An operator may name any version for a rollback, which then goes to everyone.
            Fact::Stored { cause: Cause::Rollback { to }, .. } if has_it(to) && is_named(*to) => {
                return Ok(());
            }
            Fact::Promoted { .. } => may_widen = true,
            Fact::Acked { edge, version } if run.edges[edge].channel == STATE => may_widen |= has_it(version),
            Fact::Transferred { channel, stable, rule, .. } if *channel == STATE => {
                if stable.as_ref().is_some_and(has_it) {
                    require!(may_widen, "{marker} was released with no ack");
                    return Ok(());
                }
                let Some(rule) = rule.as_ref().filter(|rule| has_it(&rule.version)) else { continue };
                let opened =
                    (1..waves.len()).find(|opened| fits_waves(run, rule, &waves[..*opened], calm_fleet));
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
fn fits_waves(run: &Run, rule: &Rule, opened: &[String], calm_fleet: Option<&[Edge]>) -> bool {
    let share = opened.iter().filter_map(|wave| wave.strip_suffix('%')?.parse::<usize>().ok()).max();
    let fits_share = |max_rank: u64| {
        let edges = run.tracked(STATE).filter(|edge| calm_fleet.is_none_or(|running| running.contains(edge)));
        let ranks: Vec<_> = edges.filter_map(|edge| rank(rule, &run.edges[&edge])).collect();
        let admitted = ranks.iter().filter(|rank| **rank <= max_rank).count();
        // A share is of the edges that the center knows, which only in the calm are those that run.
        let is_small_enough =
            |share: usize| calm_fleet.is_none() || admitted <= (share * ranks.len()).div_ceil(100);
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

pub(super) fn admits(rule: &Rule, subscriber: &Subscriber, region: &String) -> bool {
    let Some(rank) = rank(rule, subscriber) else { return false };
    rule.labels.iter().any(|label| label == subscriber.label)
        || rule.regions.contains(region)
        || Some(rank) <= rule.max_rank
}
