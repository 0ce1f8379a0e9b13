//! Fetching the blobs of the fleet's content from a relay, before a recovery publishes it.

use std::collections::HashMap;
use std::sync::Arc;

use deltafan_blobs::{FetchedBlobs, fetch};
use deltafan_core::{Change, ChannelName, Manifest, SignedPosition, Value};
use deltafan_link::{BlockRequest, Up};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Active;
use super::run_loop::FromRelay;
use crate::blocking;
use crate::line::Line;
use crate::machine::LinkId;

/// The most recoveries for one relay. It is well above what the machine asks for at once.
const MAX_TASKS: usize = 256;
const PARALLEL_DOWNLOADS: usize = 1;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The recoveries that are fetching from one relay. They end with its link.
pub(super) struct Recoveries {
    center: Arc<Active>,
    link: LinkId,
    line: Line,
    tasks: HashMap<ChannelName, AbortOnDropHandle<()>>,
    /// The tasks take turns, since each needs some megabytes while it runs.
    turn: Arc<Mutex<()>>,
}

impl Recoveries {
    pub(super) fn new(center: Arc<Active>, link: LinkId, line: Line) -> Self {
        Self { center, link, line, tasks: HashMap::new(), turn: Arc::default() }
    }

    /// Tells the machine of the fleet's content once its blobs are in the store. It replaces an earlier
    /// recovery of the same channel.
    pub(super) fn start(
        &mut self,
        workers: &Handle,
        channel: ChannelName,
        position: SignedPosition,
        changes: Vec<Change<Value>>,
    ) {
        self.tasks.retain(|name, task| *name != channel && !task.is_finished());
        if self.tasks.len() >= MAX_TASKS {
            return;
        }
        let center = Arc::clone(&self.center);
        let link = self.link;
        let line = self.line.clone();
        let turn = Arc::clone(&self.turn);
        let name = channel.clone();
        let task = async move {
            let _turn = turn.lock().await;
            let event = match fetch_blobs(&center, &line, &channel, &position, &changes).await {
                Ok(()) => FromRelay::Sent(link, Up::Fetched { channel, position, changes }),
                Err(cause) => FromRelay::Unfetched { link, channel, cause: cause.to_string() },
            };
            _ = center.from_relays.send(event).await;
        };
        self.tasks.insert(name, AbortOnDropHandle::new(workers.spawn(task)));
    }
}

/// The fetched blobs wait for their publish like any upload. So if a recovery runs out of time, repeating it goes
/// on from there.
async fn fetch_blobs(
    center: &Active,
    relay: &Line,
    channel: &ChannelName,
    signed: &SignedPosition,
    changes: &[Change<Value>],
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
                    let route = relay.route().clone();
                    let request = BlockRequest { channel: channel.clone(), name, only_a_patch: false, route };
                    relay.blocks().ask(&request).await
                };
                let FetchedBlobs { values, .. } =
                    fetch(&scratch, vec![blob.into()], PARALLEL_DOWNLOADS, ask).await?;
                let value = values.get(&blob.sha256).ok_or("a blob did not come")?;
                let (stored, _) = center.blobs.put(channel, value).await?;
                stored
            }
        };
        // The signed digest does not cover the sizes of blobs, so they are checked here.
        if stored != blob {
            return Err("the relay gave a wrong size for a blob".into());
        }
        // No limit on size and no token's quota applies to a recovery.
        hold.await_publish(blob, u64::MAX, None);
    }
    scratch.settle();
    Ok(())
}
