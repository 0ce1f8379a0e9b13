//! One process of the floor or of a peer: how to start it, publish to it, and learn that it has its acks.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Client;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::nginx;
use crate::clock::Moment;
use crate::deployment::local::{announced, await_success};
use crate::floor;
use crate::generator::orders::{Dialect, Endpoint};
use crate::process::{Process, Program};
use crate::run::Run;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Floor,
    Nats,
    Nchan,
    Bun,
}

impl Kind {
    pub(crate) const PEERS: [Self; 3] = [Self::Bun, Self::Nchan, Self::Nats];

    /// Also the start of its figures' keys.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Floor => "floor",
            Self::Nats => "nats",
            Self::Nchan => "nchan",
            Self::Bun => "bun",
        }
    }

    pub(super) fn dialect(self) -> Dialect {
        if self == Self::Nats { Dialect::Nats } else { Dialect::Bare }
    }

    /// What a peer says of its version, or why it cannot be measured.
    pub(crate) fn installed_version(self) -> Result<String> {
        match self {
            Self::Floor => Ok(env!("CARGO_PKG_VERSION").into()),
            Self::Nats => output_of("nats-server", "--version"),
            Self::Nchan => nginx::nchan_module().and_then(|_| nginx::version()),
            Self::Bun => output_of("bun", "--version"),
        }
    }
}

pub(super) struct Server {
    kind: Kind,
    pub(super) process: Process,
    pub(super) endpoint: Endpoint,
    http: Client,
    /// Where a peer tells how many messages it has received.
    status_url: String,
    nats_publisher: Option<TcpStream>,
    edges: u64,
    rounds: u64,
}

impl Server {
    pub(super) async fn start(run: &Run, http: &Client, kind: Kind, number: u32, edges: u32) -> Result<Self> {
        let name = format!("{}-{number}", kind.name());
        let (directory, cores) = (run.directory.path(), &run.placement.measured);
        let spawn = |program, arguments: &[String]| {
            Process::spawn(name.clone(), program, arguments, cores, directory)
        };
        let write_file = |extension: &str, text: &str| {
            let file = directory.join(&name).with_extension(extension);
            fs::write(&file, text).map(|()| file.display().to_string())
        };
        let [mut address, publish_address, nats_status] = unused_addresses()?;
        let mut status_url = format!("http://{address}/status");
        let mut process = match kind {
            Kind::Floor => {
                let tls_flags = run.certificate.iter().flat_map(|certificate| certificate.flags());
                let arguments: Vec<_> = tls_flags.chain([format!("--edges={edges}")]).collect();
                spawn(Program::Role(floor::ROLE), &arguments)?
            }
            Kind::Nats => {
                status_url = format!("http://{nats_status}/varz");
                let config = include_str!("nats.conf")
                    .replace("@EDGE_PORT@", &address.port().to_string())
                    .replace("@PUBLISH_PORT@", &publish_address.port().to_string())
                    .replace("@STATUS_PORT@", &nats_status.port().to_string());
                spawn(
                    Program::Installed(&find_program("nats-server")?),
                    &["-c".into(), write_file("conf", &config)?],
                )?
            }
            Kind::Nchan => nginx::start_nchan(run, &name, address, edges)?,
            Kind::Bun => {
                let arguments = [write_file("ts", include_str!("bun.ts"))?, address.port().to_string()];
                spawn(Program::Installed(&find_program("bun")?), &arguments)?
            }
        };
        if kind == Kind::Floor {
            address = announced(&process.read_line().await?, "http")?;
        } else {
            await_success(run, http, &status_url, &mut process).await?;
        }
        let nats_publisher =
            if kind == Kind::Nats { Some(dial_nats(run, publish_address).await?) } else { None };
        let endpoint = Endpoint::loopback(address, run.options.tls);
        Ok(Self {
            kind,
            process,
            endpoint,
            http: http.clone(),
            status_url,
            nats_publisher,
            edges: edges.into(),
            rounds: 0,
        })
    }

    pub(super) async fn publish(&mut self, update: &str) -> Result<()> {
        self.rounds += 1;
        if self.kind == Kind::Floor {
            self.process.write_line(update.as_bytes()).await?;
        } else if let Some(publisher) = &mut self.nats_publisher {
            publisher.write_all(format!("PUB updates {}\r\n{update}\r\n", update.len()).as_bytes()).await?;
        } else {
            let request = self.http.post(format!("{}/publish", self.endpoint.url())).body(update.to_owned());
            request.send().await?.error_for_status()?;
        }
        Ok(())
    }

    /// Call once the edges have written their acks, so that a peer is polled only a few times.
    pub(super) async fn await_acks(&mut self, run: &Run) -> Result<()> {
        if self.kind == Kind::Floor {
            return self.process.read_line().await.map(drop);
        }
        let started_at = Moment::now();
        while self.counted_acks().await? < self.rounds * self.edges {
            ensure!(
                started_at.elapsed() < run.options.timeout,
                self.process.failure("did not count every ack")
            );
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    async fn counted_acks(&self) -> Result<u64> {
        let status = self.http.get(&self.status_url).send().await?.text().await?;
        // NATS and Nchan count the publishes among their messages.
        let (label, publishes) = match self.kind {
            Kind::Nats => ("\"in_msgs\":", self.rounds),
            Kind::Nchan => ("total published messages:", self.rounds),
            Kind::Floor | Kind::Bun => ("", 0),
        };
        let digits =
            status.split_once(label).and_then(|(_, rest)| rest.trim_start().split([',', '\n']).next());
        let messages: u64 =
            digits.and_then(|digits| digits.parse().ok()).context("a peer's status has no count")?;
        Ok(messages.saturating_sub(publishes))
    }
}

async fn dial_nats(run: &Run, address: SocketAddr) -> Result<TcpStream> {
    // The client port is the last that NATS opens.
    let started_at = Moment::now();
    let mut stream = loop {
        match TcpStream::connect(address).await {
            Err(_) if started_at.elapsed() < run.options.timeout => {
                tokio::time::sleep(Duration::from_millis(20)).await
            }
            result => break result.context("cannot connect to nats-server")?,
        }
    };
    stream.set_nodelay(true)?;
    stream.write_all(b"CONNECT {\"verbose\":false}\r\n").await?;
    Ok(stream)
}

/// For programs that cannot listen on port 0 and say which port they got.
pub(crate) fn unused_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let mut addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); N];
    let mut listeners = Vec::new();
    for address in &mut addresses {
        let listener = TcpListener::bind(*address)?;
        *address = listener.local_addr()?;
        listeners.push(listener);
    }
    Ok(addresses)
}

/// Debian installs nginx and nats-server in `/usr/sbin`, which only root has on its PATH.
pub(crate) fn find_program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|directory| directory.join(name));
    candidates.find(|file| file.is_file()).with_context(|| format!("{name} is not on PATH"))
}

pub(crate) fn output_of(name: &str, flag: &str) -> Result<String> {
    let output =
        Command::new(find_program(name)?).arg(flag).output().with_context(|| format!("cannot run {name}"))?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned())
}
