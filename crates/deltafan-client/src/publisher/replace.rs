//! Making a channel equal to some content, sending only what differs.

use std::collections::BTreeMap;

use deltafan_api::{DryRun, ErrorCode, KeysQuery, PublishRequest, Published};
use deltafan_core::{Change, ChannelName, Content, Key, Version};

use super::{Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

/// After losing this many races to other publishers, sending everything is the quicker way.
const DIFFERENCE_ATTEMPTS: usize = 3;

impl Publisher {
    /// Makes the channel equal to `content`, in one version, whatever others publish meanwhile.
    /// `options` gives everything but `changes` and `replace`.
    pub async fn replace(
        &self,
        channel: &ChannelName,
        content: &Content,
        options: &PublishRequest,
    ) -> Result<Published> {
        self.submit(channel, content, options, |request| async move { self.publish(channel, &request).await })
            .await
    }

    /// What [`Self::replace`] would change, and who would get it.
    pub async fn dry_run_replace(
        &self,
        channel: &ChannelName,
        content: &Content,
        options: &PublishRequest,
    ) -> Result<DryRun> {
        self.submit(channel, content, options, |request| async move { self.dry_run(channel, &request).await })
            .await
    }

    async fn submit<T, Sending: Future<Output = Result<T>>>(
        &self,
        channel: &ChannelName,
        content: &Content,
        options: &PublishRequest,
        send: impl Fn(PublishRequest) -> Sending,
    ) -> Result<T> {
        for _ in 0..DIFFERENCE_ATTEMPTS {
            let (base, changes) = match self.difference(channel, content).await {
                Err(error) if matches!(error.code(), Some(ErrorCode::NotFound | ErrorCode::VersionGone)) => {
                    break;
                }
                difference => difference?,
            };
            // A difference is right only on top of the version that it was taken from.
            if options.if_version.is_some_and(|expected| expected > base) {
                continue;
            }
            let if_version = options.if_version.or(Some(base));
            let request = PublishRequest {
                changes,
                if_version,
                replace: false,
                refuse_mass_delete: true,
                ..options.clone()
            };
            match send(request).await {
                Err(error)
                    if error.code() == Some(ErrorCode::VersionConflict) && options.if_version.is_none() => {}
                outcome => return outcome,
            }
        }
        send(PublishRequest { changes: content.snapshot(), replace: true, ..options.clone() }).await
    }

    /// The newest version, and the changes that would turn it into `content`.
    async fn difference(&self, channel: &ChannelName, content: &Content) -> Result<(Version, Vec<Change>)> {
        let listing = self.all_keys(channel, KeysQuery::default()).await?;
        let mut theirs: BTreeMap<Key, String> =
            listing.keys.into_iter().map(|info| (info.key, info.sha256)).collect();
        let mut changes: Vec<Change> = content
            .iter_hashed()
            .filter(|(key, _, hash)| theirs.remove(*key).is_none_or(|sha256| sha256 != hex::encode(hash)))
            .map(|(key, value, _)| Change::put(key.clone(), value.clone()))
            .collect();
        changes.extend(theirs.into_keys().map(Change::delete));
        Ok((listing.version, changes))
    }
}
