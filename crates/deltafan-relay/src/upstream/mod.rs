//! The task that holds the link, and runs [`Replication`] between it, the workers, the children and the disk.

mod join;
mod search;

use std::{
    collections::HashMap,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_blobs::Downloads;
use deltafan_core::{ChannelName, pack::Want};
use deltafan_link::{
    ChildId, Down, Seals, Up,
    quic::{LinkError, Receiver, Sender},
};
pub use join::TokenFileError;
use join::Welcomed;
pub(crate) use join::{Connector, read_token};
use search::Search;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::{JoinError, JoinSet, spawn_blocking},
    time::sleep_until,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{Instrument, Span};

use crate::{
    cache::Writer,
    downstream::{Charge, ChildEvent, Downstream},
    replication::{ChannelView, Done, Interest, Job, Output, Replication, ShardEvent},
    state::RelayState,
    worker::{Command, Workers},
};

/// A job that is larger than this runs on another thread, so that it delays no other channel.
const MAX_INLINE_BYTES: usize = 16 << 10;
/// Each job takes a thread, and may take much memory to unpack a transfer.
const MAX_RUNNING_JOBS: usize = 16;
const MAX_OPEN_QUESTIONS: usize = 4096;
const TIDY_PERIOD: Duration = Duration::from_secs(1);
/// A link that ends sooner than this is not made again at once, because two relays with one name may be ending each
/// other's links.
const SHORT_LINK: Duration = Duration::from_secs(1);
const REJOIN_PAUSE: Duration = Duration::from_millis(20);

/// Something that an edge asks the center.
pub(crate) struct Question {
    /// Makes the message, given the number that its reply will carry.
    pub(crate) message: Box<dyn FnOnce(u64) -> Up + Send>,
    pub(crate) reply: oneshot::Sender<Down>,
}

/// The present link, with all that ends when it does.
struct Link {
    sender: Sender<Up>,
    receiver: Receiver<Down>,
    began: Instant,
    span: Span,
    /// Present if a parent stands between this relay and the center.
    seals: Option<Seals>,
    /// Where the reply to each open question goes, by the question's number.
    questions: HashMap<u64, oneshot::Sender<Down>>,
    next_question: u64,
}

pub(crate) struct Upstream {
    replication: Replication,
    link: Option<Link>,
    connector: Arc<Connector>,
    search: Search,
    downstream: Downstream,
    /// Present while the outputs of a child's message are carried out. What they start counts against that child.
    charge: Option<Charge>,
    /// The running jobs. They are dropped whenever a link begins or ends.
    jobs: JoinSet<Result<Done, JoinError>>,
    job_turns: Arc<Semaphore>,
    downloads: Downloads,
    cache: Writer,
    workers: Workers,
    state: Arc<RelayState>,
}

impl Upstream {
    pub(crate) fn new(
        replication: Replication,
        connector: Connector,
        downstream: Downstream,
        cache: Writer,
        workers: Workers,
        state: Arc<RelayState>,
    ) -> Self {
        let connector = Arc::new(connector);
        Self {
            replication,
            link: None,
            search: Search::start(&connector, &state),
            connector,
            downstream,
            charge: None,
            jobs: JoinSet::new(),
            job_turns: Arc::new(Semaphore::new(MAX_RUNNING_JOBS)),
            downloads: Downloads::default(),
            cache,
            workers,
            state,
        }
    }

    /// Runs until `stop`, and then sends and writes what is left.
    pub(crate) async fn run(
        mut self,
        mut interests: mpsc::Receiver<(u32, Interest)>,
        mut questions: mpsc::Receiver<Question>,
        stop: CancellationToken,
    ) {
        let mut next_tidy = Instant::now();
        let state = Arc::clone(&self.state);
        let repair = async move { state.blobs.keep_repairing(&state.metrics.cache_write_failures).await };
        let _repairing = AbortOnDropHandle::new(tokio::spawn(repair));
        loop {
            let span = self.link.as_ref().map_or_else(Span::none, |link| link.span.clone());
            self.carry_out().instrument(span.clone()).await;
            self.charge = None;
            let deadline = self.replication.next_deadline().map_or(next_tidy, |due| due.min(next_tidy));
            // Children are not heard while the queue of this relay's own link is half full. No one child can fill it,
            // but many together could, and a full queue ends the link.
            let has_room = !self.link.as_ref().is_some_and(|link| link.sender.is_half_full());
            tokio::select! {
                message = next_message(self.link.as_mut()) => span.in_scope(|| self.hear(message)),
                Some(Ok(Ok(done))) = self.jobs.join_next() => self.replication.handle_done(done, Instant::now()),
                Some((welcomed, span)) = self.search.next() => self.begin_link(welcomed, span).await,
                (child, event) = self.downstream.next(), if has_room => self.hear_child(child, event),
                Some((shard, interest)) = interests.recv() => self.replication.handle_interest(shard, interest, Instant::now()),
                Some((channel, result)) = self.downloads.next() => {
                    if let Err(cause) = &result {
                        tracing::warn!(%channel, %cause, "a download stopped");
                    }
                    self.replication.handle_downloaded(&channel, result, Instant::now());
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
        drop(self.search);
        let finish = async {
            if let Some(link) = &self.link {
                link.sender.finish("the relay is stopping").await;
            }
        };
        tokio::join!(finish, self.downstream.close());
        let _ = written.await;
    }

    async fn begin_link(&mut self, welcomed: Welcomed, span: Span) {
        let Welcomed { link, welcome, seals, is_cut_off } = welcomed;
        let join::Dialed { sender, receiver, .. } = link;
        self.end_link("the relay has moved to another link");
        self.carry_out().await;
        for worker in self.workers.0.iter() {
            let _ = worker.send(Command::Link(sender.clone())).await;
        }
        self.state.blobs.set_center(Some(sender.blocks()));
        self.state.refusals.set_center(Some(sender.clone()));
        let state = Arc::clone(&self.state);
        tokio::spawn(sender.blocks().serve(move |request| {
            let state = Arc::clone(&state);
            // A parent that is cut off cannot be recovering anything for the center, so it is given no blobs.
            async move { if is_cut_off { Ok(None) } else { state.blobs.block_for_center(request).await } }
        }));
        self.link = Some(Link {
            sender,
            receiver,
            began: Instant::now(),
            span,
            seals,
            questions: HashMap::new(),
            next_question: 0,
        });
        if let Down::Welcome { place, .. } = &welcome
            && !is_cut_off
        {
            if let Some(certificate) = &place.certificate {
                self.downstream.certify(certificate);
            }
            self.state.limit.write().clone_from(&place.limit);
            self.state.linked.set(true);
            self.state.stale.set(false);
        }
        self.replication.handle_message(welcome, Instant::now());
        // The center's time follows its welcome at once. Take it now, so that it is in force before tokens are checked
        // with the new keys.
        if let Some(next) = self.link.as_mut().and_then(|link| link.receiver.try_recv()) {
            self.hear(Ok(next));
        }
    }

    fn end_link(&mut self, reason: &str) {
        if let Some(link) = self.link.take() {
            link.sender.close(reason);
        }
        self.jobs = JoinSet::new();
        self.state.linked.set(false);
        self.state.current.clear();
        self.state.blobs.set_center(None);
        self.state.refusals.set_center(None);
        self.state.holds_all_public.send_replace(false);
        self.replication.handle_link_lost(Instant::now());
    }

    fn hear(&mut self, message: Result<Down, LinkError>) {
        let Some(link) = &mut self.link else { return };
        let checked = message.map_err(Into::into).and_then(|message| match &mut link.seals {
            Some(seals) => self.connector.check_from_parent(seals, &message).map(|()| message),
            None => Ok(message),
        });
        match checked {
            Ok(Down::Time(center_ms)) if self.state.linked.get() => self.state.clock.set(center_ms),
            Ok(message) => self.replication.handle_message(message, Instant::now()),
            Err(cause) => {
                tracing::warn!(%cause, "lost the center; serving what this relay holds");
                let is_short = link.began.elapsed() < SHORT_LINK;
                self.search.start_over(if is_short { SHORT_LINK / 2 } else { REJOIN_PAUSE });
                self.end_link(&cause.to_string());
            }
        }
    }

    fn hear_child(&mut self, child: ChildId, event: ChildEvent) {
        match event {
            ChildEvent::Hello { hello, known_limit } => {
                self.replication.handle_child_hello(child, *hello, known_limit)
            }
            ChildEvent::Message(message, charge) => {
                self.charge = Some(charge);
                self.replication.handle_child_message(child, *message, Instant::now())
            }
            ChildEvent::Left => self.replication.handle_child_left(child, Instant::now()),
        }
    }

    /// Sends an edge's question to the center. If it is dropped here, the edge is told that the center is away.
    fn ask(&mut self, question: Question) {
        let Question { message, reply } = question;
        let Some(link) = self.link.as_mut().filter(|_| self.state.linked.get()) else { return };
        if link.questions.len() >= MAX_OPEN_QUESTIONS {
            link.questions.retain(|_, reply| !reply.is_closed());
        }
        link.next_question += 1;
        let request = link.next_question;
        if link.questions.len() < MAX_OPEN_QUESTIONS && link.sender.try_send(message(request)).is_ok() {
            link.questions.insert(request, reply);
        }
    }

    /// Does all the work that replication has asked for.
    async fn carry_out(&mut self) {
        while let Some(output) = self.replication.poll_output() {
            match output {
                Output::Send(message) => self.send_up(message),
                Output::Pass(child, message) => self.downstream.send(child, *message),
                Output::Dismiss(child, reason) => self.downstream.dismiss(child, &reason),
                Output::Tell(shard, event) => self.tell(shard, event).await,
                Output::Run(job) => self.run_job(job),
                Output::Download(channel, wants) => self.download(channel, wants),
                Output::StopDownload(channel) => self.downloads.stop(&channel),
                Output::Keep(view) => self.keep(view),
                Output::Discard(channel) => self.discard(channel),
                Output::Trust(trust) => {
                    self.state.trust(&trust);
                    self.cache.trust(trust);
                }
                Output::Revoked(ids) => {
                    self.state.verifier.revoke(ids.iter().cloned());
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
                Output::HoldsAllPublic => drop(self.state.holds_all_public.send_replace(true)),
                Output::Diverged(channel) => tracing::warn!(
                    %channel,
                    "diverged from the center's history; serving what this relay holds until `deltafan recover`"
                ),
                Output::Refused(channel, cause) => tracing::warn!(%channel, %cause, "refused a transfer"),
            }
        }
    }

    fn send_up(&self, message: Up) {
        let Some(link) = &self.link else { return };
        let share = self.charge.as_ref().map(|charge| Arc::clone(&charge.uplink));
        if link.sender.try_send_holding(message, share).is_err() {
            link.sender.close("the center is not reading from this relay");
        }
    }

    fn download(&mut self, channel: ChannelName, wants: Vec<Want>) {
        let Some(link) = &self.link else { return };
        let center = link.sender.blocks();
        let state = Arc::clone(&self.state);
        self.downloads.start(channel.clone(), async move {
            state.blobs.download(&center, &channel, wants, &state.metrics.cache_write_failures).await
        });
    }

    /// Serves a channel's new record, and writes it to the cache.
    fn keep(&self, view: Arc<ChannelView>) {
        tracing::debug!(channel = %view.channel, version = %view.newest_version(), "took a transfer");
        let before = self.state.views.insert(view.channel.clone(), Arc::clone(&view));
        if self.state.linked.get() {
            self.state.current.insert(view.channel.clone());
        }
        if let Some(store) = self.state.blobs.stores.get(&view.channel) {
            store.settle();
        }
        if view.erased_below > before.map(|before| before.erased_below).unwrap_or_default() {
            self.state.fallbacks.forget(&view.channel);
            self.state.blobs.erase_all_but(&view.channel, view.contents());
        }
        if view.stable.is_some() {
            self.cache.channel(view.channel.clone(), Some(view));
        }
    }

    fn discard(&mut self, channel: ChannelName) {
        self.downloads.stop(&channel);
        self.state.current.remove(&channel);
        if self.state.views.remove(&channel).is_some_and(|(_, view)| view.stable.is_some()) {
            self.state.blobs.erase_all_but(&channel, []);
            self.cache.channel(channel, None);
        }
    }

    /// Gives the event to one shard, or with `None` to all.
    async fn tell(&self, shard: Option<u32>, event: ShardEvent) {
        if matches!(event, ShardEvent::Stale) {
            self.state.stale.set(true);
        }
        for (number, worker) in (0..).zip(self.workers.0.iter()) {
            if shard.is_none_or(|shard| shard == number) {
                // This fails only if the worker has stopped, which it does at the end of a drain.
                let _ = worker.send(Command::Event(event.clone())).await;
            }
        }
    }

    fn run_job(&mut self, job: Job) {
        if job.size_bytes() <= MAX_INLINE_BYTES {
            self.replication.handle_done(job.run(), Instant::now());
        } else {
            let turn = Arc::clone(&self.job_turns).acquire_owned();
            let share = self.charge.as_ref().map(|charge| Arc::clone(&charge.work));
            self.jobs.spawn(async move {
                let _share = share;
                let _turn = turn.await;
                spawn_blocking(|| job.run()).await
            });
        }
    }

    /// Drops the encoded updates and the fallbacks that no edge will be sent any more.
    fn tidy_encodings(&self) {
        let fallbacks = &self.state.fallbacks;
        fallbacks.tidy(|fallback| self.replication.view(&fallback.channel).is_some());
        self.state.encodings.tidy(|channel, version| {
            let stable = self.replication.view(channel).and_then(|view| view.stable.as_ref());
            stable.is_some_and(|stable| version >= stable.version())
                || fallbacks.find(channel, version).is_some()
        });
    }
}

async fn next_message(link: Option<&mut Link>) -> Result<Down, LinkError> {
    let Some(link) = link else { return pending().await };
    link.receiver.recv().await
}
