//! Starts a center and relays as real processes, and talks to them as any outside program would.
//!
//! ```text
//! let fleet = Fleet::start(1).await;
//! let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
//! fleet.put("waf", "rule", "deny").await;
//! assert_eq!(edge.update().await["version"], 1);
//! ```
//!
//! Nothing here uses the product's crates, so a mistake in them cannot hide itself.

mod certificate;
mod cli;
mod http;
mod namespace;
mod nginx;
#[path = "../../../crates/deltafan-link/tests/quic/path.rs"]
mod path;
mod port;
#[expect(dead_code, reason = "the center's store tests share this file, and use the rest")]
mod postgres;
mod process;
mod project;
mod server;
mod sse;
mod tiers;
mod tinyproxy;
mod tree;
mod wait;
mod websocket;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) use self::certificate::Certificate;
pub(crate) use self::cli::{AGENT, CENTER, DELTAFAN, RELAY, Run, command, under};
pub(crate) use self::http::{Http, Reply};
pub(crate) use self::namespace::as_root_of_own_mounts;
pub(crate) use self::nginx::Nginx;
pub(crate) use self::path::{Conditions, Path as UdpPath};
pub(crate) use self::port::free_port;
pub(crate) use self::postgres::Postgres;
pub(crate) use self::process::Process;
pub(crate) use self::project::{project_path, project_text, tool};
pub(crate) use self::server::Server;
pub(crate) use self::tinyproxy::Tinyproxy;
pub(crate) use self::tree::{read_tree, write_tree};
pub(crate) use self::wait::{PATIENCE, eventually, eventually_some, within};
pub(crate) use self::websocket::WebSocket;

/// Bytes that nothing can compress.
pub(crate) fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// How a fleet differs from the default one.
#[derive(Default)]
pub(crate) struct FleetBuilder {
    center_flags: Vec<String>,
    relay_flags: Vec<String>,
    tls: bool,
}

impl FleetBuilder {
    pub(crate) fn center_flags(mut self, flags: &[&str]) -> Self {
        self.center_flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    pub(crate) fn relay_flags(mut self, flags: &[&str]) -> Self {
        self.relay_flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    /// Every listener speaks TLS, and every client that the fleet hands out trusts it.
    pub(crate) fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Starts the center and `relays` relays, in regions `r0`, `r1`, …, and waits until all are ready.
    pub(crate) async fn start(self, relays: usize) -> Fleet {
        let dir = TempDir::new().unwrap();
        let certificate = self.tls.then(|| Certificate::issue(&dir.path().join("tls")));
        let flags: Vec<&str> = self.center_flags.iter().map(String::as_str).collect();
        let center = Server::center(&dir.path().join("center"), &flags, certificate.as_ref()).await;
        center.ready().await;
        let mut fleet = Fleet {
            center,
            relays: Vec::new(),
            admin_token: String::new(),
            edge_token: String::new(),
            certificate,
            relay_flags: self.relay_flags,
            dir,
        };
        fleet.admin_token = std::fs::read_to_string(fleet.admin_token_file()).unwrap().trim().to_owned();
        fleet.edge_token = fleet.token(&["--role", "edge", "--channel", "*"]).await;
        fleet.file("edge.token", &fleet.edge_token);
        fleet.file("relay.token", fleet.token(&["--role", "relay"]).await);
        for index in 0..relays {
            fleet.add_relay(&format!("r{index}"), &[]).await;
        }
        fleet
    }
}

/// A center and its relays. Dropping it kills them, and prints their logs if the test is failing.
pub(crate) struct Fleet {
    pub(crate) center: Server,
    pub(crate) relays: Vec<Server>,
    pub(crate) admin_token: String,
    /// Good for any edge id and any channel. Also in the file `edge.token`.
    pub(crate) edge_token: String,
    pub(crate) certificate: Option<Certificate>,
    relay_flags: Vec<String>,
    // Last, so that the logs in it outlive the processes.
    dir: TempDir,
}

impl Fleet {
    pub(crate) async fn start(relays: usize) -> Self {
        Self::builder().start(relays).await
    }

    pub(crate) fn builder() -> FleetBuilder {
        FleetBuilder::default()
    }

    /// Starts one more relay, named `relay-INDEX`, waits until it is ready, and returns its index.
    pub(crate) async fn add_relay(&mut self, region: &str, flags: &[&str]) -> usize {
        let index = self.add_relay_via(&self.center.quic_address(), region, flags).await;
        self.relays[index].ready().await;
        index
    }

    /// Starts a relay that dials `center`, which may be a proxy. Waits only until it listens.
    pub(crate) async fn add_relay_via(&mut self, center: &str, region: &str, flags: &[&str]) -> usize {
        self.add_relay_in(&[], center, region, flags).await
    }

    /// The same, with these variables in its environment.
    pub(crate) async fn add_relay_in(
        &mut self,
        environment: &[(&str, &str)],
        center: &str,
        region: &str,
        flags: &[&str],
    ) -> usize {
        let index = self.relays.len();
        let (name, token_file) = (format!("relay-{index}"), self.path("relay.token"));
        let mut all = vec!["--center", center, "--region", region];
        all.extend(self.relay_flags.iter().map(String::as_str).chain(flags.iter().copied()));
        server::default_flag(&mut all, "--name", &name);
        server::default_flag(&mut all, "--token-file", &token_file);
        let relay =
            Server::relay_in(environment, &self.dir().join(&name), &all, self.certificate.as_ref()).await;
        self.relays.push(relay);
        index
    }

    /// The fleet's temporary directory, in which the CLI and agents run.
    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A path inside the fleet's directory, as text so that it can be an argument.
    pub(crate) fn path(&self, name: &str) -> String {
        self.dir().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file, and the directories above it, inside the fleet's directory. Returns its path.
    pub(crate) fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        write_tree(self.dir(), &[(name, content)]);
        self.path(name)
    }

    pub(crate) fn admin_token_file(&self) -> PathBuf {
        self.center.data_dir().join("admin.token")
    }

    /// The output of `deltafan token create FLAGS`.
    pub(crate) async fn token(&self, flags: &[&str]) -> String {
        self.cli(&[&["token", "create"], flags].concat()).await.ok().stdout.trim().to_owned()
    }

    /// `deltafan ARGS`, not yet started, aimed at this center as its admin.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = command(DELTAFAN, args);
        command.current_dir(self.dir());
        command.env("DELTAFAN_URL", self.center.url()).env("DELTAFAN_TOKEN", &self.admin_token);
        if let Some(certificate) = &self.certificate {
            command.env("DELTAFAN_CA_FILE", &certificate.ca_file);
        }
        command
    }

    /// Runs `deltafan ARGS` to its end.
    pub(crate) async fn cli(&self, args: &[&str]) -> Run {
        Run::of(self.command(args)).await
    }

    /// Starts `deltafan ARGS` in the background.
    pub(crate) fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(args[0], self.command(args))
    }

    /// Starts an agent that keeps `self.path(edge)` equal to `channel`, unless `flags` has `--dir`.
    pub(crate) fn agent(&self, relays: &[usize], edge: &str, channel: &str, flags: &[&str]) -> Process {
        Process::spawn(edge, self.agent_command(relays, edge, channel, flags))
    }

    /// The same agent, not yet started.
    pub(crate) fn agent_command(
        &self,
        relays: &[usize],
        edge: &str,
        channel: &str,
        flags: &[&str],
    ) -> Command {
        let urls: Vec<String> = relays.iter().map(|&index| self.relays[index].url()).collect();
        let (dir, token_file) = (self.path(edge), self.path("edge.token"));
        let mut args = vec!["--edge", edge, "--channel", channel];
        args.extend(urls.iter().flat_map(|url| ["--relay", url]).chain(flags.iter().copied()));
        server::default_flag(&mut args, "--dir", &dir);
        server::default_flag(&mut args, "--token-file", &token_file);
        if let Some(certificate) = &self.certificate {
            server::default_flag(&mut args, "--ca-file", &certificate.ca_file);
        }
        let mut command = command(AGENT, &args);
        command.current_dir(self.dir());
        command
    }

    /// The center's API, as its admin.
    pub(crate) fn api(&self) -> Http {
        self.center.http().with_token(&self.admin_token)
    }

    /// A relay's HTTP side, with the edge token.
    pub(crate) fn relay_api(&self, relay: usize) -> Http {
        self.relays[relay].http().with_token(&self.edge_token)
    }

    /// Publishes a request body that must make a new version, and returns that version.
    pub(crate) async fn publish(&self, channel: &str, body: Value) -> u64 {
        let reply = self.api().post(&format!("/v1/channels/{channel}/versions"), &body).await;
        reply.expect(201).json()["version"].as_u64().unwrap()
    }

    /// Sets one key, and returns the new version.
    pub(crate) async fn put(&self, channel: &str, key: &str, value: &str) -> u64 {
        self.publish(channel, json!({"changes": [{"key": key, "value": value}]})).await
    }

    /// The same for any bytes.
    pub(crate) async fn put_bytes(&self, channel: &str, key: &str, value: &[u8]) -> u64 {
        let reply = self.api().put(&format!("/v1/channels/{channel}/keys/{key}"), value).await;
        reply.expect(201).json()["version"].as_u64().unwrap()
    }

    /// Loses the center's disk, restores `backup` in its place, and starts the center again.
    pub(crate) async fn restore_center(&mut self, backup: &str) {
        self.center.kill();
        std::fs::remove_dir_all(self.center.data_dir()).unwrap();
        self.cli(&["restore", backup, "--data", "center"]).await.ok();
        self.center.restart().await;
        self.center.ready().await;
    }

    /// The status of the channel's newest version.
    pub(crate) async fn status(&self, channel: &str) -> Value {
        self.api().get(&format!("/v1/channels/{channel}/status")).await.expect(200).json()
    }

    /// Waits until the status has every field of `fields`, such as `json!({"acked": 2})`, and returns it.
    pub(crate) async fn status_becomes(&self, channel: &str, fields: Value) -> Value {
        self.api().get_until(&format!("/v1/channels/{channel}/status"), fields).await
    }

    /// The events whose types match `types`, oldest first.
    pub(crate) async fn events(&self, types: &str) -> Vec<Value> {
        let page = self.api().get(&format!("/v1/events?limit=10000&type={types}")).await.expect(200).json();
        page["events"].as_array().unwrap().clone()
    }

    /// Waits until there is an event of this type, and returns the newest.
    pub(crate) async fn event(&self, kind: &str) -> Value {
        eventually_some(&format!("an event is of the type {kind}"), async || self.events(kind).await.pop())
            .await
    }

    /// An edge's WebSocket, with no subscription yet.
    pub(crate) async fn websocket(&self, relay: usize, edge: &str) -> WebSocket {
        self.relay_api(relay).websocket(&format!("edge={edge}")).await
    }

    /// An edge's WebSocket that has subscribed from nothing. The relay's answer is still to be read.
    pub(crate) async fn subscribed(&self, relay: usize, edge: &str, channel: &str) -> WebSocket {
        let mut socket = self.websocket(relay, edge).await;
        socket.subscribe(channel, 0).await;
        socket
    }
}
