//! Turns an error into a sentence and an exit status.

use std::process::ExitCode;

use deltafan_api::ErrorCode;
use deltafan_client::publisher::PublisherError;

use crate::terminal::text::many_lines;
use crate::terminal::{OutputError, remark};

pub(crate) const EXIT_STATUS_HELP: &str = "\
Exit status:
  0  done
  1  failed, and nothing changed
  2  wrong usage
  3  published, but the wait or rollout did not succeed; or the reply was lost";

const NOTHING_CHANGED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NOT_CONFIRMED: u8 = 3;

/// The flags parse, but cannot be used as they are. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct WrongUsage(pub(crate) String);

/// The command changed something, but what should follow, such as the acks, did not. The exit status is 3,
/// also when this is only the context of another error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NotConfirmed(pub(crate) String);

/// Prints the error, with a hint if there is one, and returns the exit status for it.
pub(crate) fn report(error: &anyhow::Error) -> ExitCode {
    if error.downcast_ref().is_some_and(OutputError::is_closed_pipe) {
        return ExitCode::SUCCESS;
    }
    let failed_call = error.downcast_ref::<PublisherError>();
    remark(format_args!("error: {}", many_lines(&format!("{error:#}"))));
    if let Some(hint) = failed_call.and_then(hint) {
        remark(format_args!("hint: {hint}"));
    }
    let lost_its_reply = matches!(failed_call, Some(PublisherError::OutcomeUnknown(_)));
    ExitCode::from(if error.is::<NotConfirmed>() || lost_its_reply {
        NOT_CONFIRMED
    } else if error.is::<WrongUsage>() {
        WRONG_USAGE
    } else {
        NOTHING_CHANGED
    })
}

/// The next step in terms of commands and flags, since the center words its refusals for users of the API.
fn hint(error: &PublisherError) -> Option<&'static str> {
    Some(match error {
        PublisherError::Unreachable(cause) if cause.contains("invalid peer certificate") => {
            "the center's certificate must be in date and name the host in --url, and --ca-file must hold it or its authority"
        }
        PublisherError::Unreachable(_) => {
            "check that the center runs, and that --url or DELTAFAN_URL names it"
        }
        PublisherError::OutcomeUnknown(_) => "look before repeating it, as with `deltafan history CHANNEL`",
        _ => match error.code()? {
            ErrorCode::MassDelete => "if that is meant, add --allow-mass-delete",
            ErrorCode::SizeGuard => "if that is meant, add --allow-growth",
            ErrorCode::RolloutInProgress => "see `deltafan rollout status CHANNEL`, then promote or abort it",
            ErrorCode::Diverged => "choose with `deltafan recover CHANNEL --keep fleet|center`",
            ErrorCode::KeyInUse => "to cut those tokens off, add --force",
            _ => return None,
        },
    })
}
