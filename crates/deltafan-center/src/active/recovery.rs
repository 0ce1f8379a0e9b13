//! Fetching the blobs of the fleet's content from a relay, before a recovery publishes it.

use deltafan_blobs::{Haul, fetch};
use deltafan_core::pack::Want;
use deltafan_core::{Change, ChannelName, Manifest, SignedPosition, Value};
use deltafan_link::BlockRequest;
use deltafan_link::quic::BlockLink;

use super::Active;
use crate::blocking;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The blobs wait for their publish like any upload, so a recovery that ran out of time goes on when it is repeated.
pub(super) async fn fetch_blobs(
    center: &Active,
    relay: &BlockLink,
    (channel, signed, changes): (&ChannelName, &SignedPosition, &[Change<Value>]),
) -> Result<(), Failure> {
    let changes = changes.to_vec();
    let content = blocking::run(move || Manifest::from_changes(changes)).await;
    if content.digest() != signed.position.digest
        || !signed.is_vouched_for(channel, &center.tokens.verifier().keys())
    {
        return Err("the relay's content is not signed by this center".into());
    }
    let scratch = center.blobs.packs().of(channel);
    for blob in content.blobs() {
        let mut hold = center.blobs.hold(channel);
        hold.add([blob.sha256]).await;
        let stored = match center.blobs.open(channel, blob.sha256).await? {
            Some(stored) => stored.blob(),
            None => {
                let ask = |name, _| async move {
                    relay.ask(&BlockRequest { channel: channel.clone(), name, only_a_patch: false }).await
                };
                let want = Want { blob, base: None, block: None, is_pack: false };
                let Haul { values, .. } = fetch(&scratch, vec![want], 1, ask).await?;
                center.blobs.put(channel, values.get(&blob.sha256).ok_or("a blob did not come")?).await?.0
            }
        };
        // A digest does not cover sizes.
        if stored != blob {
            return Err("the relay gave a wrong size for a blob".into());
        }
        hold.await_publish(blob, u64::MAX)?;
    }
    scratch.settle();
    Ok(())
}
