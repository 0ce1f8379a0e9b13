//! `agent status`: the running agent's word on whether its machine is fit to serve. It comes over a socket in the
//! state directory.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use deltafan_client::{ChannelName, ChannelStatus, Client, Status, Version};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::args::StatusArgs;
use crate::disk::{Socket, StateDirectory};
use crate::group::Group;

const CENTER_TIMEOUT: Duration = Duration::from_secs(5);
const AGENT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CALLERS: usize = 8;
const MAX_REPORT_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Report {
    /// Whether no channel has a problem.
    current: bool,
    /// The relay that it is connected to.
    relay: Option<String>,
    channels: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    channel: String,
    applied: Version,
    /// As the center says now.
    newest: Option<Version>,
    problem: Option<String>,
}

pub(crate) fn ask(args: &StatusArgs) -> anyhow::Result<ExitCode> {
    let nobody = || format!("no agent is running for {}", args.dir.display());
    let state = StateDirectory::find(&args.dir).with_context(nobody)?;
    let stream = match Socket::inside(&state).and_then(|socket| UnixStream::connect(socket.path())) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(error)
                .with_context(|| format!("cannot enter {}; ask as the agent's user", state.display()));
        }
        connected => connected.ok().with_context(nobody)?,
    };
    stream.set_read_timeout(Some(AGENT_TIMEOUT))?;
    let report: Report = serde_json::from_reader(io::BufReader::new(stream.take(MAX_REPORT_BYTES)))
        .context("the agent did not reply")?;
    let line = |Row { channel, applied, problem, .. }: &Row| match problem {
        Some(problem) => format!("{channel}: {}\n", problem.replace(char::is_control, " ")),
        None if applied.is_zero() => format!("{channel}: nothing is published\n"),
        None => format!("{channel}: version {applied} is applied, and is the newest\n"),
    };
    let text = if args.json {
        serde_json::to_string(&report)? + "\n"
    } else {
        report.channels.iter().map(line).collect()
    };
    // The exit status matters even to a caller that reads nothing.
    let _ = io::Write::write_all(&mut io::stdout(), text.as_bytes());
    Ok(if report.current { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each directory's socket tells of all the agent's channels.
pub(crate) fn serve(
    state: &StateDirectory,
    (groups, client): (Arc<Vec<Group>>, Client),
) -> impl Future<Output = ()> + use<> {
    let bind = || {
        let socket = Socket::inside(state.path())?;
        let _ = std::fs::remove_file(socket.path());
        UnixListener::bind(socket.path())
    };
    // Some shared file systems have no sockets, and a full disk must not keep the agent from starting.
    let listener =
        bind().inspect_err(|error| tracing::warn!("`agent status` cannot ask this agent: {error}")).ok();
    async move {
        let mut callers = JoinSet::new();
        while let Some(listener) = &listener {
            while callers.try_join_next().is_some()
                || (callers.len() >= MAX_CALLERS && callers.join_next().await.is_some())
            {}
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let (groups, client) = (Arc::clone(&groups), client.clone());
            callers.spawn(timeout(AGENT_TIMEOUT, async move {
                stream.write_all(&serde_json::to_vec(&report(&groups, &client).await)?).await
            }));
        }
    }
}

async fn report(groups: &[Group], client: &Client) -> Report {
    let (mut channels, mut rows) = (Vec::new(), Vec::new());
    for group in groups {
        match group.names() {
            Some(names) => rows.extend(names.all().map(|name| {
                row(name.clone(), Some(group).filter(|it| it.keeps_files() && *name == names.base), client)
            })),
            None => {
                let problem = Some(
                    connection_problem(client).unwrap_or("the token's labels name no such channel".into()),
                );
                channels.push(Row {
                    channel: group.pattern().to_string(),
                    applied: Version::ZERO,
                    newest: None,
                    problem,
                });
            }
        }
    }
    channels.extend(join_all(rows).await);
    let relay = if let Status::Connected { relay, .. } = &*client.status().borrow() {
        Some(relay.clone())
    } else {
        None
    };
    Report { current: channels.iter().all(|row| row.problem.is_none()), relay, channels }
}

fn connection_problem(client: &Client) -> Option<String> {
    match &*client.status().borrow() {
        Status::Connected { .. } => None,
        Status::Connecting => Some("not connected yet".into()),
        Status::Retrying { relay, fault } => Some(format!("not connected to {relay}: {fault}")),
    }
}

/// `base_of` is the group whose files rest on this channel.
async fn row(channel: ChannelName, base_of: Option<&Group>, client: &Client) -> Row {
    let newest = match connection_problem(client) {
        Some(problem) => Err(problem),
        None => match timeout(CENTER_TIMEOUT, client.newest(&channel)).await {
            Ok(reply) => reply.map_err(|fault| format!("cannot ask the center: {fault}")),
            Err(_) => Err("cannot ask the center: it did not reply in time".into()),
        },
    };
    let ChannelStatus { applied, rejected, .. } =
        client.channels().borrow().get(&channel).cloned().unwrap_or_default();
    let problem = match (newest.clone(), rejected) {
        (Err(problem), _) => Some(problem),
        (_, Some((version, reason))) => Some(format!("version {version} was rejected: {reason}")),
        (Ok(newest), _) if newest.is_zero() && base_of.is_some() => {
            Some("nothing is published on it; is the name right?".into())
        }
        (Ok(newest), _) if applied == newest && base_of.is_some_and(Group::is_outdated) => {
            Some("the directory does not hold its present channels yet".into())
        }
        (Ok(newest), _) => {
            (applied != newest).then(|| format!("version {applied} is applied, and the newest is {newest}"))
        }
    };
    Row { channel: channel.to_string(), applied, newest: newest.ok(), problem }
}
