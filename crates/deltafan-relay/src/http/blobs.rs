//! Blocks of blobs, which edges fetch beside their streams.

use std::time::Instant;

use deltafan_core::{ChannelName, UpdateKey, ValueHash, Version, pack::block::BlockName, protocol::code};
use deltafan_server::HttpError;

use super::{
    Response,
    query::{Query, optional},
    reply,
};
use crate::{blobs::NoBlock, fanout::Difference, state::RelayState, wire::Format};

pub(super) async fn respond(
    query: &Query<'_>,
    channel: &ChannelName,
    blob: ValueHash,
    key: &UpdateKey,
    state: &RelayState,
) -> Result<Response, HttpError> {
    let base = optional("base", &query.base)?;
    let offset = optional("offset", &query.offset)?.unwrap_or(0);
    let since = optional("since", &query.since)?;
    let version = optional("version", &query.version)?;
    let is_held = state.blobs.stores.get(channel).is_some_and(|store| store.find(blob).is_some());
    // The blob may be the pack of an update that another relay sent, or that this one sent before a restart.
    // Encoding that update makes the pack again.
    if !is_held
        && let Some(since) = since
        && let Some(version) = version
        && let Some(difference) = find_update(channel, since, version, key, state)
    {
        state.encodings.of(&difference, Format::PackedBody, Instant::now()).finished().await;
    }
    match state.blobs.block(channel, BlockName { blob, base, offset }).await {
        Ok(block) => {
            state.metrics.sent_bytes.inc_by(block.len() as u64);
            Ok(reply::with_body("application/octet-stream", block))
        }
        Err(NoBlock::Unavailable(cause)) => Err(HttpError::unavailable(code::UNAVAILABLE, cause)),
        Err(NoBlock::Gone) => {
            let refusal =
                HttpError::not_found(code::NO_BLOB, "the channel has no such blob now; subscribe again");
            Ok(reply::refuse(&refusal))
        }
    }
}

/// Finds the update between two versions. Any edge may have its pack made, because only an edge that was sent
/// the update knows the hash by which to fetch the pack.
fn find_update(
    channel: &ChannelName,
    from: Version,
    to: Version,
    key: &UpdateKey,
    state: &RelayState,
) -> Option<Difference> {
    let view = state.views.get(channel)?;
    let from = if from.is_zero() { None } else { Some(view.find(from).filter(|_| from < to)?) };
    let to = view.find(to).cloned().or_else(|| state.fallbacks.find(channel, to))?;
    Difference::signed_by(key, from, &to)
}
