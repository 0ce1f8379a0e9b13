//! What waits for the application on one channel: the newest of each kind, never a queue.

use std::io;

use deltafan_core::replica::Received;
use deltafan_core::{Manifest, Version};
use tokio::sync::watch;

use crate::status::StatusSlot;
use crate::{Error, Transfer};

#[derive(Debug, Default)]
struct Waiting {
    update: Option<(Received<Manifest>, Transfer)>,
    /// The newest content that the edge knows of, even if its blobs have yet to come. It is never taken out.
    newest: Option<(Version, Manifest)>,
    unstored: Option<(Version, io::Error)>,
    audit: Option<u64>,
    recheck: Option<bool>,
    refusal: Option<Error>,
}

pub(crate) enum Mail {
    Update(Received<Manifest>, Transfer),
    /// The blobs of this version could not be stored.
    Unstored(Version, io::Error),
    Audit(u64),
    Recheck {
        is_probe: bool,
    },
}

type Shared = std::sync::Arc<parking_lot::Mutex<Waiting>>;

/// The driver's end. Dropping it closes the mailbox.
#[derive(Debug)]
pub(crate) struct Sender(watch::Sender<Shared>, StatusSlot);

/// The subscription's end.
#[derive(Debug)]
pub(crate) struct Receiver(watch::Receiver<Shared>);

pub(crate) fn open(status: StatusSlot) -> (Sender, Receiver) {
    let (sender, receiver) = watch::channel(Shared::default());
    (Sender(sender, status), Receiver(receiver))
}

impl Sender {
    pub(crate) fn update(&self, received: Received<Manifest>, mut transfer: Transfer) {
        self.current(received.version);
        self.post(|waiting| {
            if let Some((_, skipped)) = waiting.update.take() {
                transfer.add(skipped);
            }
            (waiting.update, waiting.unstored) = (Some((received, transfer)), None);
        });
    }

    pub(crate) fn note_newest(&self, version: Version, content: Manifest) {
        // The content that this replaces may take long to free, so that happens after the lock.
        let _replaced = self.0.borrow().lock().newest.replace((version, content));
    }

    pub(crate) fn current(&self, version: Version) {
        self.1.change(|status| {
            status.offered = Some(version);
            status.first_offered.get_or_insert(version);
        });
    }

    pub(crate) fn recheck(&self, is_probe: bool) {
        self.post(|waiting| waiting.recheck = waiting.recheck.max(Some(is_probe)));
    }

    pub(crate) fn unstored(&self, version: Version, cause: io::Error) {
        self.post(|waiting| waiting.unstored = Some((version, cause)));
    }

    pub(crate) fn audit(&self, id: u64) {
        self.post(|waiting| waiting.audit = Some(id));
    }

    pub(crate) fn refusal(&self, refusal: Error) {
        self.post(|waiting| waiting.refusal = Some(refusal));
    }

    fn post(&self, fill: impl FnOnce(&mut Waiting)) {
        self.0.send_modify(|waiting| fill(&mut waiting.lock()));
    }
}

impl Receiver {
    /// The newest content that the edge knows of, if that is of a later version.
    pub(crate) fn newer_than(&self, version: Version) -> Option<Manifest> {
        let (newest, content) = self.0.borrow().lock().newest.clone()?;
        (newest > version).then_some(content)
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Mail, Error> {
        loop {
            if let Some(mail) = self.take() {
                return mail;
            }
            self.0.changed().await.map_err(|_| Error::Closed)?;
        }
    }

    fn take(&mut self) -> Option<Result<Mail, Error>> {
        let shared = self.0.borrow_and_update();
        let mut waiting = shared.lock();
        // Audits go first, or a channel that never rests would starve them.
        (waiting.audit.take().map(|id| Ok(Mail::Audit(id))))
            .or_else(|| {
                waiting.update.take().map(|(received, transfer)| Ok(Mail::Update(received, transfer)))
            })
            .or_else(|| waiting.unstored.take().map(|(version, cause)| Ok(Mail::Unstored(version, cause))))
            .or_else(|| waiting.recheck.take().map(|is_probe| Ok(Mail::Recheck { is_probe })))
            .or_else(|| waiting.refusal.take().map(Err))
    }
}
