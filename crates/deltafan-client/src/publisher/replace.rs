//! Making a channel equal to some content, sending only what differs.

use std::collections::BTreeMap;

use deltafan_api::{DryRun, ErrorCode, KeysQuery, PublishRequest, Published};
use deltafan_core::{Change, ChannelName, Key, Manifest, Value, Version};

use super::{Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

/// After losing this many races to other publishers, sending everything is the quicker way.
const DIFFERENCE_ATTEMPTS: usize = 3;

/// The changes that turn one version into the wanted content.
struct Difference {
    base: Version,
    changes: Vec<Change<Value>>,
}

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

    /// Gives `send` the difference from the newest version, or the whole content if that does not work out.
    async fn submit<T, Sending: Future<Output = Result<T>>>(
        &self,
        channel: &ChannelName,
        content: &Manifest,
        options: &PublishRequest,
        send: impl Fn(Vec<Change<Value>>, PublishRequest) -> Sending,
    ) -> Result<T> {
        for _ in 0..DIFFERENCE_ATTEMPTS {
            let Difference { base, changes } = match self.difference(channel, content).await {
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
                result => return result,
            }
        }
        send(content.snapshot(), PublishRequest { replace: true, ..options.clone() }).await
    }

    /// The difference from the newest version to `content`.
    async fn difference(&self, channel: &ChannelName, content: &Manifest) -> Result<Difference> {
        let listing = self.all_keys(channel, KeysQuery::default()).await?;
        let mut published_hashes: BTreeMap<Key, String> =
            listing.keys.into_iter().map(|info| (info.key, info.sha256)).collect();
        let mut changes = Vec::new();
        for (key, value, hash) in content.iter_hashed() {
            let published_hash = published_hashes.remove(key);
            if published_hash.is_none_or(|published_hash| published_hash != hex::encode(hash)) {
                changes.push(Change { key: key.clone(), value: Some(value.clone()) });
            }
        }
        // The keys that are left are not in `content`.
        changes.extend(published_hashes.into_keys().map(|key| Change { key, value: None }));
        Ok(Difference { base: listing.version, changes })
    }
}
