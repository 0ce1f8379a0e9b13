//! `deltafan agent`: the edge for services that read files or run commands.

mod args;
mod directory;
mod exec;
mod mirror;
mod permissions;
mod probation;
mod recovery;
mod reloads;
mod service;
mod shell;
mod state;
mod tree;

use std::time::Duration;

use deltafan_client::{Client, Config, TokenSource};
use deltafan_core::Labels;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use self::args::Args;
use self::args::ChannelArgs;
use self::directory::Directory;
use self::exec::Exec;
use self::mirror::Mirror;
use self::permissions::Permissions;
use self::service::Service;
use self::shell::ShellLine;
use self::state::StateDirectory;

/// How long an update that is under way may take to finish after a signal.
const GRACE: Duration = Duration::from_secs(10);

/// What the agent holds on disk for one channel.
enum ChannelDirectory {
    Files(Directory),
    Messages(StateDirectory, ShellLine),
}

/// Runs until SIGTERM or SIGINT. It fails only on errors that trying again cannot fix.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let termination = deltafan_server::termination()?;
    let mut config = client_config(&args);
    // Bad settings must be refused before any directory is taken.
    Client::start(config.clone())?;
    let directories = args
        .channels
        .0
        .iter()
        .map(|channel| take_directory(&args, channel))
        .collect::<Result<Vec<_>, _>>()?;
    config.renewed_token_file = directories.first().map(|directory| match directory {
        ChannelDirectory::Files(directory) => directory.state.renewed_token(),
        ChannelDirectory::Messages(state, _) => state.renewed_token(),
    });
    let client = Client::start(config)?;

    let stop = CancellationToken::new();
    let mut tasks = JoinSet::new();
    for (channel, directory) in args.channels.0.iter().zip(directories) {
        let span = tracing::info_span!("channel", name = %channel.name);
        let (client, name, stop) = (client.clone(), channel.name.clone(), stop.clone());
        match directory {
            ChannelDirectory::Messages(state, command) => {
                let (exec, options) =
                    (Exec { channel: name.clone(), command, batch: channel.exec_batch }, channel.messages);
                // The directory stays locked for as long as this runs.
                let run =
                    async move { exec.run(client.messages_with(name, state.path(), options)?, stop).await };
                tasks.spawn(run.instrument(span))
            }
            ChannelDirectory::Files(directory) => {
                let service = Service::new(&args, channel, directory, stop.clone());
                let (health_for, on_delete) = (args.health_for, args.on_delete);
                let mirror = async move {
                    Mirror::start(&client, service, health_for, on_delete).await?.run(stop).await
                };
                tasks.spawn(mirror.instrument(span))
            }
        };
    }

    let outcome = tokio::select! {
        _ = termination => Ok(()),
        Some(ended) = tasks.join_next() => ended?,
    };
    stop.cancel();
    let _ = tokio::time::timeout(GRACE, async { while tasks.join_next().await.is_some() {} }).await;
    tasks.shutdown().await;
    if outcome.is_ok() {
        client.close().await
    } else {
        client.close_without_goodbye().await
    }
    outcome
}

fn client_config(args: &Args) -> Config {
    let mut config = Config::new(&args.relays, TokenSource::File(args.token_file.clone()));
    config.edge = Some(args.edge.clone());
    config.labels = args.labels.iter().fold(Labels::default(), |all, more| all.overridden_by(more));
    config.ca_file.clone_from(&args.ca_file);
    config.transports.clone_from(&args.transports);
    config.connect_timeout = args.connect_timeout;
    config.silence_timeout = args.silence_timeout;
    config.heartbeat = args.heartbeat;
    config.safety_pull_interval = args.safety_pull_interval;
    config
}

fn take_directory(args: &Args, channel: &ChannelArgs) -> anyhow::Result<ChannelDirectory> {
    if let Some(line) = &channel.exec {
        let command = ShellLine { flag: "--exec", line: line.clone(), time_limit: args.command_timeout };
        return Ok(ChannelDirectory::Messages(StateDirectory::lock(channel.dir.join(".deltafan"))?, command));
    }
    let permissions = Permissions { file_mode: args.file_mode, owner: args.owner.unwrap_or_default() };
    Directory::take(&channel.dir, permissions).map(ChannelDirectory::Files)
}
