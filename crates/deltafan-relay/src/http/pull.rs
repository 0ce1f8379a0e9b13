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
    Client, Frontend, Response,
    query::{Query, optional},
    reply,
    update::{self, BodyForm},
};
use crate::{
    fanout::{Delivery, Identity, Notice, SubscriberKind},
    state::draining,
    worker::{Command, Inbox, Pull},
};

/// Proxies and balancers cut idle connections at 60 s.
const LONGEST_WAIT: Duration = Duration::from_secs(55);
/// How long a pull waits for the relay to learn of its channel or version, even if it asked for no wait.
const CENTER_PATIENCE: Duration = Duration::from_secs(25);

pub(super) async fn respond(
    request: &Parts,
    query: &Query<'_>,
    channel: ChannelName,
    identity: Identity,
    claims: &Claims,
    frontend: &Frontend,
    client: &Client,
) -> Result<Response, HttpError> {
    frontend.state.metrics.pulls.inc();
    let subscribe = query.subscribe(channel)?;
    let wait = match optional::<f64>("wait", &query.wait)? {
        None => Duration::ZERO,
        Some(seconds) if seconds >= 0.0 => Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64())),
        Some(_) => return Err(HttpError::bad_request("bad_query", "wait: give a number of seconds, from 0")),
    };
    let acked = optional("acked", &query.acked)?.map(Answer::ack);
    // The shard keeps no record of an observer, so one that is up to date and will not wait needs no worker.
    if identity.edge.is_none() && wait.is_zero() && is_current(&subscribe, frontend) {
        return Ok(reply::empty(StatusCode::NOT_MODIFIED));
    }
    // The rest is boxed, so that the many polls that end above do not pay for the size of its future.
    Box::pin(async {
        let form = BodyForm::asked_by(query)?;
        let takes_audits = optional("audits", &query.audits)?.unwrap_or(false) && !wait.is_zero();
        let kind = if takes_audits { SubscriberKind::AuditedPull } else { SubscriberKind::Pull };
        let Some(delivery) = ask_shard(identity, subscribe, acked, kind, wait, frontend, client).await?
        else {
            return Ok(reply::empty(StatusCode::NOT_MODIFIED));
        };
        // The token may have lapsed during the wait.
        frontend.state.verifier.recheck(claims, frontend.state.clock.now())?;
        Ok(match delivery {
            Delivery::Update(difference) => {
                update::respond(&frontend.state, &difference, form, &request.headers).await?
            }
            Delivery::Notice(audit) => reply::json(serde_json::json!(audit.to_message())),
        })
    })
    .await
}

fn is_current(subscribe: &Subscribe, frontend: &Frontend) -> bool {
    let stable =
        frontend.state.views.get(&subscribe.channel).and_then(|view| Some(view.stable.as_ref()?.position()));
    stable.is_some_and(|stable| {
        !subscribe.snapshot
            && subscribe.version == stable.version
            && subscribe.digest.is_none_or(|digest| digest == stable.digest)
    })
}

/// Returns an update or an audit, or `None` if neither comes within `wait`.
async fn ask_shard(
    identity: Identity,
    subscribe: Subscribe,
    acked: Option<Answer>,
    kind: SubscriberKind,
    wait: Duration,
    frontend: &Frontend,
    client: &Client,
) -> Result<Option<Delivery>, HttpError> {
    let started = Instant::now();
    let worker = frontend.workers.of(&identity);
    let ticket = frontend.next_ticket.fetch_add(1, Ordering::Relaxed);
    // The worker sends at most a `current` notice, and the delivery that ends the pull.
    let (deliveries, mut delivered) = mpsc::channel(2);
    let pull = Pull { ticket, identity, subscribe, acked, kind, deliveries };
    worker.send(Command::Pull(Box::new(pull))).await.map_err(|_| draining())?;
    let _end_on_drop = EndPull { worker, ticket };

    let mut is_up_to_date = false;
    loop {
        if is_up_to_date && wait.is_zero() {
            return Ok(None);
        }
        let deadline = started + if is_up_to_date { wait } else { wait.max(CENTER_PATIENCE) };
        let next = tokio::select! {
            biased;
            next = timeout_at(deadline, delivered.recv()) => next,
            // The client has most likely gone. If it has not, ending the wait early is still a correct response.
            () = client.stopped_sending.notified(), if is_up_to_date => return Ok(None),
        };
        match next {
            Ok(Some(update @ Delivery::Update(_))) => return Ok(Some(update)),
            Ok(Some(Delivery::Notice(notice))) => match *notice {
                Notice::Error(_, error) => return Err(reply::refusal(error)),
                Notice::Audit(..) => return Ok(Some(Delivery::Notice(notice))),
                _ => is_up_to_date = true,
            },
            _ if is_up_to_date => return Ok(None),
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

/// Tells the worker that the pull is over, however the request ends. That includes a client that goes away.
struct EndPull<'a> {
    worker: &'a Inbox,
    ticket: u64,
}

impl Drop for EndPull<'_> {
    fn drop(&mut self) {
        self.worker.send_soon(Command::EndPull(self.ticket));
    }
}
