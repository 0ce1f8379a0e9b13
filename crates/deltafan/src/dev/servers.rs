//! The demo's center and relays, configured by the same flags as the real ones.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use deltafan_api::{TokenRequest, Ttl};
use deltafan_client::publisher::Publisher;
use deltafan_core::Role;
use deltafan_server::files::write_atomically;
use deltafan_server::settings::load_from;

use crate::context::read_token;

const RELAYS: [DemoRelay; 2] =
    [DemoRelay { region: "eu", usual_port: 7410 }, DemoRelay { region: "us", usual_port: 7411 }];
const CENTER_PORT: u16 = 7400;
const JOIN_PATIENCE: Duration = Duration::from_secs(30);

struct DemoRelay {
    region: &'static str,
    usual_port: u16,
}

/// Where edges find one of the running relays.
pub(super) struct RelayAddress {
    pub(super) region: &'static str,
    pub(super) url: String,
}

pub(super) struct Servers {
    center: deltafan_center::Running,
    relays: Vec<deltafan_relay::Relay>,
    /// Calls the center as its admin.
    pub(super) publisher: Publisher,
    pub(super) admin_token: String,
    /// This token is good for any edge id and channel.
    pub(super) edge_token: String,
    pub(super) edge_token_file: PathBuf,
}

impl Servers {
    pub(super) async fn start(dir: &Path, http: Option<SocketAddr>) -> Result<Self> {
        // A user who names the center's address probably has another fleet running, so the relays take free ports.
        let address = |usual_port| if http.is_some() { loopback(0) } else { usual_or_free(usual_port) };
        let data = dir.join("center");
        let http_address = http.unwrap_or_else(|| address(CENTER_PORT));
        let flags = [("--http", http_address.to_string().into()), ("--quic", loopback(0).to_string().into())];
        let center =
            deltafan_center::start(config(&data, flags)?).await.context("cannot start the center")?;

        let admin_token = read_token(&data.join("admin.token"))?;
        let publisher = Publisher::builder([url(center.http_address())], &admin_token).build()?;
        publisher.fleet().await?;
        let relay_token_file = dir.join("relay.token");
        let edge_token_file = dir.join("edge.token");
        issue(&publisher, TokenRequest::new(Role::Relay), &relay_token_file).await?;
        let any_edge = TokenRequest { channels: vec!["*".parse()?], ..TokenRequest::new(Role::Edge) };
        let edge_token = issue(&publisher, any_edge, &edge_token_file).await?;

        let mut relays = Vec::new();
        for DemoRelay { region, usual_port } in RELAYS {
            let name = format!("{region}-1");
            let flags = [
                ("--center", center.quic_address().to_string().into()),
                ("--token-file", relay_token_file.clone().into()),
                ("--listen", address(usual_port).to_string().into()),
                ("--region", region.into()),
                ("--name", name.clone().into()),
                ("--threads", "1".into()),
            ];
            let relay = deltafan_relay::start(config(&dir.join(&name), flags)?).await;
            let relay = relay.with_context(|| format!("cannot start the relay {name}"))?;
            // If the edges found this relay not yet ready, they would all move to the other one.
            let joined = tokio::time::timeout(JOIN_PATIENCE, relay.joined()).await;
            joined.with_context(|| format!("the relay {name} cannot reach the center"))?;
            relays.push(relay);
        }
        Ok(Self { center, relays, publisher, admin_token, edge_token, edge_token_file })
    }

    pub(super) fn center_url(&self) -> String {
        url(self.center.http_address())
    }

    pub(super) fn relay_addresses(&self) -> Vec<RelayAddress> {
        let relays = RELAYS.iter().zip(&self.relays);
        relays
            .map(|(demo, running)| RelayAddress { region: demo.region, url: url(running.address()) })
            .collect()
    }

    pub(super) async fn shutdown(self) -> Result<()> {
        futures_util::future::join_all(self.relays.into_iter().map(deltafan_relay::Relay::shutdown)).await;
        Ok(self.center.shutdown().await?)
    }
}

/// A server's settings from these flags.
///
/// The environment is ignored, since it may point at a real deployment's store or keys.
fn config<C: clap::Parser>(
    data: &Path,
    flags: impl IntoIterator<Item = (&'static str, OsString)>,
) -> Result<C> {
    let flags = [("--data", data.into()), ("--drain", "1s".into())].into_iter().chain(flags);
    let arguments = flags.flat_map(|(flag, value)| [flag.into(), value]);
    Ok(load_from([OsString::from("deltafan")].into_iter().chain(arguments), |_| None)?)
}

async fn issue(publisher: &Publisher, request: TokenRequest, file: &Path) -> Result<String> {
    let request = TokenRequest { name: Some("demo".into()), ttl: Some(Ttl::Never), ..request };
    let token = publisher.create_token(&request).await?.token;
    write_atomically(file, token.as_bytes())?;
    Ok(token)
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn usual_or_free(port: u16) -> SocketAddr {
    if TcpListener::bind(loopback(port)).is_ok() { loopback(port) } else { loopback(0) }
}

fn url(address: SocketAddr) -> String {
    format!("http://{address}")
}
