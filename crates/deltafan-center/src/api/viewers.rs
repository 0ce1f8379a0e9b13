//! What a viewer does not get: anything against which to test a guess at a value.
//!
//! That is every digest and size, and on a secret channel also what edges say, since they may quote a value.

use std::collections::BTreeMap;

use deltafan_api::{ChannelInfo, EdgeDetail, EdgeState, Event, Reason, Refusal};
use deltafan_core::ChannelName;
use serde_json::Value;

use crate::active::Active;
use crate::events::end_before_quote;
use crate::machine::{Reply, has_private_key};

const HIDDEN: &str = "(hidden: the channel is secret)";
const HIDDEN_KEY: &str = "(hidden: it quotes a private key)";
/// A run of this many hex digits may be a digest or a hash, or enough of one.
const HASH_DIGITS: usize = 16;

/// Something that an edge said, and its channel if that is not the one asked about.
type Quote<'a> = (Option<&'a ChannelName>, &'a mut String);

pub(super) async fn withhold(
    reply: &mut Reply,
    asked_about: Option<&ChannelName>,
    center: &Active,
    token_id: &str,
) -> Result<(), Refusal> {
    hide(strip(reply), asked_about, center, token_id).await
}

/// An event may be from before its channel was secret.
pub(super) async fn withhold_from_events(
    events: &mut [Event],
    center: &Active,
    token_id: &str,
) -> Result<(), Refusal> {
    let mut quotes = Vec::new();
    for event in events {
        end_before_quote(event);
        let Event { channel, details, .. } = event;
        let Some(Value::Array(reasons)) = details.get_mut("reasons") else { continue };
        for reason in reasons {
            if let Some(Value::String(said)) = reason.get_mut("reason") {
                quotes.push((channel.as_ref(), said));
            }
        }
    }
    hide(quotes, None, center, token_id).await
}

async fn hide(
    quotes: Vec<Quote<'_>>,
    asked_about: Option<&ChannelName>,
    center: &Active,
    token_id: &str,
) -> Result<(), Refusal> {
    let mut is_secret = BTreeMap::new();
    for (channel, text) in quotes {
        let Some(channel) = channel.or(asked_about) else { continue };
        if !is_secret.contains_key(channel) {
            is_secret.insert(channel, center.is_secret(token_id, channel).await?);
        }
        *text = if is_secret[channel] {
            HIDDEN.to_owned()
        } else if has_private_key(text) {
            HIDDEN_KEY.to_owned()
        } else {
            without_hashes(text)
        };
    }
    Ok(())
}

/// Removes digests and sizes, and gives what edges said. Every kind of reply is named, so that a new one is judged.
fn strip(reply: &mut Reply) -> Vec<Quote<'_>> {
    let mut said: Vec<&mut String> = Vec::new();
    let strip_channel = |info: &mut ChannelInfo| (info.digest, info.bytes) = (None, None);
    match reply {
        Reply::Channel(info) => strip_channel(info),
        Reply::Channels(list) => list.channels.iter_mut().for_each(strip_channel),
        Reply::Diff(diff) => {
            diff.keys.iter_mut().for_each(|key| (key.old_bytes, key.new_bytes) = (None, None))
        }
        Reply::Audit(audit) => audit.edges.iter_mut().for_each(|edge| edge.digest = None),
        Reply::History(history) => {
            for version in &mut history.versions {
                version.digest = None;
                said.extend(texts(&mut version.reasons));
            }
        }
        Reply::Status(status) => said.extend(texts(&mut status.reasons)),
        Reply::Rollout(rollout) => said.extend(texts(&mut rollout.reasons)),
        Reply::Why(why) => {
            let failed = why.by_reason.iter_mut().filter(|group| group.state == EdgeState::Failed);
            said.extend(failed.map(|group| &mut group.name));
        }
        Reply::Results(results) => said.extend(results.edges.iter_mut().flat_map(|edge| &mut edge.output)),
        Reply::Edges(list) => {
            said.extend(
                list.edges.iter_mut().flat_map(|edge| edge.reason.iter_mut().chain(&mut edge.result)),
            );
        }
        Reply::Edge(edge) => return strip_edge(edge).collect(),
        Reply::EdgeSearch(found) => return found.edges.iter_mut().flat_map(strip_edge).collect(),
        Reply::Settings(_)
        | Reply::Bookmarks(_)
        | Reply::IsSecret(_)
        | Reply::Convergence(_)
        | Reply::PrefixStatus(_) => {}
        // No call of a viewer's gives these.
        Reply::Published(_)
        | Reply::Value(_)
        | Reply::Blobs(_)
        | Reply::Keys(_)
        | Reply::DryRun(_)
        | Reply::Retried(_)
        | Reply::Forgotten(_)
        | Reply::IsCounted(_)
        | Reply::Recovered(_) => {}
    }
    said.into_iter().map(|text| (None, text)).collect()
}

fn texts(reasons: &mut [Reason]) -> impl Iterator<Item = &mut String> {
    reasons.iter_mut().map(|it| &mut it.reason)
}

fn strip_edge(edge: &mut EdgeDetail) -> impl Iterator<Item = Quote<'_>> {
    edge.channels.iter_mut().flat_map(|place| {
        place.applied_digest = None;
        let channel = Some(&place.channel);
        place.reason.iter_mut().chain(&mut place.result).map(move |text| (channel, text))
    })
}

/// An edge may name the digest that it expected, or a large value's hash.
fn without_hashes(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for piece in text.split_inclusive(|it: char| !it.is_ascii_hexdigit()) {
        let rest = piece.trim_start_matches(|it: char| it.is_ascii_hexdigit());
        let is_hash = piece.len() - rest.len() >= HASH_DIGITS;
        shown.extend(if is_hash { ["(hash)", rest] } else { ["", piece] });
    }
    shown
}
