//! Reading a command line without repeating a credential, in an error or in `--help`.

use clap::error::{ContextKind, ContextValue};
use clap::{Command, FromArgMatches};
use deltafan_core::quotable;

/// Reads the process's arguments by `command`. On `--help` or a usage error, this prints and exits.
pub fn parse_discreetly<Parsed: FromArgMatches>(command: Command) -> Parsed {
    let matches = without_variables_values(command).try_get_matches();
    matches
        .and_then(|matches| Parsed::from_arg_matches(&matches))
        .unwrap_or_else(|error| without_credentials(error).exit())
}

/// Keeps `--help` from showing what the environment's variables hold.
fn without_variables_values(command: Command) -> Command {
    command
        .mut_args(|arg| if arg.get_env().is_some() { arg.hide_env_values(true) } else { arg })
        .mut_subcommands(without_variables_values)
}

/// Replaces what a usage error quotes of the user's input, where that may be a token or a URL.
pub(super) fn without_credentials(mut error: clap::Error) -> clap::Error {
    let is_for_a_url =
        error.get(ContextKind::InvalidArg).is_some_and(|flag| flag.to_string().contains("<URL>"));
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        let Some(ContextValue::String(given)) = error.get(kind) else { continue };
        // Even the path of a webhook's URL is a secret.
        let is_a_url = (is_for_a_url && kind == ContextKind::InvalidValue && !given.is_empty())
            || (given.contains("://") && !given.starts_with("--"));
        let shown = if is_a_url { "(a URL, not shown)" } else { quotable(given) }.to_owned();
        error.insert(kind, ContextValue::String(shown));
    }
    error
}
