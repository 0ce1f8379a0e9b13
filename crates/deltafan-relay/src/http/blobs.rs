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
    (channel, blob): (&ChannelName, ValueHash),
    key: &UpdateKey,
    state: &RelayState,
) -> Result<Response, HttpError> {
    let (base, offset) = (optional("base", &query.base)?, optional("offset", &query.offset)?.unwrap_or(0));
    let update = optional("since", &query.since)?.zip(optional("version", &query.version)?);
    let is_held = state.blobs.stores.get(channel).is_some_and(|store| store.find(blob).is_some());
    // A balancer may have brought the request here, or the relay has restarted since it sent the update.
    if let Some(difference) = update.filter(|_| !is_held).and_then(|update| find(channel, update, key, state))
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

/// Only who was sent the update knows the hash of its pack, so anyone may have the pack made.
fn find(
    channel: &ChannelName,
    (from, to): (Version, Version),
    key: &UpdateKey,
    state: &RelayState,
) -> Option<Difference> {
    let view = state.views.get(channel)?;
    let from = if from.is_zero() { None } else { Some(view.find(from).filter(|_| from < to)?) };
    Difference::signed_by(key, from, &view.find(to).cloned().or_else(|| state.fallbacks.find(channel, to))?)
}
