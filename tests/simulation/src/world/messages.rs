//! The application on a message channel, which runs what the client gives it.

use std::time::{Duration, Instant};

use deltafan_client::{
    Due, MessageOptions,
    machine::{
        Batching, Checkpoint, Durability, MessageRunner, Next, Progress, ResultsSoFar, Task, TimeReply,
    },
};
use deltafan_core::{Version, protocol::Answer};
use deltafan_link::{Down, Up};

use super::{MESSAGES, World, application::text, name_of};
use crate::facts::{Edge, Fact, Habits};

const LOCATE_PAUSE: Duration = Duration::from_secs(1);

/// The client's two copies of its progress.
#[derive(Default)]
pub(super) struct Saved {
    durable: Option<Progress>,
    /// A crash may lose this.
    pub(super) recent: Option<Progress>,
    /// Whether the next save is of a message that has run. A stock client stores no other.
    follows_a_run: bool,
    /// The newest version in which the cursor has moved. A stock client acks none below it.
    moved_in: Version,
}

impl Saved {
    pub(super) fn resume(&self, habits: Habits, acked: &Checkpoint, random: fastrand::Rng) -> MessageRunner {
        let mut options = MessageOptions::default();
        options.at_most_once = habits.at_most_once;
        options.max_attempts = habits.max_attempts.and_then(|most| most.try_into().ok());
        let stored = self.durable.clone().map(|durable| durable.or_later(self.recent.clone()));
        MessageRunner::resume(name_of(MESSAGES), options, stored, acked, random)
    }
}

impl World {
    pub(super) fn runner(&mut self, edge: Edge) -> Option<&mut MessageRunner> {
        self.application(edge)?.runner.as_mut()
    }

    pub(super) fn run_messages(&mut self, edge: Edge, now: Instant) {
        let batching = Batching { most: self.edges[edge].habits.batch, may_share: |_| true };
        while let Some(next) = self.runner(edge).map(|runner| runner.next(batching, now)) {
            match next {
                Next::Task(task) => self.do_task(edge, task),
                Next::Locate => return self.locate(edge),
                Next::AskTime => self.ask_time(edge, now),
                Next::Run(batch) if self.begin_batch(edge, &batch) => return self.run_batch(edge, batch),
                Next::Run(batch) => {
                    for due in batch {
                        self.note(Fact::Failed { edge, number: *due.numbers().start() });
                    }
                    self.runner(edge).into_iter().for_each(|runner| runner.failed("it failed", now));
                }
                Next::Wait(Some(time)) => return self.work_at(time, edge),
                Next::Wait(None) => return,
            }
        }
    }

    /// Returns whether it will succeed. During the storm, a message that ends in `!` fails everywhere.
    fn begin_batch(&mut self, edge: Edge, batch: &[Due]) -> bool {
        let mut is_bad = self.one_in(6);
        for due in batch {
            if let Due::Message { number, body } = due {
                self.note(Fact::Began { edge, number: *number });
                is_bad |= body.ends_with(b"!");
            }
        }
        !(self.stormy && is_bad)
    }

    fn do_task(&mut self, edge: Edge, task: Task) {
        match task {
            Task::Save { progress, durability } => {
                let moved_in = self.runner(edge).map(|runner| runner.results().version).unwrap_or_default();
                let (is_stock, saved) = (self.edges[edge].habits.is_stock, &mut self.edges[edge].disk.saved);
                saved.moved_in = saved.moved_in.max(moved_in);
                if std::mem::take(&mut saved.follows_a_run) || !is_stock {
                    *if durability == Durability::Synced || is_stock {
                        &mut saved.durable
                    } else {
                        &mut saved.recent
                    } = Some(progress);
                }
                self.runner(edge).into_iter().for_each(MessageRunner::saved);
            }
            Task::Report(ResultsSoFar { version, results }) => {
                self.answer(edge, Answer::Results { version, results })
            }
            Task::Ack { update, result, results } => {
                let node = &self.edges[edge];
                if !node.habits.is_stock || update.version >= node.disk.saved.moved_in {
                    self.ack(edge, &update.to_general(), result, Some(results));
                }
                self.runner(edge).into_iter().for_each(MessageRunner::acked);
            }
            Task::Nack { version, reason } => self.nack(edge, version, &reason),
        }
    }

    /// The output names the messages. A crash may come before their end is stored.
    fn run_batch(&mut self, edge: Edge, batch: Vec<Due>) {
        let mut output = String::new();
        for due in batch {
            self.note(match due {
                Due::Message { number, body } => {
                    let body = text(&body.into());
                    output += &format!("[{body}]");
                    Fact::Ran { edge, number, body }
                }
                Due::Missed { count, through } => Fact::Missed { edge, count, through },
            });
        }
        let busy_ms = if self.stormy && self.one_in(3) { 500..8000 } else { self.latency_ms() };
        self.busy_for(busy_ms, edge, move |world| {
            world.edges[edge].disk.saved.follows_a_run = true;
            world
                .runner(edge)
                .into_iter()
                .for_each(|runner| runner.done(Some(&output)).expect("it is short"));
        });
    }

    /// A relay tells the center's time once it has heard it. A stock client never learns it, and relies on deletions.
    fn ask_time(&mut self, edge: Edge, asked_at: Instant) {
        let life = self.edges[edge].process.as_ref().map(|process| process.life);
        let latency_ms = self.latency_ms();
        self.after(latency_ms, move |world| {
            if world.edges[edge].process.as_ref().map(|process| process.life) != life {
                return;
            }
            let now = world.now;
            let relay = world.relays[world.edges[edge].relay].process.as_ref();
            let reply = match relay.and_then(|process| process.clock_ahead_ms) {
                _ if world.edges[edge].habits.is_stock => TimeReply::NotOffered,
                Some(ahead_ms) => {
                    world.note(Fact::ToldTime { edge, ahead_ms });
                    TimeReply::Told { center_ms: world.wall_ms(ahead_ms) - world.bug.time_lag_ms }
                }
                None => TimeReply::Failed,
            };
            if let Some(runner) = world.runner(edge) {
                runner.take_time(asked_at, reply, now);
            }
            world.work_at(now, edge);
        });
    }

    /// Asks the center through the edge's relay. The request's number tells whom the reply is for.
    fn locate(&mut self, edge: Edge) {
        let node = &self.edges[edge];
        let asking = node.id().cloned().zip(node.process.as_ref()).zip(self.link_of(node.relay));
        if let Some(((id, process), link)) = asking {
            self.send_up(link, Up::Locate { request: process.life, channel: name_of(MESSAGES), edge: id });
        }
        self.work_at(self.now + LOCATE_PAUSE, edge);
    }

    pub(super) fn located(&mut self, life: u64, reply: Down) {
        let asker =
            self.edges.iter().position(|node| node.process.as_ref().is_some_and(|it| it.life == life));
        if let (Some(edge), Down::Located { point: point @ Some(_), .. }) = (asker, reply) {
            self.runner(edge).into_iter().for_each(|runner| runner.start_from(point));
            self.work_at(self.now, edge);
        }
    }
}
