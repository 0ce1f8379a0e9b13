//! A question about one channel, which changes nothing.

use std::marker::PhantomData;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::ChannelName;

use super::reply::{Reply, ReplyBody};
use super::request::{LedgerNeed, Needs, Quota, Request};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::publishing::log::no_such_channel;
use crate::machine::running::work::{JobKind, Work};

/// A question about one channel, whose reply is a `Body`. [`Request::read`] says which channel.
pub struct Read<Body> {
    needs: ReadNeeds,
    prepare: Prepare,
    reply: PhantomData<fn() -> Body>,
}

type Prepare = Box<dyn FnOnce(&Channel, &Context) -> Prepared<Reply> + Send>;

/// The work that makes a reply, or an early refusal. The work owns snapshots of all that it reads.
pub(super) type Prepared<Body> = Result<Work<Result<Body, Refusal>>, Refusal>;

/// What every [`Read`] must state about itself.
pub(super) struct ReadNeeds {
    pub(super) ledger: LedgerNeed,
    pub(super) channel: ChannelNeed,
    /// Whether the reply may hold stored values. Such a read is refused if a restore has undone their erasure.
    pub(super) shows_values: bool,
}

/// What must be true of a channel for a request not to get `not_found`.
#[derive(Clone, Copy)]
pub(super) enum ChannelNeed {
    /// Any name will do.
    Nothing,
    /// It has been published, and not deleted since.
    Exists,
    /// It exists, or it was made secret ahead of its first version.
    ExistsOrIsSecret,
    /// It exists, or relays hold versions of it that the center lacks.
    ExistsOrHasDiverged,
    /// It has any version. The version that deleted a channel can be asked about like any other.
    HasVersion,
}

impl<Body> Read<Body> {
    /// `prepare` runs on the center's task, so it must be quick. It leaves the rest to the work that it returns.
    pub(super) fn new(
        needs: ReadNeeds,
        prepare: impl FnOnce(&Channel, &Context) -> Prepared<Body> + Send + 'static,
    ) -> Self
    where
        Body: ReplyBody,
    {
        let prepare = move |channel: &Channel, context: &Context| {
            Ok(prepare(channel, context)?.map(|result| result.map(Reply::new)))
        };
        Self { needs, prepare: Box::new(prepare), reply: PhantomData }
    }
}

/// For a reply that takes no further work.
pub(super) fn ready<Body: ReplyBody>(body: Body) -> Prepared<Body> {
    Ok(Work::ready(Ok(body)))
}

impl<Body> Request<Body> {
    /// Asks a question about the channel `name`.
    pub fn read(name: ChannelName, read: Read<Body>) -> Self {
        let Read { needs, prepare, .. } = read;
        Self::starting(Needs { quota: Quota::Reads, ledger: needs.ledger }, move |id, channels, context| {
            channels.edit(&name, context, |channel, context| {
                if needs.shows_values {
                    check_no_erasure_was_lost(channel)?;
                }
                needs.channel.check(channel)?;
                let work = prepare(channel, context)?;
                context.respond_with(id, JobKind::Read, work);
                Ok(())
            })
        })
    }
}

impl ChannelNeed {
    pub(super) fn check(self, channel: &Channel) -> Result<(), Refusal> {
        let head = &channel.log().durable().head;
        let is_met = match self {
            Self::Nothing => true,
            Self::Exists => head.exists(),
            Self::ExistsOrIsSecret => head.exists() || head.record.secret,
            Self::ExistsOrHasDiverged => head.exists() || channel.log().is_diverged(),
            Self::HasVersion => !head.version().is_zero(),
        };
        if is_met {
            return Ok(());
        }
        let name = channel.name();
        if head.record.is_deleted() {
            let version = head.version();
            let message =
                format!("{name} was deleted, as version {version}; a publish would create it again");
            return Err(Refusal::new(ErrorCode::NotFound, message));
        }
        Err(no_such_channel(name))
    }
}

fn check_no_erasure_was_lost(channel: &Channel) -> Result<(), Refusal> {
    if !channel.log().has_lost_an_erasure() {
        return Ok(());
    }
    let name = channel.name();
    let message = format!(
        "versions of {name} were erased or deleted after the backup that the center was restored from, so its \
         values are not shown; run `deltafan recover {name}` first"
    );
    Err(Refusal::new(ErrorCode::Diverged, message))
}
