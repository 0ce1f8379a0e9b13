//! The thread that writes the cache. It keeps only the newest record of each channel, so its queue is bounded
//! however fast channels change.

use std::{io, sync::Arc, thread::JoinHandle, time::Duration};

use deltafan_core::ChannelName;
use deltafan_link::Trust;
use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

use super::database::{Database, Unwritten};
use crate::replication::ChannelView;

/// Lets the changes of a busy channel add up to one write.
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(25);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    unwritten: Option<Unwritten>,
    stopping: bool,
}

pub(crate) struct Writer {
    queue: Arc<Queue>,
    thread: JoinHandle<()>,
}

impl Writer {
    pub(crate) fn spawn(database: Database, failures: IntCounter) -> io::Result<Self> {
        let queue = Arc::new(Queue::default());
        let own = Arc::clone(&queue);
        let thread =
            std::thread::Builder::new().name("cache".into()).spawn(move || run(database, &own, &failures))?;
        Ok(Self { queue, thread })
    }

    pub(crate) fn trust(&self, trust: Trust) {
        self.change(|unwritten| unwritten.replace_trust(trust));
    }

    pub(crate) fn revoke(&self, ids: Vec<String>) {
        self.change(|unwritten| unwritten.revoked.extend(ids));
    }

    /// Stores the channel's new record. `None` removes the channel.
    pub(crate) fn channel(&self, channel: ChannelName, view: Option<Arc<ChannelView>>) {
        self.change(|unwritten| drop(unwritten.views.insert(channel, view)));
    }

    /// Writes what is left. This blocks.
    pub(crate) fn finish(self) {
        self.queue.state.lock().stopping = true;
        self.queue.changed.notify_one();
        let _ = self.thread.join();
    }

    fn change(&self, change: impl FnOnce(&mut Unwritten)) {
        let mut state = self.queue.state.lock();
        if state.unwritten.is_none() {
            self.queue.changed.notify_one();
        }
        change(state.unwritten.get_or_insert_default());
    }
}

fn run(mut database: Database, queue: &Queue, failures: &IntCounter) {
    let mut is_failing = false;
    let mut state = queue.state.lock();
    loop {
        queue.changed.wait_while(&mut state, |state| state.unwritten.is_none() && !state.stopping);
        let Some(mut batch) = state.unwritten.take() else { return };
        let is_last = state.stopping;
        let written = parking_lot::MutexGuard::unlocked(&mut state, || database.write(&batch));
        match (&written, is_failing) {
            (Err(cause), false) => {
                tracing::error!(%cause, "cannot write the cache; serving from memory, and retrying")
            }
            (Ok(()), true) => tracing::info!("the cache is being written again"),
            _ => {}
        }
        is_failing = written.is_err();
        if is_last {
            return;
        }
        if is_failing {
            failures.inc();
            batch.append(state.unwritten.take().unwrap_or_default());
            state.unwritten = Some(batch);
        } else {
            // The batch may be the last holder of large contents, so it is freed without the lock.
            parking_lot::MutexGuard::unlocked(&mut state, || drop(batch));
        }
        let pause = if is_failing { PAUSE_AFTER_FAILURE } else { PAUSE_AFTER_WRITE };
        queue.changed.wait_while_for(&mut state, |state| !state.stopping, pause);
    }
}
