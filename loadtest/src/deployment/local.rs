//! A center and relays on loopback, each the product's own `main` in a process of its own.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use deltafan_api::{IssuedToken, TokenRequest};
use deltafan_core::Role;
use reqwest::{Client, Method};

use super::center::Center;
use crate::generator::orders::{Endpoint, Names};
use crate::options::Scenario;
use crate::process::usage::{total_cpu, total_resident_kib};
use crate::process::{Priority, Process, Program};
use crate::run::Run;

pub(crate) const CENTER_ROLE: &str = "deltafan-center";
pub(crate) const RELAY_ROLE: &str = "deltafan-relay";
const RELAY_TOKEN_FILE: &str = "relay.token";
const REGIONS: u32 = 4;

pub(crate) struct Servers {
    pub(crate) center: Process,
    pub(crate) relays: Vec<Process>,
    /// Where the center listens for relays.
    pub(crate) link_address: SocketAddr,
}

/// One quantity for each tier; the relays' is their sum.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tiers<T> {
    pub(crate) center: T,
    pub(crate) relays: T,
}

impl Servers {
    pub(crate) fn cpu(&mut self) -> Result<Tiers<Duration>> {
        Ok(Tiers { center: self.center.usage.cpu()?, relays: total_cpu(&mut self.relays)? })
    }

    pub(crate) fn resident_kib(&self) -> Result<Tiers<f64>> {
        Ok(Tiers { center: self.center.usage.resident_kib()?, relays: total_resident_kib(&self.relays)? })
    }

    pub(crate) fn ensure_running(&mut self) -> Result<()> {
        self.relays.iter_mut().chain([&mut self.center]).try_for_each(Process::ensure_running)
    }
}

/// Starts the servers of the build in `build`, or else of this one.
pub(super) async fn start(
    run: &Run,
    http: &Client,
    names: &Names,
    build: Option<&Path>,
) -> Result<(Center, Vec<Endpoint>, Servers)> {
    run.progress.phase("starting the center and the relays");
    let directory = &run.directory.path().join(&names.run);
    fs::create_dir(directory)?;
    let (center, process, link_address) = start_center(run, http, directory, build).await?;

    let token: IssuedToken = center.call(Method::POST, "tokens", &TokenRequest::new(Role::Relay)).await?;
    fs::write(directory.join(RELAY_TOKEN_FILE), token.token)?;
    let relays = (0..run.options.real_relays())
        .map(|number| spawn_relay(run, names, number, (link_address, Vec::new()), build));
    let (mut relays, mut endpoints) = (relays.collect::<Result<Vec<_>>>()?, Vec::new());
    for relay in &mut relays {
        endpoints.push(await_relay(run, http, relay).await?);
    }
    Ok((center, endpoints, Servers { center: process, relays, link_address }))
}

pub(crate) fn spawn_relay(
    run: &Run,
    names: &Names,
    number: u32,
    (center, extra_flags): (SocketAddr, Vec<String>),
    build: Option<&Path>,
) -> Result<Process> {
    let (cores, is_bystander) = (&run.placement.measured, run.options.scenario() == Scenario::Bystander);
    let (name, directory) = (format!("relay-{number}"), run.directory.path().join(&names.run));
    let mut arguments = vec![
        format!("--data={}", run.relay_directory().join(format!("{}-{name}", names.run)).display()),
        format!("--name={name}"),
        format!("--region={}", region_of(number)),
        format!("--center={center}"),
        format!("--token-file={}", directory.join(RELAY_TOKEN_FILE).display()),
        format!("--threads={}", cores.len().div_ceil(run.options.relays() as usize)),
        "--listen=127.0.0.1:0".into(),
    ];
    arguments.extend(run.certificate.iter().flat_map(|certificate| certificate.flags()).chain(extra_flags));
    arguments.extend(run.options.heartbeat().map(|period| format!("--heartbeat={}ms", period.as_millis())));
    arguments.extend(is_bystander.then(|| format!("--warm={}*", names.warm_prefix(number))));
    // The bystander's time must not include its relay's wait for a core behind the other relays.
    let priority = if is_bystander && number == 0 { Priority::Normal } else { Priority::Low };
    Process::spawn_at(priority, name, program(build, RELAY_ROLE), &arguments, cores, &directory)
}

pub(super) async fn await_relay(run: &Run, http: &Client, relay: &mut Process) -> Result<Endpoint> {
    let endpoint = Endpoint::loopback(announced(&relay.read_line().await?, "http")?, run.options.tls);
    await_success(run, http, &format!("{}/readyz", endpoint.url()), relay).await?;
    Ok(endpoint)
}

/// Starts a center on new ports, with its data under `directory`. Also gives its address for relays.
pub(super) async fn start_center(
    run: &Run,
    http: &Client,
    directory: &Path,
    build: Option<&Path>,
) -> Result<(Center, Process, SocketAddr)> {
    let data = directory.join("center");
    let mut arguments =
        vec![format!("--data={}", data.display()), "--http=127.0.0.1:0".into(), "--quic=127.0.0.1:0".into()];
    let forget_after = run.options.forget_ephemeral_after;
    arguments.extend(forget_after.map(|after| format!("--forget-ephemeral-after={}ms", after.as_millis())));
    let (program, cores) = (program(build, CENTER_ROLE), &run.placement.others);
    let mut process =
        Process::spawn_at(Priority::Normal, "center".into(), program, &arguments, cores, directory)?;
    let announcement = process.read_line().await?;
    let url = format!("http://{}", announced(&announcement, "http")?);
    await_success(run, http, &format!("{url}/readyz"), &mut process).await?;
    let center = Center::new(http.clone(), &url, &super::read_token(&data.join("admin.token"))?);
    Ok((center, process, announced(&announcement, "quic")?))
}

fn program<'a>(build: Option<&'a Path>, role: &'static str) -> Program<'a> {
    build.map_or(Program::Role(role), |directory| Program::OfBuild(directory, role))
}

pub(crate) fn region_of(relay: u32) -> String {
    format!("region-{}", relay % REGIONS)
}

/// An address from a line such as `deltafan-center listening http=ADDR quic=ADDR`.
pub(crate) fn announced(line: &str, name: &str) -> Result<SocketAddr> {
    let address = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
    address.with_context(|| format!("no {name} address in {line:?}"))
}

/// Returns once `server` answers `url` with a success.
pub(crate) async fn await_success(run: &Run, http: &Client, url: &str, server: &mut Process) -> Result<()> {
    let answered = tokio::time::timeout(run.options.timeout, async {
        while !http.get(url).send().await.is_ok_and(|response| response.status().is_success()) {
            server.ensure_running()?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    });
    answered.await.unwrap_or_else(|_| Err(server.failure(&format!("does not answer {url}"))))
}
