//! Pulls and long polls.

use std::{sync::atomic::Ordering, time::Duration};

use deltafan_core::{
    ChannelName,
    protocol::{Answer, Subscribe, code},
};
use deltafan_server::{HttpError, token::Claims};
use http::{StatusCode, request::Parts};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{
    Client, Front, Response,
    query::{Query, optional},
    reply, update,
};
use crate::{
    fanout::{Delivery, Identity, Notice},
    state::draining,
    worker::{Command, Inbox, Pull},
};

/// Proxies and balancers cut idle connections at 60 s.
const LONGEST_WAIT: Duration = Duration::from_secs(55);
/// How long even a plain pull waits for the relay to hear about its channel or version.
const CENTER_PATIENCE: Duration = Duration::from_secs(25);

pub(super) async fn respond(
    request: &Parts,
    query: &Query<'_>,
    channel: ChannelName,
    identity: Identity,
    claims: &Claims,
    front: &Front,
    client: &Client,
) -> Result<Response, HttpError> {
    front.state.metrics.pulls.inc();
    let subscribe = query.subscribe(channel)?;
    let wait = match optional::<f64>("wait", &query.wait)? {
        None => Duration::ZERO,
        Some(seconds) if seconds >= 0.0 => Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64())),
        Some(_) => return Err(HttpError::bad_request("bad_query", "wait: give a number of seconds, from 0")),
    };
    let acked = optional("acked", &query.acked)?.map(Answer::ack);
    if identity.edge.is_none() && wait.is_zero() && is_current(&subscribe, front) {
        return Ok(reply::empty(StatusCode::NOT_MODIFIED));
    }
    // Boxed, so that the many polls that end above do not pay for the room that these need.
    Box::pin(async {
        let packs = query.takes_packs()?;
        let takes_audits = optional("audits", &query.audits)?.unwrap_or(false) && !wait.is_zero();
        let Some(delivery) = ask_shard(identity, subscribe, acked, takes_audits, wait, front, client).await?
        else {
            return Ok(reply::empty(StatusCode::NOT_MODIFIED));
        };
        // The token may have lapsed during the wait.
        front.state.verifier.recheck(claims, front.state.clock.now())?;
        Ok(match delivery {
            Delivery::Update(difference) => {
                update::respond(&front.state, &difference, packs, &request.headers).await?
            }
            Delivery::Notice(audit) => reply::json(serde_json::json!(audit.to_message())),
        })
    })
    .await
}

fn is_current(subscribe: &Subscribe, front: &Front) -> bool {
    let stable =
        front.state.views.get(&subscribe.channel).and_then(|view| Some(view.stable.as_ref()?.position()));
    stable.is_some_and(|stable| {
        !subscribe.snapshot
            && subscribe.version == stable.version
            && subscribe.digest.is_none_or(|digest| digest == stable.digest)
    })
}

/// An update or an audit; `None` if there is neither within `wait`.
async fn ask_shard(
    identity: Identity,
    subscribe: Subscribe,
    acked: Option<Answer>,
    takes_audits: bool,
    wait: Duration,
    front: &Front,
    client: &Client,
) -> Result<Option<Delivery>, HttpError> {
    let (started, worker) = (Instant::now(), front.workers.of(&identity));
    let ticket = front.next_ticket.fetch_add(1, Ordering::Relaxed);
    let (deliveries, mut delivered) = mpsc::channel(2);
    let pull = Pull { ticket, identity, subscribe, acked, takes_audits, deliveries };
    worker.send(Command::Pull(Box::new(pull))).await.map_err(|_| draining())?;
    let _ends = EndPull { worker, ticket };

    let mut current = false;
    loop {
        if current && wait.is_zero() {
            return Ok(None);
        }
        let deadline = started + if current { wait } else { wait.max(CENTER_PATIENCE) };
        let next = tokio::select! {
            biased;
            next = timeout_at(deadline, delivered.recv()) => next,
            // It has most likely gone. If not, an early end of the wait is still a right response.
            () = client.stopped_sending.notified(), if current => return Ok(None),
        };
        match next {
            Ok(Some(update @ Delivery::Update(_))) => return Ok(Some(update)),
            Ok(Some(Delivery::Notice(notice))) => match *notice {
                Notice::Error(_, error) => return Err(reply::refusal(error)),
                Notice::Audit(..) => return Ok(Some(Delivery::Notice(notice))),
                _ => current = true,
            },
            _ if current => return Ok(None),
            Ok(None) => return Err(draining()),
            Err(_) => {
                return Err(HttpError::unavailable(
                    code::UNAVAILABLE,
                    "this relay is still fetching the channel; try again",
                ));
            }
        }
    }
}

/// Tells the worker however the request ends, also when its client goes away.
struct EndPull<'a> {
    worker: &'a Inbox,
    ticket: u64,
}

impl Drop for EndPull<'_> {
    fn drop(&mut self) {
        self.worker.send_soon(Command::EndPull(self.ticket));
    }
}
