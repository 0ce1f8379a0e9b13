//! A center or a relay process.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::port::free_address;
use super::{CENTER, Certificate, Http, Process, RELAY, command, eventually};

/// A server that can come back on the same ports and disk. It is a [`Process`] too.
pub(crate) struct Server {
    /// All flags, with the ports that the first start was given. Edit them before a restart.
    pub(crate) flags: Vec<String>,
    /// Variables for its environment.
    pub(crate) environment: Vec<(String, String)>,
    process: Process,
    program: &'static str,
    data_dir: PathBuf,
    certificate: Option<Certificate>,
}

impl Server {
    /// Starts a center, and waits until it listens.
    pub(crate) async fn center(data_dir: &Path, flags: &[&str], certificate: Option<&Certificate>) -> Self {
        let http = free_address();
        let quic = free_address();
        let mut flags = flags.to_vec();
        default_flag(&mut flags, "--http", &http);
        default_flag(&mut flags, "--quic", &quic);
        Self::start(CENTER, &[], data_dir, flags, certificate).await
    }

    /// Starts a relay, and waits until it listens. `flags` name its center, token file and region.
    pub(crate) async fn relay(data_dir: &Path, flags: &[&str], certificate: Option<&Certificate>) -> Self {
        Self::relay_in(&[], data_dir, flags, certificate).await
    }

    /// The same, with these variables in its environment.
    pub(crate) async fn relay_in(
        environment: &[(&str, &str)],
        data_dir: &Path,
        flags: &[&str],
        certificate: Option<&Certificate>,
    ) -> Self {
        let listen = free_address();
        let mut flags = flags.to_vec();
        default_flag(&mut flags, "--listen", &listen);
        Self::start(RELAY, environment, data_dir, flags, certificate).await
    }

    async fn start<'a>(
        program: &'static str,
        environment: &[(&str, &str)],
        data_dir: &'a Path,
        mut flags: Vec<&'a str>,
        certificate: Option<&'a Certificate>,
    ) -> Self {
        default_flag(&mut flags, "--data", data_dir.to_str().unwrap());
        default_flag(&mut flags, "--drain", "1s");
        if let Some(certificate) = certificate {
            default_flag(&mut flags, "--tls-cert", &certificate.cert_file);
            default_flag(&mut flags, "--tls-key", &certificate.key_file);
        }
        let name = data_dir.file_name().unwrap().to_string_lossy();
        let mut first = command(program, &flags);
        first.envs(environment.iter().copied());
        let mut server = Self {
            process: Process::spawn(&name, first),
            environment: environment.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            flags: flags.into_iter().map(str::to_owned).collect(),
            program,
            data_dir: data_dir.to_owned(),
            certificate: certificate.cloned(),
        };
        server.pin_ports().await;
        server
    }

    /// Starts it again on the same ports and disk, after a `kill -9` if it runs. Waits until it listens.
    pub(crate) async fn restart(&mut self) {
        self.process.respawn_as(self.command());
        self.pin_ports().await;
    }

    /// The command that a restart would run, for a start that is meant to fail: `Run::of(center.command())`.
    pub(crate) fn command(&self) -> Command {
        let mut command = command(self.program, &[]);
        command.args(&self.flags).envs(self.environment.iter().cloned());
        command
    }

    /// Waits until `/readyz` answers 200.
    pub(crate) async fn ready(&self) {
        let http = self.http();
        let is_ready = async || http.try_get("/readyz").await.is_some_and(|reply| reply.status == 200);
        eventually(&format!("{} is ready", self.data_dir.display()), is_ready).await;
    }

    pub(crate) fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// `HOST:PORT` of the HTTP listener.
    pub(crate) fn address(&self) -> String {
        self.flags[self.value_index(self.http_flag())].clone()
    }

    /// `HOST:PORT` on which a center takes relays.
    pub(crate) fn quic_address(&self) -> String {
        self.flags[self.value_index("--quic")].clone()
    }

    /// `HOST:PORT` of a relay's `--nacos` or `--apollo`.
    pub(crate) fn gateway_address(&self, flag: &str) -> String {
        self.flags[self.value_index(flag)].clone()
    }

    pub(crate) fn url(&self) -> String {
        format!("{}://{}", if self.certificate.is_some() { "https" } else { "http" }, self.address())
    }

    /// A client with no token.
    pub(crate) fn http(&self) -> Http {
        Http::trusting(&self.url(), self.certificate.as_ref())
    }

    /// The sum of the series that match, as in `deltafan_relay_answers_total{kind="ack"}`. 0 if none does.
    pub(crate) async fn metric(&self, selector: &str) -> f64 {
        let (name, labels) = selector.split_once('{').unwrap_or((selector, ""));
        let page = self.http().get("/metrics").await.expect(200).text();
        page.lines()
            .filter_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with([' ', '{'])))
            .filter(|rest| labels.trim_end_matches('}').split(',').all(|label| rest.contains(label)))
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub(crate) async fn metric_becomes(&self, selector: &str, value: f64) {
        eventually(&format!("{selector} is {value}"), async || self.metric(selector).await == value).await;
    }

    async fn pin_ports(&mut self) {
        let line = self.process.prints(" listening ").await;
        for (name, address) in line.split(' ').filter_map(|word| word.split_once('=')) {
            let index =
                self.value_index(&if name == "http" { self.http_flag().into() } else { format!("--{name}") });
            self.flags[index] = address.to_owned();
        }
    }

    fn http_flag(&self) -> &'static str {
        if self.program == CENTER { "--http" } else { "--listen" }
    }

    fn value_index(&self, flag: &str) -> usize {
        self.flags.iter().position(|given| given == flag).unwrap() + 1
    }
}

impl Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// Adds a flag unless the test has given it.
pub(super) fn default_flag<'a>(flags: &mut Vec<&'a str>, flag: &'a str, value: &'a str) {
    if !flags.contains(&flag) {
        flags.extend([flag, value]);
    }
}
