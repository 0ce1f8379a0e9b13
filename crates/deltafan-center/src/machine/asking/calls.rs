//! Routing each request to the part that responds to it, and holding those that must wait.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, RecoverRequest, Refusal, SettingsChange, StatusQuery};
use deltafan_core::ChannelName;

use crate::machine::asking::queries::{self, Catalog, Listing};
use crate::machine::asking::request::{Read, Request, RequestId, Write, Writer};
use crate::machine::channels::Channels;
use crate::machine::context::{Context, Held};
use crate::machine::counting::identity;
use crate::machine::publishing::log::Task;
use crate::machine::running::settings::at_limit;
use crate::machine::running::work::JobKind;

/// How long a request waits for the ledger to be read, before it is refused.
const LEDGER_WAIT: Duration = Duration::from_secs(5);

/// The center's `--max-calls` and `--max-waits` bound both queues.
#[derive(Default)]
pub(crate) struct Calls {
    /// Requests that need the ledger, each with its deadline.
    parked: VecDeque<(Instant, RequestId, Request)>,
    listings: VecDeque<(RequestId, Listing)>,
}

impl Calls {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.parked.front().map(|(deadline, _, _)| *deadline)
    }

    pub(crate) fn take(
        &mut self,
        id: RequestId,
        request: Request,
        channels: &mut Channels,
        context: &mut Context,
    ) {
        if !context.ledger.is_loaded() && needs_ledger(&request, channels) {
            self.parked.push_back((context.now.after(LEDGER_WAIT), id, request));
        } else if let Err(refusal) = self.route(id, request, channels, context) {
            context.outbox.respond(id, Err(refusal));
        }
    }

    pub(crate) fn cancel(&mut self, id: RequestId, channels: &mut Channels, context: &mut Context) {
        match context.held.remove(&id) {
            Some(Held::By(name)) => channels.edit(&name, context, |channel, _| channel.cancel(id)),
            Some(Held::InJob(job)) => job.cancel(),
            None => {
                self.parked.retain(|(_, own, _)| *own != id);
                self.listings.retain(|(own, _)| *own != id);
                context.ledger.cancel(id);
            }
        }
    }

    /// Takes up one parked request, or does one slice of a listing or a recovery. Returns false if there is none.
    pub(crate) fn step(&mut self, channels: &mut Channels, context: &mut Context) -> bool {
        let (is_loaded, now) = (context.ledger.is_loaded(), context.now.instant);
        if let Some((_, id, request)) =
            self.parked.pop_front_if(|(deadline, _, _)| is_loaded || *deadline <= now)
        {
            if is_loaded {
                self.take(id, request, channels, context);
            } else {
                let message =
                    "the center has just started, and is still reading its ledger; try again shortly";
                context.outbox.respond(id, Err(Refusal::new(ErrorCode::Unavailable, message)));
            }
        } else if let Some((name, id, author, keep)) =
            context.recoveries.next_channel(channels.overview(), &mut context.outbox)
        {
            if let Err(refusal) =
                channels.edit(&name, context, |channel, context| channel.recover(id, author, keep, context))
            {
                context.respond_for(&name, id, Err(refusal));
            }
        } else if let Some((id, mut listing)) = self.listings.pop_front() {
            match listing(&Catalog { channels, context }) {
                Some(response) => context.outbox.respond(id, response),
                None => self.listings.push_back((id, listing)),
            }
        } else {
            return false;
        }
        true
    }

    fn route(
        &mut self,
        id: RequestId,
        request: Request,
        channels: &mut Channels,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let listing = match request {
            Request::Write(name, writer, change) => {
                return write(id, &name, writer, change, channels, context);
            }
            Request::Read(name, question) => return read(id, &name, question, channels, context),
            Request::Forget(request) => {
                request
                    .edges
                    .iter()
                    .filter(|_| request.channel.is_none())
                    .for_each(|it| _ = context.lockouts.remove(it));
                return context.ledger.forget(id, request, &mut context.relays, context.now);
            }
            Request::Dismiss { edge, channels } => {
                context.ledger.dismiss(id, &edge, channels);
                return Ok(());
            }
            Request::IsCounted(edge) => identity::is_counted(edge),
            Request::Recover { author, request } => return recover(id, author, request, channels, context),
            Request::Channels(scope, query) => queries::list_channels(scope, query),
            Request::PrefixStatus(scope, query) => queries::prefix_status(scope, query),
            Request::Edge(scope, edge) => queries::show_edge(scope, edge),
            Request::SearchEdges(scope, query) => queries::search_edges(scope, query),
        };
        self.listings.push_back((id, listing));
        Ok(())
    }
}

/// Whether a request counts or lists edges, and so must wait while a restarted center reads its ledger.
fn needs_ledger(request: &Request, channels: &Channels) -> bool {
    match request {
        Request::Write(name, _, Write::Publish(publish)) => {
            channels.get(name).is_some_and(|it| it.log().record().plan_for(publish).is_some())
        }
        Request::Write(_, _, write) => matches!(write, Write::Promote(_) | Write::Abort(_)),
        Request::Read(_, read) => !matches!(
            read,
            Read::Settings
                | Read::IsSecret
                | Read::Value { .. }
                | Read::Blobs
                | Read::Bookmarks
                | Read::Keys(_)
                | Read::Diff { .. }
        ),
        _ => true,
    }
}

fn write(
    id: RequestId,
    name: &ChannelName,
    writer: Writer,
    write: Write,
    channels: &mut Channels,
    context: &mut Context,
) -> Result<(), Refusal> {
    let is_new = channels.get(name).is_none_or(|channel| !channel.log().is_stored());
    if is_new
        && matches!(
            write,
            Write::Publish(_)
                | Write::Message { .. }
                | Write::Messages { .. }
                | Write::Settings(SettingsChange { secret: Some(true), .. })
        )
    {
        let room =
            channels.overview().stored().check(writer.token.as_ref(), 1, context.settings.max_channels);
        room.map_err(|full| {
            let message = format!(
                "{name} would be a new channel, and {}; deleted ones count too",
                at_limit(full, "channels")
            );
            Refusal::new(ErrorCode::LimitReached, message)
        })?;
    }
    channels.edit(name, context, |channel, _| channel.enqueue(Task::Write { id, writer, write }))
}

fn read(
    id: RequestId,
    name: &ChannelName,
    read: Read,
    channels: &mut Channels,
    context: &mut Context,
) -> Result<(), Refusal> {
    channels.edit(name, context, |channel, context| {
        queries::check_exists(channel, &read)?;
        match read {
            Read::Status(query @ StatusQuery { wait: Some(_), .. }) => channel.wait(id, &query, context)?,
            Read::Retry(query) => channel.retry(id, &query),
            Read::Audit(request) => channel.audit(id, &request, context),
            read => context.respond_with(id, JobKind::Read, queries::ask(channel, read, context)?),
        }
        Ok(())
    })
}

fn recover(
    id: RequestId,
    author: String,
    request: RecoverRequest,
    channels: &mut Channels,
    context: &mut Context,
) -> Result<(), Refusal> {
    match (request.channel, request.all) {
        (Some(name), false) => channels
            .edit(&name, context, |channel, context| channel.recover(id, author, request.keep, context)),
        (None, true) => {
            context.recoveries.start(id, author, request.keep);
            Ok(())
        }
        _ => Err(Refusal::new(ErrorCode::BadRequest, "give either \"channel\" or \"all\":true")),
    }
}
