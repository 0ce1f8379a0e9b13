//! What waits for the application on one channel. A mailbox keeps only the newest mail of each kind, so it never grows.

use std::io;
use std::sync::Arc;

use deltafan_core::replica::Received;
use deltafan_core::{Manifest, RolledBack, Version};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::Error;
use crate::machine::{Delivery, Transfer};
use crate::status::StatusSlot;

/// What a subscription takes out of its mailbox. [`Delivery`] says what each kind means.
#[derive(Debug)]
pub(crate) enum Mail {
    Update { received: Received<Manifest>, transfer: Transfer },
    Unstored { version: Version, cause: io::Error },
    Audit(u64),
    Recheck { is_probe: bool },
}

/// One place for each kind of mail.
#[derive(Debug, Default)]
struct Waiting {
    audit: Option<Mail>,
    update: Option<Mail>,
    unstored: Option<Mail>,
    recheck: Option<Mail>,
    refusal: Option<Error>,
    /// This is not mail: it wakes nobody, and is never taken out.
    newest: Option<Newest>,
}

/// The newest content that the edge knows of, even if its blobs have yet to come.
#[derive(Clone, Debug)]
struct Newest {
    version: Version,
    content: Manifest,
    rolled_back: RolledBack,
}

/// The end that the client's task holds. Dropping it closes the mailbox.
#[derive(Debug)]
pub(crate) struct Sender {
    /// The mutex lets the receiver take mail out, which a watch channel alone would not.
    waiting: watch::Sender<Arc<Mutex<Waiting>>>,
    status: StatusSlot,
}

/// The end that the subscription holds.
#[derive(Debug)]
pub(crate) struct Receiver {
    waiting: watch::Receiver<Arc<Mutex<Waiting>>>,
}

pub(crate) fn open(status: StatusSlot) -> (Sender, Receiver) {
    let (sender, receiver) = watch::channel(Arc::default());
    (Sender { waiting: sender, status }, Receiver { waiting: receiver })
}

impl Sender {
    pub(crate) fn deliver(&self, delivery: Delivery) {
        match delivery {
            Delivery::Update { received, mut transfer } => {
                self.show_offered(received.version);
                self.post(|waiting| {
                    if let Some(Mail::Update { transfer: skipped, .. }) = waiting.update.take() {
                        transfer.add(skipped);
                    }
                    waiting.update = Some(Mail::Update { received, transfer });
                    waiting.unstored = None;
                });
            }
            Delivery::Newest { version, content, rolled_back } => {
                let newest = Newest { version, content, rolled_back };
                // The content that this replaces may take long to free, so it is dropped after the lock is released.
                let _replaced = self.waiting.borrow().lock().newest.replace(newest);
            }
            Delivery::Current(version) => self.show_offered(version),
            Delivery::Unstored { version, cause } => {
                self.post(|waiting| waiting.unstored = Some(Mail::Unstored { version, cause }));
            }
            Delivery::Audit(id) => self.post(|waiting| waiting.audit = Some(Mail::Audit(id))),
            Delivery::Recheck { is_probe } => self.post(|waiting| {
                let replaces_probe = matches!(waiting.recheck, Some(Mail::Recheck { is_probe: true }));
                waiting.recheck = Some(Mail::Recheck { is_probe: is_probe || replaces_probe });
            }),
            Delivery::Refusal(refusal) => self.post(|waiting| waiting.refusal = Some(refusal)),
        }
    }

    fn show_offered(&self, version: Version) {
        self.status.change(|status| {
            status.offered = Some(version);
            status.first_offered.get_or_insert(version);
        });
    }

    /// Changes what is waiting, and wakes the receiver.
    fn post(&self, change: impl FnOnce(&mut Waiting)) {
        self.waiting.send_modify(|waiting| change(&mut waiting.lock()));
    }
}

impl Receiver {
    /// The newest content that the edge knows of, if that is of a later version.
    pub(crate) fn newer_than(&self, version: Version) -> Option<Manifest> {
        let newest = self.waiting.borrow().lock().newest.clone()?;
        (newest.version > version).then_some(newest.content)
    }

    /// The versions that the edge knows to be rolled back.
    pub(crate) fn rolled_back(&self) -> RolledBack {
        self.waiting
            .borrow()
            .lock()
            .newest
            .as_ref()
            .map(|newest| newest.rolled_back.clone())
            .unwrap_or_default()
    }

    /// Waits for mail, or for the relay's refusal of the channel. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Mail, Error> {
        loop {
            if let Some(mail) = self.take() {
                return mail;
            }
            self.waiting.changed().await.map_err(|_| Error::Closed)?;
        }
    }

    fn take(&mut self) -> Option<Result<Mail, Error>> {
        let waiting = self.waiting.borrow_and_update();
        let Waiting { audit, update, unstored, recheck, refusal, .. } = &mut *waiting.lock();
        // Audits go first, or a channel that never stops changing would starve them.
        match [audit, update, unstored, recheck].into_iter().find_map(Option::take) {
            Some(mail) => Some(Ok(mail)),
            None => refusal.take().map(Err),
        }
    }
}
