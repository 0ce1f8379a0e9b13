//! What waits for the application on one channel: the newest of each kind, never a queue.

use deltafan_core::replica::Received;
use tokio::sync::watch;

use crate::{Error, Transfer};

#[derive(Debug, Default)]
struct Slots {
    update: Option<(Received, Transfer)>,
    audit: Option<u64>,
    refusal: Option<Error>,
}

pub(crate) enum Mail {
    Update(Received, Transfer),
    Audit(u64),
}

type Shared = std::sync::Arc<parking_lot::Mutex<Slots>>;

/// The driver's end. Dropping it closes the mailbox.
#[derive(Debug)]
pub(crate) struct Sender(watch::Sender<Shared>);

/// The subscription's end.
#[derive(Debug)]
pub(crate) struct Receiver(watch::Receiver<Shared>);

pub(crate) fn open() -> (Sender, Receiver) {
    let (sender, receiver) = watch::channel(Shared::default());
    (Sender(sender), Receiver(receiver))
}

impl Sender {
    pub(crate) fn update(&self, received: Received, mut transfer: Transfer) {
        self.post(|slots| {
            if let Some((_, skipped)) = slots.update.take() {
                transfer.snapshot |= skipped.snapshot;
                transfer.keys += skipped.keys;
                transfer.bytes += skipped.bytes;
            }
            slots.update = Some((received, transfer));
        });
    }

    pub(crate) fn audit(&self, id: u64) {
        self.post(|slots| slots.audit = Some(id));
    }

    pub(crate) fn refusal(&self, refusal: Error) {
        self.post(|slots| slots.refusal = Some(refusal));
    }

    fn post(&self, fill: impl FnOnce(&mut Slots)) {
        self.0.send_modify(|slots| fill(&mut slots.lock()));
    }
}

impl Receiver {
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
        let mut slots = shared.lock();
        // Audits go first, or a channel that never rests would starve them.
        (slots.audit.take().map(|id| Ok(Mail::Audit(id))))
            .or_else(|| slots.update.take().map(|(received, transfer)| Ok(Mail::Update(received, transfer))))
            .or_else(|| slots.refusal.take().map(Err))
    }
}
