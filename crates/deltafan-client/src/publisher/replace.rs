//! Making a channel equal to some content, sending only what differs.

use std::collections::BTreeMap;

use deltafan_api::{DryRun, ErrorCode, KeysQuery, PublishRequest, Published};
use deltafan_core::{Change, ChannelName, Key, Manifest, Value, Version};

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
        content: &Manifest,
        options: &PublishRequest,
    ) -> Result<Published> {
        self.submit(channel, content, options, |changes, options| async move {
            self.publish_values(channel, &changes, &options).await
        })
        .await
    }

    /// What [`Self::replace`] would change, and who would get it.
    pub async fn dry_run_replace(
        &self,
        channel: &ChannelName,
        content: &Manifest,
        options: &PublishRequest,
    ) -> Result<DryRun> {
        self.submit(channel, content, options, |changes, options| async move {
            self.dry_run_values(channel, &changes, &options).await
        })
        .await
    }

    async fn submit<T, Sending: Future<Output = Result<T>>>(
        &self,
        channel: &ChannelName,
        content: &Manifest,
        options: &PublishRequest,
        send: impl Fn(Vec<Change<Value>>, PublishRequest) -> Sending,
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
            let request =
                PublishRequest { if_version, replace: false, refuse_mass_delete: true, ..options.clone() };
            match send(changes, request).await {
                Err(error)
                    if error.code() == Some(ErrorCode::VersionConflict) && options.if_version.is_none() => {}
                outcome => return outcome,
            }
        }
        send(content.snapshot(), PublishRequest { replace: true, ..options.clone() }).await
    }

    /// The newest version, and the changes that would turn it into `content`.
    async fn difference(
        &self,
        channel: &ChannelName,
        content: &Manifest,
    ) -> Result<(Version, Vec<Change<Value>>)> {
        let listing = self.all_keys(channel, KeysQuery::default()).await?;
        let mut theirs: BTreeMap<Key, String> =
            listing.keys.into_iter().map(|info| (info.key, info.sha256)).collect();
        let mut changes: Vec<Change<Value>> = content
            .iter_hashed()
            .filter(|(key, _, hash)| theirs.remove(*key).is_none_or(|sha256| sha256 != hex::encode(hash)))
            .map(|(key, value, _)| Change { key: key.clone(), value: Some(value.clone()) })
            .collect();
        changes.extend(theirs.into_keys().map(|key| Change { key, value: None }));
        Ok((listing.version, changes))
    }
}
