//! `deltafan dev`: a whole fleet in one process, to try things on.

mod banner;
mod edges;
mod seed;
mod servers;

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context as _, Result};
use deltafan_client::Client;
use deltafan_server::{raise_open_file_limit, termination};
use tokio::task::JoinSet;

use self::servers::Servers;
use crate::failure::WrongUsage;
use crate::terminal::print;
use crate::terminal::progress::with_spinner;

/// The open files that are kept for everything but the demo edges.
const RESERVED_OPEN_FILES: u64 = 200;
const OPEN_FILES_PER_EDGE: u64 = 4;

/// Run a center, two relays and demo edges in one process, and delete everything on exit.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan dev\n  deltafan dev --edges 1000 --http 127.0.0.1:8400")]
pub(crate) struct Args {
    /// Run this many demo edges.
    #[arg(long, value_name = "N", default_value = "50")]
    edges: u32,
    /// Serve the center at this loopback address. [default: 127.0.0.1:7400, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS")]
    http: Option<SocketAddr>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let most_edges = raise_open_file_limit().saturating_sub(RESERVED_OPEN_FILES) / OPEN_FILES_PER_EDGE;
    if u64::from(args.edges) > most_edges {
        let advice =
            format!("the open-file limit allows {most_edges} demo edges; for more, use deltafan-loadtest");
        return Err(WrongUsage(advice).into());
    }
    if args.http.is_some_and(|address| !address.ip().is_loopback()) {
        return Err(
            WrongUsage("the demo fleet has no TLS, so --http must be a loopback address".into()).into()
        );
    }
    let stop = termination()?;
    let dir =
        tempfile::Builder::new().prefix("deltafan-dev-").tempdir().context("cannot make a directory")?;
    let servers = Servers::start(dir.path(), args.http).await?;

    let mut edges = JoinSet::new();
    let mut clients = Vec::new();
    let result = tokio::select! {
        () = stop => Ok(()),
        result = populate(&servers, args.edges, dir.path(), &mut edges, &mut clients) => result,
    };
    edges.shutdown().await;
    // A client that is only dropped ends a moment later, and would warn that its relay is stopping.
    JoinSet::from_iter(clients.into_iter().map(|client| async move { client.close().await }))
        .join_all()
        .await;
    result.and(servers.shutdown().await)
}

/// Fills the fleet and keeps it going. It returns only if something fails.
async fn populate(
    servers: &Servers,
    count: u32,
    dir: &Path,
    edges: &mut JoinSet<Result<()>>,
    clients: &mut Vec<Client>,
) -> Result<()> {
    with_spinner("starting the demo fleet", async {
        seed::first_versions(&servers.publisher).await?;
        for index in 0..count {
            clients.push(edges::start(index, servers, dir, edges)?);
        }
        seed::history(&servers.publisher, count).await
    })
    .await?;
    print(banner::text(servers, count, dir)?)?;
    while let Some(ended) = edges.join_next().await {
        ended?.context("a demo edge stopped")?;
    }
    std::future::pending().await
}
