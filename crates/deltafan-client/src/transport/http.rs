//! What SSE and long poll share: a request in flight for each channel, and answers by POST.

use std::collections::HashMap;

use deltafan_core::ChannelName;
use deltafan_core::protocol::{FromEdge, ToEdge, code};
use deltafan_core::results::{Results, Room};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::{Endpoint, Inbox, Incoming, Outgoing, pull, sse};
use crate::{Fault, Transport};

struct Requests {
    endpoint: Endpoint,
    transport: Transport,
    inbox: Inbox,
    tasks: JoinSet<Result<(), Fault>>,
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

/// Acks and results are cumulative, and each costs a round trip here. So only the last of each kind stays, and takes
/// over the outputs of those that it replaces.
fn join_answers(batch: &mut Vec<Outgoing>) {
    let kind = |outgoing: &Outgoing| match outgoing {
        Outgoing::Message(FromEdge::Ack { channel, version, .. }) => {
            Some(((channel.clone(), true), *version))
        }
        Outgoing::Message(FromEdge::Results { channel, version, .. }) => {
            Some(((channel.clone(), false), *version))
        }
        _ => None,
    };
    let last: HashMap<_, _> = batch
        .iter()
        .enumerate()
        .filter_map(|(place, it)| kind(it).map(|(key, version)| (key, (version, place))))
        .collect();
    let (mut replaced, mut places) = (HashMap::<_, Results>::new(), 0..);
    batch.retain_mut(|outgoing| {
        let place = places.next().unwrap_or_default();
        let Some((key, version)) = kind(outgoing) else { return true };
        let stays = (version, place) >= last[&key];
        if let Outgoing::Message(
            FromEdge::Ack { results: Some(results), .. } | FromEdge::Results { results, .. },
        ) = outgoing
        {
            replaced.remove(&key).inspect(|earlier| results.merge(earlier, Room::ON_EDGE));
            replaced.extend((!stays).then(|| (key, (**results).clone())));
        }
        stays
    });
}

impl Requests {
    async fn send(&mut self, outgoing: Outgoing) -> Result<(), Fault> {
        let (endpoint, inbox) = (self.endpoint.clone(), self.inbox.clone());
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
