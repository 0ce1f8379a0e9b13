//! The center and relays under test: started here, or already running somewhere.

pub(crate) mod center;
pub(crate) mod local;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use deltafan_api::{IssuedToken, Published, TokenInfo, TokenRequest, Ttl};
use deltafan_core::{Presence, Role, UpdateKey, token};
use futures_util::{StreamExt, stream};
use reqwest::{Client, Method, Url};
use serde::Deserialize;

use self::center::Center;
use self::local::{Servers, Variant};
use crate::clock::Moment;
use crate::generator::orders::{Endpoint, Names};
use crate::options::{Options, Scenario};
use crate::process::{Process, Program};
use crate::requests::http_client;
use crate::run::Run;
use crate::wire::tls::Certificate;

pub(crate) const CLI_ROLE: &str = "deltafan";
const EDGE_TOKEN_TTL: Duration = Duration::from_secs(2 * 24 * 60 * 60);
const CONCURRENT_DELETES: usize = 64;

pub(crate) struct Deployment {
    pub(crate) center: Center,
    pub(crate) relays: Vec<Endpoint>,
    /// `None` for an existing deployment, whose processes cannot be measured from here.
    pub(crate) servers: Option<Servers>,
    pub(crate) names: Names,
    pub(crate) edge_token: IssuedToken,
    pub(crate) update_key: UpdateKey,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) http: Client,
}

#[derive(Deserialize)]
struct EdgeClaims {
    update_key: UpdateKey,
}

impl Deployment {
    pub(crate) async fn open(run: &Run, variant: Variant<'_>) -> Result<Self> {
        let names = Names::random(run.options.channels());
        let Options { url, token_file, relay_urls, ca_file, .. } = &run.options;
        let ca_file = run
            .certificate
            .as_ref()
            .map(|Certificate { tls_cert, .. }| tls_cert)
            .or(ca_file.as_ref())
            .cloned();
        let http = http_client(ca_file.as_deref())?;
        let (center, relays, servers) = match url.as_ref().zip(token_file.as_ref()) {
            Some((url, token_file)) => {
                let center = Center::new(http.clone(), url.as_str(), &read_token(token_file)?);
                (center, relay_urls.iter().map(resolve).collect::<Result<_>>()?, None)
            }
            None => {
                let (center, relays, servers) = local::start(run, &http, &names, variant).await?;
                (center, relays, Some(servers))
            }
        };
        let request = TokenRequest {
            name: Some(names.run.clone()),
            channels: vec![format!("{}*", names.run).parse()?],
            presence: if run.options.scenario() == Scenario::Churn {
                Presence::Ephemeral
            } else {
                Presence::Steady
            },
            ttl: Some(Ttl::After(EDGE_TOKEN_TTL)),
            ..TokenRequest::new(Role::Edge)
        };
        let edge_token: IssuedToken = center.call(Method::POST, "tokens", &request).await?;
        let EdgeClaims { update_key } = token::unverified_claims(&edge_token.token)?;
        Ok(Self { center, relays, servers, names, edge_token, update_key, ca_file, http })
    }

    pub(crate) fn own_servers(&mut self) -> Result<&mut Servers> {
        self.servers.as_mut().context("this needs a center and relays that were started here")
    }

    /// The present values of some of a relay's metrics.
    pub(crate) async fn metrics_of<const N: usize>(
        &self,
        relay: &Endpoint,
        names: [&str; N],
    ) -> Result<[f64; N]> {
        let page = self.http.get(format!("{}/metrics", relay.url())).send().await?.text().await?;
        let mut values = [0.0; N];
        for (value, name) in values.iter_mut().zip(names) {
            let figure = page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            *value = figure.with_context(|| format!("the relay has no metric {name}"))?;
        }
        Ok(values)
    }

    /// Starts one more relay, which reaches the center at `center`.
    pub(crate) async fn add_relay(
        &mut self,
        run: &Run,
        center: SocketAddr,
        flags: Vec<String>,
    ) -> Result<Endpoint> {
        let mut relay = local::spawn_relay(
            run,
            &self.names,
            self.relays.len() as u32,
            (center, flags),
            Variant::default(),
        )?;
        let endpoint = local::await_relay(run, &self.http, &mut relay).await?;
        self.own_servers()?.relays.push(relay);
        Ok(self.relays.push_mut(endpoint).clone())
    }

    /// Starts a real agent, which follows the first channel into `directory`.
    pub(crate) fn start_agent(
        &self,
        run: &Run,
        directory: &Path,
        flags: impl IntoIterator<Item = String>,
    ) -> Result<Process> {
        let token_file = run.directory.path().join("edge.token");
        fs::write(&token_file, &self.edge_token.token)?;
        let mut arguments = vec![
            "agent".into(),
            format!("--relay={}", self.relays[0].url()),
            format!("--token-file={}", token_file.display()),
            format!("--edge={}", self.names.edge(0)),
            format!("--channel={}", self.names.channel(0)),
            format!("--dir={}", directory.display()),
        ];
        arguments.extend(flags);
        let (program, cores) = (Program::Role(CLI_ROLE), &run.placement.others);
        Process::spawn("agent".into(), program, &arguments, cores, run.directory.path())
    }

    /// Kills the center with SIGKILL, and starts another on the same data. Gives the moment between the two.
    pub(crate) async fn crash_center(&mut self, run: &Run) -> Result<Moment> {
        self.own_servers()?.center.kill().await?;
        let killed_at = Moment::now();
        let directory = run.directory.path().join(&self.names.run);
        let (center, process, link_address) = local::start_center(run, &self.http, &directory, None).await?;
        self.center = center;
        let servers = self.own_servers()?;
        (servers.center, servers.link_address) = (process, link_address);
        Ok(killed_at)
    }

    /// Takes the run's channels and token out of an existing deployment.
    pub(crate) async fn clean_up(&self) -> Result<()> {
        if self.servers.is_some() {
            return Ok(());
        }
        self.center.delete::<TokenInfo>(&format!("tokens/{}", self.edge_token.id)).await?;
        loop {
            let page: deltafan_api::ChannelList =
                self.center.get(&format!("channels?prefix={}", self.names.run)).await?;
            let deletes = stream::iter(&page.channels).map(async |info| {
                self.center.delete::<Published>(&format!("channels/{}", info.channel)).await
            });
            let results: Vec<_> = deletes.buffer_unordered(CONCURRENT_DELETES).collect().await;
            results.into_iter().collect::<Result<Vec<_>>>()?;
            if page.next.is_none() {
                return Ok(());
            }
        }
    }
}

fn read_token(file: &Path) -> Result<String> {
    let context = || format!("cannot read a token from {}", file.display());
    let text = fs::read_to_string(file).with_context(context)?;
    Ok(token::from_file_text(&text).with_context(context)?.to_owned())
}

fn resolve(url: &Url) -> Result<Endpoint> {
    ensure!(matches!(url.scheme(), "http" | "https"), "--relay {url} must start with http:// or https://");
    let addresses = url.socket_addrs(|| None).with_context(|| format!("cannot resolve {url}"))?;
    let address = *addresses.iter().min_by_key(|address| address.is_ipv6()).context("no address")?;
    let host = url.host_str().unwrap_or_default();
    Ok(Endpoint {
        address,
        tls_name: (url.scheme() == "https").then(|| host.trim_matches(['[', ']']).to_owned()),
        host_header: url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
        base_path: url.path().trim_end_matches('/').to_owned(),
    })
}
