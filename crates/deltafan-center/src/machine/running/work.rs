//! Work that could stall the center: reading stored rows, or visiting much content or many edges.

use deltafan_api::Refusal;
use tokio_util::sync::CancellationToken;

use crate::store::{Row, Scan};

/// What a job is for. Give each kind threads of its own, so that none waits for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    /// A publish, a rollback or a step of a rollout, and its pack for the relays that were up to date.
    Write,
    /// A relay or an edge that is catching up.
    CatchUp,
    /// The next batch of the ledger. There is one at a time.
    Ledger,
    /// The response to a wait or to a step of a rollout, if that takes a visit to many edges or reasons.
    Status,
    /// A caller's question, or an audit.
    Read,
}

/// The rows that a piece of work asked for.
pub(crate) type Rows = Result<Vec<Row>, Refusal>;

type Run<Made> = Box<dyn FnOnce(Rows, &CancellationToken) -> Made + Send>;

/// A computation that owns all that it reads, so that it can run on any thread.
pub(crate) struct Work<Made> {
    scan: Option<Box<Scan>>,
    is_light: bool,
    run: Run<Made>,
}

impl<Made: 'static> Work<Made> {
    pub(crate) fn new(run: impl FnOnce() -> Made + Send + 'static) -> Self {
        Self::reading(None, |_| run())
    }

    /// Work that is done already.
    pub(crate) fn ready(made: Made) -> Self
    where
        Made: Send,
    {
        Self::new(|| made).light()
    }

    /// Work on the rows of `scan`.
    pub(crate) fn reading(scan: Option<Scan>, run: impl FnOnce(Rows) -> Made + Send + 'static) -> Self {
        Self::cancellable(scan, |rows, _| run(rows))
    }

    /// Work that is long enough to check, as it goes, whether its caller has left.
    pub(crate) fn cancellable(
        scan: Option<Scan>,
        run: impl FnOnce(Rows, &CancellationToken) -> Made + Send + 'static,
    ) -> Self {
        Self { scan: scan.map(Box::new), is_light: false, run: Box::new(run) }
    }

    /// Marks work as light: quicker to do than to hand to another thread. Work that reads rows is never light.
    pub(crate) fn light_if(self, is_light: bool) -> Self {
        Self { is_light: is_light && self.scan.is_none(), ..self }
    }

    pub(crate) fn light(self) -> Self {
        self.light_if(true)
    }

    /// Marks work that must go to another thread.
    pub(crate) fn heavy(self) -> Self {
        Self { is_light: false, ..self }
    }

    pub(crate) fn is_light(&self) -> bool {
        self.is_light
    }

    pub(crate) fn map<Next>(self, next: impl FnOnce(Made) -> Next + Send + 'static) -> Work<Next> {
        let Self { scan, is_light, run } = self;
        Work { scan, is_light, run: Box::new(move |rows, cancel| next(run(rows, cancel))) }
    }

    pub(crate) fn scan(&self) -> Option<&Scan> {
        self.scan.as_deref()
    }

    pub(crate) fn run(self, rows: Rows, cancel: &CancellationToken) -> Made {
        (self.run)(rows, cancel)
    }

    /// Does work that reads no rows, as a part of other work.
    pub(crate) fn run_here(self) -> Made {
        self.run(Ok(Vec::new()), &CancellationToken::new())
    }

    /// Does light work now, and gives other work back.
    pub(crate) fn run_if_light(self) -> Result<Made, Self> {
        if self.is_light { Ok(self.run_here()) } else { Err(self) }
    }
}
