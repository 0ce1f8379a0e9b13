//! The calls under `/v1`. A handler's first argument says which roles may make it.

pub(super) mod blobs;
pub(super) mod channels;
pub(super) mod events;
pub(super) mod fleet;
pub(super) mod history;
pub(super) mod keys;
pub(super) mod publish;
pub(super) mod rollouts;
pub(super) mod status;
pub(super) mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post};
use deltafan_api::{BlobChange, ErrorCode, PublishRequest, Refusal};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Change, Key};
use serde::Deserialize;

use super::Api;
use super::caller::{Admin, ChannelCaller, Publisher};
use super::response::ApiResult;
use super::upload::Upload;
use crate::active::Kept;
use crate::machine::{Read, Request, Write, Writer};

pub(super) fn routes() -> Router<Arc<Api>> {
    let channel = |rest: &str| format!("/v1/channels/{{channel}}{rest}");
    Router::new()
        .route("/v1/channels", get(channels::list_channels))
        .route(&channel(""), get(channels::get_channel).delete(channels::delete_channel))
        .route(&channel("/settings"), get(channels::get_settings).patch(channels::change_settings))
        .route(&channel("/keys"), get(channels::list_keys))
        .route(
            &channel("/keys/{*key}"),
            get(channels::get_key).put(publish::put_key).delete(publish::delete_key),
        )
        .route(&channel("/versions"), get(history::list_versions).post(publish::publish))
        .route(&channel("/blobs"), post(blobs::upload_blob))
        .route(&channel("/blobs/{sha256}"), get(blobs::find_blob))
        .route(&channel("/dry-run"), post(publish::dry_run))
        .route(&channel("/rollback"), post(publish::roll_back))
        .route(&channel("/messages"), post(publish::send_message))
        .route(&channel("/messages/batch"), post(publish::send_batch))
        .route(&channel("/bookmarks"), get(channels::get_bookmarks))
        .route(&channel("/messages/{number}/results"), get(status::results))
        .route(&channel("/messages/{number}/cancel"), post(publish::cancel_message))
        .route(&channel("/retry"), post(status::retry))
        .route(&channel("/erase"), post(history::erase))
        .route(&channel("/diff"), get(history::diff))
        .route(&channel("/status"), get(status::get_status))
        .route(&channel("/edges"), get(status::list_edges))
        .route(&channel("/why"), get(status::why))
        .route(&channel("/convergence"), get(status::convergence))
        .route(&channel("/audit"), get(status::last_audit).post(status::run_audit))
        .route(&channel("/rollout"), get(rollouts::get_rollout))
        .route(&channel("/rollout/promote"), post(rollouts::promote))
        .route(&channel("/rollout/abort"), post(rollouts::abort))
        .route("/v1/status", get(status::prefix_status))
        .route("/v1/events", get(events::list_events))
        .route("/v1/fleet", get(fleet::get_fleet))
        .route("/v1/relays", get(fleet::list_relays))
        .route("/v1/edges", get(fleet::search_edges))
        .route("/v1/edges/{edge}", get(fleet::get_edge))
        .route("/v1/edges/{edge}/labels", post(tokens::label_edge))
        .route("/v1/edges/{edge}/readmit", post(tokens::readmit_edge))
        .route("/v1/edges/{edge}/tokens", delete(tokens::revoke_edge))
        .route("/v1/forget", post(fleet::forget))
        .route("/v1/recover", post(fleet::recover))
        .route("/v1/whoami", get(tokens::whoami))
        .route("/v1/tokens", get(tokens::list_tokens).post(tokens::create_token))
        .route("/v1/tokens/bulk", post(tokens::create_tokens))
        .route("/v1/tokens/{id}", delete(tokens::revoke_token))
        .route("/v1/revocations", post(tokens::revoke_tokens))
        .route("/v1/keys", get(keys::public_keys))
        .route("/v1/keys/generations", get(keys::list_generations))
        .route("/v1/keys/rotate", post(keys::rotate))
        .route("/v1/keys/retire", post(keys::retire))
        .route("/v1/backup", get(keys::backup))
}

/// The key in a path, slashes and all.
#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct KeyPath {
    /// The key, percent-encoded. A slash may stay as it is.
    #[param(value_type = String, min_length = 1, example = "main.conf")]
    key: Key,
}

/// The number in a path.
#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct MessagePath {
    /// The message's number, from the response that sent it.
    #[param(example = 1)]
    number: u64,
}

/// Runs a change and the recording of its event in a task of their own, so that both end even if the caller goes.
async fn to_its_end<Made: Send + 'static>(
    change: impl Future<Output = Result<Made, Refusal>> + Send + 'static,
) -> Result<Made, Refusal> {
    tokio::spawn(change).await.map_err(|cause| Refusal::new(ErrorCode::OutcomeUnknown, cause.to_string()))?
}

impl<Needs> ChannelCaller<Needs> {
    async fn read(&self, question: Read) -> ApiResult {
        self.ask(Request::Read(self.channel.clone(), question)).await
    }
}

impl ChannelCaller<Publisher> {
    async fn write<Body>(&self, upload: Upload<Body>, change: impl FnOnce(Body) -> Write) -> ApiResult {
        let Upload { body, idempotency, mut kept } = upload;
        let mut write = change(body);
        let mut writer = Writer {
            author: self.author(),
            is_admin: self.is::<Admin>(),
            token: self.claims.id.parse().ok(),
            idempotency,
            ..Writer::default()
        };
        if let Write::Publish(request) = &mut write {
            self.hold_blobs(request, &mut writer, &mut kept).await?;
        }
        self.ask_holding(Request::Write(self.channel.clone(), writer, write), kept).await
    }

    /// Makes blobs of a publish's large values, and sees that the store has every blob that it names.
    async fn hold_blobs(
        &self,
        request: &mut PublishRequest,
        writer: &mut Writer,
        kept: &mut Kept,
    ) -> ApiResult<()> {
        let (blobs, channel) = (&self.center.blobs, &self.channel);
        let is_large =
            |change: &mut Change| change.value.as_ref().is_some_and(|value| value.len() >= MIN_BLOB_BYTES);
        for Change { key, value } in request.changes.extract_if(.., is_large).collect::<Vec<_>>() {
            let (blob, hold) = blobs.put(channel, &value.unwrap_or_default().into()).await?;
            request.blobs.push(BlobChange::new(key, blob));
            kept.holds.push(hold);
        }
        if request.blobs.is_empty() {
            return Ok(());
        }
        let hold = kept.holds.push_mut(blobs.hold(channel));
        hold.add(request.blobs.iter().map(|named| named.sha256)).await;
        for named @ BlobChange { key, sha256, bytes } in &request.blobs {
            let Some(stored) =
                blobs.open(channel, *sha256).await?.filter(|stored| stored.blob() == named.blob())
            else {
                let message =
                    format!("{channel} has no blob {sha256} of {bytes} bytes for {key:?}; upload it first");
                writer.obstacle = Some(Refusal::new(ErrorCode::MissingBlob, message).into());
                break;
            };
            writer.fresh_bytes.insert(*sha256, stored.fresh_bytes());
        }
        Ok(())
    }
}
