//! The command line's grammar. Each command's flags, work and output are in its own module.

mod audit;
mod backup;
mod bridge;
mod channels;
mod daemon;
mod diff;
mod edges;
mod events;
mod forget;
mod get;
mod history;
mod init;
mod keys;
mod outbox;
mod paging;
mod publish;
mod reasons;
mod recover;
mod relays;
mod restore;
mod results;
mod retry;
mod rollout;
mod selection;
mod status;
mod storage_flags;
mod store;
mod token;
pub(crate) mod units;
mod wait;
mod watch;

use anyhow::Result;
use clap::CommandFactory;
use deltafan_server::{LogLevel, init_logging};

use crate::context::Context;
use crate::dev;
use crate::failure::EXIT_STATUS_HELP;
use crate::terminal::print_bytes;

const EXAMPLES: &str = "\
Examples:
  deltafan dev
  deltafan put flags checkout on --wait 100
  deltafan push waf ./rules --rollout 'env=canary,10%,100%'
  deltafan status waf --why";

/// Commands that call no center, and so have no use for the global options.
const LOCAL_COMMANDS: [&str; 6] = ["agent", "completions", "dev", "init", "restore", "store"];

/// Deltafan gets a change from one center to every edge, and proves which edges applied it.
#[derive(Debug, clap::Parser)]
#[command(name = "deltafan", version, after_help = format!("{EXAMPLES}\n\n{EXIT_STATUS_HELP}"))]
pub(crate) struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Dev(dev::Args),
    Put(publish::PutArgs),
    Delete(publish::DeleteArgs),
    Push(publish::PushArgs),
    Rollback(publish::RollbackArgs),
    Send(publish::SendArgs),
    Results(results::ResultsArgs),
    Cancel(results::CancelArgs),
    Retry(retry::Args),
    Rollout(rollout::Args),
    Get(get::Args),
    History(history::Args),
    Events(events::Args),
    Diff(diff::Args),
    Status(status::Args),
    Watch(watch::Args),
    #[command(alias = "channel")]
    Channels(channels::Args),
    Edges(edges::Args),
    Relays(relays::Args),
    Forget(forget::Args),
    Audit(audit::Args),
    Recover(recover::Args),
    Agent(deltafan_agent::Args),
    Token(token::Args),
    Keys(keys::Args),
    Backup(backup::Args),
    Restore(restore::Args),
    Store(store::Args),
    Outbox(outbox::Args),
    Bridge(bridge::Args),
    Init(init::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Examples:\n  source <(deltafan completions bash)")]
    Completions {
        /// Write the script for this shell.
        shell: clap_complete::Shell,
    },
}

impl CommandLine {
    /// Parses the process's arguments. The process exits here after `--help`, and on wrong usage.
    pub(crate) fn from_process() -> Self {
        deltafan_server::settings::parse_discreetly(grammar())
    }

    /// The arguments of `deltafan agent`, if that is the command. It is not run by [`Self::run`], because it
    /// has a runtime and exit statuses of its own.
    pub(crate) fn for_the_agent(&self) -> Option<&deltafan_agent::Args> {
        if let Command::Agent(args) = &self.command { Some(args) } else { None }
    }

    pub(crate) async fn run(self) -> Result<()> {
        let context = &self.context;
        let is_daemon = matches!(self.command, Command::Outbox(_) | Command::Bridge(_));
        init_logging(if is_daemon { LogLevel::Info } else { LogLevel::Warn });
        match self.command {
            Command::Dev(args) => dev::run(args).await,
            Command::Put(args) => publish::put(args, context).await,
            Command::Delete(args) => publish::delete(args, context).await,
            Command::Push(args) => publish::push(args, context).await,
            Command::Rollback(args) => publish::rollback(args, context).await,
            Command::Send(args) => publish::send(args, context).await,
            Command::Results(args) => results::results(args, context).await,
            Command::Cancel(args) => results::cancel(args, context).await,
            Command::Retry(args) => retry::run(args, context).await,
            Command::Rollout(args) => rollout::run(args, context).await,
            Command::Get(args) => get::run(args, context).await,
            Command::History(args) => history::run(args, context).await,
            Command::Events(args) => events::run(args, context).await,
            Command::Diff(args) => diff::run(args, context).await,
            Command::Status(args) => status::run(args, context).await,
            Command::Watch(args) => watch::run(args, context).await,
            Command::Channels(args) => channels::run(args, context).await,
            Command::Edges(args) => edges::run(args, context).await,
            Command::Relays(args) => relays::run(args, context).await,
            Command::Forget(args) => forget::run(args, context).await,
            Command::Audit(args) => audit::run(args, context).await,
            Command::Recover(args) => recover::run(args, context).await,
            Command::Agent(_) => unreachable!("`for_the_agent` comes first"),
            Command::Token(args) => token::run(args, context).await,
            Command::Init(args) => init::run(args, context),
            Command::Keys(args) => keys::run(args, context).await,
            Command::Backup(args) => backup::run(args, context).await,
            Command::Restore(args) => restore::run(args, context).await,
            Command::Store(args) => store::run(args, context).await,
            Command::Bridge(args) => bridge::run(args, context).await,
            Command::Outbox(args) => outbox::run(args, context).await,
            Command::Completions { shell } => {
                // The script goes into memory first, because the generator panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut grammar(), "deltafan", &mut script);
                Ok(print_bytes(&script)?)
            }
        }
    }
}

/// The derived grammar, with the global options hidden from the help of commands that ignore them.
pub(crate) fn grammar() -> clap::Command {
    let grammar = CommandLine::command();
    let globals: Vec<clap::Arg> = grammar.get_arguments().cloned().collect();
    grammar.mut_subcommands(|command| {
        if !LOCAL_COMMANDS.contains(&command.get_name()) {
            return command;
        }
        let is_own = |global: &clap::Arg| command.get_arguments().any(|own| own.get_id() == global.get_id());
        let hidden: Vec<_> =
            globals.iter().filter(|arg| !is_own(arg)).map(|arg| arg.clone().hide(true)).collect();
        command.args(hidden)
    })
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    #[test]
    fn grammar_is_consistent() {
        grammar().debug_assert();
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let mut examples = 0;
        for command in grammar().get_subcommands().chain([&grammar()]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Example"), "{} has no examples", command.get_name());
            for line in help.replace("\\\n", " ").lines().filter(|line| line.starts_with("  deltafan ")) {
                let parsed = grammar().try_get_matches_from(words(line));
                let parsed = parsed.and_then(|matches| CommandLine::from_arg_matches(&matches));
                assert!(parsed.is_ok(), "{line}\n{}", parsed.unwrap_err());
                examples += 1;
            }
        }
        assert!(examples > 40);
    }

    /// The words of a shell line, up to any redirection or comment.
    fn words(line: &str) -> Vec<&str> {
        let mut words = Vec::new();
        for (index, piece) in line.split('\'').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                words.push(piece);
            } else {
                words.extend(piece.split_whitespace());
            }
        }
        words.into_iter().take_while(|word| ![">", "<", "|", "#"].contains(word)).collect()
    }
}
