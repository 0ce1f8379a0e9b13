//! Fetching the blobs of the fleet's content from a relay, before a recovery publishes it.

use std::collections::HashMap;
use std::sync::Arc;

use deltafan_blobs::{Haul, fetch};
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

/// Well above what the machine asks for at once.
const MAX_TASKS: usize = 256;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The recoveries that are fetching from one relay. They end with its link.
pub(super) struct Recoveries {
    center: Arc<Active>,
    link: (LinkId, Line),
    tasks: HashMap<ChannelName, AbortOnDropHandle<()>>,
    /// One at a time, since each takes some megabytes.
    turn: Arc<Mutex<()>>,
}

impl Recoveries {
    pub(super) fn new(center: Arc<Active>, link: (LinkId, Line)) -> Self {
        Self { center, link, tasks: HashMap::new(), turn: Arc::default() }
    }

    /// Tells the machine of the fleet's content once its blobs are in the store.
    pub(super) fn start(
        &mut self,
        workers: &Handle,
        channel: ChannelName,
        position: SignedPosition,
        changes: Vec<Change<Value>>,
    ) {
        self.tasks.retain(|own, task| *own != channel && !task.is_finished());
        if self.tasks.len() >= MAX_TASKS {
            return;
        }
        let (center, (id, relay), turn, own) =
            (Arc::clone(&self.center), self.link.clone(), Arc::clone(&self.turn), channel.clone());
        let task = async move {
            let _turn = turn.lock().await;
            let event = match fetch_blobs(&center, &relay, (&channel, &position, &changes)).await {
                Ok(()) => FromRelay::Sent(id, Up::Fetched { channel, position, changes }),
                Err(cause) => FromRelay::Unfetched(id, channel, cause.to_string()),
            };
            _ = center.from_relays.send(event).await;
        };
        self.tasks.insert(own, AbortOnDropHandle::new(workers.spawn(task)));
    }
}

/// The blobs wait for their publish like any upload, so a recovery that ran out of time goes on when it is repeated.
async fn fetch_blobs(
    center: &Active,
    relay: &Line,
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
                    let (channel, route) = (channel.clone(), relay.route().clone());
                    relay.blocks().ask(&BlockRequest { channel, name, only_a_patch: false, route }).await
                };
                let Haul { values, .. } = fetch(&scratch, vec![blob.into()], 1, ask).await?;
                center.blobs.put(channel, values.get(&blob.sha256).ok_or("a blob did not come")?).await?.0
            }
        };
        // A digest does not cover sizes.
        if stored != blob {
            return Err("the relay gave a wrong size for a blob".into());
        }
        hold.await_publish(blob, u64::MAX, None);
    }
    scratch.settle();
    Ok(())
}
