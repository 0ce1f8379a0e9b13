//! A channel's past.

use deltafan_api::{Diff, DiffQuery, History, HistoryQuery};

use crate::api::caller::{ChannelCaller, Publisher, Viewer};
use crate::api::input::Query;
use crate::api::openapi::ChannelPath;
use crate::api::response::ApiResult;
use crate::machine::Read;

/// Lists versions, newest first.
#[utoipa::path(get, path = "/v1/channels/{channel}/versions", tag = "history",
    params(ChannelPath, HistoryQuery),
    responses((status = 200, description = "One page.", body = History)))]
pub(in crate::api) async fn list_versions(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<HistoryQuery>,
) -> ApiResult {
    caller.read(Read::History(query)).await
}

/// Compares two versions. A viewer sees which keys differ, but no text.
#[utoipa::path(get, path = "/v1/channels/{channel}/diff", tag = "history",
    params(ChannelPath, DiffQuery),
    responses((status = 200, description = "One page.", body = Diff)))]
pub(in crate::api) async fn diff(caller: ChannelCaller<Viewer>, Query(query): Query<DiffQuery>) -> ApiResult {
    caller.read(Read::Diff { query, with_text: caller.is::<Publisher>() }).await
}
