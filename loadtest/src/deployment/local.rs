//! A center and relays on loopback, each the product's own `main` in a process of its own.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use deltafan_api::{IssuedToken, RelayInfo, RelayList, TokenRequest};
use deltafan_core::Role;
use reqwest::{Client, Method};

use super::center::Center;
use crate::clock::Moment;
use crate::generator::orders::{Endpoint, Names};
use crate::options::{Options, Scenario};
use crate::process::usage::{total_cpu, total_resident_kib};
use crate::process::{Priority, Process, Program};
use crate::run::Run;

pub(crate) const CENTER_ROLE: &str = "deltafan-center";
pub(crate) const RELAY_ROLE: &str = "deltafan-relay";
pub(crate) const LINK_RECEIVED: &str = "deltafan_relay_link_received_bytes_total";
const RELAY_TOKEN_FILE: &str = "relay.token";
const POLL_PERIOD: Duration = Duration::from_millis(20);
const REGIONS: u32 = 4;

/// How a deployment's servers differ from the default ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Variant<'a> {
    /// The directory of another build.
    pub(crate) build: Option<&'a Path>,
    /// The relays' `--link`.
    pub(crate) link: Option<&'static str>,
}

impl Variant<'_> {
    /// That of a run's first deployment.
    pub(crate) fn of(options: &Options) -> Self {
        Self { build: None, link: (options.scenario() == Scenario::Links).then_some("quic") }
    }
}

pub(crate) struct Servers {
    pub(crate) center: Process,
    pub(crate) relays: Vec<Process>,
    /// The relays above those, if there are tiers.
    pub(crate) regions: Vec<(Process, Endpoint)>,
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
        Ok(Tiers { center: self.center.usage.cpu()?, relays: self.relay_cpu()? })
    }

    pub(crate) fn relay_cpu(&mut self) -> Result<Duration> {
        let regions = self.regions.iter_mut().map(|(region, _)| region.usage.cpu());
        Ok(total_cpu(&mut self.relays)? + regions.sum::<Result<Duration>>()?)
    }

    pub(crate) fn resident_kib(&self) -> Result<Tiers<f64>> {
        let regions = self.regions.iter().map(|(region, _)| region.usage.resident_kib());
        let relays = total_resident_kib(&self.relays)? + regions.sum::<Result<f64>>()?;
        Ok(Tiers { center: self.center.usage.resident_kib()?, relays })
    }

    pub(crate) fn ensure_running(&mut self) -> Result<()> {
        let regions = self.regions.iter_mut().map(|(region, _)| region);
        self.relays.iter_mut().chain(regions).chain([&mut self.center]).try_for_each(Process::ensure_running)
    }
}

pub(super) async fn start(
    run: &Run,
    http: &Client,
    names: &Names,
    variant: Variant<'_>,
) -> Result<(Center, Vec<Endpoint>, Servers)> {
    run.progress.phase("starting the center and the relays");
    let directory = &run.directory.path().join(&names.run);
    fs::create_dir(directory)?;
    let (center, process, link_address) = start_center(run, http, directory, variant.build).await?;

    let token: IssuedToken = center.call(Method::POST, "tokens", &TokenRequest::new(Role::Relay)).await?;
    fs::write(directory.join(RELAY_TOKEN_FILE), token.token)?;
    let (mut regions, mut parents) = (Vec::new(), Vec::new());
    for number in 0..run.options.regions() {
        let flags = vec![format!("--center={link_address}"), "--quic=127.0.0.1:0".into()];
        let mut region = spawn(run, names, (region_name(number), number), Priority::Normal, flags, variant)?;
        let announcement = region.read_line().await?;
        let endpoint = await_ready(run, http, &announcement, &mut region).await?;
        parents.push(announced(&announcement, "quic")?);
        regions.push((region, endpoint));
    }
    let relays = (0..run.options.real_relays()).map(|number| {
        let mut above = parents.iter().cycle().skip(number as usize).take(parents.len().min(2));
        let first = above.next().copied().unwrap_or(link_address);
        let warm =
            (run.options.scenario() == Scenario::Tiers).then(|| format!("--warm={}", names.site_channel()));
        let flags = above.map(|next| format!("--center={next}")).chain(warm).collect();
        spawn_relay(run, names, number, (first, flags), variant)
    });
    let (mut relays, mut endpoints) = (relays.collect::<Result<Vec<_>>>()?, Vec::new());
    for relay in &mut relays {
        endpoints.push(await_relay(run, http, relay).await?);
    }
    await_first_choices(run, &center).await?;
    Ok((center, endpoints, Servers { center: process, relays, regions, link_address }))
}

/// On a busy machine, a site may first reach its second regional relay. Its move must not fall into a round.
async fn await_first_choices(run: &Run, center: &Center) -> Result<()> {
    let regions = run.options.regions();
    let is_home = |relay: &RelayInfo| {
        let number =
            relay.relay.as_str().strip_prefix("relay-").and_then(|number| number.parse::<u32>().ok());
        let home = number.map(|number| region_name(number % regions));
        relay.connected && relay.parent.as_ref().map(ToString::to_string) == home
    };
    let started_at = Moment::now();
    while regions > 0 && !center.get::<RelayList>("relays").await?.relays.iter().all(is_home) {
        ensure!(started_at.elapsed() < run.options.timeout, "a site does not join its regional relay");
        tokio::time::sleep(POLL_PERIOD).await;
    }
    Ok(())
}

pub(crate) fn spawn_relay(
    run: &Run,
    names: &Names,
    number: u32,
    (center, extra_flags): (SocketAddr, Vec<String>),
    variant: Variant,
) -> Result<Process> {
    let is_bystander = run.options.scenario() == Scenario::Bystander;
    let warm = is_bystander.then(|| format!("--warm={}*", names.warm_prefix(number)));
    let flags = [format!("--center={center}")].into_iter().chain(extra_flags).chain(warm).collect();
    // The bystander's time must not include its relay's wait for a core behind the other relays.
    let priority = if is_bystander && number == 0 { Priority::Normal } else { Priority::Low };
    spawn(run, names, (format!("relay-{number}"), number), priority, flags, variant)
}

fn spawn(
    run: &Run,
    names: &Names,
    (name, number): (String, u32),
    priority: Priority,
    flags: Vec<String>,
    variant: Variant,
) -> Result<Process> {
    let (cores, directory) = (&run.placement.measured, run.directory.path().join(&names.run));
    let mut arguments = vec![
        format!("--data={}", run.relay_directory().join(format!("{}-{name}", names.run)).display()),
        format!("--name={name}"),
        format!("--region={}", region_of(number)),
        format!("--token-file={}", directory.join(RELAY_TOKEN_FILE).display()),
        format!("--threads={}", cores.len().div_ceil(run.options.relays() as usize)),
        "--listen=127.0.0.1:0".into(),
    ];
    arguments.extend(run.certificate.iter().flat_map(|certificate| certificate.flags()).chain(flags));
    arguments.extend(run.options.heartbeat().map(|period| format!("--heartbeat={}ms", period.as_millis())));
    arguments.extend(variant.link.map(|kind| format!("--link={kind}")));
    Process::spawn_at(priority, name, program(variant.build, RELAY_ROLE), &arguments, cores, &directory)
}

pub(super) async fn await_relay(run: &Run, http: &Client, relay: &mut Process) -> Result<Endpoint> {
    await_ready(run, http, &relay.read_line().await?, relay).await
}

async fn await_ready(run: &Run, http: &Client, announcement: &str, relay: &mut Process) -> Result<Endpoint> {
    let endpoint = Endpoint::loopback(announced(announcement, "http")?, run.options.tls);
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

pub(crate) fn region_name(number: u32) -> String {
    format!("regional-{number}")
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
            tokio::time::sleep(POLL_PERIOD).await;
        }
        Ok(())
    });
    answered.await.unwrap_or_else(|_| Err(server.failure(&format!("does not answer {url}"))))
}
