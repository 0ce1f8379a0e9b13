//! What waits for the application on one channel: the newest of each kind, never a queue.

use deltafan_core::replica::Received;
use tokio::sync::watch;

use crate::{Error, Transfer};

#[derive(Debug, Default)]
struct Waiting {
    update: Option<(Received, Transfer)>,
    audit: Option<u64>,
    refusal: Option<Error>,
}

pub(crate) enum Mail {
    Update(Received, Transfer),
    Audit(u64),
}

type Shared = std::sync::Arc<parking_lot::Mutex<Waiting>>;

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
        self.post(|waiting| {
            if let Some((_, skipped)) = waiting.update.take() {
                transfer.snapshot |= skipped.snapshot;
                transfer.keys += skipped.keys;
                transfer.bytes += skipped.bytes;
            }
            waiting.update = Some((received, transfer));
        });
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
            .or_else(|| waiting.refusal.take().map(Err))
    }
}
