//! Who sees a value that is rolling out.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::{Run, Subscriber, digest, require};
use crate::facts::{Channel, Fact, MARKER_KEY, Rule};

pub(super) fn values_stay_inside_their_waves(run: &Run) -> Result<(), String> {
    let channels: BTreeSet<Channel> = run.writes.values().map(|(channel, _)| *channel).collect();
    for channel in channels {
        for (_, content, waves) in run.publishes(channel).filter(|(.., waves)| !waves.is_empty()) {
            check_rollout(run, channel, &content[MARKER_KEY], &digest(content), waves)?;
        }
    }
    Ok(())
}

fn check_rollout(
    run: &Run,
    channel: Channel,
    marker: &str,
    digest: &str,
    waves: &[String],
) -> Result<(), String> {
    let (mut rules, mut promoted) = (Vec::<&Rule>::new(), false);
    let mut ever_acked = BTreeSet::new();
    for fact in run.facts() {
        match fact {
            Fact::Promoted { channel: own } => promoted |= *own == channel,
            Fact::Acked { edge, version } if run.edges[edge].channel == channel => {
                ever_acked.insert(*version);
            }
            Fact::Transferred { channel: own, stable, rule, .. } if *own == channel => {
                let released = stable.as_deref() == Some(digest);
                let rule = rule.as_ref().filter(|rule| rule.digest == digest);
                if let Some(first) = rules.first().filter(|_| !promoted && run.restores == 0) {
                    let widened = released || rule.is_some_and(|rule| rule != *first);
                    require!(
                        !widened || ever_acked.contains(&first.version),
                        "{marker} passed a wave with no ack"
                    );
                }
                if released {
                    return Ok(());
                }
                if let Some(rule) = rule {
                    require!(fits_plan(rule, waves), "{rule:?} is no step of the plan {waves:?}");
                    rules.push(rule);
                }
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

fn fits_plan(rule: &Rule, waves: &[String]) -> bool {
    rule.labels.iter().all(|label| waves.contains(label))
        && rule.regions.iter().all(|region| waves.contains(&format!("region={region}")))
}

fn admits(rule: &Rule, subscriber: &Subscriber, region: &String) -> bool {
    let Some(id) = subscriber.id else { return false };
    let hash = Sha256::digest(
        [&rule.version.to_be_bytes(), format!("{}\n{id}", subscriber.channel).as_bytes()].concat(),
    );
    let rank = hash.first_chunk().map(|first| u64::from_be_bytes(*first).wrapping_sub(rule.origin));
    rule.labels.iter().any(|label| label == subscriber.label)
        || rule.regions.contains(region)
        || rank <= rule.max_rank
}
