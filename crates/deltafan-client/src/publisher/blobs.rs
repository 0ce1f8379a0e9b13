//! Publishing large values: each is uploaded by itself, unless the channel has it, and the publish then names them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use deltafan_api::{BlobChange, DryRun, ErrorCode, PublishRequest, Published, Uploaded};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Blob, Change, ChannelName, Value};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;

use super::call::{Advance, Call, Effect};
use super::{Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

const UPLOADS_AT_ONCE: usize = 2;
/// Before it uploads a value of this size or more, the publisher asks whether the center has it. Sending a smaller one
/// is quicker than asking.
const ASK_FIRST_BYTES: u64 = 1 << 20;
/// A center that restarts forgets the blobs that wait for a publish, and they must then be uploaded again.
const PUBLISH_ATTEMPTS: usize = 3;
/// A dry run compares values up to this size as text, until it has compared about [`COMPARED_TOTAL_BYTES`].
const COMPARED_BYTES: u64 = 256 << 10;
const COMPARED_TOTAL_BYTES: u64 = 8 << 20;

/// A value that is uploaded by itself, and the name that the publish gives it.
struct Upload {
    blob: Blob,
    value: Value,
}

impl Publisher {
    /// [`Self::publish`] for values of any size, which need not be in memory. `options` gives all but the changes.
    pub async fn publish_values(
        &self,
        channel: &ChannelName,
        changes: &[Change<Value>],
        options: &PublishRequest,
    ) -> Result<Published> {
        let (request, uploads) = to_request(changes, options, |value| value.len() < MIN_BLOB_BYTES as u64)?;
        let mut attempts = 0;
        loop {
            attempts += 1;
            self.upload_all(channel, &uploads).await?;
            match self.publish(channel, &request).await {
                Err(error) if error.code() == Some(ErrorCode::MissingBlob) && attempts < PUBLISH_ATTEMPTS => {
                }
                result => return result,
            }
        }
    }

    /// What [`Self::publish_values`] would change, and who would get it. It uploads nothing.
    pub async fn dry_run_values(
        &self,
        channel: &ChannelName,
        changes: &[Change<Value>],
        options: &PublishRequest,
    ) -> Result<DryRun> {
        let mut compared_bytes = 0;
        let is_listed = |value: &Value| {
            if value.len() > COMPARED_BYTES {
                return false;
            }
            compared_bytes += value.len();
            value.len() < MIN_BLOB_BYTES as u64 || compared_bytes <= COMPARED_TOTAL_BYTES
        };
        let (request, _uploads) = to_request(changes, options, is_listed)?;
        self.dry_run(channel, &request).await
    }

    async fn upload_all(&self, channel: &ChannelName, uploads: &[Upload]) -> Result<()> {
        let total_bytes = uploads.iter().map(|upload| upload.blob.bytes).sum();
        let done_bytes = Arc::new(AtomicU64::new(0));
        let mut running = Vec::new();
        for upload in uploads {
            let done_bytes = Arc::clone(&done_bytes);
            let on_upload = self.on_upload.clone();
            // An attempt that is repeated counts only from where the one before had got.
            let furthest = AtomicU64::new(0);
            let advance = move |sent: u64| {
                let more = sent.saturating_sub(furthest.fetch_max(sent, Ordering::Relaxed));
                on_upload.call(done_bytes.fetch_add(more, Ordering::Relaxed) + more, total_bytes);
            };
            running.push(self.upload(channel, upload, Arc::new(advance)));
        }
        stream::iter(running).buffer_unordered(UPLOADS_AT_ONCE).try_collect().await
    }

    async fn upload(&self, channel: &ChannelName, upload: &Upload, advance: Advance) -> Result<()> {
        let Upload { blob, value } = upload;
        if blob.bytes >= ASK_FIRST_BYTES {
            let question = Call::get(&["channels", channel.as_str(), "blobs", &blob.sha256.to_string()]);
            match self.call(question).await {
                Err(error) if error.code() == Some(ErrorCode::NotFound) => {}
                found => return found.map(|Uploaded { bytes, .. }| advance(bytes)),
            }
        }
        // An upload counts as a read, since nobody sees a blob until a publish names it.
        let call = Call::new(Method::POST, Effect::Read, &["channels", channel.as_str(), "blobs"]);
        let uploaded: Uploaded = self.call(call.streamed(value.clone(), advance)).await?;
        if uploaded.sha256 == blob.sha256 {
            return Ok(());
        }
        Err(PublisherError::Invalid("a file changed while it was being read; nothing was published".into()))
    }
}

/// Makes the request, and gives it with the uploads that it needs. It holds the values for which `is_listed` is true,
/// and names the others as blobs.
fn to_request(
    changes: &[Change<Value>],
    options: &PublishRequest,
    mut is_listed: impl FnMut(&Value) -> bool,
) -> Result<(PublishRequest, Vec<Upload>)> {
    let mut request = PublishRequest { changes: Vec::new(), blobs: Vec::new(), ..options.clone() };
    let mut uploads = Vec::new();
    for Change { key, value } in changes.iter().cloned() {
        match value {
            Some(value) if !is_listed(&value) => {
                let blob = Blob { sha256: value.hash(), bytes: value.len() };
                request.blobs.push(BlobChange::new(key, blob));
                uploads.push(Upload { blob, value });
            }
            value => {
                let unreadable =
                    |cause| PublisherError::Invalid(format!("cannot read the value of {key:?}: {cause}"));
                let value = value.map(|value| value.load().map_err(unreadable)).transpose()?;
                request.changes.push(Change { key, value });
            }
        }
    }
    Ok((request, uploads))
}
