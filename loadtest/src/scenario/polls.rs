//! Unchanged polls of a public snapshot on one core, beside nginx answering 304 for a static file.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use deltafan_api::{Settings, SettingsChange};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use reqwest::{Client, Method, header};

use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::deployment::local::await_success;
use crate::feed::{Feed, Kind};
use crate::process::Process;
use crate::reference::nginx;
use crate::report::{Bound, Report};
use crate::run::Run;
use crate::wire::http;
use crate::wire::socket::{Peer, ReadBuffers, Socket};

const CONNECTIONS: usize = 64;

/// A URL that is polled, and what each round achieved.
struct Polled {
    address: SocketAddr,
    request: String,
    per_second: Vec<f64>,
    per_cpu_second: Vec<f64>,
}

pub(super) async fn polls(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let (center, http, names) =
        (deployment.center.clone(), deployment.http.clone(), deployment.names.clone());
    let channel = format!("channels/{}", names.channel(0));
    Feed::new(center.clone(), names, Kind::State, run.options.payload_bytes()).publish().await?;
    let public = SettingsChange { public: Some(true), ..SettingsChange::default() };
    center.call::<Settings>(Method::PATCH, &format!("{channel}/settings"), &public).await?;

    let address = deployment.relays[0].address;
    let relay = &mut deployment.own_servers()?.relays[0];
    let (mut ours, body) =
        Polled::fetch(run, &http, relay, address, &format!("/v1/{channel}/snapshot")).await?;
    report.note(nginx::version()?);
    let (mut nginx, address) = nginx::start_static(run, &body)?;
    let (mut theirs, _) = Polled::fetch(run, &http, &mut nginx, address, "/snapshot").await?;
    let slice = run.options.duration() / (2 * run.options.rounds);
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        ours.play(relay, slice).await?;
        theirs.play(&mut nginx, slice).await?;
    }

    report.add("polls_per_second", "unchanged polls a second", median(&mut ours.per_second), "");
    report.add("nginx_polls_per_second", "  nginx", median(&mut theirs.per_second), "");
    // The generator may be the slower side, and would then make any two servers look alike.
    let (ours, theirs) = (median(&mut ours.per_cpu_second), median(&mut theirs.per_cpu_second));
    report.add("polls_per_cpu_second", "unchanged polls per second of the server's CPU", ours, "");
    report.add("nginx_polls_per_cpu_second", "  nginx", theirs, "");
    report.add("polls_over_nginx", "  ÷ nginx", ours / theirs, "×").target(Bound::AtLeast(0.7), "");
    Ok(())
}

impl Polled {
    /// Gets the body once, to learn its `ETag`.
    async fn fetch(
        run: &Run,
        http: &Client,
        server: &mut Process,
        address: SocketAddr,
        path: &str,
    ) -> Result<(Self, Vec<u8>)> {
        let url = format!("http://{address}{path}");
        await_success(run, http, &url, server).await?;
        let response = http.get(&url).header(header::ACCEPT_ENCODING, "identity").send().await?;
        let etag =
            response.headers().get(header::ETAG).with_context(|| format!("{url} has no ETag"))?.to_str()?;
        let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nIf-None-Match: {etag}\r\n\r\n");
        let polled = Self { address, request, per_second: Vec::new(), per_cpu_second: Vec::new() };
        Ok((polled, response.bytes().await?.into()))
    }

    async fn play(&mut self, server: &mut Process, slice: Duration) -> Result<()> {
        let (address, request, cpu_before) = (self.address, self.request.clone(), server.usage.cpu()?);
        let polls =
            tokio::task::spawn_blocking(move || poll_for(slice, address, request.as_bytes())).await?? as f64;
        self.per_second.push(polls / slice.as_secs_f64());
        self.per_cpu_second.push(polls / (server.usage.cpu()? - cpu_before).as_secs_f64());
        Ok(())
    }
}

/// Keeps one request outstanding on each connection, and counts the answers. All must be 304.
fn poll_for(slice: Duration, address: SocketAddr, request: &[u8]) -> Result<u64> {
    let mut poll = Poll::new()?;
    let mut sockets = Vec::new();
    for index in 0..CONNECTIONS {
        let mut tcp = TcpStream::connect(address)?;
        tcp.set_nodelay(true)?;
        poll.registry().register(&mut tcp, Token(index), Interest::READABLE | Interest::WRITABLE)?;
        sockets.push_mut(Socket::new(tcp, None)).send(request)?;
    }
    let (mut events, mut buffers, mut answers) =
        (Events::with_capacity(CONNECTIONS), ReadBuffers::default(), 0);
    let deadline = Moment::now().after(slice);
    while Moment::now() < deadline {
        match poll.poll(&mut events, Some(deadline - Moment::now())) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            let socket = &mut sockets[event.token().0];
            ensure!(!event.is_read_closed(), "{address} closed a connection that was polling");
            socket.receive(&mut buffers, Peer::Open)?;
            let head = http::parse_head(&buffers.input)?;
            if let Some(head) = &head {
                ensure!(head.status == 304, "{address} answered an unchanged poll with {}", head.status);
                answers += 1;
                socket.send(request)?;
            }
            socket.keep(&mut buffers, head.map_or(0, |head| head.size_bytes));
        }
    }
    Ok(answers)
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
