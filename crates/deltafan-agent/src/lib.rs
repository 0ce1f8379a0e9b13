//! `deltafan agent`: the edge for services that read files or run commands.
//!
//! This crate owns the directories that the agent keeps, the operator's commands, and the process. It knows the protocol
//! only through the client library, and nothing of how the servers work.
//!
//! | module | job |
//! | --- | --- |
//! | `args` | The command line. |
//! | `group`, `names` | One `--channel` with its overlays, under the names that the token's labels give them. |
//! | [`mirror`] | Decides what a directory holds, and what the agent answers. It does no I/O. |
//! | `driver` | Performs the mirror's actions, through `disk`, `command` and the client. |
//! | `exec` | Runs the messages of a message channel. |
//! | `once`, `status`, `metrics` | Three ways to ask how far the agent has come. |
//! | `init` | Running under systemd, or as the first process of a container. |

mod args;
mod command;
mod disk;
mod driver;
mod exec;
mod group;
mod init;
mod metrics;
pub mod mirror;
mod names;
mod once;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use deltafan_client::{Client, Config, TokenSource};
use deltafan_core::Labels;
use deltafan_server::settings::parse_discreetly;
use deltafan_server::{LogLevel, init_logging};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use self::args::Args;
use self::args::{Mode, Settings};
use self::group::Group;

/// How long an update that is under way may take to finish after a signal.
const GRACE: Duration = Duration::from_secs(10);
/// Two are enough, because hashing and disk work run on threads of their own.
const WORKER_THREADS: usize = 2;

/// The whole `deltafan-agent` binary.
pub fn main() -> ExitCode {
    #[derive(Parser)]
    #[command(name = "deltafan-agent", version)]
    struct CommandLine {
        #[command(flatten)]
        args: Args,
    }

    run(&parse_discreetly::<CommandLine>(CommandLine::command()).args)
}

/// Does what the command line says, and prints any error.
pub fn run(args: &Args) -> ExitCode {
    init_logging(LogLevel::Info);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(WORKER_THREADS).enable_all().build();
    let result = runtime.context("cannot start the runtime").and_then(|runtime| {
        let result = match &args.0 {
            Mode::Status(args) => status::ask(args),
            Mode::Follow(_) if init::is_first_process() => runtime.block_on(init::supervise()),
            Mode::Follow(settings) => runtime.block_on(follow(Arc::clone(settings))),
        };
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Runs until SIGTERM or SIGINT, or the end of `--once`. It fails only on errors that trying again cannot fix.
async fn follow(settings: Arc<Settings>) -> anyhow::Result<ExitCode> {
    let termination = deltafan_server::termination()?;
    // This client is started only so that bad settings are refused before any directory is taken. It never connects, so
    // it needs no real path for a renewed token.
    Client::start(client_config(&settings, PathBuf::new()))?;
    let listener = settings.metrics.map(deltafan_server::Listener::bind_open_to_all).transpose()?;
    let groups = settings.channels.0.iter().map(|channel| Group::take(&settings, channel));
    let groups = Arc::new(groups.collect::<Result<Vec<_>, _>>()?);
    init::tell_systemd_ready();
    let token_file = groups.first().map(|group| group.state().renewed_token()).unwrap_or_default();
    let client = Client::start(client_config(&settings, token_file))?;

    let stop = CancellationToken::new();
    let mut followers = JoinSet::new();
    let mut servers = JoinSet::new();
    for (place, group) in groups.iter().enumerate() {
        servers.spawn(status::serve(group.state(), Arc::clone(&groups), client.clone()));
        let groups = Arc::clone(&groups);
        let client = client.clone();
        let stop = stop.clone();
        followers.spawn(async move { groups[place].follow(&client, &stop).await });
    }
    if let Some(listener) = listener {
        servers.spawn(metrics::serve(listener, Arc::clone(&groups), client.clone()));
    }

    let ended = tokio::select! {
        _ = termination => Ok(()),
        () = once::wait(&groups, &client, settings.timeout), if settings.once => Ok(()),
        Some(ended) = followers.join_next() => ended?,
    };
    let result = match ended {
        Ok(()) if settings.once => once::conclude(&groups, &client),
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => Err(error),
    };
    servers.shutdown().await;
    stop.cancel();
    let all_have_ended = async { while followers.join_next().await.is_some() {} };
    let _ = tokio::time::timeout(GRACE, all_have_ended).await;
    followers.shutdown().await;
    // A goodbye tells the center that the edge has stopped on purpose.
    if result.is_ok() {
        client.close().await;
    } else {
        client.close_without_goodbye().await;
    }
    result
}

fn client_config(settings: &Settings, renewed_token_file: PathBuf) -> Config {
    let mut config = Config::new(&settings.relays, TokenSource::File(settings.token_file.clone()));
    config.edge = Some(settings.edge.clone());
    config.labels = settings.labels.iter().fold(Labels::default(), |all, more| all.overridden_by(more));
    config.ca_file.clone_from(&settings.ca_file);
    config.renewed_token_file = Some(renewed_token_file);
    config.transports.clone_from(&settings.transports);
    config.connect_timeout = settings.connect_timeout;
    config.silence_timeout = settings.silence_timeout;
    config.heartbeat = settings.heartbeat;
    config.safety_pull_interval = settings.safety_pull_interval;
    config
}
