//! Reading and writing the channel in a call's path, which is the one that its token was checked against.

use deltafan_api::{BlobChange, ErrorCode, PublishRequest, Published, Refusal};
use deltafan_core::Change;
use deltafan_core::limits::MIN_BLOB_BYTES;
use http::StatusCode;
use serde::Serialize;

use super::caller::{Admin, ChannelCaller, Publisher};
use super::refusal::ApiResult;
use super::reply::Reply;
use super::upload::Upload;
use super::viewers::MaySee;
use crate::active::Kept;
use crate::machine::{Idempotency, Read, Request, Write, Writer};

impl<Role> ChannelCaller<Role> {
    /// Asks a question about the channel, and replies with what the caller may see of the result.
    pub(super) async fn read<Body>(&self, question: Read<Body>) -> ApiResult<Reply<Body>>
    where
        Role: MaySee<Body>,
        Body: Serialize + Send + 'static,
    {
        let body = self.ask(Request::read(self.channel.clone(), question)).await?;
        self.reply(body).await
    }
}

impl ChannelCaller<Publisher> {
    /// Makes a write, and replies with its result.
    pub(super) async fn write<Body>(&self, upload: Upload<Write<Body>>) -> ApiResult<Reply<Body>>
    where
        Body: Serialize + Send + 'static,
    {
        let request = Request::write(self.channel.clone(), self.writer(upload.idempotency), upload.body);
        let body = self.ask_keeping(request, upload.kept).await?;
        self.reply(body).await
    }

    /// As [`Self::write`], for a write that may make a version. The status is 201 if it does.
    pub(super) async fn write_version(
        &self,
        upload: Upload<Write<Published>>,
    ) -> ApiResult<Reply<Published>> {
        self.commit_version(upload.body, self.writer(upload.idempotency), upload.kept).await
    }

    /// As [`Self::write_version`], for changes to keys, whose values may be blobs.
    pub(super) async fn publish(&self, upload: Upload<PublishRequest>) -> ApiResult<Reply<Published>> {
        let Upload { body: mut request, idempotency, mut kept } = upload;
        let mut writer = self.writer(idempotency);
        self.store_large_values(&mut request, &mut kept).await?;
        self.hold_blobs(&request.blobs, &mut writer, &mut kept).await?;
        self.commit_version(Write::publish(request), writer, kept).await
    }

    async fn commit_version(
        &self,
        write: Write<Published>,
        writer: Writer,
        kept: Kept,
    ) -> ApiResult<Reply<Published>> {
        let published = self.ask_keeping(Request::write(self.channel.clone(), writer, write), kept).await?;
        let status = if published.created { StatusCode::CREATED } else { StatusCode::OK };
        Ok(self.reply(published).await?.with_status(status))
    }

    fn writer(&self, idempotency: Option<Idempotency>) -> Writer {
        Writer {
            author: self.author(),
            is_admin: self.is::<Admin>(),
            token: self.claims.id.parse().ok(),
            idempotency,
            ..Writer::default()
        }
    }

    /// Turns the large values in a publish's body into blobs.
    async fn store_large_values(&self, request: &mut PublishRequest, kept: &mut Kept) -> ApiResult<()> {
        let is_large =
            |change: &mut Change| change.value.as_ref().is_some_and(|value| value.len() >= MIN_BLOB_BYTES);
        let large: Vec<Change> = request.changes.extract_if(.., is_large).collect();
        for Change { key, value } in large {
            let (blob, hold) =
                self.center.blobs.put(&self.channel, &value.unwrap_or_default().into()).await?;
            request.blobs.push(BlobChange::new(key, blob));
            kept.holds.push(hold);
        }
        Ok(())
    }

    /// Keeps the blobs that a publish names from being collected, and checks that the store has each of them.
    async fn hold_blobs(&self, named: &[BlobChange], writer: &mut Writer, kept: &mut Kept) -> ApiResult<()> {
        if named.is_empty() {
            return Ok(());
        }
        let channel = &self.channel;
        let hold = kept.holds.push_mut(self.center.blobs.hold(channel));
        hold.add(named.iter().map(|change| change.sha256)).await;
        for change in named {
            let BlobChange { key, sha256, bytes } = change;
            let stored = self.center.blobs.open(channel, *sha256).await?;
            let Some(stored) = stored.filter(|stored| stored.blob() == change.blob()) else {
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
