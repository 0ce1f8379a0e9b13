//! What SSE and long poll share: a request in flight for each channel, and answers by POST.

use std::collections::HashMap;

use deltafan_core::protocol::{FromEdge, ToEdge, code};
use deltafan_core::results::{Results, Room};
use deltafan_core::{ChannelName, Version};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::{Endpoint, Inbox, pull, sse};
use crate::config::Transport;
use crate::error::Fault;
use crate::machine::{Incoming, Outgoing};

/// The requests that together stand in for one connection.
struct Requests {
    endpoint: Endpoint,
    transport: Transport,
    inbox: Inbox,
    tasks: JoinSet<Result<(), Fault>>,
    /// The task that reads each channel's stream or poll.
    by_channel: HashMap<ChannelName, AbortHandle>,
}

/// Takes the outgoing messages one at a time, because their order matters: a subscription may
/// withdraw an answer.
pub(super) async fn run(
    endpoint: Endpoint,
    transport: Transport,
    mut outbox: mpsc::Receiver<Outgoing>,
    inbox: Inbox,
) -> Result<(), Fault> {
    let mut requests =
        Requests { endpoint, transport, inbox, tasks: JoinSet::new(), by_channel: HashMap::new() };
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            Some(ended) = requests.tasks.join_next() => ended.unwrap_or(Ok(()))?,
            count = outbox.recv_many(&mut batch, super::OUTGOING_MESSAGES) => if count == 0 {
                return Ok(());
            },
        }
        join_answers(&mut batch);
        for outgoing in batch.drain(..) {
            requests.send(outgoing).await?;
        }
    }
}

/// The answers of one kind on one channel. Each of them says all that the earlier ones do, apart from outputs.
#[derive(PartialEq, Eq, Hash)]
enum Series {
    Acks(ChannelName),
    Results(ChannelName),
}

impl Series {
    /// The series that a message belongs to, if any, and the version that it answers.
    fn of(outgoing: &Outgoing) -> Option<(Self, Version)> {
        match outgoing {
            Outgoing::Message(FromEdge::Ack { channel, version, .. }) => {
                Some((Self::Acks(channel.clone()), *version))
            }
            Outgoing::Message(FromEdge::Results { channel, version, .. }) => {
                Some((Self::Results(channel.clone()), *version))
            }
            _ => None,
        }
    }
}

/// The last answer of a series in a batch.
struct LastAnswer {
    index: usize,
    version: Version,
}

/// Drops each ack or results message that the last one of its series makes needless, since each costs a round trip
/// here. The message that stays takes over the outputs of those that it replaces.
fn join_answers(batch: &mut Vec<Outgoing>) {
    let mut last_answers = HashMap::new();
    for (index, outgoing) in batch.iter().enumerate() {
        if let Some((series, version)) = Series::of(outgoing) {
            last_answers.insert(series, LastAnswer { index, version });
        }
    }
    let mut dropped_results: HashMap<Series, Results> = HashMap::new();
    let mut next_index = 0;
    batch.retain_mut(|outgoing| {
        let index = next_index;
        next_index += 1;
        let Some((series, version)) = Series::of(outgoing) else { return true };
        let last = &last_answers[&series];
        // The last answer is of an earlier version if the application has gone back, and then replaces no later one.
        let stays = index == last.index || version > last.version;
        if let Outgoing::Message(
            FromEdge::Ack { results: Some(results), .. } | FromEdge::Results { results, .. },
        ) = outgoing
        {
            if let Some(earlier) = dropped_results.remove(&series) {
                results.merge(&earlier, Room::ON_EDGE);
            }
            if !stays {
                dropped_results.insert(series, Results::clone(results));
            }
        }
        stays
    });
}

impl Requests {
    async fn send(&mut self, outgoing: Outgoing) -> Result<(), Fault> {
        let endpoint = self.endpoint.clone();
        let inbox = self.inbox.clone();
        let message = match outgoing {
            Outgoing::Message(message) => message,
            Outgoing::Poll(from) => {
                self.start(from.channel.clone(), pull::wait(endpoint, from, inbox));
                return Ok(());
            }
        };
        match &message {
            FromEdge::Subscribe(from) => {
                self.stop(&from.channel);
                let channel = from.channel.clone();
                if self.transport == Transport::Sse {
                    let response =
                        timeout(endpoint.connect_timeout, endpoint.follow("events", from).send()).await??;
                    self.start(channel.clone(), sse::read(endpoint, channel, response, inbox));
                } else {
                    let response = pull::start(&endpoint, from).await?;
                    self.start(channel.clone(), pull::finish(endpoint, channel, response, inbox));
                }
            }
            FromEdge::Unsubscribe { channel } => self.stop(channel),
            FromEdge::Ack { channel, .. }
            | FromEdge::Nack { channel, .. }
            | FromEdge::Report { channel, .. }
            | FromEdge::Results { channel, .. }
            | FromEdge::Goodbye { channel: Some(channel) }
            | FromEdge::Receiving { channel } => {
                // The protocol has the stream or poll end before the goodbye, which it would otherwise undo.
                if matches!(message, FromEdge::Goodbye { .. }) {
                    self.stop(channel);
                }
                let request = endpoint.post_answer(channel).json(&message).send();
                let response = timeout(endpoint.silence_timeout, request).await??;
                if !response.status().is_success() {
                    inbox.deliver(about_channel(channel, endpoint.refusal(response).await)?).await;
                }
            }
            FromEdge::Ping | FromEdge::Goodbye { channel: None } | FromEdge::Unknown => {}
        }
        Ok(())
    }

    /// Starts the task that reads a channel, in place of any earlier one.
    fn start(
        &mut self,
        channel: ChannelName,
        task: impl Future<Output = Result<(), Fault>> + Send + 'static,
    ) {
        self.stop(&channel);
        self.by_channel.insert(channel, self.tasks.spawn(task));
    }

    fn stop(&mut self, channel: &ChannelName) {
        if let Some(task) = self.by_channel.remove(channel) {
            task.abort();
        }
    }
}

/// Turns a refusal that concerns one channel into the message that a WebSocket would have carried.
pub(super) fn about_channel(channel: &ChannelName, fault: Fault) -> Result<Incoming, Fault> {
    use code::{AHEAD, DELETED, DIVERGED, FORBIDDEN, RESULT_TOO_LARGE};
    match fault {
        Fault::Refused { code, message }
            if [AHEAD, DELETED, DIVERGED, FORBIDDEN, RESULT_TOO_LARGE].contains(&&*code) =>
        {
            Ok(Incoming::Message(ToEdge::Error { channel: Some(channel.clone()), code, message }))
        }
        fault => Err(fault),
    }
}
