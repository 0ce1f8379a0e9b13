//! `agent status`: asks the running agent whether its machine is fit to serve. Both ends are here. They talk over a
//! socket in the state directory.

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

/// How long the agent waits for the center to name the newest version.
const CENTER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the caller waits for the agent.
const AGENT_TIMEOUT: Duration = Duration::from_secs(15);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
const MAX_CALLERS: usize = 8;
const MAX_REPORT_BYTES: u64 = 1 << 20;

/// What the agent sends to a caller, and what `--json` prints.
#[derive(Serialize, Deserialize)]
struct Report {
    /// Whether no channel has a problem.
    current: bool,
    /// The relay that the agent is connected to.
    relay: Option<String>,
    channels: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    channel: String,
    applied: Version,
    /// The newest version that this edge may have, as the center says now.
    newest: Option<Version>,
    problem: Option<String>,
}

impl Row {
    fn to_line(&self) -> String {
        let Self { channel, applied, problem, .. } = self;
        match problem {
            Some(problem) => format!("{channel}: {}\n", problem.replace(char::is_control, " ")),
            None if applied.is_zero() => format!("{channel}: nothing is published\n"),
            None => format!("{channel}: version {applied} is applied, and is the newest\n"),
        }
    }
}

/// The caller's end: prints the report of the agent that keeps `--dir`.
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
    let text = if args.json {
        serde_json::to_string(&report)? + "\n"
    } else {
        report.channels.iter().map(Row::to_line).collect()
    };
    // A closed standard output is ignored, because the exit status matters even to a caller that reads nothing.
    let _ = io::Write::write_all(&mut io::stdout(), text.as_bytes());
    Ok(if report.current { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The agent's end. Each directory has a socket, and each socket reports on all of the agent's channels.
pub(crate) fn serve(
    state: &StateDirectory,
    groups: Arc<Vec<Group>>,
    client: Client,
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
        let Some(listener) = listener else { return };
        let mut callers = JoinSet::new();
        loop {
            while callers.try_join_next().is_some() {}
            if callers.len() >= MAX_CALLERS {
                callers.join_next().await;
            }
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            let groups = Arc::clone(&groups);
            let client = client.clone();
            callers.spawn(timeout(AGENT_TIMEOUT, async move {
                stream.write_all(&serde_json::to_vec(&report(&groups, &client).await)?).await
            }));
        }
    }
}

async fn report(groups: &[Group], client: &Client) -> Report {
    let mut channels = Vec::new();
    let mut awaited_rows = Vec::new();
    for group in groups {
        let Some(names) = group.names() else {
            let problem =
                connection_problem(client).unwrap_or("the token's labels name no such channel".into());
            let channel = group.pattern().to_string();
            channels.push(Row { channel, applied: Version::ZERO, newest: None, problem: Some(problem) });
            continue;
        };
        for name in names.all() {
            let base_of = Some(group).filter(|group| group.keeps_files() && *name == names.base);
            awaited_rows.push(row(name.clone(), base_of, client));
        }
    }
    channels.extend(join_all(awaited_rows).await);
    let relay = match &*client.status().borrow() {
        Status::Connected { relay, .. } => Some(relay.clone()),
        _ => None,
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

/// `base_of` is the group of files whose `--channel` this is, if there is one.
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
