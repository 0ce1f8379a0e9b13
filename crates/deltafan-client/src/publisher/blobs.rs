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
/// A smaller value is quicker sent than asked about.
const ASK_FIRST_BYTES: u64 = 1 << 20;
/// A center that restarts forgets which blobs wait for a publish.
const PUBLISH_ATTEMPTS: usize = 3;
/// A dry run compares values up to this size as text, until it has compared about the total.
const COMPARED_BYTES: u64 = 256 << 10;
const COMPARED_TOTAL_BYTES: u64 = 8 << 20;

impl Publisher {
    /// [`Self::publish`] for values of any size, which need not be in memory. `options` gives all but the changes.
    pub async fn publish_values(
        &self,
        channel: &ChannelName,
        changes: &[Change<Value>],
        options: &PublishRequest,
    ) -> Result<Published> {
        let (request, large) = to_request(changes, options, |value| value.len() < MIN_BLOB_BYTES as u64)?;
        let mut attempts = 1..;
        loop {
            self.upload_all(channel, &large).await?;
            match self.publish(channel, &request).await {
                Err(error)
                    if error.code() == Some(ErrorCode::MissingBlob)
                        && attempts.next() < Some(PUBLISH_ATTEMPTS) => {}
                outcome => return outcome,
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
            compared_bytes += if value.len() <= COMPARED_BYTES { value.len() } else { 0 };
            value.len() < MIN_BLOB_BYTES as u64
                || (value.len() <= COMPARED_BYTES && compared_bytes <= COMPARED_TOTAL_BYTES)
        };
        self.dry_run(channel, &to_request(changes, options, is_listed)?.0).await
    }

    async fn upload_all(&self, channel: &ChannelName, values: &[(Blob, Value)]) -> Result<()> {
        let (done, total) = (Arc::new(AtomicU64::new(0)), values.iter().map(|(blob, _)| blob.bytes).sum());
        let upload = |(blob, value): &(Blob, Value)| {
            // An attempt that is repeated counts only from where the one before had got.
            let (done, furthest, report) = (Arc::clone(&done), AtomicU64::new(0), self.on_upload.clone());
            let advance = move |sent: u64| {
                let more = sent.saturating_sub(furthest.fetch_max(sent, Ordering::Relaxed));
                report.call(done.fetch_add(more, Ordering::Relaxed) + more, total);
            };
            self.upload(channel, *blob, value.clone(), Arc::new(advance))
        };
        let uploads: Vec<_> = values.iter().map(upload).collect();
        stream::iter(uploads).buffer_unordered(UPLOADS_AT_ONCE).try_collect().await
    }

    async fn upload(&self, channel: &ChannelName, blob: Blob, value: Value, advance: Advance) -> Result<()> {
        if blob.bytes >= ASK_FIRST_BYTES {
            match self
                .call(Call::get(&["channels", channel.as_str(), "blobs", &blob.sha256.to_string()]))
                .await
            {
                Err(error) if error.code() == Some(ErrorCode::NotFound) => {}
                found => return found.map(|Uploaded { bytes, .. }| advance(bytes)),
            }
        }
        let call = Call::new(Method::POST, Effect::Read, &["channels", channel.as_str(), "blobs"]);
        let uploaded: Uploaded = self.call(call.streamed(value, advance)).await?;
        if uploaded.sha256 == blob.sha256 {
            return Ok(());
        }
        Err(PublisherError::Invalid("a file changed while it was being read; nothing was published".into()))
    }
}

/// The request, and the values that it names as blobs.
fn to_request(
    changes: &[Change<Value>],
    options: &PublishRequest,
    mut is_listed: impl FnMut(&Value) -> bool,
) -> Result<(PublishRequest, Vec<(Blob, Value)>)> {
    let (mut request, mut large) =
        (PublishRequest { changes: Vec::new(), blobs: Vec::new(), ..options.clone() }, Vec::new());
    for Change { key, value } in changes.iter().cloned() {
        match value {
            Some(value) if !is_listed(&value) => {
                let blob = Blob { sha256: value.hash(), bytes: value.len() };
                request.blobs.push(BlobChange::new(key, blob));
                large.push((blob, value));
            }
            value => {
                let unreadable =
                    |cause| PublisherError::Invalid(format!("cannot read the value of {key:?}: {cause}"));
                let value = value.map(|value| value.load().map_err(unreadable)).transpose()?;
                request.changes.push(Change { key, value });
            }
        }
    }
    Ok((request, large))
}
