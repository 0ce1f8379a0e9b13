//! The task that holds the link, and runs [`Replication`] between it, the workers and the disk.

mod join;

use std::{
    collections::HashMap,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_blobs::Downloads;
use deltafan_core::{ChannelName, pack::Want};
use deltafan_link::{
    Down, Up,
    quic::{LinkError, Receiver, Sender},
};
pub use join::TokenFileError;
use join::Welcomed;
pub(crate) use join::{Connector, read_token};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::{JoinError, JoinSet, spawn_blocking},
    time::sleep_until,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{Instrument, Span};

use crate::{
    cache::Writer,
    replication::{ChannelView, Done, Interest, Job, Output, Replication, ShardEvent},
    shared::Shared,
    worker::{Command, Workers},
};

/// A larger transfer is applied on another thread, so that it delays no other channel.
const MAX_INLINE_BYTES: usize = 16 << 10;
/// Each takes a thread, and perhaps a window for unpacking.
const MAX_RUNNING_JOBS: usize = 16;
const MAX_OPEN_QUESTIONS: usize = 4096;
const TIDY_PERIOD: Duration = Duration::from_secs(1);
/// A link that ends sooner is not made again at once: two relays may be fighting over a name.
const SHORT_LINK: Duration = Duration::from_secs(1);
const REJOIN_PAUSE: Duration = Duration::from_millis(20);

/// Something that an edge asks the center.
pub(crate) struct Question {
    /// Makes the message, given the number that its reply will carry.
    pub(crate) message: Box<dyn FnOnce(u64) -> Up + Send>,
    pub(crate) reply: oneshot::Sender<Down>,
}

/// All that ends with a link.
struct Link {
    sender: Sender<Up>,
    receiver: Receiver<Down>,
    began: Instant,
    span: Span,
    jobs: JoinSet<Result<Done, JoinError>>,
    job_turns: Arc<Semaphore>,
    questions: HashMap<u64, oneshot::Sender<Down>>,
    next_question: u64,
}

enum LinkEvent {
    Message(Down),
    Done(Done),
    Lost(LinkError),
}

pub(crate) struct Upstream {
    replication: Replication,
    link: Option<Link>,
    connector: Arc<Connector>,
    joining: JoinSet<Option<Welcomed>>,
    downloads: Downloads,
    cache: Writer,
    workers: Workers,
    shared: Arc<Shared>,
}

impl Upstream {
    pub(crate) fn new(
        replication: Replication,
        connector: Connector,
        cache: Writer,
        workers: Workers,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            replication,
            link: None,
            connector: Arc::new(connector),
            joining: JoinSet::new(),
            downloads: Downloads::default(),
            cache,
            workers,
            shared,
        }
    }

    /// Runs until `stop`, and then sends and writes what is left.
    pub(crate) async fn run(
        mut self,
        mut interests: mpsc::Receiver<(u32, Interest)>,
        mut questions: mpsc::Receiver<Question>,
        stop: CancellationToken,
    ) {
        self.joining.spawn(Arc::clone(&self.connector).join(Duration::ZERO));
        let (mut next_tidy, shared) = (Instant::now(), Arc::clone(&self.shared));
        let repair = async move { shared.blobs.keep_repairing(&shared.metrics.cache_write_failures).await };
        let _repairing = AbortOnDropHandle::new(tokio::spawn(repair));
        loop {
            let span = self.link.as_ref().map_or_else(Span::none, |link| link.span.clone());
            self.carry_out().instrument(span.clone()).await;
            let deadline = self.replication.next_deadline().map_or(next_tidy, |due| due.min(next_tidy));
            tokio::select! {
                event = next_event(self.link.as_mut()) => span.in_scope(|| self.handle_event(event)),
                Some(Ok(Some(joined))) = self.joining.join_next() => self.begin_link(joined).await,
                Some((shard, interest)) = interests.recv() => self.replication.handle_interest(shard, interest, Instant::now()),
                Some((channel, outcome)) = self.downloads.next() => {
                    if let Err(cause) = &outcome {
                        tracing::warn!(%channel, %cause, "a download stopped");
                    }
                    self.replication.handle_downloaded(&channel, outcome, Instant::now());
                }
                Some(question) = questions.recv() => self.ask(question),
                () = sleep_until(deadline.into()) => {
                    let now = Instant::now();
                    self.replication.handle_timeout(now);
                    self.tidy_encodings();
                    next_tidy = now + TIDY_PERIOD;
                }
                () = stop.cancelled() => break,
            }
        }
        let cache = self.cache;
        let written = tokio::task::spawn_blocking(|| cache.finish());
        if let Some(link) = &self.link {
            link.sender.finish("the relay is stopping").await;
        }
        let _ = written.await;
    }

    async fn begin_link(&mut self, Welcomed { sender, receiver, welcome, span }: Welcomed) {
        for worker in self.workers.0.iter() {
            let _ = worker.send(Command::Link(sender.clone())).await;
        }
        self.shared.blobs.set_center(Some(sender.blocks()));
        self.shared.refusals.set_center(Some(sender.clone()));
        let shared = Arc::clone(&self.shared);
        tokio::spawn(sender.blocks().serve(move |request| {
            let shared = Arc::clone(&shared);
            async move { shared.blobs.block_for_center(request).await }
        }));
        let (jobs, job_turns, questions) =
            (JoinSet::new(), Arc::new(Semaphore::new(MAX_RUNNING_JOBS)), HashMap::new());
        self.link = Some(Link {
            sender,
            receiver,
            began: Instant::now(),
            span,
            jobs,
            job_turns,
            questions,
            next_question: 0,
        });
        self.shared.linked.set(true);
        self.shared.stale.set(false);
        self.replication.handle_message(welcome);
        // The center's time comes with its welcome, and should be in force before the keys are.
        if let Some(next) = self.link.as_mut().and_then(|link| link.receiver.try_recv()) {
            self.handle_event(LinkEvent::Message(next));
        }
    }

    fn handle_event(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Message(Down::Time(center_ms)) => self.shared.clock.set(center_ms),
            LinkEvent::Message(message) => self.replication.handle_message(message),
            LinkEvent::Done(done) => self.replication.handle_done(done, Instant::now()),
            LinkEvent::Lost(cause) => {
                tracing::warn!(%cause, "lost the center; serving what this relay holds");
                let short = self.link.take().is_some_and(|link| link.began.elapsed() < SHORT_LINK);
                self.shared.linked.set(false);
                self.shared.current.clear();
                self.shared.blobs.set_center(None);
                self.shared.refusals.set_center(None);
                self.shared.holds_all_public.send_replace(false);
                self.replication.handle_link_lost(Instant::now());
                self.joining.spawn(Arc::clone(&self.connector).join(if short {
                    SHORT_LINK / 2
                } else {
                    REJOIN_PAUSE
                }));
            }
        }
    }

    /// If the question is dropped here, its edge is told that the center is away.
    fn ask(&mut self, Question { message, reply }: Question) {
        let Some(link) = &mut self.link else { return };
        if link.questions.len() >= MAX_OPEN_QUESTIONS {
            link.questions.retain(|_, reply| !reply.is_closed());
        }
        link.next_question += 1;
        let request = link.next_question;
        if link.questions.len() < MAX_OPEN_QUESTIONS && link.sender.try_send(message(request)).is_ok() {
            link.questions.insert(request, reply);
        }
    }

    async fn carry_out(&mut self) {
        while let Some(output) = self.replication.poll_output() {
            match output {
                Output::Send(message) => {
                    if let Some(link) =
                        self.link.as_ref().filter(|link| link.sender.try_send(message).is_err())
                    {
                        link.sender.close("the center is not reading from this relay");
                    }
                }
                Output::Tell(shard, event) => self.tell(shard, event).await,
                Output::Run(job) => self.run_job(job),
                Output::Download(channel, wants) => self.download(channel, wants),
                Output::Keep(view) => self.keep(view),
                Output::Discard(channel) => self.discard(channel),
                Output::Trust(trust) => {
                    self.shared.trust(&trust);
                    self.cache.trust(trust);
                }
                Output::Revoked(ids) => {
                    self.shared.verifier.revoke(ids.iter().cloned());
                    let revoked: Arc<[String]> = ids.as_slice().into();
                    self.cache.revoke(ids);
                    for worker in self.workers.0.iter() {
                        let _ = worker.send(Command::Revoked(Arc::clone(&revoked))).await;
                    }
                }
                Output::Reply(request, message) => {
                    if let Some(reply) = self.link.as_mut().and_then(|link| link.questions.remove(&request)) {
                        let _ = reply.send(*message);
                    }
                }
                Output::HoldsAllPublic => drop(self.shared.holds_all_public.send_replace(true)),
                Output::Diverged(channel) => tracing::warn!(
                    %channel,
                    "diverged from the center's history; serving what this relay holds until `deltafan recover`"
                ),
                Output::Refused(channel, cause) => tracing::warn!(%channel, %cause, "refused a transfer"),
            }
        }
    }

    fn download(&mut self, channel: ChannelName, wants: Vec<Want>) {
        let Some(link) = &self.link else { return };
        let (center, shared) = (link.sender.blocks(), Arc::clone(&self.shared));
        self.downloads.start(channel.clone(), async move {
            shared.blobs.download(&center, &channel, wants, &shared.metrics.cache_write_failures).await
        });
    }

    fn keep(&self, view: Arc<ChannelView>) {
        tracing::debug!(channel = %view.channel, version = %view.newest_version(), "took a transfer");
        let before = self.shared.views.insert(view.channel.clone(), Arc::clone(&view));
        if self.link.is_some() {
            self.shared.current.insert(view.channel.clone());
        }
        self.shared.blobs.stores.get(&view.channel).inspect(|store| store.settle());
        if view.erased_below > before.map(|before| before.erased_below).unwrap_or_default() {
            self.shared.fallbacks.forget(&view.channel);
            self.shared.blobs.erase_all_but(&view.channel, view.contents());
        }
        if view.stable.is_some() {
            self.cache.channel(view.channel.clone(), Some(view));
        }
    }

    fn discard(&mut self, channel: ChannelName) {
        self.downloads.stop(&channel);
        self.shared.current.remove(&channel);
        if self.shared.views.remove(&channel).is_some_and(|(_, view)| view.stable.is_some()) {
            self.shared.blobs.erase_all_but(&channel, []);
            self.cache.channel(channel, None);
        }
    }

    async fn tell(&self, shard: Option<u32>, event: ShardEvent) {
        if matches!(event, ShardEvent::Stale) {
            self.shared.stale.set(true);
        }
        for (number, worker) in (0..).zip(self.workers.0.iter()) {
            if shard.is_none_or(|shard| shard == number) {
                // A worker stops only at the end of a drain.
                let _ = worker.send(Command::Event(event.clone())).await;
            }
        }
    }

    fn run_job(&mut self, job: Job) {
        if job.size_bytes() <= MAX_INLINE_BYTES {
            self.replication.handle_done(job.run(), Instant::now());
        } else if let Some(link) = &mut self.link {
            let turn = Arc::clone(&link.job_turns).acquire_owned();
            link.jobs.spawn(async move {
                let _turn = turn.await;
                spawn_blocking(|| job.run()).await
            });
        }
    }

    fn tidy_encodings(&self) {
        let fallbacks = &self.shared.fallbacks;
        fallbacks.tidy(|it| self.replication.view(&it.channel).is_some());
        self.shared.encodings.tidy(|channel, version| {
            let stable = self.replication.view(channel).and_then(|view| view.stable.as_ref());
            stable.is_some_and(|stable| version >= stable.version())
                || fallbacks.find(channel, version).is_some()
        });
    }
}

async fn next_event(link: Option<&mut Link>) -> LinkEvent {
    let Some(link) = link else { return pending().await };
    tokio::select! {
        message = link.receiver.recv() => message.map_or_else(LinkEvent::Lost, LinkEvent::Message),
        Some(Ok(Ok(done))) = link.jobs.join_next() => LinkEvent::Done(done),
    }
}
